"""Builds the actor and the critic that suit an observation spec and an action spec."""

import logging
import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import keras
import numpy as np
import tensorflow as tf

from tfa_ppo._core import critic_fields, model_variables
from tfa_ppo._core.critic_fields import CriticKeys
from tfa_ppo._core.entities import EntityAction
from tfa_ppo._core.nests import Nest, ValueNest
from tfa_ppo._core.spec_checks import SpecNest
from tfa_ppo.distributions._conditional import Conditional
from tfa_ppo.errors import UserError
from tfa_ppo.networks import _inputs, _layers
from tfa_ppo.networks._default import encoders, entity_heads, heads, user_models
from tfa_ppo.networks._default.entity_encoder import EntityFeatures
from tfa_ppo.networks._default.field_encoding import Encoding
from tfa_ppo.networks._default.field_encoding import is_image as is_image
from tfa_ppo.networks._default.user_models import ModelSource
from tfa_ppo.networks.network import Network
from tfa_ppo.networks.utils import BatchSquash
from tfa_ppo.specs import tensor_spec

__all__ = ["build"]

_LOG = logging.getLogger(__name__)
_CELLS = {"lstm": keras.layers.LSTMCell, "gru": keras.layers.GRUCell}
_HIDDEN_GAIN, _ACTION_GAIN, _VALUE_GAIN = math.sqrt(2), 0.01, 1.0
# A normalized layer ignores the size of its weights, and small ones rotate faster at the same rate.
_NORMALIZED_GAIN = 0.5
_NORM_EPSILON = 1e-5
_ENTITY_SUM_SCALE = 1 / 8  # A constant, since values must not depend on the amount of padding.

_OrthogonalFactory = Callable[[float], keras.initializers.Initializer]  # Takes the gain.


def build(
    observation_spec: SpecNest,
    action_spec: SpecNest,
    *,
    hidden_sizes: Sequence[int] = (64, 64),
    activation: str = "tanh",
    log_std_init: float = 0.0,
    shared_trunk: bool = False,
    memory: str = "none",
    memory_size: int = 64,
    actor_network: ModelSource | None = None,
    critic_network: ModelSource | None = None,
    actor_output: str = "auto",
    critic_observation_key: CriticKeys = None,
    seed: int = 0,
    layer_norm: bool = False,
    _encoding: Encoding | None = None,
) -> tuple[Network, Network]:
    """Returns `(actor_net, value_net)`, their weights created.

    Kernels are orthogonal, with gain sqrt(2) in convolutions and hidden layers (0.5 with
    `layer_norm`), 1 in the recurrent and value layers, and 0.01 in the action heads.

    A field is an image if it is uint8 `[H, W]` with sides of at least 16, or has three dimensions
    (four with a leading frame stack) with sides of at least 3. A float field with sides under 8
    also needs bounds within [-1, 255]. Two equal adjacent dimensions are the height and width;
    otherwise, the smaller of the first and last is the channel axis. So 46x9x9 and 2x6x7 are
    channels-first, and 8x8x111 and 6x7x2 are channels-last.

    An image's shorter side selects its ReLU convolutions, as (filters, kernel, stride):

    - 36 or more: (32, 8, 4), (64, 4, 2), (64, 3, 1), as in the Nature CNN.
    - 20 to 35: (32, 4, 2), (64, 3, 2).
    - Under 20: (32, 3, 1) twice, with same padding.

    Args:
      observation_spec: What the networks read, with any action mask removed.
      action_spec: The actor returns a nest of distributions shaped like this.
      hidden_sizes: The dense layers, which follow any convolutions and precede the memory.
      activation: The Keras activation of those layers.
      log_std_init: The initial log standard deviation of float actions.
      shared_trunk: Whether both have the same `.trunk`, and differ only in `.head`.
      memory: "none", "lstm" or "gru".
      memory_size: The units of the memory.
      actor_network: Replaces the default actor: a model, class, factory or "module:name".
      critic_network: Replaces the default critic in the same way.
      actor_output: What `actor_network` returns for integer actions: "logits", "probabilities", or
        "auto" to tell from its output.
      critic_observation_key: A key of a dict observation that the actor does not read, or a list
        of such keys. In a list, the key of a nested dict is a tuple of keys.
      seed: Determines the initial weights, whatever the global seed.
      layer_norm: Whether each dense layer's outputs are scaled to a root mean square of 1 before
        the activation.
    """
    observation_spec = tensor_spec.from_spec(observation_spec)
    action_spec = tensor_spec.from_spec(action_spec)
    _check_choice("memory", memory, ("none", *_CELLS))
    _check_choice("actor_output", actor_output, ("auto", "logits", "probabilities"))
    if min([*hidden_sizes, memory_size]) < 1:
        raise UserError(
            f"hidden_sizes {tuple(hidden_sizes)} and memory_size {memory_size} must be positive."
        )
    if shared_trunk and (actor_network is not None or critic_network is not None):
        raise UserError(
            "shared_trunk applies to the default networks; turn it off, and give your own actor "
            "and critic the same layers instead."
        )
    if layer_norm and actor_network is not None and critic_network is not None:
        _LOG.warning("layer_norm has no effect, since both networks are your own.")
    if shared_trunk and critic_observation_key is not None:
        raise UserError(
            "critic_fields, centralized_critic and critic_observation_key give the critic other "
            "inputs than the actor, so they need shared_trunk off."
        )
    encoding = _encoding or Encoding()
    actor_spec = critic_fields.create_actor_spec(observation_spec, critic_observation_key)
    actor_seed, critic_seed = np.random.default_rng(seed).integers(2**31, size=2).tolist()

    def build_trunk(
        spec: SpecNest, orthogonal: _OrthogonalFactory, entity_actions: Sequence[EntityAction] = ()
    ) -> _Trunk:
        layers = hidden_sizes, activation, layer_norm
        return _Trunk(spec, encoding, *layers, memory, memory_size, orthogonal, entity_actions)

    actor: Network
    critic: Network
    if actor_network is None:
        orthogonal = _create_orthogonal_factory(actor_seed)
        actor_trunk = build_trunk(actor_spec, orthogonal, encoding.entity_layout.actions)
        if encoding.entity_layout.actions:
            actor = _EntityActor(
                actor_trunk, action_spec, log_std_init, orthogonal, encoding, activation
            )
        else:
            actor = _Actor(actor_trunk, action_spec, log_std_init, orthogonal)
    else:
        actor = user_models.build_actor(
            actor_network,
            actor_spec,
            action_spec,
            encoding,
            output=actor_output,
            log_std_init=log_std_init,
            unwrap=critic_observation_key is not None,
            seed=actor_seed,
        )
        if memory != "none" and _layers.is_empty(actor.state_spec):
            raise UserError(
                f"memory={memory} applies to the default networks; turn it off, or make "
                "actor_network a tfa_ppo.networks.Sequential with a recurrent layer."
            )
    if critic_network is None:
        orthogonal = _create_orthogonal_factory(critic_seed)
        critic_trunk = actor_trunk if shared_trunk else build_trunk(observation_spec, orthogonal)
        critic = _Critic(critic_trunk, orthogonal)
    else:
        critic = user_models.build_critic(
            critic_network, observation_spec, action_spec, encoding, critic_seed
        )
    actor.create_variables()
    critic.create_variables()
    return actor, critic


def get_output_size(action_spec: SpecNest) -> int:
    """Returns the total number of logits and means that an actor outputs for `action_spec`."""
    return sum(heads.get_head_sizes(tensor_spec.from_spec(action_spec)))


class _FeaturesAndEntities(NamedTuple):
    features: tf.Tensor
    entities: tuple[EntityFeatures, ...]  # The field of each entity action.
    entity_sums: tf.Tensor  # The summed embeddings of every entity field, concatenated.


type _TrunkOutput = tf.Tensor | _FeaturesAndEntities


class _Trunk(Network):
    """Observations to features: the encoder, the dense layers, then the memory.

    With entity fields, the output also has their sums, and the encoded rows that `entity_actions`
    select from.
    """

    def __init__(
        self,
        spec: Nest,
        encoding: Encoding,
        hidden_sizes: Sequence[int],
        activation: str,
        layer_norm: bool,
        memory: str,
        memory_size: int,
        orthogonal: _OrthogonalFactory,
        entity_actions: Sequence[EntityAction],
    ) -> None:
        cell, state_spec = None, ()
        if memory != "none":
            cell = _CELLS[memory](
                memory_size, kernel_initializer=orthogonal(1), recurrent_initializer=orthogonal(1)
            )
            state_spec = tuple(tf.nest.flatten(_layers.get_state_spec(cell)))
        super().__init__(spec, state_spec, "Trunk")
        self.encoder = encoders.Encoder(spec, encoding, lambda: orthogonal(_HIDDEN_GAIN))
        self._set_untracked(_entity_paths=[action.field_path for action in entity_actions])
        activate = _create_normalized_activation(activation) if layer_norm else activation
        gain = _NORMALIZED_GAIN if layer_norm else _HIDDEN_GAIN
        self.hidden = [
            keras.layers.Dense(size, activate, kernel_initializer=orthogonal(gain))
            for size in hidden_sizes
        ]
        self.memory = cell
        if layer_norm:
            self.layer_norm = model_variables.create_marker_variable()

    def call(
        self,
        observation: ValueNest,
        step_type: tf.Tensor | None = None,
        network_state: ValueNest = (),
    ) -> tuple[_TrunkOutput, Nest]:
        """Returns the features, with any entity embeddings and sums, and the next memory state."""
        spec = self.input_tensor_spec
        rows = BatchSquash(_inputs.get_outer_rank(observation, spec))
        features, entities = self.encoder.encode(
            [rows.flatten(x) for x in _inputs.flatten_inputs(observation, spec)]
        )
        for layer in self.hidden:
            features = layer(features)
        features, state = rows.unflatten(features), ()
        if self.memory is not None:
            if _layers.is_empty(network_state):
                network_state = self.get_initial_state(tf.shape(features)[0])
            features, state = _layers.unroll_cell(
                self.memory, features, network_state, step_type, False
            )
        if not entities:
            return features, state
        fields = tuple(entities[path] for path in self._entity_paths)
        sums = tf.concat([tf.reduce_sum(field.embeddings, 1) for field in entities.values()], 1)
        fields, sums = tf.nest.map_structure(rows.unflatten, (fields, sums))
        return _FeaturesAndEntities(features, fields, sums), state


class _TrunkAndHead(Network):
    def __init__(self, trunk: _Trunk, name: str) -> None:
        super().__init__(trunk.input_tensor_spec, trunk.state_spec, name)
        self.trunk = trunk

    def head(self, features: _TrunkOutput, training: bool = False) -> Nest:
        """Returns the network's output, given its trunk's."""
        raise NotImplementedError

    def call(
        self,
        observation: ValueNest,
        step_type: tf.Tensor | None = None,
        network_state: ValueNest = (),
    ) -> tuple[Nest, Nest]:
        features, state = self.trunk(observation, step_type, network_state)
        return self.head(features), state


class _Actor(_TrunkAndHead):
    def __init__(
        self, trunk: _Trunk, action_spec: Nest, log_std_init: float, orthogonal: _OrthogonalFactory
    ) -> None:
        super().__init__(trunk, "Actor")
        self._set_untracked(_action_spec=action_spec)
        self.heads = heads.create_heads(action_spec, log_std_init, scale_means=True)
        self.outputs = [
            keras.layers.Dense(head.size, kernel_initializer=orthogonal(_ACTION_GAIN))
            for head in self.heads
        ]

    def head(self, features: tf.Tensor, training: bool = False) -> Nest:
        """Returns the nest of action distributions for the trunk's `features`."""
        if isinstance(features, _FeaturesAndEntities):
            features = features.features
        rows = BatchSquash(features.shape.rank - 1)
        features = rows.flatten(features)
        pairs = zip(self.heads, self.outputs, strict=True)
        distributions = [
            head(rows.unflatten(_layers.promote_to_float32(dense(features))))
            for head, dense in pairs
        ]
        return tf.nest.pack_sequence_as(self._action_spec, distributions)


class _EntityActor(_TrunkAndHead):
    """An actor with entity actions, on whose choices its other heads are conditioned."""

    def __init__(
        self,
        trunk: _Trunk,
        action_spec: Nest,
        log_std_init: float,
        orthogonal: _OrthogonalFactory,
        encoding: Encoding,
        activation: str,
    ) -> None:
        super().__init__(trunk, "Actor")
        self._set_untracked(_action_spec=action_spec)
        self.heads = heads.create_heads(action_spec, log_std_init, scale_means=True)
        self.entity_outputs = entity_heads.EntityOutputs(
            action_spec,
            encoding.entity_layout.actions,
            encoding.entity_size,
            activation,
            orthogonal,
            _ACTION_GAIN,
        )

    def head(self, features: _TrunkOutput, training: bool = False) -> Nest:
        """Returns the nest of action distributions, as a `Conditional` where one has parents."""
        rows = BatchSquash(features.features.shape.rank - 1)
        inputs = tf.nest.map_structure(rows.flatten, (features.features, features.entities))
        outputs = self.entity_outputs(*inputs)
        distributions = []
        for head, (values, parents) in zip(self.heads, outputs, strict=True):
            distribution = head(rows.unflatten(values))
            shape = tuple(head.spec.shape)
            distributions.append(
                Conditional(distribution, parents, shape) if parents else distribution
            )
        return tf.nest.pack_sequence_as(self._action_spec, distributions)


class _Critic(_TrunkAndHead):
    """A critic. With entity fields it adds a term for each entity, so totals extrapolate."""

    def __init__(self, trunk: _Trunk, orthogonal: _OrthogonalFactory) -> None:
        super().__init__(trunk, "Critic")
        self.output = keras.layers.Dense(1, kernel_initializer=orthogonal(_VALUE_GAIN))
        if trunk.encoder.entities:
            self.entity_output = keras.layers.Dense(
                1, use_bias=False, kernel_initializer="zeros", dtype="float32"
            )

    def head(self, features: _TrunkOutput, training: bool = False) -> tf.Tensor:
        """Returns one value per row of `features`, plus a linear term of any entity sums."""
        entity_sums = None
        if isinstance(features, _FeaturesAndEntities):
            features, _, entity_sums = features
        rows = BatchSquash(features.shape.rank - 1)
        values = _layers.promote_to_float32(self.output(rows.flatten(features)))
        if entity_sums is not None:
            values += _ENTITY_SUM_SCALE * self.entity_output(rows.flatten(entity_sums))
        return rows.unflatten(tf.squeeze(values, -1))


def _create_normalized_activation(activation: str) -> Callable[[tf.Tensor], tf.Tensor]:
    """Returns a function that applies RMS normalization without weights, then `activation`.

    Many correlated observations add up to large sums, which would saturate the activation.
    """
    activate = keras.activations.get(activation)

    def normalize_and_activate(sums: tf.Tensor) -> tf.Tensor:
        float32_sums = _layers.promote_to_float32(sums)
        mean_square = tf.reduce_sum(tf.square(float32_sums), -1, keepdims=True) * (
            1 / sums.shape[-1]
        )
        return activate(
            tf.cast(float32_sums * tf.math.rsqrt(mean_square + _NORM_EPSILON), sums.dtype)
        )

    return normalize_and_activate


def _create_orthogonal_factory(seed: int) -> _OrthogonalFactory:
    """Returns a function from a gain to an orthogonal initializer, seeded in turn from `seed`."""
    seeds = np.random.default_rng(seed)
    return lambda gain: keras.initializers.Orthogonal(gain, seed=int(seeds.integers(1, 2**31)))


def _check_choice(name: str, value: str, allowed: Sequence[str]) -> None:
    if value not in allowed:
        raise UserError(f"{name} is {value!r}; choose from {', '.join(allowed)}.")
