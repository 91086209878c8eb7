"""Exploration by sampling from logits scaled with a temperature."""

import tensorflow as tf
from tensorflow_probability.python.distributions import Categorical, Distribution

from tfa_ppo._core.nests import ValueNest
from tfa_ppo.distributions import _categorical
from tfa_ppo.errors import UserError
from tfa_ppo.policies._exploring import ExploringPolicy, MutableHyperparameter
from tfa_ppo.policies.tf_policy import TFPolicy
from tfa_ppo.trajectories.policy_step import PolicyStep
from tfa_ppo.trajectories.time_step import TimeStep
from tfa_ppo.typing.types import FloatOrReturningFloat

__all__ = ["BoltzmannPolicy"]


class BoltzmannPolicy(ExploringPolicy):
    """Divides the logits of `policy` by `temperature`: a number, a variable or a function.

    Args:
        policy: A policy whose distributions have logits.
        temperature: Positive; a function takes no arguments. None leaves the logits unchanged.
        name: The module's name.
    """

    def __init__(
        self,
        policy: TFPolicy,
        temperature: FloatOrReturningFloat | None = 1.0,
        name: str | None = None,
    ) -> None:
        if isinstance(temperature, int | float) and not temperature > 0:
            raise UserError(f"temperature is {temperature}; pass a positive number.")
        super().__init__(policy, temperature, clip=False, name=name)
        self._hyperparameter = MutableHyperparameter("temperature")
        self._temperature = temperature

    @property
    def _temperature(self) -> FloatOrReturningFloat | None:
        return self._hyperparameter.value

    @_temperature.setter
    def _temperature(self, temperature: FloatOrReturningFloat | None) -> None:
        self._hyperparameter = self._hyperparameter.update(temperature)
        self.calls_user_code = callable(temperature)

    def _distribution(self, time_step: TimeStep, policy_state: ValueNest) -> PolicyStep:
        step = PolicyStep(*self.wrapped_policy.distribution(time_step, policy_state))
        if self._temperature is None:
            return step
        temperature = self._hyperparameter.read()

        def apply_temperature(head: Distribution) -> Distribution:
            if not isinstance(head, Categorical):
                return head.copy(logits=head.logits / temperature)
            logits = _categorical.get_logits(head)
            return _categorical.with_logits(head, logits / tf.cast(temperature, logits.dtype))

        return step._replace(action=tf.nest.map_structure(apply_temperature, step.action))
