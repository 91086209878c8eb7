import importlib.util
import subprocess
import sys

import gymnasium
import numpy as np
import pytest
from gymnasium import spaces

from tests.environments import fake_envs
from tfa_ppo.environments.loading import EnvironmentSource
from tfa_ppo.errors import TrainingError, UserError


def test_time_steps_match_gymnasium():
    source = EnvironmentSource("CartPole-v1", seed=3)
    with source.batched(2) as env:
        time_steps = fake_envs.collect_time_steps(env, 40, action=1)
    for index in range(2):
        reference = gymnasium.make("CartPole-v1")
        expected, ended = [reference.reset(seed=source.factory.get_seed(index))[0]], False
        for _ in range(40):
            if ended:
                observation, ended = reference.reset()[0], False
            else:
                observation, _, ended, _, _ = reference.step(1)
            expected.append(observation)
        np.testing.assert_array_equal(time_steps.observation[:, index], expected)


@pytest.mark.parametrize(
    ("options", "discount"),
    [({}, 0), ({"env_kwargs": {"truncate": True}}, 1), ({"max_episode_steps": 2}, 0)],
)
def test_truncation_keeps_discount_and_termination_zeroes_it(options, discount):
    with EnvironmentSource(fake_envs.Counter, **options).batched(1) as env:
        time_steps = fake_envs.collect_time_steps(env, 3)
    assert time_steps.step_type[:, 0].tolist() == [0, 1, 2, 0]
    assert time_steps.reward[:, 0].tolist() == [0, 2, 2, 0]
    assert time_steps.discount[:, 0].tolist() == [1, 1, discount, 1]


@pytest.mark.parametrize(("env", "limit"), [("Pendulum-v1", 203), (fake_envs.PyCounter, 2)])
def test_max_episode_steps_replaces_registered_limit(env, limit):
    with EnvironmentSource(env, max_episode_steps=limit).batched(1) as batch:
        batch.reset()
        action = np.zeros((1, *batch.action_spec().shape))
        step_types = [batch.step(action).step_type[0] for _ in range(limit)]
    assert step_types == [1] * (limit - 1) + [2]


def test_nearby_run_seeds_share_no_environment_seed():
    seeds = {
        EnvironmentSource("x", seed=s).factory.get_seed(i) for s in range(20) for i in range(64)
    }
    assert len(seeds) == 20 * 64
    shifted = EnvironmentSource("x", first_index=5)
    assert shifted.factory.get_seed(1) == EnvironmentSource("x").factory.get_seed(6)


def test_factory_receives_index_and_seed_and_instances_close_once():
    instances = []

    def factory(index, seed, length):
        instances.append((index, seed, fake_envs.Counter(length)))
        return instances[-1][2]

    source = EnvironmentSource(factory, env_kwargs={"length": 4}, first_index=10)
    assert source.kind == "gymnasium"
    env = source.batched(3)
    for closable in (env, env, source):
        closable.close()
    assert [(i, s) for i, s, _ in instances] == [
        (10 + i, source.factory.get_seed(i)) for i in range(3)
    ]
    assert [instance.close_count for *_, instance in instances] == [1, 1, 1]


def test_constructor_error_closes_earlier_instances(tmp_path):
    source = EnvironmentSource(
        fake_envs.Faulty, env_kwargs={"fault": "construct", "directory": tmp_path}
    )
    with pytest.raises(UserError, match="environment 1 of Faulty: OSError: no license"):
        source.batched(3)
    assert (tmp_path / "closed0").exists()


def test_step_clips_actions_without_modifying_input():
    class NarrowActionEnv(fake_envs.Counter):
        action_space = spaces.Box(-0.1, 0.1, (2,), np.float32)

    instance, action = NarrowActionEnv(), np.float32([[-3, 0.05]])
    with EnvironmentSource(instance).batched(1) as env:
        env.reset()
        env.step(action)
    np.testing.assert_array_equal(instance.action, np.float32([-0.1, 0.05]))
    assert action[0, 0] == -3


def test_time_steps_do_not_alias_reused_array():
    class ArrayReusingEnv(fake_envs.Counter):
        shared = np.zeros(1, np.float32)

        def observe(self):
            self.shared[0] = self.count
            return self.shared

    with EnvironmentSource(ArrayReusingEnv).batched(1) as env:
        assert fake_envs.collect_time_steps(env, 2).observation.ravel().tolist() == [0, 1, 2]


@pytest.mark.parametrize("env_class", [fake_envs.MaskInInfo, fake_envs.MaskByMethod])
def test_masks_are_detected_through_wrappers_and_not_stacked(env_class):
    source = EnvironmentSource(env_class, wrappers=["ClipReward(0, max_reward=1)"], frame_stack=2)
    with source.batched(1) as env:
        time_steps = fake_envs.collect_time_steps(env, 3)
    assert time_steps.observation["action_mask"][:, 0].tolist() == [
        [1, 0, 0],
        [0, 1, 0],
        [1, 1, 1],
        [1, 0, 0],
    ]
    assert time_steps.observation["observation"][:, 0, :, 0].tolist() == [
        [0, 0],
        [0, 1],
        [1, 2],
        [0, 0],
    ]
    assert time_steps.reward.max() == 1


def test_per_head_masks_are_concatenated():
    class MultiHeadEnv(fake_envs.Counter):
        action_space = spaces.MultiDiscrete([2, 3])

        def info(self):
            return {"action_mask": (np.int8([0, 1]), np.int8([1, 1, 0]))}

    with EnvironmentSource(MultiHeadEnv).batched(1) as env:
        assert env.reset().observation["action_mask"].tolist() == [[0, 1, 1, 1, 0]]


@pytest.mark.parametrize(
    ("shape", "stacked_shape", "axis"),
    [
        ((3, 3, 7), (3, 3, 21), -1),
        ((5, 6, 2), (5, 6, 6), -1),
        ((2, 5, 6), (6, 5, 6), 0),
        ((5, 6), (5, 6, 3), -1),
    ],
)
def test_frame_stack_concatenates_image_channels(shape, stacked_shape, axis):
    frames = np.random.default_rng(0).integers(0, 256, (5, *shape), np.uint8)

    class ImageEnv(fake_envs.Counter):
        observation_space = spaces.Box(0, 255, shape, np.uint8)

        def observe(self):
            return frames[self.count]

    with EnvironmentSource(ImageEnv, frame_stack=3, env_kwargs={"length": 3}).batched(2) as env:
        time_steps = fake_envs.collect_time_steps(env, 4)
        assert (env.observation_spec().shape, time_steps.observation.dtype) == (
            stacked_shape,
            np.uint8,
        )
    for step, index, frame_indices in [(1, 0, [0, 0, 1]), (4, 0, [0, 0, 0]), (4, 1, [2, 3, 4])]:
        expected = np.concatenate([np.atleast_3d(frames[i]) for i in frame_indices], axis)
        np.testing.assert_array_equal(time_steps.observation[step, index], expected)


def test_info_scalars_are_averaged_over_steps_and_final_steps():
    class InfoScalarEnv(fake_envs.Counter):
        def info(self):
            return {"success": self.count == 2, "text": "x", "array": np.ones(2)}

    with EnvironmentSource(InfoScalarEnv).batched(1) as env:
        fake_envs.collect_time_steps(env, 6)
        assert env.pop_info_scalars() == {"success": 0.5, "final/success": 1.0}
        assert env.pop_info_scalars() == {}


def test_py_environment_discounts_are_preserved():
    source = EnvironmentSource(
        "tests.environments.fake_envs:PyCounter", wrappers=["ActionRepeat(2)"]
    )
    assert source.kind == "py_environment"
    with source.batched(2) as env:
        time_steps = fake_envs.collect_time_steps(env, 3)
    assert time_steps.observation["b"][:, 1].tolist() == [1, 3, 4, 1]
    assert time_steps.discount[:, 1].tolist() == [1, 0.5, 0, 1]


@pytest.mark.parametrize("first_invalid_step", [0, 1])
def test_observation_shape_mismatch_reports_both_shapes(first_invalid_step):
    class WrongShapeEnv(fake_envs.Counter):
        observation_space = spaces.Dict(pos=spaces.Box(0, 1, (3,)))

        def observe(self):
            return {
                "pos": np.zeros(4 if self.length == 3 and self.count >= first_invalid_step else 3)
            }

    pattern = r"environment 1: .*observation/pos has shape \(4,\).* shape \(3,\)"
    with (
        pytest.raises(UserError, match=pattern),
        EnvironmentSource(WrongShapeEnv).batched(2) as env,
    ):
        fake_envs.collect_time_steps(env, 1)


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        (
            "raise",
            r"environment 1 failed in step: ZeroDivisionError: bad physics \(fake_envs.py:\d+\)",
        ),
        ("sleep", "environment 1 hung: step"),
    ],
)
def test_in_process_error_or_timeout_names_environment(fault, message):
    source = EnvironmentSource(fake_envs.Faulty, env_kwargs={"fault": fault})
    with source.batched(3, timeout=0.5) as env, pytest.raises(TrainingError, match=message):
        fake_envs.collect_time_steps(env, 1)


@pytest.mark.parametrize(
    ("env", "options", "message"),
    [
        ("cartpole-v1", {}, "unknown environment 'cartpole-v1'. Did you mean CartPole-v1"),
        ("nowhere.py:Env", {}, "there is no file 'nowhere.py'"),
        ("no_such_module:Env", {}, "cannot import 'no_such_module'"),
        ("tests.environments.fake_envs:Countr", {}, "Did you mean Counter"),
        ("builtins:dict", {}, "returned a dict"),
        ("CartPole-v1", {"env_kwargs": {"mass": 1}}, "unexpected keyword argument 'mass'"),
        ("CartPole-v1", {"wrappers": ["ClipActon"]}, "Did you mean ClipAction"),
        ("CartPole-v1", {"wrappers": ["ClipReward(x)"]}, "must be literals"),
        ("CartPole-v1", {"atari_preprocessing": True}, "needs an Atari game"),
        ("CartPole-v1", {"backend": "jax"}, "unknown env_backend 'jax'"),
        (fake_envs.Counter(), {}, "pass its class or a factory"),
    ],
)
def test_invalid_arguments_raise_one_line_error(env, options, message):
    with pytest.raises(UserError, match=message) as error_info:
        EnvironmentSource(env, **options).batched(2)
    assert "\n" not in str(error_info.value)


@pytest.mark.parametrize(
    ("env", "backend", "module", "extra"),
    [
        ("Hopper-v5", "gymnasium", "mujoco", "mujoco"),
        ("LunarLander-v3", "gymnasium", "Box2D", "box2d"),
        ("ALE/Pong-v5", "gymnasium", "ale_py", "atari"),
        ("CartPole-v1", "envpool", "envpool", "envpool"),
        ("mpe2.simple_v3:env", "gymnasium", "mpe2", "pettingzoo"),
    ],
)
def test_missing_dependency_error_names_extra(monkeypatch, env, backend, module, extra):
    monkeypatch.setitem(sys.modules, module, None)
    with pytest.raises(UserError, match=rf"tfa-ppo\[{extra}\]"):
        EnvironmentSource(env, backend=backend).batched(1)


@pytest.mark.parametrize("backend", ["gymnasium", "envpool"])
def test_atari_returns_stacked_frames_and_unclipped_rewards(backend):
    if not importlib.util.find_spec("envpool" if backend == "envpool" else "ale_py"):
        pytest.skip("the extra is not installed")
    source = EnvironmentSource(
        "ALE/SpaceInvaders-v5",
        backend=backend,
        atari_preprocessing=True,
        frame_stack=4,
        max_episode_steps=150,
    )
    with source.batched(1) as env:
        time_steps = fake_envs.collect_time_steps(env, 150, action=1)
    assert (time_steps.observation.shape, time_steps.observation.dtype) == (
        (151, 1, 84, 84, 4),
        np.uint8,
    )
    assert time_steps.reward.max() >= 5
    assert np.flatnonzero(time_steps.step_type == 2).tolist() == [150]


def test_script_without_main_guard_runs_registered_id_in_workers_without_tensorflow(tmp_path):
    script = tmp_path / "script.py"
    script.write_text(
        "import sys, gymnasium, numpy\n"
        "from tests.environments import fake_envs\n"
        "from tfa_ppo.environments import check, loading, suite_gym, utils\n"
        "class Custom(fake_envs.Counter): pass\n"
        "gymnasium.register('Custom-v0', Custom)\n"
        "env = loading.EnvironmentSource('Custom-v0').batched(2, workers=1)\n"
        "env.reset()\n"
        "print(env.step(numpy.zeros(2, int)).reward.sum(), 'tensorflow' in sys.modules)\n"
    )
    result = subprocess.run(
        [sys.executable, script],
        capture_output=True,
        text=True,
        timeout=120,
        env=fake_envs.get_subprocess_environ(),
    )
    assert (result.stdout, result.stderr) == ("4.0 False\n", "")


def test_factory_returning_same_instance_raises():
    shared = fake_envs.Counter()
    with pytest.raises(UserError, match="the same object twice"):
        EnvironmentSource(lambda: shared, max_episode_steps=5).batched(2)


def test_zero_dimensional_info_arrays_count_as_scalars():
    class InfoScalarEnv(gymnasium.Wrapper):
        def step(self, action):
            return *self.env.step(action)[:4], {"speed": np.array(3.0), "text": np.array("a")}

    with EnvironmentSource("CartPole-v1", wrappers=[InfoScalarEnv]).batched(1) as env:
        fake_envs.collect_time_steps(env, 1)
        assert env.pop_info_scalars() == {"speed": 3}


def test_mujoco_load_writes_no_output_or_log_file(tmp_path, monkeypatch, capfd, caplog):
    mujoco = pytest.importorskip("mujoco")
    monkeypatch.chdir(tmp_path)
    EnvironmentSource("HalfCheetah-v5").create().close()
    assert capfd.readouterr() == ("", "") and not caplog.messages and not list(tmp_path.iterdir())
    assert mujoco.get_mju_user_warning() is None


def test_source_arguments_are_writable_attributes():
    source = EnvironmentSource("CartPole-v1", seed=3, first_index=2, wrappers=["ClipReward(0)"])
    assert (source.env, source.seed, source.first_index) == ("CartPole-v1", 3, 2)
    assert (source.env_kwargs, source.atari_preprocessing) == ({}, False)
    source.max_episode_steps, source.wrappers = 7, ()
    assert source.create().spec.max_episode_steps == 7
