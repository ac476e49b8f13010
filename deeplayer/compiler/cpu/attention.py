"""Fused attention. A task takes one head through all steps, a few vectors of queries at a time.

Scores are laid out (keys, queries), so softmax combines whole vectors, and they never leave the
thread's scratch memory. Keys past a block's largest limit cost nothing, so causal attention takes
about half the time, and a key-value cache is paid for only as far as it is filled.
"""

from __future__ import annotations

import functools
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from deeplayer.compiler.buffers.copies import laid_out
from deeplayer.compiler.buffers.graph import graph
from deeplayer.compiler.buffers.nodes import Access, Column
from deeplayer.compiler.buffers.symbol import Symbol
from deeplayer.compiler.cpu.layout import make_last_axis_contiguous
from deeplayer.compiler.cpu.llvm.instructions import where
from deeplayer.compiler.cpu.llvm.pointer import Pointer
from deeplayer.compiler.cpu.llvm.target import lanes_of
from deeplayer.compiler.cpu.llvm.value import INT32, Value
from deeplayer.compiler.cpu.memory import create_scratch
from deeplayer.compiler.cpu.partition import TaskPartition, ceiling, pieces
from deeplayer.compiler.cpu.routine import Call, Routine
from deeplayer.compiler.cpu.stage import Stage, get_thread_count
from deeplayer.compiler.cpu.tiles import _outer, outer_tile
from deeplayer.compiler.cpu.transposition import copy_block
from deeplayer.compiler.ir.primitives import attention as formulas
from deeplayer.compiler.ir.primitives.attention import Operands, Settings

_TOKEN_MAJOR = (0, 2, 1, 3)
# With more queries and keys than this, a head's rows are packed, or they would share cache sets.
_PACKED_LENGTH = 128
_CYCLES_PER_EXPONENTIAL = 16


class _Shape(NamedTuple):
    """What a routine is compiled for. A block has `width` lanes and at most `rows` queries."""

    size: int
    value_size: int
    width: int
    rows: int
    bias_has_queries: tuple[bool, ...]


def lower_attention(operands: Operands, settings: Settings) -> list[Symbol]:
    batch, heads, queries, _ = operands.q.shape
    result = Symbol.new(
        (batch, heads, queries, operands.v.shape[3]), operands.q.dtype, _TOKEN_MAJOR
    )
    log_totals = Symbol.new((batch, heads, queries, 1), result.dtype)
    _add_stage(operands, settings, {}, {"result": result, "log_totals": log_totals})
    return [result, log_totals]


def lower_attention_gradients(
    operands: Operands, upstream: Sequence[Symbol], settings: Settings
) -> list[Symbol]:
    gradients = {
        f"wrt_{n}": Symbol.new(x.shape, x.dtype) for n, x in zip("qkv", operands[:3], strict=True)
    }
    inputs = {
        "gradient": make_last_axis_contiguous(upstream[0]),
        "log_totals": _make_queries_contiguous(upstream[1]),
        "means": _make_queries_contiguous(upstream[2]),
    }
    _add_stage(operands, settings, inputs, gradients)
    return list(gradients.values())


def _make_queries_contiguous(x: Symbol) -> Symbol:
    return make_last_axis_contiguous(x.mT).mT


def _add_stage(
    operands: Operands, settings: Settings, upstream: dict[str, Symbol], outputs: dict[str, Symbol]
) -> None:
    q, k, v, limits, biases, seeds = operands
    (batch, heads, queries, size), (_, key_heads, keys, value_size) = q.shape, v.shape
    real, lanes, group = q.dtype, lanes_of(q.dtype), heads // key_heads
    width = lanes if queries <= lanes else max(2 * lanes, 16)
    rows = 1 if queries == 1 else width
    shape = _Shape(size, value_size, width, rows, tuple(x.shape[2] > 1 for x in biases))
    if min(queries, keys) > _PACKED_LENGTH:
        k, v = laid_out(k, range(4)), laid_out(v, range(4))
    by_query = {"limits": limits, "seeds": seeds} | {f"bias{i}": x for i, x in enumerate(biases)}
    arrays = {name: make_last_axis_contiguous(x) for name, x in {"q": q, "k": k, "v": v}.items()}
    arrays |= {n: _make_queries_contiguous(x) for n, x in by_query.items() if x is not None}
    # A backward task has all the queries of a key head, since it sums their gradients.
    count = 1 if upstream else ceiling(4 * get_thread_count() - 3, batch * key_heads)
    cuts = [pieces(batch, batch), pieces(key_heads, key_heads), pieces(queries, count, width)]
    tasks = TaskPartition.grid((batch, key_heads, queries), cuts, range(3))
    integers: dict[str, Column] = {"queries": tasks.extents[:, 2], "keys": keys, "group": group}
    pointers = {}
    for name, x in (arrays | upstream | outputs).items():
        steps = [step * (n > 1) for step, n in zip(x.steps, x.shape, strict=True)]
        strides = [steps[0], steps[1] * group, steps[2]]
        if name.removeprefix("wrt_") in ("k", "v"):
            strides, steps[1] = [*steps[:2], 0], 0
        pointers[name] = Access(x, tasks.starts @ np.array(strides), name in outputs)
        integers |= {f"{name}_head": steps[1], f"{name}_row": steps[2], f"{name}_column": steps[3]}
    integers["threshold"], factor = settings.get_dropout_numbers()
    pointers["numbers"] = Access(graph().capture(np.array([settings.scale, factor], real)))
    scratch_size = (size + value_size + keys * (2 if upstream else 1)) * width
    pointers["scratch"] = Access(create_scratch((scratch_size,), real), writes=True)
    call = Call(_backward if upstream else _forward, real, (shape,), pointers, integers)
    vectors = batch * heads * ceiling(queries, lanes) * keys / (1 + settings.is_causal)
    cycles = (size + value_size) * (1.25 if upstream else 0.5) + _CYCLES_PER_EXPONENTIAL
    graph().add(Stage([call], len(tasks), vectors * cycles))


def _multiply(
    code: Routine,
    m: tuple[Value, int],
    n: int,
    k: Value | int,
    a: tuple[Pointer, Any, Any],
    b: tuple[Pointer, Any],
    c: tuple[Pointer, Any],
    accumulates: bool = False,
) -> None:
    """Emit c = a @ b. `m` has its typical value beside it, and each pointer has its steps."""
    tile, lanes = outer_tile(m[1], n, 32, code.real), code.lanes
    width = tile.columns * lanes
    sizes = {"m": m[0], "n": n, "extent0": k, "a_row": a[1], "a_step0": a[2], "b_step0": b[1]}
    sizes |= {"c_row": c[1], "start_row": c[1], "panel_step": width}
    inner = code.bind({"a": a[0], "b": b[0], "c": c[0], "start": c[0]}, sizes)
    edges = ceiling(n % width, lanes), n % width // lanes
    _outer(inner, tile.rows, tile.columns * (n >= width), *edges, 1, "run" if accumulates else None)


class _Block:
    """The code for `count` queries of one head, from query `first` on."""

    def __init__(self, code: Routine, shape: _Shape, head: Value, first: Value) -> None:
        self.code, self.shape, self._head, self._first = code, shape, head, first
        self.count = np.minimum(code.integers["queries"] - first, shape.width)
        self.starts = range(0, shape.width, code.lanes)
        self._masks = {at: code.first(self.count - at, code.lanes) for at in self.starts}
        self._limits = {at: self.load("limits", at) for at in self.starts}
        largest = [limits.fold(np.maximum) for limits in self._limits.values()]
        self.key_count = code.value(functools.reduce(np.maximum, largest)).clip(
            0, code.integers["keys"]
        )
        self.scale, self._factor = code.pointers["numbers"][0], code.pointers["numbers"][1]
        self.scores = code.pointers["scratch"] + (shape.size + shape.value_size) * shape.width

    def get_rows(self, name: str) -> tuple[Pointer, Value]:
        integers, is_by_key = self.code.integers, name.removeprefix("wrt_") in ("k", "v")
        head, row = integers[f"{name}_head"], integers[f"{name}_row"]
        offset = 0 if is_by_key else self._head * head + self._first * row
        return self.code.pointers[name] + offset, row

    def load(self, name: str, at: int, offset: Value | int = 0) -> Value:
        return (self.get_rows(name)[0] + at + offset).load(self.code.lanes, self._masks[at])

    def store(self, name: str, at: int, value: Value) -> None:
        (self.get_rows(name)[0] + at).store(value, self._masks[at])

    def multiply_keys(self, by_key: str, by_query: str, size: int, target: Pointer) -> None:
        """target[key, query] = by_key[key] · by_query[query]."""
        code, width = self.code, self.shape.width
        transposed = code.pointers["scratch"]
        copy_block(
            code, *self.get_rows(by_query), transposed, width, self.count, code.value(size), True
        )
        left = (*self.get_rows(by_key), 1)
        _multiply(
            code, (self.key_count, 48), width, size, left, (transposed, width), (target, width)
        )

    def sum_keys(self, weights: Pointer, by_key: str, size: int, target: str) -> None:
        """target[query] = Σ weights[key, query] · by_key[key]."""
        m, left = (self.count, self.shape.rows), (weights, 1, self.shape.width)
        _multiply(
            self.code, m, size, self.key_count, left, self.get_rows(by_key), self.get_rows(target)
        )

    def sum_queries(self, weights: Pointer, by_query: str, size: int, target: str) -> None:
        """target[key] += Σ weights[key, query] · by_query[query]."""
        left, right = (weights, self.shape.width, 1), self.get_rows(by_query)
        _multiply(
            self.code,
            (self.key_count, 48),
            size,
            self.count,
            left,
            right,
            self.get_rows(target),
            True,
        )

    def visit_scores(self) -> Iterator[tuple[Value, int, Pointer]]:
        for key in self.code.loop(self.key_count):
            for at in self.starts:
                yield key, at, self.scores + (key * self.shape.width + at)

    def adjust_score(self, product: Value, key: Value, at: int) -> Any:
        score = formulas.mask_score(product, self.scale, key.astype(INT32), self._limits[at])
        for index, has_queries in enumerate(self.shape.bias_has_queries):
            name = f"bias{index}"
            offset = key * self.code.integers[f"{name}_column"]
            bias = self.load(name, at, offset) if has_queries else self.get_rows(name)[0][offset]
            score = formulas.add_bias(score, bias.spread(self.code.lanes))
        return score

    def drop(self, weight: Any, key: Value, at: int) -> Any:
        if "seeds" not in self.code.pointers:
            return weight
        threshold = self.code.integers["threshold"].astype(INT32)
        return formulas.drop_weight(weight, self.load("seeds", at), key, threshold, self._factor)


def _clear(code: Routine, pointer: Pointer, count: Value) -> None:
    for at, mask in code.vectors(count, code.lanes):
        (pointer + at).store(code.value(0, code.real, code.lanes), mask)


def _visit_blocks(code: Routine, shape: _Shape) -> Iterator[_Block]:
    # The lanes past the last query are computed too, so they must hold no subnormal numbers.
    _clear(
        code, code.pointers["scratch"], code.value((shape.size + shape.value_size) * shape.width)
    )
    for head in code.loop(code.integers["group"]):
        for first in code.loop(code.integers["queries"], step=shape.width):
            block = _Block(code, shape, head, first)
            block.multiply_keys("k", "q", shape.size, block.scores)
            yield block


def _forward(code: Routine, shape: _Shape) -> None:
    lanes = code.lanes
    for block in _visit_blocks(code, shape):
        maxima = {at: code.variable(-np.inf, code.real, lanes) for at in block.starts}
        totals = {at: code.variable(0, code.real, lanes) for at in block.starts}
        for key, at, pointer in block.visit_scores():
            score = block.adjust_score(pointer.load(lanes), key, at)
            pointer.store(score)
            maxima[at].value = where(score > maxima[at].value, score, maxima[at].value)
        shifts = {at: formulas.replace_infinite(maxima[at].value) for at in block.starts}
        for key, at, pointer in block.visit_scores():
            weight = formulas.compute_weight(pointer.load(lanes), shifts[at])
            totals[at].value += weight
            pointer.store(block.drop(weight, key, at))
        shares = {}
        for at in block.starts:
            log_total, shares[at] = formulas.compute_normalizers(shifts[at], totals[at].value)
            block.store("log_totals", at, log_total)
        for _, at, pointer in block.visit_scores():
            pointer.store(pointer.load(lanes) * shares[at])
        block.sum_keys(block.scores, "v", shape.value_size, "result")


def _backward(code: Routine, shape: _Shape) -> None:
    lanes, keys = code.lanes, code.integers["keys"]
    _clear(code, code.pointers["wrt_k"], keys * shape.size)
    _clear(code, code.pointers["wrt_v"], keys * shape.value_size)
    for block in _visit_blocks(code, shape):
        distance = keys * shape.width
        wrt_scores = block.scores + distance
        block.multiply_keys("v", "gradient", shape.value_size, wrt_scores)
        log_totals = {at: block.load("log_totals", at) for at in block.starts}
        means = {at: block.load("means", at) for at in block.starts}
        for key, at, pointer in block.visit_scores():
            score = block.adjust_score(pointer.load(lanes), key, at)
            probability = formulas.compute_weight(score, log_totals[at])
            upstream = block.drop((pointer + distance).load(lanes), key, at)
            wrt_score = formulas.compute_score_gradient(probability, upstream, means[at])
            pointer.store(block.drop(probability, key, at))
            (pointer + distance).store(wrt_score * block.scale)
        block.sum_keys(wrt_scores, "k", shape.size, "wrt_q")
        block.sum_queries(wrt_scores, "q", shape.size, "wrt_k")
        block.sum_queries(block.scores, "gradient", shape.value_size, "wrt_v")
