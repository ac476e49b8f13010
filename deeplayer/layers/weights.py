"""What layers with `Parameter`s share."""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import Any, TypeAlias

import numpy as np

from deeplayer.backend.arrays import Array
from deeplayer.backend.initializers import Initializer, Uniform
from deeplayer.backend.parameter import Parameter
from deeplayer.derivatives.moves import add_to, parse_changes
from deeplayer_protocols import LayerError

Weights: TypeAlias = dict[str, Array]  # noqa: UP040
"""An adjustment with one array for each of a layer's parameters, under the parameter's name."""


def move_parameters(layer: object, adjustment: Mapping[str, Any]) -> None:
    """Add each array to the layer's `Parameter` of that name. If one does not fit, none moves.
    One that is not `trainable` stays as it is.

    >>> import deeplayer as dl
    >>> layer = dl.Dense(1, 1, bias=False, initializer=dl.Constant(1))
    >>> dl.move_parameters(layer, {"weight": [[0.5]]})
    >>> layer.weight.value
    array([[1.5]], dtype=float32)
    """
    own = {n: p for n, p in vars(layer).items() if isinstance(p, Parameter)}
    for name, change in parse_changes(own, adjustment).items():
        if own[name].trainable:
            add_to(own[name].value, change)


def by_fan_in(fan_in: int) -> Initializer:
    """Uniform within ±1 / √fan in."""
    return Uniform(-1 / math.sqrt(fan_in), 1 / math.sqrt(fan_in))


def new_bias(has_bias: bool, outputs: int, fan_in: int) -> Parameter | None:
    # Other libraries take an activation at this position, and any object is true.
    if has_bias is not None and not isinstance(has_bias, int | np.bool_ | np.integer):
        raise LayerError(f"bias is True or False, got {has_bias!r}; an activation follows with >>")
    return Parameter((outputs,), by_fan_in(fan_in)) if has_bias else None


def value_of(parameter: Parameter | None) -> Array | None:
    return None if parameter is None else parameter.value
