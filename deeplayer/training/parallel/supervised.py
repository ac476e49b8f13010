"""`fit`'s step, without the update."""

from __future__ import annotations

from typing import Any

import numpy as np

from deeplayer import kernels
from deeplayer.losses.factories import LossFactory
from deeplayer.losses.report import LossReport, as_report, count_rows
from deeplayer.replay.phases import StepAnalysis
from deeplayer.replay.step import TrainingStep
from deeplayer.replay.weak import WeakAttribute
from deeplayer_protocols import Layer, Optimizer

# Rows whose labels are all ignored still have a gradient, through the batch statistics that they
# share with other ranks. It is carried divided by this mass.
_LEAST_MASS = 2.0**-40


class SupervisedGradientStep(TrainingStep):
    optimizer: Any = WeakAttribute()

    def __init__(self, model: Layer, loss: LossFactory, optimizer: Optimizer) -> None:
        super().__init__(model, loss, optimizer)
        self.mass = np.zeros(())
        """The divisor of the batch's mean loss, from the start of its backward pass."""

    def adjust(self, *batch: Any) -> tuple[Any, Any]:
        report, adjustment = self._run_batch(*batch)
        return adjustment, report

    def _prepare_update(self, analysis: StepAnalysis) -> None:
        return None

    def _evaluate(self, loss: Layer, prediction: Any, setting: Any) -> tuple[Any, Any]:
        report, derivative = super()._evaluate(loss, prediction, setting)
        mass = as_report(report, count_rows(prediction)).mass
        if type(report) is LossReport:
            mass = kernels.elementwise(np.maximum, mass, _LEAST_MASS, dtype=np.float64)
            report = report._replace(mass=mass)
        kernels.assign(self.mass, mass)
        return report, derivative

    def _update(self, adjustment: Any, updates: bool | None) -> Any:
        return self._select_optimized(adjustment)
