"""Annealed importance sampling (Neal, 2001; Salakhutdinov and Murray, 2008).

Chains move from a base model of independent units, with the visible bias a₀ and a known Z, to the
RBM, through the models whose energy is (1 − β) E₀ + β E.
"""

from __future__ import annotations

import math
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from deeplayer import kernels
from deeplayer.backend.arrays import Array
from deeplayer.backend.devices import move_to_same_device, to_host
from deeplayer.backend.validation import whole_number
from deeplayer.kernels.boltzmann.states import draw, visible_totals
from deeplayer.kernels.boltzmann.units import BINARY, UnitKind, units_of
from deeplayer.kernels.nonlinearities import softplus
from deeplayer.rbm.checks import as_rows, require_rbm, require_trainable
from deeplayer.rbm.likelihood import log_sum_exp
from deeplayer.rbm.machine import RBM

# Without data, the base model is fitted to this many of the RBM's samples, after this many steps.
_BASE_SAMPLES = 200


class Estimate(NamedTuple):
    """An estimate of log Z, and its standard error."""

    value: float
    error: float
    effective_chains: float
    """(Σw)² / Σw² of the importance weights. If it is only a few, `error` is too small."""

    def __float__(self) -> float:
        return self.value


def estimate_log_partition(
    rbm: RBM, data: ArrayLike | None = None, *, chains: int = 100, temperatures: int = 10_000
) -> Estimate:
    """log Z by annealed importance sampling, with one Gibbs step of `chains` rows a temperature.

    The base model has the means of `data`, so give the training data if you have it. The estimate
    of Z is unbiased. That of log Z errs low when there are too few temperatures, which flatters the
    likelihood: use more until it settles.

    >>> import deeplayer as dl
    >>> rbm = dl.RBM(10, 5)
    >>> estimate = dl.estimate_log_partition(rbm, temperatures=1000)
    >>> abs(estimate.value - dl.log_partition(rbm)) < 0.1
    True
    """
    require_rbm(rbm)
    chains = whole_number(chains, "chains", 2)
    betas = np.linspace(0, 1, whole_number(temperatures, "temperatures", 1) + 1)
    base, betas, log_weights = move_to_same_device(
        (_base_bias(rbm, data), betas, np.zeros(chains)), rbm.weight
    )
    visible = _base_sample(np.tile(base, (chains, 1)), rbm.visible_units)
    for index in range(temperatures):
        pair = betas[index : index + 2]
        visible = _anneal(visible, log_weights, pair, base, rbm.arrays(), rbm.visible_units)
    base, log_weights = to_host((base, log_weights))
    base_units = units_of(rbm.visible_units).log_sum(0.0, base.astype(np.float64))
    log_mean = log_sum_exp(log_weights) - math.log(chains)
    weights = np.exp(log_weights - log_mean)
    return Estimate(
        float(base_units.sum()) + rbm.hidden * math.log(2) + log_mean,
        float(weights.std(ddof=1)) / math.sqrt(chains),
        chains / float(np.mean(weights**2)),
    )


def _base_bias(rbm: RBM, data: ArrayLike | None) -> Array:
    rows = rbm.sample(_BASE_SAMPLES, _BASE_SAMPLES) if data is None else as_rows(rbm, data)
    require_trainable(rbm, rows)
    total = to_host(rows.sum(0, np.float64))
    if rbm.visible_units == "binary":
        # Laplace's rule, so that the base model rules no state out.
        odds: Any = (total + 1) / (len(rows) - total + 1)
        logits: Any = np.log(odds)
        return np.asarray(logits, rbm.weight.dtype)
    return np.asarray(total / max(len(rows), 1), rbm.weight.dtype)


@kernels.kernel
def _base_sample(totals: Array, kind: UnitKind) -> Array:
    return draw(units_of(kind), totals)[1]


@kernels.kernel
def _anneal(
    visible: Array,
    log_weights: Array,
    betas: Array,
    base: Array,
    parameters: tuple[Array, Array, Array],
    kind: UnitKind,
) -> Array:
    """Weigh the chains for the step from one β to the next, then move them at the new β."""
    weight, visible_bias, hidden_bias = parameters
    units, old, new = units_of(kind), betas[0, ...], betas[1, ...]
    totals = kernels.linear(visible, weight, hidden_bias)
    hidden_gain = kernels.reduce(np.add, _hidden_gain, totals, old, new, axis=1)
    energies = [
        kernels.reduce(np.add, units.energy, visible, a, axis=1) for a in (base, visible_bias)
    ]
    kernels.update(_update_log_weight, [log_weights], hidden_gain, *energies, old, new)
    _, hidden = draw(BINARY, kernels.elementwise(np.multiply, totals, new))
    totals = visible_totals(hidden, weight, visible_bias)
    return draw(units, kernels.elementwise(_interpolate, totals, base, new))[1]


def _hidden_gain(total: Any, old: Any, new: Any) -> Any:
    return softplus(new * total) - softplus(old * total)


def _update_log_weight(
    log_weight: Any, gain: Any, base_energy: Any, energy: Any, old: Any, new: Any
) -> Any:
    return log_weight + gain + (new - old) * (base_energy - energy)


def _interpolate(total: Any, base: Any, beta: Any) -> Any:
    return base + beta * (total - base)
