"""Wrappers of TFEnvironments."""

from typing import Any

import tensorflow as tf

from tfa_ppo._core.nests import Nest, ValueNest
from tfa_ppo.environments import wrappers
from tfa_ppo.environments.tf_environment import TFEnvironment
from tfa_ppo.specs import array_spec, tensor_spec
from tfa_ppo.trajectories.time_step import TimeStep

__all__ = ["OneHotActionWrapper", "TFEnvironmentBaseWrapper"]


class TFEnvironmentBaseWrapper(TFEnvironment):
    """Delegates every method and attribute to `env`. Subclasses override what they change."""

    def __init__(self, env: TFEnvironment) -> None:
        super().__init__()
        self._env = env

    def __getattr__(self, name: str) -> Any:
        if name == "_env":  # Unset during copying.
            raise AttributeError(name)
        return getattr(self._env, name)

    @property
    def batched(self) -> bool:
        return self._env.batched

    @property
    def batch_size(self) -> int:
        return self._env.batch_size

    def time_step_spec(self) -> Nest:
        return self._env.time_step_spec()

    def observation_spec(self) -> Nest:
        return self._env.observation_spec()

    def action_spec(self) -> Nest:
        return self._env.action_spec()

    def render(self) -> Any:
        return self._env.render()

    def _current_time_step(self) -> TimeStep:
        return self._env.current_time_step()

    def _reset(self) -> TimeStep:
        return self._env.reset()

    def _step(self, action: Nest) -> TimeStep:
        return self._env.step(action)


class OneHotActionWrapper(TFEnvironmentBaseWrapper):
    """Takes each integer action as a one-hot vector along a new last axis."""

    def __init__(self, env: TFEnvironment) -> None:
        super().__init__(env)
        inner_spec = array_spec.as_array_spec(env.action_spec())
        self._action_spec = tensor_spec.from_spec(
            tf.nest.map_structure(wrappers.make_one_hot_spec, inner_spec)
        )

    def action_spec(self) -> Nest:
        return self._action_spec

    def _step(self, action: ValueNest) -> TimeStep:
        def decode(spec: Nest, leaf: tf.Tensor) -> tf.Tensor:
            if not spec.dtype.is_integer:
                return leaf
            return tf.cast(tf.argmax(leaf, -1), spec.dtype) + spec.minimum

        return self._env.step(tf.nest.map_structure(decode, self._env.action_spec(), action))
