"""Finds a user's layer that combines steps, which has no state to carry from chunk to chunk."""

from __future__ import annotations

import copy
import math
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import numpy as np

from deeplayer import kernels
from deeplayer.backend.devices import to_host
from deeplayer.backend.models import for_model, walk
from deeplayer.backend.random import preserve_stream
from deeplayer.checkpoints.attributes import is_built_in
from deeplayer_protocols import Lambda, Layer, LayerError, flatten, is_replayable, training
from deeplayer_protocols.errors import brief

_STEP_COUNT = 4
_TOLERANCE = 1e-3  # Relative to the largest output.


def require_stepwise_user_layers(
    model: Layer, x: Any, make_stream: Callable[[Layer], Layer]
) -> None:
    """Refuse a model with user layers if two short chunks, shaped like `x`, differ from the whole.

    The time axis is 1, or 2 for channels-first input, so each that the model accepts is tried.
    """
    suspects = [
        brief(layer)
        for _, layer in walk(model)
        if isinstance(layer, Layer) and (isinstance(layer, Lambda) or not is_built_in(type(layer)))
    ]
    if not suspects or not hasattr(x, "shape"):
        return
    agreements = []
    for axis in range(1, min(len(x.shape), 3)):
        # A model that cannot be copied, or that fails on the probe, gives no evidence.
        with suppress(Exception), kernels.reference(), training(False), preserve_stream():
            subject = model if is_replayable(model) else copy.deepcopy(model)
            agreements.append(_chunks_match_whole(subject, make_stream(subject), x, axis))
    if agreements and not any(agreements):
        raise LayerError(
            f"the model cannot be streamed: {' or '.join(dict.fromkeys(suspects))} combines "
            "steps or reads their positions, so chunks do not give the result of the whole; use "
            "the built-in attention, recurrent and position layers, or call the model on the whole"
        )


def _chunks_match_whole(model: Layer, stream: Layer, x: Any, axis: int) -> bool:
    """Also true if `model` is random or has a state of its own, as nothing can be compared then."""
    shape = [1, *x.shape[1:axis], _STEP_COUNT, *x.shape[axis + 1 :]]
    indices = np.arange(math.prod(shape)).reshape(shape)
    probe = (1 + np.sin(indices) / 2 if x.dtype.kind == "f" else indices > 0).astype(x.dtype)

    def run(layer: Layer, part: Any) -> Any:
        return to_host(flatten(layer(for_model(part.copy(), model)))[0][0])

    whole = run(model, probe)
    if not np.array_equal(whole, run(model, probe)):
        return True
    first, last = (run(stream, part) for part in np.split(probe, 2, axis))
    time_axes = np.flatnonzero(np.not_equal(last.shape, whole.shape))  # None after a `LastStep`.
    streamed = np.concatenate([first, last], time_axes[0]) if len(time_axes) else last
    return bool(abs(streamed - whole).max() <= _TOLERANCE * abs(whole).max())
