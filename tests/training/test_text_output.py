"""Tests that the commands escape user-supplied text in their output."""

import io

import pytest
from rich import console

from tfa_ppo._core import messages, tables
from tfa_ppo.cli import evaluate, main
from tfa_ppo.training.reporting import progress, progress_bars

TEXT = "cost\x1bc\x9b2J\r\u202e\udc80"
ESCAPED = r"cost\x1bc\x9b2J\r\u202e\udc80"


def test_evaluation_escapes_info_keys():
    result = {"mean_return": 1.0, "ci95": None, "episodes": 1, "rule": TEXT, f"info/{TEXT}\n": 2.0}
    assert evaluate.format_result(result).split("\n") == [
        f"Mean return 1.00 over 1 episode of {ESCAPED}.",
        rf"  info: {ESCAPED}\n 2",
    ]


def test_table_aligns_escaped_cells():
    assert tables.format_table([["a\x07\t", "1"], ["größe", "2"]], "<>") == [
        r"a\x07\t  1",
        "größe    2",
    ]


def test_table_keeps_markup_and_long_cells_and_aligns_wide_characters():
    long_name = "word " * 100 + "end"
    assert tables.format_table([[long_name, "1"]], "<>") == [f"{long_name}  1"]
    assert tables.format_table([["[b]:x:[/b]", "", "1"], ["将棋", "", "22"]], "<<>") == [
        "[b]:x:[/b]     1",
        "将棋          22",
    ]


def test_error_message_escapes_control_characters():
    assert (
        messages.format_error_message(ValueError("a\x1b]0;title\x07\nb")) == r"a\x1b]0;title\x07 b"
    )


def test_display_escapes_control_characters(capsys):
    progress.ProgressDisplay().log_message(TEXT)
    assert capsys.readouterr().err == f"{ESCAPED}\n"


def test_progress_bar_does_not_parse_markup():
    output = io.StringIO()
    terminal = progress_bars._TerminalBars(
        console.Console(file=output, force_terminal=True, width=80)
    )
    terminal.show("run", 1, 2, "[/bold] :smile:")
    terminal.close()
    assert "[/bold] :smile:" in output.getvalue()


def test_info_key_is_not_shown_as_episode_return():
    record = {"episode_return": None, "info/episode_return": 9.0, "red/episode_return": 1.0}
    assert progress.get_episode_return(record) == 1.0


@pytest.mark.parametrize("command", ["plot", "compare"])
def test_help_omits_suffix_of_absl(capsys, command):
    assert main.main([command, "--help"]) == 0
    assert "list of values" not in " ".join(capsys.readouterr().out.split())
