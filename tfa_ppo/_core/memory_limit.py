"""Rejects allocations that exceed the available memory, before the OS kills the process."""

import contextlib
import decimal
import math
import mmap
import os
import sys
from pathlib import Path

import tree

from tfa_ppo._core import cgroups, spec_checks
from tfa_ppo._core.spec_checks import SpecNest
from tfa_ppo.errors import UserError

if sys.platform == "linux":
    import resource


def get_spec_bytes(specs: SpecNest) -> int:
    """Returns the bytes in one item of a nest of specs, counting an unknown dimension as 1."""
    return sum(
        math.prod(1 if size is None else size for size in spec.shape or ())
        * spec_checks.to_numpy_dtype(spec.dtype).itemsize
        for spec in tree.flatten(specs)
    )


def get_memory_limit() -> int:
    """Returns the bytes of RAM in this machine or cgroup, or else the size of the address space."""
    limits = [sys.maxsize, cgroups.get_memory_limit() or 0]
    with contextlib.suppress(AttributeError, OSError, ValueError):
        limits.append(os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES"))
    return min(size for size in limits if size > 0)


def check_memory(
    nbytes: int, subject: str, hint: str, *, process_count: int = 1, allocated_bytes: int = 0
) -> None:
    """Raises a `UserError` if `nbytes` exceeds the memory limit or a resource limit.

    Args:
        nbytes: The size of the allocation.
        subject: The subject of the error message.
        hint: The suggested fix, which ends the error message.
        process_count: How many processes `nbytes` is divided among. Resource limits apply to each.
        allocated_bytes: The part of `nbytes` that this process has already allocated.
    """
    limits = {"this machine has": get_memory_limit()}
    for name, free_bytes in _get_free_bytes_by_resource_limit().items():
        limits[f"{name} leaves"] = free_bytes * process_count + allocated_bytes
    source, available_bytes = min(limits.items(), key=lambda item: item[1])
    if nbytes > available_bytes:
        raise UserError(
            f"{subject} needs about {format_bytes(nbytes)} of memory, "
            f"but {source} {format_bytes(available_bytes)}; {hint}"
        )


def format_bytes(nbytes: int) -> str:
    """Returns a size in MB or GB. `nbytes` may exceed the range of a float."""
    if nbytes >= 1e21:
        return f"{decimal.Decimal(nbytes) / 10**9:.1e} GB"
    return f"{nbytes / 1e9:,.1f} GB" if nbytes >= 1e9 else f"{nbytes / 1e6:,.1f} MB"


def _get_free_bytes_by_resource_limit() -> dict[str, int]:
    """Returns how much more this process may allocate under each `ulimit` that is set."""
    free_bytes = {}
    if sys.platform == "linux":
        for name, statm_column in (("RLIMIT_AS", 0), ("RLIMIT_DATA", 5)):
            soft_limit, _ = resource.getrlimit(getattr(resource, name))
            if soft_limit != resource.RLIM_INFINITY:
                page_count = int(Path("/proc/self/statm").read_text().split()[statm_column])
                free_bytes[name] = max(soft_limit - page_count * mmap.PAGESIZE, 0)
    return free_bytes
