"""BERT (Devlin et al., 2019): embeddings, then two stages for each block."""

from __future__ import annotations

from typing import Any

import deeplayer as dl
from deeplayer.interop.huggingface.config import Config
from deeplayer.interop.huggingface.parts import append_dropout, fill_attention
from deeplayer.interop.huggingface.tensors import Tensors


def build_bert(config: Config, tensors: Tensors, token_types: bool = False) -> list[dl.Layer]:
    config.get_choice("position_embedding_type", "absolute", ["absolute"])
    config.get_choice("directionality", "bidi", ["bidi"])
    size, inner = config.get_size("hidden_size", 768), config.get_size("intermediate_size", 3072)
    eps, rate = (
        config.get_number("layer_norm_eps", 1e-12),
        config.get_number("hidden_dropout_prob", 0.1),
    )
    words: Any = dl.Embedding(config.get_size("vocab_size", 30522), size)
    types = dl.Embedding(config.get_size("type_vocab_size", 2), size)
    positions = dl.PositionalEmbedding(config.get_size("max_position_embeddings", 512), size)
    for name, table in {"word": words, "token_type": types, "position": positions}.items():
        tensors.fill_layer(table, f"embeddings.{name}_embeddings")
    if token_types:
        words = dl.Sum(dl.Select(0) >> words, dl.Select(1) >> types)
    else:  # Every token has type 0.
        positions.weight.value += types.weight.value[0]
    norm = tensors.fill_layer(dl.LayerNorm(size, eps), "embeddings.LayerNorm")
    stages = [words, positions, dl.PerToken(append_dropout(norm, rate))]
    for index in range(config.get_size("num_hidden_layers", 12)):
        block = f"encoder.layer.{index}"
        attention = dl.SelfAttention(
            size,
            config.get_size("num_attention_heads", 12),
            config.get_flag("is_decoder", False),
            dropout=config.get_number("attention_probs_dropout_prob", 0.1),
        )
        parts = {f"{block}.attention.self.{name}": size for name in ("query", "key", "value")}
        fill_attention(tensors, attention, parts, f"{block}.attention.output.dense")
        first, second = (
            tensors.fill_layer(dl.LayerNorm(size, eps), f"{block}.{name}.LayerNorm")
            for name in ("attention.output", "output")
        )
        up = tensors.fill_layer(dl.Dense(size, inner), f"{block}.intermediate.dense")
        down = tensors.fill_layer(dl.Dense(inner, size), f"{block}.output.dense")
        feed_forward = up >> config.create_activation("hidden_act", "gelu") >> down
        stages += [
            dl.Residual(append_dropout(attention, rate)),
            dl.PerToken(first >> dl.Residual(append_dropout(feed_forward, rate)) >> second),
        ]
    tensors.require_used(r"encoder\.|embeddings\.(?!position_ids|token_type_ids)")
    return stages
