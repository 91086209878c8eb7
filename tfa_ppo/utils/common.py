"""The functions of TF-Agents' `utils.common` that training scripts and custom networks use."""

import contextlib
import functools
import os
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import Any

import numpy as np
import tensorflow as tf
import tree
from tensorflow.core.protobuf import struct_pb2

from tfa_ppo._core.nests import Nest, ValueNest
from tfa_ppo._core.private_api.calls import enable_fast_path
from tfa_ppo._core.reductions import sum_per_row
from tfa_ppo._core.replica_context import run_once_across_replicas
from tfa_ppo._core.spec_checks import BoundedSpec, SpecNest
from tfa_ppo._storage.atomic_files import write_atomically
from tfa_ppo.errors import UserError
from tfa_ppo.specs import tensor_spec
from tfa_ppo.utils._checkpointer import Checkpointer as Checkpointer
from tfa_ppo.utils._losses import AggregatedLosses as AggregatedLosses
from tfa_ppo.utils._losses import aggregate_losses as aggregate_losses
from tfa_ppo.utils._losses import generate_tensor_summaries as generate_tensor_summaries
from tfa_ppo.utils._losses import get_episode_mask as get_episode_mask
from tfa_ppo.utils._losses import index_with_actions as index_with_actions
from tfa_ppo.utils._losses import summarize_scalar_dict as summarize_scalar_dict
from tfa_ppo.utils._losses import summarize_tensor_dict as summarize_tensor_dict
from tfa_ppo.utils._noise import OUProcess as OUProcess
from tfa_ppo.utils._noise import ornstein_uhlenbeck_process as ornstein_uhlenbeck_process
from tfa_ppo.utils._sequences import compute_returns as compute_returns
from tfa_ppo.utils._sequences import discounted_future_sum as discounted_future_sum
from tfa_ppo.utils._sequences import discounted_future_sum_masked as discounted_future_sum_masked
from tfa_ppo.utils._sequences import get_contiguous_sub_episodes as get_contiguous_sub_episodes
from tfa_ppo.utils._sequences import shift_values as shift_values
from tfa_ppo.utils._targets import check_matching_networks as check_matching_networks
from tfa_ppo.utils._targets import check_no_shared_variables as check_no_shared_variables
from tfa_ppo.utils._targets import deduped_network_variables as deduped_network_variables
from tfa_ppo.utils._targets import extract_shared_variables as extract_shared_variables
from tfa_ppo.utils._targets import (
    maybe_copy_target_network_with_checks as maybe_copy_target_network_with_checks,
)

__all__ = [
    "AggregatedLosses",
    "Checkpointer",
    "EagerPeriodically",
    "OUProcess",
    "Periodically",
    "aggregate_losses",
    "assert_members_are_not_overridden",
    "check_matching_networks",
    "check_no_shared_variables",
    "check_tf1_allowed",
    "compute_returns",
    "convert_q_logits_to_values",
    "create_variable",
    "deduped_network_variables",
    "discounted_future_sum",
    "discounted_future_sum_masked",
    "element_wise_huber_loss",
    "element_wise_squared_loss",
    "entropy",
    "extract_shared_variables",
    "function",
    "function_in_tf1",
    "generate_tensor_summaries",
    "get_contiguous_sub_episodes",
    "get_episode_mask",
    "has_eager_been_enabled",
    "in_legacy_tf1",
    "index_with_actions",
    "join_scope",
    "load_spec",
    "log_probability",
    "maybe_copy_target_network_with_checks",
    "ornstein_uhlenbeck_process",
    "periodically",
    "replicate",
    "resource_variables_enabled",
    "safe_has_state",
    "save_spec",
    "scale_to_spec",
    "set_default_tf_function_parameters",
    "shift_values",
    "soft_device_placement",
    "soft_variables_update",
    "spec_means_and_magnitudes",
    "summarize_scalar_dict",
    "summarize_tensor_dict",
    "transpose_batch_time",
]


def function(*args: object, **kwargs: object) -> Any:
    """Wraps `tf.function`, with the defaults `autograph=False` and `reduce_retracing=True`."""
    function_or_decorator = tf.function(
        *args, **{"autograph": False, "reduce_retracing": True, **kwargs}
    )
    if isinstance(function_or_decorator, tf.types.experimental.PolymorphicFunction):
        return enable_fast_path(function_or_decorator)
    return lambda decorated: enable_fast_path(function_or_decorator(decorated))


def function_in_tf1(*args: object, **kwargs: object) -> Callable[[Any], Any]:
    """Returns the identity decorator, as TF-Agents does on TensorFlow 2."""
    return lambda decorated: decorated


def set_default_tf_function_parameters(*args: object, **kwargs: object) -> Callable[[Any], Any]:
    """Returns a decorator that applies `function(*args, **kwargs)` to calls inside a graph."""

    def decorate(python_function: Callable[..., object]) -> Callable[..., Any]:
        traced = function(python_function, *args, **kwargs)

        @functools.wraps(python_function)
        def wrapper(*call_args: object, **call_kwargs: object) -> Any:
            return (python_function if tf.executing_eagerly() else traced)(
                *call_args, **call_kwargs
            )

        return wrapper

    return decorate


def has_eager_been_enabled() -> bool:
    """Whether eager execution is enabled outside of any `tf.function`."""
    with tf.init_scope():
        return tf.executing_eagerly()


def in_legacy_tf1() -> bool:
    """Whether the program runs in TF1's graph mode, with eager execution disabled."""
    return not has_eager_been_enabled()


def resource_variables_enabled() -> bool:
    return tf.compat.v1.resource_variables_enabled()


def check_tf1_allowed() -> None:
    """Raises in TF1's graph mode, which this package does not support."""
    if in_legacy_tf1():
        raise UserError("TF1 graph mode is not supported; run eagerly, or in tf.function.")


def create_variable(
    name: str,
    initial_value: float | tf.Tensor = 0,
    shape: Sequence[int] | None = (),
    dtype: tf.DType = tf.int64,
    use_local_variable: bool = False,
    trainable: bool = False,
    initializer: Callable[[Any, tf.DType], Any] | None = None,
    unique_name: bool = True,
) -> tf.Variable:
    """Creates a variable, by default an int64 counter.

    Args:
      name: The name of the variable.
      initial_value: The initial value, or the fill value if `shape` is not empty.
      shape: The shape to fill; empty or None for the shape of `initial_value`.
      dtype: The dtype of the variable.
      use_local_variable: Ignored, as in TF-Agents on TensorFlow 2.
      trainable: Whether the variable is trainable.
      initializer: If set, `initializer(shape, dtype)` overrides `initial_value`.
      unique_name: Ignored, as in TF-Agents on TensorFlow 2.
    """
    if initializer is not None:
        value = functools.partial(initializer, shape, dtype)
    elif shape is not None and len(shape):
        value = functools.partial(tf.constant, initial_value, dtype, shape)
    else:
        value = functools.partial(tf.convert_to_tensor, initial_value, dtype)
    return tf.Variable(value, trainable=trainable, dtype=dtype, name=name)


def soft_variables_update(
    source_variables: Sequence[tf.Variable],
    target_variables: Sequence[tf.Variable],
    tau: float = 1.0,
    tau_non_trainable: float | None = None,
    sort_variables_by_name: bool = False,
) -> None:
    """Assigns `(1 - tau) * target + tau * source` to each target variable.

    Integer variables, such as a layer's sample count or random state, are copied unless their rate
    is 0.

    Args:
      source_variables: The variables to read.
      target_variables: The variables to update, with the same shapes in the same order.
      tau: The rate for trainable variables, between 0 and 1; 1 copies them.
      tau_non_trainable: The rate for non-trainable variables. Defaults to `tau`.
      sort_variables_by_name: Whether to pair the variables in the order of their names.
    """
    rates = {True: tau, False: tau if tau_non_trainable is None else tau_non_trainable}
    if not all(0 <= rate <= 1 for rate in rates.values()):
        raise UserError(
            f"tau must be between 0 and 1, as must tau_non_trainable; got {tau=} and "
            f"{tau_non_trainable=}."
        )
    if sort_variables_by_name:
        source_variables = sorted(source_variables, key=lambda variable: variable.name)
        target_variables = sorted(target_variables, key=lambda variable: variable.name)
    source_shapes, target_shapes = (
        [tuple(v.shape) for v in variables] for variables in (source_variables, target_variables)
    )
    if source_shapes != target_shapes:
        raise UserError(
            f"Source variables have shapes {source_shapes}, but the targets {target_shapes}."
        )
    for source, target in zip(source_variables, target_variables, strict=True):
        rate = rates[bool(target.trainable)]
        if rate:
            is_copied = rate == 1 or not tf.as_dtype(target.dtype).is_floating
            target.assign(source if is_copied else (1 - rate) * target + rate * source)


class Periodically(tf.Module):
    """Runs `body` on every `period`-th call, eagerly or in a graph; never if `period` is None."""

    def __init__(
        self, body: Callable[[], object], period: int | tf.Tensor | None, name: str = "periodically"
    ) -> None:
        super().__init__(name)
        if not callable(body):
            raise TypeError(f"body must be callable, not a {type(body).__name__}.")
        self._body = body
        self._period = period
        self._counter = create_variable(f"{name}/counter")

    def __call__(self) -> None:
        def run_body() -> None:
            self._body()

        def count_and_run() -> None:
            call_count = self._counter.assign_add(1)
            if isinstance(self._period, int) and self._period == 1:
                run_body()
            else:
                tf.cond(call_count % tf.cast(self._period, tf.int64) == 0, run_body, lambda: None)

        if self._period is not None:
            run_once_across_replicas(count_and_run)


def periodically(
    body: Callable[[], object], period: int | tf.Tensor | None, name: str = "periodically"
) -> Periodically:
    """Returns a callable that runs `body` on every `period`-th call; see `Periodically`."""
    return Periodically(body, period, name)


class EagerPeriodically:
    """Runs `body` on every `period`-th call, counting in Python; never if `period` is None."""

    def __init__(self, body: Callable[[], object], period: int | None) -> None:
        if not callable(body):
            raise TypeError(f"body must be callable, not a {type(body).__name__}.")
        self._body, self._period, self._call_count = body, period, 0

    def __call__(self) -> None:
        self._call_count += 1
        if self._period is not None and self._call_count % self._period == 0:
            self._body()


@contextlib.contextmanager
def soft_device_placement() -> Iterator[None]:
    """Within the block, an op with no kernel for its device runs on the CPU."""
    was_enabled = tf.config.get_soft_device_placement()
    if not was_enabled:  # Each change clears TensorFlow's kernel cache.
        tf.config.set_soft_device_placement(True)
    try:
        yield
    finally:
        if not was_enabled:
            tf.config.set_soft_device_placement(False)


def join_scope(parent_scope: str, child_scope: str) -> str:
    """Joins the non-empty names with a slash."""
    return "/".join(filter(None, (parent_scope, child_scope)))


def clip_to_spec(value: tf.Tensor, spec: BoundedSpec) -> tf.Tensor:
    """Clips `value` to the minimum and maximum of `spec`."""
    return tf.clip_by_value(value, spec.minimum, spec.maximum)


def spec_means_and_magnitudes(action_spec: SpecNest) -> tuple[Nest, Nest]:
    """Returns the midpoint and the half-width of each bounded spec's range, as two nests."""

    def combine_half_bounds(sign: int) -> Nest:
        return tree.map_structure(
            lambda spec: np.asarray(spec.maximum / 2 + sign * (spec.minimum / 2), np.float32),
            action_spec,
        )

    return combine_half_bounds(1), combine_half_bounds(-1)


def scale_to_spec(tensor: tf.Tensor, spec: BoundedSpec) -> tf.Tensor:
    """Maps a batch of values between -1 and 1 onto a bounded spec's range, shape and dtype."""
    mean, magnitude = spec_means_and_magnitudes(spec)
    return tf.cast(mean + magnitude * tf.reshape(tensor, [-1, *spec.shape]), spec.dtype)


def log_probability(distributions: Nest, actions: ValueNest, action_spec: SpecNest) -> tf.Tensor:
    """Returns the log-probability of `actions`, summed over nest leaves and action axes.

    Args:
      distributions: A nest of distributions.
      actions: A nest of `[outer..., ...]` tensors with the same structure.
      action_spec: The spec of one action, which determines the outer dimensions.
    """
    outer_rank = np.ndim(tree.flatten(actions)[0]) - len(tree.flatten(action_spec)[0].shape)
    terms = tf.nest.map_structure(lambda d, action: d.log_prob(action), distributions, actions)
    return sum_per_row(tf.nest.flatten(terms), outer_rank)


def entropy(distributions: Nest, action_spec: SpecNest, outer_rank: int | None = None) -> tf.Tensor:
    """Returns the analytic entropy of `distributions`, summed over nest leaves and action axes.

    Args:
      distributions: A nest of distributions.
      action_spec: The spec of one action.
      outer_rank: The number of dimensions to keep. By default, those before the spec's.
    """
    if outer_rank is None:
        first = tf.nest.flatten(distributions)[0]
        rank = first.batch_shape.rank + first.event_shape.rank
        outer_rank = rank - len(tree.flatten(action_spec)[0].shape)
    return sum_per_row([head.entropy() for head in tf.nest.flatten(distributions)], outer_rank)


def element_wise_squared_loss(x: tf.Tensor, y: tf.Tensor) -> tf.Tensor:
    """Returns `(x - y) ** 2` in float32."""
    return tf.math.squared_difference(tf.cast(x, tf.float32), tf.cast(y, tf.float32))


def element_wise_huber_loss(x: tf.Tensor, y: tf.Tensor) -> tf.Tensor:
    """Returns the Huber loss of `x - y` with delta 1, in float32."""
    error = tf.abs(tf.cast(x, tf.float32) - tf.cast(y, tf.float32))
    return tf.where(error < 1, 0.5 * error * error, error - 0.5)


def replicate(tensor: tf.Tensor, outer_shape: Sequence[int] | tf.Tensor) -> tf.Tensor:
    """Broadcasts `tensor` to the shape `outer_shape + tensor.shape`."""
    shape = tf.concat([tf.cast(outer_shape, tf.int32), tf.shape(tensor)], axis=0)
    return tf.broadcast_to(tensor, shape)


def transpose_batch_time(x: tf.Tensor) -> tf.Tensor:
    """Swaps the first two axes; a tensor of lower rank is returned unchanged."""
    x = tf.convert_to_tensor(x)
    return x if x.shape.rank < 2 else tf.transpose(x, [1, 0, *range(2, x.shape.rank)])


def convert_q_logits_to_values(logits: tf.Tensor, support: tf.Tensor) -> tf.Tensor:
    """Returns the mean of `support` under the softmax of the last axis of `logits`."""
    return tf.reduce_sum(support * tf.nn.softmax(logits), axis=-1)


def safe_has_state(state: ValueNest) -> bool:
    """Whether `state` is none of None, `()` and `[]`, without comparing tensors."""
    return state is not None and not (isinstance(state, tuple | list) and not state)


def save_spec(spec: SpecNest, file_path: str | os.PathLike[str]) -> None:
    """Writes a nest of specs as a binary `StructuredValue` proto."""
    os.makedirs(os.path.dirname(file_path) or ".", exist_ok=True)
    with write_atomically(file_path) as file:
        file.write(tensor_spec.to_proto(spec).SerializeToString())


def load_spec(file_path: str | os.PathLike[str]) -> Nest:
    """Reads what `save_spec` wrote. Namedtuples keep their fields, but not their methods."""
    with tf.io.gfile.GFile(os.fspath(file_path), "rb") as file:
        return tensor_spec.from_proto(struct_pb2.StructuredValue.FromString(file.read()))


def assert_members_are_not_overridden(
    base_cls: type,
    instance: object,
    allowlist: Collection[str] = (),
    denylist: Collection[str] = (),
) -> None:
    """Raises if the class of `instance` overrides a public member of `base_cls`.

    Args:
      base_cls: The class whose members are protected.
      instance: An instance of a subclass.
      allowlist: The members that may be overridden.
      denylist: If not empty, the only members that may not. It cannot be combined with `allowlist`.
    """
    if allowlist and denylist:
        raise UserError("Both allowlist and denylist were given; pass one.")
    public = {name for name in vars(base_cls) if not name.startswith("_")}
    protected_names = public & set(denylist) if denylist else public - set(allowlist)
    if overridden := sorted(protected_names & vars(type(instance)).keys()):
        raise UserError(
            f"Subclasses of {base_cls.__name__} cannot override {overridden}; override the methods "
            "that start with an underscore."
        )
