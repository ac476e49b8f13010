"""Arguments and results taken apart into leaves: the protocols' containers, and bundles too."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from numpy import ndarray

from deeplayer.backend.arrays import Bundle
from deeplayer.backend.devices import is_array
from deeplayer_protocols.trees import Container, TreeWalker, containers, flatten


def _classify(kind: type) -> Container | None:
    def build(names: Any, parts: list[Any]) -> Any:
        bundle: Any = object.__new__(kind)
        vars(bundle).update(zip(names, parts, strict=True))
        return bundle

    if not issubclass(kind, Bundle):
        return containers[kind]
    return Container(kind, lambda x: tuple(vars(x)), lambda x: list(vars(x).values()), build)


WALKER = TreeWalker(_classify)
flatten_tree, unflatten_tree = WALKER.flatten, WALKER.unflatten


def map_arrays(function: Callable[[Any], Any], value: Any) -> Any:
    """`value` with `function` applied to each array in it."""
    leaves, structure = flatten_tree(value)
    return unflatten_tree(structure, [function(v) if is_array(v) else v for v in leaves])


def holds_only_arrays(value: Any) -> bool:
    """Whether `value` can be the data of a replay. Plain numbers would be taken for settings, and
    a list may be the rows of one array."""
    if type(value) is ndarray:
        return True
    return type(value) is not list and all(
        isinstance(leaf, ndarray | Bundle) or is_array(leaf) for leaf in flatten(value)[0]
    )
