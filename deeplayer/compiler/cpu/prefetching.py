"""Software prefetching: while it multiplies, a routine fetches the lines that later work needs.

A convolution's task fetches the next task's blocks. Each product of a shard fetches the next one's
weights and gradients, which were last used by whichever thread updated them: between cores that
share no cache, a line takes hundreds of cycles, and a small product would wait for each.
"""

from __future__ import annotations

from collections.abc import Collection, Sequence
from dataclasses import replace

import numpy as np

from deeplayer.backend.arrays import CACHE_LINE
from deeplayer.backend.system import get_cache_size
from deeplayer.compiler.buffers.nodes import Access, Column
from deeplayer.compiler.buffers.symbol import Buffer, Symbol
from deeplayer.compiler.cpu.llvm.pointer import Pointer
from deeplayer.compiler.cpu.partition import ceiling
from deeplayer.compiler.cpu.routine import Call, Routine
from deeplayer.compiler.cpu.stage import Stage

_FEWEST_LINES = 16


def add_prefetches(stages: Sequence[Stage], remote: Collection[Buffer]) -> None:
    pending, previous = set(remote), None
    for stage in stages:
        accesses = [access for access in stage.accesses if access.symbol.buffer in pending]
        pending.difference_update(access.symbol.buffer for access in accesses)
        if previous is not None and accesses:
            target = max(accesses, key=lambda access: access.symbol.span)
            if _FEWEST_LINES * CACHE_LINE <= _count_bytes(target.symbol) <= get_cache_size(2) // 4:
                _prefetch_in(previous, target)
                previous = None
        if stage.calls[0].step_counts is not None:
            previous = stage


def _count_bytes(x: Symbol) -> int:
    return x.span * x.dtype.itemsize


def add_streams(call: Call, streams: Sequence[tuple[Access, Column]]) -> Call:
    """`call`, with each task prefetching from each access as many bytes as are paired with it."""
    assert call.step_counts is not None
    pointers, integers = dict(call.pointers), dict(call.integers)
    for index, (access, byte_counts) in enumerate(streams):
        name = f"stream{index}_{'written' if access.writes else 'read'}"
        pace = -(-byte_counts * len(streams) // np.maximum(call.step_counts, 1))
        pointers[name] = Access(access.symbol, access.offsets)
        integers[name] = np.minimum(pace, CACHE_LINE)
    return replace(call, pointers=pointers, integers=integers)


class Prefetcher:
    """Emits the prefetches of the streams that `add_streams` gave. A burst would stall the tile, so
    each step of its sum fetches at most one line, and the streams take turns from tile to tile."""

    def __init__(self, code: Routine) -> None:
        names = [name for name in code.pointers if name.startswith("stream")]
        self._for_writing = all(name.endswith("written") for name in names)
        self._streams = [
            (code.variable(code.pointers[name].address), code.variable(code.integers[name]))
            for name in names
        ]

    def start_tile(self) -> None:
        values = [(address.value, pace.value) for address, pace in self._streams]
        for (address, pace), following in zip(self._streams, values[1:] + values[:1], strict=True):
            address.value, pace.value = following

    def step(self) -> None:
        for address, pace in self._streams[:1]:
            Pointer.at(address.value).prefetch(2, self._for_writing)
            address.value += pace.value


def _prefetch_in(stage: Stage, target: Access) -> None:
    step_counts = np.broadcast_to(np.asarray(stage.calls[0].step_counts), stage.tasks)
    pace = ceiling(_count_bytes(target.symbol), int(step_counts.sum()))
    byte_counts = min(pace, CACHE_LINE) * step_counts
    offsets = (byte_counts.cumsum() - byte_counts) // target.symbol.dtype.itemsize
    stage.calls[0] = add_streams(stage.calls[0], [(replace(target, offsets=offsets), byte_counts)])
