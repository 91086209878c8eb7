"""Evaluates a user's hyperparameter functions for each call of a traced update.

A trace would store the first result of `lambda: schedule["learning_rate"]` as a constant. Inside
an update, `evaluate` reads a variable instead, which is assigned before each call.
"""

import weakref
from collections.abc import Callable, Sequence

import numpy as np
import tensorflow as tf

from tfa_ppo._core import private_api, tracing
from tfa_ppo.errors import UserError

type _Scalar = float | tf.Tensor | tf.Variable
type _Function = Callable[[], _Scalar]

_VALUES_BY_GRAPH: weakref.WeakKeyDictionary[tf.Graph, weakref.ref[PerCallValues]]
_VALUES_BY_GRAPH = weakref.WeakKeyDictionary()


def evaluate(function: _Function, step_variables: Sequence[tf.Variable] = ()) -> _Scalar:
    """Returns the scalar `function()`, or inside an update its result for the current call.

    Args:
        function: Takes no arguments.
        step_variables: Variables that change with each gradient step. A function that reads one
            is traced, so that it is evaluated for each step.
    """
    # This package's functions read only variables, so tracing them loses nothing.
    graph = None if tracing.is_library_code(function) else tf.compat.v1.get_default_graph()
    while graph is not None and not tf.executing_eagerly():
        if (reference := _VALUES_BY_GRAPH.get(graph)) and (values := reference()):
            return values.read_value(function, step_variables)
        graph = getattr(graph, "outer_graph", None)
    return function()


class PerCallValues:
    """The functions that the traces of one update passed to `evaluate`.

    Args:
        device: The device of their variables; None for the default.
    """

    def __init__(self, device: str | None) -> None:
        self._device = device
        self._variables: dict[int, tuple[_Function, tf.Variable]] = {}
        self._traces: dict[int, tuple[_Function, _Function]] = {}

    def attach_to_graph(self) -> None:
        """Makes `evaluate` use this object in the graph being traced, and in its subgraphs."""
        _VALUES_BY_GRAPH[tf.compat.v1.get_default_graph()] = weakref.ref(self)

    def read_value(self, function: _Function, step_variables: Sequence[tf.Variable]) -> _Scalar:
        """Returns the value of a variable that holds `function()`, creating it on first use.

        If `function` reads one of `step_variables`, it is called in the current trace instead.
        """
        key = id(function)
        if key not in self._variables and key not in self._traces:
            with tf.init_scope(), private_api.suspend_strategy(), tf.device(self._device):
                if trace := _trace_if_reading(function, step_variables):
                    self._traces[key] = function, trace
                else:
                    self._variables[key] = function, tf.Variable(0.0, trainable=False)
        return function() if key in self._traces else self._variables[key][1].read_value()

    def assign_values(self) -> None:
        """Assigns each function's current result to its variable, eagerly or in a trace.

        In eager mode, it raises `UserError` if a traced function's result differs from its trace's.
        """
        for function, variable in self._variables.values():
            variable.assign(tf.cast(function(), tf.float32), read_value=False)
        for function, trace in self._traces.values() if tf.executing_eagerly() else ():
            actual, traced = float(function()), float(trace())
            if not np.isclose(actual, traced, rtol=1e-4, atol=0):
                raise UserError(
                    f"An optimizer's function or schedule returns {actual:g}, but its trace "
                    f"returns {traced:g}. It is traced because it reads optimizer.iterations; "
                    "store its other inputs in a tf.Variable."
                )


def _trace_if_reading(function: _Function, variables: Sequence[tf.Variable]) -> _Function | None:
    """Returns the trace of `function`, or None unless it is traceable and reads `variables`."""
    if not variables:
        return None
    try:
        trace = tracing.make_tf_function(lambda: function()).get_concrete_function()
    except AttributeError, NotImplementedError, TypeError, ValueError:
        return None
    return trace if set(map(id, trace.variables)) & set(map(id, variables)) else None
