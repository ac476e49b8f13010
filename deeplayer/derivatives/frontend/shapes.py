"""Views, and functions that rearrange the elements of one array."""

from __future__ import annotations

import math
from functools import partial
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_index, normalize_axis_tuple

from deeplayer.derivatives.arrays.operations import copy_array, lift, make_placeholder
from deeplayer.derivatives.frontend.registry import implements


@implements(np.reshape)
def _reshape(a: Any, shape: Any, order: str = "C") -> Any:
    return a.T.reshape(np.atleast_1d(shape)[::-1].tolist()).T if order == "F" else a.reshape(shape)


@implements(np.ravel, method="ravel")
def _ravel(a: Any, order: str = "C") -> Any:
    return _reshape(a, a.size, order)


@implements(np.broadcast_to)
def _broadcast_to(array: Any, shape: Any) -> Any:
    return array.broadcast_to(np.broadcast_to(make_placeholder(array), shape).shape)


@implements(np.broadcast_arrays)
def _broadcast_arrays(*arrays: Any) -> tuple[Any, ...]:
    shape = np.broadcast_shapes(*map(np.shape, arrays))
    return tuple(np.broadcast_to(x, shape) for x in arrays)


def _insert_axes(function: Any, *arrays: Any) -> Any:
    results = tuple(np.reshape(x, function(make_placeholder(x)).shape) for x in arrays)
    return results if len(results) > 1 else results[0]


for _function in (np.atleast_1d, np.atleast_2d, np.atleast_3d):
    implements(_function)(partial(_insert_axes, _function))

implements(np.expand_dims)(
    lambda a, axis: a.reshape(np.expand_dims(make_placeholder(a), axis).shape)
)
implements(np.matrix_transpose, np.linalg.matrix_transpose)(lambda x: x.swapaxes(-1, -2))
implements(np.copy, method="copy")(lambda a, order="K": copy_array(a))
implements(method="flatten")(lambda a, order="C": copy_array(_ravel(a, order)))
implements(np.unstack)(lambda x, axis=0: tuple(np.moveaxis(x, axis, 0)))
implements(np.fliplr)(lambda m: np.flip(m, 1))
implements(np.flipud)(lambda m: np.flip(m, 0))


@implements(np.flip)
def _flip(m: Any, axis: Any = None) -> Any:
    axes = range(m.ndim) if axis is None else normalize_axis_tuple(axis, m.ndim)
    return m[tuple(slice(None, None, -1 if index in axes else 1) for index in range(m.ndim))]


@implements(np.rot90)
def _rot90(m: Any, k: int = 1, axes: tuple[int, int] = (0, 1)) -> Any:
    for _ in range(k % 4):
        m = np.flip(m, axes[1]).swapaxes(*axes)
    return m


def slice_axis(x: Any, axis: int, start: int | None, stop: int | None) -> Any:
    return x[*[slice(None)] * axis, start:stop]


@implements(np.roll)
def _roll(a: Any, shift: Any, axis: Any = None) -> Any:
    if axis is None:
        return _roll(a.reshape(-1), shift, 0).reshape(a.shape)
    for distance, index in np.broadcast(shift, normalize_axis_tuple(axis, a.ndim, None, True)):
        start = -int(distance) % max(a.shape[index], 1)
        parts = slice_axis(a, index, start, None), slice_axis(a, index, None, start)
        a = np.concatenate(parts, int(index))
    return a


@implements(np.tile)
def _tile(A: Any, reps: Any) -> Any:
    counts = tuple(np.atleast_1d(reps).tolist())
    ndim = max(A.ndim, len(counts))
    pairs = list(
        zip((1,) * (ndim - len(counts)) + counts, (1,) * (ndim - A.ndim) + A.shape, strict=True)
    )
    spaced = A.reshape([n for _, size in pairs for n in (1, size)])
    tiles = np.broadcast_to(spaced, [n for pair in pairs for n in pair])
    return copy_array(tiles).reshape([math.prod(pair) for pair in pairs])


@implements(np.repeat, method="repeat")
def _repeat(a: Any, repeats: Any, axis: Any = None) -> Any:
    a, axis = (a.reshape(-1), 0) if axis is None else (a, normalize_axis_index(axis, a.ndim))
    if np.ndim(repeats):
        return np.take(a, np.repeat(np.arange(a.shape[axis]), repeats), axis)
    before, size, after = a.shape[:axis], a.shape[axis], a.shape[axis + 1 :]
    copies = np.broadcast_to(np.expand_dims(a, axis + 1), (*before, size, repeats, *after))
    return copy_array(copies).reshape(*before, size * repeats, *after)


@implements(np.diff)
def _diff(a: Any, n: int = 1, axis: int = -1, prepend: Any = None, append: Any = None) -> Any:
    if n < 0 or not np.ndim(a):
        np.diff(make_placeholder(a), n)  # Raises.
    axis = normalize_axis_index(axis, a.ndim)
    if n and (prepend is not None or append is not None):
        edge = (*a.shape[:axis], 1, *a.shape[axis + 1 :])
        parts = [x for x in (prepend, a, append) if x is not None]
        a = np.concatenate([x if np.ndim(x) else np.broadcast_to(x, edge) for x in parts], axis)
    subtract = np.not_equal if a.dtype.kind == "b" else np.subtract
    for _ in range(n):
        a = subtract(slice_axis(a, axis, 1, None), slice_axis(a, axis, None, -1))
    return a


def _get_diagonal_numbers(like: Any, row_count: int, column_count: int) -> Any:
    """Column minus row, for each element of a matrix."""
    rows, columns = (lift(np.arange(n, dtype=np.int32), like) for n in (row_count, column_count))
    return columns - rows[:, None]


def _keep_triangle(compare: np.ufunc, m: Any, k: int = 0) -> Any:
    diagonals = _get_diagonal_numbers(m, m.shape[-min(m.ndim, 2)], m.shape[-1])
    return np.where(compare(diagonals, k), m, m.dtype.type(0))


implements(np.tril)(partial(_keep_triangle, np.less_equal))
implements(np.triu)(partial(_keep_triangle, np.greater_equal))


@implements(np.diagonal, method="diagonal")
def _diagonal(a: Any, offset: int = 0, axis1: int = 0, axis2: int = 1) -> Any:
    size = make_placeholder(a).diagonal(offset, axis1, axis2).shape[-1]
    matrices = np.moveaxis(a, (axis1, axis2), (-2, -1))
    *batch, row_count, column_count = matrices.shape
    flat = matrices.reshape(*batch, row_count * column_count)
    return flat[..., max(offset, -offset * column_count) :: column_count + 1][..., :size]


@implements(np.trace, method="trace")
def _trace(a: Any, offset: int = 0, axis1: int = 0, axis2: int = 1, dtype: Any = None) -> Any:
    return _diagonal(a, offset, axis1, axis2).sum(-1, dtype)


@implements(np.diag)
def _diag(v: Any, k: int = 0) -> Any:
    if v.ndim != 1:
        return _diagonal(v, k) if v.ndim == 2 else np.diag(make_placeholder(v))  # That raises.
    columns = np.pad(v, (max(k, 0), max(-k, 0)))
    diagonals = _get_diagonal_numbers(v, len(columns), len(columns))
    return np.where(diagonals == k, columns, v.dtype.type(0))


@implements(np.lib.stride_tricks.sliding_window_view)
def _slide_window(x: Any, window_shape: Any, axis: Any = None) -> Any:
    np.lib.stride_tricks.sliding_window_view(make_placeholder(x), window_shape, axis)  # Validates.
    axes = range(x.ndim) if axis is None else normalize_axis_tuple(axis, x.ndim, None, True)
    for size, index in zip(np.atleast_1d(window_shape).tolist(), axes, strict=True):
        count = x.shape[index] - size + 1
        x = np.stack([slice_axis(x, index, start, start + count) for start in range(size)], -1)
    return x
