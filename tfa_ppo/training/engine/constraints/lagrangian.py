"""Turns each rollout into the cost advantages and multipliers that the agent's update takes."""

import dataclasses
import logging
from collections.abc import Mapping
from typing import Any, cast

import numpy as np
import tensorflow as tf

from tfa_ppo._core import messages, model_variables, tracing
from tfa_ppo._core.step_types import LAST
from tfa_ppo._env_runtime.adapters.env_adapter import derive_seed
from tfa_ppo._env_runtime.pools.pool import Pool
from tfa_ppo._optimization.training_batch import CostAdvantages
from tfa_ppo.agents.ppo._cost_critic import CostCritic
from tfa_ppo.agents.ppo.ppo_agent import PPOAgent
from tfa_ppo.errors import UserError
from tfa_ppo.training.components import agent_factory
from tfa_ppo.training.config import PPOConfig
from tfa_ppo.training.config.constraints import Constraint, parse_constraints
from tfa_ppo.training.engine.constraints import costs
from tfa_ppo.training.engine.constraints.final_costs import FinalCostRedistributor
from tfa_ppo.training.engine.constraints.multiplier import MAX_MULTIPLIER, MultiplierController
from tfa_ppo.training.engine.rollouts.protocol import Rollout, WorkerGroup

_LOG = logging.getLogger(__name__)
# If no episode ends, a key that has not appeared in this many steps is an error too.
_MAX_STEPS_WITHOUT_KEY = 20_000


class Lagrangian:
    """The cost critics and Lagrange multipliers of a single-agent run's `config.constraints`.

    Args:
        config: The run's settings, with every default filled in.
        agent: The agent that is trained under the constraints.
        pool: This worker's environments.
        worker_group: The workers, which all hold the same critics and multipliers.
    """

    def __init__(
        self, config: PPOConfig, agent: PPOAgent, pool: Pool, worker_group: WorkerGroup
    ) -> None:
        if not tracing.is_library_code(agent._train):
            raise UserError(
                f"constraints cannot apply to agent={type(agent).__name__}, which overrides "
                "_train; override get_loss or one of its terms instead."
            )
        self._pool = pool
        self._terms = [
            _ConstraintTerm(constraint, config, agent, pool.size, worker_group, index)
            for index, constraint in enumerate(parse_constraints(config.constraints))
        ]
        self._info_keys = sorted({key for term in self._terms if (key := term.constraint.info_key)})

    def start_rollout(self) -> None:
        """Makes the environments record the constrained values of `info`."""
        costs.start_recording(self._pool, self._info_keys)

    def train(self, rollout: Rollout, step: int, is_actor_frozen: bool) -> CostAdvantages:
        """Updates the cost critics and multipliers. Call it before the agent's update.

        Args:
            rollout: The rows since `start_rollout`.
            step: The run's environment steps before them.
            is_actor_frozen: Whether the policy cannot respond, so that no multiplier changes.
        """
        info = costs.read_recorded_info(self._pool, self._info_keys, rollout.experience.step_type)
        advantages = [term.train(rollout, info, step, is_actor_frozen) for term in self._terms]
        multipliers = [term.controller.multiplier for term in self._terms]
        return CostAdvantages(tf.stack(advantages), tf.constant(multipliers, tf.float32))

    def get_metrics(self) -> dict[str, float | None]:
        """Returns each constraint's mean and multiplier in the last iteration."""
        return {name: value for term in self._terms for name, value in term.metrics.items()}

    def get_state(self) -> list[dict[str, Any]]:
        """Returns the state of each constraint, in the order of `config.constraints`."""
        return [term.get_state() for term in self._terms]

    def set_state(self, state: list[dict[str, Any]]) -> None:
        """Restores the result of `get_state`."""
        for term, term_state in zip(self._terms, state, strict=True):
            term.set_state(term_state)


class _ConstraintTerm:
    """One constraint's term of the Lagrangian. `index` selects its seed."""

    def __init__(
        self,
        constraint: Constraint,
        config: PPOConfig,
        agent: PPOAgent,
        env_count: int,
        worker_group: WorkerGroup,
        index: int,
    ) -> None:
        self.constraint, self._worker_group = constraint, worker_group
        self.controller = MultiplierController()
        self.metrics: dict[str, float | None] = {}
        self._tracker = costs.CostTracker(constraint)
        self._has_been_reported = False
        self._has_warned = bool(worker_group.rank)  # Only the chief warns.
        seed = derive_seed(config.seed, index)
        self._critic = CostCritic(
            agent,
            agent_factory.build_auxiliary_critic(agent, seed),
            cast(float, config.learning_rate),
            seed,
        )
        self._redistributor = None
        if constraint.aggregation == "final":
            self._redistributor = FinalCostRedistributor(
                agent, env_count, cast(int, config.rollout_steps), derive_seed(seed)
            )

    def train(
        self, rollout: Rollout, info: costs.RecordedInfo, step: int, is_actor_frozen: bool
    ) -> tf.Tensor:
        """Updates the multiplier, the cost critic and `metrics`; see `Lagrangian.train`.

        Returns the `[B, T]` standardized cost advantages.
        """
        rows, constraint = rollout.experience, self.constraint
        measured = self._tracker.measure_rollout(rows, info.values)
        violations = measured.violations
        episode_count, report_count, value_sum, value_count, *moments = self._worker_group.sum(
            [
                int(np.count_nonzero(rows.next_step_type == LAST)),
                int(np.count_nonzero(measured.is_reported)),
                *(measured.value_sum, measured.value_count),
                *(len(violations), violations.sum(), np.square(violations).sum()),
            ]
        )
        self._has_been_reported |= bool(report_count)
        is_overdue = constraint.aggregation != "final" and step >= _MAX_STEPS_WITHOUT_KEY
        if not self._has_been_reported and (episode_count or is_overdue):
            raise UserError(_describe_missing_key(constraint, info.seen_keys))
        if not is_actor_frozen:
            self.controller.update_multiplier(*map(float, moments))
        if self.controller.integral == MAX_MULTIPLIER and not self._has_warned:
            self._has_warned = True
            _LOG.warning(
                "At step %s, the constraint %s is still violated with its multiplier at the "
                "maximum of %g. It may be infeasible; loosen the bound.",
                *(f"{step:,}", constraint, MAX_MULTIPLIER),
            )
        step_costs = measured.costs
        if self._redistributor:
            step_costs = self._redistributor.redistribute_costs(
                rollout, measured, bool(report_count)
            )
        estimates = self._critic.train(
            rows._replace(reward=step_costs.astype(np.float32)), rollout.final_time_step
        )
        self.metrics = {
            constraint.metric: float(value_sum / value_count) if value_count else None,
            f"multiplier/{constraint}": self.controller.multiplier,
            f"cost_explained_variance/{constraint}": float(estimates.explained_variance),
        }
        return estimates.advantages

    def get_state(self) -> dict[str, Any]:
        return {
            "controller": dataclasses.asdict(self.controller),
            "episodes": self._tracker.get_state(),
            "has_been_reported": self._has_been_reported,
            "critic": model_variables.get_state(self._critic.get_variables()),
            "cost_model": self._redistributor.get_state() if self._redistributor else None,
        }

    def set_state(self, state: Mapping[str, Any]) -> None:
        self.controller = MultiplierController(**state["controller"])
        self._tracker.set_state(state["episodes"])
        self._has_been_reported = state["has_been_reported"]
        model_variables.set_state(self._critic.get_variables(), state["critic"])
        if self._redistributor:
            self._redistributor.set_state(state["cost_model"])


def _describe_missing_key(constraint: Constraint, seen_keys: set[str]) -> str:
    """Returns the error message for a constraint whose `info_key` no step has reported."""
    key = str(constraint.info_key)
    if key in seen_keys:
        return (
            f"The constraint {constraint} needs info[{key!r}] on an episode's last step, but only "
            f"other steps have it; report it there, or constrain info/sum/{key} or info/{key}."
        )
    seen = f"the keys seen are {', '.join(sorted(seen_keys))}" if seen_keys else "info has none"
    hint = messages.format_suggestion(key, seen_keys) or (
        " Report a rare cost as 0 on the other steps." if constraint.aggregation == "sum" else ""
    )
    return f"The constraint {constraint} needs a number in info[{key!r}], but {seen}.{hint}"
