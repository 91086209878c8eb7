"""A network that splits the action mask from its observation."""

from typing import Self

import tensorflow as tf

from tfa_ppo._core import tracing
from tfa_ppo._core.nests import Nest, ValueNest
from tfa_ppo._core.spec_checks import SpecNest
from tfa_ppo.errors import UserError
from tfa_ppo.networks._layers import NetworkLike
from tfa_ppo.networks.network import DistributionNetwork
from tfa_ppo.specs import tensor_spec
from tfa_ppo.typing import types

__all__ = ["MaskSplitterNetwork"]


class MaskSplitterNetwork(DistributionNetwork):
    """Splits an observation from its action mask, and calls `wrapped_network` on the observation.

    Args:
      splitter_fn: Maps the input to `(observation, mask)`.
      wrapped_network: The network to call.
      passthrough_mask: Whether to pass the mask to it as `mask`, rather than discard it.
      input_tensor_spec: The spec of the input before the split.
      name: The name of the network.
    """

    def __init__(
        self,
        splitter_fn: types.Splitter,
        wrapped_network: NetworkLike,
        passthrough_mask: bool = False,
        input_tensor_spec: SpecNest | None = None,
        name: str = "MaskSplitterNetwork",
    ) -> None:
        output_spec = getattr(wrapped_network, "output_spec", None)
        super().__init__(input_tensor_spec, wrapped_network.state_spec, output_spec, name)
        self._splitter_fn = splitter_fn
        self._wrapped_network = wrapped_network
        self._passthrough_mask = passthrough_mask

    def create_variables(self, input_tensor_spec: SpecNest | None = None, **kwargs: object) -> Nest:
        spec = self.input_tensor_spec if input_tensor_spec is None else input_tensor_spec
        if spec is None:
            raise UserError(f"{self.name} has no input spec; pass one to create_variables.")
        split_specs = tracing.infer_output_specs(self._splitter_fn, tensor_spec.from_spec(spec))
        self._wrapped_network.create_variables(split_specs[0], **kwargs)
        return super().create_variables(input_tensor_spec, **kwargs)

    def call(
        self,
        observation: ValueNest,
        step_type: tf.Tensor | None = None,
        network_state: ValueNest = (),
        training: bool = False,
        **kwargs: object,
    ) -> tuple[Nest, Nest]:
        observation, mask = self._splitter_fn(observation)
        if self._passthrough_mask:
            kwargs["mask"] = mask
        kwargs.update(step_type=step_type, network_state=network_state, training=training)
        return self._wrapped_network(observation, **kwargs)

    def copy(self, **kwargs: object) -> Self:
        if "wrapped_network" not in kwargs:
            kwargs["wrapped_network"] = self._wrapped_network.copy()
        return super().copy(**kwargs)
