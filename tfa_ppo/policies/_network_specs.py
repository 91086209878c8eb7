"""Validates a network against the specs of the policy that uses it."""

import tensorflow as tf

from tfa_ppo._core import tracing
from tfa_ppo._core.nests import Nest, NestOf
from tfa_ppo._core.spec_checks import SpecNest
from tfa_ppo.distributions import _categorical, ops
from tfa_ppo.errors import UserError
from tfa_ppo.networks._layers import is_network
from tfa_ppo.specs import tensor_spec
from tfa_ppo.typing import types
from tfa_ppo.typing.types import Splitter


def get_input_spec(observation_spec: SpecNest, splitter: Splitter | None) -> SpecNest:
    """Returns the spec of the network's input: the observation without the mask of `splitter`."""
    if splitter is None:
        return observation_spec
    return tracing.infer_output_specs(splitter, observation_spec)[0]


def validate_network(network: object, name: str) -> None:
    """Raises unless `network`, the argument called `name`, is a `Network`."""
    if not is_network(network):
        raise UserError(
            f"{name} is a {type(network).__name__}; pass a Network, such as "
            "networks.Sequential([model])."
        )


def count_actions(action_spec: SpecNest) -> int:
    """Returns the number of actions. Raises unless the spec is one integer scalar from 0."""
    heads = tf.nest.flatten(action_spec)
    if len(heads) != 1 or heads[0].shape.rank or not heads[0].dtype.is_integer:
        raise UserError(
            f"Only scalar actions of an integer dtype have Q-values, not {action_spec}; number "
            "the choices from 0 in one spec of shape ()."
        )
    count = int(_categorical.count_choices(heads[0]))
    if heads[0].minimum != 0:
        raise UserError(
            f"The action's minimum is {heads[0].minimum}; it needs a minimum of 0, so wrap the "
            "environment in ActionOffsetWrapper."
        )
    return count


def validate_q_values(output: Nest, count: int, label: str) -> None:
    """Raises unless the spec `output` of the network `label` is a vector of `count` Q-values."""
    is_vector = isinstance(output, tf.TensorSpec) and output.shape == (count,)
    if not is_vector or not output.dtype.is_floating:
        raise UserError(
            f"{label} returns {output}; it must return one float tensor with inner dims "
            f"({count},), a value for each action."
        )


def validate_actions(distributions: NestOf[types.Distribution], action_spec: SpecNest) -> None:
    """Raises unless samples of `distributions`, with batch size 1, match `action_spec`."""
    actual, expected = (
        [(leaf.dtype.is_integer, tuple(leaf.shape[1:])) for leaf in tf.nest.flatten(nest)]
        for nest in (
            ops.sample(distributions, (0, 0)),
            tensor_spec.zero_spec_nest(action_spec, [1]),
        )
    )
    if actual != expected:
        description = ", ".join(
            f"{'integers' if is_integer else 'floats'} {shape}" for is_integer, shape in actual
        )
        raise UserError(
            f"The actor_network output spec does not match the action spec: it gives "
            f"{description} for {action_spec}. Build the network from that spec."
        )
