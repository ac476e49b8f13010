"""What training reads from a loss: its value, the divisor of its mean, and its named terms."""

from __future__ import annotations

import functools
import math
from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np

from deeplayer import kernels
from deeplayer.backend.errors import DivergenceError
from deeplayer.compiler.ir.recording import is_tracing
from deeplayer.kernels.losses import sum_weights
from deeplayer.kernels.reductions import require
from deeplayer_protocols import Layer, calls, flatten
from deeplayer_protocols.errors import locate


class LossReport(NamedTuple):
    """A batch's mean loss `value`, with its `mass`: the total weight that the mean divides by.

    `terms` maps each named term to its own (value, mass). The terms add up to `value`. A loss with
    no terms whose mass is the row count is reported as a plain scalar instead.
    """

    value: Any
    mass: Any
    terms: dict[str, tuple[Any, Any]]

    def __float__(self) -> float:
        return float(self.value)


def as_report(result: Any, row_count: int) -> LossReport:
    """A `LossReport` from either form of `evaluate_loss`'s first result."""
    return result if type(result) is LossReport else LossReport(result, float(row_count), {})


def evaluate_loss(loss: Any, prediction: Any) -> tuple[Any, Any]:
    """The loss's `LossReport` or plain value, and its derivative. It can be traced."""
    if not hasattr(loss, "compute_terms"):
        value, derivative = calls.inspectable_apply(loss, "", prediction)
    else:
        try:
            value, derivative = loss.compute_terms(prediction)
        except ValueError as error:
            raise locate(error, loss)  # noqa: B904 (it keeps the cause)
    if type(value) is LossReport:
        return value, derivative
    mass = compute_mass(loss, prediction)
    if not isinstance(value, dict):
        return value if mass is None else LossReport(value, mass, {}), derivative
    mass = float(count_rows(prediction)) if mass is None else mass
    terms = {name: (term, mass) for name, term in value.items()}
    return LossReport(add_scalars(value.values()), mass, terms), derivative


def compute_mass(loss: Layer, prediction: Any) -> Any:
    """The divisor of the loss's mean, or `None` if that is always the row count."""
    if hasattr(loss, "mass"):
        return loss.mass
    if hasattr(loss, "compute_mass"):
        return loss.compute_mass(prediction)
    weights = getattr(loss, "sample_weights", None)
    return None if weights is None else sum_weights(weights, count_rows(prediction))


def count_rows(prediction: Any) -> int:
    """The length of the first array in `prediction`, or 1 if it has none."""
    if type(prediction) is np.ndarray and prediction.ndim:
        return len(prediction)
    shapes = (getattr(leaf, "shape", ()) for leaf in flatten(prediction)[0])
    return next((shape[0] for shape in shapes if shape), 1)


def add_scalars(scalars: Iterable[Any]) -> Any:
    """The sum of plain or traced scalars."""
    add = functools.partial(kernels.elementwise, np.add, dtype=np.float64)
    return functools.reduce(add, scalars) if is_tracing() else sum(map(float, scalars))


def require_finite_loss(result: Any) -> None:
    """Raise `DivergenceError` unless a loss, in either form of report, is finite."""

    def make_error(value: float) -> DivergenceError:
        return DivergenceError(f"the loss is {value}")

    value = result.value if type(result) is LossReport else result
    if is_tracing():
        require(np.isfinite, value, error=make_error)
    elif not math.isfinite(value):
        raise make_error(float(value))
