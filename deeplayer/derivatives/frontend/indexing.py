"""Reading with index arrays and negative steps. Forward slices are views, which the tracer has."""

from __future__ import annotations

import math
import operator
from typing import Any, NamedTuple

import numpy as np
from numpy.lib.array_utils import normalize_axis_index

from deeplayer.compiler.ir.graph import Value
from deeplayer.compiler.ir.tracer import Tracer
from deeplayer.compiler.ir.tracing import get_trace
from deeplayer.derivatives.arrays.errors import make_tracing_error
from deeplayer.derivatives.arrays.operations import (
    as_operand,
    cast,
    gather_rows,
    is_symbolic,
    lift,
    make_placeholder,
    require_all,
    reverse_axes,
    write_array,
)
from deeplayer.derivatives.frontend.registry import implements

_INT64 = np.dtype(np.int64)


class Selection(NamedTuple):
    """`x[key]` in stages: `view`, reversed along `reversed_axes`, then indexed along `axes`.

    `rows` numbers the selected elements of `axes` in row-major order, and its axes start at
    `position` in the result, whose shape is `shape`.
    """

    view: Any
    reversed_axes: list[int]
    axes: list[int]
    rows: Any
    position: int
    shape: tuple[int, ...]


def _convert_part(part: Any) -> Any:
    if isinstance(part, slice):
        bounds = part.start, part.stop, part.step
        return slice(*(None if bound is None else operator.index(bound) for bound in bounds))
    if part is None or part is ...:
        return part
    index = np.zeros(0, int) if isinstance(part, list) and not part else as_operand(part)
    if is_symbolic(index) and index.dtype.kind == "b":
        raise make_tracing_error(
            "the shape of x[mask] depends on the values of mask",
            "keep the shape with np.where(mask, x, 0)",
        )
    return index


def select(x: Any, key: Any) -> Selection:
    given = [_convert_part(part) for part in (key if isinstance(key, tuple) else (key,))]
    # NumPy validates the key, and gives the result's shape.
    zeros = [np.broadcast_to(p.dtype.type(0), p.shape) if is_symbolic(p) else p for p in given]
    shape = np.shape(make_placeholder(x)[tuple(zeros)])
    parts: list[Any] = []
    for part in given:
        is_mask = isinstance(part, np.ndarray | bool | np.bool) and np.result_type(part).kind == "b"
        parts += np.nonzero(part) if is_mask else [part]
    is_index = [not (p is None or p is ... or isinstance(p, slice)) for p in parts]
    has_arrays = any(
        is_symbolic(p) or np.ndim(p) for p, i in zip(parts, is_index, strict=True) if i
    )
    is_contiguous = "01" not in "".join("01"[flag] for flag in is_index).lstrip("0")
    start = next((i for i, part in enumerate(parts) if part is ...), len(parts))
    count = sum(part is not None and part is not ... for part in parts)
    parts[start : start + 1] = [slice(None)] * (x.ndim - count)

    basic: list[Any] = []
    reversed_axes, axes, rows = [], [], 0
    source_axes, axis = iter(enumerate(x.shape)), 0
    for part in parts:
        if part is not None:
            source_axis, size = next(source_axes)
            if isinstance(part, slice):
                if (part.step or 1) < 0:
                    indices = range(size)[part][::-1]
                    part = slice(indices.start, indices.stop, indices.step) if indices else slice(0)
                    reversed_axes.append(axis)
            elif has_arrays:
                # Lifted, a constant index stays recognizable to an export with free axes.
                rows = rows * size + lift(_wrap_index(part, size, source_axis), x)
                part = slice(None)
                axes.append(axis)
            else:
                part, axis = int(part), axis - 1
        basic.append(part)
        axis += 1
    position = axes[0] if axes and is_contiguous else 0
    return Selection(x[*basic, ...], reversed_axes, axes, rows, position, shape)


def _wrap_index(index: Any, size: int, axis: int) -> Any:
    if not is_symbolic(index):
        return np.asarray(index, np.int64) % max(size, 1)

    def make_error(value: float) -> IndexError:
        return IndexError(f"index {value:.0f} is out of bounds for axis {axis} with size {size}")

    index, bound = cast(index, _INT64), lift(np.array(size), index)
    require_all((index >= -bound) & (index < bound), index, make_error)
    return np.where(index < 0, index + bound, index)


def flatten_axes(x: Any, axes: list[int]) -> Any:
    """`x` with `axes` merged into a first axis."""
    x = np.moveaxis(x, axes, range(len(axes)))
    return x.reshape(math.prod(x.shape[: len(axes)]), *x.shape[len(axes) :])


class _ReversedView(Tracer):
    """A copy that acts as a view, since no device has negative strides: it is taken again after a
    write to its source, and a write to it goes there too."""

    def __init__(self, source: Tracer, axes: list[int]) -> None:
        self._source, self._axes = source, axes
        reversed_copy = reverse_axes(source, axes)
        super().__init__(reversed_copy.graph, reversed_copy.value)
        self._copied_version = self._version

    @property
    def _version(self) -> int:
        return self._source.base._version

    @_version.setter
    def _version(self, version: int) -> None:
        """The source keeps the count."""

    @property
    def value(self) -> Value:
        if self._copied_version != self._version:
            self._value = reverse_axes(self._source, self._axes).value
            self._copied_version = self._version
        return self._value

    def write(self, value: Value) -> None:
        write_array(self._source, reverse_axes(get_trace().wrap(value), self._axes))


@implements(operator.getitem)
def _get_item(x: Any, key: Any) -> Any:
    view, reversed_axes, axes, rows, position, _ = select(x, key)
    if not axes:
        return _ReversedView(view, reversed_axes) if reversed_axes else view
    view = reverse_axes(view, reversed_axes)
    table = flatten_axes(view, axes)
    taken = gather_rows(table, lift(rows, x).reshape(-1)).reshape(rows.shape + table.shape[1:])
    return np.moveaxis(taken, range(rows.ndim), range(position, position + rows.ndim))


@implements(np.take, method="take")
def _take(a: Any, indices: Any, axis: Any = None) -> Any:
    if axis is None:
        return a.reshape(-1)[indices]
    return a[*[slice(None)] * normalize_axis_index(axis, a.ndim), indices]


def make_axis_key(arr: Any, indices: Any, axis: int) -> tuple[Any, ...]:
    """The key that reads `indices` along `axis`, and each element's own index elsewhere."""
    if np.ndim(indices) != arr.ndim:
        raise ValueError("`indices` and `arr` must have the same number of dimensions")
    key = list(np.ix_(*map(range, arr.shape)))
    key[normalize_axis_index(axis, arr.ndim)] = indices
    return tuple(key)


@implements(np.take_along_axis)
def _take_along_axis(arr: Any, indices: Any, axis: Any = -1) -> Any:
    arr = lift(arr, indices) if is_symbolic(indices) else arr
    return arr.reshape(-1)[indices] if axis is None else arr[make_axis_key(arr, indices, axis)]


@implements(np.argsort, method="argsort")
def _argsort(a: Any, axis: Any = -1, kind: Any = None, *, stable: Any = None) -> Any:
    """Stable, by counting: each element is compared with all others along the axis."""
    a, axis = (a.reshape(-1), 0) if axis is None else (a, axis)
    a = np.moveaxis(a, axis, -1)
    indices = lift(np.arange(a.shape[-1], dtype=np.int32), a)
    this, other = a[..., :, None], a[..., None, :]
    is_tie = (other == this) | ((other != other) & (this != this))
    precedes = np.where(is_tie, indices < indices[:, None], (other < this) | (this != this))
    ranks = precedes.sum(-1)[..., None, :]
    return np.moveaxis(np.where(ranks == indices[:, None], indices, 0).sum(-1), -1, axis)


@implements(np.sort)
def _sort(a: Any, axis: Any = -1, kind: Any = None, *, stable: Any = None) -> Any:
    return _take_along_axis(a, _argsort(a, axis), axis)
