"""Selecting dotted names by glob: parts of a file, optimizer groups, layers to edit."""

from __future__ import annotations

import difflib
import fnmatch
import re
from collections.abc import Iterable

type Globs = str | Iterable[str]

_SUGGESTION_COUNT = 5


def select_names(names: Iterable[str], globs: Globs, argument: str = "select") -> list[str]:
    """The `names` that `globs` select, in their original order.

    A glob selects each name that it matches, and everything below it: "1" selects "1.weight" but
    not "10.weight". `*` also matches dots, and a leading "*." may match nothing. A glob that starts
    with "!" excludes names, from all of them if every glob does. A glob that matches no name is a
    `ValueError` that names `argument` and lists the nearest names.

    >>> from deeplayer.backend.selection import select_names
    >>> select_names(["0.weight", "0.bias", "2.weight"], ["*.weight", "!2"])
    ['0.weight']
    """
    candidates = list(names)
    is_collection = isinstance(globs, Iterable) and not isinstance(globs, str)
    patterns = list(globs) if is_collection else [globs]
    if not patterns or not all(isinstance(pattern, str) for pattern in patterns):
        raise ValueError(f"{argument} must be a glob or a list of globs, got {globs!r}")
    included: set[str] = set()
    excluded: set[str] = set()
    for pattern in map(str, patterns):
        glob = pattern.removeprefix("!")
        matches = match_glob(candidates, glob)
        if not matches:
            raise ValueError(
                f"{argument}={pattern!r} matches no name; {suggest_names(candidates, glob)}"
            )
        (included if glob == pattern else excluded).update(matches)
    selected = set(included or candidates) - excluded
    if not selected:
        raise ValueError(f"{argument}={globs!r} excludes every name that it matches")
    return [name for name in candidates if name in selected]


def match_glob(names: Iterable[str], glob: str) -> list[str]:
    """The `names` that one glob selects, which may be none."""
    stem = glob.removesuffix(".")
    forms = {stem, stem.removeprefix("*.")}
    matcher = re.compile("|".join(fnmatch.translate(f + end) for f in forms for end in ("", ".*")))
    return [name for name in names if name == glob or matcher.match(name)]


def suggest_names(names: Iterable[str], query: str) -> str:
    """The end of an error message: the `names` that are most similar to `query`."""
    nearest = difflib.get_close_matches(query.strip("*"), {*names}, _SUGGESTION_COUNT, cutoff=0)
    return f"the nearest names are {nearest}" if nearest else "there are no names to select from"
