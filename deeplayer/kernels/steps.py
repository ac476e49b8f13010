"""Optimizer steps on plain arrays. Each changes `weight` and its state in place.

The state starts as zeros in the weight's shape. The formulas and defaults are PyTorch's.
"""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from deeplayer.backend.arrays import Array
from deeplayer.backend.errors import BMLSError
from deeplayer.backend.validation import checked, require_shape, whole_number
from deeplayer.compiler.dispatch import kernel
from deeplayer.compiler.ir.expressions import Formula
from deeplayer.kernels import rules
from deeplayer.kernels.formulas import convert, elementwise, update


def sgd(weight: Array, gradient: ArrayLike, lr: float = 1e-3) -> None:
    """w ← w − lr · g.

    >>> import numpy as np
    >>> from deeplayer import kernels
    >>> weight = np.ones(2)
    >>> kernels.sgd(weight, [1.0, 2.0], lr=0.25)
    >>> weight
    array([0.75, 0.5 ])
    """
    _step(rules.sgd, weight, gradient, None, _numbers(checked("lr", lr)))


def momentum(
    weight: Array,
    gradient: ArrayLike,
    velocity: Array,
    lr: float = 1e-3,
    momentum: float = 0.9,
    nesterov: bool = False,
) -> None:
    """v ← μ v + g, then w ← w − lr · v, or with `nesterov` w ← w − lr · (g + μ v)."""
    numbers = _numbers(checked("lr", lr), checked("momentum", momentum, 1), nesterov)
    _step(rules.momentum, weight, gradient, velocity, numbers)


def adagrad(
    weight: Array, gradient: ArrayLike, total: Array, lr: float = 1e-2, eps: float = 1e-10
) -> None:
    """s ← s + g², then w ← w − lr · g / (√s + ε)."""
    _step(
        rules.adagrad,
        weight,
        gradient,
        total,
        _numbers(checked("lr", lr), checked("eps", eps, positive=True)),
    )


def rms_prop(
    weight: Array,
    gradient: ArrayLike,
    square: Array,
    lr: float = 1e-2,
    alpha: float = 0.99,
    eps: float = 1e-8,
) -> None:
    """s ← α s + (1 − α) g², then w ← w − lr · g / (√s + ε)."""
    numbers = _numbers(
        checked("lr", lr), 1 - checked("alpha", alpha, 1), checked("eps", eps, positive=True)
    )
    _step(rules.rms_prop, weight, gradient, square, numbers)


def adam(
    weight: Array,
    gradient: ArrayLike,
    mean: Array,
    square: Array,
    step: int,
    lr: float = 1e-3,
    betas: tuple[float, float] = (0.9, 0.999),
    eps: float = 1e-8,
) -> None:
    """Running means m of g and s of g², corrected for `step`, which counts from 1. Then
    w ← w − lr · m / (√s + ε)."""
    numbers = _numbers(checked("lr", lr), whole_number(step, "step", 1))
    betas = checked("beta 1", betas[0], 1), checked("beta 2", betas[1], 1)
    _adam(weight, gradient, mean, square, numbers, betas, checked("eps", eps, positive=True))


@functools.lru_cache(64)
def _numbers(*values: float) -> Array:
    """In an array, they can change from call to call without a new trace."""
    numbers = np.array(values, np.float64)
    numbers.setflags(write=False)  # Like a list, it then goes with arrays on any device.
    return numbers


@kernel
def _step(
    rule: Formula, weight: Array, gradient: ArrayLike, state: Array | None, numbers: Array
) -> None:
    _descend(
        rule,
        weight,
        gradient,
        [] if state is None else [state],
        [numbers[i, ...] for i in range(len(numbers))],
    )


@kernel
def _adam(
    weight: Array,
    gradient: ArrayLike,
    mean: Array,
    square: Array,
    numbers: Array,
    betas: tuple[float, float],
    eps: float,
) -> None:
    coefficients = rules.adam_coefficients(numbers[0, ...], numbers[1, ...], betas, eps)
    _descend(rules.adam, weight, gradient, [mean, square], coefficients)


def _descend(
    rule: Formula, weight: Array, gradient: Any, state: Sequence[Array], coefficients: Sequence[Any]
) -> None:
    if weight.dtype.kind != "f" or any(part.dtype != weight.dtype for part in state):
        dtypes = ", ".join(str(part.dtype) for part in (weight, *state))
        raise BMLSError(f"the weight and its state must be of one float type, got {dtypes}")
    require_shape(gradient, weight.shape, "the gradient")
    for part in state:
        require_shape(part, weight.shape, "the state")
    update(np.add, [weight], change_by(rule, state, convert(gradient, weight.dtype), coefficients))


def change_by(
    rule: Formula,
    state: Sequence[Array],
    gradient: Array,
    coefficients: Sequence[Any],
    rows: Array | None = None,
) -> Array:
    """Advance `state` by a rule, and return the change to the weights."""
    if not state:
        change: Array = elementwise(rule, gradient, *coefficients, dtype=gradient.dtype)
        return change
    results = update(rule, state, gradient, *coefficients, rows=rows)
    if len(results) != 1:
        raise BMLSError(f"a rule must return its {len(state)} state arrays, then the change")
    return results[0]
