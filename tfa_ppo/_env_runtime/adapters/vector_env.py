"""Adapters of batched environments: Gymnasium vector environments and batched PyEnvironments."""

import abc
import contextlib
import functools
import logging
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

import gymnasium
import numpy as np
import tree
from gymnasium.vector import AutoresetMode

from tfa_ppo._core import action_masks
from tfa_ppo._core.nests import Nest, ValueNest
from tfa_ppo._core.spec_checks import SpecNest
from tfa_ppo._core.step_types import FIRST, LAST, MID
from tfa_ppo._env_runtime import (
    entity_spaces,
    env_state,
    gym_spaces,
    spec_validator,
    step_info,
    watchdog,
)
from tfa_ppo._env_runtime.adapter_options import AdapterOptions
from tfa_ppo._env_runtime.adapters import paused_envs
from tfa_ppo._env_runtime.adapters.env_adapter import (
    convert_py_spec,
    derive_seed,
    make_time_step_spec,
)
from tfa_ppo._env_runtime.entity_padding import EntityPadder
from tfa_ppo._env_runtime.env_state import Env
from tfa_ppo._env_runtime.episode_plan import EpisodePlan
from tfa_ppo._env_runtime.info_recorder import InfoRecorder
from tfa_ppo._env_runtime.spec_validator import SpecValidator
from tfa_ppo._env_runtime.state import episode_restore
from tfa_ppo._env_runtime.state.attribute_snapshots import AttributeTracker
from tfa_ppo._env_runtime.state.episode_restore import AdapterState
from tfa_ppo._env_runtime.step_info import Info
from tfa_ppo.errors import UserError
from tfa_ppo.specs.array_spec import ArraySpec
from tfa_ppo.trajectories.time_step import TimeStep

# A dict of arrays, or under `DictInfoToList` a dict for each environment.
type VectorInfo = Mapping[str, Any] | Sequence[Info]
_FINAL_KEYS = ("final_obs", "final_info")
# These describe the previous episode. `RecordEpisodeStatistics` raises if it receives its own key.
_EPISODE_KEYS = (*_FINAL_KEYS, "episode")
_NO_PAUSE = contextlib.nullcontext()


class VectorEnvAdapter(abc.ABC):
    """The counterpart of `EnvAdapter` for a batch of `size` environments.

    Its episodes restart when it is restored.

    Args:
        env: The vector environment.
        seed: The seed of its first reset.
        restore_attributes: Whether `restore` sets the attributes held in this process.
        options: Its `keep_float64` and `entities` apply.
    """

    size: int
    observation_spec: SpecNest
    action_spec: SpecNest
    info_recorder: InfoRecorder | None = None

    def __init__(
        self, env: Env, seed: int, restore_attributes: bool, options: AdapterOptions
    ) -> None:
        self.env, self._seed = env, seed
        self._restore_attributes, self._options = restore_attributes, options
        self._totals: step_info.ScalarTotals = {}
        self._step_count = 0
        self._initial_time_step: TimeStep | None = None
        # Under a plan, the number of episodes that each environment has left.
        self._remaining_episodes: np.ndarray | None = None
        self._episode_totals: list[list[step_info.ScalarTotals]] = []  # By environment.

    @abc.abstractmethod
    def _read_specs(self) -> None:
        """Sets the size and the specs."""

    @abc.abstractmethod
    def _reset_envs(self, seed: int | None) -> TimeStep:
        """Resets every environment."""

    @abc.abstractmethod
    def _step_envs(self, actions: ValueNest) -> TimeStep:
        """Steps every environment, or resets those whose episode had ended."""

    def start(self) -> None:
        """Reads the specs, resets with the seed, and starts tracking the attributes."""
        self._read_specs()
        self._initial_time_step = self._reset_envs(self._seed)
        self._attributes = AttributeTracker(self.env)

    def reset(self) -> TimeStep:
        """Returns the time step of `start` if it is unused, or else resets without a seed."""
        time_step, self._initial_time_step = self._initial_time_step, None
        return self._reset_envs(None) if time_step is None else time_step

    def restart(self) -> TimeStep:
        """Resets every environment with a seed that this run has not used."""
        self._initial_time_step = None
        return self._reset_envs(derive_seed(self._seed, self._step_count))

    def step(self, actions: ValueNest) -> TimeStep:
        """Steps every environment with `actions`, and counts down the planned episodes."""
        self._step_count += 1
        time_step = self._step_envs(actions)
        if self._remaining_episodes is not None:
            self._remaining_episodes -= time_step.step_type == LAST
        return time_step

    def plan_episodes(self, plans: Sequence[EpisodePlan]) -> None:
        """Uses only the lengths of `plans`, because one episode of a batch cannot be seeded."""
        self._remaining_episodes = np.array([len(plan) for plan in plans])
        self._episode_totals = [[{} for _ in plan] for plan in plans]

    def get_state(self) -> AdapterState:
        """Returns the step count and a snapshot of the attributes, but no episode state."""
        return {"calls": self._step_count, "attributes": self._attributes.get_snapshot()}

    def apply_change(self, change_index: int, call: episode_restore.EnvCall) -> object:
        """Calls the environment's method that `call` names. `change_index` is unused."""
        return episode_restore.apply_call(self.env, call)

    def restore(self, stored: AdapterState) -> str:
        """Restores the call count and attributes, and returns why the episodes must restart."""
        for call in stored.get("changes", ()):
            episode_restore.replay_call(self.env, call)
        self._step_count = stored["calls"]
        attributes = stored["attributes"]
        if self._restore_attributes and attributes is not None and not stored.get("restart_reason"):
            self._attributes.restore(attributes)
        return "a vector environment can be neither saved nor replayed"

    def pop_totals(self) -> step_info.ScalarTotals:
        """Returns and clears the sums of info scalars."""
        totals, self._totals = self._totals, {}
        return totals

    def pop_episode_totals(self) -> list[list[step_info.ScalarTotals]]:
        """Returns the totals of each environment's planned episodes, and ends the plan."""
        totals, self._episode_totals, self._remaining_episodes = self._episode_totals, [], None
        return totals

    def _get_totals(self, index: int) -> step_info.ScalarTotals:
        """Returns the totals for environment `index`; under a plan, those of its episode."""
        if self._remaining_episodes is None:
            return self._totals
        return self._episode_totals[index][-self._remaining_episodes[index]]

    def close(self) -> None:
        """Closes the environment. On a timeout, kills its processes and re-raises."""
        try:
            self.env.close()
        except watchdog.CallTimeout:
            self.kill_processes()
            # Otherwise `AsyncVectorEnv.__del__` would call `close` on the killed processes.
            if isinstance(self.env, gymnasium.vector.VectorEnv):
                self.env.unwrapped.closed = True
            raise

    def kill_processes(self) -> None:
        """Kills an `AsyncVectorEnv`'s processes, because its `close` would wait for a hung one."""
        for process in getattr(env_state.get_unwrapped(self.env), "processes", ()):
            process.kill()


class BatchedPyEnvAdapter(VectorEnvAdapter):
    """Adapts a batched PyEnvironment."""

    def _read_specs(self) -> None:
        self.size = self.env.batch_size
        self.observation_spec = convert_py_spec(
            self.env.observation_spec(), self._options.keep_float64
        )
        self.action_spec = convert_py_spec(self.env.action_spec())
        self._validator = SpecValidator(
            make_time_step_spec(self.observation_spec), "time_step", bounds=True
        )

    def _reset_envs(self, seed: int | None) -> TimeStep:
        if seed is not None:
            # A batch of separate environments takes one seed each; any other takes a single seed.
            has_sub_envs = hasattr(env_state.get_layers(self.env)[-1], "envs")
            seeds = [derive_seed(seed, index) for index in range(self.size)]
            with contextlib.suppress(NotImplementedError):
                self.env.seed(seeds if has_sub_envs else seed)
        return self._validator.convert(self.env.reset(), (self.size,))

    def _step_envs(self, actions: ValueNest) -> TimeStep:
        """Steps with `actions`, and returns a validated copy of the time step."""
        time_step = self._validator.convert(self.env.step(actions), (self.size,))
        for step_type in set(time_step.step_type.tolist()):
            spec_validator.validate_step_type(step_type)
        for discount in set(time_step.discount.tolist()):
            spec_validator.validate_discount(discount)
        return time_step

    def render(self, mode: str) -> np.ndarray | None:
        return self.env.render(mode)


class GymVectorAdapter(VectorEnvAdapter):
    """Adapts a Gymnasium vector environment in any autoreset mode.

    tfa_ppo's convention is next-step autoreset. The other modes have no boundary step, but all
    sub-environments must step together. So a sub-environment on a boundary, whose next episode has
    started, gets one extra `step` and then a `reset` through `reset_mask`. It is paused during
    both, so only vector wrappers see them. A sub-environment that cannot be paused discards that
    episode, unless all are on a boundary.

    Args:
        unlogged_keys: Keys of `info` to exclude from the totals.
    """

    def __init__(
        self,
        env: Env,
        seed: int,
        restore_attributes: bool,
        options: AdapterOptions,
        unlogged_keys: Collection[str] = (),
    ) -> None:
        super().__init__(env, seed, restore_attributes, options)
        self._base_env = env_state.get_unwrapped(env)
        # In same-step mode, the observation and info of the latest step in which an episode ended.
        self._autoreset_result: tuple[Nest, VectorInfo]
        self._unlogged_keys = {*unlogged_keys, *_FINAL_KEYS, action_masks.KEY}
        # Maps an info to a function from an environment's index to its mask.
        self._read_masks: Callable[[VectorInfo], Callable[[int], ValueNest]] | None = None
        self._has_started = False

    def _read_specs(self) -> None:
        """Sets the size, the autoreset mode, the specs, and their converters and validators."""
        env, self.size = self.env, self.env.num_envs
        mode, base_mode = (
            getattr(layer, "metadata", {}).get("autoreset_mode", AutoresetMode.NEXT_STEP)
            for layer in (env, self._base_env)
        )
        if mode == base_mode:  # Otherwise a wrapper implements another mode.
            mode = getattr(self._base_env, "autoreset_mode", mode)
        if mode not in AutoresetMode:
            raise UserError(f"its autoreset_mode is {mode!r}, which is not one of Gymnasium's")
        self._mode = AutoresetMode(mode)
        self.action_spec = gym_spaces.convert_space_to_spec(env.single_action_space, "action")
        self.observation_spec = entity_spaces.convert_observation_space(
            env.single_observation_space, self.action_spec, self._options
        )
        self._padder = EntityPadder(self.observation_spec)
        batched_space = gymnasium.vector.utils.batch_space(env.single_action_space, self.size)
        self._convert_actions = gym_spaces.make_action_converter(batched_space)
        self._observation_validator = SpecValidator(self.observation_spec, bounds=True)
        self._reward_validator = SpecValidator(ArraySpec((), np.float32), "reward")
        self._names = [f"environment {index}" for index in range(self.size)]

    def render(self, mode: str) -> np.ndarray | None:
        """Returns the stacked frames of all environments, or None. `mode` is ignored."""
        frames = self.env.render()
        return None if frames is None or frames[0] is None else np.stack(frames)

    def _reset_envs(self, seed: int | None) -> TimeStep:
        """Resets every environment with `seed`. The first call also detects action masks."""
        observation, info = self.env.reset(seed=seed)
        observation = self._convert_observations(observation)
        if not self._has_started:
            self._has_started = True
            self._detect_mask(info)
        return self._make_first_time_step(observation, info)

    def _convert_observations(self, observations: ValueNest) -> ValueNest:
        """Returns a padded and validated copy of the batch `observations`."""
        padded = self._padder.pad_batch(observations)
        return self._observation_validator.convert(padded, (self.size,))

    def _make_first_time_step(self, observation: ValueNest, info: VectorInfo) -> TimeStep:
        """Clears `_last_mask`, and returns a FIRST time step for every environment."""
        self._last_mask = np.zeros(self.size, bool)
        reward = np.zeros(self.size, np.float32)
        return self._make_time_step(
            observation, reward, self._last_mask, ~self._last_mask, info, info
        )

    def _step_envs(self, actions: ValueNest) -> TimeStep:
        """Steps with `actions`, emulating next-step autoreset, and accumulates info scalars."""
        first_mask = self._last_mask
        needs_manual_reset = self._mode != AutoresetMode.NEXT_STEP and first_mask.any()
        if needs_manual_reset and first_mask.all():
            if self._mode == AutoresetMode.SAME_STEP:
                return self._make_first_time_step(*self._autoreset_result)
            return self._reset_envs(None)
        reset_infos = self._start_next_episodes(first_mask) if needs_manual_reset else {}
        with (
            paused_envs.pause_envs(self._base_env, reset_infos) if needs_manual_reset else _NO_PAUSE
        ):
            observation, reward, terminated, truncated, info = self.env.step(
                self._convert_actions(actions)
            )
        observation = self._convert_observations(observation)
        if not self._is_batch_array(reward, "fiu"):
            reward = self._convert_per_env(reward, spec_validator.validate_number, "reward")
        reward = self._reward_validator.convert(reward, (self.size,))
        if not (self._is_batch_array(terminated, "b") and self._is_batch_array(truncated, "b")):
            terminated = self._convert_per_env(
                terminated, spec_validator.validate_flag, "terminated"
            )
            truncated = self._convert_per_env(truncated, spec_validator.validate_flag, "truncated")
        stepped_mask, reset_info = ~first_mask, info
        self._last_mask = (terminated | truncated) & stepped_mask
        logged_mask = (
            stepped_mask
            if self._remaining_episodes is None
            else stepped_mask & (self._remaining_episodes > 0)
        )
        # In same-step mode, the info of an ended episode is already that of its reset.
        self._add_info_scalars(
            info,
            logged_mask & ~self._last_mask
            if self._mode == AutoresetMode.SAME_STEP
            else logged_mask,
        )
        if self.info_recorder is not None:
            for index in np.flatnonzero(stepped_mask).tolist():
                env_info = _get_env_info(info, index)
                if self._mode == AutoresetMode.SAME_STEP and self._last_mask[index]:
                    env_info = env_info.get("final_info", {})
                self.info_recorder.add(index, env_info)
        if needs_manual_reset:
            with paused_envs.pause_envs(self._base_env, reset_infos):
                observation, reset_info = self._reset_masked_envs(first_mask, observation)
        if self._mode == AutoresetMode.SAME_STEP and self._last_mask.any():
            self._autoreset_result = tree.map_structure(np.copy, observation), info
            for index in np.flatnonzero(self._last_mask).tolist():
                final_info = _get_env_info(info, index, _FINAL_KEYS)
                self._insert_final_observation(observation, final_info, index)
                if logged_mask[index]:
                    step_info.add_scalars(
                        self._get_totals(index), final_info.get("final_info", {}), final=True
                    )
        return self._make_time_step(observation, reward, terminated, first_mask, info, reset_info)

    def _start_next_episodes(self, ended: np.ndarray) -> dict[int, Info]:
        """Resets the `ended` environments, unless autoreset has. Returns their infos by index."""
        if not paused_envs.can_pause(self._base_env):
            _warn_of_discarded_episodes(type(self._base_env).__name__, self._mode)
        if self._mode == AutoresetMode.DISABLED:
            _, info = self.env.reset(options=paused_envs.ResetMaskOptions(ended))
        else:
            _, info = self._autoreset_result
        return {
            index: {
                key: value
                for key, value in _get_env_info(info, index).items()
                if key not in _EPISODE_KEYS
            }
            for index in np.flatnonzero(ended).tolist()
        }

    def _is_batch_array(self, values: object, dtype_kinds: str) -> bool:
        """Whether `values` is a `[size]` array whose `dtype.kind` is in `dtype_kinds`."""
        shape = (self.size,)
        return (
            type(values) is np.ndarray
            and values.shape == shape
            and values.dtype.kind in dtype_kinds
        )

    def _convert_per_env(
        self, values: Nest, validate: Callable[[object, str], float], name: str
    ) -> np.ndarray:
        """Converts rewards or flags of an unusual type to an array, calling `validate` on each."""
        if not _is_indexable(values) or len(values) != self.size:
            formatted = spec_validator.format_value(values)
            raise UserError(f"{name} is {formatted}; give one for each of {self.size} environments")
        return np.array(
            [validate(values[i], f"{name} of {env_name}") for i, env_name in enumerate(self._names)]
        )

    def _insert_final_observation(self, observation: ValueNest, info: Info, index: int) -> None:
        """Overwrites row `index` of `observation` with `info["final_obs"]`."""
        final_observation = self._padder.pad(info["final_obs"])
        final_leaves = tree.flatten(self._observation_validator.convert(final_observation))
        for leaf, value in zip(tree.flatten(observation), final_leaves, strict=True):
            leaf[index] = value

    def _reset_masked_envs(
        self, reset_mask: np.ndarray, observation: ValueNest
    ) -> tuple[ValueNest, VectorInfo]:
        """Resets the environments in `reset_mask`, and checks that the others are unchanged."""
        reset_observation, info = self.env.reset(options=paused_envs.ResetMaskOptions(reset_mask))
        reset_observation = self._convert_observations(reset_observation)
        for old_leaf, new_leaf in zip(
            tree.flatten(observation), tree.flatten(reset_observation), strict=True
        ):
            if old_leaf[~reset_mask].tobytes() != new_leaf[~reset_mask].tobytes():
                raise UserError(
                    f"with {self._mode} autoreset, reset(options={{'reset_mask': ...}}) must "
                    "leave the other environments unchanged; use next-step autoreset"
                )
        return reset_observation, info

    def _make_time_step(
        self,
        observation: ValueNest,
        reward: np.ndarray,
        terminated: np.ndarray,
        first_mask: np.ndarray,
        info: VectorInfo,
        reset_info: VectorInfo,
    ) -> TimeStep:
        """Builds the batched time step, with action masks if the environment has them.

        Args:
            observation: The validated observations.
            reward: The rewards. Those in `first_mask` are zeroed in place.
            terminated: The termination flags.
            first_mask: Which environments start an episode.
            info: The info of the step.
            reset_info: The info with the action masks of the environments in `first_mask`.
        """
        step_type = np.full(self.size, MID, np.int32)
        step_type[self._last_mask], step_type[first_mask], reward[first_mask] = LAST, FIRST, 0
        discount = (~(terminated & self._last_mask)).astype(np.float32)
        if self._read_masks:
            masks = [self._all_legal_mask] * self.size  # No action follows a final observation.
            if not self._last_mask.all():
                get_step_mask = self._read_masks(info)
                get_reset_mask = (
                    get_step_mask if reset_info is info else self._read_masks(reset_info)
                )
                for index in np.flatnonzero(~self._last_mask).tolist():
                    masks[index] = step_info.convert_mask(
                        (get_reset_mask if first_mask[index] else get_step_mask)(index),
                        self._all_legal_mask,
                    )
            observation = {
                "observation": observation,
                action_masks.KEY: self._mask_validator.stack(masks, self._names),
            }
        return TimeStep(step_type, reward, discount, observation)

    def _detect_mask(self, info: VectorInfo) -> None:
        """Detects an `action_masks` method or a mask in `info`, and adds the mask to the spec."""
        if not step_info.supports_mask(self.observation_spec, self.action_spec):
            return
        base_env = env_state.get_unwrapped(self.env)
        if hasattr(base_env, "action_masks"):
            self._read_masks = lambda info: functools.partial(
                _get_env_value, base_env.action_masks()
            )
        elif hasattr(base_env, "call") and all(base_env.call("has_wrapper_attr", "action_masks")):
            self._read_masks = lambda info: base_env.call("action_masks").__getitem__
        elif action_masks.KEY in _get_env_info(info, 0, [action_masks.KEY]):
            self._read_masks = lambda info: functools.partial(_get_env_mask, info)
        else:
            return
        self._all_legal_mask = step_info.create_all_legal_mask(
            self._read_masks(info)(0), self.action_spec
        )
        self.observation_spec = step_info.attach_mask_spec(
            self.observation_spec, self._all_legal_mask
        )
        spec = self.observation_spec[action_masks.KEY]
        self._mask_validator = SpecValidator(spec, action_masks.KEY, bounds=True)

    def _add_info_scalars(
        self, info: VectorInfo, active_mask: np.ndarray, prefix: str = ""
    ) -> None:
        """Adds the scalars in `info` to the totals, for the environments in `active_mask`."""
        if not isinstance(info, Mapping):
            for index in np.flatnonzero(active_mask).tolist():
                logged_info = {
                    key: value
                    for key, value in info[index].items()
                    if key not in self._unlogged_keys
                }
                step_info.add_scalars(self._get_totals(index), logged_info, self._last_mask[index])
            return
        for key, values in info.items():
            is_nested = isinstance(values, dict)
            is_loggable = is_nested or self._is_batch_array(values, "biuf")
            if not is_loggable or str(key)[:1] == "_" or f"{prefix}{key}" in self._unlogged_keys:
                continue
            present_mask, path = active_mask & info.get(f"_{key}", True), f"{prefix}{key}"
            if is_nested:
                self._add_info_scalars(values, present_mask, f"{path}/")
                continue
            for name, row_mask in (
                (path, present_mask),
                (f"final/{path}", present_mask & self._last_mask),
            ):
                if self._remaining_episodes is not None:
                    for index in np.flatnonzero(row_mask).tolist():
                        totals = self._get_totals(index)
                        step_info.add_to_total(totals, name, float(values[index]), 1)
                elif value_count := int(np.count_nonzero(row_mask)):
                    step_info.add_to_total(
                        self._totals, name, float(values[row_mask].sum()), value_count
                    )


@functools.cache
def _warn_of_discarded_episodes(env_name: str, mode: AutoresetMode) -> None:
    logging.getLogger(__name__).warning(
        "%s has autoreset_mode=%s and cannot step a subset of its environments, so each full "
        "episode is followed by one that is reset after a single step. If reset() iterates over "
        "scenarios, use AutoresetMode.NEXT_STEP, or a SyncVectorEnv or AsyncVectorEnv.",
        env_name,
        mode,
    )


def _get_env_info(
    info: VectorInfo, index: int, keys: Collection[str] | None = None
) -> Mapping[str, Any]:
    """Returns the info of environment `index`, limited to `keys` if given.

    In a dict info, the boolean array `_key` marks the environments that have `key`.
    """
    if not isinstance(info, Mapping):
        return info[index]
    return {
        key: _get_env_value(info[key], index)
        for key in (info if keys is None else keys)
        if key in info and not (str(key)[:1] == "_" and key[1:] in map(str, info))
        if f"_{key}" not in info or info[f"_{key}"][index]
    }


def _get_env_value(values: Nest, index: int) -> object:
    """Returns entry `index` of a batched array or dict `values`; a scalar is unchanged."""
    if isinstance(values, Mapping):
        return _get_env_info(values, index)
    return values[index] if _is_indexable(values) else values


def _is_indexable(values: object) -> bool:
    return isinstance(values, Sequence) or len(getattr(values, "shape", ())) > 0


def _get_env_mask(info: VectorInfo, index: int) -> ValueNest:
    return step_info.get_mask(_get_env_info(info, index, [action_masks.KEY]))
