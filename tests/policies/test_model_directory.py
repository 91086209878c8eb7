"""Interrupted, concurrent and damaged saves of a policy, and the state that a reload applies."""

import os
import shutil
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import keras
import numpy as np
import pytest
import tensorflow as tf

from tfa_ppo.errors import UserError
from tfa_ppo.networks.sequential import Sequential
from tfa_ppo.policies import _model_directory, policy_loader
from tfa_ppo.policies.actor_policy import ActorPolicy
from tfa_ppo.policies.async_policy_saver import AsyncPolicySaver
from tfa_ppo.policies.policy_saver import PolicySaver
from tfa_ppo.policies.py_tf_eager_policy import PyTFEagerPolicy
from tfa_ppo.specs import BoundedTensorSpec
from tfa_ppo.trajectories import time_step
from tfa_ppo.utils.tensor_normalizer import StreamingTensorNormalizer

SPEC = BoundedTensorSpec([1], tf.float32, -1000, 1000)
FILE_NAMES = ("saved_model.pb", "variables/variables.data", "variables/variables.index")


def create_policy(**kwargs):
    """Returns a policy whose action is the observation minus the mean, and the mean's variable."""
    layer = keras.layers.Normalization()
    policy = ActorPolicy(time_step.time_step_spec(SPEC), SPEC, Sequential([layer]), **kwargs)
    return policy, layer.adapt_mean


def get_mean(py_policy):
    return -py_policy.action(time_step.restart(np.float32([0]))).action.item()


@pytest.fixture(scope="module")
def saved_model(tmp_path_factory):
    policy, mean = create_policy()
    saver = PolicySaver(policy, save_distribution=False)
    directory = tmp_path_factory.mktemp("run_[64, 64]") / "model"
    saver.save(directory)
    return directory, saver, mean


def write_files(directory, text):
    with _model_directory.write_model(str(directory)) as staging:
        os.mkdir(os.path.join(staging, "variables"))
        for name in FILE_NAMES:
            with open(os.path.join(staging, name), "w") as file:
                file.write(text)


def read_texts(directory):
    with _model_directory.read_model(str(directory)):
        return {(directory / name).read_text() for name in FILE_NAMES}


def test_kill_at_each_rename_leaves_old_or_new_model(tmp_path, monkeypatch):
    directory, snapshots = tmp_path / "live", []
    write_files(directory, "old")
    (directory / "notes.txt").write_text("kept")

    def wrap_operation(operation):
        def run_after_snapshot(*args):
            snapshots.append(shutil.copytree(directory, tmp_path / str(len(snapshots))))
            operation(*args)

        return run_after_snapshot

    with monkeypatch.context() as patch:
        for name in ("rename", "replace"):
            patch.setattr(os, name, wrap_operation(getattr(os, name)))
        write_files(directory, "new")

    for snapshot in snapshots if sys.platform == "linux" else ():  # As TensorFlow reads them.
        assert len({path.read_text() for path in (snapshot / "variables").iterdir()}) == 1
    assert [read_texts(path) for path in snapshots] == [{"old"}] + [{"new"}] * (len(snapshots) - 1)
    for snapshot in snapshots:
        write_files(snapshot, "next")
        names = sorted(os.listdir(snapshot))
        assert names == ["assets.extra", "notes.txt", "saved_model.pb", "variables"]


def test_concurrent_writers_through_symbolic_link_never_mix_files(tmp_path):
    link = tmp_path / "link"
    link.symlink_to(tmp_path / "target")

    def write_and_read(index):
        write_files(link, str(index))
        return len(read_texts(link))

    with ThreadPoolExecutor(4) as pool:
        assert set(pool.map(write_and_read, range(12))) == {1}
    assert link.is_symlink() and sorted(os.listdir(tmp_path)) == ["link", "target"]


def test_acting_program_follows_normalization_variables():
    policy, mean = create_policy()
    py_policy = PyTFEagerPolicy(policy)
    assert get_mean(py_policy) == 0
    mean.assign([5.0])
    assert get_mean(py_policy) == 5


@pytest.mark.parametrize("method", ["save", "save_checkpoint"])
def test_async_save_writes_weights_at_time_of_request(saved_model, method, tmp_path):
    directory, saver, mean = saved_model
    async_saver, is_changed = AsyncPolicySaver(saver), threading.Event()
    async_saver._executor.submit(is_changed.wait, 60)
    mean.assign([7.0])
    getattr(async_saver, method)(tmp_path / "[1]")
    mean.assign([8.0])
    is_changed.set()
    async_saver.close()
    paths = [tmp_path / "[1]"] if method == "save" else [directory, tmp_path / "[1]"]
    assert get_mean(policy_loader.load(*paths)) == 7


def test_update_rejects_checkpoint_with_extra_normalizer(saved_model, tmp_path):
    policy, _ = create_policy(observation_normalizer=StreamingTensorNormalizer(SPEC))
    PolicySaver(policy, save_distribution=False).save_checkpoint(tmp_path)
    with pytest.raises(UserError, match="does not fit"):
        policy_loader.load(saved_model[0], tmp_path)


@pytest.mark.parametrize("name", ["saved_model.pb", "policy_specs.pbtxt"])
def test_load_rejects_flipped_bit(saved_model, name, tmp_path):
    path = shutil.copytree(saved_model[0], tmp_path / "model") / name
    contents = bytearray(path.read_bytes())
    contents[len(contents) // 2] ^= 1
    path.write_bytes(contents)
    with pytest.raises(UserError, match=f"{name} differs"):
        policy_loader.load(path.parent)
