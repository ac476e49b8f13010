"""`Classifier` and `Regressor`."""

import os
import pickle

import numpy as np
import pandas as pd
import polars as pl
import pytest
from scipy import sparse
from sklearn.base import clone
from sklearn.model_selection import GridSearchCV
from sklearn.neural_network import MLPClassifier
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import MinMaxScaler
from sklearn.utils.estimator_checks import check_estimator

import deeplayer as dl
from deeplayer.interop.sklearn import BernoulliRBM, Classifier, Regressor

pytestmark = pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")

X = np.random.default_rng(0).normal(size=(240, 3))
LABELS = np.where(X[:, 0] > 0, "high", "low")
QUICK = {"hidden_layer_sizes": 16, "learning_rate_init": 0.03, "max_iter": 40, "random_state": 0}


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("estimator", [Classifier(), Regressor()], ids=repr)
def test_scikit_learn_s_checks(estimator):
    check_estimator(estimator)


@pytest.mark.parametrize("solver", ["adam", "sgd"])
def test_an_epoch_equals_that_of_scikit_learn(solver):
    x, y = X[:60], X[:60].argmax(axis=1)
    settings = {"solver": solver, "alpha": 3.0, "shuffle": False, "batch_size": 20}
    settings["epsilon"] = 1e-14  # scikit-learn adds it before the bias correction.
    ours, theirs = (kind((5,), **settings) for kind in (Classifier, MLPClassifier))
    ours.set_params(max_iter=1, standardize=False).fit(x, y)
    theirs.partial_fit(x, y, classes=[0, 1, 2])
    layers = zip(ours.model_[::2], theirs.coefs_, theirs.intercepts_, strict=True)
    for layer, weight, bias in layers:
        weight[...], bias[...] = layer.weight.value.T, layer.bias.value
    ours.optimizer_ = ours._make_optimizer(ours.model_)
    del theirs._optimizer
    for estimator in (ours, theirs):
        estimator.partial_fit(x, y)
    np.testing.assert_allclose(ours.predict_proba(x), theirs.predict_proba(x), rtol=1e-6)


def test_columns_match_by_name_after_pickling():
    table = pd.DataFrame({"a": X[:, 0] * 1e6, "b": X[:, 1] > 0, "c": pd.array(range(240))})
    fitted = Classifier(**QUICK).fit(table, pd.Series(LABELS, dtype="category"))
    restored = pickle.loads(pickle.dumps(fitted))
    assert list(restored.feature_names_in_) == ["a", "b", "c"]
    assert restored.score(table[["c", "a", "b"]], LABELS) > 0.95
    reordered = pl.from_pandas(table[["b", "c", "a"]])
    np.testing.assert_array_equal(restored.predict_proba(reordered), fitted.predict_proba(table))
    with pytest.raises(ValueError, match=r"X lacks columns \['b'\]"):
        restored.predict(table[["a", "c"]])
    with pytest.raises(ValueError, match="missing value in row 7, column 'c'"):
        restored.predict(table.assign(c=table.c.mask(table.c == 7)))


def test_unscaled_targets_are_learned():
    y = np.c_[3e8 + 1e6 * X[:, 0], 1e-6 * X[:, 1]]
    assert Regressor(**QUICK).fit(X, y).score(X, y) > 0.98


@pytest.mark.slow
def test_several_outputs():
    y = np.c_[LABELS, np.array(["a", "b", "c"])[X.argmax(axis=1)]]
    fitted = pickle.loads(pickle.dumps(Classifier(**QUICK).fit(X, y)))
    assert fitted.score(X, y) > 0.9
    assert [part.shape for part in fitted.predict_proba(X)] == [(240, 2), (240, 3)]
    multilabel = Classifier(**QUICK).fit(X, X > 0)
    assert multilabel.predict_proba(X).shape == (240, 3)
    assert multilabel.score(X, X > 0) > 0.9


@pytest.mark.slow
def test_class_and_sample_weights_set_the_prior():
    x, y = np.zeros((100, 3)), np.array(["rare"] * 10 + ["common"] * 90)
    for class_weight, sample_weight, expected in [
        ("balanced", None, 0.5),
        ({"rare": 3}, None, 0.25),
        ({"rare": 3}, np.where(y == "rare", 9, 1), 0.75),
    ]:
        fitted = Classifier(
            **QUICK | {"max_iter": 200, "n_iter_no_change": 200}, class_weight=class_weight
        )
        probabilities = fitted.fit(x, y, sample_weight).predict_proba(x[:1])
        assert probabilities[0, 1] == pytest.approx(expected, abs=0.02)


def test_partial_fit_continues_and_keeps_its_classes():
    fitted = Classifier(**QUICK).partial_fit(X, LABELS, classes=["high", "low", "unseen"])
    for _ in range(10):
        fitted = pickle.loads(pickle.dumps(fitted)) if _ == 5 else fitted
        fitted.partial_fit(X, LABELS)
    assert len(fitted.loss_curve_) == 11
    assert fitted.score(X, LABELS) > 0.9
    with pytest.raises(ValueError, match="label 'other'"):
        fitted.partial_fit(X[:1], ["other"])


@pytest.mark.slow
def test_early_stopping_keeps_the_best_epoch():
    noise = np.random.default_rng(1).integers(2, size=240)
    stopped = Classifier(**QUICK, early_stopping=True, n_iter_no_change=3, tol=0).fit(X, noise)
    best_epoch = 1 + np.argmin(stopped.history_.validation_loss)
    assert stopped.n_iter_ == best_epoch + 4
    shorter = clone(stopped).set_params(max_iter=best_epoch).fit(X, noise)
    np.testing.assert_array_equal(stopped.predict_proba(X), shorter.predict_proba(X))


@pytest.mark.slow
def test_a_sparse_matrix_is_not_made_dense():
    x = sparse.hstack([sparse.csr_array(X), sparse.csr_array((240, 99_997))])
    fitted = Classifier(**QUICK | {"hidden_layer_sizes": ()}, early_stopping=True).fit(x, LABELS)
    assert fitted.scaler_ is None
    assert fitted.score(x, LABELS) > 0.9


def build_embedding(input_count, output_count):
    return dl.Embedding(5, 4) >> dl.Flatten() >> dl.Dense(4 * input_count, output_count)


@pytest.mark.slow
def test_build_gets_the_input_unscaled():
    ids = np.arange(100).reshape(-1, 1) % 5
    assert Classifier(**QUICK, build=build_embedding).fit(ids, ids[:, 0]).score(ids, ids[:, 0]) == 1


@pytest.mark.slow
def test_workers_of_a_grid_search_share_the_cores(monkeypatch):
    monkeypatch.delenv("DEEPLAYER_NUM_THREADS", raising=False)
    scoring = {"accuracy": "accuracy", "threads": lambda *_: dl.get_num_threads()}
    pipeline, grid = make_pipeline(MinMaxScaler(), Classifier(**QUICK)), [1e-4, 100]
    search = GridSearchCV(
        pipeline, {"classifier__alpha": grid}, n_jobs=2, cv=2, scoring=scoring, refit="accuracy"
    ).fit(X, LABELS)
    assert search.best_params_ == {"classifier__alpha": 1e-4}
    assert search.cv_results_["mean_test_threads"].max() <= max(1, os.cpu_count() // 2)


@pytest.mark.parametrize("dtypes", [("f4", "f8"), ("f8", "f4")])
def test_an_rbm_s_transform_keeps_the_input_s_dtype(dtypes):
    fitted = BernoulliRBM(2, n_iter=0).fit(np.eye(3, dtype=dtypes[0]))
    assert fitted.transform(np.eye(3, dtype=dtypes[1])).dtype == dtypes[1]
