"""The dropout layer."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from deeplayer import kernels
from deeplayer.backend.validation import checked_rate
from deeplayer.compiler.ir.inputs import float_type
from deeplayer.kernels.dropouts import ragged_dropout
from deeplayer.kernels.formulas import floats
from deeplayer.kernels.sequences.ragged import Ragged, require_like
from deeplayer_protocols import Array, PreservingFunction, ShapeError, is_training


class Dropout(PreservingFunction[Array | None], replayable=True):
    """In training, each element is zeroed with probability `rate`, and the rest are divided by
    1 − rate. Otherwise it changes nothing. It takes an array or a `Ragged`.

    The auxiliary data is the mask's key, from which the backward pass draws the mask again.

    >>> import deeplayer as dl, numpy as np
    >>> with dl.training():
    ...     np.unique(dl.Dropout(0.5)(np.ones(100)))
    array([0., 2.])
    """

    def __init__(self, rate: float = 0.5) -> None:
        self.rate = checked_rate(rate)

    def inspectable_apply(self, x: Array, /) -> tuple[Array, Array | None]:
        active = is_training() and self.rate
        if isinstance(x, Ragged):
            key = kernels.next_key() if active else None
        else:
            key = kernels.next_key(math.prod(np.shape(x)[1:])) if active else None
        return self._masked(x, key), key

    def backprop(self, x: Array, key: Array | None, gradient: Array, /) -> Array:
        if isinstance(x, Ragged):
            require_like(x, gradient)
        elif np.shape(gradient) != np.shape(x):
            raise ShapeError(
                f"the gradient must have shape {np.shape(x)}, got {np.shape(gradient)}"
            )
        backprop: Array = self._masked(gradient, key)
        return backprop

    def _masked(self, x: Any, key: Array | None) -> Any:
        if isinstance(x, Ragged):
            return x.astype(float_type(x)) if key is None else ragged_dropout(x, self.rate, key)
        return floats(x)[0] if key is None else kernels.dropout(x, self.rate, key)
