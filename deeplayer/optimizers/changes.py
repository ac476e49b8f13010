"""The arithmetic of one step: accumulate, clip, decay, then the rule's formula.

A gradient is an array or `SparseRows`. For sparse rows, all of it happens in those rows alone.
"""

from __future__ import annotations

from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from deeplayer import kernels
from deeplayer.backend.arrays import Array
from deeplayer.backend.errors import BMLSError, DivergenceError
from deeplayer.compiler.ir.expressions import Formula
from deeplayer.kernels.reductions import require
from deeplayer.kernels.sequences.sparse import SparseRows, sum_of, update_at
from deeplayer.kernels.steps import change_by
from deeplayer.optimizers.accumulation import accumulate_gradients
from deeplayer.optimizers.groups import apply_groups, assign_groups
from deeplayer.optimizers.state import get_state_arrays

if TYPE_CHECKING:
    from deeplayer.optimizers.rule import Rule


class Entry(NamedTuple):
    gradient: Any
    weight: Any
    holder: Any
    """The `Parameter`, if the weight is one."""


def each(formula: Formula, gradient: Any, *operands: Any, dtype: Any = None) -> Any:
    """`formula(gradient, *operands)`, where the gradient has numbers."""
    if isinstance(gradient, SparseRows):
        return gradient.map(formula, *operands, dtype=dtype)
    return kernels.elementwise(formula, gradient, *operands, dtype=dtype or gradient.dtype)


def compute_changes(rule: Rule, entries: dict[str, Entry], updates: bool) -> dict[str, Any]:
    """Advance the rule's state, and return each weight's change: none, if it only accumulates."""
    if rule.accumulate > 1:
        means = accumulate_gradients(rule, {k: e.gradient for k, e in entries.items()}, updates)
        entries = {key: entry._replace(gradient=means[key]) for key, entry in entries.items()}
    if not updates:
        return {}
    scale = None
    if rule.clip_norm is not None and entries:
        squares = kernels.concatenate([_square(e.gradient).reshape(1) for e in entries.values()])
        square = kernels.reduce_sum(squares)
        require(np.isfinite, square, error=_make_norm_error)
        scale = kernels.elementwise(_compute_clip_factor, square, rule.clip_norm)
    states = {
        key: get_state_arrays(rule, key, entry.gradient, rule.initial_state)
        for key, entry in entries.items()
    }
    groups = assign_groups(rule, {key: entry.holder for key, entry in entries.items()})
    settings = {group: apply_groups(rule, group) for group in dict.fromkeys(groups.values())}
    rates = {group: own.scheduled_lr() for group, own in settings.items()}
    kernels.update(np.add, [rule.updates], 1)
    coefficients: dict[tuple[Any, int], tuple[Any, ...]] = {}
    changes = {}
    for key, (gradient, weight, _) in entries.items():
        group, born = groups[key], int(rule.state[key]["born"])
        lr, decay = rates[group], settings[group].weight_decay
        if (group, born) not in coefficients:
            age = kernels.elementwise(np.subtract, rule.updates, born, dtype=np.int64)
            coefficients[group, born] = settings[group].coefficients(
                lr, age if born else rule.updates
            )
        if scale is not None:
            gradient = each(np.multiply, gradient, scale)
        if decay and not rule.decoupled_decay:
            gradient = each(_apply_decay, gradient, weight, decay, -1.0)
        change = _compute_change(
            type(rule).formula, states[key], gradient, coefficients[group, born]
        )
        if decay and rule.decoupled_decay:
            change = each(_apply_decay, change, weight, decay, lr)
        changes[key] = change
    return changes


def _compute_change(
    formula: Formula, state: list[Array], gradient: Any, numbers: tuple[Any, ...]
) -> Any:
    if not isinstance(gradient, SparseRows):
        return change_by(formula, state, gradient, numbers)
    if not state:
        return gradient.map(formula, *numbers)
    results = update_at(formula, state, gradient, *numbers)
    if len(results) != 1:
        raise BMLSError(f"a rule must return its {len(state)} state arrays, then the change")
    return results[0]


def _square(gradient: Any) -> Any:
    if isinstance(gradient, SparseRows):
        return sum_of(np.square, gradient, np.float64)
    return kernels.reduce(np.add, np.square, gradient, dtype=np.float64)


def _make_norm_error(square: float) -> DivergenceError:
    return DivergenceError(f"the norm of the gradients is {square}")


def _compute_clip_factor(square: Any, max_norm: Any) -> Any:
    return np.minimum(max_norm / (np.sqrt(square) + 1e-6), 1)


def _apply_decay(x: Any, weight: Any, decay: Any, lr: Any) -> Any:
    return x - lr * decay * weight
