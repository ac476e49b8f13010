"""Element-wise layers. The built-in ones use the same `Elementwise` interface as a user's."""

from __future__ import annotations

from typing import Any

import numpy as np

from deeplayer import kernels
from deeplayer.compiler.ir.expressions import Formula
from deeplayer.compiler.ir.inputs import float_type
from deeplayer.derivatives.rules.calculus import derive_formula
from deeplayer.kernels import nonlinearities
from deeplayer.kernels.activations import chain_rule
from deeplayer.kernels.sequences.ragged import Ragged, require_like
from deeplayer_protocols import Array, LayerError, PreservingFunction


class Elementwise(PreservingFunction[Array], replayable=True):
    """A compiled layer from `function(x)` and `derivative(x, y)`, where y is the function's result.

    Both are NumPy expressions: operators, element-wise functions and `np.where`. A derivative that
    is left out is derived. Each keyword is an attribute that may change, and is passed to both
    after their arrays. A change to anything else that they refer to takes effect too, but compiles
    them again. It takes an array or a `Ragged`.

    >>> import deeplayer as dl, numpy as np
    >>> snake = dl.Elementwise(
    ...     lambda x, a: x + np.sin(a * x) ** 2 / a, lambda x, y, a: 1 + np.sin(2 * a * x), a=2.0
    ... )
    >>> snake(np.array([0.0, np.pi]))
    array([0.        , 3.14159265])
    """

    def __init__(
        self, function: Formula, derivative: Formula | None = None, **constants: float
    ) -> None:
        self.function, self.derivative, self._names = function, derivative, tuple(constants)
        for name, value in constants.items():
            setattr(self, name, float(value))

    @property
    def _guarded_names(self) -> tuple[str, ...]:
        return self._names

    @property
    def _constants(self) -> list[Any]:
        return [getattr(self, name) for name in self._names] if self._names else []

    def inspectable_apply(self, x: Array, /) -> tuple[Array, Array]:
        y: Any
        if isinstance(x, Ragged):
            y = x.astype(float_type(x)).map(self.function, *self._constants)
        else:
            y = kernels.activate(self.function, x, *self._constants)
            is_plain = type(x) is type(y) is np.ndarray and x.dtype == y.dtype and self._replayable
            if is_plain and self.derivative in nonlinearities.DERIVATIVES_OF_X:
                return y, x  # Keeping y would cost a copy, since the caller may write into it.
        return y, y

    def backprop(self, x: Array, y: Array, gradient: Array, /) -> Array:
        derivative = self.derivative or derive_formula(self.function)
        if isinstance(y, Ragged):
            require_like(y, gradient)
            operands = x.astype(y.dtype), gradient, *self._constants
            return y.map(chain_rule(derivative), *operands, dtype=y.dtype)
        return kernels.activate_wrt_x(derivative, gradient, x, y, *self._constants)


class ReLU(Elementwise):
    """max(x, 0).

    >>> import deeplayer as dl
    >>> dl.ReLU()([-1.0, 2.0]).round(2)
    array([0., 2.])
    """

    def __init__(self) -> None:
        super().__init__(*nonlinearities.RELU)


class LeakyReLU(Elementwise):
    """x where x > 0, and slope · x elsewhere.

    >>> import deeplayer as dl
    >>> dl.LeakyReLU()([-1.0, 2.0]).round(2)
    array([-0.01,  2.  ])
    """

    slope: float

    def __init__(self, slope: float = 0.01) -> None:
        super().__init__(*nonlinearities.LEAKY_RELU, slope=slope)


class SELU(Elementwise):
    """The self-normalising unit: λ x where x > 0, and λ α (eˣ − 1) elsewhere.

    >>> import deeplayer as dl
    >>> dl.SELU()([-1.0, 2.0]).round(2)
    array([-1.11,  2.1 ])
    """

    def __init__(self) -> None:
        super().__init__(*nonlinearities.SELU)


class Sigmoid(Elementwise):
    """1 / (1 + e⁻ˣ).

    >>> import deeplayer as dl
    >>> dl.Sigmoid()([-1.0, 2.0]).round(2)
    array([0.27, 0.88])
    """

    def __init__(self) -> None:
        super().__init__(*nonlinearities.SIGMOID)


class Tanh(Elementwise):
    """The hyperbolic tangent.

    >>> import deeplayer as dl
    >>> dl.Tanh()([-1.0, 2.0]).round(2)
    array([-0.76,  0.96])
    """

    def __init__(self) -> None:
        super().__init__(*nonlinearities.TANH)


class GELU(Elementwise):
    """x Φ(x), where Φ is the standard normal distribution function.

    With `approximate`, Φ(x) is ½ (1 + tanh(√(2 / π) (x + 0.044715 x³))), as in GPT-2.

    >>> import deeplayer as dl
    >>> dl.GELU()([-1.0, 2.0]).round(2)
    array([-0.16,  1.95])
    """

    def __init__(self, approximate: bool = False) -> None:
        if approximate not in (True, False):
            raise LayerError(f"approximate must be True or False, got {approximate!r}")
        self.approximate = bool(approximate)
        super().__init__(*nonlinearities.APPROXIMATE_GELU if approximate else nonlinearities.GELU)


class SiLU(Elementwise):
    """x / (1 + e⁻ˣ).

    >>> import deeplayer as dl
    >>> dl.SiLU()([-1.0, 2.0]).round(2)
    array([-0.27,  1.76])
    """

    def __init__(self) -> None:
        super().__init__(*nonlinearities.SILU)


class Softplus(Elementwise):
    """log(1 + eˣ).

    >>> import deeplayer as dl
    >>> dl.Softplus()([-1.0, 2.0]).round(2)
    array([0.31, 2.13])
    """

    def __init__(self) -> None:
        super().__init__(*nonlinearities.SOFTPLUS)
