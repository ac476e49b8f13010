"""`implements`: the decorator that enters a function in the tracer's tables."""

from __future__ import annotations

import inspect
from collections.abc import Callable
from typing import Any

import numpy as np

from deeplayer.compiler.ir.tracer import ARRAY_METHODS, NUMPY_FUNCTIONS, Tracer
from deeplayer.derivatives.arrays.errors import make_unsupported_error
from deeplayer.derivatives.arrays.operations import write_array


def implements[F: Callable[..., Any]](*keys: Any, method: str | None = None) -> Callable[[F], F]:
    """Register a function for NumPy's `keys`, and as an array method. It need not handle `out`."""

    def register(function: F) -> F:
        def call(*arguments: Any, out: Any = None, **options: Any) -> Any:
            try:
                result = function(*arguments, **options)
            except TypeError:
                _require_signature(function, method or keys[0], arguments, options)
                raise
            return result if out is None else _write_out(result, out)

        NUMPY_FUNCTIONS.update(dict.fromkeys(keys, call))
        if method is not None:
            ARRAY_METHODS[method] = call
        return function

    return register


def _require_signature(function: Any, key: Any, arguments: Any, options: dict[str, Any]) -> None:
    try:
        inspect.signature(function).bind(*arguments, **options)
    except TypeError as error:
        name = getattr(key, "__name__", key)
        raise make_unsupported_error(f"this call of {name} ({error})") from None


def _write_out(result: Any, out: Any) -> Any:
    [target] = out if isinstance(out, tuple) else [out]
    if (
        isinstance(target, Tracer) and target.is_scalar
    ):  # NumPy's scalars are immutable: += rebinds.
        return result
    if not np.can_cast(result.dtype, target.dtype, "same_kind"):
        raise TypeError(
            f"cannot cast the result from {result.dtype} to {target.dtype} with casting rule "
            "'same_kind'"
        )
    write_array(target, result)
    return target
