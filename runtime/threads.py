"""Counts cores and memory, and prefetches on threads so that I/O overlaps with compute."""

import math
import os
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from itertools import islice
from pathlib import Path
from typing import TypeVar

import psutil

Item = TypeVar("Item")
Result = TypeVar("Result")

CGROUPS, OWN_CGROUPS = Path("/sys/fs/cgroup"), Path("/proc/self/cgroup")


def core_count() -> int:
    """The cores that this process may use, which a job scheduler or a container can limit."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    quotas = _cgroup_limits("cpu", ["cpu.cfs_quota_us", "cpu.cfs_period_us"], ["cpu.max"])
    return min([cores or 1, *(math.ceil(quota / period) for quota, period in quotas)])


def memory_limit() -> int:
    """The bytes of memory that this process may use."""
    limits = [psutil.virtual_memory().total]
    for file in "memory.max", "memory.high":
        limits += [limit for [limit] in _cgroup_limits("memory", ["memory.limit_in_bytes"], [file])]
    return min(limits)


def _cgroup_limits(controller: str, v1: list[str], v2: list[str]) -> Iterator[list[int]]:
    """The numbers in these files of this process's cgroup and its parents, if they set limits."""
    for line in OWN_CGROUPS.read_text().splitlines() if OWN_CGROUPS.exists() else ():
        _, controllers, group = line.split(":", 2)
        if controllers and controller not in controllers.split(","):
            continue
        files = v1 if controllers else v2  # Version 2 of cgroups names no controller.
        own = Path(group.lstrip("/"))
        for folder in own, *own.parents:
            with suppress(OSError, ValueError):  # No such file, or a limit of "max".
                text = " ".join((CGROUPS / controllers / folder / f).read_text() for f in files)
                if min(numbers := list(map(int, text.split()))) > 0:
                    yield numbers


def map_ahead(
    function: Callable[[Item], Result], items: Iterable[Item], threads: int, ahead: int
) -> Iterator[Result]:
    """Like `map`, on threads that stay at most `ahead` items in front of the caller."""
    pending: deque[Future[Result]] = deque()
    pool = ThreadPoolExecutor(threads)
    try:
        for item in items:
            pending.append(pool.submit(function, item))
            if len(pending) > ahead:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()
    finally:
        pool.shutdown(cancel_futures=True)


def in_batches(items: Iterable[Item], size: int) -> Iterator[list[Item]]:
    """Lists of `size` items. The last may be shorter."""
    remaining = iter(items)
    while batch := list(islice(remaining, size)):
        yield batch
