"""Runs a search: the trials, then the best trials and the defaults on new seeds."""

import dataclasses
import functools
import json
import math
import statistics
import tempfile
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import tree
from optuna.trial import FrozenTrial, TrialState

from tfa_ppo._storage import storage_errors
from tfa_ppo._storage.migrations import settings as settings_migrations
from tfa_ppo.errors import TrainingError, UserError
from tfa_ppo.specs import _serialization
from tfa_ppo.training import ranking
from tfa_ppo.training.config import PPOConfig, fingerprints, stored_text
from tfa_ppo.training.config.constraints import parse_constraints
from tfa_ppo.training.config.run_options import RunOptions
from tfa_ppo.training.multi_run import scheduler
from tfa_ppo.training.multi_run.scheduler import Job, JobScheduler
from tfa_ppo.training.reporting import progress
from tfa_ppo.training.restore import Run
from tfa_ppo.training.tuning import result
from tfa_ppo.training.tuning import space as spaces
from tfa_ppo.training.tuning import study as studies
from tfa_ppo.training.tuning.directory import TuningDirectory

_EVALUATIONS_PER_TRIAL = 5  # Unless `eval_every` is set.
# These may differ between the commands and the machines of one search.
_MACHINE_SETTINGS = (
    *("root_dir", "threads", "jit_compile", "env_workers", "env_timeout", "worker_timeout"),
    *("checkpoint_every", "keep_checkpoints", "resume_replay"),
)


class Plan(NamedTuple):
    """The validated arguments of `tune`. If `space` is None, the default excludes `fixed`."""

    trials: int
    space: spaces.Space | None
    fixed: frozenset[str]
    confirm_top: int
    confirm_seeds: int
    prune: bool
    storage: str | None
    study: str


class _Evaluation(NamedTuple):
    """What the search keeps of a run's evaluation."""

    score: ranking.Score
    returns: list[float]
    means: dict[str, float]  # Of the constrained metrics.


class Search:
    """A stateless search: after a crash, it resumes from the study and the run directories."""

    def __init__(
        self, config: PPOConfig, plan: Plan, directory: TuningDirectory, pool: JobScheduler
    ) -> None:
        self._config, self._plan, self._directory, self._pool = config, plan, directory, pool
        self._flags = {k: v for k, v in config.to_flags().items() if k not in _MACHINE_SETTINGS}
        self._fingerprints = fingerprints.compute_fingerprints(config)

    def run(self) -> result.Tuning:
        """Runs the search. A stop signal raises after the running trials are saved."""
        self._open_study()
        self._run_jobs(self._generate_trial_jobs())
        trials = [studies.convert_to_row(trial) for trial in self._study.trials()]
        is_last = all(trial["state"] != "running" for trial in trials)
        if is_last and all(trial["state"] != "complete" for trial in trials):
            raise TrainingError(f"No trial came to an end. The first failed: {trials[0]['error']}")
        finalists = self._select_finalists(trials)
        if is_last and len(finalists) > 1:
            self._confirm_finalists(finalists)
        ranked = result.rank_finalists(finalists)
        changes = {} if ranked[0]["name"] == result.DEFAULTS_NAME else ranked[0]["settings"]
        best = self._apply_stored({**changes, "root_dir": None})
        if is_last:
            self._directory.write_best(best)
        return result.Tuning(best, ranked, trials, self._study.optuna_study)

    def _open_study(self) -> None:
        """Opens or creates the study, adopts its stored options, and validates the config."""
        plan, directory, terms = self._plan, self._directory, None
        if plan.storage:
            storage = studies.open_shared_storage(plan.storage)
        elif directory.journal.exists():
            storage = studies.open_local_journal(directory.journal)
        else:  # Nothing is written until the settings have passed a test run.
            terms = self._create_terms()
            directory.initialize()
            storage = studies.open_local_journal(directory.journal)
        self._study = study = studies.Study(storage, plan.study, directory.id)
        stored = study.read_terms()
        owned_numbers = (
            {trial.number for trial in study.trials() if study.owns_trial(trial)}
            if stored
            else set()
        )
        if directory.list_trial_numbers() - owned_numbers:
            raise UserError(
                f"The trials in {directory.path} belong to another study. Give the --storage and "
                "--study that it began with, or choose another --root_dir."
            )
        if stored is None:
            study.create(terms or self._create_terms())
            stored = study.read_terms()
        assert stored is not None
        self._terms = stored
        self._config = dataclasses.replace(
            self._config, _options=RunOptions.from_json(stored.options)
        )
        if self._config.critic_warmup_steps is None:  # As in a resumed run, it may be omitted.
            inherited = {"critic_warmup_steps": stored.flags.get("critic_warmup_steps", "")}
            self._config = spaces.apply_settings(self._config, inherited)
            self._flags |= inherited
        self._check_config_compatibility()
        directory.initialize()
        self._pool.log_message(f"Searching {', '.join(stored.space)}.")

    def _create_terms(self) -> studies.StudyConfig:
        """Returns a new study's configuration: its flags, its space and the defaults in that space.

        It trains for one iteration, since the defaults depend on the environment's spaces.
        """
        self._pool.log_message("Trying the settings for one iteration.")
        results: list[tuple[dict[str, str], bool]] = []
        with (
            tempfile.TemporaryDirectory() as temporary_directory
        ):  # A callback may need a directory.
            epochs = 1 if self._config.pretrain_from else self._config.pretrain_epochs
            config = self._create_process_config(
                self._config, root_dir=temporary_directory, pretrain_epochs=epochs
            )
            job = Job(
                "check",
                config,
                _get_resolved_defaults,
                results.append,
                _raise_error,
                lambda _: False,
                "nothing",
            )
            self._run_jobs(iter([job]))
        flags, continuous = results[0]
        space = self._plan.space
        space = space or spaces.create_default_space(
            PPOConfig.from_dict(flags), continuous, self._plan.fixed
        )
        defaults, options = {name: flags[name] for name in space}, self._config._options.to_json()
        return studies.StudyConfig(self._flags, space, defaults, self._fingerprints, options)

    def _check_config_compatibility(self) -> None:
        """Raises a `UserError` if the flags, objects or space differ from those of the study."""
        stored = self._terms.flags
        conflicts = [
            f"--{name}={text or 'none'} (the search has {stored[name] or 'none'})"
            for name, text in self._flags.items()
            if text != stored.get(name, text)
        ]
        differences = fingerprints.find_differences(self._terms.fingerprints, self._fingerprints)
        conflicts += [f"{name} is {new} (the search has {old})" for name, old, new in differences]
        space, searched = self._plan.space, self._terms.space
        if space not in (None, searched) or (not space and self._plan.fixed & searched.keys()):
            conflicts.append(f"the space (the search has {json.dumps(searched)})")
        if conflicts:
            location = "the shared study" if self._plan.storage else self._directory.path
            raise UserError(
                f"These flags contradict the search in {location}: {'; '.join(conflicts)}. Use its "
                f"values, or another {'--study' if self._plan.storage else '--root_dir'}."
            )

    def _generate_trial_jobs(self) -> Iterator[Job]:
        """Yields jobs for this directory's unfinished trials, then for new trials."""
        study = self._study
        for trial in study.trials():
            if trial.state == TrialState.RUNNING and study.owns_trial(trial):
                yield self._create_trial_job(trial)
        while len(study.trials()) < self._plan.trials:
            if (new := study.start_trial(self._terms, self._config.seed)) is None:
                self._pool.log_message("Every choice in the space has had its trial.")
                return
            yield self._create_trial_job(new)

    def _create_trial_job(self, trial: FrozenTrial) -> Job:
        """Returns the job that trains `trial` with periodic evaluation, and stores its outcome."""
        total = self._config.total_steps
        period = self._config.eval_every or max(1, total // _EVALUATIONS_PER_TRIAL)
        config = self._apply_stored(trial.user_attrs["settings"])
        return Job(
            f"trial {trial.number}",
            self._create_process_config(
                config,
                root_dir=self._directory.get_trial_directory(trial.number),
                eval_every=period,
            ),
            compute_result=_compute_trial_score,
            on_result=functools.partial(self._finish_trial, trial),
            on_error=functools.partial(self._fail_trial, trial),
            should_continue=self._study.create_pruning_callback(
                trial, period, total, self._plan.prune
            ),
            verbosity="progress",
        )

    def _finish_trial(self, trial: FrozenTrial, score: ranking.Score | None) -> None:
        """Stores and reports `trial` as complete with `score`, or as pruned if `score` is None."""
        self._study.finish(trial, score)
        settings = trial.user_attrs["settings"].items()
        flags = " ".join(f"--{name}={text or 'none'}" for name, text in settings) or "the defaults"
        outcome = "was pruned" if score is None else _describe_score(score)
        self._pool.report_outcome(f"trial {trial.number}", f"{outcome} with {flags}")

    def _fail_trial(self, trial: FrozenTrial, error: Exception) -> None:
        """Stores and reports `trial` as failed; a storage `error` stops the search instead."""
        _raise_if_storage_error(f"Trial {trial.number}", error)
        self._study.fail(trial, scheduler.format_failure(error))
        self._pool.report_outcome(
            f"trial {trial.number}", f"failed: {scheduler.format_failure(error)}"
        )

    def _select_finalists(self, trials: list[dict[str, Any]]) -> list[dict[str, Any]]:
        """Returns the defaults, followed by the best of the other `trials`."""
        complete = sorted(
            (trial for trial in trials if trial["state"] == "complete"),
            key=lambda trial: ranking.Score(trial["return"], trial["violation"]),
            reverse=True,
        )
        default_trial: dict[str, Any] = next((t for t in complete if not t["settings"]), {})
        entries = [(result.DEFAULTS_NAME, self._terms.defaults, default_trial)]
        entries += [
            (f"trial_{trial['number']}", trial["settings"], trial)
            for trial in complete
            if trial["settings"]
        ]
        return [
            {
                "name": name,
                "settings": settings,
                "trial_return": trial.get("return"),
                "trial_violation": trial.get("violation"),
                "returns": [],
                "violation": None,
                "constrained_means": {},
            }
            for name, settings, trial in entries[: 1 + self._plan.confirm_top]
        ]

    def _confirm_finalists(self, finalists: list[dict[str, Any]]) -> None:
        """Trains `finalists` on the confirmation seeds that they lack, and updates them in place.

        Only a finalist that succeeds on all seeds gets `returns`, `violation` and
        `constrained_means`.
        """
        first_seed, study = self._config.seed + 1, self._study
        seeds = [seed % 2**31 for seed in range(first_seed, first_seed + self._plan.confirm_seeds)]
        jobs = [
            self._create_confirmation_job(finalist, seed)
            for seed in seeds
            for finalist in finalists
            if study.get_confirmation_returns(finalist["name"], seed) is None
        ]
        if jobs:
            names = ", ".join(finalist["name"] for finalist in finalists)
            self._pool.log_message(f"Confirming {names} on fresh seeds.")
            self._run_jobs(iter(jobs))
        constraints = parse_constraints(self._config.constraints)
        for finalist in finalists:
            returns = [study.get_confirmation_returns(finalist["name"], seed) for seed in seeds]
            if not returns or None in returns:
                continue
            seed_means = [study.get_confirmation_means(finalist["name"], seed) for seed in seeds]
            means = {key: statistics.fmean(m[key] for m in seed_means) for key in seed_means[0]}
            violation = ranking.compute_total_violation(constraints, means)
            finalist |= {"returns": returns, "violation": violation, "constrained_means": means}
        if seeds and not any(finalist["returns"] for finalist in finalists):
            raise TrainingError("Every finalist failed on a fresh seed. The same command retries.")

    def _create_confirmation_job(self, finalist: Mapping[str, Any], seed: int) -> Job:
        """Returns the job that retrains `finalist` with `seed`, and stores its evaluation."""
        name = finalist["name"]
        label = f"{name} seed {seed}"
        config = self._apply_stored({} if name == result.DEFAULTS_NAME else finalist["settings"])

        def on_result(evaluation: _Evaluation) -> None:
            self._study.set_confirmation(name, seed, evaluation.returns, evaluation.means)
            self._pool.report_outcome(label, _describe_score(evaluation.score))

        def on_error(error: Exception) -> None:
            _raise_if_storage_error(f"The confirmation of {label}", error)
            self._pool.report_outcome(
                label, f"failed, so {name} is out: {scheduler.format_failure(error)}"
            )

        config = self._create_process_config(
            config, root_dir=self._directory.get_confirmation_directory(name, seed), seed=seed
        )
        return Job(label, config, _evaluate_run, on_result, on_error, verbosity="progress")

    def _apply_stored(self, settings: Mapping[str, Any]) -> PPOConfig:
        """Returns the base config with `settings` that were read from the study.

        Values are marked as stored text, unless they are choices of this call's space.
        """
        settings = settings_migrations.remove_deleted_flags(settings)  # Trials have no version.
        space = self._plan.space or {}
        stored = {name: text for name, text in settings.items() if text not in space.get(name, ())}
        marked = stored_text.mark_settings(stored, self._directory.path)
        return spaces.apply_settings(self._config, {**settings, **marked})

    def _create_process_config(self, config: PPOConfig, **changes: Any) -> PPOConfig:
        """Returns `config` with `changes`, and with one thread unless `threads` is set."""
        return dataclasses.replace(config, threads=config.threads or 1, **changes)

    def _run_jobs(self, jobs: Iterator[Job]) -> None:
        """Runs `jobs` to completion, then raises if a stop signal was received."""
        self._pool.run(lambda: next(jobs, None))
        self._pool.signals.raise_received()


def _get_resolved_defaults(run: Run) -> tuple[dict[str, str], bool]:
    """Returns the first group's resolved flags, and whether all actions are continuous."""
    groups = list(run.description["groups"].values())
    resolved_settings = {
        k: v for k, v in groups[0]["settings"].items() if getattr(run.config, k) is None
    }
    specs = tree.flatten([_serialization.from_json(group["action_spec"]) for group in groups])
    continuous = all(spec.dtype.kind == "f" for spec in specs)
    return spaces.apply_settings(run.config, resolved_settings).to_flags(), continuous


def _compute_trial_score(run: Run) -> ranking.Score | None:
    """Returns the final policy's evaluation score; None if the trial was pruned."""
    if not run.finished and not run.stop_reason:
        return None
    return ranking.get_logged_score(run.metrics) or _evaluate_run(run).score


def _evaluate_run(run: Run) -> _Evaluation:
    """Evaluates `run` for `eval_episodes`; raises a `TrainingError` for a non-finite return."""
    evaluation = run.evaluate(run.config.eval_episodes)
    returns = [float(value) for value in evaluation["returns"]]
    if not all(map(math.isfinite, returns)):
        raise TrainingError("Its evaluation gave a return that is not finite.")
    constraints = parse_constraints(run.config.constraints)
    means = {constraint.metric: evaluation[constraint.metric] for constraint in constraints}
    return _Evaluation(ranking.get_result_score(evaluation), returns, means)


def _describe_score(score: ranking.Score) -> str:
    suffix = "" if score.is_feasible else f" (infeasible, violation {score.violation:.2g})"
    return f"scored {progress.format_return(score.mean_return)}{suffix}"


def _raise_if_storage_error(job_name: str, error: Exception) -> None:
    """Stops the search and leaves the job unfinished, since its settings did not cause `error`."""
    if storage_errors.is_storage_error(error):
        raise storage_errors.StorageError(
            f"{job_name} is unfinished: {scheduler.format_failure(error)}"
        ) from error


def _raise_error(error: Exception) -> None:
    raise error
