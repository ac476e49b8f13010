"""What `fit` reads from a model's structure. Walking a small model costs as much as its epoch."""

from __future__ import annotations

from typing import Any, NamedTuple

from deeplayer.backend.models import walk
from deeplayer.layers.embedding import Embedding
from deeplayer.replay.phases import StepAnalysis
from deeplayer.replay.step import TrainingStep

type Parts = list[tuple[str, Any]]


class Structure(NamedTuple):
    analysis: StepAnalysis
    has_embedding: bool
    optimized_parts: Parts
    """The layers and parameters of the optimizer's model that are not frozen, with their names."""


def get_structure(step: TrainingStep) -> Structure:
    """A compiled model's is cached for as long as the guard of the step's analysis holds."""
    analysis, structure = step._analysis.get(), vars(step).get("_structure")
    if structure is None or structure.analysis is not analysis:
        has_embedding = any(isinstance(part, Embedding) for _, part in walk(step.model))
        parts = list(walk(step.optimizer.model, skip_frozen=True))
        structure = Structure(analysis, has_embedding, parts)
        if analysis.is_model_compiled:
            vars(step)["_structure"] = structure
    return structure
