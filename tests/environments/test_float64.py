"""float64 observations keep their precision until the normalizer has subtracted the mean."""

import gymnasium
import numpy as np
import pytest
import tensorflow as tf
import tree
from gymnasium import spaces

from tests.environments import fake_envs
from tests.environments.test_attributes import MultiAgentCurriculum, open_multi_agent_batch
from tfa_ppo import StepwiseAgent
from tfa_ppo.environments import suite_gym
from tfa_ppo.environments.loading import EnvironmentSource
from tfa_ppo.specs.array_spec import ArraySpec, BoundedArraySpec
from tfa_ppo.training.components import agent_factory, environments
from tfa_ppo.training.components.float64_observations import Float64Normalizer
from tfa_ppo.training.config import PPOConfig
from tfa_ppo.training.export._interface import Interface
from tfa_ppo.trajectories import time_step as ts

START_TIME = 1.7e9
TIMESTAMP_SPACE = spaces.Box(0, np.inf, (1,), np.float64)


class Timestamps(fake_envs.Counter):
    observation_space = spaces.Dict(nested=spaces.Tuple([TIMESTAMP_SPACE]))

    def observe(self):
        return {"nested": (np.array([START_TIME + self.count]),)}


@pytest.mark.parametrize(
    "env",
    [
        Timestamps,
        lambda: suite_gym.wrap_env(Timestamps()),
        lambda: gymnasium.vector.VectorWrapper(gymnasium.vector.SyncVectorEnv([Timestamps])),
    ],
)
def test_batch_preserves_float64_precision(env):
    with EnvironmentSource(env).batched(1) as batch:
        (timestamps,) = tree.flatten(fake_envs.collect_time_steps(batch, 2).observation)
    assert (timestamps.ravel() - START_TIME).tolist() == [0, 1, 2]


def test_multi_agent_batch_preserves_float64_precision():
    class MultiAgentTimestamps(MultiAgentCurriculum):
        def observation_space(self, agent):
            return TIMESTAMP_SPACE

        def reset(self, seed=None, options=None):
            return {"player": [START_TIME + 1]}, super().reset()[1]

    with open_multi_agent_batch(EnvironmentSource(MultiAgentTimestamps)) as batch:
        assert batch.batches["policy"].time_step.observation.item() == START_TIME + 1


@pytest.mark.parametrize(("round_float64", "dtype"), [(False, np.float64), (True, np.float32)])
def test_round_float64_observations_selects_dtype(round_float64, dtype):
    options = {"task": {"round_float64_observations": round_float64}}
    source = environments.create_training_source(PPOConfig(env=Timestamps, _options=options))
    with source.batched(1) as batch:
        assert batch.observation_spec()["nested"][0].dtype == dtype


def test_normalizer_does_not_amplify_rounding_error():
    noise = np.random.default_rng(0).normal(size=4096)
    columns = [START_TIME + noise, np.full(4096, 8.907462370478262), 1 + 2e-16 * noise]
    normalizer = Float64Normalizer(tf.TensorSpec([3], tf.float64), variance_epsilon=None)
    normalizer.update(observations := np.stack(columns, 1))
    actual = normalizer.normalize(observations).numpy()
    np.testing.assert_allclose(actual[:, 0], (noise - noise.mean()) / noise.std(), atol=1e-5)
    np.testing.assert_allclose(actual[:, 1:], 0, atol=1e-12)


def test_export_takes_float32_except_for_fields_that_need_float64():
    spec = dict.fromkeys(["position", "time"], ArraySpec((1,), np.float64))
    agent = agent_factory.build_agent(
        PPOConfig(hidden_sizes=(4,)), ts.time_step_spec(spec), BoundedArraySpec((), np.int64, 0, 1)
    )
    values = np.linspace(0, 7, 8)[:, None]
    observations = {"position": values, "time": START_TIME + values}
    agent._observation_normalizer.update(observations)
    interface = Interface(agent)
    dtypes = {spec.name: spec.dtype for spec in interface.get_input_specs()}
    assert dtypes == {"position": tf.float32, "time": tf.float64}
    inputs = {name: tf.constant(value, dtypes[name]) for name, value in observations.items()}
    actual = interface.distribution(inputs).action.logits_parameter()
    expected = agent.sampling_policy.distribution(ts.restart(observations, 8)).action
    np.testing.assert_allclose(actual, expected.logits_parameter(), atol=1e-6)


def test_stepwise_agent_preserves_precision_of_large_states(tmp_path):
    agent, loaded_agent = (StepwiseAgent(1, 2, hidden_sizes=(4,)) for _ in range(2))
    for offset in range(3):
        agent.store_transition([START_TIME + offset], 0, 0.0, False)
    agent.save(tmp_path / "agent")
    loaded_agent.load(tmp_path / "agent")
    timestamps = loaded_agent._transitions.buffer.gather_all().observation
    assert (timestamps.ravel() - START_TIME).tolist() == [0, 1, 2]
