"""Where a training step's time goes."""

from __future__ import annotations

import copy
import time
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, NamedTuple

from deeplayer.backend.random import preserve_stream
from deeplayer.compiler.ir.recording import LABEL, is_tracing
from deeplayer.losses.factories import LossFactory
from deeplayer.replay.phases import find_chain
from deeplayer.replay.step import TrainingStep, is_plain_rule
from deeplayer_protocols import Chain, Layer, Optimizer, Wrapper, is_replayable, ties
from deeplayer_protocols.errors import brief


class Row(NamedTuple):
    """A part of the step. Parts that are fused share a row."""

    name: str
    seconds: float
    in_python: bool


@dataclass(frozen=True)
class Profile:
    """The seconds of one step, and of each part of it. Print it for a table."""

    rows: list[Row]
    seconds: float

    def __str__(self) -> str:
        rest = Row(
            "between the parts", max(self.seconds - sum(r.seconds for r in self.rows), 0), True
        )
        lines = [f"{'us':>10}  share  runs    part"]
        for name, seconds, in_python in [*self.rows, rest]:
            where = "Python" if in_python else "native"
            lines.append(f"{seconds * 1e6:10.1f}  {seconds / self.seconds:5.0%}  {where}  {name}")
        return "\n".join([*lines, f"{self.seconds * 1e6:10.1f}  in all"])

    __repr__ = __str__


def profile(
    model: Layer, x: Any, y: Any, *, loss: LossFactory, optimizer: Optimizer, seconds: float = 0.5
) -> Profile:
    """Time each stage of a training step on the batch `x, y`, for about `seconds`.

    It works on copies, so the model, the optimizer and the random stream stay as they are.

    >>> import deeplayer as dl, numpy as np
    >>> model = dl.Dense(8, 8) >> dl.Lambda(np.sin, lambda x, gradient: gradient * np.cos(x))
    >>> x = np.ones((4, 8), np.float32)
    >>> result = dl.profile(model, x, x, loss=dl.MSE, optimizer=dl.SGD(model), seconds=0.01)
    >>> [row.name.split()[:2] for row in result.rows if row.in_python]
    [['forward', '1'], ['backward', '1']]
    """
    model, optimizer = copy.deepcopy((model, optimizer))
    clock = _Clock()
    timed = Chain(
        _Timed(stage, f"{index} {brief(stage, 40)}", clock)
        for index, stage in enumerate(find_chain(model) or [model])
    )
    step = _TimedStep(timed, loss, optimizer, clock)
    with preserve_stream():
        for _ in range(2):  # The first steps trace and compile.
            step(x, y)
        clock.reset()
        steps, started = 0, time.perf_counter()
        while not steps or time.perf_counter() - started < seconds:
            step(x, y)
            steps += 1
        elapsed = time.perf_counter() - started
    return Profile(clock.rows(steps), elapsed / steps)


class _Clock:
    """Times a part directly when Python runs it, and labels its work when it is traced."""

    def __init__(self) -> None:
        self._programs: list[Any] = []
        self._seconds: dict[tuple[str, bool], float] = defaultdict(float)
        self._order: dict[str, None] = {}

    @contextmanager
    def part(self, name: str, in_python: bool) -> Iterator[None]:
        self._order[name] = None
        if is_tracing():
            token = LABEL.set((name, self._programs))
            yield
            LABEL.reset(token)
        else:
            started = time.perf_counter()
            yield
            self._seconds[name, in_python] += time.perf_counter() - started

    def reset(self) -> None:
        self._seconds.clear()
        for program in self._programs:
            program.nanoseconds[:] = 0

    def rows(self, steps: int) -> list[Row]:
        totals = defaultdict(
            float, {((name,), python): s for (name, python), s in self._seconds.items()}
        )
        for program in self._programs:
            for labels, nanoseconds in zip(program.labels, program.nanoseconds, strict=True):
                if labels and nanoseconds:
                    totals[tuple(dict.fromkeys(labels)), False] += nanoseconds * 1e-9
        order = list(self._order)
        ranked = sorted(totals.items(), key=lambda item: [order.index(name) for name in item[0][0]])
        return [Row(" + ".join(names), s / steps, python) for (names, python), s in ranked]


class _Timed(Wrapper[Any, Any, Any, Any], replayable=True):
    def __init__(self, inner: Layer, name: str, clock: _Clock) -> None:
        self.inner, self._name, self._clock = inner, name, clock
        self._in_python = not is_replayable(inner)

    def inspectable_apply(self, x: Any, /) -> tuple[Any, Any]:
        with self._clock.part(f"forward {self._name}", self._in_python):
            return self.inner.inspectable_apply(x)

    def adjustment(self, x: Any, aux: Any, gradient: Any, /) -> tuple[Any, Any]:
        with self._clock.part(f"backward {self._name}", self._in_python):
            return self.inner.adjustment(x, aux, gradient)

    def parameter_adjustment(self, x: Any, aux: Any, gradient: Any, /) -> Any:
        with self._clock.part(f"backward {self._name}", self._in_python):
            return self.inner.parameter_adjustment(x, aux, gradient)


class _TimedStep(TrainingStep):
    def __init__(
        self, model: Layer, loss: LossFactory, optimizer: Optimizer, clock: _Clock
    ) -> None:
        super().__init__(model, loss, optimizer)
        self._clock = clock

    def _evaluate(self, loss: Layer, prediction: Any, setting: Any) -> tuple[Any, Any]:
        with self._clock.part("loss", not is_replayable(loss)):
            return super()._evaluate(loss, prediction, setting)

    def _update(self, adjustment: Any, updates: bool | None) -> Any:
        moved_by_python = any(
            not is_replayable(layer) for layer, _ in ties.leaf_adjustments(self.model, adjustment)
        )
        with self._clock.part("update", moved_by_python or not is_plain_rule(self.optimizer)):
            return super()._update(adjustment, updates)
