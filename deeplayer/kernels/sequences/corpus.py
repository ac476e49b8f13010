"""`Corpus`: a whole data set of sequences, from which a replayed program can draw batches."""

from __future__ import annotations

import copy
from typing import Any

import numpy as np

from deeplayer.backend.arrays import Array, Bundle
from deeplayer.backend.devices import move_to_same_device, to_host
from deeplayer.backend.errors import BMLSError
from deeplayer.compiler.ir.expressions import unchanged
from deeplayer.compiler.ir.recording import is_tracing
from deeplayer.kernels.formulas import positions
from deeplayer.kernels.indexing import take_valid_rows
from deeplayer.kernels.reductions import reduce, require
from deeplayer.kernels.sequences.ragged import Ragged, gathered, round_length
from deeplayer.kernels.sequences.rows import Picked, capacity_for, each_row, lay_out


class Corpus(Bundle):
    """A `Ragged` with each sequence's start, so that a batch costs only its own tokens.

    `bounds[k]` is the number of tokens in the 2ᵏ longest sequences. A traced batch gets that much
    room, so one very long sequence is paid for once, and not once for each of a batch's rows.
    """

    def __init__(self, sequences: Ragged) -> None:
        self.values, self.lengths = sequences.values, sequences.lengths
        self.starts = np.cumsum(self.lengths) - self.lengths
        totals = np.cumsum(np.sort(np.append(to_host(self.lengths), 0))[::-1])
        sizes = (min(1 << k, len(totals)) for k in range(len(totals).bit_length() + 1))
        self.bounds = tuple(int(totals[size - 1]) for size in sizes)
        self.outliers = sequences.outliers

    @property
    def shape(self) -> tuple[Any, ...]:
        return len(self.lengths), None, *self.values.shape[1:]

    @property
    def dtype(self) -> np.dtype[Any]:
        return self.values.dtype

    def part(self, rows: Array) -> Corpus:
        """Some of the sequences, with room and bounds such that parts of one size share a trace."""
        sequences = self[move_to_same_device(rows, self.lengths)]
        part = Corpus(sequences)
        part.values, part.bounds, part.outliers = sequences.buffer, self.bounds, self.outliers
        return part

    def fit_batches(self, order: Array, batch_size: int) -> Corpus:
        """With room only for the largest batch of `order`. Most layers compute spare rows too, and
        a shuffled batch has far fewer tokens than the longest sequences together."""
        lengths, fitted = to_host(self.lengths)[order], copy.copy(self)
        most = np.add.reduceat(lengths, np.arange(0, len(order), batch_size)).max()
        fitted.bounds = tuple([min(bound, _round_capacity(int(most))) for bound in self.bounds])
        return fitted

    def restrict(self, lengths: Array, threshold: int) -> Corpus:
        """With the bounds of one batch of `lengths`. Batches within `threshold` share theirs."""
        long, restricted = lengths[lengths > threshold], copy.copy(self)
        longest = min(capacity_for(int(long.max())), self.bounds[0]) if len(long) else threshold
        restricted.bounds = longest, capacity_for(len(lengths) * threshold + int(long.sum()))
        slot_count = 1 << (len(long) - 1).bit_length()
        restricted.outliers = (slot_count, threshold) if 0 < 2 * len(long) < len(lengths) else None
        return restricted

    def __getitem__(self, rows: slice | Array) -> Ragged:
        if isinstance(rows, slice) or not is_tracing():
            return gathered(self.values, self.starts[rows], self.lengths[rows])
        size = min(max(len(rows) - 1, 0).bit_length(), len(self.bounds) - 1)
        capacity = _round_capacity(self.bounds[size])
        starts, lengths = (take_valid_rows(x, rows, x.dtype) for x in (self.starts, self.lengths))
        total = reduce(np.add, unchanged, lengths, dtype=np.float64)
        require(np.less_equal, total, capacity, error=_make_overflow_error)
        buffer = gather_tokens(self.values, starts, lengths, capacity)
        return Ragged.of(buffer, lengths, max(self.bounds[0], 1), self.outliers)


def _round_capacity(token_count: int) -> int:
    return max(round_length(token_count), capacity_for(0))


def gather_tokens(values: Array, starts: Array, lengths: Array, capacity: int) -> Any:
    """A buffer of the sequences of `values` that start at `starts`. For kernels."""
    offsets, owners = lay_out(lengths, capacity)
    count, ends = offsets[-1, ...], (Picked(starts, owners), Picked(offsets, owners))
    rows = each_row(_compute_row, count, positions((capacity,)), *ends, dtype=np.int64)
    return each_row(unchanged, count, Picked(values, rows), dtype=values.dtype)


def _compute_row(token: Any, start: Any, offset: Any) -> Any:
    return start + token - offset


def _make_overflow_error(total: float) -> BMLSError:
    return BMLSError(f"a batch of {total:.0f} tokens must have taken a long sequence twice")
