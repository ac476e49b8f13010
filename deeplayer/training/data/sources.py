"""Where batches come from: arrays with a row for each example, or any iterable of batches."""

from __future__ import annotations

import copy
import functools
import itertools
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager
from typing import Any, NamedTuple, Self

import numpy as np

from deeplayer.backend.arrays import Array, Bundle
from deeplayer.backend.devices import to_device
from deeplayer.backend.models import device_of_model
from deeplayer.backend.random import generator
from deeplayer.backend.validation import whole_number
from deeplayer.losses.factories import WeightedTargets
from deeplayer.training.data.columns import ColumnNames
from deeplayer.training.data.deferred import Deferred, as_data, count_rows_per_part, gather_rows
from deeplayer.training.data.examples import (
    as_examples,
    count_examples,
    list_arrays,
    slice_examples,
)
from deeplayer.training.data.gpu_transfer import count_rows_to_send, send_rows
from deeplayer.training.data.nonfinite import find_nonfinite_cells
from deeplayer.training.data.outliers import BatchBounds, fit_batches
from deeplayer.training.data.position import Position, Runner
from deeplayer.training.data.weights import find_weighted_rows
from deeplayer_protocols import ShapeError, StructureError
from deeplayer_protocols.trees import containers, outline


class Pace(NamedTuple):
    """What the loop asks of steps: at `most()` in one go, and each inside `hold`."""

    runner: Runner
    most: Callable[[], int]
    hold: AbstractContextManager[None]


class _DeviceSource:
    """Batches stay where they are, unless they feed a model on the GPU."""

    to_gpu = False

    def feeding(self, model: object) -> Self:
        self.to_gpu = device_of_model(model) == "cuda"
        return self

    def _move_to_device(self, batch: Any) -> Any:
        return to_device(batch, "cuda") if self.to_gpu else batch


class Arrays(_DeviceSource):
    """The named `parts`, such as x and y, cut into batches. A `batch_size` of `None` takes all."""

    def __init__(
        self, parts: dict[str, Any], batch_size: int | None, shuffle: bool, columns: ColumnNames
    ) -> None:
        self.columns = columns
        named = {name: as_data(part, name) for name, part in columns.convert_tables(parts).items()}
        self.data, self.count = tuple(named.values()), count_examples(**named)
        self._names, self._kept_rows = tuple(parts), find_weighted_rows(self.data)
        if self._kept_rows is not None:
            self.count = len(self._kept_rows)
            if not self.count:
                raise ShapeError("sample_weights is 0 in every row, so there are no examples")
        size = max(self.count, 1) if batch_size is None else batch_size
        self.batch_size, self.shuffle = whole_number(size, "batch_size", 1), bool(shuffle)
        self.settings = {"examples": self.count, "batch_size": self.batch_size, "shuffle": shuffle}

    def batches(self, size: int | None = None, rank: int = 0, ranks: int = 1) -> Iterator[Any]:
        """The examples in order, or every `ranks`-th batch from `rank` on."""
        size, data = size or self.batch_size, self._step_data[0]
        for start in range(rank * size, self.count, ranks * size):
            yield self._move_to_device(self._select_rows(data, start, start + size))

    def get_sample_batch(self) -> Any:
        return next(self.batches())

    def get_rows(self, part_index: int, start: int, stop: int) -> Any:
        """One part of the examples from `start` to `stop`."""
        return self._select_rows(self.data[part_index], start, stop)

    def _select_rows(self, data: Any, start: int, stop: int) -> Any:
        if self._kept_rows is None:
            return slice_examples(data, start, stop)
        return gather_rows(data, self._kept_rows[start:stop])

    def find_nonfinite_rows(self) -> Iterator[tuple[Any, str]]:
        """Each example that holds NaN or an infinity, as a batch, with a description."""
        kept = None if self._kept_rows is None else set(self._kept_rows.tolist())
        for row, description in find_nonfinite_cells(self._names, self.data):
            if kept is None or row in kept:
                yield slice_examples(self.data, row, row + 1), description

    def open(self, epoch: int, done: int, agree: Callable[[Any], Any]) -> Any:
        """Make the epoch's random draws, and return what `steps` needs."""
        rows = np.arange(self.count) if self._kept_rows is None else self._kept_rows
        return agree(generator()).permutation(rows) if self.shuffle else rows

    def rows_at_once(self) -> int | None:
        return self._step_data[1]

    def list_host_arrays(self) -> list[Array]:
        """The arrays that a model on the GPU would read through a copy."""
        leaves = (a.source if isinstance(a, Deferred) else a for a in list_arrays(self.data))
        return [leaf for leaf in leaves if isinstance(leaf, np.ndarray)]

    def keep_on_host(self) -> None:
        """Send rows to the GPU only when steps need them, so that edits take effect."""
        self._step_data = self.data, count_rows_to_send(self.data, self.count) or self.count

    @functools.cached_property
    def _step_data(self) -> tuple[Any, int | None]:
        """The data that steps read, and how many of its rows to fetch at a time, if not all."""
        if not self.to_gpu:
            return self.data, count_rows_per_part(self.data)
        at_once = count_rows_to_send(self.data, self.count)
        return send_rows(self.data) if at_once is None else self.data, at_once

    def steps(self, order: Any, at: Position, pace: Pace) -> Iterator[None]:
        """Train from `at` to the end of the epoch, and yield now and then between steps."""
        whole, at_once = self._step_data
        whole = fit_batches(whole, order, self.batch_size)
        while at.examples < self.count:
            data, rows, first = whole, order, 0
            if at_once is not None:
                # A part ends before the next callback, which may write to the source.
                step_count = min(-(-at_once // self.batch_size), pace.most())
                first, span = at.examples, step_count * self.batch_size
                chosen = order[first : first + span]
                data = (send_rows if self.to_gpu else gather_rows)(whole, chosen)
                rows = np.arange(len(chosen))
            bounds, rows = BatchBounds(data, rows, self.batch_size), self._move_to_device(rows)
            while (left := first + len(rows) - at.examples) > 0:
                size = min(self.batch_size, left)
                data, most = bounds.restrict(
                    at.examples - first, min(-(-left // size), pace.most())
                )
                with pace.hold:
                    pace.runner.advance(data, rows, at.examples - first, size, most, at)
                yield


class Stream(_DeviceSource):
    """An iterable of batches, or a function from the epoch's number to one.

    With two `names` a batch is `(x, y)`, `(x, y, sample_weights)`, `(x,)` or an array `x`. With
    one, a batch of a type in `wrappers` stands for its first item, as a `DataLoader`'s does.
    """

    count = None

    def __init__(
        self, source: Any, columns: ColumnNames, *names: str, wrappers: Any = list
    ) -> None:
        self.source, self.columns, self.names, self._wrappers = source, columns, names, wrappers
        self.settings = {"examples": "an iterable"}
        self.is_repeatable = not isinstance(source, Iterator)
        self.observe: Callable[[int, Iterator[Any]], Iterator[Any]] = lambda _, batches: batches
        """Wraps each pass over the batches, given its epoch."""
        self._last_batch: tuple[int, Any, Any] = (0, (), None)
        """Its index, its parts, and its rows whose weight is not 0."""
        self._sample_batch: Any = None

    def require_passes(self, passes: int) -> None:
        if passes > 1 and not self.is_repeatable:
            raise ShapeError(
                f"a {type(self.source).__name__} can be read once, and {passes} passes are needed; "
                "pass a list, a DataLoader, or a function from the epoch's number to the batches"
            )

    def batches(self, size: int | None = None, rank: int = 0, ranks: int = 1) -> Iterator[Any]:
        """The batches as they are, but `Batches` in order. A rank's iterable is its own."""
        return self.observe(0, self._read(0, in_order=True))

    def get_sample_batch(self) -> Any:
        """The last batch that had examples."""
        return self._sample_batch

    def find_nonfinite_rows(self) -> Iterator[tuple[Any, str]]:
        """Each example of the last batch that holds NaN or an infinity, with a description."""
        index, parts, kept = self._last_batch
        for row, description in find_nonfinite_cells(self.names, parts):
            if kept is None or row in kept:
                yield slice_examples(parts, row, row + 1), f"{description} of batch {index}"

    def open(self, epoch: int, done: int, agree: Callable[[Any], Any]) -> Any:
        batches = self.observe(epoch, self._read(epoch))
        for _ in itertools.islice(batches, done):  # A resumed epoch has trained on these.
            pass
        return batches

    def steps(self, batches: Any, at: Position, pace: Pace) -> Iterator[None]:
        while True:
            batch = next(batches, None)
            with pace.hold:
                if not pace.runner.take(batch, at):
                    return
            yield

    def _read(self, epoch: int, in_order: bool = False) -> Iterator[Any]:
        source = self.source if isinstance(self.source, Iterable) else self.source(epoch)
        if isinstance(source, Batches):
            source = source.match_columns(self.columns)
            source = source.iterate_batches(np.arange(source.arrays.count)) if in_order else source
        for index, batch in enumerate(source):
            named = dict(zip(self.names, self._split_batch(batch), strict=True))
            named = {
                n: as_examples(part, n) for n, part in self.columns.convert_tables(named).items()
            }
            row_count, parts = count_examples(**named), tuple(named.values())
            kept = find_weighted_rows(parts)
            self._last_batch = index, parts, kept
            if row_count if kept is None else len(kept):
                self._sample_batch = self._move_to_device(
                    parts if kept is None else gather_rows(parts, kept)
                )
                yield self._sample_batch

    def _split_batch(self, batch: Any) -> tuple[Any, ...]:
        """One part for each name."""
        if len(self.names) == 1:
            is_wrapped = isinstance(batch, self._wrappers) and batch and _is_part(batch[0])
            return (_restore_tuple(batch[0] if is_wrapped else batch),)
        items = [batch] if _is_part(batch) else batch
        if not isinstance(items, tuple | list) or not 1 <= len(items) <= 3:
            raise StructureError(
                f"each batch must be (x, y), (x, y, sample_weights) or x, got {outline(batch)}"
            )
        x, y, sample_weights = [*map(_restore_tuple, items), None, None][:3]
        return x, attach_weights(y, sample_weights)


type Source = Arrays | Stream


class Batches:
    """Arrays as an iterable of batches, with a new order on each pass: a rank's own shard, say.

    >>> import deeplayer as dl, numpy as np
    >>> [y.tolist() for x, y in dl.Batches(np.ones((3, 2)), [0, 1, 2], size=2, shuffle=False)]
    [[0, 1], [2]]
    """

    def __init__(self, *parts: Any, size: int, shuffle: bool = True) -> None:
        self._parts = {f"part {index + 1}": part for index, part in enumerate(parts)}
        self.arrays = Arrays(self._parts, size, shuffle, ColumnNames())

    def match_columns(self, columns: ColumnNames) -> Batches:
        """The same batches, with the columns of each table in the order that `columns` expects."""
        own = self.arrays
        if all(columns.get_expected(path, n) == n for path, n in own.columns.by_path.items()):
            return self
        matched = copy.copy(self)
        matched.arrays = Arrays(self._parts, own.batch_size, own.shuffle, columns)
        return matched

    def __len__(self) -> int:
        return -(-self.arrays.count // self.arrays.batch_size)

    def __iter__(self) -> Iterator[Any]:
        yield from self.iterate_batches(self.arrays.open(0, 0, lambda own: own))

    def iterate_batches(self, order: Array) -> Iterator[Any]:
        for start in range(0, len(order), self.arrays.batch_size):
            batch = gather_rows(self.arrays.data, order[start : start + self.arrays.batch_size])
            yield batch if len(batch) > 1 else batch[0]


def is_stream(x: Any) -> bool:
    """Whether `x` gives batches, and is not itself examples."""
    examples = hasattr(x, "__array__") or hasattr(x, "shape") or isinstance(x, Bundle | str | range)
    gives = isinstance(x, Iterable) or callable(x)
    return gives and not examples and containers[type(x)] is None


def attach_weights(y: Any, sample_weights: Any) -> Any:
    return y if sample_weights is None else WeightedTargets(y, sample_weights)


def make_source(
    x: Any,
    y: Any,
    sample_weights: Any,
    batch_size: int | None,
    shuffle: bool,
    columns: ColumnNames,
    prefix: str = "",
) -> Source:
    """Inputs with any targets and weights: arrays, or with no `y` an iterable of batches."""
    names = f"{prefix}x", f"{prefix}y"
    if y is not None or not (is_stream(x) or _is_batch_list(x)):
        parts = x, attach_weights(y, sample_weights)
        return Arrays(dict(zip(names, parts, strict=True)), batch_size, shuffle, columns)
    if sample_weights is not None:
        raise StructureError(
            "with an iterable, sample_weights is the third item of each batch: (x, y, weights)"
        )
    return Stream(x, columns, *names)


def make_validation_source(validation: Any, training: Source, pass_count: int) -> Source | None:
    """`validation` is a tuple `(x, y)` or `(x, y, sample_weights)`, or an iterable of those. If
    `training` has no `y`, it may be a lone `x`."""
    if validation is None:
        return None
    x, y, sample_weights = validation, None, None
    if isinstance(validation, tuple) or (
        isinstance(validation, list) and validation and hasattr(validation[0], "shape")
    ):
        if not 1 <= len(validation) <= 3:
            raise StructureError(
                f"validation is (x, y) or (x, y, sample_weights), got {len(validation)} parts"
            )
        x, y, sample_weights = [*validation, None, None][:3]
    expects_y = _has_y(training) if isinstance(training, Arrays) else None
    is_iterable = y is None and (is_stream(x) or _is_batch_list(x))
    if np.isscalar(x) or (not is_iterable and expects_y not in (None, y is not None)):
        expected = "x or (x,)" if expects_y is False else "(x, y) or an iterable of such batches"
        raise StructureError(f"validation is {expected}, got {outline(validation)}")
    batch_size = training.batch_size if isinstance(training, Arrays) else 256
    source = make_source(
        x, y, sample_weights, batch_size, False, training.columns, "the validation "
    )
    require_validation(source, pass_count)
    return source


def require_validation(source: Source, pass_count: int) -> None:
    if source.count == 0:
        raise ShapeError("there are no examples to validate on")
    if isinstance(source, Stream):
        source.require_passes(pass_count)


def _has_y(source: Arrays) -> bool:
    y = source.data[1]
    return (y.targets if type(y) is WeightedTargets else y) is not None


def _is_batch_list(x: Any) -> bool:
    """Whether a list or tuple holds batches, and not the rows or the parts of one `x`."""
    if not isinstance(x, list | tuple):
        return False
    if x and isinstance(x[0], list | tuple):
        return bool(x[0]) and not np.isscalar(x[0][0])
    return not x or (isinstance(x, list) and len(getattr(x[0], "shape", ())) > 1)


def _is_part(value: Any) -> bool:
    return hasattr(value, "shape") or isinstance(value, dict)


def _restore_tuple(part: Any) -> Any:
    """A `DataLoader` turns a tuple into a list of tensors, which here would be one of examples."""
    if isinstance(part, list) and part and type(part[0]).__module__ == "torch":
        return tuple(map(_restore_tuple, part))
    return part
