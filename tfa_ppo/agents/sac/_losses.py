"""Soft actor-critic's formulas, as pure functions (Haarnoja et al., 2018, arXiv:1812.05905).

`[...]` is `[B]`, or `[B, T]` with recurrent networks. Each loss is `[...]`: one per step.
"""

import math
from typing import Protocol

import numpy as np
import tensorflow as tf
from tensorflow_probability.python.distributions import Distribution

from tfa_ppo._core.nests import NestOf, ValueNest
from tfa_ppo._core.reductions import sum_per_row
from tfa_ppo.distributions import ops
from tfa_ppo.distributions.utils import SquashToSpecNormal, tanh_squash_to_spec
from tfa_ppo.typing import types
from tfa_ppo.utils import common


def compute_soft_targets(
    rewards: tf.Tensor,
    discounts: tf.Tensor,
    next_values: tf.Tensor,
    next_log_probs: tf.Tensor,
    log_alpha: tf.Tensor,
) -> tf.Tensor:
    """`y = r + d * (min Q'(s', a') - alpha * log pi(a'|s'))`, with no gradient (equations 3, 5).

    `discounts` include gamma. They are 0 where the episode terminated, and not at a time limit.
    """
    soft_values = next_values - tf.exp(log_alpha) * next_log_probs
    return tf.stop_gradient(rewards + discounts * soft_values)


def compute_actor_loss(values: tf.Tensor, log_probs: tf.Tensor, log_alpha: tf.Tensor) -> tf.Tensor:
    """`alpha * log pi(a|s) - min Q(s, a)`, for a reparameterized sample `a` (equation 9)."""
    return tf.exp(log_alpha) * log_probs - values


def compute_entropy_surplus(log_probs: tf.Tensor, target_entropy: float | tf.Tensor) -> tf.Tensor:
    """`-log pi(a|s) - target`, with no gradient. Alpha's loss is alpha times it (equation 18)."""
    return tf.stop_gradient(-log_probs - target_entropy)


class _Sampler(Protocol):
    def sample(self) -> tf.Tensor: ...
    def log_prob(self, action: tf.Tensor, /) -> tf.Tensor: ...


def sample_actions(
    distributions: NestOf[types.Distribution], seed: tf.Tensor, outer_rank: int
) -> tuple[ValueNest, tf.Tensor]:
    """Returns reparameterized samples of a nest of distributions, and their log-probability.

    Args:
        distributions: A nest of distributions with `outer_rank` batch dimensions.
        seed: An int32[2] seed.
        outer_rank: The rank of the log-probability.
    """
    heads = tf.nest.flatten(distributions)
    seeds = tf.unstack(tf.random.split(seed, len(heads))) if len(heads) > 1 else [seed]
    actions, terms = zip(
        *(
            _sample_head(head, head_seed, outer_rank)
            for head, head_seed in zip(heads, seeds, strict=True)
        ),
        strict=True,
    )
    return tf.nest.pack_sequence_as(distributions, actions), sum_per_row(terms, outer_rank)


def _sample_head(
    head: Distribution | _Sampler, seed: tf.Tensor, outer_rank: int
) -> tuple[tf.Tensor, tf.Tensor]:
    """Returns a sample of `head` and its log-probability, including any tanh correction."""
    if not isinstance(head, Distribution):  # A user's class, which may not accept a seed.
        action = head.sample()
        return action, head.log_prob(action)
    if not isinstance(head, SquashToSpecNormal):
        action = ops.sample(head, seed)
        return action, ops.log_prob(head, action, outer_rank)
    # Equation 21, from the sample before tanh, which cannot be inverted accurately near a bound.
    x, log_prob = _sample_head(head.input_distribution, seed, outer_rank)
    spec = head.parameters["spec"]
    half_range = common.spec_means_and_magnitudes(spec)[1]
    half_range = np.where(half_range > 0, half_range, 1).astype(x.dtype.as_numpy_dtype)
    log_jacobian = 2 * (math.log(2) - x - tf.nn.softplus(-2 * x)) + np.log(half_range)
    return tanh_squash_to_spec(x, spec), log_prob - sum_per_row([log_jacobian], outer_rank)
