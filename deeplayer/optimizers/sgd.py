"""Gradient descent, plain and with momentum."""

from __future__ import annotations

from typing import Any, ClassVar, Unpack

from deeplayer.backend.validation import checked
from deeplayer.kernels import rules
from deeplayer.optimizers.models import Models
from deeplayer.optimizers.rule import Options, Rule
from deeplayer_protocols import Array


class SGD(Rule):
    """w ← w − lr · g. It takes `Rule`'s options.

    >>> import deeplayer as dl
    >>> layer = dl.Dense(1, 1, bias=False, initializer=dl.Constant(1))
    >>> dl.SGD(layer, lr=0.25).step({"weight": [[2.0]]})
    >>> layer.weight.value
    array([[0.5]], dtype=float32)
    """

    formula = staticmethod(rules.sgd)


class Momentum(Rule):
    """v ← μ v + g, then w ← w − lr · v, or with `nesterov` w ← w − lr · (g + μ v).

    >>> import deeplayer as dl
    >>> optimizer = dl.Momentum(dl.Dense(4, 2), lr=0.1, nesterov=True, weight_decay=1e-4)
    """

    initial_state: ClassVar = {"velocity": 0.0}
    formula = staticmethod(rules.momentum)

    def __init__(
        self,
        model: Models,
        lr: float = 1e-3,
        momentum: float = 0.9,
        *,
        nesterov: bool = False,
        weight_decay: float = 0.0,
        **options: Unpack[Options],
    ) -> None:
        self.momentum, self.nesterov = checked("momentum", momentum, 1), nesterov
        super().__init__(model, lr, weight_decay=weight_decay, **options)

    def coefficients(self, lr: Array, step: Array) -> tuple[Any, ...]:
        return lr, self.momentum, float(self.nesterov)
