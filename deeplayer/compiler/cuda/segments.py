"""Laying sequences end to end, and grouping equal keys, by running sums and a merge sort."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from deeplayer.compiler.buffers.symbol import Symbol
from deeplayer.compiler.cuda.source import Source
from deeplayer.compiler.cuda.work import ThreadIndex, Work
from deeplayer.compiler.ir.scalar import FLOAT32, INT64

# How many numbers a thread goes through itself, and how many sorted runs one pass merges. Both are
# estimates, which trade work for launches.
CHUNK, RUNS = 64, 16

_LAST_KEY = np.iinfo(np.int64).max


def lay_out(lengths: Symbol, capacity: int) -> tuple[Symbol, Symbol]:
    sums = _sums_before(lengths)
    [offsets] = _each(len(sums), lambda code, i: [code[sums, i].clip(0, capacity)], [sums])

    def owner(code: Source, row: Any) -> list[Any]:
        passed = _count_before(code, offsets, 1, len(offsets), len(lengths), row, True)
        return [np.where(passed < len(lengths), passed, 0)]

    return offsets, _each(capacity, owner, [offsets])[0]


def group(keys: Symbol, count: Symbol, most: int) -> tuple[Symbol, Symbol, Symbol, Symbol]:
    size = len(keys)

    def live(code: Source, i: Any) -> list[Any]:
        return [np.where(i < code.load(count, 0), code[keys, i].astype(INT64), _LAST_KEY), i]

    ordered, places = _sorted(*_each(size, live, [keys, count], outputs=2))

    def run_of(code: Source, key: Any) -> tuple[Any, Any]:
        start, stop = (
            _count_before(code, ordered, 0, size, size, key, end) for end in (False, True)
        )
        return start, stop - start

    def firsts(code: Source, i: Any) -> list[Any]:
        """Whether key i appears here first, and if so how often in all."""
        start, length = run_of(code, live(code, i)[0])
        first = (i < code.load(count, 0)) & (code[places, start] == i)
        return [first, np.where(first, length, 0)]

    tables = [keys, count, ordered, places]
    numbers, starts = map(_sums_before, _each(size, firsts, tables, outputs=2))
    distinct, offsets, order = (Symbol.new((n,), INT64) for n in (most, most + 1, size))

    def deal(code: Source, i: Any) -> list[Any]:
        with code.when(i == 0):
            code[offsets, 0] = 0
        with code.when((i < size) & (i < code.load(count, 0))):
            key = code[ordered, i]
            start, length = run_of(code, key)
            first = code.value(code[places, start])
            number, base = code.value(code[numbers, first]), code.value(code[starts, first])
            code[order, base + i - start] = code[places, i]
            with code.when((i == start) & (number < most)):
                code[distinct, number], code[offsets, number + 1] = key, base + length
        return []

    _each(size + 1, deal, [*tables, numbers, starts], [distinct, offsets, order], outputs=0)
    [found] = _each(1, lambda code, _: [np.minimum(code[numbers, size], most)], [numbers])
    return distinct, offsets, order, found[0]


def _each(
    size: int,
    compute: Callable[[Source, Any], Sequence[Any]],
    tables: Sequence[Symbol],
    targets: Sequence[Symbol] = (),
    outputs: int = 1,
) -> list[Symbol]:
    """Vectors of whole numbers, whose element i `compute(code, i)` gives."""
    results = [Symbol.new((size,), INT64) for _ in range(outputs)]

    def at(code: Source, place: ThreadIndex) -> Sequence[Any]:
        return compute(code, place.number)

    like = Symbol.new((size,), INT64)
    reach = size * max(CHUNK, RUNS)
    Work(at, FLOAT32, like, (), results, tables, targets, reach=reach, term_count=CHUNK).record()
    return results


def _sums_before(x: Symbol) -> Symbol:
    """Element i is the sum of `x[:i]`, so there is one more."""

    def between(code: Source, start: Any, stop: Any) -> Any:
        total = code.variable(0, INT64)
        for i in code.loop(np.minimum(stop, len(x)), start):
            total.value += code[x, i].astype(INT64)
        return total.value

    if len(x) <= CHUNK:
        return _each(len(x) + 1, lambda code, i: [between(code, 0, i)], [x])[0]
    chunks = math.ceil(len(x) / CHUNK)
    totals = _each(chunks, lambda code, i: [between(code, i * CHUNK, i * CHUNK + CHUNK)], [x])
    earlier = _sums_before(totals[0])

    def compute(code: Source, i: Any) -> list[Any]:
        chunk, within = i.split(CHUNK)
        return [code[earlier, chunk] + between(code, i - within, i)]

    return _each(len(x) + 1, compute, [x, earlier])[0]


def _count_before(
    code: Source, ordered: Symbol, start: Any, stop: Any, longest: int, key: Any, or_equal: Any
) -> Any:
    """How many of the sorted `ordered[start:stop]`, at most `longest`, come before `key`."""
    count = code.variable(0)
    for bit in reversed(range(longest.bit_length())):
        tried = count.value + (1 << bit)
        with code.when(start + tried <= stop):
            other = code[ordered, start + tried - 1]
            count.value = np.where((other < key) | ((other == key) & or_equal), tried, count.value)
    return count.value


def _sorted(keys: Symbol, places: Symbol) -> tuple[Symbol, Symbol]:
    """Both by key. Equal keys keep their order."""
    width = 1
    while width < len(keys):
        runs = CHUNK if width == 1 else RUNS
        keys, places = _merged(keys, places, width, min(width * runs, len(keys)))
        width *= runs
    return keys, places


def _merged(keys: Symbol, places: Symbol, width: int, wider: int) -> tuple[Symbol, Symbol]:
    """Sorted runs of `width` become runs of `wider`. Each element finds its rank in each run."""
    size = len(keys)
    results = Symbol.new((size,), INT64), Symbol.new((size,), INT64)

    def compute(code: Source, i: Any) -> list[Any]:
        key, within, first = code[keys, i], i.split(width)[1], i - i.split(wider)[1]
        rank = code.variable(first + within)
        for start in code.loop(np.minimum(first + wider, size), first, width):
            with code.when(start != i - within):
                stop = np.minimum(start + width, size)
                rank.value += _count_before(code, keys, start, stop, width, key, start < i)
        code[results[0], rank.value], code[results[1], rank.value] = key, code[places, i]
        return []

    _each(size, compute, [keys, places], results, outputs=0)
    return results
