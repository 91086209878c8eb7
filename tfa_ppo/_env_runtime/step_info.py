"""Action masks and scalars in an environment's `info`, and sampling of legal actions."""

import math
from collections.abc import Iterable, Mapping

import numpy as np
import tree

from tfa_ppo._core import action_masks
from tfa_ppo._core.nests import Nest, ValueNest
from tfa_ppo._core.spec_checks import SpecNest
from tfa_ppo.errors import UserError
from tfa_ppo.specs.array_spec import ArraySpec, BoundedArraySpec, is_bounded

MASK_KEY = action_masks.KEY
_SCALAR_TYPES = (float, int, np.floating, np.integer, np.bool_)

type Info = Mapping[str, object]
type ScalarTotals = dict[str, list[float]]  # name -> [sum, count]


def supports_mask(observation_spec: SpecNest, action_spec: SpecNest) -> bool:
    """Whether there is a discrete action to mask, and no mask in the observation already."""
    return _has_discrete_action(action_spec) and not action_masks.has_mask(observation_spec)


def get_mask(info: Info | None) -> ValueNest:
    """Returns the action mask in `info`, which is required once the first info had one."""
    if not info or info.get(MASK_KEY) is None:
        raise UserError(f"info has an {MASK_KEY!r} at reset but not at every later step")
    return info[MASK_KEY]


def flatten_mask(mask: ValueNest) -> np.ndarray:
    """Flattens a mask, or a nest of per-head masks, into one vector, without validating it."""
    if isinstance(mask, np.ndarray) and mask.dtype != object:
        return mask.ravel()
    if isinstance(mask, list) and mask and isinstance(mask[0], _SCALAR_TYPES):
        return np.array(mask)
    leaves = tree.flatten(mask.tolist() if isinstance(mask, np.ndarray) else mask)
    return np.concatenate([np.ravel(leaf) for leaf in leaves])


def create_all_legal_mask(mask: Nest, action_spec: SpecNest) -> ValueNest:
    """Returns int8 ones that allow every action, in the form of `mask` in an observation.

    That is one vector, unless a head's mask is conditional.
    """
    if isinstance(mask, Mapping):
        validate_mask_keys(mask, action_spec)
    return create_conditional_mask(mask, action_spec) or np.ones(len(flatten_mask(mask)), np.int8)


def create_conditional_mask(mask: ValueNest, action_spec: SpecNest) -> ValueNest:
    """Returns a nest of int8 ones like `mask` if a head's mask is conditional, or else None."""

    def create_ones(subtree: Nest) -> ValueNest:
        if isinstance(subtree, Mapping):
            return {key: create_ones(child) for key, child in subtree.items()}
        if isinstance(subtree, tuple):
            return tuple(map(create_ones, subtree))
        return np.ones(np.shape(subtree), np.int8)

    if not isinstance(mask, Mapping | tuple | list):
        return None
    try:
        ones = create_ones(tuple(mask) if isinstance(mask, list) else mask)
    except ValueError:  # A ragged list holds the masks of one head's elements.
        return None
    shapes = [leaf.shape for leaf in tree.flatten(ones)]
    return ones if action_masks.find_dependency(shapes, action_spec) else None


def convert_mask(mask: ValueNest, all_legal_mask: ValueNest) -> ValueNest:
    """Flattens `mask` if `all_legal_mask` is one vector; a conditional mask needs its shapes."""
    return flatten_mask(mask) if isinstance(all_legal_mask, np.ndarray) else mask


def validate_mask_keys(mask: Mapping[str, ValueNest], action_spec: SpecNest) -> None:
    """Raises `UserError` unless the keys of `mask` identify the discrete heads of `action_spec`."""
    if isinstance(action_spec, Mapping):
        heads = [key for key, spec in action_spec.items() if _has_discrete_action(spec)]
        if set(mask) != set(heads):
            raise UserError(
                f"{MASK_KEY} has keys {list(mask)}, but the discrete actions are {heads}"
            )
    elif list(mask) != sorted(mask):
        raise UserError(
            f"{MASK_KEY} has keys {list(mask)}, but the action space has none; give a tuple of "
            "masks, in the order of the actions"
        )


def _has_discrete_action(action_spec: SpecNest) -> bool:
    return any(np.dtype(spec.dtype).kind != "f" for spec in tree.flatten(action_spec))


def attach_mask(
    observation: ValueNest, mask: ValueNest, all_legal_mask: ValueNest
) -> dict[str, ValueNest]:
    """Returns `{"observation": observation, "action_mask": convert_mask(...)}`."""
    return {"observation": observation, MASK_KEY: convert_mask(mask, all_legal_mask)}


def attach_mask_spec(observation_spec: SpecNest, all_legal_mask: ValueNest) -> dict[str, SpecNest]:
    """Returns the spec of `attach_mask`'s result."""
    mask_spec = tree.map_structure(
        lambda leaf: BoundedArraySpec(leaf.shape, np.int8, 0, 1, MASK_KEY), all_legal_mask
    )
    return {"observation": observation_spec, MASK_KEY: mask_spec}


def add_to_total(totals: ScalarTotals, name: str, total: float, count: int) -> None:
    """Adds the sum `total` of `count` values to `totals[name]`."""
    entry = totals.setdefault(name, [0.0, 0])
    entry[0] += total
    entry[1] += count


def add_scalars(totals: ScalarTotals, info: Info, final: bool) -> None:
    """Adds each scalar in one step's `info` to `totals`.

    Args:
        totals: Updated in place. A scalar in a nested dict has the key `<outer>/<inner>`.
        info: The info of one environment.
        final: Whether the step ends an episode. Each scalar is then also added as `final/<key>`.
    """
    for key, value in info.items():
        if isinstance(value, _SCALAR_TYPES) or (
            type(value) is np.ndarray and not value.ndim and value.dtype.kind in "biuf"
        ):
            try:
                entry = totals[key]
            except KeyError:
                entry = totals.setdefault(str(key), [0.0, 0])
            entry[0] += float(value)
            entry[1] += 1
            if final:
                add_to_total(totals, f"final/{key}", float(value), 1)
        elif isinstance(value, dict) and key != MASK_KEY:
            add_scalars(totals, {f"{key}/{inner}": item for inner, item in value.items()}, final)


def compute_means(totals_by_env: Iterable[ScalarTotals]) -> dict[str, float]:
    """Merges the totals of several environments into means.

    Non-finite means are omitted, because JSON cannot represent them.
    """
    merged: ScalarTotals = {}
    for totals in totals_by_env:
        for name, (total, count) in totals.items():
            add_to_total(merged, name, total, int(count))
    return {
        name: value_sum / value_count
        for name, (value_sum, value_count) in sorted(merged.items())
        if value_count and math.isfinite(value_sum)
    }


def sample_legal_action(
    action_spec: SpecNest, mask: ValueNest, rng: np.random.Generator
) -> ValueNest:
    """Samples one unbatched action.

    Args:
        action_spec: A nest of array specs.
        mask: The mask of the legal discrete values, flat or nested, or None if all are legal.
        rng: The source of randomness.
    """
    specs = tree.flatten(action_spec)
    actions = [_sample_leaf(spec, rng) for spec in specs]
    if mask is None:
        return tree.unflatten_as(action_spec, actions)
    mask = action_masks.flatten_with_sampled_parent(mask, action_spec, rng)
    heads = [
        (action, element_index, int(low), int(high) - int(low) + 1)
        for spec, action in zip(specs, actions, strict=True)
        if action.dtype.kind != "f"
        for element_index, (low, high) in enumerate(
            np.broadcast(spec.minimum, spec.maximum + 0 * action)
        )
    ]
    expected_size, start = sum(head[-1] for head in heads), 0
    if len(mask) != expected_size:
        raise UserError(
            f"the action mask has {len(mask)} entries, but there are {expected_size} choices"
        )
    for action, element_index, low, size in heads:
        legal_indices = np.flatnonzero(mask[start : start + size])
        if not len(legal_indices):
            raise UserError(
                "the action mask allows no action (entity_actions also masks absent entities), "
                "though the episode has not ended"
            )
        action.flat[element_index] = low + rng.choice(legal_indices)
        start += size
    return tree.unflatten_as(action_spec, actions)


def _sample_leaf(spec: ArraySpec, rng: np.random.Generator) -> np.ndarray:
    """Samples uniformly if `spec` is bounded, and otherwise normally, like an untrained policy.

    A stored multi-agent run's scores against random opponents, and thus its best policy, depend on
    these exact draws, so `sample_spec_nest` cannot replace this function.
    """
    low, high = (spec.minimum, spec.maximum) if is_bounded(spec) else (np.array(-1), np.array(1))
    if spec.dtype.kind != "f":
        return np.array(rng.integers(low, high, spec.shape, endpoint=True), spec.dtype)
    low, high = low.astype(float), high.astype(float)
    normal = np.clip(rng.standard_normal(spec.shape), low, high)
    bounded = (low > -1e30) & (high < 1e30)
    uniform = rng.uniform(np.where(bounded, low, 0), np.where(bounded, high, 0), spec.shape)
    return np.array(np.where(bounded, uniform, normal), spec.dtype)
