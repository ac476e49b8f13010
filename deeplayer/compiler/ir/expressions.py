"""What a formula is, and the few that every device knows by name."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

type Formula = Callable[..., Any]

# What a reduction may combine its terms with, and its result for none.
IDENTITY: dict[np.ufunc, float] = {np.add: 0.0, np.maximum: -np.inf, np.minimum: np.inf}


def unchanged(x: Any) -> Any:
    return x


def all_of(*values: Any) -> tuple[Any, ...]:
    return values


def results_of(formula: Callable[..., Any], operands: Sequence[Any]) -> tuple[Any, ...]:
    results = formula(*operands)
    return results if isinstance(results, tuple) else (results,)
