"""Whole steps, through the real launch code: N replays equal N eager steps on the CPU."""

import copy
import functools

import numpy as np
import pytest
import scipy.sparse

import deeplayer as dl
from deeplayer import kernels
from deeplayer.backend.devices import on_gpu, to_host
from deeplayer.training import epoch, finiteness
from deeplayer.training.data import gpu_transfer, sources
from tests.cuda.standin import state
from tests.cuda.support import Gain, assert_same, assert_same_state, on_device
from tests.kernels.support import normal

RNG = np.random.default_rng(0)
X, Y = normal(RNG, 43, 6, dtype="f4"), RNG.integers(3, size=43)
BITS = X > 0
SENTENCES = dl.Ragged.from_lists([RNG.integers(30, size=RNG.integers(9)) for _ in Y])


def perceptron():
    dl.seed(0)
    return dl.Dense(6, 9) >> dl.Tanh() >> dl.Dropout(0.2) >> dl.Dense(9, 3)


def fit(model, x=X, y=Y, optimizer=dl.Adam, **options):
    dl.seed(1)
    defaults = {"loss": dl.CrossEntropy, "epochs": 3, "batch_size": 8, "progress": False}
    optimizer = optimizer if isinstance(optimizer, dl.Optimizer) else optimizer(model)
    return dl.fit(model, x, y, optimizer=optimizer, **defaults | options)


def assert_trains_alike(model, train, slack=10):
    """The CPU runs the plain references, one kernel at a time."""
    twin = dl.to(copy.deepcopy(model), device="cuda")
    with kernels.reference():
        expected = train(model)
    history = train(twin)
    np.testing.assert_allclose(history.loss, expected.loss, rtol=slack * 1e-5)
    np.testing.assert_allclose(history.validation_loss, expected.validation_loss, rtol=slack * 1e-5)
    assert_same_state(twin, model, slack)
    return twin


OPTIMIZERS = {
    "SGD": functools.partial(dl.SGD, lr=0.1, weight_decay=0.01, clip_norm=0.5),
    "Momentum": functools.partial(dl.Momentum, lr=0.1, accumulate=2),
    "Adagrad": dl.Adagrad,
    "RMSProp": dl.RMSProp,
    "Adam": functools.partial(dl.Adam, lr=0.01, schedule=dl.CosineSchedule(18)),
    "AdamW": dl.AdamW,
    "AdaptiveStep": dl.AdaptiveStep,
}


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_each_optimizer(name):
    train = functools.partial(fit, x=X[:40], y=Y[:40], optimizer=OPTIMIZERS[name])
    assert_trains_alike(perceptron(), train)


def test_a_convolutional_network_with_a_short_last_batch_and_validation():
    model = dl.Conv2d(1, 3, 3, padding=1, bias=False) >> dl.BatchNorm(3) >> dl.ReLU()
    model = model >> dl.MaxPool2d(2) >> dl.Flatten() >> dl.Dense(27, 3)
    images = RNG.integers(256, size=(43, 1, 6, 7), dtype=np.uint8)
    train = functools.partial(fit, x=images, validation=(images[:8], Y[:8]))
    twin = assert_trains_alike(model, train)
    assert_same(dl.predict(twin, images[:16], batch_size=8), model(images[:16]), slack=10)


@pytest.mark.parametrize("lowering", ["tile", "cublas"])
def test_float64(prefer, lowering):
    prefer(lowering)
    train = functools.partial(fit, x=X[:40], y=Y[:40])
    assert_trains_alike(dl.to(perceptron(), dtype=np.float64), train, slack=100)


@pytest.mark.parametrize("options", [{}, {"accumulate": 2, "clip_norm": 1.0}])
def test_sparse_embeddings(options):
    model = dl.Embedding(30, 5) >> dl.SequencePool("mean") >> dl.Dense(5, 3)
    optimizer = functools.partial(dl.Adam, **options)
    assert_trains_alike(
        model, functools.partial(fit, x=SENTENCES[:40], y=Y[:40], optimizer=optimizer)
    )


@pytest.mark.parametrize(
    ("build", "options"),
    [
        (lambda: dl.DBN([6, 5, 4]), {"validation": BITS[:8]}),
        (lambda: dl.RBM(6, 5), {"k": 2, "persistent": True, "centring": True, "sparsity": 0.1}),
        (lambda: dl.RBM(6, 5, visible_units="gaussian"), {"batch_size": None}),
    ],
)
def test_pretraining_draws_the_same_samples(build, options):
    def train(model):
        dl.seed(1)
        return dl.pretrain(
            model, BITS[:40], epochs=3, progress=False, **{"batch_size": 8} | options
        )

    dl.seed(0)
    assert_trains_alike(build(), train)


def test_sampling_and_likelihoods():
    def measures(rbm, x):
        dl.seed(2)
        samples = (
            rbm.sample(4, 3),
            rbm.gibbs(x, 2, clamped=[True] * 3 + [False] * 3, clamped_hidden={1: 0}),
        )
        estimate = dl.estimate_log_partition(rbm, x, chains=4, temperatures=5)
        return (*samples, dl.log_likelihood(rbm, x), dl.pseudo_likelihood(rbm, x)), estimate

    dl.seed(0)
    rbm = dl.RBM(6, 5)
    ours = measures(dl.to(copy.deepcopy(rbm), device="cuda"), on_device(BITS))
    theirs = measures(rbm, BITS)
    for found, expected in zip(ours[0], theirs[0], strict=True):
        np.testing.assert_allclose(found.get(), expected, rtol=1e-5)
    assert ours[1] == pytest.approx(theirs[1], rel=1e-3)


def test_an_epoch_is_a_few_graphs_and_the_host_waits_only_at_its_end(counts, monkeypatch, prefer):
    prefer("cublas")
    monkeypatch.setattr(epoch, "_SECONDS_PER_GPU_CALL", 1e6)  # The stand-in is no GPU for speed.
    events, epochs = [], []
    for owner, name in ((state, "wait"), (state.Graph, "launch")):
        monkeypatch.setattr(owner, name, noting(events, name, getattr(owner, name)))

    def note(run):
        epochs.append((events.copy(), counts.copy()))
        events.clear()
        counts.clear()

    fit(dl.to(perceptron(), device="cuda"), epochs=6, callbacks=[note])
    seen, counted = epochs[-1]
    launch_count = seen.index("wait")
    assert 1 <= launch_count <= 6
    assert set(seen[launch_count:]) == {"wait"}
    assert counted["launch"] == counted["product"] == counted["capture"] == 0


def noting(events, name, function):
    def noted(*arguments):
        events.append(name)
        return function(*arguments)

    return noted


def test_a_users_layer_runs_between_graphs(counts, prefer):
    prefer("cublas")
    model = dl.Dense(6, 9) >> dl.Tanh() >> Gain(9) >> dl.Dense(9, 3)
    twin = assert_trains_alike(
        model, functools.partial(fit, x=X[:40], y=Y[:40], optimizer=dl.AdamW)
    )
    assert_same(twin[2].gain, model[2].gain, slack=10)
    assert counts["graph"] > 15


def test_a_users_plain_float_trains_beside_arrays_on_the_gpu():
    class Scale(dl.Layer):
        def __init__(self):
            self.factor = 1.0

        def inspectable_apply(self, x):
            return self.factor * x, None

        def adjustment(self, x, aux, gradient):
            return {"factor": float((gradient * x).sum())}, gradient * self.factor

        def move(self, adjustment):
            self.factor += adjustment["factor"]

    model = dl.Dense(6, 3) >> Scale()
    twin = assert_trains_alike(
        model, functools.partial(fit, x=X[:16], y=Y[:16], optimizer=dl.AdamW)
    )
    assert twin[1].factor == pytest.approx(model[1].factor, rel=1e-5)
    assert type(twin[1].factor) is float


def test_a_loop_by_hand_and_learn_follow_a_changing_rate():
    def train(model, device):
        x, y = dl.to_device((X[:8], Y[:8]), device)
        optimizer, losses = dl.Adam(model), []
        for lr in (0.1, 0.1, 0.1, 0.1, 0.02, 0.1):
            optimizer.lr = lr
            output, aux = model.inspectable_apply(x)
            optimizer.step(model.adjustment(x, aux, dl.CrossEntropy(y).aux_data(output))[0])
            losses.append(model.learn(x, dl.CrossEntropy(y), lr))
        return losses

    model = perceptron()
    twin = dl.to(copy.deepcopy(model), device="cuda")
    ours = train(twin, "cuda")
    perceptron()  # The same stream again.
    np.testing.assert_allclose(ours, train(model, "cpu"), rtol=1e-4)
    assert_same_state(twin, model)


@pytest.mark.parametrize("kind", ["arrays", "sentences"])
def test_data_that_does_not_fit_is_streamed(monkeypatch, kind):
    sizes = []

    def sent(data, rows=None):
        sizes.append(None if rows is None else len(rows))
        return gpu_transfer.send_rows(data, rows)

    monkeypatch.setattr(sources, "send_rows", sent)
    monkeypatch.setattr(gpu_transfer, "SHARE", 1e-15)
    words = dl.Embedding(30, 3) >> dl.SequencePool("sum")
    model, x = (perceptron(), X) if kind == "arrays" else (words, SENTENCES)
    assert_trains_alike(model, functools.partial(fit, x=x, epochs=2))
    assert sizes == [8, 8, 8, 8, 8, 3] * 2


def test_data_that_fits_is_sent_once(monkeypatch):
    calls = []
    monkeypatch.setattr(sources, "send_rows", noting(calls, "sent", gpu_transfer.send_rows))
    model = dl.to(perceptron(), device="cuda")
    fit(model, X, on_device(Y), callbacks=[lambda run: model[0].weight.value.sum()])
    assert calls == ["sent"]


@pytest.mark.parametrize("method", ["on_start", "on_step", "on_epoch"])
def test_a_callback_may_edit_host_data(method):
    def train(model):
        x = X.copy()
        edit = type("Edit", (dl.Callback,), {method: lambda *_: np.multiply(x, -0.9, out=x)})
        return fit(model, x[:32], Y[:32], validation=(x[32:40], Y[32:40]), callbacks=[edit()])

    assert_trains_alike(perceptron(), train)


def test_an_iterable_of_host_batches():
    batches = dl.Batches(X[:40], Y[:40], size=8)
    assert_trains_alike(perceptron(), functools.partial(fit, x=batches, y=None, batch_size=None))


def test_a_diverging_step_makes_no_update_and_stops_those_queued_behind_it(monkeypatch):
    monkeypatch.setattr(finiteness, "require_finite_data", lambda *_: None)
    x = X.copy()
    x[26, 0] = np.nan
    model = perceptron()
    twin = dl.to(copy.deepcopy(model), device="cuda")
    for each in (twin, model):
        optimizer = dl.Adam(each)
        with pytest.raises(dl.DivergenceError, match="epoch 1, step 4"):
            fit(each, x, optimizer=optimizer, shuffle=False)
        assert optimizer.updates == 3
    assert_same_state(twin, model)
    assert np.isfinite(fit(twin).loss).all()


@pytest.mark.parametrize(("first", "second"), [("cuda", "cuda"), ("cuda", "cpu"), ("cpu", "cuda")])
def test_a_checkpoint_resumes_on_either_device(tmp_path, first, second):
    def build(device):
        return dl.to(perceptron() >> Gain(3), device=device)

    whole, resumed, data = build("cpu"), build(second), (X[:16], Y[:16])
    fit(whole, *data)
    fit(build(first), *data, epochs=2, checkpoint=tmp_path / "run")
    fit(resumed, *data, checkpoint=tmp_path / "run")
    assert on_gpu(resumed[-1].gain) == (second == "cuda")
    np.testing.assert_allclose(to_host(resumed[-1].gain), whole[-1].gain, rtol=1e-5)
    assert_same_state(dl.to(resumed, device="cuda"), whole)


def test_an_optimizers_state_follows_its_model():
    def train(model, *devices):
        optimizer = dl.Adam(model)
        for device in devices:
            fit(dl.to(model, device=device), X[:40], Y[:40], optimizer, epochs=1)
        return model

    assert_same_state(train(perceptron(), "cuda", "cpu", "cuda"), train(perceptron(), *["cpu"] * 3))


def test_early_stopping_restores_the_best_weights():
    def train(model):
        options = {"validation": (X[:8], 2 - Y[:8]), "callbacks": [dl.EarlyStopping(1)]}
        return fit(model, X[:40], Y[:40], functools.partial(dl.Adam, lr=0.1), epochs=9, **options)

    assert_trains_alike(perceptron(), train, slack=100)


@pytest.mark.parametrize("kind", ["dense", "sparse"])
def test_sample_weights_several_losses_and_accumulation(kind):
    first = dl.Dense(6, 5) if kind == "dense" else dl.Embedding(30, 5) >> dl.SequencePool("mean")
    x, y, weights = X if kind == "dense" else SENTENCES, (Y, X[:, :1]), np.arange(len(Y)) % 3
    train = functools.partial(
        fit,
        x=x,
        y=y,
        loss=(functools.partial(dl.CrossEntropy, class_weights=[1, 2, 3]), (dl.MSE, 0.5)),
        optimizer=functools.partial(dl.SGD, lr=0.1, accumulate=3),
        sample_weights=weights,
        validation=(x, y, weights),
        metrics={"size": lambda target, prediction: prediction[1].mean()},
    )
    assert_trains_alike(first >> dl.Branches(dl.Dense(5, 3), dl.Dense(5, 1)), train)


def test_an_update_that_is_not_finite_raises():
    x, y = on_device(np.float32([[2], [np.inf]])), on_device(np.zeros((2, 1), np.float32))
    for train in (functools.partial(fit, x=x, y=y, loss=dl.MSE), lambda m: m.learn(x, dl.MSE(y))):
        model = dl.Dense(1, 1, initializer=dl.Constant(1)) >> dl.Tanh()
        with pytest.raises(dl.DivergenceError):
            train(dl.to(model, device="cuda"))


def test_a_sparse_matrix():
    x, adam = scipy.sparse.csr_array(X * (X > 1)), functools.partial(dl.Adam, accumulate=2)
    assert_trains_alike(perceptron(), lambda model: fit(model, x, optimizer=adam))
