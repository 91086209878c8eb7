"""Finds the variables of objects that mix Keras 3 layers, Keras 2 layers and raw variables.

None of the three frameworks tracks the others' weights, so training, regularization, checkpoints
and export all use this module's attribute traversal instead.
"""

from collections.abc import Iterator, Mapping
from typing import Any

import keras
import numpy as np
import numpy.typing as npt
import tensorflow as tf

from tfa_ppo._core import private_api
from tfa_ppo.errors import UserError

_MODULE_TYPES = (private_api.AutoTrackable, keras.layers.Layer, keras.random.SeedGenerator)
_MARKER_NAME = "kind_of_model"


def collect_variables(*objects: object, trainable_only: bool = False) -> list[tf.Variable]:
    """Returns each variable reachable from `objects` once, in the same order in every process.

    Args:
        *objects: Modules, layers, variables or nests of them.
        trainable_only: Whether to omit variables that are not trainable or are in a frozen layer.
    """
    return [
        variable
        for _, variable, trainable in _iterate_variables(objects)
        if trainable or not trainable_only
    ]


def get_variables_by_path(obj: object) -> dict[str, tf.Variable]:
    """Returns the variables of `obj` by attribute path, such as `trunk/hidden/0/kernel`.

    Unlike Keras' numbered layer names, the paths do not depend on what the process built earlier.
    """
    return {path: variable for path, variable, _ in _iterate_variables(obj)}


def get_keras_variables(*objects: object) -> dict[int, keras.Variable]:
    """Returns the Keras 3 variables, by the `id` of the `tf.Variable` that each one wraps."""
    nodes = (node for _, node, _ in _traverse_nodes(objects, "", True, set()))
    return {id(node.value): node for node in nodes if isinstance(node, keras.Variable)}


def get_layers(*objects: object) -> list[keras.Layer]:
    """Returns each Keras 3 or Keras 2 layer that is reachable from `objects`, once."""
    nodes = (node for _, node, _ in _traverse_nodes(objects, "", True, set()))
    return [
        node for node in nodes if isinstance(node, _MODULE_TYPES) and hasattr(node, "dtype_policy")
    ]


def get_modules(*objects: object) -> list[object]:
    """Returns each module, network and layer that is reachable from `objects`, once."""
    return [
        node
        for _, node, _ in _traverse_nodes(objects, "", True, set())
        if isinstance(node, _MODULE_TYPES)
    ]


def get_kernels(*objects: object) -> list[tf.Variable]:
    """Returns the trainable variables with `kernel` in their name: those an L2 penalty covers."""
    return [v for v in collect_variables(*objects, trainable_only=True) if "kernel" in v.name]


def compute_regularization_losses(*objects: object) -> list[tf.Tensor]:
    """Returns the current value of each weight regularizer. A shared layer is counted once."""
    losses = []
    for _, node, trainable in _traverse_nodes(objects, "", True, set()):
        if isinstance(node, keras.Variable):
            if trainable and node.trainable and node.regularizer is not None:
                losses.append(node.regularizer(tf.convert_to_tensor(node.value)))
        elif trainable:
            losses.extend(loss() for loss in private_api.get_keras_2_regularizers(node))
    return [loss for loss in losses if loss is not None]


def read_variable(variable: tf.Variable) -> np.ndarray:
    """Returns `variable.numpy()`, using one op instead of two."""
    return tf.raw_ops.ReadVariableOp(resource=variable.handle, dtype=variable.dtype).numpy()


def get_state(variables: Mapping[str, tf.Variable]) -> dict[str, np.ndarray]:
    """Returns a copy of the value of each variable, by attribute path."""
    return {path: np.array(variable.numpy()) for path, variable in variables.items()}


def set_state(variables: Mapping[str, tf.Variable], state: Mapping[str, npt.ArrayLike]) -> None:
    """Assigns stored values to variables.

    Args:
        variables: The variables by attribute path.
        state: The result of `get_state`.

    Raises:
        UserError: If a path or a shape differs. No variable is modified in that case.
    """
    hint = "use the network settings it was saved with"
    for paths, problem in (
        (variables.keys() - state.keys(), "has no value for"),
        (state.keys() - variables.keys(), "holds the unknown weight"),
    ):
        if paths:
            suffix = f" and {len(paths) - 1} more" if len(paths) > 1 else ""
            raise UserError(f"The saved state {problem} {min(paths)!r}{suffix}; {hint}.")
    values = {}
    for path, variable in variables.items():
        values[path] = np.asarray(state[path], variable.dtype.as_numpy_dtype)
        if not variable.shape.is_compatible_with(values[path].shape):
            raise UserError(
                f"The saved weight {path!r} has shape {values[path].shape} where the network has "
                f"{tuple(variable.shape)}; {hint}."
            )
    for path, variable in variables.items():
        variable.assign(values[path])


def _iterate_variables(root: object) -> Iterator[tuple[str, tf.Variable, bool]]:
    """Yields (path, variable, trainable) for each variable, with Keras 3 variables unwrapped."""
    seen = set()
    for path, node, trainable in _traverse_nodes(root, "", True, set()):
        variable = node.value if isinstance(node, keras.Variable) else node
        if isinstance(variable, tf.Variable) and id(variable) not in seen:
            seen.add(id(variable))
            yield path, variable, trainable and node.trainable


def _traverse_nodes(
    node: object, path: str, trainable: bool, seen: set[int]
) -> Iterator[tuple[str, Any, bool]]:
    """Yields (path, node, trainable) for each variable and module under `node`, depth first.

    Args:
        node: The root of the traversal.
        path: The attribute path of `node`.
        trainable: False if an enclosing layer is frozen.
        seen: The `id`s of the visited nodes, which are skipped. Updated in place.
    """
    if isinstance(node, tf.Variable | keras.Variable):
        if id(node) not in seen:
            seen.add(id(node))
            yield path, node, trainable
        return
    if isinstance(node, _MODULE_TYPES):
        if id(node) in seen or (path and _is_metric(node)):
            return
        seen.add(id(node))
        trainable = trainable and getattr(node, "trainable", True) is not False
        yield path, node, trainable
        children = _list_attributes(node)
    elif isinstance(node, Mapping):
        children = sorted(((str(k), v) for k, v in node.items()), key=lambda item: item[0])
    elif isinstance(node, list | tuple):
        children = [(str(index), child) for index, child in enumerate(node)]
    else:
        return
    for name, child in children:
        yield from _traverse_nodes(child, f"{path}/{name}" if path else name, trainable, seen)


def _is_metric(node: object) -> bool:
    return hasattr(node, "update_state") and hasattr(node, "result")


def _list_attributes(module: object) -> list[tuple[str, Any]]:
    """Returns (name, value) for each attribute of `module` to traverse, in a stable order."""
    attributes = vars(module)
    registries, tracking_prefix = private_api.LAYER_REGISTRIES, private_api.TRACKING_PREFIX
    skipped = private_api.FIT_ATTRIBUTES if hasattr(module, "fit") else ()
    names = [
        name
        for name in sorted(attributes, key=lambda name: (name.lstrip("_"), name))
        if name not in registries and name not in skipped and not name.startswith(tracking_prefix)
    ]
    # Keras' internal lists come last, so that a weight is named after a user-defined attribute if
    # it has one.
    names += [name for name in registries if name in attributes]
    children = [
        (name if name.lstrip("_") in attributes else name.lstrip("_"), attributes[name])
        for name in names
    ]
    if isinstance(module, keras.Sequential | keras.Function) or private_api.is_keras_2_graph(
        module
    ):
        children.insert(0, ("layers", getattr(module, "layers", ())))
    return children


def create_marker_variable() -> tf.Variable:
    """Returns a marker variable that distinguishes two model types with equal weight shapes."""
    return tf.Variable(1.0, trainable=False, name=_MARKER_NAME)


def is_marker_name(name: str) -> bool:
    """Whether `name` is a marker variable's, with ":0" or, as in a checkpoint, without."""
    return name.removesuffix(":0").endswith(_MARKER_NAME)
