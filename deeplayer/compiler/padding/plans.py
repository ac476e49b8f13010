"""`BucketPlan`: one program for all the sizes between two bounds."""

from __future__ import annotations

import logging
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np

from deeplayer.backend.devices import array_module, is_array, on_gpu
from deeplayer.compiler.ir.graph import Aliases, Graph, Value
from deeplayer.compiler.ir.inputs import is_plain_numbers
from deeplayer.compiler.ir.primitives.indexing import take_rows
from deeplayer.compiler.ir.primitives.rows import each_row
from deeplayer.compiler.ir.structure import flatten_tree, unflatten_tree
from deeplayer.compiler.ir.tracer import Tracer
from deeplayer.compiler.ir.tracing import Trace
from deeplayer.compiler.padding import extents
from deeplayer.compiler.padding.extents import Extent, PaddingError, Sizes, is_padded
from deeplayer.compiler.padding.history import Pattern
from deeplayer.compiler.padding.rewriter import Padded, Rewriter
from deeplayer.compiler.padding.rules import RULES
from deeplayer.compiler.padding.samples import Sample
from deeplayer.compiler.padding.scalars import fit_scalar
from deeplayer.compiler.plan import Plan

_logger = logging.getLogger("deeplayer")

# Traces the function on values, under a guard. The result is no `Sample` if Python must run it.
type Sampler = Callable[[Sequence[Any]], Any]


class PaddedCall:
    """Stands for the plan of one shape."""

    __slots__ = ("guard", "run")
    runs_python = False

    def __init__(self, guard: Callable[[], bool], run: Callable[..., Any]) -> None:
        self.guard, self.run = guard, run


class BucketPlan:
    """The function is traced at the bucket's largest, smallest and second smallest sizes. The
    graphs must differ only in sizes, as the rules predict, and in scalars.

    This library's code changes its graph only at thresholds, so the sizes in between agree too.
    User code that reads a shape could do anything, so it is traced and compared at every size.
    """

    nbytes = 4096

    def __init__(
        self,
        sampler: Sampler,
        values: Sequence[Any],
        pattern: Pattern,
        bounds: tuple[Sizes, Sizes],
        constant: bool,
    ) -> None:
        smallest, largest = bounds
        second = min(smallest[0] + 1, largest[0]), *largest[1:]
        self._sizes = [*dict.fromkeys([largest, smallest, second, (largest[0], *smallest[1:])])]
        self.guard: Callable[[], bool] = True.__bool__
        self._plan: Plan | None = None
        try:
            templates = [_create_templates(values, pattern, sizes) for sizes in self._sizes]
            self._build(list(map(sampler, templates)), templates[0], constant)
        except Exception as error:  # The function may refuse a size that only a sample has.
            _logger.info("Planning each shape up to %s on its own: %s", largest, str(error))
            self._plan = None

    def _build(self, samples: list[Sample], templates: list[Any], constant: bool) -> None:
        first = samples[0]
        self.guard = first.guard
        if any(type(x) is not Sample or x.signature != first.signature for x in samples):
            raise PaddingError("the graph depends on the sizes")
        self._signature, self._numbers = first.signature, first.numbers
        self._constants = _list_constants(first)
        # For the constants that vary, by index: functions of the sizes, where those are known.
        self._scalars: dict[int, Any] = {}
        for index, column in enumerate(zip(*map(_list_constants, samples), strict=True)):
            if any(x is not column[0] for x in column) and all(map(_is_uniform, column)):
                numbers = [np.asarray(x).item(0) for x in column]
                if len(set(map(repr, numbers))) > 1:
                    tolerance = 4e-7 if np.asarray(column[0]).itemsize < 8 else 1e-15
                    self._scalars[index] = fit_scalar(numbers, self._sizes, tolerance)
        self._traces_each_size = None in self._scalars.values() or any(
            x.reads_sizes for x in samples
        )
        trace = self._rewrite(samples)
        _refuse_tables(
            first.graph, [x for x in first.graph.inputs if is_padded(*self._predicted[x])]
        )
        for sample, sizes in zip(samples[1:], self._sizes[1:], strict=True):
            if not self._agrees(sample, sizes):
                raise PaddingError("a shape or a constant is not as the rules predict")
        scalars = [np.zeros((), dtype) for _, dtype in self._arguments]
        traced = trace, first.leaves, first.structure
        self._plan = Plan(traced, [*templates, *scalars], constant)
        self.nbytes = 2 * self._plan.nbytes
        indices = [i for i, x in enumerate(templates) if is_array(x)]
        pairs = zip(indices, first.graph.inputs, strict=True)
        self._padded = {i: templates[i].size for i, x in pairs if is_padded(*self._predicted[x])}
        if not self._traces_each_size:
            del self._signature, self._numbers, self._predicted

    def _rewrite(self, samples: list[Sample]) -> Trace:
        first, graph = samples[0], samples[0].graph
        columns = zip(*(x.numbers.values() for x in samples), strict=True)
        observed = dict(zip(first.numbers, columns, strict=True))
        scalars = {x: i for i, x in enumerate(first.arrays) if i in self._scalars}
        trace = Trace(first.trace.device)
        trace.graph.inputs, trace.written_arrays = list(graph.inputs), first.trace.written_arrays
        trace.free = first.trace.free
        with trace.activate():
            rewriter = Rewriter(RULES, self._sizes, observed, scalars)
            inputs = [Padded(x, rewriter.infer_layout(x)) for x in graph.inputs]
            inputs = [
                rewriter.gather(x.value, None, x.layout) if is_padded(*x.layout) else x
                for x in inputs
            ]
            known = rewriter.rewrite_graph(graph, inputs)
            outputs = [rewriter.pack(known[x], x) for x in graph.outputs]
        for value, version in graph.updates.items():
            if known[value].value is not value or is_padded(*known[value].layout):
                raise PaddingError("an array whose size varies is written in place")
            trace.graph.updates[value] = known[version].value
        trace.graph.outputs = [x.value for x in outputs]
        self._predicted, self._captured = rewriter.predicted, list(first.arrays)
        self._written = {i for i, x in enumerate(first.arrays) if x in graph.updates}
        self._arguments = [(key, tracer.dtype) for key, tracer in rewriter.arguments.items()]
        indices = [i for i, leaf in enumerate(first.leaves) if isinstance(leaf, Tracer)]
        pairs = zip(indices, outputs, strict=True)
        self._results = {i: x.layout for i, x in pairs if is_padded(*x.layout)}
        self._is_one_array = first.structure is None
        return trace

    def _agrees(self, sample: Any, sizes: Sizes) -> bool:
        """Whether the program, at `sizes`, computes the graph of `sample`."""
        if type(sample) is not Sample or sample.signature != self._signature:
            return False
        for (key, largest), numbers in zip(
            self._numbers.items(), sample.numbers.values(), strict=True
        ):
            layout = self._predicted.get(key)
            if numbers != (extents.compute_valid_shape(layout, sizes) if layout else largest):
                return False
        pairs = enumerate(zip(self._constants, _list_constants(sample), strict=True))
        return all(
            own is other
            or (i in self._scalars and _is_uniform(other))
            or (i not in self._written and _is_prefix(other, own))
            for i, (own, other) in pairs
        )

    def bind(self, sampler: Sampler, values: Sequence[Any], sizes: Sizes) -> PaddedCall | None:
        """What runs the program on values like `values`, if it is valid for them."""
        if self._plan is None:
            return None
        guard = self.guard
        if self._traces_each_size:
            sample = sampler(values)
            if not self._agrees(sample, sizes):
                return None
            constants = _list_constants(sample)
            scalars: dict[Any, Any] = {i: np.asarray(constants[i]).item(0) for i in self._scalars}
            guard = partial(_hold_both, guard, sample.guard) if sample.reads_sizes else guard
        else:
            scalars = {i: function(sizes) for i, function in self._scalars.items()}
        arguments = [
            np.array(key.count_valid(sizes) if type(key) is Extent else scalars[key], dtype)
            for key, dtype in self._arguments
        ]
        keys = {
            i: tuple([slice(extent.count_valid(sizes)) for [extent] in layout])
            for i, layout in self._results.items()
        }
        start = len(self._captured)
        numbers = {i - start: type(self._constants[i])(x) for i, x in scalars.items() if i >= start}
        run: Callable[..., Any] = self._plan.run
        # The program gathers from contiguous memory. A GPU's needs all of the planned size.
        copied = {
            i: size
            for i, size in self._padded.items()
            if on_gpu(values[i]) or not values[i].flags.c_contiguous
        }
        if copied:
            run = partial(_run_on_copies, run, copied)
        if self._is_one_array and keys:
            key = keys[0]
            return PaddedCall(
                guard, lambda given, repeats=1: run((*given, *arguments), repeats)[key]
            )

        def run_padded(given: Sequence[Any], repeats: int = 1) -> Any:
            result = run((*given, *arguments), repeats)
            if not keys and not numbers:
                return result
            leaves, structure = flatten_tree(result)
            for index, key in keys.items():
                leaves[index] = leaves[index][key]
            for index, number in numbers.items():
                leaves[index] = number
            return unflatten_tree(structure, leaves)

        return PaddedCall(guard, run_padded)


def _refuse_tables(graph: Graph, padded_inputs: Sequence[Value]) -> None:
    """Padding copies an argument, which is too slow for a table of which few rows are read."""
    aliases = Aliases(graph)
    for op in graph.ops:
        if op.primitive in (take_rows, each_row) and op.outputs:
            tables = [x for x in op.inputs if x.ndim and aliases[x] in padded_inputs]
            if any(x.shape[0] > 4 * op.outputs[0].shape[0] for x in tables):
                raise PaddingError("an argument whose size varies is a table")


def _hold_both(first: Callable[[], bool], second: Callable[[], bool]) -> bool:
    return first() and second()


def _run_on_copies(run: Any, sizes: dict[int, int], values: Sequence[Any], repeats: int) -> Any:
    copies = list(values)
    for index, size in sizes.items():
        x = values[index]
        copies[index] = array_module(x).empty(size, x.dtype)
        copies[index][: x.size].reshape(x.shape)[...] = x
    return run(copies, repeats)


def _create_templates(values: Sequence[Any], pattern: Pattern, sizes: Sizes) -> list[Any]:
    """`values`, with the shapes that `pattern` has at `sizes`. Nothing reads the new arrays."""
    templates, remaining = list(values), iter(pattern)
    for index, x in enumerate(values):
        axes = [next(remaining) for _ in x.shape] if is_array(x) else []
        if min(axes, default=0) < 0:
            shape = [size if size >= 0 else sizes[~size] for size in axes]
            templates[index] = array_module(x).empty(shape, x.dtype)
            if not on_gpu(x) and is_plain_numbers(x):
                templates[index].flags.writeable = False
    return templates


def _list_constants(sample: Sample) -> list[Any]:
    """The captured arrays, then the leaves of the result, with None for each traced one."""
    leaves = [None if isinstance(leaf, Tracer) else leaf for leaf in sample.leaves]
    return [*sample.arrays.values(), *leaves]


def _is_uniform(x: Any) -> bool:
    """Whether it is a number, or an array that repeats one."""
    is_filled = type(x) is np.ndarray and x.size > 0 and (x.size == 1 or (x == x.item(0)).all())
    return type(x) in (int, float) or bool(is_filled)


def _is_prefix(part: Any, whole: Any) -> bool:
    if type(part) is not np.ndarray or type(whole) is not np.ndarray:
        return not is_array(part) and type(part) is type(whole) and bool(part == whole)
    key: Any = (*map(slice, part.shape), ...)
    return bool(part.tobytes() == whole[key].tobytes())
