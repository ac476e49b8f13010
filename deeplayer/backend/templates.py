"""Which parameters of a `Learner`'s class-level `body` each instance draws afresh."""

from __future__ import annotations

from typing import Any

from deeplayer.backend.models import walk
from deeplayer.backend.parameter import Parameter
from deeplayer_protocols import Frozen
from deeplayer_protocols.values import renew


@renew.register(list)
def redraw_parameters(copies: list[Any], class_created_at: int, /) -> None:
    """Redraw each parameter that still holds its initializer's values.

    Weights may have been trained against random ones that never moved. So beside any changed
    weights, those that are frozen, or were in use before the class existed, are kept.
    """
    parameters = [part for part in copies if isinstance(part, Parameter)]
    untouched = [parameter for parameter in parameters if parameter.holds_first_draw()]
    kept: set[object] = set()
    # Parameters that were made from values, such as a norm's, show no training.
    if sum(hasattr(parameter, "_seed") for parameter in parameters) > len(untouched):
        frozen = walk([part for part in copies if isinstance(part, Frozen)])
        kept = {part for _, part in frozen if isinstance(part, Parameter)}
        kept |= {p for p in untouched if not p.trainable or p._drawn_at < class_created_at}
    for parameter in untouched:
        if parameter._array is None or parameter not in kept:
            parameter.redraw()
