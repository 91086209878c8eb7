"""Tests evaluation of scripted policies, `info` metrics and per-episode seeding."""

import json

import gymnasium
import numpy as np
import pytest

import tfa_ppo
from tests.multi_agent.fake_envs import Nim, Shifts
from tests.training import evaluation_fakes
from tests.training.evaluation_fakes import QUICK, Walk
from tests.training.quiz import Quiz
from tfa_ppo._env_runtime.adapters.env_adapter import derive_seed
from tfa_ppo._rollout.stop_conditions import plan_episode_seeds
from tfa_ppo.cli.main import main
from tfa_ppo.environments.graph.classic_control import CartPole
from tfa_ppo.errors import UserError

FAKES_MODULE = "tests.training.evaluation_fakes"


@pytest.mark.parametrize(
    "settings",
    [{"num_envs": 1}, {"num_envs": 3}, pytest.param({"env_workers": 2}, marks=pytest.mark.slow)],
)
def test_result_matches_sequential_reference_episodes(settings):
    result = tfa_ppo.evaluate(evaluation_fakes.run, 7, seed=3, env=Walk, **settings)
    returns, infos = zip(
        *evaluation_fakes.run_reference_episodes(
            evaluation_fakes.run, plan_episode_seeds(7, 1, 3)[0]
        ),
        strict=True,
    )
    assert result["returns"] == list(returns) and len(set(returns)) > 2
    assert {name: value for name, value in result.items() if "/" in name} == pytest.approx(
        {
            "info/start": np.mean(
                [info["start"] for episode_infos in infos for info in episode_infos]
            ),
            "info/final/start": np.mean([episode_infos[-1]["start"] for episode_infos in infos]),
            "info/legs/left/ran": 1,
            "info/final/legs/left/ran": 1,
        }
    )


@pytest.mark.parametrize("use_global_rng", [False, True])
def test_initial_states_depend_on_seed_but_not_on_policy(use_global_rng):
    def get_mean_start(policy, **options):
        result = tfa_ppo.evaluate(
            policy, 9, env=Walk, env_kwargs={"careless": use_global_rng}, **options
        )
        return result["info/final/start"]

    state = np.random.get_state()[1].copy()
    assert (
        get_mean_start(evaluation_fakes.walk)
        == get_mean_start(evaluation_fakes.run)
        == get_mean_start("random")
        != get_mean_start(evaluation_fakes.run, seed=1)
    )
    assert np.array_equal(np.random.get_state()[1], state)


@pytest.mark.parametrize("mode", ["NextStep", "SameStep"])
def test_vector_environment_info_covers_only_counted_episodes(mode):
    class FixedStartWalk(Walk):
        def reset(self, *, seed=None, options=None):
            self.np_random = np.random.default_rng(0)
            self.start = self.position = self._toll  # From 0: ten steps. From 4: two steps.
            return np.float32([self.position]), {}

    class CustomVectorEnv(gymnasium.vector.SyncVectorEnv):  # A subclass is not split into envs.
        def __init__(self):
            super().__init__(
                [lambda: FixedStartWalk(0.0), lambda: FixedStartWalk(4.0)], autoreset_mode=mode
            )

    result = tfa_ppo.evaluate(evaluation_fakes.walk, 2, env=CustomVectorEnv)
    assert result["returns"] == [-10, -10]
    assert (result["info/final/start"], result["info/start"]) == pytest.approx((2, 8 / 12))
    assert result["info/legs/left/ran"] == result["info/final/legs/left/ran"] == 0
    assert not [name for name in result if "final_info" in name]
    assert "not all the same" in str(
        tfa_ppo.compare([evaluation_fakes.walk, "random"], 2, env=CustomVectorEnv)
    )


def test_graph_environment_gives_every_policy_same_episodes():
    def get_start_positions(action, num_envs):
        initial_positions = []

        class RecordingPolicy:
            def __call__(self, observation):
                if not vars(self):
                    self.start = observation[0]
                    initial_positions.append(self.start)
                return action

        # A factory prevents substitution of Gymnasium's CartPole.
        tfa_ppo.evaluate(
            RecordingPolicy, 4, env=lambda: CartPole(), env_backend="graph", num_envs=num_envs
        )
        return initial_positions[:4]

    assert (
        get_start_positions(0, 1) == get_start_positions(1, 3)
        and len(set(get_start_positions(0, 1))) == 4
    )


def test_periodic_evaluations_log_info_and_seed_each_episode():
    rows = []
    config = tfa_ppo.PPOConfig(env=Walk, total_steps=1, eval_every=1, **QUICK)
    run = tfa_ppo.train(config, rows.append, verbose=False)
    assert 0 < rows[0]["eval_info/final/start"] < 4 and 0 <= rows[0]["info/legs/left/ran"] <= 1
    seed = derive_seed(5, 0, 0)
    assert run.evaluate(1, seed=5)["info/start"] == pytest.approx(Walk().reset(seed=seed)[0][0])
    start_positions = [row["info/final/start"] for row in tfa_ppo.compare([run, "random"], 5).rows]
    assert start_positions[0] == start_positions[1]


def test_random_policy_respects_masks_and_policy_class_keeps_state():
    class StatefulPolicy:
        cue = None

        def __call__(self, observation):
            self.cue = observation["observation"] - 5 if self.cue is None else self.cue
            return (self.cue if observation["action_mask"][self.cue] else (self.cue + 1) % 3) - 1

    quiz = {"observation": "discrete", "action": "discrete", "mask": "info", "delay": 2}
    assert 0.2 < tfa_ppo.evaluate("random", env=Quiz, env_kwargs=quiz)["mean_return"] < 0.6
    assert tfa_ppo.evaluate(StatefulPolicy, env=Quiz, env_kwargs=quiz)["mean_return"] == 1


def test_scripted_policy_controls_every_agent():
    result = tfa_ppo.evaluate(
        evaluation_fakes.perfect_nim, 20, env=Nim, env_kwargs={"stones": 4, "first": "A"}
    )
    assert (result["vs_random/A/win"], result["self_play_return"]) == (1, 0)
    assert result["returns"][:10] == [1] * 10 and set(result["returns"][10:]) == {-1, 1}

    calls = []

    def scripted_policy(observation, agent):
        calls.append((agent, observation.tolist()))
        return [7, -7]  # The environment asserts that the action is clipped.

    result = tfa_ppo.evaluate(scripted_policy, 1, env=Shifts, centralized_critic=True)
    assert result["returns"] == [(3 + 15) / 2]
    assert calls[:5] == [("a", [0]), ("b", [0]), ("a", [1]), ("b", [1]), ("b", [2])]


@pytest.mark.slow
def test_multi_agent_results_are_equal_with_env_workers():
    local_result, worker_result = (
        tfa_ppo.evaluate("random", 20, env=Nim, env_workers=n) for n in (0, 2)
    )
    assert local_result == worker_result and len(set(local_result["returns"])) > 1


@pytest.mark.parametrize(
    ("scripted_policy", "settings", "message"),
    [
        (lambda o: 2, {}, r"action holds 2, which lies outside \[0, 1\]"),
        (lambda o: 0.5, {}, "returned 0.5: .* cannot hold"),
        (lambda o: None, {}, "returned None"),
        (lambda o: [0, 1], {}, r"shape \(2,\)"),
        (lambda o: o["heat"], {}, r"failed on the observation array.*test_evaluation.py:\d+"),
        (lambda o: 1, {"env": Nim, "env_kwargs": {"stones": 1}}, "1, which its mask forbids"),
        (lambda o: [0, np.nan], {"env": Shifts}, "nan, which is not finite"),
        (evaluation_fakes.run, {"groups": {"a": ["a"]}}, "needs a PettingZoo environment"),
        (
            evaluation_fakes.run,
            {"env": Nim, "frame_stack": 2},
            "frame_stack=2 does not work with several",
        ),
        (evaluation_fakes.run, {"gamma": 0.5}, "gamma is not a setting of the environment"),
        (evaluation_fakes.run, {"greedy": False}, "--nogreedy requires a run"),
        (evaluation_fakes.run, {"checkpoint": "best"}, "requires a run"),
        (evaluation_fakes.run, {"episodes": 0}, "at least 1"),
        (evaluation_fakes.run, {"env": None}, "A scripted policy requires env"),
        ("policies.py", {}, "write policies.py:NAME"),
        (f"{FAKES_MODULE}:QUICK", {}, "is a dict; a scripted policy is a function"),
        (3, {}, "Cannot evaluate a int"),
    ],
)
def test_evaluate_reports_invalid_policy_or_settings(scripted_policy, settings, message):
    with pytest.raises(UserError, match=message):
        tfa_ppo.evaluate(scripted_policy, **{"env": Walk, **settings})


def test_evaluate_command_accepts_scripted_policy(capsys):
    command = [
        "evaluate",
        f"--env={FAKES_MODULE}:Walk",
        f"--policy={FAKES_MODULE}:walk",
        "--episodes=4",
    ]
    assert main([*command, "--json"]) == 0
    result = json.loads(capsys.readouterr().out)
    assert result == tfa_ppo.evaluate(f"{FAKES_MODULE}:walk", 4, env=Walk)
    assert main(command) == 0
    out = capsys.readouterr().out
    assert f"over 4 episodes of {FAKES_MODULE}:walk." in out and "info/final: start" in out
    assert "info: start" in out and out.count("ran 0") == 1  # Its two means are equal.
    assert main([*command, "some_run"]) == 2 and "name one" in capsys.readouterr().err
