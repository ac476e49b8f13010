"""A model's output for many examples, a batch at a time."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

import numpy as np

from deeplayer.backend.models import for_model
from deeplayer.streaming.model import choose_batch_size
from deeplayer.training.data.columns import ColumnNames
from deeplayer.training.data.examples import (
    copy_examples,
    count_examples,
    join_examples,
    slice_examples,
)
from deeplayer.training.data.sources import Arrays, Stream, is_stream
from deeplayer_protocols import Layer, ShapeError, flatten, map_leaves, training
from deeplayer_protocols.layer import require_layer


def predict(model: Layer, x: Any, *, batch_size: int | None = None) -> Any:
    """`model(x)` outside the training mode, with only one batch's temporaries in memory.

    `x` may also be an iterable of batches other than a list. Their results are joined. `Batches`
    is read in order. By default a batch has 256 rows, or all of them for a `StreamingModel`.

    >>> import deeplayer as dl, numpy as np
    >>> dl.predict(dl.Dense(3, 2), np.ones((1000, 3))).shape
    (1000, 2)
    """
    require_layer(model)
    if type(getattr(x, "sampler", None)).__name__ == "RandomSampler":
        raise ValueError(
            "x is a DataLoader with shuffle=True, so the predictions would be in a random order; "
            "pass one with shuffle=False"
        )
    columns, batch_size = ColumnNames(model), choose_batch_size(model, batch_size)
    source = (
        Stream(x, columns, "x") if is_stream(x) else Arrays({"x": x}, batch_size, False, columns)
    )
    batches: Iterable[Any] = source.feeding(model).batches()
    if isinstance(source, Arrays) and not source.count:
        batches = [for_model(slice_examples(source.data, 0, 0), model)]
    parts, result, start = [], None, 0
    for (batch,) in batches:
        with training(False):
            part = model(batch)
        if source.count is None or not all(type(a) is np.ndarray for a in flatten(part)[0]):
            parts.append(part if source.count is not None else copy_examples(part))
            continue
        stop = start + count_examples(x=batch, output=part)
        if result is None:
            result = map_leaves(lambda a: np.empty((source.count, *a.shape[1:]), a.dtype), part)
        map_leaves(np.copyto, slice_examples(result, start, stop), part)
        start = stop
    if result is None and not parts:
        raise ShapeError("the iterable gave no examples to predict for")
    return join_examples(parts) if parts else result
