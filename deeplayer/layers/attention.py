"""Multi-head attention."""

from __future__ import annotations

from typing import Any, Generic

import numpy as np

from deeplayer import kernels
from deeplayer.backend.arrays import Array
from deeplayer.backend.initializers import Constant, Glorot
from deeplayer.backend.parameter import Parameter
from deeplayer.backend.validation import checked, checked_rate, require_shape, whole_number
from deeplayer.compiler.ir.primitives.attention import Settings
from deeplayer.derivatives.derived import Derived
from deeplayer.kernels.sequences.outliers import (
    merge_outliers,
    merge_rows,
    split_outliers,
    split_rows,
    take_outliers,
)
from deeplayer.kernels.sequences.padding import (
    get_tokens,
    pad,
    pad_gradient,
    parse_gradient,
    parse_sequences,
    unpad,
)
from deeplayer.kernels.sequences.ragged import Ragged
from deeplayer.kernels.sequences.self_attention import (
    Attended,
    Heads,
    self_attention,
    self_attention_gradients,
)
from deeplayer.layers.chunks import CHUNK
from deeplayer.layers.outliers import SplitAux, adjust_split, apply_split, has_outliers
from deeplayer.layers.per_token import S
from deeplayer.layers.positions import RotaryEmbedding
from deeplayer.layers.recurrent import split_pair
from deeplayer.layers.weights import Weights, by_fan_in, move_parameters, value_of
from deeplayer_protocols import Layer, LayerError, ShapeError, is_training
from deeplayer_protocols.widths import Layout

_NAMES = ("in_proj_weight", "in_proj_bias", "out_proj_weight", "out_proj_bias")


def _compute_head_size(size: int, heads: int) -> int:
    if size % heads:
        raise ShapeError(f"size {size} does not divide into {heads} heads")
    return size // heads


def _has_much_padding(x: Any) -> bool:
    """Whether projecting a `Ragged`'s own rows repays padding q, k and v in place of x."""
    return isinstance(x, Ragged) and 4 * len(x.buffer) <= 3 * len(x) * x.longest


class SelfAttention(Layer[S, S, Weights, Attended], Generic[S], replayable=True):
    """Each token becomes a mix of its sequence's tokens (Vaswani et al., 2017).

        q, k, v = the three parts of x · in_proj_weightᵀ + in_proj_bias, each cut into heads
        y = the heads' softmax(scale · q kᵀ) v, joined, · out_proj_weightᵀ + out_proj_bias

    It takes (batch, steps, size), or a `Ragged`, to the same shape. If `causal`, a token sees only
    itself and those before it. Parameters start as in PyTorch's `MultiheadAttention`.

    `dropout` drops probabilities in training. k and v have `key_value_heads`, each of which serves
    a run of q's `heads`. `head_size` is size / heads by default, and `scale` 1 / √head_size.
    `rotary` turns q and k by their positions.

    >>> import deeplayer as dl, numpy as np
    >>> dl.SelfAttention(8, heads=2, causal=True)(np.ones((3, 5, 8))).shape
    (3, 5, 8)
    """

    _input_layout, _output_layout = Layout.FEATURES_LAST, None
    # A stored layer may lack these.
    dropout = 0.0
    key_value_heads: int | None = None
    scale: float | None = None
    rotary: RotaryEmbedding[Any] | None = None

    def __init__(
        self,
        size: int,
        heads: int,
        causal: bool = False,
        *,
        dropout: float = 0.0,
        bias: bool = True,
        key_value_heads: int | None = None,
        head_size: int | None = None,
        scale: float | None = None,
        rotary: RotaryEmbedding[Any] | None = None,
    ) -> None:
        self.size = self.input_width = self.output_width = whole_number(size, "size", 1)
        self.heads, self.causal = whole_number(heads, "heads", 1), bool(causal)
        self.dropout, self.rotary = checked_rate(dropout, "dropout"), rotary
        self.scale = None if scale is None else checked("scale", scale, positive=True)
        self.key_value_heads, self.head_size = key_value_heads, head_size
        key_heads = heads if key_value_heads is None else key_value_heads
        if heads % whole_number(key_heads, "key_value_heads", 1):
            raise ShapeError(f"key_value_heads={key_heads} must divide heads={heads}")
        each = _compute_head_size(size, heads) if head_size is None else head_size
        if rotary is not None and not isinstance(rotary, RotaryEmbedding):
            raise LayerError(f"rotary must be a RotaryEmbedding({each}) or None, got {rotary!r}")
        if whole_number(each, "head_size", 1) != getattr(rotary, "size", each):
            raise ShapeError(f"a head has size {each}, but rotary is {rotary!r}")
        rows = (heads + 2 * key_heads) * each
        self.in_proj_weight = Parameter((rows, size), Glorot())
        self.in_proj_bias = Parameter((rows,), Constant()) if bias else None
        self.out_proj_weight = Parameter((size, heads * each), by_fan_in(heads * each))
        self.out_proj_bias = Parameter((size,), Constant()) if bias else None

    @property
    def bias(self) -> bool:
        return self.in_proj_bias is not None

    def _describe_heads(self, drops: bool = False, capacity: int | None = None) -> Heads:
        scale = self.scale or (self.out_proj_weight.shape[1] // self.heads) ** -0.5
        settings = Settings(scale, self.causal, self.dropout if drops else 0.0)
        rotation = None if self.rotary is None else self.rotary._rotation
        return Heads(self.heads, self.key_value_heads or self.heads, settings, rotation, capacity)

    def apply(self, x: S, /) -> S:
        return self._run(x, keep=False)[0]

    def inspectable_apply(self, x: S, /) -> tuple[S, Attended]:
        return self._run(x, keep=True)

    def _run(self, x: S, keep: bool) -> tuple[S, Any]:
        if has_outliers(x):
            return apply_split(self._run, x, keep)
        weights, chunk = [value_of(getattr(self, name)) for name in _NAMES], CHUNK.get()
        cache, capacity = (None, None) if chunk is None else (chunk.read_state(), chunk.capacity)
        heads = self._describe_heads(is_training(), capacity)
        x = parse_sequences(x, self.size)
        given = (x, x.lengths) if _has_much_padding(x) else pad(x)
        y, attended, cache = self_attention(heads, keep, cache, *given, *weights)
        if chunk is not None:
            chunk.write_state(cache)
        result: Any = y if isinstance(y, Ragged) else unpad(y, x)
        return result, attended

    def adjustment(self, x: Any, attended: Attended, gradient: Any, /) -> tuple[Weights, S]:
        if isinstance(attended, SplitAux):
            return adjust_split(self.adjustment, x, attended, gradient)
        if is_packed := _has_much_padding(x):
            gradient = parse_gradient(gradient, x)
            require_shape(gradient, x.shape, "the gradient")
        backprop, *adjustments = self_attention_gradients(
            self._describe_heads(drops=attended.operands.seeds is not None),
            gradient
            if is_packed
            else pad_gradient(gradient, x, self.size, self.in_proj_weight.dtype),
            attended,
            self.in_proj_weight.value,
            self.out_proj_weight.value,
        )
        pairs = zip(_NAMES, adjustments, strict=True)
        adjustment = {name: a for name, a in pairs if getattr(self, name) is not None}
        return adjustment, backprop if is_packed else unpad(backprop, x)

    def move(self, adjustment: Weights, /) -> None:
        move_parameters(self, adjustment)


class CrossAttention(Derived[tuple[Any, Any], Any]):
    """`SelfAttention` with queries from x, and keys and values from a context.

    It takes `(x, context)`, each an array or a `Ragged`, to the shape of x. The context has
    `context_size` features, `size` by default. Parameters are those of PyTorch's
    `MultiheadAttention`, so with another `context_size` there is a weight for each of q, k and v.

    >>> import deeplayer as dl, numpy as np
    >>> dl.CrossAttention(8, heads=2)((np.ones((3, 5, 8)), np.ones((3, 7, 8)))).shape
    (3, 5, 8)
    """

    def __init__(
        self, size: int, heads: int, *, context_size: int | None = None, dropout: float = 0.0
    ) -> None:
        self.size = self.output_width = whole_number(size, "size", 1)
        self.heads, self.context_size = whole_number(heads, "heads", 1), context_size
        self.dropout = checked_rate(dropout, "dropout")
        _compute_head_size(size, heads)
        if context_size is None or whole_number(context_size, "context_size", 1) == size:
            self.in_proj_weight = Parameter((3 * size, size), Glorot())
        else:
            self.q_proj_weight = Parameter((size, size), Glorot())
            self.k_proj_weight = Parameter((size, context_size), Glorot())
            self.v_proj_weight = Parameter((size, context_size), Glorot())
        self.in_proj_bias = Parameter((3 * size,), Constant())
        self.out_proj_weight = Parameter((size, size), by_fan_in(size))
        self.out_proj_bias = Parameter((size,), Constant())

    def forward(self, inputs: tuple[Any, Any], /) -> Any:
        x, context = split_pair(inputs, "the input", "(x, context)")
        x = parse_sequences(x, self.size)
        context = parse_sequences(context, self.context_size or self.size)
        if len(x) != len(context):
            raise ShapeError(f"x has {len(x)} sequences, but the context has {len(context)}")
        if has_outliers(x):
            parts = zip(split_outliers(x), (context, take_outliers(x, context)), strict=True)
            return merge_outliers(x, list(map(self.forward, parts)))
        return unpad(self._attend(pad(x)[0], context), x)

    def _attend(self, queries: Array, context: Any) -> Array:
        if has_outliers(context):
            parts = map(self._attend, split_rows(context, queries), split_outliers(context))
            return merge_rows(context, list(parts))
        keys, lengths = pad(context)
        q, k, v = map(self._project, (queries, keys, keys), *self._list_weights())
        mixed = kernels.attention(q, k, v, lengths=lengths, dropout=self.dropout * is_training())
        rows = get_tokens(mixed.swapaxes(1, 2).reshape(queries.shape))
        y = kernels.linear(rows, self.out_proj_weight.value, self.out_proj_bias.value)
        return y.reshape(queries.shape)

    def _list_weights(self) -> tuple[list[Array], list[Array]]:
        """The weights and the biases of q, k and v."""
        if self.context_size in (None, self.size):
            weights = np.split(self.in_proj_weight.value, 3)
        else:
            weights = [self.q_proj_weight.value, self.k_proj_weight.value, self.v_proj_weight.value]
        return weights, np.split(self.in_proj_bias.value, 3)

    def _project(self, x: Array, weight: Array, bias: Array) -> Array:
        rows = kernels.linear(get_tokens(x), weight, bias)
        return rows.reshape(*x.shape[:2], self.heads, self.size // self.heads).swapaxes(1, 2)
