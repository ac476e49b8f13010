"""Block Gibbs sampling, with some units clamped."""

from __future__ import annotations

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import ArrayLike

from deeplayer import kernels
from deeplayer.backend.arrays import Array
from deeplayer.backend.devices import move_to_same_device
from deeplayer.backend.validation import whole_number
from deeplayer.compiler.ir.inputs import as_array
from deeplayer.kernels.boltzmann.states import hidden_states, visible_states
from deeplayer.kernels.boltzmann.units import UnitKind
from deeplayer_protocols import LayerError, ShapeError

if TYPE_CHECKING:
    from deeplayer.rbm.machine import RBM


def run_chains(
    rbm: RBM,
    visible: ArrayLike,
    steps: int,
    clamped: ArrayLike | None,
    clamped_hidden: Mapping[int, int] | None,
) -> Array:
    states = kernels.copy(as_array(visible), rbm.weight.dtype)
    if states.ndim != 2 or states.shape[1] != rbm.visible:
        raise ShapeError(f"the states must have shape (batch, {rbm.visible}), got {states.shape}")
    mask = (
        None
        if clamped is None
        else move_to_same_device(_parse_visible_mask(clamped, states), states)
    )
    held = (
        move_to_same_device(_parse_clamped_hidden(clamped_hidden, rbm), states)
        if clamped_hidden
        else None
    )
    for _ in range(whole_number(steps, "steps", 0)):
        states = _step(states, *rbm.arrays(), rbm.visible_units, mask, held)
    return states


@kernels.kernel
def _step(
    visible: Array,
    weight: Array,
    visible_bias: Array,
    hidden_bias: Array,
    units: UnitKind,
    mask: Array | None,
    held: Array | None,
) -> Array:
    _, hidden = hidden_states(visible, weight, hidden_bias)
    if held is not None:
        hidden = kernels.elementwise(_held_or_drawn, hidden, held)
    _, drawn = visible_states(hidden, weight, visible_bias, units)
    return drawn if mask is None else kernels.elementwise(_kept_or_drawn, drawn, visible, mask)


def _held_or_drawn(drawn: Any, held: Any) -> Any:
    return np.where(held < 0, drawn, held)


def _kept_or_drawn(drawn: Any, old: Any, mask: Any) -> Any:
    return np.where(mask, old, drawn)


def _parse_visible_mask(clamped: ArrayLike, states: Array) -> Array:
    mask = as_array(clamped, "clamped")
    if mask.dtype != bool or mask.shape not in (states.shape, states.shape[1:]):
        raise ShapeError(
            f"clamped must be a boolean mask of shape {states.shape[1:]} or {states.shape}, "
            f"got {mask.dtype} of shape {mask.shape}"
        )
    return mask


def _parse_clamped_hidden(clamped: Mapping[int, int], rbm: RBM) -> Array:
    """Each hidden unit's state, or −1 if it is free."""
    held = np.full(rbm.hidden, -1, rbm.weight.dtype)
    for unit, state in clamped.items():
        if whole_number(unit, "a hidden unit", 0) >= rbm.hidden or state not in (0, 1):
            raise LayerError(
                f"clamped_hidden maps units from 0 to {rbm.hidden - 1} to the states 0 and 1, "
                f"got {unit}: {state}"
            )
        held[unit] = state
    return held
