"""The layouts that products and convolutions want their operands in."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from deeplayer.compiler.buffers.copies import assign, clear, laid_out, needs_transpose
from deeplayer.compiler.buffers.graph import graph
from deeplayer.compiler.buffers.symbol import Symbol
from deeplayer.compiler.cpu.partition import ceiling
from deeplayer.compiler.cpu.transposition import transposing_cycles

# The layouts of images: (height, width, batch, channels) and (channels, height, width, batch).
CHANNELS_INSIDE, BATCH_INSIDE = (2, 3, 0, 1), (1, 2, 3, 0)
# And (batch, height, width, channels), in which a band of an image's rows is contiguous.
BATCH_OUTSIDE = (0, 2, 3, 1)


def make_last_axis_contiguous(x: Symbol) -> Symbol:
    """`x` with the elements of its last axis side by side."""
    return x if x.steps[-1] == 1 or x.shape[-1] == 1 else laid_out(x, range(x.ndim))


def make_channels_contiguous(images: Symbol, order: Sequence[int]) -> Symbol:
    """`images`, or their transposition into the layout `order` if their channels are not inside."""
    like = Symbol.new(images.shape, images.dtype, order)
    return laid_out(images, order) if needs_transpose(images, like) else images


def relayout_cycles(source: Symbol, order: Sequence[int]) -> float:
    return 0 if source.is_laid_out(order) else transposing_cycles(source.size, source.dtype)


def padded(source: Symbol, widths: Sequence[tuple[int, int]], order: Sequence[int]) -> Symbol:
    """`source` in the layout `order`, with zeros before and after it along each axis."""
    if not np.any(widths):
        return laid_out(source, order)

    def make() -> Symbol:
        shape = [size + sum(width) for size, width in zip(source.shape, widths, strict=True)]
        inside = whole = Symbol.new(shape, source.dtype, order)
        for axis, (size, (before, _)) in enumerate(zip(source.shape, widths, strict=True)):
            others = (slice(None),) * axis
            clear(inside[*others, :before])
            clear(inside[*others, before + size :])
            inside = inside[*others, before : before + size]
        assign(inside, source)
        return whole

    return graph().derived(source, ("padded", *widths, *order), make)


def in_panels(source: Symbol, width: int) -> Symbol:
    """The last axis cut into panels, each dense: `(..., n)` becomes `(panels, ..., width)`."""

    def make() -> Symbol:
        *rest, size = source.shape
        whole = size // width
        panels = Symbol.new((ceiling(size, width), *rest, width), source.dtype)
        cut = source[..., : whole * width].reshape(*rest, whole, width)
        assign(panels[:whole], cut.transpose(len(rest), *range(len(rest)), len(rest) + 1))
        if size % width:
            assign(panels[whole, ..., : size % width], source[..., whole * width :])
        return panels

    return graph().derived(source, ("panels", width), make)
