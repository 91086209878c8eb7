"""Random rollouts for `check`, on the same batch classes that training uses."""

import contextlib
import dataclasses
import functools
import pickle
import random
import time
from collections.abc import Callable, Mapping
from typing import Literal, NamedTuple, Protocol

import numpy as np
import tree

from tfa_ppo._core import action_masks, entities, entity_masks, spec_checks
from tfa_ppo._core.nests import Layout, Nest, ValueNest
from tfa_ppo._core.spec_checks import SpecNest
from tfa_ppo._core.step_types import LAST
from tfa_ppo._env_runtime import env_wrappers, spec_validator, step_info
from tfa_ppo._env_runtime.adapter_options import EntityOptions
from tfa_ppo._env_runtime.entity_hints import EntityDetector
from tfa_ppo._env_runtime.step_loop import run_loop
from tfa_ppo.errors import TrainingError, UserError
from tfa_ppo.trajectories.policy_step import PolicyStep
from tfa_ppo.trajectories.time_step import TimeStep

Severity = Literal["error", "warning", "note"]
MaskSplitter = Callable[[Nest], tuple[Nest, Nest]]


@dataclasses.dataclass(frozen=True)
class Finding:
    """An "error" stops training, a "warning" may degrade it, and a "note" only informs."""

    severity: Severity
    message: str

    def __str__(self) -> str:
        return f"{self.severity}: {self.message}"


class AgentTimeStep(NamedTuple):
    """The time step and specs of one agent that has a turn, in each environment of a batch."""

    time_step: TimeStep  # Of `[B, ...]` arrays.
    observation_spec: SpecNest
    action_spec: SpecNest
    # Whether the observation is the zero padding of a terminated agent.
    is_padding: bool = False


type _AgentSteps = Mapping[str, AgentTimeStep]


class StepTiming(NamedTuple):
    seconds: float  # The mean duration of a step.
    shares_generators: bool  # Whether the environment used `random` or `np.random`.
    observation_specs: list[SpecNest]  # Of the agents that had a turn.


class CheckedEnv(Protocol):
    """A single-agent or multi-agent batch that has been reset."""

    def get_time_steps(self) -> dict[str, AgentTimeStep]:
        """Returns the time step of each agent that has a turn.

        Each key is a message prefix: "agent a's ", or "" for a single agent.
        """

    def step(self, actions: Mapping[str, ValueNest]) -> int:
        """Applies one action per key of `get_time_steps`. Returns how many episodes ended."""

    def inspect_wrappers(self) -> list[env_wrappers.WrapperReport]: ...

    def get_state(self) -> Nest: ...

    def set_state(self, state: Nest) -> str | None: ...

    def close(self) -> None: ...


class _Rollout:
    """Runs the step loop on `env` from `start_step`, and measures its steps.

    Attributes:
        step_index: The index of the latest time step, or of the one that `env` is computing.
        episode_count: The number of episodes that ended.
        seconds: The time spent in `env.step`.
    """

    def __init__(self, env: CheckedEnv, start_step: int = 0) -> None:
        self._env = env
        self._first_time_steps: _AgentSteps = env.get_time_steps()
        self.step_index, self.episode_count, self.seconds = start_step, 0, 0.0

    def run(
        self,
        select_actions: Callable[[_AgentSteps], Mapping[str, ValueNest]],
        should_stop: Callable[[int], bool],
        listener: Callable[[_AgentSteps], None] = lambda _: None,
    ) -> None:
        """Steps the environment.

        Args:
            select_actions: Returns an action for each agent that has a turn.
            should_stop: Called before each step with `step_index`.
            listener: Receives the first time steps, and those after each step.
        """
        listener(self._first_time_steps)
        run_loop(
            action_fn=lambda agent_steps, _: PolicyStep(select_actions(agent_steps)),
            step_fn=self._step,
            start=(self._first_time_steps, ()),
            should_stop=should_stop,
            listeners=[lambda _, __, agent_steps: listener(agent_steps)],
            start_step=self.step_index,
        )

    def _step(self, actions: Mapping[str, ValueNest]) -> dict[str, AgentTimeStep]:
        """Applies `actions`, updates the counters, and returns the next time steps."""
        self.step_index += 1
        start_time = time.perf_counter()
        self.episode_count += self._env.step(actions)
        self.seconds += time.perf_counter() - start_time
        return self._env.get_time_steps()


class EnvChecker:
    """Runs legal random actions, then replays them. It keeps the first finding on each topic.

    Args:
        create_env: Returns a new instance with the same seed on each call.
        mask_splitter: Splits an observation into the policy's input and the action mask.
        entity_options: The entity settings. Entity actions select only entities that are present.
    """

    def __init__(
        self,
        create_env: Callable[[], CheckedEnv],
        mask_splitter: MaskSplitter | None,
        entity_options: EntityOptions,
    ) -> None:
        self.findings: dict[str, Finding] = {}
        self._create_env, self._mask_splitter = create_env, mask_splitter
        self._entity_options = entity_options
        self._entity_layouts: dict[str, entities.EntityLayout] = {}  # By agent.
        self._rng = np.random.default_rng(0)
        self._actions: list[dict[str, ValueNest]] = []
        self._time_step_hashes: list[int] = []  # Before each step, and after the last.
        self._middle_state: object = None
        self._has_nonzero_reward = False

    def add_finding(self, severity: Severity, topic: str, message: str) -> None:
        """Records a finding, unless there is already one on `topic`."""
        self.findings.setdefault(topic, Finding(severity, message))

    def check_rollout(self, step_count: int) -> None:
        """Checks the wrappers, and every time step of a random rollout of `step_count` steps."""
        detectors: dict[str, EntityDetector] = {}

        def check_time_steps(agent_steps: _AgentSteps) -> None:
            self._time_step_hashes.append(_hash_time_steps(agent_steps))
            for name, agent_step in agent_steps.items():
                self._check_time_step(name, agent_step, rollout.step_index)
                time_step, observation_spec, action_spec, _ = agent_step
                if name not in detectors:
                    layout = self._resolve_entity_layout(name, agent_step)
                    detectors[name] = EntityDetector(
                        observation_spec, action_spec, self._entity_options, layout
                    )
                detectors[name].add_observations(time_step.observation, time_step.step_type != LAST)
            if rollout.step_index == step_count // 2:
                self._middle_state = env.get_state()

        def sample_and_record(agent_steps: _AgentSteps) -> dict[str, ValueNest]:
            self._actions.append(self._sample_joint_action(agent_steps))
            return self._actions[-1]

        with contextlib.closing(self._create_env()) as env:
            self._check_wrappers(env_wrappers.WrapperReport.merge(env.inspect_wrappers()))
            rollout = _Rollout(env)
            try:
                rollout.run(sample_and_record, lambda step: step >= step_count, check_time_steps)
            except (UserError, TrainingError) as error:
                message = f"{str(error).rstrip('.')}, at step {rollout.step_index}"
                raise TrainingError(message) from error
            finally:  # Without the flags, a random action may have selected an absent entity.
                for detector in detectors.values():
                    if suggestion := detector.format_suggestion():
                        self.add_finding("note", suggestion, suggestion)
                    for warning in detector.describe_misaligned_masks():
                        self.add_finding("warning", warning, warning)
        episode_count, seconds = rollout.episode_count, rollout.seconds
        if not episode_count:
            hint = "if none ever does, set --max_episode_steps"
            self.add_finding(
                "warning", "endless", f"no episode ended in {step_count} steps; {hint}"
            )
        if not self._has_nonzero_reward:
            self.add_finding(
                "warning", "sparse", f"every reward in {step_count} random steps was 0"
            )
        steps_per_second = step_count / max(seconds, 1e-9)
        self.add_finding(
            "note",
            "speed",
            f"{episode_count} episodes in {step_count} steps, {steps_per_second:,.0f} steps/s",
        )

    def time(self, max_steps: int, max_seconds: float) -> StepTiming:
        """Measures the step time over `max_steps` steps or `max_seconds`, whichever ends first."""
        initial_random_state = _get_global_random_state()
        specs: dict[str, SpecNest] = {}

        def sample_and_record(agent_steps: _AgentSteps) -> dict[str, ValueNest]:
            specs.update((name, step.observation_spec) for name, step in agent_steps.items())
            return self._sample_joint_action(agent_steps)

        with contextlib.closing(self._create_env()) as env:
            rollout = _Rollout(env)
            rollout.run(
                sample_and_record, lambda step: step >= max_steps or rollout.seconds >= max_seconds
            )
        return StepTiming(
            rollout.seconds / rollout.step_index,
            _get_global_random_state() != initial_random_state,
            list(specs.values()),
        )

    def check_reproducibility(self) -> None:
        """Replays the first half of the rollout from the seed, and the rest from a saved state."""
        middle = len(self._actions) // 2
        with contextlib.closing(self._create_env()) as env:
            if (step := self._find_divergence(env, 0, middle)) is not None:
                self.add_finding(
                    "warning",
                    "seed",
                    f"the same seed and actions gave another result at step {step}, so runs "
                    "neither repeat nor resume exactly; draw random numbers from a generator that "
                    "the seed sets",
                )
                return
        with contextlib.closing(self._create_env()) as env:
            if restart_message := env.set_state(self._middle_state):
                self.add_finding("warning", "resume", f"a resumed run will say: {restart_message}")
            elif (step := self._find_divergence(env, middle, len(self._actions))) is not None:
                self.add_finding(
                    "warning",
                    "resume",
                    f"{step - middle} steps after a resume it differs from the original run; "
                    "get_state leaves something out, or hidden state outlives an episode",
                )

    def _find_divergence(self, env: CheckedEnv, first_step: int, last_step: int) -> int | None:
        """Replays the recorded actions from `first_step` to `last_step`.

        Returns:
            The first step whose time steps differ from the recorded ones, or None.
        """
        rollout, has_diverged = _Rollout(env, first_step), False

        def compare_time_steps(agent_steps: _AgentSteps) -> None:
            nonlocal has_diverged
            expected_hash = self._time_step_hashes[rollout.step_index]
            has_diverged = _hash_time_steps(agent_steps) != expected_hash

        rollout.run(
            lambda _: self._actions[rollout.step_index],
            lambda step: has_diverged or step >= last_step,
            compare_time_steps,
        )
        return rollout.step_index if has_diverged else None

    def _check_wrappers(self, report: env_wrappers.WrapperReport) -> None:
        """Raises `UserError` for running statistics in `report`; reward wrappers add a note."""
        if report.learn_statistics:
            raise UserError(env_wrappers.format_statistics_error(report.learn_statistics))
        if report.change_rewards:
            self.add_finding(
                "note", "wrappers", env_wrappers.format_reward_warning(report.change_rewards)
            )

    def _check_time_step(self, name: str, agent_step: AgentTimeStep, step: int) -> None:
        """Adds findings for non-finite rewards, and non-finite or out-of-bounds observations."""
        rewards, observation = agent_step.time_step.reward, agent_step.time_step.observation
        self._has_nonzero_reward |= bool(rewards.any())
        for reward in rewards[~np.isfinite(rewards)]:
            self.add_finding(
                "error", "reward", f"{name or 'the '}reward is {reward} at step {step}"
            )
        for path, leaf in tree.flatten_with_path(observation):
            if leaf.dtype.kind == "f" and not np.isfinite(leaf).all():
                field = "/".join(map(str, (f"{name}observation", *path)))
                self.add_finding("error", field, f"{field} holds NaN or infinity at step {step}")
                return
        if "bounds" not in self.findings and not agent_step.is_padding:
            spec, root_path = agent_step.observation_spec, f"{name}observation"
            mismatch = spec_validator.find_spec_mismatch(
                spec, observation, root_path, outer=rewards.shape, bounds=True
            )
            if mismatch:
                self.add_finding("warning", "bounds", f"{mismatch}, at step {step}")

    def _sample_joint_action(self, agent_steps: _AgentSteps) -> dict[str, ValueNest]:
        return {name: self._sample_actions(name, step) for name, step in agent_steps.items()}

    def _resolve_entity_layout(self, name: str, agent_step: AgentTimeStep) -> entities.EntityLayout:
        """Returns the entity fields and actions of the agent with the message prefix `name`."""
        if name not in self._entity_layouts:
            resolve = functools.partial(
                entities.resolve_layout, agent_step.observation_spec, agent_step.action_spec
            )

            def applies_to_agent(fields: list[str], actions: list[str]) -> bool:
                try:
                    resolve(fields, actions)
                except UserError:
                    return not name  # With several agents, it may be another group's setting.
                return True

            options = self._entity_options
            self._entity_layouts[name] = resolve(
                [text for text in options.entity_fields if applies_to_agent([text], [])],
                [text for text in options.entity_actions if applies_to_agent([], [text])],
            )
        return self._entity_layouts[name]

    def _sample_actions(self, name: str, agent_step: AgentTimeStep) -> ValueNest:
        """Samples a legal action for each environment of `agent_step`, of the agent `name`.

        It also adds the findings about the action mask.
        """
        time_step, observation_spec, action_spec, _ = agent_step
        layout, splitter = Layout(action_spec), self._mask_splitter
        if not splitter and action_masks.has_mask(observation_spec):
            splitter = action_masks.split_observation
        is_discrete = not all(spec_checks.is_floating(spec.dtype) for spec in layout.leaves)
        if splitter and is_discrete:
            self.add_finding("note", "mask", "an action mask was found, and training will apply it")
            env_mask = splitter(time_step.observation)[1]
            if message := action_masks.describe_empty_row(env_mask, action_spec, outer_rank=1):
                self.add_finding("warning", "empty mask row", message)
        splitter = entity_masks.mask_absent_entities(
            splitter, self._resolve_entity_layout(name, agent_step), observation_spec, action_spec
        )
        mask = splitter(time_step.observation)[1] if splitter else None
        return layout.stack(
            sample_legal_actions(
                layout, time_step.step_type, mask if is_discrete else None, self._rng
            )
        )


def sample_legal_actions(
    action_layout: Layout, step_types: np.ndarray, mask: ValueNest, rng: np.random.Generator
) -> list[ValueNest]:
    """Samples a legal action for each element of `step_types`.

    Args:
        action_layout: The layout of the action spec.
        step_types: The mask is ignored where the step type is LAST.
        mask: None, or a nest of arrays with the leading dimensions of `step_types`.
        rng: The source of randomness.
    """
    last_mask = np.ravel(step_types) == LAST  # No action follows, so the mask may be all zeros.
    masks: Nest = [None] * len(last_mask)
    if mask is not None:
        outer_rank = np.ndim(step_types)
        leaves = (np.reshape(x, (-1, *np.shape(x)[outer_rank:])) for x in tree.flatten(mask))
        masks = zip(*leaves, strict=True)
    return [
        step_info.sample_legal_action(action_layout.structure, None if is_last else env_mask, rng)
        for env_mask, is_last in zip(masks, last_mask, strict=True)
    ]


def _get_global_random_state() -> bytes:
    """Returns the pickled states of `random` and `np.random`, for comparison."""
    return pickle.dumps((random.getstate(), np.random.get_state()))


def _hash_time_steps(agent_steps: _AgentSteps) -> int:
    leaves = tree.flatten([agent_step.time_step for agent_step in agent_steps.values()])
    return hash((*agent_steps, *(leaf.tobytes() for leaf in leaves)))
