"""Builds the same objects from either package."""

import importlib

import numpy as np
import tensorflow as tf
import tf_keras
from tf_agents.specs import BoundedTensorSpec

ACTUAL, REFERENCE = "tfa_ppo", "tf_agents"
VECTOR_SPEC = tf.TensorSpec([3])
DISCRETE_SPEC = BoundedTensorSpec([], tf.int32, 0, 2)
CONTINUOUS_SPEC = BoundedTensorSpec([2], tf.float32, -1, 1)


def import_symbol(package, path):
    module, _, name = path.rpartition(".")
    return getattr(importlib.import_module(f"{package}.{module}"), name)


def make_actor(package, observation, action, **arguments):
    cls = import_symbol(package, "networks.actor_distribution_network.ActorDistributionNetwork")
    return cls(observation, action, **{"fc_layer_params": (4, 4), **arguments})


def make_critic(package, observation, **arguments):
    cls = import_symbol(package, "networks.value_network.ValueNetwork")
    return cls(observation, **{"fc_layer_params": (4,), **arguments})


def make_agent(package, observation=VECTOR_SPEC, action=DISCRETE_SPEC, cls="PPOAgent", **arguments):
    defaults = {
        "optimizer": tf_keras.optimizers.SGD(0.1),
        "actor_net": make_actor(package, observation, action),
        "value_net": make_critic(package, observation),
        "num_epochs": 1,
        "train_step_counter": tf.Variable(0, dtype=tf.int64),
        **({"jit_compile": "off"} if package == ACTUAL else {}),
    }
    spec = import_symbol(package, "trajectories.time_step_spec")(observation)
    return import_symbol(package, f"agents.{cls}")(spec, action, **{**defaults, **arguments})


def make_random_time_steps(observation, outer_shape, rng):
    """Returns TF-Agents MID time steps, with observations far from a standard normal."""
    values = tf.nest.map_structure(
        lambda spec: tf.constant(rng.normal(1, 3, [*outer_shape, *spec.shape]), spec.dtype),
        observation,
    )
    reward = tf.constant(rng.normal(size=outer_shape), tf.float32)
    return import_symbol(REFERENCE, "trajectories.TimeStep")(
        tf.ones(outer_shape, tf.int32), reward, tf.ones(outer_shape), values
    )


def list_trainable_variables(*networks):
    variables_by_id = {id(v): v for network in networks for v in network.trainable_variables}
    return list(variables_by_id.values())


def assert_close(actual, reference, tolerance=1e-5):
    for actual_item, reference_item in zip(
        tf.nest.flatten(actual), tf.nest.flatten(reference), strict=True
    ):
        np.testing.assert_allclose(actual_item, reference_item, rtol=tolerance, atol=tolerance)
