"""Formulas over as many rows as a count in memory says: ragged batches and sparse gradients."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from deeplayer.compiler.buffers.symbol import Symbol
from deeplayer.compiler.cuda.formulas import narrowed
from deeplayer.compiler.cuda.reductions import MOST_TERMS
from deeplayer.compiler.cuda.source import Source, Variable
from deeplayer.compiler.cuda.teams import choose_team, combine_team
from deeplayer.compiler.cuda.work import ThreadIndex, Work
from deeplayer.compiler.ir.expressions import IDENTITY, results_of
from deeplayer.compiler.ir.primitives.rows import Picked
from deeplayer.compiler.ir.scalar import INT64


def each_row(
    formula: Callable[..., Any],
    count: Symbol,
    targets: Sequence[Picked],
    operands: Sequence[Any],
    shape: tuple[int, int],
    real: np.dtype[Any],
    dtypes: Sequence[np.dtype[Any]],
) -> list[Symbol]:
    given = [*targets, *_narrowed(operands, real)]
    picked = [x for x in given if isinstance(x, Picked)]
    plain = [x for x in given if not isinstance(x, Picked)]
    inputs = [(x[: shape[0]] if x.ndim else x).broadcast_to(shape) for x in plain]
    results = [Symbol.new(shape, dtype) for dtype in dtypes]

    def compute(code: Source, place: ThreadIndex, *values: Any) -> list[Any]:
        row, column = place.indices(shape)
        totals, own = [code.variable(0, dtype) for dtype in dtypes], iter(values)
        with code.when(row < code.load(count, 0)):
            terms = [
                _read(code, x, row, column) if isinstance(x, Picked) else next(own) for x in given
            ]
            new = results_of(formula, terms)
            for target, value in zip(targets, new, strict=False):
                for at in _row_of(code, target, row):
                    code[target.table, at, column] = value
            for total, value in zip(totals, new[len(targets) :], strict=True):
                total.value = value
        return [total.value for total in totals]

    tables, written = [count, *_symbols(picked)], [target.table for target in targets]
    Work(compute, real, Symbol.new(shape, real), inputs, results, tables, written).record()
    return results


def reduce_segments(
    combine: np.ufunc,
    formula: Callable[..., Any],
    offsets: Symbol,
    order: Symbol | None,
    count: Symbol,
    operands: Sequence[Any],
    shape: tuple[int, int],
    real: np.dtype[Any],
) -> Symbol:
    """A team gathers each column of each segment, so a repeated word needs no atomics."""
    result, given = Symbol.new((len(offsets) - 1, shape[1]), real), _narrowed(operands, real)
    capacity, packed = shape[0] if order is None else len(order), shape[1] == 1
    term_count = capacity // max(len(result), 1)
    team = choose_team(term_count, result.size, shape[1])
    # One segment may hold every row, and a thread adds its share one term at a time.
    is_long_sum = combine is np.add and capacity > MOST_TERMS * team

    def compute(code: Source, place: ThreadIndex) -> list[Any]:
        segment, column = place.indices(result.shape)
        total = code.variable(IDENTITY[combine], real)
        error = code.variable(0, real) if is_long_sum else None
        with code.when(segment < code.load(count, 0)):
            start, stop = (code[offsets, segment + end].clip(0, capacity) for end in (0, 1))
            for at in code.loop(stop, start + place.lane, place.team):
                row = at if order is None else code.value(code[order, at].clip(0, shape[0] - 1))
                term = formula(*(_read(code, x, row, column) for x in given))
                if error is None:
                    total.value = combine(total.value, code.value(term, real))
                else:
                    _add_compensated(total, error, code.value(term, real))
        return combine_team(place, combine, [total], packed)

    tables = [offsets, count, *_symbols(given), *([] if order is None else [order])]
    Work(
        compute, real, result, (), [result], tables, (), team, packed, capacity, term_count
    ).record()
    return result


def _add_compensated(total: Variable, error: Variable, term: Any) -> None:
    """Kahan's summation. Most GPUs are slow in float64."""
    before, corrected = total.value, term - error.value
    after = before + corrected
    error.value = np.where(np.abs(after) < np.inf, (after - before) - corrected, 0)
    total.value = after


def _narrowed(operands: Sequence[Any], real: np.dtype[Any]) -> list[Any]:
    return [x if isinstance(x, Picked) else narrowed([x], real)[0] for x in operands]


def _symbols(operands: Sequence[Any]) -> list[Symbol]:
    return [s for x in operands for s in ((x.table, x.rows) if isinstance(x, Picked) else (x,))]


def _row_of(code: Source, x: Picked, row: Any) -> Any:
    """The table's row that `row` picks. One that is out of range is skipped."""
    at = code[x.rows, row].astype(INT64)
    with code.when((at >= 0) & (at < len(x.table))):
        yield code.value(at)


def _read(code: Source, x: Any, row: Any, column: Any) -> Any:
    if not isinstance(x, Picked):
        return code.working(code[x, row, column] if x.ndim else code.load(x, 0))
    value = code.variable(0, x.table.dtype)
    for at in _row_of(code, x, row):
        value.value = code[x.table, at, column]
    return code.working(value.value)
