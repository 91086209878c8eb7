import gymnasium
import numpy as np
import pytest

from tests.environments import fake_envs
from tfa_ppo.environments.check import check
from tfa_ppo.environments.loading import EnvironmentSource


def get_errors_and_warnings(env, **options):
    findings = check(EnvironmentSource(env, **options), steps=120)
    return [str(finding) for finding in findings if finding.severity != "note"]


def make_counter_class(**methods):
    return type("Broken", (fake_envs.Counter,), methods)


class IncompleteRestoreWalk(fake_envs.StatefulWalk):
    def set_state(self, state):
        self.count, self.position = state["count"], -1.0


@pytest.mark.parametrize(
    "env", ["CartPole-v1", fake_envs.MaskByMethod, fake_envs.PyCounter, fake_envs.StatefulWalk()]
)
def test_check_accepts_valid_environment(env):
    assert get_errors_and_warnings(env) == []


@pytest.mark.parametrize(
    ("env", "expected"),
    [
        ("CartPol-v1", "error: unknown environment"),
        (
            make_counter_class(observe=lambda self: [np.nan]),
            "error: observation holds NaN or infinity at step 0",
        ),
        (
            make_counter_class(observe=lambda self: [-5]),
            "warning: observation holds -5, outside its bounds",
        ),
        (make_counter_class(observe=lambda self: [0, 0]), "observation has shape (2,)"),
        (
            make_counter_class(step=lambda self, a: ([0], np.inf, True, False, {})),
            "error: the reward is inf",
        ),
        (
            make_counter_class(step=lambda self, a: ([0], 0, True, False, {})),
            "warning: every reward",
        ),
        (
            make_counter_class(step=lambda self, a: ([0], 1, False, False, {})),
            "warning: no episode ended",
        ),
        (
            make_counter_class(step=lambda self, a: ([0], 1, True, {})),
            "step must return (observation,",
        ),
        (
            make_counter_class(reset=lambda self, seed: np.zeros(1)),
            "reset must return (observation, info)",
        ),
        (
            make_counter_class(action_masks=lambda self: [0, 0, 0]),
            "error: the action mask allows no action",
        ),
        (
            make_counter_class(action_masks=lambda self: [1, 1]),
            "has 2 entries, but there are 3 choices",
        ),
        (fake_envs.UnseededWalk, "warning: the same seed and actions gave another result"),
        (lambda: IncompleteRestoreWalk(50), "get_state leaves something out"),
    ],
)
def test_check_reports_each_defect_once(env, expected):
    (message,) = get_errors_and_warnings(env)
    assert expected in message


@pytest.mark.parametrize("factory_name", ["env", "parallel_env"])
def test_check_runs_pettingzoo_environments(factory_name):
    simple = pytest.importorskip("mpe2.simple_v3")
    assert get_errors_and_warnings(getattr(simple, factory_name)) == []

    def make_nan_reward_env():
        env = getattr(simple, factory_name)()
        env.unwrapped.scenario.reward = lambda *_: np.nan
        return env

    (message,) = get_errors_and_warnings(make_nan_reward_env)
    assert message.startswith("error: ") and "agent_0's reward is nan" in message


def test_check_respects_masks_of_aec_environment():
    pytest.importorskip("pettingzoo")
    assert get_errors_and_warnings("pettingzoo.classic.tictactoe.tictactoe:raw_env") == []


def test_check_warns_if_multi_agent_resume_restarts():
    simple = pytest.importorskip("mpe2.simple_v3")

    def make_hidden_state_env():
        env, calls = simple.parallel_env(), iter(range(10**6))
        env.unwrapped.scenario.reward = lambda *_: next(calls)
        return env

    (message,) = get_errors_and_warnings(make_hidden_state_env)
    assert message.startswith("warning: a resumed run will say: Episodes restart")


def test_check_respects_mask_splitter():
    class Strict(fake_envs.Counter):
        def step(self, action):
            assert action == 1
            return super().step(action)

    findings = check(
        EnvironmentSource(Strict), steps=30, mask_splitter=lambda x: (x, np.array([[0, 1, 0]]))
    )
    assert {finding.severity for finding in findings} == {"note"}
    assert "AssertionError" in get_errors_and_warnings(Strict)[0]


def test_check_reports_statistics_and_reward_wrappers():
    (message,) = get_errors_and_warnings(
        "CartPole-v1", wrappers=[gymnasium.wrappers.NormalizeObservation]
    )
    assert message.startswith("error: NormalizeObservation learns statistics")
    findings = check(EnvironmentSource("CartPole-v1", wrappers=["ClipReward(0, 1)"]), steps=60)
    assert any("come out of ClipReward" in finding.message for finding in findings)


def test_check_accepts_graph_environment():
    assert get_errors_and_warnings("CartPole-v1", backend="graph") == []
