"""Products whose operands are read through an index map, so that convolutions are products too.

result[batch, row, column] = Σ a[batch, row, term] · b[batch, column, term]
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from deeplayer.compiler.buffers.copies import assign
from deeplayer.compiler.buffers.symbol import Symbol
from deeplayer.compiler.cuda.cublas import record_product
from deeplayer.compiler.cuda.reductions import MOST_TERMS, reduce_terms
from deeplayer.compiler.cuda.source import Source
from deeplayer.compiler.cuda.work import ThreadIndex, Work


class Factor(NamedTuple):
    """`locate(batch, index, term)` gives the indices of an element of `symbol`, and conditions
    without which that element is zero. `index` is the row or the column.

    Adjacent addresses hold adjacent terms if `runs_along_terms`, and otherwise adjacent indices.
    """

    symbol: Symbol
    locate: Callable[[Any, Any, Any], tuple[Sequence[Any], Sequence[Any]]]
    runs_along_terms: bool

    def read(self, code: Source, batch: Any, index: Any, term: Any, *conditions: Any) -> Any:
        indices, own = self.locate(batch, index, term)
        valid = None
        for condition in (*conditions, *own):
            valid = condition if valid is None else valid & condition
        return code.load(self.symbol, code.offset(self.symbol, indices), valid)


class Contraction(NamedTuple):
    """`result` is (batch, rows, columns), and dense. `reach` bounds the factors' own indices."""

    a: Factor
    b: Factor
    term_count: int
    result: Symbol
    reach: int = 0


def record_by_element(contraction: Contraction) -> None:
    """A thread or a team for each element. That suits few terms, as in a depthwise convolution."""
    a, b, term_count, result, _ = contraction

    def read_terms(code: Source, indices: Sequence[Any], term: Any) -> list[Any]:
        batch, row, column = indices
        return [a.read(code, batch, row, term) * b.read(code, batch, column, term)]

    like, tables = Symbol.new(result.shape, result.dtype, result.order), [a.symbol, b.symbol]
    assign(
        result, *reduce_terms(np.add, read_terms, like, term_count, 1, tables, False, MOST_TERMS)
    )


def record_by_row(contraction: Contraction) -> None:
    """A team for each row. That suits few columns and many terms, as in a depthwise convolution's
    weight gradient."""
    a, b, term_count, result, _ = contraction
    columns = range(result.shape[2])

    def read_terms(code: Source, indices: Sequence[Any], term: Any) -> list[Any]:
        batch, row = indices
        left = a.read(code, batch, row, term)
        return [left * b.read(code, batch, code.value(column), term) for column in columns]

    like, tables = Symbol.new(result.shape[:2], result.dtype), [a.symbol, b.symbol]
    totals = reduce_terms(np.add, read_terms, like, term_count, len(columns), tables, False, 2)
    for column, total in zip(columns, totals, strict=True):
        assign(result[..., column], total)


def record_unfolded(contraction: Contraction) -> None:
    """Store both factors as matrices, for cuBLAS. `result` must be row-major."""
    a, b, term_count, result, reach = contraction

    def store_factor(factor: Factor, width: int) -> Symbol:
        order = (0, 1, 2) if factor.runs_along_terms else (0, 2, 1)
        matrices = Symbol.new((len(result), width, term_count), result.dtype, order)

        def compute(code: Source, place: ThreadIndex) -> list[Any]:
            return [factor.read(code, *place.indices(matrices.shape))]

        Work(compute, result.dtype, matrices, (), [matrices], [factor.symbol], reach=reach).record()
        return matrices

    record_product(store_factor(a, result.shape[1]), store_factor(b, result.shape[2]).mT, result)
