"""One counting task as a Python and as a graph environment, and policies with known actions."""

import numpy as np
import tensorflow as tf
import tensorflow_probability as tfp

from tfa_ppo.environments import BatchedPyEnvironment, PyEnvironment, TFPyEnvironment
from tfa_ppo.environments.graph import Dynamics, GraphEnvironment
from tfa_ppo.policies import TFPolicy
from tfa_ppo.specs import ArraySpec, BoundedArraySpec
from tfa_ppo.trajectories import PolicyStep, Trajectory
from tfa_ppo.trajectories import time_step as ts

OBSERVATION = ArraySpec((), np.float32)
ACTION = BoundedArraySpec((), np.float32, -10, 10)
LENGTHS = (2, 3)


class CounterEnv(PyEnvironment):
    """Counts from 0 to `length` with the action as reward. Reuses its observation array."""

    def __init__(self, length, action=ACTION):
        super().__init__(handle_auto_reset=True)
        self._length, self._action = length, action
        self._count = np.zeros((), np.float32)
        self.actions = []

    def observation_spec(self):
        return OBSERVATION

    def action_spec(self):
        return self._action

    def _observe(self):
        return self._count

    def _reset(self):
        self._count[()] = 0
        return ts.restart(self._observe())

    def _step(self, action):
        self.actions.append(action)
        self._count += 1
        create_time_step = ts.termination if self._count == self._length else ts.transition
        return create_time_step(self._observe(), np.float32(action))


class GraphCounter(Dynamics):
    def __init__(self, lengths):
        self._lengths = np.float32(lengths)

    def observation_spec(self):
        return OBSERVATION

    def action_spec(self):
        return ACTION

    def reset(self, random):
        return tf.zeros([random.batch_size])

    def step(self, state, action, random):
        return state + 1, action, state + 1 >= self._lengths


def create_batch(envs):
    return BatchedPyEnvironment(envs, multithreading=False)


def make_env(env_type, lengths=LENGTHS):
    if env_type == "graph":
        return GraphEnvironment(GraphCounter(lengths), len(lengths))
    env = create_batch([CounterEnv(length) for length in lengths])
    return env if env_type == "python" else TFPyEnvironment(env)


class SummingPolicy(TFPolicy):
    """Its state is the sum of the episode's observations, and its action `gain * (sum + 1)`."""

    def __init__(self):
        scalar_spec = tf.TensorSpec([])
        super().__init__(
            ts.time_step_spec(OBSERVATION), ACTION, scalar_spec, {"before": scalar_spec}
        )
        self.gain = tf.Variable(3.0)

    def _action(self, time_step, policy_state, seed=None):
        total = policy_state + time_step.observation
        return PolicyStep(self.gain * (total + 1), total, {"before": policy_state})


class GaussianPolicy(TFPolicy):
    """Samples from N(mean, 0.01)."""

    def __init__(self):
        super().__init__(ts.time_step_spec(OBSERVATION), ACTION, seed=0)
        self.mean = tf.Variable(0.0)

    def _distribution(self, time_step, policy_state):
        mean = self.mean + tf.zeros_like(time_step.observation)
        return PolicyStep(tfp.distributions.Normal(mean, 0.01), (), ())


def compute_expected_rows(step_count, lengths=LENGTHS):
    """The `[B, step_count]` rows of `SummingPolicy` on `Counter`s, in closed form."""
    length = np.array(lengths)[:, None]
    count = np.arange(step_count) % (length + 1)
    total = count * (count + 1) / 2
    action = np.minimum(3 * (total + 1), 10)
    types = np.where(count == 0, 0, np.where(count == length, 2, 1))
    next_types = np.where(count == length, 0, np.where(count == length - 1, 2, 1))
    reward = np.where(count == length, 0, action)
    return Trajectory(
        types, count, action, {"before": total - count}, next_types, reward, 1.0 * (next_types != 2)
    )
