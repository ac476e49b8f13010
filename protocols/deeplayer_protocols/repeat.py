"""One set of weights, applied several times."""

import operator
from typing import Any, Generic

from . import calls, hooks
from .composite import Wrapper
from .errors import LayerError
from .layer import Layer, require_layer
from .values import NoAdjustment, add
from .variables import A, I, dI
from .widths import Widths, widths_in_series

Steps = tuple[Any, ...]


class Repeat(Wrapper[I, I, A, Steps, dI, dI], Generic[I, A, dI], replayable=True):
    """`layer` applied `times` times. The adjustment is the layer's own, summed over the steps.

    >>> import deeplayer as dl
    >>> model = dl.Repeat(dl.Dense(4, 4) >> dl.Tanh(), 10)
    >>> list(dl.parameters(model))
    ['0.weight', '0.bias']
    """

    def __init__(self, layer: Layer[I, I, A, Any, dI, dI], times: int) -> None:
        require_layer(layer)
        self.inner = layer
        self.times = operator.index(times)
        if self.times < 0:
            raise LayerError(f"Repeat needs times >= 0, not {times}")
        self.widths()

    @property
    def layer(self) -> Layer[I, I, A, Any, dI, dI]:
        return self.inner

    def widths(self) -> Widths:
        return widths_in_series([self.inner] * min(self.times, 2))

    def apply(self, x: I, /) -> I:
        def step(x: I, _: None) -> tuple[I, None]:
            return calls.apply(self.inner, "", x), None

        result: I = hooks.engine.iterate(step, x, self.times)[0] if self.times else _copy(x)
        return result

    def inspectable_apply(self, x: I, /) -> tuple[I, Steps]:
        def step(x: I, _: None) -> tuple[I, Any]:
            result, aux = calls.inspectable_apply(self.inner, "", x)
            return result, (x, aux)

        result, aux = hooks.engine.iterate(step, x, self.times)
        return result if self.times else _copy(x), aux

    def adjustment(self, x: I, aux: Steps, gradient: dI, /) -> tuple[A, dI]:
        def step(state: tuple[Any, dI], saved: tuple[I, Any]) -> tuple[Any, None]:
            adjustment, backprop = calls.adjustment(self.inner, "", saved[0], saved[1], state[1])
            return (add(state[0], adjustment), backprop), None

        total, gradient = hooks.engine.iterate_back(step, (NoAdjustment(), gradient), aux)
        return total, gradient if self.times else _copy(gradient)

    def backprop(self, x: I, aux: Steps, gradient: dI, /) -> dI:
        def step(gradient: dI, saved: tuple[I, Any]) -> tuple[dI, None]:
            return calls.backprop(self.inner, "", saved[0], saved[1], gradient), None

        gradient = hooks.engine.iterate_back(step, gradient, aux)
        return gradient if self.times else _copy(gradient)


def _copy[T](x: T) -> T:
    """The result of no steps, which the caller may write into."""
    copied: T = hooks.engine.separate(x, x)
    return copied
