"""Attention and its gradients: by cuDNN where bfloat16 is allowed, or as tiles of our own."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, Literal, NamedTuple

import numpy as np

from deeplayer.compiler.buffers.copies import copied, laid_out
from deeplayer.compiler.buffers.graph import graph
from deeplayer.compiler.buffers.symbol import Symbol
from deeplayer.compiler.cuda import cudnn
from deeplayer.compiler.cuda.attention_tiles import record_sweep
from deeplayer.compiler.cuda.gpu import gpu
from deeplayer.compiler.cuda.reductions import reduce
from deeplayer.compiler.cuda.tunable import Candidates, Tunable
from deeplayer.compiler.ir.primitives.attention import Operands, Settings

_HEADS_INSIDE = (0, 2, 1, 3)  # So that a token's heads are one row for the next product.
_FEWEST_LARGE_TILES = 256  # With fewer, the fixed rule takes small tiles, to fill the card.
_CUDNN_ALIGNMENT, _CUDNN_LARGEST_HEAD = 8, 128


class _Signature(NamedTuple):
    """Which operands follow q, k and v. With no limits, the mask is exactly that of `settings`."""

    settings: Settings
    has_limits: bool
    bias_count: int
    has_seeds: bool

    def split_symbols(self, symbols: Sequence[Symbol]) -> tuple[Operands, list[Symbol]]:
        rest = iter(symbols[3:])
        limits = next(rest) if self.has_limits else None
        biases = [next(rest) for _ in range(self.bias_count)]
        q, k, v = symbols[:3]
        return Operands(q, k, v, limits, biases, next(rest) if self.has_seeds else None), list(rest)


def attention(operands: Operands, settings: Settings) -> list[Symbol]:
    q = operands.q
    result = Symbol.new((*q.shape[:3], operands.v.shape[3]), q.dtype, _HEADS_INSIDE)
    log_totals = Symbol.new((*q.shape[:3], 1), q.dtype)
    _record(list_attention, operands, settings, [], [result, log_totals], [result])
    graph().derived(log_totals, "result", lambda: (result, result.buffer.version))
    return [result, log_totals]


def attention_gradients(
    operands: Operands, upstream: Sequence[Symbol], settings: Settings
) -> list[Symbol]:
    gradient, log_totals, means = upstream
    # cuDNN computes the means from the forward result, so that is passed if it is in this program.
    result, version = graph().derived(log_totals, "result", lambda: (means, None))
    has_result = result.buffer.version == version and result.shape != means.shape
    others = [gradient, log_totals, result if has_result else means]
    gradients = [Symbol.new(x.shape, x.dtype, _HEADS_INSIDE) for x in operands[:3]]
    _record(
        list_gradients,
        operands,
        settings,
        others,
        gradients,
        [gradient, *gradients, *[result][:has_result]],
    )
    return gradients


def _record(
    list_candidates: Callable[..., Candidates],
    operands: Operands,
    settings: Settings,
    others: Sequence[Symbol],
    outputs: Sequence[Symbol],
    rounded: Sequence[Symbol],
) -> None:
    """`rounded` are those beside q, k and v that may be stored as bfloat16."""
    q, k, v, limits, biases, seeds = operands
    limits = None if _is_implied(limits, q.shape[2], k.shape[2], settings) else limits
    signature = _Signature(settings, limits is not None, len(biases), seeds is not None)
    inputs = [x for x in (q, k, v, limits, *biases, seeds, *others) if x is not None]
    exact = [i for i, x in enumerate([*inputs, *outputs]) if x not in (q, k, v, *rounded)]
    inputs = [copied(x) if x.buffer.on_host and x.dtype.kind == "f" else x for x in inputs]
    graph().add(Tunable(list_candidates, inputs, outputs, [signature], q.size * k.shape[2], exact))


def _is_implied(limits: Symbol, query_count: int, key_count: int, settings: Settings) -> bool:
    """Whether `limits` is a constant that hides no more than a causal mask, or than none."""
    if not limits.buffer.on_host or limits.buffer.captured is None:
        return False
    strides = [step * limits.dtype.itemsize for step in limits.steps]
    start = limits.start * limits.dtype.itemsize
    values = np.ndarray(limits.shape, limits.dtype, limits.buffer.captured, start, strides)
    hidden = np.arange(query_count)[::-1, None] if settings.is_causal else 0
    return bool((values >= key_count - hidden).all())


def list_attention(*arguments: Any) -> Candidates:
    *symbols, signature = arguments
    operands, (result, log_totals) = signature.split_symbols(symbols)

    def record_tiles(size: int) -> None:
        record_sweep("result", size, operands, signature.settings, [log_totals], result)

    def define_graph(builder: Any, *tensors: Any) -> Any:
        return builder.sdpa(*tensors, generate_stats=True, **_get_options(signature))

    library = _list_cudnn(define_graph, signature, operands[:3], [result, log_totals], exact=4)
    return library | _list_tiles(record_tiles, operands.q)


def list_gradients(*arguments: Any) -> Candidates:
    *symbols, signature = arguments
    operands, (gradient, log_totals, result, *gradients) = signature.split_symbols(symbols)
    has_result = result.shape[3] > 1  # Otherwise it is the means.

    def record_tiles(size: int) -> None:
        means = result
        if has_result:
            [means] = reduce(
                np.add, np.multiply, [gradient, result], result.shape, (3,), result.dtype, 1
            )
        roles: tuple[Literal["q", "k", "v"], ...] = "q", "k", "v"
        for role, output in zip(roles, gradients, strict=True):
            record_sweep(
                role, size, operands, signature.settings, [gradient, log_totals, means], output
            )

    def define_graph(builder: Any, *tensors: Any) -> Any:
        return builder.sdpa_backward(
            *tensors, use_deterministic_algorithm=True, **_get_options(signature)
        )

    inputs = [*operands[:3], result, gradient, log_totals]
    library = _list_cudnn(define_graph, signature, inputs, gradients, exact=5) if has_result else {}
    return library | _list_tiles(record_tiles, operands.q)


def _list_tiles(record_tiles: Callable[[int], None], q: Symbol) -> Candidates:
    is_large = math.prod(q.shape[:2]) * (q.shape[2] // 64) >= _FEWEST_LARGE_TILES
    # Large tiles of float64 would not fit in shared memory.
    sizes = [32] if q.dtype == np.float64 else [64, 32] if is_large else [32, 64]
    return {f"tile {size}": partial(record_tiles, size) for size in sizes}


def _get_options(signature: _Signature) -> dict[str, Any]:
    settings = signature.settings
    return {"attn_scale": settings.scale, "use_causal_mask": settings.is_causal}


def _list_cudnn(
    define_graph: Callable[..., Any],
    signature: _Signature,
    inputs: Sequence[Symbol],
    outputs: Sequence[Symbol],
    exact: int,
) -> Candidates:
    """cuDNN is not given our run-time limits, our biases, whose −∞ it treats otherwise, or our
    dropout. The log-sum-exps are the operand with the index `exact`."""
    q, k, v = inputs[:3]
    if (
        gpu().precision != "bfloat16"
        or any(signature[1:])
        or (signature.settings.is_causal and q.shape[2] != k.shape[2])
        or any(n % _CUDNN_ALIGNMENT or n > _CUDNN_LARGEST_HEAD for n in (q.shape[3], v.shape[3]))
    ):
        return {}

    def align_rows(x: Symbol) -> Symbol:
        has_aligned_rows = x.steps[3] == 1 and all(
            size == 1 or (step and step % _CUDNN_ALIGNMENT == 0)
            for size, step in zip(x.shape[:3], x.steps, strict=False)
        )
        return x if has_aligned_rows else laid_out(x, range(4))

    inputs = list(map(align_rows, inputs))
    return cudnn.list_plans(
        define_graph, (len(inputs), signature), inputs, outputs, (0, 1, 2, 3), [exact]
    )
