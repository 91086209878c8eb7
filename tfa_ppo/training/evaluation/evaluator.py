"""Evaluates a run's policies, or a scripted policy, in separate environments."""

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Protocol

import numpy as np
import tree

from tfa_ppo._core import entities, entity_masks
from tfa_ppo._core.spec_checks import SpecNest
from tfa_ppo._env_runtime import env_wrappers
from tfa_ppo._env_runtime.adapters.env_adapter import derive_seed
from tfa_ppo._env_runtime.env_types import EnvType
from tfa_ppo._env_runtime.multi_agent.agent_slots import AgentSlot
from tfa_ppo._env_runtime.multi_agent.multi_agent_batch import MultiAgentBatch
from tfa_ppo._env_runtime.pools.pool import Pool
from tfa_ppo._numpy_inference.protocols import Environment, Listener, Policy
from tfa_ppo._rollout import episode_length_monitor
from tfa_ppo._rollout import video as videos
from tfa_ppo._rollout.stop_conditions import check_episode_count, plan_episode_seeds
from tfa_ppo._storage.checkpoint_schema import Snapshot
from tfa_ppo.agents.ppo.ppo_agent import PPOAgent
from tfa_ppo.environments.tf_environment import TFEnvironment
from tfa_ppo.errors import UserError
from tfa_ppo.eval.episodes import evaluate_policy
from tfa_ppo.multi_agent import _groups
from tfa_ppo.multi_agent._actors import PolicyPlayer, RandomPlayer
from tfa_ppo.multi_agent._evaluation import evaluate_groups
from tfa_ppo.multi_agent._opponents import AgentsByGroup
from tfa_ppo.multi_agent._policy_mapping import TurnRecorder
from tfa_ppo.multi_agent._turns import Player
from tfa_ppo.specs import array_spec
from tfa_ppo.training.components import agent_factory, auto_workers, environments
from tfa_ppo.training.components.entity_resizing import PolicySpecs
from tfa_ppo.training.components.resized_agents import EvaluationAgents
from tfa_ppo.training.config import PPOConfig
from tfa_ppo.training.config import groups as group_settings
from tfa_ppo.training.config.constraints import parse_constraints
from tfa_ppo.training.evaluation import metric_statistics
from tfa_ppo.training.evaluation.scripted_policies import (
    PlayerPolicy,
    ScriptedPlayer,
    ScriptedPolicy,
)
from tfa_ppo.typing.types import PyEnv, Splitter

_TYPICAL_EPISODE_STEPS = 500  # An estimate, for `env_workers=auto`.
# A graph environment's random numbers follow its index, so each episode gets an index of its own.
_MAX_GRAPH_BATCH_SIZE = 1024


class Log(Protocol):
    """Receives the steps of the counted episodes."""

    def create_listener(self, env: Environment) -> Listener: ...

    def create_recorder(self, env_batch: MultiAgentBatch) -> TurnRecorder: ...


def evaluate(
    config: PPOConfig,
    description: dict[str, object],
    agents: dict[str, PPOAgent],
    *,
    episodes: int,
    greedy: bool = True,
    seed: int,
    video: str | None = None,
    snapshots: Sequence[Snapshot] = (),
    log: Log | None = None,
    paired: bool = False,
    constraints: Sequence[str] | None = None,
) -> dict[str, object]:
    """Runs episodes in new environments, and returns their summary statistics.

    Args:
        config: The run's settings.
        description: The run's description, with its type and each group's specs.
        agents: The agents, by group.
        greedy: Whether to take the most probable actions, instead of sampling.
        snapshots: The opponents of a self-play run.
        episodes: The number of episodes.
        seed: Seeds the episodes and any sampled actions.
        video: The path of a video to record.
        log: Receives the steps of the counted episodes.
        paired: Whether to report `"paired": False` if the environment cannot repeat its episodes.
        constraints: The constraints to check. None selects those of `config`.
    """
    resized = EvaluationAgents(agents, description)
    agents = resized.agents

    def get_seeded_policy(name: str, purpose: str) -> Any:
        agents[name].sampling_policy.random_stream.reseed(seed, purpose)
        return agents[name].policy if greedy else agents[name].sampling_policy

    def choose_policy(env: PyEnv) -> Policy:
        resized.match_specs("policy", PolicySpecs(env.observation_spec(), env.action_spec()))
        _check_specs_match(agents["policy"], env, evaluation.source.name)
        return get_seeded_policy("policy", "evaluation")

    def choose_player(name: str, env_batch: MultiAgentBatch) -> tuple[Player, Splitter | None]:
        player = PolicyPlayer(
            get_seeded_policy(name, f"evaluation {name}"), env_batch.groups[name].rows
        )
        return player, agents[name].collect_policy.observation_and_action_constraint_splitter

    evaluation = _Evaluation(config, episodes, seed, video, log, paired, constraints)
    with contextlib.closing(evaluation):
        if description["kind"] == "single":
            return evaluation.run_single_agent(choose_policy)
        return evaluation.run_multi_agent(
            resized.assign_groups,
            choose_player,
            snapshots,
            lambda: agent_factory.build_agents_from_description(config, resized.description),
        )


def evaluate_scripted_policy(
    config: PPOConfig,
    scripted_policy: ScriptedPolicy,
    *,
    episodes: int,
    seed: int,
    video: str | None = None,
    log: Log | None = None,
    paired: bool = False,
    constraints: Sequence[str] | None = None,
) -> dict[str, object]:
    """Like `evaluate`, with a scripted policy in place of every agent.

    Args:
        config: The settings of the environment.
        scripted_policy: The scripted policy.
        episodes: The number of episodes.
        seed: Seeds the episodes and any sampled actions.
        video: The path of a video to record.
        log: Receives the steps of the counted episodes.
        paired: Whether to report `"paired": False` if the environment cannot repeat its episodes.
        constraints: The constraints to check. None selects those of `config`.
    """

    def make_player(
        settings: PPOConfig,
        observation_spec: SpecNest,
        action_spec: SpecNest,
        agent_slots: Sequence[AgentSlot] = (),
    ) -> tuple[Player, Splitter | None]:
        splitter = agent_factory.find_splitter(settings, observation_spec)
        layout = entities.resolve_layout(observation_spec, action_spec, (), settings.entity_actions)
        splitter = entity_masks.mask_absent_entities(
            splitter, layout, observation_spec, action_spec
        )
        observation_spec, action_spec = array_spec.as_array_spec((observation_spec, action_spec))
        if scripted_policy.function is not None:
            specs = observation_spec, action_spec
            return ScriptedPlayer(scripted_policy, *specs, splitter, agent_slots), splitter
        player_seed = derive_seed(
            seed, *(agent_slots[0].name if agent_slots else "random").encode()
        )
        return RandomPlayer(action_spec, splitter, player_seed), splitter

    def choose_policy(env: PyEnv) -> Policy:
        return PlayerPolicy(make_player(config, env.observation_spec(), env.action_spec())[0].act)

    def choose_player(name: str, env_batch: MultiAgentBatch) -> tuple[Player, Splitter | None]:
        group = env_batch.groups[name]
        settings = dataclasses.replace(config, **config.group_settings.get(name, {}))
        agent_slots = [env_batch.agent_slots[index] for index in group.agent_indices]
        return make_player(
            settings, group.agent_slot.observation_spec, group.action_spec, agent_slots
        )

    evaluation = _Evaluation(config, episodes, seed, video, log, paired, constraints)
    with contextlib.closing(evaluation):
        if evaluation.env_type.is_multi_agent:
            form_groups = functools.partial(_groups.form_groups, requested_groups=config.groups)
            return evaluation.run_multi_agent(form_groups, choose_player)
        group_settings.reject_multi_agent_settings(config, evaluation.source.name)
        return evaluation.run_single_agent(choose_policy)


class _Evaluation:
    """The environments of one evaluation, for any policy. The arguments are `evaluate`'s."""

    def __init__(
        self,
        config: PPOConfig,
        episodes: int,
        seed: int,
        video: str | None,
        log: Log | None,
        paired: bool,
        constraints: Sequence[str] | None,
    ) -> None:
        check_episode_count(episodes)
        self._constraints = parse_constraints(
            config.constraints if constraints is None else constraints
        )
        config = auto_workers.resolve_env_workers(
            config, episodes * _TYPICAL_EPISODE_STEPS, evaluating=True
        )
        self._config, self._episodes, self._seed = config, episodes, seed
        self._video, self._log, self._paired = video, log, paired
        self._num_envs = 1 if video else min(episodes, config.num_envs)
        self.source = environments.create_evaluation_source(config, seed, render=bool(video))
        self._cleanup = contextlib.ExitStack()
        self._cleanup.callback(self.source.close)
        if config.max_episode_steps:
            self._cleanup.enter_context(episode_length_monitor.expect_time_limit())

    def close(self) -> None:
        self._cleanup.close()

    @property
    def env_type(self) -> EnvType:
        """The type of the environment. Reading it starts any worker processes."""
        _ = self._pool  # With `env_workers`, only they may create an instance to detect it.
        return self.source.kind

    @functools.cached_property
    def _pool(self) -> Pool | None:
        """The worker processes, started on first use; None with a video or no `env_workers`."""
        if self._video:
            return None
        return environments.start_workers(
            self._config, self.source, self._num_envs, self._cleanup, replay=False
        )

    def run_single_agent(self, choose_policy: Callable[[PyEnv], Policy]) -> dict[str, object]:
        """Evaluates the policy that `choose_policy` returns for the batched environment."""
        config, episodes, video = self._config, self._episodes, self._video
        batch_size = self._num_envs
        if self.env_type.is_multi_agent:
            raise UserError(
                f"{self.source.name} is a PettingZoo environment, but the run has one agent."
            )
        if self.env_type is EnvType.GRAPH and not video:
            batch_size, self.source.first_index = min(episodes, _MAX_GRAPH_BATCH_SIZE), 0
        env = environments.open_batch(config, self.source, batch_size, self._pool, replay=False)
        self._cleanup.callback(env.close)
        policy = choose_policy(env)
        wrapper_reports, repeatable = [], episodes <= batch_size
        if not isinstance(env, TFEnvironment):
            wrapper_reports = env.map_envs(env_wrappers.inspect_wrappers)
            repeatable = env.plan_episodes(plan_episode_seeds(episodes, env.batch_size, self._seed))
        annotations = self._get_result_annotations(wrapper_reports, repeatable)
        listener = self._log.create_listener(env) if self._log else None
        with videos.record_video(env, video) if video else contextlib.nullcontext() as on_step:
            result = evaluate_policy(env, policy, episodes, on_step=on_step, on_transition=listener)
        totals = [{}] * episodes if isinstance(env, TFEnvironment) else env.pop_episode_totals()
        info = metric_statistics.summarize_info(totals, [1] * episodes, self._constraints)
        return metric_statistics.add_feasibility(
            result.summary() | info | annotations, self._constraints
        )

    def run_multi_agent(
        self,
        form_groups: Callable[[Sequence[AgentSlot]], Mapping[str, list[int]]],
        choose_player: Callable[[str, MultiAgentBatch], tuple[Player, Splitter | None]],
        snapshots: Sequence[Snapshot] = (),
        build_agents: Callable[[], AgentsByGroup] = dict,
    ) -> dict[str, object]:
        """Evaluates one player for each group in a multi-agent environment.

        Args:
            form_groups: Assigns the agents to groups.
            choose_player: Returns a group's player and its mask splitter.
            snapshots: The opponents of a self-play run.
            build_agents: Builds the agents into which `snapshots` are loaded.
        """
        if self._video:
            raise UserError("video does not work with several agents; leave it out.")
        group_settings.reject_single_agent_settings(self._config)
        if not self.env_type.is_multi_agent:
            name = self.source.name
            raise UserError(
                f"The run has several agents, but {name} is a single-agent environment."
            )
        env_batch = environments.open_multi_agent_batch(
            self._config, self.source, self._num_envs, form_groups, self._pool, replay=False
        )
        self._cleanup.callback(env_batch.close)
        annotations = self._get_result_annotations(
            env_batch.map_envs(env_wrappers.inspect_wrappers), repeatable=True
        )
        selected = {name: choose_player(name, env_batch) for name in env_batch.groups}
        result = evaluate_groups(
            env_batch,
            {name: player for name, (player, _) in selected.items()},
            {name: splitter for name, (_, splitter) in selected.items()},
            episodes=self._episodes,
            seed=self._seed,
            summarize_info=functools.partial(
                metric_statistics.summarize_info, constraints=self._constraints
            ),
            snapshots=snapshots,
            build_agents=build_agents,
            record=self._log.create_recorder(env_batch) if self._log else None,
        )
        return metric_statistics.add_feasibility(result | annotations, self._constraints)

    def _get_result_annotations(
        self, wrapper_reports: list[env_wrappers.WrapperReport], repeatable: bool
    ) -> dict[str, object]:
        """Validates the wrappers, and returns the result keys that qualify the returns."""
        wrappers = environments.validate_wrappers(self._config, wrapper_reports)
        annotations: dict[str, object] = {"reward_wrappers": wrappers} if wrappers else {}
        return annotations | {"paired": False} if self._paired and not repeatable else annotations


def _describe_specs(specs: SpecNest, include_ranges: bool) -> str:
    """Returns the shapes and dtypes of `specs` and, with `include_ranges`, integer bounds."""
    parts = []
    for path, spec in tree.flatten_with_path(array_spec.as_array_spec(specs)):
        tokens = [*map(str, path), str(spec.dtype), str(list(spec.shape))]
        if include_ranges and spec.dtype.kind != "f":
            low, high = (np.broadcast_to(x, spec.shape) for x in (spec.minimum, spec.maximum))
            tokens.append(f"from {low.tolist()} to {high.tolist()}")
        parts.append(" ".join(tokens))
    return ", ".join(parts)


def _check_specs_match(agent: PPOAgent, env: PyEnv, name: str) -> None:
    """Raises a `UserError` unless `env`, called `name`, has the specs of `agent`.

    Bounds may differ from those of training, except those of discrete actions.
    """
    for label, policy_specs, env_specs in (
        ("observations", agent.time_step_spec.observation, env.observation_spec()),
        ("actions", agent.action_spec, env.action_spec()),
    ):
        old, new = (
            _describe_specs(specs, label == "actions") for specs in (policy_specs, env_specs)
        )
        if old != new:
            raise UserError(
                f"The {label} of {name} are {new}, but the policy's are {old}; evaluate in an "
                "environment like the one it was trained in."
            )
