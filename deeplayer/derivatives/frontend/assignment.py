"""`y[key] = value`, and `np.add.at`."""

from __future__ import annotations

import operator
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from deeplayer.backend.devices import to_host
from deeplayer.derivatives.arrays.dtypes import FLOAT64
from deeplayer.derivatives.arrays.operations import (
    TapeArray,
    as_operand,
    cast,
    gather_rows,
    is_symbolic,
    lift,
    require_writable,
    reverse_axes,
    scatter_rows,
    write_array,
)
from deeplayer.derivatives.frontend.indexing import (
    Selection,
    flatten_axes,
    make_axis_key,
    select,
)
from deeplayer.derivatives.frontend.registry import implements
from deeplayer_protocols import map_leaves


def _broadcast_value(value: Any, target: Any, shape: tuple[int, ...]) -> Any:
    value = lift(as_operand(value), target, target.dtype)
    while value.ndim > len(shape) and value.shape[0] == 1:
        value = value[0]
    try:
        return np.broadcast_to(value, shape)
    except ValueError:
        raise ValueError(
            f"could not broadcast input array from shape {value.shape} into shape {shape}"
        ) from None


def _write_selection(selection: Selection, value: Any, merge: Callable[..., Any]) -> None:
    """Write `merge(table, rows, values)`, where the first axis of `table` is the indexed one."""
    view, reversed_axes, axes, rows, position, shape = selection
    rows, values = (
        lift(np.asarray(rows) if not axes else rows, view),
        _broadcast_value(value, view, shape),
    )
    ordered = reverse_axes(view, reversed_axes)
    table = flatten_axes(ordered, axes)
    values = flatten_axes(values, list(range(position, position + rows.ndim)))
    moved_shape = np.moveaxis(ordered, axes, range(len(axes))).shape
    merged = merge(table, rows.reshape(-1), values).reshape(moved_shape)
    write_array(view, reverse_axes(np.moveaxis(merged, range(len(axes)), axes), reversed_axes))


def _write_tape_array(target: Any, key: Any, value: Any, merge: Callable[..., Any]) -> None:
    """Its key has values, so NumPy can say which elements it selects."""
    key = to_host(map_leaves(lambda x: x.data if isinstance(x, TapeArray) else x, key))
    rows = np.asarray(np.arange(target.size).reshape(target.shape)[key])
    values = _broadcast_value(value, target, rows.shape).reshape(-1)
    merged = merge(target.reshape(-1), lift(rows.reshape(-1), target), values)
    write_array(target, merged.reshape(target.shape))


def _replace_rows(table: Any, rows: Any, values: Any) -> Any:
    """As in NumPy, the last value for a repeated row wins."""
    if not len(rows):
        return table
    numbers = lift(np.arange(len(rows), dtype=FLOAT64), rows)
    last = scatter_rows(np.maximum, numbers, rows, len(table))
    replacements = gather_rows(values, cast(np.maximum(last, 0), rows.dtype))
    return np.where((last >= 0).reshape(-1, *[1] * (table.ndim - 1)), replacements, table)


@implements(operator.setitem)
def _set_item(target: Any, key: Any, value: Any) -> None:
    if isinstance(target, TapeArray):
        _write_tape_array(target, key, value, _replace_rows)
        return
    if is_symbolic(key) and key.dtype.kind == "b" and np.ndim(value) <= target.ndim - key.ndim:
        mask = key.reshape(key.shape + (1,) * (target.ndim - key.ndim))
        write_array(target, np.where(mask, _broadcast_value(value, target, target.shape), target))
        return
    selection = select(target, key)
    if selection.axes:
        _write_selection(selection, value, _replace_rows)
    else:
        values = _broadcast_value(value, target, selection.shape)
        write_array(selection.view, reverse_axes(values, selection.reversed_axes))


def _update_at(ufunc: np.ufunc, a: Any, indices: Any, b: Any) -> None:
    def merge(table: Any, rows: Any, values: Any) -> Any:
        real = table.dtype if table.dtype.kind == "f" else FLOAT64
        combine = np.add if ufunc is np.subtract else ufunc
        return ufunc(cast(table, real), scatter_rows(combine, cast(values, real), rows, len(table)))

    require_writable(a)
    if isinstance(a, TapeArray):
        _write_tape_array(a, indices, b, merge)
    else:
        _write_selection(select(a, indices), b, merge)


for _ufunc in (np.add, np.subtract, np.maximum, np.minimum):
    implements((_ufunc, "at"))(partial(_update_at, _ufunc))


@implements(np.put_along_axis)
def _put_along_axis(arr: Any, indices: Any, values: Any, axis: int) -> None:
    require_writable(arr)
    arr[make_axis_key(arr, indices, axis)] = values


implements(method="fill")(lambda a, value: _set_item(a, ..., value))
