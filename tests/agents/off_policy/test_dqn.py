import numpy as np
import pytest
import tensorflow as tf

from tests.agents.off_policy import fakes
from tests.agents.off_policy.fakes import FIRST, LAST, assert_close, read_float64
from tfa_ppo.agents import data_converter
from tfa_ppo.agents.dqn.dqn_agent import DdqnAgent, DqnAgent
from tfa_ppo.errors import TrainingError, UserError
from tfa_ppo.networks.q_rnn_network import QRnnNetwork
from tfa_ppo.replay_buffers import TFUniformReplayBuffer
from tfa_ppo.specs.tensor_spec import BoundedTensorSpec
from tfa_ppo.utils import common

GAMMA, SCALE = 0.9, 2.0


def compute_huber_loss(errors):
    return np.where(abs(errors) < 1, errors**2 / 2, abs(errors) - 0.5)


def compute_reference_targets(rows, vectors, masks, selection_kernel, target_kernel):
    """Returns the n-step targets, summing each window until it or its episode ends."""
    targets = []
    for row, step_types in enumerate(rows.next_step_type):
        total, factor = 0.0, 1.0
        for time, step_type in enumerate(step_types[:-1]):
            total += factor * SCALE * rows.reward[row, time]
            factor *= GAMMA * rows.discount[row, time]
            if step_type == LAST:
                break
        next_observation, legal = vectors[row, time + 1], np.flatnonzero(masks[row, time + 1])
        best = legal[np.argmax((next_observation @ selection_kernel)[legal])]
        targets.append(total + factor * (next_observation @ target_kernel)[best])
    return np.array(targets)


@pytest.mark.parametrize(
    ("cls", "steps", "masked", "max_norm", "jit_compile"),
    [
        (DqnAgent, 1, False, None, "off"),
        (DqnAgent, 3, True, 0.05, "off"),
        (DdqnAgent, 2, False, None, "off"),
        (DdqnAgent, 3, True, None, "auto"),
    ],
)
def test_loss_td_errors_and_step_match_numpy_reference(cls, steps, masked, max_norm, jit_compile):
    online, target = fakes.Linear(2, 3), fakes.Linear(2, 3)
    agent = fakes.make_dqn_agent(
        cls,
        fakes.MASKED_SPEC if masked else fakes.VECTOR_SPEC,
        q_network=online,
        target_q_network=target,
        n_step_update=steps,
        gamma=GAMMA,
        reward_scale_factor=SCALE,
        gradient_clipping=max_norm,
        jit_compile=jit_compile,
    )
    rows, weights = fakes.make_random_rows(16, steps + 1, masked=masked), np.random.random(16)
    vectors, masks = (
        fakes.split_observation(rows.observation) if masked else (rows.observation, None)
    )
    masks = masks if masked else np.ones((16, steps + 1, 3))
    initial_kernel, target_kernel = read_float64(online.kernel), read_float64(target.kernel)
    targets = compute_reference_targets(
        rows, vectors, masks, initial_kernel if cls is DdqnAgent else target_kernel, target_kernel
    )

    def compute_errors(kernel):
        values = (vectors[:, 0] @ kernel)[np.arange(16), rows.action[:, 0]]
        return (targets - values) * (rows.step_type[:, 0] != LAST)

    def compute_loss(kernel):
        return np.mean(weights * compute_huber_loss(compute_errors(kernel)))

    assert_close(agent.loss(rows, weights).loss, compute_loss(initial_kernel))
    info = agent.train(rows, weights)
    assert_close(info.loss, compute_loss(initial_kernel))
    assert_close(info.extra.td_error, compute_errors(initial_kernel))
    assert_close(info.extra.td_loss, compute_huber_loss(compute_errors(initial_kernel)))
    assert_close(
        online.kernel,
        fakes.apply_numeric_gradient(compute_loss, initial_kernel, max_norm or np.inf),
    )
    assert agent._training.compiled.boundary == ("loop" if jit_compile == "auto" else "off")


def test_padded_windows_give_returns_of_last_episode_steps():
    agent = fakes.make_dqn_agent(n_step_update=3, gamma=0.5)
    agent._q_network.kernel.assign(tf.zeros([2, 3]))
    buffer = TFUniformReplayBuffer(agent.collect_data_spec, 1, 8, seed=0)
    episode = fakes.make_random_rows(1, 4)._replace(
        step_type=[[0, 1, 1, 2]], next_step_type=[[1, 1, 2, 0]]
    )
    buffer.add_block(episode._replace(reward=[[1.0, 2, 4, 0]], discount=[[1.0, 1, 0, 1]]))
    experience, _ = buffer.get_next(64, 4, pad_episodes=True)
    errors = agent.loss(experience).extra.td_error.numpy()
    assert set(zip(experience.reward[:, 0].numpy(), errors, strict=True)) - {(0, 0)} == {
        (1, 1 + 2 / 2 + 4 / 4),
        (2, 2 + 4 / 2),
        (4, 4),
    }


def test_recurrent_loss_matches_manual_unroll():
    network = QRnnNetwork(
        fakes.VECTOR_SPEC, fakes.DISCRETE_ACTION_SPEC, None, None, None, None, (3,), None
    )
    agent = fakes.make_dqn_agent(q_network=network, gamma=GAMMA)
    rows = fakes.make_random_rows(4, 4)

    def unroll_network(net, step_indices):
        state, values = net.get_initial_state(4), []
        for time in step_indices:
            step_types = rows.step_type[:, time]
            state = tf.nest.map_structure(lambda x, on=step_types != FIRST: x * on[:, None], state)
            output, state = net(rows.observation[:, time], tf.ones([4], tf.int32), state)
            values.append(output)
        return np.stack(values, 1)

    action_values = np.take_along_axis(
        unroll_network(network, range(3)), rows.action[:, :3, None], 2
    )[..., 0]
    best = unroll_network(agent._target_q_network, range(1, 4)).max(2)
    errors = rows.reward[:, :3] + GAMMA * rows.discount[:, :3] * best - action_values
    errors *= rows.step_type[:, :3] != LAST
    info = agent.train(rows)
    assert agent.train_sequence_length is None
    assert_close(info.extra.td_error, errors)
    assert_close(info.loss, compute_huber_loss(errors).sum(1).mean())


def test_target_updates_at_period_inside_tf_function():
    agent = fakes.make_dqn_agent(target_update_tau=0.25, target_update_period=2)
    online, target = agent._q_network.kernel, agent._target_q_network.kernel
    agent.initialize()
    expected, train = read_float64(online), common.function(agent.train)
    for step in range(1, 5):
        train(fakes.convert_to_tensors(fakes.make_rows_for(agent)))
        if step % 2 == 0:
            expected += 0.25 * (read_float64(online) - expected)
        assert_close(target, expected)
    assert agent.train_step_counter == 4


def test_transitions_and_trajectories_give_equal_td_errors():
    agent = fakes.make_dqn_agent(n_step_update=2, gamma=GAMMA)
    rows = fakes.make_random_rows(4, 3)
    transitions = data_converter.AsNStepTransition(agent.data_context, GAMMA)(rows)
    assert_close(agent.loss(rows).extra.td_error, agent.train(transitions).extra.td_error)


def test_overrides_are_called_and_may_branch_on_tensors():
    update_count = tf.Variable(0)

    class CustomDqnAgent(DqnAgent):
        def _get_target_updater(self, tau, period):
            return lambda: update_count.assign_add(period)

        def _compute_q_values(self, time_steps, actions, training=False):
            return 0 * super()._compute_q_values(time_steps, actions, training) + 1

        def _compute_next_q_values(self, next_time_steps, info):
            return tf.ones_like(next_time_steps.reward) * 5

        def _td_loss(self, q_values, next_q_values, rewards, discounts):
            if tf.reduce_min(next_q_values) > 0:
                rewards = tf.zeros_like(rewards)
            return super()._td_loss(q_values, next_q_values, rewards, tf.ones_like(discounts))

        def _loss(self, experience, **kwargs):
            info = super()._loss(experience, **kwargs)
            return info._replace(loss=info.loss + 100)

    agent = fakes.make_dqn_agent(
        CustomDqnAgent, target_update_period=7, td_errors_loss_fn=tf.math.squared_difference
    )
    info = agent.train(fakes.make_random_rows(2, 2))
    assert (list(info.extra.td_error), info.loss, update_count) == ([4, 4], 116, 7)


def test_custom_train_can_use_private_members():
    class CustomTrainAgent(DqnAgent):
        def _train(self, experience, weights):
            with tf.GradientTape() as tape:
                info = self._loss(experience, gamma=self._gamma, weights=weights, training=True)
            variables = self._q_network.trainable_weights
            gradients = tape.gradient(info.loss, variables)
            self._optimizer.apply_gradients(zip(gradients, variables, strict=True))
            self._update_target()
            return info

    custom, builtin = fakes.make_dqn_agent(CustomTrainAgent), fakes.make_dqn_agent()
    builtin._q_network.kernel.assign(custom._q_network.kernel)
    rows = fakes.make_rows_for(custom)
    for agent in (custom, builtin):
        agent.initialize()
        agent.train(rows)
    assert_close(custom._target_q_network.kernel, builtin._target_q_network.kernel)


def test_train_raises_on_out_of_range_action():
    agent = fakes.make_dqn_agent()
    rows = fakes.make_rows_for(agent)
    with pytest.raises(TrainingError, match="NaN"):
        agent.train(rows._replace(action=rows.action + 3))


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"boltzmann_temperature": 1.0}, "exactly one"),
        ({"epsilon_greedy": 1.5}, "epsilon is 1.5"),
        ({"n_step_update": 0}, "n_step_update is 0"),
        ({"target_update_tau": 2.0}, "target_update_tau is 2"),
        ({"target_update_period": 0}, "target_update_period is 0"),
        ({"gradient_clipping": -1.0}, "gradient_clipping is -1"),
        ({"q_network": len}, "pass a Network"),
    ],
)
def test_constructor_error_names_invalid_setting(settings, message):
    with pytest.raises(UserError, match=message):
        fakes.make_dqn_agent(**settings)


def test_incompatible_networks_specs_and_data_raise():
    with pytest.raises(UserError, match=r"inner dims \(3,\)"):
        fakes.make_dqn_agent(q_network=fakes.Linear(2, 4))
    shared = fakes.Linear(2, 3)
    with pytest.raises(UserError, match="shares weights"):
        fakes.make_dqn_agent(q_network=shared, target_q_network=shared)
    agent = fakes.make_dqn_agent(n_step_update=2)
    with pytest.raises(UserError, match="minimum of 0"):
        DqnAgent(agent.time_step_spec, BoundedTensorSpec([], tf.int32, 1, 3), shared, None)
    with pytest.raises(UserError, match="num_steps=3"):
        agent.train(fakes.make_random_rows(4, 2))
    with pytest.raises(TypeError, match=r"\(experience, info\) pairs"):
        agent.train((fakes.convert_to_tensors(fakes.make_random_rows(4, 3)), ()))
