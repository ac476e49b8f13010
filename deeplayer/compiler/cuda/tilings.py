"""The ways to cut a product into tiles, and an estimate of the time of each."""

from __future__ import annotations

import itertools
import math
from typing import NamedTuple

from deeplayer.compiler.cuda.source import THREADS
from deeplayer.compiler.cuda.teams import floor_power_of_two

# The estimates are in cycles of an H100. They rank the tilings, of which the best few are timed.
_MULTIPROCESSORS, _LOAD_LATENCY, _BLOCK_OVERHEAD, _LAUNCH_OVERHEAD = 132, 600, 400, 3500
_MOST_LOADS = 20  # Elements that a thread holds in registers for the next iteration.
_SIDES = (8, 16, 32, 64, 128, 256)


class Tiling(NamedTuple):
    """A block owns `rows` × `columns` results, and takes `depth` terms in an iteration. A thread
    owns `thread_rows` × 4 of them, for one slice of those terms. The whole sum is cut into
    `splits` parts, for separate blocks."""

    rows: int
    columns: int
    depth: int
    thread_rows: int
    splits: int

    @property
    def slices(self) -> int:
        return THREADS * self.thread_rows * 4 // (self.rows * self.columns)

    def __str__(self) -> str:
        return f"tile {self.rows}x{self.columns}x{self.depth} by {self.thread_rows}/{self.splits}"


def rank_tilings(
    shape: tuple[int, ...], term_count: int, itemsize: int, load_cost: float
) -> list[Tiling]:
    """The best tiling for each size of tile, from the fastest. `shape` is (batch, rows, columns),
    and `load_cost` is the cycles that a warp takes to locate and load an element."""
    best = []
    for rows, columns in itertools.product(_SIDES, repeat=2):
        thread_rows = 8 if rows * columns > 16 * THREADS else 4
        if not THREADS <= rows * columns <= 128 * THREADS // itemsize:
            continue
        depth = floor_power_of_two(_MOST_LOADS * THREADS * 4 // itemsize // (rows + columns))
        smallest = max(4 * THREADS * thread_rows * 4 // (rows * columns), 8)
        depth = max(min(depth, floor_power_of_two(2 * term_count - 1)), smallest)
        iterations = math.ceil(term_count / depth)
        splits = {
            math.ceil(iterations / math.ceil(iterations / n)) for n in _list_splits(iterations)
        }
        tilings = [Tiling(rows, columns, depth, thread_rows, n) for n in sorted(splits)]
        best.append(min((_estimate_cycles(t, shape, term_count, load_cost), t) for t in tilings))
    return [tiling for _, tiling in sorted(best)]


def _list_splits(iterations: int) -> list[int]:
    return [n for power in range(10) for n in (1 << power, 3 << power) if n <= iterations]


def _estimate_cycles(
    tiling: Tiling, shape: tuple[int, ...], term_count: int, load_cost: float
) -> float:
    rows, columns, depth, thread_rows, splits = tiling
    blocks = shape[0] * math.ceil(shape[1] / rows) * math.ceil(shape[2] / columns) * splits
    turns, iterations = math.ceil(blocks / _MULTIPROCESSORS), math.ceil(term_count / depth / splits)
    # A multiprocessor does 128 multiply-adds in a cycle, less what reading shared memory costs.
    arithmetic = rows * columns * depth / 128 * (1 + 2 / thread_rows)
    iteration = arithmetic + (rows + columns) * depth / 32 * load_cost
    # Two blocks are resident, and hide each other's latency.
    latency = math.ceil(turns / 2) * (iterations + 1) * _LOAD_LATENCY
    cycles = turns * (iterations * iteration + _BLOCK_OVERHEAD) + latency / 2
    return cycles + (splits > 1) * (_LAUNCH_OVERHEAD + splits * math.prod(shape) / 200)
