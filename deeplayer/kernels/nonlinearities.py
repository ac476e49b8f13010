"""The activations' formulas: a function f(x) and its derivative f′(x, y), where y = f(x)."""

from __future__ import annotations

import math
from typing import Any, NamedTuple

import numpy as np

from deeplayer.compiler.ir.expressions import Formula
from deeplayer.kernels.special import logistic, normal_cdf

_SELU_SCALE, _SELU_ALPHA = 1.0507009873554805, 1.6732632423543772
_GELU_LINEAR = 2 * math.sqrt(2 / math.pi)
_GELU_CUBIC = 0.044715 * _GELU_LINEAR


class Activation(NamedTuple):
    """`function(x, *constants)`, and `derivative(x, y, *constants)`."""

    function: Formula
    derivative: Formula


def _relu(x: Any) -> Any:
    return np.maximum(x, 0)


def _relu_derivative(x: Any, y: Any) -> Any:
    return np.where(y <= 0, 0, np.ones_like(y))


def _leaky_relu(x: Any, slope: Any) -> Any:
    return np.where(x > 0, x, slope * x)


def _leaky_relu_derivative(x: Any, y: Any, slope: Any) -> Any:
    return np.where(x > 0, 1, slope)


def _selu(x: Any) -> Any:
    return _SELU_SCALE * np.where(x > 0, x, _SELU_ALPHA * np.expm1(x))


def _selu_derivative(x: Any, y: Any) -> Any:
    return np.where(y > 0, _SELU_SCALE, y + _SELU_SCALE * _SELU_ALPHA)


def _sigmoid_derivative(x: Any, y: Any) -> Any:
    return y * (1 - y)


def _tanh_derivative(x: Any, y: Any) -> Any:
    return 1 - y * y


def _gelu(x: Any) -> Any:
    return x * normal_cdf(x)


def _gelu_derivative(x: Any, y: Any) -> Any:
    return normal_cdf(x) + x * np.exp2(x * x * (-0.5 / math.log(2)) - math.log2(2 * math.pi) / 2)


def _gelu_gate(x: Any) -> Any:
    """½ (1 + tanh(√(2 / π) (x + 0.044715 x³))), as a logistic function."""
    return logistic(x * (_GELU_LINEAR + _GELU_CUBIC * x * x))


def _approximate_gelu(x: Any) -> Any:
    return x * _gelu_gate(x)


def _approximate_gelu_derivative(x: Any, y: Any) -> Any:
    gate = _gelu_gate(x)
    slope = y * (1 - gate)  # It is 0 before the cubic term can overflow.
    return gate + slope * _GELU_LINEAR + slope * x * x * (3 * _GELU_CUBIC)


def _silu(x: Any) -> Any:
    return x * logistic(x)


def _silu_derivative(x: Any, y: Any) -> Any:
    return logistic(x) * (1 + x * (1 - logistic(x)))


def softplus(x: Any) -> Any:
    return np.logaddexp(x, 0)


def _softplus_derivative(x: Any, y: Any) -> Any:
    return logistic(x)


RELU = Activation(_relu, _relu_derivative)
LEAKY_RELU = Activation(_leaky_relu, _leaky_relu_derivative)
SELU = Activation(_selu, _selu_derivative)
SIGMOID = Activation(logistic, _sigmoid_derivative)
TANH = Activation(np.tanh, _tanh_derivative)
GELU = Activation(_gelu, _gelu_derivative)
APPROXIMATE_GELU = Activation(_approximate_gelu, _approximate_gelu_derivative)
SILU = Activation(_silu, _silu_derivative)
SOFTPLUS = Activation(softplus, _softplus_derivative)

# These derivatives give the same if x is passed in place of y.
DERIVATIVES_OF_X = tuple(each.derivative for each in (RELU, LEAKY_RELU, GELU, SILU, SOFTPLUS))
