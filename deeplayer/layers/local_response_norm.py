"""The local response normalisation layer."""

from __future__ import annotations

from deeplayer import kernels
from deeplayer.kernels.norms.local_response import parse_settings
from deeplayer_protocols import Array, PreservingFunction


class LocalResponseNorm(PreservingFunction[None], replayable=True):
    """x / (k + α · m)^β, where m is the mean of x² over `size` neighbouring channels.

    It takes (batch, channels, ...).

    >>> import deeplayer as dl
    >>> dl.LocalResponseNorm(1, alpha=1, beta=1)([[1.0, 3.0]])
    array([[0.5, 0.3]])
    """

    def __init__(self, size: int, alpha: float = 1e-4, beta: float = 0.75, k: float = 1.0) -> None:
        self.size, self.alpha, self.beta, self.k = parse_settings(size, alpha, beta, k)

    def inspectable_apply(self, x: Array, /) -> tuple[Array, None]:
        return kernels.local_response_norm(x, self.size, self.alpha, self.beta, self.k), None

    def backprop(self, x: Array, aux: None, gradient: Array, /) -> Array:
        settings = self.size, self.alpha, self.beta, self.k
        return kernels.local_response_norm_wrt_x(gradient, x, *settings)
