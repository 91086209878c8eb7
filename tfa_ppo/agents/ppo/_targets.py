"""Computes the inputs of the loss from a rollout: returns, advantages and log-probabilities."""

import tensorflow as tf

from tfa_ppo._core.nests import ValueNest
from tfa_ppo._optimization import overrides, training_batch
from tfa_ppo.agents.ppo._actor_critic import ActorCritic
from tfa_ppo.agents.ppo._methods import PPOMethods
from tfa_ppo.agents.ppo._types import LossInputs
from tfa_ppo.distributions import ops
from tfa_ppo.trajectories.time_step import StepType, TimeStep

# Keys of `policy_info` that hand-built data may lack.
OPTIONAL_INFO = ("policy_state", "valid")


def estimate_targets(
    agent: PPOMethods, networks: ActorCritic, rollout: training_batch.Rollout
) -> dict[str, tf.Tensor]:
    """Returns the `[B, T]` "value_prediction", "return", "advantage" and "valid" of `rollout`.

    Args:
        agent: Provides `compute_return_and_advantage`, which a subclass may override.
        networks: Computes the values, unless the rows store them and no final time step follows.
        rollout: The collected rows.
    """
    rows, steps = rollout.rows, training_batch.get_time_steps(rollout)
    if "value_prediction" in rows.policy_info and rollout.final is None:
        stored = rows.policy_info["value_prediction"]
        values = tf.concat([stored, stored[:, -1:]], 1)
    else:
        state = networks.get_critic_state(get_initial_state(rows.policy_info))
        values, _ = networks.run_critic(steps.observation, steps.step_type, state, False)
    values = tf.stop_gradient(values)
    valid = training_batch.get_valid_mask(rollout) & training_batch.get_target_mask(
        rows, steps.step_type[:, 1:]
    )
    # `compute_return_and_advantage` identifies an invalid row by a next step type of FIRST.
    is_episode_end = tf.equal(rows.next_step_type, StepType.LAST)
    next_step_type = tf.where(
        valid, tf.where(is_episode_end, StepType.LAST, StepType.MID), StepType.FIRST
    )
    next_observation = tf.nest.map_structure(lambda leaf: leaf[:, 1:], steps.observation)
    next_steps = TimeStep(next_step_type, rows.reward, rows.discount, next_observation)
    returns, advantages = overrides.call(agent.compute_return_and_advantage, next_steps, values)
    return {
        "value_prediction": values[:, :-1],
        "return": tf.where(valid, returns, 0.0),
        "advantage": tf.where(valid, advantages, 0.0),
        "valid": valid,
    }


def build_loss_inputs(
    networks: ActorCritic, rollout: training_batch.Rollout, estimates: dict[str, tf.Tensor]
) -> LossInputs:
    """Returns the inputs of the loss, with unnormalized advantages and weight 0 on invalid rows.

    Args:
        networks: Provides the type of the distributions.
        rollout: The collected rows.
        estimates: The result of `estimate_targets`, or empty if the rows' `policy_info` holds it.
    """
    rows = rollout.rows
    info = {**rows.policy_info, **estimates}
    valid = training_batch.get_valid_mask(rollout) & info.get("valid", True)
    steps = TimeStep(rows.step_type, rows.reward, rows.discount, rows.observation)
    log_probs = info.get("log_probability")
    if log_probs is None:
        # Only the distribution's type is needed, so this forward pass is never executed.
        template = networks.predict(steps, get_initial_state(info), with_values=False).distributions
        log_probs = ops.log_prob(ops.with_parameters(template, info["dist_params"]), rows.action, 2)
    return LossInputs(
        time_steps=steps,
        actions=rows.action,
        log_probs=tf.where(valid, tf.cast(log_probs, tf.float32), 0.0),
        returns=info["return"],
        advantages=info["advantage"],
        dist_params=info.get("dist_params", ()),
        values=info["value_prediction"],
        weights=tf.where(valid, 1.0 if rollout.weights is None else rollout.weights, 0.0),
        state=info.get("policy_state", ()),
    )


def get_initial_state(policy_info: dict[str, ValueNest]) -> ValueNest:
    """Returns the policy state of the first column of `[B, T]` rows, or `()` if none is stored."""
    return tf.nest.map_structure(lambda leaf: leaf[:, 0], policy_info.get("policy_state", ()))
