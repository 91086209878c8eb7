"""Small agents and data for the learners' tests."""

import keras
import numpy as np
import tensorflow as tf

from tests.agents.ppo import fakes
from tfa_ppo.agents.tf_agent import LossInfo, TFAgent
from tfa_ppo.policies.random_tf_policy import RandomTFPolicy
from tfa_ppo.train import ppo_learner
from tfa_ppo.train.utils import train_utils


class MeanAgent(TFAgent):
    """A custom agent that supports replicas and fits `mean` to the rewards."""

    def __init__(self):
        policy = RandomTFPolicy(fakes.TIME_STEP_SPEC, fakes.ACTION_SPEC)
        specs = (fakes.TIME_STEP_SPEC, fakes.ACTION_SPEC)
        step = train_utils.create_train_step()
        super().__init__(*specs, policy, policy, None, train_step_counter=step)
        self.mean = tf.Variable(0.0)
        self.optimizer = tf.compat.v1.train.MomentumOptimizer(0.25, 0.5)  # Creates slots lazily.

    def _loss(self, experience, weights=None, training=False):
        errors = tf.reduce_mean(tf.square(experience.reward - self.mean), 1)
        return LossInfo(tf.nn.compute_average_loss(errors, weights), errors)

    def _train(self, experience, weights=None):
        with tf.GradientTape() as tape:
            info = self._loss(experience, weights)
        self.optimizer.apply_gradients([(tape.gradient(info.loss, self.mean), self.mean)])
        self.train_step_counter.assign_add(1)
        tf.summary.scalar("mean", self.mean, self.train_step_counter)
        return info


def create_ppo_agent(**settings):
    """Returns a PPO agent with the settings that `PPOLearner` requires."""
    defaults = {
        "optimizer": keras.optimizers.SGD(0.1),
        "compute_value_and_advantage_in_train": False,
        "update_normalizers_in_train": False,
        "train_step_counter": train_utils.create_train_step(),
    }
    return fakes.make_agent(**defaults | settings)


def create_trajectory(seed, batch, time, with_values=False):
    """Returns a `[batch, time]` trajectory of random episodes for the fake PPO agents."""
    trajectory, _ = fakes.make_random_rollout(np.random.default_rng(seed), batch, time)
    if with_values:
        trajectory = trajectory._replace(
            policy_info={**trajectory.policy_info, "value_prediction": trajectory.observation}
        )
    return trajectory


def create_dataset(*elements):
    """Returns a dataset of `(element, index)` pairs. The elements' lengths may differ."""
    datasets = [tf.data.Dataset.from_tensors((x, index)) for index, x in enumerate(elements)]
    for next_dataset in datasets[1:]:
        datasets[0] = datasets[0].concatenate(next_dataset)
    return datasets[0]


def create_ppo_learner(root, agent, *elements, **settings):
    def dataset_fn():
        return create_dataset(*elements).map(lambda x, info: (agent.preprocess_sequence(x), info))

    settings = {"num_samples": len(elements), "shuffle_buffer_size": 100} | settings
    step = agent.train_step_counter
    return ppo_learner.PPOLearner(root, step, agent, dataset_fn, dataset_fn, **settings)


def get_flat_weights(agent):
    return np.concatenate([np.ravel(v.numpy()) for v in agent.trainable_variables])


def read_summary_steps(directory):
    """Returns the steps at which each tag was written."""
    steps_by_tag = {}
    for path in sorted(directory.glob("events.*")):
        for record in tf.data.TFRecordDataset(str(path)):
            event = tf.compat.v1.Event.FromString(record.numpy())
            for value in event.summary.value:
                steps_by_tag.setdefault(value.tag, []).append(event.step)
    return steps_by_tag
