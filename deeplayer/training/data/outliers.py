"""Bounds on the lengths for each batch, so that a long sequence slows only the one that has it."""

from __future__ import annotations

from typing import Any

import numpy as np

from deeplayer.backend.arrays import Array
from deeplayer.backend.devices import to_host
from deeplayer.kernels.sequences.corpus import Corpus
from deeplayer_protocols import flatten, map_leaves


def fit_batches(data: Any, order: Array, batch_size: int) -> Any:
    """`data` with room for the batches of one epoch. `BatchBounds` serves those with outliers."""

    def needs_bounds(leaf: Any) -> bool:
        return isinstance(leaf, Corpus) and not leaf.outliers

    if not any(map(needs_bounds, flatten(data)[0])):
        return data
    return map_leaves(lambda x: x.fit_batches(order, batch_size) if needs_bounds(x) else x, data)


class BatchBounds:
    """For the batches of `batch_size` that `rows` lists."""

    def __init__(self, data: Any, rows: Array, batch_size: int) -> None:
        self._data, self._batch_size = data, batch_size
        self._corpora: dict[int, tuple[Array, int]] = {}
        """By id, those that have outliers: the lengths of `rows`, and the threshold."""
        is_long = np.zeros(0, bool)
        for leaf in flatten(data)[0]:
            if isinstance(leaf, Corpus) and (outliers := leaf.outliers):
                lengths = to_host(leaf.lengths)[rows]
                self._corpora[id(leaf)] = lengths, outliers[1]
                is_long = (lengths > outliers[1]) | (is_long if len(is_long) else False)
        self._long_rows = np.flatnonzero(is_long)

    def restrict(self, start: int, most: int) -> tuple[Any, int]:
        """The data for the batch at `start`, and how many of `most` steps it is valid for."""
        if not self._corpora:
            return self._data, most

        def restrict_leaf(leaf: Any) -> Any:
            if id(leaf) not in self._corpora:
                return leaf
            lengths, threshold = self._corpora[id(leaf)]
            return leaf.restrict(lengths[start : start + self._batch_size], threshold)

        for row in self._long_rows[np.searchsorted(self._long_rows, start) :][:1]:
            most = min(most, max(int(row - start) // self._batch_size, 1))
        return map_leaves(restrict_leaf, self._data), most
