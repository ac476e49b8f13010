"""One training step: forward, loss, backward and update."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, Protocol

from deeplayer.backend.recording import RECORDING
from deeplayer.compiler.ir.structure import holds_only_arrays
from deeplayer.losses.checks import require_logits
from deeplayer.losses.factories import (
    LossFactory,
    WeightedTargets,
    is_replayable_factory,
    make_loss,
    require_factory,
)
from deeplayer.losses.report import as_report, count_rows, evaluate_loss, require_finite_loss
from deeplayer.optimizers.lbfgs import LBFGS
from deeplayer.optimizers.rule import Rule
from deeplayer.replay.column_order import require_column_order
from deeplayer.replay.losses import flatten_loss, unflatten_loss
from deeplayer.replay.phases import SegmentedStep, StepAnalysis
from deeplayer_protocols import Layer, LayerError, NoAdjustment, Optimizer, is_replayable, ties
from deeplayer_protocols.errors import locate
from deeplayer_protocols.hooks import special_inputs
from deeplayer_protocols.layer import require_layer

_RULE_STEP = Rule.step  # A patch on the class replaces the attribute.


class Step(Protocol):
    """What the training loop runs on each batch."""

    optimizer: Optimizer

    @property
    def replayable(self) -> bool:
        """Whether `run` calls only kernels, so that the loop may trace it."""

    def run(self, *batch: Any) -> Any:
        """Train on one batch, and return its mean loss or its `LossReport`."""


def require_optimizer(optimizer: object) -> Optimizer:
    if not isinstance(optimizer, Optimizer):
        raise LayerError(
            f"optimizer must be made for the model, like dl.Adam(model); got {optimizer!r}"
        )
    return optimizer


def is_plain_rule(optimizer: Optimizer) -> bool:
    return type(optimizer).step is _RULE_STEP and "step" not in vars(optimizer)


def is_replayable_optimizer(optimizer: Optimizer) -> bool:
    """Whether it is a `Rule` that leaves `step` alone, on a model that can be replayed."""
    return is_plain_rule(optimizer) and is_replayable(optimizer.model)


def weigh_step(optimizer: Optimizer, report: Any, batch: Any) -> None:
    """Tell an optimizer that accumulates how much the batch weighs."""
    if isinstance(optimizer, Rule) and optimizer.accumulate > 1:
        optimizer.weigh_next_step(as_report(report, count_rows(batch)).mass)


class TrainingStep(SegmentedStep):
    """`step(x, y)` trains on one batch and returns its loss, as `fit` does. For your own loop.

    With built-in parts it is one native call. It stays right when weights, settings or shapes
    change.

    >>> import deeplayer as dl, numpy as np
    >>> model = dl.Dense(3, 2)
    >>> step = dl.TrainingStep(model, dl.MSE, dl.SGD(model, lr=0.1))
    >>> x, y = np.ones((4, 3)), np.zeros((4, 2))
    >>> step(x, y) > step(x, y)
    True
    """

    _guarded_names = ("model", "loss", "optimizer")

    def __init__(self, model: Layer, loss: LossFactory, optimizer: Optimizer) -> None:
        require_layer(model)
        require_factory(loss)
        super().__init__()
        self.model, self.loss, self.optimizer = model, loss, require_optimizer(optimizer)
        _require_part(optimizer.model, model)
        self.on_prediction: Callable[[Any], None] | None = None
        """Called with the model's output before the loss sees it. The loss then runs in Python."""

    @property
    def replayable(self) -> bool:
        analysis = self._analysis.get()
        return analysis.is_model_compiled and analysis.is_update_compiled and self._traces_factory

    def __reduce__(self) -> tuple[Any, ...]:
        # The replays hold this step's own arrays, so a copy must trace anew.
        return type(self), (self.model, self.loss, self.optimizer)

    def __call__(self, x: Any, y: Any = None, *, sample_weights: Any = None) -> float:
        if special_inputs[type(x)]:
            require_column_order(self.model, x)
        return float(
            self.run(x, y if sample_weights is None else WeightedTargets(y, sample_weights))
        )

    def run(self, *batch: Any) -> Any:
        if isinstance(self.optimizer, LBFGS):
            return self.optimizer.minimize(lambda: self._run_batch(*batch))
        report, moves = self._run_batch(*batch)
        for layer, change in moves:
            try:
                layer.move(change)
            except ValueError as error:
                path = next(p for p, found in ties.walk(self.optimizer.model) if found is layer)
                raise locate(error, layer, path)  # noqa: B904 (it keeps the cause)
        return report

    def _run_batch(self, x: Any, y: Any) -> tuple[Any, Any]:
        if RECORDING.get() is not None:
            return self._run(None, x, make_loss(self.loss, y), None)
        analysis, loss = self._analysis.get(), (y,)
        if self.on_prediction is not None:
            return self._run(analysis, x, make_loss(self.loss, y), self._prepare_update(analysis))
        if not (self._traces_factory and holds_only_arrays(y)):
            loss = flatten_loss(make_loss(self.loss, y))
        return self._run(analysis, x, loss, self._prepare_update(analysis))

    def _prepare_update(self, analysis: StepAnalysis) -> bool | None:
        """The setting: whether a compiled update moves the weights, or `None` for any other."""
        if not analysis.is_update_compiled:
            return None
        optimizer: Any = self.optimizer
        optimizer.prepare(1)
        return bool(optimizer.phase)

    def _analyze(self) -> StepAnalysis:
        _require_part(self.optimizer.model, self.model)
        self._traces_factory = is_replayable_factory(self.loss)
        return super()._analyze()

    def _can_compile_update(self, is_model_compiled: bool) -> bool:
        optimizer: Any = self.optimizer
        if not is_plain_rule(optimizer) or not optimizer.router.traces_whole:
            return False
        if is_model_compiled:
            return is_replayable(optimizer.model)
        return optimizer.model is self.model and super()._can_compile_update(is_model_compiled)

    def _get_loss(self, loss: Any) -> Layer:
        """`loss` may also be `(y,)`: the factory is then traced, and costs nothing on a replay."""
        is_targets = type(loss) is tuple and len(loss) == 1
        return make_loss(self.loss, loss[0]) if is_targets else unflatten_loss(loss)

    def _evaluate(self, loss: Layer, prediction: Any, setting: Any) -> tuple[Any, Any]:
        if self.on_prediction is not None:
            self.on_prediction(prediction)
        require_logits(self.model, loss)
        report, derivative = evaluate_loss(loss, prediction)
        require_finite_loss(report)
        weigh_step(self.optimizer, report, prediction)
        return report, derivative

    def _update(self, adjustment: Any, updates: bool | None) -> Any:
        """Returns the changes that are left for the `move` of layers that run in Python, or for
        `LBFGS` the adjustment itself."""
        optimizer: Any = self.optimizer
        adjustment = self._select_optimized(adjustment)
        if isinstance(optimizer, LBFGS):
            return adjustment
        if updates is None or ties.has_own_move(optimizer.model):
            optimizer.step(adjustment)
            return ()
        moves = optimizer.router.moves(adjustment, updates)
        return tuple(ties.leaf_adjustments(optimizer.model, moves))

    def _select_optimized(self, adjustment: Any) -> Any:
        """The adjustment of the optimizer's model, from that of the whole model."""
        part = self.optimizer.model
        if part is self.model:
            return adjustment
        leaves = ties.leaf_adjustments(self.model, adjustment)
        return assemble_adjustment(part, {id(leaf): own for leaf, own in leaves})


def _require_part(part: Layer, model: Layer) -> None:
    inside = {id(layer) for _, layer in ties.walk(model)}
    if any(id(layer) not in inside for _, layer in ties.walk(part) if not layer.children()):
        raise LayerError(
            "the optimizer was made for another model; make it with the model that you train"
        )


def assemble_adjustment(layer: Any, by_id: dict[int, Any]) -> Any:
    """An adjustment of `layer` that moves only the given leaves, each at its first path."""
    if layer._is_composite:
        return layer.join([assemble_adjustment(child, by_id) for child in layer.children()])
    return by_id.pop(id(layer), NoAdjustment())
