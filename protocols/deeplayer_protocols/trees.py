"""Values as trees: tuples, named tuples, lists, dicts and dataclasses hold leaves.

`None` and `NoAdjustment` are containers with nothing in them. A type that brings its own `move`,
or its own `+` and `*`, is a leaf even if it is a dataclass, and so is everything else.
"""

import copy
import dataclasses
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

from .errors import StructureError

type Structure = Hashable


class Container(NamedTuple):
    """How to take one type of container apart, and how to put it together again."""

    kind: type
    keys: Callable[[Any], Any]
    parts: Callable[[Any], Sequence[Any]]
    build: Callable[[Any, list[Any]], Any]


def _conforms_by_itself(kind: type) -> bool:
    def defines(name: str) -> bool:
        method = getattr(kind, name, None)
        inherited = (getattr(tuple, name, None), getattr(list, name, None))
        return callable(method) and method not in inherited

    has_move = defines("move")
    return has_move or (defines("__add__") and (defines("__mul__") or defines("__rmul__")))


def _sorted_keys(mapping: dict[Any, Any]) -> tuple[Any, ...]:
    try:
        return tuple(sorted(mapping))
    except TypeError:
        return tuple(sorted(mapping, key=repr))


def _list_indices(sequence: Sequence[Any]) -> range:
    return range(len(sequence))


def _identity(sequence: Sequence[Any]) -> Sequence[Any]:
    return sequence


def _dataclass_container(kind: type) -> Container:
    names = tuple(field.name for field in dataclasses.fields(kind))

    def build(keys: Any, parts: list[Any]) -> Any:
        # No __init__: a gradient need not pass the checks that __post_init__ makes of a value.
        value: Any = object.__new__(kind)
        for name, part in zip(names, parts, strict=True):
            object.__setattr__(value, name, part)
        return value

    return Container(kind, lambda _: names, lambda value: [getattr(value, n) for n in names], build)


def _classify(kind: Any) -> Container | None:
    if kind is type(None):
        return Container(kind, lambda _: (), lambda _: (), lambda keys, parts: None)
    if _conforms_by_itself(kind):
        return None
    if hasattr(kind, "__dataclass_fields__"):
        return _dataclass_container(kind)
    if issubclass(kind, tuple):
        named: Any = kind
        if hasattr(named, "_fields"):
            return Container(kind, lambda _: named._fields, _identity, lambda _, p: named._make(p))
        return Container(tuple, _list_indices, _identity, lambda _, parts: tuple(parts))
    if issubclass(kind, list):
        return Container(list, _list_indices, _identity, lambda _, parts: parts)
    if issubclass(kind, dict):
        return Container(
            dict,
            _sorted_keys,
            lambda value: [value[key] for key in _sorted_keys(value)],
            lambda keys, parts: dict(zip(keys, parts, strict=True)),
        )
    return None


class TreeWalker(dict[type, Container | None]):
    """`walker[type(value)]` describes a container, and is `None` for a leaf.

    `classify` gives that answer, once for each type.
    """

    def __init__(self, classify: Callable[[type], Container | None]) -> None:
        self._classify = classify

    def __missing__(self, kind: type) -> Container | None:
        container = self[kind] = self._classify(kind)
        return container

    def flatten(self, value: Any) -> tuple[list[Any], Structure]:
        """A leaf's structure is `None`, and that of `None` is `()`."""
        leaves: list[Any] = []
        return leaves, self._collect_leaves(value, leaves.append)

    def _collect_leaves(self, value: Any, keep: Callable[[Any], Any]) -> Any:
        # This runs on every replayed call, so tuples and leaves skip the general way.
        kind, keys = type(value), None
        if kind is not tuple:
            container = self[kind]
            if container is None:
                keep(value)
                return None
            if value is None:
                return ()
            kind = container.kind
            keys, value = None if kind is tuple else container.keys(value), container.parts(value)
        inner: list[Any] = [
            keep(x) if self[type(x)] is None else self._collect_leaves(x, keep) for x in value
        ]
        return kind, keys, *inner

    def unflatten(self, structure: Any, leaves: Iterable[Any]) -> Any:
        """Undo `flatten`, with as many leaves as it gave."""
        return self._build_tree(structure, iter(leaves))

    def _build_tree(self, structure: Any, leaves: Iterator[Any]) -> Any:
        if not structure:
            return next(leaves) if structure is None else None
        parts = [next(leaves) if x is None else self._build_tree(x, leaves) for x in structure[2:]]
        container: Any = self[structure[0]]
        return container.build(structure[1], parts)


containers = TreeWalker(_classify)


def flatten(value: Any) -> tuple[list[Any], Structure]:
    """Return the leaves of `value` and a hashable record of all the rest.

    >>> import deeplayer as dl
    >>> leaves, structure = dl.flatten({"b": (2.0, None), "a": 1.0})
    >>> leaves, dl.unflatten(structure, [10.0, 20.0])
    ([1.0, 2.0], {'a': 10.0, 'b': (20.0, None)})
    """
    return containers.flatten(value)


def unflatten(structure: Structure, leaves: Iterable[Any]) -> Any:
    """Undo `flatten`, with any leaves in place of the original ones."""
    leaves = list(leaves)
    if len(leaves) != (expected_count := _count_leaves(structure)):
        raise StructureError(f"expected {expected_count} leaves, got {len(leaves)}")
    return containers.unflatten(structure, leaves)


def _count_leaves(structure: Any) -> int:
    return 1 if structure is None else sum(map(_count_leaves, structure[2:]))


def map_leaves(
    function: Callable[..., Any], tree: Any, *others: Any, is_leaf: Callable[..., Any] | None = None
) -> Any:
    """Apply `function` to corresponding leaves of trees that have one structure.

    Corresponding nodes for which `is_leaf` is true go to `function` whole, whatever they hold.

    >>> import deeplayer as dl
    >>> dl.map_leaves(max, (1, [5, 2]), (3, [4, 4]))
    (3, [5, 4])
    """
    if is_leaf is not None and is_leaf(tree, *others):
        return function(tree, *others)
    container = containers[type(tree)]
    for other in others:
        require_same_node(tree, other)
    if container is None:
        return function(tree, *others)
    rows = zip(container.parts(tree), *map(container.parts, others), strict=True)
    parts = [map_leaves(function, *row, is_leaf=is_leaf) for row in rows]
    return container.build(container.keys(tree), parts)


def rewrite_leaves(
    function: Callable[[str, Any], Any],
    tree: Any,
    is_leaf: Callable[[Any], bool],
    get_attributes: Callable[[Any], dict[str, Any]],
    prefix: str = "",
    ancestors: tuple[int, ...] = (),
) -> Any:
    """Apply `function(dotted path, leaf)` wherever `is_leaf` is true, inside other objects too.

    A node whose leaves all come back unchanged is shared with `tree`, and a cycle is not followed.
    """
    if is_leaf(tree):
        return function(prefix, tree)
    if id(tree) in ancestors:
        return tree
    container, ancestors = containers[type(tree)], (*ancestors, id(tree))
    if container is None:
        old = get_attributes(tree)
    else:
        old = dict(zip(container.keys(tree), container.parts(tree), strict=True))
    new = {
        key: rewrite_leaves(
            function, x, is_leaf, get_attributes, dotted(prefix, str(key)), ancestors
        )
        for key, x in old.items()
    }
    if all(new[key] is part for key, part in old.items()):
        return tree
    if container is not None:
        return container.build(container.keys(tree), list(new.values()))
    result = copy.copy(tree)
    for name, part in new.items():
        object.__setattr__(result, name, part)
    return result


def is_same_node(first: Any, second: Any) -> bool:
    """Whether both are leaves, or containers of one kind with the same keys."""
    one, other = containers[type(first)], containers[type(second)]
    if one is None or other is None:
        return one is other
    return one.kind is other.kind and bool(one.keys(first) == other.keys(second))


def require_same_node(first: Any, second: Any) -> None:
    if not is_same_node(first, second):
        raise StructureError(f"the structures differ: {outline(first)} against {outline(second)}")


def named_leaves(value: Any, prefix: str = "") -> list[tuple[str, Any]]:
    """Return each leaf with its dotted path, in the order of `flatten`.

    >>> import deeplayer as dl
    >>> dl.named_leaves({"spring": (1.0, 2.0)})
    [('spring.0', 1.0), ('spring.1', 2.0)]
    """
    container = containers[type(value)]
    if container is None:
        return [(prefix, value)]
    pairs = zip(container.keys(value), container.parts(value), strict=True)
    return [leaf for key, part in pairs for leaf in named_leaves(part, dotted(prefix, str(key)))]


def dotted(*names: str) -> str:
    """Join the names that are not empty into a path."""
    return ".".join(name for name in names if name)


def outline(value: Any) -> str:
    """Describe a value by its structure and shapes, such as `(float32[3, 4], float)`."""
    container = containers[type(value)]
    if container is None:
        shape = getattr(value, "shape", None)
        if shape is None:
            return type(value).__name__
        return f"{getattr(value, 'dtype', type(value).__name__)}{list(shape)}"
    if value is None:
        return "None"
    limit = 8
    parts = container.parts(value)
    shown = [outline(part) for part in parts[:limit]]
    if container.kind not in (tuple, list):
        form = "{!r}: {}" if container.kind is dict else "{}={}"
        shown = [form.format(*pair) for pair in zip(container.keys(value), shown, strict=False)]
    text = ", ".join([*shown, f"... {len(parts)} in all"] if len(parts) > limit else shown)
    brackets: dict[type, str] = {tuple: f"({text})", list: f"[{text}]", dict: f"{{{text}}}"}
    return brackets.get(container.kind, f"{container.kind.__name__}({text})")
