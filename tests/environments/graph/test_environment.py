import gymnasium
import numpy as np
import pytest
import tensorflow as tf

from tests.xla_variables import assert_no_int32_variables_in_xla
from tfa_ppo.environments import graph
from tfa_ppo.errors import UserError
from tfa_ppo.specs.array_spec import ArraySpec, BoundedArraySpec
from tfa_ppo.utils import common


class Walk(graph.Dynamics):
    """Adds each action to a position, with the action as reward, and terminates at 2."""

    def observation_spec(self):
        return {"position": ArraySpec((), np.float32), "noise": ArraySpec((2,), np.float32)}

    def action_spec(self):
        return BoundedArraySpec((), np.float32, -1, 1)

    def reset(self, random):
        return {"position": tf.zeros(random.batch_size), "noise": random.uniform([2])}

    def step(self, state, action, random):
        position = state["position"] + action
        return {"position": position, "noise": random.uniform([2])}, action, position >= 2


def collect_time_steps(env, action, steps, step=None):
    """Repeats `action` for `steps` steps, and returns the time steps as `[B, T, ...]` arrays."""
    time_steps = [(step or env.step)(tf.constant(action)) for _ in range(steps)]
    return tf.nest.map_structure(lambda *leaves: np.stack(leaves, axis=1), *time_steps)


def assert_nests_equal(first, second):
    tf.nest.map_structure(np.testing.assert_array_equal, first, second)


@pytest.mark.parametrize("jit_compile", [False, True])
def test_episode_has_one_boundary_step_and_only_termination_zeroes_discount(
    jit_compile,
):
    env = graph.make(Walk, 2, max_episode_steps=3)
    time_steps = collect_time_steps(
        env, [5.0, 0.5], 5, tf.function(env.step, jit_compile=jit_compile)
    )
    assert time_steps.step_type.tolist() == [[1, 2, 0, 1, 2], [1, 1, 2, 0, 1]]
    assert time_steps.discount.tolist() == [[1, 0, 1, 1, 0], [1, 1, 1, 1, 1]]
    assert time_steps.reward.tolist() == [[1, 1, 0, 1, 1], [0.5, 0.5, 0.5, 0, 0.5]]
    assert time_steps.observation["position"].tolist() == [[1, 2, 0, 1, 2], [0.5, 1, 1.5, 0, 0.5]]


def test_termination_at_time_limit_zeroes_discount():
    assert collect_time_steps(
        graph.make(Walk, max_episode_steps=2), [1.0], 2
    ).discount.tolist() == [[1, 0]]


def test_current_time_step_returns_latest_step_or_reset():
    env = graph.make(Walk, 2)
    assert env.current_time_step().step_type.numpy().tolist() == [0, 0]
    for _ in range(3):
        assert_nests_equal(env.step([1.0, 0.25]), env.current_time_step())
    first = env.reset()
    assert_nests_equal(first, env.current_time_step())
    assert np.array(first[:3]).tolist() == [[0, 0], [0, 0], [1, 1]]


def test_randomness_depends_only_on_seed_and_index():
    def collect_noise(*args, **kwargs):
        env = graph.make(Walk, *args, **kwargs)
        return collect_time_steps(env, [1.0] * env.batch_size, 4).observation["noise"]

    full_batch_noise = collect_noise(3, seed=5)
    assert len(np.unique(full_batch_noise)) == full_batch_noise.size
    assert_nests_equal(full_batch_noise[1:], collect_noise(2, seed=5, first_index=1))
    assert not np.isin(collect_noise(3, seed=6), full_batch_noise).any()


def test_restored_environment_continues_exactly_in_compiled_loop():
    env, restored = graph.make(Walk, 2, seed=1), graph.make(Walk, 2, seed=2)
    collect_time_steps(env, [1.0, 0.25], 2)
    restored.set_state(env.get_state())

    @tf.function(jit_compile=True)
    def run_compiled_loop():
        for _ in tf.range(7):
            restored.step([1.0, 0.25])

    run_compiled_loop()
    collect_time_steps(env, [1.0, 0.25], 7)
    assert_nests_equal(env.get_state(), restored.get_state())


def test_random_samples_match_distributions_and_are_uncorrelated():
    # Consecutive counters are the hardest input for the mixer.
    random = graph.Random(tf.range(40_000, dtype=tf.int64))
    uniform, normal = random.uniform([2], -1, 3).numpy(), random.normal().numpy()
    integers = random.integers([], 5).numpy()
    np.testing.assert_allclose(np.quantile(uniform, [0, 0.25, 0.5, 1]), [-1, 0, 1, 3], atol=0.03)
    np.testing.assert_allclose(np.quantile(normal, [0.025, 0.5, 0.841]), [-1.96, 0, 1], atol=0.05)
    np.testing.assert_allclose(np.bincount(integers) / 40_000, [0.2] * 5, atol=0.01)
    series = [*uniform.T, np.roll(uniform[:, 0], 1), normal, integers]
    np.testing.assert_allclose(np.corrcoef(series), np.eye(5), atol=0.02)


def test_make_resolves_import_path():
    assert isinstance(graph.make(f"{__name__}:Walk").dynamics, Walk)


@pytest.mark.parametrize(
    ("env", "kwargs", "message"),
    [
        ("Hopper-v5", {}, "no graph version; choose from CartPole-v1"),
        ("CartPole-v1", {"env_kwargs": {"g": 1}}, "unexpected keyword argument 'g'"),
        (Walk(), {"env_kwargs": {"g": 1}}, "pass its class"),
        (lambda: gymnasium.make("CartPole-v1"), {}, "needs a subclass of"),
        (Walk, {"max_episode_steps": 0}, "at least 1, not 0"),
        (Walk, {"num_envs": 0}, "at least 1, not 0"),
    ],
)
def test_invalid_arguments_raise(env, kwargs, message):
    with pytest.raises(UserError, match=message):
        graph.make(env, **kwargs)


@pytest.mark.parametrize(
    ("method", "replacement", "message"),
    [
        ("reset", lambda random: tf.zeros(5), "leading axis of random.batch_size=2"),
        (
            "observe",
            lambda state: state["noise"],
            "Walk: the observation is one array, expected a dict",
        ),
        (
            "observe",
            lambda state: {**state, "noise": state["position"]},
            r"observation field 'noise' has shape \(2,\), expected \(2, 2\)",
        ),
        ("step", lambda state, action, _: (state, action[:, None], False), "`reward` from step"),
    ],
)
def test_dynamics_shape_mismatch_raises(method, replacement, message):
    dynamics = Walk()
    setattr(dynamics, method, replacement)
    with pytest.raises(UserError, match=message):
        graph.make(dynamics, 2).step([0.0, 0.0])


class IntegerCounter(graph.Dynamics):
    def observation_spec(self):
        return tf.TensorSpec((), tf.int32)

    def action_spec(self):
        return tf.TensorSpec((), tf.int32)

    def reset(self, random):
        return tf.zeros([random.batch_size], tf.int32)

    def step(self, state, action, random):
        return state + action, 0.0, False


def test_int32_state_is_not_an_int32_variable_in_xla():
    env = graph.make(IntegerCounter, 2)
    with assert_no_int32_variables_in_xla():
        time_step = tf.function(env.step, jit_compile=True)(tf.constant([3, -4]))
    assert time_step.observation.numpy().tolist() == [3, -4]
    assert env.get_state()["state_0"].dtype == np.int32


def test_checkpoint_stores_int32_state_as_an_int32_variable(tmp_path):
    env = graph.make(IntegerCounter, 2)
    # The variables of releases 1.0.0 and 1.1.0.
    variables = {name: tf.Variable(value) for name, value in env.get_state().items()}
    variables["state_0"].assign([5, -6])
    common.Checkpointer(tmp_path, env=variables).save(0)
    checkpointer = common.Checkpointer(tmp_path, env=env.variables)
    checkpointer.initialize_or_restore()
    assert env.step([1, 1]).observation.numpy().tolist() == [6, -5]
    checkpointer.save(1)
    common.Checkpointer(tmp_path, env=variables).initialize_or_restore()
    assert variables["state_0"].numpy().tolist() == [6, -5]
