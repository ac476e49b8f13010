"""The two loops of a reduction: with the lanes reduced too, and with a total in each lane."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from deeplayer.compiler.cpu.elementwise import Cursor
from deeplayer.compiler.cpu.llvm.code import Variable
from deeplayer.compiler.cpu.llvm.instructions import where
from deeplayer.compiler.cpu.llvm.value import Value
from deeplayer.compiler.cpu.routine import Routine
from deeplayer.compiler.ir.expressions import IDENTITY, results_of


def _totals(code: Routine, combine: np.ufunc, count: int) -> list[Variable]:
    return [code.variable(IDENTITY[combine], code.real, code.lanes) for _ in range(count)]


def _terms(
    formula: Callable[..., Any], readers: Sequence[Any], at: Value, mask: Value | None
) -> tuple[Any, ...]:
    return results_of(formula, [read(at, mask) for read in readers])


def _add_terms(
    code: Routine,
    combine: np.ufunc,
    totals: Sequence[Variable],
    terms: Sequence[Any],
    mask: Value | None = None,
) -> None:
    """Lanes outside `mask` keep their totals."""
    for total, term in zip(totals, terms, strict=True):
        new = combine(total.value, code.value(term, code.real, code.lanes))
        total.value = new if mask is None else where(mask, new, total.value)


def reduce_across_lanes(
    code: Routine,
    combine: np.ufunc,
    formula: Callable[..., Any],
    inputs: int,
    kinds: tuple[str, ...],
    kept: int,
    reduced: int,
    width: int,
    ways: int,
) -> None:
    code.lanes *= width
    *extents, length = code.series("extent", kept + reduced)
    count, lanes = len(kinds) - inputs, code.lanes
    for outer in code.nest(extents[:kept]):
        chains = [_totals(code, combine, count) for _ in range(ways)]
        for inner in code.nest(extents[kept:]):
            readers = [Cursor(code, i, kinds[i], outer + inner).reader() for i in range(inputs)]
            whole = length & -(ways * lanes) if ways > 1 else code.value(0)
            for at in code.loop(whole, step=ways * lanes) if ways > 1 else ():
                for chain, totals in enumerate(chains):
                    _add_terms(
                        code, combine, totals, _terms(formula, readers, at + chain * lanes, None)
                    )
            for at, mask in code.vectors(length - whole, lanes):
                terms = _terms(formula, readers, whole + at, mask)
                _add_terms(code, combine, chains[0], terms, mask)
        for index, (first, *others) in enumerate(zip(*chains, strict=True), inputs):
            total = first.value
            for other in others:
                total = combine(total, other.value)
            Cursor(code, index, "run", outer).pointer.store(total.fold(combine))


def reduce_within_lanes(
    code: Routine,
    combine: np.ufunc,
    formula: Callable[..., Any],
    inputs: int,
    kinds: tuple[str, ...],
    kept: int,
    reduced: int,
    width: int,
    ways: int,
) -> None:
    code.lanes *= width
    *extents, length = code.series("extent", kept + reduced)
    count, lanes, band = len(kinds) - inputs, code.lanes, code.integers["band"]

    def columns(outer: list[Value], top: Value, places: list[Value], mask: Value | None) -> None:
        """Add a band of rows to the results at `places`."""
        results = [Cursor(code, i, kinds[i], [*outer, top]) for i in range(inputs, len(kinds))]
        chains = [_totals(code, combine, count) for _ in places]
        with code.when(sum(outer[kept - 1 :], top) > 0):
            for totals, at in zip(chains, places, strict=True):
                for total, result in zip(totals, results, strict=True):
                    total.value = result.reader()(at, mask)
        for row in code.loop((top + band).clip(None, extents[-1]), top):
            readers = [Cursor(code, i, kinds[i], [*outer, row]).reader() for i in range(inputs)]
            for totals, at in zip(chains, places, strict=True):
                _add_terms(code, combine, totals, _terms(formula, readers, at, mask))
        for totals, at in zip(chains, places, strict=True):
            for total, result in zip(totals, results, strict=True):
                result.write(at, mask, total.value)

    whole = length & -(ways * lanes)
    for outer in code.nest(extents[:-1]):
        for index in code.loop((extents[-1] + band - 1) // band):
            top = index * band
            for at in code.loop(whole, step=ways * lanes):
                columns(outer, top, [at + chain * lanes for chain in range(ways)], None)
            for at in code.loop(length, whole, lanes):
                columns(outer, top, [at], code.first(length - at, lanes))
