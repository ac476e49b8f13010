"""The layer under test: a private copy, which can be restored exactly."""

from __future__ import annotations

import copy
import random
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import numpy as np

from deeplayer.backend.arrays import Array
from deeplayer.backend.models import to, walk
from deeplayer.backend.parameter import Parameter
from deeplayer.backend.random import get_stream, preserve_stream
from deeplayer.testing.coordinates import Coordinates, attributes, numbers, to_float64
from deeplayer.testing.report import LawError, require_equal
from deeplayer_protocols import Chain, Frozen, Layer
from deeplayer_protocols.calls import require_pair
from deeplayer_protocols.function import is_fixed
from deeplayer_protocols.trees import dotted
from deeplayer_protocols.watch import sublayers


class Randomness:
    """The state of each global source that a layer might draw from."""

    def __init__(self) -> None:
        self.stream = get_stream().copy()
        self.numpy = np.random.get_state()  # noqa: NPY002 (a user's layer may use it)
        self.python = random.getstate()

    def restore(self) -> None:
        get_stream()[:] = self.stream
        np.random.set_state(self.numpy)  # noqa: NPY002
        random.setstate(self.python)


@contextmanager
def isolated() -> Iterator[None]:
    """Leave every source of randomness as it was before the block."""
    with preserve_stream():
        before = Randomness()
        try:
            yield
        finally:
            before.restore()


class Snapshot(NamedTuple):
    values: list[Array]
    attributes: list[dict[str, Any]]
    randomness: Randomness


class Subject:
    """A copy of a layer, in float64 unless `widen` is false."""

    def __init__(self, layer: Layer, widen: bool = True) -> None:
        self.layer = copy.deepcopy(layer)
        for _, part in list(walk(self.layer)):
            if isinstance(part, Frozen):
                # If the same weights are live elsewhere, their moves must not show here.
                vars(part)["inner"] = copy.deepcopy(part.inner)
        parts = list(walk(to(self.layer, dtype=np.float64 if widen else None)))
        self._parts = {id(part): part for _, part in parts}
        self._parameters = [(name, part) for name, part in parts if isinstance(part, Parameter)]
        # Replayable layers keep all that changes in their parameters.
        self._holders = [(n, p) for n, p in parts if isinstance(p, Layer) and not p._replayable]
        for _, holder in self._holders if widen else []:
            _assign(holder, to_float64(_get_attributes(holder)))
        self.start = self.snapshot()

    def snapshot(self) -> Snapshot:
        values = [parameter.value.copy() for _, parameter in self._parameters]
        return Snapshot(
            values,
            self._copy_attributes([_get_attributes(h) for _, h in self._holders]),
            Randomness(),
        )

    def reset(self) -> None:
        """Go back to `start`: the same weights, statistics, caches and random numbers."""
        for (_, parameter), value in zip(self._parameters, self.start.values, strict=True):
            parameter.value[...] = value
        for (_, holder), saved in zip(
            self._holders, self._copy_attributes(self.start.attributes), strict=True
        ):
            vars(holder).clear()
            _assign(holder, saved)
        self.start.randomness.restore()

    def list_trainable(self) -> list[tuple[str, Parameter]]:
        """The trainable parameters, without those of layers that a `Function` holds constant."""
        holders = [p for p in self._parts.values() if isinstance(p, Layer) and is_fixed(p)]
        held = [[leaf for _, leaf in sublayers(holder)] for holder in holders]
        constant = {id(part) for _, part in walk(held)}
        return [(n, p) for n, p in self._parameters if p.trainable and id(p) not in constant]

    def _copy_attributes(self, held: list[dict[str, Any]]) -> list[dict[str, Any]]:
        return copy.deepcopy(held, dict(self._parts))

    def state(self) -> Coordinates:
        """A copy of every real number that the layer holds, by dotted name."""
        state = {name: np.array(parameter) for name, parameter in self._parameters}
        for path, holder in self._holders:
            for name, attribute in _get_attributes(holder).items():
                state |= numbers(attribute, dotted(path, name))
        return {name: array for name, array in state.items() if array.dtype.kind == "f"}

    def run(self, method: str, *arguments: Any) -> Any:
        """Call a method, and report an exception as a broken law."""
        with reporting("each method runs", method):
            result = getattr(self.layer, method)(*arguments)
        if method in ("inspectable_apply", "adjustment"):
            with reporting("results have the right structure"):
                require_pair(result, method)
        return result

    def call(self, method: str, **arguments: Any) -> Any:
        """Like `run`, and check that the arguments, other than `aux`, come back unchanged."""
        before = {name: numbers(value) for name, value in arguments.items() if name != "aux"}
        result = self.run(method, *arguments.values())
        for name, old in before.items():
            what = f"{method} changed its argument `{name}`"
            after = ("after", numbers(arguments[name]))
            require_equal("no call changes its inputs", what, ("before", old), after, tolerance=0)
        return result

    def forward(self, x: Any) -> tuple[Any, Any]:
        """`inspectable_apply`, from the starting state."""
        self.reset()
        result, aux = self.run("inspectable_apply", x)
        return result, aux


def _get_attributes(layer: Layer) -> dict[str, Any]:
    # A chain's only slot is a cache of compiled code.
    return vars(layer).copy() if isinstance(layer, Chain) else attributes(layer)


def _assign(layer: Layer, held: dict[str, Any]) -> None:
    for name, value in held.items():
        object.__setattr__(layer, name, value)


@contextmanager
def reporting(law: str, method: str = "") -> Iterator[None]:
    try:
        yield
    except Exception as error:
        detail = f"{method} raised {type(error).__name__}: {error}" if method else str(error)
        raise LawError(law, detail) from error
