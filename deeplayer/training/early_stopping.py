"""Stopping when the loss no longer improves."""

from __future__ import annotations

import math

from deeplayer.backend.validation import checked, whole_number
from deeplayer.checkpoints.capture import Capture
from deeplayer.checkpoints.restore import Restore
from deeplayer.training.callbacks import Run
from deeplayer.training.monitoring import Mode, MonitoringCallback


class EarlyStopping(MonitoringCallback):
    """Stops after `patience` epochs in a row that do not beat the best by more than `min_delta`.

    However the run ends, `restore_best` then gives the model the state of its best epoch.
    `monitor` is the validation loss by default, or without validation data the training loss. For
    a name in `history.metrics`, `mode` says whether its "min" or its "max" is best.

    >>> import deeplayer as dl, numpy as np
    >>> model, x, stopping = dl.Dense(2, 2), np.ones((4, 2)), dl.EarlyStopping(patience=2)
    >>> history = dl.fit(model, x, x, loss=dl.MSE, optimizer=dl.SGD(model, lr=0), epochs=50,
    ...                  batch_size=4, callbacks=[stopping], progress=False)
    >>> len(history.loss), stopping.best_epoch
    (3, 1)
    """

    def __init__(
        self,
        patience: int = 3,
        *,
        monitor: str | None = None,
        mode: Mode | None = None,
        min_delta: float = 0.0,
        restore_best: bool = True,
    ) -> None:
        super().__init__(monitor, mode)
        self.patience = whole_number(patience, "patience", 1)
        self.min_delta = checked("min_delta", min_delta)
        self.restore_best = restore_best

    @property
    def best_epoch(self) -> int | None:
        """Counted from 1, as progress is."""
        return (self.state and self.state["epoch"]) or None

    def on_start(self, run: Run) -> None:
        self.state = {"epoch": 0, "best": math.inf, "model": None}

    def on_epoch(self, run: Run) -> None:
        monitor, series = self._get_series(run)
        value = self._orient(series[-1])
        if value < self.state["best"] - self.min_delta:
            self.state = {"epoch": run.epoch, "best": value, "model": None}
            if self.restore_best:
                now = Capture(run.model, lenient=True)
                self.state["model"] = now.model, {n: t.copy() for n, t in now.tensors.items()}
        if not self.state["epoch"] and run.epoch >= self.patience:
            raise ValueError(f"EarlyStopping finds no best epoch, as {monitor} is {series}")
        self.on_resume(run)

    def on_resume(self, run: Run) -> None:
        if run.epoch - self.state["epoch"] >= self.patience:
            run.stop()

    def on_end(self, run: Run) -> None:
        if self.state["model"] is not None:
            Restore(run.model, *self.state["model"], trusted=True).commit("the best epoch")

    def on_error(self, run: Run) -> None:
        self.on_end(run)
