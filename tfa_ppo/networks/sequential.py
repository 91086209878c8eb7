"""A network that is a list of layers."""

from collections.abc import Sequence
from typing import Self

import tensorflow as tf

from tfa_ppo._core.nests import Nest, ValueNest
from tfa_ppo._core.spec_checks import SpecNest
from tfa_ppo.errors import UserError
from tfa_ppo.networks import _layers
from tfa_ppo.networks._layers import Layer
from tfa_ppo.networks.network import Network

__all__ = ["Sequential"]


class Sequential(Network):
    """Applies Keras 2 layers, Keras 3 layers, networks and functions in order.

    The state is a tuple with an entry for each layer that has one. A recurrent layer returns every
    step's output, and its state is zeroed where `step_type` is FIRST.
    """

    def __init__(
        self, layers: Sequence[Layer], input_spec: SpecNest | None = None, name: str | None = None
    ) -> None:
        if not layers:
            raise UserError("Sequential got no layers; layers must have at least one element.")
        for layer in layers:
            if not callable(layer):
                raise TypeError(f"Sequential got {layer!r}, which is not a layer or a function.")
        specs = [_convert_lists_to_tuples(_layers.get_state_spec(layer)) for layer in layers]
        super().__init__(input_spec, tuple(s for s in specs if not _layers.is_empty(s)), name)
        self._has_state = tuple(not _layers.is_empty(spec) for spec in specs)
        self._layers = list(layers)

    @property
    def layers(self) -> list[Layer]:
        return list(self._layers)

    def copy(self, **kwargs: object) -> Self:
        if "layers" not in kwargs:
            kwargs["layers"] = [_layers.copy_layer(layer) for layer in self._layers]
        return super().copy(**kwargs)

    def call(
        self, inputs: ValueNest, network_state: Nest = (), **kwargs: Nest
    ) -> tuple[Nest, Nest]:
        if _layers.is_empty(network_state):
            network_state = [()] * len(self.state_spec)
        if len(network_state) != len(self.state_spec):
            raise UserError(
                f"network_state has {len(network_state)} entries; it must match {self.state_spec}."
            )
        states = iter(network_state)
        next_states: list[tf.Tensor] = []
        for layer, has_state in zip(self._layers, self._has_state, strict=True):
            inputs, state = _layers.call_layer(
                layer, inputs, next(states) if has_state else (), **kwargs
            )
            next_states += tf.nest.flatten(state) if has_state else []
        return inputs, tf.nest.pack_sequence_as(self.state_spec, next_states)


def _convert_lists_to_tuples(spec: Nest) -> SpecNest:
    """Replaces lists by tuples, because tf.data, and so `as_dataset`, does not support lists."""
    return tuple(map(_convert_lists_to_tuples, spec)) if type(spec) in (list, tuple) else spec
