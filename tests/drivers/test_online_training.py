"""Tests that an observer that trains during a run sees current data and affects the policy."""

import numpy as np
import pytest

from tests.drivers import fakes
from tfa_ppo.drivers.dynamic_step_driver import DynamicStepDriver
from tfa_ppo.drivers.py_driver import PyDriver
from tfa_ppo.drivers.rollout_driver import RolloutDriver
from tfa_ppo.drivers.tf_driver import TFDriver
from tfa_ppo.environments import TFPyEnvironment
from tfa_ppo.policies import PyTFEagerPolicy
from tfa_ppo.replay_buffers import PyUniformReplayBuffer
from tfa_ppo.specs import tensor_spec

STEP_COUNT = 5


def create_driver(driver_type, policy, observers, transition_observers=()):
    env = fakes.create_batch([fakes.CounterEnv(length=100)])
    if driver_type is RolloutDriver:
        return RolloutDriver(env, policy, observers, STEP_COUNT)
    if driver_type is PyDriver:
        policy = PyTFEagerPolicy(policy, use_tf_function=True)
        return PyDriver(env, policy, observers, transition_observers, max_steps=STEP_COUNT)
    env = TFPyEnvironment(env)
    return driver_type(env, policy, observers, transition_observers, STEP_COUNT)


CASES = [
    *(
        (driver_type, False)
        for driver_type in (PyDriver, RolloutDriver, TFDriver, DynamicStepDriver)
    ),
    *((driver_type, True) for driver_type in (PyDriver, TFDriver)),
]


@pytest.mark.parametrize(("driver_type", "observes_transitions"), CASES)
def test_next_action_uses_weights_that_observer_assigned(driver_type, observes_transitions):
    policy, rows = fakes.GaussianPolicy(), []

    def update_weights(_):
        policy.mean.assign_add(1)

    observers = ([rows.append, update_weights], [])
    if observes_transitions:
        observers = ([rows.append], [update_weights])
    driver = create_driver(driver_type, policy, *observers)
    driver.run(driver.env.reset())
    noise = np.ravel([row.action for row in rows]) - np.arange(STEP_COUNT)
    assert np.abs(noise).max() < 0.05
    assert len(np.unique(noise.round(5))) == STEP_COUNT


@pytest.mark.parametrize("driver_type", [PyDriver, RolloutDriver, TFDriver])
def test_observer_finds_current_row_in_buffer(driver_type):
    policy, sizes = fakes.GaussianPolicy(), []
    buffer = PyUniformReplayBuffer(tensor_spec.to_array_spec(policy.collect_data_spec), 10)
    observers = [buffer.add_batch, lambda _: sizes.append(int(buffer.num_frames()))]
    driver = create_driver(driver_type, policy, observers)
    driver.run(driver.env.reset())
    assert sizes == [1, 2, 3, 4, 5]
