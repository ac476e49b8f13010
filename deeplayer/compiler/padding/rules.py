"""For each primitive, how it runs on padded operands. An op with no rule prevents padding."""

from __future__ import annotations

import math
from collections.abc import Hashable, Sequence
from typing import Any

import numpy as np

from deeplayer.compiler.ir import views
from deeplayer.compiler.ir.expressions import IDENTITY, results_of
from deeplayer.compiler.ir.formula import trace_formula
from deeplayer.compiler.ir.graph import Op
from deeplayer.compiler.ir.primitive import AnyPrimitive
from deeplayer.compiler.ir.primitives import attention, elementwise, images, rows, statistics
from deeplayer.compiler.ir.primitives.indexing import join, take_rows
from deeplayer.compiler.ir.primitives.loops import loop
from deeplayer.compiler.ir.primitives.products import product
from deeplayer.compiler.ir.primitives.reductions import reduce
from deeplayer.compiler.padding import extents, indexing
from deeplayer.compiler.padding.extents import Axis, Layout, PaddingError, is_padded
from deeplayer.compiler.padding.loops import pad_loop
from deeplayer.compiler.padding.rewriter import INT64, Padded, Rewriter, Rule, compute


def _align(
    rewriter: Rewriter, inputs: Sequence[Padded], subscripts: Sequence[Sequence[Hashable]]
) -> tuple[list[Padded], dict[Hashable, Axis]]:
    """Give the axes of one name the layout of the first. Each input takes the last names of its
    subscripts, as in broadcasting."""
    axes: dict[Hashable, Axis] = {}
    aligned = []
    for x, names in zip(inputs, subscripts, strict=True):
        triples = zip(names[len(names) - x.value.ndim :], x.layout, x.value.shape, strict=True)
        layout = [axes.setdefault(name, axis) if size > 1 else axis for name, axis, size in triples]
        aligned.append(rewriter.convert(x, tuple(layout)))
    return aligned, axes


def _complete(
    rewriter: Rewriter, key: Any, names: Sequence[Hashable], axes: dict[Hashable, Axis]
) -> Layout:
    """The layout of a result, which may have axes that no operand has."""
    counts = zip(*rewriter.observed[key], strict=True)
    return tuple(axes.get(x) or (rewriter.fit(n),) for x, n in zip(names, counts, strict=True))


def _pad_elementwise(rewriter: Rewriter, op: Op, inputs: list[Padded]) -> list[Padded]:
    if op.primitive is elementwise.update and op.get_arguments(inputs)[4] is not None:
        *inputs, indices = _pack(rewriter, op, inputs)  # A row out of range is skipped.
        inputs.append(rewriter.fill_padding(indices._replace(value=_to_int64(indices)), [0], -1))
        return rewriter.emit(op, inputs, list(map(rewriter.infer_layout, op.outputs)))
    names = range(op.outputs[0].ndim)
    if any(x.value.ndim > len(names) for x in inputs):
        return _pad_rows(rewriter, op, inputs)
    inputs, axes = _align(rewriter, inputs, [names] * len(inputs))
    return rewriter.emit(op, inputs, [_complete(rewriter, x, names, axes) for x in op.outputs])


def _to_int64(x: Padded) -> Any:
    return x.value if x.value.dtype == INT64 else compute(np.positive, x.tracer, dtype=INT64).value


def _pad_positions(rewriter: Rewriter, op: Op, inputs: list[Padded]) -> list[Padded]:
    layout = rewriter.infer_layout(op.outputs[0])
    if len(axis := extents.merge_axes(layout)) == 1:
        return rewriter.emit(op, inputs, [layout])
    return [Padded(rewriter.compute_indices(axis).reshape(op.outputs[0].shape).value, layout)]


def _pad_reduce(rewriter: Rewriter, op: Op, inputs: list[Padded]) -> list[Padded]:
    names = range(op.outputs[0].ndim)
    inputs, axes = _align(rewriter, inputs, [names] * len(inputs))
    layout = rewriter.predicted[op] = _complete(rewriter, op, names, axes)
    combine, formula, operands, shape, reduced, real, count = op.get_arguments(
        [x.tracer for x in inputs]
    )
    if masked := sorted(i for i in reduced if is_padded(layout[i])):
        identity, inner = IDENTITY[combine], formula
        if real.kind != "f":
            raise PaddingError(f"a reduction in {real} has no rule for padded operands")

        def mask_terms(is_valid: Any, *operands: Any) -> Any:
            terms = tuple(np.where(is_valid, x, identity) for x in results_of(inner, operands))
            return terms if count > 1 else terms[0]

        operands = [rewriter.make_mask(layout, masked), *operands]
        is_fusible = getattr(inner, "fusible", False)
        formula = trace_formula(mask_terms, [x.dtype for x in operands], real, is_fusible)
    results: list[Any] = reduce(combine, formula, operands, shape, reduced, real, count)
    [one] = extents.make_static_layout([1])
    kept = tuple(one if i in reduced else axis for i, axis in enumerate(layout))
    return [Padded(x.value, kept) for x in results]


def _pad_moments(rewriter: Rewriter, op: Op, inputs: list[Padded]) -> list[Padded]:
    [x], axes = _pack(rewriter, op, inputs), op.settings["axes"]
    layouts, dtype = list(map(rewriter.infer_layout, op.outputs)), x.value.dtype
    shapes = rewriter.observed[op.inputs[0]]
    count = rewriter.get_count(rewriter.fit([math.prod(s[i] for i in axes) for s in shapes]))
    mask = rewriter.make_mask(x.layout, sorted(axes))
    moments = [np.zeros((), dtype)]
    for _ in range(2):  # The second pass is taken about the mean of the first.
        operands = [mask, x.tracer, moments[0]]
        sums = reduce(np.add, _mask_deviations, operands, x.value.shape, axes, dtype, 2)
        operands = [*sums, moments[0], compute(np.positive, count, dtype=dtype)]
        moments = elementwise.evaluate(
            statistics.from_sums, operands, sums[0].shape, dtype, [dtype] * 2
        )
    return [Padded(m.value, layout) for m, layout in zip(moments, layouts, strict=True)]  # type: ignore[attr-defined]


def _mask_deviations(is_valid: Any, x: Any, guess: Any) -> Any:
    return statistics.deviations(np.where(is_valid, x, guess), guess)


def _pad_product(rewriter: Rewriter, op: Op, inputs: list[Padded]) -> list[Padded]:
    batch = range(op.outputs[0].ndim - 2)
    subscripts = [[*batch, *names] for names in ("mk", "kn", "mn")]
    (a, b, *start), axes = _align(rewriter, inputs, subscripts[: len(inputs)])
    # Both are masked, since zero times NaN is NaN.
    inputs = [rewriter.fill_padding(a, [-1]), rewriter.fill_padding(b, [-2]), *start]
    return rewriter.emit(op, inputs, [_complete(rewriter, op.outputs[0], subscripts[2], axes)])


def _pad_take_rows(rewriter: Rewriter, op: Op, inputs: list[Padded]) -> list[Padded]:
    source, indices = rewriter.pack(inputs[0], op.inputs[0], [0]), inputs[1]
    return rewriter.emit(op, [source, indices], [(*indices.layout, *source.layout[1:])])


def _pad_join(rewriter: Rewriter, op: Op, inputs: list[Padded]) -> list[Padded]:
    """The padding of each part but the last is then gathered out."""
    inputs, axis = _pack(rewriter, op, inputs), op.settings["axis"] % op.outputs[0].ndim
    [result] = rewriter.emit(op, inputs, [rewriter.infer_layout(op.outputs[0])])
    if not is_padded(*(x.layout[axis] for x in inputs[:-1])):
        return [result]
    indices, start = elementwise.positions((result.value.shape[axis],)), 0
    for [extent] in [x.layout[axis] for x in inputs[:-1]]:
        operands = np.array(start, INT64), rewriter.get_count(extent), np.array(extent.size, INT64)
        indices, start = (
            compute(_skip_padding, indices, *operands, dtype=INT64),
            start + extent.size,
        )
    taken = take_rows(np.moveaxis(result.tracer, axis, 0), indices, result.value.dtype)
    return [Padded(np.moveaxis(taken, 0, axis).value, result.layout)]  # type: ignore[attr-defined]


def _skip_padding(index: Any, start: Any, count: Any, size: Any) -> Any:
    return np.where(index < start + count, index, index + size - count)


def _pack(rewriter: Rewriter, op: Op, inputs: list[Padded]) -> list[Padded]:
    return [rewriter.pack(x, original) for x, original in zip(inputs, op.inputs, strict=True)]


def _pad_rows(rewriter: Rewriter, op: Op, inputs: list[Padded]) -> list[Padded]:
    """For an op that reads only as many rows as an operand says."""
    return rewriter.emit(op, _pack(rewriter, op, inputs), [*map(rewriter.infer_layout, op.outputs)])


def _mask_operands(*axes: int) -> Rule:
    """The rule of an op on arrays of four axes, for which zeros along `axes` are neutral."""

    def pad(rewriter: Rewriter, op: Op, inputs: list[Padded]) -> list[Padded]:
        inputs = _pack(rewriter, op, inputs)
        layouts = list(map(rewriter.infer_layout, op.outputs))
        if any(is_padded(*layout[1:2]) for layout in [*(x.layout for x in inputs), *layouts]):
            raise PaddingError(f"{op.primitive} has a varying number of channels or heads")
        masked = [rewriter.fill_padding(x, axes) if x.value.ndim == 4 else x for x in inputs]
        return rewriter.emit(op, masked, layouts)

    return pad


def _pad_image_op(rewriter: Rewriter, op: Op, inputs: list[Padded]) -> list[Padded]:
    """The batch of the images may vary, and so may their height and width in a convolution."""
    is_pool = op.primitive in (images.pool, images.pool_wrt_x)
    sums_batch = op.primitive is images.convolution_wrt_weight
    weights = [] if is_pool or sums_batch else inputs[1:]
    if any(is_padded(*x.layout) for x in weights) or (
        is_pool and any(is_padded(*rewriter.infer_layout(x)[1:]) for x in (*op.inputs, *op.outputs))
    ):
        raise PaddingError(f"{op.primitive} has a varying window or varying weights")
    return list(_mask_operands(*[0] * sums_batch, 2, 3)(rewriter, op, inputs))


def _pad_attention(rewriter: Rewriter, op: Op, inputs: list[Padded]) -> list[Padded]:
    """No query sees a padded key, and a padded query gets a limit of zero."""
    (q, k, _, limits, *_), *_, settings = op.get_arguments(inputs)
    if limits.layout[2] != q.layout[2] or (settings.is_causal and q.layout[2] != k.layout[2]):
        raise PaddingError("the limits of attention do not follow its queries")
    return list(_mask_operands(2, 3)(rewriter, op, inputs))


def _pad_lay_out(rewriter: Rewriter, op: Op, inputs: list[Padded]) -> list[Padded]:
    [lengths] = _pack(rewriter, op, inputs)
    layouts = list(map(rewriter.infer_layout, op.outputs))
    return rewriter.emit(op, [rewriter.fill_padding(lengths, [0])], layouts)


_ELEMENTWISE = elementwise.evaluate, elementwise.update, elementwise.assign, elementwise.copy
_CONVOLUTIONS = images.convolution, images.convolution_wrt_x, images.convolution_wrt_weight

RULES: dict[AnyPrimitive, Rule] = {
    **dict.fromkeys([*_ELEMENTWISE, elementwise.empty, views.broadcast], _pad_elementwise),
    **dict.fromkeys([*_CONVOLUTIONS, images.pool, images.pool_wrt_x], _pad_image_op),
    **dict.fromkeys([attention.attention, attention.attention_gradients], _pad_attention),
    **dict.fromkeys([rows.each_row, rows.reduce_segments, rows.group], _pad_rows),
    rows.lay_out: _pad_lay_out,
    elementwise.positions: _pad_positions,
    reduce: _pad_reduce,
    statistics.batch_moments: _pad_moments,
    product: _pad_product,
    take_rows: _pad_take_rows,
    join: _pad_join,
    loop: pad_loop,
    views.index: indexing.pad_index,
    views.reshape: indexing.pad_reshape,
    views.transpose: indexing.pad_transpose,
    views.strided: indexing.pad_strided,
    views.write_back: indexing.pad_write_back,
}
