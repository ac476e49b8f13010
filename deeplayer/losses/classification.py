"""A classifier's output beside its labels, in the form that accuracies and metrics read."""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np

from deeplayer.backend.arrays import Array
from deeplayer.backend.devices import to_host
from deeplayer.compiler.ir.inputs import as_array
from deeplayer_protocols import StructureError


class Classification(NamedTuple):
    """Host arrays with one row for each decision.

    If classes are `exclusive`, `logits` is (rows, classes) and `labels` holds class numbers.
    Otherwise both have one shape, and the labels are 0 or 1.
    """

    labels: Array
    logits: Array
    sample_weights: Array | None
    exclusive: bool

    def predict_labels(self) -> Array:
        return self.logits.argmax(-1) if self.exclusive else (self.logits > 0).astype(np.int64)

    def count_correct(self) -> tuple[float, float]:
        """How many decisions are right and how many there are, or the total weights of these."""
        is_nan = np.isnan(self.logits)
        is_right = self.predict_labels() == self.labels
        if np.count_nonzero(is_nan):
            is_right &= ~(is_nan.any(-1) if self.exclusive else is_nan)
        if self.sample_weights is None:
            return int(np.count_nonzero(is_right)), is_right.size
        weights = broadcast_weights(self.sample_weights, is_right.shape).astype(np.float64)
        return float(weights[is_right].sum()), float(weights.sum())


def broadcast_weights(sample_weights: Array, shape: tuple[int, ...]) -> Array:
    """Weights for the first axes of `shape`, repeated along the others, on the host."""
    weights = to_host(sample_weights)
    return np.broadcast_to(weights[..., *(None,) * (len(shape) - weights.ndim)], shape)


def as_target(target: Any, name: str) -> Array:
    """`as_array`, with the way out for a run that was given no `y`."""
    if target is None:
        raise StructureError(
            f"{name} cannot be None with this loss: pass y, or batches (x, y). To reconstruct the "
            "input pass x as y, and to drive a residual to zero pass zeros"
        )
    return as_array(target, name)
