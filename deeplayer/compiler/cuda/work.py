"""`Work`: what a thread, or a team of threads, does for each element of a shape.

Everything but the calls to libraries is written this way, so anything can be fused with anything.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import numpy as np

from deeplayer.backend.arrays import Shape
from deeplayer.compiler.buffers.graph import graph
from deeplayer.compiler.buffers.nodes import Access
from deeplayer.compiler.buffers.symbol import Buffer, Symbol
from deeplayer.compiler.cuda.source import Source


@dataclass(eq=False)
class Work:
    """`compute(code, place, *inputs)` writes the code that gives the outputs' values.

    `inputs` and `outputs` have the shape of `like`, and are touched at the thread's own element.
    Neighbouring threads take neighbouring elements of `like`. `tables` may be read anywhere, except
    that along `aligned_axes` an element reads them only at its own index. `targets` may be written
    anywhere. `reach` bounds any index that is not an offset into these. Work on temporaries goes on
    after a check has failed, so it must stay in bounds whatever it reads.

    An element loops over about `term_count` terms. A team shares them, and its first thread's
    values count. `team` is its size in a launch of its own; `place.team` is the size in use. Its
    threads are neighbours if it is `packed`; otherwise their elements are.

    `inlined` gives the producers of the buffers that this work recomputes instead of reading.
    """

    compute: Callable[..., Iterable[Any]]
    real: np.dtype[Any]
    like: Symbol
    inputs: Sequence[Symbol] = ()
    outputs: Sequence[Symbol] = ()
    tables: Sequence[Symbol] = ()
    targets: Sequence[Symbol] = ()
    team: int = 1
    packed: bool = True
    reach: int = 0
    term_count: int = 1
    aligned_axes: Shape = ()
    inlined: Mapping[Buffer, Work] = field(default_factory=dict)
    label: str | None = None
    accesses: list[Access] = field(init=False)

    def __post_init__(self) -> None:
        direct = [
            *(Access(flatten(x, self.like), boxed=True) for x in self.inputs),
            *(Access(flatten(x, self.like), writes=True, boxed=True) for x in self.outputs),
            *(Access(x) for x in self.tables),
            *(Access(x, writes=True) for x in self.targets),
        ]
        self.accesses = [access for access in direct if access.symbol.buffer not in self.inlined]
        for producer in self.inlined.values():
            self.accesses += [Access(a.symbol) for a in producer.accesses if not a.writes]

    def record(self) -> None:
        if self.like.size:
            graph().add(self)

    def evaluate(self, code: Source, place: ThreadIndex, known: Mapping[Symbol, Any]) -> list[Any]:
        """The outputs' values. `known` holds the inputs that are in registers, flattened."""
        outer_real, code.real = code.real, self.real
        values = [
            known[x] if x in known else code.load(x, locate(code, x, place.number))
            for x in (flatten(x, self.like) for x in self.inputs)
        ]
        results = self.compute(code, place, *map(code.working, values))
        code.real = outer_real
        return [code.value(x, y.dtype) for x, y in zip(results, self.outputs, strict=True)]


@dataclass(eq=False)
class BlockWork(Work):
    """Work that a whole block does together, such as one tile of a product.

    `compute(code, block)` yields lists of a thread's `Element`s, for their epilogue to be written.
    """

    block_count: int = 0


class Element(NamedTuple):
    """An element of a chain's shape. `number` is valid even where `is_active` is false, and
    `is_active` is None if it always holds. `values` are the outputs of a `BlockWork`."""

    number: Any
    is_active: Any = None
    values: Sequence[Any] = ()


@dataclass(frozen=True)
class ThreadIndex:
    """Element `number` in the layout of `like`. `lane` is the thread's index in its `team`."""

    code: Source
    like: Symbol
    number: Any
    lane: Any = 0
    team: int = 1

    def indices(self, shape: Shape) -> list[Any]:
        """The index along each axis of `shape`, which is the work's."""
        like = squeezed(self.like)
        found = split_index(self.number, [like.shape[axis] for axis in like.order])
        kept = (found[like.order.index(axis)] for axis in range(like.ndim))
        return [self.code.value(0) if size == 1 else next(kept) for size in shape]


def split_index(number: Any, shape: Sequence[int]) -> list[Any]:
    """The indices of element `number` of a row-major `shape`."""
    indices = []
    for size in reversed(shape[1:]):
        number, index = number.split(size)
        indices.append(index)
    return [number, *reversed(indices)][: len(shape)]


def locate(code: Source, flat: Symbol, number: Any) -> Any:
    """The offset of element `number` of a flattened view."""
    return code.offset(flat, split_index(number, flat.shape))


def squeezed(x: Symbol) -> Symbol:
    """Without its axes of one element, which make no difference to who touches what."""
    return _select_axes(x, [(n, step) for n, step in zip(x.shape, x.steps, strict=True) if n != 1])


def flatten(x: Symbol, like: Symbol) -> Symbol:
    """`x` with its axes in the order of `like`, merged wherever one runs on into the next.

    Two works touch the same address for each element number if their flattened views are equal.
    """
    axes: list[tuple[int, int]] = []
    for size, step in ((x.shape[axis], x.steps[axis]) for axis in like.order):
        if size != 1:
            merges = axes and axes[-1][1] == size * step
            axes.append((size * axes.pop()[0] if merges else size, step))
    return _select_axes(x, axes)


def _select_axes(x: Symbol, axes: Iterable[tuple[int, int]]) -> Symbol:
    shape, steps = list(zip(*axes, strict=True)) or [(), ()]
    return replace(x, shape=shape, steps=steps)
