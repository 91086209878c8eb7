"""Rewrites a traced function so that it takes int64 variables instead of int32 ones.

TensorFlow places int32 variables in host memory, where an XLA program on a GPU cannot access them.
"""

import tensorflow as tf
from tensorflow.core.framework.function_pb2 import FunctionDef
from tensorflow.python.framework import op_def_registry

_INT32, _INT64, _RESOURCE = (x.as_datatype_enum for x in (tf.int32, tf.int64, tf.resource))


def widen_variables(definition: FunctionDef) -> None:
    """Changes each op on an int32 variable to int64, and casts its values in both directions."""
    for argument in [*definition.signature.input_arg, *definition.signature.output_arg]:
        for handle_data in argument.handle_data:
            if handle_data.dtype == _INT32:
                handle_data.dtype = _INT64
    cast_outputs = {}
    for node in list(definition.node_def):
        op = op_def_registry.get(node.op)
        if op is None or not ("Variable" in node.op or node.op.startswith("Resource")):
            continue
        key = "dtype" if "dtype" in node.attr else "T"
        has_handle = bool(op.input_arg) and op.input_arg[0].type == _RESOURCE
        if not has_handle or key not in node.attr or node.attr[key].type != _INT32:
            continue
        node.attr[key].type = _INT64
        for index, argument in enumerate(op.input_arg):
            if argument.type_attr == key:
                name = f"{node.name}/widen_{index}"
                node.input[index] = _add_cast(definition, name, node.input[index], _INT32, _INT64)
        for argument in op.output_arg:
            if argument.type_attr == key:
                cast_outputs[f"{node.name}:{argument.name}:0"] = f"{node.name}/narrow"
    for node in definition.node_def:
        node.input[:] = [f"{cast_outputs[x]}:y:0" if x in cast_outputs else x for x in node.input]
    for name, source in list(definition.ret.items()):
        if source in cast_outputs:
            definition.ret[name] = f"{cast_outputs[source]}:y:0"
    for source, name in cast_outputs.items():
        _add_cast(definition, name, source, _INT64, _INT32)


def _add_cast(
    definition: FunctionDef, name: str, source: str, source_dtype: int, target_dtype: int
) -> str:
    """Adds a `Cast` node, and returns the reference to its output."""
    node = definition.node_def.add(name=name, op="Cast", input=[source])
    node.attr["SrcT"].type, node.attr["DstT"].type = source_dtype, target_dtype
    return f"{name}:y:0"
