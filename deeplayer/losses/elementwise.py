"""Losses that compare a prediction with a target of the same shape, element by element."""

from __future__ import annotations

from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from deeplayer import kernels
from deeplayer.backend.devices import to_host
from deeplayer.backend.validation import checked
from deeplayer.compiler.ir.expressions import Formula
from deeplayer.compiler.ir.inputs import as_array, optional_array
from deeplayer.kernels import losses
from deeplayer.kernels.formulas import number
from deeplayer.losses.classification import Classification, as_target
from deeplayer_protocols import Array, Loss


class _MeanError(Loss[Array]):
    """The mean over all elements, weighted by any sample weights along the first axes."""

    def __init__(self, target: ArrayLike, *, sample_weights: ArrayLike | None = None) -> None:
        self.target = as_target(target, "the target")
        self.sample_weights = optional_array(sample_weights, "the sample weights")

    def compute_mass(self, x: Array, /) -> Any:
        """The divisor of the mean, or `None` if that is the row count."""
        target = self.target
        if self.sample_weights is not None:
            return losses.sum_weights(self.sample_weights, target.size)
        return None if target.shape[:1] == (target.size,) else float(target.size)

    def _mean(self, error: Formula, x: Array, *constants: Any) -> tuple[float, Array]:
        loss, derivative = kernels.mean_loss(error, x, self.target, self.sample_weights, *constants)
        return number(loss), derivative


class MSE(_MeanError, replayable=True):
    """The mean of (x − target)² over all elements.

    >>> import deeplayer as dl
    >>> dl.MSE([1.0, 3.0])([1.0, 5.0])
    2.0
    """

    def inspectable_apply(self, x: Array, /) -> tuple[float, Array]:
        return self._mean(losses.squared_error, x)


class L1(_MeanError, replayable=True):
    """The mean of |x − target| over all elements.

    >>> import deeplayer as dl
    >>> dl.L1([1.0, 3.0])([1.0, 5.0])
    1.0
    """

    def inspectable_apply(self, x: Array, /) -> tuple[float, Array]:
        return self._mean(losses.absolute_error, x)


class Huber(_MeanError, replayable=True):
    """The mean of a loss that is quadratic near the target, and linear beyond.

    With d = x − target, it is d² / 2 within ±delta, and otherwise delta (|d| − delta / 2).

    >>> import deeplayer as dl
    >>> dl.Huber([1.0, 3.0])([1.0, 5.0])
    0.75
    """

    def __init__(
        self, target: ArrayLike, delta: float = 1.0, *, sample_weights: ArrayLike | None = None
    ) -> None:
        super().__init__(target, sample_weights=sample_weights)
        self.delta = checked("delta", delta, positive=True)

    def inspectable_apply(self, x: Array, /) -> tuple[float, Array]:
        return self._mean(losses.huber_error, x, self.delta)


class BinaryCrossEntropy(_MeanError, replayable=True):
    """The mean of −w t log σ(x) − (1 − t) log(1 − σ(x)), on logits x and targets t from 0 to 1.

    w is `positive_weight`: a number, or one for each class along the last axis. `smoothing` moves
    the targets toward ½.

    >>> import deeplayer as dl
    >>> round(dl.BinaryCrossEntropy([1, 0])([0.0, 0.0]), 4)
    0.6931
    """

    def __init__(
        self,
        target: ArrayLike,
        *,
        positive_weight: ArrayLike = 1.0,
        sample_weights: ArrayLike | None = None,
        smoothing: float = 0.0,
    ) -> None:
        super().__init__(target, sample_weights=sample_weights)
        self.positive_weight = as_array(positive_weight, "the positive weight")
        self.smoothing = checked("smoothing", smoothing, 1)

    def inspectable_apply(self, logits: Array, /) -> tuple[float, Array]:
        return self._mean(losses.binary_error, logits, self.positive_weight, self.smoothing)

    def classify(self, logits: Array, /) -> Classification:
        """One yes-or-no decision for each logit."""
        labels = np.asarray(to_host(self.target) > 0.5, np.int64)
        host_logits, weights = to_host((as_array(logits), self.sample_weights))
        return Classification(labels, host_logits, weights, exclusive=False)

    def correct(self, logits: Array, /) -> tuple[float, float]:
        """How many logits lie on their target's side of zero, and how many there are, by sample
        weight."""
        return self.classify(logits).count_correct()
