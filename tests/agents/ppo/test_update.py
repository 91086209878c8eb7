import keras
import numpy as np
import pytest
import tensorflow as tf
import tf_keras

from tests.agents.ppo.fakes import (
    LAST,
    MID,
    IdentityCritic,
    make_agent,
    make_random_rollout,
    make_rollout,
)
from tfa_ppo.agents.ppo import ppo_agent
from tfa_ppo.agents.ppo.ppo_clip_agent import PPOClipAgent
from tfa_ppo.errors import TrainingError, UserError
from tfa_ppo.utils import common


def make_data(step_count=20, seed=0):
    return make_random_rollout(np.random.default_rng(seed), 3, step_count)


def train_once(agent, rows_and_final):
    return agent.train(rows_and_final[0], final_time_step=rows_and_final[1])


def flatten_weights(agent):
    return np.concatenate([np.ravel(v) for v in agent.collect_policy.get_state().values()])


def make_minibatch_agent(**settings):
    normalize = {"normalize_rewards": True, "normalize_observations": True}
    return make_agent(**{"minibatch_size": 16, "num_epochs": 3, **normalize, **settings})


@pytest.fixture(scope="module")
def weights_after_two_updates():
    agent = make_minibatch_agent()
    train_once(agent, make_data())
    train_once(agent, make_data())
    return flatten_weights(agent)


@pytest.mark.parametrize("boundary", ["loop", "gradient"])
def test_compile_boundary_does_not_change_update(boundary):
    reference, compiled = (
        make_minibatch_agent(minibatch_size=None, jit_compile=b) for b in ("off", boundary)
    )
    for agent in (reference, compiled):
        train_once(agent, make_data())
    np.testing.assert_allclose(flatten_weights(compiled), flatten_weights(reference), atol=1e-5)


def test_train_in_tf_function_with_unknown_length_matches_eager_train(weights_after_two_updates):
    agent = make_minibatch_agent()
    rows, final = tf.nest.map_structure(tf.constant, make_data())
    spec = tf.nest.map_structure(lambda x: tf.TensorSpec([3, None, *x.shape[2:]], x.dtype), rows)
    wrapped = tf.function(lambda rows: train_once(agent, (rows, final)), input_signature=[spec])
    wrapped(rows)
    wrapped(rows)
    np.testing.assert_allclose(flatten_weights(agent), weights_after_two_updates, atol=1e-5)
    assert agent.train_step_counter.numpy() == 6


def test_restored_agent_matches_uninterrupted_agent():
    first, second = (
        make_minibatch_agent(optimizer=keras.optimizers.Adam(0.1), seed=s) for s in (0, 9)
    )
    train_once(first, make_data())
    second.set_state(first.get_state())
    for agent in (first, second):
        train_once(agent, make_data(seed=1))
    np.testing.assert_equal(second.get_state(), first.get_state())


def test_seed_determines_minibatch_order(weights_after_two_updates):
    agent = make_minibatch_agent(seed=1)
    train_once(agent, make_data())
    train_once(agent, make_data())
    assert not np.allclose(flatten_weights(agent), weights_after_two_updates, atol=1e-5)


def test_varying_lengths_share_few_traces_and_graph_size_is_independent_of_epochs():
    sizes = []
    for epochs, lengths in ((2, [20]), (40, [20, 20, *range(21, 120, 9), 128, 129, 140])):
        agent = make_agent(num_epochs=epochs)
        for length in lengths:
            train_once(agent, make_data(length))
        traces = [trace.function for trace in agent._update.compiled.trace_cache.traces.values()]
        shapes = {tuple(f.inputs[0].shape) for f in traces}
        sizes.append(len(str(traces[0].graph.as_graph_def())))
    assert shapes == {(3, 20), (3, 112), (3, 160)}
    assert sizes[1] == pytest.approx(sizes[0], rel=0.02)


@pytest.mark.parametrize(
    "make_optimizer",
    [tf_keras.optimizers.Adam, tf_keras.optimizers.legacy.Adam, tf.compat.v1.train.AdamOptimizer],
)
def test_keras_2_and_v1_adam_take_expected_first_step(make_optimizer):
    agent = make_agent(optimizer=make_optimizer(0.01), jit_compile="loop")
    train_once(agent, make_data())
    np.testing.assert_allclose(np.abs(flatten_weights(agent)), 0.01, rtol=1e-3)


def test_gradients_are_clipped_by_global_norm():
    agent = make_agent(optimizer=keras.optimizers.SGD(1.0), gradient_clipping=1e-3)
    train_once(agent, make_data())
    assert np.linalg.norm(flatten_weights(agent)) == pytest.approx(1e-3, rel=1e-3)


def test_target_kl_stops_update_before_next_step():
    agent = make_agent(optimizer=keras.optimizers.SGD(5.0), num_epochs=10, target_kl=1e-4)
    train_once(agent, make_data())
    assert agent.statistics()["gradient_steps"] == agent._optimizer.iterations.numpy() == 1


def test_schedules_are_read_at_every_update():
    coef = tf.Variable(1.0)
    agent = make_agent(optimizer=keras.optimizers.SGD(0.0), entropy_regularization=lambda: coef)
    agent.train = common.function(agent.train)
    losses = [train_once(agent, make_data()).extra.entropy_regularization_loss]
    coef.assign(0.5)
    losses.append(train_once(agent, make_data()).extra.entropy_regularization_loss)
    np.testing.assert_allclose(losses, [-np.log(2), -0.5 * np.log(2)], rtol=1e-5)


def test_normalizers_exclude_boundary_rows():
    agent = make_minibatch_agent()
    rows, final = make_data()
    train_once(agent, (rows, final))
    valid_observations = rows.observation[rows.step_type != LAST]
    count, mean, *_ = agent._observation_normalizer.variables
    assert count.numpy() == agent._reward_normalizer.variables[0].numpy() == len(valid_observations)
    assert mean.numpy() == pytest.approx(valid_observations.mean(), abs=1e-6)


def test_rewards_are_scaled_by_standard_deviation_of_returns():
    agent = make_agent(normalize_rewards=True, discount_factor=0.5)
    agent.update_reward_normalizer([[4.0, 4.0, 4.0]])
    sums = np.array([4, 6, 7])
    expected = 1 / np.sqrt(sums.var() + 0.01 * sums.mean() ** 2)
    assert float(agent._reward_normalizer.scale(tf.ones([]), 10)) == pytest.approx(expected)


@pytest.fixture(scope="module")
def compiled_agent():
    return make_minibatch_agent(jit_compile="loop", optimizer=keras.optimizers.Adam())


@pytest.mark.parametrize(("field", "value"), [("observation", np.nan), ("reward", np.inf)])
def test_nonfinite_data_raises_with_location_and_leaves_state_unchanged_under_xla(
    compiled_agent, field, value
):
    rows, final = make_rollout([[MID] * 5] * 2, np.zeros((2, 5)), np.zeros((2, 4)))
    getattr(rows, field)[1, 2] = value
    before = compiled_agent.get_state()
    with pytest.raises(TrainingError, match=f"{field} of environment 1, 2 steps"):
        train_once(compiled_agent, (rows, final))
    after = compiled_agent.get_state()
    del before["training"]["random/minibatches"], after["training"]["random/minibatches"]
    np.testing.assert_equal(after, before)
    with pytest.raises(tf.errors.InvalidArgumentError, match=field):
        common.function(train_once)(compiled_agent, (rows, final))


@pytest.mark.parametrize(("message", "output"), [("loss", tf.math.log), ("gradient", tf.sqrt)])
def test_nonfinite_loss_or_gradient_leaves_weights_unchanged(message, output):
    class NonFiniteCritic(IdentityCritic):
        def call(self, observation, step_type=None, network_state=(), training=False):
            return observation + output(self.bias), network_state

    agent = make_agent(value_net=NonFiniteCritic(), jit_compile="loop")
    with pytest.raises(TrainingError, match=message):
        train_once(agent, make_data())
    assert not flatten_weights(agent).any()


def test_uncompilable_network_falls_back_to_graph_and_warns():
    class StringOpCritic(IdentityCritic):
        def call(self, observation, step_type=None, network_state=(), training=False):
            bucket = tf.strings.to_hash_bucket_fast(tf.strings.as_string(observation), 2)
            return tf.cast(bucket, tf.float32) + self.bias, network_state

    agent = make_agent(value_net=StringOpCritic(), jit_compile="auto")
    with pytest.warns(UserWarning, match="XLA cannot compile"):
        train_once(agent, make_data())
    assert agent.compile_boundary == "off" and flatten_weights(agent).all()


def test_no_trust_region_warns_once():
    ppo_agent._warn_of_no_trust_region.cache_clear()
    with pytest.warns(UserWarning, match="no trust region") as caught:
        for _ in range(2):
            make_agent(importance_ratio_clipping=0.0, num_epochs=25)
    assert sum("trust region" in str(warning.message) for warning in caught) == 1


def test_errors_name_invalid_arguments():
    rows, final = make_data()
    agent = make_agent()
    with pytest.raises(ValueError, match=r"observation.*\(3, 20, 1\)"):
        agent.train(rows._replace(observation=rows.observation[..., None]))
    with pytest.raises(ValueError, match="batch, time"):
        agent.train(tf.nest.map_structure(lambda x: x[0], rows))
    with pytest.raises(ValueError, match="one step"):
        agent.train(tf.nest.map_structure(lambda x: x[:, :1], rows))
    with pytest.raises(TypeError, match="pairs"):
        agent.train((rows, final))
    with pytest.raises(ValueError, match="minibatch_size is 0"):
        make_agent(minibatch_size=0)
    with pytest.raises(ValueError, match="optimizer"):
        make_agent(optimizer=None).train(rows)


def test_train_raises_if_loss_has_no_gradient():
    class StopGradientAgent(PPOClipAgent):
        def get_loss(self, *args):
            return tf.nest.map_structure(tf.stop_gradient, super().get_loss(*args))

    with pytest.raises(UserError, match="depends on no trainable weight"):
        train_once(make_agent(StopGradientAgent), make_data())


def test_train_raises_if_step_makes_weight_nonfinite():
    agent = make_agent(optimizer=keras.optimizers.SGD(float("inf")))
    with pytest.raises(TrainingError, match="left a weight NaN or infinite"):
        train_once(agent, make_data())


def test_train_raises_on_network_without_weights_or_gradient():
    class StopGradientCritic(IdentityCritic):
        def call(self, observation, step_type=None, network_state=(), training=False):
            return observation + tf.stop_gradient(self.bias), network_state

    with pytest.raises(UserError, match="No gradient reaches the value network"):
        train_once(make_agent(value_net=StopGradientCritic()), make_data())
    frozen, empty = StopGradientCritic(), IdentityCritic()
    frozen.trainable, empty.bias = False, 0.0
    train_once(make_agent(value_net=frozen), make_data())
    with pytest.raises(UserError, match="No weights were found in the value network"):
        train_once(make_agent(value_net=empty), make_data())


def test_unused_weight_warns_and_does_not_decay():
    critic = IdentityCritic()
    critic.unused = tf.Variable(1.0)
    with pytest.warns(UserWarning, match="No gradient reaches value/unused"):
        train_once(make_agent(value_net=critic, optimizer=keras.optimizers.AdamW(0.1)), make_data())
    assert critic.unused.numpy() == 1


def test_layer_add_loss_is_minimized():
    class PenaltyLayer(keras.layers.Layer):
        def call(self, x):
            self.add_loss(10 * tf.reduce_mean(x))
            return x

    class PenalizedCritic(IdentityCritic):
        def call(self, observation, step_type=None, network_state=(), training=False):
            return observation + self.penalty(self.bias + 1), network_state

    critic = PenalizedCritic()
    critic.penalty = PenaltyLayer()
    loss = train_once(make_agent(value_net=critic, value_pred_loss_coef=0.0), make_data())
    assert float(loss.extra.l2_regularization_loss) == pytest.approx(10)
    assert critic.bias.numpy() == pytest.approx(-1)


@pytest.mark.parametrize("scale", [1e-6, 1e30])
def test_scale_free_normalizers_are_scale_invariant_and_defaults_warn(scale):
    def train_at_scale(factor, **settings):
        rows, final = make_data()
        rows = rows._replace(observation=rows.observation * factor, reward=rows.reward * factor)
        agent = make_minibatch_agent(minibatch_size=None, **settings)
        agent.update_observation_normalizer(rows.observation)
        train_once(agent, (rows, final._replace(observation=final.observation * factor)))
        return [*agent.actor_net.logits.numpy(), agent.statistics()["loss"]]

    scaled, reference = (
        train_at_scale(np.float32(f), scale_free_normalizers=True) for f in (scale, 1)
    )
    np.testing.assert_allclose(scaled, reference, rtol=1e-3)
    with pytest.warns(UserWarning, match="scale of observation, reward is too small or too large"):
        train_at_scale(np.float32(scale))


@pytest.mark.parametrize(
    ("clip", "prefers_risk"), [({"reward_norm_clipping": 10.0}, True), ({}, False)]
)
@pytest.mark.parametrize("cls", [ppo_agent.PPOAgent, PPOClipAgent])
def test_only_explicit_reward_clipping_hides_rare_large_loss(cls, clip, prefers_risk):
    actions = np.arange(2000) % 2
    rewards = np.where(actions, 2.0, 1.0)
    rewards[1] = -2000  # The risky action's mean is about 0.
    rows, final = make_rollout([MID] * 2001, np.zeros(2001), rewards, np.zeros(2000), actions)
    agent = make_agent(cls, normalize_rewards=True, discount_factor=0.0, **clip)
    train_once(agent, (rows, final))
    assert (np.argmax(agent.actor_net.logits) == 1) == prefers_risk
