"""Exporters of convolutions, pools and the other layers on images."""

from __future__ import annotations

import math
from collections.abc import Sequence
from itertools import product
from typing import Any

import numpy as np

import deeplayer as dl
from deeplayer.compiler.ir.window import Axis, Window, pair, sides
from deeplayer.interop.onnx.graph import Graph
from deeplayer.interop.onnx.registry import exporter
from deeplayer.interop.onnx.tensor import Tensor
from deeplayer.layers.upsample import list_scales


def _window(layer: Any) -> Window:
    return Window.of(layer.kernel, layer.stride, *sides(layer.padding), layer.dilation)


def _geometry(*axes: Axis) -> dict[str, Any]:
    kernels, strides, before, after, dilations = zip(*axes, strict=True)
    attributes = {"kernel_shape": kernels, "strides": strides, "pads": before + after}
    return attributes | ({"dilations": dilations} if max(dilations) > 1 else {})


@exporter(dl.Conv2d)
def _conv2d(layer: dl.Conv2d, graph: Graph, x: Tensor) -> Tensor:
    operands = x.astype(float), layer.weight, layer.bias
    return graph.node("Conv", *operands, group=layer.groups, **_geometry(*_window(layer)))


@exporter(dl.Conv1d)
def _conv1d(layer: dl.Conv1d, graph: Graph, x: Tensor) -> Tensor:
    operands = x.astype(float), layer.weight, layer.bias
    axis = Axis(layer.kernel, layer.stride, *layer.padding, layer.dilation)
    return graph.node("Conv", *operands, group=layer.groups, **_geometry(axis))


@exporter(dl.ConvTranspose2d)
def _conv_transpose2d(layer: dl.ConvTranspose2d, graph: Graph, x: Tensor) -> Tensor:
    operands = x.astype(float), layer.weight, layer.bias
    geometry = _geometry(*_window(layer)) | {"output_padding": layer.output_padding}
    return graph.node("ConvTranspose", *operands, group=layer.groups, **geometry)


@exporter(dl.MaxPool1d, dl.MaxPool2d)
def _max_pool(layer: dl.MaxPool2d, graph: Graph, x: Tensor) -> Tensor:
    return graph.node(
        "MaxPool", x.astype(float), **_geometry(*layer._extended_window[4 - x.ndim :])
    )


@exporter(dl.AvgPool1d, dl.AvgPool2d)
def _avg_pool(layer: dl.AvgPool2d, graph: Graph, x: Tensor) -> Tensor:
    given, extended = layer._window[4 - x.ndim :], layer._extended_window[4 - x.ndim :]
    if given == extended:
        return _mean_in(given, x.astype(float))
    # The layer's own padding counts as zeros, and what `ceil_mode` adds does not count.
    extra = [
        b._replace(before=0, after=b.after - a.after) for a, b in zip(given, extended, strict=True)
    ]
    padded = _pad(x.astype(float), [(axis.before, axis.after) for axis in given])
    return graph.node("AveragePool", padded, **_geometry(*extra))


def _mean_in(window: Sequence[Axis], x: Tensor) -> Tensor:
    return x.graph.node("AveragePool", x, count_include_pad=1, **_geometry(*window))


def _pad(x: Tensor, padding: Sequence[tuple[int, int]]) -> Tensor:
    before, after = zip(*padding, strict=True)
    return x.graph.node("Pad", x, [0, 0, *before, 0, 0, *after])


@exporter(dl.Upsample)
def _upsample(layer: dl.Upsample, graph: Graph, x: Tensor) -> Tensor:
    # The scales are float32 in a graph of any type.
    scales = graph.node(
        "Constant", value_floats=[1.0, 1.0, *map(float, list_scales(layer.scale, x.shape))]
    )
    sizes = zip(x.shape[2:], list_scales(layer.scale, x.shape), strict=True)
    shape = (*x.shape[:2], *(n * scale if isinstance(n, int) else None for n, scale in sizes))
    mode = "nearest" if layer.mode == "nearest" else "linear"
    return graph.node("Resize", x.astype(float), None, scales, mode=mode, shape=shape)


@exporter(dl.RandomFlip)
def _random_flip(layer: dl.RandomFlip, graph: Graph, x: Tensor) -> Tensor:
    return x


@exporter(dl.RandomCrop)
def _random_crop(layer: dl.RandomCrop, graph: Graph, x: Tensor) -> Tensor:
    y = _pad(x, sides(layer.padding))
    for axis, size in enumerate(pair(layer.size, "size", 1), 2):
        start = (graph.sizes(y)[axis] - size) // 2
        y = graph.node("Gather", y, graph.tensor(np.arange(size)) + start, axis=axis)
    return y


@exporter(dl.GroupNorm)
def _group_norm(layer: dl.GroupNorm, graph: Graph, x: Tensor) -> Any:
    batch, channels, *rest = sizes = graph.sizes(x)
    group_size = channels // layer.groups * math.prod(rest)
    groups = graph.reshape(x.astype(float), [batch, layer.groups, group_size])
    unit = np.ones(layer.groups), np.zeros(layer.groups)
    y = graph.reshape(graph.node("InstanceNormalization", groups, *unit, epsilon=layer.eps), sizes)
    if layer.weight is None or layer.bias is None:
        return y
    shape = [layer.channels, *[1] * len(rest)]
    weight, bias = (graph.reshape(graph.tensor(p), shape) for p in (layer.weight, layer.bias))
    return y * weight + bias


@exporter(dl.GlobalAvgPool2d)
def _global_avg_pool(layer: dl.GlobalAvgPool2d, graph: Graph, x: Tensor) -> Tensor:
    return graph.node("Squeeze", graph.node("GlobalAveragePool", x.astype(float)), [2, 3])


@exporter(dl.LocalResponseNorm)
def _local_response_norm(layer: dl.LocalResponseNorm, graph: Graph, x: Tensor) -> Any:
    # ONNX's LRN centres an even window on the other side, and onnxruntime's takes only images.
    x, size = x.astype(float), layer.size
    batch, channels, *rest = sizes = graph.sizes(x)
    squares = graph.reshape(x * x, [batch, 1, channels, math.prod(rest)])
    energy = _mean_in(Window.of((size, 1), 1, (size // 2, (size - 1) // 2), 0), squares)
    return x / (layer.k + layer.alpha * graph.reshape(energy, sizes)) ** layer.beta


@exporter(dl.Im2Col)
def _im2col(layer: dl.Im2Col, graph: Graph, x: Tensor) -> Tensor:
    height, width = window = _window(layer)
    padded = _pad(x.astype(float).transpose(1, 0, 2, 3), window.padding)
    taps = []
    for starts in product(*(range(0, axis.reach, axis.dilation) for axis in window)):
        ends = [
            n + 1 - axis.reach or np.iinfo(np.int64).max
            for n, axis in zip(starts, window, strict=True)
        ]
        tap = graph.node("Slice", padded, starts, ends, [2, 3], [height.stride, width.stride])
        taps.append(graph.node("Unsqueeze", tap, [1]))
    return graph.node("Flatten", graph.node("Concat", *taps, axis=1), axis=2)


@exporter(dl.Col2Im)
def _col2im(layer: dl.Col2Im, graph: Graph, x: Tensor) -> Tensor:
    channels, columns = graph.sizes(x)
    sizes = [channels, columns // (layer.height * layer.width), layer.height, layer.width]
    return graph.reshape(x.astype(float), sizes).transpose(1, 0, 2, 3)
