"""Wraps a Python environment as a TFEnvironment."""

import threading
from collections.abc import Callable
from multiprocessing.pool import ThreadPool
from typing import Any

import numpy as np
import tensorflow as tf

# Ported scripts call `tf.saved_model.load` on a policy, and rely on their imports to register the
# distributions that it returns.
import tfa_ppo.distributions._categorical  # noqa: F401
from tfa_ppo._core import spec_checks
from tfa_ppo._core.nests import Layout, Nest
from tfa_ppo._env_runtime.spec_validator import SpecValidator
from tfa_ppo.environments._isolated import ThreadIsolatedEnv
from tfa_ppo.environments.batched_py_environment import BatchedPyEnvironment
from tfa_ppo.environments.tf_environment import TFEnvironment
from tfa_ppo.errors import UserError
from tfa_ppo.specs import array_spec, tensor_spec
from tfa_ppo.trajectories.policy_step import PolicyStep
from tfa_ppo.trajectories.time_step import TimeStep
from tfa_ppo.typing.types import PyEnv

__all__ = ["TFPyEnvironment"]

_REQUIRED_ATTRIBUTES = (
    "time_step_spec",
    "action_spec",
    "current_time_step",
    "reset",
    "step",
    "batched",
)


class TFPyEnvironment(TFEnvironment):
    """Steps a Python environment eagerly or from inside a `tf.function`.

    All state is in `pyenv`, so stepping it directly, as the drivers do for speed, is equivalent
    to stepping this object. Unknown attributes are looked up on `pyenv`.

    Args:
        environment: A Python environment of this package or of TF-Agents, or a function that
            makes one. An unbatched environment becomes a batch of one.
        check_dims: Whether `step` checks that every action has `batch_size` rows.
        isolation: Whether the environment is created and called on a dedicated thread, or the
            `ThreadPool` to use for that.
    """

    def __init__(
        self, environment: PyEnv, check_dims: bool = False, isolation: bool | ThreadPool = False
    ) -> None:
        if isolation:
            environment = ThreadIsolatedEnv(environment, isolation)
        elif callable(environment):
            environment = environment()
        if isinstance(environment, TFEnvironment) or not all(
            hasattr(environment, name) for name in _REQUIRED_ATTRIBUTES
        ):
            raise TypeError(
                f"TFPyEnvironment needs a PyEnvironment, not a {type(environment).__name__}; "
                "load a Gymnasium environment with suite_gym.load or wrap it in GymWrapper."
            )
        self._env = environment if environment.batched else BatchedPyEnvironment([environment])
        self._check_dims = check_dims
        self._lock = threading.Lock()
        super().__init__(
            tensor_spec.from_spec(self._env.time_step_spec()),
            tensor_spec.from_spec(self._env.action_spec()),
            self._env.batch_size,
        )
        self._time_step_layout, self._action_layout = (
            Layout(self._time_step_spec),
            Layout(self._action_spec),
        )
        self._validator = SpecValidator(array_spec.as_array_spec(self._time_step_spec), "time_step")

    def __getattr__(self, name: str) -> Any:
        if name == "_env" or name.startswith("__"):
            raise AttributeError(name)
        return getattr(self._env, name)

    @property
    def pyenv(self) -> Any:
        """The batched Python environment."""
        return self._env

    def close(self) -> None:
        self._env.close()

    def render(self, mode: str = "rgb_array") -> tf.Tensor | None:
        """Returns uint8 frames `[B, height, width, 3]`; in mode "human", shows them instead."""

        def render_frames() -> np.ndarray:
            with self._lock:
                frames = self._env.render(mode)
            return np.array(frames if mode == "rgb_array" else (), np.uint8)

        if mode not in ("rgb_array", "human"):
            raise UserError(f"Cannot render in mode {mode!r}; use 'rgb_array' or 'human'.")
        result = tf.numpy_function(render_frames, [], tf.uint8)
        return result if mode == "rgb_array" else None

    def _current_time_step(self) -> TimeStep:
        """Returns the time step of `pyenv` as tensors, resetting it if it has none."""

        def get_time_step() -> TimeStep:
            time_step = self._env.current_time_step()
            return self._env.reset() if time_step is None else time_step

        return self._call_on_host(get_time_step, [])

    def _reset(self) -> TimeStep:
        return self._call_on_host(self._env.reset, [])

    def _step(self, action: Nest) -> TimeStep:
        def step(*leaves: np.ndarray) -> TimeStep:
            # Copies, because the environment may keep or modify arrays that TensorFlow owns.
            return self._env.step(self._action_layout.pack(map(np.array, leaves)))

        # TF-Agents accepts a PolicyStep.
        if getattr(action, "_fields", ()) == PolicyStep._fields:
            action = action.action
        leaves = spec_checks.flatten_like(self._action_spec, action, "action")
        if self._check_dims:
            self._check_batch_size(leaves)
        return self._call_on_host(step, leaves)

    def _check_batch_size(self, actions: list[tf.Tensor]) -> None:
        for action in actions:
            shape = tf.convert_to_tensor(action).shape
            if not shape[:1].is_compatible_with([self.batch_size]):
                raise UserError(
                    f"Actions need a leading axis of batch_size={self.batch_size}, "
                    f"but one has shape {shape}."
                )

    def _call_on_host(self, function: Callable[..., TimeStep], inputs: list[tf.Tensor]) -> TimeStep:
        """Calls `function(*inputs)` on the host, and returns its time step as tensors."""
        specs = self._time_step_layout.leaves

        def run_on_host(*arrays: np.ndarray) -> list[np.ndarray]:
            with self._lock:
                # Copies, because a tensor may share the memory of the array it is made from.
                time_step = self._validator.convert(function(*arrays), (self.batch_size,))
            return list(self._time_step_layout.flatten(time_step))

        if tf.executing_eagerly():
            outputs = [tf.constant(array) for array in run_on_host(*inputs)]
        else:
            outputs = tf.numpy_function(run_on_host, inputs, [spec.dtype for spec in specs])
            for output, spec in zip(outputs, specs, strict=True):
                output.set_shape([self.batch_size, *spec.shape])
        return self._time_step_layout.pack(outputs)
