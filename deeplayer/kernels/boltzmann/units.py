"""The kinds of unit in a Boltzmann machine, as formulas.

A unit with a bias a, which gets the input t from the other layer, takes the value v with a
probability in proportion to exp(t v − energy(v, a)). That depends only on the total, a + t.
"""

from __future__ import annotations

import math
from typing import Any, Literal, NamedTuple

import numpy as np

from deeplayer.backend.errors import BMLSError
from deeplayer.compiler.ir.expressions import Formula
from deeplayer.kernels.nonlinearities import softplus
from deeplayer.kernels.random import uniform_at
from deeplayer.kernels.special import logistic

type UnitKind = Literal["binary", "gaussian"]


class Units(NamedTuple):
    draw: Formula
    """`(total, key, position)` gives the mean, and a sample."""
    energy: Formula
    """`(v, a)` gives the unit's own part of the energy."""
    log_sum: Formula
    """`(t, a)` gives the logarithm of exp(t v − energy(v, a)), summed or integrated over v."""


def _draw_binary(total: Any, key: Any, position: Any) -> tuple[Any, Any]:
    probability = logistic(total)
    # The product keeps a NaN visible, which the comparison would turn into a zero.
    return probability, np.where(uniform_at(key, position) < probability, 1, 0 * probability)


def _draw_gaussian(total: Any, key: Any, position: Any) -> tuple[Any, Any]:
    # Box and Muller's transform.
    first, second = (uniform_at(key, 2 * position + i).astype(total.dtype) for i in range(2))
    return total, total + np.sqrt(-2 * np.log(1 - first)) * np.cos(2 * math.pi * second)


def _binary_energy(v: Any, a: Any) -> Any:
    return -a * v


def _gaussian_energy(v: Any, a: Any) -> Any:
    return 0.5 * (v - a) * (v - a)


def _binary_log_sum(t: Any, a: Any) -> Any:
    return softplus(a + t)


def _gaussian_log_sum(t: Any, a: Any) -> Any:
    return t * (a + 0.5 * t) + 0.5 * math.log(2 * math.pi)


BINARY = Units(_draw_binary, _binary_energy, _binary_log_sum)
GAUSSIAN = Units(_draw_gaussian, _gaussian_energy, _gaussian_log_sum)


def units_of(kind: UnitKind) -> Units:
    if kind not in ("binary", "gaussian"):
        raise BMLSError(f"visible units are 'binary' or 'gaussian', got {kind!r}")
    return BINARY if kind == "binary" else GAUSSIAN
