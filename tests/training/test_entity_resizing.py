"""Tests the specs of a policy for other numbers of entities."""

import numpy as np
import pytest
import tree

from tfa_ppo import PPOConfig
from tfa_ppo.errors import UserError
from tfa_ppo.specs.array_spec import BoundedArraySpec
from tfa_ppo.training.components import entity_resizing
from tfa_ppo.training.components.entity_resizing import PolicySpecs, SpecResizer

CONFIG = PPOConfig(entity_actions=("item:items",))
# The mask shapes for an entity action with `n` choices, between two other actions.
MASK_LAYOUTS = {
    "flat": lambda n: np.zeros(2 + n + 7),
    "by_head": lambda n: {"a": np.zeros(2), "item": np.zeros(n), "z": np.zeros(7)},
    "by_element": lambda n: tuple(map(np.zeros, (2, n, 3, 4))),
    "child": lambda n: {"a": np.zeros((n, 2)), "item": np.zeros(n), "z": np.zeros((n, 7))},
    "parent": lambda n: {"a": np.zeros(2), "item": np.zeros((2, n)), "z": np.zeros(7)},
}


def create_specs(row_count, mask_layout="flat", *, frames=(), maximum=1, mask_key="action_mask"):
    """Returns the specs of an environment whose entity action has two more choices than rows."""
    mask = MASK_LAYOUTS[mask_layout](row_count + 2)
    observation = {
        "items": BoundedArraySpec((*frames, row_count, 3), np.float32, 0, maximum),
        "context": BoundedArraySpec((*frames, 5), np.float32, 0, maximum),
        mask_key: tree.map_structure(lambda x: BoundedArraySpec(x.shape, np.int8, 0, 1), mask),
    }
    action = {
        "a": BoundedArraySpec((), np.int64, 0, 1),
        "item": BoundedArraySpec((), np.int64, -1, row_count),
        "z": BoundedArraySpec((2,), np.int64, 0, [2, 3]),
    }
    return PolicySpecs(observation, action)


def get_batch_shapes(specs):
    return {path: (6, *spec.shape) for path, spec in tree.flatten_with_path(specs.observation)}


@pytest.mark.parametrize("frames", [(), (2,)])
@pytest.mark.parametrize("row_count", [2, 3, 11])
@pytest.mark.parametrize("mask_layout", MASK_LAYOUTS)
def test_resized_specs_equal_those_of_larger_environment(mask_layout, row_count, frames):
    config = PPOConfig(entity_actions=CONFIG.entity_actions, frame_stack=max(frames, default=1))
    resizer = SpecResizer(config, create_specs(3, mask_layout, frames=frames))
    expected = create_specs(row_count, mask_layout, frames=frames)
    assert resizer.apply_limits(row_count, None) == expected
    assert resizer.match_environment(expected) == expected
    assert resizer.match_observation(get_batch_shapes(expected)) == expected


def test_resized_specs_keep_bounds_of_training():
    resizer = SpecResizer(CONFIG, create_specs(3))
    assert resizer.match_environment(create_specs(8, maximum=50)) == create_specs(8)


def test_custom_mask_takes_size_of_environment_and_rejects_max_entities():
    config = PPOConfig(
        entity_actions=CONFIG.entity_actions, mask_splitter=lambda x: (x, x["legal"])
    )
    resizer = SpecResizer(config, create_specs(3, mask_key="legal"))
    expected = create_specs(8, mask_key="legal")
    assert resizer.match_environment(expected) == expected
    assert resizer.match_observation(get_batch_shapes(expected)) == expected
    with pytest.raises(UserError, match=r"max_entities .* mask_splitter"):
        resizer.apply_limits(8, None)


@pytest.mark.parametrize(
    ("config", "max_entities", "message"),
    [(PPOConfig(), 8, "this run has none"), (CONFIG, 10**13, "lower max_entities")],
)
def test_invalid_max_entities_raises(config, max_entities, message):
    description = {"groups": {"policy": create_specs(3).to_json()}}
    with pytest.raises(UserError, match=message):
        entity_resizing.resize_description(config, description, max_entities)
