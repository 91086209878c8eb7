"""`tfa_ppo.plot`: loads the metrics of runs, and groups them into curves and panels."""

import logging
import math
import numbers
import os
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol, runtime_checkable

from tfa_ppo._core import importing, messages
from tfa_ppo._storage import atomic_files, directory_search, output_directories
from tfa_ppo.errors import UserError
from tfa_ppo.training.config import PPOConfig, setting_types
from tfa_ppo.training.reporting import curves
from tfa_ppo.training.run_directory import metadata as run_metadata
from tfa_ppo.training.run_directory import metrics_log
from tfa_ppo.training.run_directory.metrics_log import MetricsRow

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_LOG = logging.getLogger(__name__)
_X_KEYS = {"steps": "step", "step": "step", "time": "wall_s"}
_FORMATS = ("png", "svg", "pdf")
_MAX_SEARCH_DEPTH = 3  # Directory levels searched for runs.


@runtime_checkable
class _Run(Protocol):
    config: PPOConfig

    def history(self) -> list[MetricsRow]: ...


# A directory, a run, or a list of runs that are the seeds of one configuration.
type Source = str | os.PathLike[str] | _Run | Sequence[_Run]


class _Series(NamedTuple):
    label: str
    env: str
    histories: list[list[MetricsRow]]  # One for each seed.
    location: str  # The path or name in error messages.


def plot(
    runs: Source | Sequence[Source] | Mapping[str, Source],
    output: str | os.PathLike[str] | None = None,
    *,
    metric: str | Sequence[str] = (),
    x: str = "steps",
    log_x: bool = False,
    log_y: bool = False,
    baseline: float | Mapping[str, float] | None = None,
    points: int = 100,
    labels: Sequence[str] = (),
    title: str | None = None,
) -> "Figure":
    """Draws a line for each run or set of seeds, and a panel for each environment and metric.

    Args:
        runs: A `Run`, a run directory, a directory of seeds or a parent of several; or a list of
            these, or a dict by label. Runs that differ only in their seed, or are in an inner
            list, are averaged into one line.
        output: A .png, .svg or .pdf file to write, if any. A notebook shows the returned figure.
        metric: Keys of the metrics rows. The default is the return.
        x: "steps" or "time".
        log_x: Whether the x axis is logarithmic.
        log_y: Whether the y axis is logarithmic. If any value is not positive, it is linear near 0.
        baseline: The y value of a reference line in the first metric's panels, or several by name.
        points: The number of bins in which rows are averaged; fewer bins give a smoother curve.
        labels: Names for the legend, one for each line.
        title: The figure's title.
    """
    if output is not None and Path(output).suffix[1:].lower() not in _FORMATS:
        raise UserError(f"Cannot write output={output}: the name must end in .png, .svg or .pdf.")
    x_key = _X_KEYS[setting_types.convert_argument("x", x, setting_types.choice(*_X_KEYS))]
    points = setting_types.convert_argument("points", points, setting_types.integer(2, 100_000))
    metrics = setting_types.convert_argument("metric", metric, setting_types.sequence(str))
    baselines = _parse_baselines(baseline)
    series_list = _load_series([runs] if _differ_only_in_seed(runs) and len(labels) < 2 else runs)
    if labels and len(labels) != len(series_list):
        raise UserError(
            f"There are {len(labels)} labels for {len(series_list)} runs; pass one label per run."
        )
    panels: dict[tuple[str, str], list[tuple[str, curves.Curve]]] = {}
    missing_metrics = []
    for series, label in zip(
        series_list, labels or [series.label for series in series_list], strict=True
    ):
        for name in metrics or [_get_default_metric(series.histories)]:
            if curve := curves.compute_curve(series.histories, name, x_key, points):
                panels.setdefault((series.env, name), []).append((label, curve))
            else:
                missing_metrics.append((series, name))
    for series, name in missing_metrics:  # One failed run among many must not hide the others.
        if not panels or (metrics and all(name != panel_metric for _, panel_metric in panels)):
            raise UserError(_format_missing_metric(series, name))
        warning = f"{series.location} has logged no {name}, so it is left out."
        _LOG.warning("%s", messages.escape_line(warning))
    importing.import_optional_module("matplotlib", "plot")
    from tfa_ppo.training.reporting import drawing

    baseline_metrics = {metrics[0]} if metrics else {name for _, name in panels}
    figure = drawing.draw_figure(
        panels, x_key, log_x, log_y, dict.fromkeys(baseline_metrics, baselines), title
    )
    if output is not None:
        _save_figure(figure, Path(output).expanduser())
    return figure


def _differ_only_in_seed(runs: object) -> bool:
    """Whether `runs` are two or more `Run`s with distinct seeds and otherwise equal settings."""
    if not isinstance(runs, list | tuple) or not all(isinstance(run, _Run) for run in runs):
        return False
    configs = [run.config for run in runs]
    seedless_settings = [
        (config.env, config.to_flags() | {"seed": "", "root_dir": ""}) for config in configs
    ]
    return len({config.seed for config in configs}) == len(runs) > 1 and seedless_settings.count(
        seedless_settings[0]
    ) == len(runs)


def _load_series(runs: object) -> list[_Series]:
    """Returns a labeled series of metrics for each run or set of seeds in or under `runs`."""
    if isinstance(runs, Mapping):
        named_sources = [(str(name), source) for name, source in runs.items()]
    else:
        sources = list(runs) if isinstance(runs, list | tuple) else [runs]
        named_sources = list(zip(_get_source_names(sources), sources, strict=True))
    if not named_sources:
        raise UserError("Name at least one run to plot.")
    series_list = []
    for name, source in named_sources:
        if not isinstance(source, str | os.PathLike):
            series_list.append(_create_series_from_runs(name, source))
            continue
        directory = Path(source).expanduser()
        for path in _find_runs(directory) or [directory]:
            relative_parts = path.relative_to(directory).parts
            label = "/".join(
                relative_parts
                if relative_parts and len(named_sources) == 1
                else (name, *relative_parts)
            )
            seeds = run_metadata.list_seed_directories(path) or [path]
            env = run_metadata.read(seeds[0])["flags"]["env"]
            # A run that was killed during startup has no metrics file.
            histories = [
                metrics_log.read(seed) if (seed / metrics_log.METRICS_FILE_NAME).exists() else []
                for seed in seeds
            ]
            series_list.append(_Series(label, env, histories, str(path)))
    return series_list


def _create_series_from_runs(name: str, source: Any) -> _Series:
    seeds = source if isinstance(source, list | tuple) and source else [source]
    if not all(isinstance(seed, _Run) for seed in seeds):
        raise UserError(f"plot takes runs and their directories, not a {type(seeds[0]).__name__}.")
    env = seeds[0].config.env
    env_name = env if isinstance(env, str) else getattr(env, "__name__", "")
    return _Series(name, env_name, [seed.history() for seed in seeds], name)


def _get_source_names(sources: Sequence[object]) -> list[str]:
    """Returns the directory name of each source, or the paths if the names are not unique."""
    locations = []
    for number, source in enumerate(sources, start=1):
        location = source.config.root_dir if isinstance(source, _Run) else source
        if not isinstance(location, str | os.PathLike):
            location = f"run {number}" if len(sources) > 1 else "run"
        locations.append(os.fspath(location))
    names = [Path(os.path.abspath(location)).name for location in locations]
    return names if len(set(names)) == len(names) else locations


def _find_runs(root: Path) -> list[Path]:
    """Returns the runs and directories of seeds at or under `root`, trial_2 before trial_10."""

    def has_runs(directory: Path) -> bool:
        return run_metadata.is_run(directory) or bool(run_metadata.list_seed_directories(directory))

    def get_sort_key(path: Path) -> list[str]:
        return [re.sub(r"\d+", lambda digits: digits[0].zfill(20), name) for name in path.parts]

    directories = directory_search.find_directories(
        root, max_depth=_MAX_SEARCH_DEPTH, is_leaf=has_runs
    )
    return sorted(filter(has_runs, directories), key=get_sort_key)


def _get_default_metric(histories: Sequence[Sequence[MetricsRow]]) -> str:
    """Returns the key to plot: in self-play, the return against random opponents.

    The self-play return itself is uninformative in a zero-sum game.
    """
    is_self_play = any("eval_self_play_return" in row for rows in histories for row in rows)
    return "eval_return" if is_self_play else "episode_return"


def _format_missing_metric(series: _Series, metric: str) -> str:
    logged_keys = {
        key for rows in series.histories for row in rows for key in row if row[key] is not None
    }
    hint = (
        messages.format_suggestion(metric, logged_keys)
        or f" It has: {', '.join(sorted(logged_keys))}."
    )
    return messages.escape_line(
        f"{series.location} has logged no {metric}.{hint if logged_keys else ''}"
    )


def _parse_baselines(baseline: float | Mapping[str, float] | None) -> dict[str, float]:
    if baseline is None:
        return {}
    baselines = dict(baseline) if isinstance(baseline, Mapping) else {"baseline": baseline}
    if not all(
        isinstance(value, numbers.Real) and math.isfinite(value) for value in baselines.values()
    ):
        raise UserError(
            f"Bad value {baseline!r} for baseline: expected a number, or several by name."
        )
    return baselines


def _save_figure(figure: "Figure", output: Path) -> None:
    """Writes `figure` atomically in the format of the suffix of `output`, creating its parents."""
    try:
        output_directories.create_directory(output.resolve().parent)
        with atomic_files.write_atomically(output) as file:
            figure.savefig(file, format=output.suffix[1:].lower(), dpi=130)
    except OSError as error:
        raise UserError(f"Cannot write {output}: {error.strerror}.") from None
