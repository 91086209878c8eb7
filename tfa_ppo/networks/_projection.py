"""Base classes and functions for TF-Agents' projection networks, actors and critics."""

from collections.abc import Callable, Iterable, Sequence

import keras
import tensorflow as tf
import tensorflow_probability as tfp
from tensorflow_probability.python.distributions import Distribution

from tfa_ppo._core.nests import Nest, ValueNest
from tfa_ppo._core.spec_checks import SpecNest
from tfa_ppo._tf_agents_compat.attribute_aliases import WritableAttributeAlias
from tfa_ppo.errors import UserError
from tfa_ppo.networks._layers import Layer, promote_to_float32
from tfa_ppo.networks.network import DistributionNetwork, Network
from tfa_ppo.networks.utils import BatchSquash
from tfa_ppo.specs import tensor_spec
from tfa_ppo.specs.distribution_spec import DistributionSpec

# Creates the projection network for one leaf of the action spec.
ProjectionFactory = Callable[[tf.TensorSpec], DistributionNetwork]


def get_single_spec(sample_spec: SpecNest, name: str) -> tf.TensorSpec:
    """Returns the only leaf of `sample_spec`, or raises an error that names the network `name`."""
    leaves = tf.nest.flatten(tensor_spec.from_spec(sample_spec))
    if len(leaves) != 1:
        raise UserError(
            f"{name} got {len(leaves)} specs in sample_spec; create one projection network per "
            "spec."
        )
    return leaves[0]


def create_output_spec(
    builder: Callable[..., Distribution],
    spec: tf.TensorSpec,
    shape: Sequence[int],
    parameter_names: Iterable[str],
    name: str,
) -> DistributionSpec:
    """Returns the `DistributionSpec` of a projection network.

    Args:
      builder: Creates the distribution from its parameters, passed by keyword.
      spec: The spec of a sample.
      shape: The shape of each float32 parameter, without batch dimensions.
      parameter_names: The names of the parameters.
      name: The name of the network, which prefixes the names of the parameter specs.
    """
    specs = {key: tf.TensorSpec(shape, tf.float32, f"{name}_{key}") for key in parameter_names}
    return DistributionSpec(builder, specs, spec)


def project_features(
    layer: Layer, inputs: tf.Tensor, outer_rank: int | None, shape: Sequence[int]
) -> tf.Tensor:
    """Applies a dense layer to `[outer..., features]` and returns `[outer..., *shape]`.

    Args:
      layer: A layer that outputs as many units as `shape` has elements.
      inputs: The features.
      outer_rank: The number of outer dimensions; None for all but the last.
      shape: The inner shape of the result.
    """
    squash = BatchSquash(inputs.shape.rank - 1 if outer_rank is None else outer_rank)
    outputs = promote_to_float32(layer(squash.flatten(inputs)))
    if outputs.shape[1:] != shape:
        outputs = tf.reshape(outputs, [-1, *shape])
    return squash.unflatten(outputs)


def create_gaussian(spec: tf.TensorSpec, loc: tf.Tensor, scale: tf.Tensor) -> Distribution:
    """Returns a `Normal` for a scalar `spec`, and otherwise a `MultivariateNormalDiag`."""
    if spec.shape.rank == 0:
        return tfp.distributions.Normal(loc, scale)
    return tfp.distributions.MultivariateNormalDiag(loc, scale)


def reject_mask(mask: ValueNest, name: str) -> None:
    """Raises if the continuous projection network `name` is called with a `mask`."""
    if mask is not None:
        raise NotImplementedError(
            f"{name} outputs float actions, which cannot be masked; pass mask=None."
        )


def reject_input_dropout(params: object) -> None:
    """Raises unless `params`, the value of `input_dropout_layer_params`, is None."""
    if params is not None:
        raise UserError(
            f"input_dropout_layer_params={params!r} is not supported, and has no effect in "
            "TF-Agents either; omit it, or add Dropout to preprocessing_layers."
        )


class ProjectingActor(DistributionNetwork):
    """An encoder followed by one projection network for each leaf of the action spec."""

    # Subclasses written for TF-Agents use these names, and `_projection_networks`.
    _encoder = _lstm_encoder = WritableAttributeAlias("encoder")

    def __init__(
        self,
        encoder: Network,
        output_tensor_spec: SpecNest,
        discrete_projection_net: ProjectionFactory,
        continuous_projection_net: ProjectionFactory,
        name: str,
    ) -> None:
        action_spec = tensor_spec.from_spec(output_tensor_spec)
        projections = [
            (discrete_projection_net if spec.dtype.is_integer else continuous_projection_net)(spec)
            for spec in tf.nest.flatten(action_spec)
        ]
        specs = tf.nest.pack_sequence_as(
            action_spec, [network.output_spec for network in projections]
        )
        super().__init__(encoder.input_tensor_spec, encoder.state_spec, specs, name)
        self._set_untracked(_output_tensor_spec=action_spec)
        self.encoder = encoder
        self.projections = projections

    @property
    def output_tensor_spec(self) -> Nest:
        return self._output_tensor_spec

    @property
    def _projection_networks(self) -> Nest:
        return tf.nest.pack_sequence_as(self.output_tensor_spec, list(self.projections))

    @_projection_networks.setter
    def _projection_networks(self, networks: Nest) -> None:
        self.projections = tf.nest.flatten(networks)

    def call(
        self,
        observations: ValueNest,
        step_type: tf.Tensor | None = None,
        network_state: ValueNest = (),
        training: bool = False,
        mask: ValueNest = None,
    ) -> tuple[Nest, Nest]:
        """Returns the action distributions and the next state. Each projection receives `mask`."""
        features, network_state = self.encoder(observations, step_type, network_state, training)
        mask_kwargs = {} if mask is None else {"mask": mask}
        distributions = [
            projection(features, features.shape.rank - 1, training=training, **mask_kwargs)[0]
            for projection in self.projections
        ]
        return tf.nest.pack_sequence_as(self.output_tensor_spec, distributions), network_state


class ProjectingCritic(Network):
    """An encoder followed by one linear unit."""

    # Subclasses written for TF-Agents use these names.
    _encoder = _lstm_encoder = WritableAttributeAlias("encoder")
    _postprocessing_layers = WritableAttributeAlias("value")

    def __init__(self, encoder: Network, name: str) -> None:
        super().__init__(encoder.input_tensor_spec, encoder.state_spec, name)
        self.encoder = encoder
        self.value = keras.layers.Dense(
            1, kernel_initializer=keras.initializers.RandomUniform(-0.03, 0.03)
        )

    def call(
        self,
        observation: ValueNest,
        step_type: tf.Tensor | None = None,
        network_state: ValueNest = (),
        training: bool = False,
    ) -> tuple[tf.Tensor, Nest]:
        features, network_state = self.encoder(observation, step_type, network_state, training)
        return project_features(self.value, features, None, []), network_state
