"""Layers that change an array's shape or axis order, and none of its values."""

from __future__ import annotations

import math
import operator

import numpy as np

from deeplayer import kernels
from deeplayer.compiler.ir.inputs import as_array
from deeplayer_protocols import Array, Function, Matrix, ShapeError
from deeplayer_protocols.widths import DerivedWidths, Layout, Widths


class Flatten(Function[Array, Matrix, None], replayable=True):
    """From (batch, ...) to (batch, the product of the rest), in row-major order.

    >>> import deeplayer as dl, numpy as np
    >>> dl.Flatten()(np.ones((5, 2, 3))).shape
    (5, 6)
    """

    def inspectable_apply(self, x: Array, /) -> tuple[Matrix, None]:
        shape = np.shape(x)
        if not shape:
            raise ShapeError("the input must have a batch axis, got shape ()")
        return kernels.reshape(x, (shape[0], math.prod(shape[1:]))), None

    def backprop(self, x: Array, aux: None, gradient: Matrix, /) -> Array:
        return kernels.reshape(gradient, np.shape(x))


class Reshape(Function[Array, Array, None], replayable=True):
    """From (batch, ...) to (batch, *shape), in row-major order. One size may be -1.

    >>> import deeplayer as dl, numpy as np
    >>> dl.Reshape(2, -1)(np.ones((5, 6))).shape
    (5, 2, 3)
    """

    def __init__(self, *shape: int | tuple[int, ...]) -> None:
        self.shape = tuple(operator.index(size) for size in np.ravel(shape))
        if self.shape.count(-1) > 1 or any(size < 1 and size != -1 for size in self.shape):
            raise ShapeError(f"sizes must be positive, but for one -1, got {self.shape}")

    def inspectable_apply(self, x: Array, /) -> tuple[Array, None]:
        shape = np.shape(x)
        missing = math.prod(shape[1:]) // abs(math.prod(self.shape))
        sizes = [missing if size == -1 else size for size in self.shape]
        return kernels.reshape(x, (*shape[:1], *sizes)), None

    def backprop(self, x: Array, aux: None, gradient: Array, /) -> Array:
        return kernels.reshape(gradient, np.shape(x))


class Transpose(DerivedWidths, Function[Array, Array, None], replayable=True):
    """Axis i of the result is axis `axes[i]` of the input, as in `np.transpose`. The batch counts.

    Two axes other than (0, 1) are swapped, at any rank. `Transpose(0, 2, 1)` goes between
    `Conv1d`'s (batch, channels, length) and the sequence layers' (batch, steps, features).

    >>> import deeplayer as dl, numpy as np
    >>> model = dl.Conv1d(1, 8, 3) >> dl.Transpose(0, 2, 1) >> dl.SequencePool("max")
    >>> model(np.ones((5, 1, 20))).shape
    (5, 8)
    """

    def __init__(self, *axes: int | tuple[int, ...]) -> None:
        self.axes = tuple(operator.index(axis) for axis in np.ravel(axes))
        if len(set(self.axes)) < max(len(self.axes), 2):
            raise ShapeError(f"Transpose needs two or more distinct axes, got {self.axes}")
        if not self._is_swap:
            self.get_permutation(len(self.axes))

    @property
    def _is_swap(self) -> bool:
        return len(self.axes) == 2 and self.axes != (0, 1)

    def get_permutation(self, rank: int) -> tuple[int, ...]:
        """The order of all the axes of an input that has `rank` of them."""
        axes = [axis % rank for axis in self.axes if -rank <= axis < rank]
        if self._is_swap and len(axes) == 2:
            order = list(range(rank))
            order[axes[0]], order[axes[1]] = axes[1], axes[0]
            return tuple(order)
        if len(self.axes) != rank or sorted(axes) != list(range(rank)):
            raise ShapeError(f"axes {self.axes} are no permutation of the {rank} axes of the input")
        return tuple(axes)

    def widths(self) -> Widths:
        if self._is_swap:  # The rank is unknown, so only -1 is surely the last axis.
            return Widths(swaps=~Layout.ROWS) if set(self.axes) == {1, -1} else Widths()
        order, swaps = self.get_permutation(len(self.axes)), Layout(0)
        if len(order) > 2 and order[-1] == 1:
            swaps |= Layout.CHANNELS_FIRST
        if len(order) > 2 and order[1] == len(order) - 1:
            swaps |= Layout.FEATURES_LAST
        return Widths(swaps=swaps)

    def inspectable_apply(self, x: Array, /) -> tuple[Array, None]:
        array = as_array(x)
        return array.transpose(self.get_permutation(array.ndim)), None

    def backprop(self, x: Array, aux: None, gradient: Array, /) -> Array:
        inverse = np.argsort(self.get_permutation(np.ndim(x)))
        return as_array(gradient).transpose(inverse.tolist())
