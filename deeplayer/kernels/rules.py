"""Optimizers' formulas: `*state, change = rule(*state, gradient, *coefficients)`."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from deeplayer.kernels.formulas import elementwise


def flush_subnormal(state: Any) -> Any:
    """A decaying average would pass through the subnormal numbers, where arithmetic is slow."""
    return np.where(abs(state) < float(np.finfo(state.dtype).tiny), 0, state)


def _divide_by_root(numerator: Any, square: Any, eps: Any) -> Any:
    """numerator / (√square + ε), but NaN where `square` overflowed: 0 would stall unnoticed."""
    return numerator / (np.sqrt(square) + eps + 0 * square)


def sgd(gradient: Any, lr: Any) -> Any:
    return -lr * gradient


def momentum(velocity: Any, gradient: Any, lr: Any, decay: Any, lookahead: Any) -> tuple[Any, Any]:
    velocity = flush_subnormal(decay * velocity + gradient)
    return velocity, -lr * np.where(lookahead != 0, gradient + decay * velocity, velocity)


def adagrad(total: Any, gradient: Any, lr: Any, eps: Any) -> tuple[Any, Any]:
    total = total + gradient * gradient
    return total, _divide_by_root(-lr * gradient, total, eps)


def rms_prop(square: Any, gradient: Any, lr: Any, rate: Any, eps: Any) -> tuple[Any, Any]:
    square = flush_subnormal(square + rate * (gradient * gradient - square))
    return square, _divide_by_root(-lr * gradient, square, eps)


def adam(
    mean: Any, square: Any, gradient: Any, size: Any, eps: Any, rate1: Any, rate2: Any
) -> tuple[Any, Any, Any]:
    mean = flush_subnormal(mean + rate1 * (gradient - mean))
    square = flush_subnormal(square + rate2 * (gradient * gradient - square))
    return mean, square, _divide_by_root(-size * mean, square, eps)


def adam_coefficients(
    lr: Any, step: Any, betas: tuple[float, float], eps: float
) -> tuple[Any, ...]:
    """Both bias corrections folded into the step size and epsilon, in float64."""
    logs = (math.log(beta) if beta else -math.inf for beta in betas)
    size, corrected = elementwise(_compute_bias_corrections, lr, step, eps, *logs, dtype=np.float64)
    return size, corrected, 1 - betas[0], 1 - betas[1]


def _compute_bias_corrections(
    lr: Any, step: Any, eps: Any, log1: Any, log2: Any
) -> tuple[Any, Any]:
    root = np.sqrt(-np.expm1(step * log2))
    return lr * root / -np.expm1(step * log1), eps * root
