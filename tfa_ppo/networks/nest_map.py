"""Networks over nests of inputs."""

from collections.abc import Sequence
from typing import Self

import keras
import tensorflow as tf

from tfa_ppo._core.nests import Layout, Nest, NestOf, ValueNest
from tfa_ppo._core.spec_checks import SpecNest
from tfa_ppo.networks import _inputs, _layers
from tfa_ppo.networks._layers import Layer
from tfa_ppo.networks.network import Network
from tfa_ppo.networks.sequential import Sequential

__all__ = ["NestFlatten", "NestMap"]


class NestFlatten(keras.layers.Layer):
    """A layer that turns a nest of tensors into the list of its leaves."""

    def call(self, inputs: ValueNest) -> list[tf.Tensor]:
        return tf.nest.flatten(inputs)


class NestMap(Network):
    """Applies each of a nest of layers to the corresponding substructure of the input.

    The output and the state are nests of the same structure as `nested_layers`.
    """

    def __init__(
        self,
        nested_layers: NestOf[Layer],
        input_spec: SpecNest | None = None,
        name: str | None = None,
    ) -> None:
        structure = tf.nest.map_structure(lambda _: 0, nested_layers)
        branches = [Sequential([layer]) for layer in tf.nest.flatten(nested_layers)]
        state_spec = tf.nest.pack_sequence_as(structure, [branch.state_spec for branch in branches])
        super().__init__(input_spec, state_spec, name)
        self._set_untracked(_layout=Layout(structure))
        self.branches = branches
        if input_spec is not None:
            self._split_by_branch(input_spec)

    @property
    def nested_layers(self) -> Nest:
        return self._layout.pack([branch.layers[0] for branch in self.branches])

    def copy(self, **kwargs: object) -> Self:
        if "nested_layers" not in kwargs:
            kwargs["nested_layers"] = tf.nest.map_structure(_layers.copy_layer, self.nested_layers)
        return super().copy(**kwargs)

    def call(
        self, inputs: ValueNest, network_state: ValueNest = (), **kwargs: object
    ) -> tuple[Nest, Nest]:
        is_state_empty = _layers.is_empty(network_state)
        states = (
            [()] * len(self.branches) if is_state_empty else self._split_by_branch(network_state)
        )
        results = [
            branch(branch_input, state, **kwargs)
            for branch, branch_input, state in zip(
                self.branches, self._split_by_branch(inputs), states, strict=True
            )
        ]
        outputs = self._layout.pack([output for output, _ in results])
        return outputs, self._layout.pack([state for _, state in results])

    def _split_by_branch(self, nest: Nest) -> Sequence[Nest]:
        """Returns the substructure of `nest` for each branch; raises if the structures differ."""
        return _inputs.flatten_to_layout(self._layout, nest, "nested_layers")
