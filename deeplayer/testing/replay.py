"""The law that a layer gives the same in a pipeline, where it is replayed, as it does alone."""

from __future__ import annotations

from contextlib import nullcontext
from typing import Any

from deeplayer.compiler.guards.bytecode import is_library_module
from deeplayer.compiler.reference import reference
from deeplayer.testing.coordinates import numbers, reals
from deeplayer.testing.laws import Pass
from deeplayer.testing.report import require_equal
from deeplayer.testing.subject import reporting
from deeplayer_protocols import Chain, Fork, is_replayable, ties

LAW = "a replay agrees with the layer's own methods"


def check_replay(done: Pass) -> None:
    """Compare the call that traces, and a later one with another random state."""
    subject = done.subject
    layer, pipeline = subject.layer, Chain(subject.layer)
    classes = (type(part) for _, part in ties.walk(layer))
    if not is_replayable(layer) or all(is_library_module(cls.__module__) for cls in classes):
        return

    def run_passes(model: Any) -> list[tuple[Any, Any, Any]]:
        subject.reset()
        outcomes = []
        for _ in range(2):
            result, aux = model.inspectable_apply(done.x)
            adjustment, gradient = model.adjustment(done.x, aux, done.gradient)
            adjustment = adjustment[0] if model is pipeline else adjustment
            outcomes.append((numbers(result), reals(adjustment), reals(gradient)))
        return outcomes

    with reporting(LAW, "the replay"):
        replayed = run_passes(pipeline)
    with reference() if isinstance(layer, Fork) else nullcontext():  # It is replayed alone too.
        direct = run_passes(layer)
    for actual, expected in zip(replayed, direct, strict=True):
        names = "the result", "the adjustment", "the input gradient"
        for name, ours, theirs in zip(names, actual, expected, strict=True):
            require_equal(LAW, name, ("the replay gives", ours), ("the layer alone gives", theirs))
