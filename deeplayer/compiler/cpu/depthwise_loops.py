"""The loops of a depthwise convolution and of its weight gradient, over one task's block."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from deeplayer.compiler.cpu.llvm.pointer import Pointer
from deeplayer.compiler.cpu.llvm.value import Value
from deeplayer.compiler.cpu.prefetching import Prefetcher
from deeplayer.compiler.cpu.routine import Routine

ACCUMULATOR_COUNT = 8  # Two multiply-adds start in a cycle, and each takes four.


class Run(NamedTuple):
    """Along one axis, `length` pixels of a block that use the same taps. The last three fields are
    offsets: of the first pixel, and of its first tap's source and weight."""

    length: Any
    tap_count: Any
    block: Any
    source: Any
    weight: Any


class _Strip(NamedTuple):
    """A run of a row, for `lanes` channels from `channel` on. `taps()` loops over its taps, and
    gives the first pixel's source and the weight."""

    length: Value
    lanes: int
    mask: Value | None
    channel: Value
    block: Pointer
    taps: Callable[[], Iterator[list[Pointer]]]


def _iterate_runs(code: Routine, axis: int) -> Iterator[Run]:
    for index in code.loop(code.integers[f"run_count{axis}"]):
        entry = code.pointers[f"runs{axis}"] + index * len(Run._fields)
        yield Run(*(entry[field] for field in range(len(Run._fields))))


def _iterate_strips(code: Routine, vector_count: int, has_tail: bool) -> Iterator[_Strip]:
    pointers, channel_count = code.pointers, code.integers["channel_count"]

    def iterate_channels() -> Iterator[tuple[int, Value | None, Value]]:
        whole = channel_count & -code.lanes
        for channel in code.loop(whole, step=vector_count * code.lanes):
            yield vector_count * code.lanes, None, channel
        if has_tail:
            yield code.lanes, code.first(channel_count - whole, code.lanes), whole

    def iterate_taps(counts: list[Value], **firsts: Pointer) -> Iterator[list[Pointer]]:
        for tap in code.nest(counts):
            yield [
                x + code.dot(tap, code.series(f"{name}_tap_step", 2)) for name, x in firsts.items()
            ]

    for image in code.loop(code.integers["image_count"]):
        for down in _iterate_runs(code, 0):
            for row in code.loop(down.length):
                block, source = (
                    pointers[name] + code.dot([image, row], code.series(f"{name}_step", 2))
                    for name in ("block", "source")
                )
                for across in _iterate_runs(code, 1):
                    for lanes, mask, channel in iterate_channels():
                        taps = functools.partial(
                            iterate_taps,
                            [down.tap_count, across.tap_count],
                            source=source + down.source + across.source + channel,
                            weight=pointers["weights"] + down.weight + across.weight + channel,
                        )
                        first = block + down.block + across.block + channel
                        yield _Strip(across.length, lanes, mask, channel, first, taps)


def _iterate_pixels(code: Routine, length: Value, count: int) -> Iterator[list[Value]]:
    """`count` pixels at a time, then the rest singly."""
    whole = length // count * count
    for first in code.loop(whole, step=count):
        yield [first + index for index in range(count)]
    for pixel in code.loop(length, whole):
        yield [pixel]


def correlate_block(code: Routine, vector_count: int, has_tail: bool) -> None:
    """block = bias + Σ source · weights, over the taps."""
    block_step, source_step = code.integers["block_step2"], code.integers["source_step2"]
    prefetcher, bias = Prefetcher(code), code.pointers.get("bias")
    for length, lanes, mask, channel, block, taps in _iterate_strips(code, vector_count, has_tail):
        for pixels in _iterate_pixels(code, length, ACCUMULATOR_COUNT // vector_count):
            prefetcher.start_tile()
            start = 0 if bias is None else (bias + channel).load(lanes, mask)
            totals = [code.variable(start, code.real, lanes) for _ in pixels]
            for source, weight in taps():
                prefetcher.step()
                factor = weight.load(lanes, mask)
                for total, pixel in zip(totals, pixels, strict=True):
                    total.value += (source + pixel * source_step).load(lanes, mask) * factor
            for total, pixel in zip(totals, pixels, strict=True):
                (block + pixel * block_step).store(total.value, mask)


def accumulate_taps(code: Routine, vector_count: int, has_tail: bool) -> None:
    """weights = Σ source · block, over the pixels."""
    block_step, source_step = code.integers["block_step2"], code.integers["source_step2"]
    prefetcher, count = Prefetcher(code), ACCUMULATOR_COUNT // vector_count
    for index, tail in code.vectors(code.integers["weight_count"], code.lanes):
        (code.pointers["weights"] + index).store(code.value(0, code.real, code.lanes), tail)
    for length, lanes, mask, _, block, taps in _iterate_strips(code, vector_count, has_tail):
        for source, weight in taps():
            prefetcher.start_tile()
            totals = [code.variable(0, code.real, lanes) for _ in range(count)]
            for pixels in _iterate_pixels(code, length, count):
                prefetcher.step()
                for total, pixel in zip(totals, pixels, strict=False):
                    x = (block + pixel * block_step).load(lanes, mask)
                    total.value += (source + pixel * source_step).load(lanes, mask) * x
            weight.store(sum((total.value for total in totals), weight.load(lanes, mask)), mask)
