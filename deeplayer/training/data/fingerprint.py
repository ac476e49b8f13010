"""An approximate comparison of data, between ranks and with a version 1 checkpoint.

A fingerprint reveals values of the data, so it is never written to a file.
"""

from __future__ import annotations

from typing import Any

import numpy as np

from deeplayer.backend.arrays import Array
from deeplayer.checkpoints.tensors import transfer
from deeplayer.kernels.sequences.ragged import Ragged
from deeplayer.kernels.sparse_matrix import SparseMatrix
from deeplayer.training.data.deferred import gather_rows
from deeplayer.training.data.examples import Items
from deeplayer.training.data.sources import Arrays
from deeplayer_protocols import flatten

_ROWS_COMPARED = 64
_TOLERANCE = 1e-4


def compute_data_fingerprint(source: Any) -> list[Array]:
    """For each array, Σᵢ vᵢ cos i over each of some evenly spaced rows v.

    Unlike a hash, it lets data through that another processor has rounded another way.
    """
    if not isinstance(source, Arrays) or not source.count:
        return []
    rows = np.arange(_ROWS_COMPARED) * (source.count - 1) // (_ROWS_COMPARED - 1)
    leaves = flatten(gather_rows(source.data, rows))[0]
    parts = ((x.columns, x.entries) if isinstance(x, SparseMatrix) else (x,) for x in leaves)
    return [
        _compute_weighted_sums(part)
        for group in parts
        for part in group
        if not isinstance(part, Items)
    ]


def _compute_weighted_sums(rows: Ragged | Array) -> Array:
    flat = [np.nan_to_num(transfer(row), posinf=0, neginf=0).ravel() for row in rows]
    weights = np.cos(np.arange(max(map(len, flat))))
    return np.array([(row * weights[: len(row)]).sum() for row in flat])


def is_same_fingerprint(first: list[Array], second: list[Array]) -> bool:
    """Whether two fingerprints may be of the same data."""
    return len(first) == len(second) and all(
        np.abs(a - b).max() <= _TOLERANCE * np.abs(a).max()
        for a, b in zip(first, second, strict=True)
    )
