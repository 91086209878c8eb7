"""The base class of agents."""

from types import SimpleNamespace
from typing import TYPE_CHECKING, Any, NamedTuple

import tensorflow as tf

from tfa_ppo._core import model_variables
from tfa_ppo._core.nests import Nest, ValueNest
from tfa_ppo._core.spec_checks import SpecNest
from tfa_ppo._optimization import overrides
from tfa_ppo._optimization.attribute_tracker import ACTIVE_TRACKERS, AttributeTracker
from tfa_ppo.errors import UserError
from tfa_ppo.policies.tf_policy import TFPolicy
from tfa_ppo.specs import tensor_spec
from tfa_ppo.trajectories import trajectory
from tfa_ppo.trajectories.policy_step import PolicyStep
from tfa_ppo.typing.types import Float, TimeStep

__all__ = ["DataContext", "LossInfo", "TFAgent"]


class LossInfo(NamedTuple):
    """The total loss, and agent-specific values such as its terms."""

    loss: tf.Tensor
    extra: Nest


class DataContext(NamedTuple):
    """The specs of an agent's data, in each form that it accepts."""

    time_step_spec: TimeStep
    action_spec: Nest
    info_spec: Nest
    trajectory_spec: Nest
    transition_spec: Nest

    @classmethod
    def _from_trajectory_spec(cls, spec: trajectory.Trajectory) -> "DataContext":
        """Returns the context for data with the trajectory spec `spec`."""
        transition = trajectory.to_transition_spec(spec)
        return cls(transition.time_step, spec.action, spec.policy_info, spec, transition)


class TFAgent(tf.Module):
    """Holds an evaluation policy and a collect policy, and trains both.

    A subclass defines `_train`, and optionally `_loss`, `_initialize` and `_preprocess_sequence`.

    Args:
        time_step_spec: A `TimeStep` of specs.
        action_spec: A nest of bounded specs.
        policy: The policy to evaluate and deploy.
        collect_policy: The policy that collects the training data.
        train_sequence_length: The size of the time axis that `train` requires, or None for any.
        num_outer_dims: Must be 2, for `[B, T]` data.
        training_data_spec: The spec of `train`'s data. The default is `collect_data_spec`.
        debug_summaries: Whether a subclass writes additional summaries.
        summarize_grads_and_vars: Whether a subclass writes summaries of weights and gradients.
        enable_summaries: The value of `summaries_enabled`.
        train_step_counter: The variable that counts training steps. The default is the global step.
    """

    def __init__(
        self,
        time_step_spec: TimeStep,
        action_spec: SpecNest,
        policy: TFPolicy,
        collect_policy: TFPolicy,
        train_sequence_length: int | None,
        num_outer_dims: int = 2,
        training_data_spec: SpecNest | None = None,
        debug_summaries: bool = False,
        summarize_grads_and_vars: bool = False,
        enable_summaries: bool = True,
        train_step_counter: tf.Variable | None = None,
    ) -> None:
        super().__init__()
        if num_outer_dims != 2:
            raise UserError(f"num_outer_dims={num_outer_dims} is not supported; rows are [B, T].")
        # A namespace keeps tf.Module from wrapping the dicts and lists of the specs.
        steps, actions = tensor_spec.from_spec(time_step_spec), tensor_spec.from_spec(action_spec)
        policy_step = PolicyStep(actions, (), collect_policy.info_spec)
        rows = trajectory.from_transition(steps, policy_step, steps)
        self._specs = SimpleNamespace(
            time_step=steps, action=actions, collect=rows, training=training_data_spec or rows
        )
        # Subclasses written for TF-Agents read these two.
        self.__dict__.update(_time_step_spec=steps, _action_spec=actions)
        self._policy = policy
        self._collect_policy = collect_policy
        self._train_sequence_length = train_sequence_length
        self._debug_summaries = debug_summaries
        self._summarize_grads_and_vars = summarize_grads_and_vars
        self._enable_summaries = enable_summaries
        if train_step_counter is None:
            train_step_counter = tf.compat.v1.train.get_or_create_global_step()
        self._train_step_counter = train_step_counter
        self._attribute_tracker = AttributeTracker()

    if not TYPE_CHECKING:  # These methods would make a type checker accept any attribute name.

        def __getattribute__(self, name: str) -> object:
            """Returns the attribute `name`, and records the read while the update is traced."""
            if ACTIVE_TRACKERS and (tracker := ACTIVE_TRACKERS.get(id(self))):
                tracker.record_read(object.__getattribute__(self, "__dict__"), name)
            return object.__getattribute__(self, name)

        def __setattr__(self, name: str, value: object) -> None:
            """Sets `name`, and warns if a caller's `tf.function` keeps its previous value."""
            if tracker := ACTIVE_TRACKERS.get(id(self)):
                tracker.record_write(name)
            elif tracker := vars(self).get("_attribute_tracker"):
                tracker.warn_if_ineffective(vars(self), name, value)
            super().__setattr__(name, value)

    @property
    def time_step_spec(self) -> Nest:
        return self._specs.time_step

    @property
    def action_spec(self) -> Nest:
        return self._specs.action

    @property
    def policy(self) -> Any:
        """The policy to evaluate and deploy."""
        return self._policy

    @property
    def collect_policy(self) -> Any:
        """The policy whose data `train` takes."""
        return self._collect_policy

    @property
    def collect_data_spec(self) -> Nest:
        return self._specs.collect

    @property
    def training_data_spec(self) -> Nest:
        return self._specs.training

    @property
    def collect_data_context(self) -> DataContext:
        return DataContext._from_trajectory_spec(self.collect_data_spec)

    @property
    def data_context(self) -> DataContext:
        # A spec of another type, such as a `Transition`, does not describe the rows.
        spec = self.training_data_spec
        is_trajectory = hasattr(spec, "next_step_type")
        return DataContext._from_trajectory_spec(
            tensor_spec.from_spec(spec) if is_trajectory else self.collect_data_spec
        )

    @property
    def train_sequence_length(self) -> int | None:
        return self._train_sequence_length

    @property
    def train_step_counter(self) -> tf.Variable:
        return self._train_step_counter

    @property
    def debug_summaries(self) -> bool:
        return self._debug_summaries

    @property
    def summarize_grads_and_vars(self) -> bool:
        return self._summarize_grads_and_vars

    @property
    def summaries_enabled(self) -> bool:
        return self._enable_summaries

    @property
    def variables(self) -> tuple[tf.Variable, ...]:
        """All variables; unlike `tf.Module`'s, these include the weights of Keras 3 layers."""
        return tuple(model_variables.collect_variables(self))

    @property
    def trainable_variables(self) -> tuple[tf.Variable, ...]:
        return tuple(model_variables.collect_variables(self, trainable_only=True))

    def initialize(self) -> object:
        """Runs a subclass's `_initialize`. The PPO agents do not require this call."""
        return self._initialize()

    def preprocess_sequence(self, experience: Nest) -> Nest:
        """Converts collected `experience` to rows of `training_data_spec`."""
        return self._preprocess_sequence(experience)

    def post_process_policy(self) -> TFPolicy:
        """Returns the policy to save."""
        return self.policy

    def train(
        self, experience: ValueNest, weights: Float | None = None, **kwargs: object
    ) -> LossInfo:
        """Updates the policies and returns the loss.

        Args:
            experience: `[B, T, ...]` rows of `training_data_spec`.
            weights: Factors on the examples' losses, or None.
            **kwargs: Passed to the subclass's `_train`.
        """
        arguments = {"experience": experience, "weights": weights}
        args, keywords = overrides.adapt_arguments(self._train, (), arguments, **kwargs)
        return self._train(*args, **keywords)

    def loss(
        self,
        experience: ValueNest,
        weights: Float | None = None,
        training: bool = False,
        **kwargs: object,
    ) -> LossInfo:
        """Computes the loss without an update, if the subclass defines `_loss`.

        Args:
            experience: `[B, T, ...]` rows of `training_data_spec`.
            weights: Factors on the examples' losses, or None.
            training: The `training` argument of the networks.
            **kwargs: Passed to the subclass's `_loss`.
        """
        arguments = {"experience": experience, "weights": weights, "training": training}
        args, keywords = overrides.adapt_arguments(self._loss, (), arguments, **kwargs)
        return self._loss(*args, **keywords)

    def _initialize(self) -> object:
        """Does nothing. A subclass overrides it, for example to copy weights to its targets."""
        return None

    def _preprocess_sequence(self, experience: Nest) -> Nest:
        return experience

    def _loss(self, experience: Nest, weights: Float | None, training: bool) -> LossInfo:
        raise NotImplementedError(f"{type(self).__name__} has no loss(); see its get_loss().")

    def _train(self, experience: Nest, weights: Float | None = None) -> LossInfo:
        raise NotImplementedError(f"{type(self).__name__} defines no _train.")
