"""Adding an adjustment to `Parameter`s."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np

from deeplayer import kernels
from deeplayer.backend.arrays import Array
from deeplayer.backend.parameter import Parameter
from deeplayer.backend.validation import require_shape
from deeplayer.compiler.ir.inputs import as_array
from deeplayer.kernels.sequences.sparse import SparseRows
from deeplayer_protocols import StructureError
from deeplayer_protocols.trees import outline
from deeplayer_protocols.values import is_nothing


def add_to(weights: Array, change: Array | SparseRows) -> None:
    if isinstance(change, SparseRows):
        change.add_to(weights)
    else:
        kernels.update(np.add, [weights], change)


def parse_changes(own: Mapping[str, Parameter], adjustment: Mapping[str, Any]) -> dict[str, Any]:
    """The arrays and sparse rows in `adjustment`, once each is known to fit its parameter."""
    if is_nothing(adjustment):
        return {}
    if not isinstance(adjustment, Mapping) or not adjustment.keys() <= own.keys():
        raise StructureError(
            f"the adjustment must be a dict of {list(own)}, not {outline(adjustment)}"
        )
    changes: dict[str, Any] = {
        name: change if isinstance(change, SparseRows) else as_array(change)
        for name, change in adjustment.items()
        if not is_nothing(change)
    }
    for name, change in changes.items():
        require_shape(change, own[name].shape, f"the adjustment of {name}")
    return changes
