"""Creation and validation of target networks, exported by `utils.common`."""

from collections.abc import Iterable, Sequence
from typing import Protocol, Self

import tensorflow as tf

from tfa_ppo._core import layer_state, model_variables
from tfa_ppo._core.nests import Nest
from tfa_ppo._core.spec_checks import SpecNest
from tfa_ppo.errors import UserError
from tfa_ppo.utils.object_identity import ObjectIdentitySet


class _Network(Protocol):
    @property
    def name(self) -> str: ...
    @property
    def variables(self) -> Sequence[tf.Variable]: ...
    def copy(self, *, name: str | None) -> Self: ...
    def create_variables(self, input_tensor_spec: Nest, /) -> SpecNest: ...


def maybe_copy_target_network_with_checks[NetworkType: _Network](
    network: NetworkType,
    target_network: NetworkType | None = None,
    name: str | None = None,
    input_spec: SpecNest | None = None,
) -> NetworkType:
    """Returns a built target network that matches `network` and shares no trainable weights.

    Args:
      network: The source network.
      target_network: The network to validate and return. Defaults to a copy of `network`.
      name: The name of the copy.
      input_spec: Passed to the target network's `create_variables`.
    """
    if target_network is None:
        target_network = network.copy(name=name)
    _check_adapted_state(network, target_network)
    target_network.create_variables(input_spec)
    check_no_shared_variables(network, target_network)
    check_matching_networks(network, target_network)
    return target_network


def _check_adapted_state(network: _Network, target_network: _Network) -> None:
    """Raises if the layers differ in state that a target update cannot copy."""
    expected, actual = (
        list(
            filter(None, map(layer_state.describe_adapted_state, model_variables.get_layers(model)))
        )
        for model in (network, target_network)
    )
    for source_state, target_state in zip(expected, actual, strict=False):
        if source_state != target_state:
            raise UserError(
                f"A layer of {network.name} has {source_state}, and that of its target network has "
                f"{target_state}; adapt the layer before constructing the network, or pass a "
                "target network that is adapted to the same data."
            )


def check_no_shared_variables(network_1: _Network, network_2: _Network) -> None:
    """Raises if the two networks have a trainable variable in common."""
    trainable_ids = {
        id(v) for v in model_variables.collect_variables(network_1, trainable_only=True)
    }
    if shared := [
        path
        for path, v in model_variables.get_variables_by_path(network_2).items()
        if id(v) in trainable_ids
    ]:
        raise UserError(
            f"The target network shares weights with the original network {network_1.name} "
            f"({shared[0]}); make layers in the network's constructor, or pass a target network "
            "with layers of its own."
        )


def check_matching_networks(network_1: _Network, network_2: _Network) -> None:
    """Raises unless one network's variables can be copied into the other's, in order."""
    first, second = (
        [(v.dtype.name, tuple(v.shape)) for v in network.variables]
        for network in (network_1, network_2)
    )
    if first != second:
        raise UserError(
            f"{network_1.name} has the variables {first} and {network_2.name} has {second}; give "
            "both the same layers."
        )


def deduped_network_variables(network: _Network, *args: _Network) -> list[tf.Variable]:
    """Returns the variables of `network` that are in none of the networks in `args`."""
    excluded_ids = {id(variable) for other in args for variable in other.variables}
    return [variable for variable in network.variables if id(variable) not in excluded_ids]


def extract_shared_variables(
    variables_1: Iterable[tf.Variable], variables_2: Iterable[tf.Variable]
) -> tuple[ObjectIdentitySet, ObjectIdentitySet, ObjectIdentitySet]:
    """Returns the variables only in `variables_1`, only in `variables_2`, and in both."""
    first, second = ObjectIdentitySet(variables_1), ObjectIdentitySet(variables_2)
    return first.difference(second), second.difference(first), first.intersection(second)
