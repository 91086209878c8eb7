"""Compares updates on two real workers and on two logical devices with one process."""

import json
import sys

import numpy as np
import pytest

from tests.training.distributed import processes

pytestmark = pytest.mark.skipif(sys.platform == "win32", reason="Needs POSIX signals.")


@pytest.fixture(scope="module")
def results():
    """Returns the output of `probe` by rank, using one network namespace per worker if possible."""
    addresses = [f"{processes.CLUSTER_SUBNET}.{n}:2222" for n in (1, 2)]
    tf_configs = processes.tf_configs(addresses if processes.can_isolate() else None)
    with processes.launcher(host_count=2) as start:
        chief, worker = (
            start("-m", "tests.training.distributed.probe", host=rank, TF_CONFIG=text)
            for rank, text in enumerate(tf_configs)
        )
        status, output = processes.finish(chief)
        worker.kill()
        outputs = [output, processes.finish(worker)[1]]
    assert status == 0, "\n".join(outputs)
    return [
        next(json.loads(line) for line in worker_output.splitlines() if line[:1] == "{")
        for worker_output in outputs
    ]


def assert_same_update(actual, expected):
    np.testing.assert_allclose(actual["values"], expected["values"], rtol=1e-5, atol=1e-6)
    assert actual["statistics"] == pytest.approx(expected["statistics"], rel=1e-4, abs=1e-6)
    assert actual["statistics"]["gradient_steps"] == 3


def test_two_workers_with_unequal_shards_match_single_process(results):
    assert_same_update(results[0]["workers"], results[0]["joined"])
    assert results[0]["workers"] == results[1]["workers"]


@pytest.mark.parametrize("boundary", ["gradient", "off"])
def test_two_devices_match_single_device(results, boundary):
    assert_same_update(results[1][f"devices, {boundary}"], results[0]["joined"])
    assert results[1]["mirrored on"] == ["CPU:0", "CPU:1"]


def test_workers_with_unequal_minibatch_counts_synchronize_kl_stop(results):
    assert results[0]["kl stop"] == results[1]["kl stop"]
    assert 0 < results[0]["kl stop"]["statistics"]["gradient_steps"] < 50


def test_nan_in_one_shard_stops_both_workers_without_update(results):
    assert results[0]["nan data"]["error"].startswith("Another worker met a NaN")
    assert results[1]["nan data"]["error"].startswith("NaN or infinity in reward")
    for worker_output in results:
        assert worker_output["nan data"]["values"] == worker_output["workers"]["values"]


def test_infinite_loss_in_one_worker_stops_both_workers(results):
    for worker_output in results:
        assert worker_output["nan loss"]["error"].startswith("The loss is NaN or infinite")


def test_exchange_delivers_all_states_to_all_workers(results):
    for worker_output in results:
        assert worker_output["exchange"] == [None, "xxx", [0, 1, 2, 3, 4]]


def test_unresponsive_worker_is_reported(results):
    assert results[0]["silence"].startswith("Lost worker 1 (")


@pytest.mark.skipif(not processes.can_isolate(), reason="Needs network namespaces.")
def test_worker_serves_only_its_own_address(results):
    expected = {
        processes.CLUSTER_SUBNET: "served",
        processes.SAME_LINK_SUBNET: "timeout",
        processes.OTHER_LINK_SUBNET: "refused",
    }
    assert [worker_output["peer responses"] for worker_output in results] == [expected, expected]
