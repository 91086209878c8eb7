"""Converts a custom actor's outputs to the distribution over each action."""

import dataclasses
from collections.abc import Callable

import numpy as np
import tensorflow as tf
import tree
from tensorflow_probability.python.distributions import Categorical, Distribution

from tfa_ppo._core import private_api
from tfa_ppo._core.nests import ValueNest
from tfa_ppo._core.spec_checks import SpecNest
from tfa_ppo.distributions import _categorical, ops
from tfa_ppo.errors import UserError
from tfa_ppo.networks import _calling
from tfa_ppo.networks._default import heads

_HALF_PRECISION_TOLERANCE = 1e-2


@dataclasses.dataclass
class Output:
    """One output of a model, with the logits that Keras attaches to a softmax or sigmoid."""

    value: tf.Tensor | Distribution
    logits: tf.Tensor | None = None
    is_half_precision: bool = False  # Before any cast.

    @classmethod
    def of(cls, value: tf.Tensor | Distribution) -> "Output":
        """Wraps `value` with its Keras logits, if any, and whether it has half precision."""
        is_half = getattr(value, "dtype", None) in (tf.float16, tf.bfloat16)
        return cls(value, private_api.get_keras_logits(value), is_half)

    def map(self, function: Callable[[tf.Tensor], tf.Tensor]) -> "Output":
        """Returns a copy with `function` applied to `value` and to any `logits`."""
        logits = None if self.logits is None else function(self.logits)
        return Output(function(self.value), logits, self.is_half_precision)


def split_by_head(outputs: ValueNest, action_spec: SpecNest, outer_rank: int) -> list[Output]:
    """Returns one output for each action: a distribution, or `[outer..., size]`.

    Args:
        outputs: A nest of `Output`s like `action_spec`, or one that concatenates all actions'.
        action_spec: The action specs.
        outer_rank: The number of leading batch and time dimensions.
    """

    def flatten_output(x: tf.Tensor | Distribution) -> tf.Tensor | Distribution:
        if isinstance(x, Distribution):
            return _calling.cast_to_full_precision(x)
        if x.shape.rank != outer_rank + 1:
            size = x.shape[outer_rank:].num_elements()
            x = tf.reshape(x, tf.concat([tf.shape(x)[:outer_rank], [size]], 0))
        return tf.cast(x, tf.float32)

    head_outputs = [output.map(flatten_output) for output in tf.nest.flatten(outputs)]
    sizes = heads.get_head_sizes(action_spec)
    if len(head_outputs) == len(sizes):
        actual, expected = (
            [p for p, _ in tree.flatten_with_path(n)] for n in (outputs, action_spec)
        )
        if len(head_outputs) > 1 and actual != expected:
            raise UserError(f"actor_network returned the fields {actual}; it needs {expected}.")
        return head_outputs
    combined = head_outputs[0].value
    if (
        len(head_outputs) > 1
        or isinstance(combined, Distribution)
        or combined.shape[-1] != sum(sizes)
    ):
        description = (
            f"{len(head_outputs)} outputs"
            if len(head_outputs) > 1
            else "one output that does not fit"
        )
        raise UserError(
            f"actor_network returned {description}; it needs one of size {sum(sizes)}, or a nest "
            f"like the action spec with sizes {sizes}."
        )
    return [
        Output(chunk, None, head_outputs[0].is_half_precision)
        for chunk in tf.split(combined, sizes, -1)
    ]


class OutputReader:
    """Extracts a head's means or logits from an output.

    Args:
        probe: The output for example inputs, from which the conversion is inferred.
        head: The head that consumes the result.
        output: The `actor_output` setting: "auto", "logits" or "probabilities".
        name: The action field's name, for error messages.
    """

    def __init__(self, probe: Output, head: heads.Head, output: str, name: str) -> None:
        values, spec = probe.value.numpy(), head.spec
        is_integer = spec.dtype.is_integer
        is_binary = (
            is_integer and spec.shape.rank > 0 and np.all(_categorical.count_choices(spec) == 2)
        )
        self._one_per_bit = is_binary and values.shape[1] * 2 == head.size
        if values.shape[1] != head.size and not self._one_per_bit:
            raise UserError(
                f"actor_network returned {values.shape[1]} numbers for {name}; it needs "
                f"{head.size} {'logits or probabilities' if is_integer else 'means'}."
            )
        in_unit_range = values.min() >= 0 and values.max() <= 1
        if output == "probabilities" and is_integer and not in_unit_range:
            raise UserError(
                f"actor_output is 'probabilities', but actor_network returned values from "
                f"{values.min():.3g} to {values.max():.3g} for {name}; use 'logits'."
            )
        tolerance = _HALF_PRECISION_TOLERANCE if probe.is_half_precision else 1e-5
        squash = tf.sigmoid if self._one_per_bit else tf.nn.softmax
        has_keras_logits = probe.logits is not None and np.allclose(
            squash(probe.logits), values, atol=tolerance
        )
        sums = values.sum(1, keepdims=True)  # 1, or the number of elements if each has a softmax.
        sums_to_one = any(
            np.allclose(sums, n, atol=max(tolerance, 1e-3)) for n in (1, spec.shape.num_elements())
        )
        are_probabilities = has_keras_logits or (
            in_unit_range and sums_to_one and not self._one_per_bit
        )
        self._probabilities = is_integer and (
            output == "probabilities" or (output == "auto" and are_probabilities)
        )
        self._use_noted_logits = self._probabilities and has_keras_logits

    def __call__(self, output: Output) -> tf.Tensor:
        """Returns the head's means or logits, converting probabilities and per-bit outputs."""
        x, log = output.value, _categorical.convert_probabilities_to_logits
        if self._use_noted_logits and output.logits is not None:
            x = output.logits  # Exact even where the probabilities have underflowed.
        elif self._probabilities:
            x = log(x) - log(1 - x) if self._one_per_bit else log(x)
        if self._one_per_bit:
            pairs = tf.stack([tf.zeros_like(x), x], -1)
            x = tf.reshape(pairs, tf.concat([tf.shape(x)[:-1], [2 * x.shape[-1]]], 0))
        return x


def check_distribution(distribution: Distribution, spec: tf.TensorSpec, name: str) -> None:
    """Raises a `UserError` unless samples of `distribution` fit `spec`, the action `name`."""
    shape = tuple(ops.sample(distribution, (0, 0)).shape[1:])
    if shape != tuple(spec.shape):
        raise UserError(
            f"actor_network's distribution for {name} draws shape {shape}; it must draw "
            f"{tuple(spec.shape)}."
        )
    if isinstance(distribution, Categorical) and spec.dtype.is_integer:
        actual = _categorical.get_logits(distribution).shape[-1]
        if actual != _categorical.count_choices(spec).max():
            raise UserError(
                f"actor_network's Categorical for {name} has {actual} classes; it needs "
                f"{_categorical.count_choices(spec).max()}."
            )
    elif distribution.dtype != spec.dtype:
        raise UserError(
            f"actor_network's distribution for {name} draws {distribution.dtype.name}; give it "
            f"dtype=tf.{spec.dtype.name}."
        )


def convert_to_spec(distribution: Distribution, spec: tf.TensorSpec) -> Distribution:
    """Returns `distribution`, with a Categorical's classes mapped to the values of `spec`."""
    if not isinstance(distribution, Categorical) or not spec.dtype.is_integer:
        return distribution
    return _categorical.create_for_spec(_categorical.get_logits(distribution), spec)
