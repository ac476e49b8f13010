"""The passes, in the order in which they run."""

from __future__ import annotations

import os
import sys
from collections.abc import Callable, Container
from functools import partial, update_wrapper

from deeplayer.compiler.ir.graph import Graph
from deeplayer.compiler.ir.primitive import AnyPrimitive
from deeplayer.compiler.passes.common_subexpressions import eliminate_common_subexpressions
from deeplayer.compiler.passes.constants import fold_constants
from deeplayer.compiler.passes.copies import elide_copies, insert_copies
from deeplayer.compiler.passes.dead_code import eliminate_dead_code
from deeplayer.compiler.passes.expansion import expand_composites
from deeplayer.compiler.passes.fusion import fuse_elementwise
from deeplayer.compiler.passes.reassociation import reassociate_products

PASSES: list[Callable[[Graph], Graph]] = [
    eliminate_dead_code,
    fold_constants,
    eliminate_common_subexpressions,
    fuse_elementwise,
    eliminate_dead_code,
    elide_copies,
    reassociate_products,
    insert_copies,
]


def run_passes(graph: Graph, lowered: Container[AnyPrimitive] = ()) -> Graph:
    """Expand the composite primitives that are not `lowered` whole, and apply `PASSES`. With
    `DEEPLAYER_DEBUG=graph`, the graph after each pass goes to standard error."""
    prints = "graph" in os.environ.get("DEEPLAYER_DEBUG", "").split(",")
    if prints:
        print(f"# traced\n{graph}", file=sys.stderr)
    expand: Callable[[Graph], Graph] = partial(expand_composites, kept=lowered)
    update_wrapper(expand, expand_composites)
    for rewrite in [expand, *PASSES]:
        graph = rewrite(graph)
        if prints:
            print(f"# after {rewrite.__name__}\n{graph}", file=sys.stderr)
    return graph
