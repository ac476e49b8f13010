"""The root-mean-square normalisation layer."""

from __future__ import annotations

import numpy as np

from deeplayer.backend.parameter import Parameter
from deeplayer.backend.validation import checked, whole_number
from deeplayer.layers.preserving import PreservingDerived
from deeplayer_protocols import Array, ShapeError


class RMSNorm(PreservingDerived):
    """x / √(mean(x²) + ε) · weight over the last axis (Zhang and Sennrich, 2019).

    That axis has `size` elements. A tuple of sizes stands for that many last axes.

    >>> import deeplayer as dl
    >>> dl.RMSNorm(2)([[1.0, 7.0]]).round(3)
    array([[0.2, 1.4]], dtype=float32)
    """

    def __init__(self, size: int | tuple[int, ...], eps: float = 1e-6, affine: bool = True) -> None:
        self.size, self.eps, self.affine = size, checked("eps", eps, positive=True), bool(affine)
        self._shape = tuple(whole_number(n, "size", 1) for n in np.atleast_1d(size).tolist())
        self.weight = Parameter(np.ones(self._shape)) if affine else None

    def forward(self, x: Array, /) -> Array:
        axes = tuple(range(-len(self._shape), 0))
        if x.shape[axes[0] :] != self._shape:
            raise ShapeError(f"the input's shape must end in {self._shape}, got {x.shape}")
        x = x * 1.0  # The squares of integers could overflow.
        y: Array = x * (1 / np.sqrt((x * x).mean(axes, keepdims=True) + self.eps))
        return y if self.weight is None else y * self.weight.value
