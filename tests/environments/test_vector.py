import functools

import gymnasium
import numpy as np
import pytest
import tree
from gymnasium import spaces
from gymnasium.vector import AsyncVectorEnv, AutoresetMode, SyncVectorEnv, VectorWrapper
from gymnasium.wrappers.vector import DictInfoToList, RecordEpisodeStatistics

from tests.environments import fake_envs
from tfa_ppo.environments.batched_py_environment import BatchedPyEnvironment
from tfa_ppo.environments.loading import EnvironmentSource
from tfa_ppo.errors import UserError


def make_sync_vector_env(env_class, mode, **kwargs):
    factories = [functools.partial(env_class, index=index, **kwargs) for index in range(3)]
    return SyncVectorEnv(factories, autoreset_mode=mode)


def collect_steps_and_scalars(env, steps=20, **options):
    with EnvironmentSource(env, **options).batched(3) as batch:
        return fake_envs.collect_time_steps(batch, steps), batch.pop_info_scalars()


def assert_nests_equal(left, right):
    tree.map_structure(np.testing.assert_array_equal, left, right)


class CountInInfo(fake_envs.Counter):
    def info(self):
        return {"count": self.count}


@pytest.mark.parametrize("mode", AutoresetMode)
@pytest.mark.parametrize("wrap", [VectorWrapper, lambda env: env])
@pytest.mark.parametrize("env_class", [CountInInfo, fake_envs.MaskInInfo, fake_envs.MaskByMethod])
@pytest.mark.parametrize("truncate", [False, True])
def test_every_autoreset_mode_yields_same_time_steps(mode, wrap, env_class, truncate):
    actual = collect_steps_and_scalars(
        wrap(make_sync_vector_env(env_class, mode, truncate=truncate))
    )
    assert_nests_equal(
        actual, collect_steps_and_scalars(env_class, env_kwargs={"truncate": truncate})
    )


@pytest.mark.parametrize("mode", AutoresetMode)
def test_autoreset_preserves_episode_length_and_boundaries(mode):
    time_steps, _ = collect_steps_and_scalars(
        VectorWrapper(make_sync_vector_env(fake_envs.Counter, mode, length=5)), 17
    )
    assert time_steps.observation[:, 0, 0].tolist() == [0, 1, 2, 3, 4, 5] * 3
    assert time_steps.step_type[:, 0].tolist() == [0, 1, 1, 1, 1, 2] * 3
    assert time_steps.reward[:, 0].reshape(3, 6).sum(1).tolist() == [10, 10, 10]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("mode", "shared_memory"), [(AutoresetMode.SAME_STEP, True), (AutoresetMode.DISABLED, False)]
)
def test_async_vector_environment_runs_every_episode(mode, shared_memory):
    factories = [functools.partial(fake_envs.Scenarios, index=index) for index in range(3)]
    env = AsyncVectorEnv(factories, shared_memory, context="spawn", autoreset_mode=mode)
    assert_nests_equal(
        collect_steps_and_scalars(env), collect_steps_and_scalars(fake_envs.Scenarios)
    )
    assert env.closed


def test_same_step_autoreset_raises_if_reset_mask_is_ignored():
    class ResetsAll(VectorWrapper):
        def reset(self, *, seed=None, options=None):
            return self.env.reset(seed=seed)

    with pytest.raises(UserError, match="use next-step autoreset"):
        collect_steps_and_scalars(
            ResetsAll(make_sync_vector_env(fake_envs.Counter, AutoresetMode.SAME_STEP))
        )


def test_batched_py_environment_keeps_batch_size():
    env = BatchedPyEnvironment([fake_envs.PyCounter(), fake_envs.PyCounter()])
    time_steps, _ = collect_steps_and_scalars(env, 4)
    assert time_steps.observation["b"].T.tolist() == [[1, 2, 3, 4, 1]] * 2


@pytest.mark.parametrize("backend", ["gymnasium", "envpool"])
def test_native_vector_cartpole_matches_reference_dynamics(backend):
    if backend == "envpool":
        pytest.importorskip("envpool")
    make_env = functools.partial(gymnasium.make_vec, "CartPole-v1", 3, "vector_entry_point")
    env = "CartPole-v1" if backend == "envpool" else make_env
    time_steps, scalars = collect_steps_and_scalars(env, 30, backend=backend)
    assert_nests_equal(time_steps, collect_steps_and_scalars(env, 30, backend=backend)[0])
    assert (
        time_steps.observation[0]
        != collect_steps_and_scalars(env, 0, backend=backend, seed=1)[0].observation
    ).all()
    assert not scalars
    assert (time_steps.step_type == 2).sum() >= 6
    np.testing.assert_array_equal(time_steps.step_type[1:] == 0, time_steps.step_type[:-1] == 2)
    reference = gymnasium.make("CartPole-v1").unwrapped
    for step, index in np.argwhere(time_steps.step_type[:-1] != 2):
        reference.reset()
        reference.state = time_steps.observation[step, index]
        observation, reward, terminated, _, _ = reference.step(0)
        np.testing.assert_allclose(time_steps.observation[step + 1, index], observation, atol=1e-5)
        assert time_steps.reward[step + 1, index] == reward
        assert time_steps.discount[step + 1, index] == (not terminated)


class MultiHeadMaskEnv(fake_envs.Counter):
    action_space = spaces.Dict(turn=spaces.Discrete(2), go=spaces.Discrete(3))

    def info(self):
        mask = {"turn": np.arange(2) == self.count % 2, "go": np.arange(3) == self.count % 3}
        return {"action_mask": mask, "count": self.count}


@pytest.mark.parametrize("mode", AutoresetMode)
@pytest.mark.parametrize("wrap", [VectorWrapper, DictInfoToList])
def test_per_head_masks_and_scalars_are_read_from_dict_and_list_info(mode, wrap):
    def collect_steps(env):
        action = dict.fromkeys(["go", "turn"], np.zeros(3, int))
        with EnvironmentSource(env).batched(3) as batch:
            return [batch.reset(), *map(batch.step, [action] * 9)], batch.pop_info_scalars()

    steps, scalars = collect_steps(wrap(make_sync_vector_env(MultiHeadMaskEnv, mode)))
    assert steps[1].observation["action_mask"].tolist() == [[0, 1, 0, 0, 1]] * 3
    assert_nests_equal((steps, scalars), collect_steps(MultiHeadMaskEnv))


@pytest.mark.parametrize(
    "space", [spaces.MultiDiscrete([2, 3]), spaces.Dict(a=spaces.Discrete(2), b=spaces.Discrete(3))]
)
def test_mask_keys_that_do_not_match_heads_raise(space):
    with pytest.raises(UserError, match=r"action_mask has keys \['turn', 'go'\]"):
        collect_steps_and_scalars(type("Unmatched", (MultiHeadMaskEnv,), {"action_space": space}))


@pytest.mark.parametrize("mode", AutoresetMode)
@pytest.mark.parametrize("wrap", [VectorWrapper, DictInfoToList])
def test_vector_environment_runs_every_episode(mode, wrap):
    # Episodes of 1, 2 and 3 steps sometimes end at the same step, and sometimes not.
    actual, _ = collect_steps_and_scalars(
        wrap(make_sync_vector_env(fake_envs.Scenarios, mode, length=1)), 26
    )
    assert actual.observation["observation"][:6, 1, 0].tolist() == [10, 11, 12, 20, 21, 22]
    assert_nests_equal(
        actual, collect_steps_and_scalars(fake_envs.Scenarios, 26, env_kwargs={"length": 1})[0]
    )


@pytest.mark.parametrize("mode", [AutoresetMode.SAME_STEP, AutoresetMode.DISABLED])
def test_paused_step_is_absent_from_episode_statistics(mode):
    env = RecordEpisodeStatistics(make_sync_vector_env(fake_envs.Counter, mode))
    collect_steps_and_scalars(env, 12)
    assert sorted(env.length_queue) == [2] * 4 + [3] * 3 + [4] * 2


def test_native_vector_environment_warns_of_discarded_episodes(caplog):
    class NativeVectorEnv(gymnasium.vector.VectorEnv):
        def __init__(self, inner):
            for name in ("num_envs", "metadata", "single_action_space", "single_observation_space"):
                setattr(self, name, getattr(inner, name))
            self.reset, self.step = inner.reset, inner.step

    collect_steps_and_scalars(
        NativeVectorEnv(make_sync_vector_env(fake_envs.Counter, AutoresetMode.SAME_STEP))
    )
    assert caplog.text.count("NativeVectorEnv has autoreset_mode") == 1
