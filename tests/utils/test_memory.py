import sys

import numpy as np
import pytest

from specs import control
from tfa_ppo._core import cgroups, memory_limit
from tfa_ppo.errors import UserError


def test_spec_bytes_sums_field_sizes():
    assert memory_limit.get_spec_bytes(control.CARTPOLE) == 16 + 8 + 4 * 4


def test_require_applies_cgroup_limit(monkeypatch):
    monkeypatch.setattr(cgroups, "get_memory_limit", lambda: 5_000_000)
    memory_limit.check_memory(5_000_000, "this", "shrink it")
    with pytest.raises(UserError, match=r"this needs about 6\.0 MB .* has 5\.0 MB; shrink it"):
        memory_limit.check_memory(6_000_000, "this", "shrink it")


def test_require_rejects_size_beyond_float_range():
    with pytest.raises(UserError, match=r"about 1\.0e\+391 GB"):
        memory_limit.check_memory(10**400, "this", "shrink it")


@pytest.mark.skipif(sys.platform != "linux", reason="Reads /proc.")
@pytest.mark.parametrize(("name", "field"), [("RLIMIT_AS", "VmSize"), ("RLIMIT_DATA", "VmData")])
def test_require_rejects_size_above_resource_limit(name, field):
    import resource

    with open("/proc/self/status") as status:
        [used_bytes] = [int(line.split()[1]) * 1024 for line in status if line.startswith(field)]
    original_limits = resource.getrlimit(getattr(resource, name))
    resource.setrlimit(getattr(resource, name), (used_bytes + 300 * 10**6, original_limits[1]))
    try:
        with pytest.raises(MemoryError):
            np.empty(400 * 10**6, np.uint8)
        with pytest.raises(UserError, match=f"{name} leaves"):
            memory_limit.check_memory(400 * 10**6, "this", "shrink it")
        memory_limit.check_memory(100 * 10**6, "this", "shrink it")
        memory_limit.check_memory(400 * 10**6, "this", "shrink it", process_count=4)
    finally:
        resource.setrlimit(getattr(resource, name), original_limits)
