"""Sizes that are known only at run time, and where a padded axis keeps its valid elements."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

# A value for each variable: the batch size, the length, or both.
type Sizes = tuple[int, ...]


class PaddingError(Exception):
    """No padded plan is known to give the function's results, so each shape needs its own."""


class Extent(NamedTuple):
    """`size` elements. The first `offset + scale * prod(variables)` of them are valid."""

    size: int
    offset: int
    scale: int = 0
    variables: tuple[int, ...] = ()

    def count_valid(self, sizes: Sizes) -> int:
        return self.offset + self.scale * math.prod([sizes[i] for i in self.variables])

    def multiply(self, factor: int) -> Extent:
        return Extent(self.size * factor, self.offset * factor, self.scale * factor, self.variables)

    def divide(self, factor: int) -> Extent:
        return Extent(*(number // factor for number in self[:3]), self.variables)  # type: ignore[call-arg, arg-type]

    def find_static_factor(self) -> int:
        return math.gcd(self.size, self.offset, self.scale)


# An axis is a row-major grid of extents. It has several after a reshape merges padded axes.
type Axis = tuple[Extent, ...]
type Layout = tuple[Axis, ...]


def make_static_layout(shape: Iterable[int]) -> Layout:
    return tuple([(Extent(size, size),) for size in shape])


def is_padded(*axes: Axis) -> bool:
    return any(extent.scale for axis in axes for extent in axis)


def get_shape(layout: Layout) -> Sizes:
    return tuple([math.prod([extent.size for extent in axis]) for axis in layout])


def compute_valid_shape(layout: Layout, sizes: Sizes) -> Sizes:
    return tuple([math.prod([x.count_valid(sizes) for x in axis]) for axis in layout])


def merge_axes(axes: Iterable[Axis]) -> Axis:
    """One axis for several, in the canonical form: only its first extent may be static."""
    merged = [Extent(1, 1)]
    for extent in itertools.chain(*axes):
        if extent.scale:
            merged.append(extent)
        else:
            merged[-1] = merged[-1].multiply(extent.size)
    return tuple(merged[1:] if len(merged) > 1 and merged[0].size == 1 else merged)


def split_axis(axis: Axis, shape: Sizes) -> Layout | None:
    """The layout of `axis` reshaped to `shape`, or None if that would cut a padded extent."""
    remaining, layout = list(axis), list[Axis]()
    for size in reversed(shape):
        extents: list[Axis] = []
        while size > 1:
            last = remaining.pop()
            if size % last.size == 0:
                part = last
            elif last.find_static_factor() % size == 0:
                part = Extent(size, size)
                remaining.append(last.divide(size))
            else:
                return None
            extents.insert(0, (part,))
            size //= part.size
        layout.insert(0, merge_axes(extents))
    return tuple(layout)


def iterate_monomials(samples: Sequence[Sizes]) -> Iterator[tuple[tuple[int, ...], list[int]]]:
    """Each set of variables that differ between `samples`, with its product in each sample."""
    varying = [i for i, sizes in enumerate(zip(*samples, strict=True)) if len(set(sizes)) > 1]
    for count in range(len(varying)):
        for variables in itertools.combinations(varying, count + 1):
            yield variables, [math.prod([sizes[i] for i in variables]) for sizes in samples]


def fit_extent(counts: Sequence[int], samples: Sequence[Sizes]) -> Extent:
    """The extent with `counts[i]` valid elements at `samples[i]`. The largest sample is the first,
    and the smallest is the second."""
    if len(set(counts)) == 1:
        return Extent(counts[0], counts[0])
    for variables, products in iterate_monomials(samples):
        scale = (counts[0] - counts[1]) // (products[0] - products[1])
        extent = Extent(counts[0], counts[0] - scale * products[0], scale, variables)
        if scale > 0 and list(map(extent.count_valid, samples)) == list(counts):
            return extent
    raise PaddingError(f"the numbers {counts} are not linear in the sizes {samples}")
