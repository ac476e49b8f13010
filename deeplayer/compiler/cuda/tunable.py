"""`Tunable`: a node with several lowerings, of which one is chosen when its program is built."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass

from deeplayer.compiler.buffers.nodes import Access
from deeplayer.compiler.buffers.symbol import Symbol

# Each candidate records its nodes in the current graph, or raises `UnsupportedError`.
type Candidates = dict[str, Callable[[], None]]


@dataclass(frozen=True, eq=False)
class Tunable:
    """`list_candidates(*inputs, *outputs, *settings)` names the lowerings. The fixed rule takes
    the first that is supported. `cost` is the multiply-adds. The operands at the indices `exact`
    are never stored as bfloat16."""

    list_candidates: Callable[..., Candidates]
    inputs: Sequence[Symbol]
    outputs: Sequence[Symbol]
    settings: Sequence[Hashable]
    cost: int
    exact: Sequence[int] = ()

    @property
    def accesses(self) -> list[Access]:
        return [*map(Access, self.inputs), *(Access(x, writes=True) for x in self.outputs)]

    @property
    def candidates(self) -> Candidates:
        return self.list_candidates(*self.inputs, *self.outputs, *self.settings)

    def __str__(self) -> str:
        """All that the best choice depends on, given the card and the precision."""
        operands = [f"{x.dtype}{x.shape}{x.steps}" for x in (*self.inputs, *self.outputs)]
        return " ".join([self.list_candidates.__name__, *operands, *map(repr, self.settings)])
