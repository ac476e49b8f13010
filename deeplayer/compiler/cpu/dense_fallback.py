"""Packed tiles for a product that was planned to skip zeros, for when its data has none.

Each task samples the operand and runs one of the two. Both add the same terms in the same order.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np

from deeplayer.compiler.buffers.nodes import Access
from deeplayer.compiler.buffers.symbol import Symbol
from deeplayer.compiler.cpu.llvm.target import lanes_of
from deeplayer.compiler.cpu.llvm.value import INT64
from deeplayer.compiler.cpu.packing import MOST_PACKED_BYTES, add_packing
from deeplayer.compiler.cpu.partition import TaskPartition, ceiling
from deeplayer.compiler.cpu.product_stages import create_outer_call, locate_operand
from deeplayer.compiler.cpu.routine import Call, Routine, numbered
from deeplayer.compiler.cpu.stage import Stage
from deeplayer.compiler.cpu.tiles import outer_tile

_SAMPLE_COUNT, _FEWEST_NONZEROS = 32, 30
_SAMPLE_STRIDES = 7919, 104729  # Primes, so that the samples fall in different rows and columns.


def add_dense_fallback(
    stage: Stage, sampled: Symbol, a: Symbol, b: Symbol, start: Symbol | None, c: Symbol
) -> None:
    """`stage` computes the row-major `c = start + a @ b` by skipping the zeros of `sampled`."""
    if 1 not in a.steps or 1 not in b.steps or (start is not None and start.steps[1] != 1):
        return
    boxes, k = stage.boxes, len(b)
    assert boxes is not None
    row_count, column_count = boxes.extents.max(axis=0).tolist()
    part_count = ceiling(k * column_count * c.dtype.itemsize, MOST_PACKED_BYTES)
    tile = outer_tile(row_count, ceiling(column_count, part_count), k, c.dtype)
    width, packs_a = tile.columns * lanes_of(c.dtype), a.steps[1] != 1
    length = ceiling(column_count, part_count * width) * width
    calls, scratch = [_add_condition(stage.calls[0], sampled, False)], dict[str, Access]()
    for first in range(0, column_count, length):
        extents = np.clip(boxes.extents - [0, first], 0, [row_count, length])
        parts = TaskPartition(boxes.shape, boxes.starts + np.array([0, first]), extents)
        right = locate_operand(parts, b, (False, True))
        call = create_outer_call(tile, parts, a, right, b.steps[0], start, c, not packs_a)
        call = add_packing(call, width, b.steps[1], packs_a)
        scratch = scratch or {n: x for n, x in call.pointers.items() if n in ("panels", "bands")}
        calls.append(_add_condition(replace(call, pointers=call.pointers | scratch), sampled, True))
    stage.calls = calls


def _add_condition(call: Call, sampled: Symbol, is_dense: bool) -> Call:
    integers = numbered("sampled_size", sampled.shape) | numbered("sampled_step", sampled.steps)
    return replace(
        call,
        write=_run_if_density_matches,
        settings=(is_dense, call.write, *call.settings),
        pointers=call.pointers | {"sampled": Access(sampled)},
        integers=call.integers | integers,
    )


def _run_if_density_matches(
    code: Routine, is_dense: bool, write: Callable[..., None], *settings: Any
) -> None:
    nonzero_count, sizes = code.variable(0), code.series("sampled_size", 2)
    for sample in code.loop(_SAMPLE_COUNT):
        index = [sample * stride % n for stride, n in zip(_SAMPLE_STRIDES, sizes, strict=True)]
        value = code.pointers["sampled"][code.dot(index, code.series("sampled_step", 2))]
        nonzero_count.value += (value != 0).astype(INT64)
    with code.when((nonzero_count.value >= _FEWEST_NONZEROS) == is_dense):
        write(code, *settings)
