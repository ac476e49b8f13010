"""`GraphLayer`: a whole `Layer` from a forward pass over tensors."""

from __future__ import annotations

import threading
import weakref
from collections.abc import Callable
from typing import Any, Generic

from deeplayer.backend.devices import is_array
from deeplayer.backend.models import walk
from deeplayer.derivatives.own_parameters import OwnParameters, find_parts, format_path
from deeplayer.graph.tape import PENDING, Adjustments, ComputationGraph, GraphError
from deeplayer.graph.tensor import Parameter, Tensor, data_of, gradient_of, pass_on, tensor_of
from deeplayer_protocols import Composite, Layer, add, flatten, map_leaves
from deeplayer_protocols.variables import I, O

Backward = Callable[[Any], tuple[Any, Any]]

# A backward pass borrows the `grad` of parameters, which other threads may share.
_BORROWING = threading.RLock()


class GraphLayer(Composite[I, O, tuple[Any, ...], Backward, Any, Any], Generic[I, O]):
    """Write `forward` over tensors, with any loops and branches, and the rest is derived.

    Float arrays in the input arrive as tensors, and all else as it is. `Parameter`s and layers
    among the attributes, or in lists and dicts there, are trained.

    >>> import deeplayer as dl, deeplayer.graph as mn, numpy as np
    >>> class Halve(mn.GraphLayer):
    ...     def __init__(self):
    ...         self.factor = mn.Parameter(0.5)
    ...     def forward(self, x):
    ...         while abs(x.data).max() > 1:
    ...             x = x * self.factor
    ...         return x
    >>> y, aux = (layer := Halve()).inspectable_apply(np.array([3.0]))
    >>> y, layer.adjustment(np.array([3.0]), aux, np.ones(1))
    (array([0.75]), (({'factor': array(3.)},), array([0.25])))

    The adjustment is a dict for its own parameters, then an entry for each layer in it.
    """

    __slots__ = ("_own",)  # kept out of __dict__, and so out of copies and pickles
    _own: Layer
    _captures_weights = False  # A program may give a parameter new `data` before every step.

    def forward(self, x: Any, /) -> Any:
        raise NotImplementedError(f"{type(self).__name__} must define `forward`")

    def own_parameters(self) -> dict[str, Parameter]:
        """The trainable ones that are not inside its layers, each once, by dotted name."""
        found = {id(p): (name, p) for name, p in self._parts() if isinstance(p, Parameter)}
        return {name: p for name, p in found.values() if p.trainable}

    def named_children(self) -> list[tuple[str, Layer]]:
        if not hasattr(self, "_own"):
            object.__setattr__(self, "_own", _OwnWeights(self))
        return [("", self._own), *((n, x) for n, x in self._parts() if isinstance(x, Layer))]

    def children(self) -> tuple[Layer, ...]:
        return tuple(child for _, child in self.named_children())

    def __getstate__(self) -> dict[str, Any]:
        return vars(self)

    def _parts(self) -> list[tuple[str, Any]]:
        return [(format_path(path), part) for path, part in find_parts(self)]

    def inspectable_apply(self, x: I, /) -> tuple[O, Backward]:
        graph, inputs = ComputationGraph(Adjustments()), map_leaves(tensor_of, x)
        with graph.current():
            result = self.forward(inputs)

        def backward(gradient: Any) -> tuple[Any, Any]:
            weights = [p for _, p in walk(self) if isinstance(p, Parameter)]
            borrowed = [*weights, *(t for t in flatten(inputs)[0] if isinstance(t, Tensor))]
            with _BORROWING, graph.current():
                held = [tensor._grad for tensor in borrowed]
                try:
                    for tensor in borrowed:
                        tensor.grad = None
                    graph.clear()
                    pass_on(result, gradient)
                    graph.sweep(len(graph.ops))
                    adjustment = take_adjustment(self, graph.adjustments)
                    slopes = map_leaves(gradient_of, inputs, x)
                finally:
                    for tensor, own in zip(borrowed, held, strict=True):
                        tensor.grad = own
            for stray in graph.adjustments.layers.values():
                raise GraphError(
                    f"forward calls {stray()!r}, which is none of its attributes, and so could "
                    "not be trained; make it one, or call its .frozen()"
                )
            return adjustment, slopes

        weakref.finalize(backward, graph.release).atexit = False
        return map_leaves(_copy_value, result), backward

    def adjustment(self, x: I, aux: Backward, gradient: Any, /) -> tuple[tuple[Any, ...], Any]:
        return aux(gradient)


def _copy_value(leaf: Any) -> Any:
    """The caller may keep a result, so it cannot be weights that will move."""
    data = data_of(leaf)
    return data.copy() if isinstance(leaf, Tensor) and is_array(data) else data


class _OwnWeights(OwnParameters, replayable=False):
    def get_own_parameters(self) -> dict[str, Any]:
        own: dict[str, Any] = self._owner.own_parameters()
        return own


def take_adjustment(layer: Layer, adjustments: Adjustments = PENDING) -> Any:
    """What backward passes have gathered for `layer` since it was last taken, for an optimizer.

    >>> import deeplayer as dl, deeplayer.graph as mn
    >>> layer = dl.Dense(1, 1, bias=False)
    >>> mn.backward(layer(mn.astensor([3.0])))
    >>> mn.take_adjustment(layer), mn.take_adjustment(layer)
    ({'weight': array([[3.]], dtype=float32)}, NoAdjustment())
    """
    if isinstance(layer, Composite):
        return layer.join([take_adjustment(child, adjustments) for child in layer.children()])
    total = adjustments.take(layer)
    if not isinstance(layer, _OwnWeights):
        return total
    gradients = {}
    for name, parameter in layer._owner.own_parameters().items():
        gradients[name], parameter.grad = parameter.compact_grad(), None
    return add(gradients, total)
