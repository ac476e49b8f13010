"""`check_layer` on generated cases of the layers that `strategies.layers` does not draw."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import deeplayer as dl
from deeplayer.testing import check_layer


def sequences(rng, features):
    if rng.random() < 0.5:
        return rng.normal(size=(*rng.integers(1, 5, 2), features))
    lengths = [*rng.integers(0, 5, 2), 2]
    return dl.Ragged(rng.normal(size=(sum(lengths), features)), lengths)


def words(rng, count):
    return dl.Ragged.from_lists([rng.integers(count, size=n).tolist() for n in (3, 0, 2)])


def coin(rng):
    return bool(rng.integers(2))


# Each takes a generator and three sizes from 1 to 4, and gives a layer and its input.
CASES = {
    "Conv1d": lambda r, a, b, c: (dl.Conv1d(a, b, c, stride=b), r.normal(size=(2, a, c + 4))),
    "ConvTranspose2d": lambda r, a, b, c: (
        dl.ConvTranspose2d(a, b, c, stride=a),
        r.normal(size=(2, a, b, 3)),
    ),
    "Im2Col": lambda r, a, b, c: (dl.Im2Col(a, b), r.normal(size=(2, c, a + 2, a + c))),
    "Col2Im": lambda r, a, b, c: (dl.Col2Im(a, b), r.normal(size=(c, 2 * a * b))),
    "MatMul": lambda r, a, b, c: (dl.MatMul(), (r.normal(size=(a, b)), r.normal(size=(b, c)))),
    "RBM": lambda r, a, b, c: (dl.RBM(a, b), r.random((c, a))),
    "DBN": lambda r, a, b, c: (dl.DBN([a, b, c]), r.random((3, a))),
    "Embedding": lambda r, a, b, c: (dl.Embedding(a, b), words(r, a)),
    "WordDropout": lambda r, a, b, c: (dl.WordDropout(0.3) >> dl.Embedding(a, b), words(r, a)),
    "SequencePool": lambda r, a, b, c: (
        dl.SequencePool(("sum", "mean", "max")[b % 3]),
        sequences(r, a),
    ),
    "LSTM": lambda r, a, b, c: (dl.LSTM(a, b, reverse=coin(r)), sequences(r, a)),
    "GRU": lambda r, a, b, c: (dl.GRU(a, b, reverse=coin(r)), sequences(r, a)),
    "Bidirectional": lambda r, a, b, c: (
        dl.Bidirectional(dl.GRU(a, b), dl.LSTM(a, c, reverse=True)),
        sequences(r, a),
    ),
    "SelfAttention": lambda r, a, b, c: (
        dl.SelfAttention(a * b, b, causal=coin(r)),
        sequences(r, a * b),
    ),
    "PerToken": lambda r, a, b, c: (dl.PerToken(dl.Dense(a, b)), sequences(r, a)),
    "LastStep": lambda r, a, b, c: (dl.LastStep(reverse=coin(r)), sequences(r, a)),
}


def check(name, seed):
    rng = np.random.default_rng(seed)
    dl.seed(seed)
    check_layer(*CASES[name](rng, *rng.integers(1, 5, 3).tolist()))


@pytest.mark.parametrize("name", CASES)
@settings(max_examples=4)
@given(seed=st.integers(0, 2**32))
def test_a_generated_case_passes(name, seed):
    check(name, seed)
