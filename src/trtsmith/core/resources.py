"""The cores and the memory that this process may use. In a container, those are not the host's."""

import contextlib
import contextvars
import math
import os
from collections.abc import Iterator
from pathlib import Path, PurePosixPath

import psutil

_MEMBERSHIPS, _GROUPS = Path("/proc/self/cgroup"), Path("/sys/fs/cgroup")
# For cgroup v2 and v1: the limit, what is used, and the file cache in it that can be dropped.
_MEMORY = (
    ("memory.max", "memory.current", "inactive_file"),
    ("memory.limit_in_bytes", "memory.usage_in_bytes", "total_inactive_file"),
)

_jobs = contextvars.ContextVar[int | None]("jobs", default=None)


@contextlib.contextmanager
def limited_to(jobs: int | None) -> Iterator[None]:
    """Count no more cores than this within the block, and on the threads that it starts."""
    token = _jobs.set(jobs)
    try:
        yield
    finally:
        _jobs.reset(token)


def usable_cores() -> int:
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    limits = [cores or 1, _jobs.get()]
    for group in _groups("cpu"):
        match _words(group, "cpu.max", "cpu.cfs_quota_us", "cpu.cfs_period_us"):
            case [quota, period] if quota.isdigit():  # No limit is spelled "max", or -1.
                limits.append(math.ceil(int(quota) / int(period)))
    return min(filter(None, limits))


def free_memory() -> int:
    free = psutil.virtual_memory().available
    for group in _groups("memory"):
        for limit_file, used_file, cache in _MEMORY:
            match _words(group, limit_file, used_file):
                case [limit, used] if limit.isdigit():
                    words = _words(group, "memory.stat")
                    droppable = int(words[words.index(cache) + 1]) if cache in words else 0
                    free = min(free, max(0, int(limit) - int(used) + droppable))
    return free


def _groups(controller: str) -> Iterator[Path]:
    """Yield the folder of this process's cgroup, and of each above it, as all of them limit it."""
    with contextlib.suppress(OSError):
        for line in _MEMBERSHIPS.read_text().splitlines():
            _, controllers, path = line.split(":", 2)
            if not controllers or controller in controllers.split(","):
                own = PurePosixPath(path.lstrip("/"))
                root = _GROUPS / controller if controllers else _GROUPS
                yield from (root / each for each in (own, *own.parents))


def _words(group: Path, *files: str) -> list[str]:
    """Read those of the files that the group has."""
    words = []
    for name in files:
        with contextlib.suppress(OSError):
            words += (group / name).read_text().split()
    return words
