"""The loop of optimizer steps over the minibatches of an update."""

import functools
import warnings
from collections.abc import Callable, Mapping
from typing import NamedTuple

import tensorflow as tf

from tfa_ppo._core import model_variables
from tfa_ppo._core.nests import Nest, ValueNest
from tfa_ppo._core.tracing import make_tf_function
from tfa_ppo._optimization import differentiation, numeric_checks, training_batch, update_metrics
from tfa_ppo._optimization.compilation import CompileBoundary
from tfa_ppo._optimization.kl_step_controller import KlStepController
from tfa_ppo._optimization.minibatches import Minibatches, RowBatch
from tfa_ppo._optimization.optimizers import Optimizer
from tfa_ppo._optimization.replicas import Replicas
from tfa_ppo._optimization.traced_functions import TraceCache
from tfa_ppo.errors import UserError
from tfa_ppo.typing.types import Network

type Metrics = dict[str, tf.Tensor]
# Maps a minibatch and an int32[2] seed to scalar means over its rows. The entry "loss" is
# minimized.
type LossFunction = Callable[[Nest, tf.Tensor], Metrics]
type _Gradients = dict[int, tf.Tensor]  # By index of the weight; unconnected weights are absent.


class TrainingResult(NamedTuple):
    """The result of a loop of optimizer steps."""

    metrics: Metrics  # The loss function's, and "gradient_norm" before clipping.
    step_count: tf.Tensor  # The number of steps that were applied.
    error_code: tf.Tensor  # One of the codes in `numeric_checks`.


class GradientStep:
    """Minimizes a loss over the trainable weights of `networks`.

    If the loss or a gradient is not finite, the step is skipped and the loop ends.

    Args:
        loss: The function to minimize.
        networks: The networks by role, such as "actor". Error messages name the role.
        optimizer: An optimizer that was built for `networks`.
        replicas: Averages the gradients across devices or workers.
        max_norm: The bound on the global norm of the gradients.
        should_continue: Receives a minibatch's metrics; a false result ends the loop before that
            step.
        requires_all_networks: Whether a network without gradients is an error and not a warning.
        step_controller: Scales the steps of the network whose role is "actor".
        is_actor_frozen: A bool variable. While it is true, that network's steps are scaled by 0.
    """

    def __init__(
        self,
        loss: LossFunction,
        networks: Mapping[str, Network],
        optimizer: Optimizer,
        replicas: Replicas,
        *,
        max_norm: float | None = None,
        should_continue: Callable[[Metrics], tf.Tensor] | None = None,
        requires_all_networks: bool = True,
        step_controller: KlStepController | None = None,
        is_actor_frozen: tf.Variable | None = None,
    ) -> None:
        self._loss, self._networks, self._optimizer = loss, networks, optimizer
        self._replicas = replicas
        is_clipped = tf.is_tensor(max_norm) or (max_norm and max_norm < float(tf.float32.max))
        self._max_norm = max_norm if is_clipped else None
        self._should_continue, self._step_controller = should_continue, step_controller
        self._is_actor_frozen = is_actor_frozen
        self._requires_all_networks = requires_all_networks
        self._weights = get_trainable_weights(networks)
        self._metric_names: list[str] = []  # Set when the loss function is traced.
        # Created once, so that rollouts of all lengths share the traces.
        compute = functools.partial(self._compute_gradients, for_xla=True)
        self._compiled_compute: Callable[..., Nest] = TraceCache(compute, True, self.device)
        self._compiled_apply: Callable[..., Nest] = TraceCache(
            self._apply_gradients, True, self.device
        )
        if replicas.distributed:  # The replicas choose the devices.
            self._compiled_compute = functools.partial(
                self._compute_in_replica, make_tf_function(compute, jit_compile=True)
            )

    @property
    def device(self) -> str | None:
        """The device of the weights; None if a `tf.distribute` strategy mirrors them."""
        return get_device(self._weights)

    def run_epochs(
        self,
        minibatches: Minibatches[Nest],
        seed: tf.Tensor,
        error_code: tf.Tensor,
        boundary: CompileBoundary,
    ) -> TrainingResult:
        """Takes one optimizer step for each minibatch of each epoch.

        Args:
            minibatches: The training data.
            seed: An int32[2] seed, from which each step's seed is derived.
            error_code: An error that was found earlier. Any code but `NONE` skips all steps.
            boundary: How much of the update XLA compiles.

        Returns:
            The last epoch's mean metrics, the number of steps and the first error code.
        """
        compute: Callable[..., Nest] = functools.partial(
            self._compute_gradients, for_xla=boundary == "loop"
        )
        apply: Callable[..., Nest] = self._apply_gradients
        if boundary == "gradient":
            compute, apply = self._compiled_compute, self._compiled_apply

        def take_step(
            step: tf.Tensor,
            _: tf.Tensor,
            error_code: tf.Tensor,
            metric_sums: tf.Tensor,
            row_total: tf.Tensor,
        ) -> tuple[tf.Tensor, ...]:
            epoch, index = step // minibatches.count, step % minibatches.count
            gradients, metric_values, row_count = self._replicas.compute_gradients(
                compute, minibatches.get_minibatch(epoch, index), seed + tf.stack([step + 1, 0])
            )
            stepped, error_code, packed = apply(gradients, metric_values, row_count, error_code)
            same_epoch = tf.cast(index > 0, tf.float32)
            metric_sums, row_total = (
                same_epoch * metric_sums + row_count * packed,
                same_epoch * row_total + row_count,
            )
            return step + tf.cast(stepped, tf.int32), stepped, error_code, metric_sums, row_total

        last_step = minibatches.epochs * minibatches.count
        step_count, _, error_code, metric_sums, row_total = tf.while_loop(
            lambda step, stepped, *_: stepped & (step < last_step),
            take_step,
            (
                0,
                tf.equal(error_code, numeric_checks.NONE),
                error_code,
                tf.zeros([update_metrics.CAPACITY]),
                0.0,
            ),
            parallel_iterations=1,
        )
        self._optimizer.finish_update(step_count > 0)
        synchronize_mirrors(self._weights)
        has_nonfinite_weights = (step_count > 0) & ~numeric_checks.are_all_finite(self._weights)
        names = [*self._metric_names, "gradient_norm"] if self._metric_names else []
        metrics = (
            update_metrics.unpack_metrics(names, metric_sums / tf.maximum(row_total, 1.0))
            if names
            else {}
        )
        return TrainingResult(
            metrics, step_count, tf.where(has_nonfinite_weights, numeric_checks.WEIGHTS, error_code)
        )

    def _compute_in_replica(
        self, compiled: tf.types.experimental.PolymorphicFunction, batch: RowBatch, seed: tf.Tensor
    ) -> ValueNest:
        """Runs `compiled`, unless it reads an int32 variable, which XLA on a GPU cannot access."""
        variables = compiled.get_concrete_function(batch, seed).variables
        if any(variable.dtype == tf.int32 for variable in variables):
            return self._compute_gradients(batch, seed, for_xla=False)
        return compiled(batch, seed)

    def _compute_gradients(
        self, batch: RowBatch, seed: tf.Tensor, for_xla: bool
    ) -> tuple[_Gradients, tf.Tensor, tf.Tensor]:
        """Returns the gradients, the metrics as a vector, and the count of rows with weight."""
        scale = self._optimizer.get_loss_scale()

        def compute_scaled_loss() -> tuple[tf.Tensor, Metrics]:
            metrics = self._loss(batch, seed)
            return metrics["loss"] if scale is None else metrics["loss"] * scale, metrics

        metrics, all_gradients = differentiation.compute_gradients(
            compute_scaled_loss, self._weights, for_xla
        )
        gradients = {index: g for index, g in enumerate(all_gradients) if g is not None}
        if len(gradients) < len(all_gradients):
            connected_ids = {id(self._weights[index]) for index in gradients}
            report_missing_gradients(self._networks, connected_ids, self._requires_all_networks)
        if scale is not None:
            gradients = {index: g / tf.cast(scale, g.dtype) for index, g in gradients.items()}
        self._metric_names = list(metrics)
        metric_values = tf.stack([tf.cast(value, tf.float32) for value in metrics.values()])
        return gradients, metric_values, training_batch.count_rows(batch.weights)

    def _apply_gradients(
        self,
        gradients_by_index: _Gradients,
        metric_values: tf.Tensor,
        row_count: tf.Tensor,
        error_code: tf.Tensor,
    ) -> tuple[tf.Tensor, tf.Tensor, tf.Tensor]:
        """Validates, clips and applies the results of `_compute_gradients`.

        Returns:
            Whether the step was applied, the updated `error_code`, and the packed metrics.
        """
        metrics = dict(zip(self._metric_names, tf.unstack(metric_values), strict=True))
        weights, gradients = (
            [self._weights[index] for index in gradients_by_index],
            list(gradients_by_index.values()),
        )
        norm = _compute_global_norm(gradients)
        is_usable = tf.math.is_finite(norm)
        metrics["gradient_norm"] = tf.where(is_usable, norm, 0.0)
        if self._optimizer.skips_overflows:  # Below a scale of 1, scaling is not the cause.
            is_usable |= self._optimizer.get_loss_scale() > tf.ones([])
        error_code = tf.where(is_usable, error_code, numeric_checks.GRADIENT)
        error_code = tf.where(tf.math.is_finite(metrics["loss"]), error_code, numeric_checks.LOSS)
        should_step = tf.equal(error_code, numeric_checks.NONE) & (row_count > 0)
        if self._should_continue is not None:
            should_step &= self._should_continue(metrics)
        if self._max_norm is not None:
            factor = self._max_norm / tf.maximum(norm, self._max_norm)
            gradients = [gradient * tf.cast(factor, gradient.dtype) for gradient in gradients]
        tf.cond(should_step, lambda: self._step_optimizer(gradients, weights), lambda: None)
        synchronize_mirrors(weights)  # The next step's gradients come from every mirror.
        return should_step, error_code, update_metrics.pack_metrics(metrics)

    def _step_optimizer(self, gradients: list[tf.Tensor], weights: list[tf.Variable]) -> None:
        """Applies `gradients`, scaling the actor's step if it is controlled or can be frozen."""
        if self._step_controller is None and self._is_actor_frozen is None:
            self._optimizer.apply(gradients, weights)
            return
        step_scale = tf.ones([]) if self._step_controller is None else self._step_controller.share
        if self._is_actor_frozen is not None:
            step_scale = tf.where(self._is_actor_frozen, 0.0, step_scale)
        actor_weights = model_variables.collect_variables(
            self._networks["actor"], trainable_only=True
        )
        self._optimizer.apply_scaled(gradients, weights, actor_weights, step_scale)


def report_missing_gradients(
    networks: Mapping[str, Network], connected_ids: set[int], requires_all_networks: bool
) -> None:
    """Warns of weights without a gradient, as `Model.fit` does, or raises `UserError`.

    Args:
        networks: The networks by role.
        connected_ids: The `id` of each weight that has a gradient. An empty set is an error.
        requires_all_networks: Whether it is an error that none of a network's unshared weights has
            a gradient.
    """
    if not connected_ids:
        raise UserError(
            "The loss depends on no trainable weight; look for stop_gradient, argmax or NumPy "
            "code between the weights and the loss."
        )
    trainable = {id(weight) for weight in get_trainable_weights(networks)}
    paths = {
        role: {
            id(v): path
            for path, v in model_variables.get_variables_by_path(net).items()
            if id(v) in trainable
        }
        for role, net in networks.items()
    }
    unconnected_paths = []
    for role, paths_by_id in paths.items():
        shared = {key for other in paths.keys() - {role} for key in paths[other]}
        if (
            requires_all_networks
            and (exclusive_ids := paths_by_id.keys() - shared)
            and not exclusive_ids & connected_ids
        ):
            raise UserError(
                f"No gradient reaches the {role} network; look for stop_gradient, argmax or NumPy "
                "code in it, or set trainable=False to freeze it."
            )
        unconnected_paths += [
            f"{role}/{path}" for key, path in paths_by_id.items() if key not in connected_ids
        ]
    warnings.warn(f"No gradient reaches {', '.join(unconnected_paths)}.", stacklevel=2)


def get_trainable_weights(networks: Mapping[str, Network]) -> list[tf.Variable]:
    """Returns the trainable weights of `networks`, or raises `UserError` if there are none."""
    for role, network in networks.items():
        if not model_variables.collect_variables(network):
            raise UserError(
                f"No weights were found in the {role} network; keep its layers and variables in "
                "attributes, or in lists or dicts that are attributes."
            )
    weights = model_variables.collect_variables(*networks.values(), trainable_only=True)
    if not weights:
        raise UserError("The loss depends on no trainable weight; unfreeze a layer of a network.")
    return weights


def get_device(weights: list[tf.Variable]) -> str | None:
    """Returns the device of `weights`, or None if a `tf.distribute` strategy mirrors them."""
    return None if isinstance(weights[0], tf.distribute.DistributedValues) else weights[0].device


def synchronize_mirrors(weights: list[tf.Variable]) -> None:
    """Copies each mirrored weight to all devices: outside a strategy, some optimizers set one."""
    for weight in weights:
        if isinstance(weight, tf.distribute.DistributedValues):
            weight.assign(weight.read_value())


def _compute_global_norm(gradients: list[tf.Tensor]) -> tf.Tensor:
    """Returns the global norm in float32, for gradients of any mix of dtypes."""
    return tf.linalg.global_norm([tf.cast(gradient, tf.float32) for gradient in gradients])
