"""Traces functions of tensors, to inspect their graphs and outputs without running them."""

from collections.abc import Callable

import tensorflow as tf

from tfa_ppo._core import private_api
from tfa_ppo._core.nests import Nest, ValueNest
from tfa_ppo._core.spec_checks import SpecNest


def make_tf_function(
    function: Callable[..., object], jit_compile: bool = False
) -> tf.types.experimental.PolymorphicFunction:
    """Wraps `function` in `tf.function` without AutoGraph, which slows tracing and closures.

    Args:
        function: The Python function to trace.
        jit_compile: Whether to compile it with XLA.
    """
    return tf.function(function, autograph=False, jit_compile=jit_compile)


def is_library_code(definition: object) -> bool:
    """Whether the class or function `definition` is defined in this package."""
    return (getattr(definition, "__module__", None) or "").startswith("tfa_ppo.")


def is_library_policy(policy: object) -> bool:
    """Whether `policy` runs only this package's code, so that tracing loses no Python state."""
    if getattr(policy, "calls_user_code", False):
        return False
    wrapped = getattr(policy, "wrapped_policy", None)
    return is_library_code(type(policy)) and (wrapped is None or is_library_policy(wrapped))


class PolicySnapshot:
    """The attributes of a policy and its wrapped policies, which a trace stores as constants.

    It covers only this package's classes. A user's policy may change its attributes at every step.
    """

    def __init__(self, policy: object) -> None:
        self._attributes: list[tuple[dict[str, object], str, object]] = []
        while policy is not None and is_library_code(type(policy)):
            attributes = vars(policy)
            self._attributes += [
                (attributes, name, value)
                for name, value in attributes.items()
                if not name.startswith(private_api.TRACKING_PREFIX)
            ]
            policy = getattr(policy, "wrapped_policy", None)

    def is_stale(self) -> bool:
        """Returns whether any of the attributes was assigned since the snapshot."""
        return any(owner.get(name) is not value for owner, name, value in self._attributes)


def convert_user_function[Result](function: Callable[..., Result]) -> Callable[..., Result]:
    """Returns `function` with AutoGraph enabled, so that it can branch on tensors in a trace.

    Outside a trace, or if it is defined in this package, `function` is returned unchanged.
    """
    if not tf.inside_function() or is_library_code(function):
        return function
    return private_api.convert_with_autograph(function)


def trace_graph(function: Callable[[Nest], Nest], spec: SpecNest) -> tf.Graph:
    """Returns the graph of `function` traced on a batch of size 2.

    Args:
        function: Takes one batched nest.
        spec: The unbatched specs of that nest. The graph has one input for each leaf.
    """

    def call_with_leaves(*leaves: tf.Tensor) -> Nest:
        return function(tf.nest.pack_sequence_as(spec, leaves))

    batch = [tf.TensorSpec([2, *leaf.shape], leaf.dtype) for leaf in tf.nest.flatten(spec)]
    return make_tf_function(call_with_leaves).get_concrete_function(*batch).graph


def infer_output_specs(function: Callable[[Nest], Nest], spec: SpecNest) -> Nest:
    """Returns the unbatched specs of the outputs of `function`.

    Args:
        function: Takes one batched nest. An input that it returns unchanged keeps its bounds.
        spec: The unbatched specs of that nest.
    """
    recorded_specs = []

    def record_output_specs(inputs: ValueNest) -> None:
        specs_by_tensor_id = dict(
            zip(map(id, tf.nest.flatten(inputs)), tf.nest.flatten(spec), strict=True)
        )
        recorded_specs.append(
            tf.nest.map_structure(
                lambda leaf: (
                    specs_by_tensor_id.get(id(leaf)) or tf.TensorSpec(leaf.shape[1:], leaf.dtype)
                ),
                function(inputs),
            )
        )

    trace_graph(record_output_specs, spec)
    return recorded_specs[-1]


def get_ancestor_ops(graph: tf.Graph) -> list[tf.Operation]:
    """Returns the ops on which the outputs of `graph` depend, in topological order."""
    ancestor_names = {tensor.op.name for tensor in graph.outputs}
    for op in reversed(graph.get_operations()):
        if op.name in ancestor_names:
            ancestor_names.update(tensor.op.name for tensor in op.inputs)
    return [op for op in graph.get_operations() if op.name in ancestor_names]
