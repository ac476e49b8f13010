"""Copies from one layout to another, on any device."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from deeplayer.compiler.buffers.graph import graph
from deeplayer.compiler.buffers.nodes import Map, Operand
from deeplayer.compiler.buffers.symbol import Symbol
from deeplayer.compiler.ir.expressions import unchanged
from deeplayer.compiler.ir.inputs import float_type

_MIN_TRANSPOSE_SIZE = 64


def zero() -> float:
    return 0


def clear(target: Symbol) -> None:
    if target.size:
        graph().add(Map(zero, float_type(target), [], [Operand(target)]))


def needs_transpose(source: Symbol, target: Symbol) -> bool:
    """Whether the two have different contiguous axes, so that a blocked copy is faster."""
    if graph().transpose is None:
        return False
    if source.size < _MIN_TRANSPOSE_SIZE or 1 not in source.steps or 1 not in target.steps:
        return False
    return source.dtype.itemsize >= 4 and source.steps[target.steps.index(1)] > 1


def assign(target: Symbol, source: Symbol) -> None:
    if not target.size:
        return
    source = source.broadcast_to(target.shape)
    transpose = graph().transpose
    if transpose is None or not needs_transpose(source, target):
        graph().add(Map(unchanged, float_type(target), [Operand(source)], [Operand(target)]))
    elif source.dtype != target.dtype:
        assign(target, copied(source, dtype=target.dtype))
    else:
        transpose(target, source)


def copied(source: Symbol, order: Sequence[int] | None = None, dtype: Any = None) -> Symbol:
    order = source.order if order is None else order
    target = Symbol.new(source.shape, source.dtype if dtype is None else dtype, order)
    assign(target, source)
    return target


def laid_out(source: Symbol, order: Sequence[int]) -> Symbol:
    """`source` with its axes in `order` in memory: itself, or a copy that others share."""
    if source.is_laid_out(order):
        return source
    # A view and its transposes share one copy.
    axes = source.order
    canonical, permutation = source.transpose(axes), [axes.index(axis) for axis in order]
    key = ("layout", *(place for place in permutation if canonical.shape[place] > 1))
    return (
        graph()
        .derived(canonical, key, lambda: copied(canonical, permutation))
        .transpose(np.argsort(axes))
    )
