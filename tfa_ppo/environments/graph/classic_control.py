"""Gymnasium's CartPole, Pendulum and Acrobot, in float32. Each state is one `[B, n]` tensor."""

import math

import numpy as np
import tensorflow as tf

from tfa_ppo.environments.graph.dynamics import Dynamics
from tfa_ppo.environments.graph.randomness import Random
from tfa_ppo.specs.array_spec import BoundedArraySpec

_StepResult = tuple[tf.Tensor, tf.Tensor, tf.Tensor]


class CartPole(Dynamics):
    """Balance a pole on a cart. The state is position, velocity, angle and angular velocity."""

    gymnasium_id = "CartPole-v1"
    max_episode_steps = 500

    _GRAVITY, _MASS, _POLE_MASS, _HALF_LENGTH, _FORCE, _DT = 9.8, 1.1, 0.1, 0.5, 10.0, 0.02
    _MAX_POSITION, _MAX_ANGLE = 2.4, math.radians(12)

    def observation_spec(self) -> BoundedArraySpec:
        return _make_symmetric_spec(
            [2 * self._MAX_POSITION, np.inf, 2 * self._MAX_ANGLE, np.inf], "observation"
        )

    def action_spec(self) -> BoundedArraySpec:
        return BoundedArraySpec((), np.int64, 0, 1, "action")

    def reset(self, random: Random) -> tf.Tensor:
        return random.uniform([4], -0.05, 0.05)

    def step(self, state: tf.Tensor, action: tf.Tensor, random: Random) -> _StepResult:
        _, velocity, angle, angular_velocity = tf.unstack(state, axis=1)
        sin, cos = tf.sin(angle), tf.cos(angle)
        mass_ratio = self._POLE_MASS / self._MASS
        force = tf.where(action > 0, self._FORCE, -self._FORCE)
        force_per_mass = (
            force / self._MASS
            + mass_ratio * self._HALF_LENGTH * angular_velocity * angular_velocity * sin
        )
        angular_acceleration = (self._GRAVITY * sin - cos * force_per_mass) / (
            self._HALF_LENGTH * (4 / 3 - mass_ratio * cos * cos)
        )
        acceleration = force_per_mass - mass_ratio * self._HALF_LENGTH * angular_acceleration * cos
        state += self._DT * tf.stack(
            [velocity, acceleration, angular_velocity, angular_acceleration], axis=1
        )
        position, _, angle, _ = tf.unstack(state, axis=1)
        terminated = (tf.abs(position) > self._MAX_POSITION) | (tf.abs(angle) > self._MAX_ANGLE)
        return state, tf.constant(1.0), terminated


class Pendulum(Dynamics):
    """Swing a pendulum upright under gravity `g`. The state is angle and angular velocity."""

    gymnasium_id = "Pendulum-v1"
    max_episode_steps = 200

    _MAX_ANGULAR_VELOCITY, _MAX_TORQUE, _DT = 8.0, 2.0, 0.05

    def __init__(self, g: float = 10.0) -> None:
        self._gravity = g

    def observation_spec(self) -> BoundedArraySpec:
        return _make_symmetric_spec([1, 1, self._MAX_ANGULAR_VELOCITY], "observation")

    def action_spec(self) -> BoundedArraySpec:
        return _make_symmetric_spec([self._MAX_TORQUE], "action")

    def reset(self, random: Random) -> tf.Tensor:
        return random.uniform([2], [-math.pi, -1.0], [math.pi, 1.0])

    def step(self, state: tf.Tensor, action: tf.Tensor, random: Random) -> _StepResult:
        angle, angular_velocity = tf.unstack(state, axis=1)
        torque = action[:, 0]
        cost = angle * angle + 0.1 * angular_velocity * angular_velocity + 0.001 * torque * torque
        angular_velocity += self._DT * (1.5 * self._gravity * tf.sin(angle) + 3 * torque)
        angular_velocity = tf.clip_by_value(
            angular_velocity, -self._MAX_ANGULAR_VELOCITY, self._MAX_ANGULAR_VELOCITY
        )
        state = tf.stack(
            [_wrap_angle(angle + self._DT * angular_velocity), angular_velocity], axis=1
        )
        return state, -cost, tf.constant(False)

    def observe(self, state: tf.Tensor) -> tf.Tensor:
        angle, angular_velocity = tf.unstack(state, axis=1)
        return tf.stack([tf.cos(angle), tf.sin(angle), angular_velocity], axis=1)


class Acrobot(Dynamics):
    """Swing a two-link chain above a line. The state is both angles, then their velocities."""

    gymnasium_id = "Acrobot-v1"
    max_episode_steps = 500

    _GRAVITY, _DT = 9.8, 0.2
    _MAX_ANGULAR_VELOCITIES = (4 * math.pi, 9 * math.pi)

    def observation_spec(self) -> BoundedArraySpec:
        return _make_symmetric_spec([1, 1, 1, 1, *self._MAX_ANGULAR_VELOCITIES], "observation")

    def action_spec(self) -> BoundedArraySpec:
        return BoundedArraySpec((), np.int64, 0, 2, "action")

    def reset(self, random: Random) -> tf.Tensor:
        return random.uniform([4], -0.1, 0.1)

    def step(self, state: tf.Tensor, action: tf.Tensor, random: Random) -> _StepResult:
        torque = tf.cast(action, tf.float32) - 1
        # One fourth-order Runge-Kutta step.
        k1 = self._compute_derivative(state, torque)
        k2 = self._compute_derivative(state + self._DT / 2 * k1, torque)
        k3 = self._compute_derivative(state + self._DT / 2 * k2, torque)
        k4 = self._compute_derivative(state + self._DT * k3, torque)
        angles, angular_velocities = tf.split(
            state + self._DT / 6 * (k1 + 2 * (k2 + k3) + k4), 2, axis=1
        )
        limit = tf.constant(self._MAX_ANGULAR_VELOCITIES)
        state = tf.concat(
            [_wrap_angle(angles), tf.clip_by_value(angular_velocities, -limit, limit)], axis=1
        )
        shoulder, elbow = tf.unstack(angles, axis=1)
        terminated = -tf.cos(shoulder) - tf.cos(shoulder + elbow) > 1
        return state, tf.cast(terminated, tf.float32) - 1, terminated

    def observe(self, state: tf.Tensor) -> tf.Tensor:
        shoulder, elbow, *angular_velocities = tf.unstack(state, axis=1)
        features = [
            tf.cos(shoulder),
            tf.sin(shoulder),
            tf.cos(elbow),
            tf.sin(elbow),
            *angular_velocities,
        ]
        return tf.stack(features, axis=1)

    def _compute_derivative(self, state: tf.Tensor, torque: tf.Tensor) -> tf.Tensor:
        """Returns the time derivative of `state`: the angular velocities and accelerations.

        Solves `inertia @ acceleration = force` for links of unit mass, length and inertia.
        """
        shoulder, elbow, velocity1, velocity2 = tf.unstack(state, axis=1)
        cos, half_sin = tf.cos(elbow), 0.5 * tf.sin(elbow)
        inertia11, inertia12, inertia22 = 3.5 + cos, 1.25 + 0.5 * cos, 1.25
        weight2 = 0.5 * self._GRAVITY * tf.sin(shoulder + elbow)
        weight1 = 1.5 * self._GRAVITY * tf.sin(shoulder) + weight2
        force1 = half_sin * velocity2 * (velocity2 + 2 * velocity1) - weight1
        force2 = torque - half_sin * velocity1 * velocity1 - weight2
        determinant = inertia11 * inertia22 - inertia12 * inertia12
        acceleration1 = (inertia22 * force1 - inertia12 * force2) / determinant
        acceleration2 = (inertia11 * force2 - inertia12 * force1) / determinant
        return tf.stack([velocity1, velocity2, acceleration1, acceleration2], axis=1)


def _make_symmetric_spec(limits: list[float], name: str) -> BoundedArraySpec:
    """Returns a float32 spec with the bounds `-limits` and `limits`."""
    high = np.array(limits, np.float32)
    return BoundedArraySpec(high.shape, np.float32, -high, high, name)


def _wrap_angle(angle: tf.Tensor) -> tf.Tensor:
    """Wraps `angle` to the range from -pi to pi."""
    return angle - 2 * math.pi * tf.floor(angle / (2 * math.pi) + 0.5)
