"""Training, evaluation and a resume use the same task: the one that the user specified."""

import contextlib
import functools
import types

import gymnasium
import numpy as np
import pytest
from gymnasium import wrappers as gym_wrappers

import tfa_ppo
from tests.environments import fake_envs
from tests.environments.test_attributes import (
    Curriculum,
    MultiAgentCurriculum,
    collect_returns,
    open_multi_agent_batch,
)
from tfa_ppo._env_runtime import env_wrappers
from tfa_ppo.environments import graph, suite_gym
from tfa_ppo.environments.batched_py_environment import BatchedPyEnvironment
from tfa_ppo.environments.graph.classic_control import Pendulum
from tfa_ppo.environments.loading import EnvironmentSource
from tfa_ppo.errors import UserError
from tfa_ppo.training.commands import check
from tfa_ppo.training.components import environments
from tfa_ppo.training.config import PPOConfig

SMALL_RUN_SETTINGS = {
    "num_envs": 2,
    "rollout_steps": 8,
    "epochs": 1,
    "hidden_sizes": "4",
    "jit_compile": "off",
}


def make_pendulum(limit=5):
    return gymnasium.make("Pendulum-v1", max_episode_steps=limit)


def make_cartpole():
    return gymnasium.make("CartPole-v1")


def measure_episode_length(source):
    with source.batched(1) as env:
        env.reset()
        return next(
            step_count
            for step_count in range(1, 99)
            if env.step(np.zeros((1, 1))).step_type[0] == 2
        )


@pytest.fixture
def register(monkeypatch):
    def register_env(entry_point, **options):
        spec = gymnasium.envs.registration.EnvSpec("Custom-v0", entry_point, **options)
        monkeypatch.setitem(gymnasium.registry, spec.id, spec)
        return spec.id

    return register_env


@pytest.mark.parametrize("limit", [3, 8])
@pytest.mark.parametrize(
    "factory",
    [
        make_pendulum,
        lambda: gym_wrappers.MaxAndSkipObservation(make_pendulum(10), 4),
        lambda: suite_gym.load("Pendulum-v1", max_episode_steps=5),
        lambda: suite_gym.wrap_env(make_pendulum()),
    ],
)
def test_max_episode_steps_replaces_factory_limit(factory, limit):
    assert measure_episode_length(EnvironmentSource(factory, max_episode_steps=limit)) == limit


def test_max_episode_steps_replaces_entry_point_and_env_kwargs_limits(register):
    assert (
        measure_episode_length(EnvironmentSource(register(make_pendulum), max_episode_steps=8)) == 8
    )
    options = {"env_kwargs": {"max_episode_steps": 5}}
    assert measure_episode_length(EnvironmentSource("Pendulum-v1", **options)) == 5
    assert (
        measure_episode_length(EnvironmentSource("Pendulum-v1", max_episode_steps=8, **options))
        == 8
    )


def test_keep_factory_time_limit_applies_shorter_limit_and_warns(caplog):
    options = {"task": {"keep_factory_time_limit": True}}
    config = PPOConfig(env=make_pendulum, max_episode_steps=8, _options=options)
    assert measure_episode_length(environments.create_training_source(config)) == 5
    assert "keeps its own time limit of 5" in caplog.text
    assert measure_episode_length(environments.create_evaluation_source(config, 0)) == 5


@pytest.mark.parametrize(("kwargs", "length"), [({}, 40), ({"max_cycles": 7}, 7)])
def test_max_episode_steps_replaces_max_cycles_unless_in_env_kwargs(kwargs, length):
    pytest.importorskip("mpe2")
    config = PPOConfig(env="mpe2.simple_v3:parallel_env", env_kwargs=kwargs, max_episode_steps=40)
    source = environments.create_training_source(config)
    with contextlib.closing(
        environments.open_multi_agent_batch(config, source, 1, lambda _: {"a": [0]})
    ) as batch:
        while not (finished := batch.step({"a": np.zeros(1, np.int64)})):
            pass
    assert finished[0].episode.length == length


class MultiAgentLimitedEnv(MultiAgentCurriculum):
    """Rewards 1 per step, and truncates at the limit that `get_limit(self)` returns."""

    def __init__(self, get_limit, **attributes):
        super().__init__()
        vars(self).update(attributes, get_limit=get_limit)

    def step(self, actions):
        self.step_count += 1
        values = 0, 1, False, self.step_count >= self.get_limit(self), {}
        return [{"player": value} for value in values]


def test_time_limit_replaces_nested_max_cycles_without_changing_shared_config(caplog):
    config = types.SimpleNamespace(max_cycles=5)

    class RebuiltEngine(MultiAgentLimitedEnv):
        def reset(self, seed=None, options=None):
            self.engine = types.SimpleNamespace(config=config)
            return super().reset()

    make_env = functools.partial(RebuiltEngine, lambda env: env.engine.config.max_cycles)
    with open_multi_agent_batch(EnvironmentSource(make_env, max_episode_steps=12)) as batch:
        assert collect_returns(batch, 26) == [12, 12]
    assert config.max_cycles == 5 and not caplog.text


def test_limit_that_cannot_be_replaced_is_reported_once(caplog):
    source = EnvironmentSource(lambda: MultiAgentLimitedEnv(lambda env: 5), max_episode_steps=13)
    with open_multi_agent_batch(source) as batch:
        assert collect_returns(batch, 12) == [5, 5]
    options = {"env_kwargs": {"truncate": True}, "wrappers": ["ClipReward(0, 1)"]}
    with EnvironmentSource(fake_envs.Counter, max_episode_steps=13, **options).batched(2) as batch:
        fake_envs.collect_time_steps(batch, 9)
    for name in ("MultiAgentLimitedEnv", "Counter"):
        assert caplog.text.count(f"{name} truncated an episode before max_episode_steps=13") == 1


def test_requested_shorter_limit_is_not_reported(caplog):
    source = EnvironmentSource(make_pendulum, max_episode_steps=8, wrappers=["TimeLimit(3)"])
    assert measure_episode_length(source) == 3 and not caplog.text


@pytest.mark.parametrize("env", [Curriculum, MultiAgentCurriculum])
def test_evaluation_includes_first_episode(env):
    # The return of an episode is its number, counted from 1.
    assert tfa_ppo.evaluate("random", episodes=3, env=env, num_envs=1)["mean_return"] == 2


@pytest.mark.parametrize(
    ("name", "env_type"),
    [
        ("classic/tictactoe-v3", "pettingzoo_aec"),
        ("classic/tictactoe_v3", "pettingzoo_aec"),
        ("classic/tictactoe", "pettingzoo_aec"),
        ("mpe/simple-v3", "pettingzoo_parallel"),
    ],
)
def test_pettingzoo_ids_resolve(name, env_type):
    pytest.importorskip("pettingzoo")
    with contextlib.closing(EnvironmentSource(name)) as source:
        assert source.kind == env_type
    with pytest.raises(UserError, match="Did you mean classic/tictactoe-v3"):
        EnvironmentSource("classic/tictacto-v3").create()


class Centering(gymnasium.ObservationWrapper):
    def __init__(self, env):
        super().__init__(env)
        self.obs_mean, self.obs_count = 0.0, 0


class Shaping(gymnasium.Wrapper):
    def __init__(self, env):
        super().__init__(env)
        self.obs_mean, self.episode_count = 0.0, 0  # No running mean.

    def step(self, action):
        return self.env.step(action)


class Monitor(gymnasium.Wrapper):
    def __init__(self, env):
        super().__init__(env)
        self.return_mean, self.count = 0.0, 0


def make_normalized_env():
    return gym_wrappers.NormalizeObservation(make_cartpole())


def make_frozen_normalized_env():
    env = make_normalized_env()
    env.update_running_mean = False
    return env


def make_vector_env(make_env, vector_class=gymnasium.vector.SyncVectorEnv, **options):
    return vector_class([make_env] * 2, **options)


@pytest.mark.parametrize(
    ("make_env", "statistics_wrappers", "reward_wrappers"),
    [
        (make_cartpole, [], []),
        (make_frozen_normalized_env, [], []),
        (lambda: Monitor(make_cartpole()), [], []),
        (lambda: gym_wrappers.RecordEpisodeStatistics(make_cartpole()), [], []),
        (
            lambda: gym_wrappers.ClipReward(make_normalized_env(), 0),
            ["NormalizeObservation"],
            ["ClipReward"],
        ),
        (
            lambda: gym_wrappers.NormalizeReward(make_cartpole()),
            ["NormalizeReward"],
            ["NormalizeReward"],
        ),
        (lambda: Shaping(Centering(make_cartpole())), ["Centering"], ["Shaping"]),
        (lambda: make_vector_env(make_normalized_env), ["NormalizeObservation"], []),
        (
            lambda: gym_wrappers.vector.NormalizeObservation(make_vector_env(make_cartpole)),
            ["NormalizeObservation"],
            [],
        ),
        (
            lambda: gym_wrappers.vector.ClipReward(make_vector_env(make_cartpole), 0),
            [],
            ["ClipReward"],
        ),
        (
            lambda: BatchedPyEnvironment([suite_gym.wrap_env(make_normalized_env(), 1, 9)], False),
            ["NormalizeObservation"],
            [],
        ),
    ],
)
def test_inspect_wrappers_finds_nested_and_batched_wrappers(
    make_env, statistics_wrappers, reward_wrappers
):
    with contextlib.closing(make_env()) as env:
        assert env_wrappers.inspect_wrappers(env) == (statistics_wrappers, reward_wrappers)


@pytest.mark.slow
def test_inspect_wrappers_finds_wrappers_in_subprocesses():
    def make_env():
        inner = gymnasium.wrappers.NormalizeObservation(gymnasium.make("CartPole-v1"))
        return gymnasium.wrappers.ClipReward(inner, 0)

    expected = (["NormalizeObservation"], ["ClipReward"])
    with contextlib.closing(
        make_vector_env(make_env, gymnasium.vector.AsyncVectorEnv, context="spawn")
    ) as env:
        assert env_wrappers.inspect_wrappers(env) == expected
    with EnvironmentSource(make_env).batched(1, workers=1) as env:
        assert env.map_envs(env_wrappers.inspect_wrappers) == [expected]


def test_train_rejects_wrapper_with_running_statistics(register, tmp_path):
    wrapper = gym_wrappers.NormalizeObservation.wrapper_spec(epsilon=1e-8)
    env = register("gymnasium.envs.classic_control:CartPoleEnv", additional_wrappers=(wrapper,))
    with pytest.raises(UserError, match=r"NormalizeObservation learns .* normalize_observations"):
        tfa_ppo.train(
            PPOConfig(env=env, root_dir=tmp_path / "run", total_steps=8, **SMALL_RUN_SETTINGS)
        )
    assert not list(tmp_path.iterdir())


def test_allow_running_statistics_only_warns(caplog):
    environments.validate_wrappers(
        PPOConfig(_options={"task": {"allow_running_statistics": True}}),
        [env_wrappers.inspect_wrappers(make_normalized_env())],
    )
    assert "NormalizeObservation learns statistics" in caplog.text


@pytest.mark.slow
def test_reward_wrapper_is_reported_with_returns(capsys):
    config = PPOConfig(
        env=fake_envs.Counter, wrappers=["ClipReward(0, 0.5)"], total_steps=8, **SMALL_RUN_SETTINGS
    )
    result = tfa_ppo.train(config).evaluate(2)
    assert "come out of ClipReward" in capsys.readouterr().err
    # Evaluation's two environments have indices 2 and 3, so their episodes take 4 and 5 steps.
    assert (result["mean_return"], result["reward_wrappers"]) == (0.5 * 4.5, ["ClipReward"])


def test_constructor_cannot_mutate_config_env_kwargs():
    config = PPOConfig(
        env=lambda levels: fake_envs.Counter(levels.pop()), env_kwargs={"levels": [3, 4]}
    )
    assert environments.create_training_source(config).create().length == 4
    assert environments.create_evaluation_source(config, 0).create().length == 4


class LowGravityPendulum(Pendulum):
    def __init__(self):
        super().__init__(g=2.0)


@pytest.mark.parametrize("backend", ["graph", "gymnasium"])
@pytest.mark.parametrize(
    "env",
    [
        LowGravityPendulum,
        LowGravityPendulum(),
        functools.partial(Pendulum, g=2.0),
        lambda: graph.load("Pendulum-v1", {"g": 2}),
    ],
)
def test_customized_graph_task_is_evaluated_on_graph_backend(env, backend):
    source = environments.create_evaluation_source(PPOConfig(env=env, env_backend=backend), 0)
    assert source.kind == "graph" and source.create()._gravity == 2


def test_builtin_graph_task_is_evaluated_on_gymnasium_with_same_kwargs():
    config = PPOConfig(
        env="Pendulum-v1", env_backend="graph", env_kwargs={"g": 2.0}, max_episode_steps=7
    )
    source = environments.create_evaluation_source(config, 0)
    assert source.create().unwrapped.g == 2 and measure_episode_length(source) == 7


def test_envpool_reports_implicit_atari_preprocessing():
    pytest.importorskip("envpool")
    config = PPOConfig(env="ALE/Pong-v5", env_backend="envpool", env_kwargs={"img_width": 64})
    (step,) = environments.describe_preprocessing(config)
    assert (step["step"], step["frame_skip"], step["img_width"]) == ("atari_preprocessing", 4, 64)
    assert (
        environments.describe_preprocessing(PPOConfig(env="CartPole-v1", env_backend="envpool"))
        == []
    )


@pytest.mark.slow
@pytest.mark.parametrize(
    ("settings", "expected_prefix"),
    [
        ({}, "note: a one-iteration run trained"),
        ({"eval_env_kwargs": {"lenght": 3}}, "error: a one-iteration run failed in evaluating"),
        ({"actor_network": "builtins:dict"}, "error: a one-iteration run failed in training"),
    ],
)
def test_check_run_reports_training_and_evaluation_errors(settings, expected_prefix, tmp_path):
    env = "tests.environments.fake_envs:Counter"
    config = PPOConfig(env=env, root_dir=tmp_path / "run", **SMALL_RUN_SETTINGS, **settings)
    assert str(list(check.check_run(config, 20))[-1]).startswith(expected_prefix)
    assert not list(tmp_path.iterdir())
