"""Solves CartPole from a TensorFlow buffer, structured like a TF-Agents script.

python -m drivers.cartpole_tf_buffer --reader={gather_all,as_dataset}
"""

from drivers import cartpole
from drivers.cartpole import NUM_ENVS, ROLLOUT_STEPS
from tfa_ppo.drivers.dynamic_step_driver import DynamicStepDriver
from tfa_ppo.environments import TFPyEnvironment
from tfa_ppo.replay_buffers import TFUniformReplayBuffer
from tfa_ppo.utils import common


def main(reader: str = "gather_all", seed: int = 0) -> float:
    """Returns the greedy policy's mean return."""
    agent = cartpole.make_agent(seed)
    # Boundary rows do not count as steps, so the driver adds a variable number of extra batches.
    buffer = TFUniformReplayBuffer(cartpole.get_data_spec(agent), NUM_ENVS, 2 * ROLLOUT_STEPS)

    with cartpole.make_env(NUM_ENVS, seed) as batched_env:
        driver = DynamicStepDriver(
            TFPyEnvironment(batched_env),
            agent.collect_policy,
            [buffer.add_batch],
            num_steps=NUM_ENVS * ROLLOUT_STEPS,
        )

        # Wrapping is optional here: the driver and the agent are as fast without it.
        @common.function
        def train_from_gather_all() -> None:
            time_step, _ = driver.run()
            agent.train(buffer.gather_all(), final_time_step=time_step)
            buffer.clear()

        dataset = buffer.as_dataset(NUM_ENVS, ROLLOUT_STEPS, single_deterministic_pass=True)

        def train_from_dataset() -> None:
            # A pass yields only complete windows, so collect exactly one window.
            time_step, _ = driver.run(maximum_iterations=ROLLOUT_STEPS)
            for experience, _ in dataset:
                agent.train(experience, final_time_step=time_step)
            buffer.clear()

        run_iteration = train_from_gather_all if reader == "gather_all" else train_from_dataset
        return cartpole.train_until_solved(agent, run_iteration, seed)


if __name__ == "__main__":
    main(**cartpole.parse_arguments(__doc__))
