"""The CPU's lowering of each primitive."""

from __future__ import annotations

from functools import partial

from deeplayer.compiler.buffers import maps
from deeplayer.compiler.buffers.graph import Graph, Lowerings
from deeplayer.compiler.buffers.lowering import COMMON_LOWERINGS, lower_loop
from deeplayer.compiler.cpu import (
    bfloat16,
    checks,
    columns,
    moments,
    pooling,
    reduction,
    rows,
    scanning,
    segments,
    transposition,
)
from deeplayer.compiler.cpu.attention import lower_attention, lower_attention_gradients
from deeplayer.compiler.cpu.sharding.lowering import lower_shard_map, shard_map
from deeplayer.compiler.ir.primitives import (
    attention,
    elementwise,
    images,
    indexing,
    loops,
    products,
    reductions,
    statistics,
)
from deeplayer.compiler.ir.primitives import rows as row_primitives

LOWERINGS: Lowerings = {
    **COMMON_LOWERINGS,
    elementwise.evaluate: maps.evaluate,
    elementwise.update: maps.update,
    indexing.reverse: maps.reverse,
    reductions.reduce: reduction.reduce,
    statistics.batch_moments: moments.lower_moments,
    reductions.stop_if: checks.stop_if,
    products.product: bfloat16.product,
    images.convolution: bfloat16.convolution,
    images.convolution_wrt_x: bfloat16.convolution_wrt_x,
    images.convolution_wrt_weight: bfloat16.convolution_wrt_weight,
    images.gather: columns.gather,
    images.scatter: columns.scatter,
    images.pool: pooling.pool,
    images.pool_wrt_x: pooling.pool_wrt_x,
    row_primitives.each_row: rows.each_row,
    row_primitives.reduce_segments: rows.reduce_segments,
    row_primitives.lay_out: segments.lay_out,
    row_primitives.group: segments.group,
    attention.attention: lower_attention,
    attention.attention_gradients: lower_attention_gradients,
    loops.loop: partial(lower_loop, scanning.scan),
    shard_map: lower_shard_map,
}


def create_graph() -> Graph:
    return Graph("cpu", LOWERINGS, transposition.transpose)
