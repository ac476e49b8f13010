"""Formulas over a number of rows that is known only at run time. For use inside kernels.

Ragged and sparse values change their size with every batch, and a replayed program cannot. So their
arrays have a fixed capacity, and a `count` says how many rows are live. Time follows the count, and
the other rows of a result hold garbage.

An operand is a scalar, an array with a row or one number for each row, or `Picked(table, rows)`.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from deeplayer.backend.arrays import Array, Shape
from deeplayer.backend.errors import BMLSError
from deeplayer.compiler.ir.expressions import Formula
from deeplayer.compiler.ir.inputs import as_array, float_type
from deeplayer.compiler.ir.primitives import rows as primitives
from deeplayer.compiler.ir.primitives.rows import Picked as Picked
from deeplayer.compiler.ir.primitives.rows import group as group
from deeplayer.compiler.ir.primitives.rows import lay_out as lay_out
from deeplayer.compiler.ir.primitives.rows import with_capacity as with_capacity
from deeplayer.kernels.formulas import elementwise, positions, prepare_formula

_LEAST_CAPACITY = 64


def capacity_for(count: int) -> int:
    """A power of two, so that counts of about one size share a trace."""
    return _LEAST_CAPACITY if count <= _LEAST_CAPACITY else 1 << (count - 1).bit_length()


def each_row(formula: Formula, count: Array, *operands: Any, dtype: DTypeLike | None = None) -> Any:
    """Like `elementwise`, on the first `count` rows."""
    flat, shape = _flatten_operands(operands)
    real = float_type(*map(_array, flat))
    result = real if dtype is None else np.dtype(dtype)
    real = result if result == np.float64 else real
    formula, several, made = prepare_formula(formula, list(map(_array, flat)), real)
    results = primitives.each_row(
        formula, count, [], flat, _get_matrix_shape(shape), real, [result] * made
    )
    return tuple(x.reshape(shape) for x in results) if several else results[0].reshape(shape)


def update_rows(
    formula: Formula, count: Array, tables: Sequence[Array], rows: Array, *operands: Any
) -> list[Array]:
    """Like `update`, on the first `count` of `rows`, which are distinct and in range."""
    flat, shape = _flatten_operands([*(Picked(table, rows) for table in tables), *operands])
    real, kept = float_type(*tables), len(tables)
    formula, _, made = prepare_formula(formula, list(map(_array, flat)), real)
    extra = made - kept
    if extra < 0:
        raise BMLSError(f"the formula gives {extra + kept} results for {kept} arrays to update")
    results = primitives.each_row(
        formula, count, flat[:kept], flat[kept:], _get_matrix_shape(shape), real, [real] * extra
    )
    return [x.reshape(shape) for x in results]


def reduce_segments(
    combine: np.ufunc,
    formula: Formula,
    offsets: Array,
    *operands: Any,
    order: Array | None = None,
    count: Array | None = None,
    dtype: DTypeLike | None = None,
) -> Array:
    """Row i of the result combines `formula(*operands)` over rows `offsets[i]:offsets[i + 1]`, or
    over the rows that this slice of `order` lists. With `count`, only so many are live."""
    flat, shape = _flatten_operands(operands)
    real = np.dtype(dtype or float_type(*map(_array, flat)))
    formula, _, _ = prepare_formula(formula, list(map(_array, flat)), real)
    live = np.array(len(offsets) - 1) if count is None else count
    result = primitives.reduce_segments(
        combine, formula, offsets, order, live, flat, _get_matrix_shape(shape), real
    )
    return result.reshape(len(result), *shape[1:])


def joined(first: Array, count: Array, second: Array, more: Array) -> tuple[Array, Array]:
    """`count` rows of `first`, then `more` of `second`, and how many that is."""
    total = elementwise(np.add, count, more, dtype=np.int64)
    position = positions((len(first) + len(second),))
    first_rows, second_rows = each_row(_compute_source_rows, total, position, count, dtype=np.int64)
    operands = position, count, Picked(first, first_rows), Picked(second, second_rows)
    dtype = np.result_type(first.dtype, second.dtype)
    return each_row(_select_source, total, *operands, dtype=dtype), total


def _compute_source_rows(position: Any, count: Any) -> tuple[Any, Any]:
    return np.where(position < count, position, 0), np.maximum(position - count, 0)


def _select_source(position: Any, count: Any, first: Any, second: Any) -> Any:
    return np.where(position < count, first, second)


def _array(operand: Any) -> Array:
    array: Array = operand.table if isinstance(operand, Picked) else operand
    return array


def _get_matrix_shape(shape: Shape) -> tuple[int, int]:
    return shape[0], math.prod(shape[1:])


def _flatten_operands(operands: Sequence[Any]) -> tuple[list[Any], Shape]:
    """The operands as scalars and matrices, and the shape of a result."""
    given = [x if isinstance(x, Picked) else as_array(x) for x in operands]
    shapes = [
        (len(x.rows), *x.table.shape[1:]) if isinstance(x, Picked) else x.shape for x in given
    ]
    features = {shape[1:] for shape in shapes} - {()}
    if len(features) > 1:
        raise BMLSError(f"the rows must have one shape, got {' and '.join(map(str, features))}")

    def flat(x: Any) -> Any:
        if isinstance(x, Picked):
            return Picked(flat(x.table), x.rows)
        return x.reshape(_get_matrix_shape(x.shape)) if x.ndim else x

    capacity = min(shape[0] for shape in shapes if shape)
    return list(map(flat, given)), (capacity, *max(features, default=()))
