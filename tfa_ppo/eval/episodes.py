"""A policy's mean return over whole episodes, with a confidence interval."""

import dataclasses
import math
from collections.abc import Callable
from typing import Any

import numpy as np
import tree

from tfa_ppo._core.intervals import compute_mean_interval
from tfa_ppo._core.step_types import LAST
from tfa_ppo._numpy_inference.protocols import Environment, Listener, Policy
from tfa_ppo._rollout import evaluation
from tfa_ppo._rollout.episode_tracker import EpisodeTracker
from tfa_ppo._rollout.stop_conditions import argsort_by_episode_index
from tfa_ppo.errors import TrainingError, UserError
from tfa_ppo.trajectories.policy_step import PolicyStep
from tfa_ppo.trajectories.time_step import TimeStep

__all__ = ["EvaluationResult", "evaluate_policy"]

_BLOCK_LENGTH = 256


@dataclasses.dataclass(frozen=True)
class EvaluationResult:
    """The undiscounted return and the length of each episode.

    Episode n of a batch of B ran in environment `n % B`.
    """

    returns: np.ndarray
    lengths: np.ndarray

    def summary(self) -> dict[str, Any]:
        """Returns JSON-serializable statistics. `ci95` is a half width; None for one episode."""
        mean, half_width = compute_mean_interval(self.returns)
        return {
            "mean_return": mean,
            "ci95": half_width if math.isfinite(half_width) else None,
            "episodes": len(self.returns),
            "std_return": float(np.std(self.returns)),
            "min_return": float(np.min(self.returns)),
            "max_return": float(np.max(self.returns)),
            "mean_length": float(np.mean(self.lengths)),
            "returns": np.asarray(self.returns, float).tolist(),
            "lengths": np.asarray(self.lengths, int).tolist(),
        }


def evaluate_policy(
    env: Environment,
    policy: Policy,
    episodes: int,
    *,
    on_step: Callable[[TimeStep], None] | None = None,
    on_transition: Listener | None = None,
) -> EvaluationResult:
    """Resets `env` and runs `policy` for exactly `episodes` episodes.

    Each environment of a batch has a fixed quota. Keeping the first episodes to finish instead
    would favor short ones. As under a driver, the environment gets actions within their bounds,
    and each episode starts from the policy's initial state.

    Args:
        env: A Python environment, batched or not, or a TF environment.
        policy: A TF policy, a loaded one, or a Python policy that matches `env`.
        episodes: How many episodes to run in all.
        on_step: Called with the batched NumPy time step after the reset and after every step.
        on_transition: Called with each batched time step, the policy's step and the next time
            step. Once an environment has completed its quota, its steps are boundary rows.
    """
    reward_spec = env.time_step_spec().reward
    if tree.is_nested(reward_spec) or len(reward_spec.shape):
        raise UserError(f"evaluate_policy requires a scalar reward, not {reward_spec}; sum it.")
    tracker = EpisodeTracker()
    pending_steps: list[tuple[np.ndarray, ...]] = []
    env_indices: list[int] = []  # The environment of each episode that has ended.

    def record_step(time_step: TimeStep, action: PolicyStep, next_time_step: TimeStep) -> None:
        if on_transition:
            on_transition(time_step, action, next_time_step)
        pending_steps.append((time_step.step_type, next_time_step.step_type, next_time_step.reward))
        if len(pending_steps) == _BLOCK_LENGTH:
            env_indices.extend(_flush_steps(pending_steps, tracker))

    evaluation.run_episodes(
        env, policy, episodes, record_step, on_step=on_step, rewards_only=not on_transition
    )
    env_indices.extend(_flush_steps(pending_steps, tracker))
    order = argsort_by_episode_index(env_indices)
    returns, lengths = tracker.pop()
    return EvaluationResult(returns[order], lengths[order])


def _flush_steps(pending_steps: list[tuple[np.ndarray, ...]], tracker: EpisodeTracker) -> list[int]:
    """Moves `pending_steps`, tuples of step type, next step type and reward, to `tracker`.

    Returns:
        The environment index of each episode that ended, in the tracker's order.

    Raises:
        TrainingError: If a reward is not finite.
    """
    if not pending_steps:
        return []
    step_type, next_step_type, reward = (np.array(x).T for x in zip(*pending_steps, strict=True))
    pending_steps.clear()
    nonfinite_indices = np.argwhere((~np.isfinite(reward) & (step_type != LAST)).T)
    if len(nonfinite_indices):
        time_index, env_index = nonfinite_indices[0]
        tracker.add_rows(
            step_type[:, :time_index], next_step_type[:, :time_index], reward[:, :time_index]
        )
        raise TrainingError(
            f"Environment {env_index} gave {reward[env_index, time_index]} in reward, "
            f"{tracker.get_current_length(env_index) + 1} steps into an evaluation episode."
        )
    tracker.add_rows(step_type, next_step_type, reward)
    return np.nonzero(((step_type != LAST) & (next_step_type == LAST)).T)[1].tolist()
