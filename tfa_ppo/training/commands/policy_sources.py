"""Loads a policy to evaluate, compare or log: a run, a set of seeds, or a scripted policy."""

import dataclasses
import os
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from tfa_ppo._core import importing, messages
from tfa_ppo._core.nests import ValueNest
from tfa_ppo.errors import UserError
from tfa_ppo.training import restore
from tfa_ppo.training.commands import scores
from tfa_ppo.training.config import SETTINGS, PPOConfig, setting_types
from tfa_ppo.training.config.constraints import parse_constraints
from tfa_ppo.training.evaluation.scripted_policies import ScriptedPolicy
from tfa_ppo.training.restore import Run
from tfa_ppo.training.run_directory import metadata as run_metadata
from tfa_ppo.training.runtime import global_random

if TYPE_CHECKING:
    from tfa_ppo.training.evaluation.evaluator import Log

type _RunOrDirectory = Run | str | os.PathLike[str]
# A run or its directory; a directory or list of seeds; a function or `file.py:name`; or "random".
type PolicyLike = _RunOrDirectory | Sequence[_RunOrDirectory] | Callable[..., ValueNest]


def evaluate(
    policy: PolicyLike,
    episodes: int = 100,
    *,
    greedy: bool = True,
    seed: int | None = None,
    video: str | os.PathLike[str] | None = None,
    checkpoint: str | int = "last",
    constraints: Sequence[str] | None = None,
    **settings: object,
) -> dict[str, Any]:
    """Runs `episodes` in new environments, and returns what `tfa-ppo evaluate --json` prints.

    Args:
        policy: A `Run` or its directory, a directory or list of seeds, a scripted policy or its
            `file.py:name`, or "random". A scripted policy maps one observation to an action.
        episodes: The number of episodes.
        greedy: Whether a run takes its most probable actions, instead of sampling.
        seed: Seeds the episodes. The default is a constant.
        video: An `.mp4` or `.gif` file to record the episodes to.
        checkpoint: The checkpoint to load from a directory: "last", "best" or a retained step.
        constraints: Bounds to check, as in `PPOConfig`. The default is those of the run.
        **settings: Environment settings, as in `PPOConfig`. A scripted policy requires `env`.
            For a run, they override the stored settings.
    """
    [policy_source] = load_policy_sources([policy], checkpoint, settings)
    return policy_source.evaluate(
        episodes, greedy=greedy, seed=seed, video=video, constraints=constraints
    )


@dataclasses.dataclass(frozen=True)
class PolicySource:
    """One policy to evaluate.

    Attributes:
        name: The name by which the user specified it.
        config: A scripted policy's environment settings, or the settings of the first run.
        runs: One run per seed; empty for a scripted policy.
        scripted_policy: The scripted policy, if it is one.
        has_seeds: Whether it was specified as a directory or list of seeds.
    """

    name: str
    config: PPOConfig
    runs: Sequence[Run] = ()
    scripted_policy: ScriptedPolicy | None = None
    has_seeds: bool = False

    def evaluate(
        self,
        episodes: int,
        *,
        greedy: bool,
        seed: int | None,
        video: str | os.PathLike[str] | None = None,
        constraints: Sequence[str] | None = None,
    ) -> dict[str, Any]:
        """Validates the arguments and returns the result, aggregated over seeds if `has_seeds`."""
        constraints = resolve_constraints(constraints, [self])
        episodes, seed = validate_evaluation_arguments(episodes, seed, greedy, [self])
        if video and self.has_seeds:
            seed_directory = self.runs[0].root_dir
            raise UserError(
                f"--video records one run. Name one seed, such as --root_dir={seed_directory}."
            )
        if self.scripted_policy:
            return self.run_episodes(
                episodes,
                greedy,
                seed,
                video=os.fspath(video) if video else None,
                constraints=constraints,
            )[0]
        results = [
            scores.evaluate_run(
                run, episodes, greedy=greedy, seed=seed, video=video, constraints=constraints
            )
            for run in self.runs
        ]
        return scores.aggregate_seed_results(results) if self.has_seeds else results[0]

    def run_episodes(
        self,
        episodes: int,
        greedy: bool,
        seed: int,
        *,
        video: str | None = None,
        log: "Log | None" = None,
        paired: bool = False,
        constraints: Sequence[str] | None = None,
    ) -> list[dict[str, Any]]:
        """Returns one result for the scripted policy or per run, without self-play snapshots."""
        from tfa_ppo.training.evaluation import evaluator  # It imports TensorFlow.

        evaluation_kwargs: dict[str, Any] = {"episodes": episodes, "seed": seed, "video": video}
        evaluation_kwargs |= {"log": log, "paired": paired, "constraints": constraints}
        if self.scripted_policy:
            restore.require_environment(self.config)
            with global_random.use_seed(seed):
                result = evaluator.evaluate_scripted_policy(
                    self.config, self.scripted_policy, **evaluation_kwargs
                )
            return [{**result, "rule": self.scripted_policy.name}]
        results = []
        for run in self.runs:
            restore.require_environment(run.config)
            with global_random.use_seed(seed):
                result = evaluator.evaluate(
                    run.config, run.description, run.agents, greedy=greedy, **evaluation_kwargs
                )
            results.append(scores.label_result(result, run, greedy))
        return results

    def with_settings(self, settings: Mapping[str, Any]) -> "PolicySource":
        """Returns a copy in which `settings` override `config` and the config of each run."""
        runs = [_override_settings(run, settings) for run in self.runs]
        config = dataclasses.replace(self.config, **settings)
        return dataclasses.replace(self, config=config, runs=runs)


def load_policy_sources(
    policies: Sequence[PolicyLike], checkpoint: str | int, settings: Mapping[str, Any]
) -> list[PolicySource]:
    """Loads `policies`. Scripted policies use the environment of the first run, if there is one."""
    for name in settings:
        if name not in scores.ENVIRONMENT_SETTINGS:
            hint = messages.format_suggestion(name, scores.ENVIRONMENT_SETTINGS)
            raise UserError(f"{name} is not a setting of the environment; leave it out.{hint}")
    loaded = [
        _load_scripted_policy(policy) or _load_runs(policy, checkpoint, settings)
        for policy in policies
    ]
    trained_sources = [source for source in loaded if isinstance(source, PolicySource)]
    if trained_sources:
        # Frame stacking is the run's preprocessing, not part of the task.
        config = dataclasses.replace(trained_sources[0].config, **{"frame_stack": 1, **settings})
    elif checkpoint != "last":
        raise UserError(f"checkpoint={checkpoint} requires a run, but every policy is scripted.")
    elif not settings.get("env"):
        raise UserError("A scripted policy requires env, such as --env=CartPole-v1.")
    else:
        config = PPOConfig(**settings)
    return [
        PolicySource(source.name, config, scripted_policy=source)
        if isinstance(source, ScriptedPolicy)
        else source
        for source in loaded
    ]


def resolve_constraints(
    constraints: Sequence[str] | None, sources: Sequence[PolicySource]
) -> tuple[str, ...]:
    """Validates `constraints`. For None, returns those of the first source that has any."""
    if constraints is None:
        return next(filter(None, (source.config.constraints for source in sources)), ())
    return tuple(map(str, parse_constraints(constraints)))


def validate_evaluation_arguments(
    episodes: int, seed: int | None, greedy: bool, sources: Sequence[PolicySource]
) -> tuple[int, int]:
    """Validates the arguments of an evaluation, and returns `(episodes, seed)`."""
    if not greedy and not any(source.runs for source in sources):
        raise UserError("--nogreedy requires a run; it has no effect on a scripted policy.")
    seed = restore.EVALUATION_SEED if seed is None else seed
    return (
        setting_types.convert_argument("episodes", episodes, setting_types.integer(1)),
        setting_types.convert_argument("seed", seed, SETTINGS["seed"]["convert"]),
    )


def _load_scripted_policy(policy: PolicyLike) -> ScriptedPolicy | None:
    """Resolves a callable, "random" or an import name; returns None if `policy` may be a run."""
    if not isinstance(policy, str):
        name = getattr(policy, "__name__", type(policy).__name__)
        return ScriptedPolicy(name, policy) if callable(policy) else None
    if policy == "random":
        return ScriptedPolicy(policy, None)
    if policy.endswith(".py"):
        raise UserError(f"{policy} lacks the function name; write {policy}:NAME.")
    if ":" not in policy or os.path.isdir(os.path.expanduser(policy)):
        return None
    function = importing.load_object(policy)
    if not callable(function):
        type_name = type(function).__name__
        raise UserError(
            f"{policy} is a {type_name}; a scripted policy is a function of the observation."
        )
    return ScriptedPolicy(policy, function)


def _load_runs(policy: Any, checkpoint: str | int, settings: Mapping[str, object]) -> PolicySource:
    """Loads a run, or a list or directory of seeds, at `checkpoint` with `settings` overriding."""
    for name in scores.SCRIPTED_POLICY_SETTINGS:
        if name in settings:
            raise UserError(
                f"{name} applies only to scripted policies; a run uses its stored value."
            )

    def load_one_run(source: object) -> Run:
        if isinstance(source, str | os.PathLike):
            # An evaluation sizes the policy by its environment, and `load_run` by the limits.
            others = {k: v for k, v in settings.items() if k not in scores.ENTITY_LIMITS}
            limits = {k: v for k, v in settings.items() if k not in others}
            return _override_settings(restore.load_run(source, checkpoint, **others), limits)
        if not isinstance(source, Run):
            raise UserError(
                f"Cannot evaluate a {type(source).__name__}; pass a run, its directory, a list of "
                "seeds, a function from observation to action, or 'random'."
            )
        if checkpoint != "last":
            raise UserError(
                f"checkpoint={checkpoint} requires a directory; pass the run's root_dir."
            )
        return _override_settings(source, settings)

    seeds: Sequence[object] = policy if isinstance(policy, list | tuple) else []
    if is_path := isinstance(policy, str | os.PathLike):
        seeds = run_metadata.list_seed_directories(Path(policy).expanduser())
    runs = [load_one_run(source) for source in seeds or [policy]]
    directory = runs[0].root_dir and (runs[0].root_dir.parent if seeds else runs[0].root_dir)
    name = os.fspath(policy) if is_path else str(directory or "run")
    return PolicySource(name, runs[0].config, runs, has_seeds=bool(seeds))


def _override_settings(run: Run, settings: Mapping[str, Any]) -> Run:
    if not settings:
        return run
    return dataclasses.replace(run, config=dataclasses.replace(run.config, **settings))
