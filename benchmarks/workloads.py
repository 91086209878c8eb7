"""The benchmark workloads. Peers import this module, so it uses only the standard library."""

from typing import NamedTuple


class Workload(NamedTuple):
    """One PPO iteration, with separate tanh actor and critic unless the env is an Atari game."""

    env: str
    num_envs: int
    rollout_steps: int
    epochs: int
    minibatches: int
    hidden_sizes: tuple[int, ...] = (64, 64)
    memory_size: int = 0  # Of an LSTM in each network.

    @property
    def rows(self) -> int:
        return self.num_envs * self.rollout_steps

    @property
    def batch_size(self) -> int:
        return self.rows // self.minibatches

    @property
    def is_atari(self) -> bool:
        return self.env.startswith("ALE/")


WORKLOADS = {
    "small": Workload("CartPole-v1", 8, 128, 4, 4),
    "wide": Workload("CartPole-v1", 64, 128, 4, 4),
    "mujoco": Workload("HalfCheetah-v5", 1, 2048, 10, 32),
    "256x256": Workload("HalfCheetah-v5", 8, 256, 10, 8, (256, 256)),
    "recurrent": Workload("CartPole-v1", 8, 128, 4, 4, memory_size=64),
    "atari": Workload("ALE/Pong-v5", 8, 128, 4, 4, (512,)),
}
