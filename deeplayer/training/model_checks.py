"""Refuses a run in which the model could not learn."""

from __future__ import annotations

import numpy as np

from deeplayer.backend.devices import is_array, to_host
from deeplayer.backend.models import walk
from deeplayer.backend.parameter import Parameter
from deeplayer.backend.random import preserve_stream
from deeplayer.layers.batch_norm import BatchNorm
from deeplayer.streaming.model import find_streams, restart_streams
from deeplayer.training.data.sources import Arrays, Batches, Source
from deeplayer.training.structure import Parts
from deeplayer_protocols import Layer, LayerError, Optimizer, flatten, training
from deeplayer_protocols.errors import locate
from deeplayer_protocols.function import is_fixed


def require_learnable(model: Layer, optimizer: Optimizer, optimized: Parts | None = None) -> None:
    parts = (part for _, part in optimized or walk(optimizer.model, skip_frozen=True))
    if optimizer.model is not model:
        unfrozen = {id(part) for _, part in walk(model, skip_frozen=True)}
        parts = (part for part in parts if id(part) in unfrozen)
    if not any(map(_can_learn, parts)):
        raise LayerError(
            "nothing can learn: each layer that the optimizer was made for is frozen, has only "
            "parameters with trainable=False, or has no weights"
        )


def _can_learn(layer: Layer | Parameter) -> bool:
    if isinstance(layer, Parameter):
        return layer.trainable
    if (layer._is_composite and layer._replayable) or is_fixed(layer):
        return False
    if not any(isinstance(part, Parameter) for _, part in walk(layer)):
        return True
    # A user's layer may keep other weights in plain attributes.
    attributes = [] if layer._replayable else flatten(list(vars(layer).values()))[0]
    return any(isinstance(value, float) or is_array(value) for value in attributes)


def _find_arrays(source: Source) -> Arrays | None:
    given = source if isinstance(source, Arrays) else source.source
    return (
        given.arrays if isinstance(given, Batches) else given if isinstance(given, Arrays) else None
    )


def require_ordered(source: Source) -> None:
    if (arrays := _find_arrays(source)) is not None and arrays.shuffle:
        raise LayerError(
            "a StreamingModel continues each row of a batch with the same row of the next batch, "
            "so the order matters; pass shuffle=False, or an iterable of chunks"
        )


def require_batch_statistics(model: Layer, source: Source) -> None:
    """Refuse batches of one row if they give a `BatchNorm` one value for each channel."""
    arrays = _find_arrays(source)
    if arrays is None or min(arrays.batch_size, arrays.count) != 1:
        return
    layers = [
        (path, layer)
        for path, layer in walk(model, skip_frozen=True)
        if isinstance(layer, BatchNorm)
    ]
    if not layers:
        return
    statistics = [p for _, p in walk(model) if isinstance(p, Parameter) and not p.trainable]
    before = {id(parameter): parameter.value.copy() for parameter in statistics}
    try:
        with training(), preserve_stream(), restart_streams(find_streams(model)):
            model(next(arrays.feeding(model).batches())[0])
        for path, layer in layers:
            variance = layer.running_var
            if layer.momentum and np.array_equal(variance, to_host(before[id(variance)])):
                problem = (
                    "a batch of 1 row has one value for each channel, so no statistics can be "
                    "measured; use a batch_size of 2 or more, or LayerNorm, or freeze this layer"
                )
                raise locate(LayerError(problem), layer, path)
    finally:
        for parameter in statistics:
            parameter.value = before[id(parameter)]
