"""`ComputationGraph`: the operations that a thread has run, in order."""

from __future__ import annotations

import threading
import weakref
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from typing import TYPE_CHECKING, Any

import numpy as np

from deeplayer_protocols import Layer, NoAdjustment, add, ties

if TYPE_CHECKING:
    from deeplayer.graph.tensor import Op


class GraphError(ValueError):
    """A tensor or a gradient that does not belong where it was used."""


class Adjustments:
    """What backward passes have found for layers, summed for each leaf until it is taken."""

    def __init__(self) -> None:
        self.totals: dict[int, Any] = {}
        self.layers: dict[int, weakref.ref[Layer]] = {}

    def collect(self, layer: Layer, adjustment: Any) -> None:
        totals = self.totals
        for leaf, part in ties.leaf_adjustments(layer, adjustment):
            key = id(leaf)
            if key not in totals:
                # Another object may get this id once the layer is freed.
                self.layers[key] = weakref.ref(leaf, lambda _, key=key: totals.pop(key, None))  # type: ignore[misc]
            totals[key] = add(totals.get(key), part)

    def take(self, layer: Layer) -> Any:
        self.layers.pop(id(layer), None)
        return self.totals.pop(id(layer), NoAdjustment())


PENDING = Adjustments()
"""Like a parameter's `grad`, these outlast the graph."""


class ComputationGraph:
    """`ops` in the order in which they ran. Each thread has a current graph of its own."""

    def __init__(self, adjustments: Adjustments = PENDING) -> None:
        self.ops: list[Op] = []
        self.belongs_to_layer = adjustments is not PENDING
        self.has_selection = False
        """Whether `np.where` was called, which may have discarded infinite values."""
        self.adjustments = adjustments
        self._swept = 0

    @classmethod
    def get_cg(cls, reset: bool = False) -> ComputationGraph:
        """This thread's graph, or with `reset` a new one in its place."""
        if reset:
            CURRENT.graph.release()
            CURRENT.graph = cls(CURRENT.graph.adjustments)
        return CURRENT.graph

    def reg_op(self, op: Op) -> None:
        op.idx = len(self.ops)
        self.ops.append(op)

    def withdraw(self, op: Op) -> None:
        if self.holds(op):
            del self.ops[op.idx]
            for later in self.ops[op.idx :]:
                later.idx -= 1

    def holds(self, op: Op) -> bool:
        return op.idx < len(self.ops) and self.ops[op.idx] is op

    def clear(self) -> None:
        """Forget the gradients that an earlier sweep passed on, or they would count again."""
        for op in self.ops[: self._swept]:
            for output in op.outputs:
                output.grad = None
        self._swept = 0

    def sweep(self, count: int) -> None:
        """Run the first `count` operations backward."""
        self._swept = count
        with np.errstate(all="ignore") if self.has_selection else nullcontext():
            for op in reversed(self.ops[:count]):
                op.backward()

    def release(self) -> None:
        """Operations and their results refer to each other. Parted, they are freed at once."""
        for op in self.ops:
            op.ctx, op.outputs = {}, ()
        self.ops.clear()

    @contextmanager
    def current(self) -> Iterator[None]:
        outer, CURRENT.graph = CURRENT.graph, self
        try:
            yield
        finally:
            CURRENT.graph = outer


class _Current(threading.local):
    def __init__(self) -> None:
        self.graph = ComputationGraph()


CURRENT = _Current()


def reset_computation_graph() -> ComputationGraph:
    """Start a new graph, and free the old one. Parameters keep their gradients."""
    return ComputationGraph.get_cg(reset=True)
