"""Specs and helpers that the tests of logs share."""

import numpy as np
import tree
from gymnasium import spaces

from tfa_ppo._core import entities
from tfa_ppo._env_runtime import entity_spaces, gym_spaces
from tfa_ppo._env_runtime.adapter_options import AdapterOptions, EntityOptions
from tfa_ppo._logs import batches, sources
from tfa_ppo.specs.array_spec import ArraySpec
from tfa_ppo.trajectories.trajectory import Trajectory


def create_box(*shape):
    return spaces.Box(-np.inf, np.inf, shape)


def create_spec(observation_space, action_space):
    """Returns the specs of a row, with at most 3 entities and 4 edges."""
    action = gym_spaces.convert_space_to_spec(action_space, "action")
    options = AdapterOptions(entities=EntityOptions(max_entities=3, max_edges=4))
    observation = entity_spaces.convert_observation_space(observation_space, action, options)
    integer, number = ArraySpec((), np.int32), ArraySpec((), np.float32)
    return Trajectory(integer, observation, action, (), integer, number, number)


ORDER_SPACE = spaces.Dict(product=spaces.Discrete(4), quantity=spaces.Box(1, 24, (1,)))
SCALAR_SPEC = create_spec(create_box(1), spaces.Discrete(3))
CONTEXT_SPEC = create_spec(spaces.Dict(context=create_box(2)), ORDER_SPACE)
PRODUCTS_SPEC = create_spec(
    spaces.Dict(products=create_box(3, 2), cash=create_box(), action_mask=spaces.MultiBinary(4)),
    ORDER_SPACE,
)


def read_log(path, spec, columns=None, **options):
    """Returns all rows of `path` as one batch. In `PRODUCTS_SPEC`, `product` selects an entity."""
    actions = ["product:products"] if spec is PRODUCTS_SPEC else []
    layout = entities.resolve_layout(spec.observation, spec.action, (), actions)
    stream = sources.read_batches(path, spec, columns=columns, entity_layout=layout, **options)
    return batches.concatenate_batches(list(stream))


def assert_nests_equal(actual, expected):
    tree.map_structure(lambda *leaves: np.testing.assert_array_equal(*leaves), actual, expected)
