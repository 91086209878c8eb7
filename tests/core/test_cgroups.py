import pytest

from tfa_ppo._core import cgroups

VERSION_1 = {
    "cgroup": "4:memory:/docker/job\n2:cpu,cpuacct:/docker/job\n1:cpuset:/\n",
    "mountinfo": (
        "1 0 0:1 / / rw - ext4 /dev/sda rw\n"
        "2 1 0:2 /docker {root}/memory rw shared:1 - cgroup cgroup rw,memory\n"
        "3 1 0:3 / {root}/cpu rw - cgroup cgroup rw,cpu,cpuacct\n"
    ),
    "memory/memory.limit_in_bytes": "9223372036854771712\n",
    "memory/job/memory.limit_in_bytes": "5000\n",
    "memory/other/memory.limit_in_bytes": "1000\n",
    "cpu/docker/cpu.cfs_quota_us": "150000\n",
    "cpu/docker/cpu.cfs_period_us": "100000\n",
    "cpu/docker/job/cpu.cfs_quota_us": "-1\n",
    "cpu/docker/job/cpu.cfs_period_us": "100000\n",
}
VERSION_2 = {
    "cgroup": "0::/slice/job:1\n",
    "mountinfo": "2 1 0:2 / {root}/unified rw - cgroup2 cgroup2 rw\n",
    "unified/slice/memory.max": "5000\n",
    "unified/slice/cpu.max": "max 100000\n",
    "unified/slice/job:1/memory.max": "max\n",
    "unified/slice/job:1/cpu.max": "75000 50000\n",
}


@pytest.mark.parametrize(
    ("files", "expected"), [(VERSION_1, (5000, 1.5)), (VERSION_2, (5000, 1.5)), ({}, (None, None))]
)
def test_limits_are_minimum_over_cgroup_and_ancestors(tmp_path, monkeypatch, files, expected):
    for name, content in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(content.format(root=tmp_path))
    monkeypatch.setattr(cgroups, "_PROC_DIRECTORY", tmp_path)
    assert (cgroups.get_memory_limit(), cgroups.get_cpu_limit()) == expected
