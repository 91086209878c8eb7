"""The base class of policies written in TensorFlow."""

from types import SimpleNamespace
from typing import Any

import numpy as np
import tensorflow as tf

from tfa_ppo._core import clipping, model_variables, tracing
from tfa_ppo._core.nests import Nest, ValueNest
from tfa_ppo._core.random_stream import RandomStream
from tfa_ppo._core.spec_checks import SpecNest
from tfa_ppo._numpy_inference.protocols import TensorPolicy
from tfa_ppo._tf_agents_compat import tf_agents_bridge
from tfa_ppo._tf_agents_compat.attribute_aliases import AttributeAlias
from tfa_ppo.distributions import ops
from tfa_ppo.errors import UserError
from tfa_ppo.policies._action_tracing import ActionTracer
from tfa_ppo.specs import tensor_spec
from tfa_ppo.trajectories.policy_step import PolicyStep, set_log_probability
from tfa_ppo.trajectories.time_step import StepType, TimeStep
from tfa_ppo.trajectories.trajectory import Trajectory, from_transition
from tfa_ppo.typing.types import Seed, Splitter
from tfa_ppo.utils import common, nest_utils

__all__ = ["Base", "TFPolicy"]


def _reset_state(state: ValueNest, initial_state: ValueNest, step_type: tf.Tensor) -> ValueNest:
    """Returns `initial_state` in the rows whose `step_type` is FIRST, and `state` in the others."""
    is_first = tf.equal(step_type, StepType.FIRST)

    def reset_leaf(leaf: tf.Tensor, initial: tf.Tensor) -> tf.Tensor:
        leaf = tf.convert_to_tensor(leaf, initial.dtype)
        mask = is_first[(...,) + (None,) * (leaf.shape.rank - is_first.shape.rank)]
        return tf.where(mask, initial, leaf)

    return tf.nest.map_structure(reset_leaf, state, initial_state, check_types=False)


@tf_agents_bridge.register_virtual_subclass("TFPolicy")
class TFPolicy(tf.Module):
    """Maps time steps to actions. Subclasses implement `_distribution` or `_action`.

    Args:
        time_step_spec: A `TimeStep` of specs.
        action_spec: A nest of bounded specs.
        policy_state_spec: The specs of the state that is carried from step to step.
        info_spec: The specs of `PolicyStep.info`.
        clip: Whether `action` clips to the bounds of `action_spec`.
        emit_log_probability: Whether `info` includes the action's `log_probability`.
        automatic_state_reset: Whether the state is reset on a FIRST step.
        observation_and_action_constraint_splitter: Splits an observation into the network's
            input and a mask of legal actions.
        validate_args: Whether the structure of the arguments is checked.
        name: The module's name.
        seed: Seeds the action sampling.
    """

    def __init__(
        self,
        time_step_spec: TimeStep,
        action_spec: SpecNest,
        policy_state_spec: SpecNest = (),
        info_spec: SpecNest = (),
        clip: bool = True,
        emit_log_probability: bool = False,
        automatic_state_reset: bool = True,
        observation_and_action_constraint_splitter: Splitter | None = None,
        validate_args: bool = True,
        name: str | None = None,
        *,
        seed: int | None = None,
    ) -> None:
        super().__init__(name=name)
        if not hasattr(time_step_spec, "step_type"):
            raise UserError(f"time_step_spec is {time_step_spec!r}; pass a TimeStep of specs.")
        action_spec = tensor_spec.from_spec(action_spec)
        if emit_log_probability:
            log_probability_spec = tensor_spec.BoundedTensorSpec(
                (), tf.float32, -np.inf, 0, "log_probability"
            )
            info_spec = set_log_probability(
                info_spec, tf.nest.map_structure(lambda _: log_probability_spec, action_spec)
            )
        # A namespace keeps tf.Module from wrapping the dicts and lists of the specs.
        self._specs = SimpleNamespace(
            time_step=tensor_spec.from_spec(time_step_spec),
            action=action_spec,
            state=tensor_spec.from_spec(policy_state_spec),
            info=tensor_spec.from_spec(info_spec),
        )
        self._clip = clip
        self._emit_log_probability = emit_log_probability
        self._automatic_state_reset = automatic_state_reset
        self._splitter = observation_and_action_constraint_splitter
        self._validate_args = validate_args
        self._random_stream = RandomStream(seed, f"policy {name}")
        self._action_tracer = ActionTracer()

    @property
    def time_step_spec(self) -> TimeStep:
        return self._specs.time_step

    @property
    def action_spec(self) -> Nest:
        return self._specs.action

    @property
    def policy_state_spec(self) -> Nest:
        return self._specs.state

    @property
    def info_spec(self) -> Nest:
        return self._specs.info

    # Subclasses written for TF-Agents read these, and some set them.
    _time_step_spec = AttributeAlias("_specs.time_step")
    _action_spec = AttributeAlias("_specs.action")
    _policy_state_spec = AttributeAlias("_specs.state")
    _info_spec = AttributeAlias("_specs.info")
    _policy_step_spec = AttributeAlias("policy_step_spec")
    _trajectory_spec = AttributeAlias("trajectory_spec")
    _observation_and_action_constraint_splitter = AttributeAlias("_splitter")

    @property
    def policy_step_spec(self) -> PolicyStep:
        return PolicyStep(self.action_spec, self.policy_state_spec, self.info_spec)

    @property
    def trajectory_spec(self) -> Trajectory:
        return from_transition(self.time_step_spec, self.policy_step_spec, self.time_step_spec)

    @property
    def collect_data_spec(self) -> Trajectory:
        return self.trajectory_spec

    @property
    def emit_log_probability(self) -> bool:
        return self._emit_log_probability

    @property
    def observation_and_action_constraint_splitter(self) -> Splitter | None:
        return self._splitter

    @property
    def validate_args(self) -> bool:
        return self._validate_args

    @property
    def random_stream(self) -> RandomStream:
        """The source of the seeds for action sampling."""
        return self._random_stream

    def variables(self) -> list[tf.Variable]:
        """Returns the variables that determine the policy's distribution."""
        return self._variables()

    @property
    def trainable_variables(self) -> tuple[tf.Variable, ...]:
        """Unlike `tf.Module`'s, these include the weights of Keras 3 layers."""
        return tuple(model_variables.collect_variables(self, trainable_only=True))

    def get_initial_state(self, batch_size: int | tf.Tensor | None) -> Nest:
        """Returns the state at the start of an episode; unbatched if `batch_size` is None."""
        return self._get_initial_state(batch_size)

    def action(
        self, time_step: TimeStep, policy_state: ValueNest = (), seed: Seed | None = None
    ) -> PolicyStep:
        """Returns the action, the next state and the info for `time_step`.

        Args:
            time_step: A time step that matches `time_step_spec`, with optional outer dimensions.
            policy_state: The state from the previous step, or from `get_initial_state`.
            seed: An int32[2] seed makes the built-in policies pure functions. An integer selects a
                stream, which differs between calls.
        """
        if seed is None and tf.executing_eagerly():
            return self._action_tracer(self, self._compute_action, time_step, policy_state)
        return self._compute_action(time_step, policy_state, seed)

    def _compute_action(
        self, time_step: TimeStep, policy_state: ValueNest, seed: Seed | None = None
    ) -> PolicyStep:
        """Implements `action` without automatic tracing."""
        time_step, policy_state = self._prepare_inputs(time_step, policy_state)
        step = tracing.convert_user_function(self._action)(time_step, policy_state, seed)
        if self._clip:
            step = step._replace(action=clipping.clip_tensors(step.action, self.action_spec))
        return step

    def distribution(self, time_step: TimeStep, policy_state: ValueNest = ()) -> PolicyStep:
        """As `action`, but returns a distribution instead of each action."""
        step = tracing.convert_user_function(self._distribution)(
            *self._prepare_inputs(time_step, policy_state)
        )
        if self._emit_log_probability:
            zeros = tf.nest.map_structure(lambda _: tf.zeros([]), self.action_spec)
            step = step._replace(info=set_log_probability(step.info, zeros))
        return step

    def update(
        self,
        policy: TensorPolicy,
        tau: float = 1.0,
        tau_non_trainable: float | None = None,
        sort_variables_by_name: bool = False,
    ) -> Any:
        """Sets each variable to `(1 - tau) * variable + tau * source`, with sources from `policy`.

        Args:
            policy: The source policy.
            tau: The interpolation factor, from 0 to 1. 1 copies the variables.
            tau_non_trainable: The factor for non-trainable variables; `tau` if None.
            sort_variables_by_name: Whether to pair the variables by name instead of by order.
        """
        return common.soft_variables_update(
            policy.variables(), self.variables(), tau, tau_non_trainable, sort_variables_by_name
        )

    def _prepare_inputs(self, time_step: TimeStep, state: ValueNest) -> tuple[TimeStep, Nest]:
        """Converts the arguments to tensors, and resets the state of rows whose episode starts."""
        if self._validate_args:
            spec = self.time_step_spec
            observation = nest_utils.prune_extra_keys(spec.observation, time_step.observation)
            time_step = time_step._replace(observation=observation)
            tf.nest.assert_same_structure(spec, time_step, check_types=False)
            leaves = zip(tf.nest.flatten(time_step), tf.nest.flatten(spec), strict=True)
            tensors = [
                tf.convert_to_tensor(leaf, dtype_hint=leaf_spec.dtype) for leaf, leaf_spec in leaves
            ]
            time_step = tf.nest.pack_sequence_as(time_step, tensors)
        if not tf.nest.flatten(self.policy_state_spec):
            return time_step, state
        if state is None or not tf.nest.flatten(state):
            raise UserError(
                "policy_state is missing, and this policy is recurrent. Start from "
                "policy.get_initial_state(batch_size) and pass on each step's state."
            )
        if self._automatic_state_reset:
            step_type = tf.convert_to_tensor(time_step.step_type)
            if step_type.shape.rank > 1:
                step_type = step_type[:, 0]
            batch_size = None
            if step_type.shape.rank:
                batch_size = step_type.shape[0] or tf.shape(step_type)[0]
            state = _reset_state(state, self.get_initial_state(batch_size), step_type)
        return time_step, state

    def _get_stateless_seed(self, seed: Seed | None) -> tf.Tensor:
        """Converts the `seed` argument of `action` to an int32[2] tensor."""
        if seed is None:
            return self._random_stream.next()
        seed_tensor = tf.cast(seed, tf.int32)
        if seed_tensor.shape.rank == 0:  # Like an op's seed, an integer selects a stream.
            return tf.stack([seed_tensor, self._random_stream.next()[1]])
        return seed_tensor

    def _variables(self) -> list[tf.Variable]:
        """Returns the policy's variables, except the states of its random streams."""
        streams = {
            id(module.state) for module in self.submodules if isinstance(module, RandomStream)
        }
        return [v for v in model_variables.collect_variables(self) if id(v) not in streams]

    def _get_initial_state(self, batch_size: int | tf.Tensor | None) -> Nest:
        outer_shape = [] if batch_size is None else [batch_size]
        return tf.nest.map_structure(
            lambda spec: tf.zeros([*outer_shape, *spec.shape], spec.dtype), self.policy_state_spec
        )

    def _action(
        self, time_step: TimeStep, policy_state: Nest, seed: Seed | None = None
    ) -> PolicyStep:
        """Samples `_distribution`, and adds the log-probabilities if `emit_log_probability`."""
        step = tracing.convert_user_function(self._distribution)(time_step, policy_state)
        action = ops.sample(step.action, self._get_stateless_seed(seed))
        info = step.info
        if self._emit_log_probability:
            rank = time_step.step_type.shape.rank
            log_probabilities = tf.nest.map_structure(
                lambda distribution, sample: ops.log_prob(distribution, sample, rank),
                ops.condition(step.action, action),
                action,
            )
            info = set_log_probability(info, log_probabilities)
        return PolicyStep(action, step.state, info)

    def _distribution(self, time_step: TimeStep, policy_state: Nest) -> PolicyStep:
        raise NotImplementedError(f"{type(self).__name__} defines no _distribution.")


Base = TFPolicy  # Its name in TF-Agents' early releases.
