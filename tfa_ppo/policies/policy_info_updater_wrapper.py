"""Adds user-defined fields to a policy's `info`."""

from collections.abc import Callable, Mapping

import tensorflow as tf

from tfa_ppo._core.nests import Nest, ValueNest
from tfa_ppo._core.spec_checks import SpecNest
from tfa_ppo.errors import UserError
from tfa_ppo.policies.tf_policy import TFPolicy
from tfa_ppo.trajectories.policy_step import PolicyStep
from tfa_ppo.trajectories.time_step import TimeStep
from tfa_ppo.typing.types import Seed

__all__ = ["PolicyInfoUpdaterWrapper"]

type UpdaterFnType = Callable[[PolicyStep], Mapping[str, Nest]]


class PolicyInfoUpdaterWrapper(TFPolicy):
    """Merges the dict `updater_fn(step)` into the info of each step.

    Args:
        policy: The policy to wrap.
        info_spec: The specs of the merged info, including the wrapped policy's fields.
        updater_fn: Maps the wrapped policy's step to the additional fields.
        name: The module's name.
    """

    calls_user_code = True  # So eager drivers do not trace it.

    def __init__(
        self,
        policy: TFPolicy,
        info_spec: SpecNest,
        updater_fn: UpdaterFnType,
        name: str | None = None,
    ) -> None:
        super().__init__(
            policy.time_step_spec,
            policy.action_spec,
            policy.policy_state_spec,
            info_spec,
            clip=False,
            emit_log_probability=policy.emit_log_probability,
            automatic_state_reset=False,  # The wrapped policy resets it.
            name=name,
            seed=0,
        )
        self._wrapped_policy = policy
        self._updater_fn = updater_fn

    def apply_value_network(self, *args: object, **kwargs: object) -> Nest:
        return self._wrapped_policy.apply_value_network(*args, **kwargs)

    def _variables(self) -> list[tf.Variable]:
        return self._wrapped_policy.variables()

    def _get_initial_state(self, batch_size: int | tf.Tensor | None) -> ValueNest:
        return self._wrapped_policy.get_initial_state(batch_size)

    def _action(
        self, time_step: TimeStep, policy_state: ValueNest, seed: Seed | None = None
    ) -> PolicyStep:
        return self._update_info(self._wrapped_policy.action(time_step, policy_state, seed))

    def _distribution(self, time_step: TimeStep, policy_state: ValueNest) -> PolicyStep:
        return self._update_info(self._wrapped_policy.distribution(time_step, policy_state))

    def _update_info(self, step: PolicyStep) -> PolicyStep:
        """Merges `updater_fn(step)` into the info; raises if its keys differ from `info_spec`'s."""
        info = {**dict(step.info), **self._updater_fn(step)}
        if info.keys() != self.info_spec.keys():
            raise UserError(
                f"The info has the keys {sorted(info)} and info_spec {sorted(self.info_spec)}; "
                "list the wrapped policy's and the new ones."
            )
        return step._replace(info=info)
