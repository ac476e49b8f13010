"""What a loss requires of the model before it, and of that model's input."""

from __future__ import annotations

from typing import Any

import numpy as np

from deeplayer import kernels
from deeplayer.backend.devices import is_array
from deeplayer.compiler.ir.expressions import unchanged
from deeplayer.compiler.ir.tracer import Tracer
from deeplayer.layers.activations import Sigmoid
from deeplayer.layers.checkpointed import Checkpointed
from deeplayer.layers.dropout import Dropout
from deeplayer.layers.per_token import PerToken
from deeplayer.layers.reshaping import Flatten, Reshape
from deeplayer.layers.softmax import LogSoftmax, Softmax
from deeplayer.losses.cross_entropy import CrossEntropy
from deeplayer.losses.ctc import CTCLoss
from deeplayer.losses.elementwise import BinaryCrossEntropy
from deeplayer.losses.focal import FocalLoss
from deeplayer.losses.kl_divergence import KLDivergence
from deeplayer.losses.multiple import LossSum
from deeplayer.losses.token_loss import TokenLoss
from deeplayer_protocols import Branches, Chain, Frozen, Layer, LayerError, Learner, map_leaves

# The stages whose output each loss would mistake for logits. Log-probabilities are softmax logits.
_NOT_LOGITS: dict[type, tuple[type, ...]] = {
    CrossEntropy: (Sigmoid, Softmax),
    KLDivergence: (Sigmoid, Softmax),
    FocalLoss: (Sigmoid, Softmax),
    CTCLoss: (Sigmoid, Softmax),
    BinaryCrossEntropy: (Sigmoid, Softmax, LogSoftmax),
}
_SEQUENTIAL = (Chain, Learner, Frozen, PerToken, Checkpointed)
_TRANSPARENT = (Flatten, Reshape, Dropout)


def require_logits(model: Layer, loss: Layer) -> None:
    """Refuse a model whose last stage gives probabilities to a loss that takes logits."""
    if isinstance(loss, TokenLoss):
        return require_logits(model, loss.inner)
    if isinstance(loss, LossSum):
        stage = _find_last_stage(model)
        branches = stage.children() if isinstance(stage, Branches) else ()
        for branch, part in zip(branches, loss.children(), strict=False):
            require_logits(branch, part)
    elif type(loss) in _NOT_LOGITS:
        stage = _find_last_stage(model)
        if type(stage) in _NOT_LOGITS[type(loss)]:
            raise LayerError(
                f"{type(loss).__name__} takes logits, but the model ends in {stage!r}; remove that "
                f"stage for training, and predict with model >> {stage!r}"
            )


def _find_last_stage(layer: Layer) -> Layer | None:
    """The last stage that changes values, if there is one."""
    if isinstance(layer, _SEQUENTIAL) and layer._keeps_forward:
        stages = map(_find_last_stage, reversed(layer.children()))
        return next((stage for stage in stages if stage is not None), None)
    return None if type(layer) in _TRANSPARENT else layer


def mask_unweighted_rows(x: Any, loss: Layer) -> Any:
    """`x` with 0 for each NaN or infinity in a row whose sample weight is 0.

    The loss's derivative is 0 there, but 0 · NaN would still reach the weights' gradients.
    """
    weights: Any = getattr(loss, "sample_weights", None)
    if not isinstance(weights, Tracer) and not is_array(weights):
        return x
    shape = np.shape(weights)

    def mask_leaf(leaf: Any) -> Any:
        is_float = (isinstance(leaf, Tracer) or is_array(leaf)) and leaf.dtype.kind == "f"
        if not is_float or not shape or leaf.shape[:1] != shape[:1]:
            return leaf
        # Weights along a further axis, such as time, mask whole tokens if the input has that axis.
        axis_count = len(shape) if leaf.shape[: len(shape)] == shape else 1
        axes = tuple(range(axis_count, len(shape)))
        totals = kernels.reduce(np.add, unchanged, weights, axis=axes) if axes else weights
        expanded = totals[..., *(None,) * (leaf.ndim - axis_count)]
        dtype = np.promote_types(leaf.dtype, np.float32)
        return kernels.elementwise(_zero_unweighted, leaf, expanded, dtype=dtype)

    return map_leaves(mask_leaf, x)


def _zero_unweighted(x: Any, weight: Any) -> Any:
    return np.where((weight != 0) | np.isfinite(x), x, 0)
