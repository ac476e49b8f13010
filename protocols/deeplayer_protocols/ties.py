"""Tied weights: one layer object, wherever it stands, has one adjustment and moves once."""

from collections.abc import Iterator
from typing import Any

from .errors import locate
from .function import is_fixed
from .layer import Layer
from .trees import dotted
from .values import NoAdjustment, add, is_nothing

Totals = dict[int, tuple[Layer, Any]]


def walk(layer: Layer, path: str = "") -> Iterator[tuple[str, Layer]]:
    """Yield `layer` and every layer inside it, parents first, each with its dotted path."""
    yield path, layer
    for name, child in layer.named_children():
        yield from walk(child, dotted(path, name))


def leaf_adjustments(layer: Layer, adjustment: Any) -> list[tuple[Layer, Any]]:
    """List each distinct leaf once, with the sum of its adjustments.

    Frozen parts, and paths whose adjustment is `NoAdjustment()`, are left out.
    """
    totals: Totals = {}
    _collect(layer, layer, adjustment, totals, stop_at_own_move=False)
    return list(totals.values())


def with_leaf_adjustments(layer: Layer, like: Any, by_id: dict[int, Any]) -> Any:
    """Undo `leaf_adjustments`: rebuild the adjustment `like` from `{id(leaf): adjustment}`.

    Each leaf's adjustment goes to its first unfrozen path, and `NoAdjustment()` to the others.
    """
    return _rebuild(layer, like, dict(by_id))


def has_own_move(layer: Layer) -> bool:
    """Whether any composite in `layer`, outside its frozen parts, overrides `move`."""
    return layer._is_composite and (
        _overrides_move(layer) or any(map(has_own_move, layer.children()))
    )


class MovesChildren:
    """The `move` of a composite."""

    def move(self, adjustment: Any, /) -> None:
        """Move each layer inside once. A wrong structure is refused before anything moves."""
        _move_children(self, adjustment)


def _move_children(composite: Any, adjustment: Any) -> None:
    if is_nothing(adjustment):
        return
    movers = _list_move_targets(composite, adjustment)
    if any(layer._is_composite for layer, _ in movers) and _share_a_leaf(movers):
        totals = {id(leaf): total for leaf, total in leaf_adjustments(composite, adjustment)}
        movers = _list_move_targets(composite, _rebuild(composite, adjustment, totals))
    for layer, total in movers:
        try:
            layer.move(total)
        except ValueError as error:
            raise _locate_within(composite, error, layer)  # noqa: B904 (it keeps the cause)


def _overrides_move(composite: Any) -> bool:
    return "move" in vars(composite) or type(composite).move is not MovesChildren.move


def _list_move_targets(composite: Any, adjustment: Any) -> list[tuple[Layer, Any]]:
    """The leaves, and the composites with a `move` of their own, each with its total."""
    totals: Totals = {}
    for child, part in _split(composite, composite, adjustment):
        _collect(composite, child, part, totals, stop_at_own_move=True)
    return list(totals.values())


def _collect(
    root: Layer, layer: Layer, adjustment: Any, totals: Totals, stop_at_own_move: bool
) -> None:
    if is_nothing(adjustment):
        return
    if layer._is_composite and not (stop_at_own_move and _overrides_move(layer)):
        for child, part in _split(root, layer, adjustment):
            _collect(root, child, part, totals, stop_at_own_move)
    elif id(layer) in totals:
        try:
            totals[id(layer)] = layer, add(totals[id(layer)][1], adjustment)
        except ValueError as error:
            raise _locate_within(root, error, layer)  # noqa: B904
    else:
        totals[id(layer)] = layer, adjustment


def _split(root: Layer, composite: Any, adjustment: Any) -> list[tuple[Layer, Any]]:
    try:
        parts: list[tuple[Layer, Any]] = composite.split(adjustment)
    except ValueError as error:
        raise _locate_within(root, error, composite)  # noqa: B904
    return parts


def _rebuild(layer: Any, like: Any, remaining: dict[int, Any]) -> Any:
    if is_nothing(like):
        return like
    if not layer._is_composite:
        return remaining.pop(id(layer), NoAdjustment())
    return layer.join([_rebuild(child, part, remaining) for child, part in layer.split(like)])


def _live_leaves(layer: Layer) -> set[int]:
    if layer._is_composite:
        return {leaf for child in layer.children() for leaf in _live_leaves(child)}
    return set() if is_fixed(layer) else {id(layer)}


def _share_a_leaf(movers: list[tuple[Layer, Any]]) -> bool:
    leaves = [leaf for layer, _ in movers for leaf in _live_leaves(layer)]
    return len(set(leaves)) < len(leaves)


def _locate_within(root: Layer, error: ValueError, layer: Layer) -> ValueError:
    layer_path = next((path for path, candidate in walk(root) if candidate is layer), "")
    return locate(error, layer, layer_path)
