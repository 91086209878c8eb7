"""The base class of networks."""

import inspect
from collections.abc import Callable, Sequence
from typing import Any, Self

import keras
import numpy as np
import tensorflow as tf
from tensorflow_probability.python.distributions import Distribution

from tfa_ppo._core import model_variables, tracing
from tfa_ppo._core.nests import Nest
from tfa_ppo._core.private_api import TRACKING_PREFIX, keras_layers
from tfa_ppo._core.private_api.checkpoints import CustomCheckpointModule
from tfa_ppo._core.spec_checks import SpecNest
from tfa_ppo.distributions import ops
from tfa_ppo.distributions._conditional import Conditional, Head
from tfa_ppo.errors import UserError
from tfa_ppo.networks import _arguments, _call_scope, _derived_state, _inputs, _keras_rules, _layers
from tfa_ppo.specs import tensor_spec
from tfa_ppo.specs.distribution_spec import DistributionSpecV2

__all__ = ["DistributionNetwork", "Network", "create_variables", "get_state_spec"]


class Network(CustomCheckpointModule):
    """A function from inputs and a state to outputs and the next state.

    Subclasses define `call(inputs, step_type, network_state, training)`, omitting the arguments
    they do not use, and return `(outputs, network_state)`. Inputs are `[B, ...]` or `[B, T, ...]`;
    the state is always `[B, ...]`. Attributes may hold Keras 3 layers, Keras 2 layers, other
    networks and raw variables in any mix. A layer or network that `call` invokes without
    `training` inherits this network's.

    This class and the built-in networks differ from TF-Agents' as follows:

    - It is a `tf.Module` with `losses`, not a Keras 2 layer, so it has no `add_loss` or
      `get_config`. `variables` are ordered by attribute name, not by creation.
    - Integer actions are sampled from their minimum, not from 0, and may have unequal sizes.
    - A built-in actor rejects unbounded float actions instead of scaling its mean by the dtype's
      limits. Use `NormalProjectionNetwork(spec, mean_transform=None)` in
      `continuous_projection_net`.
    - A built or adapted preprocessing layer is used directly, not copied with new weights. A
      network's `copy` has its own trainable weights and keeps the adapted state.
    - `Concatenate` works as a dict's combiner without preprocessing layers.
    - A recurrent layer in `Sequential` needs no `return_state=True`, and its state is zeroed on
      FIRST.
    - The `seed` of `ActorDistributionNetwork` and `PPOActorNetwork` seeds all default initializers,
      with values that differ from TF-Agents'.
    - `input_dropout_layer_params` is rejected.
    - `SquashToSpecNormal.stddev` is not implemented.

    Args:
      input_tensor_spec: The spec of one input, without batch dimensions. It may instead be given
        to `create_variables`.
      state_spec: The spec of the state, `()` for none.
      name: Defaults to the name of the class.
    """

    _trainable_weights: Sequence[keras.Variable] = ()  # The weights that `add_weight` created.

    def __new__(cls, *args: object, **kwargs: object) -> Self:
        network = super().__new__(cls)
        network._set_untracked(_constructor_arguments=_arguments.ConstructorArguments(args, kwargs))
        return network

    def __init__(
        self, input_tensor_spec: Nest = None, state_spec: Nest = (), name: str | None = None
    ) -> None:
        super().__init__(name="network")
        self._name = name or type(self).__name__  # tf.Module itself allows identifiers only.
        self._set_untracked(
            _input_tensor_spec=_to_tensor_specs(input_tensor_spec),
            _state_spec=_to_tensor_specs(state_spec),
            _created_output_spec=None,
        )
        self.built = False
        self.trainable = True

    @property
    def input_tensor_spec(self) -> Nest:
        return self._input_tensor_spec

    @property
    def state_spec(self) -> Nest:
        return self._state_spec

    def build(self, input_shape: Nest) -> None:
        """Runs once before the first call, for weights whose shape depends on the input's."""

    def call(self, *args: Any, **kwargs: Any) -> tuple[Nest, Nest]:
        raise NotImplementedError(f"{type(self).__name__} must define call().")

    @tf.autograph.experimental.do_not_convert
    def __call__(self, inputs: Nest, *args: Nest, **kwargs: Nest) -> tuple[Nest, Nest]:
        """Checks `inputs` against the spec and returns `(outputs, network_state)` from `call`."""
        inputs = tf.nest.map_structure(_to_tensor, inputs)
        if self.input_tensor_spec is not None:
            _inputs.get_outer_rank(inputs, self.input_tensor_spec)
        if not self.built:
            with tf.init_scope():
                self.build(tf.nest.map_structure(lambda x: getattr(x, "shape", None), inputs))
        call = tracing.convert_user_function(self.call)
        default = keras_layers.get_default_training()
        training, kwargs = _arguments.resolve_training(type(self).call, args, kwargs, default)
        keywords = _arguments.adapt_keyword_arguments(type(self).call, len(args), kwargs)
        with (
            _derived_state.finalize_layers(self, self.built),
            _call_scope.record_call(self, training),
        ):
            result = call(inputs, *args, **keywords)
        if not isinstance(result, tuple | list) or len(result) != 2:
            raise UserError(
                f"{type(self).__name__}.call returned {type(result).__name__}; it must return "
                "(outputs, network_state)."
            )
        self.built = True
        return result[0], result[1]

    def create_variables(self, input_tensor_spec: Nest = None, **kwargs: Nest) -> Nest:
        """Creates the weights by calling the network once, and returns the spec of its output.

        Args:
          input_tensor_spec: The spec of one input; required if the constructor received none.
          **kwargs: Passed to `call`.
        """
        if self._created_output_spec is not None:
            return self._created_output_spec
        if self.input_tensor_spec is None:
            if input_tensor_spec is None:
                raise UserError(f"{self.name} has no input spec; pass one to create_variables.")
            self._set_untracked(_input_tensor_spec=_to_tensor_specs(input_tensor_spec))
        spec = self.input_tensor_spec if input_tensor_spec is None else input_tensor_spec
        _keras_rules.validate_layers(self)
        with tf.init_scope():
            outputs, _ = self(
                _inputs.create_example_batch(_to_tensor_specs(spec), 1),
                step_type=tf.zeros([1], tf.int32),
                network_state=self.get_initial_state(1),
                **kwargs,
            )
            self._set_untracked(
                _created_output_spec=tf.nest.map_structure(_get_unbatched_spec, outputs)
            )
        return self._created_output_spec

    def get_initial_state(self, batch_size: int | tf.Tensor | None = None) -> Nest:
        """Returns the state at the start of an episode, `[batch_size, ...]`."""
        return self._get_initial_state(batch_size)

    def _get_initial_state(self, batch_size: int | tf.Tensor | None) -> Nest:
        return _layers.create_zero_state(self.state_spec, batch_size)

    def copy(self, **kwargs: Any) -> Self:
        """Returns a new network with new weights; `kwargs` override constructor arguments."""
        arguments = self._constructor_arguments
        names = list(inspect.signature(type(self).__init__).parameters)[1:]
        args = [kwargs.pop(name, value) for name, value in zip(names, arguments.args, strict=False)]
        with _arguments.is_copying.set(True):
            return type(self)(*args, *arguments.args[len(args) :], **{**arguments.kwargs, **kwargs})

    def add_weight(
        self,
        name: str | None = None,
        shape: Sequence[int] = (),
        dtype: str | tf.DType = "float32",
        initializer: _layers.KerasOption = "glorot_uniform",
        regularizer: _layers.KerasOption = None,
        trainable: bool = True,
    ) -> tf.Variable:
        """Creates and returns a weight of this network; the arguments are as in Keras."""
        weight = keras.Variable(
            keras.initializers.get(initializer)(tuple(shape), dtype=tf.as_dtype(dtype).name),
            trainable=trainable,
            name=name,
        )
        weight.regularizer = keras.regularizers.get(regularizer)
        self._trainable_weights = [*self._trainable_weights, weight]
        return weight.value

    @property
    def variables(self) -> list[tf.Variable]:
        self._require_built()
        return self.weights

    @property
    def trainable_variables(self) -> list[tf.Variable]:
        self._require_built()
        return self.trainable_weights

    @property
    def non_trainable_variables(self) -> list[tf.Variable]:
        return self.non_trainable_weights

    @property
    def weights(self) -> list[tf.Variable]:
        """The variables created so far."""
        return model_variables.collect_variables(self)

    @property
    def trainable_weights(self) -> list[tf.Variable]:
        return model_variables.collect_variables(self, trainable_only=True)

    @property
    def non_trainable_weights(self) -> list[tf.Variable]:
        trainable = {id(variable) for variable in self.trainable_weights}
        return [variable for variable in self.weights if id(variable) not in trainable]

    @property
    def losses(self) -> list[tf.Tensor]:
        """Each weight regularizer's current value, and the losses that the last call added."""
        return model_variables.compute_regularization_losses(self) + _call_scope.get_call_losses(
            self
        )

    @property
    def layers(self) -> list[keras.Layer]:
        """The layers and networks that this network's attributes hold."""
        attribute_values = [
            value for name, value in vars(self).items() if not name.startswith(TRACKING_PREFIX)
        ]
        layers = (x for x in tf.nest.flatten(attribute_values) if _layers.is_layer(x))
        return list({id(layer): layer for layer in layers}.values())

    def get_layer(self, name: str | None = None, index: int | None = None) -> keras.Layer:
        """Returns one of `layers`, by name or by index."""
        if (name is None) == (index is None):
            raise UserError(f"get_layer needs either a name or an index; got {name=} and {index=}.")
        for layer_index, layer in enumerate(self.layers):
            if layer.name == name or index in (layer_index, layer_index - len(self.layers)):
                return layer
        names = [layer.name for layer in self.layers]
        raise UserError(f"{self.name} has no layer {name or index!r}; its layers are {names}.")

    def get_weights(self) -> list[np.ndarray]:
        return [variable.numpy() for variable in self.weights]

    def set_weights(self, weights: Sequence[np.ndarray]) -> None:
        """Assigns `weights`, in the order of `get_weights`."""
        variables_by_path = model_variables.get_variables_by_path(self)
        if len(weights) != len(variables_by_path):
            raise UserError(
                f"{self.name} has {len(variables_by_path)} weights, but {len(weights)} were given."
            )
        model_variables.set_state(
            variables_by_path, dict(zip(variables_by_path, weights, strict=True))
        )

    def count_params(self) -> int:
        return sum(variable.shape.num_elements() for variable in self.variables)

    def summary(
        self,
        line_length: int | None = None,
        positions: Sequence[float] | None = None,
        print_fn: Callable[[str], object] | None = None,
    ) -> None:
        """Prints the path and shape of each weight."""
        if positions is not None:
            raise UserError(f"summary does not support positions={positions}; use line_length.")
        shapes = {
            path: str(tuple(variable.shape))
            for path, variable in model_variables.get_variables_by_path(self).items()
        }
        lines = [f"{self.name}: {self.count_params():,} parameters"]
        lines += [
            f"{path} {shape:>{max(1, (line_length or 80) - len(path) - 1)}}"
            for path, shape in shapes.items()
        ]
        for line in lines:
            (print_fn or print)(line)

    def _get_saved_model_children(self) -> dict[str, tf.Variable]:
        """Returns the random state of Keras 3 layers, which a SavedModel would omit."""
        return {
            k: v
            for k, v in model_variables.get_variables_by_path(self).items()
            if "seed_generator" in k
        }

    def _require_built(self) -> None:
        if not self.built:
            raise UserError(f"{self.name} has not been built; call create_variables() first.")

    def _set_untracked(self, **attributes: object) -> None:
        """Sets attributes without tf.Module's tracking, which wraps dicts and lists in proxies."""
        for name, value in attributes.items():
            object.__setattr__(self, name, value)


class DistributionNetwork(Network):
    """A network that returns distributions and declares them as a nest of `DistributionSpec`."""

    def __init__(
        self, input_tensor_spec: Nest, state_spec: Nest, output_spec: Nest, name: str | None
    ) -> None:
        super().__init__(input_tensor_spec, state_spec, name)
        self._set_untracked(_output_spec=output_spec)

    @property
    def output_spec(self) -> Nest:
        return self._output_spec


def create_variables(
    module: _layers.Layer, input_spec: SpecNest | None = None, **kwargs: Nest
) -> Nest:
    """Creates the weights of a network or Keras layer, and returns the spec of its output.

    Args:
      module: The network or layer.
      input_spec: The spec of one input; required unless `module` is a network that has one.
      **kwargs: Passed to the call of a network.
    """
    if _layers.is_network(module):
        return module.create_variables(input_spec, **kwargs)
    if input_spec is None:
        raise UserError(f"{type(module).__name__} is not a Network; pass its input_spec.")
    with tf.init_scope():
        inputs = _inputs.create_example_batch(_to_tensor_specs(input_spec), 1)
        outputs, _ = _layers.call_layer(module, inputs, (), **kwargs)
        return tf.nest.map_structure(_get_unbatched_spec, outputs)


def get_state_spec(layer: _layers.Layer) -> Nest:
    """Returns the state spec of a network or recurrent Keras layer, and `()` for other layers."""
    return _layers.get_state_spec(layer)


def _to_tensor_specs(spec: SpecNest) -> Nest:
    return None if spec is None else tensor_spec.from_spec(spec)


def _to_tensor(value: object) -> Nest:
    """Converts a NumPy value or number to a tensor, and float64 to float32, as Keras does."""
    if isinstance(value, np.ndarray | np.generic | float | int):
        value = tf.convert_to_tensor(value)
    is_float64 = isinstance(value, tf.Tensor) and value.dtype == tf.float64
    return tf.cast(value, tf.float32) if is_float64 else value


def _get_unbatched_spec(output: tf.Tensor | Head) -> tf.TensorSpec | DistributionSpecV2:
    """Returns the spec of a tensor or distribution without its batch dimension."""
    if not isinstance(output, Distribution | Conditional):
        return tf.TensorSpec(output.shape[1:], output.dtype)
    parameters = tf.nest.map_structure(_get_unbatched_spec, ops.parameters(output, 1))
    if isinstance(output, Conditional):
        event_shape = tf.TensorShape(output.action_shape)
    else:
        event_shape = ops.sample(output, (0, 0)).shape[1:]
    return DistributionSpecV2(event_shape, output.dtype, parameters, output)
