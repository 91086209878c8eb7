"""The formats that were added after release 1.0.0 load completely."""

import numpy as np
import pytest
import tensorflow as tf

import tfa_ppo
from tests.release import store_added as store
from tests.release.store import compute_distribution_parameters
from tests.release.stored_files import RELEASES, approx_after_training, enter_release_copy
from tfa_ppo import replay_buffers
from tfa_ppo.utils import common


@pytest.fixture(params=[name for name in RELEASES if name != "1.0.0"])
def expected(request, tmp_path, monkeypatch):
    return enter_release_copy(request.param, tmp_path, monkeypatch)


@pytest.mark.parametrize("name", ["py_prioritized", "tf_prioritized", "frames"])
def test_ring_buffer_loads_with_priorities_and_frames(expected, name):
    restored = store.create_ring_buffers()[name]
    tf.train.Checkpoint(buffer=restored).read(f"{name}_checkpoint/buffer").assert_consumed()
    for buffer in (restored, replay_buffers.load(f"{name}.buffer")):
        assert type(buffer) is type(restored)
        np.testing.assert_array_equal(buffer.gather_all()["frames"][0], store.STACKS[2:])
        if name != "frames":
            probabilities = np.unique(buffer.get_next(200)[1].probabilities)
            np.testing.assert_allclose(probabilities, store.PRIORITIES / 8, rtol=1e-6)


def test_string_buffer_restores_from_checkpoint(expected):
    buffer = store.create_string_buffer()
    tf.train.Checkpoint(buffer=buffer).read("text_checkpoint/buffer").assert_consumed()
    assert buffer.gather_all().tolist() == [["käse"]]


@pytest.mark.parametrize("from_file", [True, False])
def test_unfinished_episode_continues_after_restore(expected, from_file):
    writer, buffer = store.create_episode_writer()
    if from_file:
        writer.restore("episodic.buffer")
    else:
        tf.train.Checkpoint(buffer=writer).read("episodic_checkpoint/buffer").assert_consumed()
    writer.add_batch({"frames": store.STACKS[4:]})
    first, second = buffer.as_dataset(single_deterministic_pass=True)
    np.testing.assert_array_equal(first["frames"], store.STACKS[:2])
    np.testing.assert_array_equal(second["frames"], store.STACKS[2:])


def test_reverb_table_restores_with_priorities(expected):
    server = store.create_server()
    samples = [steps[0] for steps in server.localhost_client().sample("t", 3)]
    server.stop()
    assert [sample.info.priority for sample in samples] == [5, 2, 1]
    np.testing.assert_array_equal([sample.data[0] for sample in samples], store.STACKS[2::-1])


@pytest.mark.parametrize("name", store.AGENTS)
def test_agent_resumes_from_tensorflow_checkpoint(expected, name):
    agent = store.create_agent(name, seed=2)
    common.Checkpointer(f"{name}_checkpoint", agent=agent).initialize_or_restore().assert_consumed()
    # The second loss depends on the optimizers' moments and on the target networks.
    assert [store.train_one_step(agent) for _ in range(2)] == approx_after_training(expected[name])


def test_metrics_and_numpy_state_restore(expected):
    trackables = store.create_trackables()
    tf.train.Checkpoint(**trackables).read("counters_checkpoint/counters").assert_consumed()
    assert trackables["steps"].result() == 1
    np.testing.assert_array_equal(trackables["arrays"].stacks, store.STACKS)


def test_saved_policy_and_setting_changes_load(expected):
    best = tfa_ppo.load_run("best_policy").agents["policy"]
    assert compute_distribution_parameters(best) == pytest.approx(expected["best"], abs=1e-6)
    assert "learning_rate" in str(tfa_ppo.load_run("extended").changes)


def test_cloning_stored_logs_gives_same_weights(expected):
    assert store.compute_cloned_weights() == approx_after_training(expected["clone"])


@pytest.mark.slow
def test_search_keeps_stored_trial_and_adds_another(expected):
    first, second = store.run_search(2)
    assert [first] == [{"violation": 0.0} | trial for trial in expected["trials"]]
    assert (second["state"], second["settings"]) == ("complete", {"gamma": "0.5"})
