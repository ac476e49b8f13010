"""Loops over rows whose number is read from memory.

A result that was itself picked from a table is not read back: whoever uses it picks from the table
again. If nothing else wants it, it is never made. That fuses a lookup with its pooling, and a
pooling's gradient with the sum over each word's places.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from deeplayer.backend.arrays import CACHE_LINE
from deeplayer.compiler.buffers.copies import laid_out
from deeplayer.compiler.buffers.graph import graph
from deeplayer.compiler.buffers.nodes import Access, Column
from deeplayer.compiler.buffers.symbol import POSITIONS, Buffer, Symbol
from deeplayer.compiler.cpu.llvm.analysis import count_instructions
from deeplayer.compiler.cpu.llvm.target import lanes_of, target
from deeplayer.compiler.cpu.llvm.value import INT64, Value
from deeplayer.compiler.cpu.routine import Call, Routine
from deeplayer.compiler.cpu.stage import Stage, get_thread_count
from deeplayer.compiler.ir.expressions import IDENTITY, Formula, results_of
from deeplayer.compiler.ir.primitives.rows import Picked

_UINT64 = np.dtype(np.uint64)
_FLOAT64 = np.dtype(np.float64)
_BLOCK_ROWS = 128  # Rows that are summed in float32, within 4e-6. Blocks are added in float64.
_CHAINS = 4  # Vectors of a row that are summed at once, which hides an addition's latency.
_ROWS_AHEAD = 10  # How early a picked row is fetched. Tuned on Adam, 64 wide, from the L3 cache.
# A table's rows go to either thread from step to step, so sharing their update pays later than
# dense work does. Tuned on Adam over 400 to 4,000 rows, 64 and 256 wide.
_PARALLEL_COST_FACTOR = 50


class _Origin(NamedTuple):
    """How a result was made, and the versions of the buffers that it was made from."""

    formula: Formula
    operands: Sequence[Symbol | Picked]
    versions: dict[Buffer, int]


def _versions(operands: Sequence[Symbol | Picked]) -> dict[Buffer, int]:
    symbols = [s for x in operands for s in (x if isinstance(x, Picked) else [x])]
    return {symbol.buffer: symbol.buffer.version for symbol in symbols}


class _Operands:
    """A routine's pointers and integers, gathered one operand at a time."""

    def __init__(self, real: np.dtype[Any], width: int) -> None:
        self.real, self.width = real, width
        self.pointers: dict[str, Access] = {}
        self.integers: dict[str, Column] = {"width": width}
        self.kinds: list[tuple[str, bool]] = []

    def place(self, operand: Symbol | Picked, writes: bool = False) -> int:
        index, symbol = len(self.kinds), operand.table if isinstance(operand, Picked) else operand
        if symbol.ndim and symbol.steps[1] > 1 and symbol.buffer.temporary and not writes:
            symbol = laid_out(symbol, (0, 1))
        row_step, step = symbol.steps or (0, 0)
        kind = {0: "same", 1: "run"}.get(step, "strided") if symbol.ndim else "scalar"
        if symbol.buffer is POSITIONS:
            kind, self.integers[f"first{index}"] = "position", symbol.start
        self.pointers[f"x{index}"] = Access(symbol, writes=writes)
        self.integers |= {f"row_step{index}": row_step, f"step{index}": step}
        if isinstance(operand, Picked):
            self.pointers[f"rows{index}"] = Access(laid_out(operand.rows, (0,)))
            self.integers[f"last{index}"] = len(symbol) - 1
        self.kinds.append((kind, isinstance(operand, Picked)))
        return index

    def term(self, operand: Symbol | Picked) -> Any:
        """An operand's number, or the formula that made it with the numbers of its operands."""
        if isinstance(operand, Symbol) and operand.dtype == self.real:
            origin: _Origin | None = graph().derived(operand, "origin", lambda: None)
            if origin is not None and self._can_repeat(origin):
                return origin.formula, tuple(map(self.place, origin.operands))
        return self.place(operand)

    def _can_repeat(self, origin: _Origin) -> bool:
        written = {access.symbol.buffer for access in self.pointers.values() if access.writes}
        versions = _versions(origin.operands)
        return origin.versions == versions and written.isdisjoint(versions)

    def run(
        self, write: Callable[..., None], settings: tuple[Any, ...], rows: int, formula_length: int
    ) -> None:
        lanes = lanes_of(self.real) if self.width > 1 else 0
        # About half of a capacity is in use.
        vectors = rows / 2 * -(-self.width // (lanes or 1))
        varying = sum(kind != "scalar" for kind, _ in self.kinds)
        tasks = 2 * get_thread_count()
        self.integers.update(task=np.arange(tasks), tasks=tasks)
        call = Call(
            write, self.real, (lanes, tuple(self.kinds), *settings), self.pointers, self.integers
        )
        cycles = vectors * (varying + formula_length / 3)
        lasting = any(a.writes and not a.symbol.buffer.temporary for a in self.pointers.values())
        graph().add(Stage([call], tasks, cycles / _PARALLEL_COST_FACTOR if lasting else cycles))


def _length(formula: Formula, real: np.dtype[Any], operands: Sequence[Symbol | Picked]) -> int:
    dtypes = tuple((x.table if isinstance(x, Picked) else x).dtype for x in operands)
    return count_instructions(formula, real, dtypes)


def each_row(
    formula: Formula,
    count: Symbol,
    targets: Sequence[Picked],
    operands: Sequence[Symbol | Picked],
    shape: tuple[int, int],
    real: np.dtype[Any],
    dtypes: Sequence[np.dtype[Any]],
) -> list[Symbol]:
    results = [Symbol.new(shape, dtype) for dtype in dtypes]
    if not shape[0] * shape[1]:
        return results
    loop = _Operands(real, shape[1])
    outputs: list[Symbol | Picked] = [*targets, *results]
    written = tuple(loop.place(x, writes=True) for x in outputs)
    terms = (*written[: len(targets)], *map(loop.term, operands))
    loop.pointers["count"], loop.integers["most"] = Access(count), shape[0]
    length = _length(formula, real, [*targets, *operands])
    loop.run(_each_row, (formula, terms, written), shape[0], length)
    if list(dtypes) == [real] and not targets and any(isinstance(x, Picked) for x in operands):
        origin = _Origin(formula, operands, _versions(operands))
        graph().derived(results[0], "origin", lambda: origin)
    return results


def reduce_segments(
    combine: np.ufunc,
    formula: Formula,
    offsets: Symbol,
    order: Symbol | None,
    count: Symbol,
    operands: Sequence[Symbol | Picked],
    shape: tuple[int, int],
    real: np.dtype[Any],
) -> Symbol:
    result = Symbol.new((len(offsets) - 1, shape[1]), real)
    if not result.size:
        return result
    loop = _Operands(real, shape[1])
    loop.place(result, writes=True)
    terms = tuple(map(loop.term, operands))
    loop.pointers |= {"count": Access(count), "offsets": Access(offsets)}
    loop.pointers |= {} if order is None else {"order": Access(order)}
    loop.integers["most"] = len(result)
    loop.run(_reduce_segments, (combine, formula, terms), shape[0], 0)
    return result


class _Row:
    """One row of one operand."""

    def __init__(self, code: Routine, lanes: int, index: int, kind: str, row: Value) -> None:
        self.code, self.lanes, self.kind = code, lanes, kind
        if f"rows{index}" in code.pointers:
            # Callers check their row numbers. This keeps even a wrong one inside the table.
            picked = code.pointers[f"rows{index}"][row].astype(INT64).astype(_UINT64)
            row = picked.clip(max=code.integers[f"last{index}"].astype(_UINT64)).astype(INT64)
        offset, self.step = row * code.integers[f"row_step{index}"], code.integers[f"step{index}"]
        self.pointer = code.pointers[f"x{index}"] + (0 if kind == "scalar" else offset)
        if kind == "position":
            self.same = code.integers[f"first{index}"] + offset
        elif kind in ("scalar", "same"):
            self.same = self.code.working(self.pointer.load()).spread(lanes)

    def read(self, at: Value, mask: Value | None) -> Value:
        if self.kind == "position" and self.lanes:
            positions: Value = self.same + (at + self.code.lane_numbers(self.lanes)) * self.step
            return positions
        if self.kind == "run":
            return self.code.working((self.pointer + at).load(self.lanes, mask))
        if self.kind == "strided":
            return self.code.working(
                (self.pointer + at * self.step).load(self.lanes, mask, self.step)
            )
        same: Value = self.same
        return same

    def write(self, at: Value, mask: Value | None, result: Any) -> None:
        value = self.code.value(result, self.pointer.dtype, self.lanes)
        if self.kind == "strided":
            (self.pointer + at * self.step).store(value, mask, self.step)
        else:
            (self.pointer + at).store(value, mask)


def _values(terms: Sequence[Any], read: Callable[[int], Value], code: Routine, lanes: int) -> Any:
    return [
        read(term)
        if isinstance(term, int)
        else code.value(term[0](*map(read, term[1])), code.real, lanes)
        for term in terms
    ]


def _share(code: Routine) -> tuple[Value, Value]:
    """The end and the start of this task's part of the live rows."""
    count = code.pointers["count"].load().clip(0, code.integers["most"])
    task, tasks = code.integers["task"], code.integers["tasks"]
    return count * (task + 1) // tasks, count * task // tasks


def _find_coming_rows(
    code: Routine, lanes: int, kinds: Sequence[tuple[str, bool]], row: Value
) -> list[_Row]:
    """The rows of tables, which the hardware cannot predict."""
    return [
        _Row(code, lanes, i, "run", row) for i, kind in enumerate(kinds) if kind == ("run", True)
    ]


def _each_row(
    code: Routine,
    lanes: int,
    kinds: tuple[tuple[str, bool], ...],
    formula: Formula,
    terms: tuple[Any, ...],
    written: tuple[int, ...],
) -> None:
    stop, start = _share(code)
    fixed = {
        i: _Row(code, lanes, i, kind, start)
        for i, (kind, _) in enumerate(kinds)
        if kind == "scalar"
    }
    for row in code.loop(stop, start):
        rows = [
            fixed.get(i) or _Row(code, lanes, i, kind, row) for i, (kind, _) in enumerate(kinds)
        ]
        soon = np.minimum(row + _ROWS_AHEAD, stop - 1)
        coming = _find_coming_rows(code, lanes, kinds, soon)
        columns = code.vectors(code.integers["width"], lanes) if lanes else [(code.value(0), None)]
        for at, mask in columns:
            for ahead in coming:
                (ahead.pointer + at).prefetch()
            values = _values(terms, lambda i: rows[i].read(at, mask), code, lanes)  # noqa: B023
            for index, result in zip(written, results_of(formula, values), strict=True):
                rows[index].write(at, mask, result)


def _reduce_segments(
    code: Routine,
    lanes: int,
    kinds: tuple[tuple[str, bool], ...],
    combine: np.ufunc,
    formula: Formula,
    terms: tuple[Any, ...],
) -> None:
    offsets, width = code.pointers["offsets"], code.integers["width"]

    def accumulate(start: Value, stop: Value, places: list[Value], mask: Value | None) -> list[Any]:
        totals = [code.variable(IDENTITY[combine], code.real, lanes) for _ in places]
        for place in code.loop(stop, start):
            row = find_row(place)
            for ahead in _find_coming_rows(
                code, lanes, kinds, find_row((place + _ROWS_AHEAD).clip(max=last))
            ):
                for at in places[:: max(1, CACHE_LINE // target().vector_bytes)]:
                    (ahead.pointer + at).prefetch()
            rows = {i: _Row(code, lanes, i, kind, row) for i, (kind, _) in enumerate(kinds) if i}
            for total, at in zip(totals, places, strict=True):
                values = _values(terms, lambda i: rows[i].read(at, mask), code, lanes)  # noqa: B023
                total.value = combine(total.value, code.value(formula(*values), code.real, lanes))
        return totals

    stop, start = _share(code)
    last = offsets[stop] - 1

    def find_row(place: Value) -> Value:
        return code.pointers["order"][place] if "order" in code.pointers else place

    def columns(segment: Value, places: list[Value], mask: Value | None) -> None:
        start, stop = offsets[segment], offsets[segment + 1]
        if combine is not np.add or code.real != np.float32:
            totals = accumulate(start, stop, places, mask)
        else:
            totals = accumulate(start, np.minimum(start + _BLOCK_ROWS, stop), places, mask)
            with code.when(stop - start > _BLOCK_ROWS):
                wide = [code.variable(total.value, _FLOAT64, lanes) for total in totals]
                for first in code.loop(stop, start + _BLOCK_ROWS, _BLOCK_ROWS):
                    parts = accumulate(first, np.minimum(first + _BLOCK_ROWS, stop), places, mask)
                    for wide_total, part in zip(wide, parts, strict=True):
                        wide_total.value += part.value.astype(_FLOAT64)
                for total, wide_total in zip(totals, wide, strict=True):
                    total.value = wide_total.value.astype(code.real)
        result = _Row(code, lanes, 0, "run", segment)
        for total, at in zip(totals, places, strict=True):
            result.write(at, mask, total.value)

    for segment in code.loop(stop, start):
        if not lanes:
            columns(segment, [code.value(0)], None)
            continue
        whole = width & -(_CHAINS * lanes)
        for at in code.loop(whole, step=_CHAINS * lanes):
            columns(segment, [at + chain * lanes for chain in range(_CHAINS)], None)
        for at in code.loop(width, whole, lanes):
            columns(segment, [at], code.first(width - at, lanes))
