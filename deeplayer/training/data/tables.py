"""pandas, Polars and Arrow tables as arrays, through Narwhals."""

from __future__ import annotations

import sys
from collections.abc import Callable, Sequence
from decimal import Decimal
from numbers import Real
from typing import Any

import numpy as np

from deeplayer.backend.arrays import Array
from deeplayer.backend.errors import DataError
from deeplayer_protocols import ShapeError

# A block of this size is transposed within the L2 cache. With fewer rows, the calls dominate.
_CELLS_PER_BLOCK, _MIN_ROWS_PER_BLOCK = 1 << 19, 1024
_TABLE_METHODS = "__arrow_c_stream__", "__arrow_c_array__", "collect_schema"


def is_table(value: Any) -> bool:
    """Whether `value` is a table, or one column of a table."""
    return any(hasattr(type(value), name) for name in _TABLE_METHODS)


def convert_table(
    table: Any, name: str, order_columns: Callable[[list[str]], Sequence[int]], dtype: Any = None
) -> Array:
    """A row-major copy of a table, or a vector for a column. `order_columns` maps the columns'
    names to the indices to take. By default the dtype is the one that holds every column."""
    wrapped = _wrap_table(table, name)
    is_column = not hasattr(wrapped, "columns")
    frame = wrapped.to_frame() if is_column else wrapped
    indices = [0] if is_column else order_columns(list(map(str, frame.columns)))
    column_types = list(frame.schema.values())
    groups: dict[Any, tuple[list[int], list[int]]] = {}
    for position, index in enumerate(indices):
        if column_types[index] not in groups or _is_untyped(column_types[index]):
            _require_numbers(frame[:, index], name)
        positions, sources = groups.setdefault(column_types[index], ([], []))
        positions.append(position)
        sources.append(index)
    if dtype is None:
        dtype = np.result_type(bool, *(_read_block(frame[:1, s[:1]]) for _, s in groups.values()))
    result = np.empty((len(frame), len(indices)), dtype)
    block_size = max(_MIN_ROWS_PER_BLOCK, _CELLS_PER_BLOCK // max(1, len(indices)))
    for start in range(0, len(frame), block_size):
        rows = frame[start : start + block_size]
        for positions, sources in groups.values():
            block = _read_block(rows[:, _as_slice(sources)])
            if block.dtype.kind == "f" and not np.isfinite(block).all():
                row, index = np.argwhere(~np.isfinite(block))[0].tolist()
                raise _make_value_error(
                    frame[:, sources[index]], start + row, block[row, index], name
                )
            result[start : start + block_size, _as_slice(positions)] = block
    return result[:, 0] if is_column else result


def _import_narwhals() -> Any:
    try:
        import narwhals
    except ImportError as error:
        raise ImportError(
            "tables need Narwhals: pip install narwhals, or deeplayer's extra 'tables'"
        ) from error
    return narwhals


def _wrap_table(table: Any, name: str) -> Any:
    narwhals, arrow = _import_narwhals(), sys.modules.get("pyarrow")
    if arrow is not None and isinstance(table, arrow.RecordBatch):
        table = arrow.table(table)
    elif arrow is not None and isinstance(table, arrow.Array):
        table = arrow.chunked_array([table])
    wrapped = narwhals.from_native(table, allow_series=True)
    if isinstance(wrapped, narwhals.LazyFrame):
        raise ShapeError(f"{name} is a lazy table; call its collect() first")
    return wrapped


def _as_slice(indices: list[int]) -> slice | list[int]:
    is_consecutive = indices == list(range(indices[0], indices[-1] + 1))
    return slice(indices[0], indices[-1] + 1) if is_consecutive else indices


def _read_block(frame: Any) -> Array:
    """The values of columns of one type, with NaN for a missing one."""
    block: Array = frame.to_numpy()
    if block.dtype != object:
        return block
    missing = np.stack([column.is_null().to_numpy() for column in frame.iter_columns()], axis=1)
    return np.where(missing, np.nan, block).astype(np.float64)


def _is_untyped(dtype: Any) -> bool:
    """To Narwhals, the type of pandas' sparse columns is unknown."""
    return dtype in (_import_narwhals().Object, _import_narwhals().Unknown)


def _require_numbers(column: Any, name: str) -> None:
    narwhals, dtype = _import_narwhals(), column.dtype
    if dtype.is_numeric() or dtype == narwhals.Boolean:
        return
    missing, values = column.is_null().to_list(), column.to_list()
    rows = [row for row, is_missing in enumerate(missing) if not is_missing]
    if _is_untyped(dtype):
        rows = [row for row in rows if not isinstance(values[row], Real | Decimal | np.bool_)]
        if not rows:
            return
    if not rows:
        if values:
            raise _make_value_error(column, 0, np.nan, name)
        return
    # A single cell of text makes text of a numeric column, so that cell is the one to name.
    row = next((row for row in rows if not _is_numeral(values[row])), rows[0])
    raise ShapeError(
        f"{name} has {values[row]!r} in {_describe_cell(column, row)}, whose type {dtype} is not "
        "numeric; convert the column to numbers, drop it, or encode it: categories with "
        "pandas.get_dummies or to_dummies, and labels with np.unique(y, return_inverse=True)"
    )


def _is_numeral(value: Any) -> bool:
    try:
        float(value)
    except (TypeError, ValueError):
        return False
    return True


def _make_value_error(column: Any, row: int, value: float, name: str) -> DataError:
    return DataError(
        f"{name} has {'a missing value' if np.isnan(value) else value} in "
        f"{_describe_cell(column, row)}; drop the row, or replace the value, as fillna and "
        "fill_null do"
    )


def _describe_cell(column: Any, row: int) -> str:
    index = _import_narwhals().maybe_get_index(column)
    label = row if index is None else index[row : row + 1].tolist()[0]
    where = f"row {row}" if label == row else f"row {row} (index {label!r})"
    return where if column.name in (None, "") else f"{where}, column {column.name!r}"
