"""GPT-2 (Radford et al., 2019). Its files store each matrix as (inputs, outputs)."""

from __future__ import annotations

from typing import Any

import deeplayer as dl
from deeplayer.interop.huggingface.config import Config
from deeplayer.interop.huggingface.parts import append_dropout, build_ends, fill_attention
from deeplayer.interop.huggingface.tensors import Tensors


def build_gpt2(config: Config, tensors: Tensors) -> list[dl.Layer]:
    for alias, name in _GPT2_ALIASES.items():
        config.settings[name] = config.settings.get(alias, config.settings.get(name))
    size, heads = config.get_size("n_embd", 768), config.get_size("n_head", 12)
    inner, rate = config.get_size("n_inner", 4 * size), config.get_number("resid_pdrop", 0.1)
    words, head = build_ends(
        config, tensors, "wte", config.get_size("vocab_size", 50257), size, True
    )
    positions = dl.PositionalEmbedding(config.get_size("n_positions", 1024), size)
    stages = [
        words,
        tensors.fill_layer(positions, "wpe"),
        dl.Dropout(config.get_number("embd_pdrop", 0.1)),
    ]

    def build_norm(name: str) -> Any:
        return tensors.fill_layer(
            dl.LayerNorm(size, config.get_number("layer_norm_epsilon", 1e-5)), name
        )

    for index in range(config.get_size("n_layer", 12)):
        block, scale = f"h.{index}", None if config.get_flag("scale_attn_weights", True) else 1.0
        if config.get_flag("scale_attn_by_inverse_layer_idx", False):
            scale = (scale or (size / heads) ** -0.5) / (index + 1)
        dropout = config.get_number("attn_pdrop", 0.1)
        attention = dl.SelfAttention(size, heads, causal=True, dropout=dropout, scale=scale)
        fill_attention(
            tensors, attention, {f"{block}.attn.c_attn": None}, f"{block}.attn.c_proj", True
        )
        up = tensors.fill_layer(dl.Dense(size, inner), f"{block}.mlp.c_fc", transposed=True)
        down = tensors.fill_layer(dl.Dense(inner, size), f"{block}.mlp.c_proj", transposed=True)
        activation = config.create_activation("activation_function", "gelu_new")
        feed_forward = build_norm(f"{block}.ln_2") >> up >> activation >> down
        stages += [
            dl.Residual(
                append_dropout(dl.PerToken(build_norm(f"{block}.ln_1")) >> attention, rate)
            ),
            dl.Residual(dl.PerToken(append_dropout(feed_forward, rate))),
        ]
    stages += [dl.PerToken(build_norm("ln_f")), head]
    # attn.bias and attn.masked_bias are the causal mask.
    tensors.require_used(r"h\.(?!\d+\.attn\.(masked_)?bias$)|lm_head\.bias")
    return stages


_GPT2_ALIASES = {
    "hidden_size": "n_embd",
    "max_position_embeddings": "n_positions",
    "num_attention_heads": "n_head",
    "num_hidden_layers": "n_layer",
}
