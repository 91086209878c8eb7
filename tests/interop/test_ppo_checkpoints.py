"""Tests restoring PPO checkpoints written by TF-Agents."""

import gymnasium
import keras
import numpy as np
import pytest
import tensorflow as tf
import tf_keras
import tree

import tfa_ppo
from tests.interop import packages
from tests.interop.packages import (
    ACTUAL,
    CONTINUOUS_SPEC,
    DISCRETE_SPEC,
    REFERENCE,
    VECTOR_SPEC,
    assert_close,
    import_symbol,
)
from tfa_ppo.agents.ppo import tf_agents_checkpoint
from tfa_ppo.errors import UserError
from tfa_ppo.utils import common


def make_default_agent(package, **arguments):
    return packages.make_agent(package, **arguments)


def make_nested_agent(package):
    """Returns an agent with many layers of equal shape, which only their order distinguishes."""
    layers = keras.layers if package == ACTUAL else tf_keras.layers
    sequential_class = keras.Sequential if package == ACTUAL else tf_keras.Sequential
    observation = {"a": tf.TensorSpec([4]), "b": tf.TensorSpec([4])}
    action = {"x": CONTINUOUS_SPEC, "y": CONTINUOUS_SPEC, "z": (DISCRETE_SPEC, DISCRETE_SPEC)}

    def make_encoder_arguments():
        first = sequential_class([layers.Dense(4, "tanh"), layers.Dense(4)])
        preprocessing = {"a": first, "b": layers.Dense(4)}
        return {"preprocessing_layers": preprocessing, "preprocessing_combiner": layers.Add()}

    def make_projection(spec):
        cls = import_symbol(package, "networks.normal_projection_network.NormalProjectionNetwork")
        return cls(spec, state_dependent_std=True)

    actor = packages.make_actor(
        package,
        observation,
        action,
        continuous_projection_net=make_projection,
        **make_encoder_arguments(),
    )
    critic = packages.make_critic(package, observation, **make_encoder_arguments())
    spec = import_symbol(package, "trajectories.time_step_spec")(observation)
    counter = tf.Variable(0, dtype=tf.int64)
    return import_symbol(package, "agents.PPOAgent")(
        spec, action, None, actor, critic, train_step_counter=counter
    )


def make_image_agent(package):
    image = tf.TensorSpec([6, 6, 1])
    convolutions = {"conv_layer_params": [(2, 3, 1), (2, 3, 1)], "dropout_layer_params": None}
    actor = packages.make_actor(package, image, CONTINUOUS_SPEC, **convolutions)
    return make_default_agent(package, observation=image, action=CONTINUOUS_SPEC, actor_net=actor)


def make_mujoco_agent(package):
    factory = import_symbol(package, "agents.ppo.ppo_actor_network.PPOActorNetwork")()
    actor = factory.create_sequential_actor_net((2, 2), CONTINUOUS_SPEC)
    return make_default_agent(package, action=CONTINUOUS_SPEC, actor_net=actor)


def make_agent_with_reference_networks(package):
    actor, critic = (
        packages.make_actor(REFERENCE, VECTOR_SPEC, DISCRETE_SPEC),
        packages.make_critic(REFERENCE, VECTOR_SPEC),
    )
    return make_default_agent(package, actor_net=actor, value_net=critic)


def randomize_and_save(agent, checkpoint_directory, keywords=("agent", "policy", "global_step")):
    """Changes every weight and statistic of `agent`, and saves it as TF-Agents' examples do."""
    rng = np.random.default_rng(0)
    for variable in agent.collect_policy.trainable_variables:
        variable.assign(rng.normal(0, 0.6, variable.shape))
    steps = packages.make_random_time_steps(agent.time_step_spec.observation, [5, 10], rng)
    agent.update_observation_normalizer(steps.observation)
    agent.update_reward_normalizer(steps.reward)
    agent.update_adaptive_kl_beta(tf.constant(1.0))
    agent.train_step_counter.assign(7)
    trackables = {"agent": agent, "policy": agent.policy, "global_step": agent.train_step_counter}
    checkpointer = import_symbol(REFERENCE, "utils.common.Checkpointer")
    checkpointer(str(checkpoint_directory), **{key: trackables[key] for key in keywords}).save(7)
    return agent


def assert_same_policy(actual, reference):
    steps = packages.make_random_time_steps(
        reference.time_step_spec.observation, [64], np.random.default_rng(1)
    )
    assert_close(actual.policy.action(steps).action, reference.policy.action(steps).action, 1e-4)
    outputs = [
        (
            agent.collect_policy.action(steps).info,
            agent.collect_policy.apply_value_network(steps.observation, steps.step_type)[0],
        )
        for agent in (actual, reference)
    ]
    assert_close(*outputs, 1e-4)


@pytest.mark.parametrize(
    "make_agent",
    [
        make_default_agent,
        make_nested_agent,
        make_image_agent,
        make_mujoco_agent,
        make_agent_with_reference_networks,
    ],
)
def test_restored_actions_and_values_match_reference(make_agent, tmp_path):
    reference, actual = randomize_and_save(make_agent(REFERENCE), tmp_path), make_agent(ACTUAL)
    tf_agents_checkpoint.restore(actual, tmp_path)
    assert_same_policy(actual, reference)
    assert int(actual.train_step_counter) == 7
    assert float(actual.adaptive_kl_loss(1.0)) == 1.5
    assert actual.get_state()["training"]["reward_normalizer/count/0"] == 50


def test_restore_accepts_policy_only_checkpoint(tmp_path):
    reference, actual = (
        randomize_and_save(make_default_agent(REFERENCE), tmp_path, ["policy"]),
        make_default_agent(ACTUAL),
    )
    tf_agents_checkpoint.restore(actual, tmp_path / "ckpt-7")
    assert_same_policy(actual, reference)


@pytest.fixture(scope="module")
def checkpoint_directory(tmp_path_factory):
    checkpoint_directory = tmp_path_factory.mktemp("theirs")
    randomize_and_save(make_default_agent(REFERENCE), checkpoint_directory)
    return checkpoint_directory


def assert_restore_raises(agent, restore, message):
    before = agent.get_state()
    with pytest.raises(UserError, match=message):
        restore()
    tree.map_structure(np.testing.assert_array_equal, agent.get_state(), before)


@pytest.mark.parametrize(
    ("layers", "normalize", "message"),
    [
        ((5,), True, r"value/encoder/dense/0/bias of shape \(5,\) does not match"),
        ((4, 4), True, "has 6 weights, and 4 in the checkpoint"),
        ((), True, "has 2 weights, and 4 in the checkpoint"),
        ((4,), False, "normalize_observations=True"),
    ],
)
def test_unmatched_weights_raise_and_change_nothing(
    checkpoint_directory, layers, normalize, message
):
    critic = packages.make_critic(ACTUAL, VECTOR_SPEC, fc_layer_params=layers)
    agent = make_default_agent(ACTUAL, value_net=critic, normalize_observations=normalize)
    assert_restore_raises(
        agent, lambda: tf_agents_checkpoint.restore(agent, checkpoint_directory), message
    )


@pytest.mark.parametrize("make_agent", [make_default_agent, make_agent_with_reference_networks])
def test_checkpointer_raises_on_reference_checkpoint(checkpoint_directory, make_agent):
    agent = make_agent(ACTUAL)

    def restore():
        common.Checkpointer(checkpoint_directory, agent=agent, global_step=agent.train_step_counter)

    assert_restore_raises(agent, restore, "tf_agents_checkpoint.restore")


def test_restore_selects_agent_by_name(tmp_path):
    first, second, actual = (
        make_default_agent(REFERENCE),
        randomize_and_save(make_default_agent(REFERENCE), tmp_path / "unused"),
        make_default_agent(ACTUAL),
    )
    path = tf.train.Checkpoint(first=first, second=second).save(str(tmp_path / "both"))
    assert_restore_raises(
        actual, lambda: tf_agents_checkpoint.restore(actual, path), "first, .*second"
    )
    tf_agents_checkpoint.restore(actual, path, "second")
    assert_same_policy(actual, second)


def test_restore_raises_on_directory_without_ppo_checkpoint(tmp_path):
    agent = make_default_agent(ACTUAL)
    assert_restore_raises(
        agent, lambda: tf_agents_checkpoint.restore(agent, tmp_path), "Cannot read"
    )
    tf.train.Checkpoint(step=tf.Variable(3)).save(str(tmp_path / "other"))
    assert_restore_raises(
        agent, lambda: tf_agents_checkpoint.restore(agent, tmp_path), "no PPO agent"
    )


class FakeEnv(gymnasium.Env):
    observation_space = gymnasium.spaces.Box(-9, 9, (3,))

    def __init__(self, discrete):
        box = gymnasium.spaces.Box(-1, 1, (2,))
        self.action_space = gymnasium.spaces.Discrete(3) if discrete else box

    def reset(self, seed=None, options=None):
        return np.zeros(3, np.float32), {}


def start_run(path, discrete=True, **settings):
    config = tfa_ppo.PPOConfig(
        env=FakeEnv, env_kwargs={"discrete": discrete}, init_from=path, total_steps=0, **settings
    )
    return tfa_ppo.train(config, verbose=False)


@pytest.mark.parametrize("make_agent", [make_default_agent, make_mujoco_agent])
def test_init_from_loads_policy_of_reference_checkpoint(make_agent, tmp_path):
    reference = randomize_and_save(make_agent(REFERENCE), tmp_path / "theirs")
    for _ in range(2):  # The second call opens the finished run.
        start_run(
            tmp_path / "theirs",
            make_agent is make_default_agent,
            activation="relu",
            root_dir=tmp_path / "run",
        )
    run = tfa_ppo.load_run(tmp_path / "run")
    steps = packages.make_random_time_steps(VECTOR_SPEC, [64], np.random.default_rng(1))
    steps = steps._replace(observation=steps.observation * 3)  # Some values are clipped.
    assert_close(
        run.predict(steps.observation.numpy())[0], reference.policy.action(steps).action, 1e-4
    )
    values = [
        agent.collect_policy.apply_value_network(steps.observation, steps.step_type)[0]
        for agent in (run.agents["policy"], reference)
    ]
    assert_close(*values, 2e-5)


def test_init_from_raises_on_missing_activation_or_incompatible_network(
    checkpoint_directory, tmp_path
):
    with pytest.raises(UserError, match="add --activation=relu"):
        start_run(checkpoint_directory)
    with pytest.raises(UserError, match="The actor network has 7 weights, and 6"):
        start_run(checkpoint_directory / "ckpt-7", discrete=False, activation="relu")
    randomize_and_save(make_image_agent(REFERENCE), tmp_path)
    with pytest.raises(UserError, match="more than dense layers"):
        start_run(tmp_path, activation="relu")
