"""A digest of an iterable's batches, taken during its first pass and checked on resuming."""

from __future__ import annotations

import hashlib
import itertools
from collections.abc import Callable, Iterator
from typing import Any

from deeplayer.backend.arrays import Array
from deeplayer.backend.devices import is_array
from deeplayer.backend.random import preserve_stream
from deeplayer.checkpoints.tensors import transfer
from deeplayer.kernels.sequences.corpus import Corpus
from deeplayer.kernels.sequences.ragged import Ragged
from deeplayer.kernels.sparse_matrix import SparseMatrix
from deeplayer.training.data.sources import Stream
from deeplayer.training.identity.digests import compute_digest
from deeplayer_protocols import flatten

type Summary = dict[str, Any]

_ASPECTS = "batch_count", "sizes", "examples", "order"
# Passes are repeated until this many batches agree, so that a short random one cannot by chance.
_CONFIRMATION_BATCH_COUNT = 32


class _PassDigest:
    """`examples` is a sum of the examples' hashes, so shuffling does not affect it."""

    def __init__(self, epoch: int) -> None:
        self.epoch, self.batch_count, self.is_complete = epoch, 0, False
        self._sizes, self._order, self._example_sum = hashlib.sha256(), hashlib.sha256(), 0

    def add(self, batch: Any) -> None:
        rows = zip(*map(_list_row_bytes, flatten(batch)[0]), strict=True)
        hashes = [hashlib.sha256(b"".join(row)).digest() for row in rows]
        self.batch_count += 1
        self._sizes.update(len(hashes).to_bytes(8))
        self._order.update(b"".join(hashes))
        self._example_sum += sum(map(int.from_bytes, hashes))

    def summarize(self) -> Summary:
        return {
            "epoch": self.epoch,
            "is_complete": self.is_complete,
            "batch_count": self.batch_count,
            "sizes": self._sizes.hexdigest(),
            "examples": compute_digest(self._example_sum),
            "order": self._order.hexdigest(),
        }


def _list_row_bytes(leaf: Any) -> list[bytes]:
    if isinstance(leaf, SparseMatrix):
        return list(map(bytes.__add__, *map(_list_row_bytes, (leaf.columns, leaf.entries))))
    if isinstance(leaf, Ragged):
        leaf = Corpus(leaf)
    if isinstance(leaf, Corpus):
        values: Array = transfer(leaf.values)
        bounds = zip(transfer(leaf.starts).tolist(), transfer(leaf.lengths).tolist(), strict=True)
        return [values[start : start + length].tobytes() for start, length in bounds]
    if is_array(leaf):
        return [row.tobytes() for row in transfer(leaf)]
    return [compute_digest(item).encode() for item in leaf]


class BatchRecorder:
    """Observes `stream` until it has seen one whole pass."""

    def __init__(self, stream: Stream, refuse: Callable[[], None], *, is_validation: bool) -> None:
        self._is_validation = is_validation
        self._stream, self._refuse, stream.observe = stream, refuse, self._observe
        self._saved: Summary | None = None
        self._digest: _PassDigest | None = None
        self._is_recording, self._is_check_pending = True, False

    def summarize(self) -> Summary | None:
        return self._saved if self._digest is None else self._digest.summarize()

    def verify(self, saved: Summary) -> bool:
        """Whether the iterable may be the saved one. An aspect that also differs between two
        passes is random, through shuffling or augmentation, and is not compared."""
        self._saved, self._is_recording = saved, False
        is_iterator = not self._stream.is_repeatable
        if is_iterator and not saved["is_complete"]:  # Training needs its only pass.
            self._is_recording = self._is_check_pending = True
            return True
        with preserve_stream():
            first = self._read_pass(saved)
            aspects = [aspect for aspect in _ASPECTS if first[aspect] != saved[aspect]]
            if is_iterator:
                return aspects in ([], ["order"])
            for _ in range(1 + _CONFIRMATION_BATCH_COUNT // max(1, saved["batch_count"])):
                other = self._read_pass(saved) if aspects else first
                aspects = [aspect for aspect in aspects if other[aspect] == first[aspect]]
        self._is_recording = not saved["is_complete"]
        return not aspects

    def _read_pass(self, saved: Summary) -> Summary:
        digest, stream = _PassDigest(saved["epoch"]), self._stream
        batches = (
            stream.batches()
            if self._is_validation
            else stream.open(digest.epoch, 0, lambda own: own)
        )
        for batch in itertools.islice(batches, saved["batch_count"] + saved["is_complete"]):
            digest.add(batch)
        return digest.summarize()

    def _observe(self, epoch: int, batches: Iterator[Any]) -> Iterator[Any]:
        return self._record(epoch, batches) if self._is_recording else batches

    def _record(self, epoch: int, batches: Iterator[Any]) -> Iterator[Any]:
        digest = self._digest = _PassDigest(epoch)
        expected = self._saved if self._is_check_pending else None
        for batch in batches:
            digest.add(batch)
            if expected and digest.batch_count == expected["batch_count"]:
                if digest.summarize() != expected:
                    break
                expected = None
            yield batch
        if expected:
            self._refuse()
        digest.is_complete, self._is_recording = True, False
