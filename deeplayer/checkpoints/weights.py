"""Which of a model's values are weights, and whether they are finite."""

from __future__ import annotations

import dis
from collections.abc import Iterator
from typing import Any

import numpy as np

from deeplayer.backend.devices import is_array
from deeplayer.backend.errors import DivergenceError
from deeplayer.backend.parameter import Parameter
from deeplayer.checkpoints.attributes import is_built_in
from deeplayer.checkpoints.tensors import transfer
from deeplayer.optimizers.rule import Rule
from deeplayer_protocols import Layer, named_leaves
from deeplayer_protocols.trees import dotted


def list_weights(parts: Any) -> Iterator[tuple[str, Any]]:
    """The weights among `(path, part)` pairs: each `Parameter`, the state of each `Rule`, and the
    numbers and arrays that a user's layer changes in its `move`."""
    for path, part in parts:
        if isinstance(part, Parameter):
            yield path, part
        elif isinstance(part, Rule):
            yield from named_leaves(part.state, dotted(path, "state"))
        elif isinstance(part, Layer) and not is_built_in(type(part)):
            for name, is_assigned in _list_moved_attributes(part).items():
                for key, leaf in named_leaves(vars(part).get(name), dotted(path, name)):
                    if is_array(leaf) or (is_assigned and isinstance(leaf, float | np.floating)):
                        yield key, leaf


def _list_moved_attributes(layer: Layer) -> dict[str, bool]:
    """The names that `move` uses, and for each whether it assigns that attribute."""
    code = getattr(layer.move, "__code__", None)
    if code is None:
        return {}
    assigned = {each.argval for each in dis.get_instructions(code) if each.opname == "STORE_ATTR"}
    return {name: name in assigned for name in code.co_names}


def read_weight(weight: Any) -> Any:
    return transfer(weight.value if isinstance(weight, Parameter) else weight)


def require_finite_weights(parts: Any, path: object) -> None:
    """Raise `DivergenceError` rather than write NaN or infinite weights to `path`."""
    for name, weight in list_weights(parts):
        array = read_weight(weight)
        if array.dtype.kind != "f":
            continue
        may_be_mask = isinstance(weight, Parameter) and not weight.trainable
        for extreme in (array.max(initial=0), 0 if may_be_mask else array.min(initial=0)):
            if not np.isfinite(extreme):
                value = "NaN" if np.isnan(extreme) else extreme
                raise DivergenceError(f"{path} was not written, because {name} holds {value}")
