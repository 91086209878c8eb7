"""Stores a distribution as a dict of tensors, and rebuilds it, in TF-Agents' `dist_params` form."""

from collections.abc import Callable, Mapping

import tensorflow as tf
import tensorflow_probability as tfp
import tree
from tensorflow_probability.python.distributions import Categorical, Distribution

from tfa_ppo._core.nests import Nest
from tfa_ppo._core.spec_checks import SpecNest
from tfa_ppo.distributions import _categorical, _conditional, _gaussian
from tfa_ppo.distributions._conditional import Conditional, Head
from tfa_ppo.errors import UserError

_SYNONYMS = {"scale": "scale_diag", "scale_diag": "scale"}


def parameters(distributions: Nest, outer_rank: int, output_spec: SpecNest | None = None) -> Nest:
    """Returns a dict of parameter tensors for each head, all with the outer dimensions.

    The keys are TFP's constructor arguments, nested where one distribution wraps another.

    Args:
        distributions: A nest of distributions.
        outer_rank: The number of leading batch and time dimensions.
        output_spec: The `output_spec` of a `DistributionNetwork`. If given, the keys are those that
            it declares.
    """
    heads = tf.nest.flatten(distributions)
    stored = [
        _extract_head_parameters(_conditional.get_distribution(head), outer_rank) for head in heads
    ]
    if output_spec is not None:
        specs = tf.nest.flatten(output_spec)
        stored = [
            _select_declared_parameters(extracted, spec)
            for extracted, spec in zip(stored, specs, strict=True)
        ]
    return tf.nest.pack_sequence_as(distributions, stored)


def with_parameters(distributions: Nest, stored: Nest) -> Nest:
    """Returns distributions of the same families as `distributions`, with `stored` parameters."""
    if isinstance(distributions, Mapping):
        heads = [with_parameters(distributions[key], stored[key]) for key in sorted(distributions)]
    elif tf.nest.is_nested(distributions):
        heads = [with_parameters(*pair) for pair in zip(distributions, stored, strict=True)]
    elif isinstance(distributions, Conditional):
        rebuilt = _rebuild_component(distributions.distribution, stored)
        return distributions.replace_distribution(rebuilt)
    else:
        return _rebuild_component(distributions, stored)
    return tf.nest.pack_sequence_as(distributions, tf.nest.flatten(heads))


def describe(head: Head) -> dict[str, tf.Tensor]:
    """Returns the `probabilities` of a batched head, its `mean` and `stddev`, or its parameters.

    For a conditional head, the batch axis is followed by one axis for each action that it depends
    on.
    """
    inner = head = _conditional.get_distribution(head)
    while not hasattr(inner, "probs_parameter") and hasattr(inner, "distribution"):
        inner = inner.distribution
    if hasattr(inner, "probs_parameter"):
        return {"probabilities": inner.probs_parameter()}
    try:
        return {"mean": head.mean(), "stddev": head.stddev()}
    except NotImplementedError:
        return {
            "_".join(path): x
            for path, x in tree.flatten_with_path(_extract_head_parameters(head, 1))
        }


def map_parameters(
    function: Callable[[tf.Tensor], tf.Tensor], head: Distribution, outer_rank: int
) -> Distribution:
    """Returns a copy of `head` with `function` applied to each parameter tensor.

    Args:
        function: Maps a parameter, broadcast to the outer dimensions, to its new value.
        head: One distribution.
        outer_rank: The number of leading batch and time dimensions.
    """
    return _rebuild_component(
        head, tf.nest.map_structure(function, _extract_head_parameters(head, outer_rank))
    )


def _extract_head_parameters(head: Distribution, outer_rank: int) -> dict[str, Nest]:
    """Returns the float parameters of `head` by name, each with the `outer_rank` leading axes."""
    if isinstance(head, Categorical):
        return {"logits": _categorical.get_logits(head)}
    if _gaussian.is_diagonal(head):
        loc, scale = _gaussian.get_loc_and_scale(head)
        if scale.shape.as_list() != loc.shape.as_list():
            scale = tf.broadcast_to(scale, tf.shape(loc))
        return {"loc": loc, "scale" if "scale" in head.parameters else "scale_diag": scale}
    outer_shape = head.batch_shape_tensor()[:outer_rank]
    return _extract_parameters(head, outer_shape, head.batch_shape.rank - outer_rank)


def _extract_parameters(
    component: Distribution, outer_shape: tf.Tensor, inner_rank: int
) -> dict[str, Nest]:
    """Returns the floating-point parameters of `component`, broadcast to `outer_shape`.

    Args:
        component: A distribution or a bijector.
        outer_shape: The leading batch and time dimensions.
        inner_rank: The number of batch dimensions of `component` after those.
    """
    if isinstance(component, Categorical):
        return {
            "logits": _broadcast_to_outer_shape(
                _categorical.get_logits(component), outer_shape, inner_rank + 1
            )
        }
    try:
        properties = type(component).parameter_properties()
    except NotImplementedError:
        properties = {}

    def convert(name: str, value: Nest) -> Nest:
        if isinstance(value, Distribution):
            value_inner_rank = value.batch_shape.rank - outer_shape.shape[0]
            return _extract_parameters(value, outer_shape, max(value_inner_rank, inner_rank))
        if isinstance(value, tfp.bijectors.Bijector):
            if isinstance(component, tfp.bijectors.Bijector):
                sample_rank = inner_rank + component.forward_min_event_ndims
            else:
                sample_rank = inner_rank + component.event_shape.rank
            return _extract_parameters(
                value, outer_shape, sample_rank - value.forward_min_event_ndims
            )
        if isinstance(value, list | tuple):
            items = {str(index): convert(name, item) for index, item in enumerate(value)}
            return {key: item for key, item in items.items() if tf.nest.flatten(item)}
        if not tf.is_tensor(value) or not value.dtype.is_floating:
            return {}
        event_rank = properties[name].instance_event_ndims(component) if name in properties else 0
        return _broadcast_to_outer_shape(value, outer_shape, inner_rank + (event_rank or 0))

    extracted = {name: convert(name, value) for name, value in component.parameters.items()}
    return {name: value for name, value in extracted.items() if tf.nest.flatten(value)}


def _broadcast_to_outer_shape(
    value: tf.Tensor, outer_shape: tf.Tensor, inner_rank: int
) -> tf.Tensor:
    """Broadcasts `value` so that `outer_shape` precedes its last `inner_rank` axes."""
    shape = tf.concat([outer_shape, tf.ones([inner_rank], outer_shape.dtype)], 0)
    return tf.convert_to_tensor(value) + tf.zeros(shape, value.dtype)


def _select_declared_parameters(extracted: dict[str, Nest], spec: object) -> dict[str, Nest]:
    """Returns the entries of `extracted` that a `DistributionSpec` declares, by its names."""
    if not hasattr(spec, "input_params_spec"):
        return extracted
    declared = {}
    for name in spec.input_params_spec:
        level = extracted
        while name not in level and _SYNONYMS.get(name) not in level:
            if "distribution" not in level:
                raise UserError(
                    f"The network's output_spec declares the parameter {name!r}, but its "
                    f"distribution has only {sorted(level)}; change one to match the other."
                )
            level = level["distribution"]
        declared[name] = level[name if name in level else _SYNONYMS[name]]
    return declared


def _rebuild_component(component: Nest, stored: Nest) -> Nest:
    """Returns a copy of a distribution, bijector or list of them with `stored` parameters."""
    if not isinstance(stored, Mapping):
        return stored
    if isinstance(component, list | tuple):
        return [
            _rebuild_component(item, stored.get(str(index), {}))
            for index, item in enumerate(component)
        ]
    if not stored:
        return component
    if isinstance(component, Categorical):
        if "logits" in stored:
            return _categorical.with_logits(component, stored["logits"])
        return _categorical.with_logits(
            component, _categorical.convert_probabilities_to_logits(stored["probs"])
        )
    arguments = dict(component.parameters)
    if "distribution" in arguments and not stored.keys() <= arguments.keys():
        # An output_spec lists only the wrapped distribution's parameters.
        stored = {"distribution": stored}
    for name, value in stored.items():
        name = name if name in arguments else _SYNONYMS.get(name, name)
        arguments[name] = _rebuild_component(arguments[name], value)
    return type(component)(**arguments)
