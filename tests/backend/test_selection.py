"""Globs over dotted names."""

import pytest

from deeplayer.backend.selection import select_names

NAMES = ["weight", "1.weight", "1.bias", "10.weight", "head.0.weight", "table[0]"]


@pytest.mark.parametrize(
    ("globs", "expected"),
    [
        ("1", ["1.weight", "1.bias"]),
        ("head.", ["head.0.weight"]),
        ("*.weight", ["weight", "1.weight", "10.weight", "head.0.weight"]),
        (("head", "*.bias"), ["1.bias", "head.0.weight"]),
        ("!*.weight", ["1.bias", "table[0]"]),
        (["1*", "!*.bias"], ["1.weight", "10.weight"]),
        ("table[0]", ["table[0]"]),
    ],
)
def test_selected_names_keep_their_order(globs, expected):
    assert select_names(NAMES, globs) == expected


@pytest.mark.parametrize(
    ("globs", "message"),
    [
        (["1", "*.bais"], r"groups='\*\.bais' matches no name; the nearest names are \['1\.bias'"),
        ("!Head", "matches no name"),
        (["1", "!1"], "excludes every name"),
        ([], "a glob or a list of globs"),
        (3, "a glob or a list of globs"),
    ],
)
def test_an_empty_selection_is_an_error(globs, message):
    with pytest.raises(ValueError, match=message):
        select_names(NAMES, globs, "groups")
