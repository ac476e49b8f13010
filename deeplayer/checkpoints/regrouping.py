"""Matching paths between models that differ only in how their chains are nested.

`body >> head` is one flat chain, but in `body.frozen() >> head` the body is a single stage, and so
is a `Learner`. The leaves are in the same order in both.
"""

from __future__ import annotations

from collections import defaultdict
from itertools import pairwise

from deeplayer.checkpoints.capture import Node
from deeplayer.checkpoints.nodes import list_prefixes

type Span = tuple[int, int]


def align_paths(stored: Node, present: Node) -> dict[str, str]:
    """The present path for each stored one, as far as the two descriptions' leaves agree."""
    leaf_count = 0
    for (first, one), (second, other) in zip(
        stored["layers"].items(), present["layers"].items(), strict=False
    ):
        if one["class"] != other["class"] or _drop_indices(first) != _drop_indices(second):
            break
        leaf_count += 1
    candidates = defaultdict(list)
    for path, signature in _compute_signatures(present).items():
        candidates[signature].append(path)
    aligned = {"": ""}
    present_paths = {path for paths in candidates.values() for path in paths}
    for path, signature in _compute_signatures(stored).items():
        if signature[0][1] < leaf_count and candidates[signature]:
            aligned[path] = candidates[signature].pop(0)
        else:  # It must not be mistaken for the present layer at the same path.
            aligned[path] = f"{path} (in the file)" if path in present_paths else path
    return aligned


def _drop_indices(path: str) -> list[str]:
    return [part for part in path.split(".") if not part.isdecimal()]


def _compute_signatures(model: Node) -> dict[str, tuple[Span, bool, tuple[object, ...]]]:
    """For each path but the root: the indices of its first and last leaf, whether it is a leaf,
    and for a fork its classes."""
    spans: dict[str, Span] = {}
    for index, leaf in enumerate(model["layers"]):
        for path in list_prefixes(leaf):
            spans[path] = spans.get(path, (index, index))[0], index
    forks = model.get("forks", {})
    return {
        path: (span, path in model["layers"], tuple(forks.get(path, ())))
        for path, span in spans.items()
        if path
    }


def list_branch_sizes(model: Node) -> list[list[int]]:
    """For each fork with several branches, the number of leaves in each branch."""
    sizes: dict[str, dict[str, int]] = {
        path: defaultdict(int)
        for path, classes in model.get("forks", {}).items()
        if classes[0] != "Residual"
    }
    for leaf in model["layers"]:
        for branch, parent in pairwise(list_prefixes(leaf)):
            if parent in sizes:
                sizes[parent][branch] += 1
    return [list(branches.values()) for branches in sizes.values()]
