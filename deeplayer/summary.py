"""`summary`: a table of a model's stages, found by watching one forward pass."""

from __future__ import annotations

import copy
import math
from typing import Any, NamedTuple

import numpy as np

from deeplayer.backend.models import for_model, walk
from deeplayer.backend.parameter import Parameter
from deeplayer.backend.random import preserve_stream
from deeplayer.editing.traversal import list_held
from deeplayer_protocols import Chain, Frozen, Layer, Learner, Repeat, flatten, training
from deeplayer_protocols.errors import brief
from deeplayer_protocols.function import is_fixed
from deeplayer_protocols.layer import require_layer
from deeplayer_protocols.trees import outline
from deeplayer_protocols.watch import Call, watch


class Stage(NamedTuple):
    """One row of a summary. `parameters` counts what is inside too, and tied weights once."""

    path: str
    depth: int
    layer: str
    output: str
    parameters: int
    frozen: bool
    tied: bool


class Summary(str):
    """The table as text, with its rows in `stages` and its totals in `parameters` and `frozen`."""

    stages: list[Stage]
    parameters: int
    frozen: int

    def __repr__(self) -> str:
        return str(self)


def summary(model: Layer, example: Any) -> Summary:
    """Tabulate each stage's output shape, its number of parameters and whether it is frozen.

    The model is left as it was. A layer that declares no `Parameter` is counted by the size of its
    adjustment.

    >>> import deeplayer as dl, numpy as np
    >>> dl.summary(dl.Dense(4, 8).frozen() >> dl.Tanh() >> dl.Dense(8, 2), np.ones((5, 4)))
    Stage  Layer        Output  Parameters
    0      Dense(4, 8)  (5, 8)          40  frozen
    1      Tanh()       (5, 8)           0
    2      Dense(8, 2)  (5, 2)          18
    58 parameters: 18 trainable, 40 frozen
    """
    require_layer(model)
    root = Call(model, for_model(example, model))
    with preserve_stream(), training(False):
        watch(root, shared=[part for _, part in walk(model) if isinstance(part, Parameter)])
        counter = _ParameterCounter(model)
        counter.add_stages(root, depth=0, frozen=False, listed=True)
    stages, total = counter.stages, counter.total
    trainable = sum(counter.sizes[key] for key in counter.live)
    totals = f"{total:,} parameters: {trainable:,} trainable, {total - trainable:,} frozen"
    result = Summary("\n".join([*_format_table(stages), totals]))
    result.stages, result.parameters, result.frozen = stages, total, total - trainable
    return result


class _ParameterCounter:
    """Counts each set of weights once, by the identity of what holds it."""

    def __init__(self, model: Layer) -> None:
        self.unfrozen = {id(part) for _, part in walk(model, skip_frozen=True)}
        self.sizes: dict[int, int] = {}
        self.live: set[int] = set()
        self.total = 0
        self.stages: list[Stage] = []

    def add_stages(self, call: Call, depth: int, frozen: bool, listed: bool) -> None:
        layer = call.layer
        frozen = frozen or isinstance(layer, Frozen) or id(layer) not in self.unfrozen
        inner = call.inner if layer.children() else []
        # A chain that is the whole of what holds it adds nothing, and so gets no row of its own.
        is_plain = type(layer) is Chain or isinstance(layer, Learner)
        if inner and (isinstance(layer, Frozen) or (is_plain and listed)):
            for child in inner:
                self.add_stages(child, depth, frozen, listed and child.path == call.path)
            return
        own = _count_sizes(list_held(layer, Parameter)) if inner else _count_weights(call)
        name = type(layer).__name__ if inner else brief(layer, 60)
        name += f" x {layer.times}" if isinstance(layer, Repeat) and inner else ""
        is_tied = any(key in self.sizes for key in own)
        stage = Stage(call.path, depth, name, _format_shape(call.output), 0, frozen, is_tied)
        row_index, total_before = len(self.stages), self.total
        self.stages.append(stage)
        self.total += sum(size for key, size in own.items() if key not in self.sizes)
        self.sizes |= own
        if not frozen:
            self.live.update(key for key in own if key in self.unfrozen)
        for child in inner:
            self.add_stages(child, depth + 1, frozen, child.path == call.path)
        self.stages[row_index] = stage._replace(parameters=self.total - total_before)


def _count_sizes(named: list[tuple[str, Parameter]]) -> dict[int, int]:
    return {id(part): math.prod(part.shape) for _, part in named if part.trainable}


def _count_weights(call: Call) -> dict[int, int]:
    declared = [(name, part) for name, part in walk(call.layer) if isinstance(part, Parameter)]
    if declared or is_fixed(call.layer):
        return _count_sizes(declared)
    twin = copy.deepcopy(call.layer)
    result, aux = twin.inspectable_apply(call.input)
    try:
        adjustment = twin.parameter_adjustment(call.input, aux, result)
    except (AttributeError, TypeError, ValueError, NotImplementedError):
        return {}  # the result cannot stand in for its own gradient, which has another type
    return {id(call.layer): sum(int(np.size(leaf)) for leaf in flatten(adjustment)[0])}


def _format_shape(value: Any) -> str:
    shape = getattr(value, "shape", None)
    return outline(value) if shape is None else str(tuple(shape))


def _format_table(stages: list[Stage]) -> list[str]:
    rows = [("Stage", "Layer", "Output", "Parameters", "")]
    for stage in stages:
        notes = ", ".join(note for note in ("frozen", "tied") if getattr(stage, note))
        name = "  " * stage.depth + stage.layer
        rows.append((stage.path, name, stage.output, f"{stage.parameters:,}", notes))
    a, b, c, d, _ = (max(map(len, column)) for column in zip(*rows, strict=True))
    return [f"{r[0]:<{a}}  {r[1]:<{b}}  {r[2]:<{c}}  {r[3]:>{d}}  {r[4]}".rstrip() for r in rows]
