"""What a tracer cannot be converted to, since it has no values."""

from __future__ import annotations

from functools import partial
from typing import Any, NoReturn

import numpy as np

from deeplayer.compiler.ir.tracer import ARRAY_METHODS, NUMPY_FUNCTIONS
from deeplayer.derivatives.arrays.errors import (
    USE_GRAPH_LAYER,
    make_tracing_error,
    make_unsupported_error,
)


def _refuse(problem: str, remedy: str, *arguments: Any, **options: Any) -> NoReturn:
    raise make_tracing_error(problem, f"{remedy}, {USE_GRAPH_LAYER}")


def _refuse_function(name: str, *arguments: Any, **options: Any) -> NoReturn:
    raise make_unsupported_error(name)


_refuse_number = partial(
    _refuse,
    "a traced array has no value to convert to a Python number",
    "keep it an array, and use NumPy's functions in place of math's",
)
_refuse_selection = partial(
    _refuse,
    "the shape of this result depends on the values of a traced array",
    "keep the shape with np.where(condition, x, y)",
)

_REFUSALS: dict[Any, Any] = {
    None: _refuse_function,
    bool: partial(
        _refuse,
        "traced code cannot branch on the value of an array",
        "compute both branches and choose with np.where(condition, x, y)",
    ),
    np.asarray: partial(
        _refuse,
        "a traced array cannot become, index or be stored in a plain NumPy array",
        "join traced arrays with np.stack, make an array to write into with "
        "np.zeros_like(x, shape=...), keep a table to index as an attribute of the layer",
    ),
    **dict.fromkeys((int, float), _refuse_number),
    **dict.fromkeys((np.nonzero, np.flatnonzero, np.argwhere, np.unique), _refuse_selection),
}
NUMPY_FUNCTIONS.update(_REFUSALS)
for _name, _member in vars(np.ndarray).items():
    if callable(_member) and not _name.startswith("_"):
        ARRAY_METHODS.setdefault(_name, partial(_refuse_function, f"ndarray.{_name}"))
ARRAY_METHODS.update(item=_refuse_number, tolist=_refuse_number, nonzero=_refuse_selection)
