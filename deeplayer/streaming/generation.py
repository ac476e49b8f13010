"""`generate`: sampling tokens from a language model."""

from __future__ import annotations

from typing import Any

import numpy as np

from deeplayer.backend.arrays import Array
from deeplayer.backend.devices import is_array, to_device, to_host
from deeplayer.backend.models import device_of_model
from deeplayer.backend.random import generator
from deeplayer.backend.validation import checked, whole_number
from deeplayer.kernels.sequences.ragged import Ragged
from deeplayer.streaming.model import StreamingModel
from deeplayer_protocols import Layer, ShapeError, training
from deeplayer_protocols.trees import outline


def generate(
    model: Layer,
    prompt: Any,
    token_count: int,
    temperature: float = 0,
    *,
    top_k: int | None = None,
    top_p: float | None = None,
    stop_token: int | None = None,
) -> Any:
    """The prompt and `token_count` new tokens, from a model of (batch, steps) ids to logits.

    At `temperature` 0 each token is the likeliest. Otherwise it is drawn by `dl.generator()` from
    softmax(logits / temperature), among the `top_k` likeliest and then among the fewest whose
    probabilities add up to `top_p`. A sequence ends with its first new `stop_token`.

    The prompt is one sequence, a (batch, steps) array, or a `Ragged` or lists of unequal lengths.
    The result is alike, on the host. In an array, rows that end early repeat `stop_token`.

    >>> import deeplayer as dl
    >>> model = dl.Embedding(10, 8) >> dl.GRU(8, 8) >> dl.Dense(8, 10)
    >>> dl.generate(model, [3, 1], 4, temperature=0.8).shape
    (6,)
    """
    token_count = whole_number(token_count, "token_count", 0)
    temperature = checked("temperature", temperature)
    top_k = None if top_k is None else whole_number(top_k, "top_k", 1)
    stop = -1 if stop_token is None else whole_number(stop_token, "stop_token", 0)
    if top_p is not None and not 0 < top_p <= 1:
        raise ValueError(f"top_p must be above 0 and at most 1, got {top_p}")
    prompts, rank = _read_prompts(prompt)
    lengths = np.array([len(each) for each in prompts])
    ends, longest = lengths + token_count, int(lengths.max()) + token_count
    tokens = np.zeros((len(prompts), longest), np.int64)
    for row, each in zip(tokens, prompts, strict=True):
        row[: len(each)] = each
    model = model.inner if isinstance(model, StreamingModel) else model
    # Beyond this, a cache grows only if no stop token comes first.
    stream = StreamingModel(model, capacity=min(longest, int(lengths.max()) + 1024))
    device, start, step = device_of_model(model), 0, int(lengths.min())
    # All rows advance together, and a longer prompt overrides what is drawn for it.
    while token_count and step < ends.max():
        with training(False):
            logits = stream(to_device(tokens[:, start:step].copy(), device))
        drawn = _draw_tokens(_take_last(logits, len(tokens)), temperature, top_k, top_p)
        is_new = (lengths <= step) & (step < ends)
        tokens[is_new, step] = drawn[is_new]
        start, step = step, step + 1
        ends[is_new & (drawn == stop)] = step
    if rank is None:
        return Ragged.from_padded(tokens, ends)
    tokens = np.where(np.arange(longest) < ends[:, None], tokens, stop)[:, : ends.max()]
    return tokens[0] if rank == 1 else tokens


def _read_prompts(prompt: Any) -> tuple[list[Array], int | None]:
    """Each sequence, and the rank of the prompt if it is rectangular."""
    if isinstance(prompt, str | bytes):
        raise ValueError(f"the prompt must be token ids, got the text {prompt[:40]!r}; encode it")
    given = to_host(prompt) if is_array(prompt) else prompt
    rows = (
        [to_host(x) if is_array(x) else np.asarray(x) for x in given] if np.iterable(given) else []
    )
    rank = 1 if rows and not rows[0].ndim else 2
    rows = [np.asarray(rows)] if rank == 1 else rows
    if not rows or any(x.ndim != 1 or not len(x) or x.dtype.kind not in "iu" for x in rows):
        raise ShapeError(f"each prompt must be one or more integer ids, got {outline(prompt)}")
    is_ragged = isinstance(prompt, Ragged) or len(set(map(len, rows))) > 1
    return rows, None if is_ragged else rank


def _take_last(logits: Any, batch_size: int) -> Array:
    if not is_array(logits) or logits.ndim not in (2, 3) or len(logits) != batch_size:
        raise ShapeError(
            f"the model must give logits of shape ({batch_size}, steps, tokens), "
            f"got {outline(logits)}"
        )
    last: Array = to_host(logits[:, -1] if logits.ndim == 3 else logits)
    if not np.isfinite(last.max(1)).all():
        raise ValueError(f"the model's largest logits must be finite, got {last.max(1)}")
    return last


def _draw_tokens(logits: Array, temperature: float, top_k: int | None, top_p: float | None) -> Any:
    if not temperature:
        return logits.argmax(1)
    with np.errstate(over="ignore"):
        weights = np.exp((logits - logits.max(1, keepdims=True)).astype(np.float64) / temperature)
    if top_k is not None or top_p is not None:
        ranked = np.sort(weights, axis=1)[:, ::-1][:, :top_k]
        totals = ranked.cumsum(1)
        last = (totals < (top_p or 1) * totals[:, -1:]).sum(1, keepdims=True)
        weights[weights < np.take_along_axis(ranked, last, 1)] = 0
    totals = weights.cumsum(1)
    return (totals <= generator().random((len(totals), 1)) * totals[:, -1:]).sum(1)
