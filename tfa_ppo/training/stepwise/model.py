"""The objects that a `StepwiseAgent` builds from its settings, and rebuilds if they change."""

import dataclasses

import tensorflow as tf

from tfa_ppo._core import importing, tracing
from tfa_ppo._core.nests import ValueNest
from tfa_ppo._numpy_inference.host_policy import HostPolicy
from tfa_ppo.agents.ppo import _metrics
from tfa_ppo.distributions import ops
from tfa_ppo.specs.array_spec import ArraySpec
from tfa_ppo.training.components import agent_factory, defaults
from tfa_ppo.training.components.schedules import Schedules
from tfa_ppo.training.config import PPOConfig
from tfa_ppo.trajectories import time_step as ts
from tfa_ppo.trajectories.trajectory import Trajectory


class Model:
    """A `PPOAgent` with its schedules and its host policies.

    Args:
        config: The settings. Unset ones get the defaults for the specs.
        state_spec: The spec of one observation.
        action_spec: The spec of one action.
    """

    def __init__(self, config: PPOConfig, state_spec: ArraySpec, action_spec: ArraySpec) -> None:
        self.config = defaults.resolve(config, state_spec, action_spec)
        self.state_spec, self._schedules = state_spec, Schedules()
        self.agent = agent_factory.build_agent(
            _wrap_actor_class(self.config),
            ts.time_step_spec(state_spec),
            action_spec,
            progress=self._schedules,
        )
        # Rollout lengths vary. Padding the first one too saves a compilation, and gives a loaded
        # agent the same rounding as an uninterrupted one.
        self.agent.always_pad = True
        self.sampling_policy = HostPolicy(self.agent.collect_policy)
        self.greedy_policy = HostPolicy(self.agent.policy)
        signature = [
            tf.TensorSpec([1, None, *spec.shape], spec.dtype) for spec in (state_spec, action_spec)
        ]
        function = tracing.make_tf_function(self._compute_policy_info)
        self._policy_info_fn = function.get_concrete_function(*signature)

    def train(
        self, rows: Trajectory, final_time_step: ts.TimeStep, progress: float
    ) -> dict[str, float]:
        """Runs one PPO update, and returns its metrics.

        Args:
            rows: `[1, T]` rows without `policy_info`, whose actions the current weights selected.
            final_time_step: The time step after the last row.
            progress: The completed fraction of training, for the schedules.
        """
        self._schedules.set(progress)
        self._schedules.set_custom_progress(progress)
        policy_info = self._policy_info_fn(tf.constant(rows.observation), tf.constant(rows.action))
        self.agent.train(rows._replace(policy_info=policy_info), final_time_step=final_time_step)
        metrics = _metrics.convert_to_run_metrics(self.agent.statistics())
        self.refresh_policies()
        return metrics

    def refresh_policies(self) -> None:
        """Copies the agent's current weights to the host policies before their next action."""
        self.sampling_policy.refresh()
        self.greedy_policy.refresh()

    def _compute_policy_info(self, states: tf.Tensor, actions: tf.Tensor) -> ValueNest:
        """Returns the collect policy's `policy_info` for `[1, T]` states and actions."""
        zeros = tf.zeros(tf.shape(states)[1:2])
        time_steps = ts.TimeStep(tf.fill(tf.shape(zeros), ts.StepType.MID), zeros, zeros, states[0])
        step = self.agent.collect_policy.distribution(time_steps)
        info = {**step.info, "log_probability": ops.log_prob(step.action, actions[0], 1)}
        return tf.nest.map_structure(lambda leaf: leaf[None], info)


def _wrap_actor_class[Config: PPOConfig](config: Config) -> Config:
    """Replaces a class in `actor_network` by a factory that passes it both sizes.

    `build_agent` calls the factory after it has set the seed, which so determines the weights.
    """
    actor = config.actor_network
    actor = importing.load_object(actor) if isinstance(actor, str) else actor
    if not isinstance(actor, type):
        return config
    return dataclasses.replace(
        config, actor_network=lambda state_size, action_size: actor(state_size, action_size)
    )
