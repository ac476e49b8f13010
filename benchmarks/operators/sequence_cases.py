"""The layers and kernels for sequences, all of one length, which is PyTorch's fastest case."""

from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import nn

import deeplayer as dl
from benchmarks.operators.case import Case, Data
from benchmarks.operators.kernel_cases import aten, row
from benchmarks.operators.layer_cases import rows

# Batch, steps and features.
SEQUENCES = (8, 10, 32), (32, 64, 128), (5, 19, 42)
WORDS = 5000
_attend = nn.functional.scaled_dot_product_attention


def words(data: Data) -> Any:
    return data.random.integers(WORDS, size=SEQUENCES[data.size][:2])


def kernel_rows() -> Iterator[Case]:
    def table(data: Data) -> Sequence[Any]:
        return words(data), data.normal(WORDS, SEQUENCES[data.size][2])

    def gradient(data: Data) -> Sequence[Any]:
        return *data.several(1, SEQUENCES), words(data), WORDS

    def sparse_sums(gradient: Any, words: Any, height: int) -> Any:
        return aten.embedding_sparse_backward.default(gradient, words, height, -1, False).coalesce()

    def dropped(words: Any, rate: float, unknown: int, key: Any) -> Any:
        return words.masked_fill(torch.rand(words.shape) < rate, unknown)

    def pooled(data: Data) -> Sequence[Any]:
        [x] = data.several(1, SEQUENCES)
        return data.normal(len(x), x.shape[2]), x, "mean"

    def heads(data: Data, count: int) -> Sequence[Any]:
        batch, steps, size = SEQUENCES[data.size]
        return [data.normal(batch, 2, steps, size // 2) for _ in range(count)]

    def both_passes(gradient: Any, *inputs: Any) -> Any:
        return torch.autograd.grad(_attend(*(x.requires_grad_() for x in inputs)), inputs, gradient)

    key = np.array(7, np.uint64)
    yield row("attention", partial(heads, count=3), _attend)
    yield row("attention_gradients", partial(heads, count=4), both_passes)
    yield row("lookup", table, torch.embedding, lambda words, table: (table, words))
    yield row("lookup_wrt_table", gradient, sparse_sums)
    yield row("drop_words", lambda data: (words(data), 0.1, 0, key), dropped, random=True)
    yield row("sequence_pool", lambda data: pooled(data)[1:], lambda x, _: x.mean(1))
    yield row("sequence_pool_wrt_x", pooled, lambda g, x, _: g[:, None].expand_as(x) / x.shape[1])


def recurrent(name: str) -> Iterator[Case]:
    return rows(
        name,
        SEQUENCES,
        lambda s: getattr(dl, name)(s[2], s[2]),
        lambda s: getattr(nn, name)(s[2], s[2], batch_first=True),
        ways=[lambda module, x: module(x)[0]],
    )


def _fused_attention(module: Any, x: Any) -> Any:
    projections = nn.functional.linear(x, module.in_proj_weight, module.in_proj_bias)
    parts = projections.unflatten(2, (3, module.num_heads, -1)).permute(2, 0, 3, 1, 4)
    mixed = _attend(*parts)
    return module.out_proj(mixed.transpose(1, 2).flatten(2))


def _make_rotation(shape: Sequence[int]) -> Any:
    _, steps, size = shape
    angles = torch.arange(steps)[:, None] * 1e4 ** (-torch.arange(0, size, 2) / size)
    cosines, sines = angles.cos().repeat(1, 2), torch.cat([-angles.sin(), angles.sin()], 1)
    return lambda x: x * cosines + x.roll(size // 2, 2) * sines


def cases() -> Iterator[Case]:
    layer_rows = partial(rows, shapes=SEQUENCES)
    yield from kernel_rows()
    yield from recurrent("LSTM")
    yield from recurrent("GRU")
    yield from layer_rows(
        "Bidirectional",
        ours=lambda s: dl.Bidirectional(dl.GRU(s[2], s[2]), dl.GRU(s[2], s[2], reverse=True)),
        theirs=lambda s: nn.GRU(s[2], s[2], batch_first=True, bidirectional=True),
        ways=[lambda module, x: module(x)[0]],
    )
    yield from layer_rows(
        "SelfAttention",
        ours=lambda s: dl.SelfAttention(s[2], 2),
        theirs=lambda s: nn.MultiheadAttention(s[2], 2, batch_first=True),
        ways=[lambda module, x: module(x, x, x, need_weights=False)[0], _fused_attention],
    )
    yield from layer_rows(
        "CrossAttention",
        ours=lambda s: dl.CrossAttention(s[2], 2),
        theirs=lambda s: nn.MultiheadAttention(s[2], 2, batch_first=True),
        example=lambda data: tuple(data.several(2, SEQUENCES)),
        ways=[lambda module, x, context: module(x, context, context, need_weights=False)[0]],
    )
    yield from layer_rows(
        "PositionalEmbedding",
        ours=lambda s: dl.PositionalEmbedding(*s[1:]),
        theirs=lambda s: nn.Embedding(*s[1:]),
        ways=[lambda module, x: x + module.weight],
    )
    yield from layer_rows(
        "RotaryEmbedding", ours=lambda s: dl.RotaryEmbedding(s[2]), theirs=_make_rotation
    )
    yield from layer_rows(
        "PerToken",
        ours=lambda s: dl.PerToken(dl.Dense(s[2], s[2])),
        theirs=lambda s: nn.Linear(s[2], s[2]),
    )
    yield from layer_rows(
        "Embedding",
        ours=lambda s: dl.Embedding(WORDS, s[2]),
        theirs=lambda s: nn.Embedding(WORDS, s[2], sparse=True),
        example=words,
    )
    yield from layer_rows(
        "SequencePool", ours=lambda s: dl.SequencePool(), theirs=lambda s: lambda x: x.mean(1)
    )
    yield from layer_rows(
        "LastStep", ours=lambda s: dl.LastStep(), theirs=lambda s: lambda x: x[:, -1]
    )
