import copy
import pickle

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import deeplayer as dl
from deeplayer import kernels
from deeplayer.compiler.traced import Traced
from deeplayer.kernels.sequences.corpus import Corpus
from tests.kernels.support import assert_close, generators, normal

lengths = st.lists(st.sampled_from([2, 0, 1, 5, 40]), min_size=3, max_size=3)
features = st.sampled_from([(3,), (), (17,), (2, 3)])


def ragged(rng, lengths, features):
    return dl.Ragged(normal(rng, sum(lengths), *features), lengths)


@given(st.lists(st.lists(st.integers(-9, 9), max_size=70), max_size=5), st.slices(5))
def test_it_acts_as_its_lists(lists, part):
    x = dl.Ragged.from_lists(lists)
    assert x.tolist() == lists == [x[i].tolist() for i in range(len(x))]
    assert x.values.tolist() == [word for sentence in lists for word in sentence]
    assert x.lengths.tolist() == list(map(len, lists))
    assert x[part].tolist() == lists[part]
    assert x[np.arange(len(x))[::-1]].tolist() == lists[::-1]
    assert dl.Ragged.concatenate([x, x[part]]).tolist() == lists + lists[part]
    assert pickle.loads(pickle.dumps(x)).tolist() == copy.deepcopy(x).tolist() == lists


def test_it_keeps_a_copy_of_its_values():
    values, sizes = np.arange(64), np.array([60, 4])
    x = dl.Ragged(values, sizes)
    values[:], sizes[:] = 0, 0
    assert x[1].tolist() == [60, 61, 62, 63]


@given(lengths, features, generators)
def test_arithmetic_is_that_of_the_values(lengths, features, rng):
    a, b = ragged(rng, lengths, features), ragged(rng, lengths, features)
    assert_close((a + np.float64(2) * b - a * b).values, a.values + (2 - a.values) * b.values)
    with kernels.reference():
        assert_close(dl.add(a, dl.scale(b, -3.0)).values, a.values - 3 * b.values)


@given(lengths, features, generators)
def test_padding_and_back(lengths, features, rng):
    x = ragged(rng, lengths, features)
    padded = x.padded(41)
    for row, sequence in zip(padded, x, strict=True):
        assert np.array_equal(row[: len(sequence)], sequence)
        assert not row[len(sequence) :].any()
    assert x.unpadded(padded).tolist() == x.tolist()
    assert dl.Ragged.from_padded(padded, lengths).tolist() == x.tolist()
    assert dl.Ragged.from_padded(padded, np.arange(41) < x.lengths[:, None]).tolist() == x.tolist()


@given(generators, features)
def test_a_replayed_batch_is_the_chosen_sequences(rng, features):
    x = ragged(rng, rng.permutation([0, 0, 1, 3, 7, 7, 300, 2, 90]), features)
    rows = rng.permutation(9)[:3]
    batch = Traced(lambda corpus, rows: corpus[rows])(Corpus(x), rows)
    assert batch.tolist() == [x[row].tolist() for row in rows]


def test_one_long_sequence_is_paid_for_once():
    corpus = Corpus(dl.Ragged.from_lists([[1] * 10_000] + [[2]] * 999))
    take = Traced(lambda corpus, rows: corpus[rows])
    assert len(take(corpus, np.arange(500)).buffer) < 2 * 10_500
    with pytest.raises(ValueError, match="twice"):
        take(corpus, np.zeros(500, int))


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: dl.Ragged([1, 2], [1, 2]), "add up to 3"),
        (lambda: dl.Ragged([1, 2], [3, -1]), "from 0 up"),
        (lambda: dl.Ragged([1, 2], [1.5, 0.5]), "whole numbers"),
        (lambda: dl.Ragged([1], np.array([2**63, 2**63, 1], np.uint64)), "add up to"),
        (lambda: dl.Ragged.from_lists([1, 2]), "each sequence"),
        (lambda: dl.Ragged.from_lists([["a"]]), "Vocabulary"),
        (lambda: dl.Ragged.from_lists([[[1, 2]], [[3]]]), "one shape"),
        (lambda: dl.Ragged([1, 2], [2, 0]) + dl.Ragged([1, 2], [1, 1]), "lengths differ"),
        (lambda: dl.Ragged([1, 2], [2]).padded(1), "2 tokens does not fit in 1"),
        (lambda: dl.Ragged.from_padded([[1, 2]], [3]), "3 tokens does not fit in 2"),
        (lambda: dl.Dense(1, 1)(dl.Ragged([[1.0]], [1])), "Dense.*SequencePool"),
    ],
)
def test_mistakes_are_named(make, message):
    with pytest.raises(ValueError, match=message):
        make()
