"""How a composite calls one of its children.

Each function calls the method of the same name, checks what a user's layer gave back, and puts the
layer's name and `path` on any `ValueError`, so that a mistake is reported where it was made.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Callable
from contextvars import ContextVar
from typing import TYPE_CHECKING, Any

from .errors import ShapeError, StructureError, locate
from .trees import containers, dotted, is_same_node, outline
from .values import is_nothing
from .variables import I2, O2

if TYPE_CHECKING:
    from .layer import Layer


INTERCEPTOR: ContextVar[Callable[[Layer, Any], Any] | None] = ContextVar(
    "interceptor", default=None
)
"""While it is set, it takes each call `layer(x)`. Code that is differentiated sets it."""


def apply(layer: Layer, path: str, x: Any) -> Any:
    try:
        return layer.apply(x)
    except ValueError as error:
        raise locate(error, layer, path)  # noqa: B904 (locate keeps the cause)


def inspectable_apply(layer: Layer, path: str, x: Any) -> tuple[Any, Any]:
    try:
        return require_pair(layer.inspectable_apply(x), "inspectable_apply")
    except ValueError as error:
        raise locate(error, layer, path)  # noqa: B904


def adjustment(layer: Layer, path: str, x: Any, aux: Any, gradient: Any) -> tuple[Any, Any]:
    try:
        result = layer.adjustment(x, aux, gradient)
        if not layer._replayable:
            require_gradient(x, require_pair(result, "adjustment")[1])
        return result
    except ValueError as error:
        raise locate(error, layer, path)  # noqa: B904


def backprop(layer: Layer, path: str, x: Any, aux: Any, gradient: Any) -> Any:
    try:
        result = layer.backprop(x, aux, gradient)
        if not layer._replayable:
            require_gradient(x, result)
        return result
    except ValueError as error:
        raise locate(error, layer, path)  # noqa: B904


def parameter_adjustment(layer: Layer, path: str, x: Any, aux: Any, gradient: Any) -> Any:
    try:
        return layer.parameter_adjustment(x, aux, gradient)
    except ValueError as error:
        raise locate(error, layer, path)  # noqa: B904


_PAIRS = {
    "inspectable_apply": "(result, auxiliary data)",
    "adjustment": "(adjustment, input gradient)",
}


def require_pair(result: tuple[I2, O2], method: str) -> tuple[I2, O2]:
    # Unpacking is no check: an array with two rows would pass it.
    if isinstance(result, tuple) and len(result) == 2:
        return result
    raise StructureError(f"{method} must return the pair {_PAIRS[method]}, not {outline(result)}")


def require_gradient(x: Any, gradient: Any, path: str = "") -> None:
    """Refuse a gradient whose structure or shapes are not those of the input `x`."""
    container = containers[type(x)]
    shape = _get_shape(x)
    if container is None:
        if shape is None or shape == _get_shape(gradient) or hasattr(x, "move"):
            return  # a type that moves itself may choose any type of gradient
        if is_nothing(gradient):
            return
        if _get_shape(gradient) is None and containers[type(gradient)] is None:
            return
    elif is_same_node(x, gradient):
        parts = zip(container.keys(x), container.parts(x), container.parts(gradient), strict=True)
        for key, part, part_gradient in parts:
            require_gradient(part, part_gradient, dotted(path, str(key)))
        return
    elif (
        is_nothing(x)
        or is_nothing(gradient)
        or (container.kind is list and hasattr(gradient, "shape"))  # a list read as an array
        or (dataclasses.is_dataclass(x) and dataclasses.is_dataclass(gradient))
    ):
        return
    kind = ShapeError if shape is not None and _get_shape(gradient) is not None else StructureError
    part = f" {path!r}" if path else ""
    raise kind(
        f"the backward pass gave the gradient {_describe_value(gradient)} "
        f"for the input{part} {_describe_value(x)}"
    )


def _get_shape(value: Any) -> tuple[int, ...] | None:
    return () if isinstance(value, float) else getattr(value, "shape", None)


def _describe_value(value: Any) -> str:
    shape = _get_shape(value)
    return outline(value) if shape is None else f"of shape {tuple(shape)}"
