"""Formulas over a number of rows that is known only at run time, and their index work."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from deeplayer.backend.arrays import Array
from deeplayer.backend.devices import array_module
from deeplayer.compiler.ir.expressions import IDENTITY, Formula, results_of
from deeplayer.compiler.ir.graph import ArrayType
from deeplayer.compiler.ir.inputs import check_writable
from deeplayer.compiler.ir.primitive import primitive
from deeplayer.compiler.ir.primitives.elementwise import as_computed


class Picked(NamedTuple):
    """An operand whose row i is `table[rows[i]]`."""

    table: Any
    rows: Any


def with_capacity(rows: Array, capacity: int) -> Array:
    """A copy of `rows` with a larger capacity."""
    buffer: Array = array_module(rows).zeros((capacity, *rows.shape[1:]), rows.dtype)
    buffer[: len(rows)] = rows
    return buffer


def _make_index_types(*sizes: int) -> tuple[ArrayType, ...]:
    return tuple(ArrayType((size,), np.dtype(np.int64)) for size in sizes)


@primitive(lambda lengths, capacity: _make_index_types(len(lengths) + 1, capacity), ["lengths"])
def lay_out(lengths: Array, capacity: int) -> tuple[Array, Array]:
    """Where each sequence starts, with the total last; and the sequence that owns each row."""
    ends = np.cumsum(lengths).clip(0, capacity).astype(np.int64)
    offsets = np.concatenate([np.zeros_like(ends, shape=1), ends])
    return offsets, with_capacity(_find_owners(offsets), capacity)


def _find_owners(offsets: Array) -> Array:
    rows = array_module(offsets).arange(int(offsets[-1]))
    owners: Array = np.searchsorted(offsets[1:], rows, side="right")
    return owners


def _infer_group_types(keys: Array, count: Array, most: int) -> tuple[ArrayType, ...]:
    return *_make_index_types(most, most + 1, len(keys)), ArrayType((), np.dtype(np.int64))


@primitive(_infer_group_types, ["keys", "count"])
def group(keys: Array, count: Array, most: int) -> tuple[Array, Array, Array, Array]:
    """The distinct ones among the first `count` keys, of which there are at most `most`; the
    `offsets` and `order` with which `reduce_segments` visits each one's places; and their count."""
    library, live = array_module(keys), keys[: int(count)].astype(np.int64)
    _, firsts, numbers = np.unique(live, return_index=True, return_inverse=True)
    numbers = np.argsort(np.argsort(firsts))[numbers]  # In order of appearance.
    offsets = np.searchsorted(np.sort(numbers), library.arange(len(firsts) + 1))
    return (
        with_capacity(live[np.sort(firsts)], most),
        with_capacity(offsets, most + 1),
        with_capacity(np.argsort(numbers, kind="stable"), len(keys)),
        library.array(len(firsts)),
    )


def _read_rows(operands: Sequence[Any], rows: Array, real: np.dtype[Any]) -> list[Array]:
    def at(x: Any) -> Any:
        if isinstance(x, Picked):
            return x.table.take(x.rows[rows].astype(np.int64).clip(0, len(x.table) - 1), axis=0)
        return x[rows] if x.ndim else x

    return as_computed(list(map(at, operands)), real)


@primitive(
    lambda formula, count, targets, operands, shape, real, dtypes: [
        ArrayType(shape, dtype) for dtype in dtypes
    ],
    ["count", "targets", "operands"],
    writes=lambda formula, count, targets, *_: [target.table for target in targets],
)
def each_row(
    formula: Formula,
    count: Array,
    targets: Sequence[Picked],
    operands: Sequence[Any],
    shape: tuple[int, int],
    real: np.dtype[Any],
    dtypes: Sequence[np.dtype[Any]],
) -> list[Array]:
    library = array_module(count)
    live = library.arange(min(int(count), shape[0]))
    values = results_of(formula, _read_rows([*targets, *operands], live, real))
    for target, value in zip(targets, values, strict=False):
        check_writable(target.table)
        target.table[target.rows[live]] = value
    results = [library.zeros(shape, dtype) for dtype in dtypes]
    for result, value in zip(results, values[len(targets) :], strict=True):
        result[live] = value
    return results


@primitive(
    lambda combine, formula, offsets, order, count, operands, shape, real: ArrayType(
        (len(offsets) - 1, shape[1]), real
    ),
    ["offsets", "order", "count", "operands"],
)
def reduce_segments(
    combine: np.ufunc,
    formula: Formula,
    offsets: Array,
    order: Array | None,
    count: Array,
    operands: Sequence[Any],
    shape: tuple[int, int],
    real: np.dtype[Any],
) -> Array:
    library, live = array_module(offsets), offsets[: int(count) + 1]
    rows = library.arange(int(live[-1])) if order is None else order[: int(live[-1])]
    result: Array = library.full((len(offsets) - 1, shape[1]), IDENTITY[combine], np.float64)
    terms = library.asarray(formula(*_read_rows(operands, rows, real)), real)
    wide = np.broadcast_to(terms, (len(rows), shape[1])).astype(np.float64)
    combine.at(result, _find_owners(live), wide)  # One term at a time, which float32 would round.
    return result.astype(real)
