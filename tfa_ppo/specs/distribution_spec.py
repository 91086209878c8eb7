"""Specs that describe a distribution instead of a tensor."""

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any

import tensorflow as tf

from tfa_ppo._core.nests import Nest
from tfa_ppo._core.spec_checks import SpecNest

__all__ = [
    "DistributionSpec",
    "DistributionSpecV2",
    "deterministic_distribution_from_spec",
    "nested_distributions_from_specs",
]


class DistributionSpec:
    """The spec of one output distribution of a `DistributionNetwork`.

    Args:
      builder: Makes the distribution from keyword arguments.
      input_params_spec: The spec of each argument that the network computes, by name.
      sample_spec: The spec of one sample.
      **distribution_parameters: Further arguments, the same in every call of `builder`.
    """

    def __init__(
        self,
        builder: Callable[..., Any],
        input_params_spec: Nest,
        sample_spec: SpecNest,
        **distribution_parameters: object,
    ) -> None:
        self.builder = builder
        self.input_params_spec = input_params_spec
        self.sample_spec = sample_spec
        self.distribution_parameters = distribution_parameters

    def build_distribution(self, **distribution_parameters: object) -> Any:
        """Calls the builder. These arguments override the constructor's."""
        return self.builder(**{**self.distribution_parameters, **distribution_parameters})

    def __repr__(self) -> str:
        return f"DistributionSpec({self.builder}, {self.input_params_spec}, {self.sample_spec})"


@dataclasses.dataclass(frozen=True, eq=False)
class DistributionSpecV2:
    """The spec that `Network.create_variables` returns for an output distribution.

    `event_shape` is the shape of one sample, and `parameters` holds the specs of its `dist_params`.
    `example` is a distribution of the same family.
    """

    event_shape: tf.TensorShape
    dtype: tf.DType
    parameters: Nest
    example: Any = dataclasses.field(default=None, repr=False)

    @property
    def event_spec(self) -> tf.TensorSpec:
        return tf.TensorSpec(self.event_shape, self.dtype)


def deterministic_distribution_from_spec(spec: tf.TensorSpec) -> DistributionSpec:
    """Returns the spec of a `Deterministic` distribution over values of `spec`."""
    import tensorflow_probability as tfp  # Its import is slow, and no other spec needs it.

    return DistributionSpec(tfp.distributions.Deterministic, {"loc": spec}, spec)


def nested_distributions_from_specs(specs: Nest, parameters: Nest) -> Nest:
    """Builds a nest of distributions from a nest of `DistributionSpec` and a dict for each."""
    if isinstance(specs, Mapping):
        heads = [nested_distributions_from_specs(specs[k], parameters[k]) for k in sorted(specs)]
    elif tf.nest.is_nested(specs):
        heads = [nested_distributions_from_specs(*p) for p in zip(specs, parameters, strict=True)]
    else:
        return specs.build_distribution(**parameters)
    return tf.nest.pack_sequence_as(specs, tf.nest.flatten(heads))
