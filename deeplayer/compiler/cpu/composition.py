"""Formulas that follow one another on the same boxes become one loop, joined in registers."""

from __future__ import annotations

import functools
from collections.abc import Callable, Collection, Sequence
from typing import Any

import numpy as np

from deeplayer.compiler.buffers.nodes import Map, Operand
from deeplayer.compiler.buffers.symbol import Buffer
from deeplayer.compiler.ir.expressions import results_of

_MOST_OPERANDS = 16

# A formula, the places of its operands among the values so far, and the dtypes of its results.
_Link = tuple[Callable[..., Any], tuple[int, ...], tuple[np.dtype[Any], ...]]


def can_follow(run: Sequence[Map], node: Map) -> bool:
    maps = [*run, node]
    varying = {o for each in maps for o in each.inputs + each.outputs if any(o.symbol.steps)}
    alike = all(
        (each.shape, each.real, each.indices) == (node.shape, node.real, None) for each in maps
    )
    return alike and bool(run[0].inputs) and len(varying) <= _MOST_OPERANDS


def composed(run: Sequence[Map], private: Collection[Buffer]) -> Map:
    """One map that does the work of `run`. It does not store the `private` buffers."""
    inputs: dict[Operand, None] = {}
    made: set[Operand] = set()
    for node in run:
        inputs.update({operand: None for operand in node.inputs if operand not in made})
        made.update(node.outputs)
    places = {operand: place for place, operand in enumerate(inputs)}
    links, count = [], len(inputs)
    for node in run:
        sources = tuple(places[operand] for operand in node.inputs)
        links.append((node.formula, sources, tuple(o.symbol.dtype for o in node.outputs)))
        places.update({operand: place for place, operand in enumerate(node.outputs, count)})
        count += len(node.outputs)
    written = dict.fromkeys(operand for node in run for operand in node.outputs)
    outputs = [o for o in written if o.symbol.buffer not in private] or run[-1].outputs
    formula = _joined(tuple(links), tuple(places[operand] for operand in outputs))
    return Map(formula, run[0].real, list(inputs), outputs)


@functools.lru_cache(4096)
def _joined(links: tuple[_Link, ...], outputs: tuple[int, ...]) -> Callable[..., Any]:
    def formula(*operands: Any) -> tuple[Any, ...]:
        values, stored, code = list(operands), list(operands), operands[0].code
        for link, sources, dtypes in links:
            results = results_of(link, [values[place] for place in sources])
            for result, dtype in zip(results, dtypes, strict=True):
                value = code.value(result, dtype, operands[0].lanes)
                stored.append(value)
                # The fence keeps each rounding, so that fused and unfused work give the same bits.
                is_float = dtype.kind == "f"
                values.append(
                    value.intrinsic("arithmetic.fence").astype(code.real) if is_float else value
                )
        return tuple(stored[place] for place in outputs)

    return formula
