"""Layers with nothing to learn: functions and losses."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any, ClassVar, Generic

from .layer import Layer
from .values import NoAdjustment, scale
from .variables import I, O, X, dI, dO

_OMITTED: Any = object()


class Function(Layer[I, O, NoAdjustment, X, dI, dO], Generic[I, O, X, dI, dO]):
    """A layer without parameters: `Function[Input, Output, AuxiliaryData]`.

    Write `inspectable_apply`, and either `backprop` or `adjustment`.

    >>> import deeplayer as dl
    >>> class Square(dl.Function[float, float, None]):
    ...     def inspectable_apply(self, x: float) -> tuple[float, None]:
    ...         return x * x, None
    ...     def backprop(self, x: float, aux: None, gradient: float) -> float:
    ...         return 2 * x * gradient
    >>> Square().adjustment(3.0, None, 1.0)
    (NoAdjustment(), 6.0)
    """

    def adjustment(self, x: I, aux: X, gradient: dO, /) -> tuple[NoAdjustment, dI]:
        if type(self).backprop is Layer.backprop:
            raise TypeError(f"{type(self).__name__} must define `backprop` or `adjustment`")
        return NoAdjustment(), self.backprop(x, aux, gradient)

    def move(self, adjustment: NoAdjustment, /) -> None:
        """Do nothing."""


def is_fixed(layer: Layer) -> bool:
    """Whether `layer` surely has nothing to learn: a subclass may give a function a `move`."""
    return type(layer).move is Function.move and "move" not in vars(layer)


class Lambda(Function[I, O, None, dI, dO], Generic[I, O, dI, dO]):
    """A layer from two plain functions: `forward(x)`, and `backward(x, gradient)`.

    Without `backward`, `forward` is NumPy that is traced and differentiated, as a `Derived`'s is.

    >>> import deeplayer as dl, math
    >>> sine = dl.Lambda(math.sin, lambda x, gradient: gradient * math.cos(x))
    >>> sine(0.0), sine.backprop(0.0, None, 2.0)
    (0.0, 2.0)
    """

    derived_class: ClassVar[type[Any] | None] = None
    """Hook: the subclass that derives `backward`, which a numerics package supplies."""

    if not TYPE_CHECKING:  # A checker would take the type arguments from here, not from `__init__`.

        def __new__(cls, forward=_OMITTED, backward=_OMITTED, *_, **__):
            is_derived = cls is Lambda and forward is not _OMITTED and backward is _OMITTED
            return super().__new__((is_derived and cls.derived_class) or cls)

    def __init__(
        self, forward: Callable[[I], O], backward: Callable[[I, dO], dI] = _OMITTED
    ) -> None:
        if backward is _OMITTED:
            raise TypeError(f"{type(self).__name__} needs `backward`; only dl.Lambda derives it")
        self.forward = forward
        self.backward = backward

    def inspectable_apply(self, x: I, /) -> tuple[O, None]:
        return self.forward(x), None

    def backprop(self, x: I, aux: None, gradient: dO, /) -> dI:
        return self.backward(x, gradient)


class Loss(Function[I, float, dI, dI, float], Generic[I, dI]):
    """A function that holds its target: `Loss[Prediction]`.

    Write `inspectable_apply`, which returns the mean loss and its derivative.

    >>> import deeplayer as dl
    >>> class Distance(dl.Loss[float]):
    ...     def __init__(self, target: float) -> None:
    ...         self.target = target
    ...     def inspectable_apply(self, x: float) -> tuple[float, float]:
    ...         return (x - self.target) ** 2, 2 * (x - self.target)
    >>> Distance(1.0)(4.0), Distance(1.0).aux_data(4.0)
    (9.0, 6.0)
    """

    def backprop(self, x: I, aux: dI, gradient: float, /) -> dI:
        return scale(aux, gradient)
