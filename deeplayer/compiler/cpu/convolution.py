"""Convolution and its input gradient: a sum of small products for each pixel, with no im2col.

With many channels, images are laid out height, width, batch, channels, and vectors run along the
channels. With few, they are channels, height, width, batch, and vectors run along width and batch.
Either way a pixel holds the whole batch, so taps that fall in the padding are simply left out.
`depthwise`, `patches` and `winograd` take the convolutions that they do faster.
"""

from __future__ import annotations

import math
from dataclasses import dataclass, replace

import numpy as np

from deeplayer.backend.arrays import Shape
from deeplayer.compiler.buffers.copies import laid_out
from deeplayer.compiler.buffers.graph import graph
from deeplayer.compiler.buffers.maps import evaluate
from deeplayer.compiler.buffers.nodes import Access
from deeplayer.compiler.buffers.symbol import Symbol
from deeplayer.compiler.cpu import depthwise, patches, winograd
from deeplayer.compiler.cpu.layout import (
    BATCH_INSIDE,
    CHANNELS_INSIDE,
    in_panels,
    padded,
    relayout_cycles,
)
from deeplayer.compiler.cpu.llvm.target import lanes_of
from deeplayer.compiler.cpu.partition import Loop, TaskPartition, ceiling, pieces
from deeplayer.compiler.cpu.pooling import find_following_window
from deeplayer.compiler.cpu.routine import Call
from deeplayer.compiler.cpu.stage import Stage, get_thread_count
from deeplayer.compiler.cpu.taps import Taps
from deeplayer.compiler.cpu.tiles import Side, Tile, outer_call, outer_tile
from deeplayer.compiler.ir.window import Window

_BOX_ELEMENTS = 6144  # So that a fused activation finds the block in the first-level cache.
_MIN_RUN_LENGTH = 96  # Runs are cut for the sake of the threads only down to this.
_PANEL_BYTES = 448 << 10  # The weights that one task streams.


def convolution(
    x: Symbol, weight: Symbol, bias: Symbol | None, window: Window, groups: int
) -> Symbol:
    sizes = window.outputs(x.shape)
    taps = [Taps.forward(axis, size) for axis, size in zip(window, sizes, strict=True)]
    shape, weights = (len(x), len(weight), *sizes), _grouped(weight, groups)
    if depthwise.is_applicable(x.shape[1], shape, groups, x.dtype):
        return depthwise.convolve(x, weight, bias, window)
    if patches.is_applicable(x, x.shape[1], shape, window, groups):
        return patches.convolve(x, weight, bias, window)
    tiling = winograd.choose_tiling(x, shape, window, groups)
    if not _is_quicker(tiling, x, weights, *taps):
        return _slide(x, weights, bias, *taps)
    padding = window.height.before, window.width.before
    y = winograd.correlate(x, weight.swapaxes(0, 1), shape, padding, tiling)
    if bias is None:
        return y
    return evaluate(np.add, [y, bias[:, None, None]], shape, y.dtype, [y.dtype])[0]


def convolution_wrt_x(
    gradient: Symbol, weight: Symbol, shape: Shape, window: Window, groups: int
) -> Symbol:
    if depthwise.is_applicable(shape[1], gradient.shape, groups, gradient.dtype):
        return depthwise.compute_input_gradient(gradient, weight, shape, window)
    if patches.is_pointwise(window) and patches.is_applicable(
        gradient, shape[1], gradient.shape, window, groups
    ):
        return patches.compute_input_gradient(gradient, weight, shape)
    taps = [Taps.backward(axis, size) for axis, size in zip(window, shape[2:], strict=True)]
    weights = _grouped(weight, groups).swapaxes(1, 2)
    tiling = winograd.choose_tiling(gradient, shape, window, groups)
    if not _is_quicker(tiling, gradient, weights, *taps):
        return _slide(gradient, weights, None, *taps)
    top, left = (axis.kernel - 1 - axis.before for axis in window)
    return winograd.correlate(gradient, weight, shape, (top, left), tiling, flipped=True)


def _is_quicker(
    tiling: winograd.Tiling, source: Symbol, weights: Symbol, down: Taps, across: Taps
) -> bool:
    return (
        tiling.cycles < math.inf
        and tiling.cycles < _choose_schedule(source, weights, down, across).cycles
    )


def _choose_schedule(source: Symbol, weights: Symbol, down: Taps, across: Taps) -> _Schedule:
    options = (
        _schedule(source, weights, len(down.count), across, inside) for inside in (True, False)
    )
    return min(options, key=lambda option: option.cycles)


def _grouped(weight: Symbol, groups: int) -> Symbol:
    return weight.reshape(groups, len(weight) // groups, *weight.shape[1:])


@dataclass(frozen=True)
class _Schedule:
    """One way to do the work. A task covers `pixels` of a row, of the batch or of one image."""

    channels_inside: bool
    tile: Tile
    pads: bool
    pixels: int
    whole_batch: bool
    cycles: float
    window: tuple[int, int] = (1, 1)  # Tasks cover whole windows of this height and width.


def _schedule(
    source: Symbol, weights: Symbol, height: int, across: Taps, channels_inside: bool
) -> _Schedule:
    groups, outputs, inputs, *kernel = weights.shape
    batch, lanes = len(source), lanes_of(source.dtype)
    width = ceiling(len(across.count), across.period)
    steady = across.advance == across.period == 1
    # Neighbouring pixels join into one run if nothing lies between them in memory.
    whole_batch = steady or not channels_inside or batch >= min(width, 12)
    pixels = 1
    if steady or not whole_batch:
        channels = min(outputs, 4 * lanes if channels_inside else 24)
        together, share = batch if whole_batch else 1, height * width // (4 * get_thread_count())
        longest = max(1, _BOX_ELEMENTS // (channels * together))
        pixels = min(longest, max(groups * share, ceiling(_MIN_RUN_LENGTH, together)))
        pixels = ceiling(width, ceiling(width, pixels))
    run = pixels * (batch if whole_batch else 1)
    pads = pixels > 1 and (not whole_batch or batch < (12 if channels_inside else 2 * lanes))
    k = inputs * ceiling(math.prod(kernel), across.period**2)
    if channels_inside:
        tile = outer_tile(run, outputs, k, source.dtype)
        extra = relayout_cycles(source, CHANNELS_INSIDE) + 6 * weights.size / lanes
        # The next layers do better with the batch inside, unless the channels fill their vectors.
        handicap = 1.0 if outputs >= 2 * lanes else 1.3
    else:
        tile = outer_tile(outputs, run, k, source.dtype)
        extra, handicap = relayout_cycles(source, BATCH_INSIDE), 1.12
    cycles = (tile.cycles + 40) * groups * height * len(across.count) * batch / run
    cycles = handicap * cycles + extra
    return _Schedule(channels_inside, tile, pads, pixels, whole_batch, cycles)


def _slide(
    source: Symbol, weights: Symbol, bias: Symbol | None, down: Taps, across: Taps
) -> Symbol:
    """`weights` is (groups, result channels, source channels, height, width)."""
    groups, outputs, inputs = weights.shape[:3]
    batch, height, lanes = len(source), len(down.count), lanes_of(source.dtype)
    shape = (batch, groups * outputs, height, len(across.count))
    if not math.prod(shape):
        return Symbol.new(shape, source.dtype)
    plan = _choose_schedule(source, weights, down, across)
    order = CHANNELS_INSIDE if plan.channels_inside else BATCH_INSIDE
    window = find_following_window(shape)
    is_cheap_to_pad = 2 * inputs <= outputs or not any(across.overhang(source.shape[3]))
    if window != (1, 1) and across.advance == across.period == 1 and is_cheap_to_pad:
        pixels = ceiling(plan.pixels, math.prod(window)) * window[1]
        plan = replace(plan, pads=True, pixels=pixels, window=window)
    before, after = across.overhang(source.shape[3]) if plan.pads else (0, 0)
    # Rows of padding are never read, but the weight gradient can then share the copy.
    top, bottom = (
        down.overhang(source.shape[2]) if before + after and order == BATCH_INSIDE else (0, 0)
    )
    down = down.clipped(source.shape[2])
    source = padded(source, [(0, 0), (0, 0), (top, bottom), (before, after)], order)
    down = replace(down, source=down.source + top)
    across = replace(across, source=across.source + before).clipped(source.shape[3])
    result = Symbol.new(shape, source.dtype, order)

    rows, width = plan.tile.rows, plan.tile.columns * lanes
    channel_unit, run_unit = (width, rows) if plan.channels_inside else (rows, width)
    boxes = _boxes(plan, weights, shape, across, channel_unit, run_unit)
    boxed = across.period == 1 or boxes.extents[:, 3].max() == 1  # Else a task skips columns.
    writes = Access(result, boxes.offsets(result), writes=True, boxed=boxed)
    calls = [
        _create_row_call(plan, source, weights, bias, writes, boxes, index, down, across)
        for index in range(plan.window[0])
    ]
    graph().add(Stage(calls, len(boxes), plan.cycles, boxes if boxed else None))
    return result


def _create_row_call(
    plan: _Schedule,
    source: Symbol,
    weights: Symbol,
    bias: Symbol | None,
    writes: Access,
    boxes: TaskPartition,
    row_index: int,
    down: Taps,
    across: Taps,
) -> Call:
    """The work on row `row_index` of each box."""
    (outputs, inputs), result, batch = weights.shape[1:3], writes.symbol, len(source)
    width = plan.tile.columns * lanes_of(source.dtype)
    writes = replace(writes, offsets=writes.offsets + row_index * result.steps[2])
    image, channel, row, column = (boxes.starts + np.array([0, 0, row_index, 0])).T
    group, channel = np.divmod(channel, outputs)
    run = boxes.extents[:, 0] * boxes.extents[:, 3]
    read = np.stack([image, group * inputs, down.source[row], across.source[column]], axis=1)
    reads = Access(source, read @ np.array(source.steps))
    start = None if bias is None else Access(laid_out(bias, [0]), boxes.starts[:, 1])

    if plan.channels_inside:
        panels = in_panels(weights.transpose(0, 2, 3, 4, 1), width)
        weights, channel = panels.transpose(1, 0, 2, 3, 4, 5), channel // width
    tap = np.stack([group, channel, 0 * group, down.first[row], across.first[column]], axis=1)
    taps = Access(weights, tap @ np.array(weights.steps[:5]))
    sums = [
        Loop(
            down.count[row], [down.source_step * source.steps[2], down.tap_step * weights.steps[3]]
        ),
        Loop(
            across.count[column],
            [across.source_step * source.steps[3], across.tap_step * weights.steps[4]],
        ),
        Loop(np.array([inputs]), [source.steps[1], weights.steps[2]]),
    ]
    if plan.channels_inside:
        by_batch = plan.whole_batch and batch > 1
        a = Side(reads, source.steps[0] if by_batch else source.steps[3] * across.advance)
        c = Side(writes, result.steps[0] if by_batch else result.steps[3] * across.period)
        first = None if start is None else Side(start, 0, 1)
        operands = a, Side(taps), c, first, weights.steps[1]
        return outer_call(plan.tile, run, boxes.extents[:, 1], sums, *operands)
    sums = [Loop(loop.extents, loop.steps[::-1]) for loop in sums]
    a, c = Side(taps, weights.steps[1]), Side(writes, result.steps[1])
    first = None if start is None else Side(start, 1, 0)
    return outer_call(plan.tile, boxes.extents[:, 1], run, sums, a, Side(reads), c, first)


def _boxes(
    plan: _Schedule, weights: Symbol, shape: Shape, across: Taps, channel_unit: int, run_unit: int
) -> TaskPartition:
    groups, outputs = weights.shape[:2]
    batch, _, height, _ = shape
    together = batch if plan.whole_batch else 1
    pixel_unit = run_unit // math.gcd(run_unit, together)
    pixel_unit = pixel_unit if 2 * pixel_unit <= plan.pixels else 1
    columns = across.runs(plan.pixels, math.lcm(pixel_unit, plan.window[1]))
    rows = pieces(height, height, plan.window[0])
    blocks = max(
        ceiling(weights.size // groups * weights.dtype.itemsize, _PANEL_BYTES),
        ceiling(outputs * min(together * plan.pixels, 64), 2 * _BOX_ELEMENTS),
        ceiling(get_thread_count(), groups * len(rows[0]) * len(columns[0])),
    )
    starts, lengths = pieces(outputs, blocks, channel_unit)
    channels = (np.arange(groups)[:, None] * outputs + starts).ravel(), np.tile(lengths, groups)
    images = pieces(batch, batch)
    if plan.whole_batch:
        count = ceiling(batch * int(lengths.max()), 2 * _BOX_ELEMENTS) if plan.pixels == 1 else 1
        images = pieces(batch, count, run_unit)
    # Small weights stay in the cache, so the source is passed once; large ones take turns.
    resident = weights.size * weights.dtype.itemsize <= _PANEL_BYTES
    order = (2, 3, 0, 1) if resident and (plan.channels_inside or groups == 1) else (1, 2, 3, 0)
    return TaskPartition.grid(shape, [images, channels, rows, columns], order)
