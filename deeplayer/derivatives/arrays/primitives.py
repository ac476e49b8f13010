"""Composite primitives. Each has its own derivative rule, and expands into other primitives."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from deeplayer.backend.arrays import Array
from deeplayer.backend.devices import array_module
from deeplayer.compiler.ir.expressions import IDENTITY, unchanged
from deeplayer.compiler.ir.graph import ArrayType
from deeplayer.compiler.ir.primitive import primitive
from deeplayer.compiler.ir.primitives.elementwise import assign, empty
from deeplayer.compiler.ir.primitives.rows import group
from deeplayer.kernels.sequences.rows import reduce_segments, update_rows


def _infer_same_type(x: ArrayType, *settings: Any) -> ArrayType:
    return x


@primitive(_infer_same_type, ["x"], expansion=unchanged)
def identity(x: Any) -> Any:
    """A new value, so that a transform can tell its argument from other uses of `x`."""
    return x.copy()


@primitive(_infer_same_type, ["x"], expansion=unchanged)
def detach(x: Array) -> Array:
    """`x`, with no derivative."""
    return x.copy()


def _take_second(old: Any, new: Any) -> Any:
    return new


def _expand_scatter(combine: np.ufunc, values: Array, rows: Array, row_count: int) -> Array:
    shape = (row_count, *values.shape[1:])
    table = empty((row_count, math.prod(shape[1:])), values.dtype)
    assign(table, np.array(IDENTITY[combine], values.dtype))
    if values.size and row_count:
        terms = values.reshape(len(rows), table.shape[1])
        distinct, offsets, order, count = group(
            rows, np.array(len(rows)), min(len(rows), row_count)
        )
        totals = reduce_segments(combine, unchanged, offsets, terms, order=order, count=count)
        update_rows(_take_second, count, [table], distinct, totals)
    return table.reshape(shape)


@primitive(
    lambda combine, values, rows, row_count: ArrayType(
        (row_count, *values.shape[1:]), values.dtype
    ),
    ["values", "rows"],
    expansion=_expand_scatter,
)
def scatter(combine: np.ufunc, values: Array, rows: Array, row_count: int) -> Array:
    """Row i combines every `values[j]` with `rows[j] == i`. The rows are int64, and in range."""
    shape = (row_count, *values.shape[1:])
    table: Array = array_module(values).full(shape, IDENTITY[combine], values.dtype)
    combine.at(table, rows, values)
    return table


def accumulate_by_doubling(combine: np.ufunc, x: Any, axis: int) -> Any:
    """`combine.accumulate(x, axis)` in log₂ n parallel steps (Hillis and Steele, 1986)."""
    leading, distance = (slice(None),) * axis, 1
    while distance < x.shape[axis]:
        combined = combine(x[*leading, :-distance], x[*leading, distance:])
        x, distance = np.concatenate([x[*leading, :distance], combined], axis), 2 * distance
    return np.copy(x) if distance == 1 else x


@primitive(
    _infer_same_type, ["x"], expansion=lambda x, axis: accumulate_by_doubling(np.add, x, axis)
)
def cumulative_sum(x: Array, axis: int) -> Array:
    return np.cumsum(x, axis, x.dtype)
