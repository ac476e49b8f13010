"""Looking words up in a table, dropping them, and pooling each sequence into one vector.

Each kernel takes a `Ragged`, or a plain array for sequences of one length.
"""

from __future__ import annotations

from typing import Any, Literal, get_args

import numpy as np
from numpy.typing import ArrayLike

from deeplayer.backend.arrays import Array
from deeplayer.backend.errors import BMLSError
from deeplayer.backend.validation import require_shape
from deeplayer.compiler.dispatch import kernel
from deeplayer.compiler.ir.expressions import unchanged
from deeplayer.compiler.ir.inputs import as_array, float_type
from deeplayer.kernels.formulas import convert, elementwise, floats, positions
from deeplayer.kernels.random import uniform_at
from deeplayer.kernels.reductions import require
from deeplayer.kernels.sequences.ragged import Ragged, require_same_lengths
from deeplayer.kernels.sequences.rows import Picked, each_row, lay_out, reduce_segments
from deeplayer.kernels.sequences.sparse import SparseRows, summed

type Pooling = Literal["sum", "mean", "max"]

_EXACT_IN_FLOAT32 = 1 << 24


def lookup[Tokens: (Ragged, Array)](words: Tokens, table: ArrayLike) -> Tokens:
    """`table[word]` for each word, which adds an axis.

    >>> import deeplayer as dl
    >>> dl.kernels.lookup(dl.Ragged.from_lists([[1], [0, 1]]), [[0.5], [2.0]])
    Ragged([[[2.0]], [[0.5], [2.0]]])
    """
    if isinstance(words, Ragged):
        return words.with_buffer(_lookup(words.buffer, words.lengths, table))
    return _lookup(words, None, table)


def lookup_wrt_table[Tokens: (Ragged, Array)](
    gradient: Tokens, words: Tokens, height: int
) -> SparseRows:
    """For each word that occurs, the sum of the gradients at its positions."""
    if isinstance(words, Ragged):
        return _lookup_wrt_table(gradient, words, height)
    return _lookup_wrt_table(as_array(gradient, "the gradient"), as_array(words), height)


def drop_words[Tokens: (Ragged, Array)](
    words: Tokens, rate: float, unknown: int, key: Array
) -> Tokens:
    """Each word, or with probability `rate` the word `unknown`. `key` is from `next_key`."""
    given = words if isinstance(words, Ragged) else as_array(words)
    return _drop_words(given, rate, unknown, key)  # type: ignore[no-any-return]


def sequence_pool(x: Ragged | ArrayLike, mode: Pooling) -> Array:
    """The sum, mean or maximum of each sequence's tokens. An empty sequence gives zeros.

    >>> import deeplayer as dl
    >>> dl.kernels.sequence_pool(dl.Ragged([2.0, 4.0, 9.0], [2, 0, 1]), "mean")
    array([3., 0., 9.])
    """
    return _pool(x.buffer, x.lengths, mode) if isinstance(x, Ragged) else _pool(x, None, mode)


def sequence_pool_wrt_x[Tokens: (Ragged, Array)](
    gradient: ArrayLike, x: Tokens, mode: Pooling
) -> Tokens:
    """Each sequence's gradient for every token, or shared out, or given to the first maximum."""
    if isinstance(x, Ragged):
        return x.with_buffer(_pool_wrt_x(gradient, x.buffer, x.lengths, mode))
    return _pool_wrt_x(gradient, x, None, mode)


def checked_pooling(mode: Pooling) -> Pooling:
    if mode not in get_args(Pooling.__value__):
        raise BMLSError(f"the pooling is 'sum', 'mean' or 'max', got {mode!r}")
    return mode


def _word_numbers(words: Array, lengths: Array | None, height: int) -> tuple[Array, Array]:
    """The words as a flat array of checked integers, and how many of them are live."""

    def error(word: float) -> BMLSError:
        return BMLSError(f"word {word:.15g} is not a whole number from 0 to {height - 1}")

    if lengths is None:
        words, lengths = words.reshape(words.size), np.array([words.size])
    elif words.ndim != 1:
        raise BMLSError(f"each token must be one word's number, got shape {words.shape[1:]}")
    offsets, _ = lay_out(lengths, len(words))
    strays = reduce_segments(
        np.maximum, _select_invalid_word, offsets, words, height, dtype=np.float64
    )
    require(np.equal, strays, -np.inf, error=error)
    if words.dtype.kind == "f":
        words = each_row(unchanged, offsets[-1, ...], words, dtype=np.int64)
    return convert(words, np.dtype(np.int64)) if words.dtype == bool else words, offsets[-1, ...]


def _select_invalid_word(word: Any, height: Any) -> Any:
    word = word.astype(np.float64)
    known = (word >= 0) & (word < height) & (word == np.floor(word))
    return np.where(known, -np.inf, np.where(word == -np.inf, np.nan, word))


@kernel
def _lookup(words: ArrayLike, lengths: Array | None, table: ArrayLike) -> Array:
    [vectors], given = floats(table), as_array(words)
    if vectors.ndim != 2 or not len(vectors):
        raise BMLSError(f"the table must have shape (words, size), got {vectors.shape}")
    numbers, count = _word_numbers(given, lengths, len(vectors))
    found: Array = each_row(unchanged, count, Picked(vectors, numbers))
    return found.reshape(*given.shape, vectors.shape[1])


@kernel
def _lookup_wrt_table(gradient: Any, words: Any, height: int) -> SparseRows:
    if len(np.shape(gradient)) != len(words.shape) + 1 or gradient.shape[:-1] != words.shape:
        raise BMLSError(
            f"words of shape {words.shape} need a gradient of that shape with one more axis, "
            f"got {np.shape(gradient)}"
        )
    if isinstance(words, Ragged):
        require_same_lengths(words.with_buffer(gradient.buffer), gradient)
        numbers, count = _word_numbers(words.buffer, words.lengths, height)
        return summed(numbers, gradient.buffer, count, height)
    numbers, count = _word_numbers(words, None, height)
    return summed(numbers, gradient.reshape(words.size, gradient.shape[-1]), count, height)


@kernel
def _drop_words(words: Any, rate: float, unknown: int, key: Array) -> Any:
    with np.errstate(over="ignore"):
        fits = np.array(unknown).astype(words.dtype).item() == unknown
    dtype = words.dtype if fits else np.dtype(np.float64 if words.dtype.kind == "f" else np.int64)
    if isinstance(words, Ragged):
        position = positions(words.buffer.shape)
        return words.astype(dtype).map(_drop_word, position, key, rate, unknown, dtype=dtype)
    words = convert(words, dtype)
    return elementwise(_drop_word, words, positions(words.shape), key, rate, unknown, dtype=dtype)


def _drop_word(word: Any, position: Any, key: Any, rate: Any, unknown: Any) -> Any:
    return np.where(uniform_at(key, position) < rate, unknown, word)


def _sequences(x: Any, lengths: Array | None) -> tuple[Array, Array]:
    """Tokens end to end, and the sequences' lengths."""
    if lengths is not None:
        return x, lengths
    if x.ndim != 3:
        raise BMLSError(f"the input must be Ragged, or (batch, time, features); got {x.shape}")
    batch, time, features = x.shape
    return x.reshape(batch * time, features), np.full(batch, time)


def _per_sequence(lengths: Array, like: Array) -> Array:
    return lengths[:, *(None,) * (like.ndim - 1)]


@kernel
def _pool(x: ArrayLike, lengths: Array | None, mode: Pooling) -> Array:
    tokens, lengths = _sequences(x, lengths)
    combine = np.maximum if checked_pooling(mode) == "max" else np.add
    pooled = reduce_segments(combine, unchanged, lay_out(lengths, len(tokens))[0], tokens)
    if mode != "sum":
        finish = _divide_by_length if mode == "mean" else _unless_empty
        pooled = elementwise(finish, pooled, _per_sequence(lengths, pooled))
    return pooled


@kernel
def _pool_wrt_x(gradient: ArrayLike, x: ArrayLike, lengths: Array | None, mode: Pooling) -> Array:
    tokens, lengths = _sequences(x, lengths)
    shares = convert(gradient, float_type(tokens))
    require_shape(shares, (len(lengths), *tokens.shape[1:]), "the gradient")
    offsets, owners = lay_out(lengths, len(tokens))
    if checked_pooling(mode) == "mean":
        shares = elementwise(_divide_by_length, shares, _per_sequence(lengths, shares))
    if mode != "max":
        spread: Array = each_row(unchanged, offsets[-1, ...], Picked(shares, owners))
        return spread.reshape(np.shape(x))
    position, top = (
        positions((len(tokens),)),
        reduce_segments(np.maximum, unchanged, offsets, tokens),
    )
    exact = shares.dtype if len(tokens) <= _EXACT_IN_FLOAT32 else np.float64
    winners = reduce_segments(
        np.minimum,
        _select_position_of_maximum,
        offsets,
        tokens,
        Picked(top, owners),
        position,
        dtype=exact,
    )
    operands = Picked(shares, owners), Picked(winners, owners), position
    given: Array = each_row(_select_if_argmax, offsets[-1, ...], *operands, dtype=shares.dtype)
    return given.reshape(np.shape(x))


def _divide_by_length(total: Any, length: Any) -> Any:
    return total / np.maximum(length, 1).astype(total.dtype)


def _unless_empty(top: Any, length: Any) -> Any:
    return np.where(length > 0, top, 0)


def _select_position_of_maximum(token: Any, top: Any, position: Any) -> Any:
    return np.where((token == top) | np.isnan(token), position, np.inf)


def _select_if_argmax(share: Any, winner: Any, position: Any) -> Any:
    return np.where(winner == position, share, 0)
