"""One loop for every element-wise formula."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from deeplayer.backend.arrays import CACHE_LINE
from deeplayer.compiler.buffers.nodes import Access, Column, Map
from deeplayer.compiler.buffers.symbol import POSITIONS, PositionBuffer, Symbol
from deeplayer.compiler.cpu.llvm.analysis import count_instructions
from deeplayer.compiler.cpu.llvm.target import lanes_of
from deeplayer.compiler.cpu.llvm.value import INT64, Value
from deeplayer.compiler.cpu.partition import Loop, TaskPartition, ceiling
from deeplayer.compiler.cpu.routine import Call, Routine, numbered
from deeplayer.compiler.cpu.stage import Stage, get_thread_count
from deeplayer.compiler.ir.expressions import results_of

# A box of a few operands stays in the first-level cache from one formula to the next.
BOX_ELEMENTS = 4096
_PREFETCH_DISTANCE = 128  # Elements. Tuned on Adam, between cores that share no cache.
_LENGTHS_OF_FOUR_CHAINS = range(20, 80)  # In instructions. Tuned on sigmoid and GELU.
_MIN_STREAMED_LENGTH = 256  # From here on, a whole line at a time is faster. Tuned on copies.
SHORT_SIZES = 2, 3, 4  # Steps, and lengths of an innermost axis, that shuffles can handle.


def kind_of(symbol: Symbol, inner_step: int) -> str:
    """How a vector of it is read. A short step is spelled out, so the code is compiled for it."""
    if isinstance(symbol.buffer, PositionBuffer):
        return "position"
    if inner_step in (-1, *SHORT_SIZES):
        return str(inner_step)
    return {0: "same", 1: "run"}.get(inner_step, "strided")


def cycles_of(node: Map) -> float:
    varying = sum(any(operand.symbol.steps) for operand in node.inputs + node.outputs)
    return (0.7 * varying + _length(node) / 4) * node.outputs[0].symbol.size / lanes_of(node.real)


def _length(node: Map) -> int:
    return count_instructions(node.formula, node.real, tuple(o.symbol.dtype for o in node.inputs))


def stage_of(node: Map) -> Stage:
    """A stage for a map that no other stage can take in."""
    boxes = TaskPartition.of_about(BOX_ELEMENTS, node.shape, node.order)
    return Stage([], len(boxes), cycles_of(node), boxes, absorbed=[node])


def call_of(node: Map, boxes: TaskPartition) -> Call:
    """The map's work on these boxes, which may be another's."""
    operands, indices = node.inputs + node.outputs, node.indices
    views = [operand.symbol for operand in operands]
    loops = boxes.loops(node.order[indices is not None :], views) or [Loop.once(len(views))]
    pointers, integers = {}, dict[str, Column]()
    for index, operand in enumerate(operands):
        offsets = boxes.offsets(operand.symbol)
        if operand.rows is not None:
            offsets = offsets - boxes.starts[:, 0] * operand.symbol.steps[0]
        writes, boxed = index >= len(node.inputs), operand.rows is None
        pointers[f"x{index}"] = Access(operand.symbol, offsets, writes, boxed)
    if indices is not None:
        loops.insert(0, Loop(boxes.extents[:, 0], [view.steps[0] for view in views]))
        pointers["indices"] = Access(indices, boxes.starts[:, 0] * indices.steps[0])
        integers["rows"] = min(o.rows for o in operands if o.rows is not None)
        integers["index_step"] = indices.steps[0]
    column_count = _count_columns(node, loops)
    if column_count > 1:
        integers |= numbered("column_step", loops.pop().steps)
    kinds = tuple(kind_of(view, step) for view, step in zip(views, loops[-1].steps, strict=True))
    indexed = tuple(operand.rows is not None for operand in operands)
    lanes = _choose_lanes(node, loops[-1]) if column_count == 1 else lanes_of(node.real)
    is_masked = bool(lanes > loops[-1].extents.min())
    # Other threads have read the weights that an update writes, and written its gradient's terms.
    is_update = any(operand.symbol.buffer.captured is not None for operand in node.outputs)
    prefetches = is_update and get_thread_count() > 1 and lanes >= lanes_of(node.real)
    if prefetches and len(loops) == column_count == 1 and indices is None and not is_masked:
        kinds = tuple(
            "uncached" if kind == "run" and _bypasses_cache(access, lanes) else kind
            for kind, access in zip(kinds, pointers.values(), strict=True)
        )
    settings = (
        node.formula,
        len(node.inputs),
        len(loops),
        kinds,
        indexed,
        lanes,
        is_masked,
        prefetches,
        column_count,
    )
    return Call(_map, node.real, settings, pointers, integers | loop_integers(loops, pointers))


def _bypasses_cache(access: Access, lanes: int) -> bool:
    """Between cores that share no cache, taking a line back from its readers is twice as slow as
    writing it to memory. Such stores must be aligned."""
    x = access.symbol
    if not (access.writes and x.buffer.is_replicated) or x.buffer.captured is None:
        return False
    addresses = x.buffer.captured.ctypes.data + (x.start + access.offsets) * x.dtype.itemsize
    return not np.any(addresses % min(lanes * x.dtype.itemsize, CACHE_LINE))


def _count_columns(node: Map, loops: Sequence[Loop]) -> int:
    """The length of the innermost loop if it is better unrolled, with vectors along the next one
    and results that are interleaved as they are stored. Otherwise 1."""
    if len(loops) < 2 or node.indices is not None:
        return 1
    (*_, rows, columns), lanes = loops, lanes_of(node.real)
    count = int(columns.extents.max())
    if count not in SHORT_SIZES or count >= lanes or columns.extents.min() < count:
        return 1
    steps = set(list(zip(rows.steps, columns.steps, strict=True))[len(node.inputs) :])
    return count if steps == {(count, 1)} and rows.extents.min() >= lanes else 1


def _choose_lanes(node: Map, loop: Loop) -> int:
    """The widest vector that the runs fill, with little work past their ends."""
    native, length, longest = lanes_of(node.real), _length(node), int(loop.extents.max())
    if longest < native:
        return 1 << longest.bit_length() - 1
    fits_registers = length in _LENGTHS_OF_FOUR_CHAINS and sum(map(bool, loop.steps)) <= 3
    lanes = native * (4 if fits_registers else width_for(length, loop, node.real))
    if longest >= _MIN_STREAMED_LENGTH:
        lanes = max(lanes, CACHE_LINE // node.real.itemsize)
    while (
        ceiling(longest, lanes) * lanes > 1.15 * ceiling(longest, native) * native
        or lanes > longest
    ):
        lanes //= 2
    return lanes


def width_for(length: int, loop: Loop, real: np.dtype[Any]) -> int:
    """How many registers make a vector. A long formula is one chain of dependent instructions,
    and a second beside it fills the waits."""
    return 2 if length >= 20 and loop.extents.max() >= 4 * lanes_of(real) else 1


def loop_integers(loops: Sequence[Loop], pointers: dict[str, Access]) -> dict[str, Column]:
    """What `Cursor`s and the loops around them read."""
    integers = numbered("extent", [loop.extents for loop in loops])
    for index in range(len(loops[0].steps)):
        integers |= numbered(f"step{index}_", [loop.steps[index] for loop in loops])
        if isinstance(pointers[f"x{index}"].symbol.buffer, PositionBuffer):
            integers["position_origin"] = np.asarray(POSITIONS.captured).ctypes.data
    return integers


class Cursor:
    """Operand number `index` of a routine, at the place that the outer loops have reached."""

    def __init__(
        self, code: Routine, index: int, kind: str, outer: Sequence[Value], column: int = 0
    ) -> None:
        *steps, self.step = code.series(f"step{index}_", len(outer) + 1)
        offset = code.dot(outer, steps)
        if column:
            offset += column * code.integers[f"column_step{index}"]
        self.code, self.kind = code, kind
        self.pointer = code.pointers[f"x{index}"] + offset
        if kind == "position":
            self.position = (self.pointer.address - code.integers["position_origin"]) >> 3

    @functools.cached_property
    def same(self) -> Value:
        return self.code.working(self.pointer.load()).spread(self.code.lanes)

    def reader(self) -> Callable[[Value, Value | None], Value]:
        """Reads the vector at a place of the innermost loop. Call this outside that loop."""
        lanes = self.code.lanes
        if self.kind == "same":
            same = self.same
            return lambda at, mask: same
        if self.kind == "position":
            first = self.position + self.code.lane_numbers(lanes, INT64) * self.step
            return lambda at, mask: first + at * self.step
        if self.kind == "run":
            return lambda at, mask: self.code.working((self.pointer + at).load(lanes, mask))

        def read_strided(at: Value, mask: Value | None) -> Value:
            first = self.pointer + at * self.step
            if self.kind != "strided" and mask is None and lanes > 1:
                return self.code.working(first.load_every(int(self.kind), lanes))
            return self.code.working(first.load(lanes, mask, self.step))

        return read_strided

    def write(self, at: Value, mask: Value | None, *columns: Any) -> None:
        value, *others = (self.code.value(x, self.pointer.dtype, self.code.lanes) for x in columns)
        if others:
            (self.pointer + at * self.step).store_interleaved([value, *others])
        elif self.kind == "run":
            (self.pointer + at).store(value, mask)
        elif self.kind == "uncached":
            (self.pointer + at).store_uncached(value)
        else:
            (self.pointer + at * self.step).store(value, mask, self.step)


def _map(
    code: Routine,
    formula: Callable[..., Any],
    inputs: int,
    depth: int,
    kinds: tuple[str, ...],
    indexed: tuple[bool, ...],
    lanes: int,
    is_masked: bool,
    prefetches: bool,
    column_count: int,
) -> None:
    code.lanes = lanes
    *outer_extents, length = code.series("extent", depth)
    for outer in code.nest(outer_extents):
        picked, valid = outer, code.value(1)
        if any(indexed):
            row = code.pointers["indices"][outer[0] * code.integers["index_step"]].astype(INT64)
            picked, valid = [row, *outer[1:]], (row >= 0) & (row < code.integers["rows"])
        with code.when(valid):
            cursors = [
                [
                    Cursor(code, index, kind, picked if indexed[index] else outer, column)
                    for index, kind in enumerate(kinds)
                ]
                for column in range(column_count)
            ]
            sources, outputs = [each[:inputs] for each in cursors], cursors[0][inputs:]
            _emit_run(code, formula, sources, outputs, length, is_masked, prefetches)


def _emit_run(
    code: Routine,
    formula: Callable[..., Any],
    inputs: Sequence[Sequence[Cursor]],
    outputs: Sequence[Cursor],
    length: Value,
    is_masked: bool,
    prefetches: bool,
) -> None:
    """`inputs` has the operands of each unrolled column."""
    readers = [[cursor.reader() for cursor in column] for column in inputs]

    def compute(at: Value, mask: Value | None = None) -> list[tuple[Any, ...]]:
        return [results_of(formula, [read(at, mask) for read in column]) for column in readers]

    def write(results: Sequence[Any], at: Value, mask: Value | None = None) -> None:
        for cursor, *columns in zip(outputs, *results, strict=True):
            cursor.write(at, mask, *columns)

    if is_masked:
        for at, mask in code.vectors(length, code.lanes):
            write(compute(at, mask), at, mask)
        return
    # Masked stores are slow or missing on most processors, so the last vector overlaps the one
    # before it. It is computed first, since an output may be an input.
    last = length - code.lanes
    last_results = compute(last)
    for at in code.loop(last, step=code.lanes):
        for cursor in (*inputs[0], *outputs) if prefetches else ():
            if cursor.kind == "run":
                (cursor.pointer + at + _PREFETCH_DISTANCE).prefetch(for_writing=cursor in outputs)
        write(compute(at), at)
    for cursor in outputs:  # The last vector may not be aligned.
        cursor.kind = "run" if cursor.kind == "uncached" else cursor.kind
    write(last_results, last)
