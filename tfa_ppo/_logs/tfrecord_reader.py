"""Reads the TFRecords of `Trajectory` rows that `collect` and `TFRecordObserver` write."""

import itertools
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import tensorflow as tf
import tree

from tfa_ppo._core import memory_limit, spec_checks
from tfa_ppo._core.step_types import LAST
from tfa_ppo._env_runtime.spec_validator import SpecValidator
from tfa_ppo._logs import formats
from tfa_ppo._logs.batches import LogBatch
from tfa_ppo.errors import UserError
from tfa_ppo.trajectories.trajectory import Trajectory
from tfa_ppo.utils import example_encoding, example_encoding_dataset

_BATCH_BYTES = 1 << 24
_MAX_BATCH_SIZE = 4096


def read_batches(file: Path, spec: Trajectory) -> Iterator[LogBatch]:
    """Yields the rows of `file`, in the structure and dtypes of the array specs `spec`."""
    stored = example_encoding_dataset.parse_encoded_spec_from_file(f"{file}{formats.SPEC_SUFFIX}")
    if getattr(stored, "_fields", None) != Trajectory._fields:
        raise UserError(f"{file} does not hold Trajectory rows; write it with a driver's observer.")
    stored = Trajectory(*stored)._replace(policy_info=())
    if _describe_shapes(stored) != _describe_shapes(spec):
        actual, expected = (
            ", ".join(
                field for field in _describe_shapes(left) if field not in _describe_shapes(right)
            )
            or "nothing"
            for left, right in ((stored, spec), (spec, stored))
        )
        raise UserError(
            f"{file} has {actual} where this run has {expected}; collect with the run's --env, "
            "--env_kwargs, --wrappers, --frame_stack and --centralized_critic."
        )
    validator, row_count = SpecValidator(spec, "row"), 0
    batch_size = min(_BATCH_BYTES // memory_limit.get_spec_bytes(spec) + 1, _MAX_BATCH_SIZE)
    for leaves in _decode_batches(file, stored, batch_size):
        try:
            rows = validator.convert(tree.unflatten_as(spec, leaves), leaves[0].shape)
        except UserError as error:
            raise UserError(f"{file} does not fit this run: {error}.") from None
        has_action = tree.unflatten_as(
            spec.action, [rows.step_type != LAST] * len(tree.flatten(spec.action))
        )
        yield LogBatch(rows, has_action, True, row_count + np.arange(len(leaves[0])))
        row_count += len(leaves[0])
    if not row_count:
        raise UserError(f"{file} is empty; remove it, or flush the observer that writes it.")


def _describe_shapes(spec: Trajectory) -> list[str]:
    """Returns the text `PATH [SHAPE]` for each leaf of `spec`."""
    return [
        f"{spec_checks.join_path(path)} {list(leaf.shape)}"
        for path, leaf in tree.flatten_with_path(spec)
    ]


def _decode_batches(file: Path, spec: Trajectory, batch_size: int) -> Iterator[list[np.ndarray]]:
    """Decodes `file`, trying raw and then JPEG images, since it does not record the encoding."""
    records = example_encoding_dataset.load_tfrecord_dataset(
        file, buffer_size=1 << 20, decoder=tf.identity, add_batch_dim=False
    ).batch(batch_size)
    has_images = any(x.dtype == tf.uint8 and len(x.shape) == 3 for x in tree.flatten(spec))
    batch_count = 0
    for compress_image in (False, True)[: 1 + has_images]:
        decode = example_encoding.get_example_decoder(spec, True, compress_image)
        try:
            for batch in itertools.islice(records, batch_count, None):
                yield list(map(np.asarray, tree.flatten(decode(batch))))
                batch_count += 1
        except tf.errors.InvalidArgumentError, tf.errors.DataLossError:
            continue
        return
    raise UserError(f"{file} is damaged or unlike its spec file; write it again.")
