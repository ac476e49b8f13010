"""The primitives that NumPy's functions are reduced to, as ONNX operators.

Each function takes the graph and the primitive's arguments, in which a size
that depends on a free axis is a tensor.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from deeplayer.compiler.ir import views
from deeplayer.compiler.ir.expressions import IDENTITY, results_of
from deeplayer.compiler.ir.primitive import AnyPrimitive
from deeplayer.compiler.ir.primitives import elementwise, indexing, products, reductions
from deeplayer.derivatives.arrays import primitives
from deeplayer.interop.onnx.builder import Builder
from deeplayer.interop.onnx.tensor import Tensor

_NAMES = {np.add: ("Sum", "add"), np.maximum: ("Max", "max"), np.minimum: ("Min", "min")}
_END = 2**62


def make_vector(graph: Builder, sizes: Sequence[Any]) -> Any:
    if not any(isinstance(size, Tensor) for size in sizes):
        return np.array(sizes, np.int64)
    parts = [graph.node("Unsqueeze", n, [0]) if isinstance(n, Tensor) else [n] for n in sizes]
    return graph.node("Concat", *parts, axis=0)


def _reshape(graph: Builder, x: Any, sizes: Sequence[Any]) -> Tensor:
    shape = tuple(None if isinstance(size, Tensor) or size < 0 else size for size in sizes)
    return graph.node("Reshape", x, make_vector(graph, sizes), allowzero=1, shape=shape)


def _expand(graph: Builder, x: Any, sizes: Sequence[Any]) -> Tensor:
    shape = tuple(None if isinstance(size, Tensor) else size for size in sizes)
    return graph.node("Expand", x, make_vector(graph, sizes), shape=shape)


def _index(graph: Builder, x: Tensor, key: tuple[Any, ...]) -> Tensor:
    parts = [*key] if any(part is ... for part in key) else [*key, ...]
    position = [part is ... for part in parts].index(True)
    count = sum(part is not None for part in parts) - 1
    parts[position : position + 1] = [slice(None)] * (x.ndim - count)
    axis = 0
    for part in parts:
        if part is None:
            x = graph.node("Unsqueeze", x, [axis])
        elif not isinstance(part, slice):
            x, axis = graph.node("Gather", x, np.asarray(part), axis=axis), axis - 1
        elif any(bound is not None for bound in (part.start, part.stop, part.step)):
            bounds = zip((part.start, part.stop, axis, part.step), (0, _END, 0, 1), strict=True)
            vectors = [make_vector(graph, [default if n is None else n]) for n, default in bounds]
            x = graph.node(
                "Slice", x, *vectors, shape=(*x.shape[:axis], None, *x.shape[axis + 1 :])
            )
        axis += 1
    return x


def _write_back(graph: Builder, base: Tensor, part: Tensor, view: Any, setting: Any) -> Tensor:
    positions = _reshape(
        graph, graph.node("Range", 0, graph.node("Size", base), 1), graph.sizes(base)
    )
    targets = TRANSLATIONS[view](graph, positions, setting)
    flat = (_reshape(graph, x, [-1]) for x in (base, targets, part))
    return _reshape(graph, graph.node("ScatterElements", *flat), graph.sizes(base))


def _evaluate(
    graph: Builder, formula: Any, operands: Any, shape: Any, real: Any, dtypes: Any
) -> Any:
    results = [
        graph.tensor(x).astype(t)
        for x, t in zip(results_of(formula, operands), dtypes, strict=True)
    ]
    # One NumPy function broadcasts its operands by itself.
    is_whole = getattr(formula, "fusible", False) and len(formula.instructions) <= 1
    return results if is_whole else [_expand(graph, x, shape) for x in results]


def _reduce(
    graph: Builder,
    combine: Any,
    formula: Any,
    operands: Any,
    shape: Any,
    axes: Any,
    real: Any,
    count: int,
) -> list[Tensor]:
    terms = _evaluate(graph, formula, operands, shape, real, [real] * count)
    operator = f"Reduce{_NAMES[combine][0]}"
    return [
        graph.node(operator, x, np.array(axes, np.int64), noop_with_empty_axes=1) for x in terms
    ]


def _multiply(graph: Builder, a: Tensor, b: Tensor, start: Any, *hints: Any) -> Any:
    return a @ b if start is None else a @ b + start


def _scatter(graph: Builder, combine: Any, values: Tensor, rows: Tensor, row_count: Any) -> Tensor:
    table = _expand(graph, IDENTITY[combine], [row_count, *graph.sizes(values)[1:]])
    indices = graph.node("Unsqueeze", rows, [1])
    return graph.node("ScatterND", table, indices, values, reduction=_NAMES[combine][1])


TRANSLATIONS: dict[AnyPrimitive, Callable[..., Any]] = {
    views.transpose: lambda graph, x, axes: x.transpose(*axes) if axes else x,
    views.reshape: _reshape,
    views.broadcast: _expand,
    views.index: _index,
    views.write_back: _write_back,
    elementwise.evaluate: _evaluate,
    elementwise.copy: lambda graph, x, order, dtype: x.astype(dtype),
    elementwise.assign: lambda graph, target, x: _expand(
        graph, x.astype(target.dtype), graph.sizes(target)
    ),
    reductions.reduce: _reduce,
    products.product: _multiply,
    indexing.take_rows: lambda graph, x, rows, dtype: graph.node(
        "Gather", x, rows.astype(np.int64)
    ).astype(dtype),
    indexing.reverse: lambda graph, x, axis: graph.node(
        "Slice", x, [-1], [-_END], [axis], [-1], shape=x.shape
    ),
    indexing.join: lambda graph, parts, axis, dtype: graph.node(
        "Concat", *(x.astype(dtype) for x in parts), axis=axis
    ),
    primitives.scatter: _scatter,
    primitives.cumulative_sum: lambda graph, x, axis: graph.node("CumSum", x, axis),
    primitives.identity: lambda graph, x: x,
    primitives.detach: lambda graph, x: x,
}
