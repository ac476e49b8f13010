"""A step's numbers in one flat array, so that one all-reduce sums them all."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from deeplayer import kernels
from deeplayer.backend.arrays import Array, Shape, aligned_zeros
from deeplayer.backend.devices import to_device

Signature = tuple[tuple[str, Shape, str], ...]
"""The name, shape and dtype of each array."""

# The flat array starts with these sums over the ranks.
FLAG_COUNT, EXAMPLES, MASS, LOSS = range(4)
_ALIGNMENT = 16


class Packet:
    """`flat` holds this rank's numbers, and after the all-reduce the sums.

    It is on the host, where any MPI can reach it. On a GPU, `put` and `mean` work on a copy.
    """

    def __init__(self, signature: Signature, device: str = "cpu") -> None:
        self.signature = signature
        self._places: dict[str, tuple[int, Shape]] = {}
        size = _ALIGNMENT
        for name, shape, _ in signature:
            self._places[name] = size, shape
            size += -(-math.prod(shape) // _ALIGNMENT) * _ALIGNMENT
        self.names = self._places.keys()
        wide = any(dtype == "float64" for _, _, dtype in signature)
        self.flat = aligned_zeros((size,), "f8" if wide else "f4")
        self.head = self.flat[: LOSS + 1]
        self._resident: Any = to_device(self.flat, device)

    def fetch(self) -> None:
        """Bring what was `put` to `flat`."""
        if self._resident is not self.flat:
            self._resident.get(out=self.flat)

    def send(self) -> None:
        """Bring `flat` to where `mean` reads it."""
        if self._resident is not self.flat:
            self._resident.set(self.flat)

    def put(self, name: str, value: Array, weight: Any) -> None:
        weighted = kernels.elementwise(np.multiply, value, weight, dtype=self.flat.dtype)
        kernels.assign(self._view(name), weighted)

    def mean(self, name: str, weight: int, dtype: Any) -> Array:
        """The weighted mean over the ranks, in a fresh array. `weight` is `MASS` or `EXAMPLES`."""
        total = self._view(name)
        mean: Array = kernels.elementwise(
            _divide_by_weight, total, self._resident[weight, ...], dtype=dtype
        )
        return mean

    def _view(self, name: str) -> Array:
        start, shape = self._places[name]
        view: Array = self._resident[start : start + math.prod(shape)].reshape(shape)
        return view


def _divide_by_weight(total: Any, weight: Any) -> Any:
    return total * np.where(weight == 0, 0, 1 / weight)
