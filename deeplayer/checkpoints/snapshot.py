"""A copy in memory of the state of a model and its optimizer."""

from __future__ import annotations

from deeplayer.checkpoints.capture import Capture
from deeplayer.checkpoints.restore import Restore
from deeplayer_protocols import Layer, Optimizer


class Snapshot:
    def __init__(self, model: Layer, optimizer: Optimizer) -> None:
        captured = Capture(model, lenient=True)
        self._model, self._optimizer = model, optimizer
        self._nodes = captured.model, captured.optimizer(optimizer)
        self._tensors = {name: tensor.copy() for name, tensor in captured.tensors.items()}

    def restore(self) -> None:
        plan = Restore(self._model, self._nodes[0], self._tensors, trusted=True)
        plan.optimizer(self._optimizer, self._nodes[1])
        plan.commit("the snapshot")
