"""Sines and cosines in float32, with no float64 instruction.

CUDA's own use float64 to reduce a large angle. Here whole numbers do it, after Payne and Hanek
(1983): the bits of 1 / 2π that matter for the angle's exponent, times its mantissa, wrap around to
a 64-bit fraction of a turn.
"""

from __future__ import annotations

import math
from typing import Any

import numpy as np

_TURNS = 0x28BE60DB9391054A7F09D5F47D4D377036D8A5664F  # 2¹⁶⁸ / 2π, rounded down.


def sine(name: str, x: Any) -> Any:
    """`name` is "sin" or "cos"."""
    if x.dtype == np.float64:
        return x.call(name)
    bits = abs(x).view(np.uint32).astype(np.uint64)
    shift = 254 - (bits >> 23).clip(126, 254)
    words = [x.code.value((_TURNS >> 64 * i) % 2**64, bits.dtype) for i in range(4)]
    low, high = (
        np.where(shift < 64, words[i], np.where(shift < 128, words[i + 1], words[i + 2]))
        for i in (0, 1)
    )
    window = low >> (shift & 63) | high << 1 << (63 - (shift & 63))
    turn = (bits & 0x7FFFFF | 0x800000) * window + (2**62 if name == "cos" else 0)
    half = (turn + 2**62) >> 63  # The nearest half turn, which changes only the sign.
    rest = (turn - (half << 63)).astype(np.int64).astype(np.float32) * 2.0**-63
    negated = (half != 0) ^ ((x < 0) & (name == "sin"))
    signed: Any = np.where(negated, -rest, rest)
    large = signed.call("sinpi") + (x - x)  # NaN for infinity.
    small = (x * (1 / math.pi)).call(f"{name}pi")
    return np.where(abs(x) < 0.5, small, large)
