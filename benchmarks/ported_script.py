"""Times one TF-Agents-style PPO script on either package, and prints one JSON object.

    python -m benchmarks.ported_script --package={tf_agents,tfa_ppo} [--iterations=100]

An iteration collects 1,024 steps from 8 CartPole environments and trains 64x64 networks on them
for 4 full-batch epochs. Only the package name differs between the two runs.
"""

import argparse
import importlib
import json
import os
import time
from collections.abc import Callable
from typing import Any

import tfa_ppo  # noqa: F401  # Patches TF-Agents' discrete actor for NumPy 2.5.

NUM_ENVS = 8
STEPS = 1024
WARM_UP_ITERATIONS = 5


def create_iteration_function(package: str) -> Callable[[], int]:
    """Returns a function that runs one iteration and returns the number of collected steps."""
    import tensorflow as tf

    def import_module(module: str) -> Any:
        return importlib.import_module(f"{package}.{module}")

    tf.random.set_seed(0)
    envs = [import_module("environments.suite_gym").load("CartPole-v1") for _ in range(NUM_ENVS)]
    for index, py_env in enumerate(envs):
        py_env.seed(index)
    # In both packages, threads slow down an environment that is written in Python.
    batch = import_module("environments").BatchedPyEnvironment(envs, multithreading=False)
    env = import_module("environments").TFPyEnvironment(batch)
    agent = import_module("agents").PPOClipAgent(
        env.time_step_spec(),
        env.action_spec(),
        tf.compat.v1.train.AdamOptimizer(1e-3),
        import_module("networks.actor_distribution_network").ActorDistributionNetwork(
            env.observation_spec(), env.action_spec(), fc_layer_params=(64, 64)
        ),
        import_module("networks.value_network").ValueNetwork(
            env.observation_spec(), fc_layer_params=(64, 64)
        ),
        importance_ratio_clipping=0.2,
        use_gae=True,
        num_epochs=4,
    )
    agent.initialize()
    buffer = import_module("replay_buffers").TFUniformReplayBuffer(
        agent.collect_data_spec, NUM_ENVS, max_length=2 * STEPS // NUM_ENVS
    )
    driver = import_module("drivers.dynamic_step_driver").DynamicStepDriver(
        env, agent.collect_policy, [buffer.add_batch], num_steps=STEPS
    )
    # The same three calls are compiled in TF-Agents' PPO example.
    function = import_module("utils.common").function
    driver.run = function(driver.run, autograph=False)
    agent.train = function(agent.train, autograph=False)

    @function
    def train_step() -> Any:
        experience = buffer.gather_all()
        agent.train(experience)
        return experience.is_boundary()

    def run_iteration() -> int:
        driver.run()
        boundaries = train_step()
        buffer.clear()
        return int((~boundaries.numpy()).sum())

    return run_iteration


def measure_script(package: str, iterations: int) -> dict[str, Any]:
    """Times `iterations` after the warm-up, including recompilation for new rollout lengths."""
    run_iteration = create_iteration_function(package)
    start = time.perf_counter()
    for _ in range(WARM_UP_ITERATIONS):
        run_iteration()
    warm_up_end = time.perf_counter()
    steps = sum(run_iteration() for _ in range(iterations))
    return {
        "steps_per_s": steps / (time.perf_counter() - warm_up_end),
        "first_s": warm_up_end - start,
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--package", choices=("tf_agents", "tfa_ppo"), required=True)
    parser.add_argument("--iterations", type=int, default=100, help="how many are timed")
    arguments = parser.parse_args()
    os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "2")
    if arguments.package == "tf_agents":
        os.environ["TF_USE_LEGACY_KERAS"] = "1"
    print(json.dumps(measure_script(arguments.package, arguments.iterations)))


if __name__ == "__main__":
    main()
