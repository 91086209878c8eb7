"""Compares the outputs of the built-in networks with TF-Agents', given equal weights."""

import importlib
import inspect
import os
import subprocess
import sys

import numpy as np
import pytest
import tensorflow as tf

from tfa_ppo._core import model_variables
from tfa_ppo.distributions import ops
from tfa_ppo.specs.tensor_spec import BoundedTensorSpec

VECTOR = tf.TensorSpec([4])
BOX = BoundedTensorSpec([2], tf.float32, [-1, 0], [3, 1])
ACTIONS = {
    "box": BOX,
    "choice": BoundedTensorSpec([], tf.int32, 0, 2),
    "choices": BoundedTensorSpec([2], tf.int64, 0, 3),
    "matrix": BoundedTensorSpec([2, 3], tf.float32, -2, 2),
    "scalar": BoundedTensorSpec([], tf.float32, 0, 1),
}
CLASSES = {
    "ActorDistributionNetwork": "networks.actor_distribution_network",
    "ActorDistributionRnnNetwork": "networks.actor_distribution_rnn_network",
    "CategoricalProjectionNetwork": "networks.categorical_projection_network",
    "DistributionNetwork": "networks.network",
    "EncodingNetwork": "networks.encoding_network",
    "LSTMEncodingNetwork": "networks.lstm_encoding_network",
    "NestMap": "networks.nest_map",
    "Network": "networks.network",
    "NormalProjectionNetwork": "networks.normal_projection_network",
    "PPOActorNetwork": "agents.ppo.ppo_actor_network",
    "Sequential": "networks.sequential",
    "TanhNormalProjectionNetwork": "agents.sac.tanh_normal_projection_network",
    "ValueNetwork": "networks.value_network",
    "ValueRnnNetwork": "networks.value_rnn_network",
}


class Package:
    def __init__(self, name):
        self.name = name

    def __getattr__(self, name):
        return getattr(importlib.import_module(f"{self.name}.{CLASSES[name]}"), name)


ACTUAL, REFERENCE = Package("tfa_ppo"), Package("tf_agents")
NETWORKS = {
    "actor": lambda p: p.ActorDistributionNetwork(VECTOR, ACTIONS),
    "tanh_actor": lambda p: p.ActorDistributionNetwork(
        VECTOR, BOX, continuous_projection_net=p.TanhNormalProjectionNetwork
    ),
    "squashed_actor": lambda p: p.ActorDistributionNetwork(
        VECTOR,
        BOX,
        continuous_projection_net=lambda spec: p.NormalProjectionNetwork(
            spec, state_dependent_std=True, scale_distribution=True, std_bias_initializer_value=-1
        ),
    ),
    "ppo_actor": lambda p: p.PPOActorNetwork().create_sequential_actor_net((64, 32), BOX),
    "rnn_actor": lambda p: p.ActorDistributionRnnNetwork(VECTOR, BOX, lstm_size=(16,)),
    "critic": lambda p: p.ValueNetwork(VECTOR),
    "rnn_critic": lambda p: p.ValueRnnNetwork(VECTOR, lstm_size=(20, 30)),
    "convolutions": lambda p: p.EncodingNetwork(
        tf.TensorSpec([9, 9, 2]), conv_layer_params=[(4, 3, 2), (5, 2, 1, 2)], fc_layer_params=(6,)
    ),
    "preprocessing": lambda p: p.ValueNetwork(
        {"a": VECTOR, "b": tf.TensorSpec([2, 3])},
        {"a": tf.keras.layers.Dense(5), "b": tf.keras.layers.Flatten()},
        tf.keras.layers.Concatenate(),
    ),
}


def pair_weights(actual, reference):
    """Pairs variables by shape. Variables of one shape have the same order in both packages."""
    remaining = list(actual.trainable_variables)
    for reference_item in reference.trainable_variables:
        index = [actual_item.shape for actual_item in remaining].index(reference_item.shape)
        yield remaining.pop(index), reference_item
    assert not remaining


def build_networks(name):
    actual, reference = NETWORKS[name](ACTUAL), NETWORKS[name](REFERENCE)
    spec = reference.input_tensor_spec or VECTOR
    actual.create_variables(spec)
    reference.create_variables(spec)
    return actual, reference, spec


@pytest.mark.parametrize("name", CLASSES)
def test_constructor_parameters_and_literal_defaults_match_reference(name):
    actual, reference = (
        inspect.signature(getattr(p, name).__init__).parameters for p in (ACTUAL, REFERENCE)
    )
    assert list(actual) == list(reference)
    for argument, reference_item in reference.items():
        if not callable(reference_item.default) and reference_item.default != {}:
            assert actual[argument].default == reference_item.default


@pytest.mark.parametrize("name", NETWORKS)
def test_outputs_match_reference_with_equal_weights(name):
    actual, reference, spec = build_networks(name)
    generator = np.random.default_rng(0)
    for actual_value, reference_value in pair_weights(actual, reference):
        actual_value.assign(
            reference_value.assign(
                generator.normal(0, 0.1, reference_value.shape).astype(np.float32)
            )
        )
    x = tf.nest.map_structure(lambda s: np.float32(generator.normal(size=(2, 3, *s.shape))), spec)
    step_type = tf.constant([[1, 2, 0], [1, 1, 1]])
    initial_state = tf.nest.map_structure(lambda s: s + 0.3, reference.get_initial_state(2))
    (actual_value, actual_state), (reference_value, reference_state) = (
        net(x, step_type=step_type, network_state=initial_state) for net in (actual, reference)
    )

    def assert_close(a, b):
        for left, right in zip(tf.nest.flatten(a), tf.nest.flatten(b), strict=True):
            assert left.shape == right.shape
            np.testing.assert_allclose(left, right, atol=2e-4)

    assert_close(actual_state, reference_state)
    if tf.is_tensor(reference_value):
        return assert_close(actual_value, reference_value)
    action = tf.nest.map_structure(lambda d: d.sample(seed=(1, 2)), reference_value)
    for method in (lambda d, a: d.log_prob(a), lambda d, a: d.mode()):
        assert_close(
            *(tf.nest.map_structure(method, d, action) for d in (actual_value, reference_value))
        )

    # `ops` also accepts TF-Agents' distributions, and keeps their parameter structure.
    stored = ops.parameters(reference_value, 2, getattr(reference, "output_spec", None))
    assert_close(ops.parameters(actual_value, 2, getattr(actual, "output_spec", None)), stored)
    if hasattr(reference, "output_spec"):
        declared = tf.nest.map_structure(lambda s: s.input_params_spec, reference.output_spec)
        tf.nest.assert_same_structure(stored, declared, check_types=False)
    rebuilt = ops.with_parameters(reference_value, stored)
    assert_close(ops.log_prob(rebuilt, action, 2), ops.log_prob(actual_value, action, 2))
    assert_close(ops.kl(rebuilt, reference_value, 2), tf.zeros([2, 3]))
    assert_close(ops.mode(reference_value), ops.mode(actual_value))
    assert np.isfinite(ops.entropy(reference_value, 2, [0, 0])).all()


@pytest.mark.parametrize("name", ["actor", "ppo_actor", "rnn_actor", "critic", "tanh_actor"])
def test_initial_weight_stddev_matches_reference(name):
    actual, reference, _ = build_networks(name)
    for actual_item, reference_item in pair_weights(actual, reference):
        actual_item, reference_item = actual_item.numpy(), reference_item.numpy()
        if reference_item.ndim == 1:
            np.testing.assert_allclose(actual_item, reference_item, atol=1e-6)
        else:  # Six standard errors of the ratio of two sample deviations.
            assert abs(np.log(actual_item.std() / reference_item.std())) < 6 / np.sqrt(
                reference_item.size
            )


def test_collect_variables_finds_all_variables_of_reference_network():
    _, reference, _ = build_networks("rnn_actor")
    assert {id(v) for v in model_variables.collect_variables(reference)} == {
        id(v) for v in reference.variables
    }


@pytest.mark.parametrize(("use_legacy_keras", "expected"), [(None, "keras"), ("1", "tf_keras")])
def test_mixed_network_works_with_either_tf_keras(use_legacy_keras, expected):
    environment = {k: v for k, v in os.environ.items() if k != "TF_USE_LEGACY_KERAS"}
    environment.update({"TF_USE_LEGACY_KERAS": use_legacy_keras} if use_legacy_keras else {})
    command = [sys.executable, "-m", "tests.networks.mixed_network"]
    result = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=300)
    assert (result.returncode, result.stdout) == (0, expected), result.stderr[-2000:]
