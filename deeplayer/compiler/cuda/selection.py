"""From a buffer graph to works and calls of libraries, with one lowering for each tunable node."""

from __future__ import annotations

import contextlib
import functools
import hashlib
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from typing import Any

from deeplayer.compiler.buffers.graph import Graph, use_graph
from deeplayer.compiler.buffers.lifetimes import find_live_nodes
from deeplayer.compiler.buffers.lowering import COMMON_LOWERINGS
from deeplayer.compiler.buffers.nodes import Map
from deeplayer.compiler.buffers.symbol import Buffer
from deeplayer.compiler.cuda import cudnn
from deeplayer.compiler.cuda.chains import Node
from deeplayer.compiler.cuda.formulas import as_work
from deeplayer.compiler.cuda.gpu import gpu
from deeplayer.compiler.cuda.library import UnsupportedError
from deeplayer.compiler.cuda.loops import Loop
from deeplayer.compiler.cuda.tunable import Tunable


def compute_choice_key(node: Tunable) -> str:
    text = f"{_describe_libraries()} {gpu().name} {gpu().precision} {node}"
    return hashlib.sha256(text.encode()).hexdigest()[:32]


@functools.cache
def _describe_libraries() -> str:
    frontend = cudnn.load_frontend()
    versions = frontend and (frontend.__version__, frontend.backend_version())
    return f"{gpu().cupy.cuda.runtime.runtimeGetVersion()} {versions}"


def record_nodes() -> contextlib.AbstractContextManager[Graph]:
    """A new graph for lowerings to append to."""
    return use_graph(Graph("cuda", COMMON_LOWERINGS))


def select_lowerings(
    nodes: Sequence[Any],
    results: Collection[Buffer],
    preferred: Mapping[Tunable, str | None],
    labels: Mapping[Any, str],
) -> tuple[list[Node], dict[Tunable, str]]:
    """The concrete nodes, and the candidate that each tunable node got: the preferred one if that
    is supported, or else the first that is."""
    selected: dict[Tunable, str] = {}
    concrete: list[Node] = []
    with record_nodes() as target:
        for node in nodes:
            start = len(target.nodes)
            if isinstance(node, Tunable):
                selected[node] = _record_candidate(node, preferred.get(node))
            elif isinstance(node, Loop):
                body, inner = select_lowerings(node.body, node.outer_buffers, preferred, {})
                target.add(replace(node, body=body))
                selected |= inner
            else:
                target.add(node)
            for new in target.nodes[start:]:
                concrete.append(as_work(new) if isinstance(new, Map) else new)
                concrete[-1].label = labels.get(node)
    return find_live_nodes(concrete, results), selected


def _record_candidate(node: Tunable, preferred: str | None) -> str:
    candidates = node.candidates
    for name in sorted(candidates, key=lambda name: name != preferred):
        with contextlib.suppress(UnsupportedError):
            candidates[name]()
            return name
    raise AssertionError(f"no candidate supports {node}")
