"""The primitives that view an array in another shape, and the one that writes a view back."""

from __future__ import annotations

import functools
import math
import operator
from typing import Any, Self

import numpy as np
from numpy.lib.array_utils import normalize_axis_index, normalize_axis_tuple

from deeplayer.backend.arrays import Array, Shape
from deeplayer.compiler.ir.allocations import Layout, normalize_steps
from deeplayer.compiler.ir.graph import ArrayType
from deeplayer.compiler.ir.primitive import AnyPrimitive, Primitive, primitive

_ONE_BYTE = np.zeros(1, np.uint8)


def _declare_view(reference: Any) -> AnyPrimitive:
    def infer_type(x: ArrayType, setting: Any) -> ArrayType:
        return ArrayType(compute_view(view, x.shape, (0,) * x.ndim, setting)[0], x.dtype)

    view: AnyPrimitive = Primitive(reference, infer_type, ["x"], is_view=True)
    return view


@_declare_view
def transpose(x: Array, axes: Shape) -> Array:
    return x.transpose(axes)


@_declare_view
def reshape(x: Array, shape: Shape) -> Array:
    """It copies if the layout allows no view."""
    return x.reshape(shape)


@_declare_view
def broadcast(x: Array, shape: Shape) -> Array:
    return np.broadcast_to(x, shape)


@_declare_view
def index(x: Array, key: tuple[Any, ...]) -> Array:
    """`key` holds integers, slices with positive steps, None and Ellipsis."""
    # With an ellipsis NumPy returns a view even for one element, and reads nothing.
    return x[key if ... in key else (*key, ...)]


@primitive(lambda x, layout: ArrayType(layout.shape, layout.dtype), ["x"], is_view=True)
def strided(x: Array, layout: Layout) -> Array:
    """A captured array, as a view of its whole allocation."""
    size = layout.dtype.itemsize
    strides = [step * size for step in layout.steps]
    return np.ndarray(layout.shape, layout.dtype, x, layout.start * size, strides)


@primitive(lambda base, *_: base, ["base", "part"], is_view=True)
def write_back(base: Array, part: Array, view: AnyPrimitive, setting: Any) -> Array:
    """`base`, with `view(base, setting)` replaced by `part`. It costs nothing if `part` was
    computed in place."""
    result = base.copy()
    view.reference(result, setting)[...] = part
    return result


@functools.lru_cache(8192)
def compute_view(
    view: AnyPrimitive, shape: Shape, steps: Shape, setting: Any
) -> tuple[Shape, Shape | None, int]:
    """The shape, steps and offset of a view. The steps are None if a reshape must copy.

    NumPy computes them, and raises its own errors, on an array of bytes that is never read.
    """
    source = np.lib.stride_tricks.as_strided(_ONE_BYTE, shape, steps, writeable=False)
    if view is not reshape:
        result = view.reference(source, setting)
    else:
        try:
            result = source.reshape(setting, copy=False)
        except ValueError:
            return np.broadcast_to(_ONE_BYTE[0], shape).reshape(setting).shape, None, 0
    offset = result.ctypes.data - source.ctypes.data if result.size else 0
    return result.shape, normalize_steps(result.shape, result.strides), offset


@functools.lru_cache(8192)
def compute_row_major_steps(shape: Shape, order: Shape | None = None) -> Shape:
    """The steps of an array with no gaps. `order` lists its axes from the outermost in memory."""
    steps, step = [0] * len(shape), 1
    for axis in reversed(range(len(shape)) if order is None else order):
        steps[axis] = step if shape[axis] > 1 else 0
        step *= shape[axis]
    return tuple(steps)


class ViewMethods:
    """An array's attributes and view methods, for a class that defines `take_view`."""

    __slots__ = ()
    shape: Shape

    def take_view(self, view: AnyPrimitive, setting: Any) -> Self:
        raise NotImplementedError

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    def __len__(self) -> int:
        if not self.shape:
            raise TypeError("len() of unsized object")
        return self.shape[0]

    @property
    def T(self) -> Self:
        return self.transpose()

    @property
    def mT(self) -> Self:
        return self.swapaxes(-1, -2)

    def transpose(self, *axes: Any) -> Self:
        if not axes or axes[0] is None:
            return self.take_view(transpose, tuple(range(self.ndim))[::-1])
        return self.take_view(transpose, normalize_axis_tuple(_unpack_sizes(axes), self.ndim))

    def swapaxes(self, first: int, second: int) -> Self:
        axes = list(range(self.ndim))
        first, second = (normalize_axis_index(axis, self.ndim) for axis in (first, second))
        axes[first], axes[second] = second, first
        return self.take_view(transpose, tuple(axes))

    def squeeze(self, axis: Any = None) -> Self:
        # Items of no bytes need no memory.
        return self.take_view(reshape, np.empty(self.shape, []).squeeze(axis).shape)

    def reshape(self, *shape: Any) -> Self:
        """A view if the layout allows one, or else a row-major copy."""
        return self.take_view(reshape, _unpack_sizes(shape))

    def broadcast_to(self, shape: Shape) -> Self:
        return self if shape == self.shape else self.take_view(broadcast, tuple(shape))

    def __getitem__(self, key: Any) -> Self:
        return self.take_view(index, key if isinstance(key, tuple) else (key,))


def _unpack_sizes(arguments: tuple[Any, ...]) -> Shape:
    """The integers of `f(2, 3)` or `f((2, 3))`."""
    is_sequence = len(arguments) == 1 and np.iterable(arguments[0])
    return tuple(map(operator.index, arguments[0] if is_sequence else arguments))
