"""Devices and clusters are fixed once TensorFlow has started, so these need processes."""

import pytest

from tests.training.distributed import processes

pytestmark = pytest.mark.slow


def test_two_mirrored_devices_match_single_device(tmp_path):
    with processes.launcher() as start:
        status, output = processes.finish(
            start("-m", "tests.train.replicated", tmp_path, TF_CONFIG=None)
        )
    assert status == 0, output[-4000:]


def test_two_workers_match_single_device(tmp_path):
    with processes.launcher() as start:
        workers = [
            start("-m", "tests.train.replicated", tmp_path, TF_CONFIG=config)
            for config in processes.tf_configs()
        ]
        for worker in workers:
            status, output = processes.finish(worker)
            assert status == 0, output[-4000:]
    assert (tmp_path / "0/train/checkpoints/checkpoint").exists()
    assert (tmp_path / "0/train/checkpoints/worker_1/checkpoint").exists()
