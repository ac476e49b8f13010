"""Watch one forward pass, to learn what each layer inside a model is given and gives."""

from __future__ import annotations

import copy
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from itertools import product
from typing import Any

from .layer import Layer
from .trees import dotted, named_leaves


@dataclass
class Call:
    """One call of a layer, with the calls that it made."""

    layer: Layer
    input: Any
    path: str = ""
    output: Any = None
    inner: list[Call] = field(default_factory=list)
    unvisited: dict[int, deque[str]] | None = None
    """By each sublayer's id, those of its names that no inner call has taken yet."""


def sublayers(layer: Layer) -> list[tuple[str, Layer]]:
    """The named children of `layer`, or if it lists none, the layers among its attributes."""
    if layer.children():
        return layer.named_children()
    attributes = (leaf for name, value in vars(layer).items() for leaf in named_leaves(value, name))
    return [(name, leaf) for name, leaf in attributes if isinstance(leaf, Layer)]


def watch(call: Call, shared: Iterable[object] = ()) -> None:
    """Make `call` on a copy of its layer, and fill in its output and inner calls.

    The objects in `shared` are not copied. A layer that is called again and again, as in `Repeat`,
    is listed once. If a layer raises, the calls up to and including that one stay filled in.
    """
    copies: dict[int, Any] = {id(value): value for value in shared}
    twin = copy.deepcopy(call.layer, copies)
    stack = [call]
    spied = list(
        product(_iterate_descendants(call.layer, {id(call.layer)}), ("apply", "inspectable_apply"))
    )
    for layer, name in spied:
        method = getattr(copies[id(layer)], name)
        vars(copies[id(layer)])[name] = _wrap_method(layer, name, method, stack)
    try:
        call.output = twin(copy.deepcopy(call.input))
    finally:
        for layer, name in spied:  # Each is a reference cycle, which would keep the weights.
            vars(copies[id(layer)]).pop(name, None)


def _iterate_descendants(layer: Layer, seen: set[int]) -> Iterator[Layer]:
    # A derived layer traces its children, and a watched child could not be traced.
    for _, child in () if hasattr(layer, "_is_inlined") else sublayers(layer):
        if id(child) not in seen:
            seen.add(id(child))
            yield child
            yield from _iterate_descendants(child, seen)


def _wrap_method(
    layer: Layer, name: str, method: Callable[[Any], Any], stack: list[Call]
) -> Callable[[Any], Any]:
    def watched(x: Any) -> Any:
        parent = stack[-1]
        if parent.layer is layer:  # one of the layer's methods calls the other
            return method(x)
        if parent.unvisited is None:
            parent.unvisited = {}
            for name_in_parent, child in sublayers(parent.layer):
                parent.unvisited.setdefault(id(child), deque()).append(name_in_parent)
        call = Call(layer, None)
        if names := parent.unvisited.setdefault(id(layer), deque([""])):
            call = Call(layer, copy.deepcopy(x), dotted(parent.path, names.popleft()))
            parent.inner.append(call)
        stack.append(call)
        try:
            result = method(x)
        finally:
            stack.pop()
        has_aux = name == "inspectable_apply" and isinstance(result, tuple) and result
        call.output = result[0] if has_aux else result
        return result

    return watched
