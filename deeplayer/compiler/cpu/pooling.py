"""Pooling, with vectors along the batch or the channels, whichever lies innermost."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from deeplayer.backend.arrays import Shape
from deeplayer.compiler.buffers.copies import clear, laid_out
from deeplayer.compiler.buffers.graph import graph
from deeplayer.compiler.buffers.nodes import Access, Column
from deeplayer.compiler.buffers.symbol import Symbol
from deeplayer.compiler.cpu.layout import CHANNELS_INSIDE
from deeplayer.compiler.cpu.llvm.instructions import where
from deeplayer.compiler.cpu.llvm.target import lanes_of
from deeplayer.compiler.cpu.llvm.value import Value
from deeplayer.compiler.cpu.partition import (
    Loop,
    TaskPartition,
    cuts_of_about,
    pieces,
    sharing_order,
)
from deeplayer.compiler.cpu.routine import Call, Routine, numbered
from deeplayer.compiler.cpu.stage import Stage, find_producer_boxes
from deeplayer.compiler.ir.primitives import images
from deeplayer.compiler.ir.primitives.elementwise import evaluate
from deeplayer.compiler.ir.window import Window

_BOX_ELEMENTS = 4096
_MOST_UNROLLED_TAPS = 9


def pool(x: Symbol, window: Window, largest: bool) -> Symbol:
    """A maximum records its winners if a gradient follows, which then need not read `x`."""
    shapes = [
        op.settings["shape"] for op in graph().pending_ops if op.primitive is images.pool_wrt_x
    ]
    if not (largest and x.shape in shapes):
        return _add_pooling(_largest if largest else _mean, x, window, "y")[0]
    y, winners = _add_pooling(_largest, x, window, "y", "winners")
    graph().derived(x, window, lambda: winners)
    return y


def _find_winners(x: Symbol, window: Window) -> Symbol:
    """The index of each window's largest element among its taps."""
    return graph().derived(x, window, lambda: _add_pooling(_largest, x, window, "y", "winners")[1])


def _add_pooling(
    write: Callable[..., None], x: Symbol, window: Window, *names: str
) -> list[Symbol]:
    x = laid_out(x, order := _order(x))
    shape = (*x.shape[:2], *window.outputs(x.shape))
    results = {
        name: Symbol.new(shape, x.dtype if name == "y" else f"i{x.dtype.itemsize}", order)
        for name in names
    }
    if math.prod(shape):
        followed = find_producer_boxes([x], x) if _is_tiling(window, x.shape) else None
        scale = np.array([1, 1, *window.kernel])
        if followed is None or (followed.starts % scale).any():
            room = _BOX_ELEMENTS // math.prod(axis.stride for axis in window)
            boxes, followed = TaskPartition.of_about(max(room, 256), shape, order), None
        else:
            boxes = TaskPartition(shape, followed.starts // scale, followed.extents // scale)
        small = {name: Access(y, writes=True, boxed=True) for name, y in results.items()}
        call = _call(write, window, boxes, Access(x, boxed=followed is not None), small)
        cycles = _cycles(results["y"], window)
        graph().add(Stage([call], len(boxes), cycles, boxes, follows=followed))
    return list(results.values())


def pool_wrt_x(x: Symbol | None, gradient: Symbol, shape: Shape, window: Window) -> Symbol:
    """The gradient of a maximum, or, with no `x`, of a mean."""
    order = _order(gradient if x is None else x)
    gradient, result = laid_out(gradient, order), Symbol.new(shape, gradient.dtype, order)
    if not result.size:
        return result
    tiles = _is_tiling(window, shape)  # Then each element is written once. Otherwise, added to.
    if not tiles:
        clear(result)
    cuts = cuts_of_about(
        max(_BOX_ELEMENTS // math.prod(window.kernel), 256), gradient.shape, sharing_order(order)
    )
    if any(axis.kernel > axis.stride for axis in window):  # No two tasks may share a pixel.
        room = max(_BOX_ELEMENTS // math.prod(shape[2:]), 4 * lanes_of(result.dtype))
        cuts = cuts_of_about(room, (*shape[:2], 1, 1), order)[:2]
        cuts += [pieces(size, 1) for size in gradient.shape[2:]]
    boxes = TaskPartition.grid(gradient.shape, cuts, sharing_order(order))
    small = {"y": Access(gradient)}
    if x is not None:
        small["winners"] = Access(_find_winners(x, window))
    write = _mean_gradient if x is None else _largest_gradient
    call = _call(write, window, boxes, Access(result, writes=True, boxed=True), small, tiles)
    scale = np.array([1, 1, *window.kernel])
    written = TaskPartition(shape, boxes.starts * scale, boxes.extents * scale) if tiles else None
    graph().add(Stage([call], len(boxes), _cycles(gradient, window), written))
    return result


def find_following_window(shape: Shape) -> tuple[int, int]:
    """The size of the windows with which a pool is about to tile images of `shape`, or (1, 1).
    The pool joins a stage whose boxes hold whole windows."""
    for op in graph().pending_ops:
        if op.primitive is images.pool and op.inputs[0].shape == shape:
            window: Window = op.settings["window"]
            return window.kernel if _is_tiling(window, shape) else (1, 1)
        if op.primitive is not evaluate:
            break
    return 1, 1


def _is_tiling(window: Window, shape: Shape) -> bool:
    sides = zip(window, shape[2:], strict=True)
    return all(a.kernel == a.stride and a.before == a.after == n % a.kernel == 0 for a, n in sides)


def _order(x: Symbol) -> list[int]:
    inner = x.order[-1]
    if inner < 2 and x.shape[inner] >= lanes_of(x.dtype) // 2:
        return x.order
    return list(CHANNELS_INSIDE)


def _cycles(small: Symbol, window: Window) -> float:
    return 3 * small.size * math.prod(window.kernel) / lanes_of(small.dtype)


def _call(
    write: Callable[..., None],
    window: Window,
    boxes: TaskPartition,
    large: Access,
    small: dict[str, Access],
    *settings: bool,
) -> Call:
    """`boxes` cover the `small` operands, which share one layout."""
    like, y = large.symbol, small["y"].symbol
    plain = [axis for axis in like.order if axis < 2]
    loops = boxes.loops(plain, [like, y])
    if not loops or loops[-1].steps != [1, 1]:
        loops.append(Loop.once(2))
    corners = boxes.starts[:, :2] @ np.array(like.steps[:2])
    pointers = {name: replace(a, offsets=boxes.offsets(y)) for name, a in small.items()}
    pointers["x"] = replace(large, offsets=corners)
    extents = [loop.extents for loop in loops]
    integers: dict[str, Column] = (
        numbered("extent", [*extents[:-1], *boxes.extents[:, 2:].T, extents[-1]])
        | numbered("x_step", [*(loop.steps[0] for loop in loops[:-1]), *like.steps[2:]])
        | numbered("y_step", [*(loop.steps[1] for loop in loops[:-1]), *y.steps[2:]])
        | numbered(
            "first", [boxes.starts[:, 2 + i] * a.stride - a.before for i, a in enumerate(window)]
        )
        | numbered("stride", [axis.stride for axis in window])
        | numbered("kernel", window.kernel)
        | numbered("size", like.shape[2:])
    )
    unrolled = window.kernel if math.prod(window.kernel) <= _MOST_UNROLLED_TAPS else None
    return Call(write, like.dtype, (len(loops) + 1, unrolled, *settings), pointers, integers)


@dataclass(frozen=True)
class _Place:
    """One vector of one window.

    `taps()` gives the offset of each of its pixels, in row-major order, and whether it is inside
    the image. Outside, it repeats a pixel that came or is coming.
    """

    code: Routine
    y: Value
    mask: Value | None
    taps: Callable[[], Iterator[tuple[Value, Value]]]

    def read(self, name: str, offset: Value) -> Value:
        return (self.code.pointers[name] + offset).load(self.code.lanes, self.mask)

    def write(self, name: str, offset: Value, value: Any, adds: bool = False) -> None:
        total = value + self.read(name, offset) if adds else value
        (self.code.pointers[name] + offset).store(total, self.mask)


def _places(code: Routine, depth: int, unrolled: tuple[int, int] | None) -> Iterator[_Place]:
    *extents, length = code.series("extent", depth + 1)
    x_steps, y_steps = code.series("x_step", depth), code.series("y_step", depth)
    firsts, strides, kernel, sizes = (
        code.series(n, 2) for n in ("first", "stride", "kernel", "size")
    )
    for indices in code.nest(extents):
        corner = code.dot(indices[:-2], x_steps[:-2])
        tops = [first + i * s for first, i, s in zip(firsts, indices[-2:], strides, strict=True)]

        def tap(
            *shifts: Value | int, tops: list[Value] = tops, corner: Value = corner
        ) -> tuple[Value, Value]:
            wanted = [top + shift for top, shift in zip(tops, shifts, strict=True)]
            nearest = [w.clip(0, size - 1) for w, size in zip(wanted, sizes, strict=True)]
            inside = (wanted[0] == nearest[0]) & (wanted[1] == nearest[1])
            return corner + code.dot(nearest, x_steps[-2:]), inside

        listed = [tap(*shifts) for shifts in np.ndindex(unrolled)] if unrolled else []
        for at, mask in code.vectors(length, code.lanes):

            def taps(
                at: Value = at, listed: Any = listed, tap: Any = tap
            ) -> Iterator[tuple[Value, Value]]:
                for offset, inside in listed or (tap(*shifts) for shifts in code.nest(kernel)):
                    yield offset + at, inside

            yield _Place(code, code.dot(indices, y_steps) + at, mask, taps)


def _area(code: Routine) -> Value:
    height, width = code.series("kernel", 2)
    return code.value(height * width, code.real)


def _largest(code: Routine, depth: int, unrolled: tuple[int, int] | None) -> None:
    winners = code.pointers.get("winners")
    for place in _places(code, depth, unrolled):
        best = code.variable(-np.inf, code.real, code.lanes)
        if winners is None:
            for offset, _ in place.taps():
                best.value = np.maximum(best.value, place.read("x", offset))
        else:
            tap, winner = (
                code.variable(0, winners.dtype),
                code.variable(0, winners.dtype, code.lanes),
            )
            for offset, _ in place.taps():
                x = place.read("x", offset)
                # The first NaN wins, or else the first of the largest.
                wins = ~(x <= best.value) & (best.value == best.value)
                best.value = where(wins, x, best.value)
                winner.value = where(wins, tap.value.spread(code.lanes), winner.value)
                tap.value += 1
            place.write("winners", place.y, winner.value)
        place.write("y", place.y, best.value)


def _mean(code: Routine, depth: int, unrolled: tuple[int, int] | None) -> None:
    for place in _places(code, depth, unrolled):
        total = code.variable(0, code.real, code.lanes)
        for offset, inside in place.taps():
            with code.when(inside):
                total.value += place.read("x", offset)
        place.write("y", place.y, total.value / _area(code))


def _largest_gradient(
    code: Routine, depth: int, unrolled: tuple[int, int] | None, tiles: bool
) -> None:
    for place in _places(code, depth, unrolled):
        winner, gradient = place.read("winners", place.y), place.read("y", place.y)
        tap = code.variable(0, winner.dtype)
        for offset, _ in place.taps():
            place.write("x", offset, where(winner == tap.value, gradient, 0), adds=not tiles)
            tap.value += 1


def _mean_gradient(
    code: Routine, depth: int, unrolled: tuple[int, int] | None, tiles: bool
) -> None:
    for place in _places(code, depth, unrolled):
        share = place.read("y", place.y) / _area(code)
        for offset, inside in place.taps():
            with code.when(inside):
                place.write("x", offset, share, adds=not tiles)
