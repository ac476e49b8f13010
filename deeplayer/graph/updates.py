"""One native call for a whole update of a model's own parameters."""

from __future__ import annotations

from typing import Any

import numpy as np

from deeplayer.compiler.replay import Replay
from deeplayer.derivatives.moves import add_to, parse_changes
from deeplayer.graph.gradients import Pieces
from deeplayer.graph.model import Model
from deeplayer.graph.tensor import Parameter
from deeplayer.kernels.sequences.sparse import summed
from deeplayer.replay.step import is_plain_rule


class Update:
    """`rule.step(take_adjustment(model))`, for a plain `Model` with no layers.

    With one example to a step, the bookkeeping would take longer than all the arithmetic. The
    weights are the replay's arguments, since a program may give a parameter new `data` at any time.
    """

    _guarded_names = ("rule",)

    def __init__(self, rule: Any) -> None:
        self.rule = rule
        self._stamp: list[Any] = []
        self._own: dict[str, Parameter] = {}
        self._replay = Replay(self._step)

    def run(self) -> bool:
        """Make the update if it can be made this way, and say whether it was."""
        model: Any = self.rule.model
        if type(model) is not Model or not is_plain_rule(self.rule):
            return False
        stamp = [len(model.layers), len(vars(model)), *[p.trainable and p for p in model.params]]
        if stamp != self._stamp:
            self._stamp, self._own = stamp, model.own_parameters()
            self._has_no_layers = len(model.children()) == 1
            self._replay.clear_plans()
        if not (self._has_no_layers and self.rule.router.traces_whole):
            return False
        arguments: list[Any] = []
        for parameter in self._own.values():
            gradient = parameter._grad
            if type(gradient) is not np.ndarray:
                gradient = (
                    gradient.padded() if type(gradient) is Pieces else parameter.compact_grad()
                )
            arguments += parameter.data, gradient
        self.rule.prepare(1)
        self._replay(self.rule.phase, *arguments)
        for parameter in self._own.values():
            parameter._grad = None
        return True

    def _step(self, updates: bool, *arguments: Any) -> None:
        weights = dict(zip(self._own, arguments[::2], strict=True))
        gradients = {
            name: summed(*gradient) if type(gradient) is tuple else gradient
            for name, gradient in zip(self._own, arguments[1::2], strict=True)
        }
        moves = self.rule.router.moves((parse_changes(self._own, gradients),), updates)
        for name, change in moves[0].items() if moves else ():
            add_to(weights[name], change)
