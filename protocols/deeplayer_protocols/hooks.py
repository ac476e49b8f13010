"""The hook through which a numerics package plugs in replay, and the values that record calls."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, Protocol, TypeVar

from . import calls
from .mode import training
from .values import scale

if TYPE_CHECKING:
    from .layer import Layer

Recorded = TypeVar("Recorded", covariant=True)


class Engine:
    """Runs replayable layers. This one uses plain Python; a subclass may compile them."""

    def fuse(self, layers: tuple[Layer, ...], first_index: int, /) -> Layer | None:
        """Return one layer that acts as `Stages(layers, first_index)`, or `None` for no fusion."""
        return None

    def run_pass(self, method: Callable[..., Any], layer: Layer, /, *arguments: Any) -> Any:
        """Return `method(layer, *arguments)`, a pass of a composite that is not a chain."""
        return method(layer, *arguments)

    def learn(self, layer: Layer, examples: Any, loss: Layer, lr: float, /) -> Any:
        """Ask `layer` for the output change `-lr * derivative`, and return the loss before it."""
        with training():
            result, aux = calls.inspectable_apply(layer, "", examples)
            value, derivative = calls.inspectable_apply(loss, "", result)
            layer.move(calls.parameter_adjustment(layer, "", examples, aux, scale(derivative, -lr)))
        return value

    def iterate(self, step: Callable[..., Any], state: Any, count: int, /) -> tuple[Any, Any]:
        """`state, item = step(state, None)`, `count` times. Return the state and the items."""
        items = []
        for _ in range(count):
            state, item = step(state, None)
            items.append(item)
        return state, tuple(items)

    def iterate_back(self, step: Callable[..., Any], state: Any, items: Sequence[Any], /) -> Any:
        """`state, _ = step(state, item)` for the items of `iterate`, from the last."""
        for item in reversed(items):
            state, _ = step(state, item)
        return state

    def check_table(self, layer: Layer, table: Any, /) -> None:
        """Raise a `ValueError` if the columns of `table` do not suit `layer`."""

    def separate(self, result: Any, /, *others: Any) -> Any:
        """Return `result`, with a copy of each array in it that shares memory with `others`."""
        return result


engine = Engine()
"""Assign a subclass's instance to replace it."""


class Recorder(Protocol[Recorded]):
    """A value, such as a tensor on a tape, that takes over the calls of layers on it."""

    def record_layer(self, layer: Layer, /) -> Recorded: ...


class _SpecialInputs(dict[type, bool]):
    def __missing__(self, kind: type) -> bool:
        self[kind] = hasattr(kind, "record_layer") or hasattr(kind, "__arrow_c_stream__")
        return self[kind]


special_inputs = _SpecialInputs()
"""`special_inputs[type(x)]` says whether `x` is a `Recorder` or a table."""
