"""The PPO agent: its arguments, its policies and the entry point of its update."""

import functools
import warnings
from typing import Any

import tensorflow as tf

from tfa_ppo._core import model_variables, private_api
from tfa_ppo._core.nests import ValueNest
from tfa_ppo._core.random_stream import RandomStream
from tfa_ppo._core.spec_checks import SpecNest
from tfa_ppo._optimization import compilation, optimizers, strategies, training_batch
from tfa_ppo._optimization.kl_step_controller import KlStepController
from tfa_ppo._optimization.replicas import Replicas
from tfa_ppo._optimization.update_metrics import UpdateReport
from tfa_ppo.agents.ppo import _metrics, _targets
from tfa_ppo.agents.ppo._actor_critic import ActorCritic
from tfa_ppo.agents.ppo._methods import ExtraInputs, PPOMethods
from tfa_ppo.agents.ppo._normalizers import ObservationNormalizer, RewardNormalizer
from tfa_ppo.agents.ppo._settings import Settings, is_enabled
from tfa_ppo.agents.ppo._subclass_variables import SubclassVariables
from tfa_ppo.agents.ppo._types import PPOLossInfo
from tfa_ppo.agents.ppo._update import Update, UpdateComponents, UpdateSchedule
from tfa_ppo.agents.ppo.ppo_policy import PPOPolicy
from tfa_ppo.agents.tf_agent import LossInfo
from tfa_ppo.errors import UserError
from tfa_ppo.policies.greedy_policy import GreedyPolicy
from tfa_ppo.specs import tensor_spec
from tfa_ppo.typing import types

__all__ = ["PPOAgent", "PPOLossInfo"]


class PPOAgent(PPOMethods):
    """Proximal policy optimization, with a clipped objective, KL penalties, or both.

    The positional arguments are those of TF-Agents, and so are their defaults except that of
    `reward_norm_clipping`.

    Args:
        time_step_spec: A `TimeStep` of specs.
        action_spec: A nest of bounded specs.
        optimizer: A Keras 3, Keras 2 or `tf.compat.v1` optimizer. `train` needs one.
        actor_net: A `Network` from observations to a nest of distributions.
        value_net: A `Network` from observations to values.
        greedy_eval: Whether `policy` takes the most likely action.
        importance_ratio_clipping: Epsilon of the clipped objective; 0 turns clipping off. May be
            a variable, or a function of no arguments.
        lambda_value: GAE's lambda.
        discount_factor: Gamma.
        entropy_regularization: The weight of the entropy bonus. May be a variable or function.
        policy_l2_reg: The L2 weight of the kernels that only the actor has.
        value_function_l2_reg: The L2 weight of the kernels that only the critic has.
        shared_vars_l2_reg: The L2 weight of the kernels that both have.
        value_pred_loss_coef: The weight of the critic's squared error.
        num_epochs: Passes over the data of a `train` call.
        use_gae: Whether advantages come from GAE and not from Monte Carlo returns.
        use_td_lambda_return: Whether the critic learns `advantage + value`.
        normalize_rewards: Whether rewards are divided by the standard deviation of returns.
        reward_norm_clipping: The bound on normalized rewards; 0 for none. A bound understates
            rare large rewards and losses, which can change the optimal policy.
        normalize_observations: Whether float observations are normalized.
        log_prob_clipping: The bound on both log-probabilities of the ratio; 0 for none.
        kl_cutoff_factor: The KL cutoff as a multiple of the target; 0 for none.
        kl_cutoff_coef: The weight of the squared KL beyond the cutoff.
        initial_adaptive_kl_beta: The initial weight of the adaptive KL penalty; 0 for none.
        adaptive_kl_target: The target KL of the adaptive penalty.
        adaptive_kl_tolerance: The relative deviation from the target beyond which beta changes.
        gradient_clipping: The bound on the global norm of the gradients.
        value_clipping: The clip range of a value around its old estimate; None for none.
        check_numerics: Has no effect: NaN and infinity always stop the update.
        compute_value_and_advantage_in_train: If false, values are stored when collecting and
            `preprocess_sequence` adds returns and advantages.
        update_normalizers_in_train: Whether `train` updates the normalizers.
        aggregate_losses_across_replicas: Must be true.
        debug_summaries: Whether all of `statistics` is written as summaries, not only losses.
        summarize_grads_and_vars: Whether the gradient norm and weight histograms are written.
        train_step_counter: Incremented by `num_epochs` in each `train`. The global step by default.
        name: The module's name.
        minibatch_size: Rows in a shuffled minibatch. None makes each epoch one step.
        sequence_length: The steps of backpropagation through time. None for the whole rollout.
        normalize_advantages: Whether each rollout's advantages are standardized.
        target_kl: Ends the update when a minibatch's approximate KL exceeds 1.5 times this.
        observation_and_action_constraint_splitter: Splits an observation into the networks'
            input and a mask of legal actions.
        store_dist_params: If false, rows hold a log-probability and not `dist_params`.
        training_mode: None calls the networks with `training=True` in the update, and takes the
            value of the probability ratio from the actor with `training=False`, so that it
            starts at 1; the actor's batch normalization updates its statistics after the epochs.
            True omits both corrections, as TF-Agents does. False disables dropout and freezes
            the statistics.
        jit_compile: "auto", "loop", "gradient" or "off": how much of the update XLA compiles.
        seed: The seed of sampling and shuffling. By default it derives from `tf.random.set_seed`.
        observation_norm_clipping: The bound on normalized observations; 0 for none.
        scale_free_normalizers: Whether the normalizers add no epsilon to the variance, so that
            observations and rewards of scale 1e-6 or 1e30 are learned like any others.
        advantage_decay: A factor on `lambda_value` for GAE's advantages only. The critic's
            targets use the full `lambda_value`.
        noise_correlation: The correlation between the noise of consecutive continuous actions of
            `collect_policy`, from 0 up to 1. The policy keeps the noise in its state.

    Attributes:
        always_pad: Rollouts of any length but the first one seen are padded to a few sizes, which
            changes rounding. Set this where lengths vary and a resumed run must be exact.
    """

    _built_from: Any = None  # Its `PPOConfig`, if `tfa_ppo.train` built it.

    def __init__(
        self,
        time_step_spec: types.TimeStep,
        action_spec: SpecNest,
        optimizer: types.Optimizer | None = None,
        actor_net: types.Network = None,
        value_net: types.Network = None,
        greedy_eval: bool = True,
        importance_ratio_clipping: types.FloatOrReturningFloat = 0.0,
        lambda_value: float = 0.95,
        discount_factor: float = 0.99,
        entropy_regularization: types.FloatOrReturningFloat = 0.0,
        policy_l2_reg: float = 0.0,
        value_function_l2_reg: float = 0.0,
        shared_vars_l2_reg: float = 0.0,
        value_pred_loss_coef: float = 0.5,
        num_epochs: int = 25,
        use_gae: bool = False,
        use_td_lambda_return: bool = False,
        normalize_rewards: bool = True,
        reward_norm_clipping: float = 0.0,
        normalize_observations: bool = True,
        log_prob_clipping: float = 0.0,
        kl_cutoff_factor: float | None = 2.0,
        kl_cutoff_coef: float = 1000.0,
        initial_adaptive_kl_beta: float = 1.0,
        adaptive_kl_target: float = 0.01,
        adaptive_kl_tolerance: float = 0.3,
        gradient_clipping: float | None = None,
        value_clipping: float | None = None,
        check_numerics: bool = False,
        compute_value_and_advantage_in_train: bool = True,
        update_normalizers_in_train: bool = True,
        aggregate_losses_across_replicas: bool = True,
        debug_summaries: bool = False,
        summarize_grads_and_vars: bool = False,
        train_step_counter: tf.Variable | None = None,
        name: str | None = None,
        *,
        minibatch_size: int | None = None,
        sequence_length: int | None = None,
        normalize_advantages: bool = True,
        target_kl: float | None = None,
        observation_and_action_constraint_splitter: types.Splitter | None = None,
        store_dist_params: bool = True,
        training_mode: bool | None = None,
        jit_compile: str | bool | None = "auto",
        seed: int | None = None,
        observation_norm_clipping: float = 5.0,
        scale_free_normalizers: bool = False,
        advantage_decay: float = 1.0,
        noise_correlation: float = 0.0,
        _steering: KlStepController | None = None,
        _observation_normalizer: ObservationNormalizer | None = None,
        _replicas: Replicas | None = None,
        _defers_optimizer: bool = False,
    ) -> None:
        subclass_attribute_names = frozenset(vars(self))
        self._settings = Settings(
            importance_ratio_clipping=importance_ratio_clipping,
            lambda_value=lambda_value,
            discount_factor=discount_factor,
            entropy_regularization=entropy_regularization,
            policy_l2_reg=policy_l2_reg,
            value_function_l2_reg=value_function_l2_reg,
            shared_vars_l2_reg=shared_vars_l2_reg,
            value_pred_loss_coef=value_pred_loss_coef,
            num_epochs=num_epochs,
            use_gae=use_gae,
            use_td_lambda_return=use_td_lambda_return,
            reward_norm_clipping=reward_norm_clipping,
            observation_norm_clipping=observation_norm_clipping,
            log_prob_clipping=log_prob_clipping,
            kl_cutoff_factor=kl_cutoff_factor,
            kl_cutoff_coef=kl_cutoff_coef,
            initial_adaptive_kl_beta=initial_adaptive_kl_beta,
            adaptive_kl_target=adaptive_kl_target,
            adaptive_kl_tolerance=adaptive_kl_tolerance,
            gradient_clipping=gradient_clipping,
            value_clipping=value_clipping,
            compute_value_and_advantage_in_train=compute_value_and_advantage_in_train,
            minibatch_size=minibatch_size,
            sequence_length=sequence_length,
            normalize_advantages=normalize_advantages,
            target_kl=target_kl,
            training_mode=training_mode,
            advantage_decay=advantage_decay,
        )
        penalizes_kl = initial_adaptive_kl_beta > 0 or self._settings.has_kl_cutoff
        if penalizes_kl and not store_dist_params:
            raise UserError(
                "store_dist_params=False conflicts with a KL penalty, which needs the old "
                "distributions; set store_dist_params=True."
            )
        if not aggregate_losses_across_replicas:
            raise UserError("aggregate_losses_across_replicas=False is not supported; omit it.")
        if (
            not (penalizes_kl or is_enabled(importance_ratio_clipping) or target_kl)
            and num_epochs > 1
        ):
            _warn_of_no_trust_region()

        time_step_spec = tensor_spec.from_spec(time_step_spec)
        splitter = observation_and_action_constraint_splitter
        if normalize_observations and _observation_normalizer is None:
            _observation_normalizer = ObservationNormalizer(
                time_step_spec.observation,
                splitter,
                clip_value=observation_norm_clipping,
                variance_epsilon=None if scale_free_normalizers else 1e-3,
            )
        self._observation_normalizer = _observation_normalizer if normalize_observations else None
        self._networks = ActorCritic(
            actor_net, value_net, self._observation_normalizer, splitter, action_spec
        )
        self._reward_normalizer = (
            RewardNormalizer(discount_factor, scale_free_normalizers) if normalize_rewards else None
        )
        create_policy = functools.partial(
            PPOPolicy,
            time_step_spec,
            action_spec,
            actor_net,
            value_net,
            self._observation_normalizer,
            compute_value_and_advantage_in_train=compute_value_and_advantage_in_train,
            observation_and_action_constraint_splitter=splitter,
            store_dist_params=store_dist_params,
            seed=seed,
        )
        collect_policy = create_policy(
            clip=False, collect=True, noise_correlation=noise_correlation
        )
        self._sampling_policy = create_policy(clip=True, collect=False)
        spec = collect_policy.trajectory_spec
        if not compute_value_and_advantage_in_train:
            float_spec, bool_spec = tf.TensorSpec([], tf.float32), tf.TensorSpec([], tf.bool)
            target_specs = {"return": float_spec, "advantage": float_spec, "valid": bool_spec}
            spec = spec._replace(policy_info={**spec.policy_info, **target_specs})
        super().__init__(
            time_step_spec,
            action_spec,
            GreedyPolicy(self._sampling_policy) if greedy_eval else self._sampling_policy,
            collect_policy,
            train_sequence_length=None,
            training_data_spec=spec,
            debug_summaries=debug_summaries,
            summarize_grads_and_vars=summarize_grads_and_vars,
            train_step_counter=train_step_counter,
        )
        self._name = name or self.name
        self.update_normalizers_in_train = update_normalizers_in_train
        self._actor_net = actor_net
        self._value_net = value_net
        self._optimizer = optimizer
        self._steering = _steering
        self._is_actor_frozen: tf.Variable | None = None
        self._adaptive_kl_beta = None
        if initial_adaptive_kl_beta > 0:
            self._adaptive_kl_beta = tf.Variable(float(initial_adaptive_kl_beta), trainable=False)
        self._random_stream = RandomStream(seed, "minibatches")
        self._replicas = _replicas or strategies.create_replicas_in_scope()
        self._extra_inputs = ExtraInputs()
        self._report = UpdateReport(spec, _metrics.ALWAYS_REPORTED)
        self._jit_compile = compilation.parse_compile_mode(jit_compile)
        self._update: Update | None = None
        self.always_pad = False
        self._unpadded_length: int | None = None
        self._has_checked_scales = False
        self._optimizer_wrapper: optimizers.Optimizer | None = None
        self._subclass_variables = SubclassVariables()
        if not _defers_optimizer:
            self._build_optimizer()
        # Keras 3 leaves the random state of dropout out of TensorFlow checkpoints.
        self._layer_seeds = [
            v for v in model_variables.collect_variables(actor_net, value_net) if v.dtype.is_integer
        ]
        self._subclass_variables.builtin_names = vars(self).keys() - subclass_attribute_names

    def _register_subclass_variables(self) -> None:
        """Registers a subclass's variables, so that, unlike in TF-Agents, they are trained.

        They are saved too. `tfa_ppo.train` calls this after a constructor with `_defers_optimizer`.
        """
        self._subclass_variables.register_attributes(self)
        self._build_optimizer()

    def _set_actor_frozen(self, is_frozen: bool) -> None:
        """Sets whether `train` leaves the policy unchanged, and trains only the critic.

        The first call adds the switch to the update's graph, so make it before the first `train`.
        """
        if self._is_actor_frozen is None:
            self._is_actor_frozen = tf.Variable(is_frozen, trainable=False, name="is_actor_frozen")
            self._discard_update()
        self._is_actor_frozen.assign(is_frozen, read_value=False)

    def _build_optimizer(self) -> None:
        """Builds `_optimizer`, unless it already has slots for the trainable weights."""
        trained_networks = [self._actor_net, self._value_net, self._subclass_variables.attributes]
        if self._optimizer is None:
            self._optimizer_wrapper = None
        elif self._optimizer_wrapper is None or not self._optimizer_wrapper.is_built_for(
            self._optimizer, trained_networks
        ):
            self._optimizer_wrapper = optimizers.wrap_optimizer(self._optimizer, trained_networks)
            self._loss_scaler = (
                self._optimizer_wrapper.added_scaler
            )  # An attribute, to be checkpointed.
            if isinstance(self._optimizer, tf.compat.v1.train.Optimizer):
                # Its slots are checkpointed only beside the raw variables, which Keras 3 hides.
                self._slotted_weights = list(self._optimizer_wrapper.weights)

    @property
    def actor_net(self) -> types.Network:
        return self._actor_net

    @property
    def sampling_policy(self) -> PPOPolicy:
        """Samples like `collect_policy`, with clipped actions and no info."""
        return self._sampling_policy

    @property
    def compile_boundary(self) -> str:
        """The resolved value of `jit_compile`: "loop", "gradient" or "off"."""
        return self._get_update().compiled.boundary

    def _preprocess_sequence(self, experience: types.Trajectory) -> types.Trajectory:
        """Adds returns and advantages to `[T]` or `[B, T]` rows, unless `train` computes them.

        It also adds `valid`, which is false for the rows that have neither.
        """
        if self._settings.compute_value_and_advantage_in_train:
            return experience
        return PPOAgent._preprocess(self, experience)

    def _preprocess(self, experience: types.Trajectory) -> types.Trajectory:
        """Always adds the targets. Subclasses that override `_train` call it by this name."""
        if len(experience.step_type.shape) == 1:
            rows = PPOAgent._preprocess(self, tf.nest.map_structure(lambda x: x[None], experience))
            return tf.nest.map_structure(lambda leaf: leaf[0], rows)
        spec = self.collect_data_spec
        rollout = training_batch.read_rollout(experience, None, None, spec, _targets.OPTIONAL_INFO)
        targets = _targets.estimate_targets(self, self._networks, rollout)
        return experience._replace(policy_info={**experience.policy_info, **targets})

    @strategies.merge_replica_calls
    def _train(
        self,
        experience: ValueNest,
        weights: types.Float | None = None,
        *,
        final_time_step: types.TimeStep | None = None,
        _schedule: UpdateSchedule | None = None,
        _costs: training_batch.CostAdvantages | None = None,
    ) -> LossInfo:
        """Runs every epoch on `[B, T]` rows and returns the last epoch's mean losses.

        Args:
            experience: A `Trajectory` or a `Transition` from `collect_policy`.
            weights: `[B]` or `[B, T]` factors on the rows' losses; 0 excludes a row.
            final_time_step: The time step after the last column, as a driver returns it. Without
                it that column only bootstraps the one before, unless it is terminal.
            _schedule: `PPOLearner`'s schedule, which replaces the agent's.
            _costs: The constraints' terms, which are subtracted from the advantages.

        Raises:
            TrainingError: On NaN or infinity in the data, the loss, a gradient or a weight.
        """
        spec = self.training_data_spec
        rollout = training_batch.read_rollout(
            experience, weights, final_time_step, spec, _targets.OPTIONAL_INFO
        )._replace(costs=_costs)
        length = rollout.rows.step_type.shape[1]
        estimates_in_train = self._settings.compute_value_and_advantage_in_train
        if estimates_in_train and length == 1 and rollout.final is None:
            raise UserError(
                "train got sequences of one step, which have no next observation; pass longer "
                "ones or a final_time_step."
            )
        in_xla = private_api.is_in_xla_context()
        self._unpadded_length = self._unpadded_length or length
        if not in_xla and (self.always_pad or length is None or length != self._unpadded_length):
            rollout = training_batch.pad_rollout(rollout)
        epochs = self._settings.num_epochs
        schedule = _schedule or UpdateSchedule(self._settings.minibatch_size, epochs, epochs)
        report, (loss, extra) = self._attribute_tracker.run_update(
            lambda: self._get_update().run(rollout, schedule, self.update_normalizers_in_train),
            self._discard_update,
        )
        if not in_xla:
            loss = self._report.raise_on_error(report, loss)
        self.train_step_counter.assign_add(schedule.train_steps, read_value=False)
        if not in_xla:
            self._write_summaries(report)
        if tf.executing_eagerly() and not self._has_checked_scales:
            self._warn_of_badly_scaled_fields()
        return LossInfo(loss, extra)

    def statistics(self) -> dict[str, float]:
        """Returns the metrics of the last update. Losses are means over its last epoch.

        Raises:
            TrainingError: If that update had a numeric error. A `train` call that is itself inside
                an XLA program cannot raise, so call this method after it.
        """
        return self._report.read()

    def get_state(self) -> dict[str, Any]:
        """Returns a copy of the weights, the optimizer's slots and all other training state."""
        self._build_optimizer()
        training = model_variables.get_state(self._get_training_variables())
        return {
            "policy": model_variables.get_state(self._get_policy_variables()),
            "training": training,
        }

    def set_state(self, state: dict[str, Any]) -> None:
        """Restores the result of `get_state`."""
        self._build_optimizer()
        model_variables.set_state(self._get_policy_variables(), state["policy"])
        # The state of an agent without loss scaling leaves the loss scale unchanged.
        scale = model_variables.get_state(
            self._optimizer_wrapper.get_scaler_variables() if self._optimizer_wrapper else {}
        )
        model_variables.set_state(self._get_training_variables(), {**scale, **state["training"]})

    def _get_policy_variables(self) -> dict[str, tf.Variable]:
        """Returns the variables of the networks, observation normalizer and subclass, by path."""
        return self._collect_policy.named_variables() | self._subclass_variables.get_variables()

    def _get_training_variables(self) -> dict[str, tf.Variable]:
        """Returns the training state that is not part of the policy, by stored key.

        That is the step counter, random streams, KL beta, step scale, reward normalizer and
        optimizer state.
        """
        named = {
            "train_step": self.train_step_counter,
            "random/minibatches": self._random_stream.state,
            "random/actions": self._collect_policy.random_stream.state,
        }
        if self._adaptive_kl_beta is not None:
            named["adaptive_kl_beta"] = self._adaptive_kl_beta
        if self._steering is not None:
            named["rate_share"] = self._steering.share
        if self._reward_normalizer is not None:
            for name, variable in model_variables.get_variables_by_path(
                self._reward_normalizer
            ).items():
                named[f"reward_normalizer/{name}"] = variable
        return named | (
            self._optimizer_wrapper.get_state_variables() if self._optimizer_wrapper else {}
        )

    def _get_update(self) -> Update:
        """Returns the cached `Update`, and builds it if there is none."""
        if self._update is None:
            self._update = self._build_update()
        return self._update

    def _discard_update(self) -> None:
        """Drops the cached `Update`, so that the next `train` call builds and traces a new one."""
        self._update = None

    def _build_update(self) -> Update:
        """Builds the optimizer, tracks the attributes that training reads, and returns an `Update`.

        Raises:
            UserError: If a network was replaced, or the agent has no optimizer.
        """
        networks, tracker = self._networks, self._attribute_tracker
        for name, network in (("_actor_net", networks.actor), ("_value_net", networks.critic)):
            if getattr(self, name) is not network:
                raise UserError(
                    f"{name} was replaced, but the agent's policies hold the original network; "
                    "construct a new agent, or copy the weights into the original."
                )
        self._build_optimizer()
        if self._optimizer_wrapper is None:
            raise UserError(
                "The agent has no optimizer; pass optimizer to the constructor to train it."
            )
        tracker.track(self.__dict__, ["_optimizer", "_actor_net", "_value_net"])
        tracker.track(vars(self._settings), list(vars(self._settings)))
        tracker.track_networks(networks.actor, networks.critic, self._subclass_variables.attributes)
        self._optimizer_wrapper.track_hyperparameters(tracker)
        components = UpdateComponents(
            settings=self._settings,
            networks=networks,
            subclass_attributes=self._subclass_variables.attributes,
            optimizer=self._optimizer_wrapper,
            step_controller=self._steering,
            is_actor_frozen=self._is_actor_frozen,
            replicas=self._replicas,
            random_stream=self._random_stream,
            extra_inputs=self._extra_inputs,
            report=self._report,
            attribute_tracker=tracker,
        )
        with tracker.tracing(self):
            return Update(self, components, tracker.limit_compilation(self._jit_compile))

    def _warn_of_badly_scaled_fields(self) -> None:
        """Warns of observations or rewards that the normalizers make nearly constant."""
        self._has_checked_scales = True
        normalizers = filter(None, (self._observation_normalizer, self._reward_normalizer))
        if fields := [
            field for normalizer in normalizers for field in normalizer.get_badly_scaled_fields()
        ]:
            warnings.warn(
                f"The scale of {', '.join(fields)} is too small or too large for the normalizer, "
                "so little is learned from it. Rescale it, or pass scale_free_normalizers=True.",
                stacklevel=5,
            )

    def _write_summaries(self, report: tf.Tensor) -> None:
        """Writes the losses in `report` as summaries, and any enabled statistics and histograms."""
        if tf.executing_eagerly() and not tf.summary.should_record_summaries():
            return
        step = tf.cast(self.train_step_counter, tf.int64)
        for name, value in self._report.get_metrics(report).items():
            if name in ("loss", *PPOLossInfo._fields):
                tf.summary.scalar(f"Losses/{name}", value, step)
            elif (
                not _metrics.is_builtin_metric(name)
                or self.debug_summaries
                or (self.summarize_grads_and_vars and "gradient" in name)
            ):
                tf.summary.scalar(f"Statistics/{name}", value, step)
        if self.summarize_grads_and_vars:
            for name, variable in self._collect_policy.named_variables().items():
                tf.summary.histogram(f"Variables/{name}", variable, step)


@functools.cache
def _warn_of_no_trust_region() -> None:
    """Warns, once per process, that the agent neither clips the ratio nor limits the KL."""
    warnings.warn(
        "This PPO agent has no trust region: it neither clips the ratio nor limits the KL. Pass "
        "importance_ratio_clipping=0.2.",
        stacklevel=3,
    )
