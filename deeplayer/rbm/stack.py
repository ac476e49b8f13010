"""The deep belief network: a stack of RBMs."""

from __future__ import annotations

from collections.abc import Iterable
from itertools import pairwise
from typing import Any

from numpy.typing import ArrayLike

from deeplayer.backend.arrays import Array
from deeplayer.backend.initializers import Constant
from deeplayer.backend.validation import whole_number
from deeplayer.compiler.ir.inputs import as_array
from deeplayer.kernels.boltzmann.units import UnitKind
from deeplayer.layers.activations import Sigmoid
from deeplayer.layers.dense import Dense
from deeplayer.layers.dropout import Dropout
from deeplayer.layers.weights import by_fan_in
from deeplayer.rbm.machine import RBM
from deeplayer_protocols import Chain, Layer, LayerError, Matrix


class DBN(Chain[Matrix, Matrix], replayable=True):
    """RBMs of the given `sizes`, each on the hidden units of the one below.

    In place of sizes it takes RBMs, such as trained ones, and shares their weights.

    It is a `Chain`: as a layer it gives the top features, and `dbn[0]` is the lowest RBM, the only
    one that `visible_units` applies to.

    >>> import deeplayer as dl, numpy as np
    >>> dbn = dl.DBN([6, 4, 3])
    >>> dbn[1], dbn(np.ones((5, 6))).shape, dbn.generate(2, steps=10).shape
    (RBM(4, 3), (5, 3), (2, 6))
    """

    layers: tuple[RBM, ...]

    def __init__(
        self, sizes: Iterable[int] | Iterable[RBM], *, visible_units: UnitKind = "binary"
    ) -> None:
        if not isinstance(sizes, Iterable):
            raise LayerError(
                f"a DBN takes a list of sizes, like [784, 500, 500], or of RBMs, got {sizes!r}"
            )
        parts: list[Any] = list(sizes)
        if any(isinstance(part, Layer) for part in parts):
            _check_stack(parts, visible_units)
            super().__init__(parts)
            return
        widths = [whole_number(size, "a size", 1) for size in parts]
        if len(widths) < 2:
            raise LayerError(
                f"a DBN needs the visible size and a hidden one at least, got {widths}"
            )
        super().__init__(
            RBM(visible, hidden, visible_units="binary" if depth else visible_units)
            for depth, (visible, hidden) in enumerate(pairwise(widths))
        )

    @property
    def sizes(self) -> list[int]:
        return [self.layers[0].visible, *(rbm.hidden for rbm in self.layers)]

    @property
    def visible_units(self) -> UnitKind:
        return self.layers[0].visible_units

    def features(self, x: ArrayLike, depth: int | None = None) -> Matrix:
        """The hidden probabilities of the `depth`-th RBM, counted from 1, or of the top one."""
        features = as_array(x)
        for rbm in self._get_lowest_layers(depth):
            features = rbm(features)
        return features

    def decode(self, features: ArrayLike, depth: int | None = None) -> Matrix:
        """From features at `depth` down to the visible units, with means in place of samples."""
        means = as_array(features)
        for rbm in reversed(self._get_lowest_layers(depth)):
            means = rbm.visible_means(means)
        return means

    def reconstruct(self, x: ArrayLike, depth: int | None = None) -> Matrix:
        """Up to `depth`, and down again."""
        return self.decode(self.features(x, depth), depth)

    def generate(
        self, count: int, steps: int = 1000, *, start: ArrayLike | None = None, means: bool = True
    ) -> Matrix:
        """`count` samples: `steps` Gibbs steps in the top RBM, then one sampled pass down.

        The last step gives the visible units' means, or without `means` a sample. With `start`,
        `count` examples, the chains begin at their features, and need fewer steps.
        """
        *lower, top = self.layers
        if start is None:
            states = top.sample(count, steps)
        else:
            states = as_array(start, "start")
            if states.shape[:1] != (count,):
                raise LayerError(f"start must have {count} rows, got shape {states.shape}")
            for rbm in lower:
                states = rbm.sample_hidden(states)
            states = top.gibbs(states, steps)
        states = top.sample_hidden(states)
        lowest, *upper = self.layers
        for rbm in reversed(upper):
            states = rbm.sample_visible(states)
        return lowest.visible_means(states) if means else lowest.sample_visible(states)

    def classifier(
        self, classes: int, *, dropout: float = 0.0, input_dropout: float = 0.0
    ) -> Chain:
        """These very RBMs under a new `Dense` head, which gives logits for `CrossEntropy`.

        `dropout` is the rate after each RBM, and `input_dropout` the rate before the first.

        >>> import deeplayer as dl
        >>> dl.DBN([6, 4]).classifier(3, dropout=0.2)
        RBM(6, 4) >> Dropout(rate=0.2) >> Dense(4, 3)
        """
        head = Dense(self.sizes[-1], classes, initializer=by_fan_in(self.sizes[-1]))
        for parameter in (head.weight, head.bias):
            assert parameter is not None
            parameter.convert(self.layers[-1].weight.dtype)
        stages: list[Layer] = [Dropout(input_dropout)] if input_dropout else []
        for rbm in self.layers:
            stages += [rbm, Dropout(dropout)] if dropout else [rbm]
        return Chain(*stages, head)

    def autoencoder(self) -> Chain:
        """The stack unrolled into `Chain(encoder, decoder)`, with untied copies of its weights.

        The decoder ends before the last sigmoid. So it gives logits for `BinaryCrossEntropy`, or
        with Gaussian units means for `MSE`.

        >>> import deeplayer as dl
        >>> encoder, decoder = dl.DBN([6, 4, 2]).autoencoder()
        >>> decoder
        Dense(2, 4) >> Sigmoid() >> Dense(4, 6)
        """
        encoder: list[Any] = []
        decoder: list[Any] = []
        for rbm in self.layers:
            weight, visible_bias, hidden_bias = rbm.arrays()
            encoder += [_make_dense(weight, hidden_bias), Sigmoid()]
            decoder[:0] = [_make_dense(weight.T, visible_bias), Sigmoid()]
        return Chain(Chain(encoder), Chain(decoder[:-1]))

    def _get_lowest_layers(self, depth: int | None) -> tuple[RBM, ...]:
        if depth is not None and whole_number(depth, "depth", 0) > len(self):
            raise LayerError(f"depth must be at most {len(self)}, got {depth}")
        return self.layers[:depth]

    def __repr__(self) -> str:
        units = "" if self.visible_units == "binary" else f", visible_units={self.visible_units!r}"
        return f"{type(self).__name__}({self.sizes}{units})"


def _check_stack(parts: list[Any], visible_units: UnitKind) -> None:
    for depth, part in enumerate(parts):
        if not isinstance(part, RBM):
            raise LayerError(f"a DBN's layers must all be RBMs, but layer {depth} is {part!r}")
        if depth and part.visible_units != "binary":
            raise LayerError(
                f"{part!r} at stage {depth} must have binary visible units, like the hidden units "
                "below it"
            )
    if visible_units not in ("binary", parts[0].visible_units):
        raise LayerError(f"visible_units={visible_units!r} contradicts the lowest, {parts[0]!r}")


def _make_dense(weight: Array, bias: Array) -> Dense:
    layer = Dense(weight.shape[1], weight.shape[0], initializer=Constant(0))
    for parameter, values in ((layer.weight, weight), (layer.bias, bias)):
        assert parameter is not None
        parameter.convert(values.dtype)
        parameter.value = values
    return layer
