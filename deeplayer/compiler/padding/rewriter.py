"""`Rewriter`: copies the largest sample's graph into a trace, where padding changes no result.

Every valid element of a value equals that of the exact computation. Padding may hold anything, so
a rule masks it wherever an op would combine it with valid elements.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from deeplayer.backend.arrays import Shape
from deeplayer.compiler.ir.expressions import Formula
from deeplayer.compiler.ir.formula import trace_formula
from deeplayer.compiler.ir.graph import ArrayType, Graph, Op, Value
from deeplayer.compiler.ir.primitive import AnyPrimitive
from deeplayer.compiler.ir.primitives.elementwise import copy, evaluate, positions
from deeplayer.compiler.ir.primitives.indexing import take_rows
from deeplayer.compiler.ir.tracing import get_trace
from deeplayer.compiler.padding import extents
from deeplayer.compiler.padding.extents import Axis, Extent, Layout, PaddingError, Sizes, is_padded

INT64, BOOL = np.dtype(np.int64), np.dtype(bool)


class Padded(NamedTuple):
    """With `overlaps_base`, it is a slice whose padding is valid elements of the sliced array."""

    value: Value
    layout: Layout
    overlaps_base: bool = False

    @property
    def tracer(self) -> Any:
        return get_trace().wrap(self.value)


type Rule = Callable[[Rewriter, Op, list[Padded]], Sequence[Padded]]


class Rewriter:
    """`observed` has each sample's numbers, for the values and ops of the largest. `predicted`
    receives them as functions of the sizes. `arguments` are the scalars that a run must pass."""

    def __init__(
        self,
        rules: Mapping[AnyPrimitive, Rule],
        samples: Sequence[Sizes],
        observed: Mapping[Value | Op, Sequence[Shape]],
        scalars: Mapping[Value, int],
    ) -> None:
        self._rules, self._samples, self.observed = rules, samples, observed
        self._scalars, self._root = scalars, get_trace()
        self.predicted: dict[Value | Op, Layout] = {}
        self.arguments: dict[Hashable, Any] = {}

    def rewrite_graph(self, graph: Graph, inputs: Sequence[Padded]) -> dict[Value, Padded]:
        """Append the ops to the current trace, and return what each value became."""
        known, target = dict(zip(graph.inputs, inputs, strict=True)), get_trace().graph
        for value, allocation in graph.captured.items():
            if value in self._scalars:
                scalar = get_trace().capture(self._add_argument(self._scalars[value], value.dtype))
                if value.ndim:
                    scalar = copy(scalar.broadcast_to(value.shape), None, value.dtype)  # type: ignore[arg-type, assignment]
                known[value] = Padded(scalar.value, self.infer_layout(value))
            else:
                target.captured[value] = allocation
                target.constants |= graph.constants & {value}
                known[value] = Padded(value, self.infer_layout(value))
        for op in graph.ops:
            operands = [known[x] for x in op.inputs]
            if op.primitive in self._rules and (op.written or self._varies(op)):
                results = self._rules[op.primitive](self, op, operands)
            elif self._varies(op):
                raise PaddingError(f"{op.primitive} has no rule for padded operands")
            else:
                results = self.emit(op, operands, list(map(self.infer_layout, op.outputs)))
            known.update(zip(op.outputs, results, strict=True))
        self.predicted.update({value: x.layout for value, x in known.items()})
        return known

    def accept_body(self, graph: Graph) -> None:
        """Keep the body of a loop as it is. It must treat its padded rows independently."""
        if not self._scalars.keys().isdisjoint(graph.captured):
            raise PaddingError("the step of a loop has a constant that depends on the sizes")
        for op in graph.ops:
            self.predicted.update({key: self.infer_layout(key) for key in self._list_keys(op)})
        self.predicted.update({x: self.infer_layout(x) for x in graph.inputs})

    def _list_keys(self, op: Op) -> list[Value | Op]:
        return [*op.inputs, *op.outputs, *([op] if op in self.observed else [])]

    def _varies(self, op: Op) -> bool:
        keys = self._list_keys(op)
        return "body" in op.settings or any(len(set(self.observed[x])) > 1 for x in keys)

    def infer_layout(self, key: Value | Op) -> Layout:
        """The layout with each axis's valid elements first."""
        return tuple([(self.fit(x),) for x in zip(*self.observed[key], strict=True)])

    def fit(self, counts: Sequence[int]) -> Extent:
        return extents.fit_extent(counts, self._samples)

    def is_observed(self, value: Value, layout: Layout) -> bool:
        shapes = [extents.compute_valid_shape(layout, sizes) for sizes in self._samples]
        return shapes == list(self.observed[value])

    def emit(
        self, op: Op, inputs: Sequence[Padded], layouts: Sequence[Layout], **settings: Any
    ) -> list[Padded]:
        """Record `op` itself on `inputs`."""
        values = tuple([x.value for x in inputs])
        get_trace().graph.add(replace(op, inputs=values, settings=op.settings | settings))
        return [Padded(x, layout) for x, layout in zip(op.outputs, layouts, strict=True)]

    def get_count(self, extent: Extent) -> Any:
        """The number of valid elements, as an operand."""
        return self._add_argument(extent, INT64) if extent.scale else np.array(extent.size, INT64)

    def _add_argument(self, key: Hashable, dtype: np.dtype[Any]) -> Any:
        if key not in self.arguments:
            self.arguments[key] = self._root.add_input(ArrayType((), dtype))
        return self.arguments[key]

    def make_mask(self, layout: Layout, axes: Sequence[int]) -> Any:
        """Whether each element is valid along `axes`. It broadcasts to the layout's shape."""
        mask: Any = np.ones((), BOOL)
        for index in axes:
            for extent in layout[index]:
                operands = positions((extent.size,)), self.get_count(extent)
                mask = compute(_is_valid, mask, *operands, dtype=BOOL).reshape(-1, 1)
        shape = extents.get_shape(layout)
        return mask.reshape([size if i in axes else 1 for i, size in enumerate(shape)])

    def fill_padding(self, x: Padded, axes: Sequence[int], fill: Any = 0) -> Padded:
        """`x` with `fill`, a number or an array, in the padding along `axes`."""
        axes = sorted(i % x.value.ndim for i in axes if is_padded(x.layout[i]))
        if not axes:
            return x
        other = np.array(fill, x.value.dtype) if isinstance(fill, int) else fill
        mask = self.make_mask(x.layout, axes)
        return Padded(compute(select, mask, x.tracer, other, dtype=x.value.dtype).value, x.layout)

    def compute_indices(self, axis: Axis) -> Any:
        """Each element's index among the valid ones. Padding repeats a valid element's."""
        indices: Any = np.zeros((), INT64)
        for extent in axis:
            operands = positions((extent.size,)), self.get_count(extent)
            indices = compute(_append_digit, indices, *operands, dtype=INT64).reshape(-1, 1)
        return indices.reshape(-1)

    def convert(self, x: Padded, layout: Layout) -> Padded:
        """The same valid elements, in row-major order, in another layout of equal size."""
        if x.layout == layout:
            return x
        source = extents.merge_axes(x.layout)
        if source == extents.merge_axes(layout):
            return Padded(x.tracer.reshape(extents.get_shape(layout)).value, layout)
        return self.gather(x.value, source if len(source) > 1 else None, layout)

    def gather(self, value: Value, source: Axis | None, layout: Layout) -> Padded:
        """With no `source`, the valid elements of `value` come first, and no other is read."""
        target = extents.merge_axes(layout)
        width = math.gcd(*(axis[-1].find_static_factor() for axis in (target, source or target)))
        indices = self.compute_indices((*target[:-1], target[-1].divide(width)))
        if source is not None:
            rest, indices, stride = indices, np.zeros((), INT64), 1
            for extent in (source[-1].divide(width), *source[-2::-1]):
                count, step = self.get_count(extent), np.array(stride, INT64)
                indices = compute(_add_digit, indices, rest, count, step, dtype=INT64)
                rest, stride = (
                    compute(np.floor_divide, rest, count, dtype=INT64),
                    stride * extent.size,
                )
        rows: Any = take_rows(get_trace().wrap(value).reshape(-1, width), indices, value.dtype)  # type: ignore[arg-type]
        return Padded(rows.reshape(extents.get_shape(layout)).value, layout)

    def pack(self, x: Padded, original: Value, axes: Sequence[int] | None = None) -> Padded:
        """`x`, which `original` became, with the valid elements first along `axes`, or all."""
        counts = list(zip(*self.observed[original], strict=True))
        layout = [
            (self.fit(counts[i]),) if len(axis) > 1 and (axes is None or i in axes) else axis
            for i, axis in enumerate(x.layout)
        ]
        return self.convert(x, tuple(layout))


def compute(formula: Formula, *operands: Any, dtype: np.dtype[Any]) -> Any:
    real = get_real_dtype(dtype)
    function = trace_formula(formula, [x.dtype for x in operands], real)
    shape = np.broadcast_shapes(*(x.shape for x in operands))
    return evaluate(function, operands, shape, real, [dtype])[0]


def get_real_dtype(dtype: np.dtype[Any]) -> np.dtype[Any]:
    return np.dtype(np.float64 if dtype.itemsize == 8 else np.float32)


def select(condition: Any, x: Any, other: Any) -> Any:
    return np.where(condition, x, other)


def _is_valid(is_outer_valid: Any, index: Any, count: Any) -> Any:
    return is_outer_valid & (index < count)


def _append_digit(index: Any, digit: Any, count: Any) -> Any:
    return index * count + np.minimum(digit, count - 1)


def _add_digit(total: Any, index: Any, count: Any, stride: Any) -> Any:
    return total + index % count * stride
