"""The Gaussian actor of TF-Agents' MuJoCo examples."""

from collections.abc import Sequence

import keras
import tensorflow_probability as tfp

from tfa_ppo.distributions.utils import tanh_squash_to_spec as tanh_and_scale_to_spec
from tfa_ppo.networks import _layers
from tfa_ppo.networks.actor_distribution_network import _normal_projection_net
from tfa_ppo.networks.sequential import Sequential
from tfa_ppo.typing import types

__all__ = ["PPOActorNetwork", "tanh_and_scale_to_spec"]


class PPOActorNetwork:
    """A factory of actors. `seed_stream_class` derives the seed of their weights."""

    def __init__(self, seed_stream_class: type = tfp.util.SeedStream) -> None:
        self.seed_stream_class = seed_stream_class

    def create_sequential_actor_net(
        self,
        fc_layer_units: Sequence[int],
        action_tensor_spec: types.BoundedTensorSpec,
        seed: int | None = None,
    ) -> Sequential:
        """Returns a network of orthogonally initialized tanh layers and a Gaussian head.

        The mean is squashed into the action's bounds, and the initial standard deviation is 0.35.

        Args:
            fc_layer_units: The width of each hidden layer.
            action_tensor_spec: The bounded spec of one float action.
            seed: The seed of the initial weights.
        """
        with _layers.seed_initializers(_layers.derive_weight_seed(seed, self.seed_stream_class)):
            hidden = [
                keras.layers.Dense(units, "tanh", kernel_initializer="orthogonal")
                for units in fc_layer_units
            ]
            return Sequential([*hidden, _normal_projection_net(action_tensor_spec)])
