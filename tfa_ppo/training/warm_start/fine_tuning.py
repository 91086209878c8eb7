"""The critic warm-up that precedes PPO's first change to a cloned or loaded policy.

A new critic's advantages are mostly its own error, and a policy that follows them gets worse.
"""

from typing import cast

from tfa_ppo.training.config import PPOConfig

_WARMUP_ITERATIONS = 10
_MAX_WARMUP_FRACTION = 0.1  # Of `total_steps`.


def get_warmup_steps(config: PPOConfig) -> int:
    """Returns the step before which an iteration trains only the critics.

    Args:
        config: The run's settings, with `rollout_steps` resolved.
    """
    if config.critic_warmup_steps is not None:
        return config.critic_warmup_steps
    if not config._is_warm_start:
        return 0
    iteration_steps = config.workers * config.num_envs * cast(int, config.rollout_steps)
    max_iterations = int(_MAX_WARMUP_FRACTION * config.total_steps / iteration_steps)
    return min(_WARMUP_ITERATIONS, max_iterations) * iteration_steps
