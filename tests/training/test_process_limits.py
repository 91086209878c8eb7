"""Counts of cores and processes respect the cgroup's limits."""

import os

import pytest

from tfa_ppo._core import cgroups, memory_limit
from tfa_ppo.environments.loading import EnvironmentSource
from tfa_ppo.environments.parallel_py_environment import ParallelPyEnvironment
from tfa_ppo.errors import UserError
from tfa_ppo.training.config import PPOConfig
from tfa_ppo.training.multi_run import scheduler
from tfa_ppo.training.runtime import process


@pytest.mark.parametrize(("quota", "expected"), [(None, 64), (0.5, 1), (2.5, 3), (100, 64)])
def test_cores_respects_cpu_quota(monkeypatch, quota, expected):
    monkeypatch.setattr(os, "process_cpu_count", lambda: 64)
    monkeypatch.setattr(cgroups, "get_cpu_limit", lambda: quota)
    assert process.get_core_count() == expected


@pytest.mark.parametrize(
    ("memory_bytes", "job_count", "expected"), [(10**12, 99, 8), (10**12, 3, 3), (2 * 10**9, 99, 2)]
)
def test_parallel_count_respects_cores_and_memory(monkeypatch, memory_bytes, job_count, expected):
    monkeypatch.setattr(process, "get_core_count", lambda: 8)
    monkeypatch.setattr(memory_limit, "get_memory_limit", lambda: memory_bytes)
    assert scheduler.choose_parallel_count(PPOConfig(), job_count) == expected


def test_process_counts_beyond_memory_raise_before_any_start(monkeypatch):
    monkeypatch.setattr(memory_limit, "get_memory_limit", lambda: 10**9)
    with pytest.raises(UserError, match="lower parallel=50"):
        scheduler.choose_parallel_count(PPOConfig(), 99, requested_count=50)
    with pytest.raises(UserError, match="1,000,000,000 worker processes"):
        EnvironmentSource("CartPole-v1").batched(10**9, workers=10**9)
    with pytest.raises(UserError, match="100 worker processes"):
        ParallelPyEnvironment([object] * 100)
