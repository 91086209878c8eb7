"""A single checked optimizer step, for agents that take one step per `train` call."""

from collections.abc import Callable, Mapping, Sequence

import tensorflow as tf

from tfa_ppo._core import model_variables, private_api
from tfa_ppo._core.replica_context import is_in_mirrored_replica, run_once_across_replicas
from tfa_ppo._optimization import differentiation, gradient_step, numeric_checks
from tfa_ppo._optimization.optimizers import Optimizer
from tfa_ppo.errors import TrainingError
from tfa_ppo.typing import types
from tfa_ppo.typing.types import Network


class OptimizerStep:
    """Minimizes a loss over the trainable weights of `networks`, one step per call.

    Args:
        networks: The networks by role, such as "actor". Messages and summaries name the role.
        optimizer: An optimizer that was built for `networks`, and possibly for others too.
        max_norm: The bound on the norm of each weight's gradient.
        summary_step: If not None, weights and gradients are written as summaries at this step.
    """

    def __init__(
        self,
        networks: Mapping[str, Network],
        optimizer: Optimizer,
        max_norm: float | None,
        summary_step: tf.Variable | None,
    ) -> None:
        self._networks, self._optimizer = networks, optimizer
        self._max_norm = max_norm if tf.is_tensor(max_norm) or max_norm else None
        self._summary_step = summary_step
        self.weights = gradient_step.get_trainable_weights(networks)

    def uses_optimizer(self, optimizer: types.Optimizer) -> bool:
        """Returns whether `apply` uses `optimizer`."""
        return self._optimizer.is_built_for(optimizer, [])

    def step[Extra](
        self,
        compute: Callable[[], tuple[tf.Tensor, Extra]],
        error_code: tf.Tensor | int = numeric_checks.NONE,
        apply: Callable[[list[tf.Tensor], list[tf.Variable]], object] | None = None,
    ) -> tuple[Extra, tf.Tensor]:
        """Takes one optimizer step, unless the loss or a gradient is not finite.

        Args:
            compute: Returns the scalar loss and an auxiliary result.
            error_code: The code of an earlier step. Any code but `NONE` skips this step.
            apply: Applies gradients to weights. The default is the method `apply`.

        Returns:
            The auxiliary result, and `error_code` if it is an error, else this step's code.
        """
        scale = self._optimizer.get_loss_scale()

        # Quoted, because AutoGraph cannot convert a function that closes over a type parameter.
        def compute_scaled_loss() -> "tuple[tf.Tensor, tuple[tf.Tensor, Extra]]":
            loss, extra = compute()
            return loss if scale is None else loss * scale, (loss, extra)

        (loss, extra), all_gradients = differentiation.compute_gradients(
            compute_scaled_loss, self.weights, private_api.is_in_xla_context()
        )
        weights = [w for w, g in zip(self.weights, all_gradients, strict=True) if g is not None]
        gradients = [g for g in all_gradients if g is not None]
        if len(weights) < len(all_gradients):
            gradient_step.report_missing_gradients(self._networks, set(map(id, weights)), False)
        if scale is not None:
            gradients = [gradient / tf.cast(scale, gradient.dtype) for gradient in gradients]
        is_usable = numeric_checks.are_all_finite(gradients)
        if self._optimizer.skips_overflows:  # Below a scale of 1, scaling is not the cause.
            is_usable |= scale > tf.ones([])
        step_error = tf.where(is_usable, numeric_checks.NONE, numeric_checks.GRADIENT)
        step_error = tf.where(
            numeric_checks.are_all_finite([loss]), step_error, numeric_checks.LOSS
        )
        error_code = tf.where(tf.equal(error_code, numeric_checks.NONE), step_error, error_code)
        apply = apply or self.apply
        if is_in_mirrored_replica():
            apply([raise_on_error(error_code, gradient) for gradient in gradients], weights)
        else:
            run_unless_error(error_code, lambda: apply(gradients, weights))
            gradient_step.synchronize_mirrors(weights)
        return extra, error_code

    def apply(self, gradients: Sequence[tf.Tensor], weights: Sequence[tf.Variable]) -> None:
        """Clips `gradients`, writes their summaries and applies them to `weights`."""
        if self._max_norm is not None:
            gradients = [tf.clip_by_norm(gradient, self._max_norm) for gradient in gradients]
        self.write_summaries(
            {id(w): gradient for w, gradient in zip(weights, gradients, strict=True)}
        )
        self._optimizer.apply(gradients, weights)

    def write_summaries(self, gradients: Mapping[int, tf.Tensor]) -> None:
        """Writes histograms of the weights, and of `gradients`, whose keys are the weights' ids."""
        if self._summary_step is None:
            return
        step = tf.cast(self._summary_step, tf.int64)
        for path, weight in model_variables.get_variables_by_path(self._networks).items():
            if weight.dtype.is_floating:
                with tf.name_scope("summarize_vars/"):  # The slash drops the enclosing scopes.
                    tf.summary.histogram(f"{path}_value", weight, step)
            if (gradient := gradients.get(id(weight))) is not None:
                with tf.name_scope("summarize_grads/"):
                    tf.summary.histogram(f"{path}_gradient", gradient, step)
                    tf.summary.scalar(f"{path}_gradient_norm", tf.norm(gradient), step)


def run_unless_error(error_code: tf.Tensor, action: Callable[[], object]) -> None:
    """Runs `action` if `error_code` is `NONE`, once for all replicas of a strategy."""

    def run_action() -> None:
        action()

    if is_in_mirrored_replica():  # In a replica, an error has already raised.
        run_once_across_replicas(run_action)
    else:
        tf.cond(tf.equal(error_code, numeric_checks.NONE), run_action, lambda: None)


def raise_on_error(error_code: tf.Tensor, result: tf.Tensor) -> tf.Tensor:
    """Returns `result`, or raises the error that `error_code` identifies.

    In a graph, the returned tensor depends on an assertion, so evaluating it raises.
    """
    if tf.executing_eagerly():
        if code := int(error_code):
            raise TrainingError(numeric_checks.MESSAGES[code])
        return result
    check = tf.raw_ops.Assert(
        condition=tf.equal(error_code, numeric_checks.NONE),
        data=[tf.gather(numeric_checks.MESSAGES, error_code)],
    )
    with tf.control_dependencies([check]):
        return tf.identity(result)
