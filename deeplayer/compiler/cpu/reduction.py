"""Sums and maxima of a formula along any axes.

A long reduction is cut into chunks whose results are reduced in turn. That gives the threads
their shares, and keeps a long float32 sum accurate.
"""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from deeplayer.backend.arrays import Shape
from deeplayer.compiler.buffers.graph import graph
from deeplayer.compiler.buffers.maps import align_operand, choose_result_order, evaluate
from deeplayer.compiler.buffers.nodes import Access, Map, Operand
from deeplayer.compiler.buffers.symbol import Symbol
from deeplayer.compiler.cpu.elementwise import (
    BOX_ELEMENTS,
    SHORT_SIZES,
    kind_of,
    loop_integers,
    width_for,
)
from deeplayer.compiler.cpu.llvm.analysis import count_instructions
from deeplayer.compiler.cpu.llvm.target import lanes_of
from deeplayer.compiler.cpu.partition import (
    Loop,
    TaskPartition,
    ceiling,
    cuts_of_about,
    sharing_order,
)
from deeplayer.compiler.cpu.reduction_loops import reduce_across_lanes, reduce_within_lanes
from deeplayer.compiler.cpu.routine import Call
from deeplayer.compiler.cpu.stage import Stage, find_producer_boxes, get_thread_count
from deeplayer.compiler.ir.expressions import IDENTITY, all_of, results_of

_BOX_ELEMENTS = 16384
_ROWS_IN_A_CHUNK = range(32, 513)  # When each lane adds up rows, one after the other.
_MIN_CHUNK_SIZE = 8  # Each level must shrink the partial results, at any thread count.
_MAX_CHAIN_LENGTH = 256  # Terms that one lane of a total adds in turn, which bounds its error.
_MAX_UNROLLED_OPERANDS = 16
_CHAINS = 4  # Independent running totals, which hide an addition's latency.
_MIN_CHAINED_VECTORS = 8  # In a shorter row, joining the totals costs more than they save.
# Rows that are read side by side: few enough for the prefetcher to follow them all, or as many as
# fill part of the first-level cache.
_MIN_BAND_ROWS, _BAND_ELEMENTS = 8, 2048
# From this size on, an operand has left the cache before a stage of its own would reduce it.
_MIN_FUSED_BYTES = 1 << 20
_MAX_FUSED_ROWS = 2048  # That one lane adds up in turn.


def reduce(
    combine: np.ufunc,
    formula: Callable[..., Any],
    operands: Sequence[Symbol],
    shape: Shape,
    axes: tuple[int, ...],
    real: np.dtype[Any],
    count: int,
) -> list[Symbol]:
    small = tuple(1 if axis in axes else size for axis, size in enumerate(shape))
    if not math.prod(shape):
        results = [Symbol.new(small, real) for _ in range(count)]
        if math.prod(small):
            identity = Operand(graph().capture(np.array(IDENTITY[combine])).broadcast_to(small))
            graph().add(Map(all_of, real, [identity] * count, list(map(Operand, results))))
        return results

    if _is_worth_unrolling(operands, shape, axes):
        ranges = [range(n) if axis in axes else [None] for axis, n in enumerate(shape)]
        slices = [
            x.broadcast_to(shape)[*(slice(i, None if i is None else i + 1) for i in index)]
            for index in itertools.product(*ranges)
            for x in operands
        ]
        unrolled = _unroll_formula(combine, formula, len(operands), real)
        return evaluate(unrolled, slices, small, real, [real] * count)

    chunks = Chunks.choose(operands, shape, axes, real)
    results = chunks.reduce(combine, formula, operands, count)
    if chunks.written.shape == small:
        return results
    return reduce(combine, all_of, results, chunks.written.shape, axes, real, count)


def _is_worth_unrolling(operands: Sequence[Symbol], shape: Shape, axes: tuple[int, ...]) -> bool:
    """Whether many results each have a few terms, which lie side by side: too few for a vector."""
    slice_count = len(operands) * math.prod(shape[axis] for axis in axes)
    if math.prod(shape) < BOX_ELEMENTS or not 0 < slice_count <= _MAX_UNROLLED_OPERANDS:
        return False
    inner_axes = itertools.takewhile(
        axes.__contains__, reversed(choose_result_order(operands, shape))
    )
    return math.prod(shape[axis] for axis in inner_axes) in SHORT_SIZES


@functools.lru_cache(1024)
def _unroll_formula(
    combine: np.ufunc, formula: Callable[..., Any], arity: int, real: np.dtype[Any]
) -> Callable[..., Any]:
    """The formula of a whole reduction, which takes the operands of one term after another."""

    def combine_terms(*operands: Any) -> tuple[Any, ...]:
        rows = [results_of(formula, row) for row in itertools.batched(operands, arity)]
        return tuple(
            functools.reduce(
                combine, [x.astype(real) if hasattr(x, "astype") else x for x in terms]
            )
            for terms in zip(*rows, strict=True)
        )

    return combine_terms


@dataclass(frozen=True)
class Chunks:
    """The tasks of a reduction: the `boxes` that they read, and their partial results, which have
    one element for each chunk along a reduced axis."""

    like: Symbol
    axes: tuple[int, ...]
    order: list[int]
    boxes: TaskPartition
    written: TaskPartition
    follows_producer: bool

    @staticmethod
    def choose(
        operands: Sequence[Symbol], shape: Shape, axes: tuple[int, ...], real: np.dtype[Any]
    ) -> Chunks:
        order = choose_result_order(operands, shape)
        like = Symbol.new(shape, real, order)
        inherited = _inherit_boxes(operands, like, axes)
        boxes = inherited or _cut_boxes(like, axes, order)
        partial, starts, extents = list(shape), boxes.starts.copy(), boxes.extents.copy()
        for axis in axes:
            edges, starts[:, axis] = np.unique(starts[:, axis], return_inverse=True)
            partial[axis], extents[:, axis] = len(edges), 1
        written = TaskPartition(tuple(partial), starts, extents)
        return Chunks(like, axes, order, boxes, written, inherited is not None)

    def reduce(
        self,
        combine: np.ufunc,
        formula: Callable[..., Any],
        operands: Sequence[Symbol],
        count: int,
        partials: Sequence[Symbol] = (),
    ) -> list[Symbol]:
        """Add a stage. `formula` takes `operands`, then its chunk's values of `partials`."""
        like, axes, order, boxes, written = (
            self.like,
            self.axes,
            self.order,
            self.boxes,
            self.written,
        )
        real, across = like.dtype, not order or order[-1] in axes
        inputs = [align_operand(operand, like) for operand in operands]
        results = [Symbol.new(written.shape, real, order) for _ in range(count)]
        has_whole_rows = across and all(written.shape[axis] == 1 for axis in axes)
        can_join = self.follows_producer or has_whole_rows
        accesses = [Access(x, boxes.offsets(x), boxed=can_join) for x in inputs]
        accesses += [Access(x, written.offsets(x), boxed=True) for x in partials]
        accesses += [Access(x, written.offsets(x), writes=True, boxed=True) for x in results]
        views = list(inputs)
        for x in (*partials, *results):
            steps = tuple(0 if axis in axes else step for axis, step in enumerate(x.steps))
            views.append(replace(x, shape=like.shape, steps=steps))
        once = [Loop.once(len(views))]
        outer = boxes.loops([axis for axis in order if axis not in axes], views) or once
        inner = boxes.loops([axis for axis in order if axis in axes], views) or once
        loops = outer + inner if across else outer[:-1] + inner + outer[-1:]
        pointers = {f"x{index}": access for index, access in enumerate(accesses)}
        kinds = tuple(kind_of(x, step) for x, step in zip(views, loops[-1].steps, strict=True))
        instructions = count_instructions(formula, real, tuple(x.dtype for x in views[:-count]))
        width = width_for(instructions, loops[-1], real)
        ways, integers = _CHAINS // width, loop_integers(loops, pointers)
        length = int(loops[-1].extents.max())
        if across and length < _MIN_CHAINED_VECTORS * lanes_of(real):
            ways = 1
        elif not across:
            ways = min(ways, 1 << max(1, length // (width * lanes_of(real))).bit_length() - 1)
            integers["band"] = max(_MIN_BAND_ROWS, _BAND_ELEMENTS // length)
        depths = len(outer), len(inner)
        settings = (combine, formula, len(views) - count, kinds, *depths, width, ways)
        write = reduce_across_lanes if across else reduce_within_lanes
        call = Call(write, real, settings, pointers, integers)
        cycles = (3 * len(inputs) + instructions / 3) * like.size / lanes_of(real)
        cycles += across * 8 * results[0].size
        stage = Stage([call], len(boxes), cycles, written, rows=boxes if has_whole_rows else None)
        stage.follows = boxes if can_join else None
        graph().add(stage)
        return results


def _cut_boxes(like: Symbol, axes: tuple[int, ...], order: list[int]) -> TaskPartition:
    shape, reduced = like.shape, [axis for axis in order if axis in axes]
    across = not order or order[-1] in axes  # Whether the lanes are reduced too.
    chunk = min(_BOX_ELEMENTS, _MAX_CHAIN_LENGTH * _CHAINS * lanes_of(like.dtype))
    if not across:
        run = like.steps[reduced[-1]] if reduced else 1
        chunk = int(
            np.clip(_BOX_ELEMENTS // max(run, 1), _ROWS_IN_A_CHUNK[0], _ROWS_IN_A_CHUNK[-1])
        )
    dealt = sharing_order(order)
    if dealt is not order and dealt[0] in axes and like.size > 2 * _BOX_ELEMENTS:
        share = ceiling(math.prod(shape[axis] for axis in axes), get_thread_count())
        chunk = min(chunk, max(share, _MIN_CHUNK_SIZE))
    long = tuple(size if axis in axes else 1 for axis, size in enumerate(shape))
    small = tuple(1 if axis in axes else size for axis, size in enumerate(shape))
    length = min(chunk, math.prod(long))
    # Fewer whole rows to a box, since fused work may pass over them again.
    # Rows that come from beyond the second-level cache were 20% faster in half the room.
    row_room = BOX_ELEMENTS // (2 if like.buffer.size >= _MIN_FUSED_BYTES else 1)
    room = max(1, row_room // length) if across else max(1024, _BOX_ELEMENTS // length)
    chunks, blocks = cuts_of_about(chunk, long, order), cuts_of_about(room, small, order)
    cuts = [(chunks if axis in axes else blocks)[axis] for axis in range(len(shape))]
    return TaskPartition.grid(shape, cuts, dealt)


def _inherit_boxes(
    operands: Sequence[Symbol], like: Symbol, axes: tuple[int, ...]
) -> TaskPartition | None:
    """The boxes of the stage that makes a large operand, itself or through element-wise work, if
    they suit a reduction along the lanes. The scheduler can then put the reduction into it."""
    if like.buffer.size < _MIN_FUSED_BYTES or not axes or like.order[-1] in axes:
        return None
    boxes = find_producer_boxes(operands, like)
    if boxes is None:
        return None
    rows = boxes.extents[:, list(axes)].prod(axis=1)
    return boxes if rows.mean() >= 2 * _MIN_CHUNK_SIZE and rows.max() <= _MAX_FUSED_ROWS else None
