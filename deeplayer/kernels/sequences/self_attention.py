"""Multi-head self-attention with its projections, as one kernel for each pass."""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np

from deeplayer.backend.arrays import Array
from deeplayer.compiler.dispatch import kernel
from deeplayer.compiler.ir.primitives.attention import Operands, Settings
from deeplayer.kernels.formulas import assign, convert, elementwise
from deeplayer.kernels.products import linear_wrt_weight, product
from deeplayer.kernels.reductions import reduce_sum
from deeplayer.kernels.sequences.attention import (
    attend,
    count_visible_keys,
    differentiate_attention,
    draw_seeds,
    prepare_upstream,
)
from deeplayer.kernels.sequences.key_value_cache import (
    KeyValueCache,
    append_tokens,
    reserve_cache,
    take_tokens,
)
from deeplayer.kernels.sequences.padding import fill_spare_rows, get_tokens, pad, unpad
from deeplayer.kernels.sequences.positions import Rotation, rotate
from deeplayer.kernels.sequences.ragged import Ragged
from deeplayer.kernels.sequences.scanning import empty


class Heads(NamedTuple):
    """With a `capacity`, keys and values go to a cache of at least so many steps."""

    query_count: int
    key_count: int
    settings: Settings
    rotation: Rotation | None
    capacity: int | None = None


class Attended(NamedTuple):
    """What the backward pass needs. `offsets` are the cache's lengths before the call."""

    tokens: Array
    operands: Operands
    offsets: Array | None
    mixed: Array
    log_totals: Array


@kernel
def self_attention(
    heads: Heads,
    keep: bool,
    cache: KeyValueCache | None,
    x: Any,
    lengths: Array | None,
    *weights: Array | None,
) -> tuple[Any, Attended | None, KeyValueCache | None]:
    """The result for (batch, steps, size), what the backward pass needs, and the new cache.

    The padding of `x` must be finite. No query sees it, and the result's own is left undefined.
    If `x` is a `Ragged`, so is the result, and the projections compute no padding.
    """
    in_weight, in_bias, out_weight, out_bias = list[Any](weights)
    tokens, settings, offsets = convert(_list_tokens(x), in_weight.dtype), heads.settings, None
    projections = _pad_tokens(product(tokens, in_weight.T, in_bias, True), x)
    (batch, steps, _), (q, k, v) = projections.shape, _split(projections, heads)
    total: Any = steps if lengths is None else lengths
    if heads.capacity is not None:
        cache = reserve_cache(cache, k, heads.capacity)
        offsets, settings = cache.lengths, settings._replace(is_causal=False)
        total = elementwise(np.add, offsets, total, dtype=np.int64)
        cache = cache._replace(lengths=total)
    if heads.rotation is not None:
        q, k = (rotate(part, heads.rotation, offsets) for part in (q, k))
    if cache is not None and offsets is not None:
        append_tokens(cache.keys, offsets, k)
        append_tokens(cache.values, offsets, v)
    start = offsets if offsets is not None else 0 if settings.is_causal else steps
    q, k, v = (part.swapaxes(1, 2) for part in (q, k, v))
    limits, seeds = (
        count_visible_keys(steps, start, total),
        draw_seeds(q) if settings.rate else None,
    )
    operands = Operands(q, *((k, v) if cache is None else cache[:2]), limits, (), seeds)
    mixed, log_totals = attend(operands, settings)
    mixed = _list_tokens(unpad(mixed.swapaxes(1, 2).reshape(batch, steps, out_weight.shape[1]), x))
    y = _group_tokens(product(mixed, out_weight.T, out_bias, True), x)
    kept = Attended(tokens, operands, offsets, mixed, log_totals)
    return y, kept if keep else None, cache


@kernel
def self_attention_gradients(
    heads: Heads, gradient: Any, attended: Attended, in_weight: Array, out_weight: Array
) -> tuple[Any, ...]:
    """The gradients for x, and for both projections' weights and biases. The padding of `gradient`
    must be zero. Keys and values of earlier calls are constants."""
    tokens, operands, offsets, mixed, log_totals = attended
    settings = heads.settings._replace(is_causal=heads.settings.is_causal and offsets is None)
    batch, _, steps, size = operands.q.shape
    wrt_y = convert(_list_tokens(gradient), tokens.dtype)
    by_head = [
        _pad_tokens(x, gradient).reshape(batch, steps, heads.query_count, size).swapaxes(1, 2)
        for x in (product(wrt_y, out_weight, None, True), mixed)
    ]
    upstream = prepare_upstream(by_head[0], by_head[1], log_totals)
    padded = empty((batch, steps, len(in_weight)), tokens.dtype)
    targets = _split(padded, heads)
    for index, part in enumerate(differentiate_attention(operands, upstream, settings)):
        is_cached = index and offsets is not None
        part = take_tokens(part, offsets, steps) if is_cached else part.swapaxes(1, 2)  # type: ignore[arg-type]
        if heads.rotation is not None and index < 2:
            part = rotate(part, heads.rotation, offsets, inverse=True)
        assign(targets[index], part)
    wrt_projections = _list_tokens(unpad(padded, gradient))
    return (
        _group_tokens(product(wrt_projections, in_weight, None, True), gradient),
        linear_wrt_weight(wrt_projections, tokens),
        reduce_sum(wrt_projections, 0),
        linear_wrt_weight(wrt_y, mixed),
        reduce_sum(wrt_y, 0),
    )


def _list_tokens(x: Any) -> Array:
    """A row for each token. A `Ragged`'s spare rows are zeros."""
    return fill_spare_rows(x, True) if isinstance(x, Ragged) else get_tokens(x)


def _group_tokens(rows: Array, like: Any) -> Any:
    """Undo `_list_tokens(like)`, with any features."""
    if isinstance(like, Ragged):
        return like.with_buffer(rows)
    return rows.reshape(*like.shape[:2], rows.shape[1])


def _pad_tokens(rows: Array, like: Any) -> Array:
    return pad(_group_tokens(rows, like))[0]


def _split(projections: Array, heads: Heads) -> list[Array]:
    """q, k and v, each as (batch, steps, heads, size)."""
    first, second = heads.query_count, heads.query_count + heads.key_count
    count = second + heads.key_count
    by_head = projections.reshape(*projections.shape[:2], count, projections.shape[2] // count)
    return [by_head[:, :, :first], by_head[:, :, first:second], by_head[:, :, second:]]
