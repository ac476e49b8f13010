"""Convolutions of stride 1 by Winograd's minimal filtering, in all three passes.

A 6 × 6 patch gives 4 × 4 results of a 3 × 3 kernel with 36 multiplications in place of 144. Images
have their channels inside, so a pixel of several images is one contiguous run, and the transforms
are vector loops at any channel count. A task transforms a block of patches into its thread's
scratch memory, multiplies each of the 36 slots by its weights, and transforms the products back.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Hashable
from dataclasses import dataclass
from typing import Any

import numpy as np

from deeplayer.backend.arrays import CACHE_LINE, Shape
from deeplayer.compiler.buffers.copies import laid_out
from deeplayer.compiler.buffers.graph import graph
from deeplayer.compiler.buffers.nodes import Access, Column
from deeplayer.compiler.buffers.symbol import Symbol
from deeplayer.compiler.cpu.layout import CHANNELS_INSIDE, in_panels, relayout_cycles
from deeplayer.compiler.cpu.llvm.target import lanes_of
from deeplayer.compiler.cpu.memory import create_scratch
from deeplayer.compiler.cpu.partition import Loop, TaskPartition, ceiling, pieces
from deeplayer.compiler.cpu.product import product
from deeplayer.compiler.cpu.reduction import reduce
from deeplayer.compiler.cpu.routine import Call, Routine
from deeplayer.compiler.cpu.stage import Stage, get_thread_count
from deeplayer.compiler.cpu.tiles import HAS_PAIRS, Side, outer_call, outer_tile, specialize_steps
from deeplayer.compiler.cpu.winograd_transforms import POINTS, build_transforms, transform_runs
from deeplayer.compiler.ir.expressions import unchanged
from deeplayer.compiler.ir.window import Window

# Tuned with AVX2 on Zen 3, on 16 to 128 channels.
_SLOT_ELEMENTS = 1536  # So that a row of slots stays near the first-level cache.
_MIN_BLOCK_ROWS = 64  # The patches that share each pass over the weights' slots.
_MIN_TASK_ROWS = 128  # The patches that share a partial weight gradient.
# For each vector of each slot, by kernel size. A larger kernel moves fewer pixels for each slot.
_TRANSFORM_CYCLES = {3: 7, 5: 2}
_WEIGHT_CYCLES = 24  # The same for the weights, whose slots are written to memory.


@dataclass(frozen=True)
class Tiling:
    """Patches of `patch_size` pixels a side, and the estimated cost of a pass that uses them."""

    patch_size: int
    kernel_size: int
    cycles: float

    @property
    def step(self) -> int:
        return self.patch_size - self.kernel_size + 1


def choose_tiling(source: Symbol, shape: Shape, window: Window, groups: int) -> Tiling:
    """The quickest tiling from `source` to `shape`. Its cycles are infinite if none applies."""
    kernel_size, (batch, outputs, height, width) = window.height.kernel, shape
    inputs, lanes = source.shape[1], lanes_of(source.dtype)
    options = [Tiling(0, kernel_size, math.inf)]
    is_plain = all((a.kernel, a.stride, a.dilation) == (kernel_size, 1, 1) for a in window)
    if (
        HAS_PAIRS.get()
        or not is_plain
        or groups > 1
        or kernel_size not in _TRANSFORM_CYCLES
        or not source.size * outputs
    ):
        return options[0]
    for patch_size in (size for size in POINTS if size > kernel_size):
        step = patch_size - kernel_size + 1
        rows = batch * ceiling(height, step) * ceiling(width, step)
        block = min(batch * ceiling(width, step), _count_rows(inputs, outputs))
        products = (outer_tile(block, outputs, inputs, source.dtype).cycles + 60) * rows / block
        products += inputs * outputs / lanes * (_WEIGHT_CYCLES + 2 * rows / block)
        transforms = _TRANSFORM_CYCLES[kernel_size] * rows * (inputs + outputs) / lanes
        transforms += 20 * rows / batch
        cycles = patch_size**2 * (products + transforms) + relayout_cycles(source, CHANNELS_INSIDE)
        options.append(Tiling(patch_size, kernel_size, cycles))
    return min(options, key=lambda tiling: tiling.cycles)


def _count_rows(inputs: int, outputs: int) -> int:
    return max(_MIN_BLOCK_ROWS, _SLOT_ELEMENTS // max(inputs, outputs))


def _cut_blocks(shape: Shape, step: int, rows: int, unit: int) -> TaskPartition:
    """Blocks of the results that take about `rows` patches each, all in one row of patches."""
    batch, outputs, height, width = shape
    images = pieces(batch, ceiling(batch, rows), unit)
    columns = pieces(width, ceiling(ceiling(width, step), max(1, rows // batch)), step)
    cuts = [images, pieces(outputs, 1), pieces(height, height, step), columns]
    return TaskPartition.grid(shape, cuts, (2, 0, 3, 1))


def _create_slots(count: int, size: int, dtype: np.dtype[Any]) -> Symbol:
    """Slots an odd number of cache lines apart, so that they fall into different sets."""
    line = CACHE_LINE // dtype.itemsize
    return create_scratch((count, (ceiling(size, line) | 1) * line), dtype)


def _describe_images(name: str, images: Symbol, padding: tuple[int, int]) -> dict[str, Column]:
    fields = "channels", "height", "width", "row_step", "column_step", "top", "left"
    values = *images.shape[1:], *images.steps[2:], *padding
    return {f"{name}_{field}": value for field, value in zip(fields, values, strict=True)}


def _capture_kernel_transform(tiling: Tiling, dtype: np.dtype[Any], flipped: bool) -> Symbol:
    """G ⊗ G, which takes the taps of a kernel to its slots."""
    matrix = np.array(build_transforms(tiling.patch_size, tiling.kernel_size).kernel)
    matrix = matrix[:, ::-1] if flipped else matrix
    return graph().capture(np.kron(matrix, matrix).astype(dtype))


def correlate(
    source: Symbol,
    weight: Symbol,
    shape: Shape,
    padding: tuple[int, int],
    tiling: Tiling,
    flipped: bool = False,
) -> Symbol:
    """`weight` is (source channels, result channels, height, width), and is read backwards if
    `flipped`. `padding` counts the zeros above and to the left of `source`, and may be negative."""
    source, dtype, size = laid_out(source, CHANNELS_INSIDE), source.dtype, tiling.patch_size
    inputs, outputs = weight.shape[:2]
    tile = outer_tile(
        min(_count_rows(inputs, outputs), shape[0] * ceiling(shape[3], tiling.step)),
        outputs,
        inputs,
        dtype,
    )
    width = tile.columns * lanes_of(dtype)
    panels = in_panels(weight.transpose(2, 3, 0, 1), width)
    panels = panels.reshape(len(panels), tiling.kernel_size**2, inputs * width)
    factors = product(_capture_kernel_transform(tiling, dtype, flipped), panels, None, True)
    factors = laid_out(factors, range(3))

    result = Symbol.new(shape, dtype, CHANNELS_INSIDE)
    blocks = _cut_blocks(shape, tiling.step, _count_rows(inputs, outputs), tile.rows)
    rows = blocks.extents[:, 0] * -(-blocks.extents[:, 3] // tiling.step)
    slots = _create_slots(size * size + size, int(rows.max()) * max(inputs, outputs), dtype)
    scratch = Access(slots, writes=True)
    sides = Side(scratch, inputs), Side(Access(factors)), Side(scratch, outputs)
    sums = [Loop(np.array([inputs]), [1, width])]
    inner = specialize_steps(outer_call(tile, rows, outputs, sums, *sides, None, factors.steps[0]))
    pointers = inner.pointers | {
        "x": Access(source),
        "y": Access(result, blocks.offsets(result), writes=True, boxed=True),
    }
    integers = inner.integers | _describe_images("x", source, padding)
    integers |= _describe_images("y", result, (0, 0))
    integers |= dict(zip(_BLOCK_FIELDS, _tabulate_blocks(blocks).T, strict=True))
    integers |= {"slot_step": slots.steps[0], "b_slot_step": factors.steps[1]}
    settings = size, tiling.kernel_size, inner.write, inner.settings
    call = Call(_correlate_block, dtype, settings, pointers, integers)
    graph().add(Stage([call], len(blocks), tiling.cycles, blocks))
    return result


def compute_weight_gradient(
    x: Symbol, gradient: Symbol, padding: tuple[int, int], tiling: Tiling
) -> Symbol:
    """Each task adds its blocks into slots of its own, and those are added in a fixed order."""
    x, gradient = laid_out(x, CHANNELS_INSIDE), laid_out(gradient, CHANNELS_INSIDE)
    inputs, outputs, dtype, size = x.shape[1], gradient.shape[1], x.dtype, tiling.patch_size
    blocks = _cut_blocks(gradient.shape, tiling.step, _count_rows(inputs, outputs), 1)
    rows = int((blocks.extents[:, 0] * -(-blocks.extents[:, 3] // tiling.step)).max())
    first, counts = pieces(
        len(blocks), min(get_thread_count(), ceiling(len(blocks) * rows, _MIN_TASK_ROWS))
    )
    partials = Symbol.new((len(first), size * size, inputs * outputs), dtype)
    patches, errors = (_create_slots(size * size, rows * n, dtype) for n in (inputs, outputs))
    totals = Side(
        Access(partials, np.arange(len(first)) * partials.steps[0], writes=True), outputs, 1
    )
    sides = Side(Access(patches, writes=True), 1), Side(Access(errors, writes=True)), totals, totals
    sums = [Loop(np.array([rows]), [inputs, outputs])]
    tile = outer_tile(inputs, outputs, rows, dtype)
    inner = specialize_steps(outer_call(tile, inputs, outputs, sums, *sides))
    table = Access(graph().capture(_tabulate_blocks(blocks)), first * len(_BLOCK_FIELDS))
    pointers = inner.pointers | {"x": Access(x), "y": Access(gradient), "blocks": table}
    integers = inner.integers | _describe_images("x", x, padding)
    integers |= _describe_images("y", gradient, (0, 0)) | {"block_count": counts}
    integers |= {"a_slot_step": patches.steps[0], "b_slot_step": errors.steps[0]}
    settings = size, tiling.kernel_size, inner.write, inner.settings
    call = Call(_accumulate_blocks, dtype, settings, pointers, integers)
    graph().add(Stage([call], len(first), tiling.cycles))
    if len(partials) > 1:
        [partials] = reduce(np.add, unchanged, [partials], partials.shape, (0,), dtype, 1)
    taps = product(_capture_kernel_transform(tiling, dtype, False).T, partials[0], None, True)
    taps = laid_out(taps, range(2)).reshape(*[tiling.kernel_size] * 2, inputs, outputs)
    return laid_out(taps.transpose(3, 2, 0, 1), range(4))


_BLOCK_FIELDS = "image", "row", "column", "image_count", "column_count"


def _tabulate_blocks(blocks: TaskPartition) -> Any:
    return np.ascontiguousarray(np.hstack([blocks.starts[:, [0, 2, 3]], blocks.extents[:, [0, 3]]]))


def _load_patches(
    code: Routine,
    name: str,
    matrix: Any,
    block: dict[str, Any],
    step: int,
    slot: Callable[..., Any],
) -> None:
    """Transform the columns of the block's patches of the images `name`, into `slot(i, j)`."""
    field = {
        key.removeprefix(f"{name}_"): value
        for key, value in code.integers.items()
        if key.startswith(f"{name}_")
    }
    length = block["image_count"] * field["channels"]
    images = code.pointers[name] + block["image"] * field["channels"]
    top = block["row"] - field["top"]
    patch_count = (block["column_count"] + step - 1) // step
    rows = [top + i for i in range(len(matrix[0]))]
    for patch, j in code.nest([patch_count, code.value(len(rows))]):
        column = block["column"] + patch * step + j - field["left"]
        pixels = images + column.clip(0, field["width"] - 1) * field["column_step"]
        has_column = (column >= 0) & (column < field["width"])
        sources = [pixels + row.clip(0, field["height"] - 1) * field["row_step"] for row in rows]
        targets = [slot(i, j) + patch * length for i in range(len(matrix))]
        inside = [has_column & (row >= 0) & (row < field["height"]) for row in rows]
        transform_runs(code, matrix, length, sources, targets, inside)


def _correlate_block(
    code: Routine,
    size: int,
    kernel_size: int,
    multiply: Callable[..., None],
    settings: tuple[Hashable, ...],
) -> None:
    transforms, step = build_transforms(size, kernel_size), size - kernel_size + 1
    sizes, pointers = code.integers, dict(code.pointers)

    def slot(i: Any, j: Any) -> Any:
        return pointers["a"] + (i * size + j) * sizes["slot_step"]

    _load_patches(code, "x", transforms.input, sizes, step, slot)
    for i in code.loop(size):
        row = [slot(i, j) for j in range(size)]
        transform_runs(code, transforms.input, sizes["m"] * sizes["x_channels"], row, row)
        for j in code.loop(size):
            factors = pointers["b"] + (i * size + j) * sizes["b_slot_step"]
            code.pointers |= {"a": slot(i, j), "b": factors, "c": slot(size, j)}
            multiply(code, *settings)
        transform_runs(
            code,
            transforms.output,
            sizes["m"] * sizes["n"],
            [slot(size, j) for j in range(size)],
            row[:step],
        )
    length = sizes["image_count"] * sizes["n"]
    for column in code.loop(sizes["column_count"]):
        pixels = pointers["y"] + column * sizes["y_column_step"]
        last = sizes["y_height"] - 1 - sizes["row"]
        # The rows are stored last first, so those past the edge are overwritten by the last one.
        sources = [slot(i, column % step) + column // step * length for i in range(size)]
        targets = [pixels + np.minimum(i, last) * sizes["y_row_step"] for i in range(step)]
        transform_runs(code, transforms.output[::-1], length, sources, targets[::-1])


def _accumulate_blocks(
    code: Routine,
    size: int,
    kernel_size: int,
    multiply: Callable[..., None],
    settings: tuple[Hashable, ...],
) -> None:
    transforms, step = build_transforms(size, kernel_size), size - kernel_size + 1
    sizes, pointers = code.integers, dict(code.pointers)
    area = sizes["m"] * sizes["n"]
    for index, tail in code.vectors(size * size * area, code.lanes):
        (pointers["c"] + index).store(code.value(0, code.real, code.lanes), tail)
    operands = [("x", "a", transforms.input), ("y", "b", np.transpose(transforms.output).tolist())]

    def slot(name: str, i: Any, j: Any) -> Any:
        return pointers[name] + (i * size + j) * sizes[f"{name}_slot_step"]

    for index in code.loop(sizes["block_count"]):
        entry = pointers["blocks"] + index * len(_BLOCK_FIELDS)
        block = {field: entry[offset] for offset, field in enumerate(_BLOCK_FIELDS)}
        rows = sizes["extent0"] = block["image_count"] * (
            (block["column_count"] + step - 1) // step
        )
        for images, name, matrix in operands:
            _load_patches(code, images, matrix, block, step, functools.partial(slot, name))
        for i in code.loop(size):
            for images, name, matrix in operands:
                row = [slot(name, i, j) for j in range(size)]
                transform_runs(
                    code, matrix, rows * sizes[f"{images}_channels"], row[: len(matrix[0])], row
                )
            for j in code.loop(size):
                totals = pointers["c"] + (i * size + j) * area
                code.pointers |= {"a": slot("a", i, j), "b": slot("b", i, j)}
                code.pointers |= {"c": totals, "start": totals}
                multiply(code, *settings)
