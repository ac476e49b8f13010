"""`Ragged`: a batch of sequences of different lengths."""

from __future__ import annotations

import itertools
import operator
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NoReturn, SupportsIndex, overload

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from deeplayer.backend.arrays import Array, Bundle
from deeplayer.backend.devices import is_array, move_to_same_device, on_gpu, to_host
from deeplayer.backend.errors import BMLSError
from deeplayer.compiler.dispatch import kernel
from deeplayer.compiler.ir.expressions import Formula, unchanged
from deeplayer.compiler.ir.inputs import as_array
from deeplayer.kernels.reductions import require
from deeplayer.kernels.sequences.packing import to_packed, to_padded, too_long
from deeplayer.kernels.sequences.rows import capacity_for, each_row, lay_out, with_capacity
from deeplayer_protocols.trees import outline

_LEAST_SPLIT_TOKENS = 2048  # With fewer, padding costs less than running a layer twice.


class Ragged(Bundle):
    """Sequences end to end: `values` is (tokens, *features), and `lengths` has one entry for each.

    A token is a word's number or a vector. The gradient of a `Ragged` is one with the same lengths.

    >>> import deeplayer as dl
    >>> x = dl.Ragged.from_lists([[4, 1, 7], [], [2]])
    >>> x.values, x.lengths, x[0]
    (array([4, 1, 7, 2]), array([3, 0, 1]), array([4, 1, 7]))

    Kernels see `buffer`, which has spare rows of garbage after the values, and `longest`, a bound
    on the lengths. Both are rounded up, so that batches of about one size share a replay.
    """

    buffer: Array
    lengths: Array
    longest: int
    outliers: tuple[int, int] | None = None
    """If padding to `longest` is wasteful: at most how many sequences exceed which length."""

    __array_ufunc__ = None  # So that `np.float32(2) * x` comes to `__rmul__`.

    def __init__(self, values: ArrayLike, lengths: ArrayLike) -> None:
        tokens, sizes = as_array(values, "the values"), to_host(as_array(lengths, "the lengths"))
        if sizes.ndim != 1 or (sizes.size and (sizes.dtype.kind == "f" or sizes.min() < 0)):
            raise BMLSError(f"the lengths must be a list of whole numbers from 0 up, got {sizes}")
        longest = int(sizes.max(initial=0))
        if not tokens.ndim or longest > len(tokens) or sizes.sum() != len(tokens):
            raise BMLSError(
                f"the lengths add up to {sum(sizes.tolist())}, "
                f"but the values have shape {tokens.shape}"
            )
        self.buffer = with_capacity(tokens, capacity_for(len(tokens)))
        sizes = sizes.astype(np.int64)
        sizes.flags.writeable = False
        self.lengths = move_to_same_device(sizes, tokens)
        self.longest, self.outliers = round_length(longest), find_outliers(sizes)

    @staticmethod
    def from_lists(lists: Iterable[Any], dtype: DTypeLike | None = None) -> Ragged:
        """From a list or an array for each sequence."""
        try:
            sequences = list(lists)
            lengths = np.array([len(sequence) for sequence in sequences], np.int64)
        except TypeError as error:
            raise BMLSError(f"each sequence must be a list or an array: {error}") from None
        filled = [sequence for sequence in sequences if len(sequence)]
        try:
            if sequences and all(map(is_array, sequences)):
                values = np.concatenate(filled or sequences[:1])
            else:
                values = np.array(list(itertools.chain(*filled)), None if filled else np.int64)
        except ValueError as error:
            raise BMLSError(f"the tokens must all have one shape: {error}") from None
        if values.dtype.kind in "US":
            raise BMLSError("the sequences hold text; number the words with a Vocabulary's encode")
        return Ragged(values if dtype is None else values.astype(dtype), lengths)

    @staticmethod
    def from_padded(values: ArrayLike, lengths: ArrayLike) -> Ragged:
        """From (batch, steps, *features), and each sequence's length or a (batch, steps) mask."""
        padded, kept = as_array(values, "the values"), to_host(as_array(lengths, "the lengths"))
        if padded.ndim < 2 or kept.shape != padded.shape[: 2 if kept.dtype == bool else 1]:
            raise BMLSError(
                f"values of shape (batch, steps, ...) need (batch,) lengths or a (batch, steps) "
                f"mask of booleans, got {padded.shape} and {kept.shape}"
            )
        if kept.dtype == bool:
            return Ragged(padded[move_to_same_device(kept, padded)], kept.sum(axis=1))
        if kept.max(initial=0) > padded.shape[1]:
            raise too_long(padded.shape[1], kept.max())
        return Ragged(
            padded[move_to_same_device(np.arange(padded.shape[1]) < kept[:, None], padded)], kept
        )

    @staticmethod
    def concatenate(parts: Sequence[Ragged]) -> Ragged:
        """The sequences of all the parts."""
        lengths = np.concatenate([part.lengths for part in parts])
        return Ragged(np.concatenate([part.values for part in parts]), lengths)

    @staticmethod
    def of(
        buffer: Array, lengths: Array, longest: int, outliers: tuple[int, int] | None = None
    ) -> Ragged:
        """From its attributes, unchecked. For kernels."""
        made = object.__new__(Ragged)
        made.buffer, made.lengths, made.longest = buffer, lengths, longest
        made.outliers = outliers
        return made

    @property
    def values(self) -> Array:
        return self.buffer[: int(self.lengths.sum())]

    @property
    def shape(self) -> tuple[Any, ...]:
        """(batch, None, *features)."""
        return len(self.lengths), None, *self.buffer.shape[1:]

    @property
    def dtype(self) -> np.dtype[Any]:
        return self.buffer.dtype

    def with_values(self, values: ArrayLike) -> Ragged:
        """The same lengths, with other tokens."""
        return Ragged(values, self.lengths)

    def with_buffer(self, buffer: Array) -> Ragged:
        return Ragged.of(buffer, self.lengths, self.longest, self.outliers)

    def astype(self, dtype: DTypeLike) -> Ragged:
        return self if dtype == self.dtype else self.map(unchanged, dtype=dtype)

    def map(self, formula: Formula, *operands: Any, dtype: DTypeLike | None = None) -> Ragged:
        """`formula(values, *operands)`, compiled. Operands are scalars, or have these lengths.

        >>> import deeplayer as dl, numpy as np
        >>> dl.Ragged.from_lists([[1.0, 5.0], [2.0]]).map(np.maximum, 3.0)
        Ragged([[3.0, 5.0], [3.0]])
        """
        others = [x if isinstance(x, Ragged) else as_array(x) for x in operands]
        return _map(formula, None if dtype is None else np.dtype(dtype), self, *others)

    def padded(self, steps: int | None = None) -> Array:
        """(batch, steps, *features), with zeros after each sequence. By default `longest` steps.

        >>> import deeplayer as dl
        >>> dl.Ragged.from_lists([[4, 1], [2]]).padded(3)
        array([[4, 1, 0],
               [2, 0, 0]])
        """
        return to_padded(self.buffer, self.lengths, self.longest if steps is None else steps)

    def unpadded(self, array: ArrayLike) -> Ragged:
        """The elements of (batch, steps, ...) that lie within these lengths."""
        return self.with_buffer(to_packed(array, self.lengths, len(self.buffer)))

    def tolist(self) -> list[Any]:
        return [sequence.tolist() for sequence in self]

    def __len__(self) -> int:
        return len(self.lengths)

    def __iter__(self) -> Iterator[Array]:
        ends = itertools.accumulate(self.lengths.tolist(), initial=0)
        return (self.buffer[start:stop] for start, stop in itertools.pairwise(ends))

    @overload
    def __getitem__(self, index: slice | Sequence[int] | Array) -> Ragged: ...  # type: ignore[overload-overlap]
    @overload
    def __getitem__(self, index: SupportsIndex) -> Array: ...
    def __getitem__(self, index: Any) -> Any:
        lengths, index = to_host(self.lengths), to_host(index) if on_gpu(index) else index
        starts = np.cumsum(lengths) - lengths
        if isinstance(index, slice) or np.ndim(index):
            return gathered(self.buffer, starts[index], lengths[index])
        start = starts[operator.index(index)]
        return self.buffer[start : start + lengths[index]]

    def __add__(self, other: Ragged) -> Ragged:
        return self.map(np.add, other)

    def __sub__(self, other: Ragged) -> Ragged:
        return self.map(np.subtract, other)

    def __mul__(self, factor: Any) -> Ragged:
        return self.map(np.multiply, factor)

    __rmul__ = __mul__

    def __neg__(self) -> Ragged:
        return self.map(np.negative)

    def __array__(self, *_: Any, **__: Any) -> NoReturn:
        raise BMLSError(
            "it is Ragged; pool it with SequencePool, or apply the layer with PerToken, or take "
            "its .values or .padded()"
        )

    def __reduce__(self) -> tuple[Any, ...]:
        return Ragged, (self.values, self.lengths)

    def __repr__(self) -> str:
        if not isinstance(self.buffer, np.ndarray) or len(self) + self.values.size > 100:
            return f"Ragged(shape={self.shape}, dtype={self.dtype})"
        return f"Ragged({self.tolist()})"


def round_length(length: int) -> int:
    """Four sizes to an octave: layers that pad waste under a quarter of their steps."""
    unit = 1 << max(length.bit_length() - 3, 0)
    return max(-(-length // unit) * unit, 1)


def find_outliers(lengths: Array) -> tuple[int, int] | None:
    """The count and threshold that pad least, if padding all alike would quadruple the tokens."""
    longest = int(lengths.max(initial=0))
    if len(lengths) * longest <= max(_LEAST_SPLIT_TOKENS, 4 * int(lengths.sum())):
        return None
    descending = np.sort(lengths)[::-1]
    counts = [1 << k for k in range((len(lengths) - 1).bit_length())]
    splits = [(count, round_length(int(descending[count]))) for count in counts]
    return min(splits, key=lambda split: split[0] * longest + len(lengths) * split[1])


def gathered(values: Array, starts: Array, lengths: Array) -> Ragged:
    """The sequences of `values` that start at `starts`."""
    starts, lengths = to_host(starts), to_host(lengths)
    moves = np.repeat(starts - (np.cumsum(lengths) - lengths), lengths)
    return Ragged(values[move_to_same_device(np.arange(len(moves)) + moves, values)], lengths)


def require_like(first: Ragged, second: Any) -> None:
    if not isinstance(second, Ragged) or first.shape != second.shape:
        raise BMLSError(f"expected a Ragged of shape {first.shape}, got {outline(second)}")


def require_same_lengths(first: Ragged, second: Ragged) -> None:
    """Inside a kernel."""
    require_like(first, second)
    if first.lengths is not second.lengths:
        require(np.equal, second.lengths, first.lengths, error=_other_length)


def _other_length(length: float) -> BMLSError:
    return BMLSError(f"the sequences' lengths differ: one has {length:.0f} tokens on one side only")


@kernel
def _map(formula: Formula, dtype: np.dtype[Any] | None, x: Ragged, *operands: Any) -> Ragged:
    for other in operands:
        if isinstance(other, Ragged):
            require_same_lengths(x, other)
        elif other.shape not in ((), x.buffer.shape):
            raise BMLSError(
                f"a Ragged goes with a scalar or a Ragged, not with shape {other.shape}"
            )
    offsets, _ = lay_out(x.lengths, len(x.buffer))
    buffers = [other.buffer if isinstance(other, Ragged) else other for other in operands]
    return x.with_buffer(each_row(formula, offsets[-1, ...], x.buffer, *buffers, dtype=dtype))
