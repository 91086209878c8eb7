"""Warm starts from a TF-Agents checkpoint, or from an agent that the user constructed.

The run uses the source's network classes in place of its default ones, so it begins with the same
policy.
"""

import contextlib
import dataclasses
import inspect
from collections.abc import Mapping
from typing import Any

import numpy as np
import tensorflow as tf

from tfa_ppo._core import importing, model_variables
from tfa_ppo.agents.ppo import tf_agents_checkpoint
from tfa_ppo.agents.ppo.ppo_agent import PPOAgent
from tfa_ppo.errors import UserError
from tfa_ppo.networks.actor_distribution_network import ActorDistributionNetwork
from tfa_ppo.networks.actor_distribution_rnn_network import ActorDistributionRnnNetwork
from tfa_ppo.networks.value_network import ValueNetwork
from tfa_ppo.networks.value_rnn_network import ValueRnnNetwork
from tfa_ppo.training.components.trainer_protocol import Trainable
from tfa_ppo.training.config import SETTINGS, PPOConfig, compatibility
from tfa_ppo.typing.types import Network

_BUILTIN_NETWORKS = (
    ActorDistributionNetwork,
    ValueNetwork,
    ActorDistributionRnnNetwork,
    ValueRnnNetwork,
)
# The run supplies the specs, and the others only determine the initial weights.
_OMITTED_ARGUMENTS = (
    "input_tensor_spec",
    "output_tensor_spec",
    "kernel_initializer",
    "seed",
    "name",
)
_KERAS_ACTIVATIONS = ("relu", "tanh", "elu", "silu", "swish", "sigmoid")
_TF_AGENTS_CLIP, _TF_AGENTS_EPSILON = 5.0, 1e-3


class TFAgentsCheckpoint:
    """A warm-start source whose dense layer widths are inferred from the checkpoint's weights."""

    log_std_init = None

    def __init__(self, path: str) -> None:
        self.name, self._path = f"the TF-Agents checkpoint {path}", path

    def adapt_config(self, config: PPOConfig) -> PPOConfig:
        """Returns `config` with the checkpoint's normalization, and its networks for unset ones."""
        shapes, normalizes = tf_agents_checkpoint._read_architecture(self._path)
        candidates = zip(compatibility.NETWORK_SETTINGS, _BUILTIN_NETWORKS, shapes, strict=False)
        networks = {
            setting: self._describe_builtin_network(config, setting, network_class, network_shapes)
            for setting, network_class, network_shapes in candidates
            if getattr(config, setting) is None
        }
        return _adapt_config(config, networks, _TF_AGENTS_CLIP if normalizes else None, self.name)

    def assign_weights(self, trainer: Trainable) -> None:
        """Restores the policy into the only agent; adds epsilon to its observation variances."""
        agent = _get_only_agent(trainer, self.name)
        tf_agents_checkpoint._restore_policy(agent, self._path)
        _absorb_epsilon(agent, _TF_AGENTS_EPSILON)

    def _describe_builtin_network(
        self,
        config: PPOConfig,
        setting: str,
        network_class: type,
        shapes: Mapping[str, tuple[int, ...]],
    ) -> str:
        """Returns the constructor call, as text, of a `network_class` with weights of `shapes`."""
        kernels = {path: shape for path, shape in shapes.items() if path.endswith("kernel")}
        if any("recurrent" in path for path in kernels):
            raise UserError(f"The networks of {self.name} are recurrent, which is not supported.")
        if any(len(s) != 2 or "_preprocessing" in path for path, s in kernels.items()):
            raise UserError(
                f"The {setting} of {self.name} has more than dense layers, whose arguments are not "
                f"stored; give a function that builds it as --{setting}=file.py:name."
            )
        hidden = [shape[1] for path, shape in kernels.items() if "_encoder/" in path]
        activation = config.activation
        if not any("_encoder/" in path or "_projection_networks" in path for path in kernels):
            hidden = [shape[1] for shape in kernels.values()][:-1]
            if (
                network_class is ActorDistributionNetwork
            ):  # It is PPOActorNetwork's sequence of layers.
                activation = "tanh"
        if activation is None:
            raise UserError(
                f"No activation is stored in {self.name}; add --activation=relu if its networks "
                "had TF-Agents' default, or name the one that they had."
            )
        return _format_reference(
            network_class, {"fc_layer_params": tuple(hidden), "activation_fn": activation}
        )


@dataclasses.dataclass(frozen=True)
class _AgentSource:
    """A warm-start source with an agent's weights, assigned in order to equal networks."""

    weights: dict[str, list[np.ndarray]]
    epsilon: float
    name: str = "the given agent"
    log_std_init = None

    def adapt_config(self, config: PPOConfig) -> PPOConfig:
        return config

    def assign_weights(self, trainer: Trainable) -> None:
        """Assigns `weights` to the only agent, and adds `epsilon` to its observation variances."""
        agent = _get_only_agent(trainer, self.name)
        for component, variables in _get_float_variables(agent).items():
            run_shapes, source_shapes = (
                [tuple(x.shape) for x in xs] for xs in (variables, self.weights[component])
            )
            if run_shapes != source_shapes:
                raise UserError(
                    f"The {component} of {self.name} has the shapes {source_shapes}, and this "
                    f"run's {run_shapes}; use an environment with the agent's specs."
                )
            for variable, value in zip(variables, self.weights[component], strict=True):
                variable.assign(value)
        _absorb_epsilon(agent, self.epsilon)


def create_source_from_agent(agent: object, config: PPOConfig) -> tuple[_AgentSource, PPOConfig]:
    """Returns a source with the weights of `agent`, and `config` with its network architecture."""
    if not isinstance(agent, PPOAgent):
        raise UserError(
            f"init_from is a {type(agent).__module__}.{type(agent).__name__}; pass a PPO agent of "
            "tfa_ppo, or the directory of a TF-Agents PPO checkpoint."
        )
    agent_networks = zip(
        compatibility.NETWORK_SETTINGS, (agent._actor_net, agent._value_net), strict=True
    )
    networks = {
        name: _get_network_factory(name, net)
        for name, net in agent_networks
        if getattr(config, name) is None
    }
    normalizer = agent._observation_normalizer
    weights = {
        component: [v.numpy() for v in variables]
        for component, variables in _get_float_variables(agent).items()
    }
    source = _AgentSource(weights, (normalizer and normalizer._epsilon) or 0.0)
    config = _adapt_config(config, networks, normalizer and normalizer._clip_value, source.name)
    splitter = config.mask_splitter or agent._networks._splitter
    return source, dataclasses.replace(config, mask_splitter=splitter)


def _adapt_config(
    config: PPOConfig, networks: Mapping[str, Any], clip: float | None, name: str
) -> PPOConfig:
    """Returns `config` with a source's networks and normalization, or raises a `UserError`.

    Args:
        config: The requested settings.
        networks: The values of `actor_network` and `critic_network` that the source supplies.
        clip: The bound on normalized observations, or None if they are not normalized.
        name: The source's name, for error messages.
    """
    required: dict[str, object] = {"normalize_observations": clip is not None}
    if clip is not None:
        if config.observation_clip is None:
            config = dataclasses.replace(config, observation_clip=clip)
        required["observation_clip"] = clip
    if len(networks) == len(compatibility.NETWORK_SETTINGS):
        required |= {
            setting: SETTINGS[setting]["default"] for setting in ("hidden_sizes", "memory")
        }
    for setting, value in required.items():
        if getattr(config, setting) != value:
            hint = "leave it out" if value in (None, "none") else f"set {setting}={value}"
            raise UserError(f"{setting}={getattr(config, setting)} does not fit {name}; {hint}.")
    return dataclasses.replace(config, **networks)


def _get_network_factory(setting: str, network: Network) -> object:
    """Returns storable text that rebuilds a built-in `network`, or else a function that does."""
    if type(network) in _BUILTIN_NETWORKS:
        saved = network._constructor_arguments
        bound_arguments = (
            inspect.signature(network.__init__).bind(*saved.args, **saved.kwargs).arguments
        )
        arguments = {
            name: _replace_activation_with_name(value)
            for name, value in bound_arguments.items()
            if name not in _OMITTED_ARGUMENTS
        }
        with contextlib.suppress(UserError):  # An argument is not a literal.
            importing.split_arguments(text := _format_reference(type(network), arguments))
            return text
    variable_ids = set(map(id, model_variables.collect_variables(network)))
    if variable_ids.intersection(map(id, model_variables.collect_variables(network.copy()))):
        raise UserError(
            f"A copy of the agent's {type(network).__name__} shares its weights; pass a function "
            f"that builds a new one as {setting}."
        )
    return lambda: network.copy()


def _replace_activation_with_name(value: Any) -> object:
    is_library = str(getattr(value, "__module__", "")).startswith(("keras", "tf_keras", "tensorf"))
    name = getattr(value, "__name__", None)
    return name if is_library and name in _KERAS_ACTIVATIONS else value


def _format_reference(network_class: type, arguments: Mapping[str, object]) -> str:
    """Returns the constructor call of `network_class` as text: `module:Class(name=value, ...)`."""
    argument_text = ", ".join(f"{name}={value!r}" for name, value in arguments.items())
    return f"{network_class.__module__}:{network_class.__name__}({argument_text})"


def _get_float_variables(agent: PPOAgent) -> dict[str, list[tf.Variable]]:
    """Returns the floating-point variables of the actor, critic and normalizer, by component."""
    components = {
        "actor": agent._actor_net,
        "critic": agent._value_net,
        "observation normaliser": agent._observation_normalizer,
    }
    return {
        name: [v for v in model_variables.collect_variables(component) if v.dtype.is_floating]
        for name, component in components.items()
    }


def _absorb_epsilon(agent: PPOAgent, epsilon: float) -> None:
    """Adds `epsilon` to the stored variances, since a run's normalizer adds none itself."""
    if normalizer := agent._observation_normalizer:
        for count, squares in zip(normalizer._count, normalizer._m2, strict=True):
            squares.assign_add(epsilon * tf.maximum(count, 1))


def _get_only_agent(trainer: Trainable, name: str) -> PPOAgent:
    if len(trainer.agents) > 1:
        raise UserError(
            f"The run has the groups {sorted(trainer.agents)}, but {name} is one policy; "
            "start from a run."
        )
    return next(iter(trainer.agents.values()))
