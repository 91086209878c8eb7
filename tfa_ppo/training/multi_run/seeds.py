"""Trains one configuration with several seeds, each in a separate process."""

import contextlib
import dataclasses
import functools
import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, cast

from tfa_ppo._core import memory_limit
from tfa_ppo._storage import output_directories
from tfa_ppo.errors import TrainingError, UserError
from tfa_ppo.training import restore
from tfa_ppo.training.config import PPOConfig, compatibility, setting_types, settings
from tfa_ppo.training.engine import loop
from tfa_ppo.training.multi_run import scheduler
from tfa_ppo.training.reporting import progress
from tfa_ppo.training.restore import Run
from tfa_ppo.training.run_directory import directory as run_directory
from tfa_ppo.training.run_directory import lock
from tfa_ppo.training.run_directory import metadata as run_metadata
from tfa_ppo.training.run_directory.checkpoints import Checkpoints
from tfa_ppo.training.run_directory.directory import OverwriteOptions
from tfa_ppo.training.warm_start import sources

SUMMARY_FILE_NAME = "summary.json"
_RUN_BYTES = 100_000  # A low estimate of one result: its weights, optimizer state and metrics.


def train_seeds(
    config: PPOConfig,
    seeds: Iterable[int],
    *,
    verbose: bool = True,
    overwrite: bool = False,
    allow_changes: bool = False,
) -> list[Run]:
    """Trains `config` with each of `seeds`, concurrently, and returns the runs in that order.

    With a `root_dir`, each is an ordinary run in `seed_N/`. Each process gets its own copy of
    `config.callbacks`. The keywords, and what Ctrl-C does, are as for `train`.
    """
    loop.require_config(config, "train_seeds")
    if not isinstance(seeds, Iterable) or isinstance(seeds, str):
        raise UserError(f"seeds is {seeds!r}; list them, as in [0, 1, 2] or range(3).")
    seed_list = [settings.convert("seed", seed) for seed in _list_seeds(seeds)]
    display = progress.ProgressDisplay() if verbose else None
    training = MultiSeedTrainer(
        config, seed_list, OverwriteOptions(overwrite, allow_changes), display
    )
    runs = training.run(_strip_python_objects)
    training.signals.raise_received()
    flags = training.config.to_flags()
    objects = {
        k: getattr(training.config, k) for k, v in flags.items() if setting_types.is_placeholder(v)
    }
    objects.pop("init_from", None)
    return [dataclasses.replace(r, config=dataclasses.replace(r.config, **objects)) for r in runs]


def _list_seeds(seeds: Iterable[int]) -> list[int]:
    """Returns `seeds` as a list; raises if it is endless or its runs cannot fit in memory."""
    max_count = memory_limit.get_memory_limit() // _RUN_BYTES
    seed_list = list(itertools.islice(seeds, max_count + 1))
    if len(seed_list) > max_count:
        raise UserError(
            f"seeds has more than {max_count:,} items, whose runs cannot fit in this machine's "
            f"{memory_limit.format_bytes(memory_limit.get_memory_limit())} of memory; "
            "pass fewer seeds."
        )
    return seed_list


def _strip_python_objects(run: Run) -> Run:
    """Replaces the Python objects in the run's config with text; the caller has the originals."""
    return dataclasses.replace(run, config=restore.replace_objects_with_text(run.config))


class MultiSeedTrainer:
    """Validates the seeds against the root directory, and trains them.

    Attributes:
        config: The settings that all seeds share.
        signals: Records the stop signal that ended `run` early, if one did.
        is_overwrite_required: Whether `run` had `overwrite`, but ended before any seed began.
    """

    def __init__(
        self,
        config: PPOConfig,
        seeds: Sequence[int],
        overwrite_options: OverwriteOptions,
        display: progress.ProgressDisplay | None,
    ) -> None:
        if not seeds or len(set(seeds)) < len(seeds):
            raise UserError("--seeds needs one or more different seeds, such as --seeds=0,1,2.")
        self._seeds, self._overwrite_options = seeds, overwrite_options
        self._root = Path(config.root_dir) if config.root_dir else None
        config = sources.detach_source(dataclasses.replace(config, threads=config.threads or 1))
        self.config = self._reconcile_with_directory(self._root, config) if self._root else config
        parallel_count = scheduler.choose_parallel_count(config, len(seeds))
        self._pool = scheduler.JobScheduler(parallel_count, display)
        self.signals = self._pool.signals
        self.is_overwrite_required = False
        self._results: dict[int, Any] = {}
        self._failures: dict[int, str] = {}

    def run(self, compute_result: Callable[[Run], object]) -> list[Any]:
        """Trains each seed in its own process, and returns `compute_result(run)` for each.

        Returns `[]` after a stop signal, and raises a `TrainingError` if any seed failed.
        """
        new_directories = (
            output_directories.list_missing_directories(self._root) if self._root else []
        )
        seed_paths = [self._root / f"seed_{seed}" for seed in self._seeds] if self._root else []
        new_seed_paths = [path for path in seed_paths if not path.exists()]
        jobs = (self._create_job(seed, compute_result) for seed in self._seeds)
        try:
            with self._mark_previous_runs():
                self._pool.run(lambda: next(jobs, None))
        finally:
            for path in new_seed_paths:  # A stop signal can interrupt a worker's own cleanup.
                lock.remove_unused_directory(path)
            output_directories.remove_empty_directories(new_directories)
        if len(self._results) < len(self._seeds) and self.signals.received:
            if errors := sorted(self._pool.stop_errors.items()):
                reasons = " ".join(f"{name.capitalize()}: {reason}" for name, reason in errors)
                raise TrainingError(f"Stopped, but not every seed was saved. {reasons}")
            return []
        if failures := sorted(self._failures.items()):
            reasons = " ".join(f"Seed {seed}: {reason}" for seed, reason in failures)
            raise TrainingError(f"{len(failures)} of {len(self._seeds)} seeds failed. {reasons}")
        return [self._results[seed] for seed in self._seeds]

    @contextlib.contextmanager
    def _mark_previous_runs(self) -> Iterator[None]:
        """With `overwrite`, marks all seeds first, so that old and new ones are never averaged.

        Each seed removes its marker when it begins. If none begins, the previous runs are kept.
        """
        root = self._root
        if not (root and self._overwrite_options.overwrite):
            yield
            return
        markers = [
            path / run_metadata.OVERWRITE_MARKER
            for path in run_metadata.list_seed_directories(root)
        ]
        try:
            for marker in markers:
                try:
                    marker.touch()
                except OSError as error:
                    raise UserError(f"Cannot write {marker}: {error.strerror}.") from None
            yield
        finally:
            self.is_overwrite_required = not run_metadata.list_seed_directories(root)
            if not self.is_overwrite_required:
                (root / SUMMARY_FILE_NAME).unlink(missing_ok=True)
            else:
                for marker in filter(Path.exists, markers):
                    marker.unlink()

    def _reconcile_with_directory(self, root: Path, config: PPOConfig) -> PPOConfig:
        """Reconciles `config` with the seeds stored in `root`, since all of them are averaged."""
        directories = run_metadata.list_seed_directories(root)
        has_seeds = directories or any(map(run_metadata.is_overwrite_pending, root.glob("seed_*")))
        if not has_seeds or run_metadata.is_run(root):
            run_directory.reject_foreign_files(
                root, ("seed_*", SUMMARY_FILE_NAME, "*.png", "*.svg", "*.pdf")
            )
        run_directory.reject_foreign_json(root / SUMMARY_FILE_NAME, ("seeds", "mean_return"))
        names = [f"seed_{seed}" for seed in self._seeds]
        if any(self._overwrite_options) and (
            unlisted := [path for path in directories if path.name not in names]
        ):
            raise UserError(
                f"{unlisted[0]} would keep its old settings beside the others; list that seed "
                "too, or move it away."
            )
        options_directory = None
        for directory in directories:
            if Checkpoints(directory).steps() and not self._overwrite_options.overwrite:
                stored = run_metadata.read(directory)
                if options_directory and stored["options"] != config._options:
                    raise UserError(
                        f"{directory} and {options_directory} have different options in "
                        "run.json, so their results cannot be averaged; move one of them away."
                    )
                options_directory = directory
                seed = cast(int, stored["flags"]["seed"])  # `PPOConfig` parses the text.
                config = dataclasses.replace(config, seed=seed)
                config = compatibility.reconcile_with_run(
                    config, stored, self._overwrite_options.allow_changes
                )
        return config

    def _create_job(self, seed: int, compute_result: Callable[[Run], object]) -> scheduler.Job:
        """Returns the job that trains `seed` in `seed_N`, replacing a run marked for overwrite."""
        directory = str(self._root / f"seed_{seed}") if self._root else None
        is_pending = directory and run_metadata.is_overwrite_pending(Path(directory))
        return scheduler.Job(
            f"seed {seed}",
            dataclasses.replace(self.config, seed=seed, root_dir=directory),
            compute_result=compute_result,
            on_result=functools.partial(self._results.__setitem__, seed),
            on_error=functools.partial(self._handle_error, seed),
            overwrite_options=OverwriteOptions(overwrite=True)
            if is_pending
            else self._overwrite_options,
        )

    def _handle_error(self, seed: int, error: Exception) -> None:
        """Records the failure of `seed` so that the others continue; re-raises a `UserError`."""
        if isinstance(error, UserError):  # Bad input for one seed is bad input for all.
            raise error
        self._failures[seed] = scheduler.format_failure(error)
        self._pool.log_message(f"seed {seed} failed; the others go on.")
