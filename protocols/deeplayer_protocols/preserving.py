"""Layers that take an array of any rank and give one of the same shape."""

from typing import TYPE_CHECKING, Any, Generic, overload

from .chain import Chain
from .frozen import Frozen
from .function import Function
from .layer import KeepsShape, Layer
from .values import NoAdjustment
from .variables import O2, A, Array, SomeArray, X, dI2, dO2


class Preserving(Layer[Array, Array, A, X], KeepsShape, Generic[A, X]):
    """A layer that keeps its input's shape: `Preserving[Adjustment, AuxiliaryData]`.

    A pipeline's static rank and known width pass through it, so that `Conv2d >> ReLU >> Dense`
    is an error to a type checker.
    """

    keeps_width: bool = True
    _output_layout = None

    if TYPE_CHECKING:

        @overload
        def __rshift__(self, other: KeepsShape, /) -> "PreservingChain": ...
        @overload
        def __rshift__(
            self, other: Layer[SomeArray, O2, Any, Any, dI2, dO2], /
        ) -> Chain[SomeArray, O2, dI2, dO2]: ...
        def __rshift__(self, other: Any, /) -> Any: ...  # pyright: ignore[reportIncompatibleMethodOverride]

        def frozen(self) -> "PreservingFrozen[X]": ...


class PreservingFunction(Preserving[NoAdjustment, X], Function[Array, Array, X], Generic[X]):
    """A `Function` that keeps its input's shape: `PreservingFunction[AuxiliaryData]`."""


if TYPE_CHECKING:
    # These exist to carry the mark through a checker. At run time they are Chain and Frozen.

    class PreservingChain(Preserving[tuple[Any, ...], Any], Chain[Array, Array]): ...

    class PreservingFrozen(Preserving[NoAdjustment, X], Frozen[Array, Array, X], Generic[X]): ...
