"""A scan: its step becomes a small program of its own, which a native loop runs again and again.

Each task takes a block of the batch through every step, so its data stays in its cache and the
threads never wait for one another. With a single block, they share each stage of the step instead.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np

from deeplayer.compiler.buffers.copies import copied
from deeplayer.compiler.buffers.graph import Graph, graph
from deeplayer.compiler.buffers.lifetimes import find_constant_nodes
from deeplayer.compiler.buffers.symbol import Buffer, Symbol
from deeplayer.compiler.cpu.partition import ceiling, pieces
from deeplayer.compiler.cpu.stage import get_thread_count, use_one_thread
from deeplayer.compiler.cpu.subprogram import Binding, Variant, add_subprograms

_BLOCK_ELEMENTS = 16384  # A block's temporaries, so that they stay near the first-level cache.
# Constants larger than this are streamed from afar at every step, which takes many rows to repay.
_RESIDENT_ELEMENTS, _ROWS_TO_REPAY = 160 << 10, 24


def scan(
    step: Callable[..., None],
    sequences: Sequence[Symbol],
    state: Sequence[Symbol],
    constants: Sequence[Symbol],
    room: int,
    reverse: bool = False,
) -> None:
    count, batch = sequences[0].shape[:2]
    if not count or not batch:
        return
    arrays = [*sequences, *(x.broadcast_to((count, *x.shape)) for x in state)]
    # An argument is taken to change from one run of a program to the next, and so would the step's.
    constants = [x if x.buffer.argument is None else copied(x) for x in constants]
    starts, sizes = pieces(batch, _block_count(batch, room, sum(x.size for x in constants)))
    distinct_sizes, size_indices = np.unique(sizes, return_inverse=True)
    with use_one_thread(len(sizes) > 1):
        variants = [
            _lower_step(step, [x[0, :size] for x in arrays], constants)
            for size in distinct_sizes.tolist()
        ]
    first, direction = (count - 1, -1) if reverse else (0, 1)
    bindings = [
        Binding(x, starts * x.steps[1] + first * x.steps[0], direction * x.steps[0]) for x in arrays
    ]
    add_subprograms(variants, size_indices.tolist(), bindings, count)


def _lower_step(
    step: Callable[..., None], blocks: Sequence[Symbol], constants: Sequence[Symbol]
) -> Variant:
    slices = [replace(x, buffer=Buffer(x.span * x.dtype.itemsize), start=0) for x in blocks]
    varying, outer, inner = [x.buffer for x in slices], graph(), Graph()
    first = len(outer.nodes)
    outer.invariants.update(x.buffer for x in constants)
    step(*slices, *constants)
    outer.invariants.clear()
    # What is the same at every step, such as repacking weights, stays outside the loop.
    nodes, once = outer.nodes[first:], find_constant_nodes(outer.nodes[first:], varying)
    outer.nodes[first:], inner.nodes = once, [node for node in nodes if node not in once]
    return Variant(inner, varying)


def _block_count(batch: int, room: int, constant_elements: int) -> int:
    threads = get_thread_count()
    fewest = _ROWS_TO_REPAY if constant_elements > _RESIDENT_ELEMENTS else 1
    if batch < fewest * threads:
        return 1
    most = max(_BLOCK_ELEMENTS // max(room, 1), 2 * fewest - 1)
    return ceiling(batch, most * threads) * threads
