"""Copies between layouts that run along different axes, a square of vectors at a time."""

from __future__ import annotations

from typing import Any

import numpy as np

from deeplayer.compiler.buffers.graph import graph
from deeplayer.compiler.buffers.nodes import Access
from deeplayer.compiler.buffers.symbol import Symbol
from deeplayer.compiler.cpu.elementwise import Cursor, loop_integers
from deeplayer.compiler.cpu.llvm.instructions import where
from deeplayer.compiler.cpu.llvm.pointer import Pointer
from deeplayer.compiler.cpu.llvm.target import lanes_of
from deeplayer.compiler.cpu.llvm.value import Value
from deeplayer.compiler.cpu.partition import Loop, TaskPartition, ceiling, pieces
from deeplayer.compiler.cpu.routine import Call, Routine
from deeplayer.compiler.cpu.stage import Stage

_BOX_ELEMENTS = 16384  # With the longest runs of the target that leave room for a square.
_WIDE_RATIO = 16  # Threads divide a wider target by columns, as its producer and its readers do.


def transposing_cycles(size: int, dtype: np.dtype[Any]) -> float:
    """Measured on Zen 5: 5 cycles a vector from the second-level cache, and 12 from beyond it."""
    return 40 + size / lanes_of(dtype) * (5 if size * dtype.itemsize <= 512 << 10 else 12)


def transpose(target: Symbol, source: Symbol) -> None:
    whole = TaskPartition.of_about(target.size, target.shape, target.order)
    merged = whole.loops(target.order, [source, target])
    across = next(loop for loop in merged if loop.steps[0] == 1)
    merged = [*(loop for loop in merged[:-1] if loop is not across), across, merged[-1]]
    shape = tuple(int(loop.extents[0]) for loop in merged)
    views = [
        Symbol(x.buffer, shape, tuple(loop.steps[i] for loop in merged), x.dtype, x.start)
        for i, x in enumerate((source, target))
    ]
    real = np.dtype(f"f{source.dtype.itemsize}")
    lanes, room, cuts = lanes_of(real), _BOX_ELEMENTS, []
    for depth, size in enumerate(reversed(shape)):
        count = ceiling(size, room // lanes if depth == 0 else room)
        cuts.append(pieces(size, count + count % 2 if count > 1 else 1, lanes if depth < 2 else 1))
        room = max(1, room // int(cuts[-1][1].max()))
    order = sorted(range(len(shape)), key=lambda axis: -views[1].steps[axis])
    if len(shape) == 2 and shape[1] > _WIDE_RATIO * shape[0]:
        order = [1, 0]
    boxes = TaskPartition.grid(shape, cuts[::-1], order)
    loops = [Loop(boxes.extents[:, i], loop.steps) for i, loop in enumerate(merged)]
    loops[:0] = [Loop.once(2)] * (len(loops) == 2)  # One routine fewer to compile.
    pointers = {
        f"x{i}": Access(view, boxes.offsets(view), writes=i == 1) for i, view in enumerate(views)
    }
    call = Call(_transposition, real, (len(loops),), pointers, loop_integers(loops, pointers))
    graph().add(Stage([call], len(boxes), transposing_cycles(target.size, real)))


def _transposition(code: Routine, depth: int) -> None:
    """The source runs along the last loop but one, and the target along the last."""
    *outer_extents, length, runs = code.series("extent", depth)
    steps = code.integers[f"step0_{depth - 1}"], code.integers[f"step1_{depth - 2}"]
    for outer in code.nest(outer_extents):
        source, target = (Cursor(code, index, "run", outer).pointer for index in (0, 1))
        copy_block(code, source, steps[0], target, steps[1], runs, length, turned=True)


def copy_block(
    code: Routine,
    source: Pointer,
    source_step: Value | int,
    target: Pointer,
    target_step: Value | int,
    runs: Value,
    length: Value,
    turned: bool = False,
) -> None:
    """Write the loops that copy `runs` runs of `length` elements, or their transpose."""
    lanes = code.lanes
    if not turned:
        for run in code.loop(runs):
            for at, mask in code.vectors(length, lanes):
                vector = (source + run * source_step + at).load(lanes, mask)
                (target + run * target_step + at).store(vector, mask)
        return
    # Inserting half of a vector from memory needs no shuffle unit, and saves a round of zips.
    size = lanes // 2 if lanes * source.dtype.itemsize > 16 else lanes
    zips = [
        [i // size * size + i % size // 2 + half + lanes * (i % 2) for i in range(lanes)]
        for half in (0, size // 2)
    ]

    def square(i: Value, j: Value, is_whole: bool, is_masked: bool = False) -> None:
        # Past the edge, the last run is read again; those lanes are never stored.
        indices = [j + k if is_whole else (j + k).clip(None, runs - 1) for k in range(lanes)]
        for first in range(0, lanes, size):
            mask = None if is_whole else code.first(length - i - first, size)
            rows = [
                (source + i + index * source_step + first).load(size, mask) for index in indices
            ]
            if size < lanes:
                rows = [rows[k].shuffle(rows[k + size], range(lanes)) for k in range(size)]
            for _ in range(size.bit_length() - 1):
                pairs = zip(rows[: size // 2], rows[size // 2 :], strict=True)
                rows = [low.shuffle(high, order) for low, high in pairs for order in zips]
            mask = code.first(runs - j, lanes) if is_masked else None
            for k, row in enumerate(rows, first):
                with code.when(code.value(1) if is_whole else i + k < length):
                    (target + j + (i + k) * target_step).store(row, mask)

    # Along the runs first, and from both ends in turn. A steady step across the runs would send the
    # prefetcher far into rows that another thread is about to write.
    bands, is_large = (runs + lanes - 1) // lanes, (runs >= lanes) & (length >= lanes)
    for turn in code.loop(bands):
        j = where(turn & 1, bands - 1 - turn // 2, turn // 2) * lanes
        with code.when(is_large):  # The last square overlaps the one before it, and needs no mask.
            for i in code.loop(length, step=lanes):
                square(i.clip(None, length - lanes), j.clip(None, runs - lanes), True)
        with code.when(~is_large):
            for i in code.loop(length, step=lanes):
                # Masked stores are slow. A short dense row's overhang is overwritten by the next.
                is_covered = (runs == target_step) & ((length - i - lanes + 1) * runs >= lanes)
                is_masked = (runs < lanes) & ~is_covered
                with code.when(~is_masked):
                    square(i, j.clip(None, runs - lanes).clip(0), False)
                with code.when(is_masked):
                    square(i, j, False, True)
