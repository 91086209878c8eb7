import gymnasium
import numpy as np
import pytest
import tree

from tests.environments import fake_envs
from tfa_ppo._env_runtime import step_info
from tfa_ppo._env_runtime.state import episode_restore
from tfa_ppo._storage import state_file
from tfa_ppo._storage.migrations import FileFormat
from tfa_ppo.environments import suite_gym
from tfa_ppo.environments.loading import EnvironmentSource


def collect_random_steps(env, step_count, seed):
    rng, spec = np.random.default_rng(seed), env.action_spec()
    actions = [
        [step_info.sample_legal_action(spec, None, rng) for _ in range(2)]
        for _ in range(step_count)
    ]
    return [env.current_time_step(), *map(env.step, np.array(actions))], env.pop_info_scalars()


def run_with_resumes(tmp_path, env, intervals, *, workers=(0, 0), replay=True, **options):
    """Restores into a new batch repeatedly, and asserts that it matches an uninterrupted one.

    Args:
        tmp_path: The directory of the state file.
        env: The environment, as `EnvironmentSource` takes it.
        intervals: The number of steps to take after each restore.
        workers: The worker counts of the uninterrupted and of the resumed batch.
        replay: Whether a restore may replay episodes.
        **options: Passed to `EnvironmentSource`.

    Returns:
        The warning if a restore restarted the episodes, or else None.
    """

    def make_batch(workers):
        return EnvironmentSource(env, **options).batched(2, workers=workers, replay=replay)

    with make_batch(workers[0]) as uninterrupted:
        uninterrupted.reset()
        state = uninterrupted.get_state()
        for step_count in intervals:
            state_file.save(tmp_path / "state", state, FileFormat("test"))
            with make_batch(workers[1]) as resumed:
                restart_message = resumed.set_state(
                    state_file.load(tmp_path / "state", FileFormat("test"))
                )
                if restart_message:
                    assert not resumed.current_time_step().step_type.any()
                    return restart_message
                results = (
                    collect_random_steps(resumed, step_count, step_count),
                    collect_random_steps(uninterrupted, step_count, step_count),
                )
                tree.map_structure(np.testing.assert_array_equal, *results)
                state = resumed.get_state()
    return None


@pytest.mark.parametrize(
    ("env", "module"),
    [("CartPole-v1", "numpy"), ("Hopper-v5", "mujoco"), ("LunarLander-v3", "Box2D")],
)
def test_replay_is_bit_exact(tmp_path, env, module):
    pytest.importorskip(module)
    assert run_with_resumes(tmp_path, env, [5, 130, 77, 60], frame_stack=2) is None


def test_replay_is_bit_exact_on_atari_with_sticky_actions(tmp_path):
    pytest.importorskip("ale_py")
    options = {"atari_preprocessing": True, "max_episode_steps": 30}
    assert run_with_resumes(tmp_path, "ALE/Breakout-v5", [50, 30], **options) is None


@pytest.mark.slow
def test_resume_supports_different_worker_count(tmp_path):
    assert (
        run_with_resumes(tmp_path, "Taxi-v4", [25, 9], workers=(0, 2), max_episode_steps=7) is None
    )


@pytest.mark.parametrize("env_class", [fake_envs.Walk, fake_envs.StatefulWalk, fake_envs.PyCounter])
def test_resume_is_exact_at_every_step(tmp_path, env_class):
    assert run_with_resumes(tmp_path, env_class, [1] * 10, frame_stack=2) is None


@pytest.mark.parametrize("as_py_environment", [False, True])
def test_state_methods_restore_time_limit_without_replay(tmp_path, as_py_environment):
    def make_env():
        env = fake_envs.StatefulWalk(100)
        return suite_gym.wrap_env(env) if as_py_environment else env

    assert (
        run_with_resumes(tmp_path, make_env, [3, 2, 4, 9], replay=False, max_episode_steps=5)
        is None
    )


def test_wrapper_with_unknown_state_requires_replay(tmp_path):
    options = {"wrappers": ["FrameStackObservation(3)"], "env_kwargs": {"length": 6}}
    assert run_with_resumes(tmp_path, fake_envs.StatefulWalk, [3, 9, 4], **options) is None
    assert "FrameStackObservation" in run_with_resumes(
        tmp_path, fake_envs.StatefulWalk, [3], replay=False, **options
    )


def test_resume_restores_generator_seeded_by_constructor(tmp_path):
    class ConstructorSeededWalk(fake_envs.Walk):
        def __init__(self, seed):
            super().__init__(4)
            self.rng = np.random.RandomState(seed)

        def sample_noise(self):
            return self.rng.normal()

    assert run_with_resumes(tmp_path, ConstructorSeededWalk, [2, 1, 5, 3]) is None


@pytest.mark.parametrize(
    ("env", "options", "reason"),
    [
        (fake_envs.UnseededWalk, {}, "differs from the checkpoint"),
        (fake_envs.Walk, {"wrappers": ["NormalizeReward"]}, "differs from the checkpoint"),
        (fake_envs.Walk, {"replay": False}, "replay is switched off"),
        (fake_envs.Walk, {"env_kwargs": {"length": 99}}, "longer than 5 steps"),
        (lambda: gymnasium.make_vec("CartPole-v1", 2), {}, "vector environment"),
    ],
)
def test_unrestorable_episode_restarts_with_reason(tmp_path, monkeypatch, env, options, reason):
    monkeypatch.setattr(episode_restore, "MAX_REPLAY_STEPS", 5)
    restart_message = run_with_resumes(tmp_path, env, [10, 1], frame_stack=2, **options)
    assert reason in restart_message
    assert "\n" not in restart_message


class TwoArgumentSetState(fake_envs.Walk):
    def get_state(self):
        return self.position

    def set_state(self, position, velocity):
        raise AssertionError


class OneArgumentGetState(fake_envs.StatefulWalk):
    def get_state(self, name):
        raise AssertionError


class FailingGetState(fake_envs.StatefulWalk):
    def get_state(self):
        raise KeyError("not connected")


class FailingSetState(fake_envs.StatefulWalk):
    def set_state(self, state):
        self.count = state["another layout"]


@pytest.mark.parametrize(
    "env_class", [TwoArgumentSetState, OneArgumentGetState, FailingGetState, FailingSetState]
)
@pytest.mark.parametrize("wrap", [lambda env: env, suite_gym.wrap_env])
def test_unusable_state_methods_fall_back_to_replay(tmp_path, env_class, wrap):
    assert run_with_resumes(tmp_path, lambda: wrap(env_class(4)), [2, 5, 1]) is None
    assert "et_state" in run_with_resumes(tmp_path, lambda: wrap(env_class(4)), [2], replay=False)
