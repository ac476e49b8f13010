"""The adjustment of a model, from those of its layers and the cotangents of its weights."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

from deeplayer.backend.devices import is_array
from deeplayer.backend.models import walk
from deeplayer.backend.parameter import Parameter
from deeplayer.derivatives.numbers import collect_numbers, map_numbers, weights_for
from deeplayer.kernels.sequences.sparse import SparseRows
from deeplayer_protocols import Layer, LayerError, NoAdjustment, add, map_leaves, named_leaves, ties
from deeplayer_protocols.errors import brief
from deeplayer_protocols.function import is_fixed
from deeplayer_protocols.trees import dotted


class Adjustments:
    """The sum of each leaf layer's adjustments, by the layer's id."""

    def __init__(self, layers: dict[int, Layer] | None = None) -> None:
        self.layers = {} if layers is None else layers
        self.totals: dict[int, Any] = {}

    def collect(self, layer: Layer, adjustment: Any) -> None:
        for leaf, part in ties.leaf_adjustments(layer, adjustment):
            self.layers[id(leaf)] = leaf
            self.merge({id(leaf): part})

    def merge(self, totals: Mapping[int, Any]) -> None:
        for key, part in totals.items():
            self.totals[key] = add(self.totals.get(key), part)

    def make_dense(self) -> Any:
        return map_leaves(densify, self.totals)

    def _build(
        self, layer: Any, gradients: dict[int, Any], make_example: Callable[[Layer], Any]
    ) -> Any:
        if layer._is_composite:
            return layer.join([self._build(x, gradients, make_example) for x in layer.children()])
        total = self.totals.pop(id(layer), NoAdjustment())
        weights = {name: w for name, w in find_weights(layer).items() if id(w) in gradients}
        if not weights:
            return total
        example = make_example(layer) if type(total) is NoAdjustment else total
        return _add_gradients(layer, total, example, weights, gradients)

    def assemble(
        self, model: Layer, gradients: dict[int, Any], make_example: Callable[[Layer], Any]
    ) -> Any:
        """The adjustment of `model`. It takes in `gradients`, by the id of each weight that was
        used outside its layer's own `adjustment`, in the form of `make_example(layer)`."""
        adjustment = self._build(model, gradients, make_example)
        for key, total in self.totals.items():
            if collect_numbers(total):
                raise LayerError(
                    f"forward calls {brief(self.layers[key])}, which is none of its attributes, "
                    "and so could not be trained; make it one, or call its .frozen()"
                )
        return adjustment


def densify(gradient: Any) -> Any:
    return gradient.dense() if isinstance(gradient, SparseRows) else gradient


def find_weights(leaf: Layer) -> dict[str, Any]:
    """The trainable `Parameter`s of a layer that is no composite, and its plain float arrays."""
    if is_fixed(leaf):
        return {}
    if (get_parameters := getattr(type(leaf), "get_own_parameters", None)) is not None:
        return dict(get_parameters(leaf))
    weights = {n: p for n, p in walk(leaf) if isinstance(p, Parameter) and p.trainable}
    for name, attribute in vars(leaf).items():
        for path, array in named_leaves(attribute):
            if is_array(array) and array.dtype.kind == "f":
                weights[dotted(name, path)] = array
    return weights


def _add_gradients(
    layer: Layer, total: Any, example: Any, weights: dict[str, Any], gradients: dict[int, Any]
) -> Any:
    declared = {name: weight for name, weight in weights.items() if isinstance(weight, Parameter)}
    if example is None:
        return {name: gradients.pop(id(weight)) for name, weight in declared.items()}
    by_path = weights_for(layer, collect_numbers(example))
    if not by_path:
        raise LayerError(
            f"the derivative in {list(weights)} of {brief(layer)} has no entry in its adjustment; "
            "name the adjustment's keys or fields after the attributes that they adjust"
        )

    def add_gradient(path: str, part: Any) -> Any:
        gradient = gradients.pop(id(by_path[path]), None)
        if example is total:
            return part if gradient is None else densify(part) + gradient
        return densify(part) * 0 if gradient is None else gradient

    return map_numbers(add_gradient, example)
