"""Writes a run's policies to its storage: the validation, the export and `Run.save`."""

import contextlib
import logging
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
import tree

from tfa_ppo._storage.checkpoint_schema import AgentState, Checkpoint
from tfa_ppo.errors import TrainingError, UserError
from tfa_ppo.training.config import PPOConfig
from tfa_ppo.training.run_directory.checkpoints import Checkpoints
from tfa_ppo.training.run_directory.directory import OverwriteOptions, RunDirectory, RunStorage
from tfa_ppo.training.run_directory.metrics_log import MetricsRow

if TYPE_CHECKING:
    from tfa_ppo.agents.ppo.ppo_agent import PPOAgent

_LOG = logging.getLogger(__name__)


def require_finite_policies(agent_states: Mapping[str, AgentState], step: int) -> None:
    """Raises a `TrainingError` that names `step` if a group's policy has a non-finite weight."""
    for group, state in agent_states.items():
        for path, value in tree.flatten_with_path(state["policy"]):
            if np.asarray(value).dtype.kind == "f" and not np.isfinite(value).all():
                raise TrainingError(
                    f"The weights {'/'.join(map(str, (group, *path)))} hold NaN or infinity at "
                    f"step {step}, so they were not saved. Try a lower --learning_rate."
                )


def export_policies(
    storage: RunStorage,
    agents: Mapping[str, "PPOAgent"],
    config: PPOConfig,
    description: Mapping[str, object],
    step: int,
) -> None:
    """Exports the policies of `agents`, trained for `step` steps, as the run's SavedModel."""

    def write(directory: Path) -> None:
        from tfa_ppo.training import export

        for warning in export.export_agents(agents, config, description, directory, step):
            _LOG.warning("%s", warning)

    storage.export(write, step)


def save_in_place(
    config: PPOConfig, description: dict[str, object], agents: Mapping[str, "PPOAgent"], step: int
) -> None:
    """Replaces the policies in the newest checkpoint of `config.root_dir`, which must be `step`."""
    with contextlib.closing(RunDirectory(str(config.root_dir))) as storage:
        is_newest = Checkpoints(storage.path).steps()[-1:] == [step]
        config, checkpoint = storage.open(config) if is_newest else (config, None)
        if checkpoint is None or checkpoint["step"] != step:
            raise UserError(
                f"The newest checkpoint in {config.root_dir} is not of this run's step, {step:,}; "
                "save to a new directory."
            )
        if storage.changed_settings:
            raise UserError(
                f"Settings in {config.root_dir} have just changed; save to a new directory."
            )
        storage.record_change("the policy", "the stored one", "one saved from Python")
        _write_run(storage, config, description, agents, checkpoint, [])


def save_as_new(
    config: PPOConfig,
    description: dict[str, object],
    agents: Mapping[str, "PPOAgent"],
    checkpoint: Checkpoint,
    history: Sequence[MetricsRow],
    changes: Sequence[dict[str, object]],
    overwrite: bool,
) -> None:
    """Creates a run in `config.root_dir` with one checkpoint.

    Args:
        config: The run's settings.
        description: The run's type and each group's specs.
        agents: By group. Their policies replace those in `checkpoint`.
        checkpoint: The rest of the state to store.
        history: The rows of `metrics.jsonl`.
        changes: The changes of settings since the run began.
        overwrite: Whether an existing run may be replaced.
    """
    with contextlib.closing(
        RunDirectory(str(config.root_dir), OverwriteOptions(overwrite=True))
    ) as storage:
        storage.open(config)
        if storage.replaces_run and not overwrite:
            raise UserError(f"{config.root_dir} holds a run; to replace it, pass overwrite=True.")
        storage.changes = list(changes)
        _write_run(storage, config, description, agents, checkpoint, history)


def _write_run(
    storage: RunDirectory,
    config: PPOConfig,
    description: dict[str, object],
    agents: Mapping[str, "PPOAgent"],
    checkpoint: Checkpoint,
    metrics_rows: Sequence[MetricsRow],
) -> None:
    """Writes `metrics_rows`, `checkpoint` with the policies of `agents`, and the SavedModel."""
    trainer_state, step = checkpoint["learner"], checkpoint["step"]
    states = {
        group: {**trainer_state["agents"].get(group, {}), "policy": agent.get_state()["policy"]}
        for group, agent in agents.items()
    }
    require_finite_policies(states, step)
    storage.exported_step = None  # After a kill, the old model must not appear current.
    storage.initialize(config, description)
    for row in metrics_rows:
        storage.log(row)
    storage.save({**checkpoint, "learner": {**trainer_state, "agents": states}})
    export_policies(storage, agents, config, description, step)
