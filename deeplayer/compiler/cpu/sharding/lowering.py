"""A region becomes one stage, whose tasks each run a subprogram on one shard."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from dataclasses import dataclass, replace
from fractions import Fraction
from typing import Any

import numpy as np

from deeplayer.backend.arrays import CACHE_LINE, Array
from deeplayer.compiler.buffers.copies import assign
from deeplayer.compiler.buffers.graph import graph, use_graph
from deeplayer.compiler.buffers.lifetimes import find_constant_nodes
from deeplayer.compiler.buffers.lowering import lower_graph
from deeplayer.compiler.buffers.maps import evaluate
from deeplayer.compiler.buffers.symbol import Buffer, Symbol
from deeplayer.compiler.cpu.densities import copy_densities
from deeplayer.compiler.cpu.llvm.target import lanes_of
from deeplayer.compiler.cpu.partition import ceiling, pieces
from deeplayer.compiler.cpu.sharding.rules import Partial, Rows, Split
from deeplayer.compiler.cpu.sharding.splits import Splits, resize_shape
from deeplayer.compiler.cpu.stage import use_one_thread
from deeplayer.compiler.cpu.subprogram import Binding, Variant, add_subprograms
from deeplayer.compiler.ir.expressions import Formula
from deeplayer.compiler.ir.graph import Op, Value
from deeplayer.compiler.ir.primitive import PRIMITIVES, primitive

_TERMS_AT_ONCE = 8


@dataclass(eq=False)
class Region:
    """`ops` on `shard_count` shards of a batch of `unit_count`. If it `hoists`, work on weights
    alone is done once, before the shards, and not by each of them."""

    splits: Splits
    unit_count: int
    shard_count: int
    hoists: bool
    ops: list[Op]
    imports: list[tuple[Value, Split]]
    exports: list[tuple[Value, Split]]


@primitive(lambda region, operands: [x for x, _ in region.exports], ["operands"])
def shard_map(region: Region, operands: Sequence[Array]) -> list[Array]:
    """The exports of `region`."""
    raise NotImplementedError("only a pass for the CPU creates this op")


PRIMITIVES.discard(shard_map)  # No other device needs a lowering for it.


def lower_shard_map(region: Region, operands: Sequence[Symbol]) -> list[Symbol]:
    lowering, outer = _RegionLowering(region, operands), graph()
    sizes, size_indices = np.unique(-lowering.sizes, return_inverse=True)
    variants = []
    for size in (-sizes).tolist():
        with use_graph(outer.create_subgraph()) as inner, use_one_thread():
            variants.append(Variant(inner, lowering.lower_shard(size)))
        once = find_constant_nodes(inner.nodes, variants[-1].buffers) if region.hoists else []
        inner.nodes = [node for node in inner.nodes if node not in once]
        for node in once:
            outer.add(node)
    add_subprograms(variants, size_indices.tolist(), lowering.bindings)
    return [
        _combine_terms(x, split.combine) if isinstance(split, Partial) else x
        for x, (_, split) in zip(lowering.results, region.exports, strict=True)
    ]


class _RegionLowering:
    """The first shard to be lowered fixes the bindings, and the layouts of the results."""

    def __init__(self, region: Region, operands: Sequence[Symbol]) -> None:
        self._region, self._operands, self._outer = region, operands, graph()
        lanes, count = lanes_of(np.dtype(np.float32)), region.shard_count
        is_even = region.unit_count % (lanes * count) == 0 or region.unit_count > 8 * lanes * count
        self._starts, self.sizes = pieces(region.unit_count, count, lanes if is_even else 1)
        self.bindings: list[Binding] = []
        self.results: list[Symbol] = []

    def lower_shard(self, size: int) -> list[Buffer]:
        region, self._fraction = self._region, Fraction(size, self._region.unit_count)
        self._buffers: list[Buffer] = []
        body = region.splits.resize(region.ops, region.imports, region.exports, self._fraction)
        splits = [split for _, split in region.imports]
        outputs = lower_graph(body, list(map(self._import, self._operands, splits)))
        for index, (output, (value, split)) in enumerate(zip(outputs, region.exports, strict=True)):
            if index == len(self.results):
                self.results.append(self._create_result(output, value, split))
                copy_densities(graph(), output, self._outer, self.results[-1])
            self._export(output, self.results[index], split)
        return self._buffers

    def _import(self, x: Symbol, split: Split) -> Symbol:
        if split is None:
            return x
        if isinstance(split, Partial):
            flags = graph().capture((self._starts == 0).astype(x.dtype))
            is_first = self._bind(flags, flags[0], np.arange(len(flags)))
            return evaluate(_keep_if, [x, is_first], x.shape, x.dtype, [x.dtype])[0]
        shard = self._bind(x, *self._slice(x, split))
        copy_densities(self._outer, x, graph(), shard)
        return shard.reshape(resize_shape(x.shape, split, self._fraction))

    def _export(self, output: Symbol, result: Symbol, split: Split) -> None:
        if isinstance(split, Rows):
            view, offsets = self._slice(result, split)
        else:
            view, offsets = result[0], np.arange(len(result)) * result.steps[0]
        output, buffer = output.reshape(view.shape), output.buffer
        is_dense = output.size * output.dtype.itemsize == buffer.size and output.buffer is buffer
        if is_dense and output.steps == view.steps and buffer not in self._buffers:
            self._bind(result, view, offsets, buffer)  # Its producer writes the result directly.
        else:
            assign(self._bind(result, view, offsets), output)

    def _create_result(self, output: Symbol, value: Value, split: Split) -> Symbol:
        result = Symbol.new(value.shape, value.dtype, output.order)
        if isinstance(split, Rows):
            return result
        count, size = (
            len(self._starts),
            ceiling(result.buffer.size, 2 * CACHE_LINE) * 2 * CACHE_LINE,
        )
        steps = (size // value.dtype.itemsize, *result.steps)
        return Symbol(Buffer(count * size), (count, *value.shape), steps, value.dtype)

    def _slice(self, x: Symbol, rows: Rows) -> tuple[Symbol, Array]:
        """The first shard of `x`, with an axis for its blocks, and each shard's offset from it."""
        axis, length = rows.axis, x.shape[rows.axis] // rows.outer
        shape = (*x.shape[:axis], rows.outer, int(length * self._fraction), *x.shape[axis + 1 :])
        steps = (*x.steps[:axis], length * x.steps[axis], *x.steps[axis:])
        offsets = self._starts * (length // self._region.unit_count) * x.steps[axis]
        return replace(x, shape=shape, steps=steps).tidy(), offsets

    def _bind(
        self, x: Symbol, view: Symbol, offsets: Array, buffer: Buffer | None = None
    ) -> Symbol:
        if len(self._buffers) == len(self.bindings):
            self.bindings.append(Binding(x, offsets))
        self._buffers.append(buffer or type(x.buffer)(view.span * x.dtype.itemsize))
        return replace(view, buffer=self._buffers[-1], start=0)


def _keep_if(x: Any, flag: Any) -> Any:
    return np.where(flag > 0, x, 0)


def _combine_terms(terms: Symbol, combine: np.ufunc) -> Symbol:
    """As element-wise work, so that an optimizer's update joins it in registers."""
    total = terms[0]
    for start in range(1, len(terms), _TERMS_AT_ONCE):
        operands = [total, *(terms[i] for i in range(start, len(terms))[:_TERMS_AT_ONCE])]
        [total] = evaluate(_fold(combine), operands, total.shape, total.dtype, [total.dtype])
    return total


@functools.cache
def _fold(combine: np.ufunc) -> Formula:
    return lambda *terms: functools.reduce(combine, terms)
