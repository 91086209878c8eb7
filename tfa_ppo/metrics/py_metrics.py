"""Return, length, step and episode metrics in NumPy.

Each observes single rows, batched or not, through a call, and `[B, T]` rows through `add_block`.
"""

import abc
import collections
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np
import numpy.typing as npt
import tree

from tfa_ppo._core.nests import map_leaves
from tfa_ppo._rollout.episode_tracker import EpisodeTracker
from tfa_ppo.errors import UserError
from tfa_ppo.metrics.py_metric import PyMetric, PyStepMetric
from tfa_ppo.trajectories.time_step import StepType
from tfa_ppo.trajectories.trajectory import Trajectory

__all__ = [
    "AverageEpisodeLengthMetric",
    "AverageReturnMetric",
    "CounterMetric",
    "EnvironmentSteps",
    "NumberOfEpisodes",
    "NumpyDeque",
    "StreamingMetric",
]


class NumpyDeque:
    """The last `maxlen` numbers that were added; all of them if `maxlen` is infinite."""

    def __init__(self, maxlen: float, dtype: npt.DTypeLike) -> None:
        self._values: collections.deque[Any] = collections.deque(
            maxlen=None if np.isinf(maxlen) else int(maxlen)
        )
        self._scalar_type: Callable[[float], np.generic] = np.dtype(dtype).type

    def __len__(self) -> int:
        return len(self._values)

    @property
    def last(self) -> np.generic | None:
        """The most recent value, or None if the deque is empty."""
        return self._values[-1] if self._values else None

    def add(self, value: float) -> None:
        self._values.append(self._scalar_type(value))

    def extend(self, values: Iterable[float]) -> None:
        self._values.extend(map(self._scalar_type, values))

    def clear(self) -> None:
        self._values.clear()

    def mean(self, dtype: npt.DTypeLike | None = None) -> np.floating:
        return np.mean(self._values, dtype=dtype)


class StreamingMetric(PyStepMetric):
    """The mean of the last `buffer_size` values that a subclass passed to `add_to_buffer`.

    `batch_size` is read from the first row when it is not given.
    """

    def __init__(
        self, name: str = "StreamingMetric", buffer_size: int = 10, batch_size: int | None = None
    ) -> None:
        super().__init__(name)
        if buffer_size < 1:
            raise UserError(f"buffer_size must be at least 1, not {buffer_size}.")
        self._values: collections.deque[float] = collections.deque(maxlen=int(buffer_size))
        self._batch_size = batch_size
        self.reset()

    @property
    def data(self) -> np.ndarray:
        """The values in the window, oldest first."""
        return np.array(self._values, np.float64)

    def add_to_buffer(self, values: Iterable[float]) -> None:
        self._values.extend(map(float, values))

    def reset(self) -> None:
        self._values.clear()
        if self._batch_size:
            self._reset(self._batch_size)

    def result(self) -> np.float32:
        """Returns the mean of the values in the window, or 0 if it is empty."""
        return np.float32(self.data.mean() if self._values else 0)

    def call(self, trajectory: Trajectory) -> None:  # type: ignore[override]
        """Passes one row to `_batched_call`, adding a batch dimension if it has none."""
        if np.ndim(trajectory.step_type) == 0:
            trajectory = map_leaves(lambda x: np.asarray(x)[None], trajectory)
        if not self._batch_size:
            self._batch_size = len(trajectory.step_type)
            self._reset(self._batch_size)
        self._batched_call(trajectory)

    def get_state(self) -> dict[str, Any]:
        return {"values": self.data}

    def set_state(self, state: dict[str, Any]) -> None:
        self._values.clear()
        self.add_to_buffer(state["values"])

    @abc.abstractmethod
    def _reset(self, batch_size: int) -> None:
        """Clears the subclass's per-environment state."""

    @abc.abstractmethod
    def _batched_call(self, trajectory: Trajectory) -> None:
        """Observes one `[B]` row."""


class _EpisodeAverage(StreamingMetric):
    """The mean of the returns or of the lengths that `EpisodeTracker.pop` returns."""

    _statistic_index: int

    def __init__(self, name: str, buffer_size: int, batch_size: int | None) -> None:
        self._tracker = EpisodeTracker()
        super().__init__(name, buffer_size, batch_size)

    def call(self, trajectory: Trajectory) -> None:  # type: ignore[override]
        fields = (trajectory.step_type, trajectory.next_step_type, trajectory.reward)
        overrides_batched_call = type(self)._batched_call is not _EpisodeAverage._batched_call
        if (
            overrides_batched_call
            or np.ndim(fields[0])
            or not self._tracker.try_add_mid_row(*fields)
        ):
            super().call(trajectory)

    def add_block(self, trajectory: Trajectory) -> None:
        self._add_rows(trajectory.step_type, trajectory.next_step_type, trajectory.reward)

    def get_state(self) -> dict[str, Any]:
        episodes = self._tracker.get_state()
        return {**super().get_state(), "batch_size": self._batch_size, "episodes": episodes}

    def set_state(self, state: dict[str, Any]) -> None:
        super().set_state(state)
        self._batch_size = state["batch_size"]
        self._tracker.set_state(state["episodes"])

    def _reset(self, batch_size: int) -> None:
        self._tracker = EpisodeTracker()

    def _batched_call(self, trajectory: Trajectory) -> None:
        fields = (trajectory.step_type, trajectory.next_step_type, trajectory.reward)
        self._add_rows(*tree.map_structure(lambda x: np.asarray(x)[:, None], fields))

    def _add_rows(
        self, step_type: np.ndarray, next_step_type: np.ndarray, reward: np.ndarray
    ) -> None:
        """Accumulates `[B, T]` rows, and buffers the statistic of each episode that ends."""
        self._tracker.add_rows(step_type, next_step_type, reward)
        self._batch_size = len(step_type)
        self.add_to_buffer(self._tracker.pop()[self._statistic_index])


class AverageReturnMetric(_EpisodeAverage):
    """The mean undiscounted return of the last `buffer_size` episodes."""

    _statistic_index = 0

    def __init__(
        self, name: str = "AverageReturn", buffer_size: int = 10, batch_size: int | None = None
    ) -> None:
        super().__init__(name, buffer_size, batch_size)


class AverageEpisodeLengthMetric(_EpisodeAverage):
    """The mean number of steps in the last `buffer_size` episodes."""

    _statistic_index = 1

    def __init__(
        self,
        name: str = "AverageEpisodeLength",
        buffer_size: int = 10,
        batch_size: int | None = None,
    ) -> None:
        super().__init__(name, buffer_size, batch_size)

    def _add_rows(
        self, step_type: np.ndarray, next_step_type: np.ndarray, reward: np.ndarray
    ) -> None:
        # Lengths are defined for nested and vector rewards too.
        """Adds the rows with rewards of 0, since only their episodes' lengths are read."""
        super()._add_rows(step_type, next_step_type, np.zeros(np.shape(step_type)))


class _CountMetric(PyMetric):
    _count = 0

    def reset(self) -> None:
        self._count = 0

    def result(self) -> np.int64:
        return np.int64(self._count)

    def get_state(self) -> dict[str, Any]:
        return {"count": self._count}

    def set_state(self, state: dict[str, Any]) -> None:
        self._count = int(state["count"])


class EnvironmentSteps(_CountMetric, PyStepMetric):
    """Steps taken in all environments, excluding boundary rows."""

    def __init__(self, name: str = "EnvironmentSteps") -> None:
        super().__init__(name)

    def reset(self, environment_steps: int = 0) -> None:
        """Sets the step count to `environment_steps`."""
        self._count = int(environment_steps)

    def call(self, trajectory: Trajectory) -> None:  # type: ignore[override]
        self._count += int(np.count_nonzero(_is_valid_row(trajectory)))

    add_block = call


class NumberOfEpisodes(_CountMetric, PyStepMetric):
    """Episodes finished in all environments."""

    def __init__(self, name: str = "NumberOfEpisodes") -> None:
        super().__init__(name)

    def call(self, trajectory: Trajectory) -> None:  # type: ignore[override]
        is_last = np.asarray(trajectory.next_step_type) == StepType.LAST
        self._count += int(np.count_nonzero(is_last & _is_valid_row(trajectory)))

    add_block = call


class CounterMetric(_CountMetric):
    """The number of times that it was called."""

    def __init__(self, name: str = "Counter") -> None:
        super().__init__(name)

    def call(self) -> None:  # type: ignore[override]
        self._count += 1


def _is_valid_row(trajectory: Trajectory) -> np.ndarray:
    """Returns a mask that is False at boundary and padding rows."""
    return np.asarray(trajectory.step_type) != StepType.LAST
