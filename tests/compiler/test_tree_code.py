"""Generated code for one structure agrees with the general walk."""

from collections import OrderedDict, namedtuple
from dataclasses import dataclass

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from deeplayer.compiler.ir.structure import flatten_tree
from deeplayer.compiler.ir.tree_code import Flattener, compile_unflatten

Pair = namedtuple("Pair", "left right")


@dataclass
class Box:
    content: object


def create_containers(children):
    lists = st.lists(children, max_size=2)
    dictionaries = st.dictionaries(st.sampled_from(["a", "b'\n", 3]), children, max_size=2)
    records = st.builds(Pair, children, children) | st.builds(Box, children)
    return lists | lists.map(tuple) | dictionaries | dictionaries.map(OrderedDict) | records


trees = st.recursive(
    st.sampled_from([None, 1, "text", np.ones(1)]), create_containers, max_leaves=4
)


@given(st.lists(trees, min_size=2, max_size=6))
def test_each_tree_is_flattened_and_rebuilt_whatever_came_before(sequence):
    flattener = Flattener()
    for tree in sequence:
        expected = flatten_tree(tree)
        assert flattener.flatten(tree) == expected
        assert flattener.flatten(tree) == expected
        assert flatten_tree(compile_unflatten(expected[1])(expected[0])) == expected
