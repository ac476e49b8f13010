"""Plugs replay into the protocols: `learn`, or a run of replayable layers, is one native call."""

from __future__ import annotations

import weakref
from collections.abc import Callable
from typing import Any

import numpy as np

from deeplayer.backend.recording import RECORDING
from deeplayer.backend.update_counters import mark_trained
from deeplayer.compiler.ir.recording import is_tracing
from deeplayer.losses.checks import require_logits
from deeplayer.losses.report import require_finite_loss
from deeplayer.optimizers.divergence import move_checked
from deeplayer.replay import iteration
from deeplayer.replay.aliasing import copy_aliases
from deeplayer.replay.column_order import require_column_order
from deeplayer.replay.fusion import Fused, FusedComposite, can_replay
from deeplayer.replay.losses import flatten_loss, unflatten_loss
from deeplayer.replay.phases import SegmentedStep, find_chain
from deeplayer_protocols import Layer, calls, hooks, is_replayable, scale, ties, training


class _DescentStep(SegmentedStep):
    """The step of `Layer.learn`. Its setting is the learning rate."""

    _guarded_names = ("_model",)

    def __init__(self, model: weakref.ref[Layer]) -> None:
        super().__init__()
        self._model = model
        mark_trained(self.model)

    @property
    def model(self) -> Any:  # type: ignore[override]
        return self._model()

    def run(self, examples: Any, loss: Layer, lr: float, is_cached: bool) -> Any:
        analysis = self._analysis.get() if is_cached else None
        data = flatten_loss(loss) if is_cached else loss
        value, remainder = self._run(analysis, examples, data, np.array(lr, np.float64))
        if remainder is not None:
            self._update(remainder, lr)
        return value

    def _get_loss(self, loss: Any) -> Layer:
        return unflatten_loss(loss)

    def _evaluate(self, loss: Layer, prediction: Any, lr: Any) -> tuple[Any, Any]:
        require_logits(self.model, loss)
        value, derivative = calls.inspectable_apply(loss, "", prediction)
        require_finite_loss(value)
        return value, scale(derivative, -(float(lr) if isinstance(lr, np.ndarray) else lr))

    def _update(self, adjustment: Any, lr: Any) -> Any:
        """In a trace, it returns the adjustment of the layers that only Python can move."""
        model, remainder = self.model, None
        if is_tracing() and not is_replayable(model):
            parts: dict[bool, dict[int, Any]] = {True: {}, False: {}}
            for layer, own in ties.leaf_adjustments(model, adjustment):
                parts[is_replayable(layer)][id(layer)] = own
            if parts[False]:
                remainder = ties.with_leaf_adjustments(model, adjustment, parts[False])
            adjustment = ties.with_leaf_adjustments(model, adjustment, parts[True])
        with training():
            move_checked(model, adjustment)
        return remainder


class NativeEngine(hooks.Engine):
    iterate, iterate_back = staticmethod(iteration.iterate), staticmethod(iteration.iterate_back)
    check_table = staticmethod(require_column_order)

    def __init__(self) -> None:
        self._steps: dict[int, _DescentStep] = {}
        """By the id of each replayable layer, for as long as the layer lives."""
        self._composites: dict[int, FusedComposite] = {}
        """The same, for each composite that has been called alone."""

    def fuse(self, layers: tuple[Layer, ...], first_index: int, /) -> Layer:
        return Fused(layers, first_index)

    def run_pass(self, method: Callable[..., Any], layer: Layer, /, *arguments: Any) -> Any:
        if not (layer._replayable and can_replay(*arguments)):
            return method(layer, *arguments)
        key, composites = id(layer), self._composites
        if key not in composites:
            reference = weakref.ref(layer, lambda _: composites.pop(key, None))
            composites[key] = FusedComposite(reference)
        return composites[key].run(method, *arguments)

    def learn(self, layer: Layer, examples: Any, loss: Layer, lr: float, /) -> Any:
        key = id(layer)
        steps = self._steps if key in self._steps else self._choose_cache(layer)
        if steps is None:
            return _DescentStep(weakref.ref(layer)).run(examples, loss, lr, is_cached=False)
        if key not in steps:
            steps[key] = _DescentStep(weakref.ref(layer, lambda _: steps.pop(key, None)))
        return steps[key].run(examples, loss, lr, is_cached=True)

    def _choose_cache(self, layer: Layer) -> dict[int, _DescentStep] | None:
        if is_replayable(layer):
            return self._steps
        # A Python stage may refer to its model, which an entry in `_steps` would then keep alive.
        chain = find_chain(layer)
        return None if chain is None else chain._get_grouping().cache

    def separate(self, result: Any, /, *others: Any) -> Any:
        trace = RECORDING.get()  # A plan's results are separated once, at the end of its trace.
        return result if trace is not None and trace.traces else copy_aliases(result, *others)


hooks.engine = NativeEngine()
