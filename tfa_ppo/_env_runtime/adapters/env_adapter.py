"""The base adapter of a single-agent environment: seeding, masks, autoreset and restoring."""

import abc
from collections.abc import Callable, Iterator, Sequence

import numpy as np
import tree

from tfa_ppo._core import action_masks
from tfa_ppo._core.nests import Nest, ValueNest
from tfa_ppo._core.spec_checks import SpecNest
from tfa_ppo._core.step_types import FIRST, LAST
from tfa_ppo._env_runtime import env_state, env_wrappers, gym_spaces, step_info
from tfa_ppo._env_runtime.adapter_options import AdapterOptions
from tfa_ppo._env_runtime.env_state import Env
from tfa_ppo._env_runtime.episode_plan import EpisodePlanMixin
from tfa_ppo._env_runtime.info_recorder import InfoRecorder
from tfa_ppo._env_runtime.spec_validator import SpecValidator
from tfa_ppo._env_runtime.state import episode_restore
from tfa_ppo._env_runtime.state.attribute_snapshots import AttributeTracker
from tfa_ppo._env_runtime.state.episode_restore import AdapterState
from tfa_ppo._env_runtime.step_info import Info
from tfa_ppo.specs.array_spec import ArraySpec, BoundedArraySpec, as_array_spec, is_bounded
from tfa_ppo.trajectories.time_step import TimeStep

# Step type, reward, discount and observation, before a `SpecValidator` converts them.
type RawStep = tuple[int, float, float, ValueNest]
type StepResult = tuple[int, float, float, ValueNest, Info | None]


def derive_seed(*keys: int) -> int:
    """Hashes keys to a 31-bit seed, so that nearby run seeds share no environment seeds."""
    entropy = [len(keys), *(key % 2**64 for key in keys)]
    return int(np.random.SeedSequence(entropy).generate_state(1)[0] >> 1)


def make_time_step_spec(observation_spec: SpecNest) -> TimeStep:
    """Returns a `TimeStep` of array specs, with `observation_spec` and a scalar reward."""
    return TimeStep(
        ArraySpec((), np.int32, "step_type"),
        ArraySpec((), np.float32, "reward"),
        BoundedArraySpec((), np.float32, 0.0, 1.0, "discount"),
        observation_spec,
    )


def stack_steps(
    steps: Sequence[RawStep], stack_observations: Callable[[Sequence[ValueNest]], ValueNest]
) -> TimeStep:
    """Stacks validated steps into one `TimeStep`, using `stack_observations` for that field."""
    step_types, rewards, discounts, observations = zip(*steps)  # noqa: B905 (`strict` is slower)
    return TimeStep(
        np.array(step_types, np.int32),
        np.array(rewards, np.float32),
        np.array(discounts, np.float32),
        stack_observations(observations),
    )


def convert_py_spec(nest: SpecNest, keep_float64: bool = False) -> SpecNest:
    """Converts a PyEnvironment's specs, of either package, to tfa_ppo's with `get_spec_dtype`."""

    def convert_leaf(spec: ArraySpec) -> ArraySpec:
        dtype = gym_spaces.get_spec_dtype(spec.dtype, keep_float64)
        if not is_bounded(spec):
            return ArraySpec(spec.shape, dtype, spec.name)
        low, high = spec.minimum, spec.maximum
        if dtype.kind == "f":
            limit = np.finfo(dtype).max
            low, high = (np.clip(bound.astype(float), -limit, limit) for bound in (low, high))
        return BoundedArraySpec(spec.shape, dtype, low, high, spec.name)

    return tree.map_structure(convert_leaf, as_array_spec(nest))


class EnvAdapter(episode_restore.RestorableAdapter, EpisodePlanMixin):
    """Wraps one single-agent environment for use in a pool.

    Call `start` first: the observation spec depends on whether the `info` of a reset has an action
    mask. The first `reset` then returns the episode that `start` began.

    Args:
        env: The user's environment.
        seed: The seed of its first reset.
        replay: Whether to record actions, so that `restore` can replay the episode.
        options: The remaining settings.
        observation_spec: The spec of an observation, without the action mask.
        action_spec: The spec of an action.
    """

    _step: Callable[[Nest], StepResult]  # Set by each subclass.
    info_recorder: InfoRecorder | None = None

    def __init__(
        self,
        env: Env,
        seed: int,
        replay: bool,
        options: AdapterOptions,
        observation_spec: SpecNest,
        action_spec: SpecNest,
    ) -> None:
        super().__init__(replay)
        self.env = env
        self._seed, self._options = seed, options
        self._step_count = 0  # In this episode.
        self._observation_spec, self._action_spec = observation_spec, action_spec
        self._totals: step_info.ScalarTotals = {}
        self._read_mask: Callable[[Info | None], ValueNest] | None = None

    @abc.abstractmethod
    def _reset(self, seed: int | None) -> tuple[ValueNest, Info]:
        """Resets the environment, and returns its observation and info."""

    def start(self) -> None:
        """Starts the first episode, and detects the action mask, generators and attributes."""
        planned_seed = self._options.planned_seed
        seed = self._seed if planned_seed is None else planned_seed
        self._begin_episode({"seed": seed}, agent_count=1)
        with self._seed_initial_reset(planned_seed):
            observation, info = self._reset(seed)
        SpecValidator(self._observation_spec).convert(observation)
        self._detect_mask(info)
        self._generators = env_state.RandomGenerators(self.env)
        self._make_first_step(observation, info)
        self._attributes = AttributeTracker(self.env)
        self._is_initial_step = True

    def _detect_mask(self, info: Info) -> None:
        """Detects an `action_masks` method or a mask in `info`, and adds the mask to the spec."""
        if not step_info.supports_mask(self._observation_spec, self._action_spec):
            return
        methods = [getattr(layer, "action_masks", None) for layer in env_state.get_layers(self.env)]
        if method := next(filter(callable, methods), None):
            self._read_mask = lambda info: method()
        elif action_masks.KEY in info:
            self._read_mask = step_info.get_mask
        else:
            return
        self._all_legal_mask = step_info.create_all_legal_mask(
            self._read_mask(info), self._action_spec
        )
        self._observation_spec = step_info.attach_mask_spec(
            self._observation_spec, self._all_legal_mask
        )

    def time_step_spec(self) -> TimeStep:
        return make_time_step_spec(self._observation_spec)

    def action_spec(self) -> SpecNest:
        return self._action_spec

    def current(self) -> RawStep:
        """Returns the latest time step."""
        return self._current_step

    def reset(self) -> RawStep:
        """Starts an episode, or returns the one that `start` began if it has the required seed."""
        seed = self._pop_planned_seed()
        if self._is_initial_step and seed in (None, self._options.planned_seed):
            self._restore_initial_random_states()
            self._is_initial_step = False
            return self._current_step
        return self._start_new_episode(seed)

    def restart(self) -> RawStep:
        """Starts an episode from a seed that this run has not used."""
        return self._start_new_episode(derive_seed(self._seed, self._episode_count))

    def step(self, action: ValueNest) -> RawStep:
        """Applies `action`. After a LAST step, it ignores the action and starts a new episode."""
        if self._current_step[0] == LAST:
            return self._start_new_episode(self._pop_planned_seed())
        self._record_action(0, action)
        step_type, reward, discount, observation, info = self._step(action)
        self._step_count += 1
        if step_type == LAST and discount:
            self._check_truncation()
        if info:
            step_info.add_scalars(self._totals, info, step_type == LAST)
        if self.info_recorder is not None:
            self.info_recorder.add(0, info or {})
        if self._read_mask:
            # No action follows a final observation, and many environments have no mask there.
            mask = self._all_legal_mask if step_type == LAST else self._read_mask(info)
            observation = step_info.attach_mask(observation, mask, self._all_legal_mask)
        self._current_step: RawStep = (step_type, reward, discount, observation)
        return self._current_step

    def close(self) -> None:
        self.env.close()

    def _check_truncation(self) -> None:
        """Warns if the environment truncated the episode before `expected_limit` steps."""
        limit = self._options.expected_limit
        if limit and self._step_count < limit and not env_wrappers.has_reached_time_limit(self.env):
            base_env = env_state.get_layers(self.env)[-1]
            env_wrappers.warn_of_shorter_limit(type(base_env).__name__, limit)

    def _start_new_episode(self, seed: int | None) -> RawStep:
        """Resets the environment with `seed`, starts a new action log, and returns FIRST."""
        generators = self._generators.get_state() if self._replay else []
        self._begin_episode({"seed": seed, "generators": generators}, agent_count=1)
        return self._make_first_step(*self._reset(seed))

    def _make_first_step(self, observation: ValueNest, info: Info) -> RawStep:
        """Sets and returns the current step: FIRST, with `observation` and any action mask."""
        if self._read_mask:
            observation = step_info.attach_mask(
                observation, self._read_mask(info), self._all_legal_mask
            )
        self._current_step, self._is_initial_step = (FIRST, 0.0, 1.0, observation), False
        self._step_count = 0
        return self._current_step

    def get_state(self) -> AdapterState:
        totals = {name: list(total) for name, total in self._totals.items()}
        return {**super().get_state(), "totals": totals}

    def restore(self, stored: AdapterState) -> str | None:
        restore_error = super().restore(stored)
        self._totals = {name: list(total) for name, total in stored["totals"].items()}
        return restore_error

    def _get_step_state(self) -> AdapterState:
        step = SpecValidator(self.time_step_spec(), "time_step").stack(
            [TimeStep(*self._current_step)]
        )
        return {"row": tree.flatten(step), "generators": self._generators.get_state()}

    def _set_step_state(self, state: AdapterState) -> None:
        self._generators.set_state(state["generators"])
        leaves = [leaf[0] for leaf in state["row"]]
        self._current_step = tuple(tree.unflatten_as(self.time_step_spec(), leaves))
        self._is_initial_step = False
        self._step_count = self._options.expected_limit or 0  # The count is not stored.

    def _set_env_state(self, state: ValueNest) -> None:
        """Ignores `state` and resets a finished episode; a subclass then applies `state`.

        The environment's `set_state` may require an episode in progress.
        """
        if self._current_step[0] == LAST:
            self._reset(None)

    def _serialize_actions(self, actions: list[list[ValueNest]]) -> AdapterState:
        leaves = episode_restore.stack_actions(self._action_spec, actions[0])
        return {"actions": leaves} if leaves else {}

    def _deserialize_actions(self, state: AdapterState) -> tuple[list[list[ValueNest]], int]:
        actions = episode_restore.split_actions(self._action_spec, state.get("actions", []))
        return [actions], len(actions)

    def _skip_episode(self) -> None:
        self._start_new_episode(None)

    def _replay_reset(self, state: AdapterState) -> None:
        """Restores the generators in `state["origin"]`, and resets with its seed if needed."""
        reset_state = state["origin"]
        if "generators" in reset_state:
            self._generators.set_state(reset_state["generators"])
        # A new environment is already at the start of the first episode. Another reset would
        # advance a generator that the constructor seeded.
        if (
            "generators" in reset_state
            or reset_state != self._reset_state
            or self._current_step[0] != FIRST
        ):
            self._start_new_episode(reset_state["seed"])
            self._reset_state = reset_state
        self._is_initial_step = False

    def _replay_step(self, actions: Sequence[Iterator[ValueNest]]) -> None:
        self.step(next(actions[0]))
