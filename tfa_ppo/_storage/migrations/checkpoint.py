"""Migrations of a run's checkpoint, and of the environment state in it.

Releases 1.0.0 and 1.1.0 both wrote version 1, with different keys.
"""

from tfa_ppo._storage.migrations import settings
from tfa_ppo._storage.migrations.file_format import State


def migrate_version_1(checkpoint: State) -> State:
    """Adds the keys that 1.0.0 lacked, and drops 1.1.0's means to undo a final evaluation."""
    defaults: State = {"callbacks": {}, "stop_reason": None, "changes_held": 0}
    entries = {key: value for key, value in checkpoint.items() if key != "if_extended"}
    return defaults | entries | {"learner": migrate_trainer_state(checkpoint["learner"])}


def migrate_trainer_state(state: State) -> State:
    """Converts a result of a trainer's `get_state`, which has no version, from any release."""
    state = {"env_calls": (), **state}
    if "streams" in state:  # A worker of 1.0.0 stored only the random streams of its one group.
        state["agents"] = {"policy": {"training": state.pop("streams")}}
    if "workers" in state:
        state["workers"] = [migrate_trainer_state(worker) for worker in state["workers"]]
    if "arena" in state:
        batch = state["arena"]
        games = [{"paid_by_last": {}, "attributes": None, **game} for game in batch["games"]]
        state = {"step": batch["steps"], **state, "arena": {**batch, "games": games}}
    return state


def migrate_multi_agent_trainer_state(state: State) -> State:
    """Converts a result of `MultiAgentTrainer.get_state` from any release.

    A state without settings gets the defaults of its release, of which only 1.0.0 has no
    `env_calls`.
    """
    if "settings" not in state:
        is_first_release = "env_calls" not in state
        defaults = {"layer_norm": False, "desired_kl": 0.0, "advantage_decay": 1.0}
        defaults["reward_clip"] = 10.0 if is_first_release else 0.0
        state = {
            **state,
            "settings": dict.fromkeys(state["agents"], defaults),
            "options": {"encoding": settings.create_encoding(1 if is_first_release else 2)},
        }
    return migrate_trainer_state(state)


def migrate_environment_version_1(state: State) -> State:
    """Marks the attributes of each environment in a batch as not recorded."""
    environments = [{"attributes": None, **environment} for environment in state["environments"]]
    return {**state, "environments": environments}
