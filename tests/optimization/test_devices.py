import subprocess
import sys

import pytest


@pytest.mark.slow
def test_training_and_normalization_with_variables_on_two_devices_match_one_device():
    command = [sys.executable, "-m", "tests.optimization.two_devices"]
    result = subprocess.run(command, capture_output=True, text=True, timeout=600)
    assert result.returncode == 0, result.stderr[-3000:]
