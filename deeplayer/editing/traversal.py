"""Finding a layer by its path, and rebuilding a model around replaced layers."""

from __future__ import annotations

import copy
import itertools
from collections.abc import Callable, Iterator, Mapping
from types import UnionType
from typing import Any

from deeplayer.backend.models import walk
from deeplayer.backend.parameter import Parameter
from deeplayer.backend.selection import suggest_names
from deeplayer.derivatives.own_parameters import OwnParameters
from deeplayer_protocols import Composite, Layer, LayerError, named_leaves
from deeplayer_protocols.errors import brief, locate
from deeplayer_protocols.function import is_fixed
from deeplayer_protocols.layer import require_layer
from deeplayer_protocols.trees import containers, dotted

type LayerFunction = Callable[[str, Any], Layer]


def get_layer(model: Layer, path: str) -> Any:
    """The layer at a dotted `path`, as `summary`, `parameters` and errors spell it.

    A wrapper, such as `Residual`, shares its path with the layer inside; the outermost is returned.

    >>> import deeplayer as dl
    >>> dl.get_layer(dl.Residual(dl.Dense(4, 4) >> dl.Tanh()) >> dl.Dense(4, 2), "0.1")
    Tanh()
    """
    require_layer(model)
    if not isinstance(path, str):
        raise TypeError(f"path must be a string, such as '0.1', got {path!r}")
    found = next(_find_layers(model, path), None)
    if found is None:
        paths = dict.fromkeys(
            name for name, part in walk(model) if isinstance(part, Layer) and name
        )
        raise LayerError(f"no layer has the path {path!r}; {suggest_names(paths, path)}")
    return found


def _find_layers(layer: Layer, path: str) -> Iterator[Layer]:
    if not path:
        yield layer
        return
    for name, child in _list_sublayers(layer):
        if not name or path == name or path.startswith(f"{name}."):
            yield from _find_layers(child, path[len(name) :].removeprefix("."))


def _list_children(layer: Layer) -> list[tuple[str, Layer]]:
    """The named children, without the one that stands for a `Derived`'s own parameters."""
    return [pair for pair in layer.named_children() if not isinstance(pair[1], OwnParameters)]


def _list_sublayers(layer: Layer) -> list[tuple[str, Layer]]:
    """The named children, then the other layers among the attributes, and their other names."""
    return [*_list_children(layer), *list_held(layer, Layer)]


def list_held(layer: Layer, kind: type | UnionType) -> list[tuple[str, Any]]:
    """The instances of `kind` in the layer's attributes and their containers, by dotted name."""
    return [leaf for name, value in vars(layer).items() for leaf in _find_held(value, name, kind)]


def _find_held(value: Any, path: str, kind: type | UnionType) -> list[tuple[str, Any]]:
    leaves = [(path, value)] if isinstance(value, Layer) else named_leaves(value, path)
    return [(name, leaf) for name, leaf in leaves if isinstance(leaf, kind)]


def map_layers(model: Layer, function: LayerFunction) -> Any:
    """A model with `function(path, layer)` in place of each layer. `model` is left as it was.

    Inner layers come first, so a combinator is passed with its new children, and the whole model
    last, with the path "". What `function` returns unchanged is shared with `model`. Tied layers
    are passed once, under their first path, and stay tied.

    >>> import deeplayer as dl
    >>> model = dl.Residual(dl.Dense(4, 4) >> dl.ReLU()) >> dl.Dense(4, 2)
    >>> dl.map_layers(model, lambda path, layer: dl.GELU() if path == "0.1" else layer)
    Residual(Dense(4, 4) >> GELU()) >> Dense(4, 2)
    """
    return map_rebuilt_layers(model, lambda path, _, layer: function(path, layer))


def map_rebuilt_layers(model: Layer, function: Callable[[str, Any, Any], Layer]) -> Any:
    """`map_layers`, with `function(path, original, rebuilt)`."""
    require_layer(model)
    mapped: dict[int, Layer] = {}

    def visit(path: str, layer: Layer, is_alias: bool = False, is_private: bool = False) -> Layer:
        # One activation at two paths ties no weights, so each path is a choice of its own.
        is_stateless = is_fixed(layer) and not list_held(layer, Layer | Parameter)
        if id(layer) in mapped and (is_alias or not is_stateless):
            return mapped[id(layer)]
        mapped[id(layer)] = layer  # A reference back to an enclosing layer ends here.
        replacements: dict[int, list[Layer]] = {}
        children = _list_children(layer)
        new_children = [visit(dotted(path, name), child, is_private) for name, child in children]  # noqa: F821
        for (_, child), new_child in zip(children, new_children, strict=True):
            replacements.setdefault(id(child), []).append(new_child)
        listed = set(replacements)
        for name, held in list_held(layer, Layer):
            if id(held) not in listed:
                is_helper = bool(children) and name.startswith("_")
                new_held = visit(dotted(path, name), held, bool(children), is_helper)  # noqa: F821
                replacements.setdefault(id(held), []).append(new_held)
        rebuilt = layer
        if any(id(new) != key for key, group in replacements.items() for new in group):
            rebuilt = _rebuild(path, layer, replacements, new_children)
        result = rebuilt if is_private else function(path, layer, rebuilt)
        if not isinstance(result, Layer):
            raise TypeError(
                f"the function must return a layer, but gave {result!r} for {brief(layer)} at "
                f"path {path!r}; return the layer itself to keep it"
            )
        mapped[id(layer)] = result
        return result

    try:
        return visit("", model)
    finally:
        del visit  # It refers to itself, and that cycle would keep the layers.


def _rebuild(
    path: str, layer: Layer, replacements: Mapping[int, list[Any]], children: list[Layer]
) -> Layer:
    rebuilt = replace_held(layer, replacements)
    try:
        pairs = zip((child for _, child in _list_children(rebuilt)), children, strict=False)
        if any(actual is not expected and _is_stale(actual, layer) for actual, expected in pairs):
            raise LayerError(
                "its children cannot be replaced; keep them in attributes, or in tuples, lists, "
                "dicts or dataclasses there"
            )
        if isinstance(rebuilt, Composite):
            rebuilt._check_children()
    except ValueError as error:
        raise locate(error, layer, path)  # noqa: B904 (locate keeps the cause)
    return rebuilt


def _is_stale(child: Layer, old_parent: Layer) -> bool:
    return any(child is old_child for old_child in old_parent.children())


def replace_held[L: Layer](layer: L, replacements: Mapping[int, list[Any]]) -> L:
    """A shallow copy of `layer`, with the objects in its attributes replaced by id.

    An object's replacements are taken in turn where it occurs several times.
    """

    def replace(value: Any) -> Any:
        if id(value) in remaining:
            return next(remaining[id(value)])
        container = None if isinstance(value, Layer) else containers[type(value)]
        if container is None:
            return value
        if isinstance(value, dict):  # Its own order may be that of the children.
            parts = {key: replace(part) for key, part in value.items()}  # noqa: F821
            if all(parts[key] is part for key, part in value.items()):
                return value
            new = copy.copy(value)
            new.update(parts)
            return new
        old_parts = container.parts(value)
        new_parts = [replace(part) for part in old_parts]  # noqa: F821
        is_same = all(new is old for new, old in zip(new_parts, old_parts, strict=True))
        return value if is_same else container.build(container.keys(value), new_parts)

    remaining = {key: itertools.cycle(group) for key, group in replacements.items()}
    attributes = {name: replace(value) for name, value in vars(layer).items()}
    del replace  # It refers to itself, and that cycle would keep the layers.
    return replace_attributes(layer, **attributes)


def replace_attributes[L: Layer](layer: L, /, **attributes: Any) -> L:
    """A shallow copy of `layer` with other attributes. Its constructor does not run."""
    twin = copy.copy(layer)
    vars(twin).update(attributes)
    return twin
