"""The export of a derived layer: its `forward`'s primitives, and its layers' own exports."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
from onnx import helper

from deeplayer.backend.models import walk
from deeplayer.backend.parameter import Parameter
from deeplayer.compiler.ir import graph as ir
from deeplayer.compiler.ir import views
from deeplayer.compiler.ir.formula import ScalarFunction
from deeplayer.compiler.ir.primitives.reductions import stop_if
from deeplayer.compiler.ir.structure import flatten_tree
from deeplayer.compiler.passes.dead_code import eliminate_dead_code
from deeplayer.derivatives.arrays.scanning import scan
from deeplayer.derivatives.derived import Derived
from deeplayer.derivatives.layer_calls import layer_call
from deeplayer.interop.onnx.errors import ExportError
from deeplayer.interop.onnx.free_sizes import FreeSizes, make_size_error
from deeplayer.interop.onnx.graph import Graph
from deeplayer.interop.onnx.primitives import TRANSLATIONS
from deeplayer.interop.onnx.probes import exported_call, trace_probes
from deeplayer.interop.onnx.registry import exporter
from deeplayer.interop.onnx.tensor import Tensor
from deeplayer_protocols import Lambda, Layer, flatten

type Values = Sequence[ir.Value]  # The same value in each probe.


@exporter(Derived, Lambda.derived_class)  # type: ignore[arg-type, type-abstract]
def export_derived(layer: Layer, graph: Graph, x: Any) -> Any:
    probes = trace_probes(layer, x)
    parameters = {id(p.value): p for _, p in walk(layer) if isinstance(p, Parameter)}
    known = {value: parameters.get(id(array), array) for value, array in probes[0].arrays.items()}
    translator = _Translator(graph, FreeSizes(graph), known)
    return probes[0].result.fill(translator.run([probe.graph for probe in probes], flatten(x)[0]))


def _prune(graph: ir.Graph) -> list[ir.Op]:
    """An export makes no checks, and takes each weight whole."""
    ops = [op for op in graph.ops if op.primitive not in (stop_if, views.strided)]
    return eliminate_dead_code(graph.rewrite(ops, {})).ops


class _Translator:
    """Walks one graph of each probe in step, and adds the nodes that serve them all."""

    def __init__(self, graph: Graph, sizes: FreeSizes, known: dict[ir.Value, Any]) -> None:
        self._graph, self._sizes, self._known = graph, sizes, known

    def run(self, graphs: Sequence[ir.Graph], inputs: Sequence[Tensor]) -> list[Tensor]:
        self._captured = {
            x: memory.array for graph in graphs for x, memory in graph.captured.items()
        }
        for tensor, *values in zip(inputs, *(graph.inputs for graph in graphs), strict=True):
            self._known[values[0]] = tensor
            self._sizes.register(tensor, [x.shape for x in values])
        programs = list(map(_prune, graphs))
        if len({tuple((op.primitive, len(op.inputs)) for op in ops) for ops in programs}) > 1:
            raise make_size_error("the sequence of operations")
        for ops in zip(*programs, strict=True):
            operands = [
                self._read(values) for values in zip(*(op.inputs for op in ops), strict=True)
            ]
            results = self._translate(ops, operands)
            for tensor, *values in zip(results, *(op.outputs for op in ops), strict=True):
                shapes = [x.shape for x in values]
                result = Tensor(self._graph, tensor.name, tensor.dtype, self._sizes.label(shapes))
                self._known[values[0]] = result
                self._sizes.register(result, shapes)
        return [self._read(values) for values in zip(*(g.outputs for g in graphs), strict=True)]

    def _read(self, values: Values) -> Tensor:
        if values[0] in self._known:
            return self._graph.tensor(self._known[values[0]])
        arrays, graph = [self._captured[x] for x in values], self._graph
        if all(np.array_equal(x, arrays[0], equal_nan=True) for x in arrays):
            return graph.tensor(arrays[0])
        if all(x.size == 1 for x in arrays):
            constant = graph.tensor(self._sizes.fit([x.item() for x in arrays]))
        elif all(np.array_equal(x.ravel(), np.arange(x.size)) for x in arrays):
            constant = graph.arange(self._sizes.fit([x.size for x in arrays]))
        else:
            raise make_size_error("a constant array other than np.arange")
        shape = self._fit([x.shape for x in arrays])
        reshaped: Tensor = TRANSLATIONS[views.reshape](
            graph, constant.astype(arrays[0].dtype), shape
        )
        return reshaped

    def _fit(self, settings: Sequence[Any]) -> Any:
        """One setting for all probes, with a tensor for each number that differs between them."""
        first = settings[0]
        if type(first) in (int, float):
            return self._sizes.fit(settings)
        if type(first) in (tuple, list):
            return tuple(map(self._fit, zip(*settings, strict=True)))
        if type(first) is slice:
            return slice(*self._fit([(x.start, x.stop, x.step) for x in settings]))
        if isinstance(first, ScalarFunction) and len(set(settings)) > 1:
            steps = zip(*(x.instructions for x in settings), strict=True)
            fitted = [xs[0]._replace(operands=self._fit([x.operands for x in xs])) for xs in steps]
            return ScalarFunction(
                first.arity, fitted, first.results, first.returns_tuple, first.fusible
            )
        return first

    def _translate(self, ops: Sequence[ir.Op], operands: list[Tensor]) -> Sequence[Tensor]:
        op = ops[0]
        if op.primitive is exported_call:
            x = op.settings["template"].fill(operands)
            return flatten(self._graph.export(op.settings["layer"], x))[0]
        if op.primitive is layer_call:
            return operands[len(operands) - len(op.outputs) :]
        if op.primitive is scan:
            return self._translate_scan(ops, operands)
        if op.primitive not in TRANSLATIONS:
            raise ExportError(f"forward uses {op.primitive}, which cannot be exported")
        settings = {
            name: self._fit([x.settings[name] for x in ops])
            for name in op.settings
            if name != "shape"
        }
        if "shape" in op.settings:
            settings["shape"] = self._fit_shape(
                [x.settings["shape"] for x in ops], op.primitive is views.reshape
            )
        arguments = ir.Op(op.primitive, op.inputs, settings, (), (), op.structure).get_arguments(
            operands
        )
        return flatten_tree(TRANSLATIONS[op.primitive](self._graph, *arguments))[0]

    def _fit_shape(self, shapes: Sequence[tuple[int, ...]], infers_one: bool) -> list[Any]:
        sizes = []
        for numbers in zip(*shapes, strict=True):
            try:
                sizes.append(self._sizes.fit(numbers))
            except ExportError:
                if not infers_one:
                    raise
                sizes, infers_one = [*sizes, -1], False
        return sizes

    def _translate_scan(self, ops: Sequence[ir.Op], operands: list[Tensor]) -> list[Tensor]:
        graph, bodies = self._graph, [op.settings["body"] for op in ops]
        body, (state, sequences, constants) = bodies[0], bodies[0].partition(operands)
        sequences = [*sequences, graph.arange(self._sizes.fit([x.length for x in bodies]))]

        def order(x: Tensor) -> Tensor:
            return (
                graph.node("Slice", x, [-1], [-(2**62)], [0], [-1], shape=x.shape)
                if body.reverse
                else x
            )

        sequences = list(map(order, sequences))
        types = [(x.dtype, x.shape) for x in state] + [(x.dtype, x.shape[1:]) for x in sequences]
        inputs = [Tensor(graph, graph.fresh("step"), *pair) for pair in types]
        outer, graph.nodes = graph.nodes, []
        try:
            translator = _Translator(graph, self._sizes.fork(), {})
            results = translator.run([x.graph for x in bodies], [*inputs[:-1], *constants])
            outputs = [graph.node("Identity", x) for x in results]
        finally:
            nodes, graph.nodes = graph.nodes, outer
        given, made = ([x.describe() for x in xs] for xs in (inputs, outputs))
        step = helper.make_graph(nodes, graph.fresh("scan"), given, made)
        names = [graph.fresh("Scan") for _ in outputs]
        sources = [x.name for x in (*state, *sequences)]
        outer.append(
            helper.make_node("Scan", sources, names, body=step, num_scan_inputs=len(sequences))
        )
        stacked = [
            Tensor(graph, name, x.dtype, (None, *x.shape))
            for name, x in zip(names, outputs, strict=True)
        ]
        return [*stacked[: len(state)], *map(order, stacked[len(state) :])]
