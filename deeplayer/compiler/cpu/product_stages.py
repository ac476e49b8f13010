"""The stage of a matrix product: its tasks, and how they read and repack its operands."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from deeplayer.backend.system import get_cache_size
from deeplayer.compiler.buffers.copies import laid_out
from deeplayer.compiler.buffers.graph import graph
from deeplayer.compiler.buffers.nodes import Access
from deeplayer.compiler.buffers.symbol import Symbol
from deeplayer.compiler.cpu.layout import in_panels, make_last_axis_contiguous
from deeplayer.compiler.cpu.llvm.target import lanes_of
from deeplayer.compiler.cpu.packing import add_packing, count_boxes
from deeplayer.compiler.cpu.partition import (
    Loop,
    Pieces,
    TaskPartition,
    ceiling,
    cuts_of_about,
    pieces,
)
from deeplayer.compiler.cpu.routine import Call
from deeplayer.compiler.cpu.stage import PARALLEL_CYCLES, Stage, get_thread_count
from deeplayer.compiler.cpu.tiles import (
    Side,
    Tile,
    inner_call,
    inner_tile,
    outer_call,
    outer_tile,
)

# The part of the right operand that a task streams should stay in a second-level cache.
STREAMED_BYTES = get_cache_size(2) * 7 // 16
# And its block of the result should still be near when a fused formula reads it.
BOX_ELEMENTS = 16384

_PAGE_ALIASING_BYTES = 1024  # Rows a multiple of this apart share a few of the cache's sets.
REUSE_TO_PACK = 48
_FEWEST_TERMS_TO_PACK = 32
_SMALL_OPERAND_BYTES = 3 * get_cache_size(1)
_MOST_STREAMED_REUSE = 64


def is_contiguous(x: Symbol, axis: int) -> bool:
    return x.steps[axis] == 1 or x.shape[axis] == 1


def block_cuts(
    m: int,
    n: int,
    units: tuple[int, int],
    streamed: int,
    cycles: float,
    others: int,
    by_columns: bool = False,
) -> list[Pieces]:
    """Cuts of an m × n result, of which there are `others`, that suit the caches and the threads.

    `streamed` is the size in bytes of the right operand. Threads take rows, unless `by_columns`.
    """
    threads = get_thread_count()
    wanted = min(4 * threads, int(2 * cycles / PARALLEL_CYCLES)) if threads > 1 else 1
    across = max(ceiling(streamed, STREAMED_BYTES), ceiling(4 * units[0] * n, 2 * BOX_ELEMENTS))
    across = min(across, ceiling(n, units[1]))
    count = max(ceiling(m * n, BOX_ELEMENTS), ceiling(wanted, others), across)
    if by_columns:
        across = min(count, ceiling(n, units[1]))
    down = ceiling(count, across)
    if others * across * down > 1 and others < 4 * threads:
        multiple = threads // math.gcd(threads, others * (across if by_columns else 1))
        down = ceiling(down, multiple) * multiple
    if down > ceiling(m, units[0]):
        across = ceiling(across * down, ceiling(m, units[0]))
    return [pieces(m, down, units[0]), pieces(n, across, units[1])]


def _boxes(
    result: Symbol, b: Symbol, units: tuple[int, int], cycles: float, packs_a: bool | None = None
) -> TaskPartition:
    """`packs_a` is None unless each task packs its part of `b`."""
    *batch, m, n = result.shape
    axes, threads = range(len(batch)), get_thread_count()
    # A thread that keeps to the same rows of the weights in each pass has them in its own cache.
    by_columns = n > 2 * m and (b.buffer.captured is not None or m < units[0] * threads)
    k, size, others = b.shape[-2], result.dtype.itemsize, math.prod(batch)
    if packs_a is None:
        cuts = block_cuts(m, n, units, k * n * size, cycles, others, by_columns)
    else:
        down, across = count_boxes((others, m, k, n), units, size, packs_a, by_columns, threads)
        cuts = [pieces(m, down, units[0]), pieces(n, across, units[1])]
    singly = cuts_of_about(1, tuple(batch), axes)
    boxes = TaskPartition.grid(result.shape, singly + cuts, [*axes, len(batch) + 1, len(batch)])
    if batch or by_columns:
        return boxes
    shares = np.searchsorted(cuts[0][0], boxes.starts[:, 0]) * threads // len(cuts[0][0])
    order = np.argsort(shares, kind="stable")
    return TaskPartition(boxes.shape, boxes.starts[order], boxes.extents[order])


def locate_operand(boxes: TaskPartition, x: Symbol, keeps: Sequence[bool], **options: bool) -> Side:
    """`x` as an operand, where `keeps` says if it has the result's row axis and its column axis."""
    x = x.broadcast_to((*boxes.shape[:-2], *x.shape[-2:]))
    row, column = (step * keep for step, keep in zip(x.steps[-2:], keeps, strict=True))
    offsets = boxes.starts @ np.array([*x.steps[:-2], row, column])
    return Side(Access(x, offsets, **options), row, column)


def is_streamed(rows: Symbol, reuse: int) -> bool:
    """Large weights that meet few inputs come from memory while the tile waits."""
    is_large = rows.size * rows.dtype.itemsize > STREAMED_BYTES
    is_dense = rows.buffer.captured is not None and rows.is_laid_out(range(rows.ndim))
    return is_large and is_dense and 1 < reuse <= _MOST_STREAMED_REUSE


def _cycles(tile: Tile, a: Symbol, b: Symbol, c: Symbol) -> float:
    """With few rows, a product waits for its operands: two cycles a vector, from the L2."""
    return max(tile.cycles * math.prod(c.shape[:-2]), 2 * (a.size + b.size) / lanes_of(c.dtype))


def _add_stage(call: Call, boxes: TaskPartition, cycles: float, turned: bool) -> None:
    if turned:  # What follows sees the result's transpose.
        c = call.pointers["c"]
        call.pointers["c"] = replace(c, symbol=c.symbol.mT)
        boxes = boxes.transpose([*range(c.symbol.ndim - 2), -1, -2])
    graph().add(Stage([call], len(boxes), cycles, boxes))


def _is_worth_packing(a: Symbol, b: Symbol, width: int) -> bool:
    """Whether each task should pack its own part of `b` into panels of `width`."""
    m, k, n, size = *a.shape[-2:], b.shape[-1], b.dtype.itemsize
    fewest_rows = REUSE_TO_PACK
    if is_contiguous(b, -1) and k * width * size > get_cache_size(1) // 2:
        fewest_rows //= 2  # Each tile would fetch the panel again, with strides.
    elif not is_contiguous(b, -1) and b.buffer.captured is not None:
        fewest_rows *= 2  # A plan for inference can hoist a separate transposition.
    is_large = (m + n) * k * size > _SMALL_OPERAND_BYTES and k >= _FEWEST_TERMS_TO_PACK
    can_pack = n > width and 1 in b.steps[-2:] and b.buffer not in graph().invariants
    return is_large and can_pack and m >= fewest_rows


def create_outer_call(
    tile: Tile,
    boxes: TaskPartition,
    a: Symbol,
    b: Side,
    b_step: int,
    start: Symbol | None,
    c: Symbol,
    streams_a: bool,
    panel_step: int | None = None,
) -> Call:
    """`c = start + a @ b` on `boxes`, where `b_step` leads from one row of `b` to the next."""
    return outer_call(
        tile,
        m=boxes.extents[:, -2],
        n=boxes.extents[:, -1],
        sums=[Loop(np.array([a.shape[-1]]), [a.steps[-1], b_step])],
        a=replace(locate_operand(boxes, a, (True, False)), is_streamed=streams_a),
        b=b,
        c=locate_operand(boxes, c, (True, True), writes=True, boxed=True),
        start=None if start is None else locate_operand(boxes, start, (True, True)),
        panel_step=panel_step,
    )


def add_outer_products(a: Symbol, b: Symbol, start: Symbol | None, c: Symbol, turned: bool) -> None:
    m, k, n = *a.shape[-2:], b.shape[-1]
    tile = outer_tile(m, n, k, c.dtype)
    width, size = tile.columns * lanes_of(c.dtype), c.dtype.itemsize
    cycles = _cycles(tile, a, b, c)
    is_invariant, packs = b.buffer in graph().invariants, _is_worth_packing(a, b, width)
    packs_a = packs and a.steps[-2] == 1 and k * n * size < 4 * STREAMED_BYTES
    step = a.steps[-1] * size
    aliases = step % _PAGE_ALIASING_BYTES == 0 and step * k > STREAMED_BYTES // 2
    if not packs_a and (packs or (aliases and n >= 2 * REUSE_TO_PACK)):
        a = make_last_axis_contiguous(a)
    boxes = _boxes(c, b, (tile.rows, width), cycles, packs_a if packs else None)
    panel_step = None
    # A loop streams its weights from afar at every step, which is much faster in sequence.
    streams = is_invariant and (b.size * size > STREAMED_BYTES or m >= 2 * REUSE_TO_PACK)
    if n > width and not packs and (streams or not is_contiguous(b, -1)):
        panels = in_panels(b, width)
        b, panel_step = panels[0], panels.steps[0]
        right = locate_operand(boxes, b, (False, False)).access
        right = replace(right, offsets=right.offsets + boxes.starts[:, -1] // width * panel_step)
    else:
        b = b if packs else make_last_axis_contiguous(b)
        right = locate_operand(boxes, b, (False, True)).access
    if start is not None and start.steps[-1] > 1:
        start = laid_out(start, range(start.ndim))
    right_side = Side(right, is_streamed=not packs and is_streamed(b, m))
    streams_a = not packs_a if packs else is_streamed(a, n)
    call = create_outer_call(
        tile, boxes, a, right_side, b.steps[-2], start, c, streams_a, panel_step
    )
    if packs:
        call = add_packing(call, width, b.steps[-1], packs_a)
    _add_stage(call, boxes, cycles, turned)


def add_dot_products(a: Symbol, b: Symbol, start: Symbol | None, c: Symbol) -> None:
    m, k, n = *a.shape[-2:], b.shape[-1]
    vectors = ceiling(k, lanes_of(c.dtype))
    turned = inner_tile(n, m, vectors).cycles < inner_tile(m, n, vectors).cycles
    if turned:
        a, b, c, start, m, n = b.mT, a.mT, c.mT, None if start is None else start.mT, n, m
    tile = inner_tile(m, n, vectors)
    cycles = _cycles(tile, a, b, c)
    boxes = _boxes(c, b, (tile.rows, tile.columns), cycles)
    call = inner_call(
        tile,
        m=boxes.extents[:, -2],
        n=boxes.extents[:, -1],
        sums=[Loop(np.array([k]), [1, 1])],
        a=locate_operand(boxes, a, (True, False)),
        b=replace(locate_operand(boxes, b, (False, True)), is_streamed=is_streamed(b.mT, m)),
        c=locate_operand(boxes, c, (True, True), writes=True, boxed=True),
        start=None if start is None else locate_operand(boxes, start, (True, True)),
    )
    _add_stage(call, boxes, cycles, turned)
