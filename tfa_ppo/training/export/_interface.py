"""A trained agent's serving functions, which map named tensors to named tensors."""

import keyword
import re
from collections.abc import Callable, Container, Iterable, Mapping

import tensorflow as tf
import tree

from tfa_ppo._core import critic_fields
from tfa_ppo._core.critic_fields import CriticKeys
from tfa_ppo._core.nests import Nest, Path, ValueNest
from tfa_ppo._core.spec_checks import SpecNest
from tfa_ppo.agents.ppo.ppo_agent import PPOAgent
from tfa_ppo.distributions import ops
from tfa_ppo.policies import _signatures
from tfa_ppo.policies._signatures import ConcreteFunction
from tfa_ppo.policies.tf_policy import TFPolicy
from tfa_ppo.specs import tensor_spec
from tfa_ppo.training.components import float64_observations, resized_agents
from tfa_ppo.trajectories.policy_step import PolicyStep
from tfa_ppo.trajectories.time_step import StepType, TimeStep
from tfa_ppo.typing.types import Seed

Tensors = dict[str, tf.Tensor]
# The path of an array in the observation or the action, and its spec.
Field = tuple[Path, tf.TensorSpec]

_RESERVED = re.compile(r"(next_)?(value_)?state_\d+|self", re.IGNORECASE)


class Interface:
    """The serving functions of one agent.

    Args:
        agent: The trained agent.
        critic_keys: The observation keys that only the critic reads, if any.

    Attributes:
        policy: The greedy policy, whose observations omit `critic_keys`.
        entity_layout: The entity fields and actions.
        observations: The path and spec of each input of the action functions, by name.
        actions: The path and spec of each action output, by name.
        states: The spec of each recurrent state input, by name. Its output is `next_<name>`.
    """

    def __init__(self, agent: PPOAgent, critic_keys: CriticKeys = None) -> None:
        self.agent = agent
        self.entity_layout = resized_agents.create_resizer(agent).layout
        self.policy: TFPolicy = agent.policy
        self._sampling_policy: TFPolicy = agent.sampling_policy
        action_fields = tree.flatten_with_path(self.policy.action_spec)
        names = _signatures.deduplicate_names(
            _to_identifier(("action", *path)) for path, _ in action_fields
        )
        self.actions = dict(zip(names, action_fields, strict=True))
        observation_spec = _get_served_spec(agent)
        if observation_spec != self.policy.time_step_spec.observation:
            self.policy = _WithInputSpec(self.policy, observation_spec)
            self._sampling_policy = _WithInputSpec(self._sampling_policy, observation_spec)
        self.critic_observations = _name_observations(observation_spec, self.actions)
        self.observations = {
            name: (path, spec)
            for name, (path, spec) in self.critic_observations.items()
            if not critic_fields.is_critic_path(path, critic_keys)
        }
        if critic_keys:
            self.policy = _WithoutKeys(self.policy, critic_keys)
            self._sampling_policy = _WithoutKeys(self._sampling_policy, critic_keys)
        self.states = _name_states("state", self.policy.policy_state_spec)
        self._value_state_spec = tf.nest.map_structure(
            lambda x: tf.TensorSpec(x.shape[1:], x.dtype),
            agent.collect_policy.get_initial_value_state(1),
        )
        self._value_states = _name_states("value_state", self._value_state_spec)

    def trace_greedy_function(self) -> ConcreteFunction:
        """Traces `serving_default`, the only signature in LiteRT and ONNX models."""
        return _trace_signature(self._serve_greedy, self.get_input_specs())

    def trace_signatures(self) -> dict[str, ConcreteFunction]:
        """Traces all serving functions, and returns them by signature name."""
        action_input_specs = self.get_input_specs()
        signatures = {
            "serving_default": self.trace_greedy_function(),
            "sample": _trace_signature(self._serve_sample, action_input_specs),
            "probabilities": _trace_signature(self._serve_probabilities, action_input_specs),
            "value": _trace_signature(
                self._serve_value, _create_input_specs(self.critic_observations, self._value_states)
            ),
        }
        if self.states or self._value_states:
            batch_size_spec = tf.TensorSpec([], tf.int32, "batch_size")
            signatures["initial_state"] = _trace_signature(
                self._serve_initial_state, [batch_size_spec]
            )
        return signatures

    def get_float64_inputs(self) -> list[str]:
        """Returns the names of the action functions' float64 observation inputs."""
        return [name for name, (_, spec) in self.observations.items() if spec.dtype == tf.float64]

    def get_input_specs(self) -> list[tf.TensorSpec]:
        """Returns the named input specs of the action functions, with a dynamic batch dimension."""
        return _create_input_specs(self.observations, self.states)

    def unpack_inputs(self, inputs: Tensors) -> tuple[TimeStep, Nest]:
        """Converts the named `inputs` to `(time_step, policy_state)`."""
        observation = _pack_inputs(
            self.policy.time_step_spec.observation, self.observations, inputs
        )
        return _create_mid_step(observation), _pack_inputs(
            self.policy.policy_state_spec, self.states, inputs
        )

    def flatten_outputs(self, step: PolicyStep) -> Tensors:
        """Returns the action and the next state by name."""
        actions = dict(zip(self.actions, tree.flatten(step.action), strict=True))
        return actions | _name_next_states(self.states, step.state)

    def _serve_greedy(self, inputs: Tensors) -> Tensors:
        return self.flatten_outputs(self.policy.action(*self.unpack_inputs(inputs)))

    def _serve_sample(self, inputs: Tensors) -> Tensors:
        with _signatures.use_serving_seeds():
            return self.flatten_outputs(self._sampling_policy.action(*self.unpack_inputs(inputs)))

    def distribution(self, inputs: Tensors) -> PolicyStep:
        """Returns the masked action distributions for the named `inputs`."""
        return self._sampling_policy.distribution(*self.unpack_inputs(inputs))

    def _serve_probabilities(self, inputs: Tensors) -> Tensors:
        """Returns each action's probabilities or parameters, and the next state, by name."""
        step = self.distribution(inputs)
        outputs = _name_next_states(self.states, step.state)
        for name, distribution in zip(self.actions, tf.nest.flatten(step.action), strict=True):
            suffix = name.removeprefix("action")
            outputs |= {f"{key}{suffix}": x for key, x in ops.describe(distribution).items()}
        return outputs

    def _serve_value(self, inputs: Tensors) -> Tensors:
        """Returns the critic's `value` and its next recurrent state, by name."""
        policy = self.agent.collect_policy
        step = _create_mid_step(
            _pack_inputs(policy.time_step_spec.observation, self.critic_observations, inputs)
        )
        state = _pack_inputs(self._value_state_spec, self._value_states, inputs)
        value, state = policy.apply_value_network(step.observation, step.step_type, state)
        return {"value": value} | _name_next_states(self._value_states, state)

    def _serve_initial_state(self, inputs: Tensors) -> Tensors:
        """Returns the actor's and critic's initial states for `inputs["batch_size"]`, by name."""
        batch_size = inputs["batch_size"]
        value_state = self.agent.collect_policy.get_initial_value_state(batch_size)
        leaves = tree.flatten((self.policy.get_initial_state(batch_size), value_state))
        return dict(zip([*self.states, *self._value_states], leaves, strict=True))


class _WithInputSpec(TFPolicy):
    """Wraps `policy` with another `observation_spec`; `_convert_time_step` adapts the inputs."""

    def __init__(self, policy: TFPolicy, observation_spec: Nest) -> None:
        spec = policy.time_step_spec._replace(observation=observation_spec)
        super().__init__(
            spec,
            policy.action_spec,
            policy.policy_state_spec,
            clip=False,
            automatic_state_reset=False,
            seed=0,
        )
        self._policy = policy

    def _convert_time_step(self, time_step: TimeStep) -> Nest:
        return time_step

    def _variables(self) -> list[tf.Variable]:
        return self._policy.variables()

    def _action(
        self, time_step: TimeStep, policy_state: ValueNest, seed: Seed | None = None
    ) -> PolicyStep:
        return self._policy.action(self._convert_time_step(time_step), policy_state, seed)

    def _distribution(self, time_step: TimeStep, policy_state: ValueNest) -> PolicyStep:
        return self._policy.distribution(self._convert_time_step(time_step), policy_state)


class _WithoutKeys(_WithInputSpec):
    """Wraps `policy` without the observation `keys`, on which its actions do not depend."""

    def __init__(self, policy: TFPolicy, keys: CriticKeys) -> None:
        full_spec = policy.time_step_spec.observation
        super().__init__(policy, critic_fields.remove_fields(full_spec, keys))
        self._add_zeros = lambda observation, outer_shape: critic_fields.fill_fields(
            observation, full_spec, keys, lambda spec: tensor_spec.zero_spec_nest(spec, outer_shape)
        )

    def _convert_time_step(self, time_step: TimeStep) -> Nest:
        """Returns `time_step` with zeros for the omitted observation keys."""
        observation = self._add_zeros(time_step.observation, tf.shape(time_step.step_type))
        return time_step._replace(observation=observation)


def _get_served_spec(agent: PPOAgent) -> Nest:
    """Returns the observation spec with float32 for each float64 field that tolerates rounding."""
    spec, config = agent.time_step_spec.observation, getattr(agent, "_built_from", None)
    if not config or config.env_backend == "graph":  # A `Dynamics` declares its own tensor dtypes.
        return spec
    if not float64_observations.is_enabled(config, spec):
        return spec
    normalizer = agent._observation_normalizer
    if isinstance(normalizer, float64_observations.Float64Normalizer):
        return float64_observations.round_specs(spec, normalizer.get_float64_indices())
    return float64_observations.round_specs(spec)


def _to_identifier(path: Path) -> str:
    """Joins `path` with `_`, which also replaces each character but ASCII letters and digits."""
    return re.sub(r"[^0-9A-Za-z]", "_", "_".join(map(str, path)))


def _name_observations(spec: SpecNest, output_names: Container[str]) -> dict[str, Field]:
    """Names each array by its path, prefixed with `observation_` if invalid or in conflict."""

    def get_input_name(path: Path) -> str:
        identifier = _to_identifier(path)
        # ONNX has one namespace for inputs and outputs, and Python calls a signature by keyword.
        has_conflict = (
            identifier in output_names
            or keyword.iskeyword(identifier)
            or _RESERVED.fullmatch(identifier)
        )
        return (
            identifier
            if identifier[:1].isalpha() and not has_conflict
            else _to_identifier(("observation", *path))
        )

    leaves = tree.flatten_with_path(spec)
    return dict(
        zip(
            _signatures.deduplicate_names(get_input_name(path) for path, _ in leaves),
            leaves,
            strict=True,
        )
    )


def _name_states(prefix: str, spec: SpecNest) -> dict[str, tf.TensorSpec]:
    return {f"{prefix}_{index}": leaf for index, leaf in enumerate(tree.flatten(spec))}


def _name_next_states(names: Iterable[str], state: ValueNest) -> Tensors:
    return {f"next_{name}": x for name, x in zip(names, tree.flatten(state), strict=True)}


def _pack_inputs(structure: object, names: Iterable[str], inputs: Tensors) -> Nest:
    return tree.unflatten_as(structure, [inputs[name] for name in names])


def _create_input_specs(
    observations: Mapping[str, Field], states: Mapping[str, tf.TensorSpec]
) -> list[tf.TensorSpec]:
    specs = {name: spec for name, (_, spec) in observations.items()} | dict(states)
    return [tf.TensorSpec([None, *spec.shape], spec.dtype, name) for name, spec in specs.items()]


def _create_mid_step(observation: ValueNest) -> TimeStep:
    """Returns a MID time step, since the caller, not the step type, resets the state."""
    outer_shape = tf.shape(tree.flatten(observation)[0])[:1]
    return TimeStep(
        tf.fill(outer_shape, StepType.MID), tf.zeros(outer_shape), tf.ones(outer_shape), observation
    )


def _trace_signature(
    fn: Callable[[Tensors], Tensors], specs: list[tf.TensorSpec]
) -> ConcreteFunction:
    """Traces `fn`, which takes tensors by name, as a function of the flat, named `specs`."""
    input_names = [spec.name for spec in specs]
    return _signatures.trace_flat_signature(
        lambda *x: fn(dict(zip(input_names, x, strict=True))), specs, dict
    )
