"""PPO's update as one graph: the advantages, and then every minibatch of every epoch."""

from typing import NamedTuple

import tensorflow as tf
import tree

from tfa_ppo._core import tracing
from tfa_ppo._core.nests import Nest, ValueNest
from tfa_ppo._core.random_stream import RandomStream
from tfa_ppo._numpy_inference.protocols import find_rows_without_legal_action
from tfa_ppo._optimization import compilation, numeric_checks, training_batch
from tfa_ppo._optimization.attribute_tracker import AttributeTracker
from tfa_ppo._optimization.gradient_step import GradientStep, Metrics
from tfa_ppo._optimization.kl_step_controller import KlStepController
from tfa_ppo._optimization.minibatches import Minibatches
from tfa_ppo._optimization.optimizers import Optimizer
from tfa_ppo._optimization.overrides import call
from tfa_ppo._optimization.replicas import Replicas
from tfa_ppo._optimization.update_metrics import UpdateReport
from tfa_ppo.agents.ppo import _advantages, _methods, _metrics, _targets
from tfa_ppo.agents.ppo._actor_critic import ActorCritic
from tfa_ppo.agents.ppo._settings import Settings
from tfa_ppo.agents.ppo._types import LossInputs
from tfa_ppo.agents.tf_agent import LossInfo
from tfa_ppo.distributions import ops
from tfa_ppo.networks import _keras_rules
from tfa_ppo.trajectories.time_step import StepType, TimeStep
from tfa_ppo.trajectories.trajectory import Trajectory

_KL_STOP_FACTOR = 1.5  # Training stops early at this multiple of `target_kl`.
_OVERRIDABLE = [name for name in vars(_methods.PPOMethods) if not name.startswith("_")]


class UpdateComponents(NamedTuple):
    """The components of an agent that the update uses, besides its overridable methods."""

    settings: Settings
    networks: ActorCritic
    subclass_attributes: dict[str, object]  # A subclass's attributes whose weights are trained too.
    optimizer: Optimizer
    step_controller: KlStepController | None
    is_actor_frozen: tf.Variable | None
    replicas: Replicas
    random_stream: RandomStream
    extra_inputs: _methods.ExtraInputs
    report: UpdateReport
    attribute_tracker: AttributeTracker


class UpdateSchedule(NamedTuple):
    """The minibatch size and epochs of one update, and its increment of the step counter."""

    minibatch_size: int | None
    epochs: int
    train_steps: int | tf.Tensor


class Update:
    """Trains an agent on rollouts, through the methods that a subclass may override.

    Args:
        agent: Provides those methods.
        components: The agent's settings, networks, optimizer and other state.
        jit_compile: How much of the update XLA compiles.
    """

    def __init__(
        self,
        agent: _methods.PPOMethods,
        components: UpdateComponents,
        jit_compile: compilation.CompileMode,
    ) -> None:
        self._agent, self._components, self._settings = agent, components, components.settings
        self._updates_normalizers = True
        self._minibatch_size, self._epochs = (
            self._settings.minibatch_size,
            self._settings.num_epochs,
        )
        self._extra_names: Nest = ()  # `LossInfo.extra`, with the names of metrics as its leaves.
        is_builtin = all(tracing.is_library_code(getattr(agent, name)) for name in _OVERRIDABLE)
        self._step = GradientStep(
            self._compute_loss,
            {"actor": components.networks.actor, "value": components.networks.critic}
            | ({"agent": components.subclass_attributes} if components.subclass_attributes else {}),
            components.optimizer,
            components.replicas,
            max_norm=self._settings.gradient_clipping,
            should_continue=self._is_within_target_kl if self._settings.target_kl else None,
            requires_all_networks=is_builtin,
            step_controller=components.step_controller,
            is_actor_frozen=components.is_actor_frozen,
        )
        distributed = components.replicas.distributed
        probe = self._probe_networks if is_builtin or distributed else self._probe_update
        self.compiled = compilation.CompiledUpdate(
            self._run_tracked,
            jit_compile,
            compilation.Probe(probe, agent.training_data_spec),
            distributed,
            self._step.device,
        )

    def run(
        self, rollout: training_batch.Rollout, schedule: UpdateSchedule, updates_normalizers: bool
    ) -> tuple[tf.Tensor, LossInfo]:
        """Trains on `rollout`.

        Args:
            rollout: The training data.
            schedule: The minibatch size and the number of epochs.
            updates_normalizers: Whether `rollout` is added to the normalizers' statistics.

        Returns:
            The vector from `UpdateReport.write`, and the last epoch's mean losses.
        """
        self._updates_normalizers = updates_normalizers
        self._minibatch_size, self._epochs = schedule.minibatch_size, schedule.epochs
        return self.compiled(rollout, (updates_normalizers, self._minibatch_size, self._epochs))

    def _run_tracked(
        self, boundary: compilation.CompileBoundary, rollout: training_batch.Rollout
    ) -> tuple[tf.Tensor, LossInfo]:
        """Calls `_run` while the attribute tracker records the agent attributes that it reads."""
        with self._components.attribute_tracker.tracing(self._agent):
            return self._run(boundary, rollout)

    def _run(
        self, boundary: compilation.CompileBoundary, rollout: training_batch.Rollout
    ) -> tuple[tf.Tensor, LossInfo]:
        """Builds the whole update. If the data has an error, no weight or statistic changes."""
        agent, components, rows = self._agent, self._components, rollout.rows
        error = self._find_data_error(rollout)
        valid_mask = training_batch.get_valid_mask(rollout) & tf.equal(
            error.code, numeric_checks.NONE
        )
        # Updated before the rewards are scaled, so that the first rollout's are scaled too.
        if self._updates_normalizers:
            is_first = tf.equal(rows.step_type, StepType.FIRST)
            with components.extra_inputs.set_temporarily(valid_mask=valid_mask, is_first=is_first):
                call(agent.update_reward_normalizer, rows.reward)

        batch = self._build_loss_inputs(rollout)
        seed = components.random_stream.next()
        result = self._step.run_epochs(
            self._create_minibatches(batch, seed), seed, error.code, boundary
        )
        updates_policy = tf.equal(result.error_code, numeric_checks.NONE)
        if components.is_actor_frozen is not None:
            updates_policy &= tf.logical_not(components.is_actor_frozen)

        state = _targets.get_initial_state(rows.policy_info)
        if self._settings.initial_adaptive_kl_beta > 0:
            self._adapt_kl_penalty(batch, state, updates_policy)
        # Statistics are updated last: until here the policy must equal the collect policy.
        if self._settings.training_mode is None:
            self._update_actor_statistics(batch, state, updates_policy & (result.step_count > 0))
        if components.replicas.distributed and self._settings.training:
            self._average_layer_statistics()
        if self._updates_normalizers:
            with components.extra_inputs.set_temporarily(valid_mask=valid_mask & updates_policy):
                call(agent.update_observation_normalizer, rows.observation)

        metrics = {
            **result.metrics,
            **_metrics.compute_rollout_metrics(
                batch, rows.reward, valid_mask, components.replicas.reduce_sum
            ),
            **_metrics.get_scheduled_values(self._settings, components.optimizer),
            "gradient_steps": result.step_count,
        }
        if components.step_controller is not None:
            if "learning_rate" in metrics:
                metrics["learning_rate"] *= components.step_controller.share
            components.step_controller.update_step_scale(
                metrics["approx_kl"], updates_policy & (result.step_count > 0)
            )
        extra = tree.map_structure(metrics.get, self._extra_names)
        report = components.report.write(metrics, error._replace(code=result.error_code))
        return report, LossInfo(metrics.get("loss", tf.zeros([])), extra)

    def _update_actor_statistics(
        self, batch: LossInputs, state: ValueNest, stepped: tf.Tensor
    ) -> None:
        """Updates the actor's batch normalization statistics from the rollout, if `stepped`."""
        networks = self._components.networks

        def run_actor() -> None:
            with _keras_rules.record_losses(networks.actor):
                networks.predict(batch.time_steps, state, with_values=False, training=True)

        if _keras_rules.get_batch_normalization_layers(networks.actor):
            tf.cond(stepped, run_actor, lambda: None)

    def _average_layer_statistics(self) -> None:
        """Averages the batch normalization statistics, which each worker updates from its rows."""
        networks = self._components.networks
        layers = _keras_rules.get_batch_normalization_layers(networks.actor, networks.critic)
        statistics = [x for layer in layers for x in (layer.moving_mean, layer.moving_variance)]
        if statistics:
            values = [tf.convert_to_tensor(variable) for variable in statistics]
            sums, worker_count = self._components.replicas.reduce_sum((values, tf.ones([])))
            for variable, total in zip(statistics, sums, strict=True):
                variable.assign(total / tf.cast(worker_count, total.dtype))

    def _find_data_error(self, rollout: training_batch.Rollout) -> numeric_checks.NumericError:
        """Returns the first error in this worker's data, or `OTHER_WORKER` if a peer has one."""
        steps = TimeStep(rollout.rows.step_type, (), (), rollout.rows.observation)
        has_empty_mask = find_rows_without_legal_action(self._agent.collect_policy, steps)
        error = numeric_checks.find_data_error(rollout, has_empty_mask)
        is_peer_error = tf.equal(error.code, numeric_checks.NONE) & (
            self._components.replicas.reduce_max(error.code) > 0
        )
        return error._replace(code=tf.where(is_peer_error, numeric_checks.OTHER_WORKER, error.code))

    def _build_loss_inputs(self, rollout: training_batch.Rollout) -> LossInputs:
        """Returns the rows' loss inputs, with any advantage normalization and cost terms."""
        networks, estimates = self._components.networks, {}
        if self._settings.compute_value_and_advantage_in_train:
            estimates = _targets.estimate_targets(self._agent, networks, rollout)
        batch = _targets.build_loss_inputs(networks, rollout, estimates)
        advantages, total = batch.advantages, self._components.replicas.reduce_sum
        if self._settings.normalize_advantages:
            advantages = _advantages.standardize_advantages(
                advantages=advantages, weights=batch.weights, total=total
            )
        if rollout.costs is not None:
            cost_advantages = rollout.costs.advantages
            if not self._settings.normalize_advantages:
                _, _, variances = _advantages.compute_moments(
                    series=advantages[None], weights=batch.weights, total=total
                )
                cost_advantages *= tf.sqrt(variances[0])
            advantages = _advantages.combine_advantages(
                advantages=advantages,
                cost_advantages=cost_advantages,
                multipliers=rollout.costs.multipliers,
            )
        return batch._replace(advantages=advantages)

    def _create_minibatches(self, batch: LossInputs, seed: tf.Tensor) -> Minibatches[Nest]:
        settings = self._settings
        return Minibatches(
            batch,
            size=self._minibatch_size,
            sequence_length=settings.sequence_length if tf.nest.flatten(batch.state) else None,
            recurrent=bool(self._components.networks.state_spec),
            epochs=self._epochs,
            seed=seed,
            synchronize_count=self._components.replicas.reduce_max,
        )

    def _compute_loss(self, batch: LossInputs, seed: tf.Tensor) -> Metrics:
        """Returns the agent's loss on a minibatch, its terms and the minibatch's metrics."""
        agent, training, steps = self._agent, self._settings.training, batch.time_steps
        forward = _methods.run_forward_pass(
            self._components.networks,
            steps,
            batch.state,
            seed,
            training,
            preserves_ratio=self._settings.training_mode is None,
        )
        with self._components.extra_inputs.set_temporarily(forward=forward):
            loss, extra = call(
                agent.get_loss,
                *(steps, batch.actions, batch.log_probs, batch.returns, batch.advantages),
                *(
                    batch.dist_params,
                    batch.weights,
                    agent.train_step_counter,
                    agent.debug_summaries,
                ),
                old_value_predictions=batch.values,
                training=training,
            )
        self._extra_names = _metrics.get_metric_names(extra)
        terms = zip(tree.flatten(self._extra_names), tree.flatten(extra), strict=True)
        log_ratios = _methods.compute_log_ratios(
            self._settings,
            forward.acting_distributions,
            batch.actions,
            batch.log_probs,
            len(batch.weights.shape),
        )
        return {
            "loss": loss,
            **{name: tf.reduce_mean(tf.cast(term, tf.float32)) for name, term in terms if name},
            **_metrics.compute_minibatch_metrics(batch, forward, log_ratios),
        }

    def _is_within_target_kl(self, metrics: Metrics) -> tf.Tensor:
        """Returns whether the minibatch's `approx_kl` is at most 1.5 times `target_kl`."""
        return metrics["approx_kl"] <= _KL_STOP_FACTOR * (self._settings.target_kl or 0.0)

    def _adapt_kl_penalty(self, batch: LossInputs, state: ValueNest, is_valid: tf.Tensor) -> None:
        """Adapts beta to the KL over the whole rollout, unless `is_valid` is false."""
        replicas = self._components.replicas
        new = self._components.networks.predict(
            batch.time_steps, state, with_values=False
        ).distributions
        kl = _methods.compute_weighted_kl(batch.dist_params, new, batch.weights, 2)
        count = training_batch.count_rows(batch.weights)
        if replicas.distributed:
            total, count = replicas.reduce_sum((tf.reduce_mean(kl) * count, count))
            kl = total / count
        target_kl = self._settings.adaptive_kl_target  # A KL on target leaves beta unchanged.
        call(self._agent.update_adaptive_kl_beta, tf.where(is_valid & (count > 0), kl, target_kl))

    def _probe_networks(self, rows: Trajectory) -> Nest:
        """Runs both networks on `rows`, as the `compilation.Probe` that is only traced."""
        steps = TimeStep(rows.step_type, rows.reward, rows.discount, rows.observation)
        distributions, values, _ = self._components.networks.predict(
            steps, (), with_values=True, training=self._settings.training
        )
        return tf.nest.flatten(ops.parameters(distributions, 2)), values

    def _probe_update(self, rows: Trajectory) -> Nest:
        """Builds the whole update on `rows`, as the `compilation.Probe` that is only traced."""
        return self._run("loop", training_batch.Rollout(rows, None, None))[0]
