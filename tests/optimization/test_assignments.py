"""Assignments between `train` calls take effect in the next call."""

import math
import types

import keras
import numpy as np
import pytest
import tensorflow as tf
import tf_keras

from tests.agents.off_policy import fakes as off_policy
from tests.agents.ppo import fakes as ppo
from tfa_ppo.agents.dqn.dqn_agent import DqnAgent
from tfa_ppo.errors import UserError
from tfa_ppo.keras_layers.permanent_variable_rate_dropout import PermanentVariableRateDropout
from tfa_ppo.networks.sequential import Sequential
from tfa_ppo.utils import common

# One terminal transition from observation [1, 0] with action 0 and reward 1.
TRANSITION = off_policy.convert_to_tensors(
    off_policy.make_random_rows(1, 2)._replace(
        step_type=np.int32([[1, 2]]),
        observation=np.float32([[[1, 0], [1, 0]]]),
        action=np.int32([[0, 0]]),
        reward=np.float32([[1, 0]]),
        discount=np.float32([[0, 1]]),
    )
)
# One terminal step with value 0 and reward 1.
ROWS, FINAL = ppo.make_rollout([ppo.MID, ppo.LAST], [0, 0], [1], discounts=[0])


def make_dqn(cls=DqnAgent, **settings):
    """Returns a DQN agent whose loss has gradient -1 for one weight, and 0 for the others."""
    return off_policy.make_dqn_agent(
        cls, td_errors_loss_fn=lambda target, value: target - value, **settings
    )


def measure_dqn_step(agent, train=None):
    kernel = agent._q_network.kernel
    initial_kernel = kernel.numpy()
    (train or agent.train)(TRANSITION)
    return (kernel.numpy() - initial_kernel)[0, 0]


def measure_ppo_step(agent):
    """Returns the critic's step. With `value_pred_loss_coef=0.5`, its gradient starts at -1."""
    agent._value_net.bias.assign(0.0)
    agent.actor_net.logits.assign([0.0, 0.0])
    agent.train(ROWS, final_time_step=FINAL)
    return agent._value_net.bias.numpy()


@pytest.mark.parametrize(
    "make_optimizer",
    [
        keras.optimizers.SGD,
        tf_keras.optimizers.legacy.SGD,
        tf.compat.v1.train.GradientDescentOptimizer,
    ],
)
def test_learning_rate_function_is_evaluated_in_each_call_without_retracing(make_optimizer):
    schedule = {}
    agent = make_dqn(optimizer=make_optimizer(lambda: schedule.get("rate", 1.0)), jit_compile=True)
    for rate in (0.5, 0.0, 0.25):
        schedule["rate"] = rate
        assert measure_dqn_step(agent) == pytest.approx(rate, abs=1e-6)
    assert len(agent._training.compiled.trace_cache.traces) == 1


def test_user_schedule_that_reads_python_state_is_evaluated_in_each_call():
    rates = [0.5, 0.0]

    class ListSchedule(keras.optimizers.schedules.LearningRateSchedule):
        def __call__(self, step):
            return rates[int(step)]

    agent = ppo.make_agent(optimizer=keras.optimizers.SGD(ListSchedule()))
    measure_ppo_step(agent)
    rates[1] = 0.25
    assert measure_ppo_step(agent) == pytest.approx(0.25)


def test_momentum_function_is_evaluated_in_each_call():
    momentum = [0.0]
    agent = make_dqn(optimizer=tf.compat.v1.train.MomentumOptimizer(1.0, lambda: momentum[0]))
    measure_dqn_step(agent)
    momentum[0] = 0.5
    assert measure_dqn_step(agent) == pytest.approx(1.5)


def test_learning_rate_function_reads_variables_inside_tf_function():
    step = tf.Variable(0)
    optimizer = keras.optimizers.SGD(lambda: 1 / tf.cast(step + 1, tf.float32))
    agent = make_dqn(optimizer=optimizer, train_step_counter=step)
    train_twice = common.function(lambda rows: [agent.train(rows) for _ in range(2)])
    steps = [measure_dqn_step(agent, train_twice) for _ in range(2)]
    assert steps == pytest.approx([1 + 1 / 2, 1 / 3 + 1 / 4], abs=1e-5)


def test_ppo_evaluates_learning_rate_and_entropy_functions_in_each_call():
    schedule = {"rate": 0.5, "entropy": 1.0}
    agent = ppo.make_agent(
        optimizer=keras.optimizers.SGD(lambda: schedule["rate"]),
        entropy_regularization=lambda: schedule["entropy"],
        jit_compile="gradient",
    )
    measure_ppo_step(agent)
    schedule.update(rate=0.25, entropy=2.0)
    assert measure_ppo_step(agent) == pytest.approx(0.25)
    assert agent.statistics()["learning_rate"] == 0.25
    assert agent.statistics()["entropy_regularization_loss"] == pytest.approx(-2 * math.log(2))


def test_function_of_iterations_is_evaluated_for_each_step_and_rejects_python_state():
    rate = [0.5]
    optimizer = keras.optimizers.SGD(lambda: rate[0] / tf.cast(optimizer.iterations + 1, "float32"))
    agent = ppo.make_agent(optimizer=optimizer, num_epochs=2)
    assert measure_ppo_step(agent) == pytest.approx(0.5 + 0.25 * 0.5)
    rate[0] = 0.1
    with pytest.raises(UserError, match=r"reads optimizer\.iterations"):
        measure_ppo_step(agent)


def test_assigned_ppo_coefficients_take_effect_with_one_more_trace():
    agent, updates = ppo.make_agent(), []
    measure_ppo_step(agent)
    for value in (0.3, 0.6):
        agent._entropy_regularization = agent._value_pred_loss_coef = value
        assert measure_ppo_step(agent) == pytest.approx(0.1 * 2 * value)
        entropy_loss = agent.statistics()["entropy_regularization_loss"]
        assert entropy_loss == pytest.approx(-value * math.log(2))
        assert agent._entropy_regularization == value
        updates.append(agent._update)
    assert updates[0] is updates[1]
    agent._optimizer, agent._num_epochs = keras.optimizers.SGD(0.5), 2
    assert measure_ppo_step(agent) == pytest.approx(0.6 + 0.6 * 0.4)


def test_ppo_rejects_assignments_that_cannot_take_effect():
    agent = ppo.make_agent()
    with pytest.raises(UserError, match="discount_factor is 2"):
        agent._discount_factor = 2
    with pytest.raises(UserError, match="_compute_value_and_advantage_in_train=False"):
        agent._compute_value_and_advantage_in_train = False
    agent._value_net = ppo.IdentityCritic()
    with pytest.raises(UserError, match="_value_net was replaced"):
        measure_ppo_step(agent)


def test_assigned_dqn_coefficient_optimizer_and_clipping_take_effect():
    agent = make_dqn(optimizer=tf.compat.v1.train.GradientDescentOptimizer(0.5))
    measure_dqn_step(agent)
    agent._optimizer._learning_rate = 0.25
    agent._reward_scale_factor = 3.0
    expected_loss = 3 - agent._q_network.kernel.numpy()[0, 0]
    assert float(agent.train(TRANSITION).loss) == pytest.approx(expected_loss)
    assert measure_dqn_step(agent) == pytest.approx(0.25)
    agent._optimizer, agent._gradient_clipping = keras.optimizers.SGD(2.0), 0.5
    assert measure_dqn_step(agent) == pytest.approx(1.0)


@pytest.mark.parametrize("make_agent", [off_policy.make_sac_agent, off_policy.make_reinforce_agent])
def test_assigned_gamma_equals_constructor_argument(make_agent):
    agent = make_agent(gamma=0.9)
    rows = off_policy.convert_to_tensors(off_policy.make_rows_for(agent))
    initial_values = [variable.numpy() for variable in agent.variables]
    agent.train(rows)
    agent._gamma = 0.2
    losses = []
    for candidate in (agent, make_agent(gamma=0.2)):
        for variable, value in zip(candidate.variables, initial_values, strict=True):
            variable.assign(value)
        losses.append(float(candidate.train(rows).loss))
    assert losses[0] == pytest.approx(losses[1], rel=1e-5)


def test_subclass_attribute_retraces_only_if_update_reads_it():
    class ScaledDqn(DqnAgent):
        log_scale, trace_count = 0.0, 0

        def _loss(self, *args, **kwargs):
            ScaledDqn.trace_count += 1
            info = super()._loss(*args, **kwargs)
            return info._replace(loss=info.loss * math.exp(self.log_scale))

    agent = make_dqn(ScaledDqn)
    measure_dqn_step(agent)
    agent.log_scale = 1.0  # `math.exp` rejects a variable, so this stays a constant.
    assert measure_dqn_step(agent) == pytest.approx(0.1 * math.e, rel=1e-4)
    trace_count, agent.iteration = ScaledDqn.trace_count, 7
    measure_dqn_step(agent)
    assert ScaledDqn.trace_count == trace_count


def test_entries_of_dict_and_namespace_attributes_take_effect():
    class ScaledDqn(DqnAgent):
        def _loss(self, *args, **kwargs):
            info = super()._loss(*args, **kwargs)
            return info._replace(loss=info.loss * self.factors["loss"] * self.config.factor)

    agent = make_dqn(ScaledDqn)
    agent.factors, agent.config = {"loss": 1.0}, types.SimpleNamespace(factor=1.0)
    measure_dqn_step(agent)
    agent.factors["loss"], agent.config.factor = 2.0, 3.0
    assert measure_dqn_step(agent) == pytest.approx(0.6, rel=1e-4)
    assert (agent.factors, agent.config.factor) == ({"loss": 2.0}, 3.0)


def test_frozen_layer_and_dropout_rate_function_take_effect():
    rate = [0.0]
    first, last = keras.layers.Dense(64), keras.layers.Dense(3)
    network = Sequential([first, PermanentVariableRateDropout(lambda: rate[0]), last])
    agent = make_dqn(q_network=network)
    agent.train(TRANSITION)
    first.trainable, rate[0] = False, 0.5
    first_kernel, last_kernel = first.kernel.numpy(), last.kernel.numpy()
    agent.train(TRANSITION)
    np.testing.assert_array_equal(first.kernel, first_kernel)
    assert 16 < np.count_nonzero(last.kernel.numpy() != last_kernel) < 48
    rate[0], last_kernel = 0.0, last.kernel.numpy()
    agent.train(TRANSITION)
    assert np.count_nonzero(last.kernel.numpy() != last_kernel) == 64


def test_assignment_warns_after_train_was_traced_into_tf_function():
    agent = make_dqn()
    common.function(agent.train)(TRANSITION)
    with pytest.warns(UserWarning, match="keeps the previous value of _gamma"):
        agent._gamma = 0.5
