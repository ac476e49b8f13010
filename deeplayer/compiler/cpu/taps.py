"""`Taps`: which sources and weights each result of a convolution sums, along one axis."""

from __future__ import annotations

import itertools
import math
from dataclasses import dataclass, replace

import numpy as np

from deeplayer.backend.arrays import Array
from deeplayer.compiler.cpu.partition import ceiling, pieces
from deeplayer.compiler.ir.window import Axis


@dataclass(frozen=True)
class Taps:
    """Along one axis, result p sums `count[p]` taps from `first[p]`, reading from `source[p]` on.

    Results `period` apart use the same taps, but for the borders, and read `advance` apart.
    """

    first: Array
    count: Array
    source: Array
    tap_step: int
    source_step: int
    period: int
    advance: int

    @staticmethod
    def forward(axis: Axis, results: int) -> Taps:
        p = np.arange(results)
        sources = p * axis.stride - axis.before
        return Taps(0 * p, 0 * p + axis.kernel, sources, 1, axis.dilation, 1, axis.stride)

    @staticmethod
    def backward(axis: Axis, results: int) -> Taps:
        shared = math.gcd(axis.stride, axis.dilation)
        reached = np.arange(results)[:, None] + axis.before - np.arange(axis.kernel) * axis.dilation
        hits = reached % axis.stride == 0
        first = hits.argmax(axis=1)
        sources = reached[np.arange(results), first] // axis.stride
        steps = axis.stride // shared, -(axis.dilation // shared)
        return Taps(first, hits.sum(axis=1), sources, *steps, axis.stride, 1)

    def _reads(self) -> tuple[Array, Array]:
        """The source of each tap of each result, and whether the result has that tap."""
        taps = np.arange(max(1, self.count.max()))
        return self.source[:, None] + taps * self.source_step, taps < self.count[:, None]

    def clipped(self, size: int) -> Taps:
        """Without the taps that fall outside a source of `size`."""
        sources, used = self._reads()
        inside = used & (sources >= 0) & (sources < size)
        skipped, count = inside.argmax(axis=1), inside.sum(axis=1)
        source = np.where(count, self.source + skipped * self.source_step, 0)
        return replace(self, first=self.first + skipped * self.tap_step, count=count, source=source)

    def slice(self, start: int, stop: int) -> Taps:
        first, count, source = (x[start:stop] for x in (self.first, self.count, self.source))
        return replace(self, first=first, count=count, source=source)

    def find_sources(self, starts: Array, size: int) -> tuple[Array, Array]:
        """The start and the extent of what each piece of the results reads of a source of `size`.
        The pieces tile the axis, and may repeat. One that reads nothing gets the last element."""
        sources, used = self.clipped(size)._reads()
        edges, index = np.unique(starts, return_inverse=True)
        low = np.minimum.reduceat(sources.min(axis=1, initial=size - 1, where=used), edges)
        high = np.maximum.reduceat(sources.max(axis=1, initial=0, where=used), edges)
        return low[index], np.maximum(high - low + 1, 1)[index]

    def overhang(self, size: int) -> tuple[int, int]:
        """How far the taps reach before and after a source of `size`."""
        sources, used = self._reads()
        first, last = sources[used].min(initial=0), sources[used].max(initial=size - 1)
        return -int(first), int(last) - size + 1

    def runs(self, longest: int, unit: int) -> tuple[Array, Array]:
        """Starts and lengths of runs of results, `period` apart, that use the same taps."""
        starts, lengths = [], []
        for phase in range(min(self.period, len(self.count))):
            kinds = np.stack([self.first, self.count])[:, phase :: self.period]
            edges = [0, *(np.flatnonzero(np.diff(kinds).any(axis=0)) + 1), kinds.shape[1]]
            for low, high in itertools.pairwise(edges):
                offsets, sizes = pieces(high - low, ceiling(high - low, longest), unit)
                starts.append(phase + (low + offsets) * self.period)
                lengths.append(sizes)
        return np.concatenate(starts), np.concatenate(lengths)
