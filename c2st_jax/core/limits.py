"""The limits on what may be asked for, and the cores and memory that this process may use.

Each `MOST_` constant is a heuristic far above real use, and is checked before anything is allocated.
"""

import contextlib
import functools
import math
import os
import sys
from collections.abc import Iterator
from pathlib import Path, PurePosixPath

import psutil

from c2st_jax.core.fields import at_least

MOST_ROWS = 10**8  # of one sample
MOST_FEATURES = 10**7
MOST_SAMPLES = 256  # of one test
MOST_DENSE_CELLS = 5 * 10**8  # of a sparse matrix
MOST_CHARACTERS = 2 * 10**8  # of a column of text, in all the samples
MOST_SETTINGS = 10**6  # of a study
MOST_CELLS = 10**8  # of a study: its settings times its trials
MOST_PERMUTATIONS = 10**7
MOST_HSIC_PERMUTATIONS = 10**6
MOST_STEPS = 10**8  # of one training
MOST_UNITS = 10**6
MOST_LAYERS = 1000
MOST_TREES = 10**5
MOST_TREE_DEPTH = 10
MOST_LOCATIONS = 10**4
MOST_LANDMARKS = 10**5
MOST_MATRIX_FEATURES = 4096  # of ME and SCF with a full matrix
MOST_WORKERS = 4096
MOST_CHUNK_TRIALS = 2**20
MOST_GENERATORS = 10**4
MOST_RANKED_ROWS = 10**6
MOST_IMAGE_SIZE = 4096
FEATURE_COUNT = at_least(1, MOST_FEATURES)  # the rule for a problem's `d`

_CGROUP = Path("/sys/fs/cgroup")
_MEMBERSHIP = Path("/proc/self/cgroup")
_machine_memory = functools.cache(psutil.virtual_memory)


def check_limit(subject: str, count: int, unit: str, most: int, advice: str) -> None:
    if count > most:
        raise ValueError(f"{subject} has {count:,} {unit}, and the limit is {most:,}. {advice}")


def check_room(subject: str, needed: float, advice: str) -> None:
    """Raises an error if `needed` bytes are more than this process may use."""
    memory = host_memory()
    if needed > memory:
        raise ValueError(
            f"{subject} would take about {needed / 1e9:.3g} GB, and the limit is this process's {memory / 1e9:.3g} GB "
            f"of memory. {advice}"
        )


def core_count() -> int:
    """Returns the lesser of the cores that this process is bound to, as by SLURM's cpuset, and its CPU quota."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    version_1 = _container_limit(_CGROUP, "cpu", "cpu.cfs_quota_us", "cpu.cfs_period_us")
    return int(min(cores, version_1, _container_limit(_CGROUP, "cpu", "cpu.max")))


def host_memory() -> float:
    """Returns, in bytes, the least of the machine's memory, the control groups' and `ulimit -v`."""
    limits = [_container_limit(_CGROUP, "memory", name) for name in ("memory.max", "memory.limit_in_bytes")]
    if sys.platform != "win32":
        import resource

        limits.append(resource.getrlimit(resource.RLIMIT_AS)[0])
    return min(limit for limit in (_machine_memory().total, *limits) if limit > 0)


def _groups(root: Path, controller: str) -> Iterator[Path]:
    """Yields the folders of this process's control group and of its ancestors, whose limits all bind it.

    SLURM and systemd set limits some levels down. A container sees its own group as the root, and lacks the folders
    below. Version 2 has one tree, which is listed with no controller, and version 1 has a tree for each.
    """
    yield from (root, root / controller)
    with contextlib.suppress(OSError):  # Only Linux has control groups.
        for line in os.fsdecode(_MEMBERSHIP.read_bytes()).splitlines():
            controllers, _, path = line.partition(":")[2].partition(":")
            if not controllers or controller in controllers.split(","):
                innermost = PurePosixPath(path.lstrip("/"))
                trees = {root / controllers, root / controller} if controllers else {root}
                yield from (tree / group for tree in trees for group in (innermost, *innermost.parents))


@functools.cache
def _container_limit(root: Path, controller: str, *names: str) -> float:
    """Returns the tightest limit in these files of any group, or infinity. A second number is a CPU quota's period."""
    tightest = math.inf
    for group in _groups(root, controller):
        with contextlib.suppress(OSError, ValueError):  # "max" and -1 stand for no limit.
            amount, *period = (int(word) for name in names for word in (group / name).read_bytes().split())
            if amount > 0:
                tightest = min(tightest, math.ceil(amount / period[0]) if period else amount)
    return tightest
