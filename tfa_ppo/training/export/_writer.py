"""Chooses each model's output directory, and writes the model there atomically."""

import contextlib
import json
import logging
import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple, Protocol

from tfa_ppo.agents.ppo.ppo_agent import PPOAgent
from tfa_ppo.errors import UserError
from tfa_ppo.policies import _signatures
from tfa_ppo.training.config import PPOConfig
from tfa_ppo.training.export import _check, _formats, _manifest
from tfa_ppo.training.export._interface import Interface
from tfa_ppo.training.export._replacing import replace_model
from tfa_ppo.training.run_directory import model_files

_LOG = logging.getLogger(__name__)


class Export(NamedTuple):
    """One exported model: its directory, and the contents of its manifest."""

    path: Path
    manifest: dict[str, Any]


class Run(Protocol):
    """The members of `restore.Run` that an export reads; `restore` depends on this package."""

    config: PPOConfig
    step: int
    description: dict[str, Any]

    @property
    def agents(self) -> dict[str, PPOAgent]: ...


def export_agents(
    agents: Mapping[str, PPOAgent],
    config: PPOConfig,
    description: Mapping[str, object],
    directory: str | os.PathLike[str],
    step: int,
) -> list[str]:
    """Writes a SavedModel into `directory`, or into a subdirectory for each of several groups.

    Args:
        agents: The agents, by group.
        config: The run's settings.
        description: The run's description, with each group's `critic_observation_key`.
        directory: The output directory.
        step: The training step to record in the model.

    Returns:
        Warnings for the user.
    """
    interfaces = {group: _create_interface(agents, description, group) for group in agents}
    for group, model_directory in _get_group_directories(Path(directory), agents).items():
        with replace_model(model_directory) as staged:
            _write(interfaces[group], "saved_model", staged, config, group, step, check=False)
    return _manifest.format_preprocessing_warnings(config) + _format_path_warnings(Path(directory))


def export_run(
    run: Run,
    *,
    formats: Sequence[str] = ("saved_model",),
    directory: str | os.PathLike[str] | None = None,
    versioned: bool = False,
) -> list[Export]:
    """Exports a run, and checks each model in its own runtime against the live policy.

    No model is moved to its destination until all have passed.

    Args:
        run: The result of `train` or `load_run`.
        formats: Any of `saved_model`, `litert` and `onnx`.
        directory: Receives `<format>/`, or `<format>/<group>/` for each of several groups. The
            default is `export/` in the run directory.
        versioned: Whether to write each model to a subdirectory named by its step, and keep
            earlier versions. This is the layout that TensorFlow Serving watches.

    Raises:
        UserError: If a format does not support the policy, or a destination has other content.
    """
    formats = [formats] if isinstance(formats, str) else list(dict.fromkeys(formats))
    if not formats or not set(formats) <= set(_formats.FORMATS):
        supported_formats = ", ".join(_formats.FORMATS)
        raise UserError(f"Cannot export to {','.join(formats)!r}; choose from {supported_formats}.")
    if directory is not None:
        base_directory = Path(directory)
    elif run.config.root_dir is not None:
        base_directory = Path(run.config.root_dir, "export")
    else:
        raise UserError("This run has no root_dir; pass the directory to export to.")
    targets = {}
    for format_name in formats:
        _formats.require_packages(format_name)
        for group, model_directory in _get_group_directories(
            base_directory / format_name, run.agents
        ).items():
            if versioned and (model_directory / _manifest.FILE_NAME).exists():
                raise UserError(
                    f"{model_directory} holds a model with no version; choose another directory."
                )
            targets[format_name, group] = (
                model_directory / str(run.step) if versioned else model_directory
            )
            model_files.check_replaceable(targets[format_name, group])

    interfaces = {
        group: _create_interface(run.agents, run.description, group) for group in run.agents
    }
    exports = []
    with contextlib.ExitStack() as stack:
        for (format_name, group), target in targets.items():
            staged = stack.enter_context(replace_model(target))
            manifest = _write(interfaces[group], format_name, staged, run.config, group, run.step)
            exports.append(Export(target, manifest))
    path_warnings = (
        _format_path_warnings(base_directory / "saved_model") if "saved_model" in formats else []
    )
    for warning in _manifest.format_preprocessing_warnings(run.config) + path_warnings:
        _LOG.warning("%s", warning)
    return exports


def _format_path_warnings(model_directory: Path) -> list[str]:
    """Returns a warning if TensorFlow cannot load from `model_directory`, else an empty list."""
    if not _formats.has_glob_characters(model_directory):
        return []
    return [
        f"TensorFlow loads no model from a path with [ or \\ in it; copy {model_directory} "
        "elsewhere."
    ]


def _create_interface(
    agents: Mapping[str, PPOAgent], description: Mapping[str, Any], group: str
) -> Interface:
    """Returns the serving functions of the agent of `group`; raises if a weight is not finite."""
    _signatures.validate_finite(agents[group].collect_policy.named_variables().items())
    return Interface(agents[group], description["groups"][group].get("critic_observation_key"))


def _get_group_directories(base_directory: Path, agents: Mapping[str, PPOAgent]) -> dict[str, Path]:
    """Maps a single group to `base_directory`, and each of several to a subdirectory of it."""
    if len(agents) == 1:
        return dict.fromkeys(agents, base_directory)
    for group in agents:
        if group in ("", "..") or Path(group).name != group:
            raise UserError(
                f"The group {group!r} cannot name a directory; rename it with --groups."
            )
    return {group: base_directory / group for group in agents}


def _write(
    interface: Interface,
    format_name: str,
    model_directory: Path,
    config: PPOConfig,
    group: str,
    step: int,
    check: bool = True,
) -> dict[str, Any]:
    """Writes one model, verifies it if `check`, and writes and returns its manifest."""
    signatures = _formats.FORMATS[format_name].write(interface, model_directory, int(step))
    manifest = _manifest.build_manifest(
        interface, signatures, config, format=format_name, group=group, step=int(step)
    )
    manifest["check"] = (
        _check.verify_model(interface, format_name, model_directory) if check else None
    )
    (model_directory / _manifest.FILE_NAME).write_text(
        json.dumps(manifest, indent=1) + "\n", encoding="utf-8"
    )
    return manifest
