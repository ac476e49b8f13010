"""The one layer that an optimizer moves, from one model or several."""

from __future__ import annotations

from collections.abc import Sequence

from deeplayer.layers.wiring import Parallel
from deeplayer_protocols import Layer
from deeplayer_protocols.layer import require_layer

type Models = Layer | Sequence[Layer]
"""A list of models takes a tuple of their adjustments, and their names start with their index."""


def join_models(models: Models) -> Layer:
    if isinstance(models, list | tuple) and models:
        return Parallel(*models)
    require_layer(models)
    return models  # type: ignore[return-value]
