"""A model frozen into a function, for the quickest inference."""

from __future__ import annotations

import copy
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from deeplayer.backend.random import get_stream_index
from deeplayer.backend.recording import RECORDING
from deeplayer.compiler.ir.structure import holds_only_arrays
from deeplayer.compiler.replay import require_replayable
from deeplayer.compiler.traced import Traced
from deeplayer.replay.column_order import require_column_order
from deeplayer_protocols import Layer, is_replayable, training
from deeplayer_protocols.layer import require_layer


def compile[I, O](model: Layer[I, O, Any, Any, Any, Any]) -> Callable[[I], O]:
    """A function that gives what `model` gives now, outside the training mode.

    It is a snapshot: it has its own copy of the weights, and later training does not reach it. So
    work that depends on them alone, such as repacking, is done once and not on every call.

    >>> import deeplayer as dl, numpy as np
    >>> infer = dl.compile(dl.Dense(3, 2) >> dl.ReLU())
    >>> infer(np.ones((1, 3))).shape
    (1, 2)
    """
    require_layer(model)
    return _Compiled(copy.deepcopy(model))


class _Compiled:
    """A class and not a closure, so that it can be pickled for another process."""

    def __init__(self, snapshot: Layer) -> None:
        self._snapshot, self._infer = snapshot, partial(_infer, snapshot)
        self._replay = Traced(self._infer, constant=True) if is_replayable(snapshot) else None

    def __call__(self, x: Any) -> Any:
        replay = self._replay
        if replay is None or not holds_only_arrays(x):
            return self._infer(x)
        if type(x) is not np.ndarray or RECORDING.get() is not None:
            require_column_order(self._snapshot, x)
            return replay(x)
        key = x.shape, x.strides, x.dtype, get_stream_index()
        plan = replay.shortcuts.get(key)
        if plan is None or not plan.guard():
            return replay.run_with_shortcut(key, x)
        return plan.run((x,))

    def __reduce__(self) -> tuple[Any, ...]:
        return _Compiled, (self._snapshot,)


def _infer(model: Layer, x: Any) -> Any:
    require_replayable(model)
    with training(False):
        return model(x)
