"""Matrix products: which routine computes one, in which layout, and in how many parts."""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np

from deeplayer.compiler.buffers.graph import graph
from deeplayer.compiler.buffers.maps import evaluate
from deeplayer.compiler.buffers.symbol import Symbol
from deeplayer.compiler.cpu.dense_fallback import add_dense_fallback
from deeplayer.compiler.cpu.densities import estimate_densities
from deeplayer.compiler.cpu.layout import make_last_axis_contiguous
from deeplayer.compiler.cpu.llvm.target import lanes_of, target
from deeplayer.compiler.cpu.partition import (
    ceiling,
)
from deeplayer.compiler.cpu.product_stages import (
    REUSE_TO_PACK,
    add_dot_products,
    add_outer_products,
    is_contiguous,
    is_streamed,
)
from deeplayer.compiler.cpu.reduction import reduce
from deeplayer.compiler.cpu.skipping import expected_cycles, skipping_product
from deeplayer.compiler.cpu.stage import get_thread_count
from deeplayer.compiler.cpu.tiles import (
    inner_tile,
    outer_tile,
)
from deeplayer.compiler.cpu.transposition import transposing_cycles
from deeplayer.compiler.ir.expressions import unchanged

_LONGEST_SUM = 1536
_STREAMED_ROWS = 128  # So that a panel stays in the first-level cache.
_LEAST_TO_SKIP = 48
_READER_COUNT = 3


def product(
    a: Symbol, b: Symbol, start: Symbol | None, rows_first: bool | None, zeros: str = ""
) -> Symbol:
    """`start + a @ b`, row-major if `rows_first`, column-major if not, and either if None.

    `zeros` names the operand, "a" or "b", that is likely to hold many.
    """
    batch = np.broadcast_shapes(a.shape[:-2], b.shape[:-2])
    m, k, n = *a.shape[-2:], b.shape[-1]
    shape = (*batch, m, n)
    if not math.prod(shape):
        return Symbol.new(shape, a.dtype)
    start = None if start is None else start.broadcast_to(shape)
    if rows_first is None and not batch:
        # A gradient is best laid out like the input that it meets, which the product by b's
        # transpose, the forward one, has noted.
        graph().derived(b.T, "wished layout", lambda: is_contiguous(a, -1))
        rows_first = graph().derived(b, "wished layout", lambda: None)
    has_few_rows = m < REUSE_TO_PACK and not batch and b.buffer not in graph().invariants
    if has_few_rows and k >= 2 * _STREAMED_ROWS and is_streamed(b, max(m, 2)):
        # Each thread reads the rows of the weights that it updates, which are in its cache.
        threads = min(get_thread_count(), 4 * k // _STREAMED_ROWS)
        count = ceiling(k, _STREAMED_ROWS * threads) * threads
        return _sum_parts(a, b, start, rows_first, count, k // count)
    if k > _LONGEST_SUM:
        return _long_product(a, b, start, rows_first, zeros)
    lanes = lanes_of(a.dtype)

    def squares(shape: Sequence[int]) -> int:
        """A transposition takes as long for part of a square of vectors as for all of it."""
        return math.prod(shape[:-2]) * math.prod(ceiling(n, lanes) * lanes for n in shape[-2:])

    repeats, turning = math.prod(batch), 2 * transposing_cycles(squares(shape), a.dtype)

    def repacking(x: Symbol, axis: int) -> float:
        is_free = is_contiguous(x, axis) or x.buffer in graph().invariants
        return 0 if is_free else transposing_cycles(squares(x.shape), x.dtype)

    by_rows = outer_tile(m, n, k, a.dtype).cycles * repeats + repacking(b, -1)
    by_columns = outer_tile(n, m, k, a.dtype).cycles * repeats + repacking(a, -2)
    # What the ops that read the result pay for a row-major one, and for a column-major one.
    readers = [turning * (rows_first is False), turning * (rows_first is True)]
    if rows_first is None:
        readers = [repeats * _estimate_reader_cycles(*sizes, lanes) for sizes in ((m, n), (n, m))]
    by_rows, by_columns = by_rows + readers[0], by_columns + readers[1]
    if zeros and not batch and min(m, n, k) >= _LEAST_TO_SKIP:
        skipping = expected_cycles(a, n) if zeros == "a" else expected_cycles(b.T, m)
        if skipping + readers[0] * (rows_first is None) < min(by_rows, by_columns):
            return _skip_zeros(a, b, start, zeros)
    dots = min(inner_tile(*sizes, ceiling(k, lanes)).cycles for sizes in ((m, n), (n, m)))
    if is_streamed(b.mT, m) and m >= lanes:  # Measured: dot products overlap less with memory.
        dots *= 1.5
    if dots * repeats + repacking(a, -1) + repacking(b, -2) + min(readers) < min(
        by_rows, by_columns
    ):
        result = Symbol.new(shape, a.dtype)
        if readers[1] < readers[0]:
            result = Symbol.new((*batch, n, m), a.dtype).mT
        add_dot_products(
            make_last_axis_contiguous(a), make_last_axis_contiguous(b.mT).mT, start, result
        )
        return result
    result = Symbol.new(shape if by_rows <= by_columns else (*batch, n, m), a.dtype)
    if by_rows <= by_columns:
        add_outer_products(a, b, start, result, turned=False)
        return result
    add_outer_products(b.mT, a.mT, None if start is None else start.mT, result, turned=True)
    return result.mT


def _skip_zeros(a: Symbol, b: Symbol, start: Symbol | None, zeros: str) -> Symbol:
    sparse = a if zeros == "a" else b
    densities = estimate_densities(sparse.buffer, graph(), len(graph().nodes))
    if zeros == "a":
        result = skipping_product(a, b, start, turned=False)
    else:
        result = skipping_product(b.T, a.T, None if start is None else start.T, turned=True)
    if max(densities) == 1:
        add_dense_fallback(graph().nodes[-1], sparse, a, b, start, result)
    return result


def _estimate_reader_cycles(run_count: int, length: int, lanes: int) -> float:
    """A few formulas and reductions follow a product, and each pays for a run's start and end."""
    return _READER_COUNT * run_count * (ceiling(length, lanes) + 2 + (length % lanes > 0) * 2)


def _long_product(
    a: Symbol, b: Symbol, start: Symbol | None, rows_first: bool | None, zeros: str
) -> Symbol:
    """A sum too long for the cache, in parts: side by side if the result is small, else in turn."""
    m, k, n = *a.shape[-2:], b.shape[-1]
    if 2 * m * n < 512 * (m + n) and a.ndim == b.ndim == 2:
        length = 256 if target().vector_bytes == 16 else 512  # Fewer lanes make longer chains.
        return _sum_parts(a, b, start, rows_first, k // length, length, zeros)
    for low in range(0, k, 1024):
        start = product(
            a[..., low : low + 1024], b[..., low : low + 1024, :], start, rows_first, zeros
        )
    assert start is not None
    return start


def _sum_parts(
    a: Symbol,
    b: Symbol,
    start: Symbol | None,
    rows_first: bool | None,
    count: int,
    length: int,
    zeros: str = "",
) -> Symbol:
    """The product, with its first `count` parts of `length` terms summed side by side."""
    m, n, stop = len(a), b.shape[1], count * length
    left = a[:, :stop].reshape(m, count, length).transpose(1, 0, 2)
    parts = product(left, b[:stop].reshape(count, length, n), None, rows_first)
    [total] = reduce(np.add, unchanged, [parts], parts.shape, (0,), a.dtype, 1)
    total = total[0]
    if start is not None:
        [total] = evaluate(np.add, [total, start], (m, n), a.dtype, [a.dtype])
    return total if stop == len(b) else product(a[:, stop:], b[stop:], total, rows_first, zeros)
