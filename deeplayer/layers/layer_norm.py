"""The layer normalisation layer."""

from __future__ import annotations

import numpy as np

from deeplayer import kernels
from deeplayer.backend.parameter import Parameter
from deeplayer.backend.validation import checked, whole_number
from deeplayer.layers.weights import Weights, move_parameters, value_of
from deeplayer_protocols import Array, Preserving, ShapeError


class LayerNorm(Preserving[Weights, None], replayable=True):
    """(x − mean) / √(variance + ε) · weight + bias over the last axis, which has `size` elements.

    A tuple of sizes stands for that many last axes. Training changes nothing.

    >>> import deeplayer as dl
    >>> dl.LayerNorm(2)([[10.0, 30.0]]).round(3)
    array([[-1.,  1.]], dtype=float32)
    """

    def __init__(self, size: int | tuple[int, ...], eps: float = 1e-5, affine: bool = True) -> None:
        self.size, self.eps, self.affine = size, checked("eps", eps, positive=True), bool(affine)
        self._shape = tuple(whole_number(n, "size", 1) for n in np.atleast_1d(size).tolist())
        self.weight = Parameter(np.ones(self._shape)) if affine else None
        self.bias = Parameter(np.zeros(self._shape)) if affine else None

    def inspectable_apply(self, x: Array, /) -> tuple[Array, None]:
        axes, weight, bias = len(self._shape), value_of(self.weight), value_of(self.bias)
        if np.shape(x)[-axes:] != self._shape:
            raise ShapeError(f"the input's shape must end in {self._shape}, got {np.shape(x)}")
        return kernels.layer_norm(x, weight, bias, self.eps, axes), None

    def adjustment(self, x: Array, aux: None, gradient: Array, /) -> tuple[Weights, Array]:
        backprop, weight, bias = kernels.layer_norm_gradients(
            gradient, x, value_of(self.weight), self.eps, len(self._shape)
        )
        return {"weight": weight, "bias": bias} if self.affine else {}, backprop

    def move(self, adjustment: Weights, /) -> None:
        move_parameters(self, adjustment)
