"""Teams of threads that share the terms of one result.

They combine their totals in a fixed order, with no atomic operations, so every run gives the same
bits.
"""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from typing import Any

import numpy as np

from deeplayer.compiler.cuda.source import THREADS, WARP, Variable
from deeplayer.compiler.cuda.work import ThreadIndex

FEWEST_TERMS = 4  # For a thread of a team.
# About the threads that a large card runs at once: an H100 has room for 132 × 2,048.
DEVICE_THREADS = 1 << 18
_BATCH_SIZE = 4  # So many totals pass through shared memory at once, which takes 8 KiB at most.


def choose_team(term_count: int, result_count: int, neighbour_count: int) -> int:
    """The size of the team for each result. `neighbour_count` results read adjacent addresses."""
    # Where there is much to read, a warp reads adjacent addresses. Otherwise latency matters more.
    is_large = term_count * result_count >= DEVICE_THREADS
    largest = THREADS // min(WARP, floor_power_of_two(neighbour_count)) if is_large else THREADS
    filling = max(DEVICE_THREADS // max(result_count, 1), WARP if neighbour_count == 1 else 1)
    return floor_power_of_two(min(largest, filling, term_count // FEWEST_TERMS))


def floor_power_of_two(number: int) -> int:
    """The largest that is no more than `number`, or 1."""
    return 1 << max(number.bit_length() - 1, 0)


def combine_team(
    place: ThreadIndex, combine: np.ufunc, totals: Sequence[Variable], packed: bool
) -> list[Any]:
    """The whole team's totals, in its first thread: by shuffles within a warp, and through shared
    memory between warps."""
    code, values = place.code, [total.value for total in totals]
    distance = 1 if packed else THREADS // place.team
    end = distance * place.team
    values = [combine_lanes(combine, value, distance, min(end, WARP)) for value in values]
    distance = max(distance, WARP)
    if distance >= end:
        return values
    for batch in itertools.batched(zip(totals, values, strict=True), _BATCH_SIZE):
        with code.reserve_shared(THREADS * code.real.itemsize * len(batch)) as offset:
            shared = f"({code.declare_shared(code.real, offset)} + {code.thread.name})"
            for index, (total, value) in enumerate(batch):
                code.do(f"{shared}[{index * THREADS}] = {value.name};")
                total.value = value
            code.barrier()
            with code.when(place.lane == 0):
                for other in code.loop(end, distance, distance):
                    for index, (total, _) in enumerate(batch):
                        term = f"{shared}[{index * THREADS} + {other.name}]"
                        total.value = combine(total.value, other.derive(term, code.real))
            code.barrier()  # The next work reuses this memory.
    return [total.value for total in totals]


def combine_lanes(combine: np.ufunc, value: Any, distance: int, end: int) -> Any:
    """Combine the threads that are `distance` apart in each run of `end`. A whole warp calls it."""
    while distance < end:
        value = combine(value, value.derive(f"__shfl_xor_sync(~0u, {value.name}, {distance})"))
        distance *= 2
    return value
