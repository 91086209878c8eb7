"""The Optuna study of a search: its trials, their owners, and the sampling of new trials."""

import contextlib
import dataclasses
import functools
import os
import re
import time
import zlib
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import optuna
from optuna.trial import FrozenTrial, TrialState

from tfa_ppo._core import messages
from tfa_ppo._storage import migrations
from tfa_ppo._storage.storage_errors import StorageError, is_storage_error
from tfa_ppo.errors import UserError
from tfa_ppo.training import ranking
from tfa_ppo.training.run_directory.metrics_log import MetricsRow
from tfa_ppo.training.tuning import journal, pruning
from tfa_ppo.training.tuning import space as spaces

_TERMS_ATTRIBUTE = "tfa_ppo"
_STARTUP_TRIAL_COUNT = 5  # Latin hypercube samples, which follow trial 0.
_MAX_SAMPLE_ATTEMPTS = 200  # After this many duplicates, the space is exhausted.
_PRUNER_WARMUP_FRACTION = 0.3
_VIOLATION_CONSTRAINT = "violation"  # Optuna's sampler and `best_trial` read constraints.
_HEARTBEAT_SECONDS, _LOST_SECONDS = 60.0, 600.0


@dataclasses.dataclass(frozen=True)
class StudyConfig:
    """The configuration that all processes which add trials to a study must share.

    Attributes:
        flags: The base settings, except the machine-specific ones.
        defaults: The values that the searched settings have in trial 0.
        fingerprints: Identify the Python objects among the settings, which `flags` cannot.
        options: The `RunOptions` of every trial, as JSON.
    """

    flags: dict[str, str]
    space: spaces.Space
    defaults: dict[str, str]
    fingerprints: dict[str, dict[str, str]] = dataclasses.field(default_factory=dict)
    options: dict[str, object] = dataclasses.field(default_factory=dict)


class Study:
    """A study, accessed from the tuning directory whose id is `owner`."""

    def __init__(self, storage: optuna.storages.BaseStorage, name: str, owner: str) -> None:
        self._storage, self._name, self._owner = storage, name, owner

    def read_terms(self) -> StudyConfig | None:
        """Returns the study's stored configuration, or None if the study is new."""
        if self._name not in optuna.get_all_study_names(self._storage):
            return None
        stored = self.optuna_study.user_attrs.get(_TERMS_ATTRIBUTE)
        if stored is None and not self.trials():
            return None
        if stored is None or stored["version"] not in range(1, migrations.STUDY.version + 1):
            raise UserError(
                f"The study {self._name!r} was not made by this version of tfa_ppo; choose another "
                "name with --study."
            )
        stored = migrations.STUDY.migrate(stored, stored["version"])
        return StudyConfig(
            **{field.name: stored[field.name] for field in dataclasses.fields(StudyConfig)}
        )

    def create(self, terms: StudyConfig) -> None:
        """Creates the study and stores `terms` in it, unless another process already has."""
        optuna.create_study(
            storage=self._storage, study_name=self._name, direction="maximize", load_if_exists=True
        )
        if self.read_terms() is None:  # Another machine may have created it first.
            attributes = {"version": migrations.STUDY.version, **dataclasses.asdict(terms)}
            self.optuna_study.set_user_attr(_TERMS_ATTRIBUTE, attributes)

    @functools.cached_property
    def optuna_study(self) -> optuna.Study:
        return optuna.load_study(study_name=self._name, storage=self._storage)

    def trials(self) -> list[FrozenTrial]:
        """Returns the trials, except other owners' running trials whose heartbeat has expired."""
        return [
            trial
            for trial in self.optuna_study.get_trials(deepcopy=False)
            if trial.state.is_finished()
            or self.owns_trial(trial)
            or time.time() - trial.user_attrs.get("alive_at", 0) < _LOST_SECONDS
        ]

    def owns_trial(self, trial: FrozenTrial) -> bool:
        return trial.user_attrs.get("owner") == self._owner

    def start_trial(self, terms: StudyConfig, seed: int) -> FrozenTrial | None:
        """Adds a running trial, in one write. None if there are no settings left to try."""
        previous_trials, distributions = self.trials(), spaces.create_distributions(terms.space)
        settings: dict[str, str] = {}
        parameters = spaces.to_parameters(terms.space, terms.defaults)
        if previous_trials:
            if not (proposal := self._sample_parameters(terms, previous_trials, seed)):
                return None
            parameters, settings = proposal, spaces.to_settings(terms.space, proposal)
        template = optuna.trial.create_trial(
            state=TrialState.RUNNING,
            params=parameters,
            distributions={name: distributions[name] for name in parameters},
            user_attrs={"settings": settings, "owner": self._owner, "alive_at": time.time()},
        )
        return self._storage.get_trial(self._storage.create_new_trial(self._id, template))

    def create_pruning_callback(
        self, trial: FrozenTrial, period: int, total_steps: int, prune: bool
    ) -> "PruningCallback":
        """The callback for the process that trains `trial` and evaluates every `period` steps."""
        pruner: optuna.pruners.BasePruner = optuna.pruners.NopPruner()
        if prune and trial.user_attrs["settings"]:  # The defaults always run to the end.
            pruner = pruning.MedianScorePruner(int(_PRUNER_WARMUP_FRACTION * total_steps))
        study = optuna.load_study(study_name=self._name, storage=self._storage, pruner=pruner)
        running_trial = optuna.Trial(study, self._get_trial_id(trial))
        return PruningCallback(
            running_trial, period, total_steps, max(trial.intermediate_values, default=0)
        )

    def finish(self, trial: FrozenTrial, score: ranking.Score | None) -> None:
        """Marks `trial` as complete with `score`, or as pruned if `score` is None."""
        running_trial = optuna.Trial(self.optuna_study, self._get_trial_id(trial))
        last_score = score or pruning.get_last_score(
            self._storage.get_trial(self._get_trial_id(trial))
        )
        if last_score and last_score.violation and not running_trial.constraints:
            running_trial.set_constraint(_VIOLATION_CONSTRAINT, last_score.violation)
        state = TrialState.PRUNED if score is None else TrialState.COMPLETE
        self.optuna_study.tell(trial.number, score.mean_return if score else None, state)

    def fail(self, trial: FrozenTrial, reason: str) -> None:
        """Marks `trial` as failed, with `reason` as its `error` attribute."""
        self._storage.set_trial_user_attr(self._get_trial_id(trial), "error", reason)
        self.optuna_study.tell(trial.number, state=TrialState.FAIL)

    def get_confirmation_returns(self, name: str, seed: int) -> list[float] | None:
        """Returns the episode returns of the finalist `name` with `seed`; None if untrained."""
        return self.optuna_study.user_attrs.get(f"confirm/{name}/seed_{seed}")

    def get_confirmation_means(self, name: str, seed: int) -> dict[str, float]:
        """Returns the constrained metrics of the finalist `name` with `seed`."""
        return self.optuna_study.user_attrs.get(f"confirm/{name}/seed_{seed}/means", {})

    def set_confirmation(
        self, name: str, seed: int, returns: list[float], means: dict[str, float]
    ) -> None:
        """Stores a confirmation run. `returns` is written last, since it marks the run as done."""
        if means:
            self.optuna_study.set_user_attr(f"confirm/{name}/seed_{seed}/means", means)
        self.optuna_study.set_user_attr(f"confirm/{name}/seed_{seed}", returns)

    @property
    def _id(self) -> int:
        return self._storage.get_study_id_from_name(self._name)

    def _get_trial_id(self, trial: FrozenTrial) -> int:
        return self._storage.get_trial_id_from_study_id_trial_number(self._id, trial.number)

    def _sample_parameters(
        self, terms: StudyConfig, previous_trials: list[FrozenTrial], seed: int
    ) -> dict[str, object] | None:
        """Samples untried parameters in a copy of the study, so duplicates are not stored."""
        tried_settings = [
            trial.user_attrs.get("settings") or terms.defaults for trial in previous_trials
        ]
        if len(previous_trials) <= _STARTUP_TRIAL_COUNT:
            parameters = spaces.sample_latin_hypercube(terms.space, _STARTUP_TRIAL_COUNT, seed)[
                len(previous_trials) - 1
            ]
            if spaces.to_settings(terms.space, parameters) not in tried_settings:
                return parameters
        # One seed for all would repeat its draws after a restart, and on every machine.
        seed = zlib.crc32(f"{seed} {len(previous_trials)}".encode())
        sampler = optuna.samplers.TPESampler(n_startup_trials=_STARTUP_TRIAL_COUNT, seed=seed)
        study_copy = optuna.create_study(direction="maximize", sampler=sampler)
        study_copy.add_trials(previous_trials)
        for attempt in range(_MAX_SAMPLE_ATTEMPTS):
            parameters = study_copy.ask(spaces.create_distributions(terms.space)).params
            if spaces.to_settings(terms.space, parameters) not in tried_settings:
                return parameters
            if not attempt:
                study_copy.sampler = optuna.samplers.RandomSampler(seed)
        return None


class PruningCallback:
    """A training callback that reports a trial's evaluations, and stops it if it is pruned."""

    def __init__(
        self, trial: optuna.Trial, period: int, total_steps: int, last_reported_step: int
    ) -> None:
        self._trial, self._period, self._total_steps = trial, period, total_steps
        self._last_reported_step, self._last_heartbeat_time = last_reported_step, 0.0

    def __call__(self, metrics: MetricsRow) -> bool:
        with wrap_storage_errors():
            return self._report(metrics)

    def _report(self, metrics: dict[str, Any]) -> bool:
        """Updates the heartbeat and reports a new score; returns False if the trial is pruned."""
        if time.time() - self._last_heartbeat_time >= _HEARTBEAT_SECONDS:
            self._last_heartbeat_time = time.time()
            self._trial.set_user_attr("alive_at", self._last_heartbeat_time)
        # Rollouts differ in length, so trials are compared at the step that they have just passed.
        step = metrics["step"] // self._period * self._period
        score = ranking.get_logged_score(metrics)
        if score is None or step <= self._last_reported_step:
            return True
        self._last_reported_step = step
        pruning.report_score(self._trial, score, step)
        return metrics["step"] >= self._total_steps or not self._trial.should_prune()


def open_shared_storage(location: str) -> optuna.storages.BaseStorage:
    """Opens a database by its URL, or a journal by its path."""
    try:
        if "://" in location:
            return optuna.storages.get_storage(location)
        storage = journal.open_journal(Path(location).expanduser())
        storage.get_all_studies()
        return storage
    except Exception as error:
        reason = messages.format_error_with_type(error.__cause__ or error)
        text = f"Cannot open --storage={location}: {reason}"
        raise UserError(re.sub(r"(://[^:/\s]*:)\S*@", r"\1***@", text)) from None


def open_local_journal(path: Path) -> optuna.storages.BaseStorage:
    """Opens a journal that no other process is using, and removes a stale lock."""
    Path(f"{os.path.realpath(path)}.lock").unlink(missing_ok=True)
    try:
        return journal.open_journal(path)
    except ValueError, LookupError, TypeError:
        raise UserError(f"{path} is damaged. Restore it from a backup.") from None


@contextlib.contextmanager
def wrap_storage_errors() -> Iterator[None]:
    """Converts a failure of the journal or the database into a `StorageError`."""
    try:
        yield
    except Exception as error:
        is_database_error = isinstance(error, optuna.exceptions.StorageInternalError)
        if not is_database_error and not (isinstance(error, OSError) and is_storage_error(error)):
            raise
        reason = messages.format_error_with_type(error.__cause__ or error)
        raise StorageError(
            f"Cannot store the study: {reason}. Put that right, then run the same command to "
            "continue."
        ) from error


@contextlib.contextmanager
def suppress_optuna_log() -> Iterator[None]:
    """Suppresses Optuna's INFO log of each study and trial."""
    verbosity = optuna.logging.get_verbosity()
    optuna.logging.set_verbosity(max(verbosity, optuna.logging.WARNING))
    try:
        yield
    finally:
        optuna.logging.set_verbosity(verbosity)


def convert_to_row(trial: FrozenTrial) -> dict[str, object]:
    """Converts `trial` to an element of `Tuning.trials`."""
    state = "failed" if trial.state == TrialState.FAIL else trial.state.name.lower()
    attributes: Mapping[str, object] = trial.user_attrs
    return {
        "number": trial.number,
        "state": state,
        "return": trial.value,
        "violation": trial.constraints.get(_VIOLATION_CONSTRAINT, 0.0),
        "settings": attributes.get("settings", {}),
        "error": attributes.get("error"),
    }
