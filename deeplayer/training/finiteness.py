"""Refuses data whose NaN or infinity would reach the loss or the weights."""

from __future__ import annotations

import itertools
import math
from contextlib import suppress
from typing import Any

import numpy as np

from deeplayer.backend.errors import BMLSError, DataError, DivergenceError
from deeplayer.backend.models import for_model, state
from deeplayer.backend.random import preserve_stream
from deeplayer.checkpoints.snapshot import Snapshot
from deeplayer.derivatives.numbers import collect_numbers
from deeplayer.kernels.sequences.sparse import SparseRows
from deeplayer.losses.factories import LossFactory, make_loss
from deeplayer.losses.report import evaluate_loss
from deeplayer.replay.step import TrainingStep
from deeplayer.training.data.examples import count_bytes
from deeplayer.training.data.sources import Arrays, Source
from deeplayer_protocols import Layer, StructureError, training

# A scan costs up to a tenth of an epoch, and a snapshot about as much as a scan of 2 MB, or of ten
# times the weights.
_SCANNED_EPOCHS, _SCANNED_BYTES, _SCANNED_BYTES_PER_WEIGHT_BYTE = 5, 4 << 20, 16
_MAX_PROBE_COUNT = 32


class FinitenessCheck:
    """Scans the arrays at once or, for a short run on large ones, only when a block under it fails.
    In that case it first restores the model and the optimizer, so the outcome is the same."""

    def __init__(
        self,
        step: TrainingStep,
        source: Source,
        validation_source: Source | None,
        epochs: int,
        can_defer: bool,
    ) -> None:
        self._step, self._source, self._snapshot = step, source, None
        self._arrays = [each for each in (source, validation_source) if isinstance(each, Arrays)]
        if can_defer and epochs < _SCANNED_EPOCHS and self._is_scan_costly():
            self._snapshot = Snapshot(step.model, step.optimizer)
        else:
            self._scan()

    def _is_scan_costly(self) -> bool:
        size = count_bytes([each.data for each in self._arrays])
        return (
            size > _SCANNED_BYTES
            and self._step.replayable
            and size > _SCANNED_BYTES_PER_WEIGHT_BYTE * count_bytes(state(self._step.model))
        )

    def _scan(self) -> None:
        for each in self._arrays:
            require_finite_data(self._step.model, self._step.loss, each, each is self._source)

    def __enter__(self) -> None:
        pass

    def __exit__(self, _: object, error: BaseException | None, traceback: object) -> None:
        if self._snapshot is None or not isinstance(error, DivergenceError | BMLSError):
            return
        if any(next(each.find_nonfinite_rows(), None) for each in self._arrays):
            self._snapshot.restore()
            self._scan()


def require_finite_data(
    model: Layer, loss: LossFactory, source: Source, is_trained_on: bool = False
) -> None:
    """Refuse a row whose NaN or infinity reaches the loss or, if `is_trained_on`, a gradient. A
    layer or a loss may well accept such values, as a mask or a missing value."""
    for batch, description in itertools.islice(source.find_nonfinite_rows(), _MAX_PROBE_COUNT):
        with training(False), preserve_stream():
            x, y = for_model(batch, model)
            if not _has_finite_results(model, loss, x, y, is_trained_on):
                raise DataError(f"{description}; remove the row, or fill in the value") from None


def _has_finite_results(
    model: Layer, loss: LossFactory, x: Any, y: Any, includes_gradients: bool
) -> bool:
    prediction, aux = model.inspectable_apply(x)
    try:
        report, derivative = evaluate_loss(make_loss(loss, y), prediction)
    except BMLSError:  # A built-in loss refuses such a label.
        return False
    gradients: dict[str, Any] = {}
    if includes_gradients:
        with suppress(StructureError):  # A type of the user's own need not show its numbers.
            gradients = collect_numbers(model.parameter_adjustment(x, aux, derivative))
    return math.isfinite(report) and all(
        np.isfinite(each.values if isinstance(each, SparseRows) else each).all()
        for each in gradients.values()
    )
