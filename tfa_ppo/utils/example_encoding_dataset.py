"""Logs steps to TFRecord files and reads them back, in TF-Agents' format.

A log is two files: `PATH` has one `tf.train.Example` per step, and `PATH.spec` has one
`StructuredValue` proto with the specs.
"""

import logging
import os
from collections.abc import Callable, Iterable
from typing import Self

import numpy as np
import tensorflow as tf
import tree
from google.protobuf.message import DecodeError
from tensorflow.core.protobuf import struct_pb2

from tfa_ppo._core import interrupts, spec_checks
from tfa_ppo._core.autotuning import disable_autotuning
from tfa_ppo._core.nests import Layout, Nest, ValueNest
from tfa_ppo._core.spec_checks import SpecNest
from tfa_ppo._storage import tfrecords
from tfa_ppo.errors import UserError
from tfa_ppo.specs import tensor_spec
from tfa_ppo.trajectories.trajectory import Trajectory
from tfa_ppo.utils import example_encoding

__all__ = [
    "TFRecordObserver",
    "encode_spec_to_file",
    "load_tfrecord_dataset",
    "parse_encoded_spec_from_file",
]

type _Path = str | os.PathLike[str]
_SPEC_FILE_EXTENSION = ".spec"


def encode_spec_to_file(output_path: _Path, tensor_data_spec: SpecNest) -> None:
    """Writes a nest of specs as a TFRecord file of one record."""
    record = tensor_spec.to_proto(tensor_data_spec).SerializeToString()
    with tf.io.TFRecordWriter(os.fspath(output_path)) as writer:
        writer.write(record)


def parse_encoded_spec_from_file(input_path: _Path) -> Nest:
    """Reads the tensor specs that `encode_spec_to_file` wrote."""
    path = _require_file(input_path)
    try:
        with tf.init_scope():
            record = tf.data.TFRecordDataset(path).get_single_element().numpy()
        return tensor_spec.from_proto(struct_pb2.StructuredValue.FromString(record))
    except (tf.errors.DataLossError, tf.errors.InvalidArgumentError, DecodeError) as error:
        raise UserError(f"{path} is damaged, or is not a spec file") from error


class TFRecordObserver:
    """A driver's observer that writes each step of one environment to a file.

    Steps are guaranteed to be in the file after `flush`, `close` or the end of a `with` block.

    Args:
        output_path: The file, which is replaced. The specs go to `output_path + ".spec"`.
        tensor_data_spec: The specs of one step.
        py_mode: True for steps with no batch dimension, as from a `PyDriver`. Otherwise they are
            `[1, ...]`, and may be tensors inside a `tf.function`.
        compress_image: Whether to store every uint8 field of rank 3 as a JPEG, which is lossy.
        image_quality: The JPEG's quality, from 0 to 100.
    """

    def __init__(
        self,
        output_path: _Path,
        tensor_data_spec: SpecNest,
        py_mode: bool = False,
        compress_image: bool = False,
        image_quality: int = 95,
    ) -> None:
        self._serialize = example_encoding.get_example_serializer(
            tensor_data_spec, compress_image, image_quality
        )
        self._layout = Layout(tensor_data_spec)
        self._py_mode = py_mode
        self._lock = interrupts.InterruptSafeLock()
        self.output_path = os.fspath(output_path)
        tf.io.gfile.makedirs(os.path.dirname(self.output_path) or ".")
        self._writer = tf.io.TFRecordWriter(self.output_path)
        encode_spec_to_file(self.output_path + _SPEC_FILE_EXTENSION, tensor_data_spec)

    def __call__(self, data: ValueNest) -> None:
        """Writes one step."""
        leaves = spec_checks.flatten_like(self._layout.structure, data, "step")
        if tf.executing_eagerly():
            self.write(*map(np.asarray, leaves))
        else:
            tf.numpy_function(self.write, leaves, [], name="write_step")

    def write(self, *data: ValueNest) -> None:
        """Writes one step now, given as a nest of arrays or as its leaves."""
        leaves = tree.flatten(data)
        if len(leaves) != len(self._layout.leaves):
            raise UserError(f"got {len(leaves)} arrays for {len(self._layout.leaves)} specs")
        if not self._py_mode:
            leaves = [_remove_batch_dim(np.asarray(leaf)) for leaf in leaves]
        record = self._serialize(self._layout.pack(leaves))
        with self._lock:
            self._writer.write(record)

    def flush(self) -> None:
        """Flushes the buffered steps, so that readers can see them."""
        with self._lock:
            self._writer.flush()

    def close(self) -> None:
        """Flushes and closes the file."""
        with self._lock:
            self._writer.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exc_info: object) -> None:
        self.close()


def load_tfrecord_dataset(
    dataset_files: _Path | Iterable[_Path],
    buffer_size: int = 1000,
    as_experience: bool = False,
    as_trajectories: bool = False,
    add_batch_dim: bool = True,
    decoder: Callable[[tf.Tensor], Nest] | None = None,
    num_parallel_reads: int | None = None,
    compress_image: bool = False,
    spec: SpecNest | None = None,
) -> tf.data.Dataset:
    """Returns the steps that `TFRecordObserver` wrote.

    A local file that ends in an incomplete record is read up to that record, with a warning.

    Args:
        dataset_files: One path or several.
        buffer_size: The size of each file's read buffer, in bytes.
        as_experience: Yields `[2, ...]` pairs: steps 0 and 1 of a file, then 2 and 3, and so on.
        as_trajectories: Yields `Trajectory`s instead of plain namedtuples with the same fields.
        add_batch_dim: Yields single steps as `[1, ...]`.
        decoder: A function from a record to a nest, which overrides the one derived from the specs.
        num_parallel_reads: The number of files to interleave; all by default. With 1, each file is
            read to its end before the next.
        compress_image: The value that was passed to the observer.
        spec: The specs of a step, which override the `.spec` files.

    Raises:
        OSError: A file is missing, or the files have different specs.
    """
    if isinstance(dataset_files, str | os.PathLike):
        dataset_files = [dataset_files]
    paths = [_require_file(path) for path in dataset_files]
    if not paths:
        raise UserError("dataset_files is empty; give at least one path")
    decode = decoder or example_encoding.get_example_decoder(
        _read_common_spec(paths) if spec is None else spec, compress_image=compress_image
    )

    def read_file(path: tf.Tensor, record_limit: tf.Tensor) -> tf.data.Dataset:
        records = tf.data.TFRecordDataset(path, buffer_size=buffer_size).take(record_limit)
        steps = records.map(decode)
        # Paired before the files are interleaved, so that both steps come from one file.
        if as_experience:
            return steps.batch(2, drop_remainder=True)
        return steps.batch(1, drop_remainder=True) if add_batch_dim else steps

    record_limits = np.array(list(map(_get_record_limit, paths)), np.int64)
    dataset = tf.data.Dataset.from_tensor_slices((paths, record_limits)).interleave(
        read_file,
        cycle_length=num_parallel_reads or len(paths),
        num_parallel_calls=tf.data.AUTOTUNE,
    )
    return disable_autotuning(dataset.map(_to_trajectory) if as_trajectories else dataset)


def _get_record_limit(path: str) -> int:
    """Returns -1 to read all of `path`, or, if it is truncated, its complete record count.

    A truncated file also logs a warning.
    """
    record_count = tfrecords.count_records_if_truncated(path) if os.path.isfile(path) else None
    if record_count is None:
        return -1
    logging.getLogger(__name__).warning(
        "%s ends in an incomplete record; reading the %d before it.", path, record_count
    )
    return record_count


def _to_trajectory(*fields: Nest) -> Trajectory:
    # tf.data passes a namedtuple as one argument, and unpacks a plain tuple.
    return Trajectory(*(fields[0] if len(fields) == 1 else fields))


def _remove_batch_dim(leaf: np.ndarray) -> np.ndarray:
    """Returns `leaf[0]`. Raises `UserError` unless the leading dimension is 1."""
    if leaf.shape[:1] != (1,):
        raise UserError(
            f"a step has a field of shape {leaf.shape}, expected a batch of 1; pass py_mode=True "
            "for steps with no batch dimension, and use one file per environment"
        )
    return leaf[0]


def _require_file(path: _Path) -> str:
    """Returns `path` as a string, or raises `FileNotFoundError` if it does not exist."""
    if not tf.io.gfile.exists(os.fspath(path)):
        raise FileNotFoundError(f"there is no file {path}")
    return os.fspath(path)


def _read_common_spec(paths: list[str]) -> SpecNest:
    """Reads the `.spec` file of each path, and raises unless all hold the same specs."""
    first, *others = (parse_encoded_spec_from_file(path + _SPEC_FILE_EXTENSION) for path in paths)
    for path, other in zip(paths[1:], others, strict=True):
        if tree.flatten_with_path(other) != tree.flatten_with_path(first):
            raise OSError(f"{path} has other specs than {paths[0]}; load them separately")
    return first
