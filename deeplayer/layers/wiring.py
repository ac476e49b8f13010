"""Layers that route values and compute nothing of their own."""

from __future__ import annotations

from collections.abc import Callable, Hashable
from typing import Any, Generic, overload

import numpy as np

from deeplayer import kernels
from deeplayer.kernels.sequences.ragged import Ragged
from deeplayer_protocols import (
    Composite,
    Function,
    KeepsShape,
    Layer,
    LayerError,
    StructureError,
    calls,
    map_leaves,
    scale,
)
from deeplayer_protocols.errors import locate
from deeplayer_protocols.layer import require_layer
from deeplayer_protocols.trees import containers, outline
from deeplayer_protocols.variables import I, O, dI
from deeplayer_protocols.wrapping import fuse_pass


class Identity(Function[I, I, None, dI, dI], KeepsShape, Generic[I, dI], replayable=True):
    """y = x, for any value.

    >>> import deeplayer as dl, numpy as np
    >>> dl.Concatenate(dl.Identity(), dl.Dense(3, 2))(np.ones((5, 3))).shape
    (5, 5)
    """

    keeps_width = True
    _output_layout = None

    def inspectable_apply(self, x: I, /) -> tuple[I, None]:
        return x, None

    def backprop(self, x: I, aux: None, gradient: dI, /) -> dI:
        return gradient


class Parallel(
    Composite[I, O, tuple[Any, ...], tuple[Any, ...], Any, Any], Generic[I, O], replayable=True
):
    """(f(a), g(b), ...) from the tuple (a, b, ...). The adjustment has an entry for each layer.

    >>> import deeplayer as dl, numpy as np
    >>> encode = dl.Parallel(dl.Dense(3, 2), dl.Embedding(10, 4))
    >>> [y.shape for y in encode((np.ones((5, 3)), np.arange(5)))]
    [(5, 2), (5, 4)]
    """

    @overload
    def __init__[I1, O1, I2, O2](
        self: Parallel[tuple[I1, I2], tuple[O1, O2]],
        first: Layer[I1, O1, Any, Any, Any, Any],
        second: Layer[I2, O2, Any, Any, Any, Any],
        /,
    ) -> None: ...
    @overload
    def __init__[I1, O1, I2, O2, I3, O3](
        self: Parallel[tuple[I1, I2, I3], tuple[O1, O2, O3]],
        first: Layer[I1, O1, Any, Any, Any, Any],
        second: Layer[I2, O2, Any, Any, Any, Any],
        third: Layer[I3, O3, Any, Any, Any, Any],
        /,
    ) -> None: ...
    @overload
    def __init__(self: Parallel[Any, Any], only: Layer, /) -> None: ...
    @overload
    def __init__(
        self: Parallel[Any, Any], a: Layer, b: Layer, c: Layer, d: Layer, /, *others: Layer
    ) -> None: ...
    def __init__(self, *layers: Layer) -> None:
        if not layers:
            raise LayerError("Parallel needs at least one layer")
        for layer in layers:
            require_layer(layer)
        self.layers = layers

    def children(self) -> tuple[Layer, ...]:
        return self.layers

    @fuse_pass
    def apply(self, x: I, /) -> Any:
        return self._call_each(calls.apply, input=x)

    @fuse_pass
    def inspectable_apply(self, x: I, /) -> tuple[Any, tuple[Any, ...]]:
        outputs, auxiliaries = zip(*self._call_each(calls.inspectable_apply, input=x), strict=True)
        return outputs, auxiliaries

    @fuse_pass
    def adjustment(self, x: I, aux: Any, gradient: Any, /) -> tuple[tuple[Any, ...], Any]:
        pairs = self._call_each(calls.adjustment, input=x, aux=aux, gradient=gradient)
        adjustments, gradients = zip(*pairs, strict=True)
        return adjustments, _build_like(x, list(gradients))

    @fuse_pass
    def parameter_adjustment(self, x: I, aux: Any, gradient: Any, /) -> tuple[Any, ...]:
        return self._call_each(calls.parameter_adjustment, input=x, aux=aux, gradient=gradient)

    @fuse_pass
    def backprop(self, x: I, aux: Any, gradient: Any, /) -> Any:
        gradients = self._call_each(calls.backprop, input=x, aux=aux, gradient=gradient)
        return _build_like(x, list(gradients))

    def _call_each(self, call: Callable[..., Any], **arguments: Any) -> tuple[Any, ...]:
        for name, value in arguments.items():
            if not isinstance(value, tuple | list) or len(value) != len(self.layers):
                problem = f"the {name} must be a tuple of {len(self.layers)}, not {outline(value)}"
                raise locate(StructureError(problem), self)
        rows = zip(self.named_children(), *arguments.values(), strict=True)
        return tuple(call(layer, name, *parts) for (name, layer), *parts in rows)


class Select(Function[Any, O, None, Any, O], Generic[O], replayable=True):
    """`x[key]` of a tuple, list or dict, or the field `key` of a named tuple or dataclass.

    The other parts of the input get zero gradients.

    >>> import deeplayer as dl
    >>> dl.Select("age")({"name": 7, "age": 0.5})
    0.5
    """

    def __init__(self, key: Hashable) -> None:
        self.key = key

    def inspectable_apply(self, x: Any, /) -> tuple[O, None]:
        parts, index = self._locate_key(x)
        return parts[index], None

    def backprop(self, x: Any, aux: None, gradient: O, /) -> Any:
        parts, index = self._locate_key(x)
        gradients = [
            None if i == index else map_leaves(_make_zeros, p) for i, p in enumerate(parts)
        ]
        gradients[index] = gradient
        return _build_like(x, gradients)

    def _locate_key(self, x: Any) -> tuple[list[Any], int]:
        container = containers[type(x)]
        if container is None:
            raise StructureError(f"the input must be a tuple, list or dict, not {outline(x)}")
        parts, keys = list(container.parts(x)), list(container.keys(x))
        if self.key in keys:
            return parts, keys.index(self.key)
        is_index = isinstance(x, tuple | list) and isinstance(self.key, int | np.integer)
        if is_index and -len(parts) <= self.key < len(parts):  # type: ignore[operator]
            return parts, self.key % len(parts)  # type: ignore[operator]
        raise StructureError(f"the input {outline(x)} has no key {self.key!r}")


def _build_like(x: Any, parts: list[Any]) -> Any:
    container: Any = containers[type(x)]
    return container.build(container.keys(x), parts)


def _make_zeros(leaf: Any) -> Any:
    """A zero gradient, even for NaN. Whole numbers, such as words, have no gradient."""
    if not hasattr(leaf, "dtype"):
        return 0.0 if isinstance(leaf, int | float) else scale(leaf, 0.0)
    if leaf.dtype.kind != "f":
        return None
    return leaf.map(_zero) if isinstance(leaf, Ragged) else kernels.elementwise(_zero, leaf)


def _zero(x: Any) -> Any:
    return np.where(x > 0, 0.0, 0.0)
