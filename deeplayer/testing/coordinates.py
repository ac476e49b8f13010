"""Any value as named arrays of numbers, so that the checks need not know its type.

Unlike the protocols' trees, this also looks inside a user's own classes, by their attributes.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping
from functools import partial
from types import ModuleType
from typing import Any

import numpy as np

from deeplayer.backend.arrays import Array
from deeplayer.backend.devices import is_array, move_to_same_device, on_gpu, to_host
from deeplayer.backend.parameter import Parameter
from deeplayer.kernels.sequences.ragged import Ragged
from deeplayer.kernels.sequences.sparse import SparseRows
from deeplayer_protocols.trees import rewrite_leaves

Coordinates = dict[str, Array]


def rewrite(value: Any, change: Callable[[str, Any], Any], path: str = "") -> Any:
    """Return `value` with `change(path, number)` in place of each number or array in it.

    Whatever holds no changed number is shared with `value`, not copied.
    """
    return rewrite_leaves(partial(_change_leaf, change), value, _is_leaf, attributes, path)


def _is_leaf(value: Any) -> bool:
    kinds = np.generic | int | float | Ragged | SparseRows | Parameter | ModuleType
    return isinstance(value, kinds) or is_array(value) or callable(value)


def _change_leaf(change: Callable[[str, Any], Any], path: str, value: Any) -> Any:
    if isinstance(value, np.generic) or is_array(value):
        return change(path, value) if value.dtype.kind in "biuf" else value
    if isinstance(value, int | float):
        return change(path, value)
    # The attributes of these two hold spare rows of garbage, so they are read by their meaning.
    if isinstance(value, Ragged):
        values = value.values
        changed = change(path, values)
        return value if changed is values else value.with_values(changed)
    if isinstance(value, SparseRows):
        dense = value.dense()
        changed = change(path, dense)
        return value if changed is dense else changed
    return value


def attributes(value: object) -> dict[str, Any]:
    """What an object holds, in its `__dict__` and in its slots."""
    state = object.__getstate__(value)
    parts = state if isinstance(state, tuple) else (state,)
    return {name: item for part in parts if isinstance(part, dict) for name, item in part.items()}


def numbers(value: Any, path: str = "") -> Coordinates:
    """A copy of each number or array in `value`, by dotted path."""
    found: Coordinates = {}

    def note(name: str, number: Any) -> Any:
        found[name] = np.array(on_host(number))
        return number

    rewrite(value, note, path)
    return found


def reals(value: Any) -> Coordinates:
    """The floating-point ones among `numbers(value)`: those that have derivatives."""
    return {name: array for name, array in numbers(value).items() if array.dtype.kind == "f"}


def on_host(number: Any) -> Array:
    """The checks do their own arithmetic with NumPy, wherever the layer runs."""
    return np.asarray(to_host(number) if on_gpu(number) else number)


def is_real(number: Any) -> bool:
    return bool(on_host(number).dtype.kind == "f")


def map_reals(value: Any, function: Callable[[str, Array], Any]) -> Any:
    """Return `value` with `function(path, array)`, in float64, in place of each real."""

    def change(path: str, number: Any) -> Any:
        if not is_real(number):
            return number
        new = np.array(function(path, on_host(number)), np.float64)
        if is_array(number):
            return move_to_same_device(new, number)
        return new[()] if isinstance(number, np.generic) else float(new)

    return rewrite(value, change)


def to_float64(value: Any) -> Any:
    """Return `value` with its reals in float64. Those that already are stay the same objects."""

    def change(path: str, number: Any) -> Any:
        narrow = is_real(number) and on_host(number).dtype != np.float64
        return number.astype(np.float64) if narrow else number

    return rewrite(value, change)


def filled(like: Any, values: Mapping[str, Array]) -> Any:
    """A value built as `like` is, with the given reals and zeros for the rest."""
    return map_reals(like, lambda path, array: values.get(path, np.zeros(array.shape)))


def random_like(like: Any, generator: np.random.Generator) -> Any:
    return map_reals(like, lambda _, array: generator.standard_normal(array.shape))


def magnitude(array: Array) -> float:
    """The root mean square of the finite elements."""
    finite = array[np.isfinite(array)].astype(np.float64)
    return float(np.sqrt(np.mean(finite**2))) if finite.size else 0.0


def inner(first: Coordinates, second: Coordinates) -> float:
    """The inner product over the paths that both have."""
    return sum(float(np.sum(first[path] * second[path])) for path in first if path in second)
