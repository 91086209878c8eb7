"""An in-graph environment of random observations and rewards, for tests."""

import tensorflow as tf

from tfa_ppo._core.nests import Nest, ValueNest
from tfa_ppo._core.step_types import FIRST, LAST, MID
from tfa_ppo.environments.tf_environment import TFEnvironment
from tfa_ppo.specs import tensor_spec
from tfa_ppo.trajectories.time_step import TimeStep

__all__ = ["RandomTFEnvironment"]


class RandomTFEnvironment(TFEnvironment):
    """Samples observations and rewards from their specs.

    Args:
        time_step_spec: The specs to sample from.
        action_spec: The spec whose shapes actions must have.
        batch_size: The number of environments.
        episode_end_probability: The probability that a step ends the episode of the whole batch.
    """

    def __init__(
        self,
        time_step_spec: TimeStep,
        action_spec: Nest,
        batch_size: int = 1,
        episode_end_probability: float = 0.1,
    ) -> None:
        super().__init__(time_step_spec, action_spec, batch_size)
        self._episode_end_probability = episode_end_probability
        self._latest = tf.nest.map_structure(
            lambda zeros: tf.Variable(zeros, trainable=False),
            tensor_spec.zero_spec_nest(time_step_spec, [batch_size]),
        )

    def _current_time_step(self) -> TimeStep:
        return tf.nest.map_structure(tf.identity, self._latest)

    def _reset(self) -> TimeStep:
        return self._sample_time_step(tf.constant(FIRST))

    def _step(self, action: ValueNest) -> TimeStep:
        """Checks the shapes of `action`, and samples a time step that does not depend on it."""
        tf.nest.map_structure(
            lambda spec, leaf: tf.ensure_shape(leaf, [None, *spec.shape]),
            self._action_spec,
            action,
        )
        next_step_type = tf.where(tf.random.uniform(()) < self._episode_end_probability, LAST, MID)
        return self._sample_time_step(
            tf.where(self._latest.step_type[0] == LAST, FIRST, next_step_type)
        )

    def _sample_time_step(self, step_type: tf.Tensor) -> TimeStep:
        """Samples a time step of `step_type`, stores it as the current one, and returns it."""
        specs, outer_shape = self._time_step_spec, [self.batch_size]
        reward, observation = tensor_spec.sample_spec_nest(
            (specs.reward, specs.observation), outer_dims=outer_shape
        )
        time_step = type(specs)(
            tf.fill(outer_shape, step_type),
            tf.nest.map_structure(lambda x: x * tf.cast(step_type != FIRST, x.dtype), reward),
            tf.fill(outer_shape, tf.cast(step_type != LAST, tf.float32)),
            observation,
        )
        tf.nest.map_structure(
            lambda variable, value: variable.assign(value), self._latest, time_step
        )
        return time_step
