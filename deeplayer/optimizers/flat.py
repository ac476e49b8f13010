"""A model's adjustments as vectors on the host, for an optimizer that needs inner products."""

from __future__ import annotations

from collections.abc import Mapping
from numbers import Real
from typing import Any

import numpy as np

from deeplayer.backend.arrays import Array
from deeplayer.backend.devices import move_to_same_device, overwrite, to_host
from deeplayer.backend.parameter import Parameter
from deeplayer.derivatives.adjustments import densify
from deeplayer.derivatives.numbers import collect_numbers, map_numbers, weights_for
from deeplayer_protocols import Layer, LayerError, ties
from deeplayer_protocols.trees import dotted


class FlatModel:
    """It takes its layout from one `adjustment`. A tied `Parameter` has one slice of the vector."""

    def __init__(self, model: Layer, adjustment: Any) -> None:
        self._model, self._template, self.size = model, adjustment, 0
        self._slices: dict[tuple[int, str], slice] = {}
        self._parameters: dict[int, tuple[Parameter, slice]] = {}
        self.weights: dict[str, Any] = {}
        """By dotted name: the `Parameter` or plain value of each slice, or `None` if unknown."""
        self._named_slices: dict[str, slice] = {}
        dtypes: list[Any] = [np.float32]
        names = {id(layer): name for name, layer in reversed(list(ties.walk(model)))}
        for layer, part in ties.leaf_adjustments(model, adjustment):
            numbers = collect_numbers(part)
            weights = weights_for(layer, numbers)
            for path, number in numbers.items():
                weight = weights.get(path)
                span = slice(self.size, self.size + int(np.prod(getattr(number, "shape", ()))))
                if isinstance(weight, Parameter):
                    if not weight.trainable:
                        continue
                    span = self._parameters.setdefault(id(weight), (weight, span))[1]
                if span.start == self.size:
                    name = dotted(names[id(layer)], path)
                    self.weights[name], self._named_slices[name] = weight, span
                self._slices[id(layer), path], self.size = span, max(self.size, span.stop)
                dtypes.append(getattr(number, "dtype", np.float64))
        self._dtype = np.result_type(*dtypes)
        self._zeros = np.zeros(self.size, self._dtype)
        self.set_origin()

    def flatten(self, adjustment: Any) -> Array:
        vector = np.zeros(self.size, self._dtype)
        for layer, part in ties.leaf_adjustments(self._model, adjustment):
            for path, number in collect_numbers(part).items():
                if (id(layer), path) in self._slices:
                    vector[self._slices[id(layer), path]] += np.ravel(to_host(densify(number)))
        return vector

    def fill_vector(self, values: Mapping[str, Any]) -> Array:
        """A vector with a number or an array for each of some `weights`, and zeros elsewhere."""
        vector = np.zeros(self.size, self._dtype)
        for name, value in values.items():
            vector[self._named_slices[name]] = np.ravel(to_host(value))
        return vector

    def read_weights(self, names: list[str]) -> Array:
        """A vector with the values of these `weights`."""
        found = {name: self.weights[name] for name in names}
        if unknown := [name for name, weight in found.items() if weight is None]:
            raise LayerError(f"weight decay cannot find {unknown}: declare them as Parameters")
        return self.fill_vector({n: getattr(w, "value", w) for n, w in found.items()})

    def set_origin(self) -> None:
        """Measure later offsets from the present weights."""
        self.offset = self._zeros
        self._origin = [(p, p.value.copy()) for p, _ in self._parameters.values()]

    def move_to(self, offset: Array) -> None:
        """Give the weights this `offset` from the origin, through the layers' own `move`."""
        if np.array_equal(offset, self.offset):
            return
        previous, self.offset = self.offset, offset
        # Restoring is exact, where moving back from a long trial step would lose digits.
        for parameter, value in self._origin:
            overwrite(parameter.value, value)
        restored, moved = {span.start for _, span in self._parameters.values()}, set[int]()

        def take_change(layer: Layer, path: str, number: Any) -> Any:
            number, span = densify(number), self._slices.get((id(layer), path))
            if span is None or span.start in moved or span.start == span.stop:
                return 0 * number
            moved.add(span.start)  # A tied `Parameter` moves once.
            values = (
                offset[span].copy() if span.start in restored else offset[span] - previous[span]
            )
            values = values.reshape(np.shape(number))
            if isinstance(number, Real):
                return float(values)
            return move_to_same_device(values.astype(number.dtype, copy=False), number)

        moves = {
            id(layer): map_numbers(lambda path, number: take_change(layer, path, number), part)  # noqa: B023
            for layer, part in ties.leaf_adjustments(self._model, self._template)
        }
        self._model.move(ties.with_leaf_adjustments(self._model, self._template, moves))
