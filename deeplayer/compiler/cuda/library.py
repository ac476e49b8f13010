"""`LibraryCall`: a node for a call of cuBLAS or cuDNN."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from deeplayer.compiler.buffers.nodes import Access
from deeplayer.compiler.buffers.symbol import Symbol
from deeplayer.compiler.cuda.memory import Bases


class UnsupportedError(Exception):
    """A candidate lowering cannot serve these operands on this card."""


@dataclass(eq=False)
class LibraryCall:
    """`launch(addresses, workspace, workspace_size)` gets the address of each input, then of each
    output. The operands at the indices `rounded` must be stored as bfloat16."""

    launch: Callable[[Sequence[int], int, int], None]
    inputs: Sequence[Symbol]
    outputs: Sequence[Symbol]
    workspace: Symbol
    rounded: Sequence[int] = ()
    label: str | None = None

    @property
    def accesses(self) -> list[Access]:
        written = [*self.outputs, self.workspace]
        return [*map(Access, self.inputs), *(Access(x, writes=True) for x in written)]

    def __call__(self, bases: Bases) -> None:
        addresses = [bases.address(x) for x in (*self.inputs, *self.outputs)]
        self.launch(addresses, bases.address(self.workspace), self.workspace.size)


def create_workspace(size: int) -> Symbol:
    """A temporary, so that calls on different streams never share one."""
    return Symbol.new((max(size, 1),), np.uint8)
