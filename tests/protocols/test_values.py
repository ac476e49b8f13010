from collections import OrderedDict, namedtuple
from dataclasses import dataclass

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import deeplayer as dl

Pair = namedtuple("Pair", ["first", "second"])


@dataclass(frozen=True, slots=True)
class Box:
    content: object


@dataclass
class Mass:
    kilograms: float

    def __post_init__(self):
        assert self.kilograms > 0


@dataclass
class Turn:
    degrees: float

    def __add__(self, other):
        return Turn((self.degrees + other.degrees) % 360)

    def __mul__(self, factor):
        return Turn(self.degrees * factor % 360)


@dataclass
class Bounded:
    value: float

    def move(self, adjustment):
        self.value = min(self.value + adjustment, 1.0)


TREES = st.recursive(
    st.integers(-9, 9).map(float) | st.none() | st.just(dl.NoAdjustment()),
    lambda part: st.one_of(
        st.lists(part, max_size=3),
        st.lists(part, max_size=3).map(tuple),
        st.dictionaries(st.sampled_from(["a", "b", 1, 2]), part, max_size=3),
        st.builds(Pair, part, part),
        st.builds(Box, part),
    ),
    max_leaves=8,
)


@given(TREES)
def test_unflatten_undoes_flatten(tree):
    leaves, structure = dl.flatten(tree)
    assert dl.unflatten(structure, leaves) == tree
    assert hash(structure) == hash(dl.flatten(dl.scale(tree, 2))[1])
    assert [leaf for _, leaf in dl.named_leaves(tree)] == leaves


@given(TREES, st.integers(-3, 3))
def test_arithmetic_is_leaf_by_leaf(tree, factor):
    expected = dl.map_leaves(lambda x: (1 + factor) * x, tree)
    assert dl.add(tree, dl.scale(tree, factor)) == expected
    assert dl.moved(tree, dl.scale(tree, factor)) == expected
    assert dl.add(tree, dl.NoAdjustment()) == tree


def test_the_order_of_a_dict_does_not_matter():
    assert dl.flatten({"a": 1, 2: 3}) == dl.flatten(OrderedDict({2: 3, "a": 1}))
    assert dl.add({"a": 1, "b": 2}, {"b": 10, "a": 20}) == {"a": 21, "b": 12}


def test_leaves_are_named_by_key_field_and_position():
    assert dl.named_leaves({"x": Pair([5], Box(6))}) == [("x.first.0", 5), ("x.second.content", 6)]


def test_a_gradient_need_not_be_a_valid_value():
    assert dl.scale(Mass(2.0), -1).kilograms == -2.0


def test_a_type_that_conforms_by_itself_is_asked():
    assert isinstance(Turn(0), dl.DiffArithmetic)
    assert dl.add([Turn(350)], dl.scale([Turn(10)], 2)) == [Turn(10)]
    value = Bounded(0.5)
    assert isinstance(value, dl.Movable)
    assert (dl.moved((value,), (3.0,)), value) == ((Bounded(1.0),), Bounded(0.5))


def test_arrays_are_not_changed():
    a, b = np.ones(3), np.arange(3.0)
    np.testing.assert_equal([dl.add(a, b), dl.scale(b, 2)], [[1, 2, 3], [0, 2, 4]])
    np.testing.assert_equal([a, b], [[1, 1, 1], [0, 1, 2]])


@pytest.mark.parametrize(
    ("a", "b", "message"),
    [
        ((1.0, 2.0), (1.0,), r"\(float, float\) against \(float\)"),
        ({"a": 1.0}, {"b": 1.0}, "'a': float.* against .*'b': float"),
        (1.0, [1.0], r"float against \[float\]"),
        (np.ones((3, 1)), np.ones(3), r"\[3, 1\] and .*\[3\]"),
        (object(), object(), "object cannot serve as an adjustment"),
    ],
)
def test_a_mismatch_is_refused(a, b, message):
    with pytest.raises(dl.LayerError, match=message):
        dl.add(a, b)


@pytest.mark.parametrize("leaves", [[1], [1, 2, 3]])
def test_unflatten_counts_its_leaves(leaves):
    with pytest.raises(dl.StructureError, match="leaves"):
        dl.unflatten(dl.flatten((1, 2))[1], leaves)
