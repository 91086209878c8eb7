"""The memory and CPU limits of this process's Linux control groups, versions 1 and 2."""

import contextlib
import os
from collections.abc import Iterator
from pathlib import Path

_PROC_DIRECTORY = Path("/proc/self")


def get_memory_limit() -> int | None:
    """Returns the lowest limit in bytes of this cgroup and its ancestors, or None if unlimited."""
    limits = []
    for directory in _find_directories("memory"):
        for name in ("memory.max", "memory.limit_in_bytes"):
            with contextlib.suppress(OSError, ValueError):  # The file is absent, or holds "max".
                limits.append(int((directory / name).read_text()))
    return min((limit for limit in limits if limit > 0), default=None)


def get_cpu_limit() -> float | None:
    """Returns the lowest quota in cores of this cgroup and its ancestors, or None if unlimited."""
    limits = []
    for directory in _find_directories("cpu"):
        for names in (["cpu.max"], ["cpu.cfs_quota_us", "cpu.cfs_period_us"]):
            with contextlib.suppress(OSError, ValueError):  # The file is absent, or holds "max".
                quota, period = " ".join((directory / name).read_text() for name in names).split()
                limits.append(int(quota) / int(period))
    return min((limit for limit in limits if limit > 0), default=None)


def _find_directories(controller: str) -> Iterator[Path]:
    """Yields the directories of this process's cgroup and its mounted ancestors."""
    cgroup_paths = {}  # By file system type.
    for line in _read_lines("cgroup"):
        _, controllers, path = line.split(":", 2)
        if not controllers:
            cgroup_paths["cgroup2"] = Path(path)
        elif controller in controllers.split(","):
            cgroup_paths["cgroup"] = Path(path)
    for line in _read_lines("mountinfo"):
        mount_fields, _, file_system_fields = line.partition(" - ")
        file_system, *_, options = file_system_fields.split(" ")
        if file_system not in cgroup_paths:
            continue
        if file_system == "cgroup" and controller not in options.split(","):
            continue
        # A container may mount only its own subtree, whose path in the hierarchy is `root`.
        root, mount_point = mount_fields.split(" ")[3:5]
        cgroup_path = cgroup_paths[file_system]
        yield Path(mount_point)
        if cgroup_path.is_relative_to(root):
            relative_path = cgroup_path.relative_to(root)
            for ancestor in (relative_path, *relative_path.parents)[:-1]:
                yield mount_point / ancestor


def _read_lines(name: str) -> list[str]:
    """Returns the lines of `/proc/self/<name>`, or an empty list if it is unreadable."""
    try:
        return [os.fsdecode(line) for line in (_PROC_DIRECTORY / name).read_bytes().splitlines()]
    except OSError:  # Only Linux has /proc/self.
        return []
