"""A model's parameters and gradients by name, and as one vector."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np

from deeplayer.backend.arrays import Array
from deeplayer.backend.devices import array_module, overwrite
from deeplayer.backend.models import parameters, walk
from deeplayer.backend.parameter import Parameter
from deeplayer.compiler.ir.inputs import as_array
from deeplayer.derivatives.adjustments import densify
from deeplayer.derivatives.numbers import collect_numbers, weights_for
from deeplayer_protocols import Layer, LayerError, ShapeError, calls, ties
from deeplayer_protocols.errors import locate
from deeplayer_protocols.layer import require_layer


def compute_gradients(model: Layer, x: Any, loss: Layer) -> tuple[float, dict[str, Array]]:
    """The value of `loss`, which holds its target, on `model(x)`, and its gradient in each of
    `parameters(model)`, under the same names. It runs in the current mode, and moves nothing.

    >>> import deeplayer as dl, numpy as np
    >>> model = dl.Dense(1, 1, bias=False, initializer=dl.Constant(2))
    >>> dl.compute_gradients(model, np.ones((1, 1)), dl.MSE([[0.0]]))
    (4.0, {'weight': array([[4.]], dtype=float32)})
    """
    require_layer(model)
    if not isinstance(loss, Layer):
        raise LayerError(
            f"compute_gradients needs a loss that holds its target, like MSE(y), not {loss!r}"
        )
    prediction, aux = calls.inspectable_apply(model, "", x)
    value, derivative = calls.inspectable_apply(loss, "", prediction)
    adjustment = calls.parameter_adjustment(model, "", x, aux, derivative)
    totals: dict[int, Array] = {}
    for layer, part in ties.leaf_adjustments(model, adjustment):
        numbers = collect_numbers(part)
        weights = weights_for(layer, numbers)
        if numbers and not weights and parameters(layer):
            problem = "its adjustment's keys or fields must name the attributes that they adjust"
            raise locate(LayerError(problem), layer)
        for path, weight in weights.items():
            gradient = densify(numbers[path])
            totals[id(weight)] = totals[id(weight)] + gradient if id(weight) in totals else gradient
    owners = {name: id(part) for name, part in walk(model) if isinstance(part, Parameter)}
    return float(value), {
        name: as_array(totals[owners[name]]).astype(array.dtype)
        if owners[name] in totals
        else np.zeros_like(array)
        for name, array in parameters(model).items()
    }


def ravel_parameters(model: Layer | Mapping[str, Array]) -> Array:
    """A new vector of `parameters(model)`, in order; or of a dict's arrays, such as gradients.

    >>> import deeplayer as dl
    >>> dl.ravel_parameters(dl.Dense(3, 2)).shape
    (8,)
    """
    arrays = [np.ravel(x) for x in _get_arrays(model).values()]
    return array_module(*arrays).concatenate(arrays) if arrays else np.zeros(0, np.float32)


def unravel_parameters(model: Layer, vector: Any) -> dict[str, Array]:
    """Undo `ravel_parameters`: write `vector` into the model, and return `parameters(model)`.

    >>> import deeplayer as dl
    >>> dl.unravel_parameters(dl.Dense(2, 1), [1.0, 2.0, 3.0])["bias"]
    array([3.], dtype=float32)
    """
    arrays, values, start = _get_arrays(model), as_array(vector, "the vector"), 0
    if values.shape != (size := sum(x.size for x in arrays.values()),):
        raise ShapeError(f"the vector must have shape ({size},), got {values.shape}")
    for array in arrays.values():
        overwrite(array, values[start : start + array.size].reshape(array.shape))
        start += array.size
    return arrays


def _get_arrays(model: Any) -> dict[str, Array]:
    is_named = isinstance(model, Mapping) and not any(isinstance(x, Layer) for x in model.values())
    return dict(model) if is_named else parameters(model)
