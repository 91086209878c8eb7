"""The methods of `PPOAgent` that TF-Agents lets a subclass override, and that `train` calls.

They apply the agent's settings to the pure functions of `_losses.py` and `_advantages.py`. A new
term of the loss is a function there and a line in `get_loss`.
"""

import contextlib
import dataclasses
from collections.abc import Iterator

import tensorflow as tf

from tfa_ppo._core import model_variables, tracing
from tfa_ppo._core.nests import NestOf, ValueNest
from tfa_ppo._optimization import training_batch
from tfa_ppo._optimization.overrides import call, overridable
from tfa_ppo._optimization.replicas import Replicas
from tfa_ppo.agents.ppo import _advantages, _losses
from tfa_ppo.agents.ppo._actor_critic import ActorCritic
from tfa_ppo.agents.ppo._normalizers import ObservationNormalizer, RewardNormalizer
from tfa_ppo.agents.ppo._settings import Settings, get_current_value, is_enabled
from tfa_ppo.agents.ppo._types import ForwardPass, PPOLossInfo
from tfa_ppo.agents.ppo._upstream_members import UpstreamMembers
from tfa_ppo.agents.tf_agent import LossInfo
from tfa_ppo.distributions import ops
from tfa_ppo.distributions._conditional import Head
from tfa_ppo.errors import UserError
from tfa_ppo.networks import _keras_rules
from tfa_ppo.trajectories.time_step import StepType, TimeStep
from tfa_ppo.typing.types import Float, Int


@dataclasses.dataclass
class ExtraInputs:
    """Values that the update passes to the overridable methods while it is traced.

    They cannot be arguments, because subclasses override the methods with TF-Agents' signatures.
    """

    forward: ForwardPass | None = None
    valid_mask: tf.Tensor | None = None  # [B, T]: the rows that update the normalizers.
    is_first: tf.Tensor | None = None  # [B, T]: the rows that start an episode.

    @contextlib.contextmanager
    def set_temporarily(self, **values: ForwardPass | tf.Tensor) -> Iterator[None]:
        """Sets the fields `values` within the `with` block, and restores them afterwards."""
        previous_values = dict(vars(self))
        vars(self).update(values)
        try:
            yield
        finally:
            vars(self).update(previous_values)


def run_forward_pass(
    networks: ActorCritic,
    time_steps: TimeStep,
    state: ValueNest,
    seed: tf.Tensor,
    training: bool,
    *,
    preserves_ratio: bool = False,
) -> ForwardPass:
    """Runs both networks on a minibatch.

    Args:
        networks: The actor and the critic.
        time_steps: The minibatch's time steps.
        state: The policy's state at the start of each sequence.
        seed: An int32[2] seed, for entropies that are estimated from a sample.
        training: The `training` argument of the networks.
        preserves_ratio: Whether the actor's batch normalization uses its moving statistics, and the
            actor also runs with `training=False` if that output can differ.
    """
    acting_distributions = None
    with _keras_rules.use_moving_statistics(*([networks.actor] if preserves_ratio else [])):
        if preserves_ratio and training and networks.actor_uses_training_argument(time_steps):
            # It runs first, because `training=True` may update a layer's state.
            with _keras_rules.record_losses(networks.actor):
                prediction = networks.predict(time_steps, state, with_values=False)
            acting_distributions = prediction.distributions
        with _keras_rules.record_losses(networks.actor, networks.critic) as layer_losses:
            prediction = networks.predict(time_steps, state, with_values=True, training=training)
    distributions, values, _ = prediction
    entropies = ops.entropy(distributions, _get_outer_rank(time_steps), seed)
    if acting_distributions is None:
        acting_distributions = distributions
    return ForwardPass(
        time_steps,
        state,
        seed,
        distributions,
        values,
        entropies,
        layer_losses,
        acting_distributions,
    )


def shift_old_log_probs(
    forward: ForwardPass, actions: ValueNest, old_log_probs: tf.Tensor
) -> tf.Tensor:
    """Adds to `old_log_probs` the change in log-probability that `training=True` causes.

    The probability ratio then has the value of the acting policy's, which is 1 in the first
    minibatch, and the gradient of the actor with dropout.
    """
    if forward.acting_distributions is forward.distributions:
        return old_log_probs
    training, acting = (
        tf.cast(
            ops.log_prob(distributions, actions, _get_outer_rank(forward.time_steps)), tf.float32
        )
        for distributions in (forward.distributions, forward.acting_distributions)
    )
    return tf.cast(old_log_probs, tf.float32) + tf.stop_gradient(training - acting)


def compute_log_ratios(
    settings: Settings,
    distributions: NestOf[Head],
    actions: ValueNest,
    old_log_probs: tf.Tensor,
    rank: int,
) -> tf.Tensor:
    """Returns each row's log-probability ratio, with `settings.log_prob_clipping` applied.

    Args:
        settings: The agent's hyperparameters.
        distributions: The current policy's distributions.
        actions: The collected actions.
        old_log_probs: Their log-probabilities under the collect policy.
        rank: The number of outer dimensions.
    """
    return _losses.compute_log_ratio(
        log_probs=ops.log_prob(distributions, actions, rank),
        old_log_probs=old_log_probs,
        bound=settings.log_prob_clipping,
    )


def compute_weighted_kl(
    old_parameters: ValueNest, distributions: NestOf[Head], weights: Float, rank: int
) -> tf.Tensor:
    """Returns each row's KL(old || new), scaled so that its mean is the masked mean.

    Args:
        old_parameters: The collect policy's distribution parameters.
        distributions: The current policy's distributions.
        weights: The rows' weights; 0 excludes a row.
        rank: The number of outer dimensions.
    """
    kl = ops.kl(ops.with_parameters(distributions, old_parameters), distributions, rank)
    weights = tf.cast(weights, tf.float32) + tf.zeros_like(kl)
    scale = tf.cast(tf.size(kl), tf.float32) / tf.maximum(training_batch.count_rows(weights), 1.0)
    return tf.where(tf.not_equal(weights, 0), kl * weights * scale, 0.0)


class PPOMethods(UpstreamMembers):
    """The overridable methods. The losses' tensors share the outer shape of `time_steps`."""

    _settings: Settings
    _extra_inputs: ExtraInputs
    _replicas: Replicas
    _observation_normalizer: ObservationNormalizer | None
    _reward_normalizer: RewardNormalizer | None
    _adaptive_kl_beta: tf.Variable | None

    @overridable
    def compute_advantages(
        self, rewards: tf.Tensor, returns: tf.Tensor, discounts: tf.Tensor, value_preds: tf.Tensor
    ) -> tf.Tensor:
        """Returns the `[B, T]` advantages: GAE with `use_gae`, and otherwise `returns - values`.

        Args:
            rewards: `[B, T]` rewards.
            returns: `[B, T]` Monte Carlo returns.
            discounts: `[B, T]` discounts, which include gamma and are 0 at an episode's end.
            value_preds: `[B, T + 1]` values.
        """
        values = tf.convert_to_tensor(value_preds)
        if not self._settings.use_gae:
            return returns - values[:, :-1]
        return _advantages.compute_gae(
            rewards=rewards,
            discounts=discounts,
            values=values,
            td_lambda=self._settings.lambda_value * self._settings.advantage_decay,
        )

    @overridable
    def compute_return_and_advantage(
        self, next_time_steps: TimeStep, value_preds: tf.Tensor
    ) -> tuple[tf.Tensor, tf.Tensor]:
        """Returns the `[B, T]` returns and the unnormalized advantages.

        Args:
            next_time_steps: The `[B, T]` time steps that the rows led to. A row that leads to FIRST
                is invalid, and both of its results are 0.
            value_preds: `[B, T + 1]` values.
        """
        settings, values = self._settings, tf.convert_to_tensor(value_preds)
        valid_mask = tf.not_equal(next_time_steps.step_type, StepType.FIRST)
        rewards = tf.cast(next_time_steps.reward, tf.float32)
        if self._reward_normalizer is not None:
            rewards = self._reward_normalizer.scale(rewards, settings.reward_norm_clipping)
        rewards, discounts = _advantages.cut_returns_at_episode_ends(
            rewards=rewards,
            discounts=tf.cast(next_time_steps.discount, tf.float32) * settings.discount_factor,
            values=values,
            is_episode_end=tf.equal(next_time_steps.step_type, StepType.LAST),
            valid_mask=valid_mask,
        )
        if settings.advantage_decay != 1 and not tracing.is_library_code(self.compute_advantages):
            raise UserError(
                f"advantage_decay={settings.advantage_decay} cannot apply to an override of "
                "compute_advantages; omit it."
            )
        td_returns = settings.use_gae and settings.use_td_lambda_return
        if td_returns and tracing.is_library_code(self.compute_advantages):
            returns = None  # GAE does not read them, and their loop is slow to trace.
        else:
            returns = _advantages.compute_monte_carlo_returns(
                rewards=rewards, discounts=discounts, values=values
            )
        advantages = call(self.compute_advantages, rewards, returns, discounts, values)
        if td_returns:
            errors = advantages
            if settings.advantage_decay != 1:
                errors = _advantages.compute_gae(
                    rewards=rewards,
                    discounts=discounts,
                    values=values,
                    td_lambda=settings.lambda_value,
                )
            returns = errors + values[:, :-1]
        return tf.where(valid_mask, returns, 0.0), tf.where(valid_mask, advantages, 0.0)

    @overridable
    def get_loss(
        self,
        time_steps: TimeStep,
        actions: ValueNest,
        act_log_probs: tf.Tensor,
        returns: tf.Tensor,
        normalized_advantages: tf.Tensor,
        action_distribution_parameters: ValueNest,
        weights: Float,
        train_step: Int,
        debug_summaries: bool,
        old_value_predictions: tf.Tensor | None = None,
        training: bool = False,
    ) -> LossInfo:
        """Returns the total loss of a minibatch, which `train` differentiates, and its terms.

        Args:
            time_steps: The time steps on which the policy acted.
            actions: The collected actions.
            act_log_probs: Their log-probabilities under the collect policy.
            returns: The critic's targets.
            normalized_advantages: The advantages.
            action_distribution_parameters: The collect policy's distribution parameters.
            weights: Factors on the rows' losses; 0 excludes a row.
            train_step: The step counter, for overrides.
            debug_summaries: Passed to the methods that compute the terms.
            old_value_predictions: The values before the update, which `value_clipping` requires.
            training: The `training` argument of the networks.
        """
        forward = self._extra_inputs.forward
        if forward is None or forward.time_steps is not time_steps:
            state, seed = (
                (forward.state, forward.seed) if forward else ((), tf.zeros([2], tf.int32))
            )
            forward = run_forward_pass(
                self._networks,
                time_steps,
                state,
                seed,
                training,
                preserves_ratio=self._settings.training_mode is None,
            )
        policy = forward.distributions
        old_log_probs = shift_old_log_probs(forward, actions, tf.stop_gradient(act_log_probs))
        with self._extra_inputs.set_temporarily(forward=forward):
            policy_loss = call(
                self.policy_gradient_loss,
                *(time_steps, actions, old_log_probs, tf.stop_gradient(normalized_advantages)),
                *(policy, weights),
                debug_summaries=debug_summaries,
            )
            value_loss = call(
                self.value_estimation_loss,
                time_steps=time_steps,
                returns=returns,
                weights=weights,
                old_value_predictions=old_value_predictions,
                debug_summaries=debug_summaries,
                training=training,
            )
            entropy_loss = call(
                self.entropy_regularization_loss,
                *(time_steps, forward.entropies, weights, debug_summaries),
            )
            kl_loss = tf.zeros([])
            if self._adaptive_kl_beta is not None or self._settings.has_kl_cutoff:
                kl_loss = call(
                    self.kl_penalty_loss,
                    *(time_steps, action_distribution_parameters, forward.acting_distributions),
                    *(weights, debug_summaries),
                )
            l2_loss = _sum_losses(
                call(self.l2_regularization_loss, debug_summaries), *forward.layer_losses
            )
        clip_fraction = _losses.compute_clip_fraction(
            log_ratios=compute_log_ratios(
                self._settings, policy, actions, old_log_probs, _get_outer_rank(time_steps)
            ),
            weights=weights,
            epsilon=self._settings.get_clip_range(),
        )
        terms = (policy_loss, value_loss, l2_loss, entropy_loss, kl_loss)
        return LossInfo(_sum_losses(*terms), PPOLossInfo(*terms, clip_fraction))

    @overridable
    def policy_gradient_loss(
        self,
        time_steps: TimeStep,
        actions: ValueNest,
        sample_action_log_probs: tf.Tensor,
        advantages: tf.Tensor,
        current_policy_distribution: NestOf[Head],
        weights: Float,
        debug_summaries: bool = False,
    ) -> tf.Tensor:
        """Returns `-mean(min(ratio * A, clip(ratio, 1 - epsilon, 1 + epsilon) * A))`.

        Args:
            time_steps: The time steps on which the policy acted.
            actions: The collected actions.
            sample_action_log_probs: Their log-probabilities under the collect policy.
            advantages: A.
            current_policy_distribution: The distributions of the policy that is being trained.
            weights: Factors on the rows' losses; 0 excludes a row.
            debug_summaries: Unused, except by overrides.
        """
        policy, rank = current_policy_distribution, _get_outer_rank(time_steps)
        return _losses.compute_surrogate_loss(
            log_ratios=compute_log_ratios(
                self._settings, policy, actions, sample_action_log_probs, rank
            ),
            advantages=advantages,
            weights=weights,
            epsilon=self._settings.get_clip_range(),
        )

    @overridable
    def value_estimation_loss(
        self,
        time_steps: TimeStep,
        returns: tf.Tensor,
        weights: Float,
        old_value_predictions: tf.Tensor | None = None,
        debug_summaries: bool = False,
        training: bool = False,
    ) -> tf.Tensor:
        """Returns `value_pred_loss_coef * mean((V - returns)^2)`.

        With `value_clipping`, each row has the larger of its clipped and unclipped errors.

        Args:
            time_steps: The time steps whose values are V.
            returns: The critic's targets.
            weights: Factors on the rows' losses; 0 excludes a row.
            old_value_predictions: The values before the update, which `value_clipping` requires.
            debug_summaries: Unused, except by overrides.
            training: The `training` argument of the critic.
        """
        bound, forward = self._settings.value_clipping, self._extra_inputs.forward
        if is_enabled(bound) and old_value_predictions is None:
            raise UserError(f"value_clipping is {bound}; pass old_value_predictions too.")
        if forward is not None and forward.time_steps is time_steps:
            values = forward.values
        else:
            observation, step_type = time_steps.observation, time_steps.step_type
            values, _ = self._networks.run_critic(observation, step_type, (), training)
        return self._settings.value_pred_loss_coef * _losses.compute_value_loss(
            values=values,
            returns=returns,
            weights=weights,
            old_values=old_value_predictions,
            bound=bound,
        )

    @overridable
    def entropy_regularization_loss(
        self,
        time_steps: TimeStep,
        entropy: tf.Tensor,
        weights: Float,
        debug_summaries: bool = False,
    ) -> tf.Tensor:
        """Returns `-entropy_regularization * mean(entropy)`.

        Args:
            time_steps: Unused, except by overrides.
            entropy: The entropy of each row's distribution.
            weights: Factors on the rows' losses; 0 excludes a row.
            debug_summaries: Unused, except by overrides.
        """
        if not is_enabled(self._settings.entropy_regularization):
            return tf.zeros([])
        coefficient = get_current_value(self._settings.entropy_regularization)
        return _losses.compute_entropy_loss(
            entropies=entropy, weights=weights, coefficient=coefficient
        )

    @overridable
    def l2_regularization_loss(self, debug_summaries: bool = False) -> tf.Tensor:
        """Returns the L2 penalty on the kernels, plus the losses of the layers' regularizers."""
        settings, networks = self._settings, (self._networks.actor, self._networks.critic)
        actor, critic = (
            {id(k): k for k in model_variables.get_kernels(network)} for network in networks
        )
        coefficients = (
            dict.fromkeys(actor, settings.policy_l2_reg)
            | dict.fromkeys(critic, settings.value_function_l2_reg)
            | dict.fromkeys(actor.keys() & critic.keys(), settings.shared_vars_l2_reg)
        )
        kernels = [(coefficients[key], kernel) for key, kernel in (actor | critic).items()]
        layer_losses = model_variables.compute_regularization_losses(*networks)
        return _sum_losses(*layer_losses, _losses.compute_l2_loss(kernels=kernels))

    @overridable
    def kl_penalty_loss(
        self,
        time_steps: TimeStep,
        action_distribution_parameters: ValueNest,
        current_policy_distribution: NestOf[Head],
        weights: Float,
        debug_summaries: bool = False,
    ) -> tf.Tensor:
        """Returns the sum of the cutoff and adaptive penalties on KL(collect || current policy).

        Args:
            time_steps: The time steps on which the policy acted.
            action_distribution_parameters: The collect policy's distribution parameters.
            current_policy_distribution: The distributions of the policy that is being trained.
            weights: Factors on the rows' losses; 0 excludes a row.
            debug_summaries: Passed to `kl_cutoff_loss` and `adaptive_kl_loss`.
        """
        old, new = action_distribution_parameters, current_policy_distribution
        kl = compute_weighted_kl(old, new, weights, _get_outer_rank(time_steps))
        cutoff_loss = call(self.kl_cutoff_loss, kl, debug_summaries)
        return cutoff_loss + call(self.adaptive_kl_loss, kl, debug_summaries)

    @overridable
    def kl_cutoff_loss(self, kl_divergence: Float, debug_summaries: bool = False) -> tf.Tensor:
        """Returns `kl_cutoff_coef * max(mean(kl_divergence) - cutoff, 0)^2`.

        The cutoff is `kl_cutoff_factor * adaptive_kl_target`.
        """
        settings = self._settings
        if settings.kl_cutoff_factor is None or not is_enabled(settings.kl_cutoff_factor):
            return tf.zeros([])
        return _losses.compute_kl_cutoff_penalty(
            kl=tf.reduce_mean(kl_divergence),
            cutoff=settings.kl_cutoff_factor * settings.adaptive_kl_target,
            coefficient=settings.kl_cutoff_coef,
        )

    @overridable
    def adaptive_kl_loss(self, kl_divergence: Float, debug_summaries: bool = False) -> tf.Tensor:
        """Returns `beta * mean(kl_divergence)`, or 0 without an adaptive penalty."""
        if self._adaptive_kl_beta is None:
            return tf.zeros([])
        return _losses.compute_kl_penalty(
            kl=tf.reduce_mean(kl_divergence), beta=self._adaptive_kl_beta
        )

    @overridable
    def update_adaptive_kl_beta(self, kl_divergence: Float) -> tf.Tensor | None:
        """Scales beta by 1.5 or 1/1.5 if the mean `kl_divergence` is outside the tolerance.

        Returns:
            The new beta, or None without an adaptive penalty.
        """
        if self._adaptive_kl_beta is None:
            return None
        beta = _losses.adapt_beta(
            beta=self._adaptive_kl_beta,
            kl=tf.reduce_mean(kl_divergence),
            target=self._settings.adaptive_kl_target,
            tolerance=self._settings.adaptive_kl_tolerance,
        )
        return tf.identity(self._adaptive_kl_beta.assign(beta))

    @overridable
    def update_observation_normalizer(self, batched_observations: ValueNest) -> None:
        """Adds observations with any outer dimensions to the normalizer's statistics."""
        if self._observation_normalizer is not None:
            leaf = tf.nest.flatten(batched_observations)[0]
            spec = tf.nest.flatten(self.time_step_spec.observation)[0]
            valid_mask = self._get_valid_mask(leaf, spec.shape.rank)
            total = self._replicas.reduce_sum
            self._observation_normalizer.update(batched_observations, valid=valid_mask, total=total)

    @overridable
    def update_reward_normalizer(self, batched_rewards: Float) -> None:
        """Adds `[B, T]` or `[T]` rewards to the statistics, each sequence as one episode."""
        if self._reward_normalizer is not None:
            rewards = tf.cast(batched_rewards, tf.float32)
            valid_mask, is_first = self._get_valid_mask(rewards, 0), self._extra_inputs.is_first
            if valid_mask is None:
                rewards = tf.reshape(rewards, [-1, tf.shape(rewards)[-1]])
                valid_mask, is_first = tf.ones_like(rewards, tf.bool), False
            total, gamma = self._replicas.reduce_sum, self._settings.discount_factor
            self._reward_normalizer.update_from_rewards(rewards, is_first, valid_mask, total, gamma)

    def _get_valid_mask(self, leaf: tf.Tensor, inner_rank: int) -> tf.Tensor | None:
        """Returns the current rollout's valid mask, or None if `leaf` has another outer shape.

        An override may pass other rows than the rollout's. `inner_rank` is the rank of one row of
        `leaf`.
        """
        valid_mask = self._extra_inputs.valid_mask
        if valid_mask is None or len(leaf.shape) != 2 + inner_rank:
            return None
        return valid_mask if valid_mask.shape.is_compatible_with(leaf.shape[:2]) else None


def _sum_losses(*terms: Float) -> tf.Tensor:
    return sum((tf.cast(term, tf.float32) for term in terms), tf.zeros([]))


def _get_outer_rank(time_steps: TimeStep) -> int:
    return len(time_steps.step_type.shape)
