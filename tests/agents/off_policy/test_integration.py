"""The agents with built-in networks, drivers, buffers, policy savers and checkpoints."""

import functools

import keras
import numpy as np
import pytest
import tensorflow as tf

from tests.agents.off_policy import fakes
from tfa_ppo.agents import DqnAgent, ReinforceAgent, SacAgent
from tfa_ppo.agents.ddpg.critic_network import CriticNetwork
from tfa_ppo.agents.ddpg.critic_rnn_network import CriticRnnNetwork
from tfa_ppo.agents.sac.tanh_normal_projection_network import TanhNormalProjectionNetwork
from tfa_ppo.drivers.dynamic_step_driver import DynamicStepDriver
from tfa_ppo.environments import TFPyEnvironment, suite_gym
from tfa_ppo.errors import TrainingError
from tfa_ppo.networks.actor_distribution_network import ActorDistributionNetwork
from tfa_ppo.networks.q_network import QNetwork
from tfa_ppo.networks.q_rnn_network import QRnnNetwork
from tfa_ppo.networks.value_network import ValueNetwork
from tfa_ppo.policies import PolicySaver, policy_loader
from tfa_ppo.replay_buffers import TFUniformReplayBuffer
from tfa_ppo.utils import common

AGENT_FACTORIES = [fakes.make_dqn_agent, fakes.make_sac_agent, fakes.make_reinforce_agent]


def make_agent(algorithm, env):
    observation, action = env.observation_spec(), env.action_spec()
    adam = functools.partial(keras.optimizers.Adam, 0.01)
    specs = (env.time_step_spec(), action)
    shared = {"train_step_counter": tf.Variable(0, dtype=tf.int64), "jit_compile": "off"}
    if "dqn" in algorithm:
        network = QNetwork(observation, action, fc_layer_params=(4,))
        if algorithm == "recurrent dqn":
            network = QRnnNetwork(observation, action, None, None, None, None, (3,), None)
        return DqnAgent(*specs, network, adam(), None, 0.5, target_update_period=2, **shared)
    actor = ActorDistributionNetwork(
        observation,
        action,
        fc_layer_params=None,
        continuous_projection_net=TanhNormalProjectionNetwork,
    )
    if algorithm == "reinforce":
        baseline = ValueNetwork(observation, fc_layer_params=None)
        return ReinforceAgent(*specs, actor, adam(), baseline, **shared)
    critic = CriticNetwork((observation, action))
    return SacAgent(*specs, critic, actor, adam(), adam(), adam(), target_update_tau=0.5, **shared)


@pytest.mark.slow
@pytest.mark.parametrize("algorithm", ["dqn", "recurrent dqn", "sac", "reinforce"])
def test_agent_collects_trains_resumes_and_saves_policy(algorithm, tmp_path):
    name = "Pendulum-v1" if algorithm == "sac" else "CartPole-v1"
    env = TFPyEnvironment(suite_gym.load(name, max_episode_steps=5))
    agent, restored_agent = make_agent(algorithm, env), make_agent(algorithm, env)
    agent.initialize()
    buffer = TFUniformReplayBuffer(agent.collect_data_spec, 1, 20)
    DynamicStepDriver(env, agent.collect_policy, [buffer.add_batch], num_steps=12).run()
    rows = buffer.gather_all() if algorithm == "reinforce" else buffer.get_next(8, 2)[0]
    agent.train(rows)
    common.Checkpointer(str(tmp_path / "run"), agent=agent).save(1)
    common.Checkpointer(str(tmp_path / "run"), agent=restored_agent).initialize_or_restore()

    # Equal results need the optimizers' moments, the targets, their period and the random streams.
    train = common.function(restored_agent.train)
    for _ in range(2):
        fakes.assert_close(train(rows).loss, agent.train(rows).loss)
    for restored, original in zip(restored_agent.variables, agent.variables, strict=True):
        fakes.assert_close(restored, original)
    assert restored_agent.train_step_counter == 3

    policy = agent.policy if algorithm == "recurrent dqn" else agent.collect_policy
    PolicySaver(policy, batch_size=1).save(str(tmp_path / "policy"))
    loaded, step = policy_loader.load(str(tmp_path / "policy")), env.pyenv.reset()
    if algorithm == "recurrent dqn":
        actual, expected = (p.action(step, p.get_initial_state(1)) for p in (loaded, policy))
        tf.nest.map_structure(fakes.assert_close, *map(tf.nest.flatten, (actual, expected)))
    else:
        assert len({loaded.action(step).action.item() for _ in range(60)}) > 1


def test_sac_computes_loss_of_recurrent_critic_on_sequences():
    critic = CriticRnnNetwork(
        (fakes.VECTOR_SPEC, fakes.CONTINUOUS_ACTION_SPEC), None, None, None, None, (2,), None
    )
    agent = fakes.make_sac_agent(critic_network=critic)
    info = agent.loss(fakes.make_random_rows(4, 3, fakes.CONTINUOUS_ACTION_SPEC))
    assert (agent.train_sequence_length, info.extra.td_error.shape) == (None, (4, 2))
    fakes.assert_close(info.extra.td_error[2, 0], 0)  # A boundary row.


@pytest.mark.parametrize("create_agent", AGENT_FACTORIES)
def test_nan_raises_and_leaves_weights_unchanged_with_and_without_tf_function(create_agent):
    agent = create_agent(jit_compile="auto" if create_agent is fakes.make_dqn_agent else "off")
    rows = fakes.convert_to_tensors(fakes.make_rows_for(agent))
    rows = rows._replace(reward=rows.reward * np.nan)
    floats = [variable for variable in agent.variables if variable.dtype.is_floating]
    initial_values = [variable.numpy() for variable in floats]
    with pytest.raises(TrainingError, match="loss is NaN"):
        agent.train(rows)
    with pytest.raises(tf.errors.InvalidArgumentError, match="loss is NaN"):
        common.function(agent.train)(rows)
    tf.nest.map_structure(
        np.testing.assert_array_equal, [v.numpy() for v in floats], initial_values
    )
    assert agent.train_step_counter == 0


@pytest.mark.parametrize(
    ("create_agent", "debug", "tags"),
    [
        (fakes.make_dqn_agent, False, {"Losses/td_loss", "Losses/reg_loss", "Losses/total_loss"}),
        (fakes.make_dqn_agent, True, {"td_error/mean", "summarize_grads/Q/kernel_gradient_norm"}),
        (fakes.make_reinforce_agent, True, {"Losses/policy_gradient_loss", "advantages"}),
    ],
)
def test_summaries_are_written_with_default_jit_compile(create_agent, debug, tags, tmp_path):
    agent = create_agent(debug_summaries=debug, summarize_grads_and_vars=debug, jit_compile="auto")
    writer = tf.summary.create_file_writer(str(tmp_path))
    with writer.as_default():
        agent.train(fakes.make_rows_for(agent))
    writer.close()
    events = tf.compat.v1.train.summary_iterator(str(next(tmp_path.iterdir())))
    assert tags - {value.tag for event in events for value in event.summary.value} == set()


def test_untraceable_loss_runs_eagerly_and_warns():
    def compute_loss(targets, values):
        return (targets.numpy() - values) ** 2

    agent = fakes.make_dqn_agent(td_errors_loss_fn=compute_loss, jit_compile="auto")
    with pytest.warns(UserWarning, match="runs eagerly"):
        agent.train(fakes.make_rows_for(agent))
    assert agent.train_step_counter == 1
