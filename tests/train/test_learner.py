"""Tests `Learner` with PPO, and with a custom agent whose updates are known in closed form."""

import collections

import numpy as np
import pytest
import tensorflow as tf

from tests.agents.ppo.fakes import make_agent
from tests.train import fakes
from tfa_ppo.errors import UserError
from tfa_ppo.train import Learner

TRAJECTORY = fakes.create_trajectory(0, 2, 5)
UNIT_REWARD_TRAJECTORY = TRAJECTORY._replace(reward=np.ones((2, 5), np.float32), policy_info=())
Sample = collections.namedtuple("Sample", "info data")


def create_learner(root, element=(UNIT_REWARD_TRAJECTORY, ()), agent=None, **settings):
    agent = agent or fakes.MeanAgent()
    dataset = tf.data.Dataset.from_tensors(element).repeat
    return agent, Learner(root, agent.train_step_counter, agent, dataset, **settings)


@pytest.mark.parametrize(
    ("element", "settings"),
    [
        ((UNIT_REWARD_TRAJECTORY, ()), {}),
        (UNIT_REWARD_TRAJECTORY, {"direct_sampling": True}),
        (Sample(7, UNIT_REWARD_TRAJECTORY), {"use_reverb_v2": True}),
        (
            ({"experience": UNIT_REWARD_TRAJECTORY, "weights": 1.0}, ()),
            {"use_kwargs_in_agent_train": True},
        ),
        ((UNIT_REWARD_TRAJECTORY, ()), {"strategy": tf.distribute.OneDeviceStrategy("CPU:0")}),
    ],
)
def test_run_trains_for_iterations_and_returns_last_loss(tmp_path, element, settings):
    with settings.get("strategy", tf.distribute.get_strategy()).scope():
        agent = fakes.MeanAgent()
    _, learner = create_learner(tmp_path, element, agent, **settings)
    assert learner.loss().loss == 1 and agent.mean.numpy() == 0
    info = learner.run(2)  # The mean goes 0, 0.5, 1.
    assert (agent.mean.numpy(), learner.train_step_numpy) == (1, 2)
    assert (info.loss, info.extra) == (0.25, 0.5)


def test_run_accepts_dataset_and_python_iterators(tmp_path):
    agent = fakes.MeanAgent()
    learner = Learner(tmp_path, agent.train_step_counter, agent)
    with pytest.raises(UserError, match="has no data"):
        learner.run()
    learner.run(1, iter(fakes.create_dataset(UNIT_REWARD_TRAJECTORY)))
    learner.run(1, iter([(UNIT_REWARD_TRAJECTORY, ())]))
    assert agent.mean.numpy() == 1


def test_ppo_updates_match_direct_train_calls(tmp_path):
    agent, learner = create_learner(tmp_path, (TRAJECTORY, ()), make_agent(jit_compile="auto"))
    reference = make_agent()
    info = learner.run(3)
    expected = [reference.train(TRAJECTORY) for _ in range(3)][-1]
    np.testing.assert_allclose(
        fakes.get_flat_weights(agent), fakes.get_flat_weights(reference), rtol=1e-5
    )
    assert info.loss.numpy() == pytest.approx(expected.loss.numpy(), rel=1e-5)


def test_checkpoint_restores_optimizer_and_restarts_triggers(tmp_path):
    _, first = create_learner(tmp_path, checkpoint_interval=1, max_checkpoints_to_keep=1)
    first.run(), first.run()
    assert [x.name for x in tmp_path.glob("train/checkpoints/*.index")] == ["ckpt-2.index"]
    user_triggers = []
    agent, second = create_learner(tmp_path, checkpoint_interval=2, triggers=user_triggers)
    second.run()
    assert (agent.mean.numpy(), second.train_step_numpy) == (1.25, 3)  # Includes momentum.
    assert not list(tmp_path.glob("train/checkpoints/ckpt-3*")) and user_triggers == []


@pytest.mark.parametrize(("interval", "expected"), [(2, {"mean": [2, 4]}), (0, {})])
def test_summaries_are_written_at_interval(tmp_path, interval, expected):
    _, learner = create_learner(
        tmp_path, summary_interval=interval, summary_root_dir=tmp_path / "s"
    )
    learner.run(5)
    learner.train_summary_writer.flush()
    actual = fakes.read_summary_steps(tmp_path / "s/train")
    assert actual == expected


def test_after_step_fn_receives_sample_and_loss(tmp_path):
    total = tf.Variable(0.0)

    def after_step(sample, loss_info):
        total.assign_add(sample[1] * loss_info.loss)

    create_learner(
        tmp_path, (UNIT_REWARD_TRAJECTORY, 4.0), after_train_strategy_step_fn=after_step
    )[1].run(2)
    assert total.numpy() == 4 * (1 + 0.25)


def test_subclass_can_override_single_train_step(tmp_path):
    class DoubleStepLearner(Learner):
        def single_train_step(self, iterator):
            super().single_train_step(iterator)
            return super().single_train_step(iterator)

    agent = fakes.MeanAgent()
    DoubleStepLearner(
        tmp_path,
        agent.train_step_counter,
        agent,
        fakes.create_dataset(UNIT_REWARD_TRAJECTORY).repeat,
    ).run(3)
    assert agent.train_step_counter.numpy() == 6


def test_invalid_iterations_or_sample_structure_raises(tmp_path):
    with pytest.raises(AssertionError, match="Iterations must be"):
        create_learner(tmp_path)[1].run(0)
    with pytest.raises(UserError, match="direct_sampling=True"):
        create_learner(tmp_path, UNIT_REWARD_TRAJECTORY)[1].run()
