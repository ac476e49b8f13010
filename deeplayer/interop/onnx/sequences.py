"""Exporters of the layers on words and sequences."""

from __future__ import annotations

from functools import partial
from typing import Any

import numpy as np

import deeplayer as dl
from deeplayer.backend.arrays import Array
from deeplayer.backend.devices import to_host
from deeplayer.interop.onnx.combinators import joined
from deeplayer.interop.onnx.graph import Graph
from deeplayer.interop.onnx.padded import Padded, on_values
from deeplayer.interop.onnx.registry import exporter
from deeplayer.interop.onnx.tensor import Tensor
from deeplayer.layers.recurrent import split_state

type Sequences = Tensor | Padded


@exporter(dl.WordDropout)
def _word_dropout(layer: dl.WordDropout, graph: Graph, words: Sequences) -> Sequences:
    return words


@exporter(dl.Embedding)
def _embedding(layer: dl.Embedding, graph: Graph, words: Sequences) -> Sequences:
    def look_up(words: Any) -> Tensor:
        # Gather counts a negative number from the end. One past the end is refused, as it is here.
        rows = np.where(words < 0, layer.words, words.astype(np.int64))
        return graph.node("Gather", layer.weight, rows)

    return on_values(look_up, words)


@exporter(dl.PerToken)
def _per_token(layer: dl.PerToken, graph: Graph, x: Sequences) -> Sequences:
    def along(x: Tensor) -> Tensor:
        batch, steps, *features = graph.sizes(x)
        rows = graph.export(layer.inner, graph.reshape(x, [batch * steps, *features]))
        return graph.reshape(rows, [batch, steps, *graph.sizes(rows)[1:]])

    return on_values(along, x)


@exporter(dl.SequencePool)
def _sequence_pool(layer: dl.SequencePool, graph: Graph, x: Sequences) -> Any:
    is_max = layer.mode == "max"
    values = fill_padding(x, -np.inf if is_max else 0)
    pooled = graph.node("ReduceMax" if is_max else "ReduceSum", values, [1], keepdims=0)
    if layer.mode == "sum":
        return pooled
    lengths = get_lengths(graph, x, pooled.ndim)
    return np.where(lengths > 0, pooled, 0) if is_max else pooled / np.maximum(lengths, 1)


@exporter(dl.LastStep)
def _last_step(layer: dl.LastStep, graph: Graph, x: Sequences) -> Tensor:
    values = fill_padding(x)
    if layer.reverse or isinstance(x, Tensor):
        return graph.node("Gather", values, 0 if layer.reverse else -1, axis=1)
    # An empty sequence indexes step −1, which is padding, and so zero.
    return graph.node("GatherND", values, get_lengths(graph, x, 2) - 1, batch_dims=1)


@exporter(dl.Bidirectional)
def _bidirectional(layer: dl.Bidirectional, graph: Graph, x: Any) -> Any:
    inputs = layer._list_inputs(x)
    outputs = list(map(graph.export, layer.branches, inputs))
    if not isinstance(outputs[0], tuple):
        return on_values(partial(joined, -1), *outputs)
    sequences, states = zip(*outputs, strict=True)
    return on_values(partial(joined, -1), *sequences), states


@exporter(dl.LSTM)
def _lstm(layer: dl.LSTM, graph: Graph, x: Any) -> Any:
    return _recur("LSTM", [0, 3, 1, 2], layer, graph, x)


@exporter(dl.GRU)
def _gru(layer: dl.GRU, graph: Graph, x: Any) -> Any:
    return _recur("GRU", [1, 0, 2], layer, graph, x, linear_before_reset=1)


def _recur(
    operator: str,
    gates: list[int],
    layer: dl.LSTM | dl.GRU,
    graph: Graph,
    x: Any,
    **settings: Any,
) -> Any:
    """`gates` lists our gates in ONNX's order."""

    def reordered(*parameters: dl.Parameter) -> Array:
        blocks = [np.split(to_host(parameter.value), len(gates)) for parameter in parameters]
        return np.concatenate([block[gate] for block in blocks for gate in gates])[None]

    x, state = split_state(x) if layer.return_state else (x, None)
    state_count = 2 if operator == "LSTM" else 1
    initial = state if isinstance(state, tuple) else [state] * state_count
    states, *final = graph.outputs(
        1 + state_count * layer.return_state,
        operator,
        fill_padding(x).transpose(1, 0, 2),
        reordered(layer.weight_ih),
        reordered(layer.weight_hh),
        reordered(layer.bias_ih, layer.bias_hh),
        x.lengths.astype(np.int32) if isinstance(x, Padded) else None,
        *(None if s is None else graph.node("Unsqueeze", s.astype(float), [0]) for s in initial),
        hidden_size=layer.hidden,
        direction="reverse" if layer.reverse else "forward",
        **settings,
    )
    y = on_values(lambda _: graph.node("Squeeze", states, [1]).transpose(1, 0, 2), x)
    if not layer.return_state:
        return y
    parts: list[Any] = [graph.node("Squeeze", part, [0]) for part in final]
    if isinstance(x, Padded):  # ONNX leaves the state of an empty sequence open.
        pairs = zip(parts, initial, strict=True)
        parts = [np.where(get_lengths(graph, x, 2) > 0, a, 0 if b is None else b) for a, b in pairs]
    return y, tuple(parts) if state_count == 2 else parts[0]


def fill_padding(x: Sequences, filler: float = 0) -> Tensor:
    return (x.filled(filler) if isinstance(x, Padded) else x).astype(float)


def get_lengths(graph: Graph, x: Sequences, rank: int) -> Any:
    """Shaped to broadcast along the first of `rank` axes."""
    if isinstance(x, Tensor):
        return graph.tensor(graph.sizes(x)[1])
    return graph.node("Unsqueeze", x.lengths, list(range(1, rank))) if rank > 1 else x.lengths
