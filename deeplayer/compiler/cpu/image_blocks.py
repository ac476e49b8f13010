"""Stages whose tasks first copy their blocks of the images into scratch memory.

The copy gives a tile strides that suit the first-level cache. It is also where `inlining` puts the
formula that makes the operand, so that the operand is never stored.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Collection, Hashable, Sequence
from dataclasses import replace

import numpy as np

from deeplayer.backend.arrays import CACHE_LINE
from deeplayer.compiler.buffers.graph import graph
from deeplayer.compiler.buffers.nodes import Access, Map, Operand
from deeplayer.compiler.buffers.symbol import Symbol
from deeplayer.compiler.cpu.elementwise import call_of, cycles_of
from deeplayer.compiler.cpu.memory import create_scratch
from deeplayer.compiler.cpu.partition import TaskPartition, ceiling
from deeplayer.compiler.cpu.prefetching import add_streams
from deeplayer.compiler.cpu.stage import Packing, Stage
from deeplayer.compiler.ir.expressions import unchanged

_MIN_PREFETCHED_BYTES = 1 << 20


def pack_images(stage: Stage, images: Symbol, boxes: TaskPartition, order: Sequence[int]) -> Symbol:
    """Each task's pixels of `boxes` in the layout `order`, with its box's corner at index 0. Any
    axes of `images` after the fourth become part of the channels."""
    starts, extents = (
        np.pad(x, [(0, 0), (0, images.ndim - 4)]) for x in (boxes.starts, boxes.extents)
    )
    inner = [*range(4, images.ndim), 1]
    extents[:, inner] = sizes = [images.shape[axis] for axis in inner]
    shape, line = extents[:, :4].max(axis=0), CACHE_LINE // images.dtype.itemsize
    shape[1] = channels = math.prod(sizes)
    if channels > 2 * line:  # Pixels an odd number of lines apart fall into different sets.
        shape[1] = (ceiling(channels, line) | 1) * line
    # Unlike a new symbol's, these steps are not zero along an axis of size 1.
    steps = tuple(int(shape[list(order[order.index(axis) + 1 :])].prod()) for axis in range(4))
    buffer = create_scratch((int(shape.prod()),), images.dtype).buffer
    tap_steps = Symbol.new(sizes, images.dtype).steps[:-1]
    target = Symbol(buffer, images.shape, (*steps, *tap_steps), images.dtype)
    node = Map(unchanged, images.dtype, [Operand(images)], [Operand(target)])
    scratch = replace(target, shape=(len(images), channels, *images.shape[2:4]), steps=steps)
    stage.packings.append(Packing(node, TaskPartition(images.shape, starts, extents), scratch))
    stage.cycles += cycles_of(node)
    return scratch


def get_backward_stage(
    gradient: Symbol, key: Hashable, operand: Symbol, create: Callable[[], Stage]
) -> Stage:
    """A stage of the graph whose first packing is of `gradient`. A convolution's two backward
    passes have the same `key`, and share the stage if `operand` is ready when it runs."""
    stages: list[Stage] = graph().derived(gradient, key, list)
    for node in reversed(graph().nodes) if stages else ():
        if node in stages[-1:]:
            return stages[-1]
        if any(a.writes and a.symbol.buffer is operand.buffer for a in node.accesses):
            break
    stages.append(create())
    graph().add(stages[-1])
    return stages[-1]


def expand_packings(stage: Stage, stored: Collection[Symbol]) -> None:
    """Turn the packings into calls. The tiles prefetch what the next task packs, and its boxes of
    the `stored` results."""
    calls = []
    blocks: dict[Symbol, TaskPartition] = {}
    for node, regions, _ in stage.packings:
        calls.append(call_of(node, regions))
        calls[-1].pointers[f"x{len(node.inputs)}"] = Access(node.outputs[0].symbol, writes=True)
        blocks |= {x.symbol: regions for x in node.inputs}
    blocks |= {x: boxes for x in stored if (boxes := stage.boxes_over(x.shape))}
    streams = []
    for x, regions in blocks.items():
        sizes = regions.extents.prod(axis=1)
        is_contiguous = ((regions.extents - 1) @ np.array(x.steps) + 1 == sizes).all()
        if is_contiguous and x.buffer.size > _MIN_PREFETCHED_BYTES:
            access = Access(x, np.roll(regions.offsets(x), -1))
            streams.append((access, np.roll(sizes, -1) * x.dtype.itemsize))
    indices = [index for index, call in enumerate(stage.calls) if call.step_counts is not None]
    for turn, index in enumerate(indices):
        stage.calls[index] = add_streams(stage.calls[index], streams[turn :: len(indices)])
    stage.calls[:0], stage.packings = calls, []
