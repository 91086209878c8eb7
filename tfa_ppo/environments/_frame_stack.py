"""Stacks the latest observations of a batched environment."""

import numpy as np

from tfa_ppo._core import action_masks, spec_checks
from tfa_ppo._core.nests import Layout, Nest, ValueNest
from tfa_ppo._core.step_types import FIRST
from tfa_ppo._env_runtime.state.episode_restore import BatchState
from tfa_ppo.environments._pooled import TrainingBatch
from tfa_ppo.environments.wrappers import PyEnvironmentBaseWrapper
from tfa_ppo.specs import array_spec
from tfa_ppo.trajectories.time_step import TimeStep


class _LeafStacker:
    """Stacks `count` frames of one observation leaf, oldest first, along `axis` of a batch."""

    def __init__(self, spec: array_spec.ArraySpec, count: int) -> None:
        shape = tuple(spec.shape)
        self.frame_shape: tuple[int, ...]
        if len(shape) == 3:  # An image or board planes.
            self.frame_shape, self.axis = shape, 1 if spec_checks.is_channels_first(shape) else 3
        elif len(shape) == 2 and spec.dtype == np.uint8:  # A grayscale image.
            self.frame_shape, self.axis = (*shape, 1), 3
        else:
            self.frame_shape, self.axis = (1, *shape), 1
        self._count, self._shape = count, shape
        stacked_shape = self.repeat(np.zeros((1, *shape), bool)).shape[1:]
        if array_spec.is_bounded(spec):
            low, high = self._stack_bound(spec.minimum), self._stack_bound(spec.maximum)
            self.spec: array_spec.ArraySpec = array_spec.BoundedArraySpec(
                stacked_shape, spec.dtype, low, high, spec.name
            )
        else:
            self.spec = array_spec.ArraySpec(stacked_shape, spec.dtype, spec.name)

    def _stack_bound(self, bound: np.ndarray) -> np.ndarray:
        """Returns the bound of the stacked leaf, given `bound` of one frame."""
        return self.repeat(np.broadcast_to(bound, (1, *self._shape)))[0] if bound.ndim else bound

    def repeat(self, frames: np.ndarray) -> np.ndarray:
        """Returns a stack of `count` copies of the batch `frames`."""
        return np.concatenate([frames.reshape(-1, *self.frame_shape)] * self._count, self.axis)

    def push(self, stack: np.ndarray, frames: np.ndarray) -> np.ndarray:
        """Returns a new stack without the oldest frame of `stack`, and with `frames` appended."""
        frames = frames.reshape(-1, *self.frame_shape)
        width = frames.shape[self.axis]
        if self.axis == 1:
            return np.concatenate([stack[:, width:], frames], 1)
        # One contiguous copy shifts every pixel's channels; only the newest need a strided write.
        result = np.empty(stack.shape, stack.dtype)
        result.reshape(-1)[:-width] = stack.reshape(-1)[width:]
        result[..., -width:] = frames
        return result


class FrameStack(PyEnvironmentBaseWrapper):
    """Makes each observation of a training batch hold the latest `count`, oldest first.

    Images grow along their channels and other fields get a new leading axis. An episode begins
    with copies of its first observation. Action masks are not stacked.
    """

    clips_actions = returns_new_arrays = True

    def __init__(self, env: TrainingBatch, count: int) -> None:
        super().__init__(env)
        self._layout = layout = Layout(env.observation_spec())
        self._stackers = [
            None if action_masks.is_mask_path(path) else _LeafStacker(spec, count)
            for path, spec in zip(layout.paths, layout.leaves, strict=True)
        ]
        specs = zip(self._stackers, layout.leaves, strict=True)
        self._spec = layout.pack([stacker.spec if stacker else spec for stacker, spec in specs])
        self._stacks: list[np.ndarray] = []

    def observation_spec(self) -> Nest:
        return self._spec

    def _reset(self) -> TimeStep:
        return self._fill_stacks(self._env.reset())

    def _fill_stacks(self, time_step: TimeStep) -> TimeStep:
        """Fills the stacks with the observation of `time_step`; returns the stacked time step."""
        pairs = zip(self._stackers, self._layout.flatten(time_step.observation), strict=True)
        self._stacks = [stacker.repeat(frames) if stacker else frames for stacker, frames in pairs]
        return self._make_time_step(time_step)

    def _step(self, action: ValueNest) -> TimeStep:
        time_step = self._env.step(action)
        first_mask = time_step.step_type == FIRST
        for index, frames in enumerate(self._layout.flatten(time_step.observation)):
            stacker = self._stackers[index]
            self._stacks[index] = stacker.push(self._stacks[index], frames) if stacker else frames
            if stacker and first_mask.any():
                self._stacks[index][first_mask] = stacker.repeat(frames[first_mask])
        return self._make_time_step(time_step)

    def _make_time_step(self, time_step: TimeStep) -> TimeStep:
        """Sets and returns the current time step, whose observation is a copy of the stacks."""
        observation = self._layout.pack([stack.copy() for stack in self._stacks])
        self._current_time_step = time_step._replace(observation=observation)
        return self._current_time_step

    def get_state(self) -> BatchState:
        if self._current_time_step is None:
            self.reset()
        return {**self._env.get_state(), "frames": [stack.copy() for stack in self._stacks]}

    def set_state(self, state: BatchState) -> str | None:
        restart_message = self._env.set_state(state)
        if restart_message:
            self._fill_stacks(self._env.current_time_step())
        else:
            self._stacks = [np.array(stack) for stack in state["frames"]]
            self._make_time_step(self._env.current_time_step())
        return restart_message
