"""Return, length, step and episode metrics in variables.

Each observes single rows, batched or not, through a call, and `[B, T]` rows through `add_block`:
eagerly, in a graph where T may be unknown, and under XLA.
"""

import functools

import tensorflow as tf

from tfa_ppo._core.nests import Nest, ValueNest
from tfa_ppo._core.spec_checks import SpecNest
from tfa_ppo.errors import UserError
from tfa_ppo.metrics._step_metric import log_metrics
from tfa_ppo.metrics.tf_metric import TFHistogramStepMetric, TFMultiMetricStepMetric, TFStepMetric
from tfa_ppo.trajectories.time_step import StepType
from tfa_ppo.trajectories.trajectory import Trajectory
from tfa_ppo.typing import types
from tfa_ppo.utils.common import create_variable

__all__ = [
    "AverageEpisodeLengthMetric",
    "AverageReturnMetric",
    "AverageReturnMultiMetric",
    "ChosenActionHistogram",
    "EnvironmentSteps",
    "MaxReturnMetric",
    "MinReturnMetric",
    "NumberOfEpisodes",
    "TFDeque",
    "log_metrics",
]


class TFDeque(tf.Module):
    """The last `max_len` values added, each of shape `shape`."""

    def __init__(
        self, max_len: int, dtype: tf.DType, shape: types.Shape = (), name: str = "TFDeque"
    ) -> None:
        super().__init__()
        if max_len < 1:
            raise UserError(f"A metric's buffer must hold at least 1 value, not {max_len}.")
        self._size = int(max_len)
        # Discarded values are written to an extra last slot, which keeps the shapes in `extend`
        # static.
        self._slots = create_variable(name, 0, (self._size + 1, *shape), dtype)
        self._added = create_variable(f"{name}_added")

    @property
    def length(self) -> tf.Tensor:
        return tf.cast(tf.minimum(self._added, self._size), tf.int32)

    @property
    def data(self) -> tf.Tensor:
        """The stored values, in no particular order."""
        return self._slots[: self.length]

    def add(self, value: types.TensorOrArray) -> None:
        self.extend(tf.expand_dims(value, 0))

    def extend(self, value: types.TensorOrArray, keep: tf.Tensor | None = None) -> None:
        """Adds the rows of `value`, or only those where the boolean vector `keep` is true."""
        value = tf.cast(value, self._slots.dtype)
        keep_flags = (
            tf.ones(tf.shape(value)[:1], tf.int64) if keep is None else tf.cast(keep, tf.int64)
        )
        position, count = tf.cumsum(keep_flags, exclusive=True), tf.reduce_sum(keep_flags)
        is_stored = (keep_flags > 0) & (position >= count - self._size)
        slot = tf.where(is_stored, (self._added + position) % self._size, self._size)
        self._slots.scatter_nd_update(slot[:, None], value)
        self._added.assign_add(count)

    def clear(self) -> None:
        self._added.assign(0)

    def mean(self) -> tf.Tensor:
        """Returns the mean of the values, or zero if the deque is empty."""
        count = tf.cast(tf.maximum(self.length, 1), self._slots.dtype)
        return tf.reduce_sum(self._fill_unused_slots(0), axis=0) / count

    def max(self) -> tf.Tensor:
        """Returns the maximum, or the dtype's lowest value if the deque is empty."""
        return tf.reduce_max(self._fill_unused_slots(self._slots.dtype.min), axis=0)

    def min(self) -> tf.Tensor:
        """Returns the minimum, or the dtype's highest value if the deque is empty."""
        return tf.reduce_min(self._fill_unused_slots(self._slots.dtype.max), axis=0)

    def _fill_unused_slots(self, fill_value: float) -> tf.Tensor:
        """Returns a copy of the slots with `fill_value` in the unused ones."""
        is_used = tf.range(self._size + 1) < self.length
        is_used = tf.reshape(is_used, [-1] + [1] * (self._slots.shape.rank - 1))
        return tf.where(is_used, self._slots, tf.constant(fill_value, self._slots.dtype))


class EnvironmentSteps(TFStepMetric):
    """Steps taken in all environments, excluding boundary rows."""

    def __init__(
        self, name: str = "EnvironmentSteps", prefix: str = "Metrics", dtype: tf.DType = tf.int64
    ) -> None:
        super().__init__(name, prefix)
        self.environment_steps = create_variable("environment_steps", dtype=dtype)

    def call(self, trajectory: Trajectory) -> Trajectory:
        _add_true_count(self.environment_steps, _is_valid_row(trajectory.step_type))
        return trajectory

    add_block = call

    def result(self) -> tf.Tensor:
        return self.environment_steps.read_value()

    def reset(self) -> None:
        self.environment_steps.assign(0)


class NumberOfEpisodes(TFStepMetric):
    """Episodes finished in all environments."""

    def __init__(
        self, name: str = "NumberOfEpisodes", prefix: str = "Metrics", dtype: tf.DType = tf.int64
    ) -> None:
        super().__init__(name, prefix)
        self.number_episodes = create_variable("number_episodes", dtype=dtype)

    def call(self, trajectory: Trajectory) -> Trajectory:
        _add_true_count(
            self.number_episodes, _is_episode_end(trajectory.step_type, trajectory.next_step_type)
        )
        return trajectory

    add_block = call

    def result(self) -> tf.Tensor:
        return self.number_episodes.read_value()

    def reset(self) -> None:
        self.number_episodes.assign(0)


class _EpisodeSums(TFStepMetric):
    """Sums a value over each episode, as `EpisodeTracker` does, and keeps the latest sums.

    Args:
        name: The metric's name.
        prefix: The prefix of summary tags.
        dtype: The dtype of the sums.
        batch_size: The number of environments.
        buffer_size: The number of most recent episodes that the result covers.
    """

    def __init__(
        self, name: str, prefix: str, dtype: tf.DType, batch_size: int, buffer_size: int
    ) -> None:
        super().__init__(name, prefix)
        self._running = create_variable("running", 0, (batch_size,), dtype)
        self._buffer = TFDeque(buffer_size, dtype)
        # TensorFlow counts a method's traces over all instances, and would warn of retracing.
        add = functools.partial(self._add_rows)
        self._traced_add = tf.function(add, autograph=False, reduce_retracing=True)

    def call(self, trajectory: Trajectory) -> Trajectory:
        self._validate_and_add(trajectory)
        return trajectory

    add_block = call

    def result(self) -> tf.Tensor:
        """Returns the mean of the buffered episode sums, or 0 if there are none."""
        return self._buffer.mean()

    def reset(self) -> None:
        self._buffer.clear()
        self._running.assign(tf.zeros_like(self._running))

    def _get_step_values(self, trajectory: Trajectory) -> ValueNest:
        """Returns the per-row values to sum over an episode: by default, the rewards."""
        return trajectory.reward

    def _validate_and_add(self, trajectory: Trajectory) -> None:
        """Checks the batch size and the reward of `trajectory`, and adds its rows to the sums."""
        fields = (
            trajectory.step_type,
            trajectory.next_step_type,
            self._get_step_values(trajectory),
        )
        if tf.nest.is_nested(fields[2]):
            raise UserError(f"{self.name} needs one reward tensor, not a nest; sum it first.")
        step_type, next_step_type, values = map(tf.convert_to_tensor, fields)
        batch = step_type.shape[:1] if step_type.shape.rank else tf.TensorShape(1)
        if not batch.is_compatible_with(self._running.shape):
            raise UserError(
                f"{self.name} was built with batch_size={self._running.shape[0]} but got rows of "
                f"shape {step_type.shape}; pass batch_size=env.batch_size."
            )
        (self._traced_add if tf.executing_eagerly() else self._add_rows)(
            step_type, next_step_type, values
        )

    def _add_rows(self, step_type: tf.Tensor, next_step_type: tf.Tensor, values: tf.Tensor) -> None:
        """Adds unbatched, `[B]` or `[B, T]` rows to the sums; buffers those of ended episodes."""
        batch_size = self._running.shape[0]
        # A vector reward counts as the sum of its elements.
        values = tf.reduce_sum(values, axis=list(range(step_type.shape.rank, values.shape.rank)))
        # One row per environment, as at each step of an off-policy loop.
        if step_type.shape.rank == 1:
            zero = tf.zeros([], self._running.dtype)
            sums = tf.where(tf.equal(step_type, StepType.FIRST), zero, self._running)
            sums += tf.where(_is_valid_row(step_type), tf.cast(values, sums.dtype), zero)
            is_episode_end = _is_episode_end(step_type, next_step_type)
            self._running.assign(tf.where(is_episode_end, zero, sums))
            self._buffer.extend(sums, keep=is_episode_end)
            return
        step_type, next_step_type, values = (
            tf.reshape(x, [batch_size, -1]) for x in (step_type, next_step_type, values)
        )
        values = tf.where(_is_valid_row(step_type), tf.cast(values, self._running.dtype), 0)

        # The running sums become a leading column, which neither starts nor ends an episode.
        false_column = tf.zeros([batch_size, 1], tf.bool)
        values = tf.concat([self._running[:, None], values], axis=1)
        is_episode_end = tf.concat(
            [false_column, _is_episode_end(step_type, next_step_type)], axis=1
        )
        is_segment_start = tf.concat(
            [~false_column, tf.equal(step_type, StepType.FIRST) | is_episode_end[:, :-1]], axis=1
        )
        segment_ids = tf.cumsum(tf.cast(tf.reshape(is_segment_start, [-1]), tf.int32)) - 1
        segment_ids = tf.reshape(segment_ids, tf.shape(is_segment_start))
        sums = tf.gather(
            tf.math.unsorted_segment_sum(values, segment_ids, tf.size(is_segment_start)),
            segment_ids,
        )

        self._running.assign(
            tf.where(is_episode_end[:, -1], tf.zeros_like(self._running), sums[:, -1])
        )
        self._buffer.extend(_flatten_time_major(sums), keep=_flatten_time_major(is_episode_end))


class AverageReturnMetric(_EpisodeSums):
    """The mean undiscounted return of the last `buffer_size` episodes."""

    def __init__(
        self,
        name: str = "AverageReturn",
        prefix: str = "Metrics",
        dtype: tf.DType = tf.float32,
        batch_size: int = 1,
        buffer_size: int = 10,
    ) -> None:
        super().__init__(name, prefix, dtype, batch_size, buffer_size)


class MaxReturnMetric(_EpisodeSums):
    """The highest return of the last `buffer_size` episodes."""

    def __init__(
        self,
        name: str = "MaxReturn",
        prefix: str = "Metrics",
        dtype: tf.DType = tf.float32,
        batch_size: int = 1,
        buffer_size: int = 10,
    ) -> None:
        super().__init__(name, prefix, dtype, batch_size, buffer_size)

    def result(self) -> tf.Tensor:
        return self._buffer.max()


class MinReturnMetric(_EpisodeSums):
    """The lowest return of the last `buffer_size` episodes."""

    def __init__(
        self,
        name: str = "MinReturn",
        prefix: str = "Metrics",
        dtype: tf.DType = tf.float32,
        batch_size: int = 1,
        buffer_size: int = 10,
    ) -> None:
        super().__init__(name, prefix, dtype, batch_size, buffer_size)

    def result(self) -> tf.Tensor:
        return self._buffer.min()


class AverageEpisodeLengthMetric(_EpisodeSums):
    """The mean number of steps in the last `buffer_size` episodes."""

    def __init__(
        self,
        name: str = "AverageEpisodeLength",
        prefix: str = "Metrics",
        dtype: tf.DType = tf.float32,
        batch_size: int = 1,
        buffer_size: int = 10,
    ) -> None:
        super().__init__(name, prefix, dtype, batch_size, buffer_size)

    def _get_step_values(self, trajectory: Trajectory) -> tf.Tensor:
        return tf.ones_like(trajectory.step_type)


class AverageReturnMultiMetric(TFMultiMetricStepMetric):
    """`AverageReturnMetric` for each element of a nested or vector reward, shaped like it."""

    def __init__(
        self,
        reward_spec: SpecNest,
        name: str = "AverageReturnMultiMetric",
        prefix: str = "Metrics",
        dtype: tf.DType = tf.float32,
        batch_size: int = 1,
        buffer_size: int = 10,
    ) -> None:
        specs = tf.nest.flatten(reward_spec)
        super().__init__(name, prefix, [spec.name or i for i, spec in enumerate(specs)])
        self._pack = functools.partial(tf.nest.pack_sequence_as, reward_spec)
        self._shapes = [tf.TensorShape(spec.shape) for spec in specs]
        self._parts = [
            [
                AverageReturnMetric(name, prefix, dtype, batch_size, buffer_size)
                for _ in range(shape.num_elements())
            ]
            for shape in self._shapes
        ]

    def call(self, trajectory: Trajectory) -> Trajectory:
        outer_shape = tf.shape(trajectory.step_type)
        for element_metrics, reward in zip(
            self._parts, tf.nest.flatten(trajectory.reward), strict=True
        ):
            columns = tf.reshape(reward, tf.concat([outer_shape, [len(element_metrics)]], axis=0))
            for index, element_metric in enumerate(element_metrics):
                element_metric(trajectory._replace(reward=tf.gather(columns, index, axis=-1)))
        return trajectory

    add_block = call

    def result(self) -> Nest:
        results = [
            [element_metric.result() for element_metric in element_metrics]
            for element_metrics in self._parts
        ]
        return self._pack(list(map(tf.reshape, results, self._shapes)))

    def reset(self) -> None:
        for element_metric in tf.nest.flatten(self._parts):
            element_metric.reset()


class ChosenActionHistogram(TFHistogramStepMetric):
    """The last `buffer_size` scalar actions, excluding boundary rows."""

    def __init__(
        self,
        name: str = "ChosenActionHistogram",
        dtype: tf.DType = tf.int32,
        buffer_size: int = 100,
    ) -> None:
        super().__init__(name)
        self._buffer = TFDeque(buffer_size, dtype)

    def call(self, trajectory: Trajectory) -> Trajectory:
        is_valid = _is_valid_row(trajectory.step_type)
        actions = tf.reshape(trajectory.action, tf.shape(is_valid))
        self._buffer.extend(_flatten_time_major(actions), keep=_flatten_time_major(is_valid))
        return trajectory

    add_block = call

    def result(self) -> tf.Tensor:
        return self._buffer.data

    def reset(self) -> None:
        self._buffer.clear()


def _is_valid_row(step_type: tf.Tensor) -> tf.Tensor:
    """Returns a mask that is False at boundary and padding rows."""
    return tf.not_equal(step_type, StepType.LAST)


def _is_episode_end(step_type: tf.Tensor, next_step_type: tf.Tensor) -> tf.Tensor:
    """Returns a mask of the rows that lead to LAST, excluding boundary and padding rows."""
    return _is_valid_row(step_type) & tf.equal(next_step_type, StepType.LAST)


def _add_true_count(counter: tf.Variable, mask: tf.Tensor) -> None:
    counter.assign_add(tf.reduce_sum(tf.cast(mask, counter.dtype)))


def _flatten_time_major(rows: tf.Tensor) -> tf.Tensor:
    """Flattens `[B, T]` rows to a vector that is ordered by time, and then by environment."""
    return tf.reshape(tf.transpose(rows), [-1])
