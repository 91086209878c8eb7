"""Tests the resolution of `entity_fields` and `entity_actions` against specs."""

import numpy as np
import pytest

from tfa_ppo._core.entities import EntityAction, EntityField, EntityLayout, resolve_layout
from tfa_ppo.errors import UserError
from tfa_ppo.specs.array_spec import ArraySpec, BoundedArraySpec


def create_discrete(choice_count, start=0):
    return BoundedArraySpec((), np.int64, start, start + choice_count - 1)


GRAPH = {
    "nodes": ArraySpec((6, 3), np.float32, "roads:graph"),
    "edges": ArraySpec((9, 2), np.float32),
    "edge_links": ArraySpec((9, 2), np.int32),
}
OBSERVATION = {
    "action_mask": ArraySpec((4, 2), np.int8),
    "context": ArraySpec((2,), np.float32),
    "jobs": ArraySpec((5, 3), np.float32, "jobs:sequence"),
    "roads": GRAPH,
    "store": {"products": ArraySpec((4, 2), np.int32)},
    "volume": ArraySpec((3, 4, 2), np.float32),
}
ACTION = {
    "job": create_discrete(7),
    "pair": BoundedArraySpec((2,), np.int64, 0, 5),
    "product": create_discrete(6, start=-2),
    "quantity": BoundedArraySpec((), np.float32, 0, 9),
    "switch": create_discrete(3),
}


def test_layout_has_converted_spaces_and_named_fields():
    layout = resolve_layout(OBSERVATION, ACTION, (), ("product:store/products", "job:jobs"))
    assert layout == EntityLayout(
        (
            EntityField(("jobs",), "sequence"),
            EntityField(("roads", "nodes"), "graph", ("roads", "edges"), ("roads", "edge_links")),
            EntityField(("store", "products")),
        ),
        (EntityAction(("product",), ("store", "products"), 2), EntityAction(("job",), ("jobs",))),
    )
    assert [field.name for field in layout.fields] == ["jobs", "roads", "store/products"]


@pytest.mark.parametrize(
    ("observation_spec", "path"), [(ArraySpec((6, 3), np.float32), ()), (GRAPH, ("nodes",))]
)
def test_root_leaves_are_named_observation_and_action(observation_spec, path):
    layout = resolve_layout(
        observation_spec, create_discrete(6), ("observation",), ("action:observation",)
    )
    assert [field.path for field in layout.fields] == [path]
    assert layout.actions == (EntityAction((), path, 0),)


@pytest.mark.parametrize("name", ["jobs", "observation/jobs"])
def test_name_may_omit_key_that_mask_wrapper_adds(name):
    spec = {
        "observation": {"jobs": ArraySpec((5, 3), np.float32)},
        "action_mask": ArraySpec((5,), np.int8),
    }
    layout = resolve_layout(spec, create_discrete(5), (name,), (f"action:{name}",))
    assert layout.fields == (EntityField(("observation", "jobs")),)


def test_frame_stack_counts_rows_on_second_axis():
    layout = resolve_layout(
        ArraySpec((3, 5, 2), np.float32),
        create_discrete(6),
        entity_actions=("action:observation",),
        frame_stack=3,
    )
    assert layout.actions[0].option_count == 1


@pytest.mark.parametrize(
    ("fields", "actions", "message"),
    [
        (("products",), (), "entity_fields names 'products'.*Did you mean store/products"),
        (("action_mask",), (), "entity_fields names 'action_mask'"),
        (("roads/edges",), (), "entity_fields names 'roads/edges'"),
        (("context",), (), r"'context' is float32 with shape \(2,\)"),
        (("volume",), (), r"'volume' is float32 with shape \(3, 4, 2\)"),
        ((), ("job",), "expected ACTION:FIELD"),
        ((), ("jobs:jobs",), "entity_actions names 'jobs'.*Did you mean job"),
        ((), ("job:job",), "entity_actions names 'job'.*Did you mean jobs"),
        ((), ("job:jobs", "job:roads"), "'job' twice"),
        ((), ("quantity:jobs",), "must be a Discrete space"),
        ((), ("pair:jobs",), "must be a Discrete space"),
        ((), ("switch:store/products",), "has 3 choices, but 'store/products' has 4 rows"),
    ],
)
def test_invalid_setting_raises(fields, actions, message):
    with pytest.raises(UserError, match=message):
        resolve_layout(OBSERVATION, ACTION, fields, actions, frame_stack=1)


@pytest.mark.parametrize(
    ("spec", "message"),
    [
        (ArraySpec((2, 5, 3), np.float32, "jobs:sequence"), "frame_stack.*Sequence space"),
        (ArraySpec((5, 3, 2), np.uint8), "frame_stack.*uint8.*entity_fields"),
    ],
)
def test_unsupported_frame_stack_raises(spec, message):
    with pytest.raises(UserError, match=message):
        resolve_layout(spec, create_discrete(5), ("observation",), frame_stack=2)
