"""The private parts of a `PPOAgent` that `PPOLearner` uses."""

import tensorflow as tf

from tfa_ppo._core import tracing
from tfa_ppo._optimization.overrides import call
from tfa_ppo.agents.ppo.ppo_agent import PPOAgent
from tfa_ppo.trajectories.time_step import StepType
from tfa_ppo.trajectories.trajectory import Trajectory


class LearnerView:
    """Exposes an agent's settings, and updates its normalizers from `[B, T]` rows.

    Boundary rows are excluded, as they are when `train` updates the normalizers.
    """

    def __init__(self, agent: PPOAgent) -> None:
        self._agent = agent
        self._extra_inputs = agent._extra_inputs
        self.settings = agent._settings
        # Programs often replace `train` by `common.function(agent.train)`, which changes nothing.
        train = getattr(agent.train, "python_function", agent.train)
        is_builtin_train = getattr(train, "__func__", None) is PPOAgent.train
        # Whether `train` and `_train` are this library's, and not a subclass's overrides.
        self.has_builtin_train = is_builtin_train and tracing.is_library_code(agent._train)
        self.is_recurrent = bool(
            tf.nest.flatten((agent._actor_net.state_spec, agent._value_net.state_spec))
        )

    def update_reward_normalizer(self, rows: Trajectory) -> None:
        is_first = tf.equal(rows.step_type, StepType.FIRST)
        with self._extra_inputs.set_temporarily(
            valid_mask=_get_valid_mask(rows), is_first=is_first
        ):
            call(self._agent.update_reward_normalizer, rows.reward)

    def update_observation_normalizer(self, rows: Trajectory) -> None:
        with self._extra_inputs.set_temporarily(valid_mask=_get_valid_mask(rows)):
            call(self._agent.update_observation_normalizer, rows.observation)


def _get_valid_mask(rows: Trajectory) -> tf.Tensor:
    """Returns a mask that is false for the boundary rows of `rows`."""
    return tf.not_equal(rows.step_type, StepType.LAST)
