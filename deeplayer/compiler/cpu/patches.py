"""Convolutions with short sums, as one product for each block of pixels: 1 × 1 kernels, and first
layers, whose few channels a task packs as patches.

They take either layout that has the channels inside, and keep it. Both backward passes share a
stage, so each block of the gradient is read from memory once.
"""

from __future__ import annotations

import math
from dataclasses import replace

import numpy as np

from deeplayer.backend.arrays import Array, Shape
from deeplayer.compiler.buffers.copies import laid_out, zero
from deeplayer.compiler.buffers.graph import graph
from deeplayer.compiler.buffers.nodes import Access, Map, Operand
from deeplayer.compiler.buffers.symbol import Symbol
from deeplayer.compiler.cpu.elementwise import call_of
from deeplayer.compiler.cpu.image_blocks import get_backward_stage, pack_images
from deeplayer.compiler.cpu.layout import (
    BATCH_OUTSIDE,
    CHANNELS_INSIDE,
    in_panels,
    make_channels_contiguous,
    padded,
)
from deeplayer.compiler.cpu.llvm.target import lanes_of
from deeplayer.compiler.cpu.partition import Loop, TaskPartition, cuts_of_about, pieces
from deeplayer.compiler.cpu.stage import Stage, get_thread_count
from deeplayer.compiler.cpu.tiles import Side, Tile, outer_call, outer_tile, specialize_steps
from deeplayer.compiler.ir.primitives.images import convolution
from deeplayer.compiler.ir.window import Window

# Tuned with AVX2 on Zen 3, on 32 to 256 channels.
_BLOCK_ELEMENTS = 16384  # Of the source and the result together.
_MIN_BLOCK_ROWS = 128  # The pixels that share each pass over the weights.
_MAX_WEIGHT_BYTES = 1 << 20
_MIN_CHANNELS = 16
_MAX_FIRST_LAYER_CHANNELS = 4
_MAX_GROUPS_PER_THREAD = 4


def is_pointwise(window: Window) -> bool:
    return all((a.kernel, a.stride, a.before, a.after) == (1, 1, 0, 0) for a in window)


def is_applicable(source: Symbol, inputs: int, y_shape: Shape, window: Window, groups: int) -> bool:
    """`source` is the input, or in a backward pass the gradient."""
    terms, outputs = inputs * math.prod(window.kernel), y_shape[1]
    # With the batch inside, a first layer is as fast without patches.
    is_first_layer = inputs <= _MAX_FIRST_LAYER_CHANNELS and _choose_order(source) == BATCH_OUTSIDE
    return (
        (inputs >= _MIN_CHANNELS if is_pointwise(window) else is_first_layer)
        and groups == 1
        and outputs >= _MIN_CHANNELS
        and terms * outputs * source.dtype.itemsize <= _MAX_WEIGHT_BYTES
        # Each thread's partial weight gradient must be small beside its share of the images.
        and math.prod(y_shape) // outputs >= get_thread_count() * max(min(terms, outputs) // 2, 64)
    )


def convolve(x: Symbol, weight: Symbol, bias: Symbol | None, window: Window) -> Symbol:
    shape, order = (len(x), len(weight), *window.outputs(x.shape)), _choose_order(x)
    matrix = laid_out(weight, (2, 3, 1, 0)).transpose(2, 3, 1, 0).reshape(-1, len(weight))
    tile, panels = _pack_weights(matrix, shape)
    start = None if bias is None else Side(Access(laid_out(bias, [0])), 0, 1)
    stage = _create_stage(_view_patches(x, window, order), shape, order)
    result = _add_product(stage, tile, panels, start, order)
    graph().add(stage)
    return result


def compute_input_gradient(gradient: Symbol, weight: Symbol, shape: Shape) -> Symbol:
    """Of a convolution that `is_pointwise`."""
    tile, panels = _pack_weights(weight[:, :, 0, 0], shape)
    stage = _get_backward_stage(gradient, shape[1], panels)
    return _add_product(stage, tile, panels, None, _choose_order(gradient))


def compute_partial_gradients(x: Symbol, gradient: Symbol, window: Window) -> Symbol:
    """(groups, outputs, inputs, height, width). Each group of tasks adds its blocks into one."""
    order = _choose_order(gradient)
    patches = _view_patches(x, window, order)
    stage = _get_backward_stage(gradient, _count_terms(patches), patches)
    errors, blocks = stage.packings[0].scratch, stage.packings[0].regions
    pixels, rows = pack_images(stage, patches, blocks, order), _count_rows(blocks)
    # The tile runs along whichever side fills it better.
    tile, a, b = min(
        (
            (outer_tile(a.shape[1], b.shape[1], int(rows.max()), x.dtype), a, b)
            for a, b in ((errors, pixels), (pixels, errors))
        ),
        key=lambda option: option[0].cycles * (1 if option[1] is errors else 1.03),
    )
    m, n, threads = a.shape[1], b.shape[1], get_thread_count()
    share = np.clip(rows.sum() // (2 * threads * min(m, n)), 1, _MAX_GROUPS_PER_THREAD)
    first_tasks, counts = pieces(stage.tasks, threads * share)
    partials = Symbol.new((len(counts), m, n), x.dtype)
    offsets = np.repeat(np.arange(len(counts)) * m * n, counts)
    sizes = np.isin(np.arange(stage.tasks), first_tasks) * m * n
    cleared = TaskPartition((partials.size,), offsets[:, None], sizes[:, None])
    totals = Side(Access(partials, offsets, writes=True), n, 1)
    sums = [Loop(rows, [a.steps[order[2]], b.steps[order[2]]])]
    sides = Side(Access(a), 1), Side(Access(b)), totals, totals
    stage.calls += [
        call_of(Map(zero, x.dtype, [], [Operand(partials.reshape(-1))]), cleared),
        specialize_steps(outer_call(tile, m, n, sums, *sides)),
    ]
    stage.groups = np.append(first_tasks, stage.tasks)
    stage.cycles += tile.cycles * stage.tasks
    by_output = partials if a is errors else partials.mT
    return by_output.reshape(*by_output.shape[:2], *window.kernel, -1).transpose(0, 1, 4, 2, 3)


def _choose_order(images: Symbol) -> Shape:
    """The layout of `images` if their channels are inside, or else the one that suits the next
    convolution that mixes pixels."""
    for order in (CHANNELS_INSIDE, BATCH_OUTSIDE) if images.shape[1] >= _MIN_CHANNELS else ():
        if images.is_laid_out(order):
            return order
    for op in graph().pending_ops:
        if op.primitive is convolution and not is_pointwise(op.settings["window"]):
            return BATCH_OUTSIDE if op.inputs[1].shape[1] == 1 else CHANNELS_INSIDE
    return CHANNELS_INSIDE


def _view_patches(x: Symbol, window: Window, order: Shape) -> Symbol:
    """(batch, channels, height, width, kernel height, kernel width), over the results' pixels."""
    if is_pointwise(window):
        return make_channels_contiguous(x, order)
    shape = (*x.shape[:2], *window.outputs(x.shape), *window.kernel)
    x = padded(x, [(0, 0), (0, 0), *window.padding], BATCH_OUTSIDE)
    factors = [1, 1, *(axis.stride for axis in window), *(axis.dilation for axis in window)]
    steps = np.multiply([*x.steps, *x.steps[2:]], factors)
    return replace(x, shape=shape, steps=tuple(steps.tolist())).tidy()


def _count_terms(patches: Symbol) -> int:
    return patches.shape[1] * math.prod(patches.shape[4:])


def _count_rows(blocks: TaskPartition) -> Array:
    rows: Array = blocks.extents[:, [0, 2, 3]].prod(axis=1)
    return rows


def _choose_block_rows(terms: int, shape: Shape) -> int:
    rows = max(_MIN_BLOCK_ROWS, _BLOCK_ELEMENTS // (terms + shape[1]))
    return min(rows, math.prod(shape) // shape[1] // get_thread_count())


def _pack_weights(matrix: Symbol, shape: Shape) -> tuple[Tile, Symbol]:
    """The tile for a result of `shape`, and `matrix` in panels of its width."""
    terms, outputs = matrix.shape
    tile = outer_tile(_choose_block_rows(terms, shape), outputs, terms, matrix.dtype)
    return tile, in_panels(matrix, tile.columns * lanes_of(matrix.dtype))


def _create_stage(patches: Symbol, shape: Shape, order: Shape) -> Stage:
    """A stage over blocks of `shape`, each of consecutive pixels, that packs their `patches`."""
    rows = _choose_block_rows(_count_terms(patches), shape)
    cuts = cuts_of_about(rows, (shape[0], 1, *shape[2:]), order)
    boxes = TaskPartition.grid(shape, [cuts[0], pieces(shape[1], 1), *cuts[2:]], order)
    stage = Stage([], len(boxes), 0, boxes)
    pack_images(stage, patches, boxes, order)
    return stage


def _get_backward_stage(gradient: Symbol, terms: int, operand: Symbol) -> Stage:
    order, shape = _choose_order(gradient), (len(gradient), terms, *gradient.shape[2:])
    gradient = make_channels_contiguous(gradient, order)
    return get_backward_stage(
        gradient, (shape, order), operand, lambda: _create_stage(gradient, shape, order)
    )


def _add_product(
    stage: Stage, tile: Tile, panels: Symbol, start: Side | None, order: Shape
) -> Symbol:
    assert stage.boxes is not None
    pixels, boxes, outputs = stage.packings[0].scratch, stage.boxes, stage.boxes.shape[1]
    result = Symbol.new(boxes.shape, pixels.dtype, order)
    a, b = Side(Access(pixels), pixels.steps[order[2]]), Side(Access(panels))
    c = Side(Access(result, boxes.offsets(result), writes=True, boxed=True), outputs)
    sums = [Loop(np.array([pixels.shape[1]]), [1, panels.steps[1]])]
    rows = _count_rows(boxes)
    call = outer_call(tile, rows, outputs, sums, a, b, c, start, panels.steps[0])
    stage.calls.append(specialize_steps(call))
    stage.cycles += tile.cycles * stage.tasks
    return result
