"""How much memory and how many cores this job may use, which a scheduler or a container often sets below the host's."""

import math
import os
import resource
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import cache, wraps
from pathlib import Path, PurePosixPath
from typing import ParamSpec, TypeVar

from pagestore.errors import LimitError

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")

_MEMBERSHIPS = Path("/proc/self/cgroup")
_GROUPS = Path("/sys/fs/cgroup")
_MOST_THREADS = 8
# A thread's stack, its share of the allocator and the pages that it works on all count against the limit.
_BYTES_FOR_A_THREAD = 128 << 20


def memory_limit() -> int:
    """The bytes that this process may use: the least of the host's memory, its cgroups' limits and its ulimits."""
    limits = [_memory_of_the_job()]
    for kind in (resource.RLIMIT_DATA, resource.RLIMIT_AS):
        if (soft := resource.getrlimit(kind)[0]) != resource.RLIM_INFINITY:
            limits.append(soft)
    return min(limits)


@cache
def _memory_of_the_job() -> int:
    """Read once, since it would take longer than all the rest of opening a store."""
    files = "memory.max", "memory.high", "memory.limit_in_bytes"
    limits = _numbers(*(group / name for group in _cgroups("memory") for name in files))
    return min([*limits, os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")])


def naming_lack_of_memory(call: Callable[Arguments, Result]) -> Callable[Arguments, Result]:
    """Turn a `MemoryError` in a public call into a `LimitError` that says what to do."""

    @wraps(call)
    def guarded(*arguments: Arguments.args, **options: Arguments.kwargs) -> Result:
        with suppress(MemoryError):  # Outside the handler, the failed call's memory is free again.
            return call(*arguments, **options)
        raise LimitError(
            f"{call.__name__} ran out of memory, of which this job may use {memory_limit() >> 20:,} MiB. Nothing was "
            "lost. Raise the limit, or run it in a process that does not hold the state"
        )

    return guarded


def thread_limit() -> int:
    """How many threads are worth running at once, given this process's cores, CPU quota and memory."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    limits = [cores, _MOST_THREADS, memory_limit() // _BYTES_FOR_A_THREAD]
    for group in _cgroups("cpu"):
        share = _numbers(group / "cpu.max", group / "cpu.cfs_quota_us", group / "cpu.cfs_period_us")
        if len(share) == 2:  # The quota and its period. With no quota there is only the period.
            limits.append(math.ceil(share[0] / share[1]))
    return max(min(limits), 1)


def _cgroups(controller: str) -> Iterator[Path]:
    """The folders of this process's cgroup and of all above it, since each of their limits applies."""
    for line in _text(_MEMBERSHIPS).splitlines():
        _, controllers, path = line.split(":", 2)
        if not controllers or controller in controllers.split(","):  # Version 2 of cgroups lists no controllers.
            group = PurePosixPath(path.lstrip("/"))
            yield from (_GROUPS / controllers / level for level in (group, *group.parents))


def _numbers(*files: Path) -> list[int]:
    """The limits in these files. "No limit" is written as "max" or -1, and is left out."""
    return [int(word) for file in files for word in _text(file).split() if word.isdecimal()]


def _text(file: Path) -> str:
    with suppress(OSError):
        return os.fsdecode(file.read_bytes())
    return ""
