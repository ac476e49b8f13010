"""A plan's results, as arrays over a run's slots: its arguments, then new memory."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from operator import itemgetter
from typing import Any, NamedTuple

from deeplayer.backend.arrays import Array
from deeplayer.compiler.buffers.symbol import Buffer, Symbol


class ReturnedArgument(NamedTuple):
    """A result that is one of the arguments."""

    slot: int


def find_whole_view(buffer: Buffer, views: set[Symbol]) -> Symbol | None:
    """The buffer's one view, if that is all of it, in row-major or column-major order."""
    view, *others = views
    whole = view.size * view.dtype.itemsize == buffer.size
    axes = range(view.ndim)
    ordered = view.is_laid_out(axes) or view.is_laid_out(axes[::-1])
    return view if whole and ordered and not others else None


def create_reader(
    leaf: Any,
    slots: dict[Buffer, int],
    whole_views: dict[Buffer, Symbol | None],
    view: Callable[..., Array],
) -> Callable[[Sequence[Any]], Any]:
    """How to get one leaf of the result from a run's arguments and new memory."""
    if isinstance(leaf, ReturnedArgument):
        return itemgetter(leaf.slot)
    if not isinstance(leaf, Symbol):
        return lambda _: leaf
    buffer = leaf.buffer
    slot = slots[buffer] if buffer.argument is None else buffer.argument
    if whole_views.get(buffer) is not None:
        return itemgetter(slot)
    shape, dtype, start = leaf.shape, leaf.dtype, leaf.start * leaf.dtype.itemsize
    strides = tuple(
        max(step, n == 1) * dtype.itemsize for n, step in zip(shape, leaf.steps, strict=True)
    )
    if not leaf.size:
        return lambda _: view(shape, dtype)
    return lambda memory: view(shape, dtype, memory[slot], start, strides)
