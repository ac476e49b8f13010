"""Choosing a program's thread limit by timing it as it runs.

Whether another thread helps depends on what no plan can know: which cores share a cache, and what
else the machine is running. The limit changes no result, since tasks are the same under any limit.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from time import perf_counter
from typing import Any

from deeplayer.backend.arrays import Array

_WINDOW_SECONDS = 0.008  # A few of the operating system's time slices.
_TRIAL_BUDGET = 0.005  # The fraction of the time that trials of worse limits may lose.
_WINDOWS_BETWEEN_TRIALS = range(8, 201)
_SWITCH_RATIO = 0.98
_RECENT_COUNT = 4
# A longer run is nearly always faster on more threads, so its first trial is not urgent.
_SHORT_RUN_SECONDS = 0.003


class ThreadTuner:
    """Runs are timed in windows. Now and then one window tries half or twice the threads."""

    def __init__(self, enter: Callable[[tuple[Any, ...], Array, int, int], int], most: int) -> None:
        self._enter, self._most = enter, most
        self.limit = self._best = most
        self._window_runs = self._remaining_runs = 1
        self._window_seconds = 0.0
        self._recent: list[float] = []  # Seconds a run, in the last windows at the best limit.
        self._windows_to_trial = _RECENT_COUNT + 1.0  # The first run finds the caches cold.
        self._has_tried, self._tries_fewer = False, True

    def run(self, arrays: tuple[Any, ...], arena: Array, repeats: int, _: int) -> int:
        while repeats > 0:
            # Python threads may race here, which can only spoil a measurement.
            count = 1 if repeats == 1 else max(1, min(repeats, self._remaining_runs))
            started = perf_counter()
            if status := self._enter(arrays, arena, count, self.limit):
                return status
            self._window_seconds += perf_counter() - started
            self._remaining_runs -= count
            repeats -= count
            if self._remaining_runs <= 0:
                self.end_window(max(self._window_seconds / self._window_runs, 1e-7))
        return 0

    def end_window(self, seconds_per_run: float) -> None:
        if self.limit != self._best:
            self._end_trial(seconds_per_run)
        else:
            self._recent = [*self._recent[1 - _RECENT_COUNT :], seconds_per_run]
            is_urgent = not self._has_tried and seconds_per_run < _SHORT_RUN_SECONDS
            self._windows_to_trial -= 1 if self._has_tried or is_urgent else 1 / 32
            if self._windows_to_trial <= 0:
                fewer = self._best == self._most or (self._tries_fewer and self._best > 1)
                self.limit = (self._best + 1) // 2 if fewer else min(2 * self._best, self._most)
        self._window_runs = self._remaining_runs = math.ceil(_WINDOW_SECONDS / min(self._recent))
        self._window_seconds = 0.0

    def _end_trial(self, seconds_per_run: float) -> None:
        ratio, was_fewer = (
            seconds_per_run / (sum(self._recent) / len(self._recent)),
            self.limit < self._best,
        )
        # A tie goes to more threads: their trial includes waking them and warming their caches.
        if ratio < (_SWITCH_RATIO if was_fewer else 1):
            self._best, self._recent = self.limit, [seconds_per_run]
            self._tries_fewer, wait = was_fewer, 0.0
        else:
            self.limit, self._tries_fewer, wait = (
                self._best,
                not was_fewer,
                (ratio - 1) / _TRIAL_BUDGET,
            )
        bounds = _WINDOWS_BETWEEN_TRIALS
        self._has_tried, self._windows_to_trial = True, min(max(wait, bounds[0]), bounds[-1])
