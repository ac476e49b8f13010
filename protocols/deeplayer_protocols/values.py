"""Movable values and the arithmetic of adjustments.

`add`, `scale` and `moved` walk any tree of values. They do arithmetic only through the hooks
`add_leaf` and `scale_leaf`, where a numerics package registers its own types.
"""

import copy
from dataclasses import dataclass
from functools import singledispatch
from typing import Any, Protocol, Self, TypeVar, runtime_checkable

from .errors import ShapeError, StructureError
from .trees import containers, map_leaves, outline

Change = TypeVar("Change", contravariant=True)


@runtime_checkable
class Movable(Protocol[Change]):
    """A value that an adjustment can change in place. Every layer is one."""

    def move(self, adjustment: Change, /) -> None: ...


@runtime_checkable
class DiffArithmetic(Protocol):
    """A value that can be added to another of its kind and scaled, as an adjustment must."""

    def __add__(self, other: Self, /) -> Self: ...

    def __mul__(self, factor: float, /) -> Self: ...


@dataclass(frozen=True, slots=True)
class NoAdjustment:
    """The adjustment of something that does not move. It adds like zero.

    >>> import deeplayer as dl
    >>> dl.add((1.0, dl.NoAdjustment()), (2.0, 5.0))
    (3.0, 5.0)
    """


def is_nothing(adjustment: object) -> bool:
    """Whether this is `NoAdjustment()` or `None`, either of which asks for no change."""
    return adjustment is None or type(adjustment) is NoAdjustment


def _no_arithmetic(value: object) -> StructureError:
    return StructureError(
        f"{type(value).__name__} cannot serve as an adjustment or a gradient: "
        "give it `__add__` and `__mul__` (DiffArithmetic), or make it a plain dataclass"
    )


@singledispatch
def add_leaf(a: Any, b: Any) -> Any:
    """Hook: return `a + b` for two leaves, and change neither."""
    if isinstance(a, str):  # a label among a dataclass's fields
        return a
    if not hasattr(a, "__add__"):
        raise _no_arithmetic(a)
    return a + b


@singledispatch
def scale_leaf(a: Any, factor: Any) -> Any:
    """Hook: return `a * factor` for a leaf, and leave it unchanged."""
    if isinstance(a, str):
        return a
    if hasattr(a, "__mul__"):
        return a * factor
    if hasattr(a, "__rmul__"):
        return factor * a
    raise _no_arithmetic(a)


@singledispatch
def renew(copies: object, class_created_at: int, /) -> None:
    """Hook: called on a list of the objects in a copy of a `Learner`'s class-level `body`."""


@singledispatch
def assigned(old: object, new: object) -> object:
    """Hook: what a built-in layer's attribute becomes when `new` is assigned over `old`."""
    return new


def add[T](a: T, b: T) -> T:
    """Return `a + b`, leaf by leaf. Shapes must be equal: nothing is broadcast.

    >>> import deeplayer as dl
    >>> dl.add({"mass": 1.0, "rest": [2.0]}, {"mass": 0.5, "rest": [1.0]})
    {'mass': 1.5, 'rest': [3.0]}
    """
    total: T = _add(a, b, moving=False)
    return total


def moved[T](value: T, adjustment: Any) -> T:
    """Return `value` moved by `adjustment`. A `Movable` is copied first, then moves itself.

    >>> import deeplayer as dl
    >>> dl.moved((1.0, 2.0), (0.5, dl.NoAdjustment()))
    (1.5, 2.0)
    """
    result: T = _add(value, adjustment, moving=True)
    return result


def _add(a: Any, b: Any, moving: bool) -> Any:
    def moves_itself(a: Any) -> bool:
        return moving and hasattr(a, "move") and containers[type(a)] is None

    def add_nodes(a: Any, b: Any) -> Any:
        if is_nothing(a) or is_nothing(b):
            return a if moving or is_nothing(b) else b
        if moves_itself(a):
            a = copy.deepcopy(a)
            a.move(b)
            return a
        shape = getattr(a, "shape", None)
        if shape is not None and shape != getattr(b, "shape", shape):
            raise ShapeError(f"cannot add {outline(a)} and {outline(b)}: the shapes differ")
        return add_leaf(a, b)

    return map_leaves(
        add_nodes, a, b, is_leaf=lambda a, b: is_nothing(a) or is_nothing(b) or moves_itself(a)
    )


def scale[T](a: T, factor: Any) -> T:
    """Return `a * factor`, leaf by leaf.

    >>> import deeplayer as dl
    >>> dl.scale((1.0, [2.0, 3.0]), -0.5)
    (-0.5, [-1.0, -1.5])
    """
    scaled: T = map_leaves(lambda leaf: scale_leaf(leaf, factor), a)
    return scaled
