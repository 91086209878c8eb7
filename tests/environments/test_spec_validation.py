"""An environment's values are validated before they are cast, at every step and in every mode."""

import decimal
import fractions
import functools
import re

import gymnasium
import numpy as np
import pytest
from gymnasium import spaces

from tests.environments import fake_envs
from tfa_ppo._env_runtime import spec_validator
from tfa_ppo._env_runtime.spec_validator import SpecValidator
from tfa_ppo.environments.batched_py_environment import BatchedPyEnvironment
from tfa_ppo.environments.loading import EnvironmentSource
from tfa_ppo.errors import UserError
from tfa_ppo.specs.array_spec import ArraySpec

FLOAT_SPACE = spaces.Box(-np.inf, np.inf, (2,), np.float64)
INTEGER_SPACE = spaces.Box(0, 9, (2,), np.int32)


class SecondStepOverride(fake_envs.Counter):
    """Replaces the fields in `overrides` in the result of its second step only."""

    def __init__(self, space=FLOAT_SPACE, **overrides):
        super().__init__(length=5)
        self.observation_space, self.overrides = space, overrides
        space.seed(0)

    def observe(self):
        return self.observation_space.sample()

    def info(self):
        return {"action_mask": [1, 1, 1]}

    def step(self, action):
        names = ("observation", "reward", "terminated", "truncated", "info")
        fields = dict(zip(names, super().step(action), strict=True))
        return tuple((fields | (self.overrides if self.count == 2 else {})).values())


class UncastVectorEnv(gymnasium.vector.VectorEnv):
    """A vector environment of size 1 that forwards values without casting them."""

    num_envs = 1

    def __init__(self, env):
        self.inner = env
        self.single_observation_space = env.observation_space
        self.single_action_space = env.action_space

    def add_batch_axis(self, observation):
        if isinstance(observation, dict):
            return {key: [value] for key, value in observation.items()}
        return [observation]

    def reset(self, *, seed=None, options=None):
        observation, info = self.inner.reset(seed=seed)
        return self.add_batch_axis(observation), [info]

    def step(self, actions):
        observation, *rest = self.inner.step(actions[0])
        return self.add_batch_axis(observation), *([value] for value in rest)


def collect_with_overrides(mode, **overrides):
    def make_env():
        return (
            UncastVectorEnv(SecondStepOverride(**overrides))
            if mode == "vector"
            else SecondStepOverride(**overrides)
        )

    with EnvironmentSource(make_env).batched(2, workers=int(mode == "worker")) as env:
        return fake_envs.collect_time_steps(env, 2)


INVALID_STEPS = [
    (
        {"space": spaces.Box(0, np.inf, (2,)), "observation": [0, 1e39]},
        "observation has the float64 value 1e+39",
    ),
    ({"observation": [0, None]}, "observation holds None"),
    ({"observation": ["1", "2"]}, "observation holds '1'"),
    ({"observation": [0, 2j]}, "observation holds 0j"),
    ({"space": INTEGER_SPACE, "observation": [0, 0.5]}, "value 0.5, which the spec's int32"),
    ({"space": INTEGER_SPACE, "observation": [0, np.nan]}, "value nan"),
    ({"space": INTEGER_SPACE, "observation": [0, 2**32]}, "value 4294967296"),
    ({"space": spaces.Box(0, 255, (1,), np.uint8), "observation": [-1]}, "value -1"),
    (
        {"space": spaces.Dict(a=INTEGER_SPACE), "observation": {"a": [0, 0], "b": 0}},
        "keys ['a', 'b']",
    ),
    ({"reward": None}, "holds None"),
    ({"reward": "1"}, "holds '1'"),
    ({"reward": np.complex64(1)}, "not one real number"),
    ({"reward": np.ones(2)}, "not one real number"),
    ({"reward": -1e39}, "-1e+39"),
    ({"terminated": "False"}, "is 'False', which is not one truth value"),
    ({"terminated": 0.5}, "is 0.5, which is not one truth value"),
    ({"terminated": True, "truncated": -1}, "is -1, which is not one truth value"),
    ({"truncated": [False, False]}, "is [False, False], which is not one truth value"),
    ({"truncated": {"a": False}}, "not one truth value"),
    ({"info": {"action_mask": [0, -np.inf, 0]}}, "action_mask holds -inf"),
    ({"info": {"action_mask": [1, -1, 1]}}, "action_mask holds -1"),
    ({"info": {"action_mask": [1, np.nan, 1]}}, "action_mask holds nan"),
    ({"info": {"action_mask": [1, 1]}}, "action_mask has shape (2,)"),
    ({"info": {}}, "not at every later step"),
]


@pytest.mark.parametrize("mode", ["inline", "vector"])
@pytest.mark.parametrize(("overrides", "message"), INVALID_STEPS)
def test_invalid_value_after_first_step_raises_with_field_name(mode, overrides, message):
    with pytest.raises(UserError, match=f"environment.*{re.escape(message)}"):
        collect_with_overrides(mode, **overrides)


def test_worker_errors_and_warnings_reach_parent(caplog):
    with pytest.raises(UserError, match=r"environment 0: observation/observation .* value 0\.5"):
        collect_with_overrides("worker", space=INTEGER_SPACE, observation=[0, 0.5], truncated=None)
    assert ["truncated is None" in record for record in caplog.messages] == [True]


class FloatLike:
    def __float__(self):
        return 3.0


@pytest.mark.parametrize("mode", ["inline", "vector"])
@pytest.mark.parametrize(
    "reward",
    [
        3,
        np.uint8(3),
        np.float16(3),
        decimal.Decimal(3),
        fractions.Fraction(3),
        FloatLike(),
        [[3.0]],
    ],
)
@pytest.mark.parametrize("truncated", [1, np.True_, np.ones(1)])
def test_step_accepts_any_real_reward_and_boolean_like_flag(mode, reward, truncated):
    time_steps = collect_with_overrides(
        mode, reward=reward, truncated=truncated, terminated=np.zeros((), bool)
    )
    assert [leaf[2, 0] for leaf in time_steps[:3]] == [2, 3, 1]


@pytest.mark.parametrize("mode", ["inline", "vector"])
@pytest.mark.parametrize(
    ("space", "value", "message"),
    [
        (spaces.Discrete(4, start=1), 0, "holds 0, outside its bounds [1, 4]"),
        (spaces.MultiDiscrete([9, 2]), [5, 2], "holds 2, outside its bounds [0, 1]"),
        (spaces.MultiBinary(2), [0, 2], "holds 2, outside its bounds"),
        (spaces.Dict(a=INTEGER_SPACE), {"a": [0, 10]}, "observation/a holds 10"),
        (spaces.Box(0, 10**6, (), np.int64), 10**6 + 1, "holds 1000001, outside"),
    ],
)
def test_out_of_bounds_integer_is_kept_and_warns_once(mode, space, value, message, caplog):
    observations = collect_with_overrides(mode, space=space, observation=value).observation[
        "observation"
    ]
    observations, value = (x["a"] if isinstance(x, dict) else x for x in (observations, value))
    assert observations[2, 0].tolist() == value
    assert [message in record for record in caplog.messages] == [True]


@pytest.mark.parametrize("mode", ["inline", "vector"])
@pytest.mark.parametrize("mask", [[256, 0, 2], [0.25, 0.0, 0.75]])
def test_positive_mask_values_mark_legal_actions(mode, mask):
    time_steps = collect_with_overrides(mode, info={"action_mask": mask})
    assert time_steps.observation["action_mask"][2, 0].tolist() == [1, 0, 1]


def test_logit_mask_in_observation_raises():
    space = spaces.Dict(action_mask=spaces.Box(0, 1, (3,)))
    with pytest.raises(UserError, match="observation/action_mask holds -1000000000"):
        collect_with_overrides("inline", space=space, observation={"action_mask": [0, -1e9, 0]})


@pytest.mark.parametrize("mode", ["inline", "vector"])
def test_none_and_positive_integer_flags_are_converted_with_warning(mode, caplog):
    spec_validator._warn_once.cache_clear()
    time_steps = collect_with_overrides(mode, terminated=None, truncated=2)
    assert (time_steps.step_type[2, 0], time_steps.discount[2, 0]) == (2, 1)
    assert [record.split()[-1] for record in caplog.messages] == ["False", "True"]


def test_cast_succeeds_only_if_lossless():
    dtypes = [np.bool_, np.uint8, np.int8, np.int32, np.int64, np.float16, np.float32, np.float64]
    rng = np.random.default_rng(0)
    for _ in range(400):
        source_dtype, target_dtype = (dtypes[index] for index in rng.integers(len(dtypes), size=2))
        with np.errstate(all="ignore"):
            array = (rng.integers(-4, 5, 2) * 2.0 ** rng.integers(-1, 9) ** 3).astype(source_dtype)
        values = array.tolist()
        if np.dtype(target_dtype).kind == "f":
            is_lossless = all(
                abs(x) <= float(np.finfo(target_dtype).max) or np.isinf(x) for x in values
            )
        else:
            low, high = (
                (0, 1)
                if target_dtype is np.bool_
                else (np.iinfo(target_dtype).min, np.iinfo(target_dtype).max)
            )
            is_lossless = all(low <= x <= high and x == int(x) for x in values)
        stack = functools.partial(
            SpecValidator(ArraySpec((2,), target_dtype)).stack, [array, array]
        )
        if is_lossless:
            assert stack().dtype == target_dtype
            np.testing.assert_allclose(stack()[1].astype(float), values, rtol=1e-3)
        else:
            with pytest.raises(UserError, match="cannot hold"):
                stack()


@pytest.mark.parametrize(
    ("field", "value", "message"),
    [("step_type", 3, "step_type .* 3"), ("discount", 1.5, "discount is 1.5")],
)
@pytest.mark.parametrize("batched", [False, True])
def test_invalid_step_type_or_discount_of_py_environment_raises(field, value, message, batched):
    class InvalidFieldEnv(fake_envs.PyCounter):
        def _step(self, action):
            return super()._step(action)._replace(**{field: value})

    source = EnvironmentSource(
        BatchedPyEnvironment([InvalidFieldEnv()]) if batched else InvalidFieldEnv
    )
    with source.batched(1) as env, pytest.raises(UserError, match=message):
        fake_envs.collect_time_steps(env, 1)


def test_batched_py_environment_rejects_lossy_cast_but_accepts_out_of_bounds_value():
    class Scaled(fake_envs.PyCounter):
        def observe(self):
            return {**super().observe(), "b": 100 / self.count}

    with BatchedPyEnvironment([fake_envs.PyCounter(), Scaled()]) as env:
        assert fake_envs.collect_time_steps(env, 1).observation["b"].tolist() == [[1, 100], [2, 50]]
        with pytest.raises(UserError, match=r"environment 1: observation/b .* value 33\.3"):
            env.step([0, 0])


def test_stack_preserves_trailing_null_bytes():
    stacked = SpecValidator(ArraySpec((), object)).stack([b"a\0", b"bc"])
    assert stacked.tolist() == [b"a\0", b"bc"]


def test_frame_stack_supports_scalar_fields():
    space = spaces.Dict({"a/b": spaces.Box(0, 1, (), bool), "c": spaces.Box(0, 9, (), np.float16)})

    class Scalars(fake_envs.Counter):
        observation_space = space

        def observe(self):
            return {"a/b": self.count == 1, "c": self.count}

    with EnvironmentSource(Scalars, frame_stack=3).batched(1) as env:
        last_observation = {
            key: time_steps[-1, 0].tolist()
            for key, time_steps in fake_envs.collect_time_steps(env, 2).observation.items()
        }
    assert last_observation == {"a/b": [0, 1, 0], "c": [0, 1, 2]}
