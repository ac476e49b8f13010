"""Steps over examples: a native loop where the step can be replayed, else a Python one."""

from __future__ import annotations

import time
from contextlib import nullcontext
from typing import Any

import numpy as np

from deeplayer import kernels
from deeplayer.backend.arrays import Array
from deeplayer.backend.devices import on_gpu
from deeplayer.compiler.ir.recording import RECORDING
from deeplayer.compiler.padding.history import PlanningPolicy
from deeplayer.compiler.replay import Replay
from deeplayer.losses.report import as_report
from deeplayer.optimizers.divergence import defer_update_checks
from deeplayer.optimizers.rule import Rule
from deeplayer.replay.step import Step
from deeplayer.training.data.examples import count_examples, list_arrays, take_batch, take_examples
from deeplayer.training.data.gpu_transfer import defer_synchronization
from deeplayer.training.data.position import Position

# Python gets control back about this often, to show progress and to handle Ctrl-C.
_SECONDS_PER_CALL = 0.05
# A GPU idles while the host waits for it, so there an epoch is broken only if it is this long.
_SECONDS_PER_GPU_CALL = 2.0
# So many steps from Python lose about the time that planning a native loop takes.
_STEPS_BEFORE_PLANNING = 1000


class LocalRunner:
    """The `Runner` for one process."""

    _guarded_names = ("step",)

    def __init__(self, step: Step) -> None:
        self.step = step
        self._next = np.zeros((), np.int64)
        self._sums: dict[str | None, list[Array]] = {None: _make_sums()}
        """The total and the mass of the loss, and by name those of its terms."""
        self._replay = Replay(self._next_batch)
        self._policy = PlanningPolicy(_STEPS_BEFORE_PLANNING)
        self._repeats = 1
        self._last_plan: object = None

    def advance(
        self, data: Any, order: Array, start: int, size: int, most: int, at: Position
    ) -> None:
        if not self._should_replay(data, order):
            at.add_step(size, self.step.run(*take_examples(data, order[start : start + size])))
            return
        optimizer = self.step.optimizer
        assert isinstance(optimizer, Rule)
        plan, values = self._replay.plan(data, order, size, optimizer.phase)
        # A new plan's first run is one step: its time is unknown, and a step may itself change a
        # value that the guard compares.
        is_timed, self._last_plan = plan is self._last_plan, plan
        steps = optimizer.prepare(min(most, self._repeats) if is_timed else 1)
        repeats, rest = divmod(min(steps * size, len(order) - start), size)
        last = self._replay.plan(data, order, rest, optimizer.phase) if rest else None
        for name, (total, mass) in self._sums.items():
            before = (at.total, at.mass) if name is None else at.terms.get(name, (0, 0))
            total[...], mass[...] = before
        self._next[...], started = start, time.perf_counter()
        try:
            with nullcontext() if plan.runs_python else defer_synchronization(order):
                plan.run(values, repeats)
                if last is not None:
                    last[0].run(last[1])
        finally:
            done = int(self._next) - start
            at.steps, at.examples = at.steps - (-done // size), at.examples + done
            sums = {name: list(map(float, pair)) for name, pair in self._sums.items()}
            at.total, at.mass = sums.pop(None)
            at.terms = {str(name): pair for name, pair in sums.items()}
        seconds = _SECONDS_PER_GPU_CALL if on_gpu(order) else _SECONDS_PER_CALL
        self._repeats = 1 + int(seconds * steps / (time.perf_counter() - started))

    def _should_replay(self, data: Any, order: Array) -> bool:
        """A loop's plan serves one size of data set. A single step's plans serve them all."""
        if RECORDING.get() is not None or not self.step.replayable:
            return False
        return self._policy.should_plan((len(order), *[x.shape for x in list_arrays(data)]))

    def take(self, batch: Any, at: Position) -> bool:
        if batch is not None:
            size = count_examples(batch=batch)
            at.add_step(size, self.step.run(*take_examples(batch, np.arange(size))))
        return batch is not None

    def _next_batch(self, data: tuple[Any, ...], order: Array, size: int, _phase: bool) -> None:
        with defer_update_checks():
            report = as_report(self.step.run(*take_batch(data, order, self._next, size)), size)
        for name, pair in [(None, report[:2]), *report.terms.items()]:
            kernels.update(_add_weighted, self._sums.setdefault(name, _make_sums()), *pair)
        kernels.update(np.add, [self._next], size)


def _make_sums() -> list[Array]:
    return [np.zeros(()), np.zeros(())]


def _add_weighted(total: Any, total_mass: Any, loss: Any, mass: Any) -> tuple[Any, Any]:
    return total + loss * mass, total_mass + mass
