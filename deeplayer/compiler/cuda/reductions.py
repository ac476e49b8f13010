"""Sums and maxima of a formula along any axes, and the checks that are made of them."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from deeplayer.backend.arrays import Shape
from deeplayer.compiler.buffers.graph import graph
from deeplayer.compiler.buffers.maps import choose_result_order
from deeplayer.compiler.buffers.symbol import Symbol
from deeplayer.compiler.cuda.formulas import narrowed
from deeplayer.compiler.cuda.gpu import gpu
from deeplayer.compiler.cuda.source import Source
from deeplayer.compiler.cuda.teams import DEVICE_THREADS, choose_team, combine_team
from deeplayer.compiler.cuda.work import ThreadIndex, Work, flatten, locate
from deeplayer.compiler.ir.expressions import IDENTITY, all_of, results_of

# Where a thread would take more terms than this, they are cut into chunks whose results are reduced
# in turn. Once the threads fill the card, they take up to 8 times as many.
MOST_TERMS = 32
_UNROLLED_TERMS = 8  # So many loads are in flight.


def reduce(
    combine: np.ufunc,
    formula: Callable[..., Any],
    operands: Sequence[Symbol],
    shape: Shape,
    axes: tuple[int, ...],
    real: np.dtype[Any],
    count: int,
    order: Sequence[int] | None = None,
) -> list[Symbol]:
    """`order` lists the axes from the slowest to the one that neighbouring threads run along."""
    order = choose_result_order(operands, shape) if order is None else order
    views = [x.broadcast_to(shape) for x in narrowed(operands, real)]
    kept = tuple(1 if axis in axes else size for axis, size in enumerate(shape))
    terms = Symbol.new([size if a in axes else 1 for a, size in enumerate(shape)], real, order)
    along_terms = [flatten(replace(view, shape=terms.shape), terms) for view in views]

    def read_terms(code: Source, indices: Sequence[Any], number: Any) -> Sequence[Any]:
        values = [
            code.working(code.load(view, code.offset(view, indices) + locate(code, flat, number)))
            for view, flat in zip(views, along_terms, strict=True)
        ]
        return results_of(formula, values)

    # A warp reads neighbouring elements: terms of one result, or else one term of many results.
    packed = all(axis in axes for axis in [axis for axis in order if shape[axis] > 1][-1:])
    aligned_axes = tuple(axis for axis in range(len(shape)) if axis not in axes)
    unroll = MOST_TERMS if formula is np.multiply else _UNROLLED_TERMS
    like = Symbol.new(kept, real, order)
    return reduce_terms(
        combine, read_terms, like, terms.size, count, views, packed, unroll, aligned_axes
    )


def reduce_terms(
    combine: np.ufunc,
    read_terms: Callable[[Source, Sequence[Any], Any], Sequence[Any]],
    like: Symbol,
    length: int,
    count: int,
    tables: Sequence[Symbol],
    packed: bool,
    unroll: int,
    aligned_axes: Shape = (),
) -> list[Symbol]:
    """`count` results in the layout of `like`. `read_terms(code, indices, number)` gives the term
    with that number, out of `length`, for each result's element at `indices`."""
    team = choose_team(length, like.size, 1 if packed else like.size)
    per_thread = -(-length // team)
    chunk_count = 1
    if per_thread > MOST_TERMS:
        most_chunks = per_thread // max(MOST_TERMS // 2, 2)
        filling = min(most_chunks, DEVICE_THREADS // max(like.size * team, 1))
        chunk_count = max(filling, -(-per_thread // (8 * MOST_TERMS)))
    chunk = -(-per_thread // chunk_count) * team if chunk_count > 1 else length
    chunk_count = -(-length // chunk) if length else 1
    # The axis of chunks is last in the shape, and outermost in memory.
    shape, order = (*like.shape, chunk_count), [like.ndim, *like.order]
    results = [Symbol.new(shape, like.dtype, order) for _ in range(count)]

    def compute(code: Source, place: ThreadIndex) -> list[Any]:
        *indices, part = place.indices(shape)
        totals = [code.variable(IDENTITY[combine], like.dtype) for _ in results]
        iterations = math.ceil(chunk / place.team)
        is_ragged = iterations * place.team * chunk_count != length
        for index in code.loop(iterations, unroll=min(unroll, iterations)) if length else ():
            within = index * place.team + place.lane
            number, valid = part * chunk + within, None
            if is_ragged:  # A clamped index and a select, since a branch would serialize the loads.
                number, valid = np.minimum(number, length - 1), (number < length) & (within < chunk)
            for total, term in zip(totals, read_terms(code, indices, number), strict=True):
                term = code.value(term, like.dtype)
                term = term if valid is None else np.where(valid, term, IDENTITY[combine])
                total.value = combine(total.value, term)
        return combine_team(place, combine, totals, packed)

    Work(
        compute,
        like.dtype,
        results[0],
        outputs=results,
        tables=tables,
        team=team,
        packed=packed,
        reach=2 * length,
        term_count=chunk,
        aligned_axes=aligned_axes,
    ).record()
    if chunk_count > 1:
        results = reduce(combine, all_of, results, shape, (like.ndim,), like.dtype, count)
    return [result[..., 0] for result in results]


def stop_if(failed: Symbol, value: Symbol, error: Callable[[float], Exception]) -> None:
    report = graph().capture(gpu().cupy.zeros((2,), value.dtype))
    stopped = graph().capture(gpu().stopped)
    graph().checks.append((report, error))

    def compute(code: Source, _: ThreadIndex, failed: Any, value: Any) -> list[Any]:
        with code.when(failed > 0):
            code.store(stopped, 0, 1)
            code[report, 0], code[report, 1] = 1, value
        return []

    Work(compute, value.dtype, value, [failed, value], targets=[report, stopped]).record()
