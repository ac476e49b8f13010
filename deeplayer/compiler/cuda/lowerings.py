"""The GPU's lowering of each primitive."""

from __future__ import annotations

from functools import partial

from deeplayer.compiler.buffers.graph import Graph, Lowerings
from deeplayer.compiler.buffers.lowering import COMMON_LOWERINGS, lower_loop
from deeplayer.compiler.cuda import (
    attention,
    convolutions,
    formulas,
    products,
    reductions,
    rows,
    segments,
    windows,
)
from deeplayer.compiler.cuda.loops import scan
from deeplayer.compiler.ir.primitives import attention as attention_primitives
from deeplayer.compiler.ir.primitives import elementwise, images, loops
from deeplayer.compiler.ir.primitives import products as product_primitives
from deeplayer.compiler.ir.primitives import reductions as reduction_primitives
from deeplayer.compiler.ir.primitives import rows as row_primitives

LOWERINGS: Lowerings = {
    **COMMON_LOWERINGS,
    elementwise.evaluate: formulas.evaluate,
    elementwise.update: formulas.update,
    reduction_primitives.reduce: reductions.reduce,
    reduction_primitives.stop_if: reductions.stop_if,
    product_primitives.product: products.product,
    images.convolution: convolutions.convolution,
    images.convolution_wrt_x: convolutions.convolution_wrt_x,
    images.convolution_wrt_weight: convolutions.convolution_wrt_weight,
    images.gather: windows.gather,
    images.scatter: windows.scatter,
    images.pool: windows.pool,
    images.pool_wrt_x: windows.pool_wrt_x,
    row_primitives.each_row: rows.each_row,
    row_primitives.reduce_segments: rows.reduce_segments,
    row_primitives.lay_out: segments.lay_out,
    row_primitives.group: segments.group,
    attention_primitives.attention: attention.attention,
    attention_primitives.attention_gradients: attention.attention_gradients,
    loops.loop: partial(lower_loop, scan),
}


def create_graph() -> Graph:
    return Graph("cuda", LOWERINGS)
