"""Products of products, in the order that avoids a large intermediate matrix."""

from __future__ import annotations

from collections import defaultdict
from dataclasses import replace

from deeplayer.compiler.ir.graph import Aliases, Graph, Op, Value
from deeplayer.compiler.ir.primitives.products import product
from deeplayer.compiler.ir.views import transpose

_LEAST_SAVING = 2  # Below this ratio of multiplications, narrow products may be the slower ones.


def reassociate_products(graph: Graph) -> Graph:
    """Compute (p q) r as p (q r), and r (p q) as (r p) q, where nothing else needs p q.

    A low-rank update so gets its factors' gradients without the gradient of the whole weight. A
    matrix that is multiplied on one side only is left, so a forward pass keeps its rounding.
    """
    readers: dict[Value, list[Op]] = defaultdict(list)
    for op in graph.ops:
        for value in op.inputs:
            readers[value].append(op)
    kept = {*graph.outputs, *graph.updates.values()}
    written = Aliases(graph).written
    rewritten: dict[Op, list[Op]] = {}
    for inner in filter(_is_plain_product, graph.ops):
        [matrix] = inner.outputs
        views: list[Op] = []
        while matrix not in kept and [_is_transposition(op) for op in readers[matrix]] == [True]:
            views += readers[matrix]
            [matrix] = views[-1].outputs
        outers = readers[matrix]
        if matrix in kept or inner.outputs[0] in written or inner in rewritten:
            continue
        if not all(_is_plain_product(op) and op.inputs.count(matrix) == 1 for op in outers):
            continue
        sides = {op.inputs.index(matrix) for op in outers}
        if len(sides) < 2 or not rewritten.keys().isdisjoint(outers):
            continue
        factors, transposes = inner.inputs, []
        if len(views) % 2:  # (p q)ᵀ is qᵀ pᵀ
            transposes = [_transpose(views[0], factor) for factor in reversed(factors)]
            factors = tuple(op.outputs[0] for op in transposes)
        new = {outer: _reassociate(matrix, factors, outer) for outer in outers}
        new_cost = sum(_count_multiplications(op) for pair in new.values() for op in pair)
        if _LEAST_SAVING * new_cost <= sum(map(_count_multiplications, [inner, *outers])):
            rewritten |= new | {view: [] for view in views} | {inner: transposes}
    return graph.rewrite([new for op in graph.ops for new in rewritten.get(op, [op])], {})


def _is_plain_product(op: Op) -> bool:
    """Whether `op` multiplies two matrices, and adds nothing."""
    return op.primitive is product and [value.ndim for value in op.inputs] == [2, 2]


def _is_transposition(op: Op) -> bool:
    return op.primitive is transpose and tuple(op.settings["axes"]) == (1, 0)


def _transpose(like: Op, matrix: Value) -> Op:
    return replace(like, inputs=(matrix,), outputs=(Value(matrix.shape[::-1], matrix.dtype),))


def _count_multiplications(op: Op) -> int:
    left, right = op.inputs
    return left.shape[0] * left.shape[1] * right.shape[1]


def _reassociate(matrix: Value, matrix_factors: tuple[Value, ...], outer: Op) -> list[Op]:
    (p, q), (left, right) = matrix_factors, outer.inputs
    is_inner_first = left is matrix
    factors = (q, right) if is_inner_first else (left, p)
    narrow = Value((factors[0].shape[0], factors[1].shape[1]), p.dtype)
    settings = outer.settings | {"zeros": ""}
    first = replace(outer, inputs=factors, settings=settings, outputs=(narrow,))
    inputs = (p, narrow) if is_inner_first else (narrow, q)
    return [first, replace(outer, inputs=inputs, settings=settings)]
