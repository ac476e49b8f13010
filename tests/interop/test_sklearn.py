import pickle

import numpy as np
import pytest
from scipy import sparse
from sklearn import neural_network
from sklearn.datasets import load_digits, load_wine
from sklearn.linear_model import RidgeClassifier
from sklearn.model_selection import GridSearchCV, cross_val_score
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import MinMaxScaler
from sklearn.utils.estimator_checks import check_estimator
from threadpoolctl import threadpool_limits

import deeplayer as dl
from deeplayer.interop.sklearn import BernoulliRBM, DBNClassifier
from tests.rbm.enumeration import bars

FITTED = ("components_", "intercept_visible_", "intercept_hidden_", "h_samples_")


@pytest.fixture(autouse=True, scope="module")
def one_blas_thread():
    """On a busy machine, scikit-learn's many small products wait long for a second thread."""
    with threadpool_limits(1, "blas"):
        yield


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("estimator", [BernoulliRBM(), DBNClassifier()], ids=repr)
@pytest.mark.slow
def test_scikit_learn_s_checks(estimator):
    check_estimator(estimator)


def test_it_has_the_arguments_and_attributes_of_the_original():
    x = bars(25)
    ours, theirs = BernoulliRBM(5).fit(x), neural_network.BernoulliRBM(5).fit(x)
    assert BernoulliRBM().get_params() == neural_network.BernoulliRBM().get_params()
    for name in FITTED:
        assert getattr(ours, name).shape == getattr(theirs, name).shape
        assert getattr(ours, name).dtype == np.float32
    assert list(ours.get_feature_names_out()) == list(theirs.get_feature_names_out())
    for v in (x, x[0]):
        assert (ours.gibbs(v).shape, ours.gibbs(v).dtype) == (v.shape, theirs.gibbs(v).dtype)


def test_with_the_original_s_weights_it_gives_the_original_s_results():
    x = bars(200).astype(np.float64)
    ours, theirs = BernoulliRBM(5), neural_network.BernoulliRBM(5, random_state=0).fit(x)
    for name in FITTED[:3]:
        setattr(ours, name, getattr(theirs, name))
    np.testing.assert_allclose(ours.transform(x), theirs.transform(x))
    np.testing.assert_allclose(ours.to_rbm()(x), theirs.transform(x))
    # Theirs flips one unit at random.
    sampled = theirs.score_samples(np.tile(x, (200, 1))).mean()
    assert ours.score_samples(x).mean() == pytest.approx(sampled, rel=0.02)


def test_it_learns_as_well_as_the_original():
    def likelihood(kind, seed):
        model, rbm = kind(8, n_iter=40, batch_size=20, random_state=seed).fit(x), dl.RBM(16, 8)
        for array, name in zip(rbm.arrays(), FITTED, strict=False):
            array[...] = getattr(model, name)
        return dl.log_likelihood(rbm, x).mean()

    x = bars(200)
    ours, theirs = (
        np.mean([likelihood(kind, seed) for seed in range(5)])
        for kind in (BernoulliRBM, neural_network.BernoulliRBM)
    )
    assert ours == pytest.approx(theirs, abs=0.2)
    assert ours > -8  # It starts at −11.1.


def test_partial_fit_goes_on_from_where_it_was_even_after_a_pickle():
    x, model = bars(20), BernoulliRBM(8, random_state=0)
    for _ in range(400):
        model.partial_fit(x)
    other = pickle.loads(pickle.dumps(model))
    assert np.array_equal(other.partial_fit(x).components_, model.partial_fit(x).components_)
    assert model.score_samples(x).mean() > -6  # It starts at −11.1.


def test_sparse_input_gives_the_dense_result():
    x = bars(25)
    dense, thin = (BernoulliRBM(5, random_state=0).fit(v) for v in (x, sparse.csc_array(x)))
    np.testing.assert_allclose(thin.transform(sparse.csr_matrix(x)), dense.transform(x), rtol=1e-5)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_scaled_data_may_end_a_rounding_error_above_one(dtype):
    x = MinMaxScaler().fit_transform(np.random.default_rng(0).normal(3, 2, (53, 40)).astype(dtype))
    assert x.max() > 1
    BernoulliRBM(2, n_iter=1).fit(x)
    assert DBNClassifier(2, epochs=1).fit(x, np.arange(53) % 2).dbn_.visible_units == "binary"


def test_values_outside_the_range_are_pointed_out():
    with pytest.warns(UserWarning, match="got 0 to 255; scale"):
        BernoulliRBM(2).fit(bars(5) * 255)
    with pytest.raises(ValueError, match="got 255; scale"):
        DBNClassifier(2, visible_units="binary").fit(bars(4) * 255, [0, 1, 0, 1])


@pytest.mark.parametrize("name", ["n_components", "learning_rate", "batch_size", "n_iter"])
def test_bad_arguments_are_named(name):
    with pytest.raises(ValueError, match=name):
        BernoulliRBM(**{name: -1}).fit(bars(5))


@pytest.mark.parametrize("estimator", [BernoulliRBM(3), DBNClassifier(3, epochs=1)], ids=repr)
def test_the_library_s_random_stream_is_left_alone(estimator):
    dl.seed(0)
    expected = dl.generator().random()
    dl.seed(0)
    estimator.set_params(random_state=1).fit(bars(4), [0, 1, 0, 1])
    assert dl.generator().random() == expected


@pytest.mark.parametrize(
    ("stages", "name"),
    [
        (
            [
                BernoulliRBM(learning_rate=0.05, random_state=0),
                RidgeClassifier(0.01),
            ],
            "n_components",
        ),
        ([DBNClassifier(epochs=20, random_state=0)], "hidden_layer_sizes"),
    ],
)
def test_a_grid_search_over_a_pipeline(stages, name):
    x, y = load_digits(return_X_y=True)
    pipeline = make_pipeline(MinMaxScaler(), *stages)
    name = f"{pipeline.steps[1][0]}__{name}"
    search = GridSearchCV(pipeline, {name: [1, 64]}, cv=2, error_score="raise")
    search.fit(x[:1200], y[:1200])
    assert search.best_params_ == {name: 64}
    assert search.score(x[1200:], y[1200:]) > 0.8


def test_unscaled_features_get_gaussian_units():
    x, y = load_wine(return_X_y=True)
    model = DBNClassifier((32,), random_state=0)
    assert cross_val_score(model, x, y, cv=2).mean() > 0.9
    assert model.fit(x, y).dbn_.visible_units == "gaussian"
