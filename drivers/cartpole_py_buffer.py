"""Solves CartPole from a NumPy buffer: Python environments, `RolloutDriver`, `PPOClipAgent`.

python -m drivers.cartpole_py_buffer --reader={gather_all,as_dataset}
"""

from drivers import cartpole
from drivers.cartpole import NUM_ENVS, ROLLOUT_STEPS
from tfa_ppo.drivers.rollout_driver import RolloutDriver
from tfa_ppo.replay_buffers import PyUniformReplayBuffer


def main(reader: str = "gather_all", seed: int = 0) -> float:
    """Returns the greedy policy's mean return."""
    agent = cartpole.make_agent(seed)
    buffer = PyUniformReplayBuffer(
        cartpole.get_data_spec(agent), ROLLOUT_STEPS, batch_size=NUM_ENVS
    )
    # One element holds the whole rollout. The dataset rereads the buffer on each pass.
    dataset = buffer.as_dataset(NUM_ENVS, ROLLOUT_STEPS, single_deterministic_pass=True)

    with cartpole.make_env(NUM_ENVS, seed) as env:
        driver = RolloutDriver(env, agent.collect_policy, [buffer.add_batch], ROLLOUT_STEPS)

        def run_iteration() -> None:
            time_step, _ = driver.run()
            experience = buffer.gather_all() if reader == "gather_all" else next(iter(dataset))
            agent.train(experience, final_time_step=time_step)
            buffer.clear()

        return cartpole.train_until_solved(agent, run_iteration, seed)


if __name__ == "__main__":
    main(**cartpole.parse_arguments(__doc__))
