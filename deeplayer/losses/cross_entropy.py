"""The loss for classifiers."""

from __future__ import annotations

import math
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from deeplayer import kernels
from deeplayer.backend.devices import to_host
from deeplayer.compiler.ir.inputs import as_array, optional_array
from deeplayer.kernels.cross_entropies import class_axis, cross_entropy_mass
from deeplayer.kernels.formulas import number
from deeplayer.losses.classification import Classification, as_target, broadcast_weights
from deeplayer_protocols import Array, Loss, ShapeError


class CrossEntropy(Loss[Array], replayable=True):
    """The mean of −log softmax(logits)[label], as in PyTorch.

    `labels` are class numbers, one for each row of logits, or probabilities in the logits' shape.
    With more than two axes, the classes lie along `axis`; by default that is whichever of 1 and the
    last the labels lack. Labels equal to `ignore` count for nothing. `smoothing` mixes in the
    uniform target, over the classes whose logit is not −∞. With weights the mean is weighted.

    >>> import deeplayer as dl
    >>> round(dl.CrossEntropy([0, 1])([[0.0, 0.0], [0.0, 0.0]]), 4)
    0.6931
    """

    def __init__(
        self,
        labels: ArrayLike,
        *,
        class_weights: ArrayLike | None = None,
        sample_weights: ArrayLike | None = None,
        smoothing: float = 0.0,
        ignore: int | None = None,
        axis: int | None = None,
    ) -> None:
        self.labels = as_target(labels, "the labels")
        self.class_weights = optional_array(class_weights, "the class weights")
        self.sample_weights = optional_array(sample_weights, "the sample weights")
        self.smoothing, self.ignore, self.axis = smoothing, ignore, axis

    def inspectable_apply(self, logits: Array, /) -> tuple[float, Array]:
        logits = as_array(logits, "the logits")
        self.require_classes(logits)
        options = self.class_weights, self.sample_weights, self.smoothing, self.ignore, self.axis
        loss, derivative = kernels.cross_entropy_with_gradient(logits, self.labels, *options)
        return number(loss), derivative

    def require_classes(self, logits: Array, /) -> None:
        if 1 in logits.shape and logits.shape[class_axis(logits, self.labels, self.axis)] == 1:
            raise ShapeError(
                f"logits of shape {logits.shape} have one class, so the loss is always 0; use "
                "BinaryCrossEntropy for one logit, or give the model one output for each class"
            )

    def compute_mass(self, logits: Array, /) -> Any:
        """The divisor of the mean, or `None` if that is the row count."""
        weights = self.class_weights, self.sample_weights, self.ignore
        if weights[0] is not None or weights[1] is not None or self.ignore is not None:
            return cross_entropy_mass(logits, self.labels, *weights, self.axis)
        shape = np.shape(logits)
        if len(shape) == 2:
            return None
        return math.prod(shape) / shape[class_axis(as_array(logits), self.labels, self.axis)]

    def classify(self, logits: Array, /) -> Classification:
        """One row for each label that is not ignored."""
        logits, labels = to_host(as_array(logits)), to_host(self.labels)
        axis, is_soft = class_axis(logits, labels, self.axis), labels.shape == logits.shape
        labels = np.asarray(labels.argmax(axis) if is_soft else labels, np.int64)
        weights = self.sample_weights
        weights = None if weights is None else broadcast_weights(weights, labels.shape).ravel()
        if axis != 1 or logits.ndim != 2:
            logits = np.moveaxis(logits, axis, -1).reshape(-1, logits.shape[axis])
        labels = labels.ravel()
        if self.ignore is not None and not is_soft:
            is_counted = labels != self.ignore
            labels, logits = labels[is_counted], logits[is_counted]
            weights = None if weights is None else weights[is_counted]
        return Classification(labels, logits, weights, True)

    def correct(self, logits: Array, /) -> tuple[float, float]:
        """How many labels have the largest logit, and how many count, by sample weight."""
        return self.classify(logits).count_correct()
