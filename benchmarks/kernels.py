"""Time every kernel and layer, forward and backward, at three sizes, beside PyTorch.

A ratio is PyTorch's time over ours. The sides get the same float32 arrays, allocate their results,
and take turns in separate processes. The exit status is 1 when their results differ.
"""

import argparse
import importlib
import itertools
import multiprocessing
import os
import re
import statistics
import sys
from concurrent.futures import Executor, ProcessPoolExecutor
from typing import Any

import numpy as np

from benchmarks.measure import verdict
from benchmarks.report import positive

SIZES = "small", "large", "odd"
SIDES = "ours", "theirs"
LEAST, MEAN = 0.9, 2.0
_NAMES_IN_A_TURN = 8
# Or else glibc gives PyTorch's large results back to the system, and each call pays for new pages.
_KEEP_MEMORY = {"MALLOC_MMAP_THRESHOLD_": str(32 << 20), "MALLOC_TRIM_THRESHOLD_": str(1 << 30)}


def _call(function: str, *arguments: Any) -> Any:
    return getattr(importlib.import_module("benchmarks.operators.timing"), function)(*arguments)


def agree(ours: Any, theirs: Any) -> bool:
    return ours is None or (
        ours.shape[-1] == theirs.shape[-1]
        and np.abs(ours - theirs).max() <= 1e-3 * np.abs(theirs).max()
    )


def race(workers: list[Executor], names: list[str], options: argparse.Namespace) -> Any:
    """Our time, PyTorch's, and whether the results differ, for each name and size."""
    results: list[Any] = []
    for start in range(0, len(names), _NAMES_IN_A_TURN):
        rows = list(itertools.product(names[start : start + _NAMES_IN_A_TURN], range(len(SIZES))))
        jobs = [
            worker.submit(_call, "prepare", side, rows, options.channels_last)
            for worker, side in zip(workers, SIDES, strict=True)
        ]
        different = [not same for same in map(agree, *(job.result() for job in jobs))]
        times = [worker.submit(_call, "measure", options.seconds).result() for worker in workers]
        results += zip(*times, different, strict=True)
    return np.reshape(results, (len(names), len(SIZES), 3))


def table(names: list[str], times: Any) -> str:
    lines = [f"{'µs: ours, PyTorch; ratio':32}" + "".join(f"{size:>26}" for size in SIZES)]
    for name, sizes in zip(names, times * 1e6, strict=True):
        cells = (f"{us:9.1f}{peer:9.1f}{peer / us:7.2f}×" for us, peer in sizes)
        lines.append(f"{name:32}" + "".join(cells))
    return "\n".join(lines)


def summary(ratios: dict[str, float], different: list[str]) -> str:
    slow = [f"  {row}: {ratio:.2f}×" for row, ratio in ratios.items() if ratio < LEAST]
    mean = statistics.geometric_mean(ratios.values())
    lines = [f"{len(slow)} of {len(ratios)} rows under {LEAST}×; none: {verdict(not slow)}", *slow]
    lines.append(f"Geometric mean {mean:.2f}×; at least {MEAN:g}×: {verdict(mean >= MEAN)}")
    return "\n".join(lines + [f"DIFFERENT RESULTS: {row}" for row in different])


def main(arguments: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser("python -m benchmarks.kernels", description=__doc__)
    add = parser.add_argument
    add("pattern", nargs="?", default="", help="a regular expression that picks rows by name")
    add("--seconds", type=float, default=0.008, help="to time a side of a row, in each round")
    add("--rounds", type=positive, default=2, help="passes over all rows; the best counts")
    add("--channels-last", action="store_true", help="give both sides their images in that layout")
    options = parser.parse_args(arguments)
    try:
        pattern = re.compile(options.pattern)
    except re.error as error:
        parser.error(f"the pattern is not a regular expression: {error}")

    os.environ.update(_KEEP_MEMORY)
    spawn = multiprocessing.get_context("spawn")
    with ProcessPoolExecutor(1, spawn) as ours, ProcessPoolExecutor(1, spawn) as theirs:
        known = [worker.submit(_call, "names") for worker in (ours, theirs)]
        names = list(filter(pattern.search, known[0].result()))
        if not names:
            parser.error(f"no kernel or layer matches {options.pattern!r}")
        # Whole rounds lie far apart, so one disturbance cannot spoil every timing of a row.
        rounds = np.array([race([ours, theirs], names, options) for _ in range(options.rounds)])
    times = rounds[..., :2].min(axis=0)
    labels = [f"{name}, {size}" for name in names for size in SIZES]
    ratios = dict(zip(labels, (times[..., 1] / times[..., 0]).ravel().tolist(), strict=True))
    different = list(itertools.compress(labels, rounds[..., 2].any(axis=0).ravel()))
    print(table(names, times), summary(ratios, different), sep="\n\n")
    return int(bool(different))


if __name__ == "__main__":
    sys.exit(main())
