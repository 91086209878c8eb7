"""The container for stored state: atomic, checksummed, versioned and free of pickle.

A state file is a zip archive, like `.npz`. `state.json` holds the format name, the version and the
nest, and each array is a `.npy` member. Every member's CRC is verified on load.
"""

import contextlib
import dataclasses
import functools
import io
import json
import math
import os
import struct
import zipfile
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path
from typing import BinaryIO, Protocol, runtime_checkable

import ml_dtypes
import numpy as np

from tfa_ppo._core.nests import Nest, ValueNest
from tfa_ppo._storage import atomic_files
from tfa_ppo._storage.migrations import FileFormat
from tfa_ppo.errors import UserError

_INDEX_NAME = "state.json"
# The fixed part of a zip member's header. It ends with the lengths of the name and extra field.
_MEMBER_HEADER = struct.Struct("<26xHH")


class CorruptFileError(UserError):
    """The file is truncated, corrupt, or not a state file."""


@dataclasses.dataclass
class ChunkedArray:
    """Replaces, in a state, an array that is too large to copy. It can be written only once.

    Attributes:
        chunks: Arrays whose concatenated elements are this array's, in C order.
    """

    shape: tuple[int, ...]
    dtype: np.dtype
    chunks: Iterable[np.ndarray]


@runtime_checkable
class SliceableArray(Protocol):
    """An array, or an object that returns the slice `[:, start:stop]` of one."""

    @property
    def shape(self) -> tuple[int, ...]: ...
    @property
    def dtype(self) -> np.dtype: ...
    def __getitem__(self, key: tuple[slice, slice], /) -> np.ndarray: ...


@dataclasses.dataclass
class _ArrayInFile:
    """A C-ordered array at byte `offset` of `file`, which is read when it is sliced."""

    file: BinaryIO
    offset: int
    shape: tuple[int, ...]
    dtype: np.dtype

    def __getitem__(self, key: tuple[slice, slice]) -> np.ndarray:
        row_count, length, *item_shape = self.shape
        start, stop, _ = key[1].indices(length)
        item_bytes = math.prod(item_shape) * self.dtype.itemsize
        block = np.empty((row_count, (stop - start) * item_bytes), np.uint8)
        for row, target in enumerate(block):
            self.file.seek(self.offset + (row * length + start) * item_bytes)
            if self.file.readinto(target) != len(target):  # type: ignore[attr-defined]
                raise CorruptFileError(f"{self.file.name} was truncated while it was being read.")
        return np.ndarray((row_count, stop - start, *item_shape), self.dtype, block)

    def view(self, dtype: np.dtype) -> "_ArrayInFile":
        return dataclasses.replace(self, dtype=np.dtype(dtype))


def concatenate_chunks(state: ValueNest) -> Nest:
    """Returns the nested dicts `state` with each chunked array concatenated into an array."""
    if isinstance(state, dict):
        return {key: concatenate_chunks(value) for key, value in state.items()}
    if not isinstance(state, ChunkedArray):
        return state
    flat, offset = np.empty(math.prod(state.shape), state.dtype), 0
    for chunk in state.chunks:
        flat[offset : offset + chunk.size] = chunk.ravel()
        offset += chunk.size
    return flat.reshape(state.shape)


def save(path: str | os.PathLike[str], state: ValueNest, file_format: FileFormat) -> None:
    """Writes `state` to `path` atomically, with the current version of `file_format`.

    Args:
        path: The file. Missing parent directories are created.
        state: Dicts, lists and tuples of arrays, numbers, strings, bytes and None.
        file_format: An entry of the registry in `migrations`.
    """
    if Path(path).is_dir():
        raise UserError(f"{path} is a directory; give the path of a file.")
    members = _encode_members(state, file_format)
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    with atomic_files.write_atomically(path) as file:
        _write_archive(file, *members)


def load(path: str | os.PathLike[str], file_format: FileFormat) -> Nest:
    """Returns the state in `path`, migrated to the current version of `file_format`."""
    with _open_file(path) as file:
        return _read_archive(file, str(path), file_format)


@contextlib.contextmanager
def open_lazily(path: str | os.PathLike[str], file_format: FileFormat) -> Iterator[Nest]:
    """As `load`, but an array of rank 2 or more is read only when it is sliced."""
    with _open_file(path) as file:
        yield _read_archive(file, str(path), file_format, lazy=True)


def to_bytes(state: ValueNest, file_format: FileFormat) -> bytes:
    """Returns the bytes that `save` would write."""
    file = io.BytesIO()
    _write_archive(file, *_encode_members(state, file_format))
    return file.getvalue()


def from_bytes(data: bytes, file_format: FileFormat) -> Nest:
    """Returns the state in a result of `to_bytes`, migrated as by `load`."""
    return _read_archive(io.BytesIO(data), "The data", file_format)


def check_serializable(state: ValueNest) -> None:
    """Raises a `TypeError` that names the first value in `state` that `save` cannot store."""
    _encode_value(state, [], "state")


def _open_file(path: str | os.PathLike[str]) -> BinaryIO:
    """Opens `path` for binary reading, or raises `UserError`."""
    try:
        return open(path, "rb")
    except OSError as error:
        raise UserError(f"Cannot read {path}: {error.strerror}.") from None


def _encode_members(
    state: ValueNest, file_format: FileFormat
) -> tuple[str, list[np.ndarray | ChunkedArray]]:
    """Returns the JSON text of the index, and the arrays that it refers to by position."""
    arrays: list[np.ndarray | ChunkedArray] = []
    index = {
        "kind": file_format.name,
        "version": file_format.version,
        "state": _encode_value(state, arrays, "state"),
    }
    return json.dumps(index), arrays


def _write_archive(file: BinaryIO, index: str, arrays: list[np.ndarray | ChunkedArray]) -> None:
    """Writes a zip archive to `file`, with the JSON `index` and one `.npy` member per array."""
    with zipfile.ZipFile(file, "w") as archive:
        archive.writestr(zipfile.ZipInfo(_INDEX_NAME), index)
        for array_index, array in enumerate(arrays):
            with archive.open(
                zipfile.ZipInfo(f"{array_index}.npy"), "w", force_zip64=True
            ) as member:
                if not isinstance(array, ChunkedArray):
                    np.save(member, array, allow_pickle=False)
                    continue
                description = np.lib.format.dtype_to_descr(array.dtype)
                header = {"descr": description, "fortran_order": False, "shape": array.shape}
                np.lib.format.write_array_header_1_0(member, header)
                for chunk in array.chunks:
                    member.write(chunk.tobytes())


def _read_archive(file: BinaryIO, source: str, file_format: FileFormat, lazy: bool = False) -> Nest:
    """Returns the migrated state in `file`. Errors call the file `source`."""
    try:
        with zipfile.ZipFile(file) as archive:
            index = json.loads(archive.read(_INDEX_NAME))
            if index["kind"] != file_format.name:
                raise UserError(f"{source} holds a {index['kind']}, not a {file_format.name}.")
            file_format.check_version(index["version"], source)
            read_array = functools.partial(_locate_array, file) if lazy else _load_array
            state = _decode_value(
                index["state"], lambda array_index: read_array(archive, f"{array_index}.npy")
            )
    except UserError, MemoryError:
        raise
    except Exception as error:  # A flipped bit can surface as almost any error of zipfile's.
        raise CorruptFileError(
            f"{source} is damaged or is not a {file_format.name} ({error})."
        ) from None
    # Outside the handler: callers skip a corrupt file, which would hide a migration's bug.
    return file_format.migrate(state, index["version"])


def _encode_value(value: object, arrays: list[np.ndarray | ChunkedArray], key_path: str) -> object:
    """Returns `value` as JSON, in which every object is a type tag.

    Args:
        value: A nest.
        arrays: Receives the arrays of `value`, which the JSON refers to by index.
        key_path: The location of `value` in the state, for error messages.
    """
    if isinstance(value, np.ndarray | ChunkedArray) and value.dtype == object:
        objects = list(concatenate_chunks(value).flat)
        return {"objects": _encode_value(objects, arrays, key_path), "shape": value.shape}
    if isinstance(value, np.ndarray | np.generic | ChunkedArray):
        array = value if isinstance(value, ChunkedArray) else np.asarray(value)
        tag: dict[str, object] = {"array": len(arrays), "scalar": isinstance(value, np.generic)}
        if value.dtype.type.__module__ == "ml_dtypes":  # `.npy` has no name for bfloat16.
            array = ChunkedArray(
                array.shape, np.dtype(f"u{value.dtype.itemsize}"), _get_chunks(array)
            )
            tag["ml_dtype"] = value.dtype.name
        arrays.append(array)
        return tag
    if value is None or isinstance(value, bool | int | float | str):
        return value
    if isinstance(value, bytes):
        return {"bytes": value.hex()}
    if isinstance(value, Mapping):
        pairs = [
            [
                _encode_value(key, arrays, key_path),
                _encode_value(item, arrays, f"{key_path}[{key!r}]"),
            ]
            for key, item in value.items()
        ]
        return {"dict": pairs}
    if isinstance(value, list | tuple):
        items = [_encode_value(item, arrays, f"{key_path}[{i}]") for i, item in enumerate(value)]
        return items if isinstance(value, list) else {"tuple": items}
    raise TypeError(
        f"{key_path} is a {type(value).__name__}; only arrays, numbers, text, None, and dicts, "
        "lists and tuples of them can be stored."
    )


def _get_chunks(array: np.ndarray | ChunkedArray) -> Iterable[np.ndarray]:
    """Returns the chunks of a `ChunkedArray`, or `[array]` for a NumPy array."""
    return array.chunks if isinstance(array, ChunkedArray) else [array]


def _load_array(archive: zipfile.ZipFile, name: str) -> np.ndarray:
    # Reading the member whole is what makes zipfile check its CRC.
    return np.load(io.BytesIO(archive.read(name)), allow_pickle=False)


def _locate_array(file: BinaryIO, archive: zipfile.ZipFile, name: str) -> np.ndarray | _ArrayInFile:
    """Verifies the CRC of the member `name` in chunks, and returns a lazy view if possible."""
    info = archive.getinfo(name)
    with archive.open(info) as member:
        np.lib.format.read_magic(member)
        shape, fortran_order, dtype = np.lib.format.read_array_header_1_0(member)
        header_size = member.tell()
        size = sum(map(len, iter(lambda: member.read(2**18), b"")))
    is_contiguous = not (fortran_order or dtype.hasobject or info.compress_type)
    if len(shape) < 2 or not is_contiguous or size != math.prod(shape) * dtype.itemsize:
        return _load_array(archive, name)
    file.seek(info.header_offset)
    lengths = _MEMBER_HEADER.unpack(file.read(_MEMBER_HEADER.size))
    return _ArrayInFile(file, file.tell() + sum(lengths) + header_size, shape, dtype)


def _decode_value(value: object, read_array: Callable[[int], Nest]) -> Nest:
    """Inverts `_encode_value`. `read_array` returns the array with a given index."""
    if isinstance(value, list):
        return [_decode_value(item, read_array) for item in value]
    if not isinstance(value, dict):
        return value
    if "dict" in value:
        return dict(_decode_value(value["dict"], read_array))
    if "tuple" in value:
        return tuple(_decode_value(value["tuple"], read_array))
    if "bytes" in value:
        return bytes.fromhex(value["bytes"])
    if "objects" in value:
        return np.fromiter(_decode_value(value["objects"], read_array), object).reshape(
            value["shape"]
        )
    array = read_array(value["array"])
    if "ml_dtype" in value:
        array = array.view(getattr(ml_dtypes, value["ml_dtype"]))
    return array[()] if value["scalar"] else array
