"""Wraps the private hooks of `tf.train.Checkpoint`, to save and restore many values atomically.

TensorFlow saves and restores each value separately. A writer in another thread can therefore run
between two of them, and an incompatible checkpoint is partly restored before anything raises. A
`CheckpointGroup` saves one snapshot, and restores only after it has received all stored values.
"""

from collections.abc import Callable, Mapping
from typing import Any

import tensorflow as tf
from tensorflow.python.checkpoint import tensor_callable

from tfa_ppo._core.private_api import Trackable
from tfa_ppo.errors import UserError

_VALUE = "VARIABLE_VALUE"


class CheckpointGroup:
    """Creates the nodes of an object graph whose values are saved and restored together.

    Args:
        snapshot: Returns every value, by node name.
        restore: Takes the stored values by node name, and the names of unknown stored children of
            `exact` branches. It raises if they are incompatible.
        device: The full name of the device that the tensors are on.
    """

    def __init__(
        self,
        snapshot: Callable[[], dict[str, Any]],
        restore: Callable[[dict[str, Any], list[str]], None],
        device: str = "",
    ) -> None:
        self._snapshot, self._restore = snapshot, restore
        self._values: dict[str, Trackable] = {}
        self._exact_branches: list[Trackable] = []
        self._values_to_save: dict[str, object] = {}
        self._restored_values: dict[str, object] = {}
        self._restore_uid = -1
        self.device = device

    def tensor(self, name: str, spec: tf.TensorSpec) -> Trackable:
        """Returns the node `name`, which is stored like a variable that matches `spec`."""
        return self._values.setdefault(name, CheckpointTensor(self, name, spec))

    def string(self, name: str) -> Trackable:
        """Returns the node `name`, which is stored as bytes, like a `PythonState`."""
        return self._values.setdefault(name, _CheckpointString(self, name))

    def branch(self, children: Mapping[str, Trackable], *, exact: bool = False) -> Trackable:
        """Returns a node that has children but no value.

        Args:
            children: The child nodes by name.
            exact: Whether to report other stored children to `restore`.
        """
        node = Trackable()
        for name, child in children.items():
            node._track_trackable(child, name)
        self._exact_branches += [node] if exact else []
        return node

    def pop_value_to_save(self, name: str) -> Any:
        """Returns the value `name` from the snapshot of the current save.

        A save requests each value once, so a repeated request takes a new snapshot.
        """
        if name not in self._values_to_save:
            self._values_to_save = self._snapshot()
        return self._values_to_save.pop(name)

    def add_restored_value(self, name: str, value: object) -> None:
        """Buffers the restored `value` of node `name`, and restores after the last one."""
        # Before it reads any value, TensorFlow assigns the same UID to each node that it matched.
        restore_uid = self._values[name]._update_uid
        if restore_uid != self._restore_uid:
            self._restore_uid, self._restored_values = restore_uid, {}
        self._restored_values[name] = value
        if len(self._restored_values) < sum(
            node._update_uid == restore_uid for node in self._values.values()
        ):
            return
        values, self._restored_values = self._restored_values, {}
        unknown_names = [
            child
            for node in self._exact_branches
            for child, positions in node._deferred_dependencies.items()
            if any(position.restore_uid == restore_uid for position in positions)
        ]

        def restore_values(*leaves: object) -> None:
            self._restore(dict(zip(values, leaves, strict=True)), unknown_names)

        if tf.executing_eagerly():
            restore_values(*values.values())
        else:  # TensorFlow traces a restore that spans several machines.
            tf.py_function(restore_values, list(values.values()), [])


class CheckpointTensor(Trackable):
    """A checkpoint node that replaces a variable with the shape and dtype of `spec`."""

    def __init__(self, group: CheckpointGroup, name: str, spec: tf.TensorSpec) -> None:
        self._maybe_initialize_trackable()
        self._group, self._name = group, name
        self.shape, self.dtype = spec.shape, spec.dtype

    def _serialize_to_tensors(self) -> dict[str, object]:
        # Lazy, because a restore also calls this method, only to get the dtype.
        def read_value() -> tf.Tensor:
            return self._group.pop_value_to_save(self._name)

        return {_VALUE: tensor_callable.Callable(read_value, self.dtype, self._group.device)}

    def _restore_from_tensors(self, restored_tensors: Mapping[str, tf.Tensor]) -> None:
        self._group.add_restored_value(self._name, restored_tensors[_VALUE])


class _CheckpointString(tf.train.experimental.PythonState):
    def __init__(self, group: CheckpointGroup, name: str) -> None:
        self._maybe_initialize_trackable()
        self._group, self._name = group, name

    def serialize(self) -> bytes:
        return self._group.pop_value_to_save(self._name)

    def deserialize(self, string_value: bytes) -> None:
        self._group.add_restored_value(self._name, string_value)


class CustomCheckpointModule(tf.Module):
    """A module whose trackable children differ between a checkpoint and a SavedModel."""

    def _get_checkpoint_overrides(self) -> Mapping[str, Trackable | None]:
        """Returns the children that replace attributes in a checkpoint, by name. None omits one."""
        return {}

    def _get_incompatible_children(self) -> Mapping[str, str]:
        """Returns an error message for each child name that marks another class's checkpoint."""
        return {}

    def _get_saved_model_children(self) -> Mapping[str, Trackable]:
        """Returns the children that a SavedModel has in addition to the attributes, by name."""
        return {}

    def _trackable_children(self, save_type: str = "checkpoint", **kwargs: object) -> dict:
        children = super()._trackable_children(save_type, **kwargs)
        children = {
            **children,
            **(
                self._get_checkpoint_overrides()
                if save_type == "checkpoint"
                else self._get_saved_model_children()
            ),
        }
        return {name: child for name, child in children.items() if child is not None}

    def _lookup_dependency(self, name: str, *cache: object) -> Trackable | None:
        if name in self._get_incompatible_children():
            raise UserError(self._get_incompatible_children()[name])
        return super()._lookup_dependency(name, *cache)
