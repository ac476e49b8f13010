"""Matrix products: as a reduction, as tiles of our own, or by cuBLAS."""

from __future__ import annotations

import math
from functools import partial

import numpy as np

from deeplayer.compiler.buffers.copies import copied
from deeplayer.compiler.buffers.graph import graph
from deeplayer.compiler.buffers.symbol import Symbol
from deeplayer.compiler.cuda import cublas
from deeplayer.compiler.cuda.factors import Contraction, Factor
from deeplayer.compiler.cuda.formulas import evaluate
from deeplayer.compiler.cuda.gpu import gpu
from deeplayer.compiler.cuda.reductions import reduce
from deeplayer.compiler.cuda.tiles import record_tiles
from deeplayer.compiler.cuda.tilings import rank_tilings
from deeplayer.compiler.cuda.tunable import Candidates, Tunable

# In multiply-adds. Up to the first, a product is a reduction, which can join a group. Up to the
# second, the fixed rule takes a tile; with tensor cores, up to half of that. Past the third, tiles
# are not even timed.
SMALL_PRODUCT, MEDIUM_PRODUCT, _LARGE_PRODUCT = 1 << 21, 1 << 27, 1 << 31
_TIMED_TILINGS = 4


def product(
    a: Symbol, b: Symbol, start: Symbol | None, rows_first: bool | None, zeros: str = ""
) -> Symbol:
    result = _multiply(b.mT, a.mT).mT if rows_first is False else _multiply(a, b)
    if start is None:
        return result
    return evaluate(np.add, [result, start], result.shape, a.dtype, [a.dtype])[0]


def _multiply(a: Symbol, b: Symbol) -> Symbol:
    batch = np.broadcast_shapes(a.shape[:-2], b.shape[:-2])
    (rows, depth), columns, count = a.shape[-2:], b.shape[-1], math.prod(batch)
    cost = count * rows * columns * depth
    if cost <= SMALL_PRODUCT:
        terms = (*batch, rows, columns, depth)
        factors = [a[..., None, :], b.mT[..., None, :, :]]
        # Neighbouring threads take adjacent elements of b.
        *outer, column_axis, term_axis = range(len(terms))
        inner = [term_axis, column_axis] if b.steps[-1] == 1 else [column_axis, term_axis]
        [sums] = reduce(
            np.add, np.multiply, factors, terms, (term_axis,), a.dtype, 1, outer + inner
        )
        return sums[..., 0]

    def stack(x: Symbol) -> Symbol:
        x = copied(x) if x.buffer.on_host else x
        return x.broadcast_to((*batch, *x.shape[-2:])).reshape(count, *x.shape[-2:])

    result = Symbol.new((count, rows, columns), a.dtype)
    graph().add(Tunable(list_products, [stack(a), stack(b)], [result], (), cost))
    return result.reshape(*batch, rows, columns)


def list_products(a: Symbol, b: Symbol, c: Symbol) -> Candidates:
    """`c = a @ b` for stacks of matrices."""
    left, right = (Factor(x, lambda *at: (at, ()), x.steps[2] == 1) for x in (a, b.mT))
    tiles = list_tiles(Contraction(left, right, a.shape[2], c), load_cost=1.5)
    library: Candidates = {"cublas": partial(cublas.record_product, a, b, c)}
    cost = c.size * a.shape[2]
    if cost * (1 if gpu().precision == "float32" else 2) <= MEDIUM_PRODUCT:
        return tiles | library
    # One tile remains for the sizes that cuBLAS refuses.
    return library | (tiles if cost <= _LARGE_PRODUCT else dict([*tiles.items()][:1]))


def list_tiles(contraction: Contraction, load_cost: float) -> Candidates:
    result = contraction.result
    tilings = rank_tilings(result.shape, contraction.term_count, result.dtype.itemsize, load_cost)
    return {str(t): partial(record_tiles, t, contraction) for t in tilings[:_TIMED_TILINGS]}
