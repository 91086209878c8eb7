"""Compares a TensorFlow checkpoint with the live objects before anything is restored."""

import collections
import dataclasses
import hashlib
import json
import re
from collections.abc import Iterable, Iterator
from typing import Any

import keras
import tensorflow as tf
from absl import logging
from tensorflow.core.protobuf.trackable_object_graph_pb2 import TrackableObjectGraph

from tfa_ppo._core import layer_state, model_variables
from tfa_ppo._core.private_api.checkpoints import CheckpointTensor
from tfa_ppo._storage import checkpoint_files
from tfa_ppo.errors import UserError

LAYERS_SUFFIX = ".layers.json"
_LAYERS_VERSION = 1
_CONVERSION_HINT = (
    "If TF-Agents' PPO wrote it, use tfa_ppo.agents.ppo.tf_agents_checkpoint.restore."
)
_MISMATCH_HINT = "build the objects as they were when saved, or use another ckpt_dir"
# What `Model.compile` and `Model.fit` attach to a model, and the random state of dropout.
_AUXILIARY_STATE = re.compile(
    r"optimizer|metric|loss_tracker|_counter|steps_per_execution|seed_generator|random_generator"
)
_NORMALIZER_ATTRIBUTES = ({"_count", "_avg", "_m2"}, {"_mean", "_variance"})

type Reader = Any  # TensorFlow does not export the class that `load_checkpoint` returns.


@dataclasses.dataclass(frozen=True)
class _ObjectMatch:
    """A live object, and the stored node that a restore assigns to it, if there is one."""

    path: str
    live: Any
    node_id: int | None
    is_in_model: bool  # Whether it is in a normalizer, or in a built network or layer.
    missing_children: dict[str, int]  # The stored children that the live object lacks.


def read_object_graph(path: str) -> tuple[Reader, TrackableObjectGraph]:
    """Returns a reader of the checkpoint's tensors, and the graph of the objects that it holds."""
    graph, readable_path = TrackableObjectGraph(), checkpoint_files.get_readable_path(path)
    try:
        reader = tf.train.load_checkpoint(readable_path)
        graph.ParseFromString(reader.get_tensor("_CHECKPOINTABLE_OBJECT_GRAPH"))
    except (tf.errors.OpError, RuntimeError, ValueError, IndexError) as error:
        raise UserError(f"Cannot read the checkpoint {path}; it may be damaged.") from error
    return reader, graph


def restore_validated(checkpoint: tf.train.Checkpoint, path: str) -> object:
    """Restores `path` and returns the load status, or raises before assigning anything."""
    reader, graph = read_object_graph(path)
    matches = list(_match_objects(checkpoint, graph))
    keys_by_variable: dict[Any, list[str]] = collections.defaultdict(list)
    for match in matches:
        if isinstance(match.live, tf.Variable):
            keys_by_variable[match.live.ref()] += _get_keys(graph, match.node_id)[:1]
    _verify_checksums(reader, graph, matches, path)
    _validate_shapes(reader, graph, matches, path)
    _validate_live_variables(reader, matches, keys_by_variable, path)
    _validate_stored_variables(graph, matches, path)
    _validate_layer_descriptions(matches, path)

    status = checkpoint.restore(checkpoint_files.get_readable_path(path)).expect_partial()
    # If a layer was shared when it was saved, TensorFlow restores only one of its live copies.
    key_counts = collections.Counter(keys[0] for keys in keys_by_variable.values() if keys)
    for reference, keys in keys_by_variable.items():
        if keys and key_counts[keys[0]] > 1:
            reference.deref().assign(reader.get_tensor(keys[0]))
    return status


def write_layer_descriptions(checkpoint: tf.train.Checkpoint, path: str) -> None:
    """Stores beside the checkpoint `path` the settings of its Keras layers, by node id."""
    descriptions = {
        match.node_id: description
        for match in _match_objects(checkpoint, read_object_graph(path)[1])
        if (description := layer_state.describe_layer(match.live))
    }
    if descriptions:
        contents = {"version": _LAYERS_VERSION, "index": _hash_index(path), "layers": descriptions}
        with tf.io.gfile.GFile(path + LAYERS_SUFFIX, "w") as file:
            file.write(json.dumps(contents))


def _match_objects(
    root: tf.train.Checkpoint, graph: TrackableObjectGraph
) -> Iterator[_ObjectMatch]:
    """Traverses the live objects and the stored graph together, as a restore does."""
    seen: dict[tuple[int, int | None, bool], object] = {}  # Holds each object, so ids are unique.
    queue = collections.deque[tuple[str, Any, int | None, bool]]([("", root, 0, False)])
    while queue:
        path, live, node_id, is_in_model = queue.popleft()
        if (id(live), node_id, is_in_model) in seen:
            continue
        seen[id(live), node_id, is_in_model] = live
        live = live.value if isinstance(live, keras.Variable) else live
        if isinstance(live, tf.Variable):
            yield _ObjectMatch(path, live, node_id, is_in_model, {})
            continue
        stored, children = _get_children(graph, node_id), tf.train.TrackableView.children(live)
        is_in_model = _is_normalizer(children) or getattr(live, "built", is_in_model) is True
        missing_children = {name: stored[name] for name in stored.keys() - children.keys()}
        yield _ObjectMatch(path, live, node_id, is_in_model, missing_children)
        for name, child in children.items():
            is_child_in_model = is_in_model and not _AUXILIARY_STATE.search(name)
            queue.append((f"{path}/{name}".lstrip("/"), child, stored.get(name), is_child_in_model))


def _verify_checksums(
    reader: Reader, graph: TrackableObjectGraph, matches: list[_ObjectMatch], path: str
) -> None:
    """Reads each stored tensor that a restore needs, and raises `UserError` if one is damaged.

    TensorFlow itself verifies a tensor only as it assigns it.
    """
    dtypes = reader.get_variable_to_dtype_map()
    requested_names = {"save_counter", *(match.path for match in matches)}
    node_ids = {
        node_id
        for name, child_id in _get_children(graph, 0).items()
        if name in requested_names
        for _, node_id in _walk_stored_nodes(graph, child_id, name)
    }
    node_ids |= {
        slot.slot_variable_node_id
        for parent_id in node_ids
        for slot in graph.nodes[parent_id].slot_variables
    }
    stored_keys = tuple(key for node_id in node_ids for key in _get_keys(graph, node_id))
    # The keys of an object that stores several tensors, as a hash table does, have suffixes.
    keys = {key for key in stored_keys if key.endswith("VARIABLE_VALUE")}
    keys |= {key for key in dtypes if key.startswith(stored_keys)}
    for key in keys:
        try:
            if dtypes[key] != tf.variant:  # NumPy cannot represent the state of an iterator.
                reader.get_tensor(key)
        except (tf.errors.OpError, KeyError, RuntimeError, ValueError, IndexError) as error:
            raise UserError(
                f"Cannot read {key.partition('/.ATTRIBUTES')[0]} from the checkpoint {path}; it "
                "may be damaged. Nothing was restored."
            ) from error


def _validate_shapes(
    reader: Reader, graph: TrackableObjectGraph, matches: list[_ObjectMatch], path: str
) -> None:
    """Raises `UserError` if a live variable and its stored value differ in shape or dtype."""
    shapes, dtypes = reader.get_variable_to_shape_map(), reader.get_variable_to_dtype_map()
    for match in matches:
        keys, live = _get_keys(graph, match.node_id), match.live
        if not keys or not isinstance(live, tf.Variable | CheckpointTensor):
            continue
        if not live.shape.is_compatible_with(shapes[keys[0]]):
            raise UserError(
                f"{match.path} has shape {live.shape} but {tuple(shapes[keys[0]])} in {path}; "
                "build it as it was when saved, or use another ckpt_dir."
            )
        if live.dtype != dtypes[keys[0]]:
            raise UserError(
                f"{match.path} is {live.dtype.name} but {dtypes[keys[0]].name} in {path}; "
                f"build it as it was when saved. {_CONVERSION_HINT}"
            )


def _validate_live_variables(
    reader: Reader, matches: list[_ObjectMatch], keys_by_variable: dict[Any, list[str]], path: str
) -> None:
    """Raises if a weight has no stored value, or several. Logs other variables that have none."""
    required: dict[Any, str] = {}
    optional: dict[Any, str] = {}
    for match in matches:
        if not isinstance(variable := match.live, tf.Variable):
            continue
        keys = set(keys_by_variable[variable.ref()])
        is_weight = match.is_in_model and variable.dtype.is_floating
        if is_weight and len(keys) > 1:
            if len({reader.get_tensor(key).tobytes() for key in keys}) > 1:
                raise UserError(
                    f"{match.path} is shared, but {path} has different values for its copies, so "
                    f"nothing was restored; {_MISMATCH_HINT}."
                )
        elif not keys and (
            is_weight or variable.trainable or model_variables.is_marker_name(variable.name)
        ):
            required.setdefault(variable.ref(), match.path)
        elif not keys:
            optional.setdefault(variable.ref(), match.path)
    if required:
        raise UserError(
            f"{path} has no value for {_format_names(list(required.values()))}, so nothing was "
            f"restored; {_MISMATCH_HINT}. {_CONVERSION_HINT}"
        )
    if names := [name for name in optional.values() if "optimizer" not in name.lower()]:
        logging.warning("%s has no value for %s, left as it was.", path, _format_names(names))


def _validate_stored_variables(
    graph: TrackableObjectGraph, matches: list[_ObjectMatch], path: str
) -> None:
    """Raises if a normalizer or a weight of a built model has no live object. Logs other values."""
    matched_ids = {match.node_id for match in matches}
    deferred: dict[int, str] = {}
    for match in matches[1:]:  # The root's missing children are keywords that were not requested.
        for name, child_id in sorted(match.missing_children.items()):
            for subpath, node_id in _walk_stored_nodes(graph, child_id, name, matched_ids):
                attributes = graph.nodes[node_id].attributes
                is_variable = any(attribute.name == "VARIABLE_VALUE" for attribute in attributes)
                is_weight = is_variable and match.is_in_model
                if (
                    (is_weight and not _AUXILIARY_STATE.search(subpath))
                    or (subpath == name and _is_normalizer(_get_children(graph, node_id)))
                    or any(
                        model_variables.is_marker_name(attribute.full_name)
                        for attribute in attributes
                    )
                ):
                    raise UserError(
                        f"{match.path} was saved with {subpath} and is built without it, so "
                        f"nothing was restored; {_MISMATCH_HINT}."
                    )
                if is_variable:
                    deferred.setdefault(node_id, f"{match.path}/{subpath}")
    if names := [name for name in deferred.values() if "optimizer" not in name.lower()]:
        logging.warning(
            "%s holds %s, which will be restored only if made later under the same name.",
            path,
            _format_names(names),
        )


def _validate_layer_descriptions(matches: list[_ObjectMatch], path: str) -> None:
    """Raises if a layer differs in what no weight holds, such as its activation or vocabulary."""
    file_path = path + LAYERS_SUFFIX
    if not tf.io.gfile.exists(file_path):
        return
    try:
        with tf.io.gfile.GFile(file_path, "rb") as file:
            contents = json.loads(file.read())
        if contents["version"] != _LAYERS_VERSION or contents["index"] != _hash_index(path):
            return  # Another writer has replaced the checkpoint.
        descriptions = {int(key): dict(value) for key, value in contents["layers"].items()}
    except (ValueError, KeyError, TypeError, AttributeError) as error:
        raise UserError(f"Cannot read {file_path}; it may be damaged, so delete it.") from error
    for match in matches:
        if match.node_id in descriptions:
            stored = descriptions[match.node_id]
            for name, value in layer_state.describe_layer(match.live).items():
                if stored.get(name, value) != value:
                    raise UserError(
                        f"{match.path} has {name}={value} but {name}={stored[name]} in {path}, so "
                        f"nothing was restored; {_MISMATCH_HINT}. To restore anyway, delete "
                        f"{file_path}."
                    )


def _walk_stored_nodes(
    graph: TrackableObjectGraph, root_id: int, root_path: str, excluded_ids: Iterable[object] = ()
) -> Iterator[tuple[str, int]]:
    """Yields the path and id of each node that is reachable without passing `excluded_ids`."""
    seen, queue = set(excluded_ids), collections.deque([(root_path, root_id)])
    while queue:
        path, node_id = queue.popleft()
        if node_id not in seen:
            seen.add(node_id)
            yield path, node_id
            children = _get_children(graph, node_id)
            queue.extend((f"{path}/{name}", child_id) for name, child_id in children.items())


def _get_children(graph: TrackableObjectGraph, node_id: int | None) -> dict[str, int]:
    """Returns the node id of each child of `node_id` by name, or `{}` if `node_id` is None."""
    edges = () if node_id is None else graph.nodes[node_id].children
    return {edge.local_name: edge.node_id for edge in edges}


def _get_keys(graph: TrackableObjectGraph, node_id: int | None) -> list[str]:
    """Returns the checkpoint keys of the values of `node_id`, or `[]` if `node_id` is None."""
    attributes = () if node_id is None else graph.nodes[node_id].attributes
    return [attribute.checkpoint_key for attribute in attributes]


def _is_normalizer(child_names: Iterable[str]) -> bool:
    """Returns whether `child_names` include the attributes of a `TensorNormalizer`.

    A checkpoint has no class names to identify it by.
    """
    return any(attributes.issubset(child_names) for attributes in _NORMALIZER_ATTRIBUTES)


def _hash_index(path: str) -> str:
    """Returns the SHA-256 hex digest of the `.index` file of the checkpoint `path`."""
    with tf.io.gfile.GFile(f"{path}.index", "rb") as file:
        return hashlib.sha256(file.read()).hexdigest()


def _format_names(names: list[str]) -> str:
    """Joins the first three `names` with commas, followed by the count of the others."""
    suffix = f" and {len(names) - 3} more" if len(names) > 3 else ""
    return ", ".join(names[:3]) + suffix
