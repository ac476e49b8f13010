"""A layer for rows, applied along sequences."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, Generic

import numpy as np
from typing_extensions import TypeVar

from deeplayer import kernels
from deeplayer.backend.arrays import Sequences
from deeplayer.kernels.sequences.padding import fill_spare_rows, get_tokens, parse_gradient
from deeplayer.kernels.sequences.ragged import Ragged
from deeplayer.layers.batch_norm import BatchNorm
from deeplayer_protocols import Layer, ShapeError, Wrapper, calls, is_replayable, ties
from deeplayer_protocols.errors import locate
from deeplayer_protocols.layer import require_layer
from deeplayer_protocols.values import is_nothing
from deeplayer_protocols.widths import Layout, Widths, widths_of

S = TypeVar("S", bound=Sequences | Ragged, default=Any)
"""A batch of sequences: (batch, steps, features), or `Ragged` if their lengths differ."""


class PerToken(Wrapper[S, S], Generic[S], replayable=True):
    """Applies `inner` to every token of (batch, steps, ...) or of a `Ragged`, as one batch of rows.

    The adjustment and the parameters' names are `inner`'s.

    >>> import deeplayer as dl, numpy as np
    >>> layer = dl.PerToken(dl.Dense(3, 4) >> dl.ReLU())
    >>> layer(np.ones((2, 5, 3))).shape
    (2, 5, 4)
    >>> layer(dl.Ragged(np.ones((7, 3)), lengths=[5, 2])).values.shape
    (7, 4)
    """

    def __init__(self, inner: Layer) -> None:
        require_layer(inner)
        self.inner = inner
        self._check_children()

    def _check_children(self) -> None:
        vars(self).pop("_replayable", None)
        if any(isinstance(part, BatchNorm) for _, part in ties.walk(self.inner)):
            # A replay's statistics would count a `Ragged`'s spare rows.
            self._replayable = False  # type: ignore[misc]

    def widths(self) -> Widths:
        given, made, kept, *_ = widths_of(self.inner)
        return Widths(given, made, kept, Layout.FEATURES_LAST, None)

    def apply(self, x: S, /) -> Any:
        return self._unflatten_tokens(calls.apply(self.inner, "", self._rows(x)), x)

    def inspectable_apply(self, x: S, /) -> tuple[Any, Any]:
        rows = self._rows(x)
        result, aux = calls.inspectable_apply(self.inner, "", rows)
        return self._unflatten_tokens(result, x), (rows, aux)

    def adjustment(self, x: S, aux: Any, gradient: S, /) -> tuple[Any, Any]:
        adjustment, rows = self._backward(calls.adjustment, x, aux, gradient)
        return adjustment, self._unflatten_tokens(rows, x)

    def parameter_adjustment(self, x: S, aux: Any, gradient: S, /) -> Any:
        return self._backward(calls.parameter_adjustment, x, aux, gradient)

    def backprop(self, x: S, aux: Any, gradient: S, /) -> Any:
        return self._unflatten_tokens(self._backward(calls.backprop, x, aux, gradient), x)

    def _rows(self, x: Any, with_zeros: bool = False) -> Any:
        # A replay has a fixed number of rows. Spare ones have no gradient, so they add nothing.
        if isinstance(x, Ragged):
            return fill_spare_rows(x, with_zeros) if is_replayable(self) else x.values
        if np.ndim(x) < 2:
            problem = f"the input must have shape (batch, steps, ...), got {np.shape(x)}"
            raise locate(ShapeError(problem), self)
        return get_tokens(x)

    def _backward(self, call: Callable[..., Any], x: Any, aux: Any, gradient: Any) -> Any:
        if isinstance(x, Ragged):
            gradient = parse_gradient(gradient, x)
        elif np.shape(gradient)[:2] != np.shape(x)[:2]:
            problem = f"the input has shape {np.shape(x)}, but the gradient {np.shape(gradient)}"
            raise locate(ShapeError(problem), self)
        return call(self.inner, "", *aux, self._rows(gradient, with_zeros=True))

    def _unflatten_tokens(self, rows: Any, like: Any) -> Any:
        if is_nothing(rows):
            return rows
        if isinstance(like, Ragged):
            return like.with_buffer(rows) if is_replayable(self) else like.with_values(rows)
        return kernels.reshape(rows, (*np.shape(like)[:2], *np.shape(rows)[1:]))
