"""Tests the statistics and network inputs of agents with entity fields."""

import keras
import numpy as np
import pytest
import tensorflow as tf

from tfa_ppo._core import memory_limit
from tfa_ppo._core.entities import EntityField
from tfa_ppo._numpy_inference.host_policy import HostPolicy
from tfa_ppo.agents.ppo._normalizers import ObservationNormalizer
from tfa_ppo.errors import UserError
from tfa_ppo.specs.array_spec import BoundedArraySpec
from tfa_ppo.training.components import agent_factory, float64_observations
from tfa_ppo.training.config import PPOConfig
from tfa_ppo.training.engine import memory_estimate
from tfa_ppo.training.engine.rollouts.protocol import GroupSpec
from tfa_ppo.trajectories import time_step as ts

ACTION = BoundedArraySpec((), np.int64, 0, 2)
MASK = BoundedArraySpec((3,), np.int8, 0, 1)


def create_normalizer(dtype, shape=(4, 2), clip_value=0.0):
    is_float64 = dtype == np.float64
    normalizer_class = (
        float64_observations.Float64Normalizer if is_float64 else ObservationNormalizer
    )
    return normalizer_class(
        tf.TensorSpec(shape, dtype),
        entity_fields=[EntityField(())],
        clip_value=clip_value,
        variance_epsilon=None,
    )


def sample_rows(rng, shape, dtype, mean=50.0):
    """Returns rows of which about half are padding, and their presence."""
    presence = rng.random(shape[:-1]) < 0.5
    return (rng.normal(mean, 9, shape) * presence[..., None]).astype(dtype), presence


def build_agent(observation_spec, **settings):
    config = PPOConfig(hidden_sizes=(8,), entity_size=4, **settings)
    return agent_factory.build_agent(config, ts.time_step_spec(observation_spec), ACTION)


@pytest.mark.parametrize(
    ("dtype", "mean", "shape"),
    [(np.float32, 50, (4, 2)), (np.int32, 50, (3, 4, 2)), (np.float64, 1e12, (4, 2))],
)
def test_statistics_are_per_feature_and_skip_padding_and_invalid_steps(dtype, mean, shape):
    rng, normalizer, samples = np.random.default_rng(0), create_normalizer(dtype, shape), []
    normalizer.update(np.zeros((1, *shape), dtype))
    for valid in (rng.random((3, 5)) < 0.7, None):
        rows, presence = sample_rows(rng, (3, 5, *shape), dtype, mean)
        normalizer.update(rows, valid=None if valid is None else tf.constant(valid))
        samples.append(rows[presence] if valid is None else rows[valid][presence[valid]])
    centered = np.concatenate(samples).astype(np.float64) - mean
    assert normalizer.variables[0].numpy().tolist() == [len(centered)] * 2
    expected = (rows - mean - centered.mean(0)) / centered.std(0) * presence[..., None]
    np.testing.assert_allclose(normalizer.normalize(rows), expected, atol=1e-4)


def test_statistics_sum_over_workers_with_unequal_entity_counts():
    rows = np.float32([[[1, 2], [0, 0]], [[3, 5], [8, 2]]])
    remote_rows, centers = rows[1], iter([(0, 1), (np.float64([4, 3]), 2)])

    def add_remote_sums(local_sums):
        ((count, local_sum),), (center, power) = local_sums, next(centers)
        return [(count + len(remote_rows), local_sum + ((remote_rows - center) ** power).sum(0))]

    normalizer = create_normalizer(np.float32, (2, 2))
    normalizer.update(rows[:1], total=add_remote_sums)
    count, mean, squares, _ = normalizer.variables
    np.testing.assert_allclose([count, mean, squares], [[3, 3], [4, 3], [26, 6]])


@pytest.mark.parametrize("dtype", [np.float32, np.float64, np.int8])
def test_entity_at_mean_is_not_padding_and_clipped_padding_is(dtype):
    normalizer = create_normalizer(dtype, clip_value=2.0)
    rows = np.array([[[99, 7], [100, 7], [0, 0], [101, 7]]], dtype)
    normalizer.update(rows)
    normalized = normalizer.normalize(rows).numpy()
    assert normalized.any(-1).tolist() == [[True, True, False, True]]
    assert np.abs(normalized[0, 1]).max() < 1e-3


def split_renamed(observation):
    return [observation["observation"]], observation["action_mask"]


@pytest.mark.parametrize(
    ("dtype", "settings"),
    [
        (np.float64, {"memory": "gru", "memory_size": 4}),
        (np.int32, {"shared_trunk": True}),
        (np.int8, {"normalize_observations": False}),
        (np.float32, {"mask_splitter": split_renamed}),
    ],
)
def test_trained_weights_give_equal_outputs_with_more_rows(dtype, settings):
    rng, outputs = np.random.default_rng(1), []
    small, large = (
        build_agent(
            {"observation": BoundedArraySpec((count, 2), dtype, 0, 99), "action_mask": MASK},
            entity_fields=("observation",),
            **settings,
        )
        for count in (4, 9)
    )
    rows, _ = sample_rows(rng, (6, 4, 2), dtype)
    mask = np.ones((6, 3), np.int8)
    small.update_observation_normalizer({"observation": rows, "action_mask": mask})
    for variable in small.trainable_variables:
        variable.assign(rng.normal(0, 0.4, variable.shape))
    large.set_state(small.get_state())
    padded_rows = np.pad(rows, [(0, 0), (0, 5), (0, 0)])[:, rng.permutation(9)]
    for agent, observation in [(small, rows), (large, padded_rows)]:
        time_step = ts.restart({"observation": observation, "action_mask": mask}, 6)
        prediction = agent._networks.predict(time_step, (), with_values=True)
        outputs.append(np.column_stack([prediction.distributions.logits, prediction.values]))
    np.testing.assert_allclose(*outputs, 1e-4, 1e-5)
    assert np.ptp(outputs[0], axis=0).min() > 1e-3
    assert HostPolicy(large.policy).uses_numpy(6)


def test_critic_adds_one_term_for_each_entity():
    spec = BoundedArraySpec((40, 2), np.float32, 0, 9)
    critic = build_agent(spec, entity_fields=("observation",))._value_net
    for variable in critic.trainable_variables:
        variable.assign(np.full(variable.shape, 0.1))
    critic.output.kernel.assign(np.zeros(critic.output.kernel.shape))
    counts = np.array([0, 1, 7, 40])
    values, _ = critic(np.float32(np.arange(40) < counts[:, None])[..., None].repeat(2, -1))
    terms = values.numpy() - values.numpy()[0]
    assert terms[1] > 1e-3
    np.testing.assert_allclose(terms, counts * terms[1], 1e-4)


def test_mask_splitter_that_changes_entity_field_raises():
    spec = {"jobs": BoundedArraySpec((4, 2), np.float32, 0, 9), "legal": MASK}
    with pytest.raises(UserError, match="mask_splitter changes or drops the entity field 'jobs'"):
        build_agent(
            spec, entity_fields=("jobs",), mask_splitter=lambda x: (x["jobs"] + 1, x["legal"])
        )


def test_entity_setting_without_entity_field_warns(caplog):
    build_agent(BoundedArraySpec((4, 2), np.float32, 0, 9))
    assert "entity_size has no effect on a policy without entity_fields" in caplog.text


@pytest.mark.parametrize("settings", [{"entity_encoder": "attention"}, {"entity_size": 10**5}])
def test_oversized_entity_layers_raise(monkeypatch, settings):
    monkeypatch.setattr(memory_limit, "get_memory_limit", lambda: 8 * 10**9)
    spec = ts.time_step_spec(BoundedArraySpec((2000, 2), np.float32, 0, 9))

    def check_memory(**settings):
        config = PPOConfig(entity_fields=("observation",), batch_size=256, **settings)
        memory_estimate._check_entity_layers(GroupSpec(config, spec, ACTION, 1024))

    check_memory()
    with pytest.raises(UserError, match=r"Encoding 2,000 entity rows.*lower entity_size"):
        check_memory(**settings)


class RowCounter(keras.Model):
    def __init__(self):
        super().__init__()
        self.dense = keras.layers.Dense(1, kernel_initializer="ones")

    def call(self, rows):
        return self.dense(keras.ops.cast(keras.ops.any(rows != 0, -1), "float32"))


def create_vector_actor(state_size, action_size):
    return keras.Sequential([keras.Input((state_size,)), keras.layers.Dense(action_size)])


@pytest.mark.parametrize("dtype", [np.float32, np.int32])
def test_custom_networks_receive_recognizable_padding(dtype):
    agent = build_agent(
        BoundedArraySpec((4, 2), dtype, 0, 99),
        entity_fields=("observation",),
        actor_network=create_vector_actor,
        critic_network=RowCounter,
    )
    rows, presence = sample_rows(np.random.default_rng(2), (6, 4, 2), dtype)
    agent.update_observation_normalizer(rows)
    values = agent._networks.predict(ts.restart(rows, 6), (), with_values=True).values
    assert values.numpy().tolist() == presence.sum(1).tolist()
