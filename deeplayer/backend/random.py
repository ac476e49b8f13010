"""The random stream: a seed and a counter, from which every draw is computed.

The two numbers live in an array, so that a replayed step advances them like an eager one.
NumPy's global generator is never touched.
"""

from __future__ import annotations

import itertools
import operator
import os
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

import numpy as np

from deeplayer.backend.arrays import Array
from deeplayer.backend.recording import RECORDING
from deeplayer.backend.system import register_at_fork

STREAM: Array = np.array([int.from_bytes(os.urandom(8)), 0], np.uint64)
"""The stream that all threads share."""
FIRST_ROW: Array = np.zeros((), np.uint64)
"""Where this process's rows start in a batch that several share, during their step."""

# Private streams are reused and never freed, since plans hold their addresses.
_streams, _new_indices = {0: STREAM}, itertools.count(1)
_free_indices: list[int] = []
_stream_index = ContextVar("stream_index", default=0)
_lock = threading.RLock()

DRAW_RECORDER: ContextVar[Any] = ContextVar("draw_recorder", default=None)
"""While a plan is traced: what records its draws, so that each run of the plan makes them anew."""

get_stream_index: Callable[[], int] = _stream_index.get
"""0 for `STREAM`. A plan captures one stream's array, so this is part of every plan's key."""


def get_stream() -> Array:
    """The stream that the calling thread draws from."""
    return _streams[get_stream_index()]


def seed(n: int) -> None:
    """Restart the random stream. The same seed and thread count give the same bits.

    Each child process, such as a data loader's worker, gets its own stream, which follows `n`.

    >>> import deeplayer as dl
    >>> dl.seed(0); first = dl.Dense(2, 2).weight.value
    >>> dl.seed(0); bool((dl.Dense(2, 2).weight.value == first).all())
    True
    """
    if not 0 <= operator.index(n) < 2**64:
        raise ValueError(f"a seed lies between 0 and 2**64 - 1, got {n}")
    get_stream()[:] = int(n), 0
    if not get_stream_index():
        _child_seeds.restart(int(n))


def get_given_seed() -> int | None:
    """The number that `seed` was last called with, outside `preserve_stream`."""
    return _child_seeds.given_seed


def next_seed() -> tuple[int, int]:
    """Advance the stream, and return entropy that no other draw gets."""
    if (recorder := get_draw_recorder()) is not None:
        recorder.refuse_seed()
    stream = get_stream()
    with _lock:
        stream[1] += 1
        return int(stream[0]), int(stream[1])


def generator() -> np.random.Generator:
    """A fresh NumPy generator that follows `seed`, for a layer's own random numbers.

    >>> import deeplayer as dl
    >>> dl.generator().normal(size=3).shape
    (3,)
    """
    if (recorder := get_draw_recorder()) is not None:
        return recorder.create_generator()  # type: ignore[no-any-return]
    return _create_generator(*next_seed())


def peek_generator(offset: int) -> np.random.Generator:
    """What `generator` will return as the stream's `offset`-th next draw. The stream stays."""
    seed, counter = get_stream().tolist()
    return _create_generator(seed, counter + offset)


def _create_generator(seed: int, counter: int) -> np.random.Generator:
    return np.random.default_rng((seed, counter, int(FIRST_ROW)) if FIRST_ROW else (seed, counter))


def get_draw_recorder() -> Any:
    trace = RECORDING.get()
    return DRAW_RECORDER.get() if trace is not None and trace.traces else None


@contextmanager
def preserve_stream(start: Array | None = None) -> Iterator[Array]:
    """Draw from a private stream in the block, so that no other thread affects it or is affected.

    It starts at `start`, by default where the current stream is. The current stream does not move.
    """
    before, index = get_stream().copy(), get_stream_index()
    is_outermost = not index
    if is_outermost:
        with _lock:
            index = _free_indices.pop() if _free_indices else next(_new_indices)
    stream = _streams.setdefault(index, before.copy())
    stream[:] = before if start is None else start
    token = _stream_index.set(index)
    try:
        yield stream
    finally:
        _stream_index.reset(token)
        stream[:] = before
        if is_outermost:
            _free_indices.append(index)


class _ChildSeeds:
    """Derives each child process's seed from the parent's stream, without advancing it."""

    def __init__(self) -> None:
        self.position: list[int] = []
        self.child_count = 0  # The children started while the stream was at `position`.
        self.child_seed = 0
        self.given_seed: int | None = None

    def restart(self, given_seed: int) -> None:
        from multiprocessing import current_process

        self.position, self.given_seed = [], given_seed
        # A spawned child unpickles this dict after it imports the main module, which may seed.
        current_process()._config["deeplayer_seed"] = self  # type: ignore[attr-defined]

    def advance(self) -> None:
        position = get_stream().tolist()
        self.child_count = self.child_count + 1 if position == self.position else 1
        self.position = position
        sequence = np.random.SeedSequence(position, spawn_key=(self.child_count,))
        self.child_seed = int(sequence.generate_state(1, np.uint64)[0])

    def __reduce__(self) -> tuple[Any, ...]:
        self.advance()
        return _seed_child, (self.child_seed,)


def _seed_child(child_seed: int) -> _ChildSeeds:
    global _lock
    _lock = threading.RLock()  # A thread of the parent may have held it at the fork.
    STREAM[:] = get_stream()[:] = child_seed, 0
    return _child_seeds


_child_seeds = _ChildSeeds()
register_at_fork(
    before=_child_seeds.advance, after_in_child=lambda: _seed_child(_child_seeds.child_seed)
)
