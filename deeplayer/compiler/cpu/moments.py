"""Means and variances in one pass over memory.

Each task takes two passes over its own chunk, which can stay in the cache from the stage that makes
it, and the chunks are merged as in Chan, Golub and LeVeque (1979).
"""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from deeplayer.compiler.buffers.graph import graph
from deeplayer.compiler.buffers.maps import evaluate
from deeplayer.compiler.buffers.symbol import Symbol
from deeplayer.compiler.cpu.reduction import Chunks, reduce
from deeplayer.compiler.ir.expressions import unchanged
from deeplayer.compiler.ir.primitives.statistics import from_sums


def lower_moments(x: Symbol, axes: tuple[int, ...]) -> list[Symbol]:
    real, chunks = x.dtype, Chunks.choose([x], x.shape, axes, x.dtype)
    shape = chunks.written.shape
    sizes = np.empty([size if axis in axes else 1 for axis, size in enumerate(shape)], real)
    indices = chunks.written.starts * [axis in axes for axis in range(x.ndim)]
    sizes[*indices.T] = chunks.boxes.extents[:, list(axes)].prod(axis=1)
    counts, inverses = (graph().capture(each).broadcast_to(shape) for each in (sizes, 1 / sizes))
    total_count = graph().capture(np.array(math.prod(x.shape[axis] for axis in axes), real))

    [sums] = chunks.reduce(np.add, unchanged, [x], 1)
    local = chunks.reduce(np.add, _compute_deviations, [x], 2, [sums, inverses])
    [guess] = reduce(np.add, np.divide, [sums, total_count], shape, axes, real, 1)
    merged = reduce(
        np.add, _shift_sums, [*local, sums, inverses, counts, guess], shape, axes, real, 2
    )
    return evaluate(from_sums, [*merged, guess, total_count], guess.shape, real, [real] * 2)


def _compute_deviations(x: Any, total: Any, inverse: Any) -> tuple[Any, Any]:
    deviation = x - total * inverse
    return deviation, deviation * deviation


def _shift_sums(
    deviations: Any, squares: Any, total: Any, inverse: Any, count: Any, guess: Any
) -> tuple[Any, Any]:
    """A chunk's sums about its own mean, as sums about `guess`."""
    shift = total * inverse - guess
    return deviations + count * shift, squares + shift * (2 * deviations + count * shift)
