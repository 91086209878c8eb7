"""Tests the training pipeline on tasks with closed-form solutions."""

import random

import gymnasium
import numpy as np
import pytest
import tensorflow as tf
from gymnasium import spaces

import tfa_ppo
from tfa_ppo._core import memory_limit
from tfa_ppo.environments import graph
from tfa_ppo.environments.graph import classic_control
from tfa_ppo.errors import TrainingError, UserError
from tfa_ppo.training.config import PPOConfig, preflight
from tfa_ppo.training.engine import trainer_factory
from tfa_ppo.training.evaluation import evaluator
from tfa_ppo.trajectories import time_step as ts


class ConstantRewardEnv(gymnasium.Env):
    """Returns `reward` for five steps in one state, then terminates or truncates."""

    observation_space = spaces.Box(-1, 1, (1,))
    action_space = spaces.Discrete(2)

    def __init__(self, terminates=False, reward=1.0):
        self.terminates, self.reward = terminates, reward

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.step_count = 0
        return np.ones(1, np.float32), {}

    def step(self, action):
        self.step_count += 1
        is_last_step = self.step_count == 5
        done_flags = (is_last_step and self.terminates, is_last_step and not self.terminates)
        return np.ones(1, np.float32), self.reward, *done_flags, {}


class MixedSpacesEnv(gymnasium.Env):
    """Has unscaled observations, a varying mask and narrow bounds, which can bias the ratio."""

    observation_space = spaces.Dict(x=spaces.Box(0, 500, (2,)), action_mask=spaces.MultiBinary(3))
    action_space = spaces.Tuple([spaces.Discrete(3), spaces.Box(-0.1, 0.1, (2,))])

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return self.observe(), {}

    def observe(self):
        self.mask = self.np_random.permutation(np.int8([1, 0, 1]))
        return {"x": self.np_random.uniform(0, 500, 2).astype(np.float32), "action_mask": self.mask}

    def step(self, action):
        assert self.mask[action[0]] and self.action_space.contains(action)
        return self.observe(), float(action[0]), self.np_random.random() < 0.1, False, {}


@pytest.fixture
def create_trainer():
    trainers = []

    def create_trainer(**settings):
        small_settings = {
            "num_envs": 2,
            "rollout_steps": 24,
            "hidden_sizes": (8,),
            "jit_compile": "off",
        }
        trainers.append(trainer_factory.create_trainer(PPOConfig(**{**small_settings, **settings})))
        return trainers[-1]

    yield create_trainer
    for trainer in trainers:
        trainer.close()


@pytest.mark.parametrize(("terminates", "expected"), [(False, 2.0), (True, 1.6125)])
def test_critic_learns_closed_form_value(create_trainer, terminates, expected):
    # Under a time limit V = 1 / (1 - gamma); else it is the mean of 2 - 0.5^k for k from 0 to 4.
    trainer = create_trainer(
        env=ConstantRewardEnv,
        env_kwargs={"terminates": terminates},
        gamma=0.5,
        gae_lambda=1,
        learning_rate=0.02,
        total_steps=1200,
        normalize_rewards=False,
        normalize_observations=False,
    )
    while trainer.step < 1200:
        metrics = trainer.train_one_step()
    assert (trainer.step, metrics["episode_return"], metrics["episode_length"]) == (1200, 5, 5)
    value = trainer.agents["policy"].collect_policy.value(
        ts.restart(np.ones((1, 1), np.float32), 1)
    )
    assert float(value[0]) == pytest.approx(expected, abs=0.02)


@pytest.mark.parametrize("memory", ["none", "lstm"])
def test_initial_ratio_is_one_with_normalizers_masks_memory_and_clipping(create_trainer, memory):
    trainer = create_trainer(
        env=MixedSpacesEnv,
        layer_norm=True,
        noise_correlation=0.9,
        memory=memory,
        memory_size=4,
        sequence_length=5,
        epochs=1,
        batch_size=1000,
        learning_rate=0.1,
        log_std_init=1.0,
        epsilon_clip=1e-4,
    )
    for _ in range(5):
        metrics = trainer.train_one_step()
        assert (metrics["gradient_steps"], metrics["clip_fraction"]) == (1, 0)
        assert metrics["gradient_norm"] > 0


def test_graph_environment_trains_in_one_compiled_program(create_trainer):
    trainer = create_trainer(
        env="CartPole-v1",
        env_backend="graph",
        num_envs=8,
        rollout_steps=128,
        hidden_sizes=(64, 64),
        total_steps=60_000,
        jit_compile="auto",
    )
    while trainer.step < 60_000:
        trainer.train_one_step()
    assert trainer._rollouts._program.function_def.attr["_XlaMustCompile"].b
    result = evaluator.evaluate(
        trainer.config, trainer.describe(), trainer.agents, episodes=8, seed=0
    )
    assert result["mean_return"] >= 475


def test_nan_reward_error_reports_field_environment_and_step(create_trainer):
    def make_env(index):
        return ConstantRewardEnv(reward=np.nan if index else 1.0)

    with pytest.raises(TrainingError, match=r"reward of environment 1, 0 steps.*after step 0"):
        create_trainer(env=make_env).train_one_step()


def test_infeasible_or_inapplicable_settings_are_rejected_at_creation(create_trainer):
    with pytest.raises(UserError, match="rollout_steps"):
        create_trainer(env=ConstantRewardEnv, rollout_steps=10**12)
    with pytest.raises(UserError, match="centralized_critic"):
        create_trainer(env=ConstantRewardEnv, centralized_critic=True)


@pytest.mark.parametrize(
    ("splitter", "message"),
    [
        (lambda observation: observation["legal"], r"mask_splitter failed.*KeyError: 'legal'"),
        (lambda observation: observation["x"], "mask_splitter must return a pair"),
    ],
)
def test_invalid_mask_splitter_is_reported(create_trainer, splitter, message):
    with pytest.raises(UserError, match=message):
        create_trainer(env=MixedSpacesEnv, mask_splitter=splitter)


def test_cli_process_builds_graph_dynamics_once():
    instances = []

    def make_dynamics():
        instances.append(graph.load("CartPole-v1"))
        return instances[-1]

    config = PPOConfig(env=make_dynamics, env_backend="graph", rollout_steps=2, jit_compile="off")
    trainer_factory.create_trainer(config, owns_process=True).close()
    assert len(instances) == 1


def test_seed_initializes_global_rngs(create_trainer):
    draws = []
    for seed in (1, 1, 2):
        create_trainer(env=ConstantRewardEnv, seed=seed)
        draws.append((random.random(), np.random.random()))
    assert draws[0] == draws[1]
    assert all(np.not_equal(draws[0], draws[2]))


class DoubleRewardCartPole(classic_control.CartPole):
    """Returns reward 2 per step instead of Gymnasium's 1, which identifies the backend."""

    gymnasium_id = "CartPole-v1"
    max_episode_steps = 3

    def __init__(self, own_argument=None):
        pass

    def step(self, state, action, random):
        state, reward, terminated = super().step(state, action, random)
        return state, 2 * reward, terminated


@pytest.mark.parametrize(
    ("settings", "expected_return"),
    [
        ({"env_backend": "graph"}, 3),
        ({"max_episode_steps": 2}, 2),
        ({"env_backend": "graph", "env_kwargs": {"own_argument": 1}}, 6),
    ],
)
def test_graph_environment_is_evaluated_on_compatible_gymnasium_env(
    create_trainer, settings, expected_return
):
    trainer = create_trainer(env=DoubleRewardCartPole, **settings)
    result = evaluator.evaluate(
        trainer.config, trainer.describe(), trainer.agents, episodes=2, seed=0
    )
    assert result["mean_return"] == expected_return


@pytest.mark.parametrize(
    "settings",
    [
        {"env": "CartPole-v1"},
        {"env": "CartPole-v1", "env_backend": "graph"},
        {"env": "pettingzoo.classic.tictactoe.tictactoe:raw_env", "snapshot_every": 1},
    ],
)
def test_no_retracing_after_warmup(create_trainer, monkeypatch, settings):
    graphs, original_init = [], tf.Graph.__init__
    monkeypatch.setattr(tf.Graph, "__init__", lambda graph: graphs.append(original_init(graph)))
    trainer = create_trainer(**settings)
    counts = [trainer.train_one_step() and len(graphs) for _ in range(8)]
    assert 0 < counts[1] == counts[-1]


def test_iteration_with_only_resets_logs_no_record():
    records = []
    settings = {"num_envs": 2, "rollout_steps": 1, "hidden_sizes": 2, "jit_compile": "off"}
    config = PPOConfig(env=ConstantRewardEnv, max_episode_steps=1, total_steps=6, **settings)
    tfa_ppo.train(config, records.append, verbose=False)
    assert [record["step"] for record in records] == [2, 4, 6]
    assert all(record["entropy"] > 0.5 for record in records)


class WideObservationEnv(ConstantRewardEnv):
    observation_space = spaces.Box(-1, 1, (10_000,))

    def reset(self, *, seed=None, options=None):
        return np.zeros(10_000, np.float32), {}


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        (
            {"env": WideObservationEnv, "hidden_sizes": 4000},
            "80,012,000 weights",
        ),  # Two input layers.
        ({"env": ConstantRewardEnv, "epochs": 10**9}, "lower epochs"),
        (
            {
                "env": "pettingzoo.classic.tictactoe.tictactoe:raw_env",
                "hidden_sizes": (1000, 1000),
                "opponent_pool_size": 1000,
            },
            "opponent_pool_size",
        ),
    ],
)
def test_memory_check_counts_every_network(create_trainer, monkeypatch, settings, message):
    monkeypatch.setattr(memory_limit, "get_memory_limit", lambda: 10**9)
    with pytest.raises(UserError, match=message):
        create_trainer(**settings)


@pytest.mark.parametrize("memory", ["none", "gru", "lstm"])
def test_weight_count_estimate_matches_kernel_sizes(create_trainer, memory):
    trainer = create_trainer(
        env=ConstantRewardEnv, hidden_sizes=(5, 7), memory=memory, memory_size=3
    )
    state = trainer.agents["policy"].get_state()["policy"]
    biases = 2 * 2 * 9 if memory == "gru" else 0  # GRU biases are also rank 2.
    kernels = sum(value.size for value in state.values() if value.ndim == 2) - biases
    assert preflight.count_weights(trainer.config, inputs=1, outputs=2) == kernels


def test_reward_wrapper_is_reported_and_normalizing_wrapper_is_rejected(create_trainer):
    trainer = create_trainer(env=ConstantRewardEnv, wrappers="ClipReward(-1, 1)")
    assert trainer.describe()["reward_wrappers"] == ["ClipReward"]
    with pytest.raises(UserError, match="NormalizeObservation"):
        create_trainer(env=ConstantRewardEnv, wrappers="NormalizeObservation")
