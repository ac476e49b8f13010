"""`groups=`, lists of models, `LBFGS`, `EMA` and `ReduceOnPlateau`."""

import copy
import pickle
from functools import partial

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import deeplayer as dl
from deeplayer.compiler import traced

RNG = np.random.default_rng(0)
X = RNG.normal(size=(16, 3)).astype(np.float32)
Y = np.sin(X[:, :2])
fit = partial(dl.fit, x=X, y=Y, loss=dl.MSE, batch_size=8, progress=False, shuffle=False)


class Scale(dl.Layer):
    def __init__(self):
        self.gain = 1.0

    def inspectable_apply(self, x):
        return x * self.gain, None

    def adjustment(self, x, aux, gradient):
        return {"gain": float((x * gradient).sum())}, gradient * self.gain

    def move(self, adjustment):
        self.gain += adjustment["gain"]


def make_model():
    dl.seed(0)
    return dl.Dense(3, 4) >> dl.Tanh() >> dl.Dense(4, 2)


def assert_same_weights(first, second, tolerance=0):
    actual, expected = map(dl.ravel_parameters, (first, second))
    np.testing.assert_allclose(actual, expected, rtol=0, atol=tolerance)


def test_a_group_moves_as_under_an_optimizer_of_its_own():
    model, twin = make_model(), make_model()
    options = {"schedule": dl.CosineSchedule(9), "weight_decay": 0.5}
    own = {"lr": 0.1, "betas": (0.5, 0.9), "weight_decay": 0.0}
    grouped = dl.AdamW(model, groups={"2": {"lr": 9.0}, model[2]: own}, **options)
    separate = dl.AdamW(twin[0], **options), dl.AdamW(twin[2], **options | own)
    for lr in (0.1, 0.02):
        grouped.groups["2"]["lr"] = separate[1].lr = lr
        fit(model, optimizer=grouped, epochs=1)
        for rows in (slice(8), slice(8, 16)):
            y, aux = twin.inspectable_apply(X[rows])
            adjustment = twin.parameter_adjustment(X[rows], aux, dl.MSE(Y[rows]).aux_data(y))
            separate[0].step(adjustment[0])
            separate[1].step(adjustment[2])
        assert_same_weights(model, twin, 1e-6)


def test_groups_reach_a_tied_weight_by_either_name_and_a_plain_attribute():
    first, second, scale = dl.Dense(2, 2, bias=False), dl.Dense(2, 2, bias=False), Scale()
    second.weight, before = first.weight, first.weight.value.copy()
    groups = {second: {"lr": 0.5}, "*.gain": {"lr": 0.0, "weight_decay": 1}}
    optimizer = pickle.loads(pickle.dumps(dl.SGD([first, second, scale], lr=1, groups=groups)))
    optimizer.step(({"weight": np.ones((2, 2))}, {"weight": np.ones((2, 2))}, {"gain": 1.0}))
    first, _, scale = optimizer.model.children()
    assert np.allclose(first.weight.value, before - 1)
    assert scale.gain == 1


@pytest.mark.parametrize(
    ("groups", "message"),
    [
        ({"*.bais": {"lr": 1}}, r"'\*.bais' matches no name.*\.bias"),
        ({dl.Dense(1, 1): {"lr": 1}}, r"Dense\(1, 1\), which is no part"),
        ({"0": {"momentum": 1}}, r"'momentum'.*'betas', 'eps', 'lr', 'weight_decay'"),
        ({"0": {"clip_norm": 1}}, "a group can set"),
        ({"0": {"betas": (0.9, 2)}}, "beta 2.*got 2"),
        ({"0": {"lr": -1}}, "lr.*got -1"),
        ([{"lr": 1}], "must be a dict"),
    ],
)
def test_bad_groups_are_refused(groups, message):
    with pytest.raises(ValueError, match=message):
        dl.Adam(make_model(), groups=groups)


def test_a_list_of_models_trains_as_their_chain():
    model, twin = make_model(), make_model()
    fit(model, optimizer=dl.Adam([model[0], model[2]], clip_norm=0.1), epochs=2)
    fit(twin, optimizer=dl.Adam(twin, clip_norm=0.1), epochs=2)
    assert_same_weights(model, twin)


@pytest.mark.parametrize("is_native", [True, False])
def test_ema_follows_each_update_in_fit(is_native):
    model, snapshots = make_model() if is_native else make_model() >> Scale(), []

    def read_weights(model):
        return [*dl.ravel_parameters(model), getattr(model[-1], "gain", 1.0)]

    twin, ema = copy.deepcopy(model), dl.EMA(model, 0.75)
    fit(model, optimizer=dl.SGD(model, 0.1, accumulate=2), epochs=3, callbacks=[ema])
    record = [lambda run: snapshots.append(read_weights(twin))]
    fit(twin, optimizer=dl.SGD(twin, 0.1, accumulate=2), epochs=3, callbacks=record)
    expected = np.array([0.75 * 0.75, 0.75 * 0.25, 0.25]) @ snapshots
    assert np.allclose(read_weights(ema.average), expected, atol=1e-6)
    assert (ema.count, ema.every_steps > 1) == (3, is_native)


@pytest.mark.parametrize("name", ["Adam", pytest.param("LBFGS", marks=pytest.mark.slow)])
def test_a_resumed_run_equals_an_uninterrupted_one(name, tmp_path):
    def run(epochs, **options):
        model = make_model()
        own = {"groups": {model[2]: {"lr": 0.1}}} if name == "Adam" else {"max_iterations": 2}
        optimizer, ema = getattr(dl, name)(model, 0.5, **own), dl.EMA(model, 0.5)
        callbacks = [ema, dl.ReduceOnPlateau(0.5, 1, threshold=0.999)]
        fit(model, optimizer=optimizer, epochs=epochs, callbacks=callbacks, **options)
        return {"model": model, "average": ema.average}, optimizer.lr

    run(4, checkpoint=tmp_path / "run")
    (resumed, lr), (whole, expected_lr) = run(6, checkpoint=tmp_path / "run"), run(6)
    assert_same_weights(resumed, whole)
    assert lr == expected_lr == 0.125


def test_ema_is_saved_in_a_dict_of_models(tmp_path):
    model, twin = make_model(), make_model()
    ema, other = dl.EMA(model, 0.5), dl.EMA(twin, 0.5)
    fit(model, optimizer=dl.SGD(model, 0.1), epochs=1, callbacks=[ema])
    other.update()
    dl.save(tmp_path / "file", {"model": model, "ema": ema})
    dl.load(tmp_path / "file", {"model": twin, "ema": other})
    ema.update(), other.update()
    assert_same_weights(ema.average, other.average)
    assert other.count == 3


def test_lbfgs_minimizes_the_rosenbrock_function():
    class Rosenbrock(dl.Derived):
        def __init__(self):
            self.point = dl.Parameter(np.array([-1.2, 1.0]))

        def forward(self, x):
            a, b = self.point.value[0], self.point.value[1]
            return x * np.stack([1 - a, 10 * (b - a * a)])

    model = Rosenbrock()
    step = dl.TrainingStep(model, dl.MSE, dl.LBFGS(model, max_iterations=60))
    assert step(np.ones((1, 2)), np.zeros((1, 2))) == pytest.approx(12.1)
    assert np.allclose(model.point.value, 1, atol=1e-4)


def test_lbfgs_traces_only_in_its_first_step(monkeypatch):
    model = make_model()
    step = dl.TrainingStep(model, dl.MSE, dl.LBFGS(model, max_iterations=3))
    first_loss = step(X, Y)
    monkeypatch.setattr(traced, "Plan", None)
    assert step(X, Y) < first_loss


def test_lbfgs_with_groups_solves_ridge_regression():
    model = dl.to(dl.Dense(3, 2), dtype="f8")
    groups = {"bias": {"weight_decay": 0, "lr": 0.1}}
    dl.TrainingStep(model, dl.MSE, dl.LBFGS(model, weight_decay=0.3, groups=groups))(X, Y)
    design = np.c_[X, np.ones(16)]
    expected = np.linalg.solve(design.T @ design + np.diag([4.8, 4.8, 4.8, 0]), design.T @ Y)
    assert np.allclose(np.c_[model.weight.value, model.bias.value], expected.T, atol=1e-5)

    weight = model.weight.value.copy()
    dl.TrainingStep(model, dl.MSE, dl.LBFGS(model, groups={"weight": {"lr": 0}}))(X, Y + 1)
    assert (model.weight.value == weight).all()
    assert np.allclose(model.bias.value, expected[3] + 1, atol=1e-5)
    with pytest.raises(ValueError, match=r"sets \['tolerance'\]; a group can set"):
        dl.LBFGS(model, groups={"bias": {"tolerance": 1}})


@pytest.mark.slow
def test_lbfgs_updates_statistics_once_and_trains_plain_attributes():
    model = make_model() >> dl.BatchNorm(2, momentum=1.0) >> dl.Dropout(0.1) >> Scale()
    expected_mean = make_model()(X).mean(0)
    step = dl.TrainingStep(model, dl.MSE, dl.LBFGS(model))
    first_loss = step(X, Y)
    assert np.allclose(model[3].running_mean.value, expected_mean, atol=1e-6)
    assert dl.MSE(Y)(model(X)) != first_loss > step(X, Y)
    assert model[-1].gain != 1


@pytest.mark.peer
@settings(max_examples=8)
@given(st.integers(1, 6), st.integers(1, 5), st.floats(0.05, 0.5))
def test_lbfgs_without_a_line_search_equals_pytorch(iteration_count, history_size, lr):
    import torch

    model = dl.to(make_model(), dtype="float64")
    weights = [torch.tensor(w, requires_grad=True) for w in dl.parameters(model).values()]
    peer = torch.optim.LBFGS(weights, lr, iteration_count, 99, history_size=history_size)
    options = {"max_iterations": iteration_count, "history_size": history_size}
    step = dl.TrainingStep(model, dl.MSE, dl.LBFGS(model, lr, line_search=False, **options))

    def compute_loss():
        peer.zero_grad()
        hidden = (torch.tensor(X).double() @ weights[0].T + weights[1]).tanh()
        loss = (hidden @ weights[2].T + weights[3] - torch.tensor(Y)).square().mean()
        loss.backward()
        return loss

    for _ in range(3):
        assert step(X, Y) == pytest.approx(peer.step(compute_loss).item(), rel=1e-8)


@pytest.mark.peer
@given(
    st.lists(st.floats(0.5, 1), max_size=30), st.integers(0, 2), st.integers(0, 2), st.booleans()
)
def test_reduce_on_plateau_equals_pytorch(values, patience, cooldown, is_maximized):
    import torch

    options = {"patience": patience, "cooldown": cooldown, "threshold": 0.1, "min_lr": 0.01}
    options |= {"factor": 0.5, "mode": "max" if is_maximized else "min"}
    optimizer, peer = dl.SGD(dl.Dense(1, 1), 1.0), torch.optim.SGD([torch.zeros(1)], 1.0)
    plateau = dl.ReduceOnPlateau(**options)
    scheduler = torch.optim.lr_scheduler.ReduceLROnPlateau(peer, **options)
    for value in values:
        plateau.update(optimizer, value)
        scheduler.step(value)
        assert optimizer.lr == peer.param_groups[0]["lr"]
