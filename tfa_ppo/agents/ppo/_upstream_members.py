"""The private members of TF-Agents' `PPOAgent` that copies of its methods use."""

import dataclasses
from typing import Any

import tensorflow as tf

from tfa_ppo._core.nests import Nest, NestOf, ValueNest
from tfa_ppo.agents import data_converter
from tfa_ppo.agents.ppo._actor_critic import ActorCritic
from tfa_ppo.agents.tf_agent import TFAgent
from tfa_ppo.distributions import ops
from tfa_ppo.distributions._conditional import Head
from tfa_ppo.errors import UserError
from tfa_ppo.trajectories.time_step import TimeStep
from tfa_ppo.trajectories.trajectory import Trajectory


class _Setting:
    """A descriptor that reads and assigns a field of the agent's `Settings`.

    Until `PPOAgent.__init__` has created the settings, it acts as an ordinary attribute.

    Args:
        argument: The constructor's argument, if it is not the attribute's name without the `_`.
        is_read_only: Whether the value determines the agent's specs or variables.
    """

    def __init__(self, argument: str | None = None, *, is_read_only: bool = False) -> None:
        self._argument, self._is_read_only = argument, is_read_only

    def __set_name__(self, owner: type, name: str) -> None:
        self._name, self._field = name, self._argument or name.removeprefix("_")

    def __get__(self, agent: Any, owner: type | None = None) -> Any:
        """Returns the field's value in `agent._settings`, with None as 0.0."""
        if agent is None:
            return self
        if self._name in vars(agent) and "_settings" not in vars(agent):
            return vars(agent)[self._name]
        value = getattr(agent._settings, self._field)
        return 0.0 if value is None else value

    def __set__(self, agent: object, value: object) -> None:
        """Validates `value` and assigns the field; raises if it changes a read-only one."""
        settings = vars(agent).get("_settings")
        if settings is None:
            vars(agent)[self._name] = value
            return
        if self._is_read_only and value != self.__get__(agent):
            raise UserError(
                f"{self._name}={value!r} cannot be assigned after construction; pass "
                f"{self._field} to the constructor."
            )
        dataclasses.replace(settings, **{self._field: value})  # Validates the value.
        if tracker := vars(agent).get("_attribute_tracker"):
            tracker.warn_if_ineffective(vars(settings), self._field, value)
        setattr(settings, self._field, value)


class UpstreamMembers(TFAgent):
    """Private members for subclasses that were written for TF-Agents. This package calls none."""

    _networks: ActorCritic

    _adaptive_kl_target = _Setting()
    _adaptive_kl_tolerance = _Setting()
    _compute_value_and_advantage_in_train = _Setting(is_read_only=True)
    _discount_factor = _Setting()
    _entropy_regularization = _Setting()
    _gradient_clipping = _Setting()
    _importance_ratio_clipping = _Setting()
    _initial_adaptive_kl_beta = _Setting(is_read_only=True)
    _kl_cutoff_coef = _Setting()
    _kl_cutoff_factor = _Setting()
    _lambda = _Setting("lambda_value")
    _log_prob_clipping = _Setting()
    _num_epochs = _Setting()
    _policy_l2_reg = _Setting()
    _reward_norm_clipping = _Setting()
    _shared_vars_l2_reg = _Setting()
    _use_gae = _Setting()
    _use_td_lambda_return = _Setting()
    _value_clipping = _Setting()
    _value_function_l2_reg = _Setting()
    _value_pred_loss_coef = _Setting()

    @property
    def _action_distribution_spec(self) -> Nest:
        actor = self._networks.actor
        return actor.output_spec if hasattr(actor, "output_spec") else actor.create_variables()

    def _as_trajectory(self, experience: ValueNest) -> Trajectory:
        return data_converter.AsTrajectory(self.data_context)(experience)

    def _kl_divergence(
        self,
        time_steps: TimeStep,
        action_distribution_parameters: ValueNest,
        current_policy_distribution: NestOf[Head],
    ) -> tf.Tensor:
        """Returns each row's KL(collect policy || current policy)."""
        new = current_policy_distribution
        old = ops.with_parameters(new, action_distribution_parameters)
        return ops.kl(old, new, len(time_steps.step_type.shape))
