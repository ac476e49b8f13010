"""Estimates of the fraction of an array's elements that are not zero."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import numpy as np

from deeplayer.compiler.buffers.graph import Graph
from deeplayer.compiler.buffers.nodes import Map
from deeplayer.compiler.buffers.symbol import Buffer, Symbol
from deeplayer.compiler.cpu.stage import Stage
from deeplayer.compiler.ir.expressions import results_of, unchanged

_NODES_TO_SEARCH = 200


def copy_densities(
    source_graph: Graph, source: Symbol, target_graph: Graph, target: Symbol
) -> None:
    """Note that `target` holds the values of `source`, which another graph computes."""
    estimate = functools.partial(
        estimate_densities, source.buffer, source_graph, len(source_graph.nodes)
    )
    target_graph.densities[target.buffer] = estimate


def estimate_densities(buffer: Buffer, source: Graph, node_count: int) -> list[float]:
    """Judged by where it comes from, never by its values, so that a plan follows from shapes."""
    for node in reversed(source.nodes[:node_count][-_NODES_TO_SEARCH:]):
        if buffer in source.densities:
            break
        if any(access.writes and access.symbol.buffer is buffer for access in node.accesses):
            sources = [access.symbol.buffer for access in node.accesses if not access.writes]
            if isinstance(node, Map) and node.formula is not unchanged and node.inputs:
                dtypes = tuple(operand.symbol.dtype for operand in node.inputs)
                return [_estimate_density(node.formula, dtypes)]
            if isinstance(node, Stage) and len(sources) > 1:
                return [1.0]
            buffer = sources[0] if sources else buffer  # Copies and pools pass their zeros on.
    if buffer in source.densities:
        return source.densities[buffer]()
    if buffer.temporary:
        return [1.0]
    return [0.15, 1.0]  # Data, which may be anything.


@functools.lru_cache(256)
def _estimate_density(formula: Callable[..., Any], dtypes: tuple[np.dtype[Any], ...]) -> float:
    """From a trial: sampled states are mostly off, and a rectifier passes about half."""
    generator = np.random.default_rng(0)
    with np.errstate(all="ignore"):
        trial = results_of(formula, [generator.normal(size=64).astype(dtype) for dtype in dtypes])
    if any(np.isin(result, (0, 1)).all() for result in trial):
        return 0.35
    return 0.6 if any(np.mean(result == 0) > 0.2 for result in trial) else 1.0
