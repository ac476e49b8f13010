"""Counter-based random numbers: each is a hash of a key and the element's row-major position.

So they depend on neither layout nor threads, and a backward pass can draw the same ones again. The
hash is SplitMix64's (Steele, Lea and Flood, 2014).
"""

from __future__ import annotations

from typing import Any

import numpy as np

from deeplayer.backend.arrays import Array
from deeplayer.backend.random import FIRST_ROW, get_draw_recorder, get_stream
from deeplayer.compiler.dispatch import kernel
from deeplayer.kernels.formulas import elementwise, update

_GOLDEN = 0x9E3779B97F4A7C15


def _mix_bits(z: Any) -> Any:
    z = (z ^ (z >> 30)) * 0xBF58476D1CE4E5B9
    return (z ^ (z >> 27)) * 0x94D049BB133111EB


def _derive_key(seed: Any, counter: Any, first_row: Any, per_row: Any) -> Any:
    z = _mix_bits(_mix_bits(seed + _GOLDEN) + counter * _GOLDEN)
    return (z ^ (z >> 31)) + first_row * per_row.astype(np.uint64) * _GOLDEN


def _increment(counter: Any) -> Any:
    return counter + 1


@kernel
def next_key(per_row: int = 2**40 + 1) -> Array:
    """Advance the stream that `seed` started, and return a key for one array of random numbers.

    Given how many numbers a row takes, ranks that share a batch draw what one process would.
    Otherwise each draws its own.
    """
    stream = get_stream()
    seed, counter = stream[0, ...], stream[1, ...]
    update(_increment, [counter])
    if (recorder := get_draw_recorder()) is not None:
        recorder.count_key()
    key: Array = elementwise(_derive_key, seed, counter, FIRST_ROW, per_row, dtype=np.uint64)
    return key


def word_at(key: Any, position: Any) -> Any:
    """64 random bits."""
    return _mix_bits(key + position.astype(np.uint64) * _GOLDEN)


def bits_at(key: Any, position: Any) -> Any:
    """The whole number under 2²⁴ that `uniform_at` scales."""
    return word_at(key, position) >> 40


def uniform_at(key: Any, position: Any) -> Any:
    """In a formula: a number in [0, 1), with 24 random bits, for each of `positions(shape)`."""
    return bits_at(key, position).astype(np.int32).astype(np.float32) * 2.0**-24
