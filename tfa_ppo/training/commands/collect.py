"""Runs a scripted or trained policy, and writes its episodes to a directory of logs or a table."""

import contextlib
import json
import os
from pathlib import Path
from typing import Any

from tfa_ppo._env_runtime.adapters.env_adapter import derive_seed
from tfa_ppo._logs import formats
from tfa_ppo._storage import migrations, output_directories, versioned_json
from tfa_ppo._storage.storage_errors import StorageError, get_reason
from tfa_ppo.errors import UserError
from tfa_ppo.training.commands import policy_sources, scores
from tfa_ppo.training.commands.policy_sources import PolicyLike, PolicySource
from tfa_ppo.training.config import setting_types


def collect(
    policy: PolicyLike,
    output: str | os.PathLike[str],
    episodes: int = 100,
    *,
    greedy: bool = True,
    seed: int | None = None,
    checkpoint: str | int = "last",
    **settings: object,
) -> dict[str, Any]:
    """Writes `episodes` of `policy` to `output`, for `pretrain_from`.

    `output` is a new or empty directory, for TFRecords, or a new `.csv`, `.tsv` or `.parquet` file.
    The other arguments are those of `tfa_ppo.evaluate`, though no `seed` gives the episodes of an
    evaluation. The result is that of `evaluate`, with the `logged_steps` of each group.
    """
    [policy_source] = policy_sources.load_policy_sources([policy], checkpoint, settings)
    return write_episodes(
        policy_source, output, episodes, greedy=greedy, seed=seed, settings=settings
    )


def write_episodes(
    policy_source: PolicySource,
    output: str | os.PathLike[str],
    episodes: int,
    *,
    greedy: bool,
    seed: int | None,
    settings: dict[str, Any],
) -> dict[str, Any]:
    """Like `collect`, for a `policy_source` loaded with `settings`. The output is atomic."""
    episodes, seed = policy_sources.validate_evaluation_arguments(
        episodes, seed, greedy, [policy_source]
    )
    if policy_source.has_seeds:
        seed_directory = policy_source.runs[0].root_dir
        raise UserError(f"collect takes one run. Name one of the seeds, such as {seed_directory}.")
    path = Path(setting_types.convert_argument("output", output, setting_types.path)).resolve()
    output_directories.recover_directory(path)
    try:
        is_occupied = path.exists() and (
            not path.is_dir() or output_directories.list_foreign_names(path)
        )
        is_table = formats.has_table_suffix(path) and not path.exists()
    except OSError as error:
        raise UserError(f"Cannot read --output={output}: {error.strerror}.") from None
    if is_occupied:
        raise UserError(f"{output} exists already; remove it, or choose another --output.")
    # Logs are for training, so a run uses the task that it was trained on.
    policy_source = policy_source.with_settings(
        {"eval_env_kwargs": settings.get("eval_env_kwargs")}
    )
    import tensorflow as tf

    from tfa_ppo.training.evaluation import episode_logs

    try:
        with contextlib.ExitStack() as stack:
            try:
                if is_table:
                    path.parent.mkdir(parents=True, exist_ok=True)
                else:
                    path = stack.enter_context(output_directories.fill_directory(path))
            except OSError as error:
                raise UserError(f"Cannot write to --output={output}: {error.strerror}.") from None
            with (episode_logs.TableLogWriter if is_table else episode_logs.LogWriter)(path) as log:
                [result] = policy_source.run_episodes(
                    episodes, greedy, derive_seed(seed, *b"logs"), log=log
                )
            result["logged_steps"] = log.steps
            if is_table:
                return result
            flags = policy_source.config.to_flags()
            collection_metadata = {
                **versioned_json.create_header(migrations.COLLECTION),
                "policy": policy_source.name,
            }
            collection_metadata |= {
                "flags": {name: flags[name] for name in scores.ENVIRONMENT_SETTINGS}
            }
            collection_metadata |= {"seed": seed, "result": result}
            (path / formats.METADATA_FILE_NAME).write_text(
                json.dumps(collection_metadata, indent=1)
            )
    except (OSError, tf.errors.ResourceExhaustedError, tf.errors.OutOfRangeError) as error:
        raise StorageError(f"Cannot write {output}: {get_reason(error)}.") from error
    return result
