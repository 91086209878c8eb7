"""Loads a PPO checkpoint that TF-Agents wrote.

The two packages name their layers differently, so each network's weights are sorted in dataflow
order and matched by position.
"""

import os
import re
from collections.abc import Iterator

import numpy as np
import tensorflow as tf

from tfa_ppo._core import model_variables
from tfa_ppo._storage import checkpoint_files
from tfa_ppo.agents.ppo.ppo_agent import PPOAgent
from tfa_ppo.errors import UserError
from tfa_ppo.networks._layers import NetworkLike
from tfa_ppo.utils import _checkpoint_validation

__all__ = ["restore"]

# In both packages' built-in networks, data flows through these attributes first, in this order, and
# then through the others in alphabetical order.
_LEADING_ATTRIBUTES = (
    "flat_preprocessing_layers",
    "preprocessing_layers",
    "preprocessing_combiner",
    "combiner",
    "means_projection_layer",
)
_HINT = "build the agent with the arguments that it had in TF-Agents"

_Assignment = tuple[tf.Variable, np.ndarray]


def restore(agent: PPOAgent, path: str | os.PathLike[str], name: str | None = None) -> None:
    """Restores a `PPOAgent`'s networks, normalizers, KL weight and step count from a checkpoint.

    The optimizer's moments are not converted. A checkpoint of a policy holds only the networks and
    the observation normalizer.

    Args:
        agent: An agent with feed-forward networks, built with the stored agent's arguments.
        path: A checkpoint, or a directory, whose latest checkpoint is used.
        name: The keyword under which the agent or policy was saved, if there are several.

    Raises:
        UserError: If a weight on either side has no match. The agent is then unchanged.
    """
    graph = _ObjectGraph(path)
    children = graph.find_owner(name)
    assignments = _match_policy(graph, children, agent)
    if "_actor_net" in children:
        assignments += _match_normalizer(graph, children, agent, "reward")
        for attribute in ("_train_step_counter", "_adaptive_kl_beta"):
            if attribute in children and getattr(agent, attribute) is not None:
                assignments.append(
                    (getattr(agent, attribute), graph.read_value(children[attribute]))
                )
    _assign_values(assignments)


def _restore_policy(agent: PPOAgent, path: str) -> None:
    """Like `restore`, but restores only the networks and the observation normalizer."""
    graph = _ObjectGraph(path)
    _assign_values(_match_policy(graph, graph.find_owner(None), agent))


def _read_architecture(path: str) -> tuple[list[dict[str, tuple[int, ...]]], bool]:
    """Returns both networks' weight shapes by path, and whether observations are normalized."""
    graph = _ObjectGraph(path)
    children = graph.find_owner(None)
    networks = [
        graph.read_float_variables(_get_network_node(children, role), role)
        for role in ("actor", "value")
    ]
    shapes = [{name: value.shape for name, value in weights.items()} for weights in networks]
    return shapes, "_observation_normalizer" in children


def _get_network_node(children: dict[str, int], role: str) -> int:
    """Returns the node of the `role` network among the `children` of an agent or a policy."""
    return children[f"_{role}_net" if "_actor_net" in children else f"_{role}_network"]


def _match_policy(
    graph: _ObjectGraph, children: dict[str, int], agent: PPOAgent
) -> list[_Assignment]:
    """Pairs the variables of the networks and the observation normalizer with stored values."""
    if agent._networks.state_spec:
        raise UserError("Checkpoints of recurrent networks are not supported; copy their weights.")
    return [
        *_match_network(graph, _get_network_node(children, "actor"), agent._actor_net, "actor"),
        *_match_network(graph, _get_network_node(children, "value"), agent._value_net, "value"),
        *_match_normalizer(graph, children, agent, "observation"),
    ]


def _assign_values(assignments: list[_Assignment]) -> None:
    """Assigns each value to its variable; raises first if a shared one has conflicting values."""
    values_by_id: dict[int, np.ndarray] = {}
    for variable, value in assignments:
        if not np.array_equal(values_by_id.setdefault(id(variable), value), value, equal_nan=True):
            raise UserError(
                f"The networks share {variable.name}, but the checkpoint has two values for it; "
                "give each network its own layers."
            )
    for variable, value in assignments:
        variable.assign(np.asarray(value, variable.dtype.as_numpy_dtype))


class _ObjectGraph:
    """A checkpoint's object graph. Nodes are integer ids, and 0 is the root."""

    def __init__(self, path: str | os.PathLike[str]) -> None:
        readable_path = checkpoint_files.get_readable_path(os.fspath(path))
        self._path = tf.train.latest_checkpoint(readable_path) or os.fspath(path)
        self._reader, self._graph = _checkpoint_validation.read_object_graph(self._path)

    def get_children(self, node: int) -> dict[str, int]:
        return {edge.local_name: edge.node_id for edge in self._graph.nodes[node].children}

    def read_value(self, node: int) -> np.ndarray:
        key = self._graph.nodes[node].attributes[0].checkpoint_key
        try:
            return np.asarray(self._reader.get_tensor(key))
        except (tf.errors.OpError, RuntimeError, IndexError) as error:
            raise UserError(f"Cannot read {key} from {self._path}; it may be damaged.") from error

    def walk(self, node: int, path: str, seen: set[int]) -> Iterator[tuple[str, int]]:
        """Yields the path and id of each node from `node` down that is not in `seen`."""
        if node not in seen:
            seen.add(node)
            yield path, node
            children = self.get_children(node)
            for name in sorted(children, key=_get_dataflow_key):
                yield from self.walk(children[name], f"{path}/{name}", seen)

    def read_float_variables(self, node: int, path: str) -> dict[str, np.ndarray]:
        """Returns the values of the float variables under `node` by path, in dataflow order."""
        nodes = self.walk(node, path, set())
        values = {name: self.read_value(n) for name, n in nodes if self._graph.nodes[n].attributes}
        return {name: value for name, value in values.items() if value.dtype.kind == "f"}

    def find_owner(self, name: str | None) -> dict[str, int]:
        """Returns the children of the only PPO agent, or else of the only PPO policy.

        If `name` is not None, only that child of the root is searched.
        """
        roots = self.get_children(0)
        if name is not None and name not in roots:
            raise UserError(f"{self._path} has no {name!r}; it holds {', '.join(roots)}.")
        nodes = [self.get_children(n) for _, n in self.walk(roots[name] if name else 0, "", set())]
        for key in ("_actor_net", "_actor_network"):
            required_keys = {key, key.replace("actor", "value")}
            owners = {
                children[key]: children for children in nodes if required_keys <= children.keys()
            }
            if len(owners) > 1:
                raise UserError(f"{self._path} holds several; pass a name from {', '.join(roots)}.")
            if owners:
                return owners.popitem()[1]
        raise UserError(f"{self._path} holds no PPO agent or policy, only {', '.join(roots)}.")


def _get_dataflow_key(name: str) -> tuple[int, str]:
    """Returns the key that sorts attribute names in dataflow order, and numbers numerically."""
    name = name.lstrip("_")
    stage = (
        _LEADING_ATTRIBUTES.index(name) if name in _LEADING_ATTRIBUTES else len(_LEADING_ATTRIBUTES)
    )
    return stage, re.sub(r"\d+", lambda digits: digits[0].zfill(9), name)


def _match_network(
    graph: _ObjectGraph, node: int, network: NetworkLike, role: str
) -> list[_Assignment]:
    """Pairs the float variables of `network` with the values under `node`, checking shapes."""
    stored = graph.read_float_variables(node, role)
    variables = {
        path: v
        for path, v in model_variables.get_variables_by_path(network).items()
        if v.dtype.is_floating
    }
    paths = sorted(
        variables, key=lambda path: [_get_dataflow_key(component) for component in path.split("/")]
    )
    if len(paths) != len(stored):
        raise UserError(
            f"The {role} network has {len(paths)} weights, and {len(stored)} in the checkpoint; "
            f"{_HINT}."
        )
    for path, (stored_path, value) in zip(paths, stored.items(), strict=True):
        leaf_names = [p.rpartition("/")[2].lstrip("_") for p in (path, stored_path)]
        if variables[path].shape != value.shape or (
            leaf_names[0] != leaf_names[1] and leaf_names != ["std", "bias"]
        ):
            raise UserError(
                f"{role}/{path} of shape {variables[path].shape} does not match the checkpoint's "
                f"{stored_path} of shape {value.shape}; {_HINT}."
            )
    return [(variables[path], value) for path, value in zip(paths, stored.values(), strict=True)]


def _match_normalizer(
    graph: _ObjectGraph, children: dict[str, int], agent: PPOAgent, input_name: str
) -> list[_Assignment]:
    """Pairs the variables of the "observation" or "reward" normalizer with stored values."""
    attribute = f"_{input_name}_normalizer"
    normalizer, is_stored = getattr(agent, attribute), attribute in children
    if (normalizer is not None) != is_stored:
        raise UserError(f"The checkpoint has normalize_{input_name}s={is_stored}; {_HINT}.")
    if normalizer is None:
        return []
    assignments: list[_Assignment] = []
    for name in ("_count", "_avg", "_m2"):
        variables = getattr(normalizer, name)
        stored = list(
            graph.read_float_variables(graph.get_children(children[attribute])[name], name).values()
        )
        shapes = (
            [tuple(variable.shape) for variable in variables],
            [value.shape for value in stored],
        )
        if shapes[0] != shapes[1]:
            raise UserError(
                f"The agent normalizes {input_name}s of shapes {shapes[0]}, and the checkpoint "
                f"{shapes[1]}. TF-Agents also rescales integers and masks, which is not supported."
            )
        assignments += zip(variables, stored, strict=True)
    return assignments
