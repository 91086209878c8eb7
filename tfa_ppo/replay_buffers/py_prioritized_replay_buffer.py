"""Prioritized replay in NumPy arrays."""

import os
from collections.abc import Mapping, Sequence

import numpy as np
import numpy.typing as npt
import tensorflow as tf

from tfa_ppo._core import interrupts
from tfa_ppo._core.nests import ValueNest
from tfa_ppo._core.spec_checks import SpecNest
from tfa_ppo.replay_buffers import _checkpointing, _priorities
from tfa_ppo.replay_buffers._host_priorities import PrioritizedHostSampler
from tfa_ppo.replay_buffers._priorities import PrioritizedInfo
from tfa_ppo.replay_buffers._state import BufferState
from tfa_ppo.replay_buffers.py_uniform_replay_buffer import PyUniformReplayBuffer


class PyPrioritizedReplayBuffer(PyUniformReplayBuffer):
    """Samples a window in proportion to `priority ** priority_exponent` of its first row.

    Samples and infinite datasets yield `(data, PrioritizedInfo)`. A new row gets the maximum
    priority so far, initially 1. The other arguments are those of `PyUniformReplayBuffer`.

    Args:
        priority_exponent: The strength of the prioritization. 0 samples uniformly.
    """

    _sampler: PrioritizedHostSampler
    _SAMPLER_BYTES_PER_ROW = _priorities.BYTES_PER_ROW

    def __init__(
        self,
        data_spec: SpecNest,
        capacity: int,
        *,
        priority_exponent: float = 0.6,
        batch_size: int = 1,
        seed: int | None = None,
        frame_stacks: Mapping[str, int] | None = None,
        directory: str | os.PathLike[str] | None = None,
    ) -> None:
        self._exponent = _priorities.validate_exponent(priority_exponent)
        super().__init__(
            data_spec,
            capacity,
            batch_size=batch_size,
            seed=seed,
            frame_stacks=frame_stacks,
            directory=directory,
        )
        self._sampler = PrioritizedHostSampler(self._store, seed, self._exponent)
        self._checkpoint = _checkpointing.StateCheckpoint(self._to_bytes, self.set_state)

    @property
    def priority_exponent(self) -> float:
        return self._exponent

    def update_priorities(self, ids: npt.ArrayLike, priorities: npt.ArrayLike) -> None:
        """Sets the priorities of sampled rows, ignoring those that have been overwritten.

        Args:
            ids: Row ids from a sample's `PrioritizedInfo`.
            priorities: One priority per id. If one is negative, infinite or NaN, the call raises
                and changes nothing.
        """
        self._sampler.update(ids, priorities)

    def _get_lazy_state(self) -> BufferState:
        return super()._get_lazy_state() | {"priorities": self._sampler.serialize()._asdict()}

    def _get_constructor_arguments(self) -> dict[str, object]:
        overrides = {"class": "PyPrioritizedReplayBuffer", "priority_exponent": self._exponent}
        return super()._get_constructor_arguments() | overrides

    def _remove_rows(self) -> None:
        """Discards all rows and priorities. Row ids keep counting, so old ones are never reused."""
        with self._store.lock:
            first_id = self._sampler.get_next_id()

            def clear() -> None:
                self._sampler.reset(first_id)
                self._store.reset(0)

            interrupts.run_to_completion(clear)

    def _attach_info(
        self, data: ValueNest, sample_info: Sequence[np.ndarray]
    ) -> tuple[ValueNest, PrioritizedInfo]:
        return data, PrioritizedInfo(*sample_info)

    def _get_info_dtypes(self) -> list[tf.DType]:
        return [tf.int64, tf.float32]
