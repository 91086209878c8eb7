"""Runs the cells of docs/notebooks.md in a Jupyter kernel, and checks the output messages."""

import base64
import pathlib
import re
import sys

import pytest

manager = pytest.importorskip("jupyter_client.manager")
ROOT = pathlib.Path(__file__).parents[1]
PAGE = (ROOT / "docs/notebooks.md").read_text("utf-8")
SHORT_PAGE = PAGE.replace("20_000", "2_500").replace("range(3)", "range(1)")
TRAIN, PLOT, ACT, OVERWRITE, SEEDS = re.findall(r"^```py\n(.*?)^```", SHORT_PAGE, re.M | re.S)


@pytest.fixture
def execute(tmp_path, monkeypatch):
    """Runs a cell and returns its messages by type. `interrupt` stops it at the first display."""
    monkeypatch.setenv("PYTHONPATH", str(ROOT))
    monkeypatch.setenv("IPYTHONDIR", str(tmp_path / "ipython"))
    kernel = manager.KernelManager(connection_file=str(tmp_path / "kernel.json"))
    kernel.kernel_spec.argv = [sys.executable, "-m", "ipykernel", "-f", "{connection_file}"]
    kernel.start_kernel(cwd=tmp_path)
    client = kernel.client()
    client.start_channels()
    client.wait_for_ready(timeout=120)

    def execute_cell(cell, interrupt=False):
        messages = {}

        def record_message(message):
            messages.setdefault(message["msg_type"], []).append(message["content"])
            if interrupt and message["msg_type"] == "display_data":
                kernel.interrupt_kernel()

        client.execute_interactive(
            cell, output_hook=record_message, stop_on_error=False, timeout=400
        )
        assert interrupt or "error" not in messages, "\n".join(messages["error"][0]["traceback"])
        return messages

    yield execute_cell
    client.stop_channels()
    kernel.shutdown_kernel(now=True)


def get_result(messages, mime_type="text/plain"):
    return messages["execute_result"][0]["data"][mime_type]


def get_final_progress_bar(messages):
    """Returns the HTML of the only display output, after its last update."""
    (display,) = messages["display_data"]
    updates = messages["update_display_data"]
    assert {content["transient"]["display_id"] for content in updates} == {
        display["transient"]["display_id"]
    }
    assert not any("steps/s" in content["text"] for content in messages.get("stream", ()))
    return updates[-1]["data"]["text/html"]


@pytest.mark.slow
def test_notebook_cells_run_in_kernel(execute, tmp_path):
    assert '<progress value="2500" max="2500">' in get_final_progress_bar(execute(TRAIN))
    assert get_result(execute("len(run.history())")) == "3" and not (tmp_path / "runs").exists()
    plotted = execute(PLOT)
    assert base64.b64decode(get_result(plotted, "image/png")).startswith(b"\x89PNG")
    assert "display_data" not in plotted  # It would be shown twice.
    assert float(get_result(execute(ACT))) >= 8

    long_training_cell = (
        "tfa_ppo.train(dataclasses.replace(config, total_steps=10**9, root_dir='runs/wobbly'))"
    )
    assert execute(long_training_cell, interrupt=True)["error"][0]["ename"] == "KeyboardInterrupt"
    step_check_cell = (
        "import sys; sys.last_value.run.step == tfa_ppo.load_run('runs/wobbly').step > 0"
    )
    assert get_result(execute(step_check_cell)) == "True"
    execute(OVERWRITE)
    assert "--total_steps=2500\n" in (tmp_path / "runs/wobbly/flags.txt").read_text()

    seeds = execute(SEEDS)
    assert "seed 0" in get_final_progress_bar(seeds) and get_result(seeds, "image/png")
