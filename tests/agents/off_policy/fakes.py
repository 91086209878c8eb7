"""Linear networks, random rows, and gradients by finite differences."""

import keras
import numpy as np
import tensorflow as tf
import tensorflow_probability as tfp

from tfa_ppo.agents.dqn.dqn_agent import DqnAgent
from tfa_ppo.agents.reinforce.reinforce_agent import ReinforceAgent
from tfa_ppo.agents.sac.sac_agent import SacAgent
from tfa_ppo.distributions.utils import scale_distribution_to_spec
from tfa_ppo.networks.network import Network
from tfa_ppo.specs.tensor_spec import BoundedTensorSpec
from tfa_ppo.trajectories import Trajectory, time_step_spec

FIRST, MID, LAST = 0, 1, 2
VECTOR_SPEC = tf.TensorSpec([2])
MASKED_SPEC = {"vector": VECTOR_SPEC, "mask": tf.TensorSpec([3], tf.int32)}
DISCRETE_ACTION_SPEC = BoundedTensorSpec([], tf.int32, 0, 2)
CONTINUOUS_ACTION_SPEC = BoundedTensorSpec([2], tf.float32, -1, 3)
LEARNING_RATE = 0.1


def split_observation(observation):
    return observation["vector"], observation["mask"]


class Linear(Network):
    """Computes `output_fn(inputs @ kernel)` on the concatenated inputs."""

    def __init__(self, inputs, outputs, output_fn=tf.identity, name=None):
        super().__init__(name=name)
        self.kernel = tf.Variable(np.random.normal(0, 0.5, (inputs, outputs)), dtype=tf.float32)
        self._output_fn = output_fn

    def call(self, inputs, step_type=None, network_state=(), training=False):
        return self._output_fn(tf.concat(tf.nest.flatten(inputs), -1) @ self.kernel), network_state


def squeeze_last_axis(outputs):
    return outputs[..., 0]


def make_squashed_gaussian(outputs):
    gaussian = tfp.distributions.MultivariateNormalDiag(outputs[..., :2], tf.exp(outputs[..., 2:]))
    return scale_distribution_to_spec(gaussian, CONTINUOUS_ACTION_SPEC)


def _make_agent(cls, observation, action, defaults, settings):
    shared_settings = {"train_step_counter": tf.Variable(0, dtype=tf.int64), "jit_compile": "off"}
    return cls(time_step_spec(observation), action, **(shared_settings | defaults | settings))


def make_dqn_agent(cls=DqnAgent, observation=VECTOR_SPEC, **settings):
    defaults = {"q_network": Linear(2, 3), "optimizer": keras.optimizers.SGD(LEARNING_RATE)}
    if observation is MASKED_SPEC:
        defaults["observation_and_action_constraint_splitter"] = split_observation
    return _make_agent(cls, observation, DISCRETE_ACTION_SPEC, defaults, settings)


def make_sac_agent(cls=SacAgent, **settings):
    defaults = {
        "critic_network": Linear(4, 1, squeeze_last_axis),
        "actor_network": Linear(2, 4, make_squashed_gaussian),
    }
    for role in ("actor", "critic", "alpha"):
        defaults[f"{role}_optimizer"] = keras.optimizers.SGD(LEARNING_RATE)
    return _make_agent(cls, VECTOR_SPEC, CONTINUOUS_ACTION_SPEC, defaults, settings)


def make_reinforce_agent(cls=ReinforceAgent, **settings):
    actor = Linear(2, 3, tfp.distributions.Categorical)
    defaults = {"actor_network": actor, "optimizer": keras.optimizers.SGD(LEARNING_RATE)}
    return _make_agent(cls, VECTOR_SPEC, DISCRETE_ACTION_SPEC, defaults, settings)


def make_random_rows(batch_size, length, action=DISCRETE_ACTION_SPEC, masked=False):
    """Returns short episodes as arrays. Sequence 0 ends by termination, and 1 at a time limit."""
    step_types = np.zeros((batch_size, length + 1), np.int32)
    step_types[:, 0] = np.resize([MID, FIRST, LAST, MID], batch_size)
    for step in range(length):
        is_episode_end = np.random.random(batch_size) < 0.3
        is_episode_end[:2] |= step == 0
        step_types[:, step + 1] = np.where(
            step_types[:, step] == LAST, FIRST, np.where(is_episode_end, LAST, MID)
        )
    terminates = (step_types[:, 1:] == LAST) & (np.arange(batch_size) % 2 == 0)[:, None]

    def sample_floats(*shape):
        return np.random.uniform(-1, 1, (batch_size, length, *shape)).astype(np.float32)

    observation = sample_floats(2)
    if masked:
        mask = np.random.randint(1, 8, (batch_size, length, 1)) >> np.arange(3) & 1
        observation = {"vector": observation, "mask": mask.astype(np.int32)}
    actions = (
        np.random.randint(0, 3, (batch_size, length), np.int32)
        if action is DISCRETE_ACTION_SPEC
        else sample_floats(2)
    )
    reward = 2 * sample_floats() * (step_types[:, :-1] != LAST)
    discount = (~terminates).astype(np.float32)
    return Trajectory(
        step_types[:, :-1], observation, actions, (), step_types[:, 1:], reward, discount
    )


def make_rows_for(agent, batch_size=4):
    return make_random_rows(
        batch_size,
        2,
        DISCRETE_ACTION_SPEC if agent.action_spec.dtype.is_integer else CONTINUOUS_ACTION_SPEC,
    )


def convert_to_tensors(rows):
    return tf.nest.map_structure(tf.constant, rows)


def read_float64(variable):
    return variable.numpy().astype(np.float64)


def apply_numeric_gradient(loss, weights, max_norm=np.inf):
    """Returns `weights` after one SGD step on the NumPy function `loss`, by finite differences."""
    gradient = np.zeros_like(weights)
    for index in np.ndindex(weights.shape):
        offset = np.zeros_like(weights)
        offset[index] = 1e-6
        gradient[index] = (loss(weights + offset) - loss(weights - offset)) / 2e-6
    return weights - LEARNING_RATE * gradient * min(1, max_norm / np.linalg.norm(gradient))


def assert_close(actual, expected):
    np.testing.assert_allclose(actual, expected, rtol=1e-4, atol=1e-5)
