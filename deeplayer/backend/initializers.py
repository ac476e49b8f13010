"""Rules for a parameter's first value. Each is called with a shape and a generator.

Fans follow the weights' shapes, `(outputs, inputs, *window)`.

>>> import deeplayer as dl
>>> dl.Dense(3, 2, initializer=dl.Constant(0.5)).weight.value.tolist()
[[0.5, 0.5, 0.5], [0.5, 0.5, 0.5]]
"""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from typing import TypeAlias

import numpy as np
from numpy.typing import DTypeLike

from deeplayer.backend.arrays import Array, Shape, aligned_copy, aligned_zeros
from deeplayer.backend.devices import to_host
from deeplayer_protocols import ShapeError

Initializer: TypeAlias = Callable[[Shape, "np.random.Generator"], Array]  # noqa: UP040

_CHUNK_SIZE = 1 << 16  # Its float64 numbers stay in the L2 cache.


@dataclass(frozen=True)
class Constant:
    """Every element is `value`."""

    value: float = 0.0

    def __call__(self, shape: Shape, generator: np.random.Generator) -> Array:
        return np.broadcast_to(np.float64(self.value), shape)


@dataclass(frozen=True)
class Uniform:
    """Uniform between `low` and `high`."""

    low: float = -0.1
    high: float = 0.1

    def __call__(self, shape: Shape, generator: np.random.Generator) -> Array:
        return generator.uniform(self.low, self.high, shape)


@dataclass(frozen=True)
class Normal:
    """Normal, with standard deviation `std`."""

    mean: float = 0.0
    std: float = 1.0

    def __call__(self, shape: Shape, generator: np.random.Generator) -> Array:
        return generator.normal(self.mean, self.std, shape)


@dataclass(frozen=True)
class _FanScaled(ABC):
    """A centred distribution whose spread follows from the shape."""

    gain: float = 1.0
    normal: bool = False

    @abstractmethod
    def compute_std(self, shape: Shape) -> float: ...

    def get_distribution(self, shape: Shape) -> Initializer:
        std = self.compute_std(shape)
        return Normal(0.0, std) if self.normal else Uniform(-math.sqrt(3) * std, math.sqrt(3) * std)

    def __call__(self, shape: Shape, generator: np.random.Generator) -> Array:
        return self.get_distribution(shape)(shape, generator)


class Glorot(_FanScaled):
    """Variance gain² · 2 / (fan in + fan out), uniform or normal (Glorot and Bengio, 2010)."""

    def compute_std(self, shape: Shape) -> float:
        return self.gain * math.sqrt(2 / sum(_compute_fans(shape)))


class He(_FanScaled):
    """Variance gain² · 2 / fan in, uniform or normal, for ReLU networks (He et al., 2015)."""

    def compute_std(self, shape: Shape) -> float:
        return self.gain * math.sqrt(2 / _compute_fans(shape)[0])


class LeCun(_FanScaled):
    """Variance gain² / fan in, uniform or normal, which keeps a signal's size (LeCun, 1998)."""

    def compute_std(self, shape: Shape) -> float:
        return self.gain / math.sqrt(_compute_fans(shape)[0])


def _compute_fans(shape: Shape) -> tuple[int, int]:
    return max(math.prod(shape[1:]), 1), math.prod(shape[:1] + shape[2:])


def draw_array(
    initializer: Initializer, shape: Shape, dtype: DTypeLike, generator: np.random.Generator
) -> Array:
    """`initializer(shape, generator)` as an aligned array. A built-in one needs no second array."""
    if type(initializer).__call__ is _FanScaled.__call__:
        initializer = initializer.get_distribution(shape)  # type: ignore[attr-defined]
    if type(initializer) not in (Constant, Uniform, Normal):
        values = initializer(shape, generator)
        if np.shape(values) != shape:
            raise ShapeError(f"the parameter has shape {shape}, the values {np.shape(values)}")
        return aligned_copy(to_host(values), dtype)
    array = aligned_zeros(shape, dtype)
    for start in range(0, array.size, _CHUNK_SIZE):
        chunk = array.reshape(-1)[start : start + _CHUNK_SIZE]
        chunk[:] = initializer(chunk.shape, generator)
    return array
