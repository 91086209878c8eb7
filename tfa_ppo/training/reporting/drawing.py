"""Draws learning curves. This is the only module that imports Matplotlib."""

import io
import itertools
import math
from collections.abc import Mapping, Sequence

import numpy as np
from matplotlib import figure as figures
from matplotlib import ticker
from matplotlib.axes import Axes
from matplotlib.lines import Line2D

from tfa_ppo._core import messages
from tfa_ppo.training.reporting.curves import Curve

_X_LABELS = {"step": "environment steps", "wall_s": "wall time (s)"}
_COLOR_COUNT = 10  # In Matplotlib's cycle; further lines differ in line style.
_LINE_STYLES = ("-", "--", "-.", ":")
_MAX_PANEL_LEGEND_ENTRIES, _MAX_LEGEND_ROWS = 5, 16


class _Figure(figures.Figure):
    def _repr_png_(self) -> bytes:
        """Renders the figure in a notebook, which otherwise requires pyplot to have been used."""
        png_buffer = io.BytesIO()
        self.savefig(png_buffer, format="png")
        return png_buffer.getvalue()


def draw_figure(
    panels: Mapping[tuple[str, str], Sequence[tuple[str, Curve]]],
    x: str,
    log_x: bool,
    log_y: bool,
    baselines: Mapping[str, Mapping[str, float]],
    title: str | None,
) -> figures.Figure:
    """Returns a figure with one subplot per panel.

    Args:
        panels: The `(label, curve)` pairs of each `(environment, metric)`.
        x: The key of the x values: "step" or "wall_s".
        log_x: Whether the x axis is logarithmic.
        log_y: Whether the y axis is symmetric-logarithmic.
        baselines: The y values of horizontal reference lines, by metric and then by name.
        title: The figure's title, if any.
    """
    column_count = len(panels) if len(panels) <= 3 else math.ceil(math.sqrt(len(panels)))
    row_count = math.ceil(len(panels) / column_count)
    width, height = (7.0, 4.4) if len(panels) == 1 else (4.6, 3.4)
    figure = _Figure(figsize=(width * column_count, height * row_count), layout="constrained")
    style_indices: dict[str, int] = {}
    legends = []
    for panel_number, ((env, metric), lines) in enumerate(panels.items(), start=1):
        axes = figure.add_subplot(row_count, column_count, panel_number)
        metric_baselines = baselines.get(metric, {})
        legend = [
            _draw_curve(axes, curve, label, style_indices.setdefault(label, len(style_indices)))
            for label, curve in lines
        ]
        for (name, baseline), line_style in zip(
            metric_baselines.items(), itertools.cycle(_LINE_STYLES[1:]), strict=False
        ):
            line = axes.axhline(baseline, color="0.25", linestyle=line_style, linewidth=1.2)
            legend.append((f"{name} ({baseline:,.6g})", line))
        legends.append(legend)
        axes.set(
            title=_escape_text(env),
            xlabel=_X_LABELS[x],
            ylabel=_escape_text(metric.replace("_", " ")),
        )
        _configure_x_axis(axes, x, log_x)
        if log_y:
            _set_symlog_y_axis(
                axes,
                np.concatenate([*(curve.mean for _, curve in lines), [*metric_baselines.values()]]),
            )
        axes.grid(alpha=0.3)
        axes.spines[["top", "right"]].set_visible(False)
    _add_legends(figure, legends)
    if title:
        figure.suptitle(_escape_text(title))
    return figure


def _draw_curve(axes: Axes, curve: Curve, label: str, style_index: int) -> tuple[str, Line2D]:
    """Plots `curve` with any confidence band, and returns its legend text and its line."""
    color, line_style = (
        f"C{style_index % _COLOR_COUNT}",
        _LINE_STYLES[style_index // _COLOR_COUNT % len(_LINE_STYLES)],
    )
    marker = "o" if len(curve.x) == 1 else ""
    (line,) = axes.plot(curve.x, curve.mean, color=color, ls=line_style, lw=1.6, marker=marker)
    if curve.ci95 is None:
        return label, line
    low, high = curve.mean - curve.ci95, curve.mean + curve.ci95
    axes.fill_between(curve.x, low, high, color=color, alpha=0.2, linewidth=0)
    return f"{label} ({curve.seeds} seeds, 95% interval)", line


def _configure_x_axis(axes: Axes, x: str, log: bool) -> None:
    if log:
        axes.set_xscale("log")
        return
    axes.set_xlim(left=0)
    if x == "step":
        axes.xaxis.set_major_formatter(ticker.EngFormatter(sep=""))
        axes.xaxis.set_major_locator(ticker.MaxNLocator(6, steps=[1, 2, 2.5, 5, 10]))


def _set_symlog_y_axis(axes: Axes, values: np.ndarray) -> None:
    """Fits a symlog y axis to `values`, since a log axis would omit negative returns."""
    magnitudes = np.abs(values[values != 0]) if values.any() else np.ones(1)
    low, high = values.min(), values.max()
    has_single_sign = low > 0 or high < 0
    min_magnitude = max(magnitudes.min(), magnitudes.max() / (1e8 if has_single_sign else 1e4))
    linear_threshold = 10.0 ** math.floor(math.log10(min_magnitude))
    axes.set_yscale("symlog", linthresh=linear_threshold, linscale=0.5)
    # The limits ignore the confidence bands, which may cross 0 and would compress the curves.
    scale = axes.yaxis.get_transform()
    scaled_limits = scale.transform(np.array([low, high]))
    margin = 0.05 * (scaled_limits[1] - scaled_limits[0] or linear_threshold)
    axes.set_ylim(*scale.inverted().transform(scaled_limits + np.array([-margin, margin])))
    if has_single_sign and magnitudes.max() < 8 * magnitudes.min():
        axes.yaxis.set_major_locator(ticker.MaxNLocator(6))
    elif has_single_sign and magnitudes.max() < 200 * magnitudes.min():
        ticks = np.sign(low) * linear_threshold * np.outer([1, 10, 100, 1000], [1, 2, 5])
        axes.yaxis.set_major_locator(ticker.FixedLocator(ticks.ravel().tolist()))
    axes.yaxis.set_major_formatter(ticker.StrMethodFormatter("{x:g}"))


def _add_legends(figure: figures.Figure, legends: list[list[tuple[str, Line2D]]]) -> None:
    """Adds a legend to each panel, or one shared legend if any panel has too many entries."""
    if max(map(len, legends)) <= _MAX_PANEL_LEGEND_ENTRIES:
        for axes, legend in zip(figure.axes, legends, strict=True):
            texts = [_escape_text(text) for text, _ in legend]
            axes.legend([line for _, line in legend], texts, frameon=False, fontsize="small")
        return
    entries = {_escape_text(text): line for legend in legends for text, line in legend}
    column_count = math.ceil(len(entries) / _MAX_LEGEND_ROWS)
    figure.set_figwidth(
        figure.get_figwidth() + column_count * (0.6 + 0.07 * max(map(len, entries)))
    )
    figure.legend(
        list(entries.values()),
        list(entries),
        loc="outside right center",
        ncols=column_count,
        frameon=False,
        fontsize="small",
    )


def _escape_text(text: str) -> str:
    """Escapes `$`, which starts mathtext, and the characters that are invalid in SVG."""
    return messages.escape_controls(text).replace("$", r"\$")
