"""A run of replayable layers, or one composite, each pass of which is one native call."""

from __future__ import annotations

import weakref
from collections.abc import Callable
from typing import Any

import numpy as np

from deeplayer.backend.random import get_stream_index
from deeplayer.compiler.cpu.llvm.interpreter import compile_layout_key
from deeplayer.compiler.ir.recording import RECORDING
from deeplayer.compiler.ir.structure import holds_only_arrays
from deeplayer.compiler.replay import Replay, require_replayable
from deeplayer.replay.aliasing import copy_aliases
from deeplayer_protocols import Layer, Stages, is_recomputing, is_replayable, is_training


class Fused(Stages, replayable=True):
    """`Stages` whose passes are each traced once for each shape."""

    def __init__(self, layers: tuple[Layer, ...], first_index: int = 0) -> None:
        super().__init__(layers, first_index)
        self._replay, self._get_layout = Replay(self._run_pass), compile_layout_key()

    def apply(self, x: Any, /) -> Any:
        if type(x) is not np.ndarray or RECORDING.get() is not None:
            return self._run("apply", x)
        # A small model takes less time than the general lookup would.
        key = self._get_layout((x,)), is_training(), is_recomputing(), get_stream_index()
        plan = self._replay.shortcuts.get(key)
        if plan is None or not plan.guard():
            return self._replay.run_with_shortcut(key, "apply", x)
        return plan.run(("apply", x))

    def inspectable_apply(self, x: Any, /) -> Any:
        return self._run("inspectable_apply", x)

    def adjustment(self, x: Any, aux: Any, gradient: Any, /) -> Any:
        return self._run("adjustment", x, aux, gradient)

    def parameter_adjustment(self, x: Any, aux: Any, gradient: Any, /) -> Any:
        return self._run("parameter_adjustment", x, aux, gradient)

    def backprop(self, x: Any, aux: Any, gradient: Any, /) -> Any:
        return self._run("backprop", x, aux, gradient)

    def _run(self, method: str, x: Any, *backward: Any) -> Any:
        if can_replay(x, *backward):
            return self._replay(method, x, *backward)
        return getattr(Stages, method)(self, x, *backward)

    def _run_pass(self, method: str, x: Any, *backward: Any) -> Any:
        require_replayable(*self.layers)
        return _run_and_copy_aliases(getattr(Stages, method), self, x, *backward)


class FusedComposite:
    """The plans of a composite that is called alone. It does not keep the layer alive."""

    _guarded_names = ("_layer",)

    def __init__(self, layer: weakref.ref[Layer]) -> None:
        self._layer, self._is_replayable = layer, is_replayable(layer())  # type: ignore[arg-type]
        self._replay = Replay(self._run_pass)

    def run(self, method: Callable[..., Any], *arguments: Any) -> Any:
        if self._is_replayable:
            return self._replay(method, *arguments)
        return method(self._layer(), *arguments)

    def _run_pass(self, method: Callable[..., Any], *arguments: Any) -> Any:
        layer: Any = self._layer()
        require_replayable(layer)
        return _run_and_copy_aliases(method, layer, *arguments)


def can_replay(x: Any, *backward: Any) -> bool:
    """Whether a pass with these arguments may run from a plan."""
    is_data = RECORDING.get() is None and holds_only_arrays(x)
    return is_data and (not backward or holds_only_arrays(backward[-1]))


def _run_and_copy_aliases(method: Callable[..., Any], layer: Layer, x: Any, *backward: Any) -> Any:
    """A pass whose result goes to the caller, who may write into it."""
    result = method(layer, x, *backward)
    if method.__name__ == "inspectable_apply":
        return copy_aliases(result[0], x, result[1]), result[1]
    return copy_aliases(result, x, *backward)
