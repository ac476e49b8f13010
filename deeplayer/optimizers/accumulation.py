"""The weighted mean of several steps' gradients, kept in a rule's state until it updates."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from numbers import Real
from typing import TYPE_CHECKING, Any

import numpy as np

from deeplayer import kernels
from deeplayer.backend.arrays import Array
from deeplayer.backend.devices import device_of, migrate_state, to_device
from deeplayer.compiler.ir.expressions import unchanged
from deeplayer.derivatives.numbers import collect_numbers, map_numbers
from deeplayer.kernels.losses import ratio
from deeplayer.kernels.sequences.rows import each_row, group, joined, update_rows
from deeplayer.kernels.sequences.sparse import SparseRows
from deeplayer.optimizers.state import get_state_array, get_state_arrays

if TYPE_CHECKING:
    from deeplayer.optimizers.rule import Rule

# The entry of `Rule.state` with the weights of the pending steps. No parameter has this name.
_WEIGHTS_KEY = "(accumulation)"


def accumulate_gradients(rule: Rule, gradients: dict[str, Any], updates: bool) -> dict[str, Any]:
    """Add each gradient to its total. If the step `updates`, clear those and return the means."""
    if _WEIGHTS_KEY not in rule.state:  # Steps that are pending without it have weight 1 each.
        rule.state[_WEIGHTS_KEY] = {"unit": np.zeros(()), "total": np.array(float(rule.pending))}
    state = rule.state[_WEIGHTS_KEY]
    targets = [state["unit"], state["total"], rule.router.next_mass]
    weights = kernels.update(_advance_weights, targets, updates)
    kernels.update(_count_pending, [rule.pending], int(not updates))
    return {key: _accumulate(rule, key, g, (*weights, updates)) for key, g in gradients.items()}


def describe_zeros(adjustment: Any) -> Callable[[], Any]:
    """A function that makes zeros in the structure of `adjustment`, which may be being traced."""
    makers = {path: _describe_zero(number) for path, number in collect_numbers(adjustment).items()}
    blank = map_numbers(lambda *_: 0.0, adjustment)
    return lambda: map_numbers(lambda path, _: makers[path](), blank)


def _describe_zero(number: Any) -> Callable[[], Any]:
    if isinstance(number, Real):
        return partial(type(number), 0)  # type: ignore[call-arg]
    shape, dtype = number.shape, number.dtype
    if not isinstance(number, SparseRows):
        device = device_of(number)
        return lambda: to_device(np.zeros(shape, dtype), device)
    device = device_of(number.buffer)
    no_rows = np.zeros(0, np.int64), np.zeros((0, number.buffer.shape[1]), dtype)
    make_empty = partial(type(number), *no_rows, number.height)
    return lambda: to_device(make_empty(), device)


def _accumulate(rule: Rule, key: str, gradient: Any, operands: tuple[Any, ...]) -> Any:
    weight, total_weight, updates = operands
    kept = rule.state.get(key, {})
    if isinstance(gradient, SparseRows) and "accumulated" in kept and "touched" not in kept:
        gradient = gradient.dense()  # Dense gradients came first, and left no list of rows.
    total: list[Array] = get_state_arrays(rule, key, gradient, {"accumulated": 0.0})
    state = rule.state[key]
    if not isinstance(gradient, SparseRows):
        if "touched" in state:
            for name in ("touched", "touched_count"):
                migrate_state(state, name, gradient, np.int64)
            kernels.assign(state["touched"], kernels.positions(state["touched"].shape))
            kernels.assign(state["touched_count"], 0 if updates else len(state["touched"]))
        return kernels.update(_add_weighted, total, gradient, *operands)[0]
    touched = get_state_array(state, "touched", gradient, (gradient.height,), np.int64)
    count = get_state_array(state, "touched_count", gradient, (), np.int64)
    (gradient * weight).add_to(total[0])
    rows, _, _, found = group(
        *joined(touched, count, gradient.indices, gradient.count), len(touched)
    )
    kernels.assign(count, 0 if updates else found)
    if not updates:
        indices = each_row(unchanged, found, kernels.positions(rows.shape), dtype=np.int64)
        update_rows(_replace, found, [touched], indices, rows)
        return None
    tables = [gradient.orient(total[0])]
    [mean] = update_rows(_add_weighted, found, tables, rows, 0.0, 0.0, total_weight, True)
    return gradient.of(rows, mean, found, gradient.height)


def _advance_weights(unit: Any, total: Any, mass: Any, updates: Any) -> tuple[Any, ...]:
    """Weights are relative to the first mass that is not 0, so equal batches weigh exactly 1."""
    unit = np.where(unit > 0, unit, mass)
    weight = ratio(mass, unit)
    total = total + weight
    return np.where(updates, 0, unit), np.where(updates, 0, total), 1.0, weight, total


def _add_weighted(total: Any, gradient: Any, weight: Any, divisor: Any, updates: Any) -> Any:
    total = total + weight * gradient
    return np.where(updates, 0, total), ratio(total, divisor)


def _count_pending(count: Any, is_pending: Any) -> Any:
    return (count + 1) * is_pending


def _replace(_: Any, new: Any) -> Any:
    return new
