"""What every device's graph is made of: element-wise maps, and the memory that work touches."""

from __future__ import annotations

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from deeplayer.backend.arrays import Array, Shape
from deeplayer.compiler.buffers.symbol import Symbol

# One integer for each task, or one for all.
type Column = int | Array


@dataclass(frozen=True, eq=False)
class Access:
    """Memory that a node touches. On the CPU, `offsets` elements into `symbol` for each task.

    `boxed` promises that each task, or each GPU thread, touches just its own part of `symbol`.
    """

    symbol: Symbol
    offsets: Column = 0
    writes: bool = False
    boxed: bool = False


@dataclass(frozen=True)
class Operand:
    """A symbol, broadcast to the loop's shape. With `rows`, it is that many rows long, and row i
    of the loop is its row `indices[i]`."""

    symbol: Symbol
    rows: int | None = None


@dataclass(frozen=True, eq=False)
class Map:
    """`outputs = formula(*inputs)`. Each device makes its own loops of it."""

    formula: Callable[..., Any]
    real: np.dtype[Any]
    inputs: list[Operand]
    outputs: list[Operand]
    indices: Symbol | None = None

    @property
    def shape(self) -> Shape:
        return self.outputs[0].symbol.shape

    @property
    def order(self) -> list[int]:
        order = self.outputs[0].symbol.order
        return order if self.indices is None else [0, *(axis for axis in order if axis)]

    @functools.cached_property
    def accesses(self) -> list[Access]:
        accesses = [
            Access(operand.symbol, writes=index >= len(self.inputs), boxed=operand.rows is None)
            for index, operand in enumerate(self.inputs + self.outputs)
        ]
        return accesses if self.indices is None else [*accesses, Access(self.indices)]
