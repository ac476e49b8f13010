"""The arrays that a layer's result depends on, and how to move each along a direction."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Iterator
from typing import Any

import numpy as np

from deeplayer.backend.arrays import Array
from deeplayer.backend.parameter import Parameter
from deeplayer.testing.coordinates import (
    Coordinates,
    filled,
    inner,
    magnitude,
    map_reals,
    numbers,
    reals,
)
from deeplayer.testing.differences import Slope, slope
from deeplayer.testing.laws import SHAPES, Pass
from deeplayer.testing.report import LawError, part_name
from deeplayer.testing.subject import Subject, reporting
from deeplayer_protocols import Layer, flatten, moved
from deeplayer_protocols.ties import has_own_move, leaf_adjustments, with_leaf_adjustments


class Variable(ABC):
    """One array that the result depends on, and the derivative that the layer claims for it."""

    def __init__(self, done: Pass, path: str, claimed: Array, size: float = 1.0) -> None:
        self.done, self.path, self.claimed, self.size = done, path, claimed, size
        self.gradient = reals(done.gradient)

    @abstractmethod
    def result_after(self, change: Array) -> Any: ...

    @abstractmethod
    def name(self) -> str: ...

    def claim(self, direction: Array) -> float:
        return float(np.sum(self.claimed * direction))

    def hint(self) -> str:
        return ""

    def allowed_direction(self, direction: Array) -> Array | None:
        """Another direction to judge by, if the variable may be unable to follow this one."""
        return None

    def measure(self, direction: Array, step: float) -> Slope:
        def result_at(distance: float) -> Coordinates:
            try:
                return reals(self.result_after(distance * direction))
            except LawError as error:
                if isinstance(error.__cause__, ValueError | ArithmeticError):
                    return {}  # a step out of the layer's domain; a shorter one may do
                raise

        return slope(result_at, self.gradient, step * self.size)._replace(step=step)


class Input(Variable):
    def result_after(self, change: Array) -> Any:
        x = shifted(self.done.x, self.done.input_gradient, {self.path: change})
        return self.done.subject.forward(x)[0]

    def name(self) -> str:
        return part_name("the input gradient", self.path)


class Weights(Variable):
    def __init__(self, done: Pass, moves: Moves, path: str, claimed: Array) -> None:
        super().__init__(done, path, claimed)
        self.moves = moves

    def result_after(self, change: Array) -> Any:
        self.moves.make({self.path: change})
        return self.done.subject.run("inspectable_apply", self.done.x)[0]

    def effect(self, change: Array) -> Coordinates:
        """How the layer's own numbers respond to a move."""
        subject = self.done.subject
        self.moves.make({})
        before = subject.state()
        self.moves.make({self.path: change})
        after = subject.state()
        changes = {name: after[name] - before[name] for name in before if name in after}
        return {name: change for name, change in changes.items() if np.any(change)}

    def claim(self, direction: Array) -> float:
        if self.moves.has_indices(self.path):
            # Sparse rows may repeat, so the inner product is taken where they land.
            return inner(self.effect(self.claimed), self.effect(direction))
        return super().claim(direction)

    def allowed_direction(self, direction: Array) -> Array | None:
        # A move along a curved surface is only bound to follow its tangents, which adjustments are.
        once, twice = (self.effect(k * 1e-3 * direction) for k in (1, 2))
        if all(np.allclose(2 * once[k], twice.get(k, 0), rtol=0, atol=1e-11) for k in once):
            return None
        adjustment = self.done.backward(self.done.random_gradient())[0]
        tangent = reals(Moves(self.done.subject, adjustment).parts).get(self.path)
        return None if tangent is None or not np.any(tangent) else tangent / magnitude(tangent)

    def name(self) -> str:
        names = list(self.effect(self._probe()))
        if len(names) == 1:
            return f"parameter {names[0]!r}"
        return part_name("the adjustment", self.path.partition(".")[2])

    def hint(self) -> str:
        probe = self._probe()
        effects = list(self.effect(probe).values())
        if not effects:
            return "move ignores this part of the adjustment."
        if len(effects) > 1 or effects[0].shape != probe.shape:
            return ""
        factor = float(np.sum(effects[0] * probe) / np.sum(probe * probe))
        if abs(factor - 1) < 1e-3 or not np.allclose(effects[0], factor * probe, 1e-3, 1e-12):
            return ""
        fault = (
            "subtracts the adjustment" if abs(factor + 1) < 1e-3 else f"scales it by {factor:.4g}"
        )
        return f"move {fault}, but must add it: the optimizer supplies the sign and the step size."

    def _probe(self) -> Array:
        return np.asarray(1e-6 * np.random.default_rng(0).uniform(1, 2, self.claimed.shape))


class Moves:
    """Moves a layer by chosen coordinates. Tied layers have one set, the sum of their places'."""

    def __init__(self, subject: Subject, adjustment: Any) -> None:
        self.subject, self.adjustment = subject, adjustment
        self.leaves: list[Layer] | None
        try:
            with reporting(SHAPES):
                pairs = leaf_adjustments(subject.layer, adjustment)
            self.leaves, self.parts = [leaf for leaf, _ in pairs], _as_moved(pairs)
        except LawError:
            if not has_own_move(subject.layer):
                raise
            self.leaves, self.parts = None, [adjustment]  # a structure that only its move knows

    def make(self, values: Coordinates) -> None:
        """Move from the subject's starting state."""
        parts = filled(self.parts, values)
        whole = parts[0] if self.leaves is None else self.adjustment
        if self.leaves:
            by_id = {id(leaf): part for leaf, part in zip(self.leaves, parts, strict=True)}
            whole = with_leaf_adjustments(self.subject.layer, self.adjustment, by_id)
        self.subject.reset()
        self.subject.run("move", whole)

    def has_indices(self, path: str) -> bool:
        part = self.parts[int(path.partition(".")[0])]
        return any(array.ndim and array.dtype.kind in "iu" for array in numbers(part).values())


def _as_moved(pairs: list[tuple[Layer, Any]]) -> list[Any]:
    """The layers' adjustments, as `move` acts on them. A `Parameter` of several layers has the sum
    of theirs in each, and one that is not trainable has zero."""
    parts = [part for _, part in pairs]
    coordinate_names: dict[Parameter, list[str]] = {}
    for index, (leaf, part) in enumerate(pairs):
        for name in part if isinstance(part, dict) else ():
            if isinstance(parameter := getattr(leaf, str(name), None), Parameter):
                coordinate_names.setdefault(parameter, []).append(f"{index}.{name}")
    special = {
        p: paths for p, paths in coordinate_names.items() if len(paths) > 1 or not p.trainable
    }
    if not special:
        return parts
    values = reals(parts)
    for parameter, paths in special.items():
        total = np.sum([values[path] for path in paths if path in values], axis=0)
        values |= dict.fromkeys(paths, total * parameter.trainable)
    return list(filled(parts, values))


def shifted(x: Any, gradient: Any, changes: Coordinates) -> Any:
    if any(hasattr(leaf, "move") for leaf in flatten(x)[0]):
        return moved(x, filled(gradient, changes))
    return map_reals(x, lambda path, array: array + changes.get(path, 0))


def list_variables(done: Pass) -> Iterator[Variable]:
    moves = Moves(done.subject, done.adjustment)
    for path, claimed in reals(moves.parts).items():
        yield Weights(done, moves, path, claimed)
    inputs = reals(done.x)
    is_movable = any(hasattr(leaf, "move") for leaf in flatten(done.x)[0])
    for path, claimed in reals(done.input_gradient).items():
        if is_movable or path in inputs:
            size = 1.0 if is_movable else magnitude(inputs[path]) or 1.0
            yield Input(done, path, claimed, size)
