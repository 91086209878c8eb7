"""PPO's normalizers: of observations by their moments, and of rewards by those of returns."""

from collections.abc import Callable, Sequence

import numpy as np
import tensorflow as tf
import tree

from tfa_ppo._core import spec_checks, tracing
from tfa_ppo._core.entities import EntityField
from tfa_ppo._core.nests import ReplicaSum, ValueNest
from tfa_ppo._core.spec_checks import SpecNest
from tfa_ppo.agents.ppo._settings import is_enabled
from tfa_ppo.typing.types import Splitter
from tfa_ppo.utils import _padding, value_ops
from tfa_ppo.utils.tensor_normalizer import StreamingTensorNormalizer

_SpecPredicate = Callable[[tf.TensorSpec], bool]
_REWARD_EPSILON = 1e-8


class ObservationNormalizer(StreamingTensorNormalizer):
    """Normalizes selected leaves of an observation, and never an action mask.

    Args:
        observation_spec: A nest of tensor specs.
        splitter: The policy's mask splitter. The leaves that only feed its mask are not normalized,
            nor is any leaf under a key named `action_mask`.
        select: Returns whether another leaf is normalized, given its spec. The default selects
            floats.
        is_pooled: Returns whether a selected leaf has one mean and variance for all its elements.
        entity_fields: Each has one mean and variance per feature, which skip its padding. The
            result's all-zero rows are exactly the padding. Edge links are not normalized.
        select_entities: Replaces `select` for the leaves of `entity_fields`.
        clip_value: The bound on the result; 0 for none.
        variance_epsilon: Added to each variance. None adds nothing, so that any scale works.
    """

    def __init__(
        self,
        observation_spec: SpecNest,
        splitter: Splitter | None = None,
        *,
        select: _SpecPredicate = lambda spec: spec.dtype.is_floating,
        is_pooled: _SpecPredicate = lambda spec: False,
        entity_fields: Sequence[EntityField] = (),
        select_entities: _SpecPredicate = lambda spec: True,
        clip_value: float = 5.0,
        variance_epsilon: float | None = 1e-3,
    ) -> None:
        masks = _find_mask_leaves(observation_spec, splitter) if splitter else set()
        feature_paths = {path for field in entity_fields for path in field.feature_paths}
        link_paths = {field.edge_links_path for field in entity_fields}
        normalized_leaves, entity_indices = [], set()
        for index, (path, spec) in enumerate(tree.flatten_with_path(observation_spec)):
            if index in masks or "action_mask" in path or path in link_paths:
                continue
            if path in feature_paths:
                if select_entities(spec):
                    normalized_leaves.append((index, 1))
                    entity_indices.add(index)
            elif select(spec):
                normalized_leaves.append((index, 0 if is_pooled(spec) else len(spec.shape)))
        # The flat index of each leaf, and the number of its trailing axes that its statistics have.
        self._normalized_leaves = tuple(normalized_leaves)
        self._entity_indices = frozenset(entity_indices)
        self._clip_value, self._epsilon = clip_value, variance_epsilon
        super().__init__(observation_spec, "normalize_observations")

    @property
    def output_spec(self) -> SpecNest:
        """The spec of the result of `normalize`, which is the networks' input."""
        specs = tf.nest.flatten(self._specs.nest)
        for index in self._get_tracked_specs():
            if self._epsilon is None or not specs[index].dtype.is_floating:
                specs[index] = tf.TensorSpec(specs[index].shape, tf.float32, specs[index].name)
        return tf.nest.pack_sequence_as(self._specs.nest, specs)

    def normalize(
        self,
        tensor: ValueNest,
        clip_value: float | None = None,
        center_mean: bool = True,
        variance_epsilon: float | None = None,
    ) -> ValueNest:
        """Normalizes `tensor`. An argument that is None takes the constructor's value."""
        clip_value = self._clip_value if clip_value is None else clip_value
        variance_epsilon = self._epsilon if variance_epsilon is None else variance_epsilon
        normalized = super().normalize(tensor, clip_value, center_mean, variance_epsilon)
        if not self._entity_indices:
            return normalized
        flat = tf.nest.flatten(normalized)
        for index, leaf in zip(self._get_tracked_specs(), self._leaves(tensor), strict=True):
            if index in self._entity_indices:
                flat[index] = _padding.restore_padding(flat[index], _padding.compute_presence(leaf))
        return tf.nest.pack_sequence_as(normalized, flat)

    def _get_sample_masks(
        self, leaves: Sequence[tf.Tensor], valid: tf.Tensor | None
    ) -> list[tf.Tensor | None]:
        """Returns `valid` for each of `leaves`; for an entity field, it also excludes padding."""

        def get_entity_mask(leaf: tf.Tensor) -> tf.Tensor:
            presence = _padding.compute_presence(leaf)
            if valid is None:
                return presence
            return tf.reshape(presence, [tf.size(valid), -1]) & tf.reshape(valid, [-1, 1])

        return [
            get_entity_mask(leaf) if index in self._entity_indices else valid
            for index, leaf in zip(self._get_tracked_specs(), leaves, strict=True)
        ]

    def get_badly_scaled_fields(self) -> list[str]:
        """Returns the names of the fields that vary, but are nearly constant once normalized."""
        paths = [path for path, _ in tree.flatten_with_path(self._specs.nest)]
        tracked = zip(self._get_tracked_specs().items(), self._get_moments(), strict=True)
        return [
            spec_checks.format_field_name("observation", paths[index])
            for (index, spec), (_, variance) in tracked
            if _is_badly_scaled(variance, self._epsilon, spec.dtype)
        ]

    def _get_tracked_specs(self) -> dict[int, tf.TensorSpec]:
        """Returns the spec of each normalized leaf's statistics, by the leaf's flat index."""
        specs = super()._get_tracked_specs()
        return {
            index: tf.TensorSpec(specs[index].shape[-rank:] if rank else [], specs[index].dtype)
            for index, rank in self._normalized_leaves
        }


class RewardNormalizer(StreamingTensorNormalizer):
    """Divides rewards by the running standard deviation of their discounted sums.

    The sums restart with each call, so that the agent holds no state per environment.

    Args:
        gamma: The discount factor.
        scale_free: Whether no epsilon is added to the variance.
    """

    def __init__(self, gamma: float, scale_free: bool = False) -> None:
        super().__init__(tf.TensorSpec([], tf.float32), "normalize_reward")
        self._gamma = gamma
        self._epsilon = None if scale_free else _REWARD_EPSILON

    def update_from_rewards(
        self,
        rewards: tf.Tensor,
        is_first: tf.Tensor | bool,
        valid: tf.Tensor,
        total: ReplicaSum | None = None,
        gamma: float | None = None,
    ) -> None:
        """Adds the discounted sums of `rewards` to the statistics.

        Args:
            rewards: `[B, T]` rewards.
            is_first: `[B, T]`, true for the rows that start an episode.
            valid: `[B, T]`, false for the rows to exclude.
            total: Sums a nest of tensors over the workers of a distributed run.
            gamma: Overrides the constructor's discount factor.
        """
        gamma = self._gamma if gamma is None else gamma
        rewards = tf.where(valid, rewards, 0.0)
        factors = tf.where(is_first, 0.0, gamma + tf.zeros_like(rewards))
        sums = value_ops.compute_suffix_sums(tf.reverse(rewards, [1]), tf.reverse(factors, [1]), 1)
        self.update(tf.reverse(sums, [1]), valid=valid, total=total)

    def scale(self, rewards: tf.Tensor, clip_value: float) -> tf.Tensor:
        """Scales `rewards`, and clips them to `clip_value` unless it is 0.

        The mean is not subtracted, because a shift would change the optimal policy.
        """
        scaled = self.normalize(rewards, 0.0, False, self._epsilon)
        return (
            tf.clip_by_value(scaled, -clip_value, clip_value) if is_enabled(clip_value) else scaled
        )

    def get_badly_scaled_fields(self) -> list[str]:
        """Returns `["reward"]` if rewards vary but are nearly 0 once scaled, and otherwise `[]`."""
        variance = self._get_moments()[0][1]
        return ["reward"] if _is_badly_scaled(variance, self._epsilon, tf.float32) else []

    def _get_moments(self) -> list[tuple[tf.Tensor, tf.Tensor]]:
        """Returns the mean and variance, with `(mean / 10)^2` added to the variance."""
        # A tenth of the mean is the lower bound of the scale, for sums that never vary.
        return [(mean, variance + 0.01 * mean * mean) for mean, variance in super()._get_moments()]


def _is_badly_scaled(variance: tf.Tensor, epsilon: float | None, dtype: tf.DType) -> bool:
    """Returns whether `epsilon` dominates every `variance`, or one overflows `dtype`."""
    if epsilon is None:
        return False
    max_variance = np.max(variance, initial=0.0)
    return 0 < max_variance < 1e-3 * epsilon or (
        dtype.is_floating and max_variance > float(dtype.max)
    )


def _find_mask_leaves(observation_spec: SpecNest, splitter: Splitter) -> set[int]:
    """Returns the flat indices of the leaves that `splitter` excludes from the network's input."""
    graph = tracing.trace_graph(lambda observation: splitter(observation)[0], observation_spec)
    used_op_names = {op.name for op in tracing.get_ancestor_ops(graph)}
    return {
        index for index, tensor in enumerate(graph.inputs) if tensor.op.name not in used_op_names
    }
