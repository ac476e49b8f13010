"""Finding out how a layer exports."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, TypeVar

from deeplayer.interop.onnx.errors import ExportError
from deeplayer_protocols import Layer, overrides

Exporter = Callable[[Any, Any, Any], Any]
E = TypeVar("E", bound=Exporter)

EXPORTERS: dict[type, Exporter] = {}

# Replacing any other method may change the result, for the forward pass may call it.
_NOT_FORWARD = {"adjustment", "backprop", "parameter_adjustment", "distribute", "aux_data"}
_NOT_FORWARD |= {"move", "split", "join", "learn", "frozen", "widths", "__getstate__"}


def exporter(*kinds: type[Layer]) -> Callable[[E], E]:
    """Register `function(layer, graph, x)` for layers whose class you cannot give a `to_onnx`.

    >>> import deeplayer as dl, numpy as np
    >>> from deeplayer.interop.onnx import exporter, to_onnx
    >>> class Negate(dl.PreservingFunction):
    ...     def inspectable_apply(self, x): return -x, None
    ...     def backprop(self, x, aux, gradient): return -gradient
    >>> @exporter(Negate)
    ... def negate(layer, graph, x):
    ...     return graph.node("Neg", x)
    >>> to_onnx(Negate(), np.ones((1, 3))).graph.node[0].op_type
    'Neg'
    """
    if not kinds or not all(isinstance(kind, type) and issubclass(kind, Layer) for kind in kinds):
        raise TypeError(f"write @exporter(SomeLayerClass); it was given {kinds}")

    def register(function: E) -> E:
        EXPORTERS.update(dict.fromkeys(kinds, function))
        return function

    return register


def nearest(kind: type) -> tuple[type, Exporter]:
    """The first of a class and its bases that says how it exports, and what it says."""
    for base in kind.__mro__:
        if found := EXPORTERS.get(base, vars(base).get("to_onnx")):
            return base, found
    raise ExportError(
        f"it does not say how it exports: give {kind.__name__} a method to_onnx(self, graph, x), "
        f"or register a function with @exporter({kind.__name__})"
    )


def find_exporter(layer: Layer) -> Exporter:
    """The layer's exporter, unless that was written for another forward pass than it has."""
    owner, found = nearest(type(layer))
    # What the owner leaves abstract, its exporter must expect from subclasses.
    abstract: frozenset[str] = getattr(owner, "__abstractmethods__", frozenset())
    replaced = overrides.overridden(type(layer), owner) - abstract
    replaced |= overrides.method_names(owner) & vars(layer).keys()
    if changed := sorted(replaced - _NOT_FORWARD):
        raise ExportError(
            f"it overrides {' and '.join(changed)} of {owner.__name__}, whose export would ignore "
            "that: give its class a method to_onnx(self, graph, x), which may call "
            f"graph.export_as({owner.__name__}, self, x)"
        )
    return found
