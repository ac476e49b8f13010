"""Finding the numbers in an adjustment, and the weights that they belong to."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable
from numbers import Real
from typing import Any

import numpy as np

from deeplayer.backend.devices import on_gpu
from deeplayer.backend.models import walk
from deeplayer.backend.parameter import Parameter
from deeplayer.compiler.ir.tracer import Tracer
from deeplayer.kernels.sequences.sparse import SparseRows
from deeplayer_protocols import Layer, StructureError
from deeplayer_protocols.trees import rewrite_leaves


def _is_numeric(value: Any) -> bool:
    return isinstance(value, np.ndarray | Tracer | SparseRows | Real) or on_gpu(value)


def map_numbers(function: Callable[[str, Any], Any], value: Any, prefix: str = "") -> Any:
    """`value` with `function(dotted path, number)` for each array or float in it.

    A type with arithmetic of its own is opened too, since a rule needs more than + and *.
    """
    return rewrite_leaves(
        lambda path, leaf: leaf if isinstance(leaf, str | bool) else function(path, leaf),
        value,
        lambda node: isinstance(node, str) or _is_numeric(node),
        _get_attributes,
        prefix,
    )


def _get_attributes(leaf: Any) -> dict[str, Any]:
    if dataclasses.is_dataclass(leaf):
        names = [field.name for field in dataclasses.fields(leaf)]
    else:
        names = list(getattr(leaf, "__dict__", getattr(leaf, "__slots__", ())))
    if not names:
        raise StructureError(f"an optimizer finds no numbers in a {type(leaf).__name__}")
    return {name: getattr(leaf, name) for name in names}


def collect_numbers(value: Any) -> dict[str, Any]:
    found: dict[str, Any] = {}
    map_numbers(found.setdefault, value)
    return found


def weights_for(layer: Layer, gradients: dict[str, Any]) -> dict[str, Any]:
    """The `Parameter` or plain value that each gradient adjusts, or nothing if that is not clear.

    They are the attributes that the gradients' paths name, or else the declared parameters in
    order.
    """
    named = [_attribute(layer, path) for path in gradients]
    if _same_shapes(named, gradients):
        return dict(zip(gradients, named, strict=True))
    declared = [p for _, p in walk(layer) if isinstance(p, Parameter) and p.trainable]
    positional = all(part.isdecimal() for path in gradients for part in path.split(".") if part)
    if positional and _same_shapes(declared, gradients):
        return dict(zip(gradients, declared, strict=True))
    return {}


def _attribute(layer: Layer, path: str) -> Any:
    def step(value: Any, name: str) -> Any:
        if isinstance(value, dict):
            return value.get(name)
        if name.isdecimal() and isinstance(value, tuple | list) and int(name) < len(value):
            return value[int(name)]
        return getattr(value, name, None)

    return functools.reduce(step, path.split("."), layer)


def _same_shapes(weights: list[Any], gradients: dict[str, Any]) -> bool:
    return len(weights) == len(gradients) and all(
        (isinstance(weight, Parameter) or _is_numeric(weight))
        and np.shape(weight) == np.shape(gradient)
        for weight, gradient in zip(weights, gradients.values(), strict=True)
    )
