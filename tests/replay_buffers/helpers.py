"""Buffer factories for both backends, and reference implementations to compare them with."""

import numpy as np
import tree

from tfa_ppo.replay_buffers import PyUniformReplayBuffer, TFUniformReplayBuffer
from tfa_ppo.specs import ArraySpec

SCALAR = ArraySpec((), np.int64)


def create_buffer(backend, spec=SCALAR, batch_size=1, length=3, **options):
    """Returns an empty uniform buffer of `backend`, which is "py" or "tf"."""
    if backend == "py":
        return PyUniformReplayBuffer(spec, length, batch_size=batch_size, **options)
    return TFUniformReplayBuffer(spec, batch_size, length, **options)


def create_counter_block(batch_size, start, stop):
    """Returns `[B, T]` items whose values are `1000 * env_index + step_index`."""
    return 1000 * np.arange(batch_size)[:, None] + np.arange(start, stop)


def create_filled_buffer(backend, batch_size, length, add_count, **options):
    """Returns a uniform buffer after `add_count` steps of `create_counter_block`."""
    buffer = create_buffer(backend, SCALAR, batch_size, length, **options)
    buffer.add_block(create_counter_block(batch_size, 0, add_count))
    return buffer


def get_data(buffer, result):
    """Returns a sample or a dataset element as arrays, without any `BufferInfo`."""
    items = result[0] if isinstance(buffer, TFUniformReplayBuffer) else result
    return tree.map_structure(np.asarray, items)


def read_single_pass(buffer, *shape, **options):
    """Returns the elements of a single deterministic pass as lists."""
    dataset = buffer.as_dataset(*shape, single_deterministic_pass=True, **options)
    return [get_data(buffer, element).tolist() for element in dataset]


def assert_nests_equal(actual, expected):
    tree.map_structure(
        lambda a, b: np.testing.assert_array_equal(np.asarray(a), np.asarray(b), strict=True),
        actual,
        expected,
    )


def compute_reference_pass(
    stored_rows, batch_size, step_count, window_shift=None, drop_remainder=False
):
    """Returns the expected elements of a deterministic pass over `[B, T]` rows, using loops."""
    elements = []
    for first_env in range(0, len(stored_rows), batch_size or 1):
        group = stored_rows[first_env : first_env + (batch_size or 1)]
        if drop_remainder and len(group) < (batch_size or 1):
            continue
        for start in range(
            0, stored_rows.shape[1], (window_shift or step_count) if step_count else 1
        ):
            window = group[:, start : start + step_count] if step_count else group[:, start]
            if step_count and window.shape[1] < step_count and (batch_size or drop_remainder):
                continue
            elements.append((window if batch_size else window[0]).tolist())
    return elements
