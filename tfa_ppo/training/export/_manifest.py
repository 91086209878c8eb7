"""Builds the manifest that is written with every exported model."""

import numbers
from collections.abc import Mapping
from typing import Any

import tensorflow as tf

from tfa_ppo.policies._signatures import ConcreteFunction
from tfa_ppo.training.components import environments
from tfa_ppo.training.config import PPOConfig
from tfa_ppo.training.export import _entities
from tfa_ppo.training.export._interface import Field, Interface
from tfa_ppo.training.run_directory import model_files

FILE_NAME = model_files.MANIFEST
_VERSION = 1


def build_manifest(
    interface: Interface,
    signatures: Mapping[str, ConcreteFunction],
    config: PPOConfig,
    **metadata: str | int,
) -> dict[str, Any]:
    """Returns the manifest as JSON values.

    Args:
        interface: The policy's serving functions.
        signatures: The traced functions that the model contains, by name.
        config: The run's settings.
        **metadata: The `format`, `group` and `step` of the model.
    """
    return {
        "kind": model_files.MANIFEST_KIND,
        "version": _VERSION,
        **metadata,
        "environment": _get_import_path(config.env),
        "tensorflow": tf.__version__,
        "preprocessing": describe_preprocessing(config),
        "observation_paths": _serialize_paths(interface.critic_observations),
        "action_paths": _serialize_paths(interface.actions),
        **_entities.describe_entities(interface),
        "signatures": {
            name: _describe_signature(function) for name, function in signatures.items()
        },
    }


def describe_preprocessing(config: PPOConfig) -> list[dict[str, Any]]:
    """Returns the preprocessing steps between the environment and the policy, innermost first."""
    steps = environments.describe_preprocessing(config)
    steps += [{"step": "wrapper", "name": _get_import_path(wrapper)} for wrapper in config.wrappers]
    if config.frame_stack > 1:
        steps.append({"step": "frame_stack", "frames": config.frame_stack})
    return steps


def format_preprocessing_warnings(config: PPOConfig) -> list[str]:
    """Returns a one-line warning if the model requires preprocessing, else an empty list."""
    summary_keys = ("step", "name", "frames")
    steps = [
        " ".join(str(step[key]) for key in summary_keys if key in step)
        for step in describe_preprocessing(config)
    ]
    if not steps:
        return []
    return [
        f"The model does not include: {', '.join(steps)}. Apply these when serving; "
        f"see {FILE_NAME}."
    ]


def _get_import_path(value: object) -> str:
    """Returns a string unchanged, and `module:qualname` for any other object."""
    if isinstance(value, str):
        return value
    value = getattr(value, "func", value)
    definition: Any = value if hasattr(value, "__qualname__") else type(value)
    return f"{definition.__module__}:{definition.__qualname__}"


def _serialize_paths(fields: Mapping[str, Field]) -> dict[str, list[str | int]]:
    """Returns the path of each of `fields` as a JSON list of keys and indices, by name."""

    def serialize_key(key: object) -> str | int:
        return int(key) if isinstance(key, numbers.Integral) else str(key)

    return {name: [*map(serialize_key, path)] for name, (path, _) in fields.items()}


def _describe_signature(function: ConcreteFunction) -> dict[str, Any]:
    inputs = {spec.name: spec for spec in tf.nest.flatten(function.structured_input_signature)}
    return {
        "inputs": _describe_tensors(inputs),
        "outputs": _describe_tensors(function.structured_outputs),
    }


def _describe_tensors(tensors: Mapping[str, tf.Tensor | tf.TensorSpec]) -> dict[str, Any]:
    return {
        name: {
            "shape": tensor.shape.as_list() if tensor.shape else None,
            "dtype": tensor.dtype.name,
        }
        for name, tensor in tensors.items()
    }
