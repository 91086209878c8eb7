import json
from xml.etree import ElementTree

import numpy as np
import pytest

import tfa_ppo
from tfa_ppo.cli import main
from tfa_ppo.errors import UserError
from tfa_ppo.training.reporting import curves
from tfa_ppo.training.restore import Run
from tfa_ppo.training.run_directory import metadata as run_metadata


def make_history(steps, get_value):
    return [{"step": step, "y": get_value(step)} for step in steps]


def test_band_is_t_interval_over_range_common_to_all_seeds():
    seeds = [
        make_history(range(0, end, 7), lambda s, k=k: s + k) for k, end in enumerate((50, 99, 99))
    ]
    line = curves.compute_curve(seeds, "y", "step", 100)
    assert (line.x[0], line.x[-1], line.seeds) == (0, 49, 3)
    np.testing.assert_allclose(line.mean, line.x + 1)
    np.testing.assert_allclose(line.ci95, 4.3027 / np.sqrt(3), rtol=1e-3)


def test_curve_averages_bins_and_skips_nulls():
    line = curves.compute_curve(
        [make_history(range(8), lambda s: None if s == 1 else 10 * s)], "y", "step", 2
    )
    np.testing.assert_allclose([line.x, line.mean], [[5 / 3, 5.5], [50 / 3, 55]])
    assert line.ci95 is None
    assert curves.compute_curve([make_history(range(8), lambda s: None)], "y", "step", 2) is None


def test_self_play_plot_shows_return_against_random_opponent(tmp_path):
    run_metadata.write(tmp_path, {"env": "Game"}, {}, None, [])
    row = {"step": 1, "episode_return": 0, "eval_return": 1, "eval_self_play_return": 0}
    (tmp_path / "metrics.jsonl").write_text(json.dumps(row) + "\n")
    tfa_ppo.plot([tmp_path], tmp_path / "curves.svg")
    assert "eval return" in (tmp_path / "curves.svg").read_text()


def write_run(directory, episode_returns):
    directory.mkdir(parents=True)
    run_metadata.write(directory, {"env": "Game"}, {}, None, [])
    rows = [
        {"step": step, "episode_return": y, "loss": 1} for step, y in enumerate(episode_returns, 1)
    ]
    (directory / "metrics.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))


def get_legend_labels(axes):
    return [text.get_text() for text in axes.get_legend().get_texts()]


def test_plot_of_parent_directory_groups_seeds_and_reports_skipped_runs(tmp_path, caplog):
    write_run(tmp_path / "lr_10", [1, 2])
    write_run(tmp_path / "lr_2/seed_0", [1, 3])
    write_run(tmp_path / "lr_2/seed_1", [1, 5])
    write_run(tmp_path / "old/failed", [None])
    figure = tfa_ppo.plot(tmp_path, metric="episode_return,loss", baseline={"rule": 7})
    returns, losses = figure.axes
    assert get_legend_labels(returns) == ["lr_2 (2 seeds, 95% interval)", "lr_10", "rule (7)"]
    assert [line.get_ydata()[-1] for line in returns.lines] == [4, 2, 7]
    assert (
        get_legend_labels(losses)[-1] == "old/failed"
        and "failed has logged no episode_r" in caplog.text
    )
    with pytest.raises(UserError, match="Did you mean loss"):
        tfa_ppo.plot(tmp_path, metric="los")


@pytest.mark.parametrize(
    "episode_returns", [[1, 10, 100], [-100, -10, -1], [-100, 0, 100], [0, 0, 0]]
)
def test_log_axis_spaces_ratios_evenly_and_shows_all_values(tmp_path, episode_returns):
    write_run(tmp_path / "run", episode_returns)
    (axes,) = tfa_ppo.plot(tmp_path / "run", tmp_path / "a.png", log_y=True, log_x=True).axes
    points = axes.transData.transform(list(enumerate(episode_returns, 1)))
    assert all(axes.bbox.contains(*point) for point in points)
    assert points[1, 1] == pytest.approx((points[0, 1] + points[2, 1]) / 2)
    assert (points[1, 0] - points[0, 0]) / (points[2, 0] - points[0, 0]) == pytest.approx(
        np.log(2) / np.log(3)
    )


def test_plot_merges_in_memory_runs_that_differ_only_in_seed():
    def make_run(**settings):
        records = [{"step": 1, "episode_return": 1.0}]
        config = tfa_ppo.PPOConfig(env="Game", **settings)
        return Run(config=config, step=1, metrics={}, description={}, _records=records)

    assert get_legend_labels(make_run().plot(baseline=2).axes[0]) == ["run", "baseline (2)"]
    assert get_legend_labels(tfa_ppo.plot([make_run(), make_run(seed=1)]).axes[0]) == [
        "run (2 seeds, 95% interval)"
    ]
    assert get_legend_labels(tfa_ppo.plot([make_run(), make_run(seed=1, gamma=0.5)]).axes[0]) == [
        "run 1",
        "run 2",
    ]
    for options, expected_message in [
        ({"baseline": "rule"}, "for baseline"),
        ({"x": "y"}, "for x"),
    ]:
        with pytest.raises(UserError, match=expected_message):
            make_run().plot(**options)


def test_plot_command_accepts_named_baselines(tmp_path, capsys):
    write_run(tmp_path / "run", [1, 2])
    command = ["plot", str(tmp_path), f"--output={tmp_path}/a.svg", "--log_y"]
    assert main.main([*command, "--baseline=rule=-3,1e3"]) == 0
    assert all(
        expected_message in (tmp_path / "a.svg").read_text()
        for expected_message in ("rule (-3)", "line (1,000)")
    )
    assert main.main([*command, "--baseline=1,2"]) == 2
    assert "need different names" in capsys.readouterr().err


def test_plot_skips_named_run_without_metric(tmp_path, caplog):
    write_run(tmp_path / "complete", [1, 2])
    write_run(tmp_path / "failed", [None])
    figure = tfa_ppo.plot([tmp_path / "failed", tmp_path / "complete"], metric="episode_return")
    assert (
        get_legend_labels(figure.axes[0]) == ["complete"] and "failed has logged no" in caplog.text
    )


def test_plot_draws_each_linked_run_once(tmp_path):
    write_run(tmp_path / "runs/real", [1, 2])
    write_run(tmp_path / "archive", [1, 2])
    for link, target in [("latest", "real"), ("linked", "../archive"), ("cycle", ".")]:
        (tmp_path / "runs" / link).symlink_to(target)
    assert get_legend_labels(tfa_ppo.plot(tmp_path / "runs").axes[0]) == ["linked", "real"]


def test_svg_is_valid_xml_for_any_label(tmp_path):
    write_run(tmp_path / "run", [1, 2])
    text = "a\x1bc\x00\udc80\uffff--$\\bad{$"
    figure = tfa_ppo.plot({text: tmp_path / "run"}, tmp_path / "plot.svg", title=text)
    ElementTree.parse(tmp_path / "plot.svg")
    assert get_legend_labels(figure.axes[0]) == [r"a\x1bc\x00\udc80\uffff--\$\bad{\$"]
