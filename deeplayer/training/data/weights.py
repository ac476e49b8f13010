"""Sample weights. A row of weight 0 is left out, so that even its NaN counts for nothing."""

from __future__ import annotations

from typing import Any

import numpy as np

from deeplayer.backend.arrays import Array
from deeplayer.backend.devices import to_host
from deeplayer.kernels.sequences.corpus import Corpus
from deeplayer.losses.factories import WeightedTargets
from deeplayer_protocols import ShapeError, StructureError
from deeplayer_protocols.trees import outline


def find_weighted_rows(parts: tuple[Any, ...]) -> Array | None:
    """The indices of the rows whose weight is not 0, or `None` if those are all the rows."""
    if type(parts[-1]) is not WeightedTargets:
        return None
    weights = parts[-1].sample_weights
    if not hasattr(weights, "shape"):
        raise StructureError(f"sample_weights must be one array, got {outline(weights)}")
    if isinstance(weights, Corpus) or not weights.shape[0]:  # The loss checks tokens' weights.
        return None
    by_row = to_host(weights[:]).reshape(weights.shape[0], -1)
    is_invalid = ~((by_row >= 0) & (by_row < np.inf))
    if is_invalid.any():
        row = is_invalid.any(1).argmax()
        raise ShapeError(
            f"sample_weights has {by_row[is_invalid][0]} in row {row}; a weight is finite and not "
            "negative"
        )
    is_weighted = by_row.any(1)
    return None if is_weighted.all() else np.flatnonzero(is_weighted)
