"""Exporters of attention and of position embeddings."""

from __future__ import annotations

from typing import Any

import numpy as np

import deeplayer as dl
from deeplayer.interop.onnx.graph import Graph
from deeplayer.interop.onnx.padded import Padded, on_values
from deeplayer.interop.onnx.registry import exporter
from deeplayer.interop.onnx.sequences import Sequences, fill_padding, get_lengths
from deeplayer.interop.onnx.tensor import Tensor


@exporter(dl.PositionalEmbedding)
def _export_positions(layer: dl.PositionalEmbedding, graph: Graph, x: Sequences) -> Sequences:
    def add_positions(values: Tensor) -> Any:
        steps: Any = graph.arange(graph.sizes(values)[1])
        if isinstance(x, Padded):  # The padding may reach past the table.
            steps = np.where(steps < get_lengths(graph, x, 2), steps, 0)
        return values.astype(float) + graph.node("Gather", layer.weight, steps)

    return on_values(add_positions, x)


@exporter(dl.RotaryEmbedding)
def _export_rotation(layer: dl.RotaryEmbedding, graph: Graph, x: Sequences) -> Sequences:
    def rotate(values: Tensor) -> Tensor:
        by_head = _split_heads(graph, values.astype(float), layer.size)
        return graph.reshape(
            _rotate(layer, graph, by_head).transpose(0, 2, 1, 3), graph.sizes(values)
        )

    return on_values(rotate, x)


def _rotate(layer: dl.RotaryEmbedding, graph: Graph, x: Tensor) -> Any:
    """x · cos + (each feature's partner) · sin, for (batch, heads, steps, size)."""
    frequencies, interleaved = layer._rotation
    pairs = np.arange(2 * len(frequencies))
    first, second = pairs.reshape(-1, 2).T if interleaved else pairs.reshape(2, -1)
    partners, signed = np.arange(layer.size), np.zeros(layer.size)
    partners[first], partners[second] = second, first
    signed[first], signed[second] = np.negative(frequencies), frequencies
    steps = graph.node("Unsqueeze", graph.arange(graph.sizes(x)[2]), [1]).astype(float)
    angles = steps * graph.tensor(signed)
    return x * np.cos(angles) + graph.node("Gather", x, partners, axis=3) * np.sin(angles)


@exporter(dl.SelfAttention)
def _export_self_attention(layer: dl.SelfAttention, graph: Graph, x: Sequences) -> Sequences:
    heads, size = layer._describe_heads(), layer.out_proj_weight.shape[1] // layer.heads
    projections = _project(graph, fill_padding(x), layer.in_proj_weight, layer.in_proj_bias)
    counts = [heads.query_count, heads.key_count, heads.key_count]
    q, k, v = graph.outputs(3, "Split", _split_heads(graph, projections, size), counts, axis=1)
    if layer.rotary is not None:
        q, k = (_rotate(layer.rotary, graph, part) for part in (q, k))
    if heads.key_count < heads.query_count:
        shared = np.arange(heads.query_count) // (heads.query_count // heads.key_count)
        k, v = (graph.node("Gather", part, shared, axis=1) for part in (k, v))
    mixed = _attend(graph, q * heads.settings.scale, k, v, x, layer.causal)
    return on_values(
        lambda _: _project(graph, mixed, layer.out_proj_weight, layer.out_proj_bias), x
    )


@exporter(dl.CrossAttention)
def _export_cross_attention(layer: dl.CrossAttention, graph: Graph, inputs: Any) -> Sequences:
    (x, context), size = inputs, layer.size // layer.heads
    parts = zip(map(fill_padding, (x, context, context)), *layer._list_weights(), strict=True)
    q, k, v = (_split_heads(graph, _project(graph, *part), size) for part in parts)
    mixed = _attend(graph, q * size**-0.5, k, v, context, causal=False)
    return on_values(
        lambda _: _project(graph, mixed, layer.out_proj_weight, layer.out_proj_bias), x
    )


def _project(graph: Graph, x: Any, weight: Any, bias: Any) -> Any:
    y = x @ graph.tensor(weight).transpose(1, 0)
    return y if bias is None else y + graph.tensor(bias)


def _split_heads(graph: Graph, x: Tensor, size: int) -> Tensor:
    batch, steps, features = graph.sizes(x)
    return graph.reshape(x, [batch, steps, features // size, size]).transpose(0, 2, 1, 3)


def _attend(graph: Graph, q: Any, k: Tensor, v: Tensor, context: Sequences, causal: bool) -> Tensor:
    scores, keys = q @ k.transpose(0, 1, 3, 2), graph.arange(graph.sizes(k)[2])
    hidden = np.finfo(graph.real).min  # −∞ would make NaN of a query that sees nothing
    if causal:
        scores = np.where(keys <= graph.node("Unsqueeze", keys, [1]), scores, hidden)
    if isinstance(context, Padded):
        scores = np.where(keys < get_lengths(graph, context, 4), scores, hidden)
    mixed: Any = graph.node("Softmax", scores, axis=-1) @ v
    if isinstance(context, Padded):
        mixed = np.where(get_lengths(graph, context, 4) > 0, mixed, 0)
    batch, heads, steps, size = graph.sizes(q)
    return graph.reshape(mixed.transpose(0, 2, 1, 3), [batch, steps, heads * size])
