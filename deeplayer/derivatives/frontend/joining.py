"""Concatenating, splitting and padding."""

from __future__ import annotations

from functools import partial
from itertools import pairwise
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_index

from deeplayer.derivatives.arrays.dtypes import get_common_dtype
from deeplayer.derivatives.arrays.errors import make_unsupported_error
from deeplayer.derivatives.arrays.operations import (
    as_operand,
    join_arrays,
    lift_all,
    make_placeholder,
)
from deeplayer.derivatives.frontend.registry import implements
from deeplayer.derivatives.frontend.shapes import slice_axis


@implements(np.concatenate)
def _concatenate(arrays: Any, axis: Any = 0, *, dtype: Any = None) -> Any:
    parts = [as_operand(x) for x in arrays]
    if axis is None:
        parts, axis = [np.ravel(x) for x in parts], 0
    shapes = [np.shape(x) for x in parts]
    index = normalize_axis_index(axis, len(shapes[0])) if shapes[0] else 0
    if len({(len(s), s[:index], s[index + 1 :]) for s in shapes}) > 1 or not shapes[0]:
        np.concatenate([make_placeholder(x) for x in parts], axis)  # Raises.
    dtype = np.dtype(dtype or get_common_dtype(parts))
    return join_arrays(lift_all(parts, [dtype] * len(parts)), index)


@implements(np.stack)
def _stack(arrays: Any, axis: int = 0, *, dtype: Any = None) -> Any:
    parts = [as_operand(x) for x in arrays]
    if len({np.shape(x) for x in parts}) > 1:
        np.stack([make_placeholder(x) for x in parts])  # Raises.
    return _concatenate([np.expand_dims(x, axis) for x in parts], axis, dtype=dtype)


@implements(np.hstack)
def _hstack(tup: Any) -> Any:
    parts = [np.atleast_1d(x) for x in tup]
    return _concatenate(parts, min(parts[0].ndim - 1, 1))


@implements(np.append)
def _append(arr: Any, values: Any, axis: Any = None) -> Any:
    return _concatenate([arr, values], axis)


@implements(np.column_stack)
def _column_stack(tup: Any) -> Any:
    return _concatenate([x if np.ndim(x) > 1 else np.reshape(x, (-1, 1)) for x in tup], 1)


implements(np.vstack)(lambda tup: _concatenate([np.atleast_2d(x) for x in tup], 0))
implements(np.dstack)(lambda tup: _concatenate([np.atleast_3d(x) for x in tup], 2))


def _split(function: Any, ary: Any, indices_or_sections: Any, axis: int = 0) -> list[Any]:
    pieces = function(make_placeholder(ary), indices_or_sections, axis)
    axis = normalize_axis_index(axis, ary.ndim)
    edges = indices_or_sections
    if not np.ndim(edges):
        edges = np.cumsum([piece.shape[axis] for piece in pieces[:-1]], dtype=int)
    return [slice_axis(ary, axis, *bounds) for bounds in pairwise([None, *map(int, edges), None])]


implements(np.split)(partial(_split, np.split))
implements(np.array_split)(partial(_split, np.array_split))
implements(np.vsplit)(lambda ary, sections: np.split(ary, sections, 0))
implements(np.hsplit)(lambda ary, sections: np.split(ary, sections, min(ary.ndim - 1, 1)))
implements(np.dsplit)(lambda ary, sections: np.split(ary, sections, 2))


@implements(np.pad)
def _pad(array: Any, pad_width: Any, mode: str = "constant", *, constant_values: Any = 0) -> Any:
    if mode not in ("constant", "edge", "reflect", "symmetric", "wrap"):
        raise make_unsupported_error(f"np.pad with mode={mode!r}")
    if isinstance(pad_width, dict):
        by_axis = {normalize_axis_index(axis, array.ndim): w for axis, w in pad_width.items()}
        pad_width = [np.broadcast_to(by_axis.get(axis, 0), 2) for axis in range(array.ndim)]
    widths = np.broadcast_to(pad_width, (array.ndim, 2)).tolist()
    fills = np.broadcast_to(as_operand(constant_values), (array.ndim, 2))
    for axis, (before, after) in enumerate(widths):
        size = array.shape[axis]
        # NumPy validates the widths, and says which element each padded position copies.
        sources = np.pad(np.arange(size), (before, after), mode)  # type: ignore[call-overload]
        if mode == "constant":
            shapes = [(*array.shape[:axis], n, *array.shape[axis + 1 :]) for n in (before, after)]
            left, right = (np.broadcast_to(fills[axis, i], shapes[i]) for i in (0, 1))
        else:
            left, right = (
                np.take(array, i, axis) for i in np.split(sources, [before, before + size])[::2]
            )
        if before or after or axis == array.ndim - 1:
            array = _concatenate([left, array, right], axis, dtype=array.dtype)
    return array


@implements(np.meshgrid)
def _meshgrid(*xi: Any, indexing: str = "xy") -> tuple[Any, ...]:
    axes = [1, 0, *range(2, len(xi))] if indexing == "xy" and len(xi) > 1 else range(len(xi))
    shapes = [[-1 if index == axis else 1 for index in range(len(xi))] for axis in axes]
    return tuple(map(np.copy, np.broadcast_arrays(*map(np.reshape, xi, shapes))))
