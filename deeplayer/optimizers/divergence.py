"""Finds an update that was not finite.

A dense gradient is fused into its update and never stored, so its weight is checked afterwards.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from numbers import Real
from typing import Any

import numpy as np

from deeplayer import kernels
from deeplayer.backend.errors import DivergenceError
from deeplayer.backend.parameter import Parameter
from deeplayer.compiler.dispatch import kernel
from deeplayer.compiler.ir.inputs import as_array, float_type
from deeplayer.compiler.ir.recording import is_tracing
from deeplayer.derivatives.numbers import collect_numbers, weights_for
from deeplayer.kernels.reductions import require
from deeplayer.kernels.sequences.sparse import SparseRows, sum_of
from deeplayer_protocols import Layer, StructureError, is_replayable, ties
from deeplayer_protocols.trees import dotted

_is_deferred = ContextVar("is_deferred", default=False)


@contextmanager
def defer_update_checks() -> Iterator[None]:
    """Trace steps without `require_finite_update`. The caller checks the weights afterwards."""
    token = _is_deferred.set(is_tracing())  # An eager call would leave its plan for others.
    try:
        yield
    finally:
        _is_deferred.reset(token)


def require_finite_update(values: Mapping[str, Any]) -> None:
    """Raise `DivergenceError` for the first of the named weights or changes that is not finite."""
    if _is_deferred.get():
        return
    for name, value in values.items():
        if isinstance(value, Real):
            if not math.isfinite(value):
                raise _make_update_error(name, float(value))
        elif value.dtype.kind == "f":
            _require_finite(value if isinstance(value, SparseRows) else as_array(value), name)


def move_checked(model: Layer, adjustment: Any) -> None:
    """`model.move(adjustment)` with `require_finite_update`, before the move where that is free."""
    paths = {id(layer): path for path, layer in reversed(list(ties.walk(model)))}
    checked_before, checked_after = {}, {}
    for layer, part in ties.leaf_adjustments(model, adjustment):
        try:
            changes = collect_numbers(part)
        except StructureError:  # A type of the user's own need not show its numbers.
            continue
        weights = weights_for(layer, changes) if is_replayable(layer) else {}
        for path, change in changes.items():
            name, weight = dotted(paths[id(layer)], path), weights.get(path)
            if not isinstance(weight, Parameter):
                checked_before[name] = change
            elif weight.trainable:
                checked_after[name] = select_checked(change, weight.value)
    require_finite_update(checked_before)
    model.move(adjustment)
    require_finite_update(checked_after)


def select_checked(change: Any, weight: Any) -> Any:
    """The weight that took `change`, unless that is sparse and so cheaper to read."""
    return change if weight is None or isinstance(change, SparseRows) else weight


def _make_update_error(name: str, _: float) -> DivergenceError:
    return DivergenceError(
        f"an update of {name or 'the weights'} is not finite (a gradient overflows or is NaN)"
    )


@kernel
def _require_finite(value: Any, name: str) -> None:
    if isinstance(value, SparseRows):
        total = sum_of(_zero_if_finite, value, value.dtype)
    else:
        total = kernels.reduce(np.add, _zero_if_finite, value, dtype=float_type(value))
    require(np.isfinite, total, error=functools.partial(_make_update_error, name))


def _zero_if_finite(x: Any) -> Any:
    return x - x
