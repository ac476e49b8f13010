"""Local response normalisation (Krizhevsky, Sutskever and Hinton, 2012), in PyTorch's form."""

from __future__ import annotations

import math
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from deeplayer.backend.arrays import Array
from deeplayer.backend.validation import checked, require_shape, whole_number
from deeplayer.compiler.dispatch import kernel
from deeplayer.kernels.formulas import convert, deliver, elementwise, floats
from deeplayer.kernels.images.pooling import avg_pool
from deeplayer.kernels.norms.batch import batch_axes


@kernel
def local_response_norm(
    x: ArrayLike,
    size: int,
    alpha: float = 1e-4,
    beta: float = 0.75,
    k: float = 1.0,
    *,
    out: Array | None = None,
) -> Array:
    """x / (k + α · m)^β, where m is the mean of x² over `size` neighbouring channels.

    Channel c's neighbours start at c − size // 2. Those past either end count as zeros.

    >>> from deeplayer import kernels
    >>> kernels.local_response_norm([[1.0, 1.0, 2.0]], 3, alpha=3, beta=1, k=2)
    array([[0.25      , 0.125     , 0.28571429]])
    """
    [x], (size, *constants) = floats(x), parse_settings(size, alpha, beta, k)
    energy = _average_neighbors(elementwise(np.square, x), size, size // 2)
    return deliver(elementwise(_normalize_response, x, energy, *constants), out)


@kernel
def local_response_norm_wrt_x(
    gradient: ArrayLike,
    x: ArrayLike,
    size: int,
    alpha: float = 1e-4,
    beta: float = 0.75,
    k: float = 1.0,
    *,
    out: Array | None = None,
) -> Array:
    """g / d^β − 2αβ · x · mean(g · x / d^(β + 1)), where d = k + α · m, and the mean is over the
    channels whose neighbour this one is."""
    [x], (size, *constants) = floats(x), parse_settings(size, alpha, beta, k)
    gradient = convert(gradient, x.dtype)
    require_shape(gradient, x.shape, "the gradient")
    energy = _average_neighbors(elementwise(np.square, x), size, size // 2)
    direct, indirect = elementwise(_compute_gradient_terms, x, gradient, energy, *constants)
    return deliver(
        elementwise(
            _combine_gradient_terms, direct, x, _average_neighbors(indirect, size, (size - 1) // 2)
        ),
        out,
    )


def parse_settings(size: int, alpha: float, beta: float, k: float) -> tuple[Any, ...]:
    size, k = whole_number(size, "size", 1), checked("k", k, positive=True)
    return size, checked("alpha", alpha), checked("beta", beta), k


def _average_neighbors(x: Array, size: int, before: int) -> Array:
    """Average pooling along the channels. Each pixel is a channel to the pool."""
    batch_axes(x.shape)
    if not x.size:
        return x
    columns = x.reshape(*x.shape[:2], math.prod(x.shape[2:]), 1).swapaxes(1, 2)
    pooled = avg_pool(columns, (size, 1), 1, (before, size - 1 - before))
    return pooled.swapaxes(1, 2).reshape(x.shape)


def _normalize_response(x: Any, energy: Any, alpha: Any, beta: Any, k: Any) -> Any:
    return x * np.exp(-beta * np.log(k + alpha * energy))


def _compute_gradient_terms(
    x: Any, gradient: Any, energy: Any, alpha: Any, beta: Any, k: Any
) -> tuple[Any, Any]:
    direct = _normalize_response(gradient, energy, alpha, beta, k)
    return direct, 2 * alpha * beta * x * direct / (k + alpha * energy)


def _combine_gradient_terms(direct: Any, x: Any, indirect: Any) -> Any:
    return direct - x * indirect
