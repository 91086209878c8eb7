"""Tests evaluating, predicting and exporting with entity fields and critic-only fields."""

import contextlib
import dataclasses
import json

import numpy as np
import pytest
import tree
from gymnasium import spaces

import tfa_ppo
from tests.environments import entity_envs
from tfa_ppo.cli import main
from tfa_ppo.errors import TrainingError, UserError
from tfa_ppo.training import export, restore
from tfa_ppo.training.components import entity_resizing
from tfa_ppo.training.engine import trainer_factory
from tfa_ppo.training.export import _formats

SETTINGS = {
    "total_steps": 1,
    "num_envs": 2,
    "rollout_steps": 8,
    "epochs": 1,
    "hidden_sizes": (8,),
    "entity_size": 4,
    "jit_compile": "off",
    "env_workers": 0,
    "activation": "tanh",
}
SHELF_SETTINGS = {
    "env": entity_envs.Shelf,
    "entity_fields": ("items", "secret"),
    "entity_actions": ("item:items",),
    "critic_fields": ("secret",),
}


def train(**settings):
    return tfa_ppo.train(tfa_ppo.PPOConfig(**SETTINGS | settings), verbose=False)


@pytest.fixture(scope="module")
def shelf_run(tmp_path_factory):
    return train(root_dir=tmp_path_factory.mktemp("shelf"), **SHELF_SETTINGS)


@pytest.fixture(scope="module")
def queue_run():
    return train(
        env=entity_envs.Queue,
        env_kwargs={"mask_in_info": True},
        entity_actions=("action:observation/jobs",),
        critic_fields=("hint",),
    )


def sample_observations(env, count):
    return [env.reset(seed=seed)[0] for seed in range(count)]


def stack(observations):
    return tree.map_structure(lambda *leaves: np.stack(leaves), *observations)


def add_padding(observations, row_count):
    """Returns a batch of `Shelf` observations with `row_count` more rows of padding."""
    return {
        key: np.pad(leaf, [(0, 0), (0, row_count), (0, 0)][: leaf.ndim])
        for key, leaf in observations.items()
    }


def assert_actions_close(actual, expected):
    tree.map_structure(lambda a, b: np.testing.assert_allclose(a, b, atol=1e-6), actual, expected)


def test_predict_ignores_added_padding_and_follows_weight_changes(shelf_run):
    run = tfa_ppo.load_run(shelf_run.root_dir)
    observations = stack(sample_observations(entity_envs.Shelf(), 12))
    amounts = []
    for _ in range(2):
        expected, _ = run.predict(observations)
        assert_actions_close(run.predict(add_padding(observations, 5))[0], expected)
        amounts.append(expected["amount"])
        for variable in run.agents["policy"].collect_policy.trainable_variables:
            variable.assign_add(np.random.normal(0, 0.05, variable.shape).astype(np.float32))
    assert not np.allclose(*amounts)


def test_actor_ignores_critic_fields(shelf_run):
    observations = stack(sample_observations(entity_envs.Shelf(), 12))
    changed = observations | {"secret": observations["secret"][::-1]}
    policy = shelf_run.agents["policy"].collect_policy
    step_types = np.ones(12, np.int32)
    actions, values = [], []
    for inputs in (observations, changed):
        time_step = tfa_ppo.trajectories.time_step.restart(inputs, batch_size=12)
        actions.append(tree.map_structure(np.asarray, shelf_run.policy.action(time_step).action))
        values.append(policy.apply_value_network(inputs, step_types)[0])
    assert not np.allclose(*values)
    tree.map_structure(np.testing.assert_array_equal, *actions)
    del observations["secret"]
    assert_actions_close(shelf_run.predict(observations)[0], actions[0])


def test_evaluation_with_more_rows_matches_predict(shelf_run):
    def predict_action(observation):
        return shelf_run.predict(observation)[0]

    env_kwargs = {"row_count": 9}
    actual = tfa_ppo.evaluate(shelf_run, 6, eval_env_kwargs=env_kwargs)
    expected = tfa_ppo.evaluate(
        predict_action, 6, env=entity_envs.Shelf, env_kwargs=env_kwargs, num_envs=2
    )
    assert actual["mean_return"] == pytest.approx(expected["mean_return"], abs=1e-4)
    assert actual["mean_return"] > 0


def test_init_from_takes_more_rows(shelf_run):
    run = train(
        **SHELF_SETTINGS,
        init_from=str(shelf_run.root_dir),
        env_kwargs={"row_count": 6},
        learning_rate=1e-9,
    )
    assert run.agents["policy"].action_spec["item"].maximum == 6
    source, actual = (r.agents["policy"].get_state()["policy"] for r in (shelf_run, run))
    for name in source:
        if name.startswith("actor"):
            np.testing.assert_allclose(actual[name], source[name], atol=1e-5)


def test_export_with_more_entities_matches_predict(shelf_run, tmp_path):
    flags = ["--max_entities=9", f"--format={','.join(export.FORMATS)}", f"--output_dir={tmp_path}"]
    assert not main.main(["export", str(shelf_run.root_dir), *flags])
    observations = stack(sample_observations(entity_envs.Shelf(9), 12))
    del observations["secret"]
    expected = {f"action_{key}": x for key, x in shelf_run.predict(observations)[0].items()}
    for format_name in export.FORMATS:
        run_model = _formats.FORMATS[format_name].load(tmp_path / format_name)
        assert_actions_close(dict(run_model(observations)), expected)
        with pytest.raises(Exception, match=r"(?i)dimension|shape"):
            run_model(add_padding(observations, 1))
        manifest = json.loads((tmp_path / format_name / "manifest.json").read_text())
        assert manifest["entity_fields"]["items"]["max_entities"] == 9
        assert manifest["entity_actions"] == {
            "action_item": {"field": "items", "first_entity_choice": 1}
        }


def test_sequence_policy_and_scripted_policy_take_own_observations(queue_run):
    env = entity_envs.Queue(max_jobs=4)

    def predict_action(observation):
        assert env.observation_space.contains(observation["observation"])
        return queue_run.predict(
            observation["observation"], action_mask=observation["action_mask"]
        )[0]

    expected = tfa_ppo.evaluate(queue_run, 6)
    actual = tfa_ppo.evaluate(
        predict_action, 6, env=entity_envs.Queue, env_kwargs={"mask_in_info": True}, num_envs=2
    )
    assert actual["mean_return"] == expected["mean_return"]


def test_predict_takes_batch_of_sequences(queue_run):
    jobs = tuple(x["jobs"] for x in sample_observations(entity_envs.Queue(), 5))
    mask = np.ones(4, np.int8)
    expected = [queue_run.predict({"jobs": x}, action_mask=mask)[0] for x in jobs]
    assert (
        queue_run.predict({"jobs": jobs}, action_mask=np.stack([mask] * 5))[0].tolist() == expected
    )


def test_sequence_count_over_limit_raises(queue_run):
    env_kwargs = {"max_jobs": 7, "mask_in_info": True}
    assert tfa_ppo.evaluate(queue_run, 4, env_kwargs=env_kwargs)["mean_length"] > 4
    with pytest.raises((UserError, TrainingError), match="entities, but max_entities is 5"):
        tfa_ppo.evaluate(queue_run, 4, env_kwargs=env_kwargs, max_entities=5)
    observation, info = entity_envs.Queue(**env_kwargs).reset(seed=0)
    with pytest.raises(UserError, match="entities, but max_entities is 4"):
        queue_run.predict(observation, action_mask=info["action_mask"])


def test_multi_agent_graph_policy_takes_more_nodes(tmp_path):
    config = tfa_ppo.PPOConfig(
        env=entity_envs.NetworkPair,
        entity_actions=("action:observation",),
        centralized_critic=True,
        **SETTINGS,
    )
    with contextlib.closing(trainer_factory.create_trainer(config)) as trainer:
        network_run = restore.Run(
            config=trainer.config,
            step=0,
            metrics={},
            description=trainer.describe(),
            _agents=trainer.agents,
        )
    run = dataclasses.replace(  # As `load_run(root_dir, max_entities=9)` does.
        network_run,
        description=entity_resizing.resize_description(config, network_run.description, 9),
        _policy_states=restore.get_run_policy_states(network_run),
        _agents=None,
    )

    def predict_action(graph):
        assert isinstance(graph, spaces.GraphInstance)
        return run.predict(graph)[0]

    env_kwargs = {"max_nodes": 9}
    actual = tfa_ppo.evaluate(network_run, 4, env_kwargs=env_kwargs)
    expected = tfa_ppo.evaluate(
        predict_action, 4, env=entity_envs.NetworkPair, env_kwargs=env_kwargs, num_envs=2
    )
    assert actual["mean_return"] == pytest.approx(expected["mean_return"])
    [(_, manifest)] = export.export_run(run, formats=["onnx"], directory=tmp_path)
    field = manifest["entity_fields"]["observation"]
    assert (field["max_entities"], field["edges"]["max_edges"]) == (9, 72)
    assert field["edges"]["columns"][1] == {
        "start": 1,
        "stop": 3,
        "encoding": "one_hot",
        "minimum": 0,
        "feature": "",
    }
    assert not any("global_state" in x for x in manifest["signatures"]["serving_default"]["inputs"])


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"critic_fields": ("secrets",)}, "critic_fields names 'secrets'.*items, secret"),
        ({"critic_fields": ("action_mask",)}, "critic_fields names 'action_mask'"),
        ({"critic_fields": ("items",)}, "entity_actions selects from 'items', which critic_fields"),
        ({"critic_fields": ("items", "secret")}, "leaves the actor no observation"),
        ({"shared_trunk": True}, "critic_fields.*shared_trunk"),
        (
            {"env": "CartPole-v1", "entity_fields": (), "entity_actions": ()},
            "critic_fields requires a Dict",
        ),
    ],
)
def test_invalid_critic_fields_raise(settings, message):
    with pytest.raises(UserError, match=message):
        train(**SHELF_SETTINGS | settings)
