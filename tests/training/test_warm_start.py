"""Tests the metadata, best checkpoint and log validation of `init_from` and `pretrain_from`."""

import contextlib
import dataclasses
import types

import keras
import numpy as np
import pytest
import tensorflow as tf
import tree

import tfa_ppo
from tests.training import fakes
from tests.training.test_loop import assert_matches_uninterrupted_run, train, train_until_crash
from tfa_ppo._core import model_variables
from tfa_ppo._core.entities import EntityLayout
from tfa_ppo._logs import formats
from tfa_ppo.agents import PPOClipAgent
from tfa_ppo.agents.ppo import _cloning
from tfa_ppo.agents.ppo._cloning_data import LogStore
from tfa_ppo.errors import UserError
from tfa_ppo.networks.actor_distribution_network import ActorDistributionNetwork
from tfa_ppo.networks.value_network import ValueNetwork
from tfa_ppo.specs import ArraySpec, BoundedArraySpec, BoundedTensorSpec, tensor_spec
from tfa_ppo.training.components import agent_factory
from tfa_ppo.training.engine import trainer_factory
from tfa_ppo.training.warm_start import log_validation, sources
from tfa_ppo.trajectories import Trajectory
from tfa_ppo.trajectories import time_step as ts
from tfa_ppo.utils.example_encoding_dataset import TFRecordObserver


@pytest.fixture(autouse=True)
def _use_temporary_directory(monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def fake_trainer(monkeypatch):
    fakes.install(monkeypatch)


@pytest.mark.usefixtures("fake_trainer")
def test_best_includes_initial_policy_and_training_is_unchanged(caplog):
    source = train(None, total_steps=0)
    source.agents["policy"].weights += 100  # The fake evaluation returns their sum.
    train_until_crash(50, init_from=source, eval_every=20)
    assert_matches_uninterrupted_run(
        train(init_from=source, eval_every=20).root_dir, init_from=source, eval_every=20
    )
    best = tfa_ppo.load_run("run", "best")
    assert (best.step, best.metrics["eval_return"], best.history()) == (0, 300, [])
    assert best.agents["policy"].weights.tolist() == [100] * 3
    assert "no longer holds" not in caplog.text
    train("without_evaluation", init_from=source)
    assert fakes.read_weights("run") == fakes.read_weights("without_evaluation")


@pytest.mark.usefixtures("fake_trainer")
def test_init_from_inherits_log_std_init_and_actor_output():
    settings = {"actor_network": "models:Actor", "actor_output": "probabilities"}
    train("source", total_steps=0, log_std_init=-3, **settings)
    for total_steps in (0, 10):  # The second call resumes.
        config = train(init_from="source", total_steps=total_steps).config
        assert (config.log_std_init, config.actor_output) == (-3, "probabilities")
    train(None, init_from="source", total_steps=0, log_std_init=-3)
    with pytest.raises(UserError, match=r"log_std_init=-2\.0 cannot take effect"):
        train(None, init_from="source", log_std_init=-2)


@pytest.mark.usefixtures("fake_trainer")
def test_init_from_requires_mask_splitter_of_source():
    source = train(None, total_steps=0, mask_splitter="masks:split")
    train(None, total_steps=0, init_from=source, mask_splitter="masks:split")
    with pytest.raises(UserError, match="mask_splitter=masks:split; pass it again"):
        train(None, total_steps=0, init_from=source)


def test_init_from_agent_records_no_unused_default():
    spec, action = tf.TensorSpec([3]), BoundedTensorSpec([1], tf.float32, -2, 2)
    networks = ActorDistributionNetwork(spec, action), ValueNetwork(spec)
    agent = PPOClipAgent(
        ts.time_step_spec(spec), action, None, *networks, importance_ratio_clipping=0.2
    )
    config = sources.detach_source(
        tfa_ppo.PPOConfig(env="Pendulum-v1", num_envs=1, init_from=agent)
    )
    source = sources.load(config)
    trainer = trainer_factory.create_trainer(sources.apply_source_settings(source, config))
    trainer.close()
    flags = trainer.config.to_flags()
    assert not any(flags[name] for name in ("log_std_init", "hidden_sizes", "activation"))
    with pytest.raises(UserError, match="cannot take effect"):
        sources.apply_source_settings(source, dataclasses.replace(config, log_std_init=-2))


def test_cloning_applies_weight_regularizer(tmp_path):
    def make_actor():
        layer = keras.layers.Dense(1, kernel_initializer="ones", kernel_regularizer="l1")
        return keras.Sequential([layer])

    rows = read_log(tmp_path)._replace(observation=np.zeros((3, 1), np.float32))
    config = tfa_ppo.PPOConfig(actor_network=make_actor, hidden_sizes=(2,), jit_compile="off")
    time_step_spec = ts.time_step_spec(ArraySpec((1,), np.float32))
    agent = agent_factory.build_agent(config, time_step_spec, make_spec(2).action)
    with contextlib.closing(LogStore(make_spec(2).action)) as store:
        store.append(rows)
        _cloning.BehavioralCloning(agent, store, epochs=1, seed=0).run()
    # The inputs are 0, so only the regularizer has a gradient. Adam's first step is its rate.
    [kernel] = model_variables.get_kernels(agent.actor_net)
    assert kernel.numpy().item() == pytest.approx(1 - _cloning._LEARNING_RATE, abs=1e-5)


def make_spec(bound):
    integer, scalar = ArraySpec((), np.int32), ArraySpec((), np.float32)
    action = BoundedArraySpec((), np.float32, -bound, bound)
    observation = BoundedArraySpec((), np.int32, 0, 3)
    return Trajectory(integer, observation, action, (), integer, scalar, scalar)


def read_log(directory, log_bound=2, **fields):
    """Writes one episode of two steps, and reads it for a run with the action bounds [-2, 2]."""
    rows = Trajectory([0, 1, 2], [0, 1, 2], [0, 0, 0], (), [1, 2, 0], [0, 0, 0], [1, 1, 1])
    spec = make_spec(log_bound)
    if "policy_info" in fields:
        spec = spec._replace(policy_info=dict.fromkeys(fields["policy_info"], spec.reward))
    rows = tree.map_structure_up_to(
        spec, lambda leaf, values: np.array(values, leaf.dtype), spec, rows._replace(**fields)
    )
    with TFRecordObserver(directory / "log", tensor_spec.from_spec(spec), py_mode=True) as observer:
        for index in range(3):
            observer(tree.map_structure(lambda leaf, index=index: leaf[index], rows))
    policy = types.SimpleNamespace(observation_and_action_constraint_splitter=None)
    agent = types.SimpleNamespace(collect_data_spec=make_spec(2), collect_policy=policy)
    [rows] = log_validation.read_valid_rows(
        directory / "log", agent, tfa_ppo.PPOConfig(), EntityLayout()
    )
    return rows


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"action": [0, 200, 0]}, r"Row 1 .* 200 in action, outside .* \[-2, 2\]; 1 of 2"),
        ({"action": [-2.01, 3, 0]}, r"Row 0 .* -2.01 in action"),
        ({"action": [-2.01, 0, 0], "log_bound": np.inf}, r"Row 0 .* -2.01 in action"),
        ({"action": [0, np.nan, 0]}, "Row 1 .* not finite"),
        ({"step_type": [0, 3, 2]}, "Row 1 .* step_type=3"),
        ({"discount": [1, 99, 1]}, "Row 1 .* discount=99"),
    ],
)
def test_cloning_rejects_invalid_row(fields, message, tmp_path):
    with pytest.raises(UserError, match=message):
        read_log(tmp_path, **fields)


def test_cloning_accepts_rounding_error_and_any_boundary_action(tmp_path):
    assert read_log(tmp_path, action=[2.0001, -1, np.nan]).action[:2].tolist() == [2, -1]


def test_cloning_clips_samples_of_stochastic_policy(tmp_path, caplog):
    policy_info = {"log_probability": [0, 0, 0]}
    rows = read_log(tmp_path, action=[50, -5, 0], policy_info=policy_info)
    assert rows.action[:2].tolist() == [2, -2] and not caplog.text
    assert read_log(tmp_path, action=[3, -1, 0]).action[:2].tolist() == [2, -1]
    assert "50.0% of an action's values are outside the bounds" in caplog.text


def test_cloning_clips_collected_samples_only_to_their_own_bounds(tmp_path):
    (tmp_path / formats.METADATA_FILE_NAME).write_text("{}")
    assert read_log(tmp_path, log_bound=1, action=[5, -5, 0]).action[:2].tolist() == [1, -1]
    with pytest.raises(UserError, match="has 4 in action"):
        read_log(tmp_path, log_bound=4, action=[5, 0, 0])


def test_cloning_warns_of_observation_outside_bounds(tmp_path, caplog):
    read_log(tmp_path, observation=[0, 7, 0])
    assert "observation holds 7, outside its bounds [0, 3]" in caplog.text
