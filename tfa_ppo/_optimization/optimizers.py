"""One interface to Keras 3, Keras 2 and `tf.compat.v1` optimizers, matching `Model.fit`."""

import contextlib
import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import keras
import tensorflow as tf

from tfa_ppo._core import model_variables, per_call_values, private_api
from tfa_ppo._core.private_api import optimizers as private_optimizers
from tfa_ppo._optimization.attribute_tracker import AttributeTracker
from tfa_ppo.errors import UserError
from tfa_ppo.typing import types


def wrap_optimizer(optimizer: types.Optimizer, networks: Sequence[types.Network]) -> "Optimizer":
    """Returns a wrapper of `optimizer`, after building its slots for the trainable weights."""
    wrapper_class = (
        _Keras3Optimizer if isinstance(optimizer, keras.optimizers.Optimizer) else Optimizer
    )
    with tf.init_scope():  # Slots cannot be made inside a compiled loop.
        return wrapper_class(optimizer, networks)


class Optimizer:
    """Wraps a Keras 2 or `tf.compat.v1` optimizer, and is the base of the Keras 3 wrapper.

    Attributes:
        weights: The variables that the optimizer was built for.
        skips_overflows: Whether a non-finite gradient skips the step and lowers the loss scale.
        added_scaler: The `LossScaleOptimizer` that was added for mixed precision, if any.
    """

    added_scaler: keras.optimizers.Optimizer | None = None

    def __init__(self, optimizer: types.Optimizer, networks: Sequence[types.Network]) -> None:
        self.weights = model_variables.collect_variables(*networks, trainable_only=True)
        self._optimizer: Any = optimizer  # The optimizer classes share no base class.
        self._keras_variables = model_variables.get_keras_variables(*networks)
        self.skips_overflows = False
        self._schedule_functions: dict[int, Callable[[], types.Float]] = {}  # By the schedule's id.
        self._build(any(map(_is_mixed_float16, model_variables.get_layers(*networks))))

    def is_built_for(self, optimizer: types.Optimizer, networks: Sequence[types.Network]) -> bool:
        """Returns whether this wraps `optimizer`, with slots for the weights of `networks`."""
        weights = model_variables.collect_variables(*networks, trainable_only=True)
        return optimizer is self._optimizer and set(map(id, weights)) <= set(map(id, self.weights))

    def track_hyperparameters(self, tracker: AttributeTracker) -> None:
        """Registers the attributes of the optimizer and of its schedule with `tracker`."""
        mappings = private_optimizers.get_hyperparameter_mappings(self._optimizer)
        schedules = [x for mapping in mappings for x in mapping.values() if _is_schedule(x)]
        for mapping in [*mappings, *(schedule.__dict__ for schedule in schedules)]:
            tracker.track(
                mapping, [name for name, x in mapping.items() if _is_hyperparameter(name, x)]
            )

    def get_learning_rate(self) -> tf.Tensor | None:
        """Returns the current learning rate; None before Keras 3, which has no public accessor."""
        return None

    def get_loss_scale(self) -> tf.Tensor | None:
        """Returns the loss factor that keeps float16 gradients from underflowing, or None."""
        return tf.cast(self._optimizer.loss_scale, tf.float32) if self._scales_loss else None

    def apply(self, gradients: Sequence[tf.Tensor], weights: Sequence[tf.Variable]) -> None:
        """Applies unscaled `gradients` to `weights`, and then the weights' constraints."""
        with self._per_call_hyperparameters():
            self._optimizer.apply_gradients(list(zip(gradients, weights, strict=True)))
        # These optimizers apply the constraints of raw variables only.
        self._apply_constraints([w for w in weights if id(w) in self._keras_variables])

    def apply_scaled(
        self,
        gradients: Sequence[tf.Tensor],
        weights: Sequence[tf.Variable],
        scaled_weights: Sequence[tf.Variable],
        step_scale: tf.Tensor,
    ) -> None:
        """Like `apply`, but multiplies the step of each of `scaled_weights` by `step_scale`."""
        initial_values = [weight.read_value() for weight in scaled_weights]
        averages = [self._get_moving_average(weight) for weight in scaled_weights]
        self.apply(gradients, weights)
        for weight, initial, average in zip(scaled_weights, initial_values, averages, strict=True):
            unscaled = weight.read_value()
            weight.assign(initial + tf.cast(step_scale, weight.dtype) * (unscaled - initial))
            self._apply_constraints([weight])  # A scaled step can leave a non-convex set.
            if average is not None:  # The optimizer has averaged the unscaled step.
                average_variable, factor = average
                average_variable.assign_add(factor * (weight.read_value() - unscaled))

    def finish_update(self, stepped: tf.Tensor) -> None:
        """With `use_ema`, assigns the weights their moving average if `stepped`, as `fit` does."""
        if _uses_ema(self._optimizer):

            def assign_averages() -> None:
                self._optimizer.finalize_variable_values(self.weights)
                self._apply_constraints(self.weights)  # An average can leave a non-convex set.

            tf.cond(stepped, assign_averages, lambda: None)

    def get_state_variables(self) -> dict[str, tf.Variable]:
        """Returns the step count and the slots, by their keys in the stored state."""
        named = {f"optimizer/{i}": v for i, v in enumerate(_get_variables(self._optimizer))}
        return named | self.get_scaler_variables()

    def get_scaler_variables(self) -> dict[str, tf.Variable]:
        """Returns the variables of `added_scaler`, by their keys in the stored state."""
        if self.added_scaler is None:
            return {}
        scaler = self.added_scaler
        return {
            "loss_scale/steps": scaler.step_counter.value,
            "loss_scale/value": scaler.dynamic_scale.value,
        }

    def _apply_constraints(self, weights: Sequence[tf.Variable]) -> None:
        """Assigns each of `weights` the result of its Keras or `tf.Variable` constraint, if any."""
        for weight in weights:
            constraint = self._keras_variables.get(id(weight), weight).constraint
            if constraint is not None:
                weight.assign(constraint(weight.read_value()))

    def _get_moving_average(self, weight: tf.Variable) -> tuple[tf.Variable, tf.Tensor] | None:
        """Returns the `use_ema` average of `weight`, and its coefficient in the next update."""
        return None

    @contextlib.contextmanager
    def _per_call_hyperparameters(self) -> Iterator[None]:
        """Within the block, the optimizer calls its functions through `per_call_values`."""
        functions = [
            (mapping, name, mapping[name])
            for mapping in private_optimizers.get_hyperparameter_mappings(self._optimizer)
            for name in private_optimizers.CALLABLE_HYPERPARAMETERS & mapping.keys()
            if _is_user_function(mapping[name])
        ]
        is_keras = not isinstance(self._optimizer, tf.compat.v1.train.Optimizer)
        state = _get_variables(self._optimizer) if functions and is_keras else ()
        for mapping, name, function in functions:
            if _is_schedule(function):
                function = self._bind_schedule(function, mapping)
            mapping[name] = functools.partial(per_call_values.evaluate, function, state)
        try:
            yield
        finally:
            for mapping, name, function in functions:
                mapping[name] = function

    def _bind_schedule(
        self, schedule: Callable[..., types.Float], attributes: Mapping[str, Any]
    ) -> Callable[[], types.Float]:
        """Returns a cached function that evaluates `schedule` at the step in `attributes`."""
        function = functools.partial(schedule, private_optimizers.get_step_variable(attributes))
        return self._schedule_functions.setdefault(id(schedule), function)

    def _build(self, mixed_float16: bool) -> None:
        """Creates the slots. `mixed_float16` is whether a layer's policy needs loss scaling."""
        self._scales_loss = hasattr(self._optimizer, "get_scaled_loss")
        if mixed_float16 and not self._scales_loss:
            raise UserError(
                f"The networks use mixed_float16, and a {type(self._optimizer).__name__} does not "
                "scale the loss; pass a Keras 3 optimizer, or wrap it in a LossScaleOptimizer."
            )
        self.skips_overflows = self._scales_loss and self._optimizer.dynamic
        private_api.build_legacy_optimizer(self._optimizer, self.weights)


class _Keras3Optimizer(Optimizer):
    """Passes Keras variables to the optimizer, which reads their constraints, names and paths."""

    def get_learning_rate(self) -> tf.Tensor | None:
        with self._per_call_hyperparameters():
            rate = getattr(self._optimizer, "learning_rate", None)  # A composite has none.
        return None if rate is None else tf.convert_to_tensor(rate)

    def get_loss_scale(self) -> tf.Tensor | None:
        if not self.skips_overflows and self._outer_optimizer.loss_scale_factor is None:
            return None
        return self._outer_optimizer.scale_loss(tf.ones([]))

    def apply(self, gradients: Sequence[tf.Tensor], weights: Sequence[tf.Variable]) -> None:
        if (scale := self.get_loss_scale()) is not None:  # The optimizer divides by it again.
            gradients = [gradient * tf.cast(scale, gradient.dtype) for gradient in gradients]
        variables = [self._keras_variables[id(weight)] for weight in weights]
        with self._per_call_hyperparameters():
            self._outer_optimizer.apply_gradients(list(zip(gradients, variables, strict=True)))

    def _get_moving_average(self, weight: tf.Variable) -> tuple[tf.Variable, tf.Tensor] | None:
        variable = self._keras_variables[id(weight)]
        for optimizer in private_optimizers.flatten_optimizer(self._optimizer):
            if (average := private_optimizers.get_moving_average(optimizer, variable)) is not None:
                is_first_step = tf.equal(optimizer.iterations, 0)
                factor = tf.where(is_first_step, 1.0, 1.0 - optimizer.ema_momentum)
                return average.value, tf.cast(factor, weight.dtype)
        return None

    def _build(self, mixed_float16: bool) -> None:
        """Creates the slots. If `mixed_float16` lacks a loss scale, adds a `LossScaleOptimizer`."""
        for weight in self.weights:
            if id(weight) not in self._keras_variables:
                self._keras_variables[id(weight)] = _as_keras_variable(weight)
        variables = [self._keras_variables[id(weight)] for weight in self.weights]
        if not self._optimizer.built:
            self._optimizer.build(variables)
            private_api.track_raw_weights(self._optimizer)
        self._outer_optimizer = self._optimizer
        self.skips_overflows = isinstance(self._optimizer, keras.optimizers.LossScaleOptimizer)
        if mixed_float16 and self.get_loss_scale() is None:
            self._outer_optimizer = self.added_scaler = keras.optimizers.LossScaleOptimizer(
                self._optimizer
            )
            self._outer_optimizer.build(variables)
            self.skips_overflows = True


def _as_keras_variable(weight: tf.Variable) -> keras.Variable:
    """Returns a Keras variable that shares the storage and the constraint of `weight`."""
    name = weight.name.partition(":")[0].replace("/", "_")  # Keras rejects ":" and "/".
    zeros = keras.initializers.Zeros()
    variable = keras.Variable(zeros, tuple(weight.shape), weight.dtype.name, name=name)
    variable.constraint = weight.constraint and _RawConstraint(weight)
    private_api.share_storage(variable, weight)
    return variable


class _RawConstraint(keras.constraints.Constraint):
    """A `tf.Variable`'s constraint, which may be any function, in the class that Keras 3 needs."""

    def __init__(self, weight: tf.Variable) -> None:
        self._constraint = weight.constraint

    def __call__(self, value: keras.Variable) -> tf.Tensor:
        return self._constraint(tf.convert_to_tensor(value))


def _get_variables(optimizer: types.Optimizer) -> list[tf.Variable]:
    """Returns the state of a Keras 3, Keras 2 or `tf.compat.v1` optimizer as `tf.Variable`s."""
    variables = optimizer.variables() if callable(optimizer.variables) else optimizer.variables
    return [v if isinstance(v, tf.Variable) else v.value for v in variables]


def _uses_ema(optimizer: types.Optimizer) -> bool:
    """Whether `use_ema` is set on the optimizer, or on one that it wraps."""
    optimizers = private_optimizers.flatten_optimizer(optimizer)
    return any(getattr(leaf, "use_ema", False) for leaf in optimizers)


def _is_schedule(value: object) -> bool:
    """Whether `value` is a Keras 3 or Keras 2 `LearningRateSchedule`, which takes the step."""
    return callable(value) and hasattr(value, "get_config")


def _is_user_function(value: object) -> bool:
    """Whether `value` is a function, or a Keras 3 schedule of a class that the user wrote."""
    if isinstance(value, keras.optimizers.schedules.LearningRateSchedule):
        return not type(value).__module__.startswith("keras.")
    return callable(value) and not _is_schedule(value)


def _is_hyperparameter(name: str, value: object) -> bool:
    """Whether an attribute of an optimizer is a hyperparameter, and not state or a cache."""
    if name in private_optimizers.CALLABLE_HYPERPARAMETERS:
        return True
    is_public = not name.startswith("_")
    return isinstance(value, float) or (is_public and isinstance(value, int | None))


def _is_mixed_float16(layer: keras.Layer) -> bool:
    return (layer.compute_dtype, layer.variable_dtype) == ("float16", "float32")
