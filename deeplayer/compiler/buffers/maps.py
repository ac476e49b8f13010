"""Recording element-wise work, on any device: the layouts of its operands and results."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from itertools import compress
from typing import Any

import numpy as np

from deeplayer.backend.arrays import Shape
from deeplayer.compiler.buffers.copies import assign, laid_out, needs_transpose
from deeplayer.compiler.buffers.graph import graph
from deeplayer.compiler.buffers.nodes import Map, Operand
from deeplayer.compiler.buffers.symbol import POSITIONS, PositionBuffer, Symbol
from deeplayer.compiler.ir.expressions import unchanged
from deeplayer.compiler.ir.formula import trace_formula


def positions(shape: Shape) -> Symbol:
    return replace(Symbol.new(shape, np.int64), buffer=POSITIONS)


def choose_result_order(operands: Sequence[Symbol], shape: Shape) -> list[int]:
    """The layout of the first operand that varies along the most elements."""
    views = [x.broadcast_to(shape) for x in operands if not isinstance(x.buffer, PositionBuffer)]
    leader = max(views, key=lambda x: math.prod(compress(shape, x.steps)), default=None)
    if leader is None:
        return list(range(len(shape)))
    order = [axis for axis in leader.order if leader.steps[axis]]
    # An axis along which it is constant follows the one before it, so that a reshape can join them.
    for axis in range(len(shape)):
        if not leader.steps[axis]:
            order.insert(order.index(axis - 1) + 1 if axis else 0, axis)
    return sorted(order, key=lambda axis: shape[axis] > 1)


def align_operand(operand: Symbol, like: Symbol) -> Symbol:
    """`operand` broadcast to `like`, and copied first if its contiguous axis differs."""
    if operand.ndim < like.ndim:
        operand = operand.reshape((1,) * (like.ndim - operand.ndim) + operand.shape)
    if not isinstance(operand.buffer, PositionBuffer) and needs_transpose(operand, like):
        operand = _lay_out_operand(operand, like.order)
    return operand.broadcast_to(like.shape)


def _lay_out_operand(operand: Symbol, order: Sequence[int]) -> Symbol:
    """A formula of broadcast operands, such as a mean's gradient, had no layout to follow. If it
    is the latest node, it is evaluated again in `order`, which is quicker than a transposition."""
    for node in graph().nodes[-1:]:
        if isinstance(node, Map) and node.outputs == [Operand(operand)] and node.indices is None:
            inputs = [x.symbol for x in node.inputs]
            if all(x.span < operand.size and x.buffer is not operand.buffer for x in inputs):
                result = Symbol.new(operand.shape, operand.dtype, order)
                graph().add(replace(node, outputs=[Operand(result)]))
                return result
    return laid_out(operand, order)


def evaluate(
    formula: Callable[..., Any],
    operands: Sequence[Symbol],
    shape: Shape,
    real: np.dtype[Any],
    dtypes: Sequence[np.dtype[Any]],
) -> list[Symbol]:
    # An operand that the formula ignores need not be kept in memory for it, nor even computed.
    used = trace_formula(formula, [operand.dtype for operand in operands], real).used
    operands = [
        x if uses else graph().capture(np.zeros((), x.dtype))
        for x, uses in zip(operands, used, strict=True)
    ]
    order = choose_result_order(operands, shape)
    results = [Symbol.new(shape, dtype, order) for dtype in dtypes]
    if results[0].size:
        inputs = [Operand(align_operand(operand, results[0])) for operand in operands]
        graph().add(Map(formula, real, inputs, [Operand(result) for result in results]))
    return results


def update(
    formula: Callable[..., Any],
    targets: Sequence[Symbol],
    operands: Sequence[Symbol],
    real: np.dtype[Any],
    rows: Symbol | None,
    extra: int,
) -> list[Symbol]:
    shape = targets[0].shape if rows is None else (len(rows), *targets[0].shape[1:])
    state = [Operand(x) if rows is None else _make_indexed_operand(x, rows) for x in targets]
    like = Symbol.new(shape, real, targets[0].order if rows is None else None)
    results = [Symbol.new(shape, real, like.order) for _ in range(extra)]
    if like.size:
        inputs = [Operand(align_operand(operand, like)) for operand in operands]
        outputs = state + [Operand(result) for result in results]
        graph().add(Map(formula, real, state + inputs, outputs, rows))
    return results


def take_rows(source: Symbol, rows: Symbol, dtype: np.dtype[Any]) -> Symbol:
    order = [0, *(axis for axis in source.order if axis)]
    if 2 * len(rows) >= len(source) and needs_transpose(
        source, Symbol.new(source.shape, dtype, order)
    ):
        source = laid_out(source, order)  # Transposing in blocks beats reading strided rows.
    result = Symbol.new((len(rows), *source.shape[1:]), dtype, order)
    return _add_copy(_make_indexed_operand(source, rows), result, rows)


def reverse(x: Symbol, axis: int) -> Symbol:
    """The only view with a negative step is this copy's operand."""
    steps = tuple(-step if index == axis else step for index, step in enumerate(x.steps))
    backwards = replace(x, steps=steps, start=x.start + (x.shape[axis] - 1) * x.steps[axis])
    return _add_copy(
        Operand(backwards), Symbol.new(x.shape, x.dtype, choose_result_order([x], x.shape))
    )


def _add_copy(source: Operand, result: Symbol, rows: Symbol | None = None) -> Symbol:
    if result.size:
        real = np.dtype(np.float64 if result.dtype.itemsize == 8 else np.float32)
        graph().add(Map(unchanged, real, [source], [Operand(result)], rows))
    return result


def _make_indexed_operand(source: Symbol, rows: Symbol) -> Operand:
    return Operand(replace(source, shape=(len(rows), *source.shape[1:])), len(source))


def join(parts: Sequence[Symbol], axis: int, dtype: np.dtype[Any]) -> Symbol:
    shape = list(parts[0].shape)
    shape[axis] = sum(part.shape[axis] for part in parts)
    largest = max(parts, key=lambda part: part.shape[axis])
    order = largest.order
    if largest.shape[axis] == 1:  # Stacked parts stay whole.
        order = [axis, *(other for other in order if other != axis)]
    result, start = Symbol.new(shape, dtype, order), 0
    for part in parts:
        assign(result[*(slice(None),) * axis, start : start + part.shape[axis]], part)
        start += part.shape[axis]
    return result
