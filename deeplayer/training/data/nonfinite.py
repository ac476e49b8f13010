"""Finds the NaN or infinity in a data set that makes a loss NaN or infinite."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from deeplayer.backend.devices import to_host
from deeplayer.kernels.sequences.corpus import Corpus
from deeplayer.kernels.sequences.ragged import Ragged
from deeplayer.kernels.sparse_matrix import SparseMatrix
from deeplayer.losses.factories import WeightedTargets
from deeplayer_protocols import named_leaves

_ELEMENTS_AT_ONCE = 1 << 18


def _is_in_range(values: Any) -> Any:
    """A float32 model takes any larger number as an infinity."""
    return abs(values) <= np.finfo(np.float32).max if values.itemsize > 4 else np.isfinite(values)


def find_nonfinite_cells(names: Sequence[str], parts: Any) -> Iterator[tuple[int, str]]:
    """Each row of the named parts that holds NaN or an infinity, with a description of the cell."""
    unweighted = [part.targets if type(part) is WeightedTargets else part for part in parts]
    for path, leaf in itertools.chain(*map(named_leaves, unweighted, names)):
        if leaf.dtype.kind != "f":
            continue
        columns = leaf.columns.values if isinstance(leaf, SparseMatrix) else None
        leaf = leaf if columns is None else leaf.entries
        is_ragged = isinstance(leaf, Corpus | Ragged)
        values = leaf.values if is_ragged else leaf
        ends = np.cumsum(to_host(leaf.lengths)) if is_ragged else None
        chunk_size = max(1, _ELEMENTS_AT_ONCE // max(1, math.prod(values.shape[1:])))
        for start in range(0, values.shape[0], chunk_size):
            chunk = values[start : start + chunk_size]
            if _is_in_range(chunk).all():
                continue
            chunk = to_host(chunk)
            is_bad = ~_is_in_range(chunk).reshape(len(chunk), -1)
            for offset in np.flatnonzero(is_bad.any(1)).tolist():
                cell = tuple(map(int, np.unravel_index(is_bad[offset].argmax(), chunk.shape[1:])))
                value, row = chunk[offset, *cell], start + offset
                where = [f"column {cell[0]}" if len(cell) == 1 else f"index {cell}"][: len(cell)]
                if ends is not None:
                    token, row = row, int(np.searchsorted(ends, row, side="right"))
                    position = f"token {token - (ends[row - 1] if row else 0)}"
                    where.insert(0, position if columns is None else f"column {columns[token]}")
                yield row, ", ".join([f"{path} has {value} in row {row}", *where])
