"""A gradient that is still only a list of rows."""

from __future__ import annotations

import numpy as np

from deeplayer.backend.arrays import Array
from deeplayer.kernels.sequences.rows import capacity_for, with_capacity
from deeplayer.kernels.sequences.sparse import SparseRows

_MOST_PIECES = 256  # Summed up after so many, so that memory follows the distinct rows.


class Pieces:
    """Row numbers with their gradients, as lookups leave them. Repeats are summed when needed."""

    def __init__(self, height: int) -> None:
        self.height = height
        self._rows: list[Array] = []
        self._values: list[Array] = []

    def append(self, rows: Array, values: Array) -> None:
        if len(self._rows) == _MOST_PIECES:
            total = self.summed()
            self._rows, self._values = [total.rows], [total.values]
        self._rows.append(rows)
        self._values.append(values)

    def padded(self) -> tuple[Array, Array, Array, int]:
        """The arguments of the kernel `summed`."""
        rows, values = self._joined()
        capacity = capacity_for(len(rows))
        padded = with_capacity(rows, capacity), with_capacity(values, capacity)
        return *padded, np.array(len(rows)), self.height

    def _joined(self) -> tuple[Array, Array]:
        if len(self._rows) == 1:
            return self._rows[0], self._values[0]
        return np.concatenate(self._rows), np.concatenate(self._values)

    def summed(self) -> SparseRows:
        return SparseRows(*self._joined(), self.height)
