"""A layer that passes gradients on and does not learn."""

from typing import Any, Generic, Self

from . import calls
from .chain import operand
from .function import Function
from .layer import COMBINATORS, Layer, require_layer
from .mode import training
from .values import NoAdjustment
from .variables import I, O, X, dI, dO
from .widths import DerivedWidths, Widths, widths_of


class Frozen(DerivedWidths, Function[I, O, X, dI, dO], Generic[I, O, X, dI, dO], replayable=True):
    """What `layer.frozen()` returns: a view of `inner` that shares its weights.

    It runs outside the training mode, calls only `backprop`, and never moves.

    >>> import deeplayer as dl
    >>> dl.Dense(3, 2).frozen() >> dl.Tanh()
    Dense(3, 2).frozen() >> Tanh()
    """

    def __init__(self, inner: Layer[I, O, Any, X, dI, dO]) -> None:
        require_layer(inner)
        self.inner = inner

    def inspectable_apply(self, x: I, /) -> tuple[O, X]:
        with training(False):
            return calls.inspectable_apply(self.inner, "", x)

    def apply(self, x: I, /) -> O:
        with training(False):
            result: O = calls.apply(self.inner, "", x)
        return result

    def backprop(self, x: I, aux: X, gradient: dO, /) -> dI:
        with training(False):
            result: dI = calls.backprop(self.inner, "", x, aux, gradient)
        return result

    def parameter_adjustment(self, x: I, aux: X, gradient: dO, /) -> NoAdjustment:
        return NoAdjustment()

    def frozen(self) -> Self:
        return self

    def unfrozen(self) -> Layer[I, O, Any, X, dI, dO]:
        """Return the live layer."""
        return self.inner

    def children(self) -> tuple[Layer, ...]:
        return (self.inner,)

    def named_children(self) -> list[tuple[str, Layer]]:
        return [("", self.inner)]

    def widths(self) -> Widths:
        return widths_of(self.inner)

    def __repr__(self) -> str:
        return f"{operand(self.inner)}.frozen()"


COMBINATORS["frozen"] = Frozen
