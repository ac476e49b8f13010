"""The plain way to run layers in series, which every faster way must equal."""

from collections.abc import Sequence
from itertools import groupby, takewhile
from typing import Any

from . import calls, hooks
from .composite import Composite
from .errors import StructureError, locate
from .function import is_fixed
from .layer import Layer, is_replayable
from .values import NoAdjustment, is_nothing

Trail = tuple[tuple[Any, ...], tuple[Any, ...]]
"""The input of each stage after the first, and the auxiliary data of every stage."""


class Stages(Composite[Any, Any, tuple[Any, ...], Trail], replayable=True):
    """Runs `layers` one after another, unfused. Errors count places from `first_place`."""

    def __init__(self, layers: Sequence[Layer], first_place: int = 0) -> None:
        self.layers = tuple(layers)
        self.places = tuple(str(first_place + index) for index in range(len(self.layers)))

    def children(self) -> tuple[Layer, ...]:
        return self.layers

    def named_children(self) -> list[tuple[str, Layer]]:
        return list(zip(self.places, self.layers, strict=True))

    def apply(self, x: Any, /) -> Any:
        for layer, place in zip(self.layers, self.places, strict=True):
            x = calls.apply(layer, place, x)
        return x

    def inspectable_apply(self, x: Any, /) -> tuple[Any, Trail]:
        inputs, auxiliaries = [], []
        for layer, place in zip(self.layers, self.places, strict=True):
            inputs.append(x)
            x, aux = calls.inspectable_apply(layer, place, x)
            auxiliaries.append(aux)
        return x, (tuple(inputs[1:]), tuple(auxiliaries))

    def adjustment(self, x: Any, aux: Trail, gradient: Any, /) -> tuple[tuple[Any, ...], Any]:
        adjustments, gradient = self._back_to(0, (x, *aux[0]), aux[1], gradient)
        return self._gathered(adjustments), gradient

    def parameter_adjustment(self, x: Any, aux: Trail, gradient: Any, /) -> tuple[Any, ...]:
        # No gradient needs to reach the input of the first stage that learns.
        first, inputs = self._count_fixed(), (x, *aux[0])
        adjustments, gradient = self._back_to(first + 1, inputs, aux[1], gradient)
        if first < len(self.layers):
            self._require_gradient(first, inputs, gradient)
            adjustments[first] = calls.parameter_adjustment(
                self.layers[first], self.places[first], inputs[first], aux[1][first], gradient
            )
        return self._gathered(adjustments)

    def backprop(self, x: Any, aux: Trail, gradient: Any, /) -> Any:
        inputs = (x, *aux[0])
        for index in reversed(range(len(self.layers))):
            self._require_gradient(index, inputs, gradient)
            gradient = calls.backprop(
                self.layers[index], self.places[index], inputs[index], aux[1][index], gradient
            )
        return gradient

    def _count_fixed(self) -> int:
        return count_fixed(self.layers)

    def _back_to(
        self, stop: int, inputs: Sequence[Any], auxiliaries: Sequence[Any], gradient: Any
    ) -> tuple[list[Any], Any]:
        adjustments: list[Any] = [NoAdjustment()] * len(self.layers)
        for index in reversed(range(stop, len(self.layers))):
            self._require_gradient(index, inputs, gradient)
            adjustments[index], gradient = calls.adjustment(
                self.layers[index], self.places[index], inputs[index], auxiliaries[index], gradient
            )
        return adjustments, gradient

    def _require_gradient(self, index: int, inputs: Sequence[Any], gradient: Any) -> None:
        """Blame the next stage if it gave no gradient for the numbers that stage `index` made."""
        after = index + 1
        if after < len(self.layers):
            require_passed_on(self.layers[after], self.places[after], inputs[after], gradient)

    def _gathered(self, adjustments: list[Any]) -> tuple[Any, ...]:
        return tuple(adjustments)


class _Grouped(Stages):
    """Stages of which some stand for whole runs. Its adjustment has an entry for each original."""

    def __init__(self, groups: Sequence[tuple[Layer, str, tuple[Layer, ...] | None]]) -> None:
        self.layers = tuple(layer for layer, _, _ in groups)
        self.places = tuple(place for _, place, _ in groups)
        self.lengths = tuple(None if run is None else len(run) for _, _, run in groups)
        self.members = tuple(run or (layer,) for layer, _, run in groups)

    def _count_fixed(self) -> int:
        return len(list(takewhile(lambda run: count_fixed(run) == len(run), self.members)))

    def _gathered(self, adjustments: list[Any]) -> tuple[Any, ...]:
        flat: list[Any] = []
        for length, adjustment in zip(self.lengths, adjustments, strict=True):
            if length is None:
                flat.append(adjustment)
            else:
                flat += [adjustment] * length if is_nothing(adjustment) else adjustment
        return tuple(flat)


def fused(layers: Sequence[Layer]) -> Layer:
    """Return a layer equal to `Stages(layers)`, with each replayable run offered to the hook."""
    groups: list[tuple[Layer, str, tuple[Layer, ...] | None]] = []
    start = 0
    for replayable, members in groupby(layers, is_replayable) if layers else [(True, layers)]:
        run = tuple(members)
        whole = hooks.engine.fuse(run, start) if replayable else None
        if whole is None:
            groups += [(layer, str(start + index), None) for index, layer in enumerate(run)]
        elif len(run) == len(layers):
            return whole
        else:
            groups.append((whole, "", run))  # it reports its stages' places itself
        start += len(run)
    return _Grouped(groups)


def count_fixed(layers: Sequence[Layer]) -> int:
    """How many of the first layers have nothing to learn, and so need no backward pass."""

    def can_be_skipped(layer: Layer) -> bool:
        overrides_a_built_in = layer._declarer is not None and not layer._replayable
        return is_fixed(layer) and not overrides_a_built_in

    return len(list(takewhile(can_be_skipped, layers)))


def require_passed_on(layer: Layer, place: str, x: Any, gradient: Any) -> None:
    """Refuse a layer's lack of a gradient for numbers `x`, when an earlier stage needs one."""
    if is_nothing(gradient) and _is_real(x):
        error = StructureError(f"the backward pass gave {gradient} as the gradient of its input")
        raise locate(error, layer, place)


def _is_real(value: Any) -> bool:
    return isinstance(value, float) or getattr(getattr(value, "dtype", None), "kind", "") == "f"
