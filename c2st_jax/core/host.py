"""The cores and the memory that this process may use."""

import functools
import math
import os
import sys
from pathlib import Path

_CGROUP = Path("/sys/fs/cgroup")


@functools.cache
def _container_limit(root: Path, *names: str) -> list[int]:
    """The numbers in these files of the control group, or none if there is no such limit."""
    try:
        numbers = [int(word) for name in names for word in (root / name).read_text().split()]
    except (OSError, ValueError):  # "max"
        return []
    return numbers if min(numbers, default=0) > 0 else []


def core_count() -> int:
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    quota = _container_limit(_CGROUP, "cpu.max") or _container_limit(
        _CGROUP, "cpu/cpu.cfs_quota_us", "cpu/cpu.cfs_period_us"
    )
    return min(cores, math.ceil(quota[0] / quota[1])) if quota else cores


def host_memory() -> float:
    """In bytes: the least of the machine's memory, the container's and `ulimit -v`. Infinite on Windows."""
    if sys.platform == "win32":
        return math.inf
    import resource

    container = _container_limit(_CGROUP, "memory.max") or _container_limit(_CGROUP, "memory/memory.limit_in_bytes")
    limits = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES"), resource.getrlimit(resource.RLIMIT_AS)[0]
    return min(limit for limit in (*limits, *container) if limit > 0)
