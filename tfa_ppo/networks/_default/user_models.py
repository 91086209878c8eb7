"""Wraps a custom model, class or factory as an actor or a critic network."""

import inspect
from collections.abc import Callable

import keras
import tensorflow as tf
import tree
from tensorflow_probability.python.distributions import Distribution

from tfa_ppo._core import importing, messages, model_variables, private_api, spec_checks
from tfa_ppo._core.nests import Nest, ValueNest
from tfa_ppo._core.spec_checks import SpecNest
from tfa_ppo.errors import UserError
from tfa_ppo.networks import _calling, _inputs, _keras_rules, _layers
from tfa_ppo.networks._default import heads, user_outputs
from tfa_ppo.networks._default.encoders import Encoder
from tfa_ppo.networks._default.field_encoding import Encoding
from tfa_ppo.networks._default.user_outputs import Output, OutputReader
from tfa_ppo.networks.network import Network
from tfa_ppo.networks.utils import BatchSquash

# A model, a class or function that makes one, or "module:name" for any of these.
type ModelSource = str | Callable[..., object]

_PROBE_ROWS = 5
_SIZES = ("state_size", "action_size")
_SPECS = ("observation_spec", "action_spec", "input_tensor_spec", "output_tensor_spec")


def build_actor(
    source: ModelSource,
    observation_spec: SpecNest,
    action_spec: SpecNest,
    encoding: Encoding,
    *,
    output: str,
    log_std_init: float,
    unwrap: bool,
    seed: int,
) -> Network:
    """Returns an actor network that wraps a custom model.

    Args:
        source: A model, a class or factory of one, or its import name.
        observation_spec: The specs of the network's input.
        action_spec: The action specs.
        encoding: Encodes the observation for a model that takes a vector.
        output: The `actor_output` setting: "auto", "logits" or "probabilities".
        log_std_init: The initial log standard deviation of float actions.
        unwrap: Whether the model receives `x` from the observation `{"observation": x}`.
        seed: Seeds the initial weights.
    """
    with _layers.seed_initializers(seed):
        model = _Model("actor_network", source, observation_spec, action_spec, encoding, unwrap)
        return _UserActor(model, action_spec, output, log_std_init)


def build_critic(
    source: ModelSource,
    observation_spec: SpecNest,
    action_spec: SpecNest,
    encoding: Encoding,
    seed: int,
) -> Network:
    """Returns a value network that wraps a custom model. The arguments are `build_actor`'s."""
    with _layers.seed_initializers(seed):
        model = _Model("critic_network", source, observation_spec, action_spec, encoding, False)
        return _UserCritic(model)


def takes_state_size(role: str, source: ModelSource) -> bool:
    """Returns whether `source`, the setting `role`, builds a model of the encoded vector."""
    return "state_size" in _get_factory_arguments(role, _load_source(source)).values()


class _Model(Network):
    """Prepares a custom model's inputs. Unless it is a `Network`, they have one batch dimension.

    Every leaf of its outputs is an `Output`.
    """

    def __init__(
        self,
        role: str,
        source: ModelSource,
        spec: Nest,
        action_spec: Nest,
        encoding: Encoding,
        unwrap: bool,
    ) -> None:
        seen_spec = spec["observation"] if unwrap and list(spec) == ["observation"] else spec
        model = _construct_model(role, _load_source(source), seen_spec, action_spec)
        super().__init__(spec, model.state_spec if _layers.is_network(model) else (), role)
        self._set_untracked(_seen_spec=seen_spec)
        self.model = model
        takes_vector = takes_state_size(role, source) or _declares_vector(model, seen_spec)
        self._encoder = Encoder(spec, encoding, None) if takes_vector else None

    def call(
        self,
        observation: ValueNest,
        step_type: tf.Tensor | None,
        network_state: ValueNest,
        training: bool,
    ) -> tuple[Nest, Nest]:
        """Casts or encodes `observation`, and returns the model's `Output`s and next state."""
        leaves = [
            # A run's float64 fields have float32 specs here, and may have passed no normalizer.
            tf.cast(leaf, tf.float32)
            if leaf.dtype == tf.float64 and spec.dtype == tf.float32
            else leaf
            for leaf, spec in zip(
                _inputs.flatten_inputs(observation, self.input_tensor_spec),
                tf.nest.flatten(self.input_tensor_spec),
                strict=True,
            )
        ]
        if _layers.is_network(self.model):
            inputs = tf.nest.pack_sequence_as(self._seen_spec, leaves)
            outputs, state = _layers.call_layer(
                self.model, inputs, network_state, step_type, training
            )
            return tf.nest.map_structure(Output.of, outputs), state
        outer_rank = _inputs.get_outer_rank(observation, self.input_tensor_spec)
        rows = BatchSquash(outer_rank)
        leaves = [rows.flatten(leaf) for leaf in leaves]
        if self._encoder is not None:
            inputs = self._encoder(leaves)
        else:  # Most Keras layers reject one-byte inputs.
            leaves = [tf.cast(x, tf.float32) if x.dtype.size == 1 else x for x in leaves]
            inputs = tf.nest.pack_sequence_as(self._seen_spec, leaves)

        def unflatten(output: Output) -> Output:
            return output.map(lambda value: _calling.map_outputs(rows.unflatten, value))

        outputs = tf.nest.map_structure(
            Output.of, _layers.call_stateless_layer(self.model, inputs, training)
        )
        return outputs if outer_rank == 1 else tf.nest.map_structure(unflatten, outputs), ()

    def probe(self) -> Nest:
        """Returns the outputs for a few rows, which also creates the weights.

        Raises:
            UserError: If the model fails, returns another row count, or has untracked weights.
        """
        inputs = _inputs.create_example_batch(self.input_tensor_spec, _PROBE_ROWS)
        first_step_type = tf.zeros([_PROBE_ROWS], tf.int32)
        _keras_rules.validate_layers(self)
        try:
            with tf.GradientTape() as tape:
                outputs, _ = self(
                    inputs, first_step_type, self.get_initial_state(_PROBE_ROWS), False
                )
        except Exception as error:
            shapes = tf.nest.map_structure(lambda s: str(s.shape), self._seen_spec)
            raise UserError(
                f"{self.name} failed on a batch of observations of shape {shapes}: "
                + messages.format_error_with_type(error)[:400]
            ) from error
        for output in tf.nest.flatten(outputs):
            value = output.value
            is_distribution = isinstance(value, Distribution)
            shape = value.batch_shape if is_distribution else getattr(value, "shape", ())
            if tuple(shape[:1]) != (_PROBE_ROWS,):
                raise UserError(
                    f"{self.name} returned {type(value).__name__} of shape {tuple(shape)} for "
                    f"{_PROBE_ROWS} observations; it must return one row for each."
                )
        self._check_weights_are_found(tape.watched_variables())
        return outputs

    def _check_weights_are_found(self, used: tuple[tf.Variable, ...]) -> None:
        """Raises `UserError` if the model has no weights, or does not hold a variable in `used`."""
        tracked_ids = {id(variable) for variable in model_variables.collect_variables(self.model)}
        untracked = [variable.name for variable in used if id(variable) not in tracked_ids]
        if untracked or not tracked_ids:
            problem = (
                f"uses {untracked[0]}, which it does not hold" if untracked else "has no weights"
            )
            raise UserError(
                f"{self.name} {problem}; to be trained and saved, each layer and variable must be "
                "an attribute of the model, or in a list or dict that is one."
            )


class _UserActor(Network):
    """Reads the model's outputs as one array for all actions, or as one output for each."""

    def __init__(
        self, model: _Model, action_spec: SpecNest, output: str, log_std_init: float
    ) -> None:
        super().__init__(model.input_tensor_spec, model.state_spec, "Actor")
        self._set_untracked(_action_spec=action_spec)
        self.body = model
        # None for an action whose distribution the model returns itself.
        self.heads: list[heads.Head | None] = []
        self._readers: list[OutputReader | None] = []
        probes = user_outputs.split_by_head(model.probe(), action_spec, 1)
        for (path, spec), probe in zip(tree.flatten_with_path(action_spec), probes, strict=True):
            name, head = spec_checks.format_field_name("action", path), None
            if isinstance(probe.value, Distribution):
                user_outputs.check_distribution(probe.value, spec, name)
            else:
                (head,) = heads.create_heads(spec, log_std_init, scale_means=False)
            self.heads.append(head)
            self._readers.append(None if head is None else OutputReader(probe, head, output, name))

    def call(
        self,
        observation: ValueNest,
        step_type: tf.Tensor | None,
        network_state: ValueNest,
        training: bool,
    ) -> tuple[Nest, Nest]:
        outputs, state = self.body(observation, step_type, network_state, training)
        outer_rank = _inputs.get_outer_rank(observation, self.input_tensor_spec)
        parts = user_outputs.split_by_head(outputs, self._action_spec, outer_rank)
        distributions = [
            head(reader(part))
            if head and reader
            else user_outputs.convert_to_spec(part.value, spec)
            for part, head, reader, spec in zip(
                parts, self.heads, self._readers, tf.nest.flatten(self._action_spec), strict=True
            )
        ]
        return tf.nest.pack_sequence_as(self._action_spec, distributions), state


class _UserCritic(Network):
    def __init__(self, model: _Model) -> None:
        super().__init__(model.input_tensor_spec, model.state_spec, "Critic")
        self.body = model
        values = [output.value for output in tf.nest.flatten(model.probe())]
        shapes = [tuple(v.shape[1:]) if tf.is_tensor(v) else type(v).__name__ for v in values]
        if shapes not in ([()], [(1,)]):
            raise UserError(
                f"critic_network returned {', '.join(map(str, shapes))} for each observation; it "
                "must return one number: end it with Dense(1)."
            )
        self._squeeze = shapes == [(1,)]

    def call(
        self,
        observation: ValueNest,
        step_type: tf.Tensor | None,
        network_state: ValueNest,
        training: bool,
    ) -> tuple[tf.Tensor, ValueNest]:
        outputs, state = self.body(observation, step_type, network_state, training)
        value = tf.cast(tf.nest.flatten(outputs)[0].value, tf.float32)
        return tf.squeeze(value, -1) if self._squeeze else value, state


def _load_source(source: ModelSource) -> Callable[..., Nest]:
    """Imports `source` if it is a "module:name" string, and otherwise returns it unchanged."""
    return importing.load_with_arguments(source) if isinstance(source, str) else source


def _is_model(value: object) -> bool:
    """Returns whether `value` is a callable, trackable instance, and not a class or factory."""
    return isinstance(value, private_api.AutoTrackable) and callable(value)


def _get_factory_arguments(role: str, source: Callable[..., Nest]) -> dict[str, str]:
    """Maps each argument that a class or function needs to its meaning. A model needs none."""
    if _is_model(source):
        return {}
    if not callable(source):
        raise UserError(f"{role} is {source!r}; give a Keras model, or a class or factory of one.")
    signature = inspect.signature(source.__init__ if inspect.isclass(source) else source)
    parameters = list(signature.parameters.values())[inspect.isclass(source) :]
    parameters = [p for p in parameters if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)]
    meanings = {p.name: p.name for p in parameters if p.name in (*_SIZES, *_SPECS)}
    unnamed = [p.name for p in parameters if p.name not in meanings and p.default is p.empty]
    sizes = [name for name in _SIZES if name not in meanings]
    if len(unnamed) > len(sizes) or (unnamed and any(name in _SPECS for name in meanings)):
        raise UserError(
            f"{role} needs the arguments {unnamed}; it may take (state_size, action_size), "
            "observation_spec and action_spec, or nothing."
        )
    return meanings | dict(zip(unnamed, sizes, strict=False))  # As in `(obs_dim, n_actions)`.


def _construct_model(
    role: str, source: Callable[..., Nest], spec: SpecNest, action_spec: SpecNest
) -> _layers.Layer:
    """Returns `source` if it is a model; else calls it with the sizes or specs that it takes."""
    if _is_model(source):
        return source
    argument_factories = {
        "state_size": lambda: _get_vector_size(spec),
        "action_size": lambda: sum(heads.get_head_sizes(action_spec)),
        "observation_spec": lambda: spec,
        "action_spec": lambda: action_spec,
        "input_tensor_spec": lambda: spec,
        "output_tensor_spec": lambda: action_spec,
    }
    meanings = _get_factory_arguments(role, source)
    arguments = {name: argument_factories[meaning]() for name, meaning in meanings.items()}
    with messages.wrap_user_errors(f"cannot create {role}"):
        model = source(**arguments)
    if not _is_model(model):
        raise UserError(f"{role} returned {type(model).__name__}; it must return a Keras model.")
    return model


def _get_vector_size(spec: SpecNest) -> int:
    """Returns the width of the flat vector that encodes an observation of `spec`."""
    return Encoder(spec, Encoding(), None)(
        tf.nest.flatten(_inputs.create_example_batch(spec, 1))
    ).shape[1]


def _declares_vector(model: keras.Model, spec: Nest) -> bool:
    """Whether the model's `Input` is the encoded vector and not the observation itself."""
    try:
        declared = model.input_shape
    except AttributeError, ValueError:  # Subclassed, or not built yet.
        return False
    if not isinstance(declared, tuple) or len(declared) != 2 or declared[0] is not None:
        return False
    matches_spec = not tf.nest.is_nested(spec) and tuple(spec.shape) == declared[1:]
    return not matches_spec and declared[1] == _get_vector_size(spec)
