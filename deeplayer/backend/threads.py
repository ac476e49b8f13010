"""How many threads the kernels use."""

from __future__ import annotations

import operator
import os
from collections.abc import Callable, Hashable

from deeplayer.backend import system

MAX_THREAD_COUNT = 256
_VARIABLES = ("DEEPLAYER_NUM_THREADS", "OMP_NUM_THREADS", "NUMBA_NUM_THREADS")

on_change: list[Callable[[], None]] = []
_count: int | None = None


def get_num_threads() -> int:
    """The number of threads that large kernels are split over.

    By default it is the number of CPUs that this process may use, by affinity and by a container's
    quota, unless `DEEPLAYER_NUM_THREADS`, `OMP_NUM_THREADS` or `NUMBA_NUM_THREADS` is lower.
    """
    global _count
    if _count is None:
        _count = compute_default_thread_count()
    return _count


def set_num_threads(count: int) -> None:
    """Use `count` threads from now on.

    >>> import deeplayer as dl
    >>> before = dl.get_num_threads()
    >>> dl.set_num_threads(1); dl.get_num_threads()
    1
    >>> dl.set_num_threads(before)
    """
    global _count
    if not 1 <= operator.index(count) <= MAX_THREAD_COUNT:
        raise ValueError(
            f"the number of threads lies between 1 and {MAX_THREAD_COUNT}, got {count}"
        )
    _count = operator.index(count)
    discard_plans()


def discard_plans() -> None:
    """Something that all plans were built for has changed."""
    for notify in on_change:
        notify()


def describe_cpu_limits() -> dict[Hashable, int]:
    """The CPU count of each limit on this process: its affinity, and each cgroup's quota. Processes
    on one host that share a limit give it the same key."""
    cpus = system.get_available_cpus()
    return dict([(cpus, len(cpus)), *system.get_cpu_quotas().items()])


def compute_default_thread_count() -> int:
    limits = [*describe_cpu_limits().values(), MAX_THREAD_COUNT]
    for name in _VARIABLES:
        outermost = os.environ.get(name, "").split(",")[0].strip()  # OpenMP allows "4,2".
        if outermost.isdecimal() and int(outermost) > 0:
            return min(int(outermost), *limits)
    return min(limits)
