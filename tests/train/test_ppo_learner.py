"""Compares `PPOLearner` with the agent's `train`, and with expected step counts."""

import keras
import numpy as np
import pytest
import tensorflow as tf

from tests.agents.ppo.fakes import ACTION_SPEC, LAST, TIME_STEP_SPEC
from tests.train import fakes
from tfa_ppo.agents.ppo.ppo_clip_agent import PPOClipAgent
from tfa_ppo.errors import TrainingError, UserError
from tfa_ppo.networks.actor_distribution_rnn_network import ActorDistributionRnnNetwork
from tfa_ppo.networks.value_rnn_network import ValueRnnNetwork
from tfa_ppo.train import ppo_learner
from tfa_ppo.utils import common

TRAJECTORY = fakes.create_trajectory(0, 2, 22, with_values=True)


def test_minibatch_training_matches_agent_train(tmp_path):
    agent, reference = (
        fakes.create_ppo_agent(),
        fakes.create_ppo_agent(minibatch_size=8, num_epochs=3),
    )
    agent.train = common.function(agent.train)  # As ported programs do.
    learner = fakes.create_ppo_learner(tmp_path, agent, TRAJECTORY, minibatch_size=8, num_epochs=3)
    loss, expected = learner.run(), reference.train(reference.preprocess_sequence(TRAJECTORY))
    np.testing.assert_allclose(
        fakes.get_flat_weights(agent), fakes.get_flat_weights(reference), rtol=1e-5
    )
    np.testing.assert_allclose(tf.nest.flatten(loss), tf.nest.flatten(expected), rtol=1e-5)
    assert learner.train_step_numpy == 44 // 8 * 3
    assert learner.num_frames_for_training.numpy() == 44


@pytest.mark.parametrize(
    ("settings", "agent_epochs", "steps"),
    [
        ({"minibatch_size": 10}, 2, 3 * 3 * 2),
        ({"minibatch_size": 10, "shuffle_buffer_size": 1}, 2, 3 * 3 * 2),
        ({}, 1, 2 * 3),
    ],
)
def test_steps_are_counted_in_batches(tmp_path, settings, agent_epochs, steps):
    episodes = (fakes.create_trajectory(0, 1, 22, True), fakes.create_trajectory(1, 1, 13, True))
    agent, trigger_steps = fakes.create_ppo_agent(num_epochs=agent_epochs), []
    learner = fakes.create_ppo_learner(
        tmp_path, agent, *episodes, num_epochs=3, triggers=[trigger_steps.append], **settings
    )
    learner.run(), learner.run()
    assert trigger_steps == [steps, 2 * steps]


def test_without_minibatches_each_element_is_one_call_of_train(tmp_path):
    episodes = (fakes.create_trajectory(0, 1, 9), fakes.create_trajectory(1, 1, 14))
    agent, reference = (
        fakes.create_ppo_agent(compute_value_and_advantage_in_train=True) for _ in range(2)
    )
    fakes.create_ppo_learner(tmp_path, agent, *episodes, num_epochs=2).run()
    for episode in episodes * 2:
        reference.train(episode)
    np.testing.assert_allclose(
        fakes.get_flat_weights(agent), fakes.get_flat_weights(reference), rtol=1e-5
    )


def test_after_step_fn_receives_every_row_in_every_epoch(tmp_path):
    total, count, info_total = (tf.Variable(0.0) for _ in range(3))

    def after_step(sample, loss_info):
        rows, info = sample
        if tf.reduce_sum(info) >= 0:  # AutoGraph converts this.
            total.assign_add(tf.reduce_sum(rows.reward))
        info_total.assign_add(tf.cast(tf.reduce_sum(info), tf.float32))
        count.assign_add(1)

    settings = {"minibatch_size": 10, "num_epochs": 2, "after_train_strategy_step_fn": after_step}
    fakes.create_ppo_learner(
        tmp_path, fakes.create_ppo_agent(), TRAJECTORY, TRAJECTORY, **settings
    ).run()
    assert (count.numpy(), info_total.numpy()) == (88 // 10 * 2, 44 * 2)
    assert total.numpy() == pytest.approx(4 * TRAJECTORY.reward.sum(), abs=1e-4)


def test_agent_subclass_receives_each_minibatch(tmp_path):
    class RowCountingAgent(PPOClipAgent):
        def _train(self, experience, weights):
            self.rows.assign_add(tf.size(experience.reward))
            return super()._train(experience, weights)

    agent = fakes.create_ppo_agent(cls=RowCountingAgent, jit_compile="auto")
    agent.rows = tf.Variable(0)
    fakes.create_ppo_learner(tmp_path, agent, TRAJECTORY, minibatch_size=11, num_epochs=2).run()
    assert (agent.rows.numpy(), agent.train_step_counter.numpy()) == (88, 8)


def test_normalizer_updates_match_agent_train(tmp_path):
    normalizing = {"normalize_rewards": True, "normalize_observations": True}
    agent = fakes.create_ppo_agent(**normalizing)
    reference = fakes.create_ppo_agent(**normalizing, update_normalizers_in_train=True)
    means = []
    triggers = [lambda _: means.append(agent._observation_normalizer.variables[1].numpy())]
    fakes.create_ppo_learner(
        tmp_path, agent, TRAJECTORY, minibatch_size=44, triggers=triggers
    ).run()
    reference.train(
        agent.preprocess_sequence(TRAJECTORY)
    )  # Scaled by statistics that include these rows.
    assert means == [pytest.approx(TRAJECTORY.observation[TRAJECTORY.step_type != LAST].mean())]
    np.testing.assert_allclose(
        fakes.get_flat_weights(agent), fakes.get_flat_weights(reference), rtol=1e-5
    )
    np.testing.assert_allclose(
        agent._reward_normalizer.variables, reference._reward_normalizer.variables
    )


def test_each_run_rereads_dataset_and_nan_reward_leaves_weights_unchanged(tmp_path):
    agent, rewards = fakes.create_ppo_agent(), tf.Variable(TRAJECTORY.reward)

    def dataset_fn():
        rows = tf.nest.map_structure(tf.convert_to_tensor, TRAJECTORY._replace(reward=rewards))
        return tf.data.Dataset.from_tensors((agent.preprocess_sequence(rows), ()))

    step = agent.train_step_counter
    learner = ppo_learner.PPOLearner(tmp_path, step, agent, dataset_fn, dataset_fn, 1, 1, 11, 44)
    learner.run()
    before = fakes.get_flat_weights(agent)
    rewards.assign(TRAJECTORY.reward * np.nan)
    with pytest.raises(TrainingError, match="NaN or infinity in reward"):
        learner.run()
    assert np.array_equal(fakes.get_flat_weights(agent), before) and step.numpy() == 4


def test_new_learner_resumes_from_checkpoint(tmp_path):
    def create_agent_and_learner(root):
        agent = fakes.create_ppo_agent(optimizer=keras.optimizers.Adam(0.1))
        settings = {"minibatch_size": 11, "checkpoint_interval": 1, "summary_interval": 6}
        return agent, fakes.create_ppo_learner(root, agent, TRAJECTORY, **settings)

    (uninterrupted_agent, uninterrupted_learner), (_, first) = (
        create_agent_and_learner(tmp_path / "a"),
        create_agent_and_learner(tmp_path / "b"),
    )
    uninterrupted_learner.run(), uninterrupted_learner.run(), first.run()
    resumed, second = create_agent_and_learner(tmp_path / "b")
    second.run()
    assert np.array_equal(
        fakes.get_flat_weights(resumed), fakes.get_flat_weights(uninterrupted_agent)
    )
    uninterrupted_learner._generic_learner.train_summary_writer.flush()
    assert fakes.read_summary_steps(tmp_path / "a/train")["Losses/policy_gradient_loss"] == [8]


@pytest.mark.parametrize(
    ("agent_settings", "learner_settings", "message"),
    [
        ({}, {"minibatch_size": 4, "shuffle_buffer_size": None}, "shuffle_buffer_size is None"),
        ({}, {"num_epochs": 0}, "num_epochs is 0"),
        ({}, {"minibatch_size": -1}, "minibatch_size is -1"),
        ({}, {"minibatch_size": 45}, "44 rows give 0 batches"),
        ({}, {"num_samples": 2}, "ended after 1 of num_samples=2"),
        ({"update_normalizers_in_train": True}, {}, "update_normalizers_in_train=False"),
        ({"minibatch_size": 2}, {"minibatch_size": 4}, "Both the agent and"),
        ({"compute_value_and_advantage_in_train": True}, {"minibatch_size": 4}, "beforehand"),
    ],
)
def test_invalid_settings_raise(tmp_path, agent_settings, learner_settings, message):
    with pytest.raises(UserError, match=message):
        fakes.create_ppo_learner(
            tmp_path, fakes.create_ppo_agent(**agent_settings), TRAJECTORY, **learner_settings
        ).run()


@pytest.mark.slow
def test_identical_recurrent_networks_compile_for_any_episode_length(tmp_path):
    """The two networks' loops are equal functions, which must not share a name under XLA."""
    observation_spec, action_spec = TIME_STEP_SPEC.observation, ACTION_SPEC
    sizes = {"input_fc_layer_params": (2,), "lstm_size": (2,), "output_fc_layer_params": None}
    agent = PPOClipAgent(
        *(TIME_STEP_SPEC, action_spec, keras.optimizers.SGD(0.1)),
        ActorDistributionRnnNetwork(observation_spec, action_spec, **sizes),
        ValueRnnNetwork(observation_spec, **sizes),
        num_epochs=1,
        update_normalizers_in_train=False,
        train_step_counter=tf.Variable(0, dtype=tf.int64),
    )

    def episode(length):
        def create_ones(spec):
            return tf.ones(tf.stack([1, length, *spec.shape]), spec.dtype)

        rows = tf.nest.map_structure(create_ones, agent.collect_data_spec)
        states = rows.policy_info["policy_state"]  # Lists, which tf.data would stack.
        states = {name: tuple(state) for name, state in states.items()}
        return rows._replace(policy_info={**rows.policy_info, "policy_state": states}), ()

    def episodes():
        return tf.data.Dataset.from_tensor_slices([5, 7]).map(episode)

    before = fakes.get_flat_weights(agent)
    ppo_learner.PPOLearner(tmp_path, agent.train_step_counter, agent, episodes, episodes, 2).run()
    assert agent.compile_boundary == "loop" and agent.train_step_counter.numpy() == 2
    assert not np.allclose(fakes.get_flat_weights(agent), before)
