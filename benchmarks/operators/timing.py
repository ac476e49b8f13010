"""What each side's process is asked to do."""

import itertools
import time
from typing import Any

import numpy as np

import deeplayer as dl
from benchmarks.measure import settle
from benchmarks.operators import image_cases, kernel_cases, layer_cases, sequence_cases
from benchmarks.operators.case import Action, Data, sample

CASES = {
    case.name: case
    for module in (kernel_cases, image_cases, layer_cases, sequence_cases)
    for case in module.cases()
}

_actions: list[list[Action]] = []


def names() -> list[str]:
    return list(CASES)


def prepare(side: str, rows: list[tuple[str, int]], channels_last: bool) -> list[Any]:
    """Set up each row, and run it once in each way. Returns samples of what is not random."""
    _actions.clear()
    samples = []
    with dl.training():
        for name, size in rows:
            case = CASES[name]
            ways = [case.ours] if side == "ours" else case.theirs
            _actions.append([way(Data(size, channels_last)) for way in ways])
            results = np.array([sample(action()) for action in _actions[-1]])
            samples.append(None if case.random else results)
    settle()
    return samples


def measure(seconds: float) -> list[float]:
    """The time of a call for each prepared row."""
    with dl.training():
        times = [min(_fastest(action, seconds) for action in ways) for ways in _actions]
    settle()
    return times


def _fastest(action: Action, seconds: float) -> float:
    """The best of several batches of calls. The first batch is one call, and sizes the others."""
    best, calls, end = float("inf"), 1, time.perf_counter() + seconds
    for batch in itertools.count():
        start = time.perf_counter()
        for _ in range(calls):
            action()
        now = time.perf_counter()
        best = min(best, (now - start) / calls)
        if batch and now > end:
            break
        calls = max(1, int(seconds / 8 / best))
    return best
