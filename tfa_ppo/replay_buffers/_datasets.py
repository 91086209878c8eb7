"""The tf.data pipelines of the NumPy and TensorFlow replay buffers."""

import functools
from collections.abc import Callable, Mapping, Sequence

import numpy as np
import tensorflow as tf

from tfa_ppo._core import spec_checks
from tfa_ppo._core.autotuning import disable_autotuning
from tfa_ppo._core.nests import Nest, ValueNest
from tfa_ppo._core.private_api.datasets import DenseDataset, map_inline
from tfa_ppo.errors import UserError
from tfa_ppo.replay_buffers import _ring

# Single steps are read this many at a time, since a read costs far more than a dataset element.
_STEPS_PER_READ = 32
_MAX_STACK_DEPTH = 8
# For a smaller sample, dispatching to a thread pool costs more than sampling.
_MAX_INLINE_ELEMENTS = 2**15
_OVERWRITTEN_MESSAGE = (
    "The buffer was overwritten or cleared during a single_deterministic_pass over it."
)

# tf.data applies AutoGraph to mapped functions, which is slow and unnecessary here.
_no_autograph = tf.autograph.experimental.do_not_convert


def convert_lists_to_tuples(nest: object) -> Nest:
    """Returns `nest` with tuples instead of lists, which tf.data would stack into a tensor."""
    if isinstance(nest, Mapping):
        return nest.__class__({key: convert_lists_to_tuples(value) for key, value in nest.items()})  # type: ignore[call-arg]
    if isinstance(nest, tuple | list):
        children = [convert_lists_to_tuples(child) for child in nest]
        return nest.__class__(*children) if hasattr(nest, "_fields") else tuple(children)
    return nest


def reject_preprocess_fn(sequence_preprocess_fn: object) -> None:
    """Raises `NotImplementedError` unless `sequence_preprocess_fn` is None."""
    if sequence_preprocess_fn is not None:
        raise NotImplementedError("sequence_preprocess_fn is not supported; use dataset.map")


def create_sample_dataset(
    sample_fn: Callable[[tf.Tensor | None], Nest],
    element_count: float,
    seed: int | None,
    num_parallel_calls: int | None,
) -> tf.data.Dataset:
    """Returns an infinite dataset of `sample_fn(key)`.

    Args:
        sample_fn: Draws one sample. Its key is `[seed, sample index]`, or None if `seed` is None.
        element_count: An upper bound on the number of scalars in one sample.
        seed: The first component of every key.
        num_parallel_calls: The number of concurrent calls of `sample_fn` for large samples.
    """

    @_no_autograph
    def draw_sample(sample_index: tf.Tensor) -> ValueNest:
        return convert_lists_to_tuples(
            sample_fn(None if seed is None else tf.stack([seed, sample_index]))
        )

    sample_indices = tf.data.Dataset.range(tf.int64.max)
    # A multi-device function runs one partition per device, which deadlocks on a single thread.
    if element_count < _MAX_INLINE_ELEMENTS and len(tf.config.list_logical_devices()) == 1:
        samples = map_inline(sample_indices, draw_sample)
    else:
        samples = sample_indices.map(draw_sample, num_parallel_calls)
    return DenseDataset(disable_autotuning(samples))


def create_minibatch_dataset(
    gather_fn: Callable[[], Nest],
    minibatch_size: int,
    num_epochs: int,
    drop_remainder: bool,
    seed: int | None,
) -> tf.data.Dataset:
    """Returns a dataset of shuffled minibatches that contains each row once per epoch.

    Args:
        gather_fn: Returns the `[B, T, ...]` rows. It runs at the start of each iteration.
        minibatch_size: The number of rows per element.
        num_epochs: The number of passes over the rows.
        drop_remainder: Whether to drop the incomplete last minibatch of each epoch.
        seed: The shuffle seed, or None to use TensorFlow's global generator.
    """
    minibatch_size = _ring.require_positive("minibatch_size", minibatch_size)
    num_epochs = _ring.require_positive("num_epochs", num_epochs)

    def merge_outer_dims(leaf: tf.Tensor) -> tf.Tensor:
        shape = tf.shape(leaf, tf.int64)
        return tf.reshape(leaf, [shape[0] * shape[1], *leaf.shape[2:]])

    def build_dataset() -> tf.data.Dataset:
        rows = tf.nest.map_structure(merge_outer_dims, convert_lists_to_tuples(gather_fn()))
        indices = tf.range(tf.shape(tf.nest.flatten(rows)[0], tf.int64)[0])

        @_no_autograph
        def shuffle_indices(epoch: tf.Tensor) -> tf.data.Dataset:
            key = draw_global_key() if seed is None else tf.stack([seed, epoch])
            order = tf.random.experimental.stateless_shuffle(indices, key)
            return tf.data.Dataset.from_tensors(order).rebatch(minibatch_size, drop_remainder)

        @_no_autograph
        def gather_rows(row_indices: tf.Tensor) -> ValueNest:
            return tf.nest.map_structure(lambda leaf: tf.gather(leaf, row_indices), rows)

        return tf.data.Dataset.range(num_epochs).flat_map(shuffle_indices).map(gather_rows)

    return disable_autotuning(_build_per_iteration(build_dataset).prefetch(tf.data.AUTOTUNE))


def create_single_pass_dataset(
    ring: _ring.Ring,
    get_stored_range: Callable[[], _ring.StoredRange],
    read: Callable[[tf.Tensor, tf.Tensor], tuple[Nest, _ring.StoredRange]],
    *,
    sample_batch_size: int | None,
    num_steps: int | None,
    num_parallel_calls: int | None,
    drop_remainder: bool = False,
    window_shift: int | None = None,
) -> tf.data.Dataset:
    """Returns a dataset of the stored windows of each group of environments, oldest first.

    Args:
        ring: The buffer's sizes.
        get_stored_range: Returns the stored range when the graph runs.
        read: Takes `[S, 1]` environment indices and `[n]` step indices. Returns the `[S, n, ...]`
            nest and the stored range at the moment of the read.
        sample_batch_size: S, the number of environments per group.
        num_steps: n, the window length.
        num_parallel_calls: The number of concurrent reads. The order of elements is preserved.
        drop_remainder: Whether to drop an incomplete last group and incomplete windows. If both S
            and n are set, incomplete windows are always dropped.
        window_shift: The distance between window starts. Defaults to n.
    """
    group_size = _ring.require_positive_or_none("sample_batch_size", sample_batch_size) or 1
    window_length = _ring.require_positive_or_none("num_steps", num_steps)
    for name, requested, limit in (
        ("sample_batch_size", group_size, ring.batch_size),
        ("num_steps", window_length or 1, ring.length),
    ):
        if drop_remainder and requested > limit:
            raise UserError(
                f"{name}={requested} exceeds the buffer's {limit} and dataset_drop_remainder "
                "is set, so ALL data will be dropped"
            )
    read_length = window_length or min(_STEPS_PER_READ, ring.length)
    stride = (window_shift or read_length) if window_length else read_length
    only_full_windows = window_length is not None and (
        drop_remainder or sample_batch_size is not None
    )
    only_full_groups = drop_remainder or ring.batch_size % group_size == 0
    group_count = ring.batch_size // group_size + (not only_full_groups)

    def build_dataset() -> tf.data.Dataset:
        initial_range = get_stored_range()
        window_count = tf.maximum(
            (initial_range.step_count - (read_length if only_full_windows else 1)) // stride + 1, 0
        )
        return tf.data.Dataset.from_tensors((initial_range, window_count)).repeat(
            group_count * window_count
        )

    @_no_autograph
    def read_element(index: tf.Tensor, plan: tuple[_ring.StoredRange, tf.Tensor]) -> ValueNest:
        (oldest, end, clear_count), window_count = plan
        first_env = index // window_count * group_size
        start = oldest + index % window_count * stride
        # All reads have one shape, so they compile once. `trim_leaf` removes the excess.
        env_indices = tf.minimum(first_env + np.arange(group_size)[:, None], ring.batch_size - 1)
        step_indices = tf.minimum(start + np.arange(read_length), end - 1)
        nest, current_range = read(env_indices, step_indices)

        def trim_leaf(leaf: tf.Tensor) -> tf.Tensor:
            leaf = leaf if only_full_groups else leaf[: ring.batch_size - first_env]
            leaf = leaf if only_full_windows else leaf[:, : end - start]
            if sample_batch_size is None:
                return leaf[0]
            return leaf if window_length else tf.transpose(leaf, [1, 0, *range(2, leaf.shape.rank)])

        nest = tf.nest.map_structure(trim_leaf, convert_lists_to_tuples(nest))
        return assert_condition(
            nest,
            (current_range.oldest <= start) & (current_range.clear_count == clear_count),
            _OVERWRITTEN_MESSAGE,
        )

    # Mapped outside `build_dataset`, because tf.data optimizes a nested function twice at the start
    # of every iteration.
    elements = _build_per_iteration(build_dataset).enumerate().map(read_element, num_parallel_calls)
    elements = elements if window_length else elements.unbatch()
    return disable_autotuning(elements.prefetch(tf.data.AUTOTUNE))


def assert_condition[Values](nest: Values, condition: tf.Tensor, message: str) -> Values:
    """Returns `nest`, or raises `InvalidArgumentError(message)` if `condition` is false.

    XLA removes the assertion.
    """
    if tf.executing_eagerly():
        if not condition:
            raise tf.errors.InvalidArgumentError(None, None, message)
        return nest
    with tf.control_dependencies([tf.raw_ops.Assert(condition=condition, data=[message])]):
        return tf.nest.map_structure(tf.identity, nest)


def draw_global_key() -> tf.Tensor:
    """Returns a stateless `[2]` key from the generator that `tf.random.set_seed` seeds."""
    if not tf.executing_eagerly():
        return tf.random.uniform([2], maxval=tf.int32.max, dtype=tf.int64)
    # In eager mode tf.random.uniform is slow, and with a global seed it caches a kernel per call.
    seed, _ = tf.compat.v1.random.get_seed(None)
    return tf.raw_ops.RandomUniformInt(
        **_get_key_op_inputs(), seed=seed or 0, seed2=int(seed is not None)
    )


@functools.cache
def _get_key_op_inputs() -> dict[str, tf.Tensor]:
    """Returns the constant inputs of the op that draws a key."""
    values = {"shape": [2], "minval": 0, "maxval": tf.int32.max}
    return {name: tf.constant(value, tf.int64) for name, value in values.items()}


def call_numpy_function(
    function: Callable[..., Sequence[np.ndarray]],
    inputs: Sequence[tf.Tensor],
    specs: Sequence[tf.TensorSpec],
) -> list[tf.Tensor]:
    """Calls a NumPy function when the graph runs, and returns its results as tensors.

    Args:
        function: Must return arrays that have no other reference, since tensors may alias them.
        inputs: The arguments of `function`.
        specs: The shape and dtype of each result.
    """

    def call(*arrays: np.ndarray) -> list[np.ndarray]:
        return [_prepare_for_tensor(array) for array in function(*arrays)]

    outputs = tf.numpy_function(call, inputs, [spec.dtype for spec in specs])
    pairs = zip(tf.nest.flatten(outputs), specs, strict=True)
    return [tf.ensure_shape(output, spec.shape) for output, spec in pairs]


def _prepare_for_tensor(array: np.ndarray) -> np.ndarray:
    """Returns `array` in a dtype and layout that TensorFlow converts correctly and quickly."""
    if spec_checks.is_string_dtype(array.dtype):
        return array.astype(object)  # TensorFlow encodes `str` arrays as ASCII, objects as UTF-8.
    if not array.flags.c_contiguous and 0 < array.shape[-1] <= _MAX_STACK_DEPTH:
        # Stacked frames. TensorFlow would copy them pixel by pixel, which takes three times as
        # long.
        return np.stack(list(np.moveaxis(array, -1, 0)), -1, out=np.empty(array.shape, array.dtype))
    return array


def _build_per_iteration(build: Callable[[], tf.data.Dataset]) -> tf.data.Dataset:
    """Returns a dataset that runs the ops of `build` at the start of every iteration."""
    return tf.data.Dataset.range(1).flat_map(_no_autograph(lambda _: build()))
