"""Wrappers that change the time limit, actions or observations of a PyEnvironment."""

import abc
import collections
import cProfile
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import tree
from numpy.typing import ArrayLike, DTypeLike

from tfa_ppo._core import clipping
from tfa_ppo._core.nests import Layout, Nest, ValueNest
from tfa_ppo._core.spec_checks import SpecNest
from tfa_ppo._env_runtime.env_state import PyEnvironmentLike
from tfa_ppo._env_runtime.spec_validator import SpecValidator
from tfa_ppo.environments.py_environment import PyEnvironment
from tfa_ppo.errors import UserError
from tfa_ppo.specs import array_spec
from tfa_ppo.trajectories.time_step import StepType, TimeStep
from tfa_ppo.typing.types import PyEnv

__all__ = [
    "ActionClipWrapper",
    "ActionDiscretizeWrapper",
    "ActionOffsetWrapper",
    "ActionRepeat",
    "ExtraDisabledActionsWrapper",
    "FixedLength",
    "FlattenActionWrapper",
    "FlattenObservationsWrapper",
    "GoalReplayEnvWrapper",
    "HistoryWrapper",
    "ObservationFilterWrapper",
    "OneHotActionWrapper",
    "PerformanceProfiler",
    "PyEnvironmentBaseWrapper",
    "RunStats",
    "TimeLimit",
]


class PyEnvironmentBaseWrapper(PyEnvironment):
    """Delegates every method and attribute to `env`. Subclasses override what they change."""

    def __init__(self, env: PyEnvironmentLike, handle_auto_reset: bool = False) -> None:
        super().__init__(handle_auto_reset)
        self._env: PyEnv = env  # Subclasses may use any of its attributes.

    def __getattr__(self, name: str) -> Any:
        if name == "_env":  # Unset during copying.
            raise AttributeError(name)
        return getattr(self._env, name)

    @property
    def batched(self) -> bool:
        return getattr(self._env, "batched", False)

    @property
    def batch_size(self) -> int | None:
        return getattr(self._env, "batch_size", None)

    def wrapped_env(self) -> Any:
        """Returns the environment directly inside this wrapper."""
        return self._env

    def observation_spec(self) -> Nest:
        return self._env.observation_spec()

    def action_spec(self) -> Nest:
        return self._env.action_spec()

    def reward_spec(self) -> Nest:
        return self._env.time_step_spec().reward

    def discount_spec(self) -> Nest:
        return self._env.time_step_spec().discount

    def get_info(self) -> Any:
        return self._env.get_info()

    def close(self) -> None:
        self._env.close()

    def render(self, mode: str = "rgb_array") -> Any:
        return self._env.render(mode)

    def seed(self, seed: Any) -> Any:
        return self._env.seed(seed)

    def get_state(self) -> Any:
        return self._env.get_state()

    def set_state(self, state: Nest) -> Any:
        return self._env.set_state(state)

    def _reset(self) -> TimeStep:
        return self._env.reset()

    def _step(self, action: Nest) -> TimeStep:
        return self._env.step(action)


def _require_unbatched(wrapper: PyEnvironmentBaseWrapper) -> None:
    """Raises `UserError` unless `wrapper` is unbatched or has a batch size of 1."""
    if _get_outer_shape(wrapper) not in ((), (1,)):
        raise UserError(f"{type(wrapper).__name__} wraps single environments; batch them after it")


def _get_outer_shape(env: PyEnvironment) -> tuple[int, ...]:
    """Returns `(batch_size,)` if `env` is batched, and otherwise `()`."""
    size = env.batch_size if env.batched else None
    return (int(size),) if isinstance(size, int | np.integer) else ()


def _mark_last(time_step: TimeStep) -> TimeStep:
    """Returns `time_step` with step type LAST and its discount unchanged."""
    last = np.full(np.shape(time_step.step_type), StepType.LAST, np.int32)
    return time_step._replace(step_type=last)


class TimeLimit(PyEnvironmentBaseWrapper):
    """Truncates episodes after `duration` steps.

    The LAST step keeps its discount, so that values bootstrap from it.

    Args:
        env: An unbatched environment.
        duration: The maximum number of steps in an episode.
        handle_auto_reset: Whether a step after a LAST step resets.
    """

    def __init__(
        self, env: PyEnvironmentLike, duration: int, handle_auto_reset: bool = False
    ) -> None:
        super().__init__(env, handle_auto_reset)
        _require_unbatched(self)
        self._duration = duration
        self._elapsed: int | None = None  # None between episodes.

    @property
    def duration(self) -> int:
        """The maximum number of steps in an episode."""
        return self._duration

    def _reset(self) -> TimeStep:
        self._elapsed = 0
        return self._env.reset()

    def _step(self, action: ValueNest) -> TimeStep:
        if self._elapsed is None:
            return self._reset()
        time_step = self._env.step(action)
        self._elapsed += 1
        if self._elapsed >= self._duration:
            time_step = _mark_last(time_step)
        if time_step.step_type == StepType.LAST:
            self._elapsed = None
        return time_step

    def get_state(self) -> dict[str, object]:
        return {"env": self._env.get_state(), "elapsed": self._elapsed}

    def set_state(self, state: Nest) -> None:
        self._env.set_state(state["env"])
        self._elapsed = state["elapsed"]


class FixedLength(PyEnvironmentBaseWrapper):
    """Makes every episode `fix_length` steps long.

    A longer one is truncated. A shorter one repeats its LAST step, with a reward and discount of 0.
    """

    def __init__(
        self, env: PyEnvironmentLike, fix_length: int, handle_auto_reset: bool = False
    ) -> None:
        super().__init__(env, handle_auto_reset)
        _require_unbatched(self)
        self._fix_length = fix_length
        self._elapsed = 0

    @property
    def fix_length(self) -> int:
        """The number of steps in each episode."""
        return self._fix_length

    def _reset(self) -> TimeStep:
        self._elapsed = 0
        return self._env.reset()

    def _step(self, action: ValueNest) -> TimeStep:
        if self._elapsed >= self._fix_length:
            return self._reset()
        self._elapsed += 1
        previous = self.current_time_step()
        if previous.is_last():
            reward, discount = tree.map_structure(np.zeros_like, previous[1:3])
            return previous._replace(reward=reward, discount=discount)
        time_step = self._env.step(action)
        return _mark_last(time_step) if self._elapsed == self._fix_length else time_step

    def get_state(self) -> Nest:
        raise NotImplementedError("FixedLength has no get_state")


class RunStats(PyEnvironmentBaseWrapper):
    """Counts steps, episodes and resets.

    Attributes:
        episodes: The episodes that reached their LAST step.
        resets: The episodes that began.
        episode_steps: The steps of this episode. A FIRST step is not counted.
        total_steps: The steps of all episodes.
    """

    _COUNTS = ("episodes", "resets", "episode_steps", "total_steps")

    def __init__(self, env: PyEnvironmentLike) -> None:
        super().__init__(env)
        _require_unbatched(self)
        self.episodes = self.resets = self.episode_steps = self.total_steps = 0

    def _reset(self) -> TimeStep:
        return self._update_counts(self._env.reset())

    def _step(self, action: ValueNest) -> TimeStep:
        return self._update_counts(self._env.step(action))

    def _update_counts(self, time_step: TimeStep) -> TimeStep:
        """Adds `time_step` to the step, episode and reset counts, and returns it unchanged."""
        if time_step.step_type == StepType.FIRST:
            self.resets += 1
            self.episode_steps = 0
        else:
            self.episode_steps += 1
            self.total_steps += 1
            self.episodes += bool(time_step.step_type == StepType.LAST)
        return time_step

    def get_state(self) -> dict[str, object]:
        return {
            "env": self._env.get_state(),
            **{name: getattr(self, name) for name in self._COUNTS},
        }

    def set_state(self, state: Nest) -> None:
        self._env.set_state(state["env"])
        vars(self).update({name: state[name] for name in self._COUNTS})


class PerformanceProfiler(PyEnvironmentBaseWrapper):
    """Profiles `env`, and calls `process_profile_fn(profile)` every `process_steps` steps."""

    def __init__(
        self,
        env: PyEnvironmentLike,
        process_profile_fn: Callable[[cProfile.Profile], object],
        process_steps: int,
    ) -> None:
        super().__init__(env)
        self._process_profile_fn, self._process_steps = process_profile_fn, process_steps
        self._profile, self._num_steps = cProfile.Profile(), 0

    def _reset(self) -> TimeStep:
        return self._profile.runcall(self._env.reset)

    def _step(self, action: ValueNest) -> TimeStep:
        time_step = self._profile.runcall(self._env.step, action)
        self._num_steps += 1
        if self._num_steps >= self._process_steps:
            self._process_profile_fn(self._profile)
            self._profile, self._num_steps = cProfile.Profile(), 0
        return time_step


class ActionRepeat(PyEnvironmentBaseWrapper):
    """Applies each action `times` times, or until the episode ends, and sums the rewards."""

    def __init__(self, env: PyEnvironmentLike, times: int, handle_auto_reset: bool = False) -> None:
        super().__init__(env, handle_auto_reset)
        _require_unbatched(self)
        if times <= 1:
            raise UserError(f"times must be greater than 1, got {times}")
        self._times = times

    def _step(self, action: ValueNest) -> TimeStep:
        rewards = []
        for _ in range(self._times):
            time_step = self._env.step(action)
            rewards.append(time_step.reward)
            if time_step.step_type != StepType.MID:
                break
        total = tree.map_structure(lambda *values: np.asarray(sum(values), np.float32), *rewards)
        return time_step._replace(reward=total)


class ActionClipWrapper(PyEnvironmentBaseWrapper):
    """Clips actions to the bounds of their spec."""

    def _step(self, action: ValueNest) -> TimeStep:
        return self._env.step(self._clip(action))

    @functools.cached_property
    def _clip(self) -> Callable[[ValueNest], ValueNest]:
        return clipping.make_array_clipper(self._env.action_spec(), integers=True)


class _ActionWrapper(PyEnvironmentBaseWrapper):
    """A wrapper with a different action spec, which converts each action for the inner `env`."""

    _action_spec: Nest

    def __init__(self, env: PyEnvironmentLike, handle_auto_reset: bool = False) -> None:
        super().__init__(env, handle_auto_reset)
        self._inner_layout = Layout(array_spec.as_array_spec(env.action_spec()))

    @abc.abstractmethod
    def _convert_action(self, action: ValueNest) -> Sequence[ArrayLike]:
        """Returns the leaves of the inner environment's action."""

    def action_spec(self) -> Nest:
        return self._action_spec

    def _step(self, action: ValueNest) -> TimeStep:
        pairs = zip(self._convert_action(action), self._inner_layout.leaves, strict=True)
        return self._env.step(
            self._inner_layout.pack([np.asarray(x, spec.dtype) for x, spec in pairs])
        )

    def _require_shape(self, action: ArrayLike, spec: array_spec.ArraySpec) -> np.ndarray:
        """Returns `action` as an array. Raises unless it has the batch shape plus `spec.shape`."""
        shape = (*_get_outer_shape(self), *spec.shape)
        if np.shape(action) != shape:
            raise UserError(f"an action has the incorrect shape {np.shape(action)}, not {shape}")
        return np.asarray(action)


class ActionDiscretizeWrapper(_ActionWrapper):
    """Discretizes each action element into `num_actions` evenly spaced values within its bounds.

    Args:
        env: An environment with one bounded action spec. Actions of shape `[1]` become scalars.
        num_actions: One count, or one per element. Each must be at least 2.
        handle_auto_reset: Whether a step after a LAST step resets.
    """

    def __init__(
        self, env: PyEnvironmentLike, num_actions: ArrayLike, handle_auto_reset: bool = False
    ) -> None:
        super().__init__(env, handle_auto_reset)
        spec, *other_specs = self._inner_layout.leaves
        if other_specs or not array_spec.is_bounded(spec):
            raise UserError(
                f"ActionDiscretizeWrapper needs a single action spec with bounds, "
                f"got {env.action_spec()}"
            )
        counts = np.broadcast_to(num_actions, spec.shape)
        if (counts < 2).any():
            raise UserError(f"num_actions must be at least size 2 everywhere, got {num_actions!r}")
        maximum = counts.flat[0] - 1 if (counts == counts.flat[0]).all() else counts - 1
        shape = () if spec.shape == (1,) else spec.shape
        self._action_spec = array_spec.BoundedArraySpec(shape, np.int32, 0, maximum, spec.name)
        self._grids = [
            np.linspace(low, high, count, dtype=spec.dtype)
            for low, high, count in np.broadcast(spec.minimum, spec.maximum, counts)
        ]

    def _convert_action(self, action: Nest) -> list[np.ndarray]:
        outer_shape = _get_outer_shape(self)
        choices = self._require_shape(action, self._action_spec).reshape(*outer_shape, -1)
        values = [grid[choices[..., index]] for index, grid in enumerate(self._grids)]
        return [np.stack(values, -1).reshape(outer_shape + self._inner_layout.leaves[0].shape)]


class ActionOffsetWrapper(_ActionWrapper):
    """Shifts a discrete action so that its lowest value is 0, as DQN needs."""

    def __init__(self, env: PyEnvironmentLike, handle_auto_reset: bool = False) -> None:
        super().__init__(env, handle_auto_reset)
        spec = env.action_spec()
        if tree.is_nested(spec):
            raise UserError(f"ActionOffsetWrapper needs single-array action specs, got {spec}")
        if not array_spec.is_bounded(spec):
            raise UserError(f"ActionOffsetWrapper needs bounded action specs, got {spec}")
        if not array_spec.is_discrete(spec):
            raise UserError(f"ActionOffsetWrapper needs discrete action specs, got {spec}")
        maximum = spec.maximum - spec.minimum
        self._action_spec = array_spec.BoundedArraySpec(spec.shape, spec.dtype, 0, maximum)

    def _convert_action(self, action: Nest) -> list[np.ndarray]:
        return [action + self._inner_layout.leaves[0].minimum]


class FlattenActionWrapper(_ActionWrapper):
    """Concatenates a nest of scalar and vector actions into one vector.

    `flat_dtype` is its dtype, and is required if the actions differ in dtype.
    """

    def __init__(
        self,
        env: PyEnvironmentLike,
        flat_dtype: DTypeLike | None = None,
        handle_auto_reset: bool = False,
    ) -> None:
        super().__init__(env, handle_auto_reset)
        specs = self._inner_layout.leaves
        if any(len(spec.shape) > 1 for spec in specs):
            raise UserError(f"the actions to flatten must be scalars or vectors, got {specs}")
        if flat_dtype is None and len({spec.dtype for spec in specs}) > 1:
            raise UserError(f"the actions differ in dtype, so flat_dtype is needed: {specs}")
        *self._splits, size = np.cumsum([np.prod(spec.shape, dtype=int) for spec in specs])
        dtype, name = specs[0].dtype if flat_dtype is None else flat_dtype, "FlattenedActionSpec"
        self._action_spec = array_spec.ArraySpec((size,), dtype, name)
        if all(map(array_spec.is_bounded, specs)):
            low = np.hstack([np.broadcast_to(spec.minimum, spec.shape) for spec in specs])
            high = np.hstack([np.broadcast_to(spec.maximum, spec.shape) for spec in specs])
            self._action_spec = array_spec.BoundedArraySpec((size,), dtype, low, high, name)

    def _convert_action(self, action: Nest) -> list[np.ndarray]:
        chunks = np.split(self._require_shape(action, self._action_spec), self._splits, -1)
        pairs = zip(chunks, self._inner_layout.leaves, strict=True)
        return [chunk.reshape(_get_outer_shape(self) + spec.shape) for chunk, spec in pairs]


class OneHotActionWrapper(_ActionWrapper):
    """Takes each integer action as a one-hot vector along a new last axis."""

    def __init__(self, env: PyEnvironmentLike, handle_auto_reset: bool = False) -> None:
        super().__init__(env, handle_auto_reset)
        self._action_spec = self._inner_layout.pack(
            map(make_one_hot_spec, self._inner_layout.leaves)
        )

    def _convert_action(self, action: Nest) -> list[np.ndarray]:
        leaves = []
        specs = self._inner_layout.leaves, self._inner_layout.flatten(self._action_spec)
        for leaf, inner_spec, spec in zip(self._inner_layout.flatten(action), *specs, strict=True):
            leaf = self._require_shape(leaf, spec)
            leaves.append(leaf if spec is inner_spec else inner_spec.minimum + leaf.argmax(-1))
        return leaves


def make_one_hot_spec(spec: array_spec.ArraySpec) -> array_spec.ArraySpec:
    """Returns the one-hot spec of an integer action `spec`, and any other spec unchanged."""
    if not array_spec.is_discrete(spec):
        return spec
    counts = np.unique(spec.maximum - spec.minimum + 1 if array_spec.is_bounded(spec) else [])
    if len(spec.shape) > 1 or len(counts) != 1:
        raise UserError(
            "OneHotActionWrapper needs integer actions with at most one dimension and equally "
            f"many choices in each element, got {spec}"
        )
    shape = (*spec.shape, int(counts[0]))
    return array_spec.BoundedArraySpec(shape, spec.dtype, 0, 1, "one_hot_action_spec")


class _ObservationWrapper(PyEnvironmentBaseWrapper):
    """A wrapper with a different observation spec, which converts each observation."""

    _observation_spec: SpecNest

    @abc.abstractmethod
    def _convert_observation(self, observation: ValueNest) -> ValueNest:
        """Converts an observation of the inner environment."""

    def observation_spec(self) -> Nest:
        return self._observation_spec

    def _reset(self) -> TimeStep:
        time_step = self._env.reset()
        return time_step._replace(observation=self._convert_observation(time_step.observation))

    def _step(self, action: ValueNest) -> TimeStep:
        time_step = self._env.step(action)
        return time_step._replace(observation=self._convert_observation(time_step.observation))


class ObservationFilterWrapper(_ObservationWrapper):
    """Keeps the elements `idx` of an observation that is one array, in that order."""

    def __init__(
        self, env: PyEnvironmentLike, idx: ArrayLike, handle_auto_reset: bool = False
    ) -> None:
        super().__init__(env, handle_auto_reset)
        spec, self._idx = env.observation_spec(), np.array(idx)
        if tree.is_nested(spec) or not spec.shape:
            raise UserError(f"ObservationFilterWrapper needs one array to filter, got {spec}")
        if self._idx.ndim != 1 or not self._idx.size or self._idx.max() >= spec.shape[0]:
            raise UserError(f"idx must list one or more indices below {spec.shape[0]}, got {idx!r}")
        bounds = {
            name: np.broadcast_to(bound, spec.shape)[self._idx]
            for name in ("minimum", "maximum")
            if np.ndim(bound := getattr(spec, name, 0))
        }
        self._observation_spec = spec.replace(shape=(len(self._idx), *spec.shape[1:]), **bounds)

    def _convert_observation(self, observation: Nest) -> ValueNest:
        return np.take(observation, self._idx, axis=len(_get_outer_shape(self)))


class ExtraDisabledActionsWrapper(_ObservationWrapper):
    """Adds `num_extra_actions` illegal values to a scalar action, for testing masks.

    The observation becomes `(observation, mask)`.
    """

    def __init__(self, env: PyEnv, num_extra_actions: int, handle_auto_reset: bool = False) -> None:
        super().__init__(env, handle_auto_reset)
        spec = env.action_spec()
        legal_count = int(spec.maximum - spec.minimum) + 1
        mask = np.repeat(np.array([1, 0], np.int64), [legal_count, num_extra_actions])
        self._mask = np.tile(mask, (env.batch_size, 1)) if self.batched else mask
        self._action_spec = spec.replace(maximum=spec.maximum + num_extra_actions)
        self._observation_spec = env.observation_spec(), array_spec.ArraySpec(mask.shape, np.int64)

    def action_spec(self) -> Nest:
        return self._action_spec

    def _convert_observation(self, observation: ValueNest) -> ValueNest:
        return observation, self._mask.copy()


class GoalReplayEnvWrapper(PyEnvironmentBaseWrapper):
    """The base of wrappers that put a goal, chosen at each reset, into every time step."""

    def __init__(self, env: PyEnvironmentLike, handle_auto_reset: bool = False) -> None:
        super().__init__(env, handle_auto_reset)
        self._goal: Nest = None

    @abc.abstractmethod
    def get_goal_from_trajectory(self, trajectory: TimeStep) -> Nest:
        """Returns the goal of the episode that begins with this time step."""

    @abc.abstractmethod
    def get_trajectory_with_goal(self, trajectory: TimeStep, goal: Nest) -> TimeStep:
        """Returns the time step with the observation and reward that it has under `goal`."""

    def _reset(self) -> TimeStep:
        time_step = self._env.reset()
        self._goal = self.get_goal_from_trajectory(time_step)
        return self.get_trajectory_with_goal(time_step, self._goal)

    def _step(self, action: Nest) -> TimeStep:
        return self.get_trajectory_with_goal(self._env.step(action), self._goal)


class HistoryWrapper(PyEnvironmentBaseWrapper):
    """Stacks the latest `history_length` observations along a new leading axis, oldest first.

    Args:
        env: An unbatched environment.
        history_length: The number of steps to stack.
        include_actions: Whether the observation is `{"observation": ..., "action": ...}`, where
            each action is paired with the observation that followed it.
        tile_first_step_obs: Whether the steps before an episode's start hold its first observation
            instead of zeros. Their actions are always zeros.
        handle_auto_reset: Whether a step after a LAST step resets.
    """

    def __init__(
        self,
        env: PyEnvironmentLike,
        history_length: int = 3,
        include_actions: bool = False,
        tile_first_step_obs: bool = False,
        handle_auto_reset: bool = False,
    ) -> None:
        super().__init__(env, handle_auto_reset)
        if self.batched or history_length < 1:
            raise UserError("HistoryWrapper needs an unbatched environment and history_length >= 1")
        self._length = history_length
        self._include_actions, self._tile = include_actions, tile_first_step_obs
        self._item_spec = array_spec.as_array_spec(
            self._make_history_item(env.observation_spec(), env.action_spec())
        )
        self._layout = Layout(self._item_spec)
        self._copy = SpecValidator(self._item_spec).convert
        self._history: collections.deque[Any] = collections.deque(maxlen=history_length)
        self._ended = False

    def _make_history_item(self, observation: Nest, action: Nest) -> Nest:
        """Returns `observation`, or with `include_actions` a dict of it and `action`."""
        if self._include_actions:
            return {"observation": observation, "action": action}
        return observation

    def observation_spec(self) -> Nest:
        return array_spec.add_outer_dims_nest(self._item_spec, (self._length,))

    def _reset(self) -> TimeStep:
        time_step = self._env.reset()
        observation, action = tree.map_structure(
            lambda spec: np.zeros(spec.shape, spec.dtype),
            array_spec.as_array_spec((self._env.observation_spec(), self._env.action_spec())),
        )
        padding = self._make_history_item(
            time_step.observation if self._tile else observation, action
        )
        self._history.extend([self._copy(padding)] * self._length)
        return self._append_to_history(time_step, action)

    def _step(self, action: ValueNest) -> TimeStep:
        return (
            self._reset()
            if self._ended
            else self._append_to_history(self._env.step(action), action)
        )

    def _append_to_history(self, time_step: TimeStep, action: ValueNest) -> TimeStep:
        """Records the step, and returns `time_step` with the stacked history as its observation."""
        self._history.append(self._copy(self._make_history_item(time_step.observation, action)))
        self._ended = bool(time_step.step_type == StepType.LAST)
        return time_step._replace(observation=self._layout.stack(self._history))

    def get_state(self) -> dict[str, object]:
        history = [list(self._layout.flatten(item)) for item in self._history]
        return {"env": self._env.get_state(), "history": history, "ended": self._ended}

    def set_state(self, state: Nest) -> None:
        self._env.set_state(state["env"])
        self._history.extend(map(self._layout.pack, state["history"]))
        self._ended = state["ended"]


class FlattenObservationsWrapper(_ObservationWrapper):
    """Concatenates the fields of an observation, which must share a dtype, into one vector.

    Dict fields are taken in sorted order. `observations_allowlist` keeps only those keys.
    """

    def __init__(
        self,
        env: PyEnvironmentLike,
        observations_allowlist: Sequence[str] | None = None,
        handle_auto_reset: bool = False,
    ) -> None:
        super().__init__(env, handle_auto_reset)
        spec, self._keys = env.observation_spec(), observations_allowlist
        for key in () if self._keys is None else self._keys:
            if not isinstance(spec, Mapping) or key not in spec:
                raise UserError(
                    f"observations_allowlist has {key!r}, which is not an observation key"
                )
        selected_spec = array_spec.as_array_spec(self._select_fields(spec))
        self._layout, self._validator = Layout(selected_spec), SpecValidator(selected_spec)
        leaves = self._layout.leaves
        dtypes = {np.dtype(leaf.dtype).name for leaf in leaves}
        if len(dtypes) != 1:
            raise UserError(f"the fields to flatten must share one dtype, got {sorted(dtypes)}")
        size = sum(int(np.prod(leaf.shape)) for leaf in leaves)
        name = "packed_observations"
        self._observation_spec = array_spec.ArraySpec((size,), leaves[0].dtype, name)

    def _select_fields(self, nest: Nest) -> Nest:
        """Returns the entries of `nest` in `observations_allowlist`, or all if that is None."""
        return nest if self._keys is None else {key: nest[key] for key in self._keys}

    def _convert_observation(self, observation: ValueNest) -> ValueNest:
        outer_shape = _get_outer_shape(self)
        fields = self._validator.convert(self._select_fields(observation), outer_shape)
        return np.concatenate(
            [x.reshape(*outer_shape, -1) for x in self._layout.flatten(fields)], -1
        )
