"""How probable an RBM finds the data: exactly, by sampling, or one unit at a time."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, SupportsFloat

import numpy as np
from numpy.typing import ArrayLike

from deeplayer import kernels
from deeplayer.backend.arrays import Array
from deeplayer.backend.devices import array_module, move_to_same_device
from deeplayer.kernels.boltzmann.units import units_of
from deeplayer.kernels.nonlinearities import softplus
from deeplayer.rbm.checks import as_rows, require_rbm, require_states
from deeplayer.rbm.machine import RBM
from deeplayer_protocols import LayerError

MOST_ENUMERATED = 25
_ELEMENTS_AT_ONCE = 1 << 20


def log_partition(rbm: RBM) -> float:
    """The exact log Z, in float64, by a sum over every state of the smaller binary layer.

    That layer may have 25 units. The time doubles with each.

    >>> import deeplayer as dl, numpy as np
    >>> uniform = dl.RBM(100, 3, initializer=dl.Constant(0))
    >>> round(dl.log_partition(uniform) / float(np.log(2)), 9)
    103.0
    """
    require_rbm(rbm)
    weight, other_bias, bias = (array.astype(np.float64) for array in rbm.arrays())
    if rbm.visible_units == "binary" and rbm.visible < rbm.hidden:
        weight, bias, other_bias = weight.T, other_bias, bias
    size = len(bias)
    if size > MOST_ENUMERATED:
        raise LayerError(
            f"the exact partition function of {rbm!r} is a sum of 2^{size} terms, and the limit is "
            f"2^{MOST_ENUMERATED}; use dl.estimate_log_partition"
        )
    # The states of the low units are shared by all blocks, and so is their product.
    low = min(size, max(_ELEMENTS_AT_ONCE // len(other_bias), 1).bit_length() - 1)
    states = move_to_same_device(_unpack_bits(np.arange(2**low), low), weight)
    inputs, own = kernels.matmul(states, weight[:low]), states @ bias[:low]
    log_sum, total = units_of(rbm.visible_units).log_sum, -np.inf
    for block in range(2 ** (size - low)):
        high = move_to_same_device(_unpack_bits(np.array(block), size - low), weight)
        shifted = kernels.elementwise(np.add, inputs, high @ weight[low:])
        terms = kernels.reduce(np.add, log_sum, shifted, other_bias, axis=1) + own
        total = float(np.logaddexp(total, log_sum_exp(terms) + float(high @ bias[low:])))
    return total


def log_likelihood(rbm: RBM, x: ArrayLike, log_z: SupportsFloat | None = None) -> Array:
    """log p(v) = −F(v) − log Z for each row, in nats. For Gaussian units p is a density.

    `log_z` is the exact one unless it is given, as from `estimate_log_partition`.

    >>> import deeplayer as dl, numpy as np
    >>> round(float(np.exp(dl.log_likelihood(dl.RBM(1, 3), [[0], [1]])).sum()), 5)
    1.0
    """
    rows = as_rows(rbm, x)
    require_states(rbm, rows)
    normaliser = log_partition(rbm) if log_z is None else float(log_z)
    return -_by_blocks(rbm.free_energy, rows, rbm.weight.value) - normaliser


def pseudo_likelihood(rbm: RBM, x: ArrayLike) -> Array:
    """Σᵢ log p(vᵢ | all the other visible units), for each row. It needs no partition function.

    Every unit is counted, so it is exact, and costs visible × hidden logarithms a row.

    >>> import deeplayer as dl, numpy as np
    >>> uniform = dl.RBM(2, 3, initializer=dl.Constant(0))
    >>> np.exp(dl.pseudo_likelihood(uniform, [[0, 1]])).round(5)
    array([0.25])
    """
    rows = as_rows(rbm, x)
    if rbm.visible_units != "binary":
        raise LayerError("the pseudo-likelihood needs binary visible units; use log_likelihood")
    require_states(rbm, rows)
    return unchecked_pseudo_likelihood(rows, *rbm.arrays())


def unchecked_pseudo_likelihood(rows: Array, weight: Array, *biases: Array) -> Array:
    """The same formula for any values, where to flip v is to take 1 − v."""
    return _by_blocks(lambda block: _pseudo_likelihood(block, weight, *biases), rows, weight)


def log_sum_exp(terms: Array) -> float:
    largest = terms.max()
    return float(largest + np.log(np.exp(terms - largest).sum()))


@kernels.kernel
def _pseudo_likelihood(rows: Array, weight: Array, visible_bias: Array, hidden_bias: Array) -> Any:
    totals = kernels.linear(rows, weight, hidden_bias)[:, :, None]
    flips = kernels.elementwise(_flip, rows, dtype=weight.dtype)
    before = kernels.elementwise(softplus, totals)
    gains = kernels.reduce(
        np.add, _compute_flip_gain, weight, totals, before, flips[:, None], axis=1
    )
    return kernels.reduce(np.add, _log_conditional, gains, flips, visible_bias, axis=1)


def _flip(v: Any) -> Any:
    return 1.0 - 2.0 * v


def _compute_flip_gain(weight: Any, total: Any, before: Any, flip: Any) -> Any:
    return softplus(total + flip * weight) - before


def _log_conditional(gain: Any, flip: Any, bias: Any) -> Any:
    return -softplus(gain + flip * bias)


def _unpack_bits(numbers: Array, count: int) -> Array:
    return ((numbers[..., None] >> np.arange(count)) & 1).astype(np.float64)


def _by_blocks(function: Callable[[Array], Array], rows: Array, weight: Array) -> Array:
    result: Array = array_module(weight).empty(len(rows))
    size = max(_ELEMENTS_AT_ONCE // sum(weight.shape), 1)
    for start in range(0, len(rows), size):
        result[start : start + size] = function(rows[start : start + size])
    return result
