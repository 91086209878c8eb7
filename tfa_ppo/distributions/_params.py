"""Converts TFP objects to and from their constructor arguments, for `distributions.utils`."""

import dataclasses
import inspect
from collections.abc import Iterator, Mapping
from typing import Any

import tensorflow as tf
import tree

from tfa_ppo._core.nests import Nest
from tfa_ppo.errors import UserError


@dataclasses.dataclass
class Params:
    """The class of a distribution, bijector or linear operator, and its arguments."""

    type_: type
    params: dict[str, Any]


def get_parameters(value: object) -> Params:
    """Returns the class and non-default constructor arguments of a TFP object, recursively."""
    arguments = getattr(value, "parameters", None)
    if not isinstance(arguments, Mapping):
        raise TypeError(f"value.parameters must be a dict, but is {arguments!r} for {value!r}.")

    def convert_leaf(leaf: object) -> object:
        return leaf if getattr(leaf, "parameters", None) is None else get_parameters(leaf)

    signature = inspect.signature(type(value).__init__).parameters
    nondefault_arguments = {
        name: tf.nest.map_structure(convert_leaf, argument)
        for name, argument in arguments.items()
        if name not in signature or not _is_default(argument, signature[name].default)
    }
    return Params(type(value), nondefault_arguments)


def _is_default(argument: object, default: object) -> bool:
    return argument is default or (isinstance(argument, str) and argument == default)


def make_from_parameters(value: Params) -> Any:
    """The inverse of `get_parameters`."""

    def build(leaf: object) -> object:
        return make_from_parameters(leaf) if isinstance(leaf, Params) else leaf

    return value.type_(**tf.nest.map_structure(build, value.params))


def parameters_to_dict(value: Params, tensors_only: bool = False) -> dict[str, Any]:
    """Returns the arguments in `value` as nested dicts.

    Args:
        value: The result of `get_parameters`. The leaves of a nested argument get keys like
            `name:0`.
        tensors_only: Whether to omit arguments that are not tensors, type specs or `Params`.
    """
    return {
        key: parameters_to_dict(leaf, tensors_only) if isinstance(leaf, Params) else leaf
        for key, leaf in _iterate_leaves(value)
        if not tensors_only or isinstance(leaf, Params | tf.TypeSpec) or tf.is_tensor(leaf)
    }


def merge_to_parameters_from_dict(value: Params, params_dict: Mapping[str, Any] | None) -> Params:
    """Returns a copy of `value` with arguments replaced by those in `params_dict`.

    Args:
        value: The result of `get_parameters`.
        params_dict: New arguments, with keys as in `parameters_to_dict`. Omitted ones are kept.
    """
    leaves, overrides = dict(_iterate_leaves(value)), params_dict or {}
    if unknown := sorted(overrides.keys() - leaves.keys()):
        raise UserError(f"params_dict has the keys {unknown}; choose from {sorted(leaves)}.")
    merged = [
        merge_to_parameters_from_dict(leaf, overrides.get(key))
        if isinstance(leaf, Params)
        else overrides.get(key, leaf)
        for key, leaf in leaves.items()
    ]
    return Params(value.type_, tree.unflatten_as(value.params, merged))


def _iterate_leaves(value: Params) -> Iterator[tuple[str, Nest]]:
    """Yields `(key, leaf)` for each argument's leaves; a nested leaf's key is `name:path`."""
    for (name, *path), leaf in tree.flatten_with_path(value.params):
        yield f"{name}:{'/'.join(map(str, path))}" if path else name, leaf
