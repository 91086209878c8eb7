"""Tests drivers together with PPO's collect policy."""

import keras
import numpy as np
import pytest
import tensorflow as tf
import tensorflow_probability as tfp

from tests.drivers import fakes
from tests.drivers.test_drivers import create_row_observer, parametrize_wrapping
from tfa_ppo.agents import PPOClipAgent
from tfa_ppo.distributions import masks
from tfa_ppo.drivers.dynamic_step_driver import DynamicStepDriver
from tfa_ppo.environments import TFPyEnvironment
from tfa_ppo.errors import TrainingError
from tfa_ppo.networks import Network
from tfa_ppo.networks.actor_distribution_network import ActorDistributionNetwork
from tfa_ppo.networks.actor_distribution_rnn_network import ActorDistributionRnnNetwork
from tfa_ppo.networks.value_network import ValueNetwork
from tfa_ppo.networks.value_rnn_network import ValueRnnNetwork
from tfa_ppo.replay_buffers import TFUniformReplayBuffer
from tfa_ppo.specs import BoundedArraySpec
from tfa_ppo.utils import common

DISCRETE_SPEC = BoundedArraySpec((), np.int32, 0, 2)
parametrize_observer = pytest.mark.parametrize(
    "observer", [lambda buffer: buffer.add_batch, create_row_observer], ids=["block", "row"]
)
# Inside a tf.function, TensorFlow wraps an error in one of its own and keeps the message.
ERROR_TYPES = (TrainingError, tf.errors.OpError)


class UnitNormal(Network):
    def __init__(self):
        super().__init__(tf.TensorSpec([]))
        self.slope = tf.Variable(0.01)

    def call(self, observation, network_state=()):
        return tfp.distributions.Normal(self.slope * observation, 1.0), network_state


class NanObservationEnv(fakes.CounterEnv):
    def _observe(self):
        return np.float32(np.nan if self._count == 2 else self._count)


class MaskedEnv(fakes.CounterEnv):
    """Allows actions 0 and 2, but none at the count `empty_at`."""

    def __init__(self, empty_at):
        super().__init__(3, DISCRETE_SPEC)
        self._empty_at = empty_at

    def observation_spec(self):
        mask = BoundedArraySpec((3,), np.int8, 0, 1)
        return {"observation": fakes.OBSERVATION, "action_mask": mask}

    def _observe(self):
        mask = np.int8([1, 0, 1]) * np.int8(self._count != self._empty_at)
        return {"observation": self._count, "action_mask": mask}


def create_agent_buffer_and_driver(
    envs, steps, actor=None, critic=None, observer=lambda b: b.add_batch, **settings
):
    env = TFPyEnvironment(fakes.create_batch(envs))
    agent = PPOClipAgent(
        env.time_step_spec(),
        env.action_spec(),
        keras.optimizers.SGD(0.1),
        actor or ActorDistributionNetwork(fakes.OBSERVATION, DISCRETE_SPEC, fc_layer_params=(4,)),
        critic or ValueNetwork(fakes.OBSERVATION, fc_layer_params=(4,)),
        importance_ratio_clipping=1e-4,
        num_epochs=1,
        train_step_counter=tf.Variable(0),
        jit_compile="off",
        seed=0,
        **settings,
    )
    buffer = TFUniformReplayBuffer(agent.collect_data_spec, len(envs), steps)
    driver = DynamicStepDriver(env, agent.collect_policy, [observer(buffer)], num_steps=steps)
    return agent, buffer, driver


@parametrize_wrapping
@parametrize_observer
def test_env_receives_clipped_actions_and_initial_ratio_is_one(observer, wrap):
    envs = [fakes.CounterEnv(50, BoundedArraySpec((), np.float32, -0.1, 0.1)) for _ in range(10)]
    agent, buffer, driver = create_agent_buffer_and_driver(
        envs, 1000, UnitNormal(), observer=observer
    )
    wrap(driver.run)()
    env_actions, rows = np.concatenate([env.actions for env in envs]), buffer.gather_all()
    assert len(env_actions) == 1000
    assert np.abs(env_actions).max() == np.float32(0.1)
    assert np.std(rows.action) == pytest.approx(1, abs=0.1)
    assert agent.train(rows).extra.clip_fraction == 0
    assert agent.train(rows).extra.clip_fraction > 0.5


def test_initial_ratio_is_one_for_recurrent_rollout_starting_mid_episode():
    sizes = {"input_fc_layer_params": (4,), "lstm_size": (4,), "output_fc_layer_params": ()}
    actor = ActorDistributionRnnNetwork(fakes.OBSERVATION, fakes.ACTION, **sizes)
    critic = ValueRnnNetwork(fakes.OBSERVATION, **sizes)
    agent, buffer, driver = create_agent_buffer_and_driver(
        [fakes.CounterEnv(7), fakes.CounterEnv(9)], 10, actor, critic
    )
    run, state = common.function(driver.run), agent.collect_policy.get_initial_state(2)
    for _ in range(3):
        buffer.clear()
        _, state = run(policy_state=state)
        rows = buffer.gather_all()
        assert agent.train(rows).extra.clip_fraction == 0
    assert np.any(tf.nest.flatten(rows.policy_info["policy_state"])[0][:, 0])


@parametrize_wrapping
@parametrize_observer
def test_nan_observation_raises_before_env_step(observer, wrap):
    envs = [fakes.CounterEnv(5, DISCRETE_SPEC), NanObservationEnv(5, DISCRETE_SPEC)]
    _, _, driver = create_agent_buffer_and_driver(envs, 10, observer=observer)
    with pytest.raises(ERROR_TYPES, match=r"Environment 1 gave nan in observation"):
        wrap(driver.run)()
    assert len(envs[1].actions) == 2


@parametrize_wrapping
@parametrize_observer
def test_empty_mask_on_nonfinal_step_reports_env_index(observer, wrap):
    envs = [MaskedEnv(empty_at=3), MaskedEnv(empty_at=1)]
    splitter = {"observation_and_action_constraint_splitter": masks.split_action_mask}
    _, _, driver = create_agent_buffer_and_driver(envs, 10, observer=observer, **splitter)
    with pytest.raises(ERROR_TYPES, match="mask of environment 1 allows no action"):
        wrap(driver.run)()
    assert len(envs[1].actions) == 1


@parametrize_wrapping
def test_empty_mask_on_final_step_is_accepted(wrap):
    env = MaskedEnv(empty_at=3)
    splitter = {"observation_and_action_constraint_splitter": masks.split_action_mask}
    agent, buffer, driver = create_agent_buffer_and_driver(
        [env], 30, entropy_regularization=0.1, **splitter
    )
    wrap(driver.run)()
    assert set(map(int, env.actions)) == {0, 2}
    assert np.isfinite(agent.train(buffer.gather_all()).loss)
