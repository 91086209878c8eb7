"""Every private member of TensorFlow and Keras that this package uses.

No module outside this one and its submodules may reference one. Each has a test in
tests/core/test_private_*.py, whose failure message names the feature that an upgrade broke.
"""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from logging import LogRecord
from typing import Any

import tensorflow as tf
from absl import logging
from tensorflow.core.function.polymorphism import function_type
from tensorflow.python.distribute import (
    collective_all_reduce_strategy,
    cross_device_utils,
    distribute_lib,
)
from tensorflow.python.eager import context
from tensorflow.python.framework.tensor_spec import BoundedTensorSpec as BoundedTensorSpec
from tensorflow.python.ops import summary_ops_v2
from tensorflow.python.saved_model import nested_structure_coder, save_context

Trackable = tf.__internal__.tracking.Trackable
AutoTrackable = tf.__internal__.tracking.AutoTrackable
encode_structure = nested_structure_coder.encode_structure
decode_structure = nested_structure_coder.decode_proto
in_save_context = save_context.in_save_context

# The attributes in which Keras 3 and Keras 2 layers track their sublayers and variables.
LAYER_REGISTRIES = (
    "_layers",
    "_self_tracked_trackables",
    "_trainable_variables",
    "_non_trainable_variables",
    "_trainable_weights",
    "_non_trainable_weights",
    "_seed_generators",
)
# The attributes that `Model.compile` and `Model.fit` add, which are not part of the network.
FIT_ATTRIBUTES = frozenset(
    ("optimizer", "_steps_per_execution", "_train_counter", "_test_counter", "_predict_counter")
)
# The prefix of the attributes that `tf.Module` uses for dependency tracking.
TRACKING_PREFIX = "_self_"


def call_flat(
    concrete: tf.types.experimental.ConcreteFunction,
    tensors: Sequence[tf.Tensor],
    captured: Sequence[tf.Tensor] | None = None,
) -> Any:
    """Calls a concrete function without argument validation, which can be slower than the call.

    Args:
        concrete: The function to call.
        tensors: Its flattened inputs, which must match its signature.
        captured: Replaces `concrete.captured_inputs`, which is slow to read.
    """
    captured = concrete.captured_inputs if captured is None else captured
    return concrete._call_flat(list(tensors), captured)


def list_concrete_functions(
    function: Callable[..., object],
) -> list[tf.types.experimental.ConcreteFunction]:
    """Returns every trace of a `tf.function`, or `[function]` for a concrete function."""
    return getattr(function, "_list_all_concrete_functions_for_serialization", lambda: [function])()


@contextlib.contextmanager
def suppress_input_name_warnings() -> Iterator[None]:
    """Suppresses TensorFlow's warning about non-identifier input names such as `0/step_type`."""

    def should_log(record: LogRecord) -> bool:
        return record.pathname != function_type.sanitize_arg_name.__code__.co_filename

    logging.get_absl_logger().addFilter(should_log)
    try:
        yield
    finally:
        logging.get_absl_logger().removeFilter(should_log)


def get_unconverted_ops(error: Exception) -> list[str]:
    """Returns the names of the unsupported ops that a LiteRT converter `error` reports."""
    names = (op_error.operator.name for op_error in getattr(error, "errors", ()))
    return [name.removeprefix("tf.") for name in names if name.startswith("tf.")]


def get_summary_writer() -> tf.summary.SummaryWriter | None:
    """Returns the current default writer of `tf.summary`, or None."""
    return summary_ops_v2._summary_state.writer


def is_in_xla_context() -> bool:
    """Whether the caller is being traced for XLA."""
    return not tf.executing_eagerly() and tf.__internal__.get_enclosing_xla_context() is not None


def convert_with_autograph[Result](function: Callable[..., Result]) -> Callable[..., Result]:
    """Returns `function` converted by AutoGraph, even inside a trace that disabled AutoGraph."""
    autograph = tf.__internal__.autograph
    status = autograph.control_status_ctx()
    return autograph.tf_convert(function, type(status)(type(status.status).ENABLED))


def get_keras_logits(tensor: tf.Tensor) -> tf.Tensor | None:
    """Returns the logits of a Keras softmax or sigmoid output, or None for other tensors."""
    return getattr(tensor, "_keras_logits", None)


def is_keras_2_graph(layer: object) -> bool:
    """Whether `layer` is a Keras 2 functional model, built from `Input`s."""
    return getattr(layer, "_is_graph_network", False)


def get_keras_2_regularizers(layer: object) -> Sequence[Callable[[], tf.Tensor | None]]:
    """Returns the weight regularizers of a Keras 2 layer, excluding those of its sublayers."""
    return getattr(layer, "_callable_losses", ())


def build_legacy_optimizer(optimizer: Any, weights: list[tf.Variable]) -> None:
    """Creates the slot variables for `weights` in a `tf.compat.v1` or any Keras 2 `optimizer`."""
    if isinstance(optimizer, tf.compat.v1.train.Optimizer):
        optimizer._create_slots(weights)
    elif hasattr(optimizer, "_create_all_weights"):
        optimizer._create_all_weights(weights)
    elif not getattr(optimizer, "_built", False):
        optimizer.build(weights)


def get_v1_learning_rate(optimizer: object) -> Any:
    """Returns the learning rate argument of a `tf.compat.v1` optimizer, or None."""
    return getattr(optimizer, "_lr", getattr(optimizer, "_learning_rate", None))


def share_storage(wrapper: Any, variable: tf.Variable) -> None:
    """Makes the Keras 3 variable `wrapper` read and write `variable`."""
    wrapper._value = variable


def track_raw_weights(optimizer: Any) -> None:
    """Makes a built Keras 3 optimizer track its weights as `tf.Variable`s, not Keras variables.

    That list is part of a TensorFlow checkpoint, and stored checkpoints have raw variables in it.
    """
    weights = optimizer._trainable_variables
    optimizer._trainable_variables = [weight.value for weight in weights]


def is_runtime_initialized() -> bool:
    """Whether TensorFlow has run an op, after which its devices and threads are fixed."""
    return context.context()._context_handle is not None


@contextlib.contextmanager
def suspend_strategy() -> Iterator[None]:
    """Runs the `with` body as if no `tf.distribute` scope had been entered."""
    graph = tf.compat.v1.get_default_graph()
    creators, graph._variable_creator_stack = graph._variable_creator_stack, []
    distribute_lib._push_per_thread_mode(distribute_lib._get_default_replica_mode())
    try:
        yield
    finally:
        distribute_lib._pop_per_thread_mode()
        graph._variable_creator_stack = creators


def prepare_collectives() -> None:
    """Configures collectives for a cluster with its own health checks. Call before the strategy."""
    # Disables both of TensorFlow's peer monitors. The coordination service blocks in the
    # constructor and ignores signals, and the health check has fixed delays of about a minute.
    context.context().configure_coordination_service(service_type="")
    collective_all_reduce_strategy.CollectiveAllReduceExtended._enable_check_health = False
    # TensorFlow never frees the instance key of an all-reduce. With this setting a traced
    # all-reduce reuses its key, so every worker must trace the same all-reduces in the same order.
    cross_device_utils.CollectiveReplicaLauncher._prefer_unique_instance_key = False


def check_peer_health(task: str, timeout_in_ms: int) -> None:
    """Raises a `tf.errors.OpError` unless the worker `task` responds within `timeout_in_ms`."""
    context.context().check_collective_ops_peer_health(task, timeout_in_ms=timeout_in_ms)


def abort_collectives(message: str) -> None:
    """Makes every pending and future collective op raise an `AbortedError` with `message`."""
    context.context().abort_collective_ops(tf.errors.ABORTED, message)
