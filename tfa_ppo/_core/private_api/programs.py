"""Names traced functions by a content hash, so that XLA compiles equal ones only once.

XLA caches each compiled program by its function's name until the process exits. TensorFlow
gives every trace a new name, so each new agent would be compiled again and retain about 35 MB.
"""

import hashlib

import tensorflow as tf
from tensorflow.core.framework.function_pb2 import FunctionDef
from tensorflow.python.eager import context
from tensorflow.python.eager.polymorphic_function.atomic_function import AtomicFunction

from tfa_ppo._core.private_api.int32_variables import widen_variables

# These attributes contain node or trace names, and do not affect what XLA computes.
_NAME_ATTRIBUTES = ("_class", "_gradient_op_type", "_user_specified_name")


def rename_by_content_hash(
    trace: tf.types.experimental.ConcreteFunction, widen_int32_variables: bool = False
) -> None:
    """Renames a trace and its nested functions after their content hashes.

    Args:
        trace: Modified in place. It keeps its own variables, since they are inputs.
        widen_int32_variables: If True, the caller must pass an int64 variable for each int32 one.
    """
    widen = widen_int32_variables and any(v.dtype == tf.int32 for v in trace.variables)
    renamed = _rename_function(trace._inference_function, {}, widen)
    trace._inference_function = trace._delayed_rewrite_functions._inference_function = renamed


def _rename_function(
    function: AtomicFunction, renamed_by_name: dict[str, AtomicFunction], widen: bool
) -> AtomicFunction:
    """Returns a copy of `function` that is named after its content hash, as are its children.

    Args:
        function: The function to copy.
        renamed_by_name: The functions renamed so far, by original name. Updated in place.
        widen: Whether to convert int32 variables to int64.
    """
    for child in function.children:
        if child.name.decode() not in renamed_by_name:
            renamed_by_name[child.name.decode()] = _rename_function(child, renamed_by_name, widen)
    definition = function.definition
    if widen:
        widen_variables(definition)
    for node in definition.node_def:
        for value in node.attr.values():
            for callee in [value.func] if value.HasField("func") else value.list.func:
                if callee.name in renamed_by_name:
                    callee.name = renamed_by_name[callee.name].name.decode()
    # Equal functions within one trace get distinct names: XLA modifies a loop body, and crashes if
    # it is shared.
    prefix = f"tfa_ppo_{_hash_definition(definition)}"
    duplicate_count = sum(
        other.name.decode().startswith(prefix) for other in renamed_by_name.values()
    )
    name = definition.signature.name = f"{prefix}_{duplicate_count}"
    runtime = context.context()
    children = [renamed_by_name[child.name.decode()] for child in function.children]
    # This object holds a reference to the name, so TensorFlow does not unregister the function.
    renamed = AtomicFunction(
        name, runtime, function.function_type, children, function.call_options, function.graph
    )
    if not runtime.has_function(name):
        runtime.add_function_def(definition)
    return renamed


def _hash_definition(definition: FunctionDef) -> str:
    """Returns a hash of the ops, attributes and edges. Names are omitted: Keras numbers them."""
    signature, nodes = definition.signature, definition.node_def
    indices = {item.name: index for index, item in enumerate([*signature.input_arg, *nodes])}

    def resolve_inputs(references: list[str]) -> tuple[list[tuple[int, str]], list[int]]:
        """Returns the data inputs in order, and the control inputs sorted."""
        data = [item.partition(":") for item in references if not item.startswith("^")]
        control = [indices[item[1:]] for item in references if item.startswith("^")]
        return [(indices[name], output) for name, _, output in data], sorted(control)

    def serialize_attributes(owner: FunctionDef) -> list[tuple[str, bytes]]:
        keys = sorted(key for key in owner.attr if key not in _NAME_ATTRIBUTES)
        return [(key, owner.attr[key].SerializeToString(deterministic=True)) for key in keys]

    results = [definition.ret[result.name] for result in signature.output_arg]
    content = (
        [(argument.type, list(argument.handle_data)) for argument in signature.input_arg],
        [serialize_attributes(definition.arg_attr[index]) for index in sorted(definition.arg_attr)],
        serialize_attributes(definition),
        [
            (node.op, node.device, resolve_inputs(node.input), serialize_attributes(node))
            for node in nodes
        ],
        resolve_inputs(results + [f"^{name}" for name in definition.control_ret.values()]),
    )
    return hashlib.sha256(repr(content).encode()).hexdigest()[:32]
