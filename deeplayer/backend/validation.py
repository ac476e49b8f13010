"""Checks of settings and shapes, which kernels, layers and optimizers share."""

from __future__ import annotations

import math
import operator
from numbers import Real
from typing import Any

from numpy.lib.array_utils import normalize_axis_tuple

from deeplayer.backend.arrays import Array, Shape
from deeplayer.backend.errors import BMLSError

type Axes = int | tuple[int, ...] | None


def whole_number(value: Any, name: str, least: int) -> int:
    """`value` as a Python integer, which cannot overflow."""
    try:
        number = operator.index(value)
    except TypeError:
        raise BMLSError(f"{name} must be a whole number, got {value!r}") from None
    if number < least:
        raise BMLSError(f"{name} must be at least {least}, got {number}")
    return number


def checked(name: str, value: float, below: float = math.inf, positive: bool = False) -> float:
    """`value` as a float, if it is at least 0, or above it if `positive`, and under `below`."""
    if not hasattr(value, "__float__"):
        raise BMLSError(f"{name} must be a number, got {value!r}")
    if not (0 <= value < below) or (positive and value == 0):
        limit = "finite" if below == math.inf else f"under {below:g}"
        raise BMLSError(
            f"{name} must be {'above' if positive else 'at least'} 0 and {limit}, got {value}"
        )
    return float(value)


def checked_rate(rate: Any, name: str = "the rate") -> float:
    if not isinstance(rate, Real) or not 0 <= float(rate) <= 1:
        raise BMLSError(f"{name} lies between 0 and 1, got {rate!r}")
    return float(rate)


def require_shape(array: Array, shape: Shape, name: str) -> None:
    if array.shape != shape:
        raise BMLSError(f"{name} must have shape {shape}, got {array.shape}")


def axes_of(axis: Axes, shape: Shape) -> tuple[int, ...]:
    try:
        return normalize_axis_tuple(range(len(shape)) if axis is None else axis, len(shape))
    except (ValueError, TypeError):
        raise BMLSError(f"{axis!r} does not name distinct axes of shape {shape}") from None
