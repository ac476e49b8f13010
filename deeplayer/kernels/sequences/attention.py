"""Scaled dot-product attention."""

from __future__ import annotations

import math
from typing import Any, cast

import numpy as np
from numpy.typing import ArrayLike

from deeplayer.backend.arrays import Array
from deeplayer.backend.errors import BMLSError
from deeplayer.backend.validation import checked_rate, require_shape
from deeplayer.compiler.dispatch import kernel
from deeplayer.compiler.ir.primitives import attention as primitives
from deeplayer.compiler.ir.primitives.attention import Operands, Settings
from deeplayer.compiler.ir.recording import is_tracing
from deeplayer.compiler.ir.tracing import get_trace
from deeplayer.kernels.formulas import convert, elementwise, floats, positions
from deeplayer.kernels.random import next_key, word_at
from deeplayer.kernels.reductions import reduce, require
from deeplayer.kernels.sequences.scanning import zeros


@kernel
def attention(
    q: ArrayLike,
    k: ArrayLike,
    v: ArrayLike,
    *,
    causal: bool = False,
    lengths: ArrayLike | None = None,
    mask: ArrayLike | None = None,
    bias: ArrayLike | None = None,
    scale: float | None = None,
    dropout: float = 0.0,
    key: ArrayLike | None = None,
) -> Array:
    """softmax(scale · q kᵀ + bias) v, with memory linear in the lengths.

    q, k and v are (batch, heads, steps, size), or (batch, steps, size) for one head, or (steps,
    size). k and v may have other steps than q, and fewer heads, each of which then serves a run of
    q's. `scale` is 1 / √size by default.

    A query sees the keys that all of these allow, and gives zeros if there is none. `causal`: those
    up to its own step, where the last query and the last key are one step. `lengths`: so many of
    the first keys of each sequence. `mask`: those where it is true. `mask` and `bias` broadcast to
    (..., queries, keys). `dropout` drops probabilities by `key`, which is `next_key()` by default.

    >>> from deeplayer import kernels
    >>> kernels.attention([[0.0], [0.0]], [[1.0], [2.0]], [[10.0], [20.0]], causal=True)
    array([[10.],
           [15.]])
    """
    operands, settings = _prepare(q, k, v, causal, lengths, mask, bias, scale, dropout, key)
    return attend(operands, settings)[0].reshape(*np.shape(q)[:-1], np.shape(v)[-1])


@kernel
def attention_gradients(
    gradient: ArrayLike,
    q: ArrayLike,
    k: ArrayLike,
    v: ArrayLike,
    *,
    causal: bool = False,
    lengths: ArrayLike | None = None,
    mask: ArrayLike | None = None,
    bias: ArrayLike | None = None,
    scale: float | None = None,
    dropout: float = 0.0,
    key: ArrayLike | None = None,
) -> tuple[Array, ...]:
    """The gradients for q, k, v and, if it is given, `bias`. Dropout needs the forward `key`."""
    if dropout and key is None:
        raise BMLSError(f"with dropout={dropout}, pass the key that the forward pass used")
    operands, settings = _prepare(q, k, v, causal, lengths, mask, bias, scale, dropout, key)
    result, log_totals = attend(operands, settings)
    gradient = convert(gradient, result.dtype)
    require_shape(gradient, (*np.shape(q)[:-1], np.shape(v)[-1]), "the gradient")
    upstream = prepare_upstream(gradient.reshape(result.shape), result, log_totals)
    gradients, inputs = differentiate_attention(operands, upstream, settings), [q, k, v]
    if bias is not None:
        inputs.append(bias)
        gradients.append(
            zeros(np.shape(bias), result.dtype)
            if _is_empty(operands)
            else primitives.compute_bias_gradient(operands, upstream, settings, 0)
        )
    return tuple(g.reshape(np.shape(x)) for g, x in zip(gradients, inputs, strict=True))


def attend(operands: Operands, settings: Settings) -> list[Array]:
    """The primitive, for operands that may be empty."""
    if not _is_empty(operands):
        return primitives.attention(operands, settings)
    return [zeros((*operands.q.shape[:3], n), operands.q.dtype) for n in (operands.v.shape[3], 1)]


def prepare_upstream(gradient: Array, result: Array, log_totals: Array) -> list[Array]:
    means = reduce(np.add, np.multiply, gradient, result, axis=3, keepdims=True)
    return [gradient, log_totals, means]


def differentiate_attention(operands: Operands, upstream: Any, settings: Settings) -> list[Array]:
    if _is_empty(operands):
        return [zeros(x.shape, x.dtype) for x in operands[:3]]
    return list(primitives.attention_gradients(operands, upstream, settings))


def count_visible_keys(query_count: int, offset: Any, lengths: Any) -> Array:
    """min(offset + query + 1, lengths), as `Operands.limits`. Both are numbers, or (batch,)."""
    offset, lengths = (x[:, None, None, None] if np.ndim(x) else x for x in (offset, lengths))
    queries = np.arange(query_count).reshape(1, 1, -1, 1)
    if is_tracing() and type(offset) is type(lengths) is int:  # A lowering can read a constant.
        return cast(
            Array, get_trace().constant(_count_keys(queries, offset, lengths).astype(np.int32))
        )
    limits: Array = elementwise(_count_keys, queries, offset, lengths, dtype=np.int32)
    return limits


def draw_seeds(q: Array, key: Array | None = None) -> Array:
    """A dropout seed for each query. It depends on neither the padding nor the number of ranks."""
    batch, heads, queries, _ = q.shape
    indices = positions((batch, 1, 1, 1)), positions((heads, 1, 1)), positions((queries, 1))
    key = next_key(_SEEDS_PER_ROW) if key is None else key
    seeds: Array = elementwise(_seed_at, key, *indices, dtype=np.uint32)
    return seeds


_SEEDS_PER_ROW, _SEEDS_PER_HEAD = 2**40, 2**28


def _seed_at(key: Any, row: Any, head: Any, query: Any) -> Any:
    position = row * _SEEDS_PER_ROW + head * _SEEDS_PER_HEAD + query
    return word_at(key.astype(np.uint64), position) >> 32


def _count_keys(query: Any, offset: Any, length: Any) -> Any:
    return np.minimum(query + offset + 1, length)


def _is_empty(operands: Operands) -> bool:
    return not all(math.prod(x.shape) for x in operands[:3])


def _prepare(
    q: Any,
    k: Any,
    v: Any,
    causal: bool,
    lengths: Any,
    mask: Any,
    bias: Any,
    scale: float | None,
    dropout: float,
    key: Any,
) -> tuple[Operands, Settings]:
    q, k, v = floats(q, k, v)
    rank, shapes = q.ndim, f"got shapes {q.shape}, {k.shape} and {v.shape}"
    if not 2 <= rank == k.ndim == v.ndim <= 4:
        raise BMLSError(f"q, k and v must each be (batch, heads, steps, size); {shapes}")
    scores_shape = (*q.shape[:-1], k.shape[-2])
    q, k, v = (_to_four_axes(x, rank) for x in (q, k, v))
    (batch, heads, queries, size), (_, key_heads, keys, _) = q.shape, k.shape
    if k.shape != (batch, key_heads, keys, size) or v.shape[:3] != k.shape[:3] or not size:
        raise BMLSError(
            f"k must have q's batch and nonzero size, and v must have k's batch, heads and steps; "
            f"{shapes}"
        )
    if heads != key_heads and (not key_heads or heads % key_heads):
        raise BMLSError(f"k has {key_heads} heads, which must divide q's {heads}")
    if lengths is not None:
        if lengths.shape != (batch,) or lengths.dtype.kind not in "iu":
            raise BMLSError(
                f"lengths must be {batch} integers, got {lengths.dtype} of shape {lengths.shape}"
            )
        lengths = convert(lengths, np.dtype(np.int64))
        require(_is_within, lengths, keys, error=lambda n: _make_length_error(n, keys))
    if mask is not None and mask.dtype != bool:
        raise BMLSError(f"mask must be boolean, got {mask.dtype}; pass numbers to add as bias")
    if bias is not None and bias.dtype == bool:
        raise BMLSError("bias must hold numbers, got bool; pass booleans as mask")
    if key is not None and (key.shape or key.dtype.kind not in "iu"):
        raise BMLSError(f"the key is one whole number, got {key.dtype} of shape {key.shape}")
    biases = []
    for name, x in {"bias": bias, "mask": mask}.items():
        if x is None:
            continue
        pairs = zip(x.shape[::-1], scores_shape[::-1], strict=False)
        if x.ndim > rank or any(n not in (1, expected) for n, expected in pairs):
            raise BMLSError(f"{name} has shape {x.shape}, and must broadcast to {scores_shape}")
        x = elementwise(_to_bias, x, dtype=q.dtype) if name == "mask" else convert(x, q.dtype)
        biases.append(_to_four_axes(x.reshape((1,) * (rank - x.ndim) + x.shape), rank))
    offset, rate = keys - queries if causal else keys, checked_rate(dropout, "dropout")
    limits = count_visible_keys(queries, offset, keys if lengths is None else lengths)
    settings = Settings(float(size**-0.5 if scale is None else scale), bool(causal), rate)
    return Operands(q, k, v, limits, biases, draw_seeds(q, key) if rate else None), settings


def _to_four_axes(x: Array, rank: int) -> Array:
    return x if rank == 4 else x[:, None] if rank == 3 else x[None, None]


def _to_bias(is_visible: Any) -> Any:
    return np.where(is_visible, 0.0, -np.inf)


def _is_within(length: Any, key_count: Any) -> Any:
    return (length >= 0) & (length <= key_count)


def _make_length_error(length: float, key_count: int) -> BMLSError:
    return BMLSError(f"lengths must be from 0 to the {key_count} keys, got {length:.0f}")
