"""Prologues: a cheap formula is recomputed by whatever reads its result, which is never stored."""

from __future__ import annotations

import bisect
import copy
import re
from collections import defaultdict
from collections.abc import Collection, Sequence
from typing import Any

import numpy as np

from deeplayer.compiler.buffers.symbol import Buffer, Symbol
from deeplayer.compiler.cuda.chains import Node
from deeplayer.compiler.cuda.source import Source, Storage
from deeplayer.compiler.cuda.work import ThreadIndex, Work, flatten

# Smaller results stay in the cache, and groups save their launches.
FEWEST_ELEMENTS = 1 << 15
_MOST_STATEMENTS = 12  # Of a formula and those inlined into it. A function call counts as all.


def inline_producers(
    nodes: Sequence[Node], results: Collection[Buffer]
) -> tuple[list[Node], dict[Buffer, Work]]:
    """The nodes that remain, and the producer of each buffer that is now recomputed."""
    chosen = _choose_buffers(nodes, results)
    kept: list[Node] = []
    producers: dict[Buffer, Work] = {}
    for node in nodes:
        own = {b: producers[b] for a in node.accesses if (b := a.symbol.buffer) in producers}
        if own and isinstance(node, Work):
            node = copy.copy(node)
            node.inlined = own
            node.__post_init__()
        if isinstance(node, Work) and node.outputs and node.outputs[0].buffer in chosen:
            producers[node.outputs[0].buffer] = node
        else:
            kept.append(node)
    return kept, producers


def recompute_element(producer: Work, code: Source, offset: Any) -> Any:
    return producer.evaluate(code, ThreadIndex(code, producer.like, offset), {})[0]


def _choose_buffers(nodes: Sequence[Node], results: Collection[Buffer]) -> set[Buffer]:
    writes: dict[Buffer, list[int]] = defaultdict(list)
    reads: dict[Buffer, list[tuple[int, Symbol, bool]]] = defaultdict(list)
    for index, node in enumerate(nodes):
        for access in node.accesses:
            if access.writes:
                writes[access.symbol.buffer].append(index)
            else:
                reads[access.symbol.buffer].append((index, access.symbol, access.boxed))

    # For each chosen buffer: its producer's index, its statements, and the views that it reads.
    chosen: dict[Buffer, tuple[int, int, list[Symbol]]] = {}
    for index, work in enumerate(nodes):
        if not isinstance(work, Work) or not _is_pure(work):
            continue
        [output] = work.outputs
        readers = reads[output.buffer]
        if output.buffer in results or len(writes[output.buffer]) > 1 or not readers:
            continue
        if not all(isinstance(nodes[i], Work) and x.dtype == output.dtype for i, x, _ in readers):
            continue
        inner = [chosen[x.buffer] for x in work.inputs if x.buffer in chosen]
        sources = [flatten(x, work.like) for x in work.inputs if x.buffer not in chosen]
        sources += [x for *_, views in inner for x in views]
        large = {x for x in sources if 0 not in x.steps and x.size == output.size}
        # A formula whose last operand comes from one of our works is that work's epilogue instead.
        last = max((i for x in large for i in writes[x.buffer] if i < index), default=None)
        if (last is not None and isinstance(nodes[last], Work)) or any(
            x.steps != (1,) for x in large
        ):
            continue
        # In units of the result's size, storing it moves `large + 1 + passes`.
        passes = sum(x.size for _, x, _ in readers) / output.size
        if len(large) * passes >= len(large) + 1 + passes or any(
            0 in _list_steps(x) for _, x, _ in readers
        ):
            continue
        first = min([index, *(position for position, *_ in inner)])
        if any(_is_written(writes[x.buffer], first, readers[-1][0]) for x in sources):
            continue
        statement_count = _count_statements(work) + sum(count for _, count, _ in inner)
        if statement_count <= _MOST_STATEMENTS:
            chosen[output.buffer] = first, statement_count, sources

    # A chain serves as well for a formula with one reader at the same element, unless that reader
    # is itself inlined.
    for buffer in reversed(list(chosen)):
        [(index, _, boxed), *others] = reads[buffer]
        written = {access.symbol.buffer for access in nodes[index].accesses if access.writes}
        if boxed and not others and written.isdisjoint(chosen):
            del chosen[buffer]
    return set(chosen)


def _is_pure(work: Work) -> bool:
    """Whether it is a formula whose one result is a whole temporary, in the order of its loop."""
    if type(work) is not Work or work.tables or work.targets or len(work.outputs) != 1:
        return False
    output = flatten(work.outputs[0], work.like)
    is_whole = output.size * output.dtype.itemsize == output.buffer.size and output.steps == (1,)
    is_narrow = work.real == np.float32  # Otherwise its readers would come to hold float64.
    return is_whole and is_narrow and output.buffer.temporary and output.size >= FEWEST_ELEMENTS


def _list_steps(x: Symbol) -> list[int]:
    return [step for size, step in zip(x.shape, x.steps, strict=True) if size > 1]


def _is_written(indices: Sequence[int], after: int, through: int) -> bool:
    return bisect.bisect(indices, after) != bisect.bisect(indices, through)


def _count_statements(work: Work) -> int:
    code = Source(np.dtype(np.int32), Storage())
    values = [code.value(0, x.dtype) for x in work.inputs]
    work.compute(code, ThreadIndex(code, work.like, code.value(0)), *map(code.working, values))
    has_call = any(re.search(r"= [a-z]\w*\(", line) for line in code.lines)
    return len(code.lines) + _MOST_STATEMENTS * has_call
