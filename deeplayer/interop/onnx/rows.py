"""Exporters of the layers on matrices, and of those on arrays of any shape."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import numpy as np

import deeplayer as dl
from deeplayer.interop.onnx.graph import Graph
from deeplayer.interop.onnx.padded import Padded, on_values
from deeplayer.interop.onnx.registry import exporter
from deeplayer.interop.onnx.tensor import Tensor
from deeplayer.kernels import nonlinearities as known

# Runtimes fuse these operators into their neighbours, which they would not do for the formulas.
_ACTIVATIONS: dict[Callable[..., Any], Callable[..., Any]] = {
    known.RELU.function: lambda x: x.graph.node("Relu", x),
    known.LEAKY_RELU.function: lambda x, slope: x.graph.node("LeakyRelu", x, alpha=float(slope)),
    known.SELU.function: lambda x: x.graph.node("Selu", x),
    known.SIGMOID.function: lambda x: x.graph.node("Sigmoid", x),
    known.SILU.function: lambda x: x * x.graph.node("Sigmoid", x),
    known.SOFTPLUS.function: lambda x: x.graph.node("Softplus", x),
    known.GELU.function: lambda x: x * (x.graph.node("Erf", x / math.sqrt(2)) + 1) * 0.5,
}


@exporter(dl.Elementwise)
def _elementwise(layer: dl.Elementwise, graph: Graph, x: Tensor | Padded) -> Tensor | Padded:
    def trace(x: Tensor) -> Tensor:
        x = x.astype(float)
        if layer.function in _ACTIVATIONS:
            y = _ACTIVATIONS[layer.function](x, *layer._constants)
        else:
            y = layer.function(x, *(graph.tensor(c, float) for c in layer._constants))
        ignores_x = getattr(y, "ndim", 0) < x.ndim
        return graph.tensor(np.full_like(x, y) if ignores_x else y, float)

    return on_values(trace, x)


@exporter(dl.Lambda)
def _lambda(layer: dl.Lambda, graph: Graph, x: Any) -> Any:
    return layer.forward(x)


@exporter(dl.Dropout)
def _dropout(layer: dl.Dropout, graph: Graph, x: Tensor | Padded) -> Tensor | Padded:
    return on_values(lambda x: x.astype(float), x)


@exporter(dl.Dense)
def _dense(layer: dl.Dense, graph: Graph, x: Tensor) -> Tensor:
    if x.ndim == 2:
        return graph.node("Gemm", x.astype(float), layer.weight, layer.bias, transB=1)
    y = graph.node("MatMul", x.astype(float), graph.tensor(layer.weight).transpose(1, 0))
    return y if layer.bias is None else graph.node("Add", y, layer.bias)


@exporter(dl.RBM)
def _rbm(layer: dl.RBM, graph: Graph, x: Tensor) -> Tensor:
    totals = graph.node("Gemm", x.astype(float), layer.weight, layer.hidden_bias, transB=1)
    return graph.node("Sigmoid", totals)


@exporter(dl.MatMul)
def _matmul(layer: dl.MatMul, graph: Graph, x: tuple[Tensor, Tensor]) -> Tensor:
    return graph.node("MatMul", x[0].astype(float), x[1].astype(float))


@exporter(dl.Softmax)
def _softmax(layer: dl.Softmax, graph: Graph, x: Tensor) -> Tensor:
    return graph.node("Softmax", x.astype(float), axis=layer.axis)


@exporter(dl.LogSoftmax)
def _log_softmax(layer: dl.LogSoftmax, graph: Graph, x: Tensor) -> Tensor:
    return graph.node("LogSoftmax", x.astype(float), axis=layer.axis)


@exporter(dl.BatchNorm)
def _batch_norm(layer: dl.BatchNorm, graph: Graph, x: Tensor) -> Tensor:
    weight = np.ones(layer.channels) if layer.weight is None else layer.weight
    bias = np.zeros(layer.channels) if layer.bias is None else layer.bias
    operands = x.astype(float), weight, bias, layer.running_mean, layer.running_var
    return graph.node("BatchNormalization", *operands, epsilon=float(layer.eps))


@exporter(dl.LayerNorm)
def _layer_norm(layer: dl.LayerNorm, graph: Graph, x: Tensor) -> Tensor:
    weight = graph.tensor(np.ones(layer.size) if layer.weight is None else layer.weight)
    operands = x.astype(float), weight, layer.bias
    return graph.node("LayerNormalization", *operands, axis=-weight.ndim, epsilon=float(layer.eps))


@exporter(dl.RMSNorm)
def _rms_norm(layer: dl.RMSNorm, graph: Graph, x: Tensor) -> Any:
    x = x.astype(float)
    y = x / np.sqrt(graph.node("ReduceMean", x * x, range(-len(layer._shape), 0)) + layer.eps)
    return y if layer.weight is None else y * graph.tensor(layer.weight)


@exporter(dl.Standardize)
def _standardize(layer: dl.Standardize, graph: Graph, x: Tensor) -> Any:
    return (x - graph.tensor(layer.mean)) / graph.tensor(layer.std)


@exporter(dl.Flatten)
def _flatten(layer: dl.Flatten, graph: Graph, x: Tensor) -> Tensor:
    batch, *rest = graph.sizes(x)
    return graph.reshape(x, [batch, math.prod(rest)])


@exporter(dl.Reshape)
def _reshape(layer: dl.Reshape, graph: Graph, x: Tensor) -> Tensor:
    batch, *rest = graph.sizes(x)
    missing = math.prod(rest) // abs(math.prod(layer.shape))
    return graph.reshape(x, [batch, *(missing if size == -1 else size for size in layer.shape)])


@exporter(dl.Transpose)
def _transpose(layer: dl.Transpose, graph: Graph, x: Tensor) -> Tensor:
    return x.transpose(*layer.get_permutation(x.ndim))
