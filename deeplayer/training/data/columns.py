"""Matches tables' columns by name: between data sets, and with those a model was trained on."""

from __future__ import annotations

import functools
from typing import Any

import numpy as np

from deeplayer.backend.models import walk
from deeplayer.backend.parameter import Parameter
from deeplayer.losses.factories import WeightedTargets
from deeplayer.training.data.examples import is_one_part
from deeplayer.training.data.tables import convert_table, is_table
from deeplayer_protocols import ShapeError
from deeplayer_protocols.trees import containers, dotted

_ROLES = "x", "y", "sample_weights"


class ColumnNames:
    """`by_path` has the column names of each table seen so far, under a path such as "x" or "y.0".

    A model keeps the names for x on its first parameter, and those for y on its last. They thus
    follow the weights that depend on them into copies, files and other pipelines.
    """

    def __init__(self, model: Any = None) -> None:
        self._model = model
        self.by_path: dict[str, list[str]] = {}

    def convert_tables(self, parts: dict[str, Any]) -> dict[str, Any]:
        """The named parts, x first and y second, with an array for each table in them."""
        return {
            name: self._convert(part, _ROLES[index] if index < 3 else str(index), name)
            for index, (name, part) in enumerate(parts.items())
        }

    def get_expected(self, path: str, names: list[str]) -> list[str]:
        """The names that the table at `path` must have. The first table sets them to `names`."""
        if path not in self.by_path:
            owner = self._find_owner(path)
            self.by_path[path] = ((owner and owner.table_columns) or {}).get(path, names)
        return self.by_path[path]

    def store(self) -> None:
        """Give the model the names. It must have taken a step, so they are known to fit it."""
        for path, names in self.by_path.items():
            if (owner := self._find_owner(path)) is not None:
                owner.table_columns = (owner.table_columns or {}) | {path: names}

    def _find_owner(self, path: str) -> Parameter | None:
        parameters = [part for _, part in walk(self._model) if isinstance(part, Parameter)]
        return parameters[0 if path[0] == "x" else -1] if parameters else None

    def _convert(self, data: Any, path: str, name: str) -> Any:
        if type(data) is np.ndarray:
            return data
        if is_table(data):
            return convert_table(data, name, functools.partial(self._order_columns, path, name))
        if type(data) is WeightedTargets:
            weights = self._convert(data.sample_weights, _ROLES[2], _ROLES[2])
            return WeightedTargets(self._convert(data.targets, path, name), weights)
        container = containers[type(data)]
        if container is None or is_one_part(data):
            return data
        keys = container.keys(data)
        pairs = zip(map(str, keys), container.parts(data), strict=True)
        parts = [self._convert(part, dotted(path, key), dotted(name, key)) for key, part in pairs]
        return container.build(keys, parts)

    def _order_columns(self, path: str, name: str, names: list[str]) -> list[int]:
        return match_columns(names, self.get_expected(path, names), name)


def match_columns(names: list[str], expected: list[str], table_name: str) -> list[int]:
    """The index in `names` of each of `expected`, which must be the same names."""
    indices, known = {name: index for index, name in enumerate(names)}, set(expected)
    differences = {
        "lacks": [name for name in expected if name not in indices],
        "has the unknown": [name for name in names if name not in known],
    }
    problems = [
        f"{verb} columns {found[:5]}" + (f" and {len(found) - 5} more" if len(found) > 5 else "")
        for verb, found in differences.items()
        if found
    ]
    if problems:
        raise ShapeError(
            f"{table_name} {', and '.join(problems)}; give it the training table's columns in any "
            "order, or pass to_numpy() to match columns by position"
        )
    return [indices[name] for name in expected]
