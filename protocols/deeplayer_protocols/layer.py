"""The `Layer` protocol: three methods to write, and everything that follows from them."""

from __future__ import annotations

import inspect
import math
from abc import ABC, abstractmethod
from typing import TYPE_CHECKING, Any, ClassVar, Generic, Never, Protocol, overload

from . import calls, hooks, overrides, wrapping
from .describe import describe
from .errors import LayerError, locate
from .hooks import Recorded, Recorder, special_inputs
from .values import assigned
from .variables import O2, A, I, O, X, dI, dO, dO2
from .widths import Layout, invalidate_widths

if TYPE_CHECKING:
    from .chain import Chain
    from .frozen import Frozen
    from .function import Loss

# The layers that methods of `Layer` build are its subclasses, so their modules enter them here.
COMBINATORS: dict[str, Any] = {}

_HOW_TO_FREEZE = "use layer.frozen() in its place, or set trainable = False on each Parameter"
_FOREIGN_SWITCHES = {
    "trainable": _HOW_TO_FREEZE,
    "requires_grad": _HOW_TO_FREEZE,
    "frozen": _HOW_TO_FREEZE,
    "training": "use `with dl.training(False):`, or layer.frozen()",
}


class KeepsShape:
    """Marks a layer whose output has its input's shape, so that `>>` keeps the static rank.

    Subclass `Preserving`, which carries this mark. It is not generic, because type checkers
    resolve the overloads of `>>` to `Any` when it is.
    """


class _HasRank(Protocol):
    @property
    def ndim(self) -> int: ...


class _GivesArrays(Protocol):
    # Spelled without Any, which would make pyright find the overloads of `>>` ambiguous.
    def apply(self, x: Never, /) -> _HasRank: ...


class Layer(ABC, Generic[I, O, A, X, dI, dO]):
    """A differentiable function with parameters: `Layer[Input, Output, Adjustment, AuxiliaryData]`.

    Write `inspectable_apply`, `adjustment` and `move`. Two more type arguments give the gradients
    of the input and the output, where they are not of the input's and the output's own types.

    >>> import deeplayer as dl
    >>> class Scale(dl.Layer[float, float, float, None]):
    ...     def __init__(self, factor: float) -> None:
    ...         self.factor = factor
    ...     def inspectable_apply(self, x: float) -> tuple[float, None]:
    ...         return self.factor * x, None
    ...     def adjustment(self, x: float, aux: None, gradient: float) -> tuple[float, float]:
    ...         return gradient * x, gradient * self.factor
    ...     def move(self, adjustment: float) -> None:
    ...         self.factor += adjustment
    >>> model = Scale(2.0) >> Scale(5.0)
    >>> model, model(3.0)
    (Scale(2.0) >> Scale(5.0), 30.0)

    The class keyword `replayable=True` promises that the methods call only kernels and the layer's
    children, so that their work can be recorded once and replayed without them.
    """

    input_width: int | None = None
    """The size of the input's axis 1, or of a sequence's features, if fixed. `>>` checks it."""
    output_width: int | None = None
    """The same for the output."""
    keeps_width: bool = False
    """Whether the output's width is always the input's."""

    _input_layout: ClassVar[Layout] = Layout.ANY
    _output_layout: ClassVar[Layout | None] = Layout.ANY  # None: always the input's
    _is_composite: ClassVar[bool] = False
    _declarer: ClassVar[type | None] = None  # the nearest class that said replayable=True
    _replayable: ClassVar[bool] = False
    _keeps_forward: ClassVar[bool] = True  # whether inherited widths can be trusted
    _methods: ClassVar[frozenset[str]] = frozenset()

    @abstractmethod
    def inspectable_apply(self, x: I, /) -> tuple[O, X]:
        """Return the result, and whatever the backward pass will want to know of this call."""

    @abstractmethod
    def adjustment(self, x: I, aux: X, gradient: dO, /) -> tuple[A, dI]:
        """Return `gradient` times the Jacobian, for the parameters and for the input."""

    @abstractmethod
    def move(self, adjustment: A, /) -> None:
        """Add `adjustment` to the parameters."""

    def apply(self, x: I, /) -> O:
        """Return the result alone."""
        return wrapping.apply_without_aux(self, x)  # type: ignore[no-any-return]

    def aux_data(self, x: I, /) -> X:
        """Return the auxiliary data alone."""
        return self.inspectable_apply(x)[1]

    def backprop(self, x: I, aux: X, gradient: dO, /) -> dI:
        """Return the input's gradient alone. A frozen layer calls only this."""
        return calls.require_pair(self.adjustment(x, aux, gradient), "adjustment")[1]

    def parameter_adjustment(self, x: I, aux: X, gradient: dO, /) -> A:
        """Return the parameters' adjustment alone: all that training needs of a first stage."""
        adjustment: A = calls.adjustment(self, "", x, aux, gradient)[0]
        return adjustment

    def learn(self, examples: I, loss: Loss[O, dO], lr: float = 0.01) -> float:
        """Take one step of gradient descent on `loss`, and return the loss before the step."""
        if not hasattr(loss, "inspectable_apply") or isinstance(loss, type):
            raise LayerError(f"learn needs a loss that holds its target, like MSE(y), not {loss!r}")
        if not math.isfinite(lr):
            raise LayerError(f"the learning rate must be finite, not {lr}")
        if special_inputs[type(examples)]:
            hooks.engine.check_table(self, examples)
        return float(hooks.engine.learn(self, examples, loss, lr))

    def frozen(self) -> Frozen[I, O, X, dI, dO]:
        """Return a view of this layer that passes gradients on, and never trains or moves."""
        frozen: Frozen[I, O, X, dI, dO] = COMBINATORS["frozen"](self)
        return frozen

    def children(self) -> tuple[Layer, ...]:
        """Return the layers that this one is made of, in order."""
        return ()

    def named_children(self) -> list[tuple[str, Layer]]:
        """Return the children, each with the name that it has in dotted paths."""
        return [(str(index), child) for index, child in enumerate(self.children())]

    @overload
    def __call__(self, x: I, /) -> O: ...
    @overload
    def __call__(self, x: Recorder[Recorded], /) -> Recorded: ...
    def __call__(self, x: Any, /) -> Any:
        if (intercept := calls.INTERCEPTOR.get()) is not None:
            return intercept(self, x)
        if special_inputs[type(x)]:
            if hasattr(x, "record_layer"):
                return x.record_layer(self)
            hooks.engine.check_table(self, x)
        try:  # `calls.apply`, inlined: a small model's call takes two microseconds.
            return self.apply(x)
        except ValueError as error:
            raise locate(error, self)  # noqa: B904 (locate keeps the cause)

    @overload
    def __rshift__(self: _GivesArrays, other: KeepsShape, /) -> Chain[I, O, dI, dO]: ...
    @overload
    def __rshift__(self, other: Layer[O, O2, Any, Any, dO, dO2], /) -> Chain[I, O2, dI, dO2]: ...
    def __rshift__(self, other: Any, /) -> Any:
        return COMBINATORS[">>"](self, other)

    def __repr__(self) -> str:
        return describe(self)

    def __init_subclass__(cls, replayable: bool | None = None, **keywords: Any) -> None:
        super().__init_subclass__(**keywords)
        if replayable is not None:
            cls._declarer = cls if replayable else None
        if replayable and not cls._is_composite:
            wrapping.wrap_methods(cls)
        overrides.retire_shortcuts(cls, Layer)
        changed = overrides.overridden(cls, cls._declarer) if cls._declarer else set()
        if cls._declarer and not cls._is_composite:
            # A property may stand in for a weight or a setting, and a replay would read it once.
            changed |= overrides.new_properties(cls, cls._declarer)
        cls._replayable = cls._declarer is not None and not changed
        cls._keeps_forward = not changed & {"inspectable_apply", "apply"}
        cls._methods = overrides.method_names(cls._declarer or cls)
        overrides.record_library_methods(cls)

    if not TYPE_CHECKING:  # a visible __setattr__ would make checkers accept any attribute

        def __setattr__(self, name, value):
            if name in _FOREIGN_SWITCHES:
                _refuse_foreign_switch(self, name, value)
            invalidate_widths(self)
            if name in self.__dict__ and self._declarer is not None:
                value = assigned(self.__dict__[name], value)
            super().__setattr__(name, value)

        def __class_getitem__(cls, arguments):
            # `typing` does not resolve a default that names another variable, as dI = I does.
            given = arguments if isinstance(arguments, tuple) else (arguments,)
            bound = dict(zip(cls.__parameters__, given, strict=False))
            for variable in cls.__parameters__[len(given) :]:
                if not getattr(variable, "has_default", bool)():
                    break
                bound[variable] = bound.get(variable.__default__, variable.__default__)
            return super().__class_getitem__((*given, *list(bound.values())[len(given) :]))


def _refuse_foreign_switch(layer: Layer, name: str, value: object) -> None:
    """Refuse an assignment that freezes a layer or sets its mode elsewhere, and is ignored here."""
    is_declared = getattr(type(layer), name, None) is not getattr(Layer, name, None)
    is_own_attribute = is_declared or name in vars(layer) or _is_being_made(layer)
    if not is_own_attribute and (value is True if name == "frozen" else not value):
        raise AttributeError(
            f"{type(layer).__name__}.{name} = {value!r} has no effect: {_FOREIGN_SWITCHES[name]}"
        )


def _is_being_made(layer: Layer) -> bool:
    """Whether the caller runs inside `layer.__init__`."""
    frame = inspect.currentframe()
    while frame is not None:
        code = frame.f_code
        is_constructor = code.co_name == "__init__" and code.co_argcount > 0
        if is_constructor and frame.f_locals.get(code.co_varnames[0]) is layer:
            return True
        frame = frame.f_back
    return False


def is_replayable(layer: Layer) -> bool:
    """Whether `layer` and all in it keep, with no override, the promise of `replayable=True`."""
    return has_declared_methods(layer) and all(map(is_replayable, layer.children()))


def has_declared_methods(layer: Layer) -> bool:
    """Whether `layer` itself is replayable, with no method overridden, assigned or patched."""
    return (
        layer._replayable
        and layer._methods.isdisjoint(vars(layer))
        and overrides.has_library_methods(type(layer))
    )


def require_layer(value: object) -> None:
    """Refuse anything but a layer, with a hint for common mistakes."""
    if isinstance(value, Layer):
        return
    if isinstance(value, type) and issubclass(value, Layer):
        raise TypeError(f"{value.__name__} is a class, not a layer: write {value.__name__}(...)")
    raise TypeError(f"expected a Layer, not {type(value).__name__}")
