"""Runs `Dynamics` as a `TFEnvironment`, with no operation that XLA cannot compile."""

from typing import Any

import numpy as np
import tensorflow as tf

from tfa_ppo._core import clipping, model_variables, spec_checks
from tfa_ppo._core.nests import ValueNest
from tfa_ppo._core.spec_checks import SpecNest
from tfa_ppo.environments.graph import randomness
from tfa_ppo.environments.graph._int32_variable import Int32Variable
from tfa_ppo.environments.graph.dynamics import Dynamics
from tfa_ppo.environments.tf_environment import TFEnvironment
from tfa_ppo.errors import UserError
from tfa_ppo.specs import tensor_spec
from tfa_ppo.trajectories import time_step as ts
from tfa_ppo.utils import nest_utils

# The clock holds an episode's step count, or one of these values once it has ended. One variable
# serves both purposes, because each variable adds time to every iteration of a compiled loop.
_TERMINATED, _TRUNCATED = -1, -2


class GraphEnvironment(TFEnvironment):
    """A batch of environments whose whole state is a few variables.

    The step after LAST ignores its action and gives the next episode's FIRST step. Termination
    is LAST with discount 0, and the time limit is LAST with discount 1.

    Args:
        dynamics: The dynamics of the task.
        batch_size: The number of environments.
        seed: Together with an environment's index, determines all of its random numbers.
        max_episode_steps: Replaces the time limit of `dynamics`.
        first_index: The index of the first environment, for a batch split among processes.
    """

    clips_actions = True

    def __init__(
        self,
        dynamics: Dynamics,
        batch_size: int = 1,
        seed: int = 0,
        *,
        max_episode_steps: int | None = None,
        first_index: int = 0,
    ) -> None:
        limit = dynamics.max_episode_steps if max_episode_steps is None else max_episode_steps
        if batch_size < 1:
            raise UserError(f"A graph environment needs a batch of at least 1, not {batch_size}.")
        if limit is not None and limit < 1:
            raise UserError(f"max_episode_steps must be at least 1, not {limit}.")
        super().__init__(
            ts.time_step_spec(tensor_spec.from_spec(dynamics.observation_spec())),
            tensor_spec.from_spec(dynamics.action_spec()),
            batch_size,
        )
        self._dynamics = dynamics
        self._limit = limit

        counters = randomness.create_counters(seed, range(first_index, first_index + batch_size))
        state = self._sample_initial_state(randomness.Random(tf.constant(counters)))
        self._state = tf.nest.map_structure(_create_variable, state)
        self._counters = tf.Variable(counters, trainable=False)
        self._clock = tf.Variable(np.zeros(batch_size, np.int64), trainable=False)
        self._reward = tf.Variable(np.zeros(batch_size, np.float32), trainable=False)
        self._traced_step = tf.function(self._step_dynamics, autograph=False)

    @property
    def dynamics(self) -> Dynamics:
        return self._dynamics

    @property
    def variables(self) -> dict[str, tf.Variable | Int32Variable]:
        """All state variables by name, in a form that `common.Checkpointer` accepts."""
        state = {f"state_{i}": leaf for i, leaf in enumerate(tf.nest.flatten(self._state))}
        return {"counters": self._counters, "clock": self._clock, "reward": self._reward, **state}

    def get_state(self) -> dict[str, Any]:
        return model_variables.get_state(self.variables)

    def set_state(self, state: dict[str, Any]) -> None:
        model_variables.set_state(self.variables, state)

    def pop_info_scalars(self) -> dict[str, float]:
        """Returns an empty dict, because graph environments have no `info`."""
        return {}

    def close(self) -> None:
        """Does nothing, because graph environments hold no resources."""

    def _current_time_step(self) -> ts.TimeStep:
        return self._make_time_step(
            self._read_state(), self._clock.read_value(), self._reward.read_value()
        )

    def _reset(self) -> ts.TimeStep:
        state = self._sample_initial_state(self._advance_random())
        return self._assign_state(state, tf.zeros_like(self._clock), tf.zeros_like(self._reward))

    def _step(self, action: ValueNest) -> ts.TimeStep:
        """Casts `action` to the dtypes of its spec, and runs `_step_dynamics` in a graph."""
        spec = self._action_spec
        leaves = spec_checks.flatten_like(spec, action, "action")
        pairs = zip(leaves, tf.nest.flatten(spec), strict=True)
        action = tf.nest.pack_sequence_as(
            spec, [tf.cast(leaf, leaf_spec.dtype) for leaf, leaf_spec in pairs]
        )
        return self._traced_step(action) if tf.executing_eagerly() else self._step_dynamics(action)

    def _step_dynamics(self, action: ValueNest) -> ts.TimeStep:
        """Applies the clipped `action` and the time limit, and restarts the episodes at LAST.

        Assigns the state variables, and returns the new time step.
        """
        self._check_specs("the action", action, self._action_spec)
        action = clipping.clip_tensors(action, self._action_spec)
        random = self._advance_random()
        state = self._read_state()
        next_state, reward, terminated = self._dynamics.step(state, action, random)
        state_spec = tf.nest.map_structure(lambda x: tf.TensorSpec(x.shape[1:], x.dtype), state)
        self._check_specs("the state from step()", next_state, state_spec)
        reward = self._broadcast_to_batch("reward", reward, tf.float32)
        terminated = self._broadcast_to_batch("terminated", terminated, tf.bool)

        clock = self._clock.read_value()
        reset_mask = clock < 0
        clock += 1
        if self._limit is not None:
            clock = _select(clock >= self._limit, _TRUNCATED, clock)
        clock = _select(reset_mask, 0, _select(terminated, _TERMINATED, clock))
        state = tf.nest.map_structure(
            lambda reset_leaf, stepped_leaf: _select(reset_mask, reset_leaf, stepped_leaf),
            self._sample_initial_state(random),
            next_state,
        )
        return self._assign_state(state, clock, _select(reset_mask, 0, reward))

    def _read_state(self) -> ValueNest:
        return tf.nest.map_structure(lambda variable: variable.value(), self._state)

    def _advance_random(self) -> randomness.Random:
        """Advances the stored counters, and returns the random source of the new step."""
        counters = randomness.advance_counters(self._counters.read_value())
        self._counters.assign(counters, read_value=False)
        return randomness.Random(counters)

    def _sample_initial_state(self, random: randomness.Random) -> ValueNest:
        state = tf.nest.map_structure(tf.convert_to_tensor, self._dynamics.reset(random))
        for leaf in tf.nest.flatten(state):
            if leaf.shape[:1] != [self.batch_size]:
                raise UserError(
                    f"{type(self._dynamics).__name__}: reset() gave a state of shape {leaf.shape}, "
                    f"but each leaf needs a leading axis of random.batch_size={self.batch_size}."
                )
        return state

    def _assign_state(self, state: ValueNest, clock: tf.Tensor, reward: tf.Tensor) -> ts.TimeStep:
        """Stores `state`, `clock` and `reward` in the variables, and returns their time step."""
        tf.nest.map_structure(
            lambda variable, value: variable.assign(value, read_value=False),
            (self._state, self._clock, self._reward),
            (state, clock, reward),
        )
        return self._make_time_step(state, clock, reward)

    def _make_time_step(self, state: ValueNest, clock: tf.Tensor, reward: tf.Tensor) -> ts.TimeStep:
        """Returns the time step that observes `state`; `clock` sets its step type and discount."""
        observation = self._dynamics.observe(state)
        self._check_specs("the observation", observation, self.observation_spec())
        first_or_mid = tf.cast(clock > 0, tf.int32)
        step_type = _select(clock < 0, ts.StepType.LAST, first_or_mid)
        discount = tf.cast(tf.not_equal(clock, _TERMINATED), tf.float32)
        return type(self._time_step_spec)(step_type, reward, discount, observation)

    def _broadcast_to_batch(self, name: str, value: tf.Tensor, dtype: tf.DType) -> tf.Tensor:
        """Casts `value` to `dtype`, and broadcasts a scalar to `[B]`. Errors call it `name`."""
        value = tf.cast(value, dtype)
        if value.shape.rank == 0:
            value = tf.fill([self.batch_size], value)
        self._check_specs(f"`{name}` from step()", value, tf.TensorSpec((), dtype))
        return value

    def _check_specs(self, description: str, values: ValueNest, specs: SpecNest) -> None:
        """Checks the static shapes and dtypes of `values` against `specs`. It adds no graph ops."""
        description = f"{type(self._dynamics).__name__}: {description}"
        spec_checks.flatten_checked(
            specs, values, [self.batch_size], label=description, check_dtypes=True
        )


def _create_variable(value: tf.Tensor) -> tf.Variable | Int32Variable:
    """Returns a non-trainable variable of `value`, or an `Int32Variable` if it is int32."""
    if value.dtype == tf.int32:
        return Int32Variable(value)
    return tf.Variable(value, trainable=False)


def _select(condition: tf.Tensor, true_value: tf.Tensor | int, false_value: tf.Tensor) -> tf.Tensor:
    """Returns `true_value` in the rows where the `[B]` `condition` holds, else `false_value`."""
    return nest_utils.where(
        condition, tf.convert_to_tensor(true_value, false_value.dtype), false_value
    )
