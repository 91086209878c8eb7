"""Traces a function of tensors once for each shape, and runs it on one device."""

import contextlib
from collections.abc import Callable, Hashable, Sequence

import tensorflow as tf
import tree

from tfa_ppo._core import private_api
from tfa_ppo._core.nests import Nest
from tfa_ppo._core.per_call_values import PerCallValues
from tfa_ppo._core.private_api.programs import rename_by_content_hash
from tfa_ppo._core.tracing import make_tf_function


class TraceCache:
    """Caches the traces of `function`, whose arguments are nests of tensors and `None`s.

    A flat, concrete function is called in a fraction of the time of a `tf.function`.

    Args:
        function: The function to trace.
        jit_compile: Whether XLA compiles the traces.
        device: The device of compiled traces. None uses the caller's device scope.
        has_variable_length: Whether one trace accepts any size of the second (time) axis.
        per_call_values: Evaluates the user's hyperparameter functions before each call.
    """

    def __init__(
        self,
        function: Callable[..., Nest],
        jit_compile: bool,
        device: str | None = None,
        has_variable_length: bool = False,
        per_call_values: PerCallValues | None = None,
    ) -> None:
        self._per_call_values = per_call_values
        self._has_variable_length = has_variable_length
        self._function = function
        self._jit_compile = jit_compile
        self._device = device if jit_compile else None
        self.traces: dict[Hashable, _Trace] = {}

    def __call__(self, *arguments: Nest, variant: Hashable = None) -> Nest:
        """Runs the function. `variant` is a cache key for Python state that it reads."""
        if tf.config.functions_run_eagerly():
            return self._function(*arguments)
        leaves_by_path = [
            (path, x) for path, x in tree.flatten_with_path(arguments) if x is not None
        ]
        tensors = [tensor for _, tensor in leaves_by_path]
        key = (
            variant,
            *(
                (path, self._get_trace_shape(tensor), tensor.dtype)
                for path, tensor in leaves_by_path
            ),
        )
        if key not in self.traces:
            self.traces[key] = _Trace(self._create_trace(arguments, tensors), self._device)
        if self._per_call_values is not None:
            self._per_call_values.assign_values()
        return self.traces[key](tensors)

    def _get_trace_shape(self, tensor: tf.Tensor) -> tuple[int | None, ...]:
        """Returns the shape of `tensor`, with None for the time axis if its length may vary."""
        shape = tuple(tensor.shape)
        return (
            (shape[0], None, *shape[2:]) if self._has_variable_length and len(shape) > 1 else shape
        )

    def _create_trace(
        self, arguments: Nest, tensors: Sequence[tf.Tensor]
    ) -> tf.types.experimental.ConcreteFunction:
        """Traces the function to take `tensors`, the leaves of `arguments` that are not None.

        A compiled trace is named by its content, so that equal traces share one XLA program.
        """

        def call_function(*leaves: tf.Tensor) -> Nest:
            if self._per_call_values is not None:
                self._per_call_values.attach_to_graph()
            remaining = iter(leaves)
            traced_arguments = tree.map_structure(
                lambda x: x if x is None else next(remaining), arguments
            )
            return self._function(*traced_arguments)

        specs = [tf.TensorSpec(self._get_trace_shape(tensor), tensor.dtype) for tensor in tensors]
        traced = make_tf_function(call_function, self._jit_compile).get_concrete_function(*specs)
        if self._jit_compile:
            rename_by_content_hash(traced, widen_int32_variables=bool(self._device))
        return traced


class _Trace:
    """A concrete function, and a copy on `device` of each variable that XLA cannot access.

    XLA accesses only the variables of its own device. A step counter is often on another, and an
    int32 variable is always in host memory, so its copy is int64.
    """

    def __init__(self, function: tf.types.experimental.ConcreteFunction, device: str | None):
        self.function = function
        self._device = device
        variables = function.variables if device else []
        inaccessible = [v for v in variables if v.device != device or v.dtype == tf.int32]
        with tf.init_scope(), on_device(device):
            self._copies = [
                (v, tf.Variable(_read_widened(v), trainable=False)) for v in inaccessible
            ]
            handles = {id(original.handle): copy.handle for original, copy in self._copies}
        # Without a device, captures are read at each call: an all-reduce needs a new key.
        self._captured = None
        if device:
            self._captured = [
                handles.get(id(handle), handle) for handle in function.captured_inputs
            ]

    def __call__(self, tensors: Sequence[tf.Tensor]) -> Nest:
        """Calls the function with the variables' copies, and writes back the values it changed."""
        initial_values = [_read_widened(original) for original, _ in self._copies]
        with on_device(self._device):
            for (_, copy), value in zip(self._copies, initial_values, strict=True):
                copy.assign(value)
            result = private_api.call_flat(self.function, tensors, self._captured)
        for (original, copy), value in zip(self._copies, initial_values, strict=True):
            # A variable that was only read keeps what another thread has assigned meanwhile.
            updated = tf.cast(copy.read_value(), original.dtype)
            original.assign(tf.where(tf.equal(copy, value), original, updated))
        return result


def _read_widened(variable: tf.Variable) -> tf.Tensor:
    """Returns the value of `variable`, with int32 cast to int64."""
    value = variable.read_value()
    return tf.cast(value, tf.int64) if value.dtype == tf.int32 else value


def on_device(device: str | None) -> contextlib.AbstractContextManager[object]:
    """Returns `tf.device(device)`, or for None a context that keeps the caller's device."""
    return tf.device(device) if device else contextlib.nullcontext()
