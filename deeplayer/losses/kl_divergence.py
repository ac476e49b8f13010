"""The Kullback-Leibler divergence from a target distribution."""

from __future__ import annotations

from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from deeplayer import kernels
from deeplayer.compiler.ir.inputs import as_array
from deeplayer.kernels.cross_entropies import class_axis, cross_entropy_mass
from deeplayer.kernels.formulas import convert, floats, number
from deeplayer.kernels.losses import per_sample, ratio
from deeplayer.losses.cross_entropy import CrossEntropy
from deeplayer_protocols import Array, ShapeError


class KLDivergence(CrossEntropy, replayable=True):
    """The mean over rows of Σ t (log t − log softmax(logits)), for probabilities t.

    Log-probabilities are logits too. On a matrix it is PyTorch's `KLDivLoss("batchmean")` after
    `log_softmax`. With more than two axes, `axis` says where the classes lie.

    >>> import deeplayer as dl
    >>> round(dl.KLDivergence([[0.25, 0.75]])([[0.0, 0.0]]), 4)
    0.1308
    """

    def __init__(
        self, target: ArrayLike, *, sample_weights: ArrayLike | None = None, axis: int | None = None
    ) -> None:
        super().__init__(target, sample_weights=sample_weights, axis=axis)

    def inspectable_apply(self, logits: Array, /) -> tuple[float, Array]:
        logits = as_array(logits, "the logits")
        if logits.shape != self.labels.shape:
            raise ShapeError(
                f"the logits have shape {logits.shape}, but the target probabilities have "
                f"{self.labels.shape}; for class numbers use CrossEntropy"
            )
        self.require_classes(logits)
        loss, derivative = _compute_divergence(logits, self.labels, self.sample_weights, self.axis)
        return number(loss), derivative


@kernels.kernel
def _compute_divergence(
    logits: ArrayLike, target: ArrayLike, weights: ArrayLike | None, axis: int | None
) -> tuple[Array, Array]:
    """The cross-entropy less the target's entropy, which leaves the gradient as it is."""
    [x] = floats(logits)
    target = convert(target, x.dtype)
    loss, gradient = kernels.cross_entropy_with_gradient(x, target, None, weights, axis=axis)
    mass = cross_entropy_mass(x, target, None, weights, None, axis)
    rows = np.moveaxis(target, class_axis(x, target, axis), -1)
    by_row = 1.0 if weights is None else per_sample(weights, rows.shape[:-1], x.dtype)[..., None]
    entropy = kernels.reduce(np.add, _weigh_entropy, rows, by_row, dtype=x.dtype)
    return kernels.elementwise(_subtract_mean, loss, entropy, mass, dtype=x.dtype), gradient


def _weigh_entropy(probability: Any, weight: Any) -> Any:
    return np.where(
        (probability == 0) | (weight == 0), 0, -weight * probability * np.log(probability)
    )


def _subtract_mean(loss: Any, total: Any, mass: Any) -> Any:
    return loss - ratio(total, mass)
