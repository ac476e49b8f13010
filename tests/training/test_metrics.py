"""Metrics, several losses, named terms, `steps=` and training with no targets."""

import itertools
from functools import partial

import numpy as np
import pytest
from scipy.special import expit, softmax
from sklearn import metrics

import deeplayer as dl
from tests.training.parts import Spy, bits, examples, fit, network

X, Y = examples()
WEIGHTS = np.linspace(1, 2, len(X))


@pytest.mark.parametrize("kind", ["two logits", "one logit", "three classes"])
def test_scikit_learns_functions_get_labels_or_probabilities(kind):
    y = Y + (X[:, 2] > 0.5) if kind == "three classes" else Y
    model = dl.Dense(3, {"two logits": 2, "one logit": 1, "three classes": 3}[kind])
    logits = model(X).astype(float)
    scores = softmax(logits, 1) if kind != "one logit" else expit(np.c_[-logits, logits])
    labels, scores = scores.argmax(1), scores if kind == "three classes" else scores[:, 1]
    functions = {
        "f1": (partial(metrics.f1_score, average="macro"), labels),
        "kappa": (metrics.cohen_kappa_score, labels),
        "auc": (partial(metrics.roc_auc_score, multi_class="ovr"), scores),
        "log": (metrics.log_loss, scores),
    }
    result = dl.evaluate(
        model,
        X,
        y[:, None] if kind == "one logit" else y,
        loss=dl.BinaryCrossEntropy if kind == "one logit" else dl.CrossEntropy,
        sample_weights=WEIGHTS,
        metrics={name: function for name, (function, _) in functions.items()},
        batch_size=5,
    )
    expected = {n: f(y, given, sample_weight=WEIGHTS) for n, (f, given) in functions.items()}
    assert result.metrics == pytest.approx(expected, rel=1e-5)
    assert result.loss == pytest.approx(expected["log"], rel=1e-5)


def test_other_functions_get_the_models_output():
    def largest(target, y_pred):
        return np.abs(y_pred - target).max()

    model, y = network(), X[:, :2]
    result = dl.evaluate(
        model, X, y, loss=dl.MSE, metrics=[largest, metrics.r2_score], batch_size=5
    )
    expected = {"largest": largest(y, model(X)), "r2_score": metrics.r2_score(y, model(X))}
    assert result.metrics == pytest.approx(expected, rel=1e-5)


def test_token_metrics_leave_out_ignored_labels():
    words = dl.Ragged.from_lists([[0, 1, 2], [2], [1, 1]])
    loss = partial(dl.TokenLoss, partial(dl.CrossEntropy, ignore=2))
    result = dl.evaluate(
        dl.Embedding(3, 2), words, words, loss=loss, metrics=metrics.accuracy_score
    )
    assert result.metrics == {"accuracy_score": result.accuracy}


@pytest.mark.slow
def test_metrics_reach_the_log_the_plot_and_the_checkpoint(tmp_path, capsys):
    options = {"validation": (X[:9], Y[:9]), "metrics": {"auc": metrics.roc_auc_score}}
    unbroken_model = network()
    unbroken = fit(unbroken_model, epochs=3, progress=True, **options)
    auc = metrics.roc_auc_score(Y[:9], np.diff(unbroken_model(X[:9])))
    assert unbroken.metrics["validation_auc"][-1] == auc
    assert f"validation auc {auc:.4g}" in capsys.readouterr().err
    for epochs in (2, 3):
        history = fit(network(), epochs=epochs, checkpoint=tmp_path / "run", **options)
    assert history == unbroken
    drawn = {
        line.get_label(): list(line.get_ydata()) for a in history.plot().axes for line in a.lines
    }
    assert drawn["training auc"] == history.metrics["auc"]
    assert drawn["validation auc"] == history.metrics["validation_auc"]


@pytest.mark.parametrize(("mode", "best_epoch"), [("max", 2), ("min", 1)])
def test_early_stopping_monitors_a_metric(mode, best_epoch):
    values = iter([1, 5, 2, 3, 4])
    stopping = dl.EarlyStopping(2, monitor="score", mode=mode)
    history = fit(
        network(), epochs=5, metrics={"score": lambda *_: next(values)}, callbacks=stopping
    )
    assert (stopping.best_epoch, len(history.loss)) == (best_epoch, best_epoch + 2)
    with pytest.raises(ValueError, match="mode='max'"):
        dl.EarlyStopping(monitor="validation_auc")
    with pytest.raises(ValueError, match=r"score is \[nan, nan\]"):
        fit(network(), metrics={"score": lambda *_: np.nan}, callbacks=stopping)


def test_a_run_on_an_iterable_resumes_with_its_metrics(tmp_path):
    batches, options = dl.Batches(X, Y, size=5), {"metrics": metrics.accuracy_score}
    expected = fit(network(), batches, epochs=3, **options)
    for epochs in (1, 2, 3):
        history = fit(network(), batches, epochs=epochs, checkpoint=tmp_path / "run", **options)
    assert history == expected


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({"auc": "roc_auc"}, "must be a function"),
        ({"loss": max}, "is taken"),
        (metrics.confusion_matrix, "must return one number"),
    ],
)
def test_bad_metrics_are_named(given, message):
    with pytest.raises(ValueError, match=message):
        fit(network(), metrics=given)


def make_two_heads(*extra):
    dl.seed(0)
    return dl.Chain([dl.Dense(3, 4), *extra, dl.Branches(dl.Dense(4, 2), dl.Dense(4, 1))])


class ByHand(dl.Loss):
    def __init__(self, y):
        self.losses = dl.CrossEntropy(y[0]), dl.MSE(y[1])

    def inspectable_apply(self, outputs):
        (a, da), (b, db) = (
            f.inspectable_apply(x) for f, x in zip(self.losses, outputs, strict=True)
        )
        return a + 0.25 * b, (da, 0.25 * db)


@pytest.mark.parametrize("extra", [(), pytest.param((Spy(),), marks=pytest.mark.slow)])
@pytest.mark.parametrize("names", [("loss_0", "loss_1"), ("label", "amount")])
def test_several_losses_equal_their_sum(names, extra):
    parts, y = (dl.CrossEntropy, (dl.MSE, 0.25)), (Y, X[:, :1])
    loss = parts if names[0] == "loss_0" else dict(zip(names, parts, strict=True))
    targets = y if names[0] == "loss_0" else dict(zip(names, y, strict=True))
    expected = fit(make_two_heads(), X, y, loss=ByHand, validation=(X, y))
    history = fit(make_two_heads(*extra), X, targets, loss=loss, validation=(X, targets))
    for prefix in ("", "validation_"):
        total = getattr(expected, f"{prefix}loss")
        np.testing.assert_allclose(getattr(history, f"{prefix}loss"), total, rtol=1e-5)
        np.testing.assert_allclose(
            np.add(*[history.metrics[prefix + n] for n in names]), total, 1e-5
        )
    model = make_two_heads(*extra)
    value = ByHand(y)(model(X))
    assert dl.TrainingStep(model, loss, dl.SGD(model))(X, targets) == pytest.approx(value)


def test_each_output_has_its_own_mass_and_metrics():
    model, y = make_two_heads(), (Y + (X[:, 2] > 0), X[:, :1])
    losses = {"label": partial(dl.CrossEntropy, ignore=2), "amount": dl.MSE}
    scorers = {"label": {"accuracy": metrics.accuracy_score}}
    history = fit(model, X, y, loss=losses, optimizer=dl.SGD(model, 0), metrics=scorers)
    first, second = model(X)
    right, counted = losses["label"](y[0]).correct(first)
    expected = [losses["label"](y[0])(first), dl.MSE(y[1])(second), right / counted]
    found = [history.metrics[name][0] for name in ("label", "amount", "label_accuracy")]
    assert found == pytest.approx(expected, rel=1e-5)


def test_losses_must_match_the_outputs_and_the_targets():
    with pytest.raises(dl.StructureError, match="y must have the same"):
        fit(make_two_heads(), X, Y, loss=(dl.CrossEntropy, dl.MSE))
    with pytest.raises(dl.StructureError, match="output must have the same"):
        fit(network(), X, (Y, Y), loss=(dl.CrossEntropy, dl.MSE))


class Energy(dl.Loss):
    def __init__(self, target):
        assert target is None

    def inspectable_apply(self, x):
        return float((x**2).mean()), 2 * x / x.size


@pytest.mark.parametrize("is_iterable", [False, True])
def test_fit_with_no_targets(is_iterable):
    zeros = np.zeros((len(X), 5))
    expected = fit(network()[:1], X, zeros, loss=dl.MSE, validation=(X, zeros))
    x, batch_size = (dl.Batches(X, size=5), None) if is_iterable else (X, 5)
    history = fit(network()[:1], x, loss=Energy, batch_size=batch_size, validation=x)
    assert history.loss == pytest.approx(expected.loss, rel=1e-5)
    assert history.validation_loss == pytest.approx(expected.validation_loss, rel=1e-5)


@pytest.mark.parametrize(("steps", "epochs", "taken"), [(0, None, 0), (7, None, 7), (12, 2, 10)])
def test_steps_ends_the_run(steps, epochs, taken):
    model = network()
    adam = dl.Adam(model)
    history = fit(model, optimizer=adam, steps=steps, epochs=epochs, validation=(X, Y))
    assert adam.updates == taken
    assert len(history.loss) == len(history.validation_loss) == -(-taken // 5)


def test_steps_ends_an_endless_iterable(capsys):
    model, batches = network(), itertools.repeat((X, Y))
    adam = dl.Adam(model)
    fit(model, batches, optimizer=adam, steps=6, epochs=None, progress=True)
    assert adam.updates == 6
    assert "epoch 1, step 6/6" in capsys.readouterr().err


@pytest.mark.slow
def test_a_run_resumes_with_more_steps(tmp_path):
    unbroken = network()
    expected = fit(unbroken, steps=13, epochs=None)
    for steps in (3, 3, 5, 13, 13):
        model = network()
        history = fit(model, steps=steps, epochs=None, checkpoint=tmp_path / "run")
    assert (history, bits(model)) == (expected, bits(unbroken))
