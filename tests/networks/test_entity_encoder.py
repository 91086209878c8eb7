"""Tests the entity encoder's invariances, and compares it with a slow NumPy model."""

import functools
import itertools

import keras
import numpy as np
import pytest
import tensorflow as tf
import tree
from hypothesis import given, settings
from hypothesis import strategies as st

from tfa_ppo._core import entities, model_variables
from tfa_ppo._numpy_inference.program import Runner
from tfa_ppo._numpy_inference.translation import Translation
from tfa_ppo.networks._default.encoders import Encoder
from tfa_ppo.networks._default.field_encoding import Encoding

SIZE = 6
CASES = list(itertools.product(["padded", "graph"], ["pooling", "attention"]))


def create_spec(space_type, row_count, edge_count):
    if space_type == "padded":
        return tf.TensorSpec((row_count, 3))
    return {
        "nodes": tf.TensorSpec((row_count, 3), name="observation:graph"),
        "edges": tf.TensorSpec((edge_count, 2)),
        "edge_links": tf.TensorSpec((edge_count, 2), tf.int32),
    }


def create_encoder(spec, method="pooling"):
    """Returns an encoder whose weights and biases depend only on their shapes."""
    layout = entities.resolve_layout(spec, (), ("observation",))
    encoding = Encoding(entity_layout=layout, entity_encoder=method, entity_size=SIZE)
    encoder = Encoder(spec, encoding, keras.initializers.Zeros)
    encoder([tf.zeros((1, *leaf.shape), leaf.dtype) for leaf in tree.flatten(spec)])
    rng = np.random.default_rng(0)
    for variable in model_variables.collect_variables(encoder):
        variable.assign(rng.normal(0.05, 0.4, variable.shape))
    return encoder


@functools.cache
def get_encoder(space_type, method, row_count, edge_count):
    return create_encoder(create_spec(space_type, row_count, edge_count), method)


def sample_graph(rng, node_count, edge_count):
    """Returns nodes, edges and links, which may repeat and may be loops."""
    edge_count = edge_count if node_count else 0
    links = rng.integers(max(node_count, 1), size=(edge_count, 2))
    return rng.normal(size=(node_count, 3)), rng.normal(size=(edge_count, 2)), links


def scatter_graph(rng, graph, spec):
    """Returns the leaves of `graph` with its rows at random indices, and the nodes' indices."""
    nodes, edges, links = graph
    observation = tree.map_structure(lambda x: np.zeros(x.shape, x.dtype.as_numpy_dtype), spec)
    padded_nodes = observation["nodes"] if isinstance(spec, dict) else observation
    node_indices = rng.permutation(len(padded_nodes))[: len(nodes)]
    padded_nodes[node_indices] = nodes
    if isinstance(spec, dict):
        edge_indices = rng.permutation(len(observation["edges"]))[: len(edges)]
        observation["edges"][edge_indices] = edges
        observation["edge_links"][edge_indices] = node_indices[links]
    return tree.flatten(observation), node_indices


def encode_batch(encoder, observations):
    leaves = [tf.constant(np.stack(column)) for column in zip(*observations, strict=True)]
    features, entities_by_path = encoder.encode(leaves)
    ((embeddings, presence),) = entities_by_path.values()
    return features.numpy(), embeddings.numpy(), presence.numpy()


def apply_dense(layer, x):
    bias = layer.bias.numpy() if layer.use_bias else 0
    return x @ layer.kernel.numpy().astype(np.float64) + bias


def compute_softmax(scores):
    weights = np.exp(np.array(scores) - max(scores))
    return weights / weights.sum()


def aggregate_messages(layer, nodes, edges, links, node):
    messages = [
        np.maximum(apply_dense(layer.source, nodes[source]) + apply_dense(layer.edge, edge), 0)
        for edge, (source, target) in zip(edges, links, strict=True)
        if target == node
    ]
    if not messages:
        return np.zeros(layer.source.units + 1)
    return np.append(np.mean(messages, 0), np.log1p(len(messages)))


def attend(layer, nodes, node):
    query = apply_dense(layer.query, nodes[node])
    keys, values = apply_dense(layer.key, nodes), apply_dense(layer.value, nodes)
    return np.concatenate(
        [
            compute_softmax(keys[:, head] @ query[head] / np.sqrt(len(head))) @ values[:, head]
            for head in np.split(np.arange(SIZE), 2)
        ]
    )


def encode_in_numpy(encoder, graph):
    """Returns the pooled features and embeddings of one unpadded graph, node by node."""
    nodes, edges, links = graph
    if not len(nodes):
        return np.zeros(2 * SIZE + 1), np.zeros((0, SIZE))
    for layer in encoder.hidden:
        nodes = np.maximum(apply_dense(layer, nodes), 0)
    for layer in encoder.message_passing:
        inputs = [
            [
                *nodes[node],
                *aggregate_messages(layer.incoming, nodes, edges, links, node),
                *aggregate_messages(layer.outgoing, nodes, edges, links[:, ::-1], node),
            ]
            for node in range(len(nodes))
        ]
        nodes = nodes + np.maximum(apply_dense(layer.update, np.array(inputs)), 0)
    if (layer := encoder.attention) is not None:
        inputs = [[*nodes[node], *attend(layer, nodes, node)] for node in range(len(nodes))]
        nodes = nodes + np.maximum(apply_dense(layer.update, np.array(inputs)), 0)
    return np.array([*nodes.mean(0), *nodes.max(0), np.log1p(len(nodes))]), nodes


@pytest.mark.parametrize(("space_type", "method"), CASES)
def test_batch_matches_numpy_model(space_type, method):
    rng, spec = np.random.default_rng(1), create_spec(space_type, 5, 8)
    encoder = get_encoder(space_type, method, 5, 8)
    graphs = [sample_graph(rng, *counts) for counts in [(5, 8), (0, 0), (3, 0), (1, 2), (4, 5)]]
    observations, indices = zip(*(scatter_graph(rng, graph, spec) for graph in graphs), strict=True)
    features, embeddings, presence = encode_batch(encoder, observations)
    for row, graph in enumerate(graphs):
        expected_features, expected_embeddings = encode_in_numpy(encoder.entities[0], graph)
        np.testing.assert_allclose(features[row], expected_features, 1e-4, 1e-5)
        np.testing.assert_allclose(embeddings[row, indices[row]], expected_embeddings, 1e-4, 1e-5)
        assert np.flatnonzero(presence[row]).tolist() == sorted(indices[row])
    assert not embeddings[~presence].any()


@pytest.mark.parametrize(("space_type", "method"), CASES)
@settings(max_examples=6)
@given(node_count=st.integers(0, 5), edge_count=st.integers(0, 8), seed=st.integers(0, 2**31))
def test_outputs_are_invariant_to_order_and_padding(
    space_type, method, node_count, edge_count, seed
):
    rng = np.random.default_rng(seed)
    graph, results = sample_graph(rng, node_count, edge_count), []
    for sizes in [(5, 8), (11, 30)]:
        observation, indices = scatter_graph(rng, graph, create_spec(space_type, *sizes))
        encoder = get_encoder(space_type, method, *sizes)
        features, embeddings, _ = encode_batch(encoder, [observation])
        results.append(np.append(features, embeddings[0, indices]))
    np.testing.assert_allclose(*results, 1e-4, 1e-5)


def test_gradients_are_finite_for_empty_sets_and_reach_every_weight():
    rng, spec = np.random.default_rng(2), create_spec("graph", 5, 8)
    encoder = get_encoder("graph", "attention", 5, 8)
    graphs = [sample_graph(rng, *counts) for counts in [(0, 0), (3, 0), (4, 8)]]
    leaves = zip(*(scatter_graph(rng, graph, spec)[0] for graph in graphs), strict=True)
    with tf.GradientTape() as tape:
        features = encoder([tf.constant(np.stack(column)) for column in leaves])
    for gradient in tape.gradient(features, model_variables.collect_variables(encoder)):
        assert gradient is not None and np.isfinite(gradient).all()


@pytest.mark.parametrize(("space_type", "method"), [("padded", "pooling"), ("graph", "attention")])
def test_numpy_program_matches_graph(space_type, method):
    rng, spec = np.random.default_rng(3), create_spec(space_type, 5, 8)
    encoder = get_encoder(space_type, method, 5, 8)
    first, second = (
        [scatter_graph(rng, sample_graph(rng, count, 6), spec)[0] for count in counts]
        for counts in [(5, 2, 3), (0, 4, 5)]
    )
    translation = Translation(
        lambda _, *leaves: [encoder(list(leaves))], list(map(np.stack, zip(*first, strict=True)))
    )
    runner = Runner(translation.program)
    runner.load(translation.read_weights(), None)
    (actual,) = runner(list(map(np.stack, zip(*second, strict=True))))
    np.testing.assert_allclose(actual, encode_batch(encoder, second)[0], 1e-4, 1e-5)


def test_frame_stack_joins_frames_of_each_row_present_in_newest_frame():
    frames = np.random.default_rng(4).normal(size=(2, 4, 3)).astype(np.float32)
    frames[1, 0] = frames[0, 1] = 0  # Entity 0 has left, and entity 1 has arrived.
    encoder = create_encoder(tf.TensorSpec(frames.shape))
    features, _, presence = encode_batch(encoder, [[frames]])
    assert presence.tolist() == [[False, True, True, True]]
    expected, _ = encode_in_numpy(encoder.entities[0], (np.hstack(frames)[1:], None, None))
    np.testing.assert_allclose(features[0], expected, 1e-4, 1e-5)
