"""Pointer heads, which select an entity, and the other heads' dependence on the selection.

No weight has a shape that depends on the number of entities.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import keras
import tensorflow as tf
import tree

from tfa_ppo._core import entity_masks
from tfa_ppo._core.entities import EntityAction
from tfa_ppo._core.nests import Nest
from tfa_ppo.distributions import _categorical, masks
from tfa_ppo.distributions._conditional import Parents, align_choice_axes
from tfa_ppo.networks import _layers
from tfa_ppo.networks._default import heads
from tfa_ppo.networks._default.entity_encoder import EntityFeatures

# Each parent multiplies the size of a head's parameters by its number of choices.
_MAX_PARENTS = 2

_OrthogonalFactory = Callable[[float], keras.initializers.Initializer]  # Takes the gain.


class HeadOutput(NamedTuple):
    """The flat logits or means of one head."""

    values: tf.Tensor  # [B, *choice_counts, size], with one choice axis for each parent.
    parents: Parents


class EntityOutputs(tf.Module):
    """The output layers of an actor that has entity actions.

    Each later entity action is conditioned on the first, and every other head on the first two.

    Args:
        action_spec: The action specs.
        actions: The entity actions, in the order in which they are sampled.
        hidden_size: The units of each pointer's hidden layer.
        activation: The Keras activation of that layer.
        orthogonal: Creates the initializer of a kernel from its gain.
        output_gain: The gain of the layers that compute logits and means.
    """

    def __init__(
        self,
        action_spec: Nest,
        actions: Sequence[EntityAction],
        hidden_size: int,
        activation: str,
        orthogonal: _OrthogonalFactory,
        output_gain: float,
    ) -> None:
        super().__init__()
        paths = [path for path, _ in tree.flatten_with_path(action_spec)]
        sizes = heads.get_head_sizes(action_spec)
        self._pointer_indices = tuple(paths.index(action.action_path) for action in actions)
        self._other_indices = tuple(i for i in range(len(paths)) if i not in self._pointer_indices)
        self._parents = self._pointer_indices[:_MAX_PARENTS]

        def create_output(size: int, use_bias: bool) -> keras.Layer:
            initializer = orthogonal(output_gain)
            return keras.layers.Dense(size, use_bias=use_bias, kernel_initializer=initializer)

        self.pointers = [
            _Pointer(
                action.option_count,
                sizes[index],
                hidden_size,
                activation,
                orthogonal,
                output_gain,
                embeds_options=len(paths) > 1,
            )
            for action, index in zip(actions, self._pointer_indices, strict=True)
        ]
        self.queries = [create_output(hidden_size, False) for _ in actions[1:]]
        self.from_trunk = [create_output(sizes[index], True) for index in self._other_indices]
        self.from_choices = [
            [create_output(sizes[index], False) for _ in self._parents]
            for index in self._other_indices
        ]

    def __call__(self, features: tf.Tensor, entities: Sequence[EntityFeatures]) -> list[HeadOutput]:
        """Returns the output of each head, in `tf.nest` order.

        Args:
            features: The trunk's `[B, width]` output.
            entities: The field of each entity action.
        """
        choices = [
            pointer(features, field) for pointer, field in zip(self.pointers, entities, strict=True)
        ]
        first, *later = choices
        first_index, *later_indices = self._pointer_indices
        outputs = {first_index: HeadOutput(_mask_absent(first.scores, first.legal), ())}
        for index, query, choice in zip(later_indices, self.queries, later, strict=True):
            keys = tf.transpose(choice.hidden, [0, 2, 1]) * choice.hidden.shape[-1] ** -0.5
            scores = tf.matmul(_apply_to_rows(query, first.hidden), keys) + choice.scores[:, None]
            outputs[index] = HeadOutput(_mask_absent(scores, choice.legal[:, None]), (first_index,))
        layers = zip(self._other_indices, self.from_trunk, self.from_choices, strict=True)
        parents = tuple(self._parents)
        for index, from_trunk, from_choices in layers:
            values = _layers.promote_to_float32(from_trunk(features))
            values = align_choice_axes(values, (), parents, 1)
            for parent, layer, choice in zip(parents, from_choices, choices, strict=False):
                term = _apply_to_rows(layer, choice.hidden)
                values += align_choice_axes(term, (parent,), parents, 1)
            outputs[index] = HeadOutput(values, parents)
        return [outputs[index] for index in sorted(outputs)]


class _Choices(NamedTuple):
    scores: tf.Tensor  # [B, choice_count]
    legal: tf.Tensor  # [B, choice_count], from `entity_masks.get_legal_choices`.
    hidden: tf.Tensor  # [B, choice_count, hidden_size]; without the options unless embedded.


class _Pointer(tf.Module):
    """Scores each entity with one hidden layer over its embedding and the trunk's features.

    The leading options are scored from the trunk. With `embeds_options`, each has a learned
    embedding, so that other heads can be conditioned on it.
    """

    def __init__(
        self,
        option_count: int,
        choice_count: int,
        hidden_size: int,
        activation: str,
        orthogonal: _OrthogonalFactory,
        output_gain: float,
        *,
        embeds_options: bool,
    ) -> None:
        super().__init__()
        self._option_count, self._choice_count = option_count, choice_count
        self._activate = keras.activations.get(activation)
        dense = keras.layers.Dense
        self.from_entity = dense(hidden_size, use_bias=False, kernel_initializer=orthogonal(1))
        self.from_trunk = dense(hidden_size, kernel_initializer=orthogonal(1))
        self.entity_score = dense(1, use_bias=False, kernel_initializer=orthogonal(output_gain))
        self.option_scores = self.option_embeddings = None
        if option_count:
            self.option_scores = dense(option_count, kernel_initializer=orthogonal(output_gain))
        if option_count and embeds_options:
            initial_value = orthogonal(1)((option_count, hidden_size), "float32")
            self.option_embeddings = tf.Variable(initial_value, name="option_embeddings")

    def __call__(self, features: tf.Tensor, entities: EntityFeatures) -> _Choices:
        """Returns the unmasked score, legality and hidden vector of each option and entity."""
        embeddings = _resize_rows(entities.embeddings, self._choice_count - self._option_count)
        context = _layers.promote_to_float32(self.from_trunk(features))[:, None]
        hidden = self._activate(_apply_to_rows(self.from_entity, embeddings) + context)
        scores = tf.squeeze(_apply_to_rows(self.entity_score, hidden), 2)
        if self.option_scores is not None:
            scores = tf.concat(
                [_layers.promote_to_float32(self.option_scores(features)), scores], 1
            )
        if self.option_embeddings is not None:
            hidden = tf.concat([self._activate(self.option_embeddings + context), hidden], 1)
        legal = entity_masks.get_legal_choices(
            entities.presence, self._option_count, self._choice_count, masks.TENSORFLOW
        )
        return _Choices(scores, legal, hidden)


def _mask_absent(scores: tf.Tensor, legal: tf.Tensor) -> tf.Tensor:
    """Returns `scores` with zero probability where `legal` is False."""
    return tf.where(legal, scores, _categorical.MASKED)


def _apply_to_rows(layer: keras.Layer, rows: tf.Tensor) -> tf.Tensor:
    """Applies a dense `layer` to `[B, row_count, width]` as one matrix product."""
    outputs = _layers.promote_to_float32(layer(tf.reshape(rows, [-1, rows.shape[2]])))
    return tf.reshape(outputs, [-1, rows.shape[1], outputs.shape[1]])


def _resize_rows(rows: tf.Tensor, row_count: int) -> tf.Tensor:
    """Slices or zero-pads `[B, N, width]` to `row_count` rows."""
    if rows.shape[1] >= row_count:
        return rows if rows.shape[1] == row_count else rows[:, :row_count]
    return tf.pad(rows, [[0, 0], [0, row_count - rows.shape[1]], [0, 0]])
