"""A tiled product, whose loads take a prologue and whose results take an epilogue.

The terms are split between the threads of a block, and if need be between blocks. Partial sums are
added in a fixed order, so every run gives the same bits.
"""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from deeplayer.compiler.buffers.copies import assign
from deeplayer.compiler.buffers.symbol import Symbol
from deeplayer.compiler.cuda.elements import UNROLL
from deeplayer.compiler.cuda.factors import Contraction, Factor
from deeplayer.compiler.cuda.reductions import reduce
from deeplayer.compiler.cuda.scalar import c_type
from deeplayer.compiler.cuda.source import THREADS, Source
from deeplayer.compiler.cuda.tilings import Tiling
from deeplayer.compiler.cuda.work import BlockWork, Element, split_index
from deeplayer.compiler.ir.expressions import unchanged


def record_tiles(tiling: Tiling, contraction: Contraction) -> None:
    a, b, term_count, result, reach = contraction
    shape, order = (tiling.splits, *result.shape), [0, *(axis + 1 for axis in result.order)]
    like = Symbol.new(shape, result.dtype, order)
    partial = like if tiling.splits > 1 else result[None]
    grid = (*shape[:2], math.ceil(shape[2] / tiling.rows), math.ceil(shape[3] / tiling.columns))

    def write_tile(code: Source, block: Any) -> Iterator[list[Element]]:
        split, batch, tile_row, tile_column = split_index(block, grid)
        corner = tile_row * tiling.rows, tile_column * tiling.columns
        panels = [
            _Panel(code, a, tiling.depth, tiling.rows, tiling.thread_rows, corner[0], shape[2]),
            _Panel(code, b, tiling.depth, tiling.columns, 4, corner[1], shape[3]),
        ]
        area = tiling.rows * tiling.columns
        size = max(sum(panel.size for panel in panels), tiling.slices * area)
        with code.reserve_shared(size * code.real.itemsize) as offset:
            shared = code.declare_shared(code.real, offset)
            _write_partial_sums(code, tiling, panels, shared, batch, split, term_count)
            count = min(UNROLL, area // THREADS)
            for start in code.loop(area, 0, count * THREADS, unroll=1):
                elements = []
                for index in (start + code.thread + copy * THREADS for copy in range(count)):
                    row, column = map(operator.add, index.split(tiling.columns), corner)
                    terms = [f"{shared}[{index.name} + {n * area}]" for n in range(tiling.slices)]
                    number, is_active = code.offset(like, [split, batch, row, column]), None
                    if shape[2] % tiling.rows or shape[3] % tiling.columns:
                        is_active = (row < shape[2]) & (column < shape[3])
                        number = np.where(is_active, number, 0)
                    total = index.derive(" + ".join(terms), code.real)
                    elements.append(Element(number, is_active, [total]))
                yield elements

    BlockWork(
        write_tile,
        result.dtype,
        like,
        outputs=[partial],
        tables=[a.symbol, b.symbol],
        reach=max(reach, 2 * term_count + THREADS),
        block_count=math.prod(grid),
    ).record()
    if tiling.splits > 1:
        assign(result, reduce(np.add, unchanged, [partial], shape, (0,), result.dtype, 1)[0][0])


@dataclass
class _Panel:
    """`depth` terms of a factor, for `width` indices from `first` on, out of `limit`.

    Shared memory holds them in the factor's own order, with 4 unused elements after each run. A
    thread multiplies `thread_width` indices by 4 terms at a time, read as vectors of 4.
    """

    code: Source
    factor: Factor
    depth: int
    width: int
    thread_width: int
    first: Any
    limit: int

    @functools.cached_property
    def run_size(self) -> int:
        return self.depth if self.factor.runs_along_terms else self.width

    @property
    def size(self) -> int:
        return self.depth * self.width // self.run_size * (self.run_size + 4)

    def fetch(self, registers: str, batch: Any, start: Any, term_count: int | None) -> None:
        """Load the terms from `start` on. `term_count` is None if they all exist."""
        for copy, run, within in self._list_shares():
            index, term = (run, within) if self.factor.runs_along_terms else (within, run)
            index, term = index + self.first, term + start
            conditions = [index < self.limit] if self.limit % self.width else []
            conditions += [] if term_count is None else [term < term_count]
            value = self.factor.read(self.code, batch, index, term, *conditions)
            self.code.do(f"{registers}[{copy.name}] = {value.name};")

    def publish(self, registers: str, shared: str) -> None:
        for copy, run, within in self._list_shares():
            offset = run * (self.run_size + 4) + within
            self.code.do(f"{shared}[{offset.name}] = {registers}[{copy.name}];")

    @property
    def share_count(self) -> int:
        return math.ceil(self.depth * self.width / THREADS)

    def _list_shares(self) -> Iterator[tuple[Any, Any, Any]]:
        """Each element that this thread moves: its register, its run, and its index in the run."""
        code, size = self.code, self.depth * self.width
        run, within = code.thread.split(self.run_size)
        with code.when(code.thread < size if size < THREADS else None):
            for copy in code.loop(self.share_count, unroll=self.share_count):
                yield copy, run + copy * (THREADS // self.run_size), within

    def get_index(self, lane: str, own: str) -> str:
        """Index number `own` of the thread at `lane`. Adjacent lanes then use different banks."""
        lanes = self.width // self.thread_width
        if self.factor.runs_along_terms:
            return f"({own} * {lanes} + {lane})"
        return f"({own} / 4 * {4 * lanes} + {lane} * 4 + {own} % 4)"

    def read_fragment(self, shared: str, lane: str, term: str) -> str:
        """An expression in `i` and `k` for the thread's index `i` at term `term + k`."""
        code, kind, pitch = self.code, f"Quad<{c_type(self.code.real)}>", self.run_size + 4
        name = code.emit(f"{kind} $[{self.thread_width}];")
        if self.factor.runs_along_terms:
            offset, element = f"{self.get_index(lane, 'i')} * {pitch} + {term}", "[{i}].at[k]"
        else:
            offset = f"({term} + i % 4) * {pitch} + {self.get_index(lane, '(i / 4 * 4)')}"
            element = "[{i} / 4 * 4 + k].at[{i} % 4]"
        code.repeat(f"{name}[i] = *({kind}*)&{shared}[{offset}];", i=self.thread_width)
        return name + element


def _write_partial_sums(
    code: Source,
    tiling: Tiling,
    panels: list[_Panel],
    shared: str,
    batch: Any,
    split: Any,
    term_count: int,
) -> None:
    """Leave each slice's sums in `shared`, as (slices, rows, columns)."""
    kind, rows = c_type(code.real), tiling.thread_rows
    iterations = math.ceil(term_count / tiling.depth / tiling.splits)
    length = iterations * tiling.depth
    limit, first = None if length * tiling.splits == term_count else term_count, split * length
    grid = tiling.slices, tiling.rows // rows, tiling.columns // 4
    own_slice, *lanes = (index.name for index in split_index(code.thread, grid))
    sums = code.emit(f"{kind} $[{rows}][4] = {{}};")
    registers = [code.emit(f"{kind} $[{panel.share_count}] = {{}};") for panel in panels]
    places = shared, f"({shared} + {panels[0].size})"

    for panel, name in zip(panels, registers, strict=True):
        panel.fetch(name, batch, first, limit)
    for iteration in code.loop(iterations, unroll=1):
        for panel, name, place in zip(panels, registers, places, strict=True):
            panel.publish(name, place)
        code.barrier()
        # The next terms are on their way while these are multiplied.
        with code.when(iteration < iterations - 1):
            for panel, name in zip(panels, registers, strict=True) if iterations > 1 else ():
                panel.fetch(name, batch, first + (iteration + 1) * tiling.depth, limit)
        step = 4 * tiling.slices
        for start in code.loop(tiling.depth, 0, step, unroll=tiling.depth // step):
            term = f"({start.name} + {own_slice} * 4)"
            a, b = (
                p.read_fragment(x, lane, term)
                for p, x, lane in zip(panels, places, lanes, strict=True)
            )
            code.repeat(f"{sums}[i][j] += {a.format(i='i')} * {b.format(i='j')};", k=4, i=rows, j=4)
        code.barrier()
    row, column = panels[0].get_index(lanes[0], "i"), panels[1].get_index(lanes[1], "j")
    offset = f"({own_slice} * {tiling.rows} + {row}) * {tiling.columns} + {column}"
    code.repeat(f"{shared}[{offset}] = {sums}[i][j];", i=rows, j=4)
    code.barrier()
