"""Patches and pooling. Each thread gathers what its own element needs, so none writes another's."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from deeplayer.backend.arrays import Shape
from deeplayer.compiler.buffers.graph import graph
from deeplayer.compiler.buffers.symbol import Symbol
from deeplayer.compiler.cuda.source import Source
from deeplayer.compiler.cuda.work import ThreadIndex, Work
from deeplayer.compiler.ir.window import Axis, Window


def gather(x: Symbol, window: Window) -> Symbol:
    """Every patch: (channels, kernel height, kernel width, batch, output height, output width)."""
    shape = (x.shape[1], *window.kernel, len(x), *window.outputs(x.shape))

    def compute(code: Source, place: ThreadIndex) -> list[Any]:
        channel, i, j, image, p, q = place.indices(shape)
        value = code.variable(0, x.dtype)
        for pixel in _pixel(code, x.shape, window, (p, q), (i, j)):
            value.value = code[x, image, channel, *pixel]
        return [value.value]

    return _each(compute, [Symbol.new(shape, x.dtype)], [x], x.shape, window)[0]


def scatter(parts: Symbol, shape: Shape, window: Window) -> Symbol:
    """The transpose of `gather`."""

    def compute(code: Source, place: ThreadIndex) -> list[Any]:
        image, channel, *pixel = place.indices(shape)
        total = code.variable(0, parts.dtype)
        for output, tap in _windows_over(code, shape, window, pixel):
            total.value += code[parts, channel, *tap, image, *output]
        return [total.value]

    return _each(compute, [Symbol.new(shape, parts.dtype)], [parts], shape, window)[0]


def pool(x: Symbol, window: Window, largest: bool) -> Symbol:
    if largest:
        return _largest(x, window)[0]
    result = _pooled(x, window, x.dtype)

    def compute(code: Source, place: ThreadIndex) -> list[Any]:
        total = code.variable(0, x.dtype)
        for _, value in _values_under(code, x, window, place.indices(result.shape)):
            total.value += value
        return [total.value / math.prod(window.kernel)]

    return _each(compute, [result], [x], x.shape, window)[0]


def pool_wrt_x(x: Symbol | None, gradient: Symbol, shape: Shape, window: Window) -> Symbol:
    winners = [] if x is None else [_largest(x, window)[1]]

    def compute(code: Source, place: ThreadIndex) -> list[Any]:
        image, channel, *pixel = place.indices(shape)
        total = code.variable(0, gradient.dtype)
        for output, (i, j) in _windows_over(code, shape, window, pixel):
            share = code[gradient, image, channel, *output]
            if winners:
                winner = code.value(code[winners[0], image, channel, *output])
                won = winner == i * window.width.kernel + j
                total.value += np.where(won, share, 0)
            else:
                total.value += share / math.prod(window.kernel)
        return [total.value]

    result = Symbol.new(shape, gradient.dtype, (gradient if x is None else x).order)
    return _each(compute, [result], [gradient, *winners], shape, window)[0]


def _pooled(x: Symbol, window: Window, dtype: np.dtype[Any]) -> Symbol:
    return Symbol.new((*x.shape[:2], *window.outputs(x.shape)), dtype, x.order)


def _largest(x: Symbol, window: Window) -> list[Symbol]:
    """Each window's largest value, and the first tap that has it. Both passes share them."""
    tap_type = np.min_scalar_type(math.prod(window.kernel))
    results = [_pooled(x, window, x.dtype), _pooled(x, window, tap_type)]

    def compute(code: Source, place: ThreadIndex) -> list[Any]:
        best, winner = code.variable(0, x.dtype), code.variable(-1)
        for tap, value in _values_under(code, x, window, place.indices(results[0].shape)):
            first_nan = np.isnan(value) & ~np.isnan(best.value)
            with code.when((winner.value < 0) | (value > best.value) | first_nan):
                best.value, winner.value = value, tap
        return [best.value, winner.value]

    def make() -> list[Symbol]:
        return _each(compute, results, [x], x.shape, window)

    return graph().derived(x, ("largest", window), make)


def _each(
    compute: Any, results: list[Symbol], tables: Sequence[Symbol], shape: Shape, window: Window
) -> list[Symbol]:
    like, reach, taps = results[0], get_reach(shape, window), math.prod(window.kernel)
    Work(compute, like.dtype, like, (), results, tables, reach=reach, term_count=taps).record()
    return results


def get_reach(shape: Shape, window: Window) -> int:
    """A bound on the indices of taps and of padded pixels."""
    padded = (size + sum(axis) for size, axis in zip(shape[2:], window, strict=True))
    return max(math.prod(window.kernel), *padded)


def _pixel(
    code: Source, shape: Shape, window: Window, output: Sequence[Any], tap: Sequence[Any]
) -> Iterator[list[Any]]:
    """The pixel that a tap of an output reads, unless that is padding."""
    y, x = (
        at * axis.stride + t * axis.dilation - axis.before
        for at, t, axis in zip(output, tap, window, strict=True)
    )
    with code.when((y >= 0) & (y < shape[2]) & (x >= 0) & (x < shape[3])):
        yield [y, x]


def _values_under(
    code: Source, x: Symbol, window: Window, indices: Sequence[Any]
) -> Iterator[tuple[Any, Any]]:
    """Each tap of one output that is not padding, in row-major order, with its value."""
    for i in code.loop(window.height.kernel):
        for j in code.loop(window.width.kernel):
            for pixel in _pixel(code, x.shape, window, indices[2:], (i, j)):
                yield i * window.width.kernel + j, code[x, *indices[:2], *pixel]


def _windows_over(
    code: Source, shape: Shape, window: Window, pixel: Sequence[Any]
) -> Iterator[tuple[tuple[Any, Any], tuple[Any, Any]]]:
    """Each output that reads a pixel, with the tap that does."""
    height, width = window.outputs(shape)
    for p, i in _outputs_over(code, window.height, height, pixel[0]):
        for q, j in _outputs_over(code, window.width, width, pixel[1]):
            yield (p, q), (i, j)


def _outputs_over(code: Source, axis: Axis, count: int, pixel: Any) -> Iterator[tuple[Any, Any]]:
    padded = pixel + axis.before
    if axis.reach <= axis.stride and axis.dilation == 1:  # At most one output reads it.
        output, tap = padded.split(axis.stride)
        with code.when(output < count, tap < axis.kernel):
            yield output, tap
        return
    first = np.maximum(padded - axis.reach + axis.stride, 0).split(axis.stride)[0]
    for output in code.loop(np.minimum(padded.split(axis.stride)[0] + 1, count), first):
        tap, between = (padded - output * axis.stride).split(axis.dilation)
        with code.when(between == 0):
            yield output, tap
