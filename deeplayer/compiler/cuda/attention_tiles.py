"""Attention and its gradients as tiles of scores that never leave a block.

A block owns some rows of one head's result, which are queries or keys, and sweeps over the other
side. Each sum has one owner, so there are no atomic operations.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from typing import Any, Literal

import numpy as np

from deeplayer.compiler.buffers.symbol import Symbol
from deeplayer.compiler.cuda.scalar import c_type
from deeplayer.compiler.cuda.source import THREADS, Source
from deeplayer.compiler.cuda.teams import combine_lanes
from deeplayer.compiler.cuda.work import BlockWork, Element, split_index
from deeplayer.compiler.ir.primitives import attention as formulas
from deeplayer.compiler.ir.primitives.attention import Operands, Settings

type Role = Literal["result", "q", "k", "v"]  # The result, or the gradient for that operand.

_LANES = 16  # A block's threads are a square with this side.


def record_sweep(
    role: Role,
    size: int,
    operands: Operands,
    settings: Settings,
    upstream: Sequence[Symbol],
    result: Symbol,
) -> None:
    """Tiles are `size` × `size`. `upstream` is the result's gradient, the log-sum-exps and the
    means; for the role "result" it is the log-sum-exps to write. `operands.limits` may be None."""
    batch, heads, rows, width = result.shape
    grid = (math.ceil(rows / size), batch, heads, math.ceil(width / _get_chunk(width, size)))

    def write_sweep(code: Source, block: Any) -> Iterator[list[Element]]:
        with code.reserve_shared(2 * size * (size + 4) * code.real.itemsize) as offset:
            shared = code.declare_shared(code.real, offset)
            tile, *indices = split_index(block, grid)
            # Under a causal mask, the tiles with the most to do start first.
            tile = tile if role in ("k", "v") else grid[0] - 1 - tile
            sweep = _Sweep(code, role, size, operands, settings, shared, result, tile, *indices)
            yield from sweep.write(upstream)

    read = [*operands[:4], *operands.biases, operands.seeds, *upstream[: 3 * (role != "result")]]
    BlockWork(
        write_sweep,
        result.dtype,
        result,
        outputs=[result],
        tables=[x for x in read if x is not None],
        targets=upstream if role == "result" else (),
        block_count=math.prod(grid),
    ).record()


def _get_chunk(width: int, size: int) -> int:
    """How many of an operand's `width` columns are in shared memory at once."""
    return min(max(1 << (width - 1).bit_length(), _LANES), size)


class _Sweep:
    """Thread (y, x) holds the scores of own rows y, y + 16, … against other rows x, x + 16, …"""

    def __init__(
        self,
        code: Source,
        role: Role,
        size: int,
        operands: Operands,
        settings: Settings,
        shared: str,
        result: Symbol,
        *indices: Any,
    ) -> None:
        self.code, self.role, self.size, self.result = code, role, size, result
        self.operands, self.settings = operands, settings
        tile, self.batch, self.head, chunk_index = indices
        self.first, self.count = tile * size, size // _LANES
        self.chunk = _get_chunk(result.shape[3], size)
        self.first_column = chunk_index * self.chunk
        self.y, self.x = code.thread.split(_LANES)
        self.panels = shared, f"({shared} + {size * (size + 4)})"
        self.owns_keys = role in ("k", "v")

    def write(self, upstream: Sequence[Symbol]) -> Iterator[list[Element]]:
        code, (q, k, v, *_) = self.code, self.operands
        width = self.chunk // _LANES
        sums, tops, totals = (self._declare(n) for n in (width, 1, 1))
        for i in self._unroll(self.count):
            self._set(tops, i, 0, -np.inf)
        for head, key_head, start in self._list_other_tiles():
            queries, keys = (start, self.first) if self.owns_keys else (self.first, start)
            scores = self._multiply_rows((q, head, queries), (k, key_head, keys))
            if self.role == "result":
                self._update_softmax(scores, sums, tops, totals, head, start)
            else:
                products = ""
                if self.role != "v":
                    products = self._multiply_rows(
                        (upstream[0], head, queries), (v, key_head, keys)
                    )
                self._differentiate(scores, products, upstream, head, start)
            factor = {"result": v, "q": k, "k": q, "v": upstream[0]}[self.role]
            own_head = head if self.owns_keys else key_head
            self._load_panel(1, factor, own_head, start, self.first_column, self.chunk)
            code.barrier()
            weight = f"{self.panels[0]}[({self.y.name} + i * {_LANES}) * {self.size + 4} + $]"
            value = f"{self.panels[1]}[$ * {self.chunk + 4} + {self.x.name} * {width} + j]"
            self._accumulate(sums, weight, value, self.size, width)

        for i in self._unroll(self.count):
            row, share = (
                self.first + self.y + i * _LANES,
                1 if self.role == "v" else self.settings.scale,
            )
            if self.role == "result":
                total = combine_lanes(np.add, self._get(totals, i, 0), 1, _LANES)
                shift = formulas.replace_infinite(self._get(tops, i, 0))
                log_total, share = formulas.compute_normalizers(shift, total)
                with code.when(row < q.shape[2], self.x == 0, self.first_column == 0):
                    code[upstream[0], self.batch, self.head, row, 0] = log_total
            elements = []
            for j in range(width):
                column = self.first_column + self.x * width + j
                is_active = (row < self.result.shape[2]) & (column < self.result.shape[3])
                number = code.offset(self.result, [self.batch, self.head, row, column])
                value = self._get(sums, i, j) * share
                elements.append(Element(np.where(is_active, number, 0), is_active, [value]))
            yield elements

    def _list_other_tiles(self) -> Iterator[tuple[Any, Any, Any]]:
        """The query head, the key head and the first row of each tile that the mask may show."""
        code, (q, k, *_) = self.code, self.operands
        queries, keys, group = q.shape[2], k.shape[2], q.shape[1] // k.shape[1]
        shift = keys - queries if self.settings.is_causal else keys
        if self.owns_keys:
            for member in code.loop(group):
                for start in code.loop(queries, np.maximum(self.first - shift, 0), self.size, 1):
                    yield self.head * group + member, self.head, start
        else:
            stop = np.minimum(self.first + (self.size + shift), keys)
            for start in code.loop(stop, 0, self.size, 1):
                yield self.head, self.head.split(group)[0], start

    def _multiply_rows(
        self, by_query: tuple[Symbol, Any, Any], by_key: tuple[Symbol, Any, Any]
    ) -> str:
        """The dot products of two tiles of rows, each given as (operand, head, first row)."""
        code, depth = self.code, by_query[0].shape[3]
        products, chunk = self._declare(self.count), _get_chunk(depth, self.size)
        for start in code.loop(depth, 0, chunk, 1):
            for index, side in enumerate(
                (by_key, by_query) if self.owns_keys else (by_query, by_key)
            ):
                self._load_panel(index, *side, start, chunk)
            code.barrier()
            own = f"{self.panels[0]}[({self.y.name} + i * {_LANES}) * {chunk + 4} + $]"
            other = f"{self.panels[1]}[({self.x.name} + j * {_LANES}) * {chunk + 4} + $]"
            self._accumulate(products, own, other, chunk, self.count)
        return products

    def _accumulate(self, sums: str, a: str, b: str, depth: int, width: int) -> None:
        """Add the products of `a` and `b`, in which `$` is the term, and free the panels."""
        for start in self.code.loop(depth, 0, 4, unroll=4):
            statement = f"{sums}[i][j] += {a} * {b};".replace("$", f"({start.name} + k)")
            self.code.repeat(statement, k=4, i=self.count, j=width)
        self.code.barrier()

    def _load_panel(
        self, index: int, x: Symbol, head: Any, first: Any, start: Any, chunk: int
    ) -> None:
        """Rows from `first` on and columns from `start` on, with zeros past the operand's ends."""
        code = self.code
        line, within = code.thread.split(chunk)
        for copy in self._unroll(self.size * chunk // THREADS):
            own = line + copy * (THREADS // chunk)
            row, column = first + own, start + within
            valid = (row < x.shape[2]) & (column < x.shape[3])
            value = code.load(x, code.offset(x, [self.batch, head, row, column]), valid)
            code.do(f"{self.panels[index]}[{(own * (chunk + 4) + within).name}] = {value.name};")

    def _update_softmax(
        self, scores: str, sums: str, tops: str, totals: str, head: Any, start: Any
    ) -> None:
        """Rescale the sums so far to the new maxima, and publish this tile's weights."""
        code = self.code
        for i in self._unroll(self.count):
            top = code.variable(self._get(tops, i, 0), code.real)
            for j in self._unroll(self.count):
                score = self._compute_score(
                    self._get(scores, i, j), *self._locate(head, start, i, j)
                )
                self._set(scores, i, j, score)
                top.value = np.maximum(top.value, score)
            maximum = combine_lanes(np.maximum, top.value, 1, _LANES)
            shift = formulas.replace_infinite(maximum)
            correction = formulas.compute_weight(self._get(tops, i, 0), shift)
            self._set(tops, i, 0, maximum)
            code.repeat(f"{sums}[{i.name}][j] *= {correction.name};", j=self.chunk // _LANES)
            self._set(totals, i, 0, self._get(totals, i, 0) * correction)
            for j in self._unroll(self.count):
                weight = formulas.compute_weight(self._get(scores, i, j), shift)
                self._set(totals, i, 0, self._get(totals, i, 0) + weight)
                self._publish(i, j, self._drop(weight, *self._locate(head, start, i, j)))

    def _differentiate(
        self, scores: str, products: str, upstream: Sequence[Symbol], head: Any, start: Any
    ) -> None:
        """Publish the probabilities after dropout, or given `products`, the scores' gradient."""
        for i in self._unroll(self.count):
            for j in self._unroll(self.count):
                place = self._locate(head, start, i, j)
                score = self._compute_score(self._get(scores, i, j), *place)
                weight = formulas.compute_weight(score, self._read(upstream[1], *place))
                if products:
                    wrt_weight, mean = (
                        self._drop(self._get(products, i, j), *place),
                        self._read(upstream[2], *place),
                    )
                    self._publish(i, j, formulas.compute_score_gradient(weight, wrt_weight, mean))
                else:
                    self._publish(i, j, self._drop(weight, *place))

    def _locate(self, head: Any, start: Any, i: Any, j: Any) -> tuple[Any, Any, Any]:
        """The head, the query and the key of the thread's score (i, j)."""
        own, other = self.first + self.y + i * _LANES, start + self.x + j * _LANES
        return (head, other, own) if self.owns_keys else (head, own, other)

    def _read(self, x: Symbol, head: Any, query: Any, key: Any) -> Any:
        """An operand that broadcasts to the scores. Past their ends, any of its elements."""
        ends = self.operands.q.shape[2] - 1, self.operands.k.shape[2] - 1
        return self.code[x, self.batch, head, np.minimum(query, ends[0]), np.minimum(key, ends[1])]

    def _compute_score(self, product: Any, head: Any, query: Any, key: Any) -> Any:
        q, k, _, limits, biases, _ = self.operands
        limit = np.where(query < q.shape[2], self.code.value(k.shape[2]), 0)
        if self.settings.is_causal:
            limit = np.minimum(limit, query + (1 + k.shape[2] - q.shape[2]))
        if limits is not None:
            limit = np.minimum(limit, self._read(limits, head, query, key))
        score = formulas.mask_score(product, self.settings.scale, key, limit)
        for bias in biases:
            score = formulas.add_bias(score, self._read(bias, head, query, key))
        return score

    def _drop(self, weight: Any, head: Any, query: Any, key: Any) -> Any:
        if self.operands.seeds is None:
            return weight
        seed, (threshold, factor) = (
            self._read(self.operands.seeds, head, query, key),
            self.settings.get_dropout_numbers(),
        )
        return formulas.drop_weight(
            weight, seed, key, threshold, self.code.value(factor, weight.dtype)
        )

    def _publish(self, i: Any, j: Any, weight: Any) -> None:
        offset = (self.y + i * _LANES) * (self.size + 4) + self.x + j * _LANES
        self.code.do(f"{self.panels[0]}[{offset.name}] = {weight.name};")

    def _declare(self, width: int) -> str:
        return self.code.emit(f"{c_type(self.code.real)} $[{self.count}][{width}] = {{}};")

    def _unroll(self, count: int) -> Iterator[Any]:
        return self.code.loop(count, unroll=count)

    def _get(self, array: str, i: Any, j: Any) -> Any:
        return i.derive(f"{array}[{i.name}][{self.code.value(j).name}]", self.code.real)

    def _set(self, array: str, i: Any, j: Any, value: Any) -> None:
        value = self.code.value(value, self.code.real)
        self.code.do(f"{array}[{i.name}][{self.code.value(j).name}] = {value.name};")
