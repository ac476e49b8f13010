"""One step of contrastive divergence, for one RBM of a stack."""

from __future__ import annotations

import itertools
from collections.abc import Iterable
from typing import Any

import numpy as np

from deeplayer.backend.arrays import Array
from deeplayer.backend.devices import to_host
from deeplayer.compiler.ir.recording import is_tracing
from deeplayer.compiler.replay import Replay
from deeplayer.layers.weights import Weights
from deeplayer.losses.report import require_finite_loss
from deeplayer.optimizers.rule import Rule
from deeplayer.optimizers.sgd import Momentum
from deeplayer.rbm.checks import as_rows, require_trainable
from deeplayer.rbm.divergence import ContrastiveDivergence
from deeplayer.rbm.machine import RBM
from deeplayer.replay.step import assemble_adjustment, is_replayable_optimizer, weigh_step
from deeplayer.replay.weak import WeakAttribute
from deeplayer.training.data.sources import Arrays
from deeplayer.training.evaluation import EvaluationTotals
from deeplayer_protocols import (
    Chain,
    LayerError,
    Optimizer,
    is_replayable,
    ties,
    training,
)
from deeplayer_protocols.trees import dotted

ROWS_AT_ONCE = 1024


class PretrainingStep:
    """Trains `rbm` on what the layers `below` make of a batch.

    Its loss is the reconstruction error.
    """

    _guarded_names = ("below", "rbm", "method", "optimizer")
    optimizer: Any = WeakAttribute()

    def __init__(
        self, below: Chain, rbm: RBM, method: ContrastiveDivergence, optimizer: Optimizer
    ) -> None:
        self.below, self.rbm, self.method, self.optimizer = below, rbm, method, optimizer
        paths = [path for path, layer in ties.walk(optimizer.model) if layer is rbm]
        if not paths:
            raise LayerError(
                f"the optimizer was made for a model without {rbm!r}; make it with the model that "
                "you train"
            )
        self._key = dotted(paths[0], "sampler")
        self._replay = Replay(self._adjustment)
        if method.has_state and not isinstance(optimizer, Rule):
            kept_by(rbm)  # It reads the biases' values, which a trace lacks.

    @property
    def replayable(self) -> bool:
        return is_replayable(self.below) and is_replayable_optimizer(self.optimizer)

    def state(self) -> dict[str, Array] | None:
        """The persistent chains and centring offsets. They are saved with a `Rule`'s own state."""
        if not self.method.has_state:
            return None
        state_owner = (
            self.optimizer if isinstance(self.optimizer, Rule) else kept_by(self.rbm).optimizer
        )
        return state_owner.state.setdefault(self._key, {})

    def run(self, *batch: Any) -> Any:
        adjustment, error = self.adjust(*batch)
        weigh_step(self.optimizer, error, batch)
        self.optimizer.step(adjustment)
        return error

    def adjust(self, *batch: Any) -> tuple[Any, Any]:
        """The adjustment of the optimizer's model, and the loss."""
        adjust = self._adjustment if is_tracing() else self._replay
        adjustment, error = adjust(self._compute_visible(batch[0]))
        return assemble_adjustment(self.optimizer.model, {id(self.rbm): adjustment}), error

    def check(self, examples: Arrays) -> None:
        """Refuse bad data before the first update."""
        rows = ROWS_AT_ONCE if len(self.below) else examples.rows_at_once()
        try:
            for (x,) in examples.batches(rows or max(examples.count, 1)):
                require_trainable(self.rbm, self._compute_visible(x))
        except LayerError as error:
            for _, description in itertools.islice(examples.find_nonfinite_rows(), 1):
                error.args = (f"{error}; {description}",)
            raise

    def totals(self, batches: Iterable[Any]) -> EvaluationTotals:
        """Those of the mean squared error of `rbm.reconstruct`."""
        total, count = 0.0, 0
        for (x,) in batches:
            visible = self._compute_visible(x)
            total += float(np.square(self.rbm.reconstruct(visible) - visible).sum())
            count += len(visible)
        return EvaluationTotals(count, total / self.rbm.visible, count)

    def _compute_visible(self, x: Any) -> Array:
        with training(False):
            return as_rows(self.rbm, self.below(x) if len(self.below) else x)

    def _adjustment(self, visible: Array) -> tuple[Weights, Array]:
        adjustment, error = self.method(self.rbm, visible, self.state())
        require_finite_loss(error)
        return adjustment, error


class Kept:
    """The optimizer of an RBM that is given none. It lasts from call to call, so that two runs
    equal one longer run, unless something else has changed the RBM between them."""

    def __init__(self, rbm: RBM) -> None:
        # Tuned on MNIST, where larger steps switch the units of wide layers off for good.
        # Gaussian units never saturate, so they need smaller steps to stay stable.
        lr = min(0.1, 40 / (rbm.visible + rbm.hidden))
        if rbm.visible_units == "gaussian":
            lr = min(lr / 10, 1 / rbm.hidden)
        # `rbm` owns this object, so a reference back would leave it to the garbage collector.
        self.rbm = object.__new__(type(rbm))
        """An alias of `rbm`, with the same dict of attributes."""
        object.__setattr__(self.rbm, "__dict__", vars(rbm))
        self.optimizer = Momentum(self.rbm, lr)
        self.mark()

    def mark(self) -> None:
        self._biases = [to_host(bias).copy() for bias in self.rbm.arrays()[1:]]

    @property
    def is_current(self) -> bool:
        return all(map(np.array_equal, self._biases, to_host(self.rbm.arrays()[1:])))


def kept_by(rbm: RBM, *, renewing: bool = False) -> Kept:
    kept: Kept | None = getattr(rbm, "_training", None)
    if kept is None or (renewing and not kept.is_current):
        kept = Kept(rbm)
        object.__setattr__(rbm, "_training", kept)
    return kept
