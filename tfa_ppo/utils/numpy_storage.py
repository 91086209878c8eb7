"""NumPy arrays that a `tf.train.Checkpoint` can store."""

import copy
from typing import Any

import numpy as np
import tensorflow as tf

from tfa_ppo._core import interrupts, memory_limit, nests
from tfa_ppo._core.nests import ValueNest
from tfa_ppo._core.spec_checks import SpecNest
from tfa_ppo._storage import migrations, state_file
from tfa_ppo.errors import UserError
from tfa_ppo.specs import array_spec

__all__ = ["NumpyState", "NumpyStorage"]


class NumpyState(tf.train.experimental.PythonState):
    """Its attributes are arrays or NumPy scalars. A restore brings back all that were saved."""

    def __setattr__(self, name: str, value: object) -> None:
        if not isinstance(value, np.ndarray | np.generic) and not name.startswith("_"):
            raise NotImplementedError(
                f"NumpyState.{name} must be a NumPy value, not a {type(value).__name__}."
            )
        super().__setattr__(name, value)

    def serialize(self) -> bytes:
        arrays = {
            name: np.asarray(value)
            for name, value in vars(self).items()
            if isinstance(value, np.ndarray | np.generic)
        }
        return state_file.to_bytes(arrays, migrations.NUMPY_STATE)

    def deserialize(self, string_value: bytes) -> None:
        arrays = state_file.from_bytes(string_value, migrations.NUMPY_STATE)
        self._check_arrays(arrays)
        self.__dict__.update({name: np.array(array) for name, array in arrays.items()})

    def _check_arrays(self, arrays: dict[str, np.ndarray]) -> None:
        """Raises if a subclass cannot take the restored `arrays`."""


class _Columns(NumpyState):
    """The arrays of a `NumpyStorage`, whose names, shapes and dtypes a restore must match."""

    def _check_arrays(self, arrays: dict[str, np.ndarray]) -> None:
        """Raises `UserError` unless `arrays` have the names, shapes and dtypes of the columns."""
        actual, expected = (
            {
                name: f"{x.dtype} {x.shape}"
                for name, x in values.items()
                if isinstance(x, np.ndarray)
            }
            for values in (arrays, vars(self))
        )
        if actual != expected:
            raise UserError(
                f"The checkpoint has arrays {actual}, but this NumpyStorage has {expected}; "
                "build it with the same data_spec and capacity."
            )


class NumpyStorage(tf.Module):
    """`capacity` rows of a nest of `ArraySpec`, which start as zeros."""

    def __init__(self, data_spec: SpecNest, capacity: int) -> None:
        super().__init__()
        self._layout, self._np_state = nests.Layout(data_spec), _Columns()
        for spec in self._layout.leaves:
            if not array_spec.is_array_spec(spec):
                raise UserError(f"data_spec must be a nest of ArraySpec, but holds {spec!r}.")
        nbytes = int(capacity) * memory_limit.get_spec_bytes(data_spec)
        memory_limit.check_memory(nbytes, f"A NumpyStorage of {capacity:,} rows", "lower capacity.")
        for index, spec in enumerate(self._layout.leaves):
            setattr(self._np_state, f"buffer{index}", np.zeros((capacity, *spec.shape), spec.dtype))

    def get(self, idx: int | slice | np.ndarray) -> Any:
        """Returns a copy of the rows at `idx`, in the structure of `data_spec`."""
        return self._layout.pack(copy.copy(column[idx]) for column in self._columns())

    def set(self, table_idx: int | slice | np.ndarray, value: ValueNest) -> None:
        """Writes the nest `value` to the rows at `table_idx`, even if interrupted."""
        pairs = list(zip(self._columns(), self._layout.flatten(value), strict=True))

        def write() -> None:
            for column, leaf in pairs:
                column[table_idx] = leaf

        interrupts.run_to_completion(write)

    def _columns(self) -> list[np.ndarray]:
        return [getattr(self._np_state, f"buffer{i}") for i in range(len(self._layout.leaves))]
