"""A convolution's weight gradient: for each tap, one product summed over all pixels and images.

The pixels are cut into chunks that fit the cache. Each chunk gives a partial gradient, and those
are added in a fixed order.
"""

from __future__ import annotations

import math

import numpy as np

from deeplayer.backend.arrays import Array, Shape
from deeplayer.compiler.buffers.copies import clear, laid_out
from deeplayer.compiler.buffers.graph import graph
from deeplayer.compiler.buffers.nodes import Access
from deeplayer.compiler.buffers.symbol import Symbol
from deeplayer.compiler.cpu import depthwise, patches, winograd
from deeplayer.compiler.cpu.layout import (
    BATCH_INSIDE,
    CHANNELS_INSIDE,
    padded,
    relayout_cycles,
)
from deeplayer.compiler.cpu.llvm.target import lanes_of
from deeplayer.compiler.cpu.partition import Loop, TaskPartition, ceiling, pieces
from deeplayer.compiler.cpu.product_stages import block_cuts
from deeplayer.compiler.cpu.reduction import reduce
from deeplayer.compiler.cpu.stage import Stage, get_thread_count
from deeplayer.compiler.cpu.tiles import (
    Side,
    inner_call,
    inner_tile,
    merged,
    outer_call,
    outer_tile,
)
from deeplayer.compiler.ir.expressions import unchanged
from deeplayer.compiler.ir.window import Axis, Window

_CHUNK_BYTES = 256 << 10


def convolution_wrt_weight(x: Symbol, gradient: Symbol, window: Window, groups: int) -> Symbol:
    batch, outputs, height, width = gradient.shape
    shape = (outputs, x.shape[1] // groups, *window.kernel)
    if not gradient.size or not x.size:
        clear(empty := Symbol.new(shape, x.dtype))
        return empty
    if depthwise.is_applicable(x.shape[1], gradient.shape, groups, x.dtype):
        return _add_partials(depthwise.compute_partial_gradients(x, gradient, window), shape)
    if patches.is_applicable(gradient, x.shape[1], gradient.shape, window, groups):
        return _add_partials(patches.compute_partial_gradients(x, gradient, window), shape)
    lanes, taps, pixels = lanes_of(x.dtype), math.prod(window.kernel), batch * height * width
    run = batch * (width if window.width.stride == 1 else 1)
    dots = inner_tile(
        outputs // groups, shape[1] * taps, pixels // run * ceiling(run, lanes)
    ).cycles
    outer = taps * outer_tile(shape[1], outputs // groups, pixels, x.dtype).cycles
    by_batch = groups * dots + sum(relayout_cycles(s, BATCH_INSIDE) for s in (x, gradient))
    by_channel = groups * outer + sum(relayout_cycles(s, CHANNELS_INSIDE) for s in (x, gradient))
    tiling = winograd.choose_tiling(x, gradient.shape, window, groups)
    if tiling.cycles + relayout_cycles(gradient, CHANNELS_INSIDE) < min(by_batch, by_channel):
        padding = window.height.before, window.width.before
        return winograd.compute_weight_gradient(x, gradient, padding, tiling)
    method = _batch_inside if by_batch < by_channel else _channels_inside
    return _add_partials(method(x, gradient, window, groups, min(by_batch, by_channel)), shape)


def _add_partials(partials: Symbol, shape: Shape) -> Symbol:
    if len(partials) > 1:
        [partials] = reduce(np.add, unchanged, [partials], partials.shape, (0,), partials.dtype, 1)
    return laid_out(partials[0], range(partials.ndim - 1)).reshape(shape)


def _chunks(x: Symbol, gradient: Symbol, weights: int, groups: int, others: int) -> TaskPartition:
    """Boxes over the gradient's height, width and batch, each shared by `others` tasks."""
    shape = (*gradient.shape[2:], len(gradient))
    size = (x.size + gradient.size) // groups
    count = max(
        ceiling(size * x.dtype.itemsize, _CHUNK_BYTES), ceiling(2 * get_thread_count(), others)
    )
    # Adding up the partial gradients must stay small beside computing them.
    count = max(1, min(count, math.prod(shape) // 256, 2 * size * groups // weights))
    return TaskPartition.of_about(ceiling(math.prod(shape), count), shape, range(3))


def _inside(
    axis: Axis, size: int, starts: Array, extents: Array, tap: Array
) -> tuple[Array, Array, Array]:
    """The given outputs whose `tap` is not in the padding: first, count and first source."""
    shift = tap * axis.dilation - axis.before
    first = np.maximum(starts, -(shift // axis.stride))
    count = np.maximum(
        np.minimum(starts + extents, (size - 1 - shift) // axis.stride + 1) - first, 0
    )
    return first, count, first * axis.stride + shift


def _sums(x: Symbol, gradient: Symbol, window: Window, *counts: Array) -> list[Loop]:
    strides = (window.height.stride, window.width.stride, 1)
    steps = zip(counts, (2, 3, 0), strides, strict=True)
    return [
        Loop(count, [x.steps[axis] * stride, gradient.steps[axis]]) for count, axis, stride in steps
    ]


def _offsets(symbol: Symbol, *indices: Array) -> Array:
    return np.asarray(np.stack(indices, axis=1) @ symbol.steps)


def _single(shape: Shape) -> list[tuple[Array, Array]]:
    return [pieces(size, size) for size in shape]


def _channels_inside(
    x: Symbol, gradient: Symbol, window: Window, groups: int, cycles: float
) -> Symbol:
    x, gradient = laid_out(x, CHANNELS_INSIDE), laid_out(gradient, CHANNELS_INSIDE)
    inputs, outputs = x.shape[1] // groups, gradient.shape[1] // groups
    taps = math.prod(window.kernel)
    chunks = _chunks(x, gradient, groups * outputs * inputs * taps, 1, groups * taps)
    length = int(chunks.extents.prod(axis=1).max())
    tile = outer_tile(inputs, outputs, length, x.dtype)
    units, others = (tile.rows, tile.columns * lanes_of(x.dtype)), len(chunks) * groups * taps
    cuts = block_cuts(inputs, outputs, units, length * outputs * x.dtype.itemsize, cycles, others)
    shape = (len(chunks), groups, outputs, inputs, *window.kernel)
    partials = Symbol.new(shape, x.dtype, (0, 1, 3, 4, 5, 2))
    boxes = TaskPartition.grid(
        shape, [*_single(shape[:2]), *cuts[::-1], *_single(shape[4:])], (0, 1, 2, 4, 5, 3)
    )
    chunk, group, output, channel, down, across = boxes.starts.T
    starts, extents = chunks.starts[chunk].T, chunks.extents[chunk].T
    row, rows, x_row = _inside(window.height, x.shape[2], starts[0], extents[0], down)
    column, columns, x_column = _inside(window.width, x.shape[3], starts[1], extents[1], across)
    call = outer_call(
        tile,
        m=boxes.extents[:, 3],
        n=boxes.extents[:, 2],
        sums=_sums(x, gradient, window, rows, columns, extents[2]),
        a=Side(
            Access(x, _offsets(x, starts[2], group * inputs + channel, x_row, x_column)), x.steps[1]
        ),
        b=Side(
            Access(gradient, _offsets(gradient, starts[2], group * outputs + output, row, column))
        ),
        c=Side(Access(partials, boxes.offsets(partials), writes=True), partials.steps[3]),
    )
    graph().add(Stage([call], len(boxes), cycles))
    return partials


def _batch_inside(
    x: Symbol, gradient: Symbol, window: Window, groups: int, cycles: float
) -> Symbol:
    x = padded(x, [(0, 0), (0, 0), *window.padding], BATCH_INSIDE)
    gradient = laid_out(gradient, BATCH_INSIDE)
    inputs, outputs = x.shape[1] // groups, gradient.shape[1] // groups
    places = np.indices((inputs, *window.kernel)).reshape(3, -1).T
    places = places @ (np.array(x.steps[1:]) * [1, window.height.dilation, window.width.dilation])
    chunks = _chunks(x, gradient, groups * outputs * len(places), groups, groups)
    length = int(chunks.extents.prod(axis=1).max())
    tile = inner_tile(outputs, len(places), ceiling(length, lanes_of(x.dtype)))
    cuts = block_cuts(
        outputs, len(places), (tile.rows, tile.columns), 0, cycles, len(chunks) * groups
    )
    partials = Symbol.new((len(chunks), groups, outputs, len(places)), x.dtype)
    boxes = TaskPartition.grid(partials.shape, [*_single(partials.shape[:2]), *cuts], (1, 0, 3, 2))
    chunk, group, output, place = boxes.starts.T
    row, column, image = chunks.starts[chunk].T
    sums = [
        Loop(loop.extents, loop.steps[::-1])
        for loop in _sums(x, gradient, window, *chunks.extents[chunk].T)
    ]
    sums = merged(sums)
    corner = _offsets(
        x, image, group * inputs, row * window.height.stride, column * window.width.stride
    )
    call = inner_call(
        tile,
        m=boxes.extents[:, 2],
        n=boxes.extents[:, 3],
        sums=sums if sums[-1].steps == [1, 1] else [*sums, Loop.once(2)],
        a=Side(
            Access(gradient, _offsets(gradient, image, group * outputs + output, row, column)),
            gradient.steps[1],
        ),
        b=Side(Access(x, corner)),
        c=Side(
            Access(partials, boxes.offsets(partials), writes=True),
            partials.steps[2],
            partials.steps[3],
        ),
        columns=Access(graph().capture(places), place),
    )
    graph().add(Stage([call], len(boxes), cycles))
    return partials.reshape(len(chunks), groups, outputs, inputs, *window.kernel)
