"""SciPy sparse matrices into `Dense`."""

import copy
import functools

import numpy as np
import pytest
from scipy import sparse

import deeplayer as dl


def make_data(row_count=37, width=50, density=0.1):
    generator = np.random.default_rng(0)
    dense = generator.normal(size=(row_count, width)).astype(np.float32)
    dense *= generator.random(dense.shape) < density
    dense[3] = 0
    return dense, generator.integers(3, size=row_count)


def make_model(width=50):
    dl.seed(0)
    return dl.Dense(width, 19) >> dl.Tanh() >> dl.Dense(19, 3)


def train(x, y, make_optimizer=dl.SGD, epochs=2, **options):
    model = make_model()
    options = {"batch_size": 8, "loss": dl.CrossEntropy, "progress": False} | options
    dl.fit(model, x, y, optimizer=make_optimizer(model, 0.05), epochs=epochs, **options)
    return model


def assert_same_weights(first, second):
    for a, b in zip(dl.parameters(first).values(), dl.parameters(second).values(), strict=True):
        np.testing.assert_allclose(a, b, atol=2e-5)


@pytest.mark.parametrize("kind", [sparse.csr_matrix, sparse.coo_array, sparse.dok_array])
@pytest.mark.parametrize("dtype", [np.float64, np.int64, bool])
def test_each_format_gives_the_dense_matrix_s_output(kind, dtype):
    dense, model = (make_data()[0] * 3).astype(dtype), make_model()
    np.testing.assert_allclose(dl.predict(model, kind(dense)), model(dense), atol=1e-5)
    np.testing.assert_allclose(model(kind(dense)), model(dense), atol=1e-5)
    assert dl.predict(model, kind(dense[:0])).shape == (0, 3)


def test_the_gradient_holds_the_columns_that_occur_and_duplicates_add_up():
    x = sparse.csr_array(([1.0, 2.0, 4.0], [5, 5, 1], [0, 2, 3]), shape=(2, 7))
    layer, gradient = dl.Dense(7, 3), np.arange(6.0).reshape(2, 3)
    adjustment, backprop = layer.adjustment(x, None, gradient)
    assert backprop is None
    assert sorted(adjustment["weight"].rows) == [1, 5]
    expected = gradient.T @ x.toarray()
    np.testing.assert_array_equal(adjustment["weight"], expected)
    np.testing.assert_array_equal(copy.deepcopy(adjustment["weight"]) * 2 - expected, expected)


@pytest.mark.parametrize(
    "make_optimizer",
    [dl.SGD, dl.Adagrad, functools.partial(dl.SGD, accumulate=3, clip_norm=0.5)],
    ids=["sgd", "adagrad", "accumulated"],
)
def test_training_equals_the_dense_matrix_s(make_optimizer):
    dense, y = make_data()
    expected = train(dense, y, make_optimizer)
    assert_same_weights(train(sparse.csr_array(dense), y, make_optimizer), expected)


@pytest.mark.slow
def test_adam_with_decay_skips_exactly_the_columns_that_do_not_occur():
    dense, y = make_data(density=0.02)
    adam = functools.partial(dl.Adam, weight_decay=0.1)
    model, expected = (train(x, y, adam, batch_size=37) for x in (sparse.csr_array(dense), dense))
    absent = ~dense.any(axis=0)
    assert absent.any()
    expected[0].weight[:, absent] = make_model()[0].weight[:, absent]
    assert_same_weights(model, expected)


@pytest.mark.slow
def test_an_iterable_resumes_and_other_columns_are_another_run(tmp_path):
    dense, y = make_data()
    batches = dl.Batches(sparse.csr_array(dense), y, size=8)
    options = {"batch_size": None, "checkpoint": tmp_path / "run"}
    train(batches, None, epochs=1, **options)
    assert_same_weights(train(batches, None, **options), train(dense, y))
    padded = np.c_[dense[:, :49], np.zeros(37, np.float32)]
    train(sparse.csr_array(padded), y, checkpoint=tmp_path / "arrays")
    with pytest.raises(dl.CheckpointError, match="data"):
        train(sparse.csr_array(np.roll(padded, 1, axis=1)), y, checkpoint=tmp_path / "arrays")


def test_errors_name_the_cause():
    dense, y = make_data()
    with pytest.raises(ValueError, match=r"\(batch, 49\), got \(37, 50\)"):
        dl.predict(make_model(49), sparse.csr_array(dense))
    with pytest.raises(ValueError, match="only Dense takes"):
        dl.predict(dl.Tanh() >> make_model(), sparse.csr_array(dense))
    dense[20, 41] = np.nan
    with pytest.raises(ValueError, match="training x has nan in row 20, column 41"):
        train(sparse.csr_array(dense), y)
