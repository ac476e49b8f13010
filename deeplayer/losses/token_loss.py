"""A loss on every token of sequences."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from deeplayer.backend.devices import move_to_same_device, to_host
from deeplayer.compiler.ir.inputs import as_array
from deeplayer.kernels.sequences.ragged import Ragged
from deeplayer.losses.report import compute_mass
from deeplayer_protocols import Array, Loss, ShapeError
from deeplayer_protocols.trees import outline


class TokenLoss(Loss[Ragged]):
    """`loss` with one row for each token, for a `Ragged` prediction and targets of its lengths.

    `sample_weights` has one weight for each sequence, or is a `Ragged` with one for each token.

    >>> import deeplayer as dl, numpy as np
    >>> tags = dl.Ragged.from_lists([[0, 1], [1]])
    >>> round(dl.TokenLoss(dl.CrossEntropy, tags)(tags.with_values(np.zeros((3, 2)))), 4)
    0.6931
    """

    def __init__(
        self,
        loss: Callable[..., Loss[Array]],
        targets: Ragged,
        *,
        sample_weights: ArrayLike | Ragged | None = None,
    ) -> None:
        if not isinstance(targets, Ragged):
            raise ShapeError(f"the targets must be Ragged, got {outline(targets)}")
        self.loss, self.targets, self.sample_weights = loss, targets, sample_weights

    @property
    def inner(self) -> Any:
        """The loss of all the tokens, end to end."""
        weights, tokens = self.sample_weights, self.targets.values
        if weights is None:
            return self.loss(tokens)
        if isinstance(weights, Ragged):
            return self.loss(tokens, sample_weights=self.get_tokens(weights, "sample_weights"))
        weights, lengths = to_host((as_array(weights, "sample_weights"), self.targets.lengths))
        if weights.shape != lengths.shape:
            raise ShapeError(
                f"sample weights of shape {weights.shape} do not match {len(lengths)} sequences"
            )
        by_token = move_to_same_device(weights.repeat(lengths), tokens)
        return self.loss(tokens, sample_weights=by_token)

    def inspectable_apply(self, x: Ragged, /) -> tuple[float, Ragged]:
        value, derivative = self.inner.inspectable_apply(self.get_tokens(x))
        return value, x.with_values(derivative)

    def compute_mass(self, x: Ragged, /) -> Any:
        """The divisor of the mean over the tokens."""
        mass = compute_mass(self.inner, x.values)
        return float(len(x.values)) if mass is None else mass

    def correct(self, x: Ragged, /) -> tuple[float, float]:
        """How many tokens are right and how many count, if `loss` can tell."""
        loss = self.inner
        return loss.correct(self.get_tokens(x)) if hasattr(loss, "correct") else (0, 0)

    def get_tokens(self, x: Ragged, name: str = "the prediction") -> Array:
        """The values of `x`, which must have the targets' lengths."""
        if not isinstance(x, Ragged):
            raise ShapeError(f"{name} must be Ragged, got {outline(x)}")
        if not np.array_equal(x.lengths, self.targets.lengths):
            raise ShapeError(
                f"{name} has lengths {x.lengths}, but the targets {self.targets.lengths}"
            )
        return x.values
