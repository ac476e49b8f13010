"""Connectionist temporal classification (Graves et al., 2006)."""

from __future__ import annotations

from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from deeplayer import kernels
from deeplayer.backend.devices import move_to_same_device, to_host
from deeplayer.backend.validation import whole_number
from deeplayer.compiler.ir.inputs import as_array, optional_array
from deeplayer.derivatives.objectives import objective
from deeplayer.derivatives.transforms import scan, stop_gradient
from deeplayer.kernels.sequences.ragged import Ragged
from deeplayer.losses.classification import as_target
from deeplayer_protocols import Array, Loss, ShapeError

_LOG_ZERO = -1e30  # It is finite, so that impossible states have a gradient of 0 and not NaN.
_LENGTH_MULTIPLE = 8  # Padded lengths are rounded up to it, so that few shapes are traced.


class CTCLoss(Loss[Any]):
    """−log of the probability of all alignments of each label sequence, divided by its length and
    averaged over the batch, as in PyTorch.

    It takes logits or log-probabilities as (batch, steps, classes), with any `input_lengths`, or as
    a `Ragged`. `targets` is a `Ragged`, or (batch, length) padded with −1. A sequence with too few
    steps for its labels is an error, or with `zero_infinity` has loss 0.

    >>> import deeplayer as dl, numpy as np
    >>> round(dl.CTCLoss([[1, -1]])(np.zeros((1, 2, 2))), 4)  # 3 of the 4 paths spell "1"
    0.2877
    """

    def __init__(
        self,
        targets: ArrayLike | Ragged,
        *,
        input_lengths: ArrayLike | None = None,
        blank: int = 0,
        zero_infinity: bool = False,
        sample_weights: ArrayLike | None = None,
    ) -> None:
        self.targets = targets if isinstance(targets, Ragged) else as_target(targets, "the targets")
        self.input_lengths = optional_array(input_lengths, "input_lengths")
        self.blank, self.zero_infinity = whole_number(blank, "blank", 0), bool(zero_infinity)
        self.sample_weights = optional_array(sample_weights, "the sample weights")

    def inspectable_apply(self, logits: Any, /) -> tuple[float, Any]:
        is_ragged = isinstance(logits, Ragged)
        x = (
            logits.padded(_round_up(logits.longest))
            if is_ragged
            else as_array(logits, "the logits")
        )
        if x.ndim != 3 or self.blank >= x.shape[2]:
            raise ShapeError(
                f"the logits must have shape (batch, steps, classes) with more than {self.blank} "
                f"classes, got {logits.shape if is_ragged else x.shape}"
            )
        labels, label_counts = self._pad_labels(x.shape)
        step_counts = self._count_steps(logits.lengths if is_ragged else None, x.shape)
        weights = np.ones(len(x)) if self.sample_weights is None else to_host(self.sample_weights)
        if weights.shape != (len(x),) or not (np.isfinite(weights) & (weights >= 0)).all():
            raise ShapeError(f"sample_weights must be {len(x)} finite numbers ≥ 0, got {weights}")
        weights = weights / (weights.sum() or 1) / np.maximum(label_counts, 1)

        # A state is a label, or the blank before or after one. Equal labels need a blank between.
        states = np.full((len(x), 2 * labels.shape[1] + 1), self.blank)
        states[:, 1::2] = labels
        can_skip = (states != self.blank) & (states != np.roll(states, 2, 1))
        needed = label_counts + ((states != self.blank) & ~can_skip).sum(1)
        is_short = (step_counts < needed) & (weights > 0)
        if is_short.any() and not self.zero_infinity:
            index = is_short.argmax()
            raise ShapeError(
                f"the labels of sequence {index} need {needed[index]} steps, but it has "
                f"{step_counts[index]}; zero_infinity=True skips such sequences"
            )
        weights[is_short] = 0
        is_live = np.arange(x.shape[1]) < np.where(weights > 0, step_counts, 0)[:, None]
        is_final = abs(np.arange(states.shape[1]) - (2 * label_counts[:, None] - 0.5)) < 1
        target = move_to_same_device((states, can_skip, is_live, is_final, weights), x)
        value, derivative = _sum_alignments(target).inspectable_apply(x)
        return value, logits.unpadded(derivative) if is_ragged else derivative

    def _pad_labels(self, shape: tuple[int, ...]) -> tuple[Array, Array]:
        """The labels, with blanks after each sequence's own, and how many each has."""
        targets = to_host(self.targets)
        if len(targets.shape) != 2 or len(targets) != shape[0]:
            raise ShapeError(
                f"for logits of shape {shape} the targets must have shape ({shape[0]}, length), "
                f"got {targets.shape}"
            )
        if not isinstance(targets, Ragged):
            targets = Ragged(targets[targets != -1], (targets != -1).sum(1))
        values = targets.values
        is_invalid = (
            (values == self.blank) | (values < 0) | (values >= shape[2]) | (values % 1 != 0)
        )
        if is_invalid.any():
            raise ShapeError(
                f"label {values[is_invalid][0]} is not a class under {shape[2]} other than the "
                f"blank, {self.blank}; pad the targets with -1"
            )
        is_label = np.arange(_round_up(targets.lengths.max(initial=1))) < targets.lengths[:, None]
        labels = np.full(is_label.shape, self.blank)
        labels[is_label] = targets.values
        return labels, targets.lengths

    def _count_steps(self, ragged_lengths: Array | None, shape: tuple[int, ...]) -> Array:
        most = np.full(shape[0], shape[1]) if ragged_lengths is None else to_host(ragged_lengths)
        counts: Array = most if self.input_lengths is None else to_host(self.input_lengths)
        if counts.shape != most.shape or not ((counts >= 0) & (counts <= most)).all():
            raise ShapeError(f"input_lengths must lie from 0 to {most}, got {counts}")
        return counts


def _round_up(length: int) -> int:
    return -(-int(length) // _LENGTH_MULTIPLE) * _LENGTH_MULTIPLE


@objective
def _sum_alignments(logits: Any, target: Any) -> Any:
    """The forward recursion, over the log-probability that each prefix ends in each state."""
    states, can_skip, is_live, is_final, weights = target
    log_probabilities = kernels.log_softmax(np.where(is_live[..., None], logits, 0), -1)
    emissions = log_probabilities[np.arange(len(states))[:, None], :, states].transpose(2, 0, 1)
    skip_costs = np.where(can_skip, 0, _LOG_ZERO)

    def advance(alpha: Any, step: Any) -> tuple[Any, None]:
        emission, is_counted = step
        padded = np.pad(alpha, ((0, 0), (2, 0)), constant_values=_LOG_ZERO)
        stay, follow, skip = alpha, padded[:, 1:-1], padded[:, :-2] + skip_costs
        top = stop_gradient(np.maximum(np.maximum(stay, follow), skip))
        odds = np.exp(stay - top) + np.exp(follow - top) + np.exp(skip - top)
        total = top + np.log(odds)
        return np.where(is_counted, np.maximum(total + emission, _LOG_ZERO), alpha), None

    start = np.full_like(logits, _LOG_ZERO, shape=states.shape)
    start[:, 0] = 0
    alpha, _ = scan(advance, start, (emissions, is_live.T[..., None]))
    losses = -np.logaddexp.reduce(np.where(is_final, alpha, _LOG_ZERO), axis=1)
    losses = np.where(losses > -_LOG_ZERO / 2, np.inf, losses)  # Masked logits leave no alignment.
    return np.where(weights > 0, weights * losses, 0).sum()
