"""Pipelines: what `>>` builds."""

from __future__ import annotations

import copy
import operator
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, Generic, SupportsIndex, overload

from .composite import Composite
from .describe import LINE, call
from .errors import StructureError, brief
from .function import is_fixed
from .layer import COMBINATORS, Layer, require_layer
from .stages import fused
from .trees import outline
from .variables import I, O, dI, dO
from .widths import Widths, cache_widths, join_widths, widths_in_series, widths_of


class _Grouping:
    """A chain's stages, and the layer that runs them with each replayable run fused."""

    __slots__ = ("cache", "layers", "runner")

    def __init__(self, layers: tuple[Layer, ...], runner: Layer) -> None:
        self.layers, self.runner = layers, runner
        self.cache: dict[Any, Any] = {}
        """For the engine: entries that must live no longer than the chain."""

    def __deepcopy__(self, memo: dict[int, Any]) -> _Grouping:
        layers = copy.deepcopy(self.layers, memo)
        return _Grouping(layers, fused(layers))


class Chain(Composite[I, O, tuple[Any, ...], Any, dI, dO], Generic[I, O, dI, dO], replayable=True):
    """Layers applied in turn. The adjustment is a tuple with one entry for each stage.

    `>>` builds a flat chain and checks its types; `Chain(a, b, c)` is the unchecked spelling.
    Indexing gives a stage, and slicing a chain that shares its stages with this one.

    >>> import deeplayer as dl
    >>> model = dl.Dense(4, 8) >> dl.Tanh() >> dl.Dense(8, 2)
    >>> len(model), model[1], model[:2]
    (3, Tanh(), Dense(4, 8) >> Tanh())
    """

    __slots__ = ("_grouping",)  # kept out of __dict__, and so out of copies and pickles
    _grouping: _Grouping

    @overload
    def __init__(self, *layers: Layer) -> None: ...
    @overload
    def __init__(self, layers: Iterable[Layer], /) -> None: ...
    def __init__(self, *layers: Any) -> None:
        if len(layers) == 1 and not isinstance(layers[0], Layer | type):
            layers = tuple(layers[0])
        for layer in layers:
            require_layer(layer)
        self.layers: tuple[Layer, ...] = layers
        self.widths()

    def children(self) -> tuple[Layer, ...]:
        return self.layers

    def widths(self) -> Widths:
        return widths_in_series(self.layers)

    def _get_grouping(self) -> _Grouping:
        grouping: _Grouping | None = getattr(self, "_grouping", None)
        if grouping is None or grouping.layers is not self.layers:
            layers = tuple(self.layers)
            if grouping is None or not _are_identical(grouping.layers, layers):
                grouping = _Grouping(layers, fused(layers))
                object.__setattr__(self, "_grouping", grouping)
        return grouping

    def _get_runner(self, aux: Any) -> Layer:
        """The layer that made `aux`, which the backward pass must use."""
        expected = "aux must be the second result of this chain's inspectable_apply"
        if type(aux) is not tuple or len(aux) != 2 or type(aux[0]) is not _Grouping:
            raise StructureError(f"{expected}, not {outline(aux)}")
        if aux[0].layers is not self.layers and not _are_equivalent(aux[0].layers, self.layers):
            raise StructureError(f"{expected}, not that of {brief(Chain(aux[0].layers))}")
        return aux[0].runner

    def apply(self, x: I, /) -> O:
        try:  # A small model's call is short enough for one more method call to show.
            grouping = self._grouping
        except AttributeError:
            grouping = self._get_grouping()
        if grouping.layers is not self.layers:
            grouping = self._get_grouping()
        result: O = grouping.runner.apply(x)
        return result

    def inspectable_apply(self, x: I, /) -> tuple[O, Any]:
        grouping = self._get_grouping()
        result, aux = grouping.runner.inspectable_apply(x)
        return result, (grouping, aux)

    def adjustment(self, x: I, aux: Any, gradient: dO, /) -> tuple[tuple[Any, ...], dI]:
        result: tuple[tuple[Any, ...], dI] = self._get_runner(aux).adjustment(x, aux[1], gradient)
        return result

    def parameter_adjustment(self, x: I, aux: Any, gradient: dO, /) -> tuple[Any, ...]:
        result: tuple[Any, ...] = self._get_runner(aux).parameter_adjustment(x, aux[1], gradient)
        return result

    def backprop(self, x: I, aux: Any, gradient: dO, /) -> dI:
        result: dI = self._get_runner(aux).backprop(x, aux[1], gradient)
        return result

    def __len__(self) -> int:
        return len(self.layers)

    def __iter__(self) -> Iterator[Layer]:
        return iter(self.layers)

    @overload
    def __getitem__(self, index: SupportsIndex) -> Any: ...
    @overload
    def __getitem__(self, index: slice) -> Chain: ...
    def __getitem__(self, index: SupportsIndex | slice) -> Any:
        return Chain(self.layers[index]) if isinstance(index, slice) else self.layers[index]

    def __getstate__(self) -> dict[str, Any]:
        return vars(self)

    def __repr__(self) -> str:
        if not _is_plain_chain(self) or len(self) < 2:
            return call(type(self).__name__, [repr(layer) for layer in self.layers])
        stages = [operand(layer) for layer in self.layers]
        text = " >> ".join(stages)
        return text if len(text) <= LINE else "\n>> ".join(stages)


class Many(Chain[I, I, dI, dI], Generic[I, dI], replayable=True):
    """Any number of layers from one type to itself, applied in turn, each with its own weights.

    >>> import deeplayer as dl
    >>> len(dl.Many(dl.Dense(4, 4) >> dl.Tanh() for _ in range(3)))
    3
    """

    def __init__(self, layers: Iterable[Layer[I, I, Any, Any, dI, dI]]) -> None:
        super().__init__(*layers)

    def __repr__(self) -> str:
        return call(type(self).__name__, [repr(layer) for layer in self.layers], "([", "])")


def _are_identical(first: Sequence[Layer], second: Sequence[Layer]) -> bool:
    return len(first) == len(second) and all(map(operator.is_, first, second))


def _are_equivalent(first: Sequence[Layer], second: Sequence[Layer]) -> bool:
    """Whether both have the same weights in the same positions, as a rebuilt `body` has."""

    def is_equivalent(a: Layer, b: Layer) -> bool:
        if a is b or type(a) is not type(b):
            return a is b
        if a.children():
            return _are_equivalent(a.children(), b.children())
        return is_fixed(a) and repr(a) == repr(b)

    return len(first) == len(second) and all(map(is_equivalent, first, second))


def _is_plain_chain(layer: Layer) -> bool:
    """Whether `layer` is nothing but its stages: no subclass, and no method set on the instance."""
    return type(layer) is Chain and layer._methods.isdisjoint(vars(layer))


def concatenate(first: Layer, second: Layer) -> Chain:
    """Return `first >> second`."""
    require_layer(second)
    left, right = (
        part.children() if _is_plain_chain(part) else (part,) for part in (first, second)
    )
    widths = join_widths(widths_of(first), widths_of(second))
    if widths is None:
        return Chain(left + right)
    # Only the joint is checked, so that a loop of `model = model >> layer` takes linear time.
    chain: Chain = Chain()
    vars(chain)["layers"] = left + right
    cache_widths(chain, widths)
    return chain


def operand(layer: Layer) -> str:
    """Return the layer's `repr`, in parentheses if it is spelled with `>>`."""
    is_spelled_out = _is_plain_chain(layer) and len(layer.children()) > 1
    return call("", [repr(layer)]) if is_spelled_out else repr(layer)


COMBINATORS[">>"] = concatenate
