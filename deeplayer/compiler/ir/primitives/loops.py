"""A loop whose body is traced once, however many times it runs."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from deeplayer.backend.arrays import Array
from deeplayer.compiler.ir.graph import ArrayType, Graph
from deeplayer.compiler.ir.primitive import primitive
from deeplayer.compiler.ir.recording import RECORDING, is_tracing


@dataclass(eq=False)
class Body:
    """The graph of `step`. Its inputs are the step's arguments, then the tracers in `free`."""

    step: Callable[..., None]
    graph: Graph
    free: Sequence[Any]

    def __str__(self) -> str:
        return str(self.graph)


def _find_written(body: Body, *arguments: Any) -> list[Any]:
    operands = [operand for group in arguments[:4] for operand in group]
    return [
        x
        for x, value in zip(operands, body.graph.inputs, strict=True)
        if value in body.graph.updates
    ]


@primitive(lambda *_: None, ["sequences", "state", "constants", "free"], writes=_find_written)
def loop(
    body: Body,
    sequences: Sequence[Array],
    state: Sequence[Array],
    constants: Sequence[Array],
    free: Sequence[Array],
    room: int,
    reverse: bool,
) -> None:
    """The op that `scan` records."""
    unroll_loop(body.step, sequences, state, constants, room, reverse)


def unroll_loop(
    step: Callable[..., None],
    sequences: Sequence[Any],
    state: Sequence[Any],
    constants: Sequence[Any],
    room: int,
    reverse: bool,
) -> None:
    for t in range(len(sequences[0]))[:: -1 if reverse else 1]:
        step(*(x[t] for x in sequences), *state, *constants)


def scan(
    step: Callable[..., None],
    sequences: Sequence[Array],
    state: Sequence[Array],
    constants: Sequence[Array],
    room: int,
    reverse: bool = False,
) -> None:
    """For each t, `step(*(x[t] for x in sequences), *state, *constants)`.

    Sequences are (steps, batch, ...), and the state is (batch, ...). `step` calls kernels, checks
    no values, and writes into its arguments other than the constants. It must treat the rows of
    the batch independently, for it may be given a few at a time. `room` is about how many
    temporary elements it needs for one row.
    """
    if not is_tracing():
        unroll_loop(step, sequences, state, constants, room, reverse)
    elif len(sequences[0]):
        types = [ArrayType(x.shape[1:], x.dtype) for x in sequences]
        types += [ArrayType(x.shape, x.dtype) for x in (*state, *constants)]
        trace = RECORDING.get().trace_subgraph(step, types)
        body = Body(step, trace.graph, trace.free)
        loop(body, sequences, state, constants, trace.free, room, reverse)
