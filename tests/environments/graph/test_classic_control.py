import gymnasium
import numpy as np
import pytest
import tensorflow as tf

from tfa_ppo._env_runtime import gym_spaces
from tfa_ppo.environments import graph
from tfa_ppo.specs import tensor_spec
from tfa_ppo.trajectories.time_step import StepType

TASKS = ["CartPole-v1", "Pendulum-v1", "Acrobot-v1"]


def choose_action(task, reference_env, step):
    """Samples an action; for Acrobot, first applies torque until it reaches the goal height."""
    if task == "Acrobot-v1" and step < 400:
        return 2 * int(reference_env.unwrapped.state[3] > 0)
    return reference_env.action_space.sample() * (2 if task == "Pendulum-v1" else 1)


@pytest.mark.parametrize("task", TASKS)
def test_each_step_matches_gymnasium_from_same_state(task):
    env = graph.make(task)
    reference_env = gymnasium.make(env.dynamics.gymnasium_id)
    reference_env.reset(seed=0)
    reference_env.action_space.seed(0)
    compiled_step = tf.function(env.step, jit_compile=True)
    end_reasons = set()
    for step in range(1100):
        # The tasks are chaotic, so the states are synchronized to stop rounding errors
        # accumulating.
        reference_env.unwrapped.state = env.variables["state_0"].numpy()[0].astype(np.float64)
        action = choose_action(task, reference_env, step)
        observation, reward, terminated, truncated, _ = reference_env.step(action)
        actual = tf.nest.map_structure(lambda x: x.numpy()[0], compiled_step(np.array([action])))
        np.testing.assert_allclose(actual.observation, observation, rtol=1e-4, atol=1e-4)
        assert actual.reward == pytest.approx(reward, abs=1e-4)
        assert actual.discount == (not terminated)
        assert (actual.step_type == StepType.LAST) == (terminated or truncated)
        if terminated or truncated:
            end_reasons.add("terminated" if terminated else "truncated")
            reference_env.reset()
            assert compiled_step(np.array([action])).step_type == StepType.FIRST
    expected = [{"terminated"}, {"truncated"}, {"terminated", "truncated"}]
    assert end_reasons == expected[TASKS.index(task)]


@pytest.mark.parametrize("task", TASKS)
def test_specs_time_limit_and_initial_states_match_gymnasium(task):
    env, reference_env = graph.make(task, 2000), gymnasium.make(task)
    assert env.dynamics.max_episode_steps == reference_env.spec.max_episode_steps
    for spec, space in [
        (env.observation_spec(), reference_env.observation_space),
        (env.action_spec(), reference_env.action_space),
    ]:
        assert tensor_spec.to_array_spec(spec) == gym_spaces.convert_space_to_spec(space)

    reference_env.reset(seed=0)
    reference = np.array([reference_env.reset()[0] for _ in range(2000)])
    actual = env.reset().observation.numpy()
    quantiles = [0, 0.25, 0.5, 0.75, 1]
    quantile_errors = np.quantile(actual, quantiles, axis=0) - np.quantile(
        reference, quantiles, axis=0
    )
    assert np.all(np.abs(quantile_errors) < 0.1 * np.ptp(reference, axis=0))


def test_cartpole_terminates_at_both_position_limits():
    state = tf.constant([[2.39, 1, 0, 0], [-2.39, -1, 0, 0], [2.39, -1, 0, 0]])
    _, _, terminated = graph.load("CartPole-v1").step(state, tf.zeros(3, tf.int64), None)
    assert terminated.numpy().tolist() == [True, True, False]


def test_pendulum_accepts_gravity_argument():
    env, reference_env = (
        graph.make("Pendulum-v1", env_kwargs={"g": 3.0}),
        gymnasium.make("Pendulum-v1", g=3),
    )
    reference_env.reset(seed=0)
    reference_env.unwrapped.state = env.variables["state_0"].numpy()[0]
    expected = reference_env.step([0.5])[0]
    np.testing.assert_allclose(env.step([[0.5]]).observation[0], expected, atol=1e-5)
