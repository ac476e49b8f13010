"""Which layers can run on one chunk after another."""

from __future__ import annotations

from deeplayer.backend.models import walk
from deeplayer.layers.attention import SelfAttention
from deeplayer.layers.checkpointed import Checkpointed
from deeplayer.layers.conv1d import Conv1d
from deeplayer.layers.filters import Filters
from deeplayer.layers.group_norm import GroupNorm
from deeplayer.layers.per_token import PerToken
from deeplayer.layers.pooling import AvgPool1d, AvgPool2d, GlobalAvgPool2d, MaxPool1d, MaxPool2d
from deeplayer.layers.positions import PositionalEmbedding, RotaryEmbedding
from deeplayer.layers.recurrent import GRU, LSTM
from deeplayer.layers.recurrent_ends import Bidirectional, LastStep
from deeplayer.layers.reshaping import Flatten
from deeplayer.layers.sequence_pool import SequencePool
from deeplayer.layers.upsample import Upsample
from deeplayer_protocols import Layer, LayerError, Repeat
from deeplayer_protocols.errors import brief, locate
from deeplayer_protocols.trees import dotted

_POOLS = (AvgPool1d, AvgPool2d, GlobalAvgPool2d, MaxPool1d, MaxPool2d, SequencePool)
_MIXING_STEPS = (*_POOLS, Bidirectional, Filters, Flatten, GroupNorm, Upsample)


def has_state(layer: object) -> bool:
    """Whether it reads and writes a state of the current `Chunk`."""
    if isinstance(layer, Conv1d):
        return layer.kernel > 1
    return isinstance(layer, LSTM | GRU | SelfAttention | PositionalEmbedding | RotaryEmbedding)


def require_causal(layer: Layer, path: str = "") -> None:
    """Refuse a built-in layer whose result for a chunk would differ from that for the whole."""
    if problem := _find_problem(layer):
        raise locate(LayerError(f"it cannot be streamed: {problem}"), layer, path)
    for name, child in () if isinstance(layer, PerToken) else layer.named_children():
        require_causal(child, dotted(path, name))


def _find_problem(layer: Layer) -> str | None:
    if isinstance(layer, SelfAttention):
        return None if layer.causal else "it looks ahead; pass causal=True"
    if isinstance(layer, LSTM | GRU | LastStep):
        return "with reverse=True it looks ahead" if layer.reverse else None
    if isinstance(layer, Conv1d):
        padding = (layer.dilation * (layer.kernel - 1), 0)
        is_causal = layer.stride == 1 and tuple(layer.padding) == padding
        return None if is_causal else f"it looks ahead; pass stride=1 and padding={padding}"
    if isinstance(layer, _MIXING_STEPS):
        return "it looks ahead, or combines steps without a state"
    if isinstance(layer, PerToken | Repeat | Checkpointed):
        inner = next((part for _, part in walk(layer) if has_state(part)), None)
        if isinstance(inner, Layer):
            return f"it holds {brief(inner)}, which has a state; chain that layer with >> alone"
    return None
