"""Prioritized replay in TensorFlow variables."""

from collections.abc import Callable

import numpy as np
import tensorflow as tf

from tfa_ppo._core import private_api
from tfa_ppo._core.spec_checks import SpecNest
from tfa_ppo.errors import UserError
from tfa_ppo.replay_buffers import _checkpointing, _datasets, _priorities
from tfa_ppo.replay_buffers._device_priorities import DevicePriorities, PrioritizedDeviceSampler
from tfa_ppo.replay_buffers._priorities import PrioritizedInfo
from tfa_ppo.replay_buffers._state import BufferState
from tfa_ppo.replay_buffers.table import Table
from tfa_ppo.replay_buffers.tf_uniform_replay_buffer import TFUniformReplayBuffer
from tfa_ppo.typing import types
from tfa_ppo.utils import nest_utils

_UNKNOWN_ID_MESSAGE = (
    "ids contains an id that was never assigned to a row; pass the ids of a sample"
)


class TFPrioritizedReplayBuffer(TFUniformReplayBuffer):
    """Samples a window in proportion to `priority ** priority_exponent` of its first row.

    Samples and datasets yield `(data, PrioritizedInfo)`. A new row gets the maximum priority so
    far, initially 1. The other arguments are those of `TFUniformReplayBuffer`.

    Args:
        priority_exponent: The strength of the prioritization. 0 samples uniformly.
    """

    _sampler: PrioritizedDeviceSampler
    _SAMPLER_BYTES_PER_ROW = _priorities.BYTES_PER_ROW
    _Info = PrioritizedInfo  # type: ignore[assignment]
    _EMPTY_BUFFER_MESSAGE = (
        "TFPrioritizedReplayBuffer is empty, or every window has priority 0 or one whose power "
        "underflows. Make sure to add items before sampling the buffer."
    )

    def __init__(
        self,
        data_spec: SpecNest,
        batch_size: int,
        max_length: int = 1000,
        scope: str = "TFPrioritizedReplayBuffer",
        device: str | None = "cpu:*",
        table_fn: Callable[..., Table] = Table,
        dataset_drop_remainder: bool = False,
        dataset_window_shift: int | None = None,
        stateful_dataset: bool = False,
        *,
        priority_exponent: float = 0.6,
        seed: int | None = None,
    ) -> None:
        self._exponent = _priorities.validate_exponent(priority_exponent)
        super().__init__(
            data_spec,
            batch_size,
            max_length,
            scope,
            device,
            table_fn,
            dataset_drop_remainder,
            dataset_window_shift,
            stateful_dataset,
            seed=seed,
        )
        store = self._store
        # A save during an unlocked add would renumber rows that have priorities.
        store.uses_unlocked_adds = False
        with tf.init_scope(), tf.device(device), tf.name_scope(scope):
            self._priorities = DevicePriorities(store.ring.batch_size * store.ring.length)
        self._sampler = PrioritizedDeviceSampler(
            store, self._stream, self._priorities, self._exponent
        )
        self._checkpoint = _checkpointing.DeviceCheckpoint(store, self._stream, self._priorities)

    @property
    def priority_exponent(self) -> float:
        return self._exponent

    def variables(self) -> list[tf.Variable]:
        """Returns the variables of the data, then the counters, then those of the priorities."""
        return [*super().variables(), *self._priorities.variables]

    def update_priorities(self, ids: types.Int, priorities: types.Float) -> tf.Tensor | None:
        """Sets the priorities of sampled rows, ignoring those that have been overwritten.

        Args:
            ids: Row ids from a sample's `PrioritizedInfo`.
            priorities: One priority per id. If one is negative, infinite or NaN, the call raises
                and changes nothing.

        Returns:
            None in eager mode. When traced, whether the update was applied, since XLA cannot raise.
        """
        if not nest_utils.has_tensors(priorities):
            priorities = np.asarray(priorities, np.float64)
        ids, priorities = tf.convert_to_tensor(ids), tf.cast(priorities, tf.float64)
        if not ids.shape.is_compatible_with(priorities.shape):
            raise _priorities.create_shape_error(ids.shape, priorities.shape)
        if not ids.dtype.is_integer and ids.shape.num_elements() != 0:
            raise UserError(f"ids must be the integers of a sample's info, got {ids.dtype.name}")
        ids = tf.cast(ids, tf.int64)
        if not (ids.shape.is_fully_defined() and priorities.shape.is_fully_defined()):
            # Stacking fails where the shapes differ, which a graph would otherwise broadcast.
            priorities = tf.stack([priorities, tf.zeros_like(ids, tf.float64)])[0]
        if ids.shape.rank != 1:
            ids, priorities = tf.reshape(ids, [-1]), tf.reshape(priorities, [-1])
        are_priorities_valid, are_ids_valid = self._sampler.update(
            ids, priorities, size=ids.shape[0]
        )
        range_message = _priorities.describe_valid_range(self._exponent)
        if tf.executing_eagerly():
            if not (are_priorities_valid and are_ids_valid):
                raise UserError(_UNKNOWN_ID_MESSAGE if are_priorities_valid else range_message)
            return None
        if private_api.is_in_xla_context():
            return are_priorities_valid & are_ids_valid
        return _datasets.assert_condition(
            _datasets.assert_condition(are_priorities_valid, are_priorities_valid, range_message),
            are_ids_valid,
            _UNKNOWN_ID_MESSAGE,
        )

    def get_state(self) -> BufferState:
        get_priorities = self._sampler.take_snapshot()
        state = super().get_state()
        return state | {"priorities": get_priorities(self._get_saved_step_indices(state))._asdict()}

    def _prepare_restore(self, state: BufferState) -> Callable[[], None]:
        restore_rows = super()._prepare_restore(state)
        step_indices = self._get_saved_step_indices(state)
        saved = _priorities.decode_priorities(
            state, (self.batch_size, len(step_indices)), self._exponent
        )

        def restore() -> None:
            self._sampler.clear()
            restore_rows()
            if saved is not None:
                self._sampler.restore(saved, step_indices.start)

        return restore

    def _get_lazy_state(self) -> BufferState:
        state = super()._get_lazy_state()
        # The priorities come first, so that the overwrite check of the items also covers them.
        return {
            "priorities": self._sampler.serialize(self._get_saved_step_indices(state))._asdict()
        } | state

    def _get_saved_step_indices(self, state: BufferState) -> range:
        return range(self._store.ring.get_oldest_index(state["count"]), state["count"])

    def _get_constructor_arguments(self) -> dict[str, object]:
        overrides = {"class": "TFPrioritizedReplayBuffer", "priority_exponent": self._exponent}
        return super()._get_constructor_arguments() | overrides

    def _get_single_pass_ids(self, env_indices: tf.Tensor, step_indices: tf.Tensor) -> tf.Tensor:
        """Returns the row ids of these indices, as `update_priorities` takes them."""
        return step_indices * self.batch_size + env_indices + self._priorities.first_id

    def _clear(self) -> tf.Tensor | None:
        count = self._sampler.clear()
        return None if tf.executing_eagerly() else count
