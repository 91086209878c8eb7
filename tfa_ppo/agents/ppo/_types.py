"""The named tuples that the components of PPO's update exchange."""

from typing import NamedTuple

import tensorflow as tf

from tfa_ppo._core.nests import NestOf, ValueNest
from tfa_ppo.distributions._conditional import Head
from tfa_ppo.trajectories.time_step import TimeStep


class PPOLossInfo(NamedTuple):
    """The terms of the loss, coefficients included, and the fraction of clipped ratios."""

    policy_gradient_loss: tf.Tensor
    value_estimation_loss: tf.Tensor
    l2_regularization_loss: tf.Tensor
    entropy_regularization_loss: tf.Tensor
    kl_penalty_loss: tf.Tensor
    clip_fraction: tf.Tensor


class LossInputs(NamedTuple):
    """The inputs of the loss for each row, computed before the update."""

    time_steps: TimeStep
    actions: ValueNest
    log_probs: tf.Tensor
    returns: tf.Tensor
    advantages: tf.Tensor
    dist_params: ValueNest
    values: tf.Tensor
    weights: tf.Tensor
    state: ValueNest  # The policy's state before the row.


class ForwardPass(NamedTuple):
    """One run of the networks on a minibatch, which the loss terms and the metrics share."""

    time_steps: TimeStep
    state: ValueNest  # The policy's state at the start of each sequence.
    seed: tf.Tensor  # For entropies that must be estimated from a sample.
    distributions: NestOf[Head]
    values: tf.Tensor
    entropies: tf.Tensor
    layer_losses: list[tf.Tensor]  # From activity regularizers and `add_loss`.
    # The actor's output with `training=False`. It is `distributions` unless the two can differ.
    acting_distributions: NestOf[Head]
