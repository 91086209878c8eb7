"""A trained run, loaded from its directory or returned by `train`."""

import copy
import dataclasses
import logging
import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from tfa_ppo._core.nests import Nest, ValueNest
from tfa_ppo._storage.checkpoint_schema import Checkpoint
from tfa_ppo.errors import UserError
from tfa_ppo.training import saving
from tfa_ppo.training.config import (
    PPOConfig,
    compatibility,
    fingerprints,
    setting_types,
    stored_text,
)
from tfa_ppo.training.run_directory import metadata, metrics_log
from tfa_ppo.training.run_directory.checkpoints import Checkpoints
from tfa_ppo.training.runtime import global_random

if TYPE_CHECKING:
    from matplotlib.figure import Figure

    from tfa_ppo.agents.ppo.ppo_agent import PPOAgent
    from tfa_ppo.training.prediction import Predictor

__all__ = ["Run"]

_NETWORK_SETTINGS = ("agent", "actor_network", "critic_network", "mask_splitter", "group_settings")
_ENVIRONMENT_SETTINGS = ("env", "env_kwargs", "eval_env_kwargs", "wrappers")
SUBCLASS_VARIABLE_PREFIX = (
    "agent/"  # The key prefix of a subclass's variables in its policy's state.
)
# Far from any training seed, so that evaluation does not replay the first training episodes.
EVALUATION_SEED = 1_000_000_007


@dataclasses.dataclass(kw_only=True)
class Run:
    """The policies of a run at one step.

    Attributes:
        config: The run's settings, with every default filled in.
        step: The environment steps that the policies were trained on.
        metrics: The metrics that were logged at that step.
        description: The type of run and each group's specs, as JSON.
        stop_reason: Why a callback or a `stop_` setting ended training at this step, if one did.
        changes: The `step`, `setting`, `old` and `new` text of each change since the run began.
    """

    config: PPOConfig = dataclasses.field(repr=False)
    step: int
    metrics: dict[str, Any]
    description: dict[str, Any] = dataclasses.field(repr=False)
    stop_reason: str | None = None
    changes: list[dict[str, Any]] = dataclasses.field(default_factory=list, repr=False)
    _policy_states: Mapping[str, object] = dataclasses.field(default_factory=dict, repr=False)
    _agents: dict[str, "PPOAgent"] | None = dataclasses.field(default=None, repr=False)
    _snapshots: Sequence[Any] = dataclasses.field(default=(), repr=False)  # Self-play opponents.
    _records: Sequence[dict[str, Any]] = dataclasses.field(default=(), repr=False)
    # The flags that this step's checkpoint was written with, and the checkpoint.
    _checkpoint: tuple[dict[str, str], Checkpoint] | None = dataclasses.field(
        default=None, repr=False, compare=False
    )
    _predictors: dict[str, "Predictor"] = dataclasses.field(
        default_factory=dict, init=False, repr=False, compare=False
    )

    def __getstate__(self) -> dict[str, object]:
        """Replaces the agents, which cannot be pickled, with the states of their policies."""
        if not self._agents:
            return vars(self)
        config, states = replace_objects_with_text(self.config), get_policy_states(self._agents)
        overrides = {"_policy_states": states, "_agents": None, "_predictors": {}}
        return vars(self) | {"config": config} | overrides

    def __copy__(self) -> "Run":
        return dataclasses.replace(self)

    @property
    def root_dir(self) -> Path | None:
        return None if self.config.root_dir is None else Path(self.config.root_dir)

    @property
    def finished(self) -> bool:
        """Whether `step` has reached `total_steps`."""
        return self.step >= self.config.total_steps

    @property
    def agents(self) -> dict[str, "PPOAgent"]:
        """A `PPOAgent` for each group, built on first use and without an environment."""
        if self._agents is None:
            _require_objects(self.config, _NETWORK_SETTINGS)
            from tfa_ppo.training.components import agent_factory

            agents = agent_factory.build_agents_from_description(self.config, self.description)
            assign_policies(self._policy_states, agents, str(self.root_dir))
            self._agents = agents
        return self._agents

    @property
    def policy(self) -> Any:
        """The greedy policy of a run that has one group."""
        if len(self.agents) != 1:
            raise UserError(
                f"This run has several policies ({', '.join(self.agents)}); "
                "use run.agents[group].policy."
            )
        return next(iter(self.agents.values())).policy

    def predict(
        self,
        observation: ValueNest,
        state: Any = None,
        *,
        greedy: bool = True,
        action_mask: ValueNest = None,
        first: ValueNest = False,
        group: str | None = None,
    ) -> tuple[Nest, Any]:
        """Returns `(action, state)` for an observation as the environment gives it, or a batch.

        Args:
            observation: Neither normalized nor stacked, but after the run's `wrappers`. A padded
                entity field may have any number of rows, and `critic_fields` may be omitted.
            state: None at an episode's start; then what the last call returned. It holds the
                memory and the stacked frames, and stays None if the run has neither.
            greedy: Whether to take the most probable action instead of sampling.
            action_mask: The legal actions, if they come from `info` or `action_masks()`.
            first: For a batch: which of the observations start an episode.
            group: With several policies: the name of a group, or of one of its agents.
        """
        name = self._resolve_group(group)
        if name not in self._predictors:
            from tfa_ppo.training.prediction import Predictor

            key = self.description["groups"][name].get("critic_observation_key")
            self._predictors[name] = Predictor(self.agents[name], self.config, key)
            if self.config.wrappers or self.config.atari_preprocessing:
                logging.getLogger(__name__).warning(
                    "predict applies no wrappers; wrap your environment as training did."
                )
        return self._predictors[name].predict(observation, state, greedy, action_mask, first)

    def save(
        self, root_dir: str | os.PathLike[str] | None = None, *, overwrite: bool = False
    ) -> None:
        """Stores and exports the policies as they are now, in the run's directory or a new one.

        `overwrite` lets the new directory replace another run.
        """
        directory = os.fspath(root_dir) if root_dir else self.config.root_dir
        config = dataclasses.replace(self.config, root_dir=directory)
        if config.root_dir is None:
            raise UserError(
                "This run has no root_dir; name a directory, as in run.save('runs/new')."
            )
        if self.root_dir and Path(config.root_dir).resolve() == self.root_dir.resolve():
            saving.save_in_place(config, self.description, self.agents, self.step)
            return
        checkpoint = Checkpoint(
            step=self.step,
            metrics=self.metrics,
            best=None,
            learner={"agents": {}},
            callbacks={},
            stop_reason=None,
        )
        if self._checkpoint and compatibility.can_resume(config, self._checkpoint[0]):
            checkpoint = self._checkpoint[1]
        saving.save_as_new(
            config,
            self.description,
            self.agents,
            checkpoint,
            self.history(),
            self.changes,
            overwrite,
        )

    def evaluate(
        self,
        episodes: int = 100,
        *,
        greedy: bool = True,
        seed: int = EVALUATION_SEED,
        video: str | os.PathLike[str] | None = None,
        constraints: Sequence[str] | None = None,
    ) -> dict[str, Any]:
        """Runs `episodes` in new environments; returns `mean_return`, `ci95` and more.

        The arguments are those of `tfa_ppo.evaluate`.
        """
        if episodes < 1:
            raise UserError(f"Bad value {episodes!r} for episodes: must be at least 1.")
        require_environment(self.config)
        from tfa_ppo.training.evaluation import evaluator

        with global_random.use_seed(seed):
            return evaluator.evaluate(
                self.config,
                self.description,
                self.agents,
                episodes=episodes,
                greedy=greedy,
                seed=seed,
                video=os.fspath(video) if video else None,
                snapshots=self._snapshots,
                constraints=constraints,
            )

    def history(self) -> list[dict[str, Any]]:
        """Returns the metrics of each iteration up to `step`, as in `metrics.jsonl`."""
        records = metrics_log.read(self.root_dir) if self.root_dir else copy.deepcopy(self._records)
        history = [entry for entry in records if entry["step"] <= self.step]
        is_logged = self.root_dir and self.metrics and self.step  # Step 0 has no logged record.
        if is_logged and not (history and _is_same_iteration(history[-1], self.metrics)):
            logging.getLogger(__name__).warning(
                "%s no longer holds this run's metrics; it was overwritten or edited. To keep "
                "several runs, give each its own root_dir, or none.",
                self.root_dir,
            )
        return history

    def plot(
        self,
        metric: str | Sequence[str] = (),
        output: str | os.PathLike[str] | None = None,
        **options: Any,
    ) -> "Figure":
        """Draws `history()`, by default its return. `options` are those of `tfa_ppo.plot`."""
        from tfa_ppo.training.reporting import plotting

        return plotting.plot(self, output, metric=metric, **options)

    def _resolve_group(self, name: str | None) -> str:
        """Returns the group that has, or contains the agent that has, the name `name`."""
        groups = self.description["groups"]
        if name is None and len(groups) == 1:
            return next(iter(groups))
        containing_groups = [
            group
            for group, group_description in groups.items()
            if str(name) in group_description.get("agents", ())
        ]
        if name not in groups and not containing_groups:
            raise UserError(f"group is {name!r}; name an agent or one of {', '.join(groups)}.")
        return str(name) if name in groups else containing_groups[0]


def load_run(
    root_dir: str | os.PathLike[str], checkpoint: str | int = "last", **settings: object
) -> Run:
    """Loads the `"last"` or `"best"` policies of a run, or those of a kept step.

    `settings` replace stored ones. A run that was given Python objects with no importable name,
    such as a lambda for `env`, needs them again here. Loading imports nothing that the run names:
    each name is checked and imported when it is first needed, and one in `settings` is trusted.
    `max_entities` and `max_edges` give the policies, and their exports, that many rows in each
    entity field.
    """
    directory = Path(os.path.expanduser(root_dir))
    if seeds := metadata.list_seed_directories(directory):
        raise UserError(f"{directory} holds several seeds. Name one of them, such as {seeds[0]}.")
    stored = metadata.read(directory)
    settings = {"root_dir": directory, "_options": stored["options"], **settings}
    config = PPOConfig.from_dict(stored["flags"] | settings)
    if checkpoint in ("last", "best"):
        state = Checkpoints(directory).load_newest()
    elif str(checkpoint).isdecimal():
        state = Checkpoints(directory).load(int(checkpoint))
    else:
        raise UserError(f"Bad value {checkpoint!r} for checkpoint: expected last, best or a step.")
    if state is None:
        raise UserError(f"{directory} has no checkpoint yet. Let it train for longer.")
    best = state["best"] if checkpoint == "best" else None
    if checkpoint == "best" and best is None:
        raise UserError(f"{directory} has no best policy: only --eval_every=STEPS keeps one.")
    if best and best["metrics"].get("eval_violation"):
        logging.getLogger(__name__).warning(
            "No evaluated policy of %s is feasible; the best has the least violation.", directory
        )
    policies = {group: entry["policy"] for group, entry in state["learner"]["agents"].items()}
    step = (best or state)["step"]
    is_resumable = state["changes_held"] == len(stored["changes"]) and not best
    if fingerprints.find_differences(
        stored["fingerprints"], fingerprints.compute_fingerprints(config)
    ):
        is_resumable = False
    description = stored["description"]
    if settings.get("max_entities") or settings.get("max_edges"):
        from tfa_ppo.training.components import entity_resizing

        max_entities = config.max_entities if settings.get("max_entities") else None
        description = entity_resizing.resize_description(config, description, max_entities)
    return Run(
        config=config,
        step=step,
        metrics=(best or state)["metrics"],
        description=description,
        stop_reason=None if best else state["stop_reason"],
        changes=[entry for entry in stored["changes"] if entry["step"] <= step],
        _checkpoint=(stored["flags"], state) if is_resumable else None,
        _policy_states=best["policies"] if best else policies,
        _snapshots=() if best else state["learner"].get("snapshots", ()),
    )


def replace_objects_with_text(config: PPOConfig) -> PPOConfig:
    """Replaces Python objects by their flag text. Stored names stay marked as stored."""
    flags = config.to_flags()
    for name, text in flags.items():
        for marked in stored_text.find_marked(getattr(config, name))[:1]:
            flags[name] = stored_text.mark_setting(name, text, marked.directory)
    return PPOConfig.from_dict({**flags, "_options": config._options})


def get_run_policy_states(run: Run) -> dict[str, Any]:
    """Returns the run's weights and observation statistics by group, without building agents."""
    return dict(run._policy_states) if run._agents is None else get_policy_states(run._agents)


def assign_policies(states: Mapping[str, Any], agents: Mapping[str, "PPOAgent"], name: str) -> None:
    """Loads the policy `states` into `agents`, by group. Errors call their source `name`."""
    if set(states) != set(agents):
        raise UserError(f"The run has the groups {sorted(states)}, not {sorted(agents)}.")
    for group, agent in agents.items():
        state = agent.get_state()
        # A subclass's variables carry over where both agents have them.
        stored = {
            k: v
            for k, v in states[group].items()
            if k in state["policy"] or not k.startswith(SUBCLASS_VARIABLE_PREFIX)
        }
        subclass_variables = {
            k: v for k, v in state["policy"].items() if k.startswith(SUBCLASS_VARIABLE_PREFIX)
        }
        try:
            agent.set_state({**state, "policy": subclass_variables | stored})
        except ValueError as error:
            message = f"The policy of {name} does not fit these networks: {error}"
            raise UserError(message) from None


def get_policy_states(agents: Mapping[str, "PPOAgent"]) -> dict[str, Any]:
    """Returns the weights and observation statistics of each group's agent."""
    return {group: agent.get_state()["policy"] for group, agent in agents.items()}


def require_environment(config: PPOConfig) -> None:
    """Raises a `UserError` unless `config` has every value needed to create its environment."""
    if config.env is None:
        raise UserError("env is empty; name an environment, or leave it out to use the run's.")
    _require_objects(config, _ENVIRONMENT_SETTINGS)


def _is_same_iteration(
    first_row: metrics_log.MetricsRow, second_row: metrics_log.MetricsRow
) -> bool:
    """Returns whether two metrics rows agree, except for timings, whose names end in `_s`."""
    return all(
        first_row[name] == second_row[name]
        for name in first_row.keys() & second_row
        if not name.endswith("_s")
    )


def _require_objects(config: PPOConfig, names: tuple[str, ...]) -> None:
    """Raises a `UserError` if a setting in `names` held an object that could not be stored."""
    for name in names:
        if setting_types.OBJECT_PLACEHOLDER in repr(getattr(config, name)):
            raise UserError(
                f"This run's {name} held a Python object that could not be stored. Pass it again: "
                f"tfa_ppo.load_run({config.root_dir!r}, {name}=...)."
            )
