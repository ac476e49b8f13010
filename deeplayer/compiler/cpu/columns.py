"""Patches copied out of images and added back, with vectors along the images' rows."""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from deeplayer.backend.arrays import Shape
from deeplayer.compiler.buffers.copies import clear, laid_out
from deeplayer.compiler.buffers.graph import graph
from deeplayer.compiler.buffers.nodes import Map, Operand
from deeplayer.compiler.buffers.symbol import Symbol
from deeplayer.compiler.cpu.elementwise import BOX_ELEMENTS, call_of, cycles_of
from deeplayer.compiler.cpu.layout import padded
from deeplayer.compiler.cpu.partition import TaskPartition, cuts_of_about, pieces
from deeplayer.compiler.cpu.stage import Stage
from deeplayer.compiler.ir.expressions import unchanged
from deeplayer.compiler.ir.window import Window


def gather(x: Symbol, window: Window) -> Symbol:
    source = _patches(padded(x, [(0, 0), (0, 0), *window.padding], range(4)), x.shape, window)
    result = Symbol.new(source.shape, x.dtype)
    if result.size:
        graph().add(Map(unchanged, x.dtype, [Operand(source)], [Operand(result)]))
    return result


def scatter(parts: Symbol, shape: Shape, window: Window) -> Symbol:
    sizes = [size + sum(pads) for size, pads in zip(shape[2:], window.padding, strict=True)]
    canvas = Symbol.new((*shape[:2], *sizes), parts.dtype)
    clear(canvas)
    if parts.size:
        parts, target = laid_out(parts, range(6)), Operand(_patches(canvas, shape, window))
        adding = _RowMajor(np.add, parts.dtype, [Operand(parts), target], [target])
        # Patches overlap, so a task takes whole planes, and adds one tap after another.
        cuts = [pieces(size, 1) for size in parts.shape]
        cuts[3], cuts[0] = cuts_of_about(
            max(BOX_ELEMENTS // sizes[0] // sizes[1], 1), shape[:2], (1, 0)
        )
        boxes = TaskPartition.grid(parts.shape, cuts, range(6))
        graph().add(Stage([call_of(adding, boxes)], len(boxes), cycles_of(adding)))
    top, left = window.height.before, window.width.before
    return canvas[:, :, top : top + shape[2], left : left + shape[3]]


class _RowMajor(Map):
    @property
    def order(self) -> list[int]:
        return list(range(len(self.shape)))


def _patches(canvas: Symbol, shape: Shape, window: Window) -> Symbol:
    """A view of padded images as (C, kh, kw, N, oh, ow), in which a pixel comes many times."""
    image, channel, *steps = canvas.steps
    taps = [step * axis.dilation for step, axis in zip(steps, window, strict=True)]
    places = [step * axis.stride for step, axis in zip(steps, window, strict=True)]
    axes = (shape[1], *window.kernel, shape[0], *window.outputs(shape))
    return replace(canvas, shape=axes, steps=(channel, *taps, image, *places)).tidy()
