"""Element-wise formulas. They are recorded as on the CPU, and then written as CUDA C."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from deeplayer.backend.arrays import Shape
from deeplayer.compiler.buffers import maps
from deeplayer.compiler.buffers.copies import copied
from deeplayer.compiler.buffers.graph import graph
from deeplayer.compiler.buffers.nodes import Map, Operand
from deeplayer.compiler.buffers.symbol import Symbol
from deeplayer.compiler.cuda.source import Source
from deeplayer.compiler.cuda.work import ThreadIndex, Work
from deeplayer.compiler.ir.expressions import results_of, unchanged
from deeplayer.compiler.ir.scalar import FLOAT32, FLOAT64, INT64


def narrowed(operands: Sequence[Symbol], real: np.dtype[Any]) -> list[Symbol]:
    """A float64 coefficient of a float32 formula is rounded once, and not by every thread: most
    cards are slow at anything with float64 in it. The host rounds those that it holds."""

    def narrow(x: Symbol) -> Symbol:
        if (real, x.dtype, x.size) != (FLOAT32, FLOAT64, 1) or x.buffer.on_host:
            return x
        return graph().derived(x, "narrowed", lambda: copied(x, dtype=real))

    return [narrow(operand) for operand in operands]


def evaluate(
    formula: Callable[..., Any],
    operands: Sequence[Symbol],
    shape: Shape,
    real: np.dtype[Any],
    dtypes: Sequence[np.dtype[Any]],
) -> list[Symbol]:
    return maps.evaluate(formula, narrowed(operands, real), shape, real, dtypes)


def update(
    formula: Callable[..., Any],
    targets: Sequence[Symbol],
    operands: Sequence[Symbol],
    real: np.dtype[Any],
    rows: Symbol | None,
    extra: int,
) -> list[Symbol]:
    return maps.update(formula, targets, narrowed(operands, real), real, rows, extra)


def as_work(node: Map) -> Work:
    like = Symbol.new(node.shape, node.real, node.order)
    inputs, outputs = (
        [operand.symbol for operand in operands if operand.rows is None]
        for operands in (node.inputs, node.outputs)
    )
    # A copy has no float type of its own, and an integer's would count as float64.
    floats = [o.symbol.dtype for o in node.inputs + node.outputs if o.symbol.dtype.kind == "f"]
    real = node.real if floats or node.formula is not unchanged else FLOAT32
    if node.indices is None:
        return Work(lambda code, _, *x: results_of(node.formula, x), real, like, inputs, outputs)
    tables, targets = (
        [_whole(operand) for operand in operands if operand.rows is not None]
        for operands in (node.inputs, node.outputs)
    )
    rows = node.indices[:, *[None] * (like.ndim - 1)].broadcast_to(node.shape)
    height = min(len(table) for table in tables + targets)

    def compute(code: Source, place: ThreadIndex, row: Any, *values: Any) -> list[Any]:
        _, *rest = place.indices(node.shape)
        row, given = row.astype(INT64), iter(values)
        totals = [code.variable(0, output.dtype) for output in outputs]
        with code.when((row >= 0) & (row < height)):
            picked, kept = (code.value(row), *rest), iter(totals)
            operands = [
                next(given) if o.rows is None else code.working(code[_whole(o), *picked])
                for o in node.inputs
            ]
            for o, result in zip(node.outputs, results_of(node.formula, operands), strict=True):
                if o.rows is None:
                    next(kept).value = result
                else:
                    code[_whole(o), *picked] = result
        return [total.value for total in totals]

    return Work(compute, real, like, [rows, *inputs], outputs, tables, targets)


def _whole(operand: Operand) -> Symbol:
    assert operand.rows is not None
    return replace(operand.symbol, shape=(operand.rows, *operand.symbol.shape[1:]))
