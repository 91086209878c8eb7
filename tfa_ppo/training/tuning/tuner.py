"""`tfa_ppo.tune`: validates its arguments and starts the search."""

import os
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import TYPE_CHECKING

from tfa_ppo._core import importing, memory_limit
from tfa_ppo.errors import UserError
from tfa_ppo.training.config import PPOConfig, setting_types
from tfa_ppo.training.distributed import cluster_spec
from tfa_ppo.training.multi_run import scheduler
from tfa_ppo.training.reporting import progress
from tfa_ppo.training.tuning import space as spaces
from tfa_ppo.training.tuning.directory import TuningDirectory
from tfa_ppo.training.tuning.result import Tuning
from tfa_ppo.training.warm_start import sources

if TYPE_CHECKING:
    from tfa_ppo.training.tuning import search

_LINE_INTERVAL_SECONDS = 60.0  # Long, so that trial scores stay visible in a log.
_BYTES_PER_RUN_RECORD, _BYTES_PER_RETURN = 2000, 32  # Low estimates.


def tune(
    config: PPOConfig,
    trials: int = 20,
    space: Mapping[str, object] | str | os.PathLike[str] | None = None,
    *,
    fixed: Collection[str] = (),
    confirm_top: int = 3,
    confirm_seeds: int = 3,
    prune: bool = True,
    parallel: int = 0,
    storage: str | os.PathLike[str] | None = None,
    study: str = "tfa_ppo",
    verbose: bool = True,
) -> Tuning:
    """Searches for the settings that score best after `config.total_steps`.

    It continues the search in `config.root_dir` if there is one. Ctrl-C and SIGTERM save the
    running trials first, then raise KeyboardInterrupt and SystemExit.

    Args:
        config: The settings of trial 0, from which the other trials differ.
        trials: The study's total number of trials, including pruned and failed ones.
        space: By setting, a list of choices or a dict of `low`, `high` and `log`; or a JSON file.
            The default space excludes the settings that `config` changes.
        fixed: More settings to exclude from the default space.
        confirm_top: The number of best trials to retrain, in addition to the defaults.
        confirm_seeds: The number of new seeds for that retraining. 0 ranks by the trial scores.
        prune: Whether to stop a trial that falls behind the median of the complete ones.
        parallel: The number of concurrent runs; 0 derives it from the CPU core count.
        storage: A database's URL or a journal file's path, to share the study between machines.
        study: The study's name in that storage.
        verbose: Whether to show progress on stderr.
    """
    if not isinstance(config, PPOConfig):
        raise UserError(f"tune takes a PPOConfig, such as PPOConfig(env=...), not {config!r}.")
    if config.env is None:
        raise UserError("No environment was given. Name one, such as --env=CartPole-v1.")
    if not config.root_dir:
        raise UserError("tune requires an output directory. Set one: --root_dir=runs/search.")
    if not config.total_steps:
        raise UserError("tune trains each trial for --total_steps, which cannot be 0.")
    if (cluster := cluster_spec.read_tf_config()) and cluster.size > 1:
        raise UserError("tune does not work with TF_CONFIG; machines share a search by --storage.")
    if unknown_settings := set(fixed) - set(config.to_flags()):
        raise UserError(f"fixed takes a list of settings, and {min(unknown_settings)!r} is none.")
    importing.import_optional_module("optuna", "tune")
    from tfa_ppo.training.tuning import search
    from tfa_ppo.training.tuning import study as studies

    plan = search.Plan(
        trials=_validate_count("trials", trials, 1),
        space=None if space is None else spaces.read_space(space),
        fixed=frozenset(spaces.get_changed_settings(config).union(fixed)),
        confirm_top=_validate_count("confirm_top", confirm_top, 1),
        confirm_seeds=_validate_count("confirm_seeds", confirm_seeds, 0),
        prune=prune,
        storage=os.fspath(storage) if storage else None,
        study=study,
    )
    confirmation_count = min(1 + plan.confirm_top, plan.trials) * plan.confirm_seeds
    _check_memory(config, plan, confirmation_count)
    job_count = max(plan.trials, confirmation_count)
    pool = scheduler.JobScheduler(
        scheduler.choose_parallel_count(
            config, job_count, _validate_count("parallel", parallel, 0)
        ),
        progress.ProgressDisplay(_LINE_INTERVAL_SECONDS) if verbose else None,
        save_if_orphaned=False,  # Saving could keep a trial directory locked on restart.
    )
    directory = TuningDirectory(Path(config.root_dir), shared=bool(storage))
    with directory.lock(), studies.suppress_optuna_log(), studies.wrap_storage_errors():
        return search.Search(sources.detach_source(config), plan, directory, pool).run()


def _check_memory(config: PPOConfig, plan: "search.Plan", confirmation_count: int) -> None:
    """Raises a `UserError` if the study cannot fit in memory."""
    memory_limit.check_memory(
        plan.trials * _BYTES_PER_RUN_RECORD, f"A study of trials={plan.trials}", "lower trials."
    )
    memory_limit.check_memory(
        confirmation_count * (_BYTES_PER_RUN_RECORD + config.eval_episodes * _BYTES_PER_RETURN),
        f"Confirming with confirm_seeds={plan.confirm_seeds}",
        "lower confirm_seeds, confirm_top or eval_episodes.",
    )


def _validate_count(name: str, value: object, minimum: int) -> int:
    return setting_types.convert_argument(name, value, setting_types.integer(minimum))
