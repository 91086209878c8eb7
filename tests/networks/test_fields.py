"""A field reaches the layers with a usable spread, whatever its dtype, rank, offset and scale."""

import logging

import keras
import numpy as np
import pytest
import tensorflow as tf

from tfa_ppo import PPOConfig
from tfa_ppo.specs.array_spec import ArraySpec, BoundedArraySpec
from tfa_ppo.training.components import agent_factory
from tfa_ppo.trajectories import time_step as ts

CHOICE = BoundedArraySpec([], np.int64, 0, 1)


def agent_for(spec, **settings):
    config = PPOConfig(hidden_sizes=(4,), **settings)
    return agent_factory.build_agent(config, ts.time_step_spec(spec), CHOICE)


def normalized(agent, observations):
    agent.update_observation_normalizer(observations)
    return agent.collect_policy.observation_normalizer.normalize(observations)


def around(spec, offset, scale):
    """Rows that are `scale` below and above `offset`, in turn."""
    signs = np.resize([-1, 1], 8).reshape(8, *[1] * len(spec.shape))
    return np.broadcast_to(offset + scale * signs, (8, *spec.shape)).astype(spec.dtype), signs


@pytest.mark.parametrize(
    ("spec", "offset", "scale"),
    [
        (ArraySpec([8, 10, 5], np.float32), 5000, 50),
        (BoundedArraySpec([8, 8, 2], np.float32, 0, 1e6), 5000, 50),
        (BoundedArraySpec([8, 8, 2], np.float32, -1, 1), 0, 1e-6),
        (BoundedArraySpec([3, 3, 2], np.uint8, 0, 255), 101, 1),
        (BoundedArraySpec([2], np.int32, 0, 10**6), 500_000, 3),
        (ArraySpec([2], np.float64), 1e12, 1e-2),
        (ArraySpec([2], np.float16), 1000, 300),
        (ArraySpec([], np.float32), 0, 1e-6),
        (ArraySpec([2], np.float32), 0, 1e20),
        (ArraySpec([16, 16, 1], np.uint16), 40_000, 5),
        (ArraySpec([16, 16], np.uint16), 40_000, 5),
        (ArraySpec([3], np.uint8), 200, 1),
        (ArraySpec([1], np.int64), 1_700_000_000_000_000, 2),
    ],
    ids=str,
)
def test_any_field_gives_the_values_that_a_standard_float_field_does(spec, offset, scale):
    observations, signs = around(spec, offset, scale)
    agent = agent_for(spec)
    expected = np.broadcast_to(signs, observations.shape).astype(np.float32)
    np.testing.assert_allclose(normalized(agent, observations), expected, atol=0.02)
    twin = agent_for(BoundedArraySpec(spec.shape, np.float32, -1, 1), normalize_observations=False)
    values = [
        tested_agent.collect_policy.value(ts.restart(x, 8))
        for tested_agent, x in ((agent, observations), (twin, expected))
    ]
    np.testing.assert_allclose(*values, atol=0.05)


def test_a_picture_has_one_mean_and_other_images_have_one_for_each_element():
    specs = {
        "picture": BoundedArraySpec([8, 8, 1], np.float32, 0, 1),
        "prices": ArraySpec([8, 8, 1], np.float32),
    }
    ramp = np.random.default_rng(0).uniform(0, 0.1, (50, 8, 8, 1)) + np.arange(8)[:, None] / 10
    result = normalized(agent_for(specs), dict.fromkeys(specs, ramp.astype(np.float32)))
    np.testing.assert_allclose(result["picture"], (ramp - ramp.mean()) / ramp.std(), atol=1e-4)
    np.testing.assert_allclose(result["prices"], (ramp - ramp.mean(0)) / ramp.std(0), atol=1e-4)


@pytest.mark.parametrize(
    ("spec", "settings"),
    [
        (BoundedArraySpec([20, 20, 3], np.uint8, 0, 255), {}),
        (BoundedArraySpec([3, 3, 2], np.int8, 0, 1), {}),
        (BoundedArraySpec([], np.int64, 0, 499), {}),
        (
            ArraySpec([8, 10, 5], np.float32),
            {"_options": {"encoding": {"standardize": "float_vectors"}}},
        ),
        (ArraySpec([2], np.int32), {"_options": {"encoding": {"standardize": "float_vectors"}}}),
    ],
    ids=str,
)
def test_pixels_bits_labels_and_the_fields_of_older_runs_are_left_alone(spec, settings):
    observations = around(spec, 0.5, 0.5)[0]
    result = normalized(agent_for(spec, **settings), observations)
    np.testing.assert_array_equal(result, observations)


@pytest.mark.parametrize(("ordinal", "extra"), [(False, []), (True, [25 / (101 / 12**0.5)])])
def test_a_wide_range_of_integers_is_also_read_as_a_number(ordinal, extra):
    config = PPOConfig(hidden_sizes=(), _options={"encoding": {"ordinal_features": ordinal}})
    spec = ts.time_step_spec(BoundedArraySpec([1], np.int32, 100, 200))
    trunk = agent_factory.build_agent(config, spec, CHOICE).actor_net.trunk
    np.testing.assert_allclose(trunk(tf.constant([[175]]))[0][0], [*np.eye(101)[75], *extra], 1e-6)


def test_a_users_model_keeps_its_integers_with_a_warning_unless_it_reads_the_vector(caplog):
    def looks_up():
        layers = keras.layers.Embedding(20_000, 2), keras.layers.Flatten(), keras.layers.Dense(2)
        return keras.Sequential(list(layers))

    spec = BoundedArraySpec([3], np.int32, 0, 19_999)
    observations, signs = around(spec, 10_000, 7)
    with caplog.at_level(logging.WARNING):
        agent = agent_for(spec, actor_network=lambda state_size: keras.layers.Dense(2))
        np.testing.assert_allclose(normalized(agent, observations)[:, :1], signs, atol=1e-4)
        assert not caplog.records
        agent = agent_for(spec, actor_network=looks_up)
    np.testing.assert_array_equal(normalized(agent, observations), observations)
    assert "not normalized, since actor_network" in caplog.text


@pytest.mark.parametrize(("clip", "expected"), [(None, 10), (3, 3), (0, 100)])
def test_the_observation_clip_is_a_setting(clip, expected):
    spec = ArraySpec([], np.float32)
    agent = agent_for(spec, observation_clip=clip)
    agent.update_observation_normalizer(around(spec, 0, 1)[0])
    result = agent.collect_policy.observation_normalizer.normalize(np.float32([100]))
    np.testing.assert_allclose(result, [expected], 1e-5)
