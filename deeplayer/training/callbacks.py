"""Code of your own inside `fit` and `pretrain`."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from deeplayer.training.history import History
from deeplayer_protocols import Layer, Optimizer


@dataclass
class Run:
    """What a callback sees. The model and the optimizer are at a whole step, and may be changed."""

    model: Layer
    optimizer: Optimizer
    epochs: int
    layer: int = 0
    """Which RBM `pretrain` is at, from 0. Each has a run of its own."""
    rank: int = 0
    """This process's index in the communicator. Callbacks run on every rank."""
    history: History = field(default_factory=History)
    step: int = 0
    """How many steps are done, in all epochs."""
    loss: float = float("nan")
    """The mean loss of this epoch so far."""
    stopped: bool = False
    steps: int | None = None
    """The step at which the run ends, if `fit` was given one. `epochs` is then an upper bound."""
    rank_count: int = 1
    """How many processes train together."""

    @property
    def epoch(self) -> int:
        """How many epochs are done."""
        return len(self.history.loss)

    def stop(self) -> None:
        """Take no more steps. With a checkpoint, a later call goes on from here."""
        self.stopped = True


class Callback:
    """Override any of the methods. A plain function `f(run)` in `callbacks` acts as `on_epoch`.

    >>> import deeplayer as dl, numpy as np
    >>> class Report(dl.Callback):
    ...     every_steps = 4
    ...     def on_step(self, run):
    ...         print("step", run.step)
    >>> model, x = dl.Dense(2, 2), np.ones((10, 2))
    >>> _ = dl.fit(model, x, x, loss=dl.MSE, optimizer=dl.SGD(model), epochs=1, batch_size=1,
    ...            callbacks=[Report()], progress=False)
    step 4
    step 8
    """

    every_steps: int = 1
    """How often `on_step` is called, if it is overridden. The steps between run natively."""
    state: Any = None
    """Plain values and arrays that a checkpoint keeps, and puts back after `on_start`."""

    def on_start(self, run: Run) -> None:
        """Before the first step, and before a checkpoint is loaded."""

    def on_resume(self, run: Run) -> None:
        """After a checkpoint is loaded."""

    def on_step(self, run: Run) -> None:
        """After each `every_steps` steps."""

    def on_epoch(self, run: Run) -> None:
        """After each epoch, when `run.history` holds its losses."""

    def on_end(self, run: Run) -> None:
        """After the last epoch or a `run.stop()`, but not after an error."""

    def on_error(self, run: Run) -> None:
        """In place of `on_end`, when an exception or Ctrl-C ends the run."""


class _OnEpoch(Callback):
    def __init__(self, function: Callable[[Run], object]) -> None:
        self._function = function

    def on_epoch(self, run: Run) -> None:
        self._function(run)


def as_callback(given: Callback | Callable[[Run], object]) -> Callback:
    if isinstance(given, Callback):
        return given
    if isinstance(given, type) or not callable(given):
        raise ValueError(f"a callback is a Callback instance or a function of a Run, got {given!r}")
    return _OnEpoch(given)
