"""The padding rules of views, and of the writes through them."""

from __future__ import annotations

from typing import Any

import numpy as np

from deeplayer.backend.arrays import Shape
from deeplayer.compiler.ir import views
from deeplayer.compiler.ir.graph import Op, Value
from deeplayer.compiler.ir.primitives.elementwise import positions, update
from deeplayer.compiler.ir.primitives.indexing import take_rows
from deeplayer.compiler.ir.tracer import Tracer
from deeplayer.compiler.ir.tracing import get_trace
from deeplayer.compiler.padding import extents
from deeplayer.compiler.padding.extents import Layout, PaddingError, is_padded
from deeplayer.compiler.padding.rewriter import INT64, Padded, Rewriter, compute, get_real_dtype


def get_index_key(op: Op) -> list[Any] | None:
    """The key of an op that slices, with its ellipsis expanded."""
    if op.settings.get("view", op.primitive) is not views.index:
        return None
    key = op.settings["key" if op.primitive is views.index else "setting"]
    parts = list(key) if ... in key else [*key, ...]
    hidden_count = op.inputs[0].ndim - sum(x is not None and x is not ... for x in parts)
    parts[parts.index(...) : parts.index(...) + 1] = [slice(None)] * hidden_count
    return parts


def get_starts(key: list[Any], shape: Shape) -> Shape:
    pairs = zip([part for part in key if part is not None], shape, strict=True)
    return tuple([x.indices(n)[0] if isinstance(x, slice) else int(x) % n for x, n in pairs])


class _Slicing:
    """`base` is in the layout that the key needs. `moving` lists the axes whose start varies."""

    def __init__(self, rewriter: Rewriter, op: Op, base: Padded, part: Value) -> None:
        self.key = get_index_key(op) or []
        self.starts = rewriter.predicted[op] = rewriter.infer_layout(op)
        self.moving = [i for i, start in enumerate(self.starts) if is_padded(start)]
        base_axes = iter(range(base.value.ndim))
        pairs = [(None if x is None else next(base_axes), x) for x in self.key]
        self.sources = [i for i, x in pairs if x is None or isinstance(x, slice)]
        counts = list(zip(*rewriter.observed[part], strict=True))
        base_counts = list(zip(*rewriter.observed[op.inputs[0]], strict=True))
        whole = {
            i
            for i, n in zip(self.sources, counts, strict=True)
            if i is not None and n == base_counts[i]
        }
        self.base = rewriter.pack(
            base, op.inputs[0], [i for i in range(len(base_counts)) if i not in whole]
        )
        self.layout: Layout = tuple(
            self.base.layout[i] if i in whole else (rewriter.fit(n),)
            for i, n in zip(self.sources, counts, strict=True)
        )
        self.truncated = [
            axis
            for axis, i in enumerate(self.sources)
            if i is not None
            and i not in whole
            and is_padded(self.layout[axis])
            and [x[i] + n for x, n in zip(rewriter.observed[op], counts[axis], strict=True)]
            != list(base_counts[i])
        ]
        if len(self.moving) > 1:
            raise PaddingError("a slice starts at a varying index along several axes")

    def split(self, rewriter: Rewriter, base: Any) -> tuple[Any, Any, int | None]:
        """`base` sliced along all axes but the moving one, which comes first; the rows to take of
        it; and the axis of the result that they form, if the key keeps one."""
        [axis] = self.moving
        position = [i for i, x in enumerate(self.key) if x is not None][axis]
        part, key = self.key[position], list(self.key)
        key[position] = slice(None)
        kept = sum(x is None or isinstance(x, slice) for x in key[:position])
        is_slice = isinstance(part, slice)
        count = self.layout[kept][0].size if is_slice else 1
        step = np.array((is_slice and part.step) or 1, INT64)
        start = rewriter.get_count(self.starts[axis][0])
        rows = compute(_compute_row, start, step, positions((count,)), dtype=INT64)
        return np.moveaxis(base[tuple(key)], kept, 0), rows, kept if is_slice else None


def pad_index(rewriter: Rewriter, op: Op, inputs: list[Padded]) -> list[Padded]:
    slicing = _Slicing(rewriter, op, inputs[0], op.outputs[0])
    if not slicing.moving:
        [result] = rewriter.emit(op, [slicing.base], [slicing.layout])
        return [result._replace(overlaps_base=slicing.truncated == [0])]
    table, rows, axis = slicing.split(rewriter, slicing.base.tracer)
    taken: Any = take_rows(table, rows, table.dtype)
    taken = taken[0, ...] if axis is None else np.moveaxis(taken, 0, axis)
    return [Padded(taken.value, slicing.layout)]


def pad_reshape(rewriter: Rewriter, op: Op, inputs: list[Padded]) -> list[Padded]:
    [x], [result] = inputs, op.outputs
    layout = extents.split_axis(extents.merge_axes(x.layout), result.shape)
    if layout is None or not rewriter.is_observed(result, layout):
        return [rewriter.convert(x, rewriter.infer_layout(result))]
    return rewriter.emit(op, inputs, [layout])


def pad_transpose(rewriter: Rewriter, op: Op, inputs: list[Padded]) -> list[Padded]:
    return rewriter.emit(op, inputs, [tuple(inputs[0].layout[i] for i in op.settings["axes"])])


def pad_strided(rewriter: Rewriter, op: Op, inputs: list[Padded]) -> list[Padded]:
    """All samples have the same steps, so they read a prefix of the largest's elements."""
    if is_padded(*inputs[0].layout[1:]):
        raise PaddingError("a view of a constant has steps that depend on the sizes")
    return rewriter.emit(op, inputs, [rewriter.infer_layout(op.outputs[0])])


def pad_write_back(rewriter: Rewriter, op: Op, inputs: list[Padded]) -> list[Padded]:
    (base, part), view, setting = inputs, op.settings["view"], op.settings["setting"]
    if view is views.reshape:
        if extents.merge_axes(base.layout) != extents.merge_axes(part.layout):
            return [rewriter.convert(part, base.layout)]
    elif view is views.transpose:
        part = rewriter.convert(part, tuple(base.layout[i] for i in setting))
    elif view is views.index:
        slicing = _Slicing(rewriter, op, base, op.inputs[1])
        base, part = slicing.base, rewriter.convert(part, slicing.layout)
        if slicing.moving:
            return [_write_rows(rewriter, slicing, part)]
        if slicing.truncated and not part.overlaps_base:
            part = rewriter.fill_padding(part, slicing.truncated, base.tracer[setting])
    else:
        raise PaddingError(f"a write through {view} has no rule for padded operands")
    return rewriter.emit(op, [base, part], [base.layout])


def _write_rows(rewriter: Rewriter, slicing: _Slicing, part: Padded) -> Padded:
    if slicing.truncated:
        raise PaddingError("a slice that is written has a varying start and a varying stop")
    base = Tracer(get_trace().graph, slicing.base.value)
    table, rows, axis = slicing.split(rewriter, base)
    source = part.tracer[None] if axis is None else np.moveaxis(part.tracer, axis, 0)
    update(_replace, [table], [source], get_real_dtype(base.dtype), rows, 0)
    return Padded(base.value, slicing.base.layout)


def _compute_row(start: Any, step: Any, index: Any) -> Any:
    return start + step * index


def _replace(_old: Any, new: Any) -> Any:
    return new
