"""Detects XLA programs that use an int32 variable.

TensorFlow places int32 variables in host memory, and an XLA program can access only the variables
of its own device. Such a program runs on a CPU and fails on a GPU.
"""

import contextlib
from collections.abc import Iterator, Sequence
from unittest import mock

import tensorflow as tf
from tensorflow.python.eager.polymorphic_function.concrete_function import ConcreteFunction
from tensorflow.python.ops.resource_variable_ops import get_eager_safe_handle_data


@contextlib.contextmanager
def record_xla_calls() -> Iterator[list[list[tf.DType]]]:
    """Yields a list that gains the variable dtypes of each `jit_compile=True` call in the block.

    It includes captured variables and arguments, and calls traced into another `tf.function`.
    That enclosing function must be traced inside the block.
    """
    calls: list[list[tf.DType]] = []
    call_flat = ConcreteFunction._call_flat

    def record_call(
        function: ConcreteFunction,
        tensor_inputs: Sequence[tf.Tensor],
        captured_inputs: Sequence[tf.Tensor],
    ) -> object:
        must_compile = function._attrs.get("_XlaMustCompile", False)
        if getattr(must_compile, "b", must_compile):
            inputs = [*tensor_inputs, *captured_inputs]
            calls.append([_get_variable_dtype(x) for x in inputs if x.dtype == tf.resource])
        return call_flat(function, tensor_inputs, captured_inputs)

    with mock.patch.object(ConcreteFunction, "_call_flat", record_call):
        yield calls


@contextlib.contextmanager
def assert_no_int32_variables_in_xla() -> Iterator[None]:
    """Fails if an XLA program in the block uses an int32 variable, or if the block calls none."""
    with record_xla_calls() as calls:
        yield
    assert calls, "The block called no XLA program."
    int32_count = sum(dtypes.count(tf.int32) for dtypes in calls)
    assert not int32_count, f"XLA programs received {int32_count} int32 variables."


def _get_variable_dtype(handle: tf.Tensor) -> tf.DType:
    """`tf.resource` for a handle of another resource, such as a lookup table."""
    entries = getattr(get_eager_safe_handle_data(handle), "shape_and_type", ())
    return tf.as_dtype(entries[0].dtype) if entries else tf.resource
