"""TF-Agents' name for a NumPy buffer that stores the frames of stacked observations once."""

import logging

from tfa_ppo._core.nests import ValueNest
from tfa_ppo._core.spec_checks import SpecNest
from tfa_ppo.errors import UserError
from tfa_ppo.replay_buffers import _ring
from tfa_ppo.replay_buffers.py_uniform_replay_buffer import PyUniformReplayBuffer

__all__ = ["PyHashedReplayBuffer"]


class PyHashedReplayBuffer(PyUniformReplayBuffer):
    """A `PyUniformReplayBuffer` with `frame_stacks={"observation": -1}`.

    Args:
        data_spec: A `Trajectory` of specs, whose observation has its frames on the last axis.
        capacity: The maximum number of steps.
        log_interval: The number of adds between log messages that report the buffer's size.
    """

    def __init__(self, data_spec: SpecNest, capacity: int, log_interval: int | None = None) -> None:
        if "observation" not in getattr(data_spec, "_fields", ()):
            raise UserError(f"data_spec must be the spec of a trajectory, got {data_spec!r}")
        self._log_interval = _ring.require_positive_or_none("log_interval", log_interval or None)
        super().__init__(data_spec, capacity, frame_stacks={"observation": -1})

    def _add_batch(self, items: ValueNest) -> None:
        super()._add_batch(items)
        if self._log_interval and self._store.step_count % self._log_interval == 0:
            logging.getLogger(__name__).info("The replay buffer holds %d steps.", self.size)
