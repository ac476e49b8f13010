"""`SegmentedStep`: forward pass, loss, backward pass and update, each compiled where it can be.

All compiled work between two calls of Python code is one native call. With built-in parts alone,
that is the whole step.
"""

from __future__ import annotations

import functools
import itertools
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from deeplayer.compiler.guards.plans import Memo
from deeplayer.compiler.ir.recording import RECORDING
from deeplayer.compiler.replay import require_replayable
from deeplayer.losses.checks import mask_unweighted_rows
from deeplayer.replay.segments import Phase, Schedule, run_phases
from deeplayer_protocols import (
    Chain,
    Layer,
    Learner,
    NoAdjustment,
    Stages,
    calls,
    is_replayable,
    ties,
    training,
)
from deeplayer_protocols.layer import has_declared_methods
from deeplayer_protocols.stages import count_fixed, require_passed_on


def find_chain(model: Layer) -> Chain | None:
    """The chain that `model` is nothing but."""
    if not has_declared_methods(model):
        return None
    if isinstance(model, Learner) and not isinstance(getattr(type(model), "body", None), property):
        return find_chain(model.body)
    return model if isinstance(model, Chain) else None


class _Group(NamedTuple):
    """A run of replayable stages, one other stage at `path`, or for `None` the step's model."""

    layer: Layer | None
    path: str
    is_compiled: bool
    learns: bool = True
    passes_gradient: bool = False


class StepAnalysis(NamedTuple):
    """What follows from the structure of a step's model and optimizer."""

    groups: Sequence[_Group]
    is_update_compiled: bool
    schedules: dict[bool, Schedule]
    """By whether the loss is compiled."""

    @property
    def is_model_compiled(self) -> bool:
        return all(group.is_compiled for group in self.groups)


class SegmentedStep:
    """Subclasses give the loss and the update. `setting` is their own argument for one step."""

    model: Layer

    def __init__(self) -> None:
        self._analysis = Memo(self._analyze)

    def _get_loss(self, loss: Any) -> Layer:
        """The loss, from the form in which it was given to `_run`."""
        raise NotImplementedError

    def _evaluate(self, loss: Layer, prediction: Any, setting: Any) -> tuple[Any, Any]:
        """The loss's report, and the gradient to propagate."""
        raise NotImplementedError

    def _update(self, adjustment: Any, setting: Any) -> Any:
        """Apply the model's adjustment. The result goes to the caller of `_run`."""
        raise NotImplementedError

    def _can_compile_update(self, is_model_compiled: bool) -> bool:
        """Whether `_update` can be traced, leaving the moves of the other layers to Python."""
        composites = (layer for _, layer in ties.walk(self.model) if layer._is_composite)
        return is_model_compiled or (
            all(map(has_declared_methods, composites)) and not ties.has_own_move(self.model)
        )

    def _analyze(self) -> StepAnalysis:
        is_compiled = is_replayable(self.model)
        chain = None if is_compiled else find_chain(self.model)
        groups = list(_group_stages(chain.layers)) if chain else [_Group(None, "", is_compiled)]
        return StepAnalysis(groups, self._can_compile_update(is_compiled), {})

    def _run(
        self, analysis: StepAnalysis | None, x: Any, loss: Any, setting: Any
    ) -> tuple[Any, Any]:
        """One step's report and the result of `_update`. A `loss` that is a layer runs in Python.

        With no `analysis`, the phases are called one by one, as an enclosing trace needs.
        """
        values = {"input": x, "loss": loss, "setting": setting}
        if analysis is None or RECORDING.get() is not None:
            run_phases(_WHOLE_MODEL_PHASES, self, values)
            return values["report"], values["result"]
        is_loss_compiled = type(loss) is tuple
        schedule = analysis.schedules.get(is_loss_compiled)
        if schedule is None:
            phases = _list_phases(analysis.groups, is_loss_compiled, analysis.is_update_compiled)
            schedule = Schedule(self, phases, arrays=["input"], results=["report", "result"])
            analysis.schedules[is_loss_compiled] = schedule
        schedule.run(self, values)
        return values["report"], values["result"]


def _group_stages(stages: Sequence[Layer]) -> Iterator[_Group]:
    first_learner, start = count_fixed(stages), 0
    for is_compiled, members in itertools.groupby(stages, is_replayable):
        for run in [tuple(members)] if is_compiled else [(member,) for member in members]:
            layer, path = (Stages(run, start), "") if is_compiled else (run[0], str(start))
            stop = start + len(run)
            yield _Group(layer, path, is_compiled, first_learner < stop, first_learner < start)
            start = stop


def _list_phases(
    groups: Sequence[_Group], is_loss_compiled: bool, is_update_compiled: bool
) -> list[Phase]:
    is_mask_compiled = is_loss_compiled and groups[0].is_compiled
    forward = [Phase(_mask_input, ("input", "loss"), ("x0",), is_mask_compiled, ())]
    backward: list[Phase] = []
    for index, group in enumerate(groups):
        x, y, aux = f"x{index}", f"x{index + 1}", f"aux{index}"
        options = group.is_compiled, None if group.layer is None else (group.layer,)
        forward.append(Phase(functools.partial(_run_forward, group), (x,), (y, aux), *options))
        inputs, outputs = (x, aux, f"d{y}"), (f"adjustment{index}", f"d{x}")
        backward.append(Phase(functools.partial(_run_backward, group), inputs, outputs, *options))
    prediction = f"x{len(groups)}"
    inputs, outputs = ("loss", prediction, "setting"), ("report", f"d{prediction}")
    loss = Phase(_run_loss, inputs, outputs, is_loss_compiled)
    adjustments = [phase.outputs[0] for phase in backward]
    update = functools.partial(_run_update, groups)
    last = Phase(update, ("setting", *adjustments), ("result",), is_update_compiled)
    return [*forward, loss, *reversed(backward), last]


def _mask_input(step: SegmentedStep, x: Any, loss: Any) -> tuple[Any]:
    return (mask_unweighted_rows(x, step._get_loss(loss)),)


def _run_forward(group: _Group, step: SegmentedStep, x: Any) -> tuple[Any, Any]:
    layer = step.model if group.layer is None else group.layer
    require_replayable(layer)
    with training():
        return calls.inspectable_apply(layer, group.path, x)


def _run_loss(step: SegmentedStep, loss: Any, prediction: Any, setting: Any) -> tuple[Any, Any]:
    layer = step._get_loss(loss)
    require_replayable(layer)
    with training():
        return step._evaluate(layer, prediction, setting)


def _run_backward(
    group: _Group, step: SegmentedStep, x: Any, aux: Any, gradient: Any
) -> tuple[Any, Any]:
    layer = step.model if group.layer is None else group.layer
    with training():
        if group.passes_gradient:
            adjustment, gradient = calls.adjustment(layer, group.path, x, aux, gradient)
            require_passed_on(layer, group.path, x, gradient)
            return adjustment, gradient
        if group.learns:
            return calls.parameter_adjustment(layer, group.path, x, aux, gradient), None
    return (NoAdjustment(),) * len(layer.children()) if _is_run(group) else NoAdjustment(), None


def _run_update(
    groups: Sequence[_Group], step: SegmentedStep, setting: Any, *adjustments: Any
) -> tuple[Any]:
    if groups[0].layer is None:
        return (step._update(adjustments[0], setting),)
    pairs = zip(groups, adjustments, strict=True)
    joined = tuple(part for group, own in pairs for part in (own if _is_run(group) else [own]))
    return (step._update(joined, setting),)


def _is_run(group: _Group) -> bool:
    return group.is_compiled and group.layer is not None


_WHOLE_MODEL_PHASES = _list_phases([_Group(None, "", False)], False, False)
