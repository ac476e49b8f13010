"""`Phase`: the work between two barriers. Small stages that are independent share one."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from deeplayer.backend.arrays import Array
from deeplayer.compiler.cpu.stage import PARALLEL_CYCLES, AccessHistory, Stage

# A larger stage keeps a phase to itself, so that each thread finds its own part of it in its cache.
_MOST_MERGED_CYCLES = 4 * PARALLEL_CYCLES  # For each thread.
_MOST_PHASES_MOVED = 4  # Moving a stage further ahead would keep its results alive for longer.
_TASKS_PER_THREAD = 2


@dataclass(eq=False)
class Phase:
    """With one thread, the stages run in order. With more, they must be independent."""

    stages: list[Stage]
    thread_count: int

    def assign_tasks(self) -> list[list[tuple[Stage, range]]]:
        """For each task of the phase, the tasks of its stages that it runs."""
        if self.thread_count == 1:
            return [[(stage, range(stage.tasks)) for stage in self.stages]]
        groups = [(stage, tasks) for stage in self.stages for tasks in _list_groups(stage)]
        if len(self.stages) == 1:
            return [[group] for group in groups]
        # Threads take equal numbers of tasks, so the groups are merged by equal costs. A thread
        # gets the same part of each stage that it would get alone, which is likely in its cache.
        count = _TASKS_PER_THREAD * self.thread_count
        costs = np.array([len(tasks) * (s.cycles / s.tasks + 1) for s, tasks in groups])
        positions = np.array(
            [(2 * tasks.start + len(tasks)) / (2 * s.tasks) for s, tasks in groups]
        )
        is_small = np.array([s.tasks < count for s, _ in groups])
        positions[is_small] = _compute_midpoints(costs[is_small])
        order = np.argsort(positions, kind="stable")
        cuts = np.searchsorted(_compute_midpoints(costs[order]), np.arange(1, count) / count)
        return [[groups[index] for index in sorted(part)] for part in np.split(order, cuts)]


def _list_groups(stage: Stage) -> list[range]:
    bounds = range(stage.tasks + 1) if stage.groups is None else stage.groups.tolist()
    return list(itertools.starmap(range, itertools.pairwise(bounds)))


def _compute_midpoints(costs: Array) -> Array:
    """The middle of each cost, as a fraction of them all."""
    midpoints: Array = (np.cumsum(costs) - costs / 2) / costs.sum()
    return midpoints


def count_useful_threads(stages: Sequence[Stage], thread_count: int) -> int:
    """A barrier's cost grows with its threads, so n of them are best for about n² times that."""
    cycles, task_count = sum(s.cycles for s in stages), sum(s.tasks for s in stages)
    longest = max(stage.cycles / stage.tasks for stage in stages)
    if cycles - longest < PARALLEL_CYCLES / 2:
        return 1
    return min(thread_count, task_count, int(math.sqrt(8 * cycles / PARALLEL_CYCLES)))


def group_phases(stages: Sequence[Stage], thread_count: int) -> list[Phase]:
    if sum(stage.cycles for stage in stages) < PARALLEL_CYCLES or thread_count == 1:
        return [Phase(list(stages), 1)]
    phases: list[Phase] = []
    for group in _group_independent(stages, thread_count * _MOST_MERGED_CYCLES):
        useful_count = count_useful_threads(group, thread_count)
        if phases and phases[-1].thread_count == useful_count == 1:
            phases[-1].stages += group
        else:
            phases.append(Phase(group, useful_count))
    return phases


def _postpone_checks(stages: Sequence[Stage]) -> Iterator[Stage]:
    """Checks wait for products, reductions and formulas that only write temporaries, which are safe
    on any values. So the reductions for a series of checks share a phase."""
    checks: list[Stage] = []
    for stage in stages:
        if stage.checks:
            checks.append(stage)
            continue
        if checks:
            read = {access.symbol.buffer for check in checks for access in check.accesses}
            written = [access.symbol.buffer for access in stage.accesses if access.writes]
            if stage.boxes is None or not all(x.temporary and x not in read for x in written):
                yield from checks
                checks = []
        yield stage
    yield from checks


def _group_independent(stages: Sequence[Stage], most_cycles: float) -> list[list[Stage]]:
    groups: list[list[Stage]] = []
    history, first_open = AccessHistory(), 0
    for stage in _postpone_checks(stages):
        accesses = stage.accesses
        if stage.checks or stage.nested_thread_count > 1 or stage.cycles > most_cycles:
            index, first_open = len(groups), len(groups) + 1
        else:
            earliest = history.find_last_conflict(accesses) + 1
            index = max(earliest, first_open, len(groups) - _MOST_PHASES_MOVED)
        if index == len(groups):
            groups.append([])
        groups[index].append(stage)
        history.record(accesses, index)
    return groups
