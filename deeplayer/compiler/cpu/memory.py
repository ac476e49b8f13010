"""Where a program's temporaries live: one arena, reused as they die."""

from __future__ import annotations

import threading
from collections import defaultdict
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from deeplayer.backend.arrays import CACHE_LINE, MOST_IDLE_BYTES, Array, Shape, aligned_zeros
from deeplayer.compiler.buffers.lifetimes import assign_offsets
from deeplayer.compiler.buffers.nodes import Access, Column
from deeplayer.compiler.buffers.symbol import Buffer, Symbol
from deeplayer.compiler.cpu.partition import ceiling
from deeplayer.compiler.cpu.phases import Phase
from deeplayer.compiler.cpu.stage import Stage

# Up to here a threaded program reuses no memory: a line that last belonged to another core costs
# more to take over than one in the shared cache.
_UNSHARED_BYTES = 8 << 20


@dataclass(eq=False)
class Allocation:
    """`size` bytes at `start`. A temporary that never leaves its task has one box's room for each
    thread, `private` bytes apart, and each task's offsets count from its `origins`."""

    size: int
    private: int = 0
    origins: Column = 0
    start: int = 0


class _Scratch(Buffer):
    """A temporary of which each thread has a copy."""


def create_scratch(shape: Shape, dtype: np.dtype[Any]) -> Symbol:
    """Memory for the tasks of one stage, each of which writes it before it reads it."""
    symbol = Symbol.new(shape, dtype)
    return replace(symbol, buffer=_Scratch(symbol.buffer.size))


def plan_arena(
    phases: Sequence[Phase], results: Collection[Buffer], threads: int, reserved: int
) -> tuple[dict[Buffer, Allocation], int]:
    """A home for each temporary that is not a result, and the arena's size."""
    stages: list[Stage] = []
    times: list[int] = []  # Stages that may overlap have the same.
    for phase in phases:
        times += [len(stages) + i * (phase.thread_count == 1) for i in range(len(phase.stages))]
        stages += phase.stages
    uses: dict[Buffer, list[tuple[int, Access]]] = defaultdict(list)
    for place, stage in enumerate(stages):
        for access in stage.accesses:
            if access.symbol.buffer.temporary and access.symbol.buffer not in results:
                uses[access.symbol.buffer].append((place, access))
    homes: dict[Buffer, Allocation] = {}
    taken = [0] * len(stages)  # Of each thread's own room, in each stage.
    reused: dict[Buffer, tuple[int, int, int]] = {}
    size = _whole_lines(reserved)
    for buffer, seen in uses.items():
        first, last, room = seen[0][0], seen[-1][0], _whole_lines(buffer.size)
        home = _private(stages[first], [a for _, a in seen], threads) if first == last else None
        if home is not None:
            home.start, taken[first] = taken[first], taken[first] + _whole_lines(home.size)
            homes[buffer] = home
        elif threads > 1 and size + room <= _UNSHARED_BYTES:
            homes[buffer], size = Allocation(buffer.size, start=size), size + room
        else:
            reused[buffer] = room, times[first], times[last]
    starts, size = assign_offsets(reused.values(), size)
    homes.update(
        {b: Allocation(b.size, start=start) for b, start in zip(reused, starts, strict=True)}
    )
    each = max(taken, default=0)
    for home in homes.values():
        if home.private:
            home.start, home.private = size + home.start, each
    return homes, size + threads * each


def _private(stage: Stage, accesses: Sequence[Access], threads: int) -> Allocation | None:
    view = accesses[0].symbol
    if isinstance(view.buffer, _Scratch):
        return Allocation(view.buffer.size, view.buffer.size)
    boxes = stage.boxes_over(view.shape)
    if boxes is None or not all(a.boxed and a.symbol == view for a in accesses):
        return None
    span = int(((boxes.extents - 1) @ np.array(view.steps, np.int64)).max()) + 1
    size = span * view.dtype.itemsize
    if stage.tasks == 1 or size * threads > 2 * view.buffer.size:
        return None
    return Allocation(size, size, boxes.offsets(view) + view.start)


def _whole_lines(size: int) -> int:
    return ceiling(size, CACHE_LINE) * CACHE_LINE


class _Arena(threading.local):
    """Each Python thread runs one program at a time, so all its programs share one arena."""

    memory: Array = np.empty(0, np.uint8)

    def grown(self, size: int) -> Array:
        memory = aligned_zeros((size,), np.uint8)
        if size <= MOST_IDLE_BYTES:
            self.memory = memory
        return memory


ARENA = _Arena()
