"""A product that skips its left operand's zeros: ReLU outputs, their gradients, pixels, states.

A task keeps a panel of the right operand, 64 terms deep, in the first-level cache. For each group
of rows it counts the nonzeros, then either visits only those or runs a dense tile. Both add the
same terms in the same order, so the choice changes no result. A panel that holds NaN or infinity is
always taken densely, because zero times those is NaN.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import chain
from typing import Any

import numpy as np

from deeplayer.backend.arrays import CACHE_LINE
from deeplayer.backend.system import get_cache_size
from deeplayer.compiler.buffers.graph import graph
from deeplayer.compiler.buffers.nodes import Access, Column
from deeplayer.compiler.buffers.symbol import Symbol
from deeplayer.compiler.cpu.densities import estimate_densities
from deeplayer.compiler.cpu.layout import make_last_axis_contiguous
from deeplayer.compiler.cpu.llvm.instructions import where
from deeplayer.compiler.cpu.llvm.pointer import Pointer
from deeplayer.compiler.cpu.llvm.target import lanes_of, target
from deeplayer.compiler.cpu.llvm.value import BOOL, INT32, INT64, Value
from deeplayer.compiler.cpu.memory import create_scratch
from deeplayer.compiler.cpu.partition import TaskPartition, ceiling, pieces
from deeplayer.compiler.cpu.routine import Call, Routine
from deeplayer.compiler.cpu.stage import Stage, get_thread_count
from deeplayer.compiler.cpu.tiles import accumulate
from deeplayer.compiler.cpu.transposition import copy_block

_DEPTH = 64  # Terms in a panel: one bit of a row's mask each.
_MOST_TOTALS_BYTES = get_cache_size(2) // 2
_MOST_VECTORS = 12
_PANELS_PER_TASK = 6  # They share the work of finding the nonzeros.
_ROW_CYCLES_PER_VISIT = 1.5  # A row's fixed cost, over the nonzeros of a typical one.


def _dense_rows(code: Routine) -> int:
    """The dense tile's height. A group has a row for each lane, and the tile stays inside it."""
    return min(4, code.lanes)


def _visit_cycles(vectors: int) -> float:
    """One nonzero: a load for each multiply-add, and at least a multiply-add's latency."""
    return max((vectors + 1) / 2, 4)


def _vectors(n: int, dtype: np.dtype[Any]) -> int:
    """The panel's width. It must fit the first-level cache, and the registers."""
    most = min(_MOST_VECTORS, get_cache_size(1) * 5 // 6 // (_DEPTH * target().vector_bytes))
    count, multiple = ceiling(n, lanes_of(dtype)), min(get_thread_count(), 2)

    def estimate_cycles(vectors: int) -> float:
        panels = ceiling(count, vectors)
        # Threads that share a panel each pack it.
        return (panels + 0.3 * (panels % multiple)) * (
            _visit_cycles(vectors) + _ROW_CYCLES_PER_VISIT
        )

    return min(range(4, most + 1), key=estimate_cycles)


def _row_blocks(m: int, panels: int, vectors: int) -> int:
    """Few, because a fused update is much faster on whole rows of a turned result."""
    threads, size = get_thread_count(), m * vectors * target().vector_bytes
    count = max(ceiling(size, _MOST_TOTALS_BYTES), min(ceiling(threads, panels), m // 32))
    return count + (panels * count % 2 if threads > 1 else 0)


def expected_cycles(a: Symbol, n: int) -> float:
    """What the product of `a` with n columns is likely to cost. The constants are Zen 5's."""
    (m, k), vectors = a.shape, _vectors(n, a.dtype)
    panels = ceiling(n, vectors * lanes_of(a.dtype))
    densities = np.array(estimate_densities(a.buffer, graph(), len(graph().nodes)))
    blocks = ceiling(k, _DEPTH)
    sparse = 35 * blocks + k * densities * _visit_cycles(vectors)
    row = np.minimum(sparse, 22 * blocks + 0.6 * k * vectors)
    packing = 9 * k * vectors * _row_blocks(m, panels, vectors)
    return panels * (packing + m * float(row.mean()) + 12 * m * vectors)


def skipping_product(a: Symbol, b: Symbol, start: Symbol | None, turned: bool) -> Symbol:
    """`start + a @ b`, row-major, or if `turned` its transpose, row-major."""
    (m, k), n, lanes = a.shape, b.shape[1], lanes_of(a.dtype)
    a, b = (x if 1 in x.steps else make_last_axis_contiguous(x) for x in (a, b))
    result = Symbol.new((n, m) if turned else (m, n), a.dtype)
    c, vectors = result.T if turned else result, _vectors(n, a.dtype)
    threads, panels = get_thread_count(), ceiling(n, vectors * lanes)
    across = min(panels, ceiling(panels, _PANELS_PER_TASK * threads) * threads)
    cuts = [pieces(m, _row_blocks(m, across, vectors), lanes), pieces(n, across, vectors * lanes)]
    boxes = TaskPartition.grid((m, n), cuts, (1, 0))
    row, column = boxes.starts.T
    pointers = {
        "a": Access(a, row * a.steps[0]),
        "b": Access(b, column * b.steps[1]),
        "c": Access(result, boxes.offsets(c), writes=True, boxed=True),
    }
    padded_rows = ceiling(int(cuts[0][1].max()), lanes) * lanes
    mask_count = ceiling(k, _DEPTH) * padded_rows
    pointers["totals"] = Access(
        create_scratch((padded_rows, vectors * lanes), a.dtype), writes=True
    )
    pointers["masks"] = Access(create_scratch((mask_count,), INT64), writes=True)
    if a.steps[1] != 1:
        copied_rows = mask_count if across < panels else lanes
        pointers["blocks"] = Access(create_scratch((copied_rows, _DEPTH), a.dtype), writes=True)
    integers: dict[str, Column] = {"m": boxes.extents[:, 0], "n": boxes.extents[:, 1], "k": k}
    views = {"a": a, "b": b, "c": c}
    if start is not None:
        views["start"] = start = start if start.steps[1] == 1 else make_last_axis_contiguous(start)
        pointers["start"] = Access(start, boxes.offsets(start))
    integers |= {f"{name}_step": x.steps[x.steps[1] != 1] for name, x in views.items()}
    turns = tuple(x.steps[1] != 1 for x in (a, b, c))
    call = Call(_skipping, a.dtype, (vectors, *turns), pointers, integers)
    cycles = expected_cycles(a, n)
    graph().add(Stage([call], len(boxes), cycles, boxes.transpose((1, 0)) if turned else boxes))
    return result


def _skipping(code: Routine, vectors: int, a_turned: bool, b_turned: bool, c_turned: bool) -> None:
    """An operand that is turned runs down its columns. `step` leads from one run to the next."""
    pointers, sizes, lanes = code.pointers, code.integers, code.lanes
    m, width = sizes["m"], vectors * lanes
    totals, panel = pointers["totals"], code.scratch(_DEPTH * width)
    zero, padded_rows = code.value(0, code.real, lanes), (m + lanes - 1) & -lanes

    def locate(name: str, turned: bool, row: Any, column: Any) -> Pointer:
        step = sizes[f"{name}_step"]
        moved: Pointer = pointers[name] + (row + column * step if turned else row * step + column)
        return moved

    def add_panel(first: Value, left: Value, n: Value) -> None:
        depth, b_step = (sizes["k"] - first).clip(None, _DEPTH), sizes["b_step"]
        b, (runs, length) = locate("b", b_turned, first, left), (depth, n)[:: -1 if b_turned else 1]
        copy_block(code, b, b_step, panel, width, runs, length, b_turned)
        finite, pace = _is_finite(code, panel, depth, vectors), n * lanes // padded_rows + 1
        for top in code.loop(m, step=lanes):
            for run in code.loop(pace) if b_turned else ():
                _prefetch_terms(b + (top // lanes * pace + run).clip(None, n - 1) * b_step + _DEPTH)
            rows, a = (m - top).clip(None, lanes), locate("a", a_turned, top, first)
            index = first // _DEPTH * padded_rows + top
            masks = pointers["masks"] + index
            steps: tuple[Any, int, Any] = sizes["a_step"], 1, sizes["a_step"]
            if a_turned:  # The copy is kept only if there are more panels to use it.
                block = pointers["blocks"] + where(sizes["n"] > width, index * _DEPTH, 0)
                with code.when(left == 0):
                    _stage_columns(code, a, rows, depth, block, masks)
                a, steps = block, (1, lanes, _DEPTH)
            visits = masks.load(lanes).intrinsic("ctpop").fold(np.add)
            # In half cycles. A row's loop ends on a branch that cannot be predicted.
            sparse = (
                visits * int(2 * _visit_cycles(vectors) + 1) + rows * 30 < rows * depth * vectors
            )
            group = _Group(code, a, steps, panel, totals + top * width, vectors)
            with code.when(sparse & finite):
                group.visit_nonzeros(rows, masks)
            with code.when(~(sparse & finite)):
                group.multiply(rows, depth)

    if not a_turned:
        _mark_rows(code, padded_rows)
    for left in code.loop(sizes["n"], step=width):
        n = (sizes["n"] - left).clip(None, width)
        for at in code.loop(padded_rows * width, step=lanes):
            (totals + at).store(zero)
        with code.when(n < width):
            for at in code.loop(_DEPTH * width, step=lanes):
                (panel + at).store(zero)
        if "start" in pointers:
            copy_block(code, pointers["start"] + left, sizes["start_step"], totals, width, m, n)
        for first in code.loop(sizes["k"], step=_DEPTH):
            add_panel(first, left, n)
        c = locate("c", c_turned, 0, left)
        copy_block(code, totals, width, c, sizes["c_step"], m, n, c_turned)


def _prefetch_terms(first: Pointer) -> None:
    for at in range(0, _DEPTH, CACHE_LINE // first.dtype.itemsize):
        (first + at).prefetch()


def _is_finite(code: Routine, panel: Pointer, depth: Value, vectors: int) -> Any:
    sums = [code.variable(0, code.real, code.lanes) for _ in range(vectors)]
    for k in code.loop(depth):
        for v, total in enumerate(sums):
            total.value += (panel + (k * vectors + v) * code.lanes).load(code.lanes)
    return sum(total.value * 0 for total in sums).fold(np.add) == 0  # type: ignore[union-attr]


def _mark_rows(code: Routine, row_count: Value) -> None:
    """Write a mask of nonzeros for each panel of each row. Rows past the last have none."""
    sizes = code.integers
    for row in code.loop(row_count):
        a, length = (
            code.pointers["a"] + row * sizes["a_step"],
            where(row < sizes["m"], sizes["k"], 0),
        )
        masks = code.pointers["masks"] + row
        for first in code.loop(length & -_DEPTH, step=_DEPTH):
            _prefetch_terms(a + first + 8 * _DEPTH)
            masks[first // _DEPTH * row_count] = ((a + first).load(_DEPTH) != 0).bits()
        for first in code.loop(sizes["k"], length & -_DEPTH, _DEPTH):
            terms = (a + first).load(_DEPTH, code.first(length - first, _DEPTH))
            masks[first // _DEPTH * row_count] = (terms != 0).bits()


def _stage_columns(
    code: Routine, a: Pointer, rows: Value, depth: Value, block: Pointer, masks: Pointer
) -> None:
    """Copy a group of rows to `block`, and write the masks of their nonzeros."""
    lanes = code.lanes
    step, line = code.integers["a_step"], CACHE_LINE // code.real.itemsize
    mask = code.value(0, INT64, lanes)
    for low in range(0, _DEPTH, 32):  # Marks of 32 bits take one register, as the values do.
        marks, stop = code.variable(0, INT32, lanes), depth.clip(low, low + 32)
        for whole in (True, False):
            with code.when((rows == lanes) == whole):
                active = None if whole else code.first(rows, lanes)
                for count in code.loop(stop - low):
                    k = stop - 1 - count
                    vector = (a + k * step).load(lanes, active)
                    (a + k * step + line).prefetch()
                    (block + k * lanes).store(vector)
                    marks.value = marks.value + marks.value + (vector != 0).astype(INT32)
        mask |= marks.value.view(np.uint32).astype(INT64) << low
    masks.store(mask)


@dataclass(frozen=True)
class _Group:
    """Adds `block @ panel` to `totals`, for a group of rows."""

    code: Routine
    block: Pointer
    steps: tuple[Any, int, Any]  # Between rows, between terms, and between runs in memory.
    panel: Pointer
    totals: Pointer
    vectors: int

    def visit_nonzeros(self, rows: Value, masks: Pointer) -> None:
        code = self.code
        for row in code.loop(rows):
            self._prefetch_next_group(row)
            left = code.variable(masks[row])
            with (
                code.when(left.value != 0),
                self._tile([row], [row], range(self.vectors)) as add_term,
                code.while_(lambda: left.value != 0),  # noqa: B023
            ):
                add_term(left.value.intrinsic("cttz", code.value(True, BOOL)))
                left.value &= left.value - 1

    def multiply(self, rows: Value, depth: Value) -> None:
        parts = ceiling(self.vectors, 5 if target().registers > 16 else 3)
        for columns in np.array_split(range(self.vectors), parts):
            for top in self.code.loop(rows, step=_dense_rows(self.code)):
                indices = [top + i for i in range(_dense_rows(self.code))]
                for row in indices if columns[0] == 0 else ():
                    self._prefetch_next_group(row)
                sources = [index.clip(None, rows - 1) for index in indices]
                with self._tile(indices, sources, columns.tolist()) as add_term:
                    for k in self.code.loop(depth):
                        add_term(k)

    def _prefetch_next_group(self, row: Value) -> None:
        _prefetch_terms(self.block + (row + self.code.lanes) * self.steps[2])

    @contextmanager
    def _tile(
        self, rows: Sequence[Value], sources: Sequence[Value], columns: Sequence[int]
    ) -> Iterator[Callable[[Value], None]]:
        """Holds these totals in registers, and gives the function that adds term k to them."""
        code, lanes = self.code, self.code.lanes
        places = [[self.totals + (row * self.vectors + v) * lanes for v in columns] for row in rows]
        sums = [[code.variable(p.load(lanes), code.real, lanes) for p in line] for line in places]

        def add_term(k: Value) -> None:
            vectors = [(self.panel + (k * self.vectors + v) * lanes).load(lanes) for v in columns]
            for row, line in zip(sources, sums, strict=True):
                accumulate(
                    line, self.block[row * self.steps[0] + k * self.steps[1]].spread(lanes), vectors
                )

        yield add_term
        for place, total in zip(chain(*places), chain(*sums), strict=True):
            place.store(total.value)
