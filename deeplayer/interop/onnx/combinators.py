"""Exporters of the layers that are made of layers."""

from __future__ import annotations

import operator
from collections.abc import Callable
from functools import partial, reduce
from typing import Any

import deeplayer as dl
from deeplayer.editing.low_rank import LoRA
from deeplayer.editing.reparametrized import Reparametrized
from deeplayer.interop.onnx.graph import Graph
from deeplayer.interop.onnx.padded import on_values
from deeplayer.interop.onnx.registry import exporter
from deeplayer.interop.onnx.tensor import Tensor


@exporter(dl.Chain, dl.Stages, dl.Learner, dl.Frozen, dl.Checkpointed, dl.Identity)
def _series(layer: dl.Layer, graph: Graph, x: Any) -> Any:
    for child in layer.children():
        x = graph.export(child, x)
    return x


@exporter(dl.Repeat)
def _repeat(layer: dl.Repeat, graph: Graph, x: Any) -> Any:
    for _ in range(layer.times):
        x = graph.export(layer.inner, x)
    return x


@exporter(dl.Branches)
def branches(layer: dl.Layer, graph: Graph, x: Any) -> tuple[Any, ...]:
    return tuple(graph.export(child, x) for child in layer.children())


@exporter(dl.Combinator)
def _combinator(layer: dl.Combinator, graph: Graph, x: Any) -> Any:
    return graph.export(layer.rule, (graph.export(layer.left, x), graph.export(layer.right, x)))


@exporter(dl.Residual)
def _residual(layer: dl.Residual, graph: Graph, x: Any) -> Any:
    return _combined(operator.add, (graph.export(layer.inner, x), x))


@exporter(dl.Sum)
def _sum(layer: dl.Sum, graph: Graph, x: Any) -> Any:
    return _combined(operator.add, _align_branches(layer, graph, x))


@exporter(dl.Product)
def _product(layer: dl.Product, graph: Graph, x: Any) -> Any:
    return _combined(operator.mul, _align_branches(layer, graph, x))


def _align_branches(layer: dl.Sum | dl.Product, graph: Graph, x: Any) -> tuple[Any, ...]:
    outputs = branches(layer, graph, x)
    if not layer.broadcast:
        return outputs
    rank = max(output.ndim for output in outputs)
    return tuple(
        graph.node("Unsqueeze", output, [*range(output.ndim, rank)])
        if output.ndim < rank
        else output
        for output in outputs
    )


@exporter(dl.Parallel)
def _parallel(layer: dl.Parallel, graph: Graph, x: Any) -> tuple[Any, ...]:
    return tuple(graph.export(child, part) for child, part in zip(layer.layers, x, strict=True))


@exporter(dl.Select)
def _select(layer: dl.Select, graph: Graph, x: Any) -> Any:
    return layer.apply(x)


@exporter(Reparametrized, LoRA)
def _reparametrized(layer: Reparametrized, graph: Graph, x: Any) -> Any:
    with dl.training(False):
        return graph.export(layer.make_view(layer.compute_weights()), x)


@exporter(dl.Concatenate)
def _concatenate(layer: dl.Concatenate, graph: Graph, x: Any) -> Any:
    return joined(layer.axis, *branches(layer, graph, x))


def joined(axis: int, *parts: Tensor) -> Tensor:
    if len({part.dtype for part in parts}) > 1:
        parts = tuple(part.astype(float) for part in parts)
    return parts[0].graph.node("Concat", *parts, axis=axis)


def _combined(rule: Callable[[Any, Any], Tensor], outputs: tuple[Any, ...]) -> Any:
    return reduce(partial(dl.map_leaves, partial(on_values, rule)), outputs)
