"""A step length that meets the strong Wolfe conditions (Nocedal and Wright, 2006, section 3.5)."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any, NamedTuple

_DECREASE_FACTOR, _CURVATURE_FACTOR = 1e-4, 0.9
_MAX_EVALUATIONS = 25


class Trial(NamedTuple):
    """The loss at `length` along a direction, its derivative along it, and its whole gradient."""

    length: float
    loss: float
    slope: float
    gradient: Any


def search_line(evaluate: Callable[[float], Trial], start: Trial, length: float) -> Trial:
    """The first acceptable trial, from `length` on; or else the best, which may be `start`."""
    best, bound = start, None  # Once there is a bound, a minimum lies between the two.
    for _ in range(_MAX_EVALUATIONS):
        trial, previous = evaluate(length), best
        limit = start.loss + _DECREASE_FACTOR * length * start.slope
        if not (trial.loss <= limit and trial.loss < best.loss and math.isfinite(trial.slope)):
            bound = trial
        elif abs(trial.slope) <= -_CURVATURE_FACTOR * start.slope:
            return trial
        else:
            if trial.slope * (trial.length - best.length) >= 0:
                bound = best
            best = trial
        if bound is None:
            length = _minimize_cubic(previous, best, 2 * length, 10 * length)
            continue
        low, high = sorted((best.length, bound.length))
        if (high - low) * -start.slope <= 1e-9 * abs(start.loss):  # The loss cannot resolve it.
            break
        margin = 0.1 * (high - low)
        length = _minimize_cubic(best, bound, low + margin, high - margin)
    return best


def _minimize_cubic(a: Trial, b: Trial, low: float, high: float) -> float:
    """The minimizer of the cubic that fits two trials, kept between `low` and `high`."""
    try:
        mean = a.slope + b.slope - 3 * (a.loss - b.loss) / (a.length - b.length)
        root = math.copysign(math.sqrt(mean * mean - a.slope * b.slope), b.length - a.length)
        fraction = (b.slope + root - mean) / (b.slope - a.slope + 2 * root)
    except (ValueError, ZeroDivisionError):
        fraction = math.nan
    if not math.isfinite(fraction):
        return (low + high) / 2
    return min(max(b.length - (b.length - a.length) * fraction, low), high)
