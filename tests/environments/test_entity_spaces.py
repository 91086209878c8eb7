"""Tests the conversion of `Sequence` and `Graph` observations to padded arrays."""

import contextlib
import functools

import gymnasium
import numpy as np
import pytest
import tree
from gymnasium import spaces as gs
from gymnasium.utils.env_checker import data_equivalence
from gymnasium.vector import AutoresetMode

from tests.environments import entity_envs
from tfa_ppo._env_runtime import entity_spaces
from tfa_ppo._env_runtime.adapter_options import AdapterOptions, EntityOptions
from tfa_ppo._env_runtime.entity_padding import EntityPadder
from tfa_ppo._env_runtime.spec_validator import require_spec_match
from tfa_ppo.environments.loading import EnvironmentSource
from tfa_ppo.errors import TrainingError, UserError
from tfa_ppo.specs import _serialization
from tfa_ppo.specs.array_spec import BoundedArraySpec

FEATURE_SPACES = [
    gs.Box(1, 2, (2, 2)),
    gs.Box(-1, 1, (1,), np.float64),
    gs.Box(2**40, 2**41, (2,), np.int64),
    gs.Discrete(3, start=-1),
    gs.Discrete(1000),
    gs.MultiDiscrete([2, 3], start=[4, 0]),
    gs.MultiBinary(3),
    gs.Dict(z=gs.Discrete(2), a=gs.Tuple((gs.Box(0, 1, (2,)), gs.MultiBinary(2)))),
]
BOX = gs.Box(0, 9, (2,))
GRAPH = gs.Graph(BOX, gs.Discrete(2))


def create_spec(space, action_spec=(), **options):
    options = AdapterOptions(entities=EntityOptions(**options))
    return entity_spaces.convert_observation_space(space, action_spec, options)


def assert_round_trip(space, value):
    # Through JSON, as a stored run has it.
    spec = _serialization.from_json(_serialization.to_json(create_spec(space, max_entities=5)))
    padder = EntityPadder(spec)
    padded = padder.pad(value)
    require_spec_match(spec, padded, "observation", exact_dtype=True, bounds=True)
    restored = padder.unpad(padded)
    assert space.contains(restored)
    for actual, expected in zip(tree.flatten(restored), tree.flatten(value), strict=True):
        np.testing.assert_array_equal(actual, expected, strict=True)


@pytest.mark.parametrize("stack", [False, True])
@pytest.mark.parametrize("features", FEATURE_SPACES, ids=str)
def test_unpad_restores_sequence(features, stack):
    sequence = gs.Sequence(features, stack=stack, seed=0)
    for count in (1, 3, 5):
        assert_round_trip(sequence, sequence.sample(mask=(count, None)))
    nested = gs.Dict(a=gs.Tuple((gs.Discrete(2), sequence)))
    assert_round_trip(nested, {"a": (np.int64(1), sequence.sample(mask=(2, None)))})


@pytest.mark.parametrize("edge_space", [None, BOX, gs.Discrete(3)], ids=str)
@pytest.mark.parametrize("node_space", FEATURE_SPACES, ids=str)
def test_unpad_restores_graph(node_space, edge_space):
    space = gs.Graph(node_space, edge_space, seed=0)
    assert_round_trip(space, space.sample(num_nodes=4, num_edges=7 if edge_space else None))


def test_sequence_has_presence_column_and_one_hot_features():
    space = gs.Sequence(gs.Dict(size=BOX, type=gs.Discrete(3, start=1)))
    padder = EntityPadder(create_spec(space, max_entities=3))
    padded = padder.pad(({"size": [0, 0], "type": 3}, {"size": [4, 5], "type": 1}))
    assert padded.tolist() == [[1, 0, 0, 0, 0, 1], [1, 4, 5, 1, 0, 0], [0] * 6]
    assert not padder.pad(()).any()
    assert padder.unpad(padder.pad(())) == ()


def test_graph_may_lack_edges_or_edge_features():
    nodes = np.float32([[1, 2], [0, 0]])
    pad = EntityPadder(create_spec(gs.Graph(BOX, None), max_entities=3, max_edges=2)).pad
    padded = pad(gs.GraphInstance(nodes, None, np.array([[1, 0]])))
    assert tree.map_structure(np.ndarray.tolist, padded) == {
        "nodes": [[1, 1, 2], [1, 0, 0], [0, 0, 0]],
        "edges": [[1], [0]],
        "edge_links": [[1, 0], [0, 0]],
    }
    padded = EntityPadder(create_spec(GRAPH)).pad(gs.GraphInstance(nodes, None, None))
    assert not padded["edges"].any()


@pytest.mark.parametrize(
    ("options", "row_count", "edge_count"),
    [
        ({}, 32, 256),
        ({"entity_actions": ("move:map",)}, 7, 56),
        ({"entity_actions": ("move:other",)}, 32, 256),
        ({"entity_actions": ("move:map",), "max_entities": 9, "max_edges": 5}, 9, 5),
    ],
)
def test_default_limits(options, row_count, edge_count):
    action_spec = {"move": BoundedArraySpec((), np.int64, 2, 8)}
    spec = create_spec(gs.Dict(map=GRAPH), action_spec, **options)["map"]
    assert (spec["nodes"].shape[0], spec["edge_links"].shape[0]) == (row_count, edge_count)


def make_graph(node_count=2, edges=(0,), links=((0, 1),)):
    return gs.GraphInstance(np.ones((node_count, 2)), np.array(edges), np.array(links))


@pytest.mark.parametrize(
    ("space", "value", "message"),
    [
        (gs.Sequence(BOX), [[0, 0]] * 4, "4 entities, but max_entities is 3; set --max_entities=4"),
        (gs.Sequence(BOX), [[0, 0], [0]], r"shape \(1,\), but the spec has shape \(2,\)"),
        (gs.Sequence(BOX), None, "is None, but its space requires a tuple"),
        (gs.Sequence(BOX, stack=True), np.ones((2, 1)), r"shape \(2, 1\)"),
        (gs.Sequence(gs.Discrete(2)), (0, 2), r"holds 2, outside its bounds \[0, 1\]"),
        (gs.Sequence(gs.Discrete(2)), (0.5,), "value 0.5"),
        (GRAPH, make_graph(4), "4 nodes, but max_entities is 3"),
        (GRAPH, make_graph(2, [0] * 3, [(0, 1)] * 3), "3 edges, but max_edges is 2"),
        (GRAPH, make_graph(2, [0, 0], [(0, 1), (2, 0)]), r"links\[1\] .* index 2, .* has 2 nodes"),
        (GRAPH, make_graph(links=[(0, -1)]), "node index -1"),
        (GRAPH, make_graph(links=[(0.0, 1.0)]), "dtype float64"),
        (GRAPH, make_graph(edges=[0, 1]), "features for 2 edges, but 1 edge_links"),
        (GRAPH, {"nodes": np.ones((2, 2))}, "is a dict, but its space requires a .*GraphInstance"),
        (gs.Graph(BOX, None), make_graph(), "its edge_space is None"),
    ],
)
def test_invalid_value_error_names_field(space, value, message):
    padder = EntityPadder(create_spec(gs.Dict(jobs=space), max_entities=3, max_edges=2))
    with pytest.raises(UserError, match=f"observation/jobs.*{message}"):
        padder.pad({"jobs": value})


def test_oversized_limit_raises():
    with pytest.raises(UserError, match="max_entities"):
        create_spec(GRAPH, max_entities=10**12)


def test_nested_sequences_raise():
    with pytest.raises(UserError, match="observation/route is a Sequence space inside"):
        create_spec(gs.Sequence(gs.Dict(route=gs.Sequence(BOX))))


def open_batch(env, *, max_entities=4, workers=0, **env_kwargs):
    source = EnvironmentSource(env, env_kwargs=env_kwargs, max_entities=max_entities)
    return contextlib.closing(source.batched(2, workers=workers))


def run_steps(env, step_count):
    return [env.step(np.array([0, 1])) for _ in range(step_count)]


def test_count_over_limit_raises():
    with pytest.raises(
        (UserError, TrainingError), match=r"has [89] entities, but max_entities is 4"
    ):
        open_batch(entity_envs.Queue, max_jobs=9)


@pytest.mark.parametrize(
    ("env_class", "workers"), [(entity_envs.Queue, 0), (entity_envs.Network, 1)]
)
def test_resume_is_exact(env_class, workers):
    with open_batch(env_class) as env, open_batch(env_class, workers=workers) as resumed_env:
        env.reset()
        run_steps(env, 5)
        assert resumed_env.set_state(env.get_state()) is None
        assert data_equivalence(run_steps(resumed_env, 6), run_steps(env, 6), exact=True)


class UnbatchableVectorEnv(gymnasium.vector.SyncVectorEnv):
    """A pool uses the sub-environments only of `SyncVectorEnv` itself."""


@pytest.mark.parametrize("mode", AutoresetMode)
@pytest.mark.parametrize("env_class", [entity_envs.Queue, entity_envs.Network])
def test_vector_env_pads_each_observation(env_class, mode):
    observations = []

    def record_observation(observation):
        observations.append(observation)
        return observation

    def create_env():
        return gymnasium.wrappers.TransformObservation(env_class(), record_observation, None)

    create_vector_env = functools.partial(
        UnbatchableVectorEnv, [create_env] * 2, autoreset_mode=mode
    )
    with open_batch(create_vector_env) as env:
        padder, time_steps = EntityPadder(env.observation_spec()), [env.reset(), *run_steps(env, 8)]

    def serialize(observation):
        return b"".join(leaf.tobytes() for leaf in tree.flatten(observation))

    actual = {
        serialize(tree.map_structure(lambda leaf, index=index: leaf[index], step.observation))
        for step in time_steps
        for index in range(2)
    }
    assert len(actual) == 18
    assert actual <= {serialize(padder.pad(observation)) for observation in observations}
