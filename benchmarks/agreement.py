"""Speed counts only with equal results. This says what is compared, and how closely."""

from typing import Any

import numpy as np

from benchmarks.jobs import Job
from benchmarks.stages import Floats


def evidence(job: Job, result: Any) -> list[float]:
    """What one epoch's result shows: a loss, some outputs, or an RBM's reconstruction error."""
    if job.is_rbm:
        return [reconstruction_error(job.x[:200], *result)]
    return [float(value) for value in np.ravel(result)[:256]]


def reconstruction_error(
    visible: Floats, weight: Floats, visible_bias: Floats, hidden_bias: Floats
) -> float:
    """The mean squared error of a pass up and down, with probabilities in place of samples."""
    hidden = (1 + np.tanh((visible @ weight.T + hidden_bias) / 2)) / 2
    again = (1 + np.tanh((hidden @ weight + visible_bias) / 2)) / 2
    return float(np.mean((again - visible) ** 2))


def tolerance(job: Job) -> float:
    if job.is_rbm:
        return 0.1  # each framework draws its own samples
    if job.interface == "predict":
        return 1e-4
    if job.precision != "float32":
        return 5e-2  # each framework rounds other operands and temporaries
    # Over hundreds of steps Adam grows rounding into parts in a thousand, between peers too.
    return 1e-2 if job.workload.steps >= 100 else 2e-3


def gap(values: list[float], reference: list[float]) -> float:
    """The largest difference, as a share of the reference's largest value. NaN stays NaN."""
    return float(np.max(np.abs(np.subtract(values, reference))) / np.max(np.abs(reference)))
