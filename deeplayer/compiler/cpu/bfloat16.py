"""Products and convolutions on bfloat16 dot products, where `allow_bfloat16` permits them.

The instruction adds two products of bfloat16 numbers to each float32 lane. So both operands are
folded in half along the axis that is summed, with two rounded numbers in the bits of each float32
element, and the usual lowering runs on those with the instruction in place of a multiply-add.
"""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from deeplayer.backend.arrays import Shape
from deeplayer.backend.precision import get_precision
from deeplayer.compiler.buffers.graph import graph
from deeplayer.compiler.buffers.maps import evaluate
from deeplayer.compiler.buffers.symbol import Symbol
from deeplayer.compiler.cpu import convolution as images
from deeplayer.compiler.cpu import convolution_weights, winograd
from deeplayer.compiler.cpu import product as products
from deeplayer.compiler.cpu.layout import padded
from deeplayer.compiler.cpu.llvm.target import lanes_of, target
from deeplayer.compiler.cpu.tiles import use_pairs
from deeplayer.compiler.ir.window import Window

# Folding an element takes as long as this many multiply-adds, and saves half of those that use it.
_FOLDING_COST = 12
_MIN_TERM_COUNT = 16


def product(
    a: Symbol, b: Symbol, start: Symbol | None, row_major: bool | None, sparse: str = ""
) -> Symbol:
    batch = math.prod(np.broadcast_shapes(a.shape[:-2], b.shape[:-2]))
    if not _is_quicker(a, b, a.shape[-1], batch * a.shape[-2] * b.shape[-1]):
        return products.product(a, b, start, row_major, sparse)
    with use_pairs():
        return products.product(_fold(a, a.ndim - 1), _fold(b, b.ndim - 2), start, row_major)


def convolution(
    x: Symbol, weight: Symbol, bias: Symbol | None, window: Window, groups: int
) -> Symbol:
    shape = (len(x), len(weight), *window.outputs(x.shape))
    if not _is_quicker_convolution(x, weight, x.shape[1], x, shape, window, groups):
        return images.convolution(x, weight, bias, window, groups)
    with use_pairs():
        return images.convolution(_fold(x, 1), _fold(weight, 1), bias, window, groups)


def convolution_wrt_x(
    gradient: Symbol, weight: Symbol, shape: Shape, window: Window, groups: int
) -> Symbol:
    if not _is_quicker_convolution(gradient, weight, len(weight), gradient, shape, window, groups):
        return images.convolution_wrt_x(gradient, weight, shape, window, groups)
    with use_pairs():
        return images.convolution_wrt_x(_fold(gradient, 1), _fold(weight, 0), shape, window, groups)


def convolution_wrt_weight(x: Symbol, gradient: Symbol, window: Window, groups: int) -> Symbol:
    lower = convolution_weights.convolution_wrt_weight
    if not _is_quicker_convolution(x, gradient, len(x), x, gradient.shape, window, groups):
        return lower(x, gradient, window, groups)
    with use_pairs():
        return lower(_fold(x, 0), _fold(gradient, 0), window, groups)


def _is_quicker(a: Symbol, b: Symbol, term_count: int, sum_count: float) -> bool:
    """Whether to fold `a` and `b`, which give `sum_count` sums along an axis of `term_count`."""
    if get_precision() != "bfloat16" or a.dtype != np.float32 or not target().has_bfloat16:
        return False
    saving = term_count * sum_count / 2 - _FOLDING_COST * (a.size + b.size)
    return term_count >= _MIN_TERM_COUNT and saving > 0


def _is_quicker_convolution(
    a: Symbol, b: Symbol, term_count: int, source: Symbol, shape: Shape, window: Window, groups: int
) -> bool:
    pixel_count = min(math.prod(shape[2:]), math.prod(source.shape[2:]))
    work = math.prod((*shape[:2], source.shape[1], pixel_count, *window.kernel))
    if groups > 1 or not _is_quicker(a, b, term_count, work / max(term_count, 1)):
        return False
    # A core starts two instructions a cycle, each with two products in each lane.
    return winograd.choose_tiling(source, shape, window, 1).cycles > work / 4 / lanes_of(a.dtype)


def _fold(x: Symbol, axis: int) -> Symbol:
    """Element i along `axis` holds element i of each half of `x`."""

    def create() -> Symbol:
        widths = [(0, size % 2 * (index == axis)) for index, size in enumerate(x.shape)]
        even = padded(x, widths, x.order) if x.shape[axis] % 2 else x
        half, others = even.shape[axis] // 2, (slice(None),) * axis
        halves = [even[*others, :half], even[*others, half:]]
        return evaluate(_pack_pair, halves, halves[0].shape, x.dtype, [x.dtype])[0]

    return graph().derived(x, ("folded", axis), create)


def _pack_pair(low: Any, high: Any) -> Any:
    return (_round_to_bfloat16(low) | _round_to_bfloat16(high) << 16).view(np.float32)


def _round_to_bfloat16(x: Any) -> Any:
    """The upper 16 bits, rounded to the nearest and to even. A NaN stays one."""
    bits = np.where(np.isnan(x), np.nan, x).view(np.uint32)
    return (bits + 0x7FFF + (bits >> 16 & 1)) >> 16
