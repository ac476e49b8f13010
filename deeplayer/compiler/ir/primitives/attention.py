"""Scaled dot-product attention, with memory linear in the length (Dao et al., 2022).

The forward pass keeps each query's log-sum-exp, from which the backward pass computes the
probabilities again. The expansions take one block of queries at a time, for all heads at once.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from deeplayer.backend.arrays import Array
from deeplayer.compiler.ir.expressions import Formula, unchanged
from deeplayer.compiler.ir.graph import ArrayType
from deeplayer.compiler.ir.primitive import primitive
from deeplayer.compiler.ir.primitives.elementwise import evaluate, positions
from deeplayer.compiler.ir.primitives.indexing import join
from deeplayer.compiler.ir.primitives.products import product
from deeplayer.compiler.ir.primitives.reductions import reduce

_BLOCK_QUERIES = 128


class Operands(NamedTuple):
    """No axis is empty, and `key_heads` divides `heads`."""

    q: Any  # (batch, heads, queries, size)
    k: Any  # (batch, key_heads, keys, size)
    v: Any  # (batch, key_heads, keys, value_size)
    limits: Any  # int32 (batch or 1, 1, queries, 1): a query sees only so many of the first keys
    biases: Sequence[Any]  # Four axes each, which broadcast to the scores. −∞ masks a key.
    seeds: Any  # uint32 (batch, heads, queries, 1) for `drop_weight`, or None


class Settings(NamedTuple):
    """`is_causal` promises that limits[i] ≤ i + 1 + keys − queries. It only saves work."""

    scale: float
    is_causal: bool = False
    rate: float = 0.0

    def get_dropout_numbers(self) -> tuple[int, float]:
        """The `threshold` and `factor` of `drop_weight`."""
        return math.ceil(self.rate * 2**24), 1 / (1 - self.rate) if self.rate < 1 else 0.0


def mask_score(score: Any, scale: Any, key: Any, limit: Any) -> Any:
    return np.where(key < limit, score * scale, -np.inf)


def add_bias(score: Any, bias: Any) -> Any:
    return np.where((bias == -np.inf) | (score == -np.inf), -np.inf, score + bias)


def replace_infinite(maximum: Any) -> Any:
    return np.where(maximum == -np.inf, 0, maximum)


def compute_weight(score: Any, shift: Any) -> Any:
    """Negligible weights become zero, since products with subnormal numbers are slow."""
    least = 0.5 * math.log(np.finfo(score.dtype).tiny)
    return np.where(score - shift < least, 0, np.exp(score - shift))


def compute_normalizers(shift: Any, total: Any) -> tuple[Any, Any]:
    """The log-sum-exp and the reciprocal of the total. Both are finite for a fully masked row."""
    total = np.where(total == 0, 1, total)
    return shift + np.log(total), 1 / total


def drop_weight(weight: Any, seed: Any, key: Any, threshold: Any, factor: Any) -> Any:
    """The hash is MurmurHash3's finalizer, whose 32-bit products vectorize on every target."""
    z = seed + key.astype(np.uint32) * 0x9E3779B9
    z = (z ^ (z >> 16)) * 0x85EBCA6B
    z = (z ^ (z >> 13)) * 0xC2B2AE35
    return weight * np.where((z >> 8).astype(np.int32) < threshold, 0, factor)


def compute_score_gradient(probability: Any, wrt_probability: Any, mean: Any) -> Any:
    return probability * (wrt_probability - mean)


def _evaluate(formula: Formula, *operands: Any, count: int = 1) -> Any:
    real = operands[0].dtype
    arrays = [np.array(x, real) if isinstance(x, float) else x for x in operands]
    shape = np.broadcast_shapes(*(x.shape for x in arrays))
    results = evaluate(formula, arrays, shape, real, [real] * count)
    return results if count > 1 else results[0]


def _reduce(combine: np.ufunc, x: Array, axes: tuple[int, ...] = (3,)) -> Array:
    return reduce(combine, unchanged, [x], x.shape, axes, x.dtype, 1)[0] if axes else x


def _concatenate(parts: Sequence[Array], axis: int = 2) -> Array:
    return parts[0] if len(parts) == 1 else join(parts, axis, parts[0].dtype)


class _Block:
    """Some queries, and the keys that they may see."""

    def __init__(self, operands: Operands, settings: Settings, start: int) -> None:
        q, k, v, *_ = self._operands = operands
        stop = min(start + _BLOCK_QUERIES, q.shape[2])
        hidden_count = q.shape[2] - stop if settings.is_causal else 0
        self._settings, self._queries = settings, slice(start, stop)
        self.key_count = max(k.shape[2] - hidden_count, 1)
        self.q, self.k, self.v = self.take(q), k[:, :, : self.key_count], v[:, :, : self.key_count]

    def take(self, x: Array) -> Array:
        return x[:, :, self._queries] if x.shape[2] > 1 else x

    def group(self, x: Array) -> Array:
        """The rows of all heads that share a key head, as one matrix."""
        return x.reshape(*self.k.shape[:2], -1, x.shape[3])

    def multiply(self, by_query: Array, by_key: Array) -> Array:
        result = product(self.group(by_query), by_key, None, True)
        return result.reshape(*by_query.shape[:3], by_key.shape[3])

    def compute_scores(self) -> Array:
        keys, limits = positions((self.key_count,)), self.take(self._operands.limits)
        scores = self.multiply(self.q, self.k.mT)
        scores = _evaluate(mask_score, scores, self._settings.scale, keys, limits)
        for bias in self._operands.biases:
            scores = _evaluate(add_bias, scores, self.take(bias)[..., : self.key_count])
        return scores  # type: ignore[no-any-return]

    def drop(self, weights: Array) -> Any:
        if self._operands.seeds is None:
            return weights
        threshold, factor = self._settings.get_dropout_numbers()
        seeds, keys = self.take(self._operands.seeds), positions((self.key_count,))
        return _evaluate(drop_weight, weights, seeds, keys, np.array(threshold, np.int32), factor)

    def differentiate(self, gradient: Array, log_totals: Array, means: Array) -> tuple[Any, Any]:
        """The probabilities after dropout, and the gradient of the scores."""
        probabilities = _evaluate(compute_weight, self.compute_scores(), self.take(log_totals))
        upstream = self.drop(self.multiply(self.take(gradient), self.v.mT))
        wrt_scores = _evaluate(compute_score_gradient, probabilities, upstream, self.take(means))
        return self.drop(probabilities), wrt_scores


def _split_blocks(operands: Operands, settings: Settings) -> Iterator[_Block]:
    return (_Block(operands, settings, i) for i in range(0, operands.q.shape[2], _BLOCK_QUERIES))


def _expand_attention(operands: Operands, settings: Settings) -> list[Array]:
    results = []
    for block in _split_blocks(operands, settings):
        scores = block.compute_scores()
        shift = _evaluate(replace_infinite, _reduce(np.maximum, scores))
        weights = _evaluate(compute_weight, scores, shift)
        log_total, share = _evaluate(compute_normalizers, shift, _reduce(np.add, weights), count=2)
        mixed = _evaluate(np.multiply, block.multiply(block.drop(weights), block.v), share)
        results.append((mixed, log_total))
    return [_concatenate(parts) for parts in zip(*results, strict=True)]


def _infer_types(operands: Operands, settings: Settings) -> list[ArrayType]:
    q = operands.q
    return [ArrayType((*q.shape[:3], size), q.dtype) for size in (operands.v.shape[3], 1)]


@primitive(_infer_types, ["operands"], expansion=_expand_attention)
def attention(operands: Operands, settings: Settings) -> list[Array]:
    """softmax(scale · q kᵀ + biases) v, and each query's log-sum-exp, as (..., queries, 1)."""
    return _expand_attention(operands, settings)


def _expand_gradients(operands: Operands, upstream: Any, settings: Settings) -> list[Array]:
    wrt_q, totals = [], list[Any]([None, None])
    for block in _split_blocks(operands, settings):  # Each sees no fewer keys than the last.
        probabilities, wrt_scores = block.differentiate(*upstream)
        wrt_scores = _evaluate(np.multiply, wrt_scores, settings.scale)
        wrt_q.append(block.multiply(wrt_scores, block.k))
        for i, (a, b) in enumerate([(wrt_scores, block.q), (probabilities, upstream[0])]):
            start = None if totals[i] is None else _extend(totals[i], block.key_count, 2)
            rows = block.group(block.take(b) if i else b)
            totals[i] = product(block.group(a).mT, rows, start, True)
    return [_concatenate(wrt_q), *totals]


def _extend(x: Array, size: int, axis: int) -> Array:
    """`x`, with zeros after it up to `size` along `axis`."""
    if x.shape[axis] == size:
        return x
    shape = (*x.shape[:axis], size - x.shape[axis], *x.shape[axis + 1 :])
    [zeros] = evaluate(unchanged, [np.zeros((), x.dtype)], shape, x.dtype, [x.dtype])
    return _concatenate([x, zeros], axis)


@primitive(
    lambda operands, *_: [ArrayType(x.shape, x.dtype) for x in operands[:3]],
    ["operands", "upstream"],
    expansion=_expand_gradients,
)
def attention_gradients(
    operands: Operands, upstream: Sequence[Array], settings: Settings
) -> list[Array]:
    """The gradients for q, k and v. `upstream` holds the result's gradient, the log-sum-exps, and
    each query's dot product of the result with its gradient."""
    return _expand_gradients(operands, upstream, settings)


def compute_bias_gradient(
    operands: Operands, upstream: Sequence[Array], settings: Settings, index: int
) -> Array:
    """The gradient for `operands.biases[index]`."""
    shape, parts = operands.biases[index].shape, []
    for block in _split_blocks(operands, settings):
        axes = tuple(axis for axis, size in enumerate(shape) if size == 1)
        parts.append(_extend(_reduce(np.add, block.differentiate(*upstream)[1], axes), shape[3], 3))
    return _reduce(np.add, _concatenate(parts), (2,) if shape[2] == 1 else ())
