"""SavedModel export utilities: valid names and keys, flat signatures and serving-time seeds."""

import contextlib
import operator
import re
from collections.abc import Callable, Iterable, Mapping

import numpy as np
import tensorflow as tf
import tree

from tfa_ppo._core import random_stream, spec_checks
from tfa_ppo._core.nests import Layout, Nest, ValueNest
from tfa_ppo._core.spec_checks import SpecNest
from tfa_ppo.errors import TrainingError

type ConcreteFunction = tf.types.experimental.ConcreteFunction


def use_serving_seeds(seed: int | None = None) -> contextlib.AbstractContextManager[None]:
    """Returns a context in which traced policies sample from an op that is seeded on load.

    With their saved counters, all replicas of a model would sample the same actions.

    Args:
        seed: If set, every loaded copy samples the same sequence.
    """

    def sample_seed(_: random_stream.RandomStream) -> tf.Tensor:
        if seed is not None:
            return tf.random.uniform([2], maxval=2**31 - 1, dtype=tf.int32, seed=seed)
        # The raw op, because `tf.random.uniform` would store the global seed in the graph.
        return tf.raw_ops.RandomUniformInt(shape=[2], minval=0, maxval=2**31 - 1)

    return random_stream.override_seeds(sample_seed)


def validate_finite(variables: Iterable[tuple[str, tf.Variable]]) -> None:
    """Raises if any of the `(name, variable)` pairs contains NaN or infinity."""
    for name, variable in variables:
        if variable.dtype.is_floating and not np.isfinite(variable.numpy()).all():
            raise TrainingError(
                f"The weight {name} holds NaN or infinity, so the policy was not saved; use an "
                "earlier checkpoint."
            )


def deduplicate_names(names: Iterable[str]) -> list[str]:
    """Returns `names`, numbering those that collide since TensorFlow ignores case and symbols."""
    names_by_key: dict[str, str] = {}
    for name in names:
        unique_name, count = name, 1
        while (normalized := re.sub(r"\W", "_", unique_name.lower())) in names_by_key:
            count += 1
            unique_name = f"{name}_{count}"
        names_by_key[normalized] = unique_name
    return list(names_by_key.values())


def get_input_names(nest: object) -> list[str]:
    """Returns a unique, valid graph node name for each leaf, such as `observation/pos`."""
    return deduplicate_names(
        re.sub(r"[^A-Za-z0-9_./>-]|/\Z", "_", path) for path in _list_paths(nest)
    )


def stringify_keys(nest: object) -> Nest:
    """Returns `nest` with every dict key converted to a string, as a SavedModel requires."""
    if isinstance(nest, Mapping):
        children = {str(key): stringify_keys(child) for key, child in nest.items()}
        is_unchanged = all(
            type(key) is str and children[key] is child for key, child in nest.items()
        )
        return nest if is_unchanged else children
    if not isinstance(nest, list | tuple):
        return nest
    items = [stringify_keys(item) for item in nest]
    if all(map(operator.is_, items, nest)):
        return nest
    return nest.__class__(*items) if hasattr(nest, "_fields") else nest.__class__(items)


def restore_keys(structure: object, nest: object) -> Nest:
    """Returns `nest`, whose keys were converted to strings, with the keys of `structure`."""
    layout, entries = Layout(structure), tree.flatten_with_path(nest)
    if layout.paths == [path for path, _ in entries]:
        return nest
    leaves_by_path = {tuple(map(str, path)): leaf for path, leaf in entries}
    return layout.pack(leaves_by_path[tuple(map(str, path))] for path in layout.paths)


def flatten_by_path(outputs: ValueNest) -> dict[str, tf.Tensor]:
    """Returns the tensors of `outputs` by unique nest path. A single tensor is "output"."""
    leaves = zip(deduplicate_names(_list_paths(outputs)), tf.nest.flatten(outputs), strict=True)
    return {path or "output": leaf for path, leaf in leaves}


def _list_paths(nest: object) -> list[str]:
    return [spec_checks.join_path(path) for path, _ in tree.flatten_with_path(nest)]


def trace_flat_signature(
    fn: Callable[..., ValueNest],
    specs: list[SpecNest],
    name_outputs: Callable[[Nest], dict[str, tf.Tensor]] = flatten_by_path,
) -> ConcreteFunction:
    """Traces `fn` as a serving signature, which takes named tensors and returns a flat dict.

    Args:
        fn: Takes one nest for each element of `specs`.
        specs: The named specs of its positional arguments.
        name_outputs: Converts its result to a flat dict.
    """

    def call_with_leaves(*leaves: tf.Tensor) -> dict[str, tf.Tensor]:
        return name_outputs(fn(*tf.nest.pack_sequence_as(specs, leaves)))

    function = tf.function(
        call_with_leaves, input_signature=tf.nest.flatten(specs), autograph=False
    )
    return function.get_concrete_function()
