"""Networks with closed-form outputs, and rollouts built from literals."""

import keras
import numpy as np
import tensorflow as tf
import tensorflow_probability as tfp

from tfa_ppo.agents.ppo.ppo_clip_agent import PPOClipAgent
from tfa_ppo.networks.network import Network
from tfa_ppo.specs.tensor_spec import BoundedTensorSpec
from tfa_ppo.trajectories import time_step as ts
from tfa_ppo.trajectories.trajectory import Trajectory

FIRST, MID, LAST = 0, 1, 2
TIME_STEP_SPEC = ts.time_step_spec(tf.TensorSpec([]))
ACTION_SPEC = BoundedTensorSpec([], tf.int32, 0, 1)


class IdentityCritic(Network):
    """V(s) = s + bias."""

    def __init__(self):
        super().__init__(tf.TensorSpec([]))
        self.bias = tf.Variable(0.0)

    def call(self, observation, step_type=None, network_state=(), training=False):
        return observation + self.bias, network_state


class ConstantActor(Network):
    """Returns the same logits for every observation."""

    def __init__(self, logits=(0.0, 0.0)):
        super().__init__(tf.TensorSpec([]))
        self.logits = tf.Variable(logits)

    def call(self, observation, step_type=None, network_state=(), training=False):
        logits = tf.zeros_like(observation)[..., None] + self.logits
        return tfp.distributions.Categorical(logits), network_state


def make_agent(cls=PPOClipAgent, **settings):
    defaults = {
        "optimizer": keras.optimizers.SGD(0.1),
        "actor_net": ConstantActor(),
        "value_net": IdentityCritic(),
        "importance_ratio_clipping": 0.2,
        "use_gae": True,
        "use_td_lambda_return": True,
        "num_epochs": 1,
        "normalize_rewards": False,
        "normalize_observations": False,
        "train_step_counter": tf.Variable(0, dtype=tf.int64),
        "jit_compile": "off",
        "seed": 0,
    }
    return cls(TIME_STEP_SPEC, ACTION_SPEC, **{**defaults, **settings})


def make_rollout(
    step_types, observations, rewards, discounts=None, actions=None, logits=(0.0, 0.0)
):
    """Returns rows and a final time step, from T + 1 step types and observations per sequence."""
    step_types = np.atleast_2d(step_types).astype(np.int32)
    observations = np.atleast_2d(observations).astype(np.float32)
    rewards = np.atleast_2d(rewards).astype(np.float32)
    discounts = np.ones_like(rewards) if discounts is None else np.atleast_2d(discounts)
    actions = np.zeros(rewards.shape) if actions is None else np.atleast_2d(actions)
    info = {"dist_params": {"logits": np.tile(np.float32(logits), (*rewards.shape, 1))}}
    rows = Trajectory(
        step_types[:, :-1],
        observations[:, :-1],
        actions.astype(np.int32),
        info,
        step_types[:, 1:],
        rewards,
        discounts.astype(np.float32),
    )
    final = ts.TimeStep(
        step_types[:, -1], rewards[:, -1], rows.discount[:, -1], observations[:, -1]
    )
    return rows, final


def make_random_rollout(rng, batch, time):
    """Returns a rollout with terminated and truncated episodes, and their boundary rows."""
    step_types = np.full((batch, time + 1), MID)
    for t in range(time):
        next_types = np.where(rng.random(batch) < 0.25, LAST, MID)
        step_types[:, t + 1] = np.where(step_types[:, t] == LAST, FIRST, next_types)
    terminal = (step_types[:, 1:] == LAST) & (rng.random((batch, time)) < 0.5)
    observations, rewards = rng.normal(size=(batch, time + 1)), rng.normal(size=(batch, time))
    return make_rollout(
        step_types, observations, rewards, ~terminal, rng.integers(2, size=(batch, time))
    )
