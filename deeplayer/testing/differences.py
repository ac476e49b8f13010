"""Finite differences with error estimates."""

from __future__ import annotations

import math
from collections.abc import Callable
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from deeplayer.testing.coordinates import Coordinates

# The first suits most layers. Smaller steps pass between kinks; larger ones rise above rounding.
STEPS = (1e-6, 1e-7, 1e-5, 1e-8, 1e-4, 1e-9, 1e-3)
ROUNDING = 8 * float(np.finfo(np.float64).eps)


class Slope(NamedTuple):
    value: float
    error: float
    step: float


def slope(result_at: Callable[[float], Coordinates], gradient: Coordinates, step: float) -> Slope:
    """The central difference of ⟨gradient, result⟩, with its error from rounding alone."""
    ahead, behind = result_at(step), result_at(-step)
    rise, size = 0.0, 0.0
    for path, weights in gradient.items():
        if any(path not in side or side[path].shape != weights.shape for side in (ahead, behind)):
            return Slope(math.nan, math.nan, step)
        heard = weights != 0
        rise += float(np.sum(weights * (ahead[path] - behind[path]), where=heard))
        size += float(np.sum((weights * ahead[path]) ** 2, where=heard))
    return Slope(rise / (2 * step), ROUNDING * math.sqrt(size) / step, step)


def refute(claim: float, allowed: float, measure: Callable[[float], Slope]) -> Slope | None:
    """Return the slope that contradicts `claim`, or `None` if it may be right within `allowed`.

    One step that agrees is enough to accept it. To contradict it, two neighbouring steps must
    agree with each other far better than with the claim.
    """
    slopes = []
    for step in STEPS:
        found = measure(step)
        if abs(found.value - claim) <= allowed + (found.error if step == STEPS[0] else 0):
            return None
        if math.isfinite(found.value):
            slopes.append(found)
    neighbours = pairwise(sorted(slopes, key=lambda found: found.step))
    bounded = [
        coarse._replace(error=abs(fine.value - coarse.value) + fine.error)
        for fine, coarse in neighbours
    ]
    best = min(bounded, key=lambda found: found.error, default=Slope(math.nan, math.nan, STEPS[0]))
    return None if abs(best.value - claim) <= allowed + 10 * best.error else best
