"""`Model`: a collection of parameters and layers, and the ways to start them."""

from __future__ import annotations

import os
from collections.abc import Sequence
from typing import Any, TypeVar

import numpy as np
from numpy.typing import DTypeLike

from deeplayer.backend import initializers
from deeplayer.backend.arrays import Array
from deeplayer.backend.random import generator
from deeplayer.checkpoints.loading import load
from deeplayer.checkpoints.saving import save
from deeplayer.graph.layer import GraphLayer
from deeplayer.graph.tape import GraphError
from deeplayer.graph.tensor import Parameter
from deeplayer_protocols import Layer
from deeplayer_protocols.layer import require_layer

Sizes = int | Sequence[int]
SomeLayer = TypeVar("SomeLayer", bound=Layer)


def _draw_values(initializer: initializers.Initializer, shape: Sizes) -> Array:
    return np.array(initializer(tuple(np.atleast_1d(shape).tolist()), generator()))


class Initializer:
    """Arrays to start from, drawn from the stream that `set_random_seed` starts.

    >>> import deeplayer.graph as mn
    >>> mn.Initializer.constant(2, val=0.5)
    array([0.5, 0.5])
    """

    @staticmethod
    def normal(shape: Sizes, mean: float = 0.0, std: float = 0.02) -> Array:
        return _draw_values(initializers.Normal(mean, std), shape)

    @staticmethod
    def uniform(shape: Sizes, a: float = 0.0, b: float = 0.2) -> Array:
        return _draw_values(initializers.Uniform(a, b), shape)

    @staticmethod
    def constant(shape: Sizes, val: float = 0.0) -> Array:
        return _draw_values(initializers.Constant(val), shape)

    @staticmethod
    def xavier_uniform(shape: Sizes, gain: float = 1.0) -> Array:
        """Uniform within ±gain · √(6 / (inputs + outputs))."""
        return _draw_values(initializers.Glorot(gain), shape)


# It has no forward pass to replay. The mark lets an optimizer do its bookkeeping once.
class Model(GraphLayer[Any, Any], replayable=True):
    """What a `Trainer` updates: `params`, which have `dtype`, and `layers`.

    >>> import deeplayer.graph as mn
    >>> model = mn.Model()
    >>> model.add_parameters((3, 2), initializer="xavier_uniform").shape
    (3, 2)
    """

    def __init__(self, dtype: DTypeLike = np.float64) -> None:
        self.dtype = np.dtype(dtype)
        self.params: list[Parameter] = []
        self.layers: list[Layer] = []

    def add_parameters(
        self, shape: Sizes, initializer: Any = "normal", **options: Any
    ) -> Parameter:
        """`initializer` names a method of `Initializer`, which gets the `options`, or is one of
        the library's, such as `He()`."""
        if not isinstance(initializer, str):
            values = _draw_values(initializer, shape)
        elif hasattr(Initializer, initializer):
            values = getattr(Initializer, initializer)(shape, **options)
        else:
            known = [name for name in vars(Initializer) if name[0] != "_"]
            raise GraphError(f"the initializer is one of {known}, got {initializer!r}")
        self.params.append(Parameter(values, dtype=self.dtype))
        return self.params[-1]

    def add_layer(self, layer: SomeLayer) -> SomeLayer:
        """Have `layer` trained and saved with the parameters, and return it."""
        require_layer(layer)
        self.layers.append(layer)
        return layer

    def save(self, path: str | os.PathLike[str]) -> None:
        """`deeplayer.save`: a safetensors file, at exactly this path."""
        save(path, self)

    def load(self, path: str | os.PathLike[str]) -> None:
        """`deeplayer.load`: the inverse of `save`."""
        load(path, self)
