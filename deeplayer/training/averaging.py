"""An exponential moving average of a model's weights."""

from __future__ import annotations

import copy
import sys
from typing import Any

import numpy as np

from deeplayer import kernels
from deeplayer.backend.models import device_of_model, to, walk
from deeplayer.backend.parameter import Parameter
from deeplayer.backend.validation import checked_rate
from deeplayer.checkpoints.capture import Capture
from deeplayer.checkpoints.restore import Restore
from deeplayer.checkpoints.weights import list_weights
from deeplayer.compiler.guards.plans import Memo
from deeplayer.compiler.replay import Replay
from deeplayer.optimizers.rule import Rule
from deeplayer.replay.step import is_replayable_optimizer
from deeplayer.training.callbacks import Callback, Run
from deeplayer_protocols import Layer, LayerError, flatten, is_replayable, ties, unflatten
from deeplayer_protocols.layer import require_layer


class EMA(Callback):
    """Keeps `average`, a copy of `model` whose weights and running statistics follow
    a ← decay · a + (1 − decay) · w. As in PyTorch, the first update copies them.

    In `fit`'s `callbacks` it follows each update of the optimizer. In a loop of your own, call
    `update()` after each step. Calling it applies the average.

    >>> import deeplayer as dl
    >>> layer = dl.Dense(1, 1, bias=False, initializer=dl.Constant(0))
    >>> ema = dl.EMA(layer, decay=0.75)
    >>> for _ in range(2):
    ...     layer.move({"weight": [[4.0]]})
    ...     ema.update()
    >>> ema([[1.0]])
    array([[5.]], dtype=float32)
    """

    _guarded_names = ("model", "average", "decay", "count")

    def __init__(self, model: Layer, decay: float = 0.999) -> None:
        require_layer(model)
        self.model = model
        self.average = copy.deepcopy(model)
        self.decay = checked_rate(decay, "decay")
        self.count = np.zeros((), np.int64)
        """How many updates have been made."""
        self._create_caches()

    def __call__(self, x: Any) -> Any:
        return self.average(x)

    def update(self) -> None:
        if self._has_python_layers.get():
            self._update_attributes()
        self._replay()

    def _create_caches(self) -> None:
        self._replay = Replay(self._update_parameters)
        self._has_python_layers = Memo(self._check_for_python_layers)

    def _check_for_python_layers(self) -> bool:
        return not is_replayable(self.model)

    def _pair_parts(self) -> list[tuple[Any, Any]]:
        live, averaged = dict(walk(self.model)), dict(walk(self.average))
        if live.keys() != averaged.keys():
            changed = sorted(live.keys() ^ averaged.keys())
            raise LayerError(f"the model has changed at {changed} since its EMA was created")
        return [(part, averaged[name]) for name, part in live.items()]

    def _update_parameters(self) -> None:
        [rate] = kernels.update(_advance, [self.count], self.decay)
        for live, averaged in self._pair_parts():
            if isinstance(live, Parameter) and live.dtype.kind == "f":
                kernels.update(_blend, [averaged.value], live.value, rate)
            elif isinstance(live, Parameter):
                kernels.assign(averaged.value, live.value)

    def _update_attributes(self) -> None:
        """Average the weights that hand-written layers keep in plain attributes."""
        rate = 1 - self.decay if self.count else 1.0
        for live, averaged in self._pair_parts():
            weights = list_weights([("", live)] if isinstance(live, Layer) else [])
            for name in {key.partition(".")[0] for key, _ in weights}:
                (old, structure), (new, _) = (flatten(vars(x)[name]) for x in (averaged, live))
                leaves = [
                    (1 - rate) * a + rate * w if _is_float(w) else a
                    for a, w in zip(old, new, strict=True)
                ]
                setattr(averaged, name, unflatten(structure, leaves))

    @property
    def state(self) -> Any:
        captured = Capture(self.average, lenient=True)
        return int(self.count), captured.model, captured.tensors

    @state.setter
    def state(self, state: Any) -> None:
        Restore(self.average, *state[1:], trusted=True).commit("the moving average")
        self.count[...] = state[0]

    def on_start(self, run: Run) -> None:
        optimizer: Any = run.optimizer
        to(self.average, device=device_of_model(self.model))
        self.every_steps = 1
        is_native = is_replayable_optimizer(optimizer) and is_replayable(self.model)
        # With several ranks, running statistics and `BatchNorm`'s weights move after that step.
        if is_native and run.rank_count == 1 and not ties.has_own_move(optimizer.model):
            optimizer.router.observers += (self,)  # The update becomes part of the native step.
            self.every_steps = sys.maxsize

    def on_step(self, run: Run) -> None:
        if not (isinstance(run.optimizer, Rule) and run.optimizer.pending):
            self.update()

    def on_end(self, run: Run) -> None:
        if isinstance(run.optimizer, Rule):
            run.optimizer.router.observers = ()

    on_error = on_end

    def __getstate__(self) -> dict[str, Any]:
        return {name: vars(self)[name] for name in self._guarded_names}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, count=np.array(state["count"]))
        self._create_caches()


def _is_float(value: Any) -> bool:
    return isinstance(value, float) or getattr(value, "dtype", np.dtype(int)).kind == "f"


def _advance(count: Any, decay: Any) -> tuple[Any, Any]:
    return count + 1, np.where(count == 0, 1, 1 - decay)


def _blend(average: Any, weight: Any, rate: Any) -> Any:
    is_copied = (rate == 1) | (average == weight)  # An infinite mask stays as it is.
    return np.where(is_copied, weight, average + rate * (weight - average))
