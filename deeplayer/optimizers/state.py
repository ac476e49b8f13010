"""A rule's arrays for each weight, made on first use."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from deeplayer.backend.arrays import Array, Shape
from deeplayer.backend.devices import migrate_state, zeros_like
from deeplayer.kernels.sequences.sparse import SparseRows
from deeplayer_protocols import ShapeError

if TYPE_CHECKING:
    from deeplayer.optimizers.rule import Rule


def get_state_arrays(rule: Rule, key: str, like: Any, initial: dict[str, float]) -> list[Array]:
    """The arrays that `initial` names for the weight `key`, shaped like its gradient `like`."""
    state = rule.state.setdefault(key, {"born": rule.updates.copy()})
    for name, value in initial.items():
        if get_state_array(state, name, like, like.shape, like.dtype, value).shape != like.shape:
            raise ShapeError(
                f"the gradient of {key!r} had shape {state[name].shape}, now {like.shape}"
            )
    return [state[name] for name in initial]


def get_state_array(
    state: dict[str, Array], name: str, like: Any, shape: Shape, dtype: Any, value: float = 0
) -> Array:
    """`state[name]` on the device of `like`, filled with `value` if it is new."""
    like = like.buffer if isinstance(like, SparseRows) else like
    if name not in state:
        state[name] = zeros_like(like, shape, dtype)
        if value:  # Zeros take no memory until they are touched, and most rows never are.
            state[name][...] = value
    return migrate_state(state, name, like, dtype)
