"""Convolutions and their gradients: by cuDNN, or as products that read each patch in place.

Results have their channels last, and what follows keeps that layout.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np

from deeplayer.backend.arrays import Shape
from deeplayer.compiler.buffers.copies import clear, copied, laid_out
from deeplayer.compiler.buffers.graph import graph
from deeplayer.compiler.buffers.symbol import Symbol
from deeplayer.compiler.cuda import cudnn
from deeplayer.compiler.cuda.factors import (
    Contraction,
    Factor,
    record_by_element,
    record_by_row,
    record_unfolded,
)
from deeplayer.compiler.cuda.formulas import evaluate
from deeplayer.compiler.cuda.gpu import gpu
from deeplayer.compiler.cuda.products import MEDIUM_PRODUCT, list_products, list_tiles
from deeplayer.compiler.cuda.tunable import Candidates, Tunable
from deeplayer.compiler.cuda.windows import get_reach
from deeplayer.compiler.cuda.work import split_index
from deeplayer.compiler.ir.window import Window

CHANNELS_LAST = (0, 2, 3, 1)
_FILTERS_LAST = (2, 3, 1, 0)
# Without a tile: the most terms of a thread's element, and the most columns of a team's row.
_MOST_DIRECT_TERMS, _MOST_DIRECT_COLUMNS = 64, 32
_MOST_PATCH_BYTES = 96 << 20


def convolution(
    x: Symbol, weight: Symbol, bias: Symbol | None, window: Window, groups: int
) -> Symbol:
    shape = (len(x), len(weight), *window.outputs(x.shape))
    y = _record(
        list_forward, [x, weight], shape, window, groups, math.prod(shape) * weight[:1].size
    )
    if bias is None:
        return y
    return evaluate(np.add, [y, bias[:, None, None]], y.shape, y.dtype, [y.dtype])[0]


def convolution_wrt_x(
    gradient: Symbol, weight: Symbol, shape: Shape, window: Window, groups: int
) -> Symbol:
    cost = gradient.size * weight[:1].size
    return _record(list_wrt_x, [gradient, weight], shape, window, groups, cost)


def convolution_wrt_weight(x: Symbol, gradient: Symbol, window: Window, groups: int) -> Symbol:
    shape = (gradient.shape[1], x.shape[1] // groups, *window.kernel)
    cost = gradient.size * math.prod(shape[1:])
    return _record(list_wrt_weight, [x, gradient], shape, window, groups, cost)


def _record(
    list_candidates: Callable[..., Candidates],
    inputs: Sequence[Symbol],
    shape: Shape,
    window: Window,
    groups: int,
    cost: int,
) -> Symbol:
    result = Symbol.new(shape, inputs[0].dtype, CHANNELS_LAST)
    if cost:
        inputs = [copied(x) if x.buffer.on_host else x for x in inputs]
        graph().add(Tunable(list_candidates, inputs, [result], (window, groups), cost))
    else:
        clear(result)
    return result


def list_forward(x: Symbol, weight: Symbol, y: Symbol, window: Window, groups: int) -> Candidates:
    terms, width = (*window.kernel, weight.shape[1]), len(weight) // groups

    def locate_patch(group: Any, pixel: Any, term: Any) -> Any:
        return _locate_patch(x.shape, y.shape, window, terms, group, pixel, term)

    def locate_weight(group: Any, column: Any, term: Any) -> Any:
        i, j, channel = split_index(term, terms)
        return (group * width + column, channel, i, j), ()

    def contract(order: Shape) -> Contraction:
        factors = (
            Factor(_lay_out(x), locate_patch, True),
            Factor(laid_out(weight, order), locate_weight, True),
        )
        return Contraction(
            *factors, math.prod(terms), _view_pixels(y, groups), get_reach(x.shape, window)
        )

    own = _list_own(contract)
    if _is_pointwise(window, groups):
        own = list_products(_view_pixels(x), weight[None, :, :, 0, 0].mT, _view_pixels(y))
    return _add_cudnn(own, "conv_fprop", [x, weight], y, window, y.size * math.prod(terms))


def list_wrt_x(
    gradient: Symbol, weight: Symbol, result: Symbol, window: Window, groups: int
) -> Candidates:
    terms = (*window.kernel, len(weight) // groups)

    def locate_gradient(group: Any, pixel: Any, term: Any) -> Any:
        image, *position = split_index(pixel, (len(result), *result.shape[2:]))
        *tap, channel = split_index(term, terms)
        outputs, conditions = [], []
        for at, t, axis, size in zip(position, tap, window, gradient.shape[2:], strict=True):
            # The bias keeps the dividend positive.
            shifted = at + (axis.before + axis.reach * axis.stride) - t * axis.dilation
            output, remainder = shifted.split(axis.stride)
            outputs.append(output - axis.reach)
            conditions += [_is_below(outputs[-1], size), *[remainder == 0][: axis.stride > 1]]
        return (image, group * terms[2] + channel, *outputs), conditions

    def locate_weight(group: Any, column: Any, term: Any) -> Any:
        i, j, channel = split_index(term, terms)
        return (group * terms[2] + channel, column, i, j), ()

    def contract(order: Shape) -> Contraction:
        factors = (
            Factor(_lay_out(gradient), locate_gradient, True),
            Factor(laid_out(weight, order), locate_weight, False),
        )
        reach = get_reach(result.shape, window) + max(axis.reach * axis.stride for axis in window)
        return Contraction(*factors, math.prod(terms), _view_pixels(result, groups), reach)

    own = _list_own(contract)
    if _is_pointwise(window, groups):
        own = list_products(_view_pixels(gradient), weight[None, :, :, 0, 0], _view_pixels(result))
    return _add_cudnn(
        own, "conv_dgrad", [gradient, weight], result, window, gradient.size * weight[:1].size
    )


def list_wrt_weight(
    x: Symbol, gradient: Symbol, result: Symbol, window: Window, groups: int
) -> Candidates:
    columns, height = (*window.kernel, result.shape[1]), len(result) // groups
    matrices = result.transpose(CHANNELS_LAST).reshape(groups, height, math.prod(columns))
    if _is_pointwise(window, groups):
        own = list_products(_view_pixels(gradient).mT, _view_pixels(x), matrices)
    else:

        def locate_patch(group: Any, column: Any, pixel: Any) -> Any:
            return _locate_patch(x.shape, gradient.shape, window, columns, group, pixel, column)

        rows = _view_pixels(gradient, groups).mT
        factors = (
            Factor(rows, lambda *at: (at, ()), False),
            Factor(_lay_out(x), locate_patch, False),
        )
        contraction = Contraction(*factors, rows.shape[2], matrices, get_reach(x.shape, window))
        own = list_tiles(contraction, load_cost=5) | _list_unfolded(contraction)
        if math.prod(columns) <= _MOST_DIRECT_COLUMNS:
            direct: Candidates = {"direct": partial(record_by_row, contraction)}
            own = direct if height == 1 else own | direct
    return _add_cudnn(
        own, "conv_wgrad", [x, gradient], result, window, gradient.size * math.prod(columns)
    )


def _list_own(contract: Callable[[Shape], Contraction]) -> Candidates:
    """`contract(order)` has its weight in that order."""
    contraction = contract(CHANNELS_LAST)
    direct: Candidates = {"direct": partial(record_by_element, contract(_FILTERS_LAST))}
    is_short = contraction.term_count <= _MOST_DIRECT_TERMS
    if contraction.result.shape[2] < 4:  # A tile would be mostly empty.
        return direct if is_short else direct | list_tiles(contraction, load_cost=4)
    tiles = list_tiles(contraction, load_cost=4)
    return tiles | (direct if is_short else {}) | _list_unfolded(contraction)


def _list_unfolded(contraction: Contraction) -> Candidates:
    """Without cuDNN, only stored patches can use the tensor cores. The fixed rule never does."""
    group_count, *sides = contraction.result.shape
    size = sum(sides) * contraction.term_count * contraction.result.dtype.itemsize
    if cudnn.load_frontend() or group_count > 1 or size > _MOST_PATCH_BYTES:
        return {}
    return {"patches": partial(record_unfolded, contraction)}


def _add_cudnn(
    own: Candidates, name: str, inputs: Sequence[Symbol], result: Symbol, window: Window, cost: int
) -> Candidates:
    geometry = {
        "pre_padding": [axis.before for axis in window],
        "post_padding": [axis.after for axis in window],
        "stride": [axis.stride for axis in window],
        "dilation": [axis.dilation for axis in window],
    }

    def define_graph(builder: Any, *tensors: Any) -> list[Any]:
        return [getattr(builder, name)(*tensors, **geometry)]

    inputs = [laid_out(x, CHANNELS_LAST) for x in inputs]
    library = cudnn.list_plans(define_graph, (name, window), inputs, [result], CHANNELS_LAST)
    prefers_own = gpu().precision == "float32" or cost <= MEDIUM_PRODUCT // 2 or "cublas" in own
    return own | library if prefers_own else library | own


def _locate_patch(
    images: Shape,
    outputs: Shape,
    window: Window,
    patch: Shape,
    group: Any,
    pixel: Any,
    element: Any,
) -> tuple[Sequence[Any], Sequence[Any]]:
    """An element of the patch under an output pixel. `patch` is (height, width, channels)."""
    image, *output = split_index(pixel, (outputs[0], *outputs[2:]))
    *tap, channel = split_index(element, patch)
    position = [
        at * axis.stride + t * axis.dilation - axis.before
        for at, t, axis in zip(output, tap, window, strict=True)
    ]
    conditions = [
        _is_below(at, size)
        for at, size, axis in zip(position, images[2:], window, strict=True)
        if axis.before or axis.after
    ]
    return (image, group * patch[2] + channel, *position), conditions


def _is_below(index: Any, size: int) -> Any:
    return (index >= 0) & (index < size)


def _is_pointwise(window: Window, groups: int) -> bool:
    return groups == 1 and all(axis[:4] == (1, 1, 0, 0) for axis in window)


def _lay_out(images: Symbol) -> Symbol:
    """With few channels, a patch's rows are as good a run of addresses."""
    return laid_out(images, CHANNELS_LAST) if images.shape[1] > 4 else images


def _view_pixels(images: Symbol, groups: int = 1) -> Symbol:
    """As (groups, pixels of all images, channels of a group)."""
    pixels = laid_out(images, CHANNELS_LAST).transpose(CHANNELS_LAST)
    return pixels.reshape(-1, groups, images.shape[1] // groups).swapaxes(0, 1)
