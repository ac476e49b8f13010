"""A direct call reads a table by position, so its columns must be in the order of training."""

from __future__ import annotations

from typing import Any

from deeplayer.backend.models import walk
from deeplayer.backend.parameter import Parameter
from deeplayer_protocols import Layer, ShapeError


def require_column_order(model: Layer, x: Any) -> None:
    """Refuse a table `x` whose column names are not those that `fit` stored in `model`."""
    attribute = "column_names" if hasattr(type(x), "column_names") else "columns"  # Arrow's first.
    if not hasattr(type(x), attribute):
        return
    first = next((part for _, part in walk(model) if isinstance(part, Parameter)), None)
    expected = (first.table_columns or {}).get("x") if first else None
    names = list(map(str, getattr(x, attribute)))
    if expected not in (None, names):
        raise ShapeError(
            f"the model was trained on the columns {expected!r:.200}, got {names!r:.200}; "
            "dl.predict and dl.fit match columns by name, and to_numpy() passes them by position"
        )
