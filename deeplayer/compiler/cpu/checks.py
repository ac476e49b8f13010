"""Checks of values, made inside a program."""

from __future__ import annotations

from collections.abc import Callable

from deeplayer.compiler.buffers.graph import graph
from deeplayer.compiler.buffers.nodes import Access
from deeplayer.compiler.buffers.symbol import Symbol
from deeplayer.compiler.cpu.routine import Call, Routine
from deeplayer.compiler.cpu.stage import Stage


def stop_if(failed: Symbol, value: Symbol, error: Callable[[float], Exception]) -> None:
    graph().checks.append((value, error))
    pointers = {"failed": Access(failed), "value": Access(value)}
    call = Call(_stop_if, value.dtype, (), pointers, {"number": len(graph().checks)})
    graph().add(Stage([call], 1, 0, checks=True))


def _stop_if(code: Routine) -> None:
    with code.when(code.pointers["failed"].load() > 0):
        code.leave(code.integers["number"])
