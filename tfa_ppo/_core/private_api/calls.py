"""Reduces the overhead of repeated eager `tf.function` calls and of variable reads.

An off-policy loop calls two small graphs for each step. Matching the arguments to a trace, and
scheduling small ops across threads, then take longer than the ops themselves.
"""

from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple, cast

import numpy as np
import tensorflow as tf
from tensorflow.python.distribute import distribute_lib
from tensorflow.python.eager import context, execute, record
from tensorflow.python.eager.polymorphic_function import (
    atomic_function,
    function_type_utils,
    polymorphic_function,
)
from tensorflow.python.framework.ops import EagerTensor

from tfa_ppo._core.nests import Nest

type _Trace = tf.types.experimental.ConcreteFunction

_MAX_SIGNATURE_COUNT = 64
_SINGLE_THREADED_EXECUTOR = "SINGLE_THREADED_EXECUTOR"
_MAX_PRODUCT_SIZE = 8192  # Output elements. Larger products benefit from inter-op parallelism.
# Stateful ops, besides variable ops, whose kernels have no state and wait for no other thread.
_ALLOWED_STATEFUL_OPS = {"Assert", "PyFunc", "While", "StatefulPartitionedCall"}


def enable_fast_path[Function: Callable[..., object]](function: Function) -> Function:
    """Adds a fast path for repeated argument signatures to a `tf.function`, and returns it."""
    if type(function) is polymorphic_function.Function:
        function.__class__ = _FastPathFunction
    return function


def is_plain_eager() -> bool:
    """Whether execution is eager, with no trace, tape, strategy or `run_functions_eagerly`."""
    return (
        context.executing_eagerly()
        and not tf.config.functions_run_eagerly()
        and not record.could_possibly_record()
        and not distribute_lib.has_strategy()
    )


class VariableHandle(NamedTuple):
    """The resource tensor and dtype of a variable."""

    resource: tf.Tensor
    dtype: tf.DType

    def read(self) -> tf.Tensor:
        """Returns the variable's current value."""
        return tf.raw_ops.ReadVariableOp(resource=self.resource, dtype=self.dtype)


class VariableReader:
    """Reads the values of several variables, in one op if they share a device."""

    def __init__(self, handles: Sequence[VariableHandle]) -> None:
        self._handles = handles
        self._resources = [handle.resource for handle in handles]
        self._is_single_device = len({resource.device for resource in self._resources}) == 1
        dtypes = [handle.dtype.as_datatype_enum for handle in handles]
        self._attributes = ("N", len(handles), "dtypes", dtypes)

    def __call__(self) -> list[np.ndarray]:
        return [value.numpy() for value in self._read_tensors()]

    def read_views(self) -> list[np.ndarray]:
        """Returns the values without a copy, where the device allows. Do not write to them.

        TensorFlow never updates a buffer that is referenced. So a variable is unchanged if its
        view shares memory with an earlier one.
        """
        return [value._numpy() for value in self._read_tensors()]

    def _read_tensors(self) -> list[EagerTensor]:
        if not self._is_single_device:
            return [handle.read() for handle in self._handles]
        count, runtime = len(self._resources), context.context()
        return execute.execute(
            "_ReadVariablesOp", count, self._resources, self._attributes, runtime
        )


def execute_op(op: tf.Operation, inputs: Sequence[tf.Tensor]) -> list[tf.Tensor]:
    """Runs a graph's `op` eagerly on `inputs`. `tf.raw_ops` renames some inputs and attributes."""
    attributes = [item for attr in op.op_def.attr for item in (attr.name, op.get_attr(attr.name))]
    return execute.execute(op.type, len(op.outputs), inputs, tuple(attributes), context.context())


class _UnsupportedArgumentError(Exception):
    """An argument is not a tensor, a Python constant or a built-in nest of those."""


class _FastPathFunction(polymorphic_function.Function):
    """A `tf.function` that skips dispatch for a signature that it has already been called with.

    The first call with each signature uses TensorFlow's dispatch, which traces and validates.
    """

    def __call__(self, *args: object, **kwargs: object) -> Nest:
        if not is_plain_eager():
            return super().__call__(*args, **kwargs)
        tensors: list[tf.Tensor] = []
        options = context.context().function_call_options
        try:
            signature = _compute_signature((args, kwargs), tensors)
        except _UnsupportedArgumentError:
            return super().__call__(*args, **kwargs)
        key = (signature, options.executor_type, options.config_proto_serialized)
        fast_paths = self.__dict__.setdefault("_fast_paths", {})
        if fast_path := fast_paths.get(key):
            # Counts the call, or TensorFlow would warn about frequent retracing.
            polymorphic_function._frequent_tracing_detector_manager.called_without_tracing(
                self._key_for_call_stats
            )
            return fast_path(tensors)
        result = super().__call__(*args, **kwargs)
        if key not in fast_paths and len(fast_paths) < _MAX_SIGNATURE_COUNT:
            fast_paths[key] = self._make_fast_path(args, kwargs)
        return result

    def __getstate__(self) -> dict[str, object]:
        return {
            name: value for name, value in super().__getstate__().items() if name != "_fast_paths"
        }

    def _make_fast_path(
        self, args: tuple[object, ...], kwargs: dict[str, object]
    ) -> _FastPath | None:
        """Returns the fast path for the signature of these arguments, or None if unsupported."""
        if self._jit_compile or self.input_signature:
            return None  # XLA traces in a separate context, and a signature converts arguments.
        # Copies each tensor to a distinct object, so that its `id` identifies its input index.
        args, kwargs = tf.nest.map_structure(
            lambda leaf: tf.identity(leaf) if type(leaf) is EagerTensor else leaf, (args, kwargs)
        )
        tensors: list[tf.Tensor] = []
        _compute_signature((args, kwargs), tensors)
        indices = {id(tensor): index for index, tensor in enumerate(tensors)}
        trace = self._get_concrete_function_garbage_collected(*args, **kwargs)
        arguments = function_type_utils.canonicalize_function_inputs(
            args, kwargs, self._function_type, self._default_values, self._is_pure
        )
        bound = trace.function_type.bind(*arguments.args, **arguments.kwargs)
        input_indices = [
            indices.get(id(tensor)) for tensor in trace.function_type.unpack_inputs(bound)
        ]
        has_handles = any(output.dtype in (tf.resource, tf.variant) for output in trace.outputs)
        has_deferred_captures = any(map(callable, trace._captured_inputs))
        if None in input_indices or has_handles or has_deferred_captures:
            return None
        return _FastPath(trace, cast(list[int], input_indices))


class _FastPath:
    """Executes a trace directly on flattened tensors.

    Args:
        trace: The concrete function.
        input_indices: For each input of `trace`, its index in the list that `__call__` receives.
    """

    def __init__(self, trace: _Trace, input_indices: list[int]) -> None:
        self._trace, self._input_indices = trace, input_indices
        self._function = trace._inference_function
        self._captured = trace.captured_inputs
        self._output_count = len(self._function.function_type.flat_outputs)
        options = context.context().function_call_options
        executor, config = options.executor_type or "", options.config_proto_serialized
        if not executor and supports_single_threaded_executor(trace.graph):
            settings = tf.compat.v1.ConfigProto.FromString(config)
            settings.experimental.executor_type = executor = _SINGLE_THREADED_EXECUTOR
            config = settings.SerializeToString()
        self._attributes = ("executor_type", executor, "config_proto", config)

    def __call__(self, tensors: list[tf.Tensor]) -> Nest:
        function, runtime = self._function, context.context()
        inputs = [tensors[index] for index in self._input_indices] + self._captured
        with atomic_function.InterpolateRuntimeError(function):
            outputs = execute.execute(
                function.name, self._output_count, inputs, self._attributes, runtime
            )
        return function.function_type.pack_output(outputs)


def _compute_signature(value: Nest, tensors: list[tf.Tensor]) -> tuple[object, ...]:
    """Returns the cache key that selects the trace for `value`, and fills the list `tensors`."""
    value_type = type(value)
    if value_type is EagerTensor and value.dtype not in (tf.resource, tf.variant):
        tensors.append(value)
        return value._shape_tuple(), value._datatype_enum()
    if value is None or value_type in (bool, int, str):
        return value_type, value
    if value_type is list or isinstance(value, tuple):
        return value_type, *[_compute_signature(child, tensors) for child in value]
    if isinstance(value, dict) and value_type.__module__ in ("builtins", "collections"):
        return value_type, *[
            (name, _compute_signature(child, tensors)) for name, child in value.items()
        ]
    raise _UnsupportedArgumentError


def supports_single_threaded_executor(graph: tf.Graph) -> bool:
    """Whether `graph` is small, and gives the same results on the single-threaded executor.

    That executor creates new kernels, so none may have state, as a random op's does. It also
    occupies one of TensorFlow's threads, so no op may wait for another thread, as an iterator or a
    conditional does.
    """
    if len(tf.config.list_logical_devices()) > 1:
        return False
    for op in _iterate_non_xla_ops(graph):
        is_variable_op = "Variable" in op.type or op.type.startswith("Resource")
        if op._is_stateful and not is_variable_op and op.type not in _ALLOWED_STATEFUL_OPS:
            return False
        if op.type.endswith(("If", "Case", "Call")) and not _is_xla_call(op):
            return False
        if any(word in op.type for word in ("MatMul", "Conv", "Einsum")):
            size = op.outputs[0].shape.num_elements()
            if size is None or size > _MAX_PRODUCT_SIZE:
                return False
    return True


def _iterate_non_xla_ops(graph: tf.Graph) -> Iterator[tf.Operation]:
    """Yields the ops of `graph` and of its while loops, without entering function calls."""
    for op in graph.get_operations():
        yield op
        if op.type.endswith("While"):
            for attribute_name in ("cond", "body"):
                yield from _iterate_non_xla_ops(
                    graph._get_function(op.get_attr(attribute_name).name).graph
                )


def _is_xla_call(op: tf.Operation) -> bool:
    """Whether `op` calls a function that has `jit_compile=True`."""
    attributes = op.node_def.attr
    return "_XlaMustCompile" in attributes and attributes["_XlaMustCompile"].b
