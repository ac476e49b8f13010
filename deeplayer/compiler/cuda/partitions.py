"""Whether dependent chains can be cut into rows that never read each other's results.

With `row_count` rows, element e of a chain is in row `e // row_size % row_count`, where each chain
has its own `row_size`. Likewise a row owns the elements of a buffer whose offsets give its index,
for some `row_step`. Chains agree if each buffer that they hand on has the same step in all of them.
"""

from __future__ import annotations

import itertools
import math
import operator
from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import NamedTuple

from deeplayer.compiler.buffers.symbol import Buffer, Symbol
from deeplayer.compiler.cuda.chains import Chain
from deeplayer.compiler.cuda.work import Work, flatten

_MOST_TRIALS = 16
_SECTOR_ELEMENTS, _CACHED_BYTES = 16, 1 << 18

type Axes = list[tuple[int, int]]  # The size and the step of each.


class Partition(NamedTuple):
    """`row_steps` covers the buffers that one chain writes and another touches. A block must take
    `fewest_rows` to read whole sectors of the large buffers in which rows are interleaved."""

    row_count: int
    row_sizes: dict[Chain, int]
    row_steps: dict[Buffer, int]
    fewest_rows: int = 1


def list_row_counts(chain: Chain) -> set[int]:
    """The sizes of each axis, and of each run of outermost axes."""
    like = chain.works[0].like
    sizes = [like.shape[axis] for axis in like.order]
    return {1, *sizes, *itertools.accumulate(sizes, operator.mul)}


def find_partition(row_sizes: Mapping[Chain, int | None], row_count: int) -> Partition | None:
    """Complete `row_sizes`, in which None is a size that is still free."""
    users = Counter(b for chain in row_sizes for b in {a.symbol.buffer for a in chain.accesses})
    shared = [
        access.symbol.buffer
        for chain in row_sizes
        for access in chain.accesses
        if access.writes and users[access.symbol.buffer] > 1
    ]
    if row_count == 1:
        sizes = {chain: chain.works[0].like.size for chain in row_sizes}
        return Partition(1, sizes, dict.fromkeys(shared, 0))
    options = [[n] if n else _list_row_sizes(chain, row_count) for chain, n in row_sizes.items()]
    for trial in itertools.islice(itertools.product(*options), _MOST_TRIALS):
        sizes = dict(zip(row_sizes, trial, strict=True))
        steps: dict[Buffer, int] = dict.fromkeys(shared, -1)
        shortest_run = _SECTOR_ELEMENTS
        for buffer, step in _list_chain_steps(sizes, row_count):
            if step and buffer.size > max(8 * step * row_count, _CACHED_BYTES):
                shortest_run = min(shortest_run, step)
            if buffer in steps:
                if not step or steps[buffer] not in (-1, step):
                    break
                steps[buffer] = step
        else:
            return Partition(row_count, sizes, steps, -(-_SECTOR_ELEMENTS // shortest_run))
    return None


def _list_row_sizes(chain: Chain, row_count: int) -> list[int]:
    size = chain.works[0].like.size
    sizes = {size // count for count in {row_count, *list_row_counts(chain)} if size % count == 0}
    return sorted((n for n in sizes if size % (n * row_count) == 0), reverse=True)


def _list_chain_steps(sizes: Mapping[Chain, int], row_count: int) -> Iterator[tuple[Buffer, int]]:
    for chain, row_size in sizes.items():
        if chain.guarded:  # Every row reads the flag that a failed check sets.
            own = {access.symbol.buffer for work in chain.works for access in work.accesses}
            yield from ((a.symbol.buffer, 0) for a in chain.accesses if a.symbol.buffer not in own)
        for work in chain.works:
            yield from _list_work_steps(work, row_size, row_count)


def _list_work_steps(work: Work, row_size: int, row_count: int) -> Iterator[tuple[Buffer, int]]:
    """The row step of each access, or 0 if rows share addresses."""
    footprints: list[tuple[Symbol, Axes]] = [(x, []) for x in (*work.inputs, *work.outputs)]
    for x in work.tables:
        steps = [x.steps[a] if a in work.aligned_axes else 0 for a in range(work.like.ndim)]
        others = [(x.shape[a], x.steps[a]) for a in range(x.ndim) if a not in work.aligned_axes]
        footprints.append((replace(x, shape=work.like.shape, steps=tuple(steps)), others))
    yield from ((x.buffer, 0) for x in work.targets)
    for x, others in footprints:
        is_cut = row_size and work.like.size % (row_size * row_count) == 0
        step = _get_row_step(flatten(x, work.like), others, row_size, row_count) if is_cut else 0
        if x.buffer in work.inlined:
            yield from _list_work_steps(work.inlined[x.buffer], step, row_count)
        else:
            yield x.buffer, step


def _get_row_step(flat: Symbol, others: Axes, row_size: int, row_count: int) -> int:
    axes = list(zip(flat.shape, flat.steps, strict=True))
    inner, rows = _pop_innermost(axes, row_size), _pop_innermost(axes, row_count)
    if inner is None or rows is None or len(rows) != 1 or not rows[0][1]:
        return 0
    step = rows[0][1]
    period = step * row_count
    span = sum((size - 1) * (other % period) for size, other in (*inner, *axes, *others))
    return step if flat.start % period + span < step else 0


def _pop_innermost(axes: Axes, count: int) -> Axes | None:
    """Remove axes that hold `count` elements together, splitting one if need be."""
    removed = []
    while count > 1:
        if not axes:
            return None
        size, step = axes.pop()
        part = math.gcd(size, count)
        if part not in (size, count):
            return None
        if part < size:
            axes.append((size // part, step * part))
        removed.append((part, step))
        count //= part
    return removed
