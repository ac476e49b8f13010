"""Schedules: from an update's number, counted from 0, to a factor on the learning rate."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass

from deeplayer.backend.validation import checked, whole_number


@dataclass(frozen=True)
class StepSchedule:
    """Multiplies the rate by `factor` after each `every` updates.

    >>> import deeplayer as dl
    >>> [dl.StepSchedule(2, 0.5)(t) for t in range(5)]
    [1.0, 1.0, 0.5, 0.5, 0.25]
    """

    every: int
    factor: float = 0.1

    def __post_init__(self) -> None:
        whole_number(self.every, "every", 1)
        checked("factor", self.factor)

    def __call__(self, update: int) -> float:
        return self.factor ** (update // self.every)


@dataclass(frozen=True)
class CosineSchedule:
    """Falls from 1 to `floor` along half a cosine in `steps` updates, and stays there.

    >>> import deeplayer as dl
    >>> [dl.CosineSchedule(2)(t) for t in range(4)]
    [1.0, 0.5, 0.0, 0.0]
    """

    steps: int
    floor: float = 0.0

    def __post_init__(self) -> None:
        whole_number(self.steps, "steps", 1)
        checked("floor", self.floor)

    def __call__(self, update: int) -> float:
        wave = (1 + math.cos(math.pi * min(update / self.steps, 1))) / 2
        return self.floor + (1 - self.floor) * wave


@dataclass(frozen=True)
class WarmUp:
    """Rises in a line to 1 in `steps` updates, and then follows `then` from its start.

    >>> import deeplayer as dl
    >>> [dl.WarmUp(2, then=dl.CosineSchedule(2))(t) for t in range(5)]
    [0.5, 1.0, 1.0, 0.5, 0.0]
    """

    steps: int
    then: Callable[[int], float] | None = None

    def __post_init__(self) -> None:
        whole_number(self.steps, "steps", 1)

    def __call__(self, update: int) -> float:
        if update < self.steps:
            return (update + 1) / self.steps
        return 1.0 if self.then is None else self.then(update - self.steps)
