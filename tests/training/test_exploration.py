"""Compares correlated noise and the KL-adaptive learning rate with their closed forms."""

import numpy as np
import pytest
import tensorflow as tf
from gymnasium import spaces

import tfa_ppo
from tests.multi_agent.fake_envs import QUICK, Scramble
from tfa_ppo._numpy_inference.host_policy import HostPolicy
from tfa_ppo.errors import UserError
from tfa_ppo.specs import ArraySpec, BoundedArraySpec
from tfa_ppo.training.components import agent_factory
from tfa_ppo.training.config import PPOConfig
from tfa_ppo.training.engine import trainer_factory
from tfa_ppo.trajectories import time_step as ts

STEP_SPEC = ts.time_step_spec(ArraySpec((1,), np.float32))
DISCRETE_SPEC = BoundedArraySpec((), np.int64, 0, 1)
SMALL = {"num_envs": 2, "rollout_steps": 16, "hidden_sizes": (8,), "jit_compile": "off"}


@pytest.mark.parametrize("in_numpy", [True, False])
def test_noise_keeps_stddev_and_correlation_resets_with_episode(in_numpy):
    config = PPOConfig(noise_correlation=0.8, log_std_init=np.log(0.5))
    action_spec = {"choice": DISCRETE_SPEC, "force": BoundedArraySpec((2,), np.float32, -1, 1)}
    policy, rows = agent_factory.build_agent(config, STEP_SPEC, action_spec).collect_policy, 2000
    actor = HostPolicy(policy) if in_numpy else policy
    assert not in_numpy or actor.uses_numpy(rows)
    first = ts.restart(np.zeros((rows, 1), np.float32), rows)
    state, forces = actor.get_initial_state(rows), []
    for step_type in (ts.StepType.FIRST, ts.StepType.MID, ts.StepType.MID, ts.StepType.FIRST):
        step = actor.action(first._replace(step_type=np.full(rows, step_type)), state)
        state = step.state
        forces.append(np.ravel(step.action["force"]))
    np.testing.assert_allclose(np.std(forces, 1), 0.5, atol=0.02)
    np.testing.assert_allclose(np.corrcoef(forces)[0], [1, 0.8, 0.64, 0], atol=0.04)


@pytest.mark.parametrize(
    ("correlation", "action_spec", "expected_message"),
    [
        (0.5, DISCRETE_SPEC, "no action is continuous"),
        (1, ArraySpec((1,), np.float32), "less than 1"),
    ],
)
def test_invalid_noise_correlation_raises(correlation, action_spec, expected_message):
    with pytest.raises(UserError, match=expected_message):
        agent_factory.build_agent(PPOConfig(noise_correlation=correlation), STEP_SPEC, action_spec)


def test_stepwise_agent_rejects_correlated_noise():
    with pytest.raises(UserError, match="not support noise_correlation"):
        tfa_ppo.StepwiseAgent(2, 1, continuous=True, noise_correlation=0.5)


class ContinuousScramble(Scramble):
    def action_space(self, agent):
        return spaces.Box(-1, 1, (1,))

    def _move(self, agent, action):
        super()._move(agent, float(action[0]))


def test_pending_turns_keep_noise_and_unit_ratio_across_rollouts():
    config = PPOConfig(env=ContinuousScramble(), rollout_steps=5, noise_correlation=0.9, **QUICK)
    with tfa_ppo.MultiAgentTrainer(config) as trainer:
        assert (trainer.config.layer_norm, trainer.config.desired_kl) == (True, 0.025)
        assert max(trainer.train_one_step()["approx_kl"] for _ in range(4)) < 1e-9


def test_learning_rate_adapts_to_kl_and_never_exceeds_schedule():
    settings = {"learning_rate": 0.01, "desired_kl": 0.002, "total_steps": 800}
    trainer = trainer_factory.create_trainer(PPOConfig(env="Pendulum-v1", **SMALL, **settings))
    step_scales = [1.0]
    while trainer.step < 800:
        remaining_fraction = 1 - trainer.step / 800
        metrics = trainer.train_one_step()
        assert metrics["learning_rate"] == pytest.approx(
            0.01 * remaining_fraction * step_scales[-1], rel=1e-3
        )
        factor = np.clip((0.002 * remaining_fraction / metrics["approx_kl"]) ** 0.15, 0.7, 1.2)
        step_scales.append(np.clip(step_scales[-1] * factor, 0.01, 1))
    trainer.close()
    assert min(np.diff(step_scales)) < 0 < max(np.diff(step_scales))


def test_step_scale_applies_to_actor_but_not_critic():
    single_step_settings = {
        "epochs": 1,
        "optimizer": "sgd",
        "learning_rate": 0.1,
        "env": "Pendulum-v1",
    }
    weight_deltas = []
    for step_scale in (1.0, 0.25):
        trainer = trainer_factory.create_trainer(PPOConfig(**SMALL, **single_step_settings))
        agent = trainer.agents["policy"]
        agent._steering.share.assign(step_scale)
        weights = [net.trainable_variables for net in (agent.actor_net, agent._value_net)]
        before = [np.concatenate([np.ravel(w) for w in variables]) for variables in weights]
        trainer.train_one_step()
        trainer.close()
        after = [np.concatenate([np.ravel(w) for w in variables]) for variables in weights]
        weight_deltas.append([new - old for new, old in zip(after, before, strict=True)])
    (actor, critic), (scaled_actor, scaled_critic) = weight_deltas
    assert min(np.abs(actor).max(), np.abs(critic).max()) > 1e-4
    np.testing.assert_allclose(scaled_actor, actor / 4, atol=1e-6)
    np.testing.assert_array_equal(scaled_critic, critic)


@pytest.mark.slow
@pytest.mark.parametrize("settings", [{"env_workers": 2}, {"env_backend": "graph"}])
def test_noise_and_learning_rate_resume_exactly(settings):
    base_settings = {"env": "Pendulum-v1", "noise_correlation": 0.9, "desired_kl": 1e-6, **SMALL}
    first = trainer_factory.create_trainer(
        PPOConfig(**base_settings | settings | {"env_workers": 0})
    )
    second = trainer_factory.create_trainer(PPOConfig(**base_settings | settings))
    first.train_one_step()
    assert second.set_state(first.get_state()) == []
    states = []
    for trainer in (first, second):
        assert trainer.train_one_step()["learning_rate"] < 0.75 * trainer.config.learning_rate
        states.append(trainer.agents["policy"].get_state())
        trainer.close()
    tf.nest.map_structure(np.testing.assert_array_equal, *states)
