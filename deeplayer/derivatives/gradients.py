"""Between a value's nesting of gradients, and one cotangent for each of its arrays."""

from __future__ import annotations

from collections.abc import Sequence
from numbers import Real
from typing import Any

import numpy as np

from deeplayer.backend.arrays import Bundle
from deeplayer.derivatives.arrays.operations import as_operand, cast
from deeplayer.derivatives.arrays.subgraphs import as_tracer, is_any_array, split_arrays
from deeplayer.derivatives.rules.table import fill_zeros
from deeplayer_protocols import ShapeError, StructureError, flatten, map_leaves
from deeplayer_protocols.trees import containers, is_same_node, outline
from deeplayer_protocols.values import is_nothing


def convert_numbers(tree: Any) -> Any:
    """`tree` with an array for each float, NumPy scalar, `Parameter` and list of numbers."""
    container = containers[type(tree)]
    if container is None:
        is_array_like = isinstance(tree, float) or hasattr(tree, "__array__")
        if not is_array_like or is_any_array(tree) or isinstance(tree, Bundle):
            return tree
        return np.asarray(tree) if isinstance(tree, float) else as_operand(tree)
    if container.kind is list and tree and all(isinstance(x, Real) for x in flatten(tree)[0]):
        return np.asarray(tree)
    return container.build(container.keys(tree), [*map(convert_numbers, container.parts(tree))])


def match_gradient(value: Any, gradient: Any, name: str = "the gradient") -> list[Any]:
    """For each array in `value`, the tracer of its part of `gradient`, or None for zero."""
    arrays = split_arrays(value)[0]
    if is_nothing(gradient) or not any(x.dtype.kind == "f" for x in arrays):
        return [None] * len(arrays)
    if is_any_array(value) and (containers[type(gradient)] is None or type(gradient) is list):
        part = as_tracer(as_operand(gradient))
        if part.shape != value.shape:
            raise ShapeError(f"{name} must have shape {value.shape}, got {part.shape}")
        return [cast(part, value.dtype)]
    container = containers[type(value)]
    if isinstance(value, Bundle) and type(gradient) is type(value):
        pairs = [(part, vars(gradient)[key]) for key, part in vars(value).items()]
    elif container is not None and is_same_node(value, gradient):
        pairs = list(zip(container.parts(value), container.parts(gradient), strict=True))
    else:
        raise StructureError(f"{name} must be like {outline(value)}, got {outline(gradient)}")
    return [part for pair in pairs for part in match_gradient(*pair, name)]


def build_gradient(value: Any, cotangents: Sequence[Any]) -> Any:
    """Undo `match_gradient`. A leaf with no floats gets None; a `Ragged` keeps its lengths."""
    arrays, template = split_arrays(value)
    pairs = zip(arrays, cotangents, strict=True)
    filled = template.fill(fill_zeros(g, x) if x.dtype.kind == "f" else x for x, g in pairs)
    return map_leaves(
        lambda x: x if getattr(x, "dtype", np.dtype(int)).kind == "f" else None, filled
    )
