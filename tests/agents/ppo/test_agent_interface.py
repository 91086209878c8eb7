"""The public attributes of a PPO agent, and the networks that it accepts or rejects."""

import keras
import numpy as np
import pytest
import tensorflow as tf
import tensorflow_probability as tfp

from tests.agents.ppo.fakes import MID, ConstantActor, make_agent, make_rollout
from tfa_ppo.errors import UserError
from tfa_ppo.networks import Sequential


def make_dense_network(units, *output_layers):
    layer = keras.layers.Dense(units, kernel_initializer="ones")
    return Sequential([lambda x: x[..., None], layer, *output_layers])


def test_variables_include_keras_layer_weights():
    actor, critic = make_dense_network(2, tfp.distributions.Categorical), make_dense_network(1)
    counter = tf.Variable(0, trainable=False)
    agent = make_agent(actor_net=actor, value_net=critic, train_step_counter=counter, name="mine")
    weights = {id(v) for v in actor.trainable_variables + critic.trainable_variables}
    assert len(weights) == 4 and weights < {id(v) for v in agent.variables}
    for module in (agent, agent.policy, agent.collect_policy):
        assert {id(v) for v in module.trainable_variables} == weights
    assert agent.name == "mine"


@pytest.mark.parametrize("in_train", [True, False])
def test_critic_may_end_in_dense_layer_of_one_unit(in_train):
    agent = make_agent(
        value_net=make_dense_network(1), compute_value_and_advantage_in_train=in_train
    )
    rows, final = make_rollout([MID] * 3, [1, 2, 3], [0, 0])
    assert agent.collect_policy.value(final).numpy().tolist() == [3]
    if in_train:
        loss = agent.train(rows, final_time_step=final).extra.value_estimation_loss
        expected_loss = make_agent().train(rows, final_time_step=final).extra.value_estimation_loss
        np.testing.assert_allclose(loss, expected_loss, rtol=1e-6)
    else:
        assert agent.collect_data_spec.policy_info["value_prediction"].shape == []


def test_constructor_rejects_networks_with_mismatched_outputs():
    with pytest.raises(UserError, match="3 logits for an action of 2 values"):
        make_agent(actor_net=ConstantActor((0.0, 0.0, 0.0)))
    with pytest.raises(UserError, match="Gaussian for an integer action"):
        make_agent(
            actor_net=make_dense_network(1, lambda x: tfp.distributions.Normal(x[..., 0], 1.0))
        )
    with pytest.raises(UserError, match=r"value network returns shape \(2,\)"):
        make_agent(value_net=make_dense_network(2), compute_value_and_advantage_in_train=False)


def test_train_inside_strategy_matches_train_without_strategy():
    strategy = tf.distribute.MirroredStrategy(["CPU:0"])
    with strategy.scope():
        agent = make_agent()
    reference, rows = make_agent(), make_rollout([MID] * 3, [1, 2, 3], [0, 0])[0]
    assert strategy.run(agent.train, (rows,)).loss == reference.train(rows).loss
    for weight, expected in zip(
        agent.trainable_variables, reference.trainable_variables, strict=True
    ):
        assert weight.numpy() == pytest.approx(expected.numpy())
