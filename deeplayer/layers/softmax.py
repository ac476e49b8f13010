"""Layers that turn scores into probabilities."""

from __future__ import annotations

import operator

from deeplayer import kernels
from deeplayer_protocols import Array, PreservingFunction


class Softmax(PreservingFunction[Array], replayable=True):
    """yᵢ = exp(xᵢ) / Σⱼ exp(xⱼ) along `axis`. `CrossEntropy` takes the scores, not this.

    >>> import deeplayer as dl
    >>> dl.Softmax()([[3.0, 3.0]])
    array([[0.5, 0.5]])
    """

    def __init__(self, axis: int = -1) -> None:
        self.axis = operator.index(axis)

    def inspectable_apply(self, x: Array, /) -> tuple[Array, Array]:
        y = kernels.softmax(x, self.axis)
        return y, y

    def backprop(self, x: Array, y: Array, gradient: Array, /) -> Array:
        return kernels.softmax_wrt_x(gradient, x, self.axis, y=y)


class LogSoftmax(PreservingFunction[Array], replayable=True):
    """yᵢ = xᵢ − log Σⱼ exp(xⱼ) along `axis`.

    >>> import deeplayer as dl
    >>> dl.LogSoftmax()([[3.0, 3.0]]).round(3)
    array([[-0.693, -0.693]])
    """

    def __init__(self, axis: int = -1) -> None:
        self.axis = operator.index(axis)

    def inspectable_apply(self, x: Array, /) -> tuple[Array, Array]:
        y = kernels.log_softmax(x, self.axis)
        return y, y

    def backprop(self, x: Array, y: Array, gradient: Array, /) -> Array:
        return kernels.log_softmax_wrt_x(gradient, x, self.axis, y=y)
