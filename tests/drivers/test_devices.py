import pathlib
import subprocess
import sys

import pytest


@pytest.mark.slow
def test_drivers_policies_and_metrics_work_on_second_device():
    command = [sys.executable, "-m", "tests.drivers.two_devices"]
    root = pathlib.Path(__file__).parents[2]
    process = subprocess.run(command, cwd=root, capture_output=True, text=True, check=False)
    assert process.returncode == 0, process.stderr[-4000:]
