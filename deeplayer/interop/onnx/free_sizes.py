"""Numbers that depend on free axes, recovered from traces at several sizes.

Traced Python sees plain integers, as in `x.reshape(len(x), -1)`. So a `forward` is traced once for
each probe, and a number that differs between the probes is fitted as a function of the free sizes.
"""

from __future__ import annotations

import functools
import operator
from collections.abc import Sequence
from itertools import combinations_with_replacement
from typing import Any

import numpy as np

from deeplayer.interop.onnx.builder import Builder
from deeplayer.interop.onnx.errors import ExportError
from deeplayer.interop.onnx.tensor import Tensor

# A row for each free axis, with its size in each probe. Odd and even sizes expose any rounding.
_SIZES = np.array([[3, 4, 7, 10, 5], [5, 9, 2, 6, 11], [8, 3, 12, 7, 2], [2, 11, 5, 3, 8]])
PROBE_COUNT = _SIZES.shape[1]
# A window may need larger sizes, and a reshape may need multiples.
SCHEMES = ((1, 0), (1, 32), (32, 0))
_MAX_FACTORS = 3


def choose_sizes(axis_number: int, scheme: tuple[int, int]) -> list[int]:
    factor, offset = scheme
    row = _SIZES[axis_number % len(_SIZES)] + axis_number // len(_SIZES) * _SIZES[0] ** 2
    sizes: list[int] = (factor * row + offset).tolist()
    return sizes


def make_size_error(what: str) -> ExportError:
    return ExportError(
        f"{what} depends on a free axis in a way that cannot be exported; fix that axis with free="
    )


class FreeSizes:
    """The axes whose sizes vary between the probes, and the tensor that has each."""

    def __init__(self, graph: Builder) -> None:
        self._graph = graph
        self._axes: dict[tuple[int, ...], tuple[Tensor, int]] = {}

    def fork(self) -> FreeSizes:
        """A copy for a subgraph, whose tensors the enclosing graph cannot see."""
        copy = FreeSizes(self._graph)
        copy._axes = dict(self._axes)
        return copy

    def register(self, tensor: Tensor, shapes: Sequence[tuple[int, ...]]) -> None:
        for axis, sizes in enumerate(zip(*shapes, strict=True)):
            if len(set(sizes)) > 1:
                self._axes.setdefault(sizes, (tensor, axis))

    def label(self, shapes: Sequence[tuple[int, ...]]) -> tuple[Any, ...]:
        """The dimensions of a tensor that has `shapes` in the probes."""

        def label_axis(sizes: tuple[int, ...]) -> Any:
            if sizes in self._axes:
                tensor, axis = self._axes[sizes]
                return tensor.shape[axis]
            return sizes[0] if len(set(sizes)) == 1 else None

        return tuple(map(label_axis, zip(*shapes, strict=True)))

    def fit(self, numbers: Sequence[Any]) -> Any:
        """The number, or a tensor of it: (a · a product of free sizes + b) to a simple power."""
        if len(set(map(repr, numbers))) == 1:
            return numbers[0]
        is_whole = isinstance(numbers[0], int)
        for count in range(1, _MAX_FACTORS + 1):
            for factors in combinations_with_replacement(self._axes, count):
                for exponent in (1,) if is_whole else (1, -1, 0.5, -0.5):
                    line = _fit_line(np.prod(factors, 0), numbers, exponent)
                    if line is None:
                        continue
                    product = functools.reduce(operator.mul, map(self._measure, factors))
                    if not is_whole:
                        return (product.astype(float) * line[0] + line[1]) ** exponent
                    if np.allclose(line, np.rint(line)):
                        slope, intercept = map(round, line)
                        return (
                            product if (slope, intercept) == (1, 0) else product * slope + intercept
                        )
        raise make_size_error(f"a size or number ({', '.join(map(str, numbers))} in trials)")

    def _measure(self, sizes: tuple[int, ...]) -> Tensor:
        tensor, axis = self._axes[sizes]
        size = self._graph.sizes(tensor)[axis]
        return self._graph.tensor(size)


def _fit_line(x: Any, numbers: Sequence[Any], exponent: float) -> tuple[float, float] | None:
    with np.errstate(all="ignore"):
        y = np.array(numbers, float) ** (1 / exponent)
        low, high = x.argmin(), x.argmax()
        slope = (y[high] - y[low]) / (x[high] - x[low])
        intercept = y[low] - slope * x[low]
        fits = np.allclose((slope * x + intercept) ** exponent, numbers, 1e-6, 0)
    return (float(slope), float(intercept)) if fits else None
