"""Each test names the private behavior of `tf.train.Checkpoint` that the buffers rely on."""

import pytest
import tensorflow as tf

from tfa_ppo._core.private_api.checkpoints import CheckpointGroup, CustomCheckpointModule
from tfa_ppo.errors import UserError


class FakeModule(CustomCheckpointModule):
    def __init__(self, *names):
        super().__init__()
        self.hidden = tf.Variable(0)
        snapshots, restores = [], []
        self.get_calls = lambda: (snapshots, restores)

        def take_snapshot():
            snapshots.append(None)
            return {"text": b"abc", **{name: tf.constant(1.0) for name in names}}

        group = CheckpointGroup(take_snapshot, lambda *stored: restores.append(stored))
        tensors = {name: group.tensor(name, tf.TensorSpec(())) for name in names}
        children = {"tensors": group.branch(tensors, exact=True), "text": group.string("text")}
        self._get_checkpoint_overrides = lambda: {**children, "hidden": None}
        self._get_incompatible_children = lambda: {"foreign": "wrong class"}


def write_checkpoint(module, directory):
    return tf.train.Checkpoint(holder=module).write(str(directory / "checkpoint"))


def test_trackable_children_determine_keys_and_save_takes_one_snapshot(tmp_path):
    module = FakeModule("a", "b")
    keys = [key for key, _ in tf.train.list_variables(write_checkpoint(module, tmp_path))]
    assert keys[1:] == [
        "holder/tensors/a/.ATTRIBUTES/VARIABLE_VALUE",
        "holder/tensors/b/.ATTRIBUTES/VARIABLE_VALUE",
        "holder/text/.ATTRIBUTES/py_state",
    ]
    assert len(module.get_calls()[0]) == 1


def test_restore_reports_matched_values_and_unknown_children(tmp_path):
    module = FakeModule("a", "c")
    tf.train.Checkpoint(holder=module).read(
        write_checkpoint(FakeModule("a", "b"), tmp_path)
    ).expect_partial()
    snapshots, restores = module.get_calls()
    assert restores == [({"text": b"abc", "a": 1.0}, ["b"])]
    assert not snapshots, "a restore evaluated tensor_callable.Callable"


def test_traced_restore_passes_eager_values(tmp_path):
    # The module's tensors have no device, so next to a variable TensorFlow treats them as remote.
    module, step = FakeModule("a"), tf.Variable(0)
    module._get_checkpoint_overrides = lambda get_children=module._get_checkpoint_overrides: {
        **get_children(),
        "text": None,
    }
    checkpoint = tf.train.Checkpoint(holder=module, step=step)
    checkpoint.read(checkpoint.write(str(tmp_path / "checkpoint")))
    assert module.get_calls()[1][0][0]["a"].numpy() == 1


def test_lookup_dependency_rejects_child_of_other_class(tmp_path):
    path = write_checkpoint(tf.train.Checkpoint(foreign=tf.Variable(1)), tmp_path)
    with pytest.raises(UserError, match="wrong class"):
        tf.train.Checkpoint(holder=FakeModule()).read(path)
