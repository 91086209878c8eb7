"""Gradient clipping, summaries and function wrappers for custom training steps."""

import functools
import inspect
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import numpy as np
import tensorflow as tf

from tfa_ppo._core.nests import Nest, ValueNest
from tfa_ppo.errors import UserError

__all__ = [
    "Future",
    "add_gradients_summaries",
    "add_variables_summaries",
    "clip_gradient_norms",
    "clip_gradient_norms_fn",
    "dataset_iterator",
    "future_in_eager_mode",
    "get_next",
    "has_self_cls_arg",
    "is_unbound",
    "np_function",
]

_GradientsAndVariables = Iterable[tuple[tf.Tensor | tf.IndexedSlices | None, tf.Variable]]


def clip_gradient_norms(
    gradients_to_variables: _GradientsAndVariables, max_norm: float
) -> _GradientsAndVariables:
    """Clips the L2 norm of each gradient, separately, to `max_norm`."""
    return [
        (None if gradient is None else tf.clip_by_norm(gradient, max_norm), variable)
        for gradient, variable in gradients_to_variables
    ]


def clip_gradient_norms_fn(
    max_norm: float,
) -> Callable[[_GradientsAndVariables], _GradientsAndVariables]:
    """Returns `clip_gradient_norms` with `max_norm` bound."""
    return functools.partial(clip_gradient_norms, max_norm=max_norm)


def add_variables_summaries(
    grads_and_vars: _GradientsAndVariables, step: tf.Variable | tf.Tensor | int
) -> None:
    """Writes a histogram and the norm of each variable."""
    with tf.name_scope("summarize_vars"):
        for _, variable in grads_and_vars:
            _write_histogram_and_norm(variable, "value", tf.convert_to_tensor(variable), step)


def add_gradients_summaries(
    grads_and_vars: _GradientsAndVariables, step: tf.Variable | tf.Tensor | int
) -> None:
    """Writes a histogram and the norm of each gradient that is not None."""
    with tf.name_scope("summarize_grads"):
        for gradient, variable in grads_and_vars:
            if gradient is not None:
                _write_histogram_and_norm(
                    variable, "gradient", getattr(gradient, "values", gradient), step
                )


def _write_histogram_and_norm(
    variable: tf.Variable, tag_suffix: str, values: tf.Tensor, step: tf.Variable | tf.Tensor | int
) -> None:
    name = getattr(variable, "path", variable.name).replace(":", "_")  # Keras 3 names repeat.
    tf.summary.histogram(f"{name}_{tag_suffix}", values, tf.cast(step, tf.int64))
    tf.summary.scalar(f"{name}_{tag_suffix}_norm", tf.norm(values), tf.cast(step, tf.int64))


def has_self_cls_arg(func_or_method: Callable[..., object]) -> bool:
    """Whether this is a method, or a function whose first argument is `self` or `cls`."""
    if isinstance(func_or_method, staticmethod):
        return False
    if inspect.ismethod(func_or_method) or isinstance(func_or_method, classmethod):
        return True
    return next(iter(inspect.signature(func_or_method).parameters), None) in ("self", "cls")


def is_unbound(method: Callable[..., object]) -> bool:
    """Whether `method` has no `__self__`, as is true of a plain function."""
    return getattr(method, "__self__", None) is None


class Future:
    """A deferred call. Arguments passed to `__call__` override those of the constructor."""

    def __init__(self, func_or_method: Callable[..., Any], *args: object, **kwargs: object) -> None:
        if has_self_cls_arg(func_or_method) and is_unbound(func_or_method):
            if not args:
                raise UserError(f"{func_or_method.__name__} is unbound; pass its object first.")
            func_or_method, args = functools.partial(func_or_method, args[0]), args[1:]
        self._function, self._args, self._kwargs = func_or_method, args, kwargs

    def __call__(self, *args: object, **kwargs: object) -> Any:
        """Calls the function. `args` replace all stored ones, and `kwargs` override by name."""
        names = list(inspect.signature(self._function).parameters)
        args = args or self._args
        stored_kwargs = {
            name: value for name, value in self._kwargs.items() if name not in names[: len(args)]
        }
        positional = [kwargs.pop(name, value) for name, value in zip(names, args, strict=False)]
        return self._function(*positional, *args[len(positional) :], **{**stored_kwargs, **kwargs})


def future_in_eager_mode(func_or_method: Callable[..., object]) -> Callable[..., Any]:
    """Decorates a function to return a `Future` in eager mode, and its result in a graph."""
    if not callable(func_or_method):
        raise TypeError(f"{func_or_method!r} is not callable.")

    @functools.wraps(func_or_method)
    def wrapper(*args: object, **kwargs: object) -> Any:
        future = Future(func_or_method, *args, **kwargs)
        return future if tf.executing_eagerly() else future()

    return wrapper


def np_function(
    func: Callable[..., Nest] | None = None,
    output_dtypes: Nest | Callable[..., Nest] = None,
) -> Callable[..., Any]:
    """Decorates a function of NumPy arrays to take and return tensors, eagerly or in a graph.

    Args:
      func: The function. If None, a decorator is returned.
      output_dtypes: A nest of dtypes, or a function from the input dtypes to one. If None, a graph
        infers them by calling `func` on arrays of ones.
    """
    if func is None:
        return functools.partial(np_function, output_dtypes=output_dtypes)

    @functools.wraps(func)
    def wrapper(*args: object, **kwargs: object) -> Nest:
        tensors = [tf.convert_to_tensor(arg) for arg in args]
        if tf.executing_eagerly():
            result = func(*(tensor.numpy() for tensor in tensors), **kwargs)
            return tf.nest.map_structure(lambda x: x if x is None else tf.constant(x), result)
        dtypes = output_dtypes
        if dtypes is None:
            shapes = ([size or 1 for size in tensor.shape] for tensor in tensors)
            ones = map(np.ones, shapes, (tensor.dtype.as_numpy_dtype for tensor in tensors))
            dtypes = tf.nest.map_structure(lambda x: np.asarray(x).dtype, func(*ones, **kwargs))
        elif inspect.isroutine(dtypes):
            dtypes = dtypes(*(tensor.dtype for tensor in tensors))

        flat_dtypes = [tf.as_dtype(dtype) for dtype in tf.nest.flatten(dtypes)]

        def call_with_arrays(*arrays: np.ndarray) -> list[np.ndarray]:
            pairs = zip(tf.nest.flatten(func(*arrays, **kwargs)), flat_dtypes, strict=True)
            return [np.array(x, dtype.as_numpy_dtype) for x, dtype in pairs]

        results = tf.numpy_function(call_with_arrays, tensors, flat_dtypes)
        return tf.nest.pack_sequence_as(dtypes, tf.nest.flatten(results))

    return wrapper


def dataset_iterator(dataset: tf.data.Dataset) -> Iterator[Nest]:
    return iter(dataset)


def get_next(iterator: Iterator[ValueNest]) -> Nest:
    return next(iterator)
