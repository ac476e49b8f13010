"""Llama (Touvron et al., 2023), with grouped key-value heads and rotary positions."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

import deeplayer as dl
from deeplayer.interop.huggingface.config import Config
from deeplayer.interop.huggingface.parts import build_ends, fill_attention
from deeplayer.interop.huggingface.tensors import Tensors


def build_llama(config: Config, tensors: Tensors) -> list[dl.Layer]:
    size, inner = config.get_size("hidden_size", 4096), config.get_size("intermediate_size", 11008)
    heads = config.get_size("num_attention_heads", 32)
    key_heads, each = (
        config.get_size("num_key_value_heads", heads),
        config.get_size("head_dim", size // heads),
    )
    count = config.get_size("vocab_size", 32000)
    words, head = build_ends(config, tensors, "embed_tokens", count, size, False)
    stages = [words]

    def build_norm(name: str) -> Any:
        return tensors.fill_layer(dl.RMSNorm(size, config.get_number("rms_norm_eps", 1e-6)), name)

    for index in range(config.get_size("num_hidden_layers", 32)):
        block = f"layers.{index}"
        attention = dl.SelfAttention(
            size,
            heads,
            causal=True,
            dropout=config.get_number("attention_dropout", 0.0),
            bias=config.get_flag("attention_bias", False),
            key_value_heads=key_heads,
            head_size=each,
            rotary=_build_rotary(config, each),
        )
        counts = {"q": heads, "k": key_heads, "v": key_heads}
        parts = {f"{block}.self_attn.{name}_proj": n * each for name, n in counts.items()}
        fill_attention(tensors, attention, parts, f"{block}.self_attn.o_proj")
        gate, up, down = (
            tensors.fill_layer(
                dl.Dense(a, b, config.get_flag("mlp_bias", False)), f"{block}.mlp.{name}_proj"
            )
            for name, a, b in [("gate", size, inner), ("up", size, inner), ("down", inner, size)]
        )
        gated = dl.Product(gate >> config.create_activation("hidden_act", "silu"), up)
        stages += [
            dl.Residual(dl.PerToken(build_norm(f"{block}.input_layernorm")) >> attention),
            dl.Residual(
                dl.PerToken(build_norm(f"{block}.post_attention_layernorm") >> gated >> down)
            ),
        ]
    stages += [dl.PerToken(build_norm("norm")), head]
    tensors.require_used(r"(layers\.(?!.*rotary_emb\.inv_freq$)|norm\.|lm_head\.bias)")
    return stages


def _build_rotary(config: Config, size: int) -> dl.RotaryEmbedding:
    name = "rope_scaling" if config.settings.get("rope_scaling") else "rope_parameters"
    nested = config.get(
        name,
        {},
        lambda x: isinstance(x, dict) and x.keys() <= set(_ROPE_KEYS),
        f"an object with keys among {_ROPE_KEYS}",
    )
    rope = Config(config.settings | {"rope_type": nested.get("type")} | nested)
    rope.get_choice("partial_rotary_factor", 1, [1])
    base = rope.get_number("rope_theta", 10000.0)
    kind = rope.get(
        "rope_type", "default", lambda x: x in _ROPE_TYPES, f"{name} of a type in {_ROPE_TYPES}"
    )
    if kind == "default":
        return dl.RotaryEmbedding(size, base)
    frequencies = base ** (-np.arange(0, size, 2) / size)
    unscaled: Any = 0.0
    if kind == "llama3":  # Only the pairs that turn few times in the original context slow down.
        turns = frequencies * rope.get_size("original_max_position_embeddings") / math.tau
        limits = rope.get_number("low_freq_factor"), rope.get_number("high_freq_factor")
        unscaled = np.interp(turns, limits, (0, 1))
    scaled = frequencies * (unscaled + np.divide(1 - unscaled, rope.get_number("factor")))
    return dl.RotaryEmbedding(size, frequencies=scaled.tolist())


_ROPE_TYPES = ("default", "linear", "llama3")
_ROPE_KEYS = (
    *("type", "rope_type", "rope_theta", "partial_rotary_factor"),
    *("factor", "low_freq_factor", "high_freq_factor", "original_max_position_embeddings"),
)
