"""What happened in each epoch."""

from __future__ import annotations

import math
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure


@dataclass
class History:
    """One value for each epoch. `loss` is the mean over its examples, as they were trained on.

    The validation lists stay empty without validation data, and the accuracy also if the loss has
    no notion of a right answer. `metrics` has each metric and each named term of the loss, under
    its name for the training data and under "validation_" and its name.
    """

    loss: list[float] = field(default_factory=list)
    validation_loss: list[float] = field(default_factory=list)
    validation_accuracy: list[float] = field(default_factory=list)
    seconds: list[float] = field(default_factory=list, compare=False)
    metrics: dict[str, list[float]] = field(default_factory=dict)

    def record(self, values: dict[str, float]) -> None:
        """Add the last epoch's metrics. One that a resumed run adds is NaN in earlier epochs."""
        for name, value in values.items():
            series = self.metrics.setdefault(name, [])
            if len(series) == len(self.loss):
                raise ValueError(f"{name!r} names both a metric and a term of the loss")
            series += [math.nan] * (len(self.loss) - 1 - len(series)) + [value]

    def get_series(self) -> dict[str, list[float]]:
        """The losses, the accuracy and the metrics by name, without those that are empty."""
        names = "loss", "validation_loss", "validation_accuracy"
        return {name: getattr(self, name) for name in names if getattr(self, name)} | self.metrics

    def plot(self, axes: Axes | None = None) -> Figure:
        """Draw the curves with matplotlib, on `axes` or in a new figure, and return the figure.

        A new figure has a panel for each metric. On given `axes`, metrics share the right axis.
        """
        from matplotlib import pyplot, ticker

        names = list(dict.fromkeys(name.removeprefix("validation_") for name in self.metrics))
        panels: list[Axes] = []
        if axes is None:
            size = 6.4, max(4.8, 2.4 * (1 + len(names)))
            grid = pyplot.subplots(
                1 + len(names), squeeze=False, figsize=size, layout="constrained"
            )
            axes, *panels = grid[1].ravel()
        curves = {"training loss": self.loss, "validation loss": self.validation_loss}
        lines = _draw_curves(axes, curves, 0)
        secondary = {"validation accuracy": self.validation_accuracy}
        secondary |= {} if panels else self.metrics
        if any(secondary.values()):
            right = axes.twinx()
            lines += _draw_curves(right, secondary, 2, linestyle="--")
            right.set_ylabel("accuracy" if len(secondary) == 1 else "metrics")
            if len(secondary) == 1:
                right.yaxis.set_major_formatter(ticker.PercentFormatter(1))
        legends = [(axes, "loss", lines)]
        for panel, name in zip(panels, names, strict=False):
            curves = {
                f"training {name}": self.metrics.get(name, []),
                f"validation {name}": self.metrics.get(f"validation_{name}", []),
            }
            panel.sharex(axes)
            legends.append((panel, name, _draw_curves(panel, curves, 0)))
        above: dict[str, Any] = {"loc": "lower center", "bbox_to_anchor": (0.5, 1), "ncols": 3}
        for panel, name, handles in legends:
            panel.set(xlabel="epoch", ylabel=name)
            panel.xaxis.set_major_locator(ticker.MaxNLocator(integer=True, min_n_ticks=1))
            panel.legend(handles=handles, frameon=False, fontsize="small", **above)
        figure = axes.get_figure(root=True)
        assert figure is not None
        return figure


def _draw_curves(
    axes: Axes, curves: dict[str, list[float]], first_color: int, **style: Any
) -> list[Any]:
    lines = []
    for color, (label, values) in enumerate(curves.items(), first_color):
        if values:
            style |= {"marker": "o" if len(values) <= 30 else "", "color": f"C{color}"}
            lines += axes.plot(
                range(1, len(values) + 1), values, label=label, markersize=4, **style
            )
    return lines
