"""The base of the callbacks that watch one series of the history."""

from __future__ import annotations

from typing import Literal

from deeplayer.training.callbacks import Callback, Run

type Mode = Literal["min", "max"]

_MODES = {"loss": "min", "validation_loss": "min", "validation_accuracy": "max"}


class MonitoringCallback(Callback):
    def __init__(self, monitor: str | None, mode: Mode | None) -> None:
        self.monitor, self.mode = monitor, mode or _MODES.get(monitor or "loss")
        if self.mode not in ("min", "max"):
            raise ValueError(
                f"monitor is one of {tuple(_MODES)}, or a name in history.metrics with "
                f"mode='min' or mode='max'; got monitor={monitor!r} and mode={mode!r}"
            )

    def _get_series(self, run: Run) -> tuple[str, list[float]]:
        monitor = self.monitor or ("validation_loss" if run.history.validation_loss else "loss")
        series = run.history.get_series()
        if monitor not in series:
            raise ValueError(
                f"{type(self).__name__} finds no {monitor} among {list(series)}: it needs "
                "validation data, and for an accuracy a loss with a `correct` method"
            )
        return monitor, series[monitor]

    def _orient(self, value: float) -> float:
        """`value`, with the sign that makes lower better."""
        return -value if self.mode == "max" else value
