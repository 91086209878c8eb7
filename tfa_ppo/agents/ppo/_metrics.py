"""The metrics of an update, and the names under which a run records them.

To add a metric, add an entry to `compute_minibatch_metrics` or `compute_rollout_metrics`, and its
name to `_OTHER_BUILTIN`. It then appears in `agent.statistics()`, the summaries, `metrics.jsonl`
and TensorBoard.
"""

from collections.abc import Mapping

import numpy as np
import tensorflow as tf
import tree

from tfa_ppo._core.nests import Nest, ReplicaSum, ValueNest
from tfa_ppo._core.reductions import sum_per_row
from tfa_ppo._optimization.gradient_step import Metrics
from tfa_ppo._optimization.optimizers import Optimizer
from tfa_ppo._optimization.training_batch import compute_masked_mean
from tfa_ppo.agents.ppo import _advantages
from tfa_ppo.agents.ppo._settings import Settings, get_current_value
from tfa_ppo.agents.ppo._types import ForwardPass, LossInputs, PPOLossInfo
from tfa_ppo.distributions import ops

# `statistics()` always has these; they are 0 before the first update.
ALWAYS_REPORTED = (
    "loss",
    *PPOLossInfo._fields,
    "entropy",
    "approx_kl",
    "gradient_norm",
    "explained_variance",
    "gradient_steps",
)
_SCHEDULED = ("learning_rate", "epsilon_clip", "entropy_coef")
# These may have a suffix for each head.
_OTHER_BUILTIN = (*_SCHEDULED, "rewarded_fraction", "action_std", "entropy")
_MAX_HEADS = 16  # With more heads, none is reported individually.
# `metrics.jsonl` shortens two names, and omits the terms that the command rarely uses.
_RECORDED_AS = {"policy_gradient_loss": "policy_loss", "value_estimation_loss": "value_loss"}
_NOT_RECORDED = ("l2_regularization_loss", "entropy_regularization_loss", "kl_penalty_loss")


def compute_minibatch_metrics(
    batch: LossInputs, forward: ForwardPass, log_ratios: tf.Tensor
) -> Metrics:
    """Returns means over a minibatch's rows, which the update averages over its last epoch."""
    valid_mask = tf.not_equal(batch.weights, 0)
    return {
        "entropy": compute_masked_mean(forward.entropies, valid_mask),
        # An estimate of KL(old || new) that is never negative.
        "approx_kl": compute_masked_mean(tf.exp(log_ratios) - 1 - log_ratios, valid_mask),
        **_compute_head_metrics(batch.actions, forward, valid_mask),
    }


def compute_rollout_metrics(
    batch: LossInputs, rewards: tf.Tensor, valid_mask: tf.Tensor, total: ReplicaSum
) -> Metrics:
    """Returns the metrics that are computed once, before the first optimizer step.

    Args:
        batch: The `[B, T]` inputs of the loss.
        rewards: The `[B, T]` rewards.
        valid_mask: `[B, T]`, false for boundary and padding rows.
        total: Sums a nest of tensors over the workers.
    """
    explained = compute_explained_variance(batch.returns, batch.values, batch.weights, total)
    masks = tf.cast(tf.stack([valid_mask & tf.not_equal(rewards, 0), valid_mask]), tf.float32)
    counts = total(tf.reduce_sum(masks, [1, 2]))
    return {
        "explained_variance": explained,
        "rewarded_fraction": counts[0] / tf.maximum(counts[1], 1.0),
    }


def compute_explained_variance(
    returns: tf.Tensor, values: tf.Tensor, weights: tf.Tensor, total: ReplicaSum
) -> tf.Tensor:
    """Returns `1 - var(returns - values) / var(returns)` over the `[B, T]` rows with weight."""
    series = tf.stack([returns, returns - values])
    _, _, variances = _advantages.compute_moments(series=series, weights=weights, total=total)
    return tf.where(variances[0] > 0, 1 - variances[1] / variances[0], 0.0)


def get_scheduled_values(settings: Settings, optimizer: Optimizer) -> Metrics:
    """Returns the current learning rate, clip range and entropy coefficient, where defined."""
    values = (
        optimizer.get_learning_rate(),
        settings.get_clip_range(),
        get_current_value(settings.entropy_regularization),
    )
    return {name: v for name, v in zip(_SCHEDULED, values, strict=True) if v is not None}


def is_builtin_metric(name: str) -> bool:
    """Returns whether `PPOAgent` itself may report the metric `name`, as opposed to a subclass."""
    return name in ALWAYS_REPORTED or name.partition("/")[0] in _OTHER_BUILTIN


def get_metric_names(extra: Nest) -> Nest:
    """Returns `LossInfo.extra` with each tensor replaced by its metric name.

    `extra` is a `PPOLossInfo`, unless a subclass's `get_loss` returns another nest.
    """

    def get_name(path: tuple[str | int, ...], leaf: tf.Tensor | None) -> str | None:
        if leaf is None:
            return None
        if path and path[-1] in PPOLossInfo._fields:
            return str(path[-1])
        joined = "/".join(map(str, path))
        return joined if joined and not is_builtin_metric(joined) else f"extra/{joined}".rstrip("/")

    return tree.map_structure_with_path(get_name, extra)


def convert_to_run_metrics(statistics: Mapping[str, float]) -> dict[str, float]:
    """Returns `agent.statistics()` under the names that `metrics.jsonl` uses."""
    record = {_RECORDED_AS.get(k, k): v for k, v in statistics.items() if k not in _NOT_RECORDED}
    record["gradient_steps"] = int(record["gradient_steps"])
    # These are float32 settings: 0.2 must be recorded as 0.2, and not as 0.20000000298.
    return record | {
        name: float(str(np.float32(record[name]))) for name in _SCHEDULED if name in record
    }


def _compute_head_metrics(
    actions: ValueNest, forward: ForwardPass, valid_mask: tf.Tensor
) -> Metrics:
    """Returns the Gaussians' mean standard deviation, and per-head metrics if there are several.

    A head is a field of the action, or one element of a discrete field.
    """
    rank, metrics = len(valid_mask.shape), {}
    fields = [("/".join(map(str, path)), leaf) for path, leaf in tree.flatten_with_path(actions)]

    def compute_mean(terms: list[tf.Tensor]) -> tf.Tensor:
        return compute_masked_mean(sum_per_row(terms, rank), valid_mask)

    def count_elements(term: tf.Tensor) -> int:
        return term.shape[rank:].num_elements() or 1

    field_deviations = zip(fields, ops.get_stddevs(forward.distributions), strict=True)
    deviations = {
        name: deviation for (name, _), deviation in field_deviations if deviation is not None
    }
    if deviations:
        terms = list(deviations.values())
        metrics["action_std"] = compute_mean(terms) / sum(map(count_elements, terms))
    if 1 < len(deviations) <= _MAX_HEADS:
        metrics |= {
            f"action_std/{k}": compute_mean([deviation]) / count_elements(deviation)
            for k, deviation in deviations.items()
        }

    if len(fields) == 1 and (fields[0][1].dtype.is_floating or count_elements(fields[0][1]) == 1):
        return metrics
    entropies = ops.compute_element_entropies(forward.distributions, forward.seed)
    by_field = {name: term for (name, _), term in zip(fields, entropies, strict=True)}
    by_element = {}
    for (name, action), term in zip(fields, entropies, strict=True):
        if action.dtype.is_floating or not 1 < count_elements(term) <= _MAX_HEADS:
            by_element[name] = term
        else:
            flat = tf.reshape(term, tf.concat([tf.shape(valid_mask), [count_elements(term)]], 0))
            by_element |= {
                f"{name}/{i}".lstrip("/"): flat[..., i] for i in range(count_elements(term))
            }
    heads = by_element if len(by_element) <= _MAX_HEADS else by_field
    if 1 < len(heads) <= _MAX_HEADS:
        metrics |= {f"entropy/{name}": compute_mean([term]) for name, term in heads.items()}
    return metrics
