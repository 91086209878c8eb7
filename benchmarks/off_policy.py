"""Times TF-Agents-style DQN and SAC scripts on both packages, and prints a table.

    python -m benchmarks.off_policy [--peer_python=.venv-tf-agents/bin/python] [--repeats=3]

The loops, networks and batch sizes are those of TF-Agents' `train_eval` examples. An iteration
collects one step, samples a batch from a dataset and trains on it, with the driver and the training
step wrapped in `common.function`. Only the package name differs between the two runs.
"""

import argparse
import functools
import importlib
import json
import os
import sys
import time
from collections.abc import Callable, Collection, Sequence
from typing import Any

from benchmarks import peers, timing

PACKAGES = ("tf_agents", "tfa_ppo")
# The environment name, the batch size, and the number of timed iterations.
SCRIPTS = {"dqn": ("CartPole-v1", 64, 3000), "sac": ("Pendulum-v1", 256, 500)}
INITIAL_STEPS = 1000
WARM_UP_ITERATIONS = 20


def make_agent(import_module: Callable[[str], Any], script: str, env: Any) -> Any:
    import tensorflow as tf

    observation, action = env.observation_spec(), env.action_spec()
    adam = tf.compat.v1.train.AdamOptimizer
    if script == "dqn":
        return import_module("agents.dqn.dqn_agent").DqnAgent(
            env.time_step_spec(),
            action,
            import_module("networks.q_network").QNetwork(
                observation, action, fc_layer_params=(100,)
            ),
            adam(1e-3),
            target_update_tau=0.05,
            target_update_period=5,
            td_errors_loss_fn=import_module("utils.common").element_wise_squared_loss,
            gamma=0.99,
        )
    projection = import_module(
        "agents.sac.tanh_normal_projection_network"
    ).TanhNormalProjectionNetwork
    return import_module("agents.sac.sac_agent").SacAgent(
        env.time_step_spec(),
        action,
        import_module("agents.ddpg.critic_network").CriticNetwork(
            (observation, action), joint_fc_layer_params=(256, 256)
        ),
        import_module("networks.actor_distribution_network").ActorDistributionNetwork(
            observation, action, fc_layer_params=(256, 256), continuous_projection_net=projection
        ),
        *(adam(3e-4) for _ in range(3)),
        target_update_tau=0.005,
        gamma=0.99,
    )


def create_iteration_function(package: str, script: str) -> Callable[[], object]:
    """Returns a function that runs one iteration."""
    import tensorflow as tf

    def import_module(module: str) -> Any:
        return importlib.import_module(f"{package}.{module}")

    name, batch_size, _ = SCRIPTS[script]
    tf.random.set_seed(0)
    py_env = import_module("environments.suite_gym").load(name)
    py_env.seed(0)
    env = import_module("environments").TFPyEnvironment(py_env)
    agent = make_agent(import_module, script, env)
    agent.initialize()
    buffer = import_module("replay_buffers").TFUniformReplayBuffer(
        agent.collect_data_spec, 1, 100_000
    )
    driver = import_module("drivers.dynamic_step_driver").DynamicStepDriver
    function = import_module("utils.common").function
    random_policy = import_module("policies.random_tf_policy").RandomTFPolicy(
        env.time_step_spec(), env.action_spec()
    )
    function(driver(env, random_policy, [buffer.add_batch], num_steps=INITIAL_STEPS).run)()

    metrics = import_module("metrics.tf_metrics")
    observers = [
        buffer.add_batch,
        metrics.NumberOfEpisodes(),
        metrics.EnvironmentSteps(),
        metrics.AverageReturnMetric(),
        metrics.AverageEpisodeLengthMetric(),
    ]
    collect = function(driver(env, agent.collect_policy, observers, num_steps=1).run)
    agent.train = function(agent.train)
    batches = iter(buffer.as_dataset(batch_size, num_steps=2, num_parallel_calls=3).prefetch(3))
    train_step = function(lambda: agent.train(next(batches)[0]))
    time_step, state = None, agent.collect_policy.get_initial_state(1)

    def run_iteration() -> object:
        nonlocal time_step, state
        time_step, state = collect(time_step=time_step, policy_state=state)
        return train_step().loss

    return run_iteration


def measure_script(package: str, script: str, iterations: int) -> dict[str, Any]:
    run_iteration = create_iteration_function(package, script)
    start = time.perf_counter()
    for _ in range(WARM_UP_ITERATIONS):
        run_iteration()
    warm_up_end, cpu_start = time.perf_counter(), time.process_time()
    for _ in range(iterations):
        run_iteration()
    return {
        "steps_per_s": iterations / (time.perf_counter() - warm_up_end),
        "cpu_ms_per_step": 1000 * (time.process_time() - cpu_start) / iterations,
        "first_s": warm_up_end - start,
    }


def print_comparison(
    peer_python: str, scripts: list[str], options: list[str], repeats: int, name: str
) -> None:
    print("| Script | TF-Agents, steps/s | Ours, steps/s | Ratio | Warm-up: theirs, ours (s) |")
    print("|---|---|---|---|---|")
    for script in scripts:
        measurements: dict[str, Callable[[], dict[str, Any]]] = {
            package: functools.partial(
                timing.run_module, python, name, script, f"--package={package}", *options
            )
            for package, python in zip(PACKAGES, (peer_python, sys.executable), strict=True)
        }
        reference_runs, actual_runs = timing.run_interleaved(measurements, repeats).values()
        ratio = timing.compute_median(actual_runs, "steps_per_s") / timing.compute_median(
            reference_runs, "steps_per_s"
        )
        rates = " | ".join(
            timing.format_median_range(runs, "steps_per_s")
            for runs in (reference_runs, actual_runs)
        )
        warm_up_times = ", ".join(
            f"{timing.compute_median(runs, 'first_s'):.1f}"
            for runs in (reference_runs, actual_runs)
        )
        print(f"| {script.upper()} | {rates} | {ratio:.1f}x | {warm_up_times} |", flush=True)


def create_parser(
    description: str, scripts: Collection[str], repeats: int
) -> argparse.ArgumentParser:
    """Returns the argument parser of a benchmark that times `scripts` on both packages."""
    parser = argparse.ArgumentParser(description=description.splitlines()[0])
    parser.add_argument("script", nargs="?", choices=scripts, help="all by default")
    parser.add_argument("--package", choices=PACKAGES, help="time it alone, and print JSON")
    parser.add_argument("--peer_python", help="has TF-Agents; by default one is installed")
    parser.add_argument("--repeats", type=int, default=repeats)
    return parser


def run_benchmark(
    module: str,
    arguments: argparse.Namespace,
    scripts: Collection[str],
    time_script: Callable[[str], dict[str, Any]],
    options: Sequence[str] = (),
) -> None:
    """Times `--package` in this process, or else runs `module` with `options` for each package."""
    selected_scripts = [arguments.script] if arguments.script else list(scripts)
    os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "2")
    if arguments.package is None:
        python = arguments.peer_python or peers.ensure_interpreter("tf_agents")
        print_comparison(
            os.path.abspath(python), selected_scripts, list(options), arguments.repeats, module
        )
        return
    if arguments.package == "tf_agents":
        os.environ["TF_USE_LEGACY_KERAS"] = "1"
    for script in selected_scripts:
        print(json.dumps(time_script(script)))


def main() -> None:
    parser = create_parser(__doc__, SCRIPTS, repeats=3)
    parser.add_argument("--iterations", type=int, help="how many are timed")
    arguments = parser.parse_args()

    def time_script(script: str) -> dict[str, Any]:
        return measure_script(arguments.package, script, arguments.iterations or SCRIPTS[script][2])

    options = [f"--iterations={arguments.iterations}"] if arguments.iterations else []
    run_benchmark("off_policy", arguments, SCRIPTS, time_script, options)


if __name__ == "__main__":
    main()
