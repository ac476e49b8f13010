"""A step size for each weight, which grows while the gradient keeps its sign."""

from __future__ import annotations

from typing import Any, ClassVar, Unpack

import numpy as np

from deeplayer.backend.errors import BMLSError
from deeplayer.backend.validation import checked
from deeplayer.kernels.rules import flush_subnormal
from deeplayer.optimizers.models import Models
from deeplayer.optimizers.rule import Options, Rule
from deeplayer_protocols import Array

# Without a floor a step would shrink to zero, from where no factor brings it back.
_LEAST_GAIN = 1e-4
_LEAST_RATE = 1e-30  # so that a rate of zero can be divided by


def _adaptive_step(
    gain: Any,
    previous: Any,
    change: Any,
    gradient: Any,
    lr: Any,
    momentum: Any,
    increase: Any,
    decrease: Any,
    max_step: Any,
    step: Any,
) -> tuple[Any, Any, Any, Any]:
    keeps_sign = ((gradient > 0) & (previous > 0)) | ((gradient < 0) & (previous < 0))
    gain = gain * np.where(step == 1, 1, np.where(keeps_sign, increase, decrease))
    max_gain = max_step / np.maximum(lr, _LEAST_RATE)
    gain = np.maximum(gain, _LEAST_GAIN)
    gain = np.minimum(gain, max_gain)
    change = flush_subnormal(momentum * change - lr * gain * gradient)
    return gain, gradient, change, change


class AdaptiveStep(Rule):
    """Δ ← μ Δ − η g, then w ← w + Δ, with a step η for each weight.

    η is `lr` at first. Before each later update it is multiplied by `increase` if the gradient has
    kept its sign, and by `decrease` otherwise. It stays between `lr` / 10,000 and `max_step`. It
    scales only the new gradient, and not the momentum term.

    The rule is that of Lopes, Ribeiro and Gonçalves (2012). It is meant for full or large batches:
    where noise decides the signs, the steps shrink.

    >>> import deeplayer as dl
    >>> layer = dl.Dense(1, 1, bias=False, initializer=dl.Constant(0))
    >>> optimizer = dl.AdaptiveStep(layer, lr=1.0, momentum=0.0)
    >>> for _ in range(2):
    ...     optimizer.step({"weight": [[1.0]]})
    >>> layer.weight.value
    array([[-2.2]], dtype=float32)
    """

    initial_state: ClassVar = {"gain": 1.0, "previous": 0.0, "change": 0.0}
    formula = staticmethod(_adaptive_step)

    def __init__(
        self,
        model: Models,
        lr: float = 0.1,
        momentum: float = 0.5,
        *,
        increase: float = 1.2,
        decrease: float = 0.8,
        max_step: float = 10.0,
        weight_decay: float = 0.0,
        **options: Unpack[Options],
    ) -> None:
        self.momentum = checked("momentum", momentum, 1)
        self.increase = checked("increase", increase)
        self.decrease = checked("decrease", decrease, positive=True)
        if not self.decrease <= 1 <= self.increase:
            raise BMLSError(f"decrease ≤ 1 ≤ increase must hold, got {decrease} and {increase}")
        self.max_step = checked("max_step", max_step, positive=True)
        super().__init__(model, lr, weight_decay=weight_decay, **options)

    def coefficients(self, lr: Array, step: Array) -> tuple[Any, ...]:
        return lr, self.momentum, self.increase, self.decrease, self.max_step, step
