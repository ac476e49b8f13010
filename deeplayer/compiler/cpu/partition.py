"""Cutting an index space into boxes, one for each task, and looping over a box."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from deeplayer.backend.arrays import Array, Shape
from deeplayer.compiler.buffers.symbol import Symbol

# The starts and the lengths of pieces of one axis.
type Pieces = tuple[Array, Array]

_LINE = 16  # Elements in a cache line, or a multiple of that.


def ceiling(a: int, b: int) -> int:
    return -(-a // b)


def sharing_order(order: Sequence[int]) -> Sequence[int]:
    """The order in which to deal out an array whose layout is `order`.

    Convolutions give each thread a band of the images' height. Other work on images does the same,
    even where the channels lie outermost, so that it finds its band in its own cache.
    """
    return (2, 1, 3, 0) if tuple(order) == (1, 2, 3, 0) else order


def pieces(size: int, count: int, unit: int = 1) -> Pieces:
    """At most `count` nearly equal pieces, each a multiple of `unit` but for the last."""
    units = ceiling(size, unit)
    count = max(1, min(count, units))
    edges = np.minimum(np.arange(count + 1) * units // count * unit, size)
    return edges[:-1], edges[1:] - edges[:-1]


@dataclass(frozen=True, eq=False)
class TaskPartition:
    """Each task's first index and extent along each axis of `shape`."""

    shape: Shape
    starts: Array
    extents: Array

    @staticmethod
    def grid(shape: Shape, cuts: Sequence[Pieces], order: Sequence[int]) -> TaskPartition:
        """Every combination of one piece from each axis. The last of `order` varies fastest."""
        picks = np.indices([len(cuts[axis][0]) for axis in order])
        count = picks[0].size if shape else 1
        starts, extents = np.empty((2, count, len(shape)), np.int64)
        for pick, axis in zip(picks, order, strict=True):
            starts[:, axis], extents[:, axis] = (part[pick.ravel()] for part in cuts[axis])
        return TaskPartition(shape, starts, extents)

    @staticmethod
    def of_about(size: int, shape: Shape, order: Sequence[int]) -> TaskPartition:
        """Boxes of up to about `size` elements, which are runs in the layout `order`."""
        order = sharing_order(order)
        return TaskPartition.grid(shape, cuts_of_about(size, shape, order), order)

    def __len__(self) -> int:
        return len(self.starts)

    def equals(self, other: TaskPartition | None) -> bool:
        return (
            other is not None
            and np.array_equal(self.starts, other.starts)
            and np.array_equal(self.extents, other.extents)
        )

    def offsets(self, symbol: Symbol) -> Array:
        offsets: Array = self.starts @ np.array(symbol.steps, np.int64)
        return offsets

    def transpose(self, axes: Sequence[int]) -> TaskPartition:
        shape = tuple(self.shape[axis] for axis in axes)
        return TaskPartition(shape, self.starts[:, list(axes)], self.extents[:, list(axes)])

    def reshape(self, shape: Shape) -> TaskPartition | None:
        """The same boxes over `shape`, if that differs only by axes of size 1."""
        if shape == self.shape:
            return self
        old, new = ([axis for axis, n in enumerate(each) if n != 1] for each in (self.shape, shape))
        if [self.shape[axis] for axis in old] != [shape[axis] for axis in new]:
            return None
        starts = np.zeros((len(self), len(shape)), np.int64)
        extents = starts + 1
        starts[:, new], extents[:, new] = self.starts[:, old], self.extents[:, old]
        return TaskPartition(shape, starts, extents)

    def loops(self, axes: Sequence[int], views: Sequence[Symbol]) -> list[Loop]:
        """The fewest loops that cover `axes` of a box in each of `views`, outermost first."""
        loops: list[Loop] = []
        for axis in axes:
            extents, steps = self.extents[:, axis], [view.steps[axis] for view in views]
            if (extents == 1).all():
                continue
            size = self.shape[axis]
            if loops and loops[-1].steps == [s * size for s in steps] and (extents == size).all():
                extents = loops.pop().extents * size
            loops.append(Loop(extents, steps))
        return loops


@dataclass(frozen=True, eq=False)
class Loop:
    """A trip count for each task, and a step for each operand."""

    extents: Array
    steps: list[int]

    @staticmethod
    def once(operands: int) -> Loop:
        return Loop(np.ones(1, np.int64), [1] * operands)


def cuts_of_about(size: int, shape: Shape, order: Sequence[int]) -> list[Pieces]:
    cuts, room, inner = {}, size, 1
    for axis in reversed(order):
        unit = ceiling(_LINE, inner) if size >= _LINE else 1
        count = ceiling(shape[axis], room)
        # An even count divides between two threads, and nearly so between more.
        cuts[axis] = pieces(shape[axis], count + count % 2 if count > 1 else 1, unit)
        room, inner = max(1, room // max(1, shape[axis])), inner * max(1, shape[axis])
    return [cuts[axis] for axis in range(len(shape))]
