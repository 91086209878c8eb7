"""Compares and combines environments and wrappers with those of TF-Agents."""

import numpy as np
import pytest
import tree
from tf_agents.environments import py_environment
from tf_agents.environments import wrappers as reference_wrappers
from tf_agents.specs import array_spec
from tf_agents.trajectories import time_step as ts

from tests.environments import fake_envs
from tfa_ppo.environments import suite_gym, wrappers
from tfa_ppo.environments.batched_py_environment import BatchedPyEnvironment
from tfa_ppo.environments.loading import EnvironmentSource


class ReferenceEnv(py_environment.PyEnvironment):
    def __init__(self):
        super().__init__(handle_auto_reset=True)
        self.count = 0

    def observation_spec(self):
        return {
            "b": array_spec.ArraySpec((), np.int32),
            "a": array_spec.BoundedArraySpec((1, 2), np.int32, 0, 9),
        }

    def action_spec(self):
        return array_spec.BoundedArraySpec((), np.int32, 0, 2)

    observe = fake_envs.PyCounter.observe

    def _reset(self):
        self.count = 1
        return ts.restart(self.observe())

    def _step(self, action):
        self.count += 1
        if self.count == 4:
            return ts.termination(self.observe(), 1.0)
        return ts.transition(self.observe(), float(action), 0.5)

    def get_state(self):
        return self.count

    def set_state(self, state):
        self.count = state


@pytest.mark.parametrize(
    ("name", "args"),
    [
        ("TimeLimit", (2,)),
        ("TimeLimit", (3,)),
        ("ActionRepeat", (2,)),
        ("ActionClipWrapper", ()),
        ("HistoryWrapper", ()),
        ("HistoryWrapper", (2, True, True)),
        ("FlattenObservationsWrapper", ()),
        ("FlattenObservationsWrapper", (["a"],)),
    ],
)
def test_wrappers_match_reference(name, args):
    actual, reference = (
        getattr(module, name)(ReferenceEnv(), *args) for module in (wrappers, reference_wrappers)
    )
    assert tree.flatten(actual.observation_spec()) == tree.flatten(reference.observation_spec())
    for actual_leaf, reference_leaf in zip(
        *(tree.flatten(fake_envs.collect_time_steps(e, 9, 5)) for e in (actual, reference)),
        strict=True,
    ):
        np.testing.assert_array_equal(actual_leaf, reference_leaf, strict=True)


def test_batched_environment_accepts_reference_environments():
    with BatchedPyEnvironment([ReferenceEnv(), ReferenceEnv()]) as env:
        assert isinstance(env.reset(), ts.TimeStep)
        assert fake_envs.collect_time_steps(env, 4).observation["b"][:, 1].tolist() == [
            1,
            2,
            3,
            4,
            1,
        ]


def test_resume_restores_step_count_of_reference_time_limit():
    source = EnvironmentSource(lambda: reference_wrappers.TimeLimit(ReferenceEnv(), 2))
    with source.batched(2) as first, source.batched(2) as second:
        fake_envs.collect_time_steps(first, 4)
        assert second.set_state(first.get_state()) is None
        assert second.step(np.zeros(2, np.int32)).step_type.tolist() == [2, 2]


def test_reference_wrapper_accepts_environment():
    env = reference_wrappers.TimeLimit(suite_gym.load("CartPole-v1"), 2)
    assert isinstance(env.wrapped_env(), py_environment.PyEnvironment)
    assert fake_envs.collect_time_steps(env, 3).step_type.tolist() == [0, 1, 2, 0]
