"""Tests random spaces and unusual output types, from the environment to the served model.

    RANDOM_TASKS=100 TEST_SEED=1 .venv/bin/python -m pytest tests/test_random_tasks.py

trains on more tasks, with other seeds. Each test id contains its task number.
"""

import json
import os

import numpy as np
import pytest
import tensorflow as tf

import tfa_ppo
from tests.conftest import TEST_SEED
from tests.random_tasks import RandomTask, choose_item, get_at_path, iterate_leaves
from tfa_ppo.environments.loading import EnvironmentSource

TRAINED_TASKS = int(os.environ.get("RANDOM_TASKS", "6"))
FIRST_TASK = 1_000_000 * TEST_SEED


@pytest.fixture(autouse=True)
def _clear_episodes():
    RandomTask.finished.clear()


def list_observation_paths(task):
    """Returns the path of each array in the policy's observation."""
    paths = [path for path, _ in iterate_leaves(task.base_observation_space)]
    if task.mask_source is None:
        return paths
    return [("action_mask",), *(("observation", *path) for path in paths)]


def add_batch_dimension(nest):
    return tf.nest.map_structure(lambda leaf: np.asarray(leaf)[None], nest)


@pytest.mark.parametrize("number", range(FIRST_TASK, FIRST_TASK + 10 * TRAINED_TASKS))
def test_time_steps_match_environment_outputs(number):
    task, created_tasks = RandomTask(number), []
    print(repr(task))

    def create_task():
        created_tasks.append(RandomTask(number))
        return created_tasks[-1]

    with EnvironmentSource(create_task).batched(1) as env:
        steps, sent_actions = [env.reset()], []
        for _ in task.rewards:
            legal_action = created_tasks[-1].sample_legal_action()
            sent_actions.append(legal_action)
            steps.append(env.step(add_batch_dimension(legal_action)))

    (episode,) = RandomTask.finished
    assert [bool(step.is_last()[0]) for step in steps] == [False] * len(task.rewards) + [True]
    assert steps[-1].discount[0] == task.truncates
    np.testing.assert_array_equal(
        [step.reward[0] for step in steps[1:]], np.float32(task.reward_values)
    )
    for step, expected_observation in zip(steps, episode.observations, strict=True):
        for path in list_observation_paths(task):
            if step.is_last()[0] and path == ("action_mask",):
                continue  # No action follows the last step.
            expected = np.asarray(get_at_path(expected_observation, path))
            if expected.dtype.kind == "f":
                expected = expected.astype(get_at_path(step.observation, path).dtype)
            np.testing.assert_array_equal(
                get_at_path(step.observation, path)[0], expected, str(path)
            )
    for action, received in zip(sent_actions, episode.actions, strict=True):
        for path, _ in iterate_leaves(task.action_space):
            np.testing.assert_allclose(
                get_at_path(received, path), get_at_path(action, path), rtol=1e-6
            )


def iterate_served_actions(model, manifest, episodes):
    """Yields, for each step, the served action by path and the action that the task received."""
    serve = model.signatures["serving_default"]
    specs = serve.structured_input_signature[1]
    state_names = specs.keys() - manifest["observation_paths"].keys()
    for episode in episodes:
        state = model.signatures["initial_state"](batch_size=1) if state_names else {}
        for observation, action in zip(episode.observations, episode.actions, strict=False):
            inputs = {
                name: np.asarray([get_at_path(observation, path)], specs[name].dtype.as_numpy_dtype)
                for name, path in manifest["observation_paths"].items()
            }
            outputs = serve(**inputs, **{name: state[name] for name in state_names})
            state = {name: outputs[f"next_{name}"] for name in state_names}
            paths = manifest["action_paths"]
            yield {tuple(path): outputs[name].numpy()[0] for name, path in paths.items()}, action


@pytest.mark.slow
@pytest.mark.parametrize("number", range(FIRST_TASK, FIRST_TASK + TRAINED_TASKS))
def test_training_evaluation_and_served_model_are_consistent(number, tmp_path):
    task, rng = RandomTask(number), np.random.default_rng([number, 1])
    memory = {"memory": choose_item(rng, ["gru", "lstm"]), "memory_size": 4, "sequence_length": 4}
    config = tfa_ppo.PPOConfig(
        env=RandomTask,
        env_kwargs={"number": number},
        root_dir=tmp_path,
        seed=TEST_SEED,
        total_steps=40,
        num_envs=2,
        rollout_steps=12,
        epochs=1,
        learning_rate=0.01,  # Large, so that the actions soon depend on the observations.
        hidden_sizes=(8,),
        jit_compile=choose_item(rng, ["off", "off", "off", "auto"]),
        **choose_item(rng, [{}, {}, memory]),
    )
    print(repr(task), config.memory, config.jit_compile)
    episode_return = pytest.approx(sum(task.reward_values), abs=1e-4)

    trained_run = tfa_ppo.train(config)
    assert trained_run.history()[0]["episode_return"] == episode_return
    assert all(np.isfinite(metrics["policy_loss"]) for metrics in trained_run.history())

    model = tf.saved_model.load(str(tmp_path / "saved_model"))
    manifest = json.loads((tmp_path / "saved_model/manifest.json").read_text("utf-8"))
    for run in (trained_run, tfa_ppo.load_run(tmp_path)):
        RandomTask.finished.clear()
        assert run.evaluate(episodes=4)["mean_return"] == episode_return
        assert len(RandomTask.finished) >= 4
        for served, recorded in iterate_served_actions(model, manifest, RandomTask.finished):
            for path, space in iterate_leaves(task.action_space):
                assert served[path].shape == space.shape
                tolerance = 1e-3 * np.abs(served[path]).max() if space.dtype.kind == "f" else 0
                np.testing.assert_allclose(
                    served[path],
                    get_at_path(recorded, path),
                    rtol=0,
                    atol=tolerance + 1e-6,
                    err_msg=str(path),
                )
