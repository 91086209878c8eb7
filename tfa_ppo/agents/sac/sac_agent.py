"""Soft actor-critic (Haarnoja et al., 2018), with two critics and a learned temperature."""

import functools
import warnings
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import tensorflow as tf

from tfa_ppo._core import model_variables
from tfa_ppo._core.nests import Nest, ValueNest
from tfa_ppo._core.random_stream import RandomStream
from tfa_ppo._core.reductions import sum_per_row
from tfa_ppo._core.replica_context import is_in_mirrored_replica
from tfa_ppo._core.spec_checks import SpecNest
from tfa_ppo._core.step_types import LAST
from tfa_ppo._optimization import numeric_checks
from tfa_ppo._optimization.optimizer_step import OptimizerStep
from tfa_ppo._optimization.overrides import call, overridable
from tfa_ppo.agents import _one_step_agent, data_converter
from tfa_ppo.agents.sac import _losses
from tfa_ppo.agents.tf_agent import LossInfo
from tfa_ppo.errors import UserError
from tfa_ppo.networks import _inputs
from tfa_ppo.networks._calling import call_network
from tfa_ppo.networks._layers import NetworkLike
from tfa_ppo.policies import _network_specs
from tfa_ppo.policies.actor_policy import ActorPolicy
from tfa_ppo.policies.tf_policy import TFPolicy
from tfa_ppo.specs import tensor_spec
from tfa_ppo.typing import types
from tfa_ppo.utils import common

__all__ = ["SacAgent", "SacLossInfo", "std_clip_transform"]


class SacLossInfo(NamedTuple):
    """The three weighted losses, and each example's target minus value, `[B]` or `[B, T - 1]`.

    `td_error` is that of the critic with the larger absolute error, and 0 on a boundary row.
    """

    critic_loss: tf.Tensor
    actor_loss: tf.Tensor
    alpha_loss: tf.Tensor
    td_error: Nest = ()


def std_clip_transform(stddevs: ValueNest) -> Nest:
    """Returns standard deviations from a network's outputs: `exp(clip(stddevs, -20, 2))`."""
    return tf.nest.map_structure(lambda x: tf.exp(tf.clip_by_value(x, -20, 2)), stddevs)


class SacAgent(_one_step_agent.OneStepAgent):
    """SAC for float actions. `train` takes `[B, 2]` rows, or any length with a recurrent critic.

    It steps the critics, then the actor, then the temperature alpha.

    Args:
        time_step_spec: A `TimeStep` of specs.
        action_spec: A nest of bounded float specs.
        critic_network: A `Network` from `(observation, action)` to a value.
        actor_network: A `Network` from observations to distributions.
        actor_optimizer: A Keras 3, Keras 2 or `tf.compat.v1` optimizer.
        critic_optimizer: Likewise, for both critics.
        alpha_optimizer: Likewise, for the logarithm of alpha.
        actor_loss_weight: Multiplies the actor's loss.
        critic_loss_weight: Multiplies the sum of the critics' losses.
        alpha_loss_weight: Multiplies alpha's loss.
        actor_policy_ctor: Creates a policy from the keywords that `ActorPolicy` takes.
        critic_network_2: By default, a copy of the first critic with separate weights.
        target_critic_network: By default, a copy.
        target_critic_network_2: By default, a copy.
        target_update_tau: The coefficient of the target networks' soft update; 1 copies.
        target_update_period: The number of `train` calls between target updates.
        td_errors_loss_fn: Maps targets and values to elementwise losses.
        gamma: The discount factor.
        reward_scale_factor: Multiplies the rewards.
        initial_log_alpha: The initial logarithm of alpha.
        use_log_alpha_in_alpha_loss: Whether alpha's loss is linear in its logarithm, or in alpha.
        target_entropy: By default, -1/2 for each element of the action, plus the logarithm of
            the element's half-range where that is less than 1.
        gradient_clipping: The bound on the norm of each weight's gradient.
        debug_summaries: Whether values, errors and entropies are written as summaries.
        summarize_grads_and_vars: Whether weights and gradients are written as summaries.
        train_step_counter: Incremented by each `train`. The global step by default.
        name: The module's name.
        jit_compile: Whether XLA compiles the update. "auto" does if it is supported and faster.
    """

    def __init__(
        self,
        time_step_spec: types.TimeStep,
        action_spec: SpecNest,
        critic_network: NetworkLike,
        actor_network: NetworkLike,
        actor_optimizer: types.Optimizer | None,
        critic_optimizer: types.Optimizer | None,
        alpha_optimizer: types.Optimizer | None,
        actor_loss_weight: types.Float = 1.0,
        critic_loss_weight: types.Float = 0.5,
        alpha_loss_weight: types.Float = 1.0,
        actor_policy_ctor: Callable[..., TFPolicy] = ActorPolicy,
        critic_network_2: types.Network = None,
        target_critic_network: NetworkLike | None = None,
        target_critic_network_2: NetworkLike | None = None,
        target_update_tau: float = 1.0,
        target_update_period: int = 1,
        td_errors_loss_fn: types.LossFn = tf.math.squared_difference,
        gamma: types.Float = 1.0,
        reward_scale_factor: types.Float = 1.0,
        initial_log_alpha: float = 0.0,
        use_log_alpha_in_alpha_loss: bool = True,
        target_entropy: types.Float | None = None,
        gradient_clipping: float | None = None,
        debug_summaries: bool = False,
        summarize_grads_and_vars: bool = False,
        train_step_counter: tf.Variable | None = None,
        name: str | None = None,
        *,
        jit_compile: str | bool | None = "auto",
    ) -> None:
        time_step_spec = tensor_spec.from_spec(time_step_spec)
        action_spec = tensor_spec.from_spec(action_spec)
        self._check_action_spec(action_spec)
        _network_specs.validate_network(critic_network, "critic_network")
        is_copied = critic_network_2 is None
        if is_copied:
            critic_network_2 = critic_network.copy(name="CriticNetwork2")
        inputs = (time_step_spec.observation, action_spec)
        critics = [critic_network, critic_network_2]
        for critic in critics:
            output = critic.create_variables(inputs)
            if not isinstance(output, tf.TensorSpec) or output.shape.num_elements() != 1:
                raise UserError(f"The critic returns {output}; it must return one value a row.")
        if is_copied and tf.executing_eagerly():
            _warn_if_equal(*critics)
            _copy_frozen_weights(*critics)
        target_arguments = [target_critic_network, target_critic_network_2]
        targets = [
            common.maybe_copy_target_network_with_checks(*pair, f"TargetCriticNetwork{n}", inputs)
            for n, pair in enumerate(zip(critics, target_arguments, strict=True), 1)
        ]
        policy, self._train_policy = (
            actor_policy_ctor(
                time_step_spec=time_step_spec,
                action_spec=action_spec,
                actor_network=actor_network,
                training=training,
            )
            for training in (False, True)
        )
        is_recurrent = bool(tf.nest.flatten(critic_network.state_spec))
        super().__init__(
            time_step_spec,
            action_spec,
            policy,
            policy,
            train_sequence_length=None if is_recurrent else 2,
            debug_summaries=debug_summaries,
            summarize_grads_and_vars=summarize_grads_and_vars,
            train_step_counter=train_step_counter,
        )
        self._name = name or self.name
        self._actor_network = actor_network
        self._critic_network_1, self._critic_network_2 = critics
        self._target_critic_network_1, self._target_critic_network_2 = targets
        self._log_alpha = tf.Variable(float(initial_log_alpha), name="initial_log_alpha")
        self._actor_optimizer, self._actor_loss_weight = actor_optimizer, actor_loss_weight
        self._critic_optimizer, self._critic_loss_weight = critic_optimizer, critic_loss_weight
        self._alpha_optimizer, self._alpha_loss_weight = alpha_optimizer, alpha_loss_weight
        self._td_errors_loss_fn = td_errors_loss_fn
        self._gamma, self._reward_scale_factor = gamma, reward_scale_factor
        self._use_log_alpha_in_alpha_loss = use_log_alpha_in_alpha_loss
        if target_entropy is None:
            target_entropy = self._get_default_target_entropy(action_spec)
        self._target_entropy = target_entropy
        self._random_stream = RandomStream(None, "draws of the losses")
        self._gradient_clipping = gradient_clipping
        self._update_target = self._get_target_updater(target_update_tau, target_update_period)
        self._as_transition = data_converter.AsTransition(self.data_context, not is_recurrent)
        self._prepare_training(jit_compile)

    @overridable
    def critic_loss(
        self,
        time_steps: types.TimeStep,
        actions: ValueNest,
        next_time_steps: types.TimeStep,
        td_errors_loss_fn: types.LossFn,
        gamma: types.Float = 1.0,
        reward_scale_factor: types.Float = 1.0,
        weights: types.Float | None = None,
        training: bool = False,
    ) -> tf.Tensor:
        """Returns the sum of both critics' mean losses and regularization losses.

        Args:
            time_steps: The time steps on which the policy acted. A boundary row adds no loss.
            actions: The collected actions.
            next_time_steps: The time steps that the actions led to.
            td_errors_loss_fn: Maps targets and values to elementwise losses.
            gamma: The discount factor.
            reward_scale_factor: Multiplies the rewards.
            weights: Factors on the examples' losses, or None.
            training: The `training` argument of the critics.
        """
        _one_step_agent.require_scalar_rewards(next_time_steps.reward, next_time_steps.discount)
        next_actions, log_probs = call(self._actions_and_log_probs, next_time_steps, training=False)
        target_critics = (self._target_critic_network_1, self._target_critic_network_2)
        targets = _losses.compute_soft_targets(
            reward_scale_factor * tf.cast(next_time_steps.reward, tf.float32),
            gamma * next_time_steps.discount,
            tf.minimum(
                *(_compute_q_values(net, next_time_steps, next_actions) for net in target_critics)
            ),
            log_probs,
            self._log_alpha,
        )
        critics = (self._critic_network_1, self._critic_network_2)
        first, second = (_compute_q_values(net, time_steps, actions, training) for net in critics)
        valid_mask = tf.not_equal(time_steps.step_type, LAST)
        compute_loss = functools.partial(
            _one_step_agent.compute_elementwise_loss, td_errors_loss_fn, mask=valid_mask
        )
        losses = compute_loss(targets, first) + compute_loss(targets, second)
        self._write_debug_summaries(
            td_errors=tf.concat([targets - first, targets - second], 0),
            td_targets=targets,
            pred_td_targets1=first,
            pred_td_targets2=second,
        )
        losses = tf.where(valid_mask, losses, 0.0)
        return _aggregate_losses(losses, weights, [*critics[0].losses, *critics[1].losses])

    @overridable
    def actor_loss(
        self, time_steps: types.TimeStep, weights: types.Float | None = None, training: bool = True
    ) -> tf.Tensor:
        """Returns the mean of `alpha * log pi(a|s) - min Q(s, a)`, plus regularization losses.

        Args:
            time_steps: The time steps on which actions are sampled.
            weights: Factors on the examples' losses, or None.
            training: The `training` argument of the actor.
        """
        actions, log_probs = call(self._actions_and_log_probs, time_steps, training=training)
        critics = (self._critic_network_1, self._critic_network_2)
        values = tf.minimum(*(_compute_q_values(critic, time_steps, actions) for critic in critics))
        self._write_debug_summaries(log_pi=log_probs, target_q_values=values)
        regularization_losses = [] if self._actor_network is None else self._actor_network.losses
        return _aggregate_losses(
            _losses.compute_actor_loss(values, log_probs, self._log_alpha),
            weights,
            regularization_losses,
        )

    @overridable
    def alpha_loss(
        self, time_steps: types.TimeStep, weights: types.Float | None = None, training: bool = False
    ) -> tf.Tensor:
        """Returns the loss whose gradient lowers alpha while the entropy is above its target.

        Args:
            time_steps: The time steps on which actions are sampled.
            weights: Factors on the examples' losses, or None.
            training: Ignored: the actor runs without dropout.
        """
        _, log_probs = call(self._actions_and_log_probs, time_steps, training=False)
        surplus = _losses.compute_entropy_surplus(log_probs, self._target_entropy)
        self._write_debug_summaries(entropy_diff=surplus, log_alpha=self._log_alpha)
        factor = self._log_alpha if self._use_log_alpha_in_alpha_loss else tf.exp(self._log_alpha)
        return _aggregate_losses(factor * surplus, weights, [])

    # The private methods from here to `_loss` have TF-Agents' names, for subclasses.

    def _check_action_spec(self, action_spec: SpecNest) -> None:
        """Raises `NotImplementedError` unless every action of `action_spec` is a float."""
        if any(not head.dtype.is_floating for head in tf.nest.flatten(action_spec)):
            raise NotImplementedError(
                f"SacAgent does not support discrete actions ({action_spec}); use DqnAgent or PPO."
            )

    def _get_default_target_entropy(self, action_spec: SpecNest) -> float:
        """Returns -0.5 per action element, plus the log of each half-range that is below 1."""
        # Scaling an action by c adds log(c) to its entropy, so a fixed target can exceed the
        # maximum on a narrow range. An element with equal bounds is counted as on [-1, 1].
        target_entropy = 0.0
        for head in tf.nest.flatten(action_spec):
            low, high = _inputs.get_bounds(head)
            scale = np.where(high > low, np.minimum((high - low) / 2, 1.0), 1.0)
            target_entropy += float(np.sum(np.log(scale) - 0.5))
        return target_entropy

    def _get_target_updater(self, tau: float = 1.0, period: int = 1) -> Callable[[], object]:
        """Returns a function that soft-updates both targets by `tau` on every `period`-th call."""
        return _one_step_agent.create_target_updater(self._get_critics_and_targets, tau, period)

    @overridable
    def _apply_gradients(
        self, gradients: list[tf.Tensor], variables: list[tf.Variable], optimizer: types.Optimizer
    ) -> None:
        """Clips each of `gradients` by norm, and applies them to `variables` with `optimizer`."""
        for step in self._training.optimizer_steps:
            has_variables = set(map(id, variables)) <= set(map(id, step.weights))
            if has_variables and step.uses_optimizer(optimizer):
                return step.apply(gradients, variables)
        if self._gradient_clipping:  # A subclass has a variable or an optimizer of its own.
            gradients = [tf.clip_by_norm(tensor, self._gradient_clipping) for tensor in gradients]
        optimizer.apply_gradients(list(zip(gradients, variables, strict=True)))

    @overridable
    def _actions_and_log_probs(
        self, time_steps: types.TimeStep, training: bool = False
    ) -> tuple[ValueNest, tf.Tensor]:
        """Samples the actor at `time_steps`; returns the actions and their log-probabilities."""
        policy, step_type = self._train_policy if training else self.policy, time_steps.step_type
        state = policy.get_initial_state(step_type.shape[0] or tf.shape(step_type)[0])
        distributions = policy.distribution(time_steps, policy_state=state).action
        seed = self._random_stream.next()
        if is_in_mirrored_replica():
            seed += tf.stack([tf.distribute.get_replica_context().replica_id_in_sync_group, 0])
        return _losses.sample_actions(distributions, seed, len(step_type.shape))

    def _initialize(self) -> None:
        """Copies both critics' variables to their target networks."""
        _one_step_agent.update_targets(*self._get_critics_and_targets(), tau=1.0)

    @overridable
    def _loss(
        self, experience: ValueNest, weights: types.Float | None = None, training: bool = False
    ) -> LossInfo:
        """Returns the sum of the weighted critic, actor and alpha losses, and each term."""
        return _build_loss_info(
            [compute()[1] for compute in self._get_loss_functions(experience, weights, training)]
        )

    def _run_optimizer_steps(
        self, optimizer_steps: list[OptimizerStep], experience: ValueNest, weights: tf.Tensor | None
    ) -> tuple[LossInfo, tf.Tensor]:
        """Steps the critics, the actor and alpha in order; returns the losses and error code."""
        results, error_code = [], tf.constant(numeric_checks.NONE)
        loss_functions = self._get_loss_functions(experience, weights, True)
        for step, compute, optimizer in zip(
            optimizer_steps, loss_functions, self._get_optimizers(), strict=True
        ):
            apply = functools.partial(call, self._apply_gradients, optimizer=optimizer)
            result, error_code = step.step(compute, error_code, apply)
            results.append(result)
        return _build_loss_info(results), error_code

    def _get_optimizer_assignments(self) -> list[_one_step_agent.OptimizerAssignment]:
        critics = {"critic_1": self._critic_network_1, "critic_2": self._critic_network_2}
        return [
            (self._critic_optimizer, critics),
            (self._actor_optimizer, {"actor": self._actor_network}),
            (self._alpha_optimizer, {"log_alpha": self._log_alpha}),
        ]

    def _get_optimizers(self) -> list[types.Optimizer]:
        return [self._critic_optimizer, self._actor_optimizer, self._alpha_optimizer]

    def _get_critics_and_targets(self) -> tuple[list[types.Network], list[types.Network]]:
        critics = [self._critic_network_1, self._critic_network_2]
        return critics, [self._target_critic_network_1, self._target_critic_network_2]

    def _get_loss_functions(
        self, experience: ValueNest, weights: types.Float | None, training: bool
    ) -> list[Callable[[], tuple[tf.Tensor, Nest]]]:
        """Returns a function for each loss: the critics', the actor's and alpha's.

        Each returns the weighted loss, and its values for `_build_loss_info`.
        """
        steps, policy_steps, next_time_steps = self._as_transition(experience)

        def compute_critic_loss() -> tuple[tf.Tensor, ValueNest]:
            valid_mask = tf.not_equal(steps.step_type, LAST)
            errors = []  # Recorded by the loss function, so that overrides yield them too.

            def record_td_loss(targets: tf.Tensor, values: tf.Tensor) -> tf.Tensor:
                errors.append(targets - values)
                return _one_step_agent.compute_elementwise_loss(
                    self._td_errors_loss_fn, targets, values, valid_mask
                )

            loss = self._critic_loss_weight * call(
                self.critic_loss,
                *(steps, policy_steps.action, next_time_steps),
                td_errors_loss_fn=record_td_loss,
                gamma=self._gamma,
                reward_scale_factor=self._reward_scale_factor,
                weights=weights,
                training=training,
            )
            if not errors or any(
                tensor.shape.rank != steps.step_type.shape.rank for tensor in errors
            ):
                return loss, (loss, ())
            td_error = tf.where(tf.abs(errors[0]) > tf.abs(errors[-1]), errors[0], errors[-1])
            return loss, (loss, tf.where(valid_mask, td_error, 0.0))

        def compute_weighted_loss(
            factor: types.Float, method: types.LossFn
        ) -> tuple[tf.Tensor, tf.Tensor]:
            loss = factor * call(method, steps, weights=weights, training=training)
            return loss, loss

        return [
            compute_critic_loss,
            lambda: compute_weighted_loss(self._actor_loss_weight, self.actor_loss),
            lambda: compute_weighted_loss(self._alpha_loss_weight, self.alpha_loss),
        ]

    def _finish_step(self) -> None:
        """Updates the target critics on every `target_update_period`-th call."""
        self._update_target()

    def _get_loss_summaries(
        self, info: LossInfo, weights: tf.Tensor | None
    ) -> dict[str, tf.Tensor]:
        losses = ("critic_loss", "actor_loss", "alpha_loss")
        return {name: getattr(info.extra, name) for name in losses if hasattr(info.extra, name)}

    def _write_debug_summaries(self, **tensors: tf.Tensor) -> None:
        if self.debug_summaries:
            common.summarize_tensor_dict(tensors, self.train_step_counter)


def _copy_frozen_weights(source: NetworkLike, target: NetworkLike) -> None:
    """Copies the float weights that training cannot produce: adapted statistics, frozen layers."""
    trainable = set(map(id, model_variables.collect_variables(source, target, trainable_only=True)))
    source_weights = model_variables.get_variables_by_path(source)
    for path, weight in model_variables.get_variables_by_path(target).items():
        if weight.dtype.is_floating and id(weight) not in trainable and path in source_weights:
            weight.assign(source_weights[path])


def _warn_if_equal(first: NetworkLike, second: NetworkLike) -> None:
    """Warns if the two critics have identical weights."""
    pairs = list(zip(first.variables, second.variables, strict=False))
    if pairs and all(np.array_equal(one.numpy(), other.numpy()) for one, other in pairs):
        warnings.warn(
            "The two critics start with equal weights, so they learn the same values and their "
            "minimum does not reduce overestimation. Remove the initializers' seeds, or pass "
            "critic_network_2.",
            stacklevel=3,
        )


def _compute_q_values(
    critic: NetworkLike, steps: types.TimeStep, actions: ValueNest, training: bool = False
) -> tf.Tensor:
    """Returns Q-values in the outer shape of `steps`; a `[B, 1]` output would broadcast."""
    values, _ = call_network(critic, (steps.observation, actions), steps.step_type, (), training)
    return tf.reshape(tf.cast(values, tf.float32), tf.shape(steps.step_type))


def _aggregate_losses(
    losses: tf.Tensor, weights: types.Float | None, regularization_losses: list[tf.Tensor]
) -> tf.Tensor:
    """Sums `losses` over time, averages them over the batch and adds `regularization_losses`."""
    return common.aggregate_losses(
        sum_per_row([losses], 1), weights, None, regularization_losses
    ).total_loss


def _build_loss_info(results: Nest) -> LossInfo:
    """Returns the `LossInfo` of `results`: `((critic_loss, td_error), actor_loss, alpha_loss)`."""
    (critic, td_error), actor, alpha = results
    return LossInfo(critic + actor + alpha, SacLossInfo(critic, actor, alpha, td_error))
