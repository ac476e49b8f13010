"""Norms, and factorizations of small matrices.

An elimination step updates the whole matrix under masks, so every step has the same shapes: it is
one `scan`, whose derivatives follow. Time and the backward pass's memory grow as n³.
"""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np

from deeplayer.derivatives.arrays.dtypes import get_float_dtype
from deeplayer.derivatives.arrays.errors import make_unsupported_error
from deeplayer.derivatives.arrays.operations import as_operand, cast, lift, lift_all, require_all
from deeplayer.derivatives.arrays.scanning import scan_arrays
from deeplayer.derivatives.frontend.reductions import get_axes, take_root
from deeplayer.derivatives.frontend.registry import implements


class SlogdetResult(NamedTuple):
    sign: Any
    logabsdet: Any


@implements(np.linalg.vector_norm)
def _vector_norm(x: Any, *, axis: Any = None, keepdims: bool = False, ord: float = 2) -> Any:
    x = cast(x, get_float_dtype(x))
    if ord == np.inf:
        return abs(x).max(axis, keepdims=keepdims, initial=0)
    if ord == -np.inf:
        return abs(x).min(axis, keepdims=keepdims)
    if ord in (0, 1):
        return (abs(x) if ord else x != 0).sum(axis, x.dtype, keepdims=keepdims)
    return take_root(
        (np.square(x) if ord == 2 else abs(x) ** ord).sum(axis, keepdims=keepdims), ord
    )


@implements(np.linalg.norm)
def _norm(x: Any, ord: Any = None, axis: Any = None, keepdims: bool = False) -> Any:
    np.linalg.norm(np.ones((1,) * x.ndim), ord, axis)  # Validates `ord` and `axis`.
    if ord in (None, "fro") or len(get_axes(x, axis)) == 1:
        return _vector_norm(x, axis=axis, keepdims=keepdims, ord=2 if ord in (None, "fro") else ord)
    if ord in (2, -2, "nuc"):
        raise make_unsupported_error(f"the matrix norm with ord={ord!r}")
    rows, columns = (0, 1) if axis is None else axis
    sums = _vector_norm(x, axis=rows if abs(ord) == 1 else columns, keepdims=True, ord=1)
    return (sums.max if ord > 0 else sums.min)((rows, columns), keepdims=keepdims)


def _as_square(a: Any, *others: Any) -> list[Any]:
    operands = [as_operand(x) for x in (a, *others)]
    if np.ndim(a) < 2 or operands[0].shape[-1] != operands[0].shape[-2]:
        raise np.linalg.LinAlgError(f"the last 2 axes must be square, got shape {np.shape(a)}")
    return lift_all(operands, [get_float_dtype(*operands)] * len(operands))


def _select_by_mask(x: Any, mask: Any, axis: int) -> Any:
    """The one row or column of each matrix where `mask` holds."""
    return np.where(mask, x, 0).sum(axis, keepdims=True)


def _eliminate(matrix: Any) -> tuple[Any, Any]:
    """Gauss-Jordan elimination with partial pivoting on [A | B].

    Returns A⁻¹B, and along a first axis the pivots, negated where rows were exchanged.
    """
    size = matrix.shape[-2]
    rows, columns = lift(np.arange(size), matrix), lift(np.arange(matrix.shape[-1]), matrix)

    def step(matrix: Any, k: Any) -> tuple[Any, Any]:
        is_current, is_column = rows[:, None] == k, columns == k
        candidates = np.where(rows[:, None] >= k, abs(_select_by_mask(matrix, is_column, -1)), -1)
        best = candidates.argmax(-2, keepdims=True)
        is_best = rows[:, None] == best
        pivot_row = _select_by_mask(matrix, is_best, -2)
        matrix = np.where(is_best, _select_by_mask(matrix, is_current, -2), matrix)
        pivot = _select_by_mask(pivot_row, is_column, -1)
        pivot_row = pivot_row / np.where(pivot == 0, 1, pivot)
        matrix = np.where(
            is_current, pivot_row, matrix - _select_by_mask(matrix, is_column, -1) * pivot_row
        )
        return matrix, np.where(best == k, pivot, -pivot)[..., 0, 0]

    if not size:
        return matrix, np.ones_like(matrix, shape=(0, *matrix.shape[:-2]))
    matrix, pivots = scan_arrays(step, matrix, rows)
    return matrix[..., size:], pivots


@implements(np.linalg.solve)
def _solve(a: Any, b: Any) -> Any:
    a, b = _as_square(a, b)
    if b.ndim == 1:
        return _solve(a, b[:, None])[..., 0]
    if b.shape[-2:-1] != a.shape[-1:]:
        raise ValueError(
            f"solve: shapes {a.shape} and {b.shape} are not (..., m, m) and (..., m, n)"
        )
    batch = np.broadcast_shapes(a.shape[:-2], b.shape[:-2])
    parts = [np.broadcast_to(x, batch + x.shape[-2:]) for x in (a, b)]
    solution, pivots = _eliminate(np.concatenate(parts, -1))
    require_all(pivots != 0, pivots, lambda _: np.linalg.LinAlgError("Singular matrix"))
    return solution


@implements(np.linalg.inv)
def _invert(a: Any) -> Any:
    return _solve(a, np.eye(_as_square(a)[0].shape[-1], dtype=get_float_dtype(a)))


@implements(np.linalg.slogdet)
def _slogdet(a: Any) -> SlogdetResult:
    _, pivots = _eliminate(*_as_square(a))
    return SlogdetResult(np.sign(pivots).prod(0), np.log(abs(pivots)).sum(0))


implements(np.linalg.det)(lambda a: _eliminate(*_as_square(a))[1].prod(0))


@implements(np.linalg.cholesky)
def _cholesky(a: Any, *, upper: bool = False) -> Any:
    """As in NumPy, only one triangle of `a` is read, and so only it has a gradient."""
    [a] = _as_square(a)
    if upper:
        return _cholesky(a.swapaxes(-1, -2)).swapaxes(-1, -2)
    indices = lift(np.arange(a.shape[-1]), a)

    def step(rest: Any, k: Any) -> tuple[Any, Any]:
        column = np.where(indices[:, None] >= k, _select_by_mask(rest, indices == k, -1), 0)
        pivot = _select_by_mask(column, indices[:, None] == k, -2)
        column = column / np.sqrt(pivot)
        return rest - column * column.swapaxes(-1, -2), (column[..., 0], pivot)

    _, (columns, pivots) = scan_arrays(step, a, indices)
    require_all(
        ~(pivots <= 0), pivots, lambda _: np.linalg.LinAlgError("Matrix is not positive definite")
    )
    return np.moveaxis(columns, 0, -1)
