"""Optimizers that divide each step by the size of past gradients."""

from __future__ import annotations

from typing import Any, ClassVar, Unpack

from deeplayer.backend.validation import checked
from deeplayer.kernels import rules
from deeplayer.optimizers.models import Models
from deeplayer.optimizers.rule import Options, Rule
from deeplayer_protocols import Array


class Adagrad(Rule):
    """s ← s + g², then w ← w − lr · g / (√s + ε) (Duchi, Hazan and Singer, 2011).

    >>> import deeplayer as dl
    >>> optimizer = dl.Adagrad(dl.Dense(4, 2), lr=0.05)
    """

    initial_state: ClassVar = {"total": 0.0}
    formula = staticmethod(rules.adagrad)

    def __init__(
        self,
        model: Models,
        lr: float = 1e-2,
        *,
        eps: float = 1e-10,
        weight_decay: float = 0.0,
        **options: Unpack[Options],
    ) -> None:
        self.eps = checked("eps", eps, positive=True)
        super().__init__(model, lr, weight_decay=weight_decay, **options)

    def coefficients(self, lr: Array, step: Array) -> tuple[Any, ...]:
        return lr, self.eps


class RMSProp(Rule):
    """s ← α s + (1 − α) g², then w ← w − lr · g / (√s + ε) (Tieleman and Hinton, 2012).

    >>> import deeplayer as dl
    >>> optimizer = dl.RMSProp(dl.Dense(4, 2), lr=1e-3, alpha=0.9)
    """

    initial_state: ClassVar = {"square": 0.0}
    formula = staticmethod(rules.rms_prop)

    def __init__(
        self,
        model: Models,
        lr: float = 1e-2,
        alpha: float = 0.99,
        eps: float = 1e-8,
        *,
        weight_decay: float = 0.0,
        **options: Unpack[Options],
    ) -> None:
        self.alpha = checked("alpha", alpha, 1)
        self.eps = checked("eps", eps, positive=True)
        super().__init__(model, lr, weight_decay=weight_decay, **options)

    def coefficients(self, lr: Array, step: Array) -> tuple[Any, ...]:
        return lr, 1 - self.alpha, self.eps


class Adam(Rule):
    """w ← w − lr · m / (√s + ε), where m and s are running means of g and g², corrected for their
    start at zero (Kingma and Ba, 2015).

    >>> import deeplayer as dl
    >>> optimizer = dl.Adam(dl.Dense(4, 2), lr=3e-4, clip_norm=1.0)
    """

    initial_state: ClassVar = {"mean": 0.0, "square": 0.0}
    formula = staticmethod(rules.adam)
    _default_decay: ClassVar = 0.0

    def __init__(
        self,
        model: Models,
        lr: float = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        *,
        weight_decay: float | None = None,
        **options: Unpack[Options],
    ) -> None:
        self.betas = checked("beta 1", betas[0], 1), checked("beta 2", betas[1], 1)
        self.eps = checked("eps", eps, positive=True)
        decay = self._default_decay if weight_decay is None else weight_decay
        super().__init__(model, lr, weight_decay=decay, **options)

    def coefficients(self, lr: Array, step: Array) -> tuple[Any, ...]:
        return rules.adam_coefficients(lr, step, self.betas, self.eps)


class AdamW(Adam):
    """`Adam` whose decay shrinks the weights directly (Loshchilov and Hutter, 2019).

    `weight_decay` is 0.01 by default.

    >>> import deeplayer as dl
    >>> optimizer = dl.AdamW(dl.Dense(4, 2), weight_decay=0.1)
    """

    decoupled_decay = True
    _default_decay: ClassVar = 0.01
