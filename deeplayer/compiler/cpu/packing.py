"""Outer tiles on operands that each task first packs into its thread's scratch memory.

Rows that lie far apart share a few cache sets and defeat the hardware's prefetcher. A packed block
of `b` stays in the second-level cache and is read in sequence, while each band of `a` is read once.
"""

from __future__ import annotations

import functools
from dataclasses import replace
from typing import Any

import numpy as np

from deeplayer.backend.system import get_cache_size
from deeplayer.compiler.buffers.nodes import Access
from deeplayer.compiler.cpu.llvm.value import Value
from deeplayer.compiler.cpu.memory import create_scratch
from deeplayer.compiler.cpu.partition import ceiling
from deeplayer.compiler.cpu.routine import Call, Routine
from deeplayer.compiler.cpu.tiles import UNROLLING, _outer
from deeplayer.compiler.cpu.transposition import copy_block

MOST_PACKED_BYTES = get_cache_size(2) * 9 // 16
_MOST_BOX_ELEMENTS = 32768  # A fused formula should find the box in the second-level cache.
# Packing an element takes as long as this many of its multiply-adds, and reading it a third.
_PACKING_COST = 6
_RUN_COST = 2400  # In multiply-adds: what a fused update loses on each partial row.
_SHARING_FACTOR = 1.15  # For threads whose parts of the result interleave in memory.
_BANDS_PER_STRIP = 8
_BAND_PADDING = 16  # Elements, for the overhang of the last store.
_PREFETCH_ROWS = 8


@functools.lru_cache(4096)
def count_boxes(
    shape: tuple[int, int, int, int],
    units: tuple[int, int],
    itemsize: int,
    packs_a: bool,
    by_columns: bool,
    thread_count: int,
) -> tuple[int, int]:
    """Into how many pieces to cut the rows and the columns, for a `shape` of (batch, m, k, n).
    Threads should take whole rows of the result, or whole columns if `by_columns`."""
    batch, m, k, n = shape
    row_units, column_units = ceiling(m, units[0]), ceiling(n, units[1])

    def estimate_cost(counts: tuple[int, int]) -> float:
        """In multiply-adds for each term, on the thread that has the most."""
        down, across = counts
        rows, columns = m / down, n / across
        row_cost = _PACKING_COST / (1 if packs_a else 3) + _RUN_COST / k * (across > 1)
        task_cost = rows * (columns + row_cost) + _PACKING_COST * columns
        largest = ceiling(row_units, down) * units[0] * ceiling(column_units, across) * units[1]
        imbalance = (largest - rows * columns) * (thread_count > 1)
        cost = ceiling(batch * down * across, thread_count) * task_cost + imbalance
        return cost * (_SHARING_FACTOR if batch * counts[by_columns] % thread_count else 1)

    fewest = ceiling(column_units, max(1, MOST_PACKED_BYTES // (k * units[1] * itemsize)))
    most, candidates = min(column_units, 4 * fewest + n // 64 + thread_count), []
    step = thread_count if most - fewest > 2 * thread_count + 64 else 1  # It bounds the search.
    for across in range(ceiling(fewest, step) * step, most + 1, step):
        least = min(row_units, ceiling(m * n, across * _MOST_BOX_ELEMENTS))
        candidates += [(d, across) for d in range(least, min(row_units + 1, least + thread_count))]
    return min(candidates, key=estimate_cost)


def add_packing(call: Call, width: int, b_column: int, packs_a: bool) -> Call:
    """`call` to the outer tile, with `b` packed into panels of `width`, and `a` into bands if
    `packs_a`. `b_column` is the step between the columns of `b`."""
    rows: Any = call.settings[0]
    k, n = (int(np.max(call.integers[name])) for name in ("extent0", "n"))
    sizes = {"panels": ceiling(n, width) * width * k}
    if packs_a:
        sizes["bands"] = _BANDS_PER_STRIP * (rows * k + _BAND_PADDING)
    scratch = {
        name: Access(create_scratch((size,), call.real), writes=True)
        for name, size in sizes.items()
    }
    return replace(
        call,
        write=_multiply_packed,
        settings=(width, b_column != 1, *call.settings),
        pointers=call.pointers | scratch,
        integers=call.integers | {"b_column": b_column},
    )


def _multiply_packed(code: Routine, width: int, b_turned: bool, rows: int, *settings: Any) -> None:
    pointers, sizes = code.pointers, code.integers
    m, k = sizes["m"], sizes["extent0"]
    _pack_panels(code, width, b_turned)
    packed = code.bind({"b": pointers["panels"]}, {"b_step0": width, "panel_step": k * width})
    if "bands" not in pointers:
        _outer(packed.bind({}, {"a_step0": 1}), rows, *settings, unrolling=UNROLLING)
        return
    band_size = rows * k + _BAND_PADDING
    for top in code.loop(m, step=_BANDS_PER_STRIP * rows):
        _pack_bands(code, top, rows, band_size)
        for band in code.loop(((m - top + rows - 1) // rows).clip(None, _BANDS_PER_STRIP)):
            first, names = top + band * rows, sorted(pointers.keys() & {"c", "start"})
            moved = {name: pointers[name] + first * sizes[f"{name}_row"] for name in names}
            moved["a"] = pointers["bands"] + band * band_size
            band_sizes = {"m": (m - first).clip(None, rows), "a_row": 1, "a_step0": rows}
            _outer(packed.bind(moved, band_sizes), rows, *settings, unrolling=UNROLLING)


def _pack_panels(code: Routine, width: int, is_turned: bool) -> None:
    b, panels, sizes = code.pointers["b"], code.pointers["panels"], code.integers
    k, n, step = sizes["extent0"], sizes["n"], sizes["b_column" if is_turned else "b_step0"]
    whole = code.value(0) if is_turned else n // width * width
    for term in () if is_turned else code.loop(k):
        for column in code.loop(whole, step=width):
            for at in range(0, width, code.lanes):
                source = b + term * step + column + at
                (source + _PREFETCH_ROWS * step).prefetch()
                (panels + column * k + term * width + at).store(source.load(code.lanes))
    for column in code.loop(n, whole, width):
        count, source = (n - column).clip(None, width), b + column * sizes["b_column"]
        runs, length = (count, k) if is_turned else (k, count)
        copy_block(code, source, step, panels + column * k, width, runs, length, is_turned)


def _pack_bands(code: Routine, top: Value, rows: int, band_size: Value) -> None:
    """A strip of column-major `a`. The end of each store is overwritten by the next term's."""
    a, sizes, lanes = code.pointers["a"] + top, code.integers, 1 << (rows - 1).bit_length()
    counts = [sizes["m"] - top - band * rows for band in range(_BANDS_PER_STRIP)]
    masks = [code.first(count, lanes) for count in counts]
    for is_whole in (True, False):
        with code.when((counts[-1] >= lanes) == is_whole):
            for term in code.loop(sizes["extent0"]):
                for band, mask in enumerate(masks):
                    source = a + term * sizes["a_step0"] + band * rows
                    if band % 2 == 0:
                        (source + _PREFETCH_ROWS * sizes["a_step0"]).prefetch()
                    target = code.pointers["bands"] + band * band_size + term * rows
                    target.store(source.load(lanes, None if is_whole else mask))
