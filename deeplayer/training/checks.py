"""Finds bad data before the first update, so that an error leaves the model as it was."""

from __future__ import annotations

import functools
import math
from typing import Any

import numpy as np

from deeplayer.backend.devices import array_module, is_array, move_to_same_device, to_host
from deeplayer.backend.models import for_model, walk
from deeplayer.backend.parameter import Parameter
from deeplayer.kernels.sequences.corpus import Corpus
from deeplayer.losses.factories import (
    LossFactory,
    WeightedTargets,
    binds_sample_weights,
    is_replayable_factory,
    make_loss,
    require_weights_parameter,
)
from deeplayer.replay.step import TrainingStep
from deeplayer.training.data.examples import slice_examples
from deeplayer.training.data.sources import Arrays, Source
from deeplayer.training.structure import get_structure
from deeplayer_protocols import Layer, LayerError, flatten, is_replayable, map_leaves, training

_ELEMENTS_AT_ONCE = 1 << 18


def check_data(step: TrainingStep, source: Source, validation_source: Source | None) -> None:
    """Check every target against the model's output. That needs the output's shape, which for a
    user's layers is known only once the first batch has gone through them."""
    model, loss, structure = step.model, step.loss, get_structure(step)
    is_compiled = structure.analysis.is_model_compiled
    for each in filter(None, (source, validation_source)):
        if isinstance(each, Arrays) and each.count:
            if structure.has_embedding:
                _check_words(model, each.data[0])
            if each is validation_source or is_compiled:
                _check_targets(loss, _predict_first_row(model, each.data[0]), each)
    if not isinstance(source, Arrays) or is_compiled:
        return
    statistics = [
        (p, p.value.copy()) for _, p in walk(model) if isinstance(p, Parameter) and not p.trainable
    ]

    def check(prediction: Any) -> None:
        step.on_prediction = None
        try:
            _check_targets(loss, prediction, source)
        except ValueError:
            for parameter, value in statistics:
                parameter.value = value
            raise

    step.on_prediction = check


def require_sample_weights(loss: LossFactory, source: Source) -> None:
    """Refuse weights that are fixed in `loss`, as they would not follow their rows into batches."""
    is_fixed = binds_sample_weights(loss)
    if isinstance(source, Arrays):
        if type(source.data[1]) is WeightedTargets:
            require_weights_parameter(loss)
        elif not source.shuffle and source.count <= source.batch_size:
            return
        if source.count > 1 and not is_fixed and not is_replayable_factory(loss):
            weights = getattr(make_loss(loss, source.get_rows(1, 0, 1)), "sample_weights", None)
            is_fixed = getattr(weights, "shape", ())[:1] not in ((), (1,))
    if is_fixed:
        raise LayerError(
            "loss gives every batch the same sample_weights, whichever rows it has; pass them as "
            "fit(sample_weights=) or evaluate(sample_weights=), or as a third item of each batch"
        )


def _check_words(model: Layer, x: Any) -> None:
    """Show the model the examples with the extreme words. Whichever way an input goes to an
    `Embedding`, that refuses one of these if it would refuse any."""
    rows = sorted({row for leaf in flatten(x)[0] for row in _extreme_rows(leaf)})
    with training(False):
        for row in rows:
            model(for_model(slice_examples(x, row, row + 1), model))


def _extreme_rows(leaf: Any) -> list[int]:
    words = leaf.values if isinstance(leaf, Corpus) else leaf
    if not is_array(words) or not words.size:
        return []
    indices = [words.argmin(), words.argmax()]
    if words.dtype.kind == "f" and words.ndim <= 2 - isinstance(leaf, Corpus):
        indices.append((words != np.floor(words)).argmax())
    rows = np.unravel_index(list(map(int, indices)), words.shape)[0]
    if isinstance(leaf, Corpus):
        rows = np.searchsorted(to_host(leaf.starts), rows, side="right") - 1
    return list(map(int, rows))


def _predict_first_row(model: Layer, x: Any) -> Any:
    with training(False):
        return model(for_model(slice_examples(x, 0, 1), model))


def _check_targets(loss: LossFactory, prediction: Any, source: Arrays) -> None:
    """Show a built-in loss all the targets, beside zeros that are shaped like `prediction`."""
    outputs = flatten(prediction)[0]
    if not outputs or not all(is_array(output) and output.ndim for output in outputs):
        return
    if not is_replayable(make_loss(loss, source.get_rows(1, 0, 1))):
        return
    row_size = sum(math.prod(output.shape[1:]) for output in outputs)
    chunk_size = max(1, _ELEMENTS_AT_ONCE // max(1, row_size))
    for start in range(0, source.count, chunk_size):
        row_count = min(chunk_size, source.count - start)
        zeros = map_leaves(functools.partial(_make_zeros, row_count), prediction)
        y = move_to_same_device(source.get_rows(1, start, start + chunk_size), outputs[0])
        make_loss(loss, y)(zeros)


def _make_zeros(row_count: int, output: Any) -> Any:
    zero = array_module(output).zeros((), output.dtype)
    return np.broadcast_to(zero, (row_count, *output.shape[1:]))
