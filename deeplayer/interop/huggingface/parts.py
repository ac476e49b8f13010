"""What the families' pipelines share."""

from __future__ import annotations

from typing import Any

import deeplayer as dl
from deeplayer.interop.huggingface.config import Config
from deeplayer.interop.huggingface.tensors import Tensors


def build_ends(
    config: Config, tensors: Tensors, name: str, count: int, size: int, is_tied: bool
) -> tuple[Any, Any]:
    """The embedding, and the layer that gives the logits."""
    words, head = dl.Embedding(count, size), dl.Dense(size, count, bias=False)
    # As in transformers, a file's own head overrides the tie.
    has_own_head = tensors.are_different(f"{name}.weight", "lm_head.weight")
    if config.get_flag("tie_word_embeddings", is_tied) and not has_own_head:
        # A file keeps either name of a tied tensor.
        is_renamed = f"{name}.weight" not in tensors and "lm_head.weight" in tensors
        head.weight = tensors.fill_layer(words, "lm_head" if is_renamed else name).weight
    else:
        tensors.fill_layer(words, name)
        tensors.fill_layer(head, "lm_head")
    return words, dl.PerToken(head)


def fill_attention(
    tensors: Tensors, layer: Any, parts: dict[str, Any], output: str, transposed: bool = False
) -> None:
    for key in ("weight", "bias"):
        named = {f"{name}.{key}": count for name, count in parts.items()}
        tensors.fill(getattr(layer, f"in_proj_{key}"), named, transposed)
        tensors.fill(getattr(layer, f"out_proj_{key}"), {f"{output}.{key}": None}, transposed)


def append_dropout(layer: Any, rate: float) -> Any:
    return layer >> dl.Dropout(rate) if rate else layer
