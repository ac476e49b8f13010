"""Contrastive divergence: an estimate of the gradient of −log p(v), for any optimizer to apply."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from deeplayer import kernels
from deeplayer.backend.arrays import Array, Shape
from deeplayer.backend.devices import migrate_state, zeros_like
from deeplayer.backend.validation import checked, whole_number
from deeplayer.kernels.boltzmann.contrast import Statistics, contrast
from deeplayer.layers.weights import Weights
from deeplayer.rbm.checks import as_rows, require_trainable
from deeplayer.rbm.machine import RBM
from deeplayer_protocols import LayerError, ShapeError

# How far a batch moves the centring offsets, as in Melchior, Fischer and Wiskott (2016).
_OFFSET_RATE = 0.01


@dataclass(frozen=True)
class ContrastiveDivergence:
    """CD-k. Its adjustment is the model's statistics minus the data's: ⟨h vᵀ⟩, ⟨v⟩ and ⟨h⟩.

    The model's come from `k` Gibbs steps, which start at the data. States are sampled, and the
    statistics use the hidden probabilities.

    - `persistent` goes on from where the last chains ended (Tieleman, 2008). There are `chains` of
      them, by default as many as the first batch has rows.
    - `sample_visible=False` takes the visible units' means in place of samples.
    - `centring` takes the gradient around running means of v and h.
    - `weight_decay` adds that multiple of the weight, and leaves the biases alone.
    - `sparsity` is a target for each hidden unit's mean. `sparsity_cost` times the mean's excess is
      added to the gradient of the unit's total input.

    >>> import deeplayer as dl, numpy as np
    >>> rbm = dl.RBM(4, 2)
    >>> adjustment, error = dl.ContrastiveDivergence(k=5)(rbm, np.eye(4))
    >>> dl.Adam(rbm).step(adjustment)
    """

    k: int = 1
    persistent: bool = False
    chains: int | None = None
    sample_visible: bool = True
    centring: bool = False
    weight_decay: float = 0.0
    sparsity: float | None = None
    sparsity_cost: float = 1.0

    def __post_init__(self) -> None:
        whole_number(self.k, "k", 1)
        checked("weight_decay", self.weight_decay)
        checked("sparsity_cost", self.sparsity_cost)
        if self.sparsity is not None:
            checked("sparsity", self.sparsity, 1, positive=True)
        if self.chains is not None:
            whole_number(self.chains, "chains", 1)
            if not self.persistent:
                raise LayerError("chains counts persistent chains, so it needs persistent=True")

    @property
    def has_state(self) -> bool:
        return self.persistent or self.centring

    def __call__(
        self, rbm: RBM, visible: ArrayLike, state: dict[str, Array] | None = None
    ) -> tuple[Weights, Array]:
        """The adjustment for a batch, and the mean squared error of its reconstruction.

        Persistent chains and centring offsets live in `state`: a dict that starts empty, and that
        you pass to every call.
        """
        if state is None and self.has_state:
            raise LayerError("persistent chains and centring need a dict as state, for every call")
        state = {} if state is None else state
        rows = as_rows(rbm, visible)
        if not len(rows):
            raise ShapeError("there are no examples to train on")
        require_trainable(rbm, rows)
        chains = None
        if self.persistent:
            count = self.chains or len(state.get("chains", rows))
            chains = _get_state_array(state, "chains", rbm.weight, (count, rbm.hidden))
        found = contrast(rows, rbm.arrays(), rbm.visible_units, self.k, self.sample_visible, chains)
        weight = found.correction
        visible_bias = kernels.elementwise(np.subtract, found.model_visible, found.visible)
        hidden_bias = kernels.elementwise(np.subtract, found.model_hidden, found.hidden)
        if self.sparsity is not None:
            excess = kernels.elementwise(
                _compute_sparsity_gradient, found.hidden, self.sparsity, self.sparsity_cost
            )
            weight = kernels.elementwise(_plus_product, weight, excess[:, None], found.visible)
            hidden_bias = kernels.elementwise(np.add, hidden_bias, excess)
        if self.centring:
            weight, visible_bias, hidden_bias = _center_gradient(
                weight, visible_bias, hidden_bias, *_update_offsets(found, state)
            )
        if self.weight_decay:
            weight = kernels.elementwise(_plus_product, weight, rbm.weight.value, self.weight_decay)
        adjustment = {"weight": weight, "visible_bias": visible_bias, "hidden_bias": hidden_bias}
        return adjustment, found.error


def _get_state_array(
    state: dict[str, Array], name: str, like: Any, shape: Shape, dtype: Any = None
) -> Array:
    dtype = dtype or like.dtype
    if name not in state:
        state[name] = zeros_like(like, shape, dtype)
    elif state[name].shape != shape:
        raise ShapeError(f"the {name} had shape {state[name].shape}, and now need {shape}")
    return migrate_state(state, name, like, dtype)


def _update_offsets(found: Statistics, state: dict[str, Array]) -> list[Array]:
    """Running means of the data's v and h. The first batches count equally."""
    batches = _get_state_array(state, "batches", found.hidden, (), np.int64)
    kernels.update(np.add, [batches], 1)
    offsets = []
    for name, mean in (("visible_offsets", found.visible), ("hidden_offsets", found.hidden)):
        offsets.append(_get_state_array(state, name, mean, mean.shape))
        kernels.update(_running_mean, offsets[-1:], mean, batches)
    return offsets


def _center_gradient(
    weight: Array, visible_bias: Array, hidden_bias: Array, visible: Array, hidden: Array
) -> tuple[Array, Array, Array]:
    """The gradient for an energy in v − μ and h − λ, as a step of the plain parameters."""
    weight = kernels.elementwise(
        _center_weight, weight, hidden_bias[:, None], visible, hidden[:, None], visible_bias
    )
    return (
        weight,
        kernels.elementwise(np.subtract, visible_bias, kernels.matmul(hidden[None], weight)[0]),
        kernels.elementwise(np.subtract, hidden_bias, kernels.linear(visible[None], weight)[0]),
    )


def _center_weight(
    weight: Any, hidden_bias: Any, visible: Any, hidden: Any, visible_bias: Any
) -> Any:
    return weight - hidden_bias * visible - hidden * visible_bias


def _running_mean(mean: Any, value: Any, count: Any) -> Any:
    return mean + np.maximum(1 / count, _OFFSET_RATE) * (value - mean)


def _compute_sparsity_gradient(mean: Any, target: Any, cost: Any) -> Any:
    return cost * (mean - target)


def _plus_product(x: Any, a: Any, b: Any) -> Any:
    return x + a * b
