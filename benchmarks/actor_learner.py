"""Times programs written on Actor and Learner with both packages, and prints a table.

    python -m benchmarks.actor_learner [ppo|dqn|sac] [--peer_python=.venv-tf-agents/bin/python]

The loops and sizes are those of TF-Agents' examples. Both packages use `tfa_ppo.reverb`, because
dm-reverb does not run on this TensorFlow version; `reverb_tables` compares the two.
"""

import functools
import importlib
import tempfile
import time
from collections.abc import Callable
from typing import Any

from benchmarks import off_policy

# The environment name, the steps per iteration, and the number of timed iterations.
SCRIPTS = {
    "ppo": ("Pendulum-v1", 2000, 3),
    "dqn": ("CartPole-v1", 1, 1000),
    "sac": ("Pendulum-v1", 1, 300),
}
WARM_UP_ITERATIONS = 2


def make_ppo_agent(import_module: Callable[[str], Any], env: Any) -> Any:
    import tensorflow as tf

    observation, action, time_step = import_module("train.utils.spec_utils").get_tensor_specs(env)
    builder = import_module("agents.ppo.ppo_actor_network").PPOActorNetwork()
    return import_module("agents.ppo.ppo_clip_agent").PPOClipAgent(
        time_step,
        action,
        tf.compat.v1.train.AdamOptimizer(3e-4, epsilon=1e-5),
        builder.create_sequential_actor_net((64, 64), action),
        import_module("networks.value_network").ValueNetwork(observation, fc_layer_params=(64, 64)),
        importance_ratio_clipping=0.2,
        num_epochs=1,
        use_gae=True,
        use_td_lambda_return=True,
        gradient_clipping=0.5,
        compute_value_and_advantage_in_train=False,
        update_normalizers_in_train=False,
    )


def create_iteration_function(package: str, script: str, directory: str) -> Callable[[], None]:
    """Returns a function that runs one iteration of `script`, writing summaries to `directory`."""
    from tfa_ppo.train.utils.replay_buffer_utils import get_reverb_buffer_and_observer

    def import_module(module: str) -> Any:
        return importlib.import_module(f"{package}.{module}")

    name, steps, _ = SCRIPTS[script]
    env = import_module("environments.suite_gym").load(name)
    if script == "ppo":
        agent = make_ppo_agent(import_module, env)
    else:
        agent = off_policy.make_agent(
            import_module, script, import_module("environments").TFPyEnvironment(env)
        )
    # A PPO item is an episode with its boundary row. The table holds one iteration's episodes.
    length, stride, capacity = (201, 201, steps // 200) if script == "ppo" else (2, 1, 100_000)
    buffer, observer = get_reverb_buffer_and_observer(
        agent.collect_data_spec, length, replay_capacity=capacity, stride_length=stride
    )
    step = agent.train_step_counter
    policy = import_module("policies.py_tf_eager_policy").PyTFEagerPolicy(
        agent.collect_policy, True
    )
    metrics = import_module("train.actor").collect_metrics(10)
    actor = import_module("train.actor").Actor(
        env, policy, step, steps, observers=[observer], metrics=metrics, summary_dir=directory
    )
    if script == "ppo":
        dataset_fn = functools.partial(
            buffer.as_dataset, 1, sequence_preprocess_fn=agent.preprocess_sequence
        )
        learner = import_module("train.ppo_learner").PPOLearner(
            directory, step, agent, dataset_fn, dataset_fn, capacity, 10, 64, steps
        )
    else:
        for _ in range(100):
            actor.run()
        batch_size = off_policy.SCRIPTS[script][1]
        learner = import_module("train.learner").Learner(
            directory, step, agent, lambda: buffer.as_dataset(batch_size, num_steps=2).prefetch(3)
        )

    # The default argument keeps the server alive: it stops when it is garbage-collected.
    def run_iteration(_server: object = buffer.local_server) -> None:
        actor.run()
        learner.run()

    return run_iteration


def measure_script(package: str, script: str) -> dict[str, Any]:
    _, steps, iterations = SCRIPTS[script]
    with tempfile.TemporaryDirectory() as directory:
        start = time.perf_counter()
        run_iteration = create_iteration_function(package, script, directory)
        for _ in range(WARM_UP_ITERATIONS):
            run_iteration()
        warm_up_end, cpu_start = time.perf_counter(), time.process_time()
        for _ in range(iterations):
            run_iteration()
        return {
            "steps_per_s": steps * iterations / (time.perf_counter() - warm_up_end),
            "cpu_ms_per_step": 1000 * (time.process_time() - cpu_start) / (steps * iterations),
            "first_s": warm_up_end - start,
            "first_cpu_s": cpu_start,
        }


def main() -> None:
    arguments = off_policy.create_parser(__doc__, SCRIPTS, repeats=1).parse_args()
    time_script = functools.partial(measure_script, arguments.package)
    off_policy.run_benchmark("actor_learner", arguments, SCRIPTS, time_script)


if __name__ == "__main__":
    main()
