"""`Symbol`: an array whose shape and layout are known, and whose values are not yet."""

from __future__ import annotations

import math
import os
from collections.abc import Sequence
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from deeplayer.backend.arrays import Array, Shape
from deeplayer.compiler.ir import views
from deeplayer.compiler.ir.allocations import get_layout, make_address_view, normalize_steps
from deeplayer.compiler.ir.primitive import AnyPrimitive

# Whether each device checks, or lets a sanitizer check, every access against its buffer.
CHECK_BOUNDS = os.environ.get("DEEPLAYER_CHECK_BOUNDS", "0") != "0"


@dataclass(eq=False)
class Buffer:
    """Memory: an argument's, a captured array's, or else a temporary's."""

    size: int
    argument: int | None = None
    captured: Array | None = field(default=None, repr=False)
    version: int = 0
    # In a program for the GPU: memory that the host holds, such as a setting or a counter.
    on_host: bool = False
    # In a loop on the GPU: its start moves by multiples of so many bytes, which limits alignment.
    shift_unit: int = 0
    # On the CPU: each thread reads all of it, so that every core's cache has a copy.
    is_replicated: bool = False

    @property
    def temporary(self) -> bool:
        return self.argument is None and self.captured is None


class PositionBuffer(Buffer):
    """`POSITIONS`, or a subprogram's window on it."""


@dataclass(frozen=True)
class Symbol(views.ViewMethods):
    """A strided view of a buffer. `start` and `steps` count elements."""

    buffer: Buffer
    shape: Shape
    steps: Shape
    dtype: np.dtype[Any]
    start: int = 0

    @staticmethod
    def new(shape: Sequence[int], dtype: Any, order: Sequence[int] | None = None) -> Symbol:
        """A temporary, row-major unless `order` lists its axes from the outermost in memory."""
        shape, dtype = tuple(map(int, shape)), np.dtype(dtype)
        steps = views.compute_row_major_steps(shape, None if order is None else tuple(order))
        return Symbol(Buffer(math.prod(shape) * dtype.itemsize), shape, steps, dtype)

    @staticmethod
    def of(array: Array, buffer: Buffer, start: int = 0) -> Symbol:
        return Symbol(buffer, *get_layout(array, start))

    def tidy(self) -> Symbol:
        """The canonical form of this view: an axis of one element has no step."""
        steps = normalize_steps(self.shape, self.steps)
        return Symbol(self.buffer, self.shape, steps, self.dtype, self.start)

    @property
    def span(self) -> int:
        """The number of elements from the first to the last."""
        reach = sum((n - 1) * step for n, step in zip(self.shape, self.steps, strict=True))
        return reach + 1 if self.size else 0

    @property
    def order(self) -> list[int]:
        """The axes from the outermost in memory to the innermost."""
        return sorted(range(self.ndim), key=lambda axis: -self.steps[axis] or -math.inf)

    def is_laid_out(self, order: Sequence[int]) -> bool:
        return self.steps == views.compute_row_major_steps(self.shape, tuple(order))

    def overlaps(self, other: Symbol) -> bool:
        """Whether the two may share an element."""
        if self.buffer is not other.buffer:
            return False
        first, second = (
            make_address_view(
                x.shape,
                [step * x.dtype.itemsize for step in x.steps],
                x.dtype,
                1 + x.start * x.dtype.itemsize,
            )
            for x in (self, other)
        )
        return np.may_share_memory(first, second, max_work=1000)

    def find_view(self, view: AnyPrimitive, setting: Any) -> Symbol | None:
        """None for a reshape that this layout does not allow."""
        if view is views.strided:
            return Symbol(self.buffer, *setting)
        shape, steps, offset = views.compute_view(view, self.shape, self.steps, setting)
        if steps is None:
            return None
        return Symbol(self.buffer, shape, steps, self.dtype, self.start + offset)

    def take_view(self, view: AnyPrimitive, setting: Any) -> Symbol:
        result = self.find_view(view, setting)
        return LOWERING.get().lowerings[view](self, setting) if result is None else result


# The buffer graph that the lowerings append to.
LOWERING: ContextVar[Any] = ContextVar("lowering")

# The buffer of a symbol whose every element is its own offset, and that needs no memory.
POSITIONS = PositionBuffer(0, captured=np.zeros(1, np.int64))
