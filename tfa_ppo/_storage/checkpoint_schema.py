"""The current version of a run's checkpoint. Changing a key requires a migration."""

from collections.abc import Sequence
from typing import NotRequired, TypedDict

import numpy as np

from tfa_ppo._core.nests import Nest

# Variable values by name.
type Variables = dict[str, np.ndarray]
# A result of `PPOAgent.get_state`: the variables under "policy" and those under "training".
type AgentState = dict[str, Variables]


class BestPolicy(TypedDict):
    """Each group's policy at the step with the highest `eval_return`."""

    step: int
    metrics: dict[str, Nest]
    policies: dict[str, Variables]


class Snapshot(TypedDict):
    """Each group's policy at one step of self-play, kept as an opponent."""

    step: int
    policies: dict[str, Variables]


class TrainerState(TypedDict, total=False):
    """The state of one worker's trainer. A checkpoint that has only policies has only `agents`."""

    agents: dict[str, AgentState]  # By group.
    step: int
    env_calls: tuple[Nest, ...]  # The environment calls that a resume repeats.
    # Single-agent runs.
    environment: Nest
    episodes: Nest
    policy_state: list[np.ndarray]
    constraints: list[Nest]  # Each one's multiplier and cost networks, if the run has any.
    # Multi-agent runs.
    arena: Nest  # The environments.
    memory: list[np.ndarray]
    waiting: dict[str, list[np.ndarray]]
    pool: Nest
    snapshots: Sequence[Snapshot]
    # In the chief's state: those of the other workers, without the variables that all share.
    workers: list[TrainerState]
    global_random: Nest  # In those of the other workers, and of a `MultiAgentTrainer`.
    # Only in that of a `MultiAgentTrainer`, which has no `run.json`.
    settings: dict[str, dict[str, object]]  # Resolved settings, by group.
    options: dict[str, object]  # The `RunOptions`, as JSON.
    changed: Sequence[str]  # Not stored. Names the settings that a resume changes.


class Checkpoint(TypedDict):
    """The content of `checkpoints/step-N.ckpt`."""

    step: int
    metrics: dict[str, Nest]
    best: BestPolicy | None
    learner: TrainerState
    callbacks: dict[str, object]  # States by callback name.
    stop_reason: str | None
    global_random: NotRequired[Nest]  # Absent if the checkpoint has only policies.
    # The run directory adds these when it writes the file.
    log_sizes: NotRequired[dict[str, int]]  # In bytes, by file name.
    changes_held: NotRequired[int]  # The number of entries of `changes` in `run.json` applied.
