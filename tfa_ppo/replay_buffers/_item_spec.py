"""Validates and casts the items of a replay buffer before anything is written."""

import math
import operator
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from tfa_ppo._core import memory_limit, nests, spec_checks
from tfa_ppo._core.nests import Nest, ValueNest
from tfa_ppo._core.spec_checks import SpecNest
from tfa_ppo.errors import UserError
from tfa_ppo.specs import array_spec

_OBJECT = np.dtype(object)
_MAX_UNCHECKED_BYTES = 2**28  # Reading the memory limit costs more than a small sample.
_INDEX_BYTES = 32  # The indices that are computed for each row of a sample.


class ItemSpec(nests.Layout):
    """The structure, shapes and storage dtypes of a buffer's items.

    Args:
        data_spec: The specs of one item.
        allow_objects: Whether fields of dtype `object` accept values other than strings.

    Attributes:
        shapes: The shape of each leaf.
        dtypes: The storage dtype of each leaf. Variable-length strings have dtype `object`.
        leaf_bytes: The size of each leaf in bytes. An object counts as one pointer.
        names: The key of each leaf in a saved state, derived from its path.
        step_type_index: The leaf index of the scalar field `step_type`, or None.
        next_step_type_index: The leaf index of its sibling `next_step_type`, or None.
    """

    def __init__(self, data_spec: SpecNest, *, allow_objects: bool = False) -> None:
        super().__init__(array_spec.as_array_spec(data_spec))
        if not self.leaves:
            raise UserError(f"data_spec must hold at least one spec, got {data_spec!r}")
        self.shapes = [spec.shape for spec in self.leaves]
        self.dtypes = [spec.dtype if spec.dtype.itemsize else _OBJECT for spec in self.leaves]
        self.names = [_get_state_key(path) for path in self.paths]
        for path, shape, name in zip(self.paths, self.shapes, self.names, strict=True):
            field = spec_checks.format_field_name("data_spec", path)
            if None in shape:
                raise UserError(
                    f"{field} has shape {shape}; a buffer requires fully defined shapes"
                )
            if self.names.count(name) > 1:
                raise UserError(
                    f"{field} has the same key, {name!r}, as another field; rename one of them"
                )
        pairs = zip(self.shapes, self.dtypes, strict=True)
        self.leaf_bytes = [math.prod(shape) * dtype.itemsize for shape, dtype in pairs]
        self._sampled_row_bytes = sum(self.leaf_bytes) + _INDEX_BYTES
        scalar_indices = {path: i for i, path in enumerate(self.paths) if self.shapes[i] == ()}
        step_type_path = next(
            (path for path in scalar_indices if path[-1:] == ("step_type",)), None
        )
        self.step_type_index = None if step_type_path is None else scalar_indices[step_type_path]
        self.next_step_type_index = (
            scalar_indices.get((*step_type_path[:-1], "next_step_type")) if step_type_path else None
        )
        self._allow_objects = allow_objects
        # The dtype `object` does not identify the types of the elements, so it has no fast path.
        self._fast_path_dtypes = None if _OBJECT in self.dtypes else self.dtypes

    def get_batched_shapes(self, *outer_shape: int | None) -> list[tuple[Any, ...]]:
        """Returns the shape of each leaf, prefixed with `outer_shape`."""
        return [outer_shape + shape for shape in self.shapes]

    def count_elements(self, *outer_shape: int) -> int:
        """Returns the total number of scalars in a batch of items with `outer_shape`."""
        return sum(map(math.prod, self.get_batched_shapes(*outer_shape)))

    def check_sample_size(self, sample_batch_size: int | None, num_steps: int | None) -> None:
        """Raises a `UserError` if a sample of this shape exceeds the memory limit."""
        nbytes = (sample_batch_size or 1) * (num_steps or 1) * self._sampled_row_bytes
        if nbytes > _MAX_UNCHECKED_BYTES:
            subject = f"a sample with {sample_batch_size=} and {num_steps=}"
            memory_limit.check_memory(nbytes, subject, "lower sample_batch_size or num_steps")

    def create_batch_flattener(
        self, batch_size: int, get_shape: Callable[[Nest], tuple] = operator.attrgetter("shape")
    ) -> Callable[[Nest], Sequence[Any]]:
        """Returns a function that validates and flattens `[batch_size, ...]` items.

        Full validation costs as much as several NumPy adds, so it runs only if a fast comparison of
        the shapes fails.

        Args:
            batch_size: The required leading dimension.
            get_shape: Returns the shape of a leaf as a tuple.
        """
        flatten, shapes = self.flatten, self.get_batched_shapes(batch_size)

        def flatten_batch(items: ValueNest) -> Sequence[Any]:
            try:
                leaves = flatten(items)
                if list(map(get_shape, leaves)) == shapes:
                    return leaves
            except nests.STRUCTURE_ERRORS:
                pass
            return spec_checks.flatten_checked(self.structure, items, (batch_size,))

        return flatten_batch

    def flatten_block(self, items: ValueNest, batch_size: int) -> Sequence[Any]:
        """Validates `[batch_size, T, ...]` items that share one T, and returns their leaves."""
        try:
            leaves = self.flatten(items)
            if [leaf.shape for leaf in leaves] == self.get_batched_shapes(
                batch_size, leaves[0].shape[1]
            ):
                return leaves
        except nests.STRUCTURE_ERRORS:
            pass
        return spec_checks.flatten_checked(self.structure, items, (batch_size, None))

    def as_arrays(self, leaves: Sequence[Any]) -> Sequence[np.ndarray]:
        """Casts every leaf to its storage dtype, so that a write cannot fail partway."""
        if [leaf.dtype for leaf in leaves if type(leaf) is np.ndarray] == self._fast_path_dtypes:
            return leaves
        return [self.as_array(index, leaf) for index, leaf in enumerate(leaves)]

    def as_array(self, index: int, leaf: object) -> np.ndarray:
        """Casts `leaf` to the storage dtype of leaf `index`.

        Raises:
            UserError: If the cast changes a value, other than by floating-point rounding.
        """
        dtype = self.dtypes[index]
        if self._allow_objects and self.leaves[index].dtype == _OBJECT:
            return np.asarray(leaf, object)
        if spec_checks.is_string_dtype(dtype):
            return self._cast_strings(index, leaf)
        array = np.asarray(leaf)
        if array.dtype == dtype:
            return array
        if spec_checks.is_numeric(array.dtype):
            try:
                with np.errstate(invalid="ignore", over="raise"):
                    converted = array.astype(dtype)
            except FloatingPointError:
                raise self.create_dtype_error(
                    index, f"{array.dtype} values that are too large"
                ) from None
            if (
                spec_checks.is_floating(dtype)
                or dtype.kind == "c"
                or np.array_equal(converted, array)
            ):
                return converted
        raise self.create_dtype_error(index, f"{array.dtype} values that do not convert exactly")

    def create_dtype_error(self, index: int, description: str) -> UserError:
        """Returns the error for leaf `index`, whose invalid contents `description` describes."""
        dtype = self.dtypes[index]
        name = spec_checks.format_field_name("item", self.paths[index])
        return UserError(
            f"{name} holds {description}, expected {'strings' if dtype.kind == 'O' else dtype}"
        )

    def require_serializable(self, index: int, leaf: np.ndarray) -> np.ndarray:
        """Returns `leaf`. Raises `UserError` if it holds objects other than strings."""
        for value in leaf.flat if leaf.dtype.hasobject else ():
            if not isinstance(value, str | bytes):
                raise UserError(
                    f"{spec_checks.format_field_name('item', self.paths[index])} "
                    "holds objects of type "
                    f"{type(value).__name__}, which cannot be saved or converted to tensors"
                )
        return leaf

    def _cast_strings(self, index: int, leaf: object) -> np.ndarray:
        """Casts strings to the storage dtype of leaf `index`. Raises if that would lose bytes."""
        # Read as objects, because NumPy's own string types drop trailing NULs.
        array, dtype = np.asarray(leaf, object), self.dtypes[index]
        converted = np.empty(array.shape, dtype)
        for position, text in np.ndenumerate(array):
            if not isinstance(text, str | bytes):
                raise self.create_dtype_error(index, f"a value of type {type(text).__name__}")
            try:
                encoded = _encode_utf8(text)
                as_str = dtype.kind == "U" or (dtype.kind == "O" and isinstance(text, str))
                converted[position] = encoded.decode() if as_str else encoded
            except UnicodeError:
                raise self.create_dtype_error(index, f"{text[:40]!r}, which is not UTF-8") from None
            if _encode_utf8(converted.item(*position)) != encoded:
                raise self.create_dtype_error(
                    index, f"{text[:40]!r}, which only dtype=object can store"
                )
        return converted


def _encode_utf8(text: str | bytes) -> bytes:
    return text.encode() if isinstance(text, str) else bytes(memoryview(text))


def _get_state_key(path: nests.Path) -> str:
    """Returns the key of the leaf at `path` in a saved state. A slash in a name is doubled."""
    return spec_checks.join_path(str(component).replace("/", "//") for component in path) or "item"
