"""The restricted Boltzmann machine."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from deeplayer import kernels
from deeplayer.backend.arrays import Array
from deeplayer.backend.devices import array_module
from deeplayer.backend.initializers import Constant, Initializer, Normal
from deeplayer.backend.parameter import Parameter
from deeplayer.backend.validation import whole_number
from deeplayer.kernels.boltzmann.states import visible_totals
from deeplayer.kernels.boltzmann.units import UnitKind, units_of
from deeplayer.kernels.nonlinearities import SIGMOID
from deeplayer.layers.weights import Weights, move_parameters
from deeplayer.rbm.gibbs import run_chains
from deeplayer_protocols import Layer, Matrix


class RBM(Layer[Matrix, Matrix, Weights, Matrix], replayable=True):
    """A joint distribution p(v, h) ∝ exp(−E(v, h)), with E(v, h) = −a·v − b·h − h·W v.

    The hidden units are binary. So are the visible ones, unless `visible_units="gaussian"`: then
    ½ |v − a|² stands for −a·v, which suits data with a variance near 1. W is `weight`, (hidden,
    visible), a is `visible_bias` and b is `hidden_bias`. The biases start at zero, and unless
    `initializer` says otherwise W starts normal, with variance 1 / (visible + hidden).

    As a layer it gives p(h = 1 | v), so `pretrain` trains it without labels and `fit` with them.
    Every method takes a row for each example.

    >>> import deeplayer as dl, numpy as np
    >>> rbm = dl.RBM(6, 3)
    >>> rbm(np.ones((5, 6))).shape, rbm.sample(2).shape
    ((5, 3), (2, 6))
    """

    # What `pretrain` keeps from call to call. A slot stays out of copies, pickles and files.
    __slots__ = ("_training",)
    _training: Any

    def __init__(
        self,
        visible: int,
        hidden: int,
        *,
        visible_units: UnitKind = "binary",
        initializer: Initializer | None = None,
    ) -> None:
        units_of(visible_units)
        self.visible = self.input_width = whole_number(visible, "visible", 1)
        self.hidden = self.output_width = whole_number(hidden, "hidden", 1)
        self.visible_units: UnitKind = visible_units
        spread = (self.visible + self.hidden) ** -0.5
        self.weight = Parameter((hidden, visible), initializer or Normal(0.0, spread))
        self.visible_bias = Parameter((visible,), Constant(0))
        self.hidden_bias = Parameter((hidden,), Constant(0))

    def inspectable_apply(self, x: Matrix, /) -> tuple[Matrix, Matrix]:
        probabilities = self.hidden_probabilities(x)
        return probabilities, probabilities

    def adjustment(self, x: Matrix, aux: Matrix, gradient: Matrix, /) -> tuple[Weights, Matrix]:
        gradient = kernels.activate_wrt_x(SIGMOID.derivative, gradient, aux, aux)
        backprop = kernels.linear_wrt_x(gradient, self.weight.value)
        adjustment = {
            "weight": kernels.linear_wrt_weight(gradient, x),
            "visible_bias": kernels.elementwise(np.zeros_like, self.visible_bias.value),
            "hidden_bias": kernels.linear_wrt_bias(gradient),
        }
        return adjustment, backprop

    def backprop(self, x: Matrix, aux: Matrix, gradient: Matrix, /) -> Matrix:
        gradient = kernels.activate_wrt_x(SIGMOID.derivative, gradient, aux, aux)
        return kernels.linear_wrt_x(gradient, self.weight.value)

    def move(self, adjustment: Weights, /) -> None:
        move_parameters(self, adjustment)

    def energy(self, visible: ArrayLike, hidden: ArrayLike) -> Array:
        """E(v, h)."""
        return kernels.energy(visible, hidden, *self.arrays(), self.visible_units)

    def free_energy(self, visible: ArrayLike) -> Array:
        """F(v) = −log Σₕ exp(−E(v, h)), so that log p(v) = −F(v) − log Z."""
        return kernels.free_energy(visible, *self.arrays(), self.visible_units)

    def hidden_probabilities(self, visible: ArrayLike) -> Matrix:
        """p(h = 1 | v) = σ(b + W v)."""
        return kernels.sigmoid(kernels.linear(visible, self.weight.value, self.hidden_bias.value))

    def visible_means(self, hidden: ArrayLike) -> Matrix:
        """The mean of v given h: p(v = 1 | h) = σ(a + h W), or for Gaussian units a + h W."""
        totals = visible_totals(hidden, self.weight.value, self.visible_bias.value)
        return kernels.sigmoid(totals) if self.visible_units == "binary" else totals

    def sample_hidden(self, visible: ArrayLike) -> Matrix:
        """Hidden states drawn from p(h | v)."""
        return kernels.hidden_states(visible, self.weight.value, self.hidden_bias.value)[1]

    def sample_visible(self, hidden: ArrayLike) -> Matrix:
        """Visible states drawn from p(v | h)."""
        weight, bias, _ = self.arrays()
        return kernels.visible_states(hidden, weight, bias, self.visible_units)[1]

    def reconstruct(self, visible: ArrayLike) -> Matrix:
        """One pass up and down, with means in place of samples."""
        return self.visible_means(self.hidden_probabilities(visible))

    def gibbs(
        self,
        visible: ArrayLike,
        steps: int = 1,
        *,
        clamped: ArrayLike | None = None,
        clamped_hidden: Mapping[int, int] | None = None,
    ) -> Matrix:
        """The visible states after `steps` rounds of block Gibbs sampling, a chain for each row.

        `clamped` is a boolean mask, for one row or for all, of the visible units that keep their
        values. `clamped_hidden` maps hidden units to the states that they keep.

        >>> import deeplayer as dl
        >>> dl.RBM(3, 2).gibbs([[1, 0, 0]], 50, clamped=[True, True, False])[:, :2]
        array([[1., 0.]], dtype=float32)
        """
        return run_chains(self, visible, steps, clamped, clamped_hidden)

    def sample(self, count: int, steps: int = 1000) -> Matrix:
        """`count` samples of v, each the end of its own chain of `steps` Gibbs steps."""
        shape = whole_number(count, "count", 0), self.hidden
        undecided = array_module(self.weight).full(shape, 0.5, self.weight.dtype)
        return self.gibbs(self.sample_visible(undecided), steps)

    def arrays(self) -> tuple[Array, Array, Array]:
        """The live weight, visible bias and hidden bias."""
        return self.weight.value, self.visible_bias.value, self.hidden_bias.value

    def __getstate__(self) -> dict[str, Any]:
        return vars(self)
