"""A long `Repeat` in a trace, as one loop."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from deeplayer.compiler.ir.recording import is_tracing
from deeplayer.compiler.ir.structure import flatten_tree, unflatten_tree
from deeplayer.compiler.ir.tracer import Tracer
from deeplayer.compiler.ir.tracing import get_trace
from deeplayer.derivatives.arrays.scanning import bind_scan

_MOST_UNROLLED_STEPS = 12  # Beyond them, a loop is planned sooner.

type Step = Callable[[Any, Any], tuple[Any, Any]]


class Stacked(NamedTuple):
    """The items of `length` steps, as one whose arrays have a first axis where `is_stacked`."""

    item: Any
    is_stacked: tuple[bool, ...]
    length: int

    def list_arrays(self) -> list[Any]:
        pairs = zip(flatten_tree(self.item)[0], self.is_stacked, strict=True)
        return [leaf for leaf, is_stacked in pairs if is_stacked]

    def create_item(self, arrays: Sequence[Any]) -> Any:
        (leaves, structure), remaining = flatten_tree(self.item), iter(arrays)
        pairs = zip(leaves, self.is_stacked, strict=True)
        return unflatten_tree(structure, [next(remaining) if own else x for x, own in pairs])

    def get_item(self, index: int) -> Any:
        return self.create_item([x[index, ...] for x in self.list_arrays()])


class _StateChanged(Exception):
    """The step changes the structure, a shape or a dtype of its state, so it is no loop."""


def iterate(step: Step, state: Any, count: int) -> tuple[Any, tuple[Any, ...]]:
    """`Engine.iterate`. The first step stays outside the loop, since it may convert the state."""
    items: list[Any] = []
    for index in range(count):
        if index == 1 and (looped := _try_loop(step, state, None, count - 1)):
            return looped[0], (*items, looped[1])
        state, item = step(state, None)
        items.append(item)
    return state, tuple(items)


def iterate_back(step: Step, state: Any, items: Sequence[Any]) -> Any:
    for item in reversed(items):
        if type(item) is not Stacked:
            state = step(state, item)[0]
            continue
        state = step(state, item.get_item(-1))[0]
        if looped := _try_loop(step, state, item, item.length - 1):
            state = looped[0]
        else:
            for index in reversed(range(item.length - 1)):
                state = step(state, item.get_item(index))[0]
    return state


def _try_loop(step: Step, state: Any, items: Stacked | None, count: int) -> Any:
    """The last state and the results of `count` steps, which take `items` in reverse."""
    if count < _MOST_UNROLLED_STEPS or not (is_tracing() and get_trace().is_compiled):
        return None
    initial, results = _separate_tracers(state, count), []

    def describe(value: Any) -> Any:
        leaves, structure = flatten_tree(value)
        return structure, [(x.shape, x.dtype) if type(x) is Tracer else id(x) for x in leaves]

    def run_flat(carried: list[Tracer], slices: list[Tracer]) -> tuple[list[Any], list[Any]]:
        new, result = step(initial.create_item(carried), items and items.create_item(slices))
        if describe(new) != describe(state):
            raise _StateChanged
        results.append(_separate_tracers(result, count))
        return _separate_tracers(new, count).list_arrays(), results[0].list_arrays()

    sequences = [get_trace().capture(x)[:count] for x in items.list_arrays()] if items else []
    try:
        final, stacked = bind_scan(run_flat, initial.list_arrays(), sequences, count, bool(items))
    except _StateChanged:
        return None
    return initial.create_item(final), results[0]._replace(item=results[0].create_item(stacked))


def _separate_tracers(value: Any, length: int) -> Stacked:
    return Stacked(value, tuple([type(x) is Tracer for x in flatten_tree(value)[0]]), length)
