"""Lowering the learning rate when the loss no longer improves."""

from __future__ import annotations

import math
from typing import Any

from deeplayer.backend.validation import checked, whole_number
from deeplayer.training.callbacks import Run
from deeplayer.training.monitoring import Mode, MonitoringCallback
from deeplayer_protocols import LayerError


class ReduceOnPlateau(MonitoringCallback):
    """Multiplies the optimizer's `lr`, and each group's, by `factor` once more than `patience`
    epochs in a row have not beaten the best by the fraction `threshold` of it, as PyTorch does.

    It then ignores `cooldown` epochs. No rate is lowered below `min_lr`. `monitor` and `mode` are
    as in `EarlyStopping`. Pass it in `fit`'s `callbacks`, or call `update` in a loop of your own.

    >>> import deeplayer as dl
    >>> optimizer, plateau = dl.SGD(dl.Dense(2, 2), lr=1.0), dl.ReduceOnPlateau(0.5, patience=1)
    >>> for loss in (3.0, 3.0, 3.0):
    ...     plateau.update(optimizer, loss)
    >>> optimizer.lr
    0.5
    """

    def __init__(
        self,
        factor: float = 0.1,
        patience: int = 10,
        *,
        monitor: str | None = None,
        mode: Mode | None = None,
        threshold: float = 1e-4,
        cooldown: int = 0,
        min_lr: float = 0.0,
    ) -> None:
        super().__init__(monitor, mode)
        self.factor = checked("factor", factor, 1, positive=True)
        self.patience = whole_number(patience, "patience", 0)
        self.cooldown = whole_number(cooldown, "cooldown", 0)
        self.threshold, self.min_lr = checked("threshold", threshold, 1), checked("min_lr", min_lr)
        self._reset()

    def update(self, optimizer: Any, value: float) -> None:
        """Record one epoch's `value` of the monitored quantity."""
        state, value = self.state, self._orient(float(value))
        margin = self.threshold * abs(state["best"]) if math.isfinite(state["best"]) else 0
        state["stalled_epochs"] += 1
        if value < state["best"] - margin:
            state.update(best=value, stalled_epochs=0)
        if state["cooldown"]:
            state.update(cooldown=state["cooldown"] - 1, stalled_epochs=0)
        if state["stalled_epochs"] > self.patience:
            state.update(cooldown=self.cooldown, stalled_epochs=0)
            optimizer.lr = self._reduce(optimizer.lr)
            for settings in getattr(optimizer, "groups", {}).values():
                if "lr" in settings:
                    settings["lr"] = self._reduce(settings["lr"])

    def on_start(self, run: Run) -> None:
        if not hasattr(run.optimizer, "lr"):
            raise LayerError(f"ReduceOnPlateau needs an lr, which {run.optimizer!r} does not have")
        self._reset()

    def on_epoch(self, run: Run) -> None:
        self.update(run.optimizer, self._get_series(run)[1][-1])

    def _reset(self) -> None:
        self.state = {"best": math.inf, "stalled_epochs": 0, "cooldown": 0}

    def _reduce(self, lr: float) -> float:
        return min(lr, max(lr * self.factor, self.min_lr))
