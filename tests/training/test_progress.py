import io
import sys

from tfa_ppo.training.reporting import progress


def display_progress(row_count):
    display = progress.ProgressDisplay()
    for step in range(1, row_count + 1):
        display.update({"step": step * 100, "wall_s": 60.0 + step, "episode_return": step}, 10_000)
    display.close()


def test_plain_output_is_throttled_and_rate_excludes_startup(capsys, monkeypatch):
    monkeypatch.setattr(progress.time, "monotonic", lambda: 0.0)
    display_progress(50)
    assert capsys.readouterr().err.splitlines() == [
        "step 100/10,000  return 1",
        "step 5,000/10,000  return 26.0  100 steps/s  0:00:50 left",
    ]


def test_terminal_shows_progress_bar_and_restores_cursor(monkeypatch):
    class FakeTerminal(io.StringIO):
        def isatty(self):
            return True

    terminal = FakeTerminal()
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.setattr(sys, "stderr", terminal)
    display_progress(100)
    assert "━" in terminal.getvalue() and "10,000/10,000" in terminal.getvalue()
    assert terminal.getvalue().rfind("\x1b[?25h") > terminal.getvalue().rfind("\x1b[?25l")
    assert sys.stderr is terminal


def test_self_play_evaluation_shows_win_draw_loss_per_agent(capsys):
    row = {"step": 5, "wall_s": 1.0, "eval_self_play_return": 0.0}
    for agent, win in (("A", 0.9), ("B", 0.5)):
        rates = {"win": win, "draw": 0.1, "loss": 0.9 - win, "games": 10}
        row |= {f"eval_vs_random/{agent}/{name}": rate for name, rate in rates.items()}
    progress.ProgressDisplay().update(row, 10)
    assert "win/draw/loss % against random: A 90/10/0, B 50/10/40" in capsys.readouterr().err


def test_progress_shows_latest_value_of_each_constrained_metric(capsys):
    row = {"step": 5, "wall_s": 1.0, "info/final/fill": 0.97312, "info/sum/cost": None}
    row |= {"multiplier/info/final/fill>=0.98": 0.5, "multiplier/info/sum/cost<=25": 0.0}
    row |= {"eval_return": 2.0, "eval_violation": 0.1}
    progress.ProgressDisplay().update(row, 10)
    assert capsys.readouterr().err == "step 5/10  return -  eval 2 (infeasible)  fill 0.9731\n"
