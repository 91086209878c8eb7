"""Saves and restores the episode in progress, for single-agent and multi-agent adapters."""

import abc
import collections
import contextlib
import copy
import functools
import logging
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypedDict

import numpy as np
import tree

from tfa_ppo._core import messages
from tfa_ppo._core.nests import Layout, Nest, ValueNest
from tfa_ppo._core.spec_checks import SpecNest
from tfa_ppo._env_runtime import env_state, step_info, watchdog
from tfa_ppo._env_runtime.spec_validator import SpecValidator
from tfa_ppo._env_runtime.state.attribute_snapshots import (
    AttributeTracker,
    Mismatches,
    ShallowCopies,
    Snapshot,
)

# Bounds the memory of an episode that never ends, and the time that a resume takes.
MAX_REPLAY_STEPS = 100_000

# The state of a whole batch, which holds one `AdapterState` per environment.
type BatchState = dict[str, Any]
# A serializable call of the user's environment: the method name, args and kwargs.
type EnvCall = tuple[str, tuple[object, ...], dict[str, object]]


class AdapterState(TypedDict, total=False):
    """The serializable state of one adapter. Checkpoints store these keys."""

    episodes: int  # The number of episodes started.
    calls: int  # The number of `step` calls of a multi-agent episode or a vector environment.
    attributes: Snapshot | None  # None if they were not recorded.
    totals: step_info.ScalarTotals
    row: list[np.ndarray]  # Single-agent: the leaves of the current time step.
    generators: list[Nest]  # Single-agent: the states of the random generators.
    now: list[Nest]  # Multi-agent: the turns, the episode's progress and the generator states.
    paid_by_last: dict[int, float]  # AEC: the rewards that only `last()` reported, by agent.
    obstacle: str  # Why neither `set_state` nor replay can restore the episode.

    # For restoring through the environment's `set_state`.
    own: object  # The result of the environment's `get_state`.
    initial_checksums: Snapshot

    # For restoring by replay.
    origin: Nest  # The data needed to repeat the episode's reset.
    origin_attributes: Snapshot  # The attributes before that reset.
    actions: list[Nest]
    change_places: dict[int, int]  # The action offset of each of `changes` in this episode.

    # Not stored: `Pool.restore` adds these.
    changes: tuple[EnvCall, ...]
    restart_reason: str | None


class RestorableAdapter(abc.ABC):
    """Restores an episode through the environment's `set_state`, or else by replaying it.

    State that outlives an episode is restored through `_attributes`, which a subclass creates after
    the first reset. The subclass calls `_begin_episode` before each reset, and `_record_action`
    with each action.

    Args:
        replay: Whether episodes may be replayed.
    """

    env: env_state.Env
    _attributes: AttributeTracker

    def __init__(self, replay: bool) -> None:
        self._replay = replay
        self._episode_count = 0
        self._reset_state: Nest = None  # The data needed to repeat this episode's reset.
        self._actions: list[list[ValueNest]] | None = None  # By agent; None if not recorded.
        # The attributes before this episode's reset: as copies, or as a restored snapshot.
        self._reset_attribute_copies: ShallowCopies | None = None
        self._reset_attribute_snapshot: Snapshot = {}
        # By index in `Pool.changes`: how many of this episode's actions preceded that call.
        self._change_offsets: dict[int, int] = {}

    @abc.abstractmethod
    def _get_step_state(self) -> AdapterState:
        """Returns the current time step and generator states, which a replay must reproduce."""

    @abc.abstractmethod
    def _set_step_state(self, state: AdapterState) -> None:
        """Restores a result of `_get_step_state`. It is called after `_set_env_state`."""

    @abc.abstractmethod
    def _get_env_state(self) -> object:
        """Returns the result of the environment's `get_state`, or raises NotImplementedError."""

    @abc.abstractmethod
    def _set_env_state(self, state: ValueNest) -> None:
        """Restores what `_get_env_state` returned."""

    @abc.abstractmethod
    def _serialize_actions(self, actions: list[list[ValueNest]]) -> AdapterState:
        """Returns the state entries that hold this episode's actions and step count."""

    @abc.abstractmethod
    def _deserialize_actions(self, state: AdapterState) -> tuple[list[list[ValueNest]], int]:
        """Returns each agent's actions and the step count. The inverse of `_serialize_actions`."""

    @abc.abstractmethod
    def _skip_episode(self) -> None:
        """Starts the next episode without stepping the current one."""

    @abc.abstractmethod
    def _replay_reset(self, state: AdapterState) -> None:
        """Repeats the reset that `state["origin"]` describes."""

    @abc.abstractmethod
    def _replay_step(self, actions: Sequence[Iterator[ValueNest]]) -> None:
        """Steps with the next recorded action of each agent that has a turn."""

    def _begin_episode(self, reset_state: ValueNest, agent_count: int) -> None:
        """Starts recording an episode. `reset_state` is the data needed to repeat its reset."""
        if self._replay and self._episode_count:
            self._reset_attribute_copies = self._attributes.copy_entries()
        self._episode_count += 1
        self._reset_state, self._change_offsets = reset_state, {}
        self._actions = [[] for _ in range(agent_count)] if self._replay else None

    def _record_action(self, agent_index: int, action: ValueNest) -> None:
        """Appends `action` to the agent's log. Past `MAX_REPLAY_STEPS`, discards all logs."""
        if self._actions is not None:
            actions = self._actions[agent_index]
            actions.append(action)
            if len(actions) > MAX_REPLAY_STEPS:
                self._actions = None

    def _count_recorded_actions(self) -> int:
        return sum(map(len, self._actions or ()))

    def apply_change(self, change_index: int, call: EnvCall) -> object:
        """Applies `call`, and records its offset in the episode so that `restore` can repeat it.

        Args:
            change_index: The index of `call` in `Pool.changes`.
            call: The call of the environment's method.
        """
        self._change_offsets[change_index] = self._count_recorded_actions()
        return apply_call(self.env, call)

    def get_state(self) -> AdapterState:
        """Returns the environment state and the action log, where available.

        If neither is, the entry "obstacle" holds the reason.
        """
        state: AdapterState = {"episodes": self._episode_count, **self._get_step_state()}
        state["attributes"] = attributes = self._attributes.get_snapshot()
        if self._actions is not None:
            state |= {"origin": self._reset_state, **self._serialize_actions(self._actions)}
            if self._change_offsets:
                state["change_places"] = self._change_offsets
            state["origin_attributes"] = (
                self._reset_attribute_snapshot
                if self._reset_attribute_copies is None
                else self._attributes.get_snapshot(self._reset_attribute_copies)
            )
        try:
            state["own"] = env_state.require_serializable(self._get_env_state())
            state["initial_checksums"] = self._attributes.get_initial_checksums(attributes)
        except Exception as error:  # A method of that name may have another purpose.
            if not self._replay:
                state["obstacle"] = (
                    f"replay is switched off and {_describe_failure('get_state', error)}"
                )
            elif self._actions is None:
                state["obstacle"] = f"its episode is longer than {MAX_REPLAY_STEPS} steps"
        return copy.deepcopy(state)

    def restore(self, stored: AdapterState) -> str | None:
        """Restores a result of `get_state`.

        Args:
            stored: The state. Each call in its entry "changes" is repeated once. If it has a
                "restart_reason", nothing else is restored.

        Returns:
            None on success, or else the reason why the episode must restart.
        """
        state = copy.deepcopy(stored)
        if reason := state.get("restart_reason"):
            state = {
                "obstacle": reason,
                "attributes": None,
                "episodes": state["episodes"],
                "changes": state["changes"],
            }
        offsets = state.get("change_places", {})
        changes = enumerate(state.get("changes", ()))
        pending_changes = collections.deque(
            (offsets.get(change_index, -1), call) for change_index, call in changes
        )

        def replay_changes(max_offset: float) -> None:
            while pending_changes and pending_changes[0][0] <= max_offset:
                replay_call(self.env, pending_changes.popleft()[1])

        replay_changes(math.inf if "own" in state else -1)
        restore_error = (
            self._restore_by_set_state(state) if "own" in state else state.get("obstacle", "")
        )
        if restore_error is not None and "origin" in state:
            restore_error = self._restore_by_replay(state, replay_changes)
        elif restore_error and self._replay and state["attributes"] is not None:
            replay_changes(math.inf)
            initial_snapshot = self._attributes.get_snapshot()
            if self._attributes.restore(state["attributes"]).unrestorable:
                self._attributes.restore(initial_snapshot)
        replay_changes(math.inf)
        self._episode_count, self._change_offsets = state["episodes"], offsets
        return restore_error

    def _restore_by_set_state(self, state: AdapterState) -> str | None:
        """Restores through the environment's `set_state`. Returns the reason if that fails."""
        previous_snapshot = self._attributes.get_snapshot()
        try:
            self._set_env_state(state["own"])
        except Exception as error:
            return _describe_failure("set_state", error)
        if checksums := state.get("initial_checksums"):  # `get_state` may omit a counter.
            self._attributes.restore_omitted(
                state["attributes"] or {}, checksums, previous_snapshot
            )
        self._set_step_state(state)
        self._actions = None
        self._reset_attribute_copies, self._reset_attribute_snapshot = (
            None,
            state.get("origin_attributes", {}),
        )
        if self._replay and "origin" in state:
            self._reset_state = state["origin"]
            self._actions, _ = self._deserialize_actions(state)
        return None

    def _restore_by_replay(
        self, state: AdapterState, replay_changes: Callable[[float], None]
    ) -> str | None:
        """Restores by replaying the action log. Returns the reason if that fails.

        Args:
            state: A result of `get_state`.
            replay_changes: Repeats the pending `apply_change` calls up to an action offset.
        """
        if not self._replay:
            return "replay is switched off"
        initial_snapshot = self._attributes.get_snapshot()
        try:
            self._advance_iterators(state["episodes"])
            previous_snapshot, step_state = self._replay_with_attributes(state, replay_changes)
        except Exception as error:  # A diverged replay may take an illegal action.
            return f"replaying its episode raised {type(error).__name__}"
        attributes = state["attributes"]  # None if they were not recorded.
        is_reproduced = _are_nests_equal(step_state, {key: state.get(key) for key in step_state})
        unrestorable, recomputed = Mismatches([], [])
        if attributes is not None:
            unrestorable, recomputed = self._attributes.restore(
                attributes, previous_snapshot if is_reproduced else None
            )
        if unrestorable:
            self._attributes.restore(initial_snapshot)  # The other attributes may depend on these.
            return (
                f"{', '.join(unrestorable)} changed in an earlier episode and cannot be stored; "
                "define get_state() and set_state(state)"
            )
        if not is_reproduced:
            return (
                "the state after replaying its episode differs from the checkpoint, so its seed "
                "does not determine it, or its code or libraries have changed"
            )
        if recomputed:
            _warn_of_recomputed_attributes(", ".join(recomputed))
        return None

    def _advance_iterators(self, episode_count: int) -> None:
        """Repeats the resets before episode `episode_count`, the only way to move an iterator."""
        skipped_count = episode_count - 1 - self._episode_count
        for index in range(skipped_count if skipped_count <= MAX_REPLAY_STEPS else 0):
            # The second test excludes an iterator that every reset replaces.
            if index < 2 and not self._attributes.has_baseline_iterator():
                return
            watchdog.report_progress()
            self._skip_episode()

    def _replay_with_attributes(
        self, state: AdapterState, replay_changes: Callable[[float], None]
    ) -> tuple[Snapshot, AdapterState]:
        """Replays from the stored attributes; or if that raises, from the current ones.

        Stored attributes can be invalid in a new process, as a connection's identifier is.
        """
        if state.get("origin_attributes"):
            current_snapshot = self._attributes.get_snapshot()
            self._attributes.restore(state["origin_attributes"])
            with contextlib.suppress(Exception):
                return self._replay_episode(state, replay_changes)
            self._attributes.restore(current_snapshot)
        return self._replay_episode(state, replay_changes)

    def _replay_episode(
        self, state: AdapterState, replay_changes: Callable[[float], None]
    ) -> tuple[Snapshot, AdapterState]:
        """Replays the reset and the actions in `state`.

        Returns:
            The attributes before the replay, and `_get_step_state()` after it.
        """
        previous_snapshot = self._attributes.get_snapshot()
        actions, step_count = self._deserialize_actions(state)
        action_iterators = [iter(agent_actions) for agent_actions in actions]
        self._replay_reset(state)
        for _ in range(step_count):
            watchdog.report_progress()
            replay_changes(self._count_recorded_actions())
            self._replay_step(action_iterators)
        replay_changes(math.inf)
        return previous_snapshot, self._get_step_state()


def apply_call(env: env_state.Env, call: EnvCall) -> object:
    """Calls the method of `env` that `call` names, with a copy of the stored arguments."""
    method, args, kwargs = copy.deepcopy(call)
    return env_state.find_method(env, method)(*args, **kwargs)


def replay_call(env: env_state.Env, call: EnvCall) -> None:
    """Repeats `call`, ignoring the errors that a reporting method may raise in a new `env`."""
    watchdog.report_progress()
    with contextlib.suppress(ArithmeticError, LookupError, ValueError):
        apply_call(env, call)


def stack_actions(spec: SpecNest, actions: Sequence[ValueNest]) -> list[np.ndarray]:
    """Returns one array for each leaf of the spec, or none if there are no actions."""
    return tree.flatten(SpecValidator(spec, "action").stack(actions)) if actions else []


def split_actions(spec: SpecNest, leaves: Sequence[np.ndarray]) -> list[ValueNest]:
    """Splits stacked `leaves` into a list of actions. The inverse of `stack_actions`."""
    layout = Layout(spec)
    return layout.split(layout.pack(leaves)) if leaves else []


@functools.cache
def _warn_of_recomputed_attributes(names: str) -> None:
    logging.getLogger(__name__).warning(
        "After replaying the open episode, %s differs from the checkpoint. That is harmless for a "
        "clock or a handle. Otherwise the resume is not exact; define get_state() and "
        "set_state(state).",
        names,
    )


def _describe_failure(method: str, error: Exception) -> str:
    """Returns the reason, for a warning, why `method` of the environment could not be used."""
    if isinstance(error, NotImplementedError):
        return str(error) or f"it has no {method}"
    return f"its {method} cannot be used: {messages.format_error_with_type(error)}"


def _are_nests_equal(left: ValueNest, right: ValueNest) -> bool:
    """Whether the leaves of `left` and `right` are equal, comparing arrays by their bytes."""
    left_leaves, right_leaves = tree.flatten(left), tree.flatten(right)
    return len(left_leaves) == len(right_leaves) and all(
        x.tobytes() == y.tobytes() if isinstance(x, np.ndarray) else x == y
        for x, y in zip(left_leaves, right_leaves, strict=True)
    )
