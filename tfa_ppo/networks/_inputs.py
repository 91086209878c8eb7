"""Validates a network's inputs against its spec, and creates example inputs."""

from collections.abc import Sequence

import numpy as np
import tensorflow as tf

from tfa_ppo._core import spec_checks
from tfa_ppo._core.nests import STRUCTURE_ERRORS, Layout, ValueNest
from tfa_ppo._core.spec_checks import SpecNest
from tfa_ppo.errors import UserError
from tfa_ppo.specs import array_spec
from tfa_ppo.utils import nest_utils


def flatten_inputs(inputs: ValueNest, spec: SpecNest) -> list[tf.Tensor]:
    """Returns the input for each leaf of `spec`, ignoring dict keys that `spec` lacks."""
    return spec_checks.flatten_like(
        spec, nest_utils.prune_extra_keys(spec, inputs), "network input"
    )


def get_outer_rank(inputs: ValueNest, spec: SpecNest) -> int:
    """Validates each field's shape, and returns the number of dimensions before those of `spec`."""
    return nest_utils.get_outer_rank(nest_utils.prune_extra_keys(spec, inputs), spec)


def get_bounds(spec: spec_checks.Spec) -> tuple[np.ndarray, np.ndarray]:
    """Returns the float64 minimum and maximum in the shape of `spec`; infinite if unbounded."""
    dtype = tf.as_dtype(spec.dtype)
    if dtype.is_bool:
        low, high = 0, 1
    else:
        low, high = getattr(spec, "minimum", dtype.min), getattr(spec, "maximum", dtype.max)
    # Specs store an infinite bound as their dtype's limit.
    limit = min(float(dtype.max), 1e30) if dtype.is_floating else 2**31 - 2
    shape = [size or 1 for size in spec.shape]
    lows, highs = (np.broadcast_to(np.asarray(bound, np.float64), shape) for bound in (low, high))
    return np.where(lows <= -limit, -np.inf, lows), np.where(highs >= limit, np.inf, highs)


def flatten_to_layout(layout: Layout, nest: object, argument_name: str) -> Sequence[ValueNest]:
    """Returns the substructure of `nest` at each leaf of `layout`.

    Args:
      layout: The structure of a nest of layers.
      nest: Inputs, states or specs whose top levels have that structure.
      argument_name: The name of the nest of layers, for the error message.
    """
    if type(layout.structure) in (list, tuple) and isinstance(nest, tuple):
        nest = tuple(nest)  # Layers in a list or tuple also match a namedtuple of fields.
    try:
        return layout.flatten(nest)
    except STRUCTURE_ERRORS:
        expected, actual = (
            tf.nest.map_structure(lambda _: ".", structure)
            for structure in (layout.structure, nest)
        )
        raise UserError(
            f"{argument_name} has the structure {expected}, but the input has {actual}; the "
            "structures must match."
        ) from None


def create_example_batch(spec: SpecNest, batch_size: int) -> ValueNest:
    """Returns a deterministic batch of small inputs, with non-negative integers for embeddings."""
    generator = np.random.default_rng(0)

    def sample_leaf(leaf: tf.TensorSpec) -> tf.Tensor:
        shape = [1 if size is None else size for size in leaf.shape]
        if leaf.dtype == tf.string or 0 in shape:
            return tf.zeros([batch_size, *shape], leaf.dtype)
        limits = (-1, 2) if leaf.dtype.is_floating else (0, 1)
        low, high = (np.clip(limit, *get_bounds(leaf)) for limit in limits)
        sample_spec = array_spec.BoundedArraySpec(shape, leaf.dtype.as_numpy_dtype, low, high)
        return tf.constant(array_spec.sample_spec_nest(sample_spec, generator, [batch_size]))

    return tf.nest.map_structure(sample_leaf, spec)
