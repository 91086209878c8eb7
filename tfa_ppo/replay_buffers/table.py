"""Rows of a nest, in one variable for each leaf."""

from collections.abc import Mapping

import tensorflow as tf

from tfa_ppo._core import spec_checks
from tfa_ppo._core.nests import Nest, ValueNest
from tfa_ppo._core.spec_checks import SpecNest
from tfa_ppo.errors import UserError
from tfa_ppo.replay_buffers._bitcast import reinterpret_bits
from tfa_ppo.specs import tensor_spec as tensor_specs
from tfa_ppo.typing import types

__all__ = ["Table"]


class Table(tf.Module):
    """Zero-initialized `[capacity, ...]` variables, read and written by row, without locking.

    Each leaf has a *slot*: its spec's name, or "slot". Duplicates get the suffixes `_1`, `_2`, ...

    Args:
        tensor_spec: A nest of specs for one row.
        capacity: The number of rows.
        scope: The prefix of the variables' names.
    """

    def __init__(self, tensor_spec: SpecNest, capacity: types.Int, scope: str = "Table") -> None:
        super().__init__(name="table")
        spec = tensor_specs.from_spec(tensor_spec)
        variables: dict[str, tf.Variable] = {}
        dtypes: dict[str, tf.DType] = {}

        def create_slot(leaf: tf.TensorSpec) -> str:
            slot = base_name = leaf.name or "slot"
            duplicate_count = 0
            while slot in variables:
                duplicate_count += 1
                slot = f"{base_name}_{duplicate_count}"
            dtypes[slot] = leaf.dtype
            variables[slot] = tf.Variable(
                lambda: tf.zeros([capacity, *leaf.shape], self._get_variable_dtype(leaf.dtype)),
                trainable=False,
                name=f"{scope}/{slot}",
            )
            return slot

        with tf.init_scope():
            slots = tf.nest.map_structure(create_slot, spec)
        # Only `_storage` is tracked, so checkpoint keys follow the paths of the spec.
        self._storage = _stringify_keys(tf.nest.map_structure(variables.get, slots))
        # Closures, which tf.Module neither tracks nor wraps.
        self._get_slots = lambda: slots
        self._find_variable = variables.get
        self._get_dtype = dtypes.__getitem__

    @property
    def slots(self) -> Nest:
        """The slot of each leaf, in the structure of the spec."""
        return self._get_slots()

    def variables(self) -> list[tf.Variable]:
        """Returns the variable of each leaf, in the flattened order of the spec."""
        return [self._get_variable(slot) for slot in tf.nest.flatten(self.slots)]

    def read(self, rows: types.Int, slots: Nest = None) -> Nest:
        """Returns the values at `rows`, in the structure of `slots`.

        Args:
            rows: Row indices of any shape.
            slots: A nest of slot names. Defaults to all slots.
        """
        return tf.nest.map_structure(
            lambda slot: reinterpret_bits(
                self._get_variable(slot).sparse_read(rows), self._get_dtype(slot)
            ),
            self.slots if slots is None else slots,
        )

    def write(self, rows: types.Int, values: ValueNest, slots: Nest = None) -> tf.Operation | None:
        """Writes `values` to `rows`. Returns the op in graph mode, and otherwise None.

        Args:
            rows: Row indices of any shape.
            values: A nest with the structure of `slots`.
            slots: A nest of slot names. Defaults to all slots.
        """
        slots = self.slots if slots is None else slots
        pairs = zip(tf.nest.flatten(slots), spec_checks.flatten_like(slots, values), strict=True)
        writes = []
        for slot, value in pairs:
            variable = self._get_variable(slot)
            updates = reinterpret_bits(
                tf.convert_to_tensor(value, self._get_dtype(slot)), variable.dtype
            )
            writes.append(
                tf.raw_ops.ResourceScatterUpdate(
                    resource=variable.handle, indices=rows, updates=updates
                )
            )
        return None if tf.executing_eagerly() else tf.group(writes)

    def _get_variable_dtype(self, dtype: tf.DType) -> tf.DType:
        """Returns the dtype of the variable that stores a field of `dtype`."""
        return dtype

    def _get_variable(self, slot: str) -> tf.Variable:
        variable = self._find_variable(slot)
        if variable is None:
            raise UserError(f"no slot {slot!r}; the table has {tf.nest.flatten(self.slots)}")
        return variable


def _stringify_keys(nest: object) -> Nest:
    """Returns `nest` with every dict key converted to `str`, as checkpoints require."""
    if isinstance(nest, Mapping):
        return {str(key): _stringify_keys(child) for key, child in nest.items()}
    if not isinstance(nest, tuple | list):
        return nest
    children = [_stringify_keys(child) for child in nest]
    return nest.__class__(*children) if hasattr(nest, "_fields") else nest.__class__(children)
