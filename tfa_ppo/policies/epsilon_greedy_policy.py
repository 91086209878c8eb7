"""Epsilon-greedy exploration, in TensorFlow."""

from collections.abc import Sequence

import numpy as np
import tensorflow as tf

from tfa_ppo._core.nests import ValueNest
from tfa_ppo.errors import UserError
from tfa_ppo.policies._exploring import ExploringPolicy, MutableHyperparameter
from tfa_ppo.policies.greedy_policy import GreedyPolicy
from tfa_ppo.policies.random_tf_policy import RandomTFPolicy
from tfa_ppo.policies.tf_policy import TFPolicy
from tfa_ppo.trajectories.policy_step import PolicyStep, get_log_probability, set_log_probability
from tfa_ppo.trajectories.time_step import TimeStep
from tfa_ppo.typing.types import FloatOrReturningFloat, Seed
from tfa_ppo.utils import nest_utils

__all__ = ["EpsilonGreedyPolicy"]


class EpsilonGreedyPolicy(ExploringPolicy):
    """Takes a uniform legal action with probability `epsilon`, and else the mode of `policy`.

    Args:
        policy: A policy that implements `distribution`.
        epsilon: A number, a variable, or a function of no arguments.
        exploration_mask: For each action, 1 if it may be taken at random.
        info_fields_to_inherit_from_greedy: These fields of the info keep the greedy policy's
            values on a random step. The others are zeros there, except the log-probability.
        name: The module's name.
    """

    def __init__(
        self,
        policy: TFPolicy,
        epsilon: FloatOrReturningFloat,
        exploration_mask: Sequence[int] | None = None,
        info_fields_to_inherit_from_greedy: Sequence[str] = (),
        name: str | None = None,
    ) -> None:
        if isinstance(epsilon, int | float) and not 0 <= epsilon <= 1:
            raise UserError(f"epsilon is {epsilon}; pass a number from 0 to 1.")
        super().__init__(policy, epsilon, clip=True, name=name)
        self._hyperparameter = MutableHyperparameter("epsilon")
        self._epsilon = epsilon
        self._exploration_mask = (
            None if exploration_mask is None else np.asarray(exploration_mask, bool)
        )
        self.info_fields_to_inherit_from_greedy = tuple(info_fields_to_inherit_from_greedy)
        self._greedy_policy = GreedyPolicy(policy)
        is_masked = self._splitter is not None or exploration_mask is not None
        self._random_policy = RandomTFPolicy(
            self.time_step_spec,
            self.action_spec,
            info_spec=self.info_spec,
            clip=False,
            emit_log_probability=self.emit_log_probability,
            observation_and_action_constraint_splitter=self._get_exploration_mask
            if is_masked
            else None,
            seed=0,
        )

    @property
    def _epsilon(self) -> FloatOrReturningFloat | None:
        return self._hyperparameter.value

    @_epsilon.setter
    def _epsilon(self, epsilon: FloatOrReturningFloat) -> None:
        self._hyperparameter = self._hyperparameter.update(epsilon)
        self.calls_user_code = callable(epsilon)

    def _get_exploration_mask(self, observation: ValueNest) -> tuple[ValueNest, ValueNest]:
        """Returns `observation` and the mask of the actions to sample during exploration.

        These are the legal actions in `exploration_mask`, or all legal ones if there are none.
        """
        if self._splitter is None:
            return observation, tf.constant(self._exploration_mask)
        legal = tf.cast(self._splitter(observation)[1], tf.bool)
        if self._exploration_mask is None:
            return observation, legal
        allowed = legal & self._exploration_mask
        return observation, tf.where(tf.reduce_any(allowed, -1, keepdims=True), allowed, legal)

    def _get_epsilon(self) -> tf.Tensor:
        return self._hyperparameter.read()

    def _action(
        self, time_step: TimeStep, policy_state: ValueNest, seed: Seed | None = None
    ) -> PolicyStep:
        """Selects, for each row, a random action with probability epsilon, else the greedy one."""
        exploration_seed, action_seed = tf.unstack(tf.random.split(self._get_stateless_seed(seed)))
        greedy = self._greedy_policy.action(time_step, policy_state)
        random = self._random_policy.action(time_step, (), action_seed)
        epsilon = self._get_epsilon()
        is_random = (
            tf.random.stateless_uniform(tf.shape(time_step.step_type), exploration_seed) < epsilon
        )
        action = nest_utils.where(is_random, random.action, greedy.action)
        info = nest_utils.where(is_random, random.info, greedy.info)
        if self.emit_log_probability:
            heads = tf.nest.map_structure(
                lambda *head: self._compute_log_probability(time_step, epsilon, *head),
                *(action, greedy.action, get_log_probability(random.info)),
            )
            info = set_log_probability(info, heads)
        for field in self.info_fields_to_inherit_from_greedy:
            if isinstance(info, dict):
                info = {**info, field: greedy.info[field]}
            else:
                info = info._replace(**{field: getattr(greedy.info, field)})
        return PolicyStep(action, greedy.state, info)

    def _compute_log_probability(
        self,
        time_step: TimeStep,
        epsilon: tf.Tensor,
        action: tf.Tensor,
        greedy: tf.Tensor,
        log_uniform: tf.Tensor,
    ) -> tf.Tensor:
        """Returns the log-probability of one head's action under the epsilon-greedy mixture.

        Args:
            time_step: Provides the action mask.
            epsilon: The probability of a random action.
            action: The selected action.
            greedy: The greedy action, which random sampling may also select.
            log_uniform: The log-probability of an action under the random policy.
        """
        inner_axes = list(range(log_uniform.shape.rank, action.shape.rank))
        is_greedy = tf.reduce_all(tf.equal(action, greedy), inner_axes)
        random_probability = epsilon * tf.exp(log_uniform) if action.dtype.is_integer else 0.0
        if self._exploration_mask is not None:
            explorable = tf.cast(self._get_exploration_mask(time_step.observation)[1], tf.float32)
            index = greedy - tf.nest.flatten(self.action_spec)[0].minimum
            index = tf.reshape(index, tf.shape(log_uniform))
            random_probability *= tf.reduce_sum(
                tf.one_hot(index, explorable.shape[-1]) * explorable, -1
            )
        log_greedy = tf.math.log(1 - epsilon + random_probability)
        return tf.where(is_greedy, log_greedy, tf.math.log(epsilon) + log_uniform)
