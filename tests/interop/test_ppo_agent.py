"""Compares PPO with TF-Agents', including the differences listed in docs/migration.md."""

import numpy as np
import pytest
import tensorflow as tf
import tensorflow_probability as tfp
import tf_keras
from tf_agents.networks import network
from tf_agents.specs import BoundedArraySpec, BoundedTensorSpec
from tf_agents.trajectories import TimeStep, Trajectory

from tests.agents.ppo.test_overrides import make_recording_subclass
from tests.drivers import fakes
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
from tfa_ppo.environments import TFPyEnvironment
from tfa_ppo.errors import TrainingError

FIRST, MID, LAST = 0, 1, 2
NO_NORMALIZATION = {"normalize_rewards": False, "normalize_observations": False}
CLIPPED_REWARDS = {"normalize_rewards": True, "reward_norm_clipping": 10.0}
ALL_LOSS_TERMS = {
    "importance_ratio_clipping": 0.05,
    "entropy_regularization": 0.1,
    "policy_l2_reg": 0.01,
    "value_function_l2_reg": 0.02,
    "value_pred_loss_coef": 0.7,
    "value_clipping": 0.3,
    "kl_cutoff_coef": 2.0,
    **NO_NORMALIZATION,
}


def make_agents_with_shared_networks(action, **settings):
    """Returns the actual and reference agents, sharing two networks, and an older policy's data."""
    rng = np.random.default_rng(0)
    actor, critic = (
        packages.make_actor(REFERENCE, VECTOR_SPEC, action),
        packages.make_critic(REFERENCE, VECTOR_SPEC),
    )
    agents = [
        packages.make_agent(p, VECTOR_SPEC, action, actor_net=actor, value_net=critic, **settings)
        for p in (ACTUAL, REFERENCE)
    ]
    weights = packages.list_trainable_variables(actor, critic)
    for weight in weights:
        weight.assign(rng.normal(0, 0.3, weight.shape))
    steps = packages.make_random_time_steps(VECTOR_SPEC, [4, 6], rng)
    old = agents[1].collect_policy.distribution(steps)
    actions = tf.nest.map_structure(lambda head: head.sample(seed=(1, 2)), old.action)
    log_probs = import_symbol(REFERENCE, "utils.common.log_probability")(
        old.action, actions, action
    )
    for weight in weights:
        weight.assign_add(rng.normal(0, 0.1, weight.shape))
    return agents, weights, steps, actions, log_probs, old.info


@pytest.mark.parametrize(
    "action", [DISCRETE_SPEC, CONTINUOUS_SPEC, {"a": DISCRETE_SPEC, "b": CONTINUOUS_SPEC}]
)
def test_loss_terms_and_gradients_match_reference(action):
    agents, weights, steps, actions, log_probs, info = make_agents_with_shared_networks(
        action, **ALL_LOSS_TERMS
    )
    rng = np.random.default_rng(1)
    returns, advantages, values, row_weights = tf.constant(rng.normal(size=(4, 4, 6)), tf.float32)
    results = []
    for agent in agents:
        with tf.GradientTape() as tape:
            loss = agent.get_loss(
                *(steps, actions, log_probs, returns, advantages, info["dist_params"]),
                *(tf.abs(row_weights), 0, False, values),
            )
        results.append((loss, tape.gradient(loss.loss, weights)))
    assert_close(*results, 1e-4)
    assert all(term != 0 for term in results[0][0].extra)


def test_weight_updates_of_three_epochs_match_reference():
    settings = {"compute_value_and_advantage_in_train": False, "gradient_clipping": 0.5}
    agents, weights, steps, actions, _, info = make_agents_with_shared_networks(
        CONTINUOUS_SPEC, num_epochs=3, **settings, **ALL_LOSS_TERMS
    )
    returns, advantages = tf.constant(np.random.default_rng(1).normal(size=(2, 4, 6)), tf.float32)
    info = {**info, "return": returns, "advantage": advantages}
    rows = Trajectory(steps.step_type, steps.observation, actions, info, *steps[:3])
    start, results = [weight.numpy() for weight in weights], []
    for agent in agents:
        for weight, value in zip(weights, start, strict=True):
            weight.assign(value)
        loss = agent.train(rows)
        weight_deltas = [weight - value for weight, value in zip(weights, start, strict=True)]
        results.append(
            (loss, weight_deltas, agent.adaptive_kl_loss(1.0, False), agent.train_step_counter)
        )
    assert_close(*results, 1e-4)
    assert tf.linalg.global_norm(results[0][1]) > 0.05


@pytest.mark.parametrize("use_gae", [False, True])
def test_returns_and_advantages_match_reference_on_terminated_episodes(use_gae):
    rng = np.random.default_rng(0)
    types = tf.constant([[MID, MID, MID, LAST]] * 3)
    rewards = tf.constant(rng.normal(size=(3, 4)), tf.float32)
    next_time_steps = TimeStep(
        types, rewards, tf.cast(types != LAST, tf.float32), tf.zeros([3, 4, 3])
    )
    values = tf.constant(rng.normal(size=(3, 5)), tf.float32)
    agents = [
        packages.make_agent(p, use_gae=use_gae, use_td_lambda_return=use_gae, **NO_NORMALIZATION)
        for p in (ACTUAL, REFERENCE)
    ]
    assert_close(*(agent.compute_return_and_advantage(next_time_steps, values) for agent in agents))


def test_ppo_utils_match_reference():
    types = tf.constant([[MID, LAST, FIRST, MID], [MID, MID, MID, LAST]])
    steps = TimeStep(types, tf.ones([2, 4]), tf.ones([2, 4]), ())
    info = {"return": steps.reward, "advantage": steps.reward}
    rows = Trajectory(types, (), (), info, types, steps.reward, steps.discount)
    loc = tf.constant(np.random.default_rng(0).normal(size=(2, 4, 2)), tf.float32)
    heads = [
        {"a": tfp.distributions.Normal(x, tf.exp(x)), "b": tfp.distributions.Categorical(x)}
        for x in (loc, -loc)
    ]
    results = []
    for package in (ACTUAL, REFERENCE):
        utils, recorded = import_symbol(package, "agents.ppo.ppo_utils"), []
        utils.get_metric_observers([recorded.append])[0](steps, loc, steps, ())
        outputs = [
            recorded,
            utils.make_trajectory_mask(rows),
            [utils.make_timestep_mask(steps, partial) for partial in (False, True)],
            utils.nested_kl_divergence(*heads, outer_dims=(0, 1)),
            [utils.get_distribution_params(heads[0], legacy) for legacy in (False, True)],
            utils.get_learning_rate(tf.compat.v1.train.AdamOptimizer(0.25)),
        ]
        builtin_actor = packages.make_actor(package, VECTOR_SPEC, CONTINUOUS_SPEC)
        factory = import_symbol(package, "agents.ppo.ppo_actor_network.PPOActorNetwork")()
        sequential = factory.create_sequential_actor_net((2,), CONTINUOUS_SPEC)
        for spec, key, legacy in [
            (builtin_actor.output_spec, "scale", True),
            (sequential.create_variables(VECTOR_SPEC), "scale_diag", False),
        ]:
            built = utils.distribution_from_spec(spec, {"loc": loc, key: tf.exp(loc)}, legacy)
            outputs.append(built.log_prob(-loc))
        results.append(outputs)
    assert_close(*results)


class IdentityValueNetwork(network.Network):
    """V(s) = s, so that values can be written as observations."""

    def __init__(self):
        super().__init__(tf.TensorSpec([]))
        self.bias = tf.Variable(0.0)

    def call(self, observation, step_type=None, network_state=()):
        return observation + self.bias, network_state


def make_scalar_agent(package, **settings):
    scalar = tf.TensorSpec([])
    arguments = {
        "value_net": IdentityValueNetwork(),
        "use_gae": True,
        "lambda_value": 1.0,
        **NO_NORMALIZATION,
        **settings,
    }
    return packages.make_agent(package, scalar, **arguments)


def make_trajectory(types, values, rewards, discounts=None):
    """Returns one sequence of T rows, from T + 1 step `types`."""
    types, rewards = tf.constant([types]), tf.constant([rewards], tf.float32)
    discounts = tf.ones_like(rewards) if discounts is None else tf.constant([discounts], tf.float32)
    info = {"dist_params": {"logits": tf.zeros([*rewards.shape, 3])}}
    observations, actions = tf.constant([values], tf.float32), tf.zeros(rewards.shape, tf.int32)
    return Trajectory(types[:, :-1], observations, actions, info, types[:, 1:], rewards, discounts)


def compute_advantages(agent, types, rewards, values):
    rewards = tf.constant([rewards], tf.float32)
    next_time_steps = TimeStep(tf.constant([types]), rewards, tf.ones_like(rewards), rewards)
    return agent.compute_return_and_advantage(next_time_steps, tf.constant([values], tf.float32))[
        1
    ][0]


def get_gae_at_end_of_rollout(package):
    return compute_advantages(
        make_scalar_agent(package, discount_factor=0.5), [MID, MID], [0, 0], [0, 0, 10]
    )


def get_advantage_at_time_limit(package):
    return compute_advantages(make_scalar_agent(package, discount_factor=0.9), [LAST], [1], [2, 10])


def get_value_loss_with_terminal_last_column(package):
    rows = make_trajectory([FIRST, MID, LAST], [0, 0], [1, 4], [1, 0])
    agent = make_scalar_agent(package, discount_factor=0.0, value_pred_loss_coef=1.0)
    return agent.train(rows).extra.value_estimation_loss


def get_value_loss_with_half_of_rows_masked(package):
    steps = TimeStep(tf.ones([2], tf.int32), tf.zeros([2]), tf.ones([2]), tf.zeros([2]))
    agent = make_scalar_agent(package, value_pred_loss_coef=1.0)
    return agent.value_estimation_loss(steps, tf.constant([2.0, 2.0]), tf.constant([1.0, 0.0]))


def get_mask_of_step_with_zero_return(package):
    rows = make_trajectory([MID, MID], [0], [0])
    rows = rows._replace(policy_info={"return": rows.reward, "advantage": rows.reward})
    return import_symbol(package, "agents.ppo.ppo_utils.make_trajectory_mask")(rows)


def get_mean_normalized_advantage_of_unmasked_rows(package):
    agent, recorded = make_scalar_agent(package, discount_factor=0.0), tf.Variable(0.0)
    loss = agent.policy_gradient_loss

    def record_advantages(steps, actions, log_probs, advantages, policy, weights, *args, **kwargs):
        recorded.assign(tf.reduce_sum(advantages * weights) / tf.reduce_sum(weights))
        return loss(steps, actions, log_probs, advantages, policy, weights, *args, **kwargs)

    agent.policy_gradient_loss = record_advantages
    agent.train(
        make_trajectory([FIRST, MID, MID, LAST, FIRST], [0] * 4, [1, 2, 3, 0], [1, 1, 0, 1])
    )
    return recorded


def get_normalized_observation_before_update(package):
    policy = make_scalar_agent(package, normalize_observations=True).collect_policy
    return policy.apply_value_network(tf.constant([0.2]), tf.constant([MID]))[0]


def get_observation_mean_with_boundary_row(package):
    agent = make_scalar_agent(package, normalize_observations=True)
    agent.train(make_trajectory([FIRST, MID, LAST, FIRST], [1, 3, 20], [1, 1, 0], [1, 0, 1]))
    return agent.collect_policy.observation_normalizer.variables[1]


def get_scaled_unit_reward_before_update(package):
    return compute_advantages(make_scalar_agent(package, **CLIPPED_REWARDS), [MID], [1], [0, 0])


def get_scaled_unit_reward_after_100_rewards(package):
    agent = make_scalar_agent(package, **CLIPPED_REWARDS)
    agent.update_reward_normalizer(tf.ones([1, 100]))
    return compute_advantages(agent, [MID], [1], [0, 0])


def get_normalized_integers(package):
    cls = import_symbol(package, "utils.tensor_normalizer.StreamingTensorNormalizer")
    normalizer, values = cls(tf.TensorSpec([], tf.int32)), tf.constant([0, 10, 20, 30])
    normalizer.update(values)
    return normalizer.normalize(values)


def get_ratio_of_unchanged_policy_with_log_prob_clipping(package):
    agent = make_scalar_agent(package, log_prob_clipping=1.0)
    policy, one = tfp.distributions.Categorical(tf.zeros([1, 3])), tf.ones([1])
    steps, action = TimeStep(tf.constant([MID]), one, one, one), tf.constant([0])
    return -agent.policy_gradient_loss(steps, action, policy.log_prob(action), one, policy, one)


def get_ratio_of_actor_that_changes_when_training(package):
    class ShiftedActor(IdentityValueNetwork):
        def call(self, observation, step_type=None, network_state=(), training=False):
            shift = tf.constant([np.log(2) * training, 0, 0], tf.float32) + self.bias
            logits = tf.zeros_like(observation)[..., None] + shift
            return tfp.distributions.Categorical(logits), network_state

    agent = make_scalar_agent(package, actor_net=ShiftedActor())
    steps, one = TimeStep(tf.constant([MID]), *[tf.ones([1])] * 3), tf.ones([1])
    old_log_probs, old_parameters = -np.log(3) * one, {"logits": tf.zeros([1, 3])}
    arguments = (tf.constant([0]), old_log_probs, one, one, old_parameters, one, 0, False)
    return -agent.get_loss(steps, *arguments, training=True).extra.policy_gradient_loss


def get_default_scaled_reward_of_outlier(package):
    return compute_advantages(
        make_scalar_agent(package, normalize_rewards=True), [MID], [50], [0, 0]
    )


def get_l2_loss_of_regularized_layer(package):
    class RegularizedNetwork(IdentityValueNetwork):
        def __init__(self):
            super().__init__()
            two, l2 = tf_keras.initializers.Constant(2), tf_keras.regularizers.L2(0.5)
            self.dense = tf_keras.layers.Dense(1, kernel_initializer=two, kernel_regularizer=l2)

        def call(self, observation, step_type=None, network_state=()):
            return self.dense(observation[..., None])[..., 0], network_state

    return make_scalar_agent(package, value_net=RegularizedNetwork()).l2_regularization_loss()


@pytest.mark.parametrize(
    ("measure", "reference", "actual"),
    [
        (get_gae_at_end_of_rollout, [0, 0], [2.5, 5]),
        (get_advantage_at_time_limit, -1, 8),
        (get_value_loss_with_terminal_last_column, 0.5, 8.5),
        (get_value_loss_with_half_of_rows_masked, 2, 4),
        (get_mask_of_step_with_zero_return, 0, 1),
        (get_mean_normalized_advantage_of_unmasked_rows, 0.447, 0),
        (get_normalized_observation_before_update, 5, 0.2),
        (get_observation_mean_with_boundary_row, 8, 2),
        (get_scaled_unit_reward_before_update, 10, 1),
        (get_scaled_unit_reward_after_100_rewards, 10, 0.055),
        (get_normalized_integers, [-1, 0, 0, 1], [-1.342, -0.447, 0.447, 1.342]),
        (get_ratio_of_unchanged_policy_with_log_prob_clipping, 1.104, 1),
        (get_ratio_of_actor_that_changes_when_training, 1.5, 1),
        (get_default_scaled_reward_of_outlier, 10, 50),
        (get_l2_loss_of_regularized_layer, 0, 2),
    ],
)
def test_differences_from_reference_match_documented_values(measure, reference, actual):
    for package, expected in ((REFERENCE, reference), (ACTUAL, actual)):
        np.testing.assert_allclose(measure(package), expected, atol=1e-3, err_msg=package)


def test_sequence_weights_and_kl_agent_defaults_raise_only_in_reference():
    rows = tf.nest.map_structure(
        lambda leaf: tf.concat([leaf, leaf], 0), make_trajectory([MID] * 4, [0] * 3, [1] * 3)
    )
    penalty = {
        "initial_adaptive_kl_beta": 1,
        "adaptive_kl_target": 0.1,
        "adaptive_kl_tolerance": 0.3,
    }
    for settings, weights, error in [
        ({}, tf.constant([1.0, 0.5]), tf.errors.InvalidArgumentError),
        ({"cls": "PPOKLPenaltyAgent", **penalty}, None, TypeError),
    ]:
        with pytest.raises(error):
            make_scalar_agent(REFERENCE, **settings).train(rows, weights)
        assert np.isfinite(make_scalar_agent(ACTUAL, **settings).train(rows, weights).loss)


def test_nan_reward_raises_before_update_but_corrupts_reference_weights():
    rows, critics = (
        make_trajectory([MID] * 4, [0] * 3, [1, np.nan, 1]),
        (IdentityValueNetwork(), IdentityValueNetwork()),
    )
    make_scalar_agent(REFERENCE, value_net=critics[0]).train(rows)
    with pytest.raises(TrainingError, match="reward of environment 0, 1 steps"):
        make_scalar_agent(ACTUAL, value_net=critics[1]).train(rows)
    np.testing.assert_array_equal([critic.bias for critic in critics], [np.nan, 0])


@pytest.mark.parametrize(("package", "expected"), [(REFERENCE, 0), (ACTUAL, -0.67)])
def test_entropy_loss_of_squashed_gaussian(package, expected):
    class SquashedActor(IdentityValueNetwork):
        def call(self, observation, step_type=None, network_state=()):
            normal = tfp.distributions.Normal(observation + self.bias, tf.ones_like(observation))
            return tfp.bijectors.Tanh()(normal), network_state

    action, zeros = BoundedTensorSpec([], tf.float32, -1, 1), tf.zeros([1, 2000])
    agent = make_scalar_agent(
        package, action=action, actor_net=SquashedActor(), entropy_regularization=1.0
    )
    steps = TimeStep(tf.ones([1, 2000], tf.int32), zeros, zeros, zeros)
    stored = agent.collect_policy.distribution(steps).info["dist_params"]
    loss = agent.get_loss(steps, zeros, zeros, zeros, zeros, stored, zeros + 1, 0, False)
    assert float(loss.extra.entropy_regularization_loss) == pytest.approx(expected, abs=0.02)


def make_collector(package, agent, env, steps):
    buffer = import_symbol(package, "replay_buffers.TFUniformReplayBuffer")(
        agent.collect_data_spec, 1, steps
    )
    driver = import_symbol(package, "drivers.dynamic_step_driver.DynamicStepDriver")(
        TFPyEnvironment(env), agent.collect_policy, [buffer.add_batch], num_steps=steps
    )
    return tf.function(driver.run, autograph=False), buffer


@pytest.mark.parametrize(("package", "within_bounds"), [(REFERENCE, False), (ACTUAL, True)])
def test_collected_actions_exceed_bounds_only_in_reference(package, within_bounds):
    tf.random.set_seed(0)
    env = fakes.CounterEnv(200, BoundedArraySpec((), np.float32, -0.1, 0.1))
    agent = make_scalar_agent(package, action=BoundedTensorSpec([], tf.float32, -0.1, 0.1))
    make_collector(package, agent, env, 100)[0]()
    max_action = np.abs(env.actions).max()
    assert max_action == np.float32(0.1) if within_bounds else max_action > 0.5


@pytest.mark.parametrize(("package", "ratio_differs"), [(REFERENCE, True), (ACTUAL, False)])
def test_mid_episode_ratio_of_unchanged_lstm_differs_from_one_only_in_reference(
    package, ratio_differs
):
    tf_keras.utils.set_random_seed(0)
    scalar, action = tf.TensorSpec([]), BoundedTensorSpec([], tf.float32, -10, 10)
    actor = import_symbol(
        REFERENCE, "networks.actor_distribution_rnn_network.ActorDistributionRnnNetwork"
    )(scalar, action, input_fc_layer_params=None, lstm_size=(4,), output_fc_layer_params=None)
    agent = make_scalar_agent(
        package, action=action, actor_net=actor, importance_ratio_clipping=1e-4
    )
    run, buffer = make_collector(package, agent, fakes.CounterEnv(200), 4)
    state = agent.collect_policy.get_initial_state(1)
    for _ in range(2):
        _, state = run(None, state)
    clipped = agent.train(buffer.gather_all()).extra.clip_fraction
    assert clipped > 0.5 if ratio_differs else clipped == 0


def test_override_keyword_arguments_match_reference():
    _, _, steps, actions, _, info = make_agents_with_shared_networks(DISCRETE_SPEC)
    rows = Trajectory(steps.step_type, steps.observation, actions, info, *steps[:3])
    calls = {ACTUAL: {}, REFERENCE: {}}
    for package, recorded in calls.items():
        cls = make_recording_subclass(
            import_symbol(package, "agents.ppo.ppo_agent.PPOAgent"), recorded
        )
        agent = packages.make_agent(
            package, VECTOR_SPEC, DISCRETE_SPEC, num_epochs=1, **ALL_LOSS_TERMS
        )
        agent.__class__ = cls
        agent.train(rows)
    del calls[ACTUAL]["_train"]  # TF-Agents binds it in the constructor, before the class swap.
    assert calls[ACTUAL] == calls[REFERENCE] and len(calls[ACTUAL]) == 13
