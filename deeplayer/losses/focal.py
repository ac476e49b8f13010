"""The focal loss."""

from __future__ import annotations

from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from deeplayer.backend.validation import checked, checked_rate
from deeplayer.compiler.ir.inputs import as_array, optional_array
from deeplayer.kernels.focal import binary_focal_loss, softmax_focal_loss
from deeplayer.kernels.formulas import number
from deeplayer.losses.classification import Classification, as_target
from deeplayer.losses.cross_entropy import CrossEntropy
from deeplayer.losses.elementwise import BinaryCrossEntropy
from deeplayer_protocols import Array, LayerError, Loss


class FocalLoss(Loss[Array], replayable=True):
    """The mean of −(1 − p)^gamma · log p, where p is the target's probability (Lin et al., 2017).

    A `target` in the logits' shape holds yes-or-no labels, as in `BinaryCrossEntropy`; `alpha` then
    weighs the positives, and 1 − alpha the negatives. Otherwise it holds class numbers, and
    `class_weights`, `ignore` and `axis` are as in `CrossEntropy`.

    >>> import deeplayer as dl
    >>> round(dl.FocalLoss([1])([[0.0, 0.0]]), 4)
    0.1733
    """

    def __init__(
        self,
        target: ArrayLike,
        gamma: float = 2.0,
        *,
        alpha: float | None = None,
        class_weights: ArrayLike | None = None,
        sample_weights: ArrayLike | None = None,
        ignore: int | None = None,
        axis: int | None = None,
    ) -> None:
        self.target, self.gamma = as_target(target, "the target"), checked("gamma", gamma)
        self.alpha = None if alpha is None else checked_rate(alpha, "alpha")
        self.class_weights = optional_array(class_weights, "the class weights")
        self.sample_weights = optional_array(sample_weights, "the sample weights")
        self.ignore, self.axis = ignore, axis

    def inspectable_apply(self, logits: Array, /) -> tuple[float, Array]:
        logits = as_array(logits, "the logits")
        plain, shared = self._make_plain_loss(logits), (logits, self.target, self.gamma)
        if isinstance(plain, CrossEntropy):
            plain.require_classes(logits)
            options: tuple[Any, Any, Any, Any] = (
                self.class_weights,
                self.sample_weights,
                self.ignore,
                self.axis,
            )
            loss, derivative = softmax_focal_loss(logits, self.target, self.gamma, *options)
        else:
            loss, derivative = binary_focal_loss(*shared, self.alpha, self.sample_weights)
        return number(loss), derivative

    def _make_plain_loss(self, logits: Array) -> CrossEntropy | BinaryCrossEntropy:
        """The cross-entropy that this loss equals at gamma = 0."""
        is_binary = np.shape(logits) == self.target.shape
        options = {"class_weights": self.class_weights, "ignore": self.ignore, "axis": self.axis}
        unused = options if is_binary else {"alpha": self.alpha}
        if given := [name for name, value in unused.items() if value is not None]:
            kind = "yes-or-no labels; use alpha" if is_binary else "classes; use class_weights"
            raise LayerError(
                f"{given[0]} does not apply: with logits of shape {np.shape(logits)}, a target of "
                f"shape {self.target.shape} holds {kind}"
            )
        if is_binary:
            return BinaryCrossEntropy(self.target, sample_weights=self.sample_weights)
        return CrossEntropy(self.target, sample_weights=self.sample_weights, **options)  # type: ignore[arg-type]

    def compute_mass(self, logits: Array, /) -> Any:
        return self._make_plain_loss(logits).compute_mass(logits)

    def classify(self, logits: Array, /) -> Classification:
        return self._make_plain_loss(logits).classify(logits)

    def correct(self, logits: Array, /) -> tuple[float, float]:
        return self.classify(logits).count_correct()
