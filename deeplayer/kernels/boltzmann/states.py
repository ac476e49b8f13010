"""The steps of a restricted Boltzmann machine, after Lopes, Ribeiro and Gonçalves (2012).

`weight` is (hidden, visible), and each example is a row. A step is one product, with the formula
that follows it applied to each block while that is in the cache.
"""

from __future__ import annotations

from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from deeplayer.backend.arrays import Array
from deeplayer.backend.errors import BMLSError
from deeplayer.backend.validation import require_shape
from deeplayer.compiler.dispatch import kernel
from deeplayer.kernels.boltzmann.units import BINARY, UnitKind, Units, units_of
from deeplayer.kernels.formulas import arrays_of, convert, elementwise, floats, positions
from deeplayer.kernels.indexing import concatenate
from deeplayer.kernels.nonlinearities import softplus
from deeplayer.kernels.products import linear, linear_wrt_weight, linear_wrt_x
from deeplayer.kernels.random import next_key
from deeplayer.kernels.reductions import reduce


def draw(units: Units, total: Array) -> tuple[Array, Array]:
    """Inside a kernel: the means of units with the given total inputs, and a sample."""
    key = next_key(total.shape[-1] * (1 if units is BINARY else 2))  # A normal takes two uniforms.
    result: tuple[Array, Array] = elementwise(units.draw, total, key, positions(total.shape))
    return result


@kernel
def hidden_states(visible: ArrayLike, weight: ArrayLike, bias: ArrayLike) -> tuple[Array, Array]:
    """p = σ(visible · weightᵀ + bias), and states that are 1 with probability p.

    >>> from deeplayer import kernels
    >>> kernels.hidden_states([[1.0]], [[-900.0], [900.0]], [0.0, 0.0])[1]
    array([[0., 1.]])
    """
    return draw(BINARY, linear(visible, weight, bias))


@kernel
def visible_totals(hidden: ArrayLike, weight: ArrayLike, bias: ArrayLike) -> Array:
    """hidden · weight + bias."""
    hidden, weight = arrays_of([hidden, weight])
    if weight.ndim == 2 and hidden.shape[1:] != weight.shape[:1]:
        raise BMLSError(
            f"the hidden states must have shape (batch, {len(weight)}), got {hidden.shape}"
        )
    inputs = linear_wrt_x(hidden, weight)
    bias = convert(bias, inputs.dtype)
    require_shape(bias, inputs.shape[1:], "the bias")
    totals: Array = elementwise(np.add, inputs, bias)
    return totals


@kernel
def visible_states(
    hidden: ArrayLike, weight: ArrayLike, bias: ArrayLike, units: UnitKind = "binary"
) -> tuple[Array, Array]:
    """The visible units' means and a sample. With t = hidden · weight + bias, a binary unit is 1
    with probability σ(t), and a Gaussian unit is normal around t, with variance 1.

    >>> from deeplayer import kernels
    >>> kernels.visible_states([[1.0]], [[2.0, 3.0]], [0.0, 1.0], "gaussian")[0]
    array([[2., 4.]])
    """
    return draw(units_of(units), visible_totals(hidden, weight, bias))


@kernel
def weight_correction(
    visible: ArrayLike,
    hidden: ArrayLike,
    model_visible: ArrayLike,
    model_hidden: ArrayLike,
    counts: tuple[int, int] | None = None,
) -> Array:
    """⟨h vᵀ⟩ of the model minus ⟨h vᵀ⟩ of the data, as one product over all their rows.

    The data's sum and the model's are divided by `counts`, by default their numbers of rows.

    >>> from deeplayer import kernels
    >>> kernels.weight_correction([[1.0, 0.0]], [[0.5]], [[1.0, 1.0]], [[0.25]])
    array([[-0.25,  0.25]])
    """
    v0, h0, v1, h1 = floats(visible, hidden, model_visible, model_hidden)
    if any(v.ndim != 2 or h.ndim != 2 or len(v) != len(h) for v, h in ((v0, h0), (v1, h1))):
        raise BMLSError(
            "visible and hidden states must be matrices that pair up row by row, got shapes "
            f"{v0.shape} with {h0.shape}, and {v1.shape} with {h1.shape}"
        )
    data, model = (max(count, 1) for count in counts or (len(v0), len(v1)))
    signed = [elementwise(np.multiply, h0, -1 / data), elementwise(np.multiply, h1, 1 / model)]
    return linear_wrt_weight(concatenate(signed), concatenate([v0, v1]))


@kernel
def free_energy(
    visible: ArrayLike,
    weight: ArrayLike,
    visible_bias: ArrayLike,
    hidden_bias: ArrayLike,
    units: UnitKind = "binary",
) -> Array:
    """−log Σₕ exp(−E(v, h)), for each row.

    >>> from deeplayer import kernels
    >>> kernels.free_energy([[1.0]], [[200.0]], [0.0], [0.0])
    array([-200.])
    """
    totals = linear(visible, weight, hidden_bias)
    own = _own_energy(units, visible, visible_bias, totals.dtype)
    result: Array = elementwise(np.subtract, own, reduce(np.add, softplus, totals, axis=1))
    return result


@kernel
def energy(
    visible: ArrayLike,
    hidden: ArrayLike,
    weight: ArrayLike,
    visible_bias: ArrayLike,
    hidden_bias: ArrayLike,
    units: UnitKind = "binary",
) -> Array:
    """E(v, h) = −a·v − b·h − h·W v, for each row. Gaussian units have ½ |v − a|² for −a·v."""
    totals = linear(visible, weight, hidden_bias)
    hidden = convert(hidden, totals.dtype)
    require_shape(hidden, totals.shape, "the hidden states")
    own = _own_energy(units, visible, visible_bias, totals.dtype)
    result: Array = elementwise(
        np.subtract, own, reduce(np.add, np.multiply, totals, hidden, axis=1)
    )
    return result


def _own_energy(units: UnitKind, visible: Any, bias: Any, dtype: np.dtype[Any]) -> Any:
    visible, bias = convert(visible, dtype), convert(bias, dtype)
    require_shape(bias, visible.shape[1:], "the visible bias")
    return reduce(np.add, units_of(units).energy, visible, bias, axis=1)
