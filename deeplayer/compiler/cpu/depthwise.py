"""Convolutions with one filter for each channel, with vectors along the channels.

They do so little arithmetic that passes over memory decide their time. So a task takes a band of an
image's rows, which is contiguous with the batch outside, and both backward passes share a stage.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from deeplayer.backend.arrays import Array, Shape
from deeplayer.compiler.buffers.copies import laid_out
from deeplayer.compiler.buffers.graph import graph
from deeplayer.compiler.buffers.nodes import Access, Column
from deeplayer.compiler.buffers.symbol import Symbol
from deeplayer.compiler.cpu.depthwise_loops import (
    ACCUMULATOR_COUNT,
    Run,
    accumulate_taps,
    correlate_block,
)
from deeplayer.compiler.cpu.image_blocks import get_backward_stage, pack_images
from deeplayer.compiler.cpu.layout import BATCH_OUTSIDE, make_channels_contiguous
from deeplayer.compiler.cpu.llvm.target import lanes_of
from deeplayer.compiler.cpu.partition import TaskPartition, ceiling, pieces
from deeplayer.compiler.cpu.routine import Call
from deeplayer.compiler.cpu.stage import Stage, get_thread_count
from deeplayer.compiler.cpu.taps import Taps
from deeplayer.compiler.ir.window import Window

_BLOCK_ELEMENTS = 16384  # Tuned with AVX2 on Zen 3, on 32 to 256 channels.
_MIN_BLOCK_ELEMENTS = 2048
_VECTOR_COUNTS = 4, 2, 1  # LLVM splits only a power of two into whole registers.
_WEIGHT_ORDER = (1, 2, 3, 0)


def is_applicable(inputs: int, y_shape: Shape, groups: int, dtype: np.dtype[Any]) -> bool:
    return inputs == y_shape[1] == groups >= lanes_of(dtype) and y_shape[0] > 0


def convolve(x: Symbol, weight: Symbol, bias: Symbol | None, window: Window) -> Symbol:
    shape = (*x.shape[:2], *window.outputs(x.shape))
    taps = [Taps.forward(axis, size) for axis, size in zip(window, shape[2:], strict=True)]
    operands = {"weights": Access(laid_out(weight, _WEIGHT_ORDER))}
    if bias is not None:
        operands["bias"] = Access(laid_out(bias, [0]))
    stage = _create_stage(make_channels_contiguous(x, BATCH_OUTSIDE), shape, taps, window)
    result = _add_correlation(stage, taps, window, operands)
    graph().add(stage)
    return result


def compute_input_gradient(
    gradient: Symbol, weight: Symbol, shape: Shape, window: Window
) -> Symbol:
    weights = laid_out(weight, _WEIGHT_ORDER)
    stage, taps = _get_backward_stage(gradient, shape, window, weights)
    return _add_correlation(stage, taps, window, {"weights": Access(weights)})


def compute_partial_gradients(x: Symbol, gradient: Symbol, window: Window) -> Symbol:
    """(tasks, channels, height, width): the sum over each task's block of `x`."""
    x = make_channels_contiguous(x, BATCH_OUTSIDE)
    stage, taps = _get_backward_stage(gradient, x.shape, window, x)
    assert stage.boxes is not None
    partials = Symbol.new((stage.tasks, x.shape[1], *window.kernel), x.dtype, BATCH_OUTSIDE)
    totals = Access(partials, np.arange(stage.tasks) * partials.steps[0], writes=True)
    pixels = Access(pack_images(stage, x, stage.boxes, BATCH_OUTSIDE))
    _add_call(accumulate_taps, stage, taps, window, {"block": pixels, "weights": totals})
    return partials


def _get_backward_stage(
    gradient: Symbol, shape: Shape, window: Window, operand: Symbol
) -> tuple[Stage, list[Taps]]:
    gradient = make_channels_contiguous(gradient, BATCH_OUTSIDE)
    taps = [Taps.backward(axis, size) for axis, size in zip(window, shape[2:], strict=True)]
    stage = get_backward_stage(
        gradient, (shape, window), operand, lambda: _create_stage(gradient, shape, taps, window)
    )
    return stage, taps


def _create_stage(source: Symbol, shape: Shape, taps: list[Taps], window: Window) -> Stage:
    """A stage over blocks of `shape`, which packs the region of `source` that each one reads."""
    batch, channels, height, width = shape
    size, task_count = max(source.size, math.prod(shape)), 4 * get_thread_count()
    elements = min(_BLOCK_ELEMENTS, max(size // task_count, _MIN_BLOCK_ELEMENTS))
    pixels = max(1, elements * batch * height * width // size)
    # Neighbouring blocks both pack the sources between them, so no side is short, unless the
    # threads would lack tasks.
    shortest = [
        2 * max(a.reach - a.stride, 1) * t.period // t.advance + 1
        for a, t in zip(window, taps, strict=True)
    ]
    rows = min(height, max(pixels // width, min(shortest[0], batch * height // task_count), 1))
    columns = max(2 * pixels // rows, 4 * shortest[1])
    cuts = [
        pieces(batch, ceiling(batch, max(1, pixels // (height * width)))),
        pieces(channels, 1),
        pieces(height, ceiling(height, rows)),
        pieces(width, ceiling(width, columns)),
    ]
    boxes = TaskPartition.grid(shape, cuts, BATCH_OUTSIDE)
    starts, extents = boxes.starts.copy(), boxes.extents.copy()
    for axis, each in enumerate(taps, 2):
        starts[:, axis], extents[:, axis] = each.find_sources(starts[:, axis], source.shape[axis])
    stage = Stage([], len(boxes), 0, boxes)
    pack_images(stage, source, TaskPartition(source.shape, starts, extents), BATCH_OUTSIDE)
    return stage


def _add_correlation(
    stage: Stage, taps: list[Taps], window: Window, operands: dict[str, Access]
) -> Symbol:
    assert stage.boxes is not None
    result = Symbol.new(stage.boxes.shape, operands["weights"].symbol.dtype, BATCH_OUTSIDE)
    block = Access(result, stage.boxes.offsets(result), writes=True, boxed=True)
    _add_call(correlate_block, stage, taps, window, operands | {"block": block})
    return result


def _add_call(
    write: Callable[..., None],
    stage: Stage,
    taps: list[Taps],
    window: Window,
    pointers: dict[str, Access],
) -> None:
    assert stage.boxes is not None
    (_, regions, source), boxes = stage.packings[0], stage.boxes
    block, channels, lanes = pointers["block"].symbol, boxes.shape[1], lanes_of(source.dtype)
    vector_count = next(count for count in _VECTOR_COUNTS if channels // lanes % count == 0)
    step_counts = boxes.extents[:, 0] * ceiling(channels, vector_count * lanes)
    pointers["source"] = Access(source)
    integers: dict[str, Column] = {
        "channel_count": channels,
        "image_count": boxes.extents[:, 0],
        "block_step0": block.steps[0],
        "source_step0": source.steps[0],
        "weight_count": channels * math.prod(window.kernel),
    }
    for side, (axis, each) in enumerate(enumerate(taps, 2)):
        weight_step = channels * math.prod(window.kernel[side + 1 :])
        steps = block.steps[axis], source.steps[axis], weight_step
        columns = boxes.starts[:, axis], boxes.extents[:, axis], regions.starts[:, axis]
        parts, part_indices = np.unique(np.stack(columns, axis=1), axis=0, return_inverse=True)
        clipped = each.clipped(source.shape[axis])
        tables = [_tabulate_runs(clipped, *part) * [1, 1, *steps] for part in parts]
        sizes = np.array([table.size for table in tables])
        offsets = (sizes.cumsum() - sizes)[part_indices]
        pointers[f"runs{side}"] = Access(graph().capture(np.vstack(tables)), offsets)
        integers |= {
            f"run_count{side}": sizes[part_indices] // len(Run._fields),
            f"block_step{side + 1}": each.period * block.steps[axis],
            f"source_step{side + 1}": each.advance * source.steps[axis],
            f"source_tap_step{side}": each.source_step * source.steps[axis],
            f"weight_tap_step{side}": each.tap_step * weight_step,
        }
        tile_size = ACCUMULATOR_COUNT // vector_count if side else 1
        counts = [np.add(*np.divmod(table[:, 0], tile_size)) @ table[:, 1] for table in tables]
        step_counts = step_counts * np.take(counts, part_indices)
    settings = vector_count, channels % lanes > 0
    stage.calls.append(Call(write, source.dtype, settings, pointers, integers, None, step_counts))
    stage.cycles += math.prod(boxes.shape) / lanes * (2 + math.prod(t.count.mean() for t in taps))


def _tabulate_runs(taps: Taps, start: int, extent: int, origin: int) -> Array:
    """A `Run` in each row, in units of pixels and taps. Sources count from `origin`."""
    taps = taps.slice(start, start + extent)
    first, lengths = taps.runs(extent, 1)
    runs = Run(lengths, taps.count[first], first, taps.source[first] - origin, taps.first[first])
    return np.stack(runs, axis=1)
