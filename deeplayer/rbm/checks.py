"""Which values an RBM's visible units can take."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from deeplayer import kernels
from deeplayer.backend.arrays import Array
from deeplayer.compiler.ir.inputs import as_array
from deeplayer.kernels.reductions import require
from deeplayer.rbm.machine import RBM
from deeplayer_protocols import LayerError, ShapeError
from deeplayer_protocols.errors import brief, locate

# Data that was scaled into [0, 1], as by MinMaxScaler, often ends a rounding error outside it.
_ROUNDING = 1e-4


def require_rbm(value: object) -> None:
    if not isinstance(value, RBM):
        raise LayerError(f"this is a property of one RBM, such as dbn[0], not of {brief(value)}")


def as_rows(rbm: RBM, visible: Any) -> Array:
    require_rbm(rbm)
    rows = as_array(visible)
    if rows.ndim != 2 or rows.shape[1] != rbm.visible:
        message = f"the input must have shape (batch, {rbm.visible}), got {rows.shape}"
        if rows.ndim > 2:
            message += "; give each example one row, with x.reshape(len(x), -1)"
        raise locate(ShapeError(message), rbm)
    return rows


def require_trainable(rbm: RBM, visible: Array) -> None:
    """Binary units take states or probabilities, and Gaussian units anything finite."""
    rule = "probability" if rbm.visible_units == "binary" else "finite"
    _require(visible, rule, rbm.weight.shape)


def require_states(rbm: RBM, visible: Array) -> None:
    """Only a state has a probability."""
    _require(visible, "state" if rbm.visible_units == "binary" else "finite", rbm.weight.shape)


@kernels.kernel
def _require(visible: Array, rule: str, shape: tuple[int, ...]) -> None:
    condition, advice = _RULES[rule]

    # A replayed step raises this from no layer's method, so it names the RBM itself.
    def error(value: float) -> LayerError:
        cause = advice if math.isfinite(value) else _NOT_FINITE
        return LayerError(f"RBM{shape[::-1]}: {cause.format(value)}")

    require(condition, visible, error=error)


def is_probability(x: Any) -> Any:
    return (x >= -_ROUNDING) & (x <= 1 + _ROUNDING)


def _is_state(x: Any) -> Any:
    return (x == 0) | (x == 1)


_NOT_FINITE = "the data holds {}; fill such values in, or drop their rows"
_RULES: dict[str, tuple[Any, str]] = {
    "finite": (np.isfinite, _NOT_FINITE),
    "probability": (
        is_probability,
        "binary visible units take values in [0, 1], got {:g}; scale the data into that range "
        "(divide 8-bit pixels by 255), or standardise it and use visible_units='gaussian'",
    ),
    "state": (
        _is_state,
        "the likelihood of binary units is that of states, 0 or 1, got {:g}; binarise the data "
        "first, as with x > 0.5 or dl.generator().random(x.shape) < x",
    ),
}
