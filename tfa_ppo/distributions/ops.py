"""What PPO computes from a nest of action distributions.

`outer_rank` counts the leading batch and time dimensions. Log-probabilities, entropies and
divergences have those dimensions only: they are summed over the heads and over each head's
elements. Categoricals and diagonal Gaussians use this package's faster formulas; any other TFP
distribution uses its own methods.

A head may be conditional: it depends on the choice of an entity action, or of the action that its
mask depends on. Pass the whole nest of heads; the results are those of the joint distribution.
"""

from collections.abc import Callable, Sequence
from types import ModuleType

import numpy as np
import tensorflow as tf
import tensorflow_probability as tfp
from tensorflow_probability.python.distributions import Categorical, Distribution

from tfa_ppo._core.nests import Nest, ValueNest
from tfa_ppo._core.reductions import sum_per_row
from tfa_ppo.distributions import _categorical, _conditional, _gaussian
from tfa_ppo.distributions._conditional import Head
from tfa_ppo.distributions._parameters import describe as describe
from tfa_ppo.distributions._parameters import parameters as parameters
from tfa_ppo.distributions._parameters import with_parameters as with_parameters
from tfa_ppo.errors import UserError

__all__ = ["condition", "entropy", "kl", "log_prob", "mode", "sample"]

type Seed = tf.Tensor | np.ndarray | Sequence[int]  # Two integers.

_HEAD_SEED_STRIDE = 0x9E3779B9  # Odd and large, so that head seeds do not collide with counters.


def condition(distributions: Nest, actions: ValueNest) -> Nest:
    """Returns a TFP distribution for each head, given the earlier choices in `actions`.

    A head that depends on no other is returned unchanged.

    Args:
        distributions: A nest of distributions.
        actions: A nest with the same structure.
    """
    heads, selected = _flatten_heads(distributions), tf.nest.flatten(distributions)
    for index in range(len(heads)):
        if _conditional.find_ancestors(heads, index):
            selected[index] = _conditional.select_parameters(heads, index, tf.nest.flatten(actions))
    return tf.nest.pack_sequence_as(distributions, selected)


def log_prob(distributions: Nest, actions: ValueNest, outer_rank: int) -> tf.Tensor:
    """Returns the log-probability of `actions`, summed over heads and elements.

    Args:
        distributions: A nest of distributions.
        actions: A nest with the same structure.
        outer_rank: The number of leading batch and time dimensions, which the result keeps.
    """
    heads: list[Distribution] = _flatten_heads(condition(distributions, actions))
    terms = []
    for head, action in zip(heads, tf.nest.flatten(actions), strict=True):
        family = _get_family(head)
        terms.append(family.log_prob(head, action) if family else head.log_prob(action))
    return sum_per_row(terms, outer_rank)


def entropy(distributions: Nest, outer_rank: int, seed: Seed | None = None) -> tf.Tensor:
    """Returns the entropy, summed over heads and elements.

    Args:
        distributions: A nest of distributions.
        outer_rank: The number of leading batch and time dimensions, which the result keeps.
        seed: Two integers. Required for a head with no closed form, whose entropy is estimated from
            one sample.
    """
    return sum_per_row(compute_element_entropies(distributions, seed), outer_rank)


def compute_element_entropies(distributions: Nest, seed: Seed | None = None) -> list[tf.Tensor]:
    """Returns, for each head, the entropy terms that `entropy` sums."""
    heads, terms = _flatten_heads(distributions), []
    for index, head in enumerate(map(_conditional.get_distribution, heads)):
        family = _get_family(head)
        try:
            term = family.entropy(head) if family else head.entropy()
        except NotImplementedError:
            term = _estimate_entropy(head, _derive_head_seed(seed, index))
        terms.append(_conditional.compute_expectation(heads, index, term))
    return terms


def get_stddevs(distributions: Nest) -> list[tf.Tensor | None]:
    """Returns each head's standard deviations in the shape of a sample; None if not Gaussian."""
    heads = _flatten_heads(distributions)

    def get_stddev(index: int, head: Distribution) -> tf.Tensor:
        loc, scale = _gaussian.get_loc_and_scale(head)
        return _conditional.compute_expectation(heads, index, scale + tf.zeros_like(loc))

    return [
        get_stddev(index, head) if _get_family(head) is _gaussian else None
        for index, head in enumerate(map(_conditional.get_distribution, heads))
    ]


def kl(old: Nest, new: Nest, outer_rank: int) -> tf.Tensor:
    """Returns KL(old || new), summed over heads and elements.

    Args:
        old: A nest of distributions.
        new: A nest with the same structure.
        outer_rank: The number of leading batch and time dimensions, which the result keeps.
    """
    old_heads, terms = _flatten_heads(old), []
    for index, pair in enumerate(zip(old_heads, _flatten_heads(new), strict=True)):
        old_parents, new_parents = map(_conditional.get_parents, pair)
        if old_parents != new_parents:
            raise UserError(
                f"Head {index} depends on the heads {old_parents} in old, and {new_parents} in "
                "new; the KL divergence needs the same entity actions and mask shapes in both."
            )
        p, q = map(_conditional.get_distribution, pair)
        family = _get_family(p) if _get_family(p) is _get_family(q) else None
        try:
            term = family.kl(p, q) if family else p.kl_divergence(q)
        except NotImplementedError:
            raise UserError(
                f"{type(p).__name__} has no closed-form KL divergence; turn the KL penalty off "
                "(use PPOClipAgent) or return another distribution."
            ) from None
        terms.append(_conditional.compute_expectation(old_heads, index, term))
    return sum_per_row(terms, outer_rank)


def sample(distributions: Nest, seed: Seed) -> Nest:
    """Samples a nest of actions. The same `seed` (int32 `[2]`) gives the same sample."""
    return _choose_actions(
        distributions, lambda index, head: _sample_head(head, _derive_head_seed(seed, index))
    )


def sample_with_correlated_noise(
    distributions: Nest, seed: Seed, last_noise: Sequence[tf.Tensor], correlation: tf.Tensor
) -> tuple[Nest, tuple[tf.Tensor, ...]]:
    """Samples actions whose Gaussian noise is correlated with that of the previous step.

    The noise is `correlation * last_noise + sqrt(1 - correlation^2) * new_noise`, which stays
    standard normal.

    Args:
        distributions: Those of continuous actions must be diagonal Gaussians.
        seed: int32 `[2]`.
        last_noise: One tensor for each continuous action.
        correlation: One number for each row.

    Returns:
        The nest of actions, and the `last_noise` of the next step.
    """
    heads = _flatten_heads(distributions)
    float_indices = [index for index, head in enumerate(heads) if head.dtype.is_floating]
    noises: dict[int, tf.Tensor] = {}

    def sample_head(index: int, head: Distribution) -> tf.Tensor:
        head_seed = _derive_head_seed(seed, index)
        if not head.dtype.is_floating:
            return _sample_head(head, head_seed)
        if not _gaussian.is_diagonal(head):
            raise UserError(
                f"noise_correlation needs Gaussian actions, and the actor gives a "
                f"{type(head).__name__}; leave it out, or return a Normal."
            )
        loc, scale = _gaussian.get_loc_and_scale(head)
        broadcast_correlation = correlation[
            (..., *[None] * (loc.shape.rank - correlation.shape.rank))
        ]
        new_noise = tf.random.stateless_normal(tf.shape(loc), head_seed)
        noises[index] = (
            broadcast_correlation * last_noise[float_indices.index(index)]
            + tf.sqrt(1 - tf.square(broadcast_correlation)) * new_noise
        )
        return loc + scale * tf.cast(noises[index], loc.dtype)

    actions = _choose_actions(distributions, sample_head)
    return actions, tuple(noises[index] for index in float_indices)


def mode(distributions: Nest) -> Nest:
    """Returns the greedy actions: each head's mode, given the modes of the heads it depends on.

    A squashed distribution gives the image of its base's mode.
    """
    return _choose_actions(distributions, lambda _, head: _get_head_mode(head))


def _choose_actions(distributions: Nest, choose: Callable[[int, Distribution], tf.Tensor]) -> Nest:
    """Returns the nest of `choose(index, head)`, with each head given its parents' results."""
    heads = _flatten_heads(distributions)
    actions: dict[int, tf.Tensor] = {}
    for index in _conditional.sort_parents_first(heads):
        actions[index] = choose(index, _conditional.select_parameters(heads, index, actions))
    return tf.nest.pack_sequence_as(distributions, [actions[i] for i in range(len(heads))])


def _flatten_heads(distributions: Nest) -> list[Head]:
    """Returns the flat heads without `Independent` wrappers, since all elements are summed."""
    heads = []
    for head in tf.nest.flatten(distributions):
        while isinstance(head, tfp.distributions.Independent):
            head = head.distribution
        heads.append(head)
    return heads


def _get_family(head: Distribution) -> ModuleType | None:
    """Returns the module with the fast formulas for `head`, or None."""
    if isinstance(head, Categorical):
        return _categorical
    return _gaussian if _gaussian.is_diagonal(head) else None


def _sample_head(head: Distribution, seed: tf.Tensor) -> tf.Tensor:
    family = _get_family(head)
    return family.sample(head, seed) if family else head.sample(seed=seed)


def _derive_head_seed(seed: Seed | None, index: int) -> tf.Tensor:
    """Returns `seed` offset for the head `index`; raises `UserError` if `seed` is None."""
    if seed is None:
        raise UserError("This distribution has to be sampled; pass a seed of two integers.")
    seed = tf.cast(seed, tf.int32)
    offset = np.array([index * _HEAD_SEED_STRIDE, 0]).astype(np.int32)
    return seed + offset if index else seed


def _estimate_entropy(head: Distribution, seed: tf.Tensor) -> tf.Tensor:
    """Returns a differentiable estimate of the entropy of `head` from one sample with `seed`."""
    if hasattr(head, "sampled_entropy"):
        return head.sampled_entropy(seed)
    sampled_action = head.sample(seed=seed)
    negative_log_prob = -head.log_prob(sampled_action)
    if head.reparameterization_type == tfp.distributions.FULLY_REPARAMETERIZED:
        return negative_log_prob
    # No gradient flows through such a sample, so add the score-function term, whose value is zero.
    detached = tf.stop_gradient(negative_log_prob)
    return detached - detached * (negative_log_prob - detached)


def _get_head_mode(head: Distribution) -> tf.Tensor:
    """Returns the mode of `head`; if it has none, its base's transformed mode, or its mean."""
    family = _get_family(head)
    if family:
        return family.mode(head)
    try:
        return head.mode()
    except NotImplementedError:
        if isinstance(head, tfp.distributions.TransformedDistribution):
            return head.bijector.forward(mode(head.distribution))
        return head.mean()
