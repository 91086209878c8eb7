"""The base of DQN, SAC and REINFORCE, whose `train` is one compiled, checked optimizer step."""

import dataclasses
import math
import warnings
from collections.abc import Callable, Mapping, Sequence

import keras
import tensorflow as tf
import tf_keras
import tree

from tfa_ppo._core import model_variables, private_api, tracing
from tfa_ppo._core.nests import Nest, ValueNest
from tfa_ppo._core.replica_context import is_in_mirrored_replica
from tfa_ppo._optimization import (
    compilation,
    gradient_step,
    numeric_checks,
    optimizer_step,
    optimizers,
)
from tfa_ppo._optimization.overrides import call
from tfa_ppo.agents import _conversion
from tfa_ppo.agents.tf_agent import LossInfo, TFAgent
from tfa_ppo.errors import UserError
from tfa_ppo.networks._layers import NetworkLike
from tfa_ppo.typing import types
from tfa_ppo.utils import common

type OptimizerAssignment = tuple[types.Optimizer | None, Mapping[str, NetworkLike]]
type NetworksAndTargets = tuple[Sequence[NetworkLike], Sequence[NetworkLike]]


@dataclasses.dataclass
class _TrainingCache:
    """The objects that `train` reuses. Checkpoints skip them, and hold their variables directly."""

    compile_mode: compilation.CompileMode
    optimizer_steps: list[optimizer_step.OptimizerStep] = dataclasses.field(default_factory=list)
    # By the `id` of the optimizer.
    wrappers: dict[int, optimizers.Optimizer] = dataclasses.field(default_factory=dict)
    compiled: compilation.CompiledUpdate | None = None
    is_eager: bool = False

    def discard_update(self) -> None:
        self.optimizer_steps, self.compiled = [], None


class OneStepAgent(TFAgent):
    """An agent that takes one step of each of its optimizers per `train` call.

    A subclass calls `_prepare_training`, and defines `_get_optimizer_assignments` and `_loss`.
    """

    _has_variable_length = False  # Whether the length of the data changes from call to call.

    _gradient_clipping: float | None

    def _get_optimizer_assignments(self) -> Sequence[OptimizerAssignment]:
        """Returns each optimizer with the networks that it trains, from the current attributes."""
        raise NotImplementedError

    def _prepare_training(self, jit_compile: str | bool | None) -> None:
        """Builds the optimizers, so that a checkpoint can be restored into them."""
        self._training = _TrainingCache(compilation.parse_compile_mode(jit_compile))
        self._build_optimizer_steps()

    def _build_optimizer_steps(self) -> None:
        """Creates an `OptimizerStep` for each assignment, unless an optimizer is None."""
        training, tracker = self._training, self._attribute_tracker
        with tracker.tracing(self):
            assignments, max_norm = self._get_optimizer_assignments(), self._gradient_clipping
            summary_step = self.train_step_counter if self.summarize_grads_and_vars else None
        if isinstance(max_norm, int | float) and not max_norm >= 0:
            raise UserError(f"gradient_clipping is {max_norm}; pass a positive norm or None.")
        if any(optimizer is None for optimizer, _ in assignments):
            return
        built: dict[int, optimizers.Optimizer] = {}
        for optimizer, _ in assignments:  # One optimizer may have several assignments.
            trained_networks = [networks for other, networks in assignments if other is optimizer]
            wrapper = built.get(id(optimizer)) or training.wrappers.get(id(optimizer))
            if wrapper is None or not wrapper.is_built_for(optimizer, trained_networks):
                wrapper = optimizers.wrap_optimizer(optimizer, trained_networks)
            built[id(optimizer)] = wrapper
            wrapper.track_hyperparameters(tracker)
            tracker.track_networks(trained_networks)
        training.wrappers = built
        training.optimizer_steps = [
            optimizer_step.OptimizerStep(networks, built[id(optimizer)], max_norm, summary_step)
            for optimizer, networks in assignments
        ]
        # Checkpoints would lack these three: a tf.compat.v1 optimizer's slots are stored only
        # beside the raw variables, which Keras 3 hides, as it does the random state of dropout.
        self._loss_scalers = [
            wrapper.added_scaler for wrapper in built.values() if wrapper.added_scaler
        ]
        self._slotted_weights = [weight for wrapper in built.values() for weight in wrapper.weights]
        variables = model_variables.collect_variables([networks for _, networks in assignments])
        self._layer_seeds = [variable for variable in variables if variable.dtype.is_integer]

    def _run_optimizer_steps(
        self,
        optimizer_steps: list[optimizer_step.OptimizerStep],
        experience: ValueNest,
        weights: tf.Tensor | None,
    ) -> tuple[LossInfo, tf.Tensor]:
        """Runs `optimizer_steps`. Returns the losses before the steps, and the error code."""

        def compute() -> tuple[tf.Tensor, LossInfo]:
            info = call(self.loss, experience, weights=weights, training=True)
            return info.loss, info

        return optimizer_steps[0].step(compute)

    def _finish_step(self) -> None:
        """Runs after each successful step; for example, to update target networks."""

    def _get_loss_summaries(
        self, info: LossInfo, weights: tf.Tensor | None
    ) -> dict[str, tf.Tensor]:
        """Returns the scalars that are written as summaries under `Losses/`."""
        return {"total_loss": info.loss}

    @tf.autograph.experimental.do_not_convert
    def _train(self, experience: ValueNest, weights: types.Float | None = None) -> LossInfo:
        """Runs one update, increments the step counter and writes the loss summaries.

        Raises:
            TrainingError: In eager mode, if the loss or a gradient is not finite.
        """
        is_dense = _is_dense(experience)
        if not is_dense:
            experience = _conversion.read_experience(experience, self.data_context)
            is_dense = _is_dense(experience)
        data = (experience, None if weights is None else tf.cast(weights, tf.float32))
        info, error_code = self._run_update(data, is_dense)
        in_xla = private_api.is_in_xla_context()
        if not in_xla:
            info = info._replace(loss=optimizer_step.raise_on_error(error_code, info.loss))
        if self._increments_counter_outside_update():
            # In eager mode an error has already raised. `assign_add` has more Python overhead.
            is_eager = tf.executing_eagerly()
            increment = (
                tf.constant(1) if is_eager else tf.cast(error_code == numeric_checks.NONE, tf.int32)
            )
            tf.raw_ops.AssignAddVariableOp(
                resource=self._train_step_counter.handle, value=increment
            )
        if not in_xla and private_api.get_summary_writer() is not None and _records_summaries():
            common.summarize_scalar_dict(
                self._get_loss_summaries(info, data[1]), self.train_step_counter
            )
        return info

    def _run_update(self, data: ValueNest, is_dense: bool) -> tuple[LossInfo, tf.Tensor]:
        """Runs the update as a trace, or eagerly if the context, data or user code requires it.

        Args:
            data: The experience and the weights.
            is_dense: Whether every leaf of the experience is a dense tensor.
        """
        training = self._training

        def run_tracked(
            update: Callable[[], tuple[LossInfo, tf.Tensor]],
        ) -> tuple[LossInfo, tf.Tensor]:
            return self._attribute_tracker.run_update(update, training.discard_update)

        def run_traced() -> tuple[LossInfo, tf.Tensor]:
            training.compiled = training.compiled or self._compile_update(data)
            return training.compiled(data)

        is_eager = training.is_eager or tf.config.functions_run_eagerly()
        if is_eager or not is_dense or is_in_mirrored_replica():
            return run_tracked(lambda: self._update(data))
        try:
            return run_tracked(run_traced)
        except (AttributeError, TypeError, ValueError, NotImplementedError) as error:
            if training.compile_mode != "auto" or not tf.executing_eagerly():
                raise
            reason = f"{type(error).__name__}: {str(error).strip().splitlines()[-1].strip()}"
        result = self._update(data)  # If the data or the code is wrong, this raises too.
        training.is_eager = True
        warnings.warn(
            f"The loss or a network cannot be traced ({reason}), so train runs eagerly, which is "
            "far slower.",
            stacklevel=4,
        )
        return result

    def _get_optimizer_steps(self) -> list[optimizer_step.OptimizerStep]:
        """Returns the optimizer steps, built on first use; raises if an optimizer is None."""
        if not self._training.optimizer_steps:
            self._build_optimizer_steps()
        if not self._training.optimizer_steps:
            raise UserError("The agent's optimizer is None; pass an optimizer to train it.")
        return self._training.optimizer_steps

    def _increments_counter_outside_update(self) -> bool:
        """Whether `_train` increments the counter, because XLA cannot access an int32 variable.

        A subclass may read the counter after the increment, so its update uses an int64 copy.
        """
        counter = self._train_step_counter
        if counter.dtype != tf.int32 or isinstance(counter, tf.distribute.DistributedValues):
            return False
        return tracing.is_library_code(type(self)) and not is_in_mirrored_replica()

    def _update(self, data: Nest) -> tuple[LossInfo, tf.Tensor]:
        """Trains on `(experience, weights)`. Returns the losses and the error code."""
        info, error_code = self._run_optimizer_steps(self._get_optimizer_steps(), *data)
        increments_counter = not self._increments_counter_outside_update()

        def finish_update() -> None:
            if increments_counter:
                self.train_step_counter.assign_add(1)
            self._finish_step()

        optimizer_step.run_unless_error(error_code, finish_update)
        return info, error_code

    def _compile_update(self, data: Nest) -> compilation.CompiledUpdate:
        """Returns the update as a `CompiledUpdate`, probed with zeros in the shapes of `data`."""
        optimizer_steps, tracker = self._get_optimizer_steps(), self._attribute_tracker

        def update(_: compilation.CompileBoundary, data: ValueNest) -> tuple[LossInfo, tf.Tensor]:
            with tracker.tracing(self):
                return self._update(data)

        def probe(example: ValueNest) -> tf.Tensor:
            optimizer_steps[0].write_summaries({})
            return self.loss(example, training=True).loss

        spec = tree.map_structure(
            lambda leaf: tf.TensorSpec([size or 2 for size in leaf.shape], leaf.dtype), data[0]
        )
        return compilation.CompiledUpdate(
            update,
            tracker.limit_compilation(self._training.compile_mode),
            compilation.Probe(probe, spec, outer_shape=()),
            distributed=False,
            device=gradient_step.get_device(optimizer_steps[0].weights),
            is_one_step=True,
            has_variable_length=self._has_variable_length,
        )


def _is_dense(nest: object) -> bool:
    """Returns whether every leaf of `nest` is a dense `tf.Tensor`; False for a NumPy array."""
    return all(isinstance(leaf, tf.Tensor) for leaf in tree.flatten(nest))


def _records_summaries() -> bool:
    """Returns whether summaries may be recorded. If not, an eager call skips computing them."""
    return not tf.executing_eagerly() or bool(tf.summary.should_record_summaries())


def require_scalar_rewards(rewards: tf.Tensor, discounts: tf.Tensor) -> None:
    """Raises `UserError` if `rewards` has more axes than `discounts`.

    Rewards of shape `[B, 1]` would broadcast, and give each example the rewards of all others.
    """
    if _get_rank(rewards) > _get_rank(discounts):
        raise UserError(
            f"The rewards have shape {rewards.shape} and the discounts {discounts.shape}; give the "
            "environment a reward of shape ()."
        )


def compute_elementwise_loss(
    loss_fn: types.LossFn, targets: tf.Tensor, values: tf.Tensor, mask: tf.Tensor | None = None
) -> tf.Tensor:
    """Returns `loss_fn` for each element, as weights and the boundary mask require.

    If the function reduces over the examples, as a Keras loss does, the mean of the results has its
    value and gradient. Each element holds the gradient for its own value, and a fraction of the
    loss in proportion to the function's result for that element alone.

    Args:
        loss_fn: Maps targets and values to elementwise losses, or to their reduction.
        targets: The TD targets.
        values: The predictions, in the shape of `targets`.
        mask: Where it is false, a reducing `loss_fn` receives the target as the value, so that the
            element cannot affect the others.
    """
    losses = call(loss_fn, targets, values)
    if not _get_rank(losses) < _get_rank(values):
        return losses
    constants = tf.stop_gradient(values)
    with tf.GradientTape(watch_accessed_variables=False) as tape:
        tape.watch(constants)
        has_mask = mask is not None and mask.shape.is_compatible_with(values.shape)
        masked = tf.where(mask, constants, targets) if has_mask else constants
        batch_loss = tf.reduce_mean(call(loss_fn, targets, masked))
    gradients = tape.gradient(batch_loss, constants, unconnected_gradients="zero")
    if isinstance(loss_fn, keras.losses.Loss | tf_keras.losses.Loss):
        elementwise = loss_fn.call(targets[..., None], masked[..., None])
    else:
        pairs = tuple(tf.reshape(tensor, [-1, 1]) for tensor in (targets, masked))
        elementwise = tf.vectorized_map(lambda pair: call(loss_fn, *pair), pairs, warn=False)
        elementwise = tf.reshape(elementwise, tf.shape(values))
    mean = tf.reduce_mean(elementwise)
    losses = tf.where(tf.equal(mean, 0), batch_loss, elementwise * (batch_loss / mean))
    gradients *= tf.cast(tf.size(values), gradients.dtype)
    return tf.stop_gradient(losses) + tf.stop_gradient(gradients) * (values - constants)


def _get_rank(values: tf.Tensor) -> float:
    """Returns the static rank, or NaN if it is unknown, so that every comparison is false."""
    rank = tf.convert_to_tensor(values).shape.rank
    return math.nan if rank is None else rank


def create_target_updater(
    get_networks: Callable[[], NetworksAndTargets], tau: float, period: int
) -> common.Periodically:
    """Returns a function that runs `update_targets` on every `period`-th call.

    Args:
        get_networks: Returns the online networks and their target networks.
        tau: The soft update's coefficient, from 0 to 1.
        period: The number of calls between updates.
    """
    if not 0 <= tau <= 1:
        raise UserError(f"target_update_tau is {tau}; pass a number from 0 to 1.")
    if isinstance(period, int | float) and (period < 1 or period % 1):
        raise UserError(f"target_update_period is {period}; pass a whole number, at least 1.")
    return common.Periodically(lambda: update_targets(*get_networks(), tau), period)


def update_targets(
    networks: Sequence[NetworkLike], targets: Sequence[NetworkLike], tau: float
) -> None:
    """Assigns `(1 - tau) * target + tau * source` to the variables of `targets`.

    A variable that several targets share is updated once. A non-trainable one is copied from
    `networks`.
    """
    pairs = {
        id(target): (source, target)
        for network, target_network in zip(networks, targets, strict=True)
        for source, target in zip(network.variables, target_network.variables, strict=True)
    }
    sources, target_variables = zip(*pairs.values(), strict=True)
    common.soft_variables_update(sources, target_variables, tau, tau_non_trainable=1.0)
