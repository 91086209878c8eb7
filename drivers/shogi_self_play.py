"""Trains small networks on shogi by self-play, and reports the memory usage of the rollouts.

python -m drivers.shogi_self_play
"""

import math
import time
from typing import Any

import tfa_ppo
from drivers import board_networks
from drivers.shogi_env import Shogi
from specs import shogi


def main(
    moves: int = 100_000, num_envs: int = 16, max_moves: int = 320, **settings: Any
) -> dict[str, float]:
    """Trains for `moves`. The environment raises on an illegal move, and the agent on a NaN."""
    config = tfa_ppo.PPOConfig(
        env=Shogi,
        env_kwargs={"max_moves": max_moves},
        total_steps=moves,
        num_envs=num_envs,
        rollout_steps=56,
        epochs=1,
        batch_size=128,
        actor_network=board_networks.narrow_actor,
        critic_network=board_networks.narrow_critic,
        pool_probability=0.1,
        **settings,
    )
    start_time, rows = time.perf_counter(), []
    with tfa_ppo.MultiAgentTrainer(config) as trainer:
        while trainer.step < moves:
            rows.append(trainer.train_one_step())
    specs = shogi.OBSERVATION_SPEC.values()
    raw_bytes = sum(math.prod(spec.shape) * spec.dtype.itemsize for spec in specs) / len(rows)
    report = {
        "moves": trainer.step,
        "games": sum(row["episodes"] for row in rows),
        "updates": len(rows),
        "finite_losses": sum(math.isfinite(row["loss"]) for row in rows),
        "storage_mb": trainer.storage_bytes / 1e6,
        "storage_over_raw_played": trainer.storage_bytes / (raw_bytes * trainer.step),
        # The frozen opponents' moves are played but not trained on.
        "storage_over_raw_trained": trainer.storage_bytes
        / (raw_bytes * sum(row["agent_steps"] for row in rows)),
        "wall_s": time.perf_counter() - start_time,
    }
    for name, value in report.items():
        print(f"{name}: {round(value, 3):,}")
    return report


if __name__ == "__main__":
    main()
