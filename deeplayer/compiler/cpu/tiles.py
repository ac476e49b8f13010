"""The two register tiles that every product and convolution is made of.

Both compute c[i, j] = start[i, j] + Σ a[i, k] · b[k, j] over a nest of loops k, at any strides.
The outer tile keeps vectors along j and broadcasts `a`. The inner tile keeps vectors along the
innermost k, and adds up their lanes at the end.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from deeplayer.backend.arrays import CACHE_LINE
from deeplayer.compiler.buffers.nodes import Access, Column
from deeplayer.compiler.cpu.llvm.code import Variable
from deeplayer.compiler.cpu.llvm.pointer import Pointer
from deeplayer.compiler.cpu.llvm.target import lanes_of, target
from deeplayer.compiler.cpu.llvm.value import Value
from deeplayer.compiler.cpu.partition import Loop, ceiling
from deeplayer.compiler.cpu.prefetching import Prefetcher
from deeplayer.compiler.cpu.routine import Call, Routine, numbered

# A core starts two multiply-adds and two vector loads a cycle, and a multiply-add takes four.
_LATENCY = 4
MASKED_STORE_CYCLES = 6
UNROLLING = 2  # It gains a tenth where another hardware thread shares the core.
_OUTER_TILES = {
    "avx512": [
        *((rows, 4) for rows in (6, 5, 4, 3, 2, 1)),
        *((8, 3), (7, 3), (8, 2), (7, 2), (12, 2), (8, 1), (12, 1)),
    ],
    "avx2": [(6, 2), (5, 2), (4, 2), (4, 3), (3, 3), (2, 4), (1, 4), (8, 1)],
    # Four lanes a vector, and past seven rows each one costs an addition: wide and short.
    "neon": [
        (4, 6),
        (4, 5),
        (6, 4),
        (5, 4),
        (4, 4),
        (7, 3),
        (3, 6),
        (2, 8),
        (1, 8),
        (8, 2),
        (8, 1),
    ],
}
_INNER_TILES = {
    32: [(4, 6), (6, 4), (5, 5), (4, 4), (3, 5), (2, 8), (1, 9), (1, 8), (1, 4)],
    16: [(3, 4), (3, 3), (2, 5), (2, 4), (1, 9), (1, 8), (1, 4)],
}


HAS_PAIRS = ContextVar("has_pairs", default=False)


@contextmanager
def use_pairs() -> Iterator[None]:
    """In the block, each element of a tile's `a` and `b` is a pair of bfloat16 numbers."""
    token = HAS_PAIRS.set(True)
    try:
        yield
    finally:
        HAS_PAIRS.reset(token)


@dataclass(frozen=True)
class Tile:
    """`rows` × `columns` registers, and its cycles on the product that it was chosen for."""

    rows: int
    columns: int
    cycles: float


def _step_cycles(rows: int, columns: int) -> float:
    # The last term prefers fewer loads, which are slower than this when they miss the first cache.
    return max(rows * columns / 2, (rows + columns) / 2, _LATENCY) + (rows + columns) / 16


@functools.lru_cache(4096)
def outer_tile(m: int, n: int, k: int, dtype: np.dtype[Any]) -> Tile:
    """The quickest outer tile for an m × n result. Its columns are vectors."""

    def timed(rows: int, columns: int) -> Tile:
        whole, edge = divmod(n, columns * lanes_of(dtype))
        widths = [(whole, columns), (edge > 0, ceiling(edge, lanes_of(dtype)))]
        # A panel too deep for the first-level cache comes at about half a line a cycle.
        streaming = 2.2 * target().vector_bytes / 64 * (k * columns * target().vector_bytes > 32768)
        steps = [max(_step_cycles(rows, w), streaming * w) for _, w in widths]
        row = sum(c * (k * s + rows * w + 10) for (c, w), s in zip(widths, steps, strict=True))
        row += rows * MASKED_STORE_CYCLES * (0 < edge < lanes_of(dtype))
        return Tile(rows, columns, ceiling(m, rows) * row)

    return min((timed(*tile) for tile in _OUTER_TILES[target().family]), key=lambda t: t.cycles)


@functools.lru_cache(4096)
def inner_tile(m: int, n: int, vectors: int) -> Tile:
    """The quickest inner tile for an m × n result whose sums run over `vectors` vectors."""

    def timed(rows: int, columns: int) -> Tile:
        each = vectors * (_step_cycles(rows, columns) + (rows + columns) / 8) + 5 * rows * columns
        return Tile(rows, columns, ceiling(m, rows) * ceiling(n, columns) * (each + 20))

    return min((timed(*tile) for tile in _INNER_TILES[target().registers]), key=lambda t: t.cycles)


def merged(loops: Sequence[Loop]) -> list[Loop]:
    """The same sum in fewer loops."""
    result: list[Loop] = []
    for loop in loops:
        size = int(np.max(loop.extents))
        if np.all(loop.extents == 1):
            continue
        steady = np.all(loop.extents == size)
        if result and steady and result[-1].steps == [step * size for step in loop.steps]:
            loop = Loop(result.pop().extents * size, loop.steps)
        result.append(loop)
    return result or [Loop.once(2)]


@dataclass(frozen=True)
class Side:
    """An operand of a tile, and its step from one row of the result to the next and one column."""

    access: Access
    row: int = 0
    column: int = 0
    # Dense rows along the sum that are hardly reused, so the tile prefetches the next ones.
    is_streamed: bool = False


def outer_call(
    tile: Tile,
    m: Column,
    n: Column,
    sums: Sequence[Loop],
    a: Side,
    b: Side,
    c: Side,
    start: Side | None = None,
    panel_step: int | None = None,
) -> Call:
    """`b` and `c` run along the columns. If `b` is in panels, `panel_step` leads to the next."""
    dtype = c.access.symbol.dtype
    width, loops = tile.columns * lanes_of(dtype), merged(sums)
    longest = max(loops, key=lambda loop: np.mean(loop.extents))
    if np.mean(loops[-1].extents) < np.mean(longest.extents) / 1.5:
        loops = [*(loop for loop in loops if loop is not longest), longest]
    rests = np.atleast_1d(n) % width
    edge = ceiling(int(rests.max()), lanes_of(dtype))
    unmasked = int(rests[rests > 0].min()) // lanes_of(dtype) if edge else 0
    starts = None if start is None else "same" if start.column == 0 else "run"
    pointers, integers = _operands(m, n, loops, a=a, b=b, c=c, start=start)
    integers["panel_step"] = width if panel_step is None else panel_step
    whole = tile.columns if np.max(n) >= width else 0
    settings = tile.rows, whole, edge, unmasked, len(loops), starts, HAS_PAIRS.get()
    tile_counts = -(-np.atleast_1d(m) // tile.rows) * -(-np.atleast_1d(n) // width)
    step_counts = math.prod((loop.extents for loop in loops), start=tile_counts)
    return Call(
        _outer,
        dtype,
        (*settings, a.is_streamed, b.is_streamed),
        pointers,
        integers,
        None,
        step_counts,
    )


def specialize_steps(call: Call) -> Call:
    """`call` to the outer tile, unrolled, with the steps of its one loop as constants. Other steps
    compile another routine, so they should not depend on a batch size."""
    constants = tuple((name, call.integers[name]) for name in ("a_step0", "b_step0"))
    return replace(call, write=_specialized_outer, settings=(constants, *call.settings))


def _specialized_outer(code: Routine, constants: Sequence[tuple[str, int]], *settings: Any) -> None:
    _outer(code.bind({}, dict(constants)), *settings, unrolling=UNROLLING)


def inner_call(
    tile: Tile,
    m: Column,
    n: Column,
    sums: Sequence[Loop],
    a: Side,
    b: Side,
    c: Side,
    start: Side | None = None,
    columns: Access | None = None,
) -> Call:
    """`a` and `b` run along the last of `sums`. `columns` lists b's offset for each column."""
    pointers, integers = _operands(m, n, sums, a=a, b=b, c=c, start=start)
    if columns is not None:
        pointers["columns"] = columns
    settings = tile.rows, tile.columns, len(sums), HAS_PAIRS.get(), b.is_streamed
    return Call(_inner, c.access.symbol.dtype, settings, pointers, integers)


def _operands(
    m: Column, n: Column, loops: Sequence[Loop], **sides: Side | None
) -> tuple[dict[str, Access], dict[str, Column]]:
    present = {name: side for name, side in sides.items() if side is not None}
    integers = {"m": m, "n": n} | numbered("extent", [loop.extents for loop in loops])
    for name, side in present.items():
        integers |= {f"{name}_row": side.row, f"{name}_column": side.column}
    for index, name in enumerate("ab"):
        integers |= numbered(f"{name}_step", [loop.steps[index] for loop in loops])
    return {name: side.access for name, side in present.items()}, integers


def _offset(code: Routine, name: str, indices: Sequence[Value]) -> Value:
    return code.dot(indices, code.series(f"{name}_step", len(indices)))


def _clamped(first: Value, count: int, stop: Value) -> list[Any]:
    """A tile that hangs over the edge repeats the last row, so nothing in it needs a branch."""
    return [first, *(np.minimum(first + i, stop - 1) for i in range(1, count))]


def _outer(
    code: Routine,
    rows: int,
    whole: int,
    edge: int,
    unmasked: int,
    depth: int,
    starts: str | None,
    has_pairs: bool = False,
    streams_a: bool = False,
    streams_b: bool = False,
    *,
    unrolling: int = 1,
) -> None:
    """`unrolling` pays only if the steps are constants: LLVM gives each other one a register."""
    pointers, sizes, lanes = code.pointers, code.integers, code.lanes
    prefetcher = Prefetcher(code)

    def visit_terms() -> Iterator[list[Value]]:
        *extents, length = code.series("extent", depth)
        for outer in code.nest(extents):
            unrolled = length & -unrolling
            for first in code.loop(unrolled, step=unrolling):
                if streams_a:
                    (pointers["a"] + ahead.value).prefetch(3)
                    ahead.value += pace * unrolling
                for index in range(unrolling):
                    yield [*outer, first + index]
                    if unrolling > 1:  # Loads that moved to an earlier term would spill totals.
                        code.do('fence syncscope("singlethread") seq_cst')
            for term in code.loop(length, unrolled) if unrolling > 1 else ():
                yield [*outer, term]

    def first_value(row: Value, column: Value, mask: Value | None) -> Any:
        if starts is None:
            return 0
        place = pointers["start"] + row * sizes["start_row"]
        return place.load() if starts == "same" else (place + column).load(lanes, mask)

    def panel(b: Pointer, column: Value, parts: Sequence[tuple[Any, Value | None]]) -> None:
        """`parts` has the offset and the mask of each vector."""
        places = [(column + offset, mask) for offset, mask in parts]
        for first in code.loop(band + band_rows, band, rows):
            prefetcher.start_tile()
            indices = _clamped(first, rows, sizes["m"])
            a_rows = [pointers["a"] + row * sizes["a_row"] for row in indices]
            totals = [
                [code.variable(first_value(row, *place), code.real, lanes) for place in places]
                for row in indices
            ]
            for k in visit_terms():
                a_offset, b_row = _offset(code, "a", k), b + _offset(code, "b", k)
                prefetcher.step()
                if streams_b:  # The panel after the next.
                    for at in range(0, whole * lanes, CACHE_LINE // code.real.itemsize):
                        (b_row + 2 * whole * lanes + at).prefetch(2)
                vectors = [(b_row + offset).load(lanes, mask) for offset, mask in parts]
                for a_row, row_totals in zip(a_rows, totals, strict=True):
                    accumulate(row_totals, a_row[a_offset].spread(lanes), vectors, has_pairs)
            for row, row_totals in zip(indices, totals, strict=True):
                for total, (at, mask) in zip(row_totals, places, strict=True):
                    (pointers["c"] + row * sizes["c_row"] + at).store(total.value, mask)

    count = sizes["n"] // (whole * lanes) if whole else code.value(0)
    # Streamed rows meet all the panels in turn, while the next ones are prefetched.
    band_rows = rows if streams_a else sizes["m"]
    pace = rows // np.maximum(count + (edge > 0), 1) + 1
    for band in code.loop(sizes["m"], step=rows) if streams_a else [code.value(0)]:
        ahead = code.variable((band + rows) * sizes["a_row"])
        if whole:
            for index in code.loop(count):
                panel(
                    pointers["b"] + index * sizes["panel_step"],
                    index * whole * lanes,
                    [(v * lanes, None) for v in range(whole)],
                )
        if edge:
            column = count * whole * lanes
            with code.when(column < sizes["n"]):
                rest = sizes["n"] - column
                parts: list[tuple[Any, Value | None]] = [(v * lanes, None) for v in range(unmasked)]
                for v in range(unmasked, edge):
                    if unmasked:  # A vector that would cross the edge overlaps the one before it.
                        parts.append(((rest - lanes).clip(None, v * lanes), None))
                    else:
                        parts.append((v * lanes, code.first(rest - v * lanes, lanes)))
                panel(pointers["b"] + count * sizes["panel_step"], column, parts)


def _inner(
    code: Routine,
    rows: int,
    columns: int,
    depth: int,
    has_pairs: bool = False,
    streams_b: bool = False,
) -> None:
    pointers, sizes, lanes = code.pointers, code.integers, code.lanes
    *outer_extents, length = code.series("extent", depth)
    for first_column in code.loop(sizes["n"], step=columns):
        js = _clamped(first_column, columns, sizes["n"])
        listed = pointers.get("columns")
        b_rows = [pointers["b"] + (listed[j] if listed else j * sizes["b_column"]) for j in js]
        # The prefetches of one tile's columns are spread over the passes through the rows.
        ahead = code.variable((first_column + columns) * sizes["b_column"])
        pace = columns * lanes // ((sizes["m"] + rows - 1) // rows) + 1
        for first_row in code.loop(sizes["m"], step=rows):
            indices = _clamped(first_row, rows, sizes["m"])
            a_rows = [pointers["a"] + i * sizes["a_row"] for i in indices]
            totals = [[code.variable(0, code.real, lanes) for _ in js] for _ in indices]
            for k in code.nest(outer_extents):
                a_offset, b_offset = _offset(code, "a", k), _offset(code, "b", k)
                for at, mask in code.vectors(length, lanes):
                    if streams_b:
                        (pointers["b"] + ahead.value).prefetch(3)
                        ahead.value += pace
                    vectors = [(row + (b_offset + at)).load(lanes, mask) for row in b_rows]
                    for a_row, row_totals in zip(a_rows, totals, strict=True):
                        factor = (a_row + (a_offset + at)).load(lanes, mask)
                        accumulate(row_totals, factor, vectors, has_pairs)
            sums = []
            for i, row_totals in zip(indices, totals, strict=True):
                for j, total in zip(js, row_totals, strict=True):
                    value = total.value.fold(np.add)
                    if "start" in pointers:
                        value += pointers["start"][
                            i * sizes["start_row"] + j * sizes["start_column"]
                        ]
                    sums.append((i * sizes["c_row"] + j * sizes["c_column"], value))
            for offset, value in sums:  # Only now: `start` may be `c`, and rows may repeat.
                pointers["c"][offset] = value


def accumulate(
    totals: Sequence[Variable], factor: Value, vectors: Sequence[Value], has_pairs: bool = False
) -> None:
    for total, vector in zip(totals, vectors, strict=True):
        total.value = (
            dot_pairs(total.value, factor, vector) if has_pairs else total.value + factor * vector
        )


def dot_pairs(total: Value, a: Value, b: Value) -> Value:
    """`total` plus the dot product of the two bfloat16 numbers in each lane of `a` and of `b`."""
    code, halves = total.code, f"<{2 * total.lanes} x bfloat>"
    operands = [(halves, code.emit(f"bitcast {x} to {halves}")) for x in (a, b)]
    name = "aarch64.neon.bfdot.v4f32.v8bf16"
    if total.lanes > 4:
        name = f"x86.avx512bf16.dpbf16ps.{32 * total.lanes}"
    return total.derive(code.call(total.type, f"llvm.{name}", total.typed, *operands))
