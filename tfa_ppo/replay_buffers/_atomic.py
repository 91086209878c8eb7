"""Runs a function that accesses variables atomically with respect to other threads."""

from collections.abc import Callable, Hashable

import tensorflow as tf

from tfa_ppo._core import private_api, tracing


class AtomicFunction[Result]:
    """Wraps `function` so that it is atomic in eager mode, in a graph and under XLA.

    An XLA program holds the locks of all its variables while it runs, so compilation provides both
    atomicity and speed. A function that XLA cannot compile runs under `lock` instead.

    Args:
        function: Takes tensors by position and hashable static arguments by keyword. In eager mode,
            the static arguments must determine the shapes and dtypes of the tensors.
        device: The device of the variables. XLA can access only those of the device that it runs
            on.
        lock: The critical section to run in, or None to compile with XLA.
    """

    def __init__(
        self, function: Callable[..., Result], device: str, lock: tf.CriticalSection | None
    ) -> None:
        def run_locked(*tensors: tf.Tensor, **static_arguments: object) -> Result:
            if lock is None:
                return function(*tensors, **static_arguments)
            return lock.execute(
                lambda: function(*tensors, **static_arguments), exclusive_resource_access=False
            )

        self._function, self._device = function, device
        # Entering a device scope costs 10% of an add, so it is skipped if there is only one device.
        self._is_single_device = len(tf.config.list_logical_devices()) == 1
        self._traced = tracing.make_tf_function(run_locked, jit_compile=lock is None)
        self._concrete_functions: dict[
            Hashable, tuple[tf.types.experimental.ConcreteFunction, list]
        ] = {}

    def __call__(self, *tensors: tf.Tensor, **static_arguments: object) -> Result:
        is_eager = tf.executing_eagerly()
        if is_eager and self._is_single_device:
            return self._call_eagerly(tensors, static_arguments)
        with tf.device(self._device):
            if is_eager:
                return self._call_eagerly(tensors, static_arguments)
            function = self._function if private_api.is_in_xla_context() else self._traced
            return function(*tensors, **static_arguments)

    def _call_eagerly(
        self, tensors: tuple[tf.Tensor, ...], static_arguments: dict[str, object]
    ) -> Result:
        """Calls the concrete function for `static_arguments`, tracing it on first use."""
        key = tuple(static_arguments.items())
        if key not in self._concrete_functions:
            concrete = self._traced.get_concrete_function(*tensors, **static_arguments)
            self._concrete_functions[key] = concrete, concrete.captured_inputs
        concrete, captured_inputs = self._concrete_functions[key]
        return private_api.call_flat(concrete, tensors, captured_inputs)
