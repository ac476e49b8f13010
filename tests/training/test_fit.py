"""`fit`: its batches, its errors, and users' own layers inside it."""

import functools
import gc
import signal
import threading
import tracemalloc

import numpy as np
import pytest

import deeplayer as dl
from deeplayer.training import finiteness
from tests.training.parts import Affine, Scale, Spy, bits, examples, fit, network

RULES = [dl.SGD, dl.Momentum, dl.Adagrad, dl.RMSProp, dl.Adam, dl.AdamW, dl.AdaptiveStep]


@pytest.mark.parametrize("first", [dl.ReLU, Spy])
def test_the_epochs_loss_weighs_a_short_batch_by_its_size(first):
    model = first() >> dl.Dense(1, 1, bias=False, initializer=dl.Constant(1))
    x, y = np.array([[1.0], [1], [1], [1], [6]]), np.zeros((5, 1))
    options = {"loss": dl.L1, "batch_size": 4, "shuffle": False}
    assert fit(model, x, y, optimizer=dl.SGD(model, lr=0), **options).loss == [2.0, 2.0]


def test_every_row_is_trained_on_once_an_epoch_in_a_new_order():
    spy, x = Spy(), np.arange(23.0)[:, None]
    fit(spy >> dl.Dense(1, 1), x, x, loss=dl.MSE)
    assert [len(kept) for kept, _ in spy.inputs] == [5, 5, 5, 5, 3] * 2
    first, second = np.concatenate([kept for kept, _ in spy.inputs]).reshape(2, 23).tolist()
    assert sorted(first) == sorted(second) == list(range(23))
    assert sorted(first) != first != second


def test_two_calls_equal_one_and_only_the_seed_decides():
    def run(seed, *calls):
        model = network(seed)
        adam = dl.Adam(model, lr=0.01)
        return [v for n in calls for v in fit(model, optimizer=adam, epochs=n).loss], bits(model)

    before = np.random.get_state()[1].copy()  # noqa: NPY002
    assert run(0, 2) == run(0, 1, 0, 1) != run(1, 2)
    assert (np.random.get_state()[1] == before).all()  # noqa: NPY002


def test_batch_statistics_of_one_value_stay_sound():
    model = network()
    history = fit(model, *examples(5), batch_size=4)
    assert np.isfinite([*history.loss, *model[1].running_var.value]).all()


def read_only(array):
    return np.broadcast_to(array, array.shape)


FORMS = {
    "float64": lambda a: a.astype(np.float64),
    "float16": lambda a: a.astype(np.float16),
    "uint8": lambda a: a.astype(np.uint8),
    "bool": lambda a: a.astype(bool),
    "big-endian": lambda a: a.astype(a.dtype.newbyteorder(">")),
    "Fortran": np.asfortranarray,
    "strided": lambda a: np.repeat(a, 2, axis=0)[::2],
    "reversed": lambda a: a[::-1].copy()[::-1],
    "read-only": read_only,
    "lists": lambda a: a.tolist(),
}


@pytest.mark.parametrize("form", FORMS)
def test_arrays_as_users_have_them(form):
    x, y = examples()
    clean = (x > 0).astype(np.float32), y
    given = [FORMS[form](array) for array in clean]
    models = network(), network()
    for model, data in zip(models, (clean, given), strict=True):
        dl.seed(5)
        fit(model, *data, validation=tuple(data))
    for expected, found in zip(
        *(dl.parameters(model[1:]).values() for model in models), strict=True
    ):
        np.testing.assert_allclose(found, expected, atol=1e-3)
    assert all(np.array_equal(a, b) for a, b in zip(given, clean, strict=True))


def with_last(array, value):
    return np.concatenate([array[:-1], [value]])


X, Y = examples()
BAD = {
    "label 2": ((X, with_last(Y, 2)), {}),
    "label -2": ((X, with_last(Y, -2)), {}),
    "label 1.5": ((X, with_last(Y, 1.5)), {}),
    r"\(23, 3\).*\(22,\)": ((X, Y[:-1]), {}),
    r"Dense\(3, 5\) at stage 0.*2\)": ((X[:, :2], Y), {}),
    r", 2\).*target has shape": ((X, Y), {"loss": dl.MSE}),
    "no examples": ((X[:0], Y[:0]), {}),
    "real numbers": ((X, ["a"] * 23), {}),
    "label 7": ((X, Y), {"validation": (X, with_last(Y, 7))}),
    "validate on": ((X, Y), {"validation": (X[:0], Y[:0])}),
    "validation is": ((X, Y), {"validation": (X, Y, Y, Y)}),
    "batch_size": ((X, Y), {"batch_size": 0}),
    "need a batch_size": ((X, Y), {"batch_size": None}),
    "cannot be None": ((X,), {"batch_size": 5}),
    "epochs": ((X, Y), {"epochs": -1}),
    "loss must": ((X, Y), {"loss": dl.CrossEntropy(Y)}),
    "optimizer must": ((X, Y), {"optimizer": dl.Adam}),
    "another model": ((X, Y), {"optimizer": dl.SGD(dl.Dense(3, 2))}),
    "Callback instance": ((X, Y), {"callbacks": [dl.EarlyStopping]}),
    "mpi4py": ((X, Y), {"communicator": 2}),
}


@pytest.mark.parametrize("message", BAD)
@pytest.mark.parametrize("last", [dl.Tanh, Spy])
def test_bad_input_is_named_and_leaves_the_model_as_it_was(message, last):
    model, (data, options) = network() >> last(), BAD[message]
    before = bits(model)
    with pytest.raises(ValueError, match=message):
        fit(model, *data, shuffle=False, **options)
    assert bits(model) == before


@pytest.mark.parametrize("last", [dl.Tanh, Spy])
def test_divergence_names_its_step_and_that_step_changes_nothing(last, monkeypatch):
    monkeypatch.setattr(finiteness, "require_finite_data", lambda *_: None)
    x = X.copy()
    x[12, 1] = np.nan
    model, sound = (network()[:3] >> last() for _ in range(2))
    with pytest.raises(dl.DivergenceError, match=r"nan in epoch 1, step 3.*row 12, column 1"):
        fit(model, x, Y, shuffle=False)
    fit(sound, x[:10], Y[:10], shuffle=False, epochs=1)
    assert bits(model) == bits(sound)


def test_validation_is_the_evaluation_after_each_epoch():
    model, seen = network(), []

    def evaluate(run):
        logits = model(X[:9])
        seen.append((dl.CrossEntropy(Y[:9])(logits), np.mean(logits.argmax(1) == Y[:9])))

    history = fit(model, validation=(X[:9], Y[:9]), callbacks=[evaluate])
    found = np.transpose([history.validation_loss, history.validation_accuracy])
    np.testing.assert_allclose(found, seen, rtol=1e-5)


@pytest.mark.parametrize("options", [{"ignore": 0}, {"class_weights": [1, 5]}, {"smoothing": 0.1}])
def test_an_evaluation_does_not_depend_on_the_batch_size(options):
    model, loss = network(), functools.partial(dl.CrossEntropy, **options)
    found = dl.evaluate(model, X, Y, loss=loss, batch_size=4).loss
    assert found == pytest.approx(loss(Y)(model(X)), rel=1e-5)


@pytest.mark.parametrize("count", [0, 1, 23])
def test_predict_is_the_models_output(count):
    model = network()
    np.testing.assert_allclose(dl.predict(model, X[:count], batch_size=4), model(X[:count]), 1e-5)


@pytest.mark.parametrize("rule", RULES)
def test_float_and_dataclass_layers_train_like_the_built_in_one(rule):
    x = X[:, :1].astype(np.float64)
    dense, plain = (dl.Dense(1, 1, bias, initializer=dl.Constant(1)) for bias in (True, False))
    dense.bias.value = [0]
    scale, affine = Scale(), Affine(1)
    for model in (dl.to(dense, dtype="f8"), dl.to(plain, dtype="f8"), scale, affine):
        optimizer = rule(model, lr=0.05, weight_decay=0)
        fit(model, x, 3 * x + 1, loss=dl.MSE, optimizer=optimizer, shuffle=False)
    assert type(scale.factor) is type(affine.line.slope) is float
    assert scale.factor == pytest.approx(plain.weight[0, 0]) != 1
    assert affine.line.slope == pytest.approx(dense.weight[0, 0])
    assert affine.line.offset == pytest.approx(dense.bias.value)


def test_a_users_layer_loss_and_move_run_on_every_step_and_keep_what_they_get():
    kept = {"loss": [], "move": []}

    class Loss(dl.CrossEntropy):
        def inspectable_apply(self, logits):
            if logits.any():  # not the check of the labels
                kept["loss"] += [(logits, logits.copy()), (self.labels, self.labels.copy())]
            return super().inspectable_apply(logits)

    class Dense(dl.Dense):
        def move(self, adjustment):
            kept["move"].append((adjustment["weight"], adjustment["weight"].copy()))
            super().move(adjustment)

    spy = Spy()
    fit(dl.Dense(3, 4) >> dl.Tanh() >> spy >> Dense(4, 4) >> dl.Dense(4, 2), loss=Loss)
    lists = [spy.inputs, spy.gradients, kept["move"], kept["loss"]]
    assert [len(each) for each in lists] == [10, 10, 10, 20]
    assert all(np.array_equal(*pair) for each in lists for pair in each)


def counted(base, method, calls):
    def override(self, *arguments):
        calls.append(method)
        return getattr(base, method)(self, *arguments)

    return type("Own", (base,), {method: override})


@pytest.mark.parametrize("method", ["inspectable_apply", "adjustment", "move"])
@pytest.mark.parametrize("where", ["leaf", "chain", "learner", "instance"])
def test_an_override_is_never_replayed_past(where, method):
    calls, model = [], dl.Dense(3, 4) >> dl.Tanh() >> dl.Dense(4, 2)
    if where == "leaf":
        model = model[:2] >> counted(dl.Dense, method, calls)(4, 2)
    elif where == "chain":
        model = counted(dl.Chain, method, calls)(*model)
    elif where == "learner":
        model = counted(type("Net", (dl.Learner,), {"body": model}), method, calls)()
    optimizer = dl.Adam(model)
    if where == "instance":
        fit(model, optimizer=optimizer)
        setattr(
            model[2], method, getattr(counted(dl.Dense, method, calls), method).__get__(model[2])
        )
    fit(model, optimizer=optimizer)
    assert len(calls) == 10


def test_an_optimizers_own_step_and_a_loss_function_run_on_every_step():
    calls, model = [], network()
    fit(model, optimizer=counted(dl.Adam, "step", calls)(model))
    assert len(calls) == 10
    fit(model, loss=lambda y: calls.append("loss") or dl.CrossEntropy(y))
    assert calls.count("loss") >= 10


@pytest.fixture
def keyboard():
    """A process that a shell starts in the background ignores Ctrl-C."""
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    signal.signal(signal.SIGINT, before)


@pytest.mark.usefixtures("keyboard")
@pytest.mark.parametrize("last", [dl.Tanh, Scale])
def test_ctrl_c_leaves_a_whole_step(last):
    def make():
        model = network() >> last()
        return model, dl.Adam(model, lr=0.001)

    class Until(dl.Callback):
        def on_step(self, run):
            run.stop()

    def press(run):
        if run.epoch == 1:
            threading.Timer(0.03, signal.raise_signal, (signal.SIGINT,)).start()

    model, adam = make()
    with pytest.raises(KeyboardInterrupt):
        fit(model, *examples(500), optimizer=adam, epochs=10**6, callbacks=[press])
    assert signal.getsignal(signal.SIGINT) is signal.default_int_handler
    (twin, optimizer), until = make(), Until()
    until.every_steps = int(adam.updates)
    fit(twin, *examples(500), optimizer=optimizer, epochs=10**6, callbacks=[until])
    assert bits(twin) == bits(model)


@pytest.mark.usefixtures("keyboard")
def test_ctrl_c_waits_for_the_step_unless_pressed_twice():
    class Pressing(Scale):
        def inspectable_apply(self, x):
            for _ in range(self.presses):
                signal.raise_signal(signal.SIGINT)
            return super().inspectable_apply(x)

    for presses, updates in ((1, 1), (2, 0)):
        model = network() >> Pressing()
        model[-1].presses, adam = presses, dl.Adam(model)
        with pytest.raises(KeyboardInterrupt):
            fit(model, optimizer=adam)
        assert adam.updates == updates


def test_fit_works_in_a_thread():
    results = []
    thread = threading.Thread(target=lambda: results.append(fit(network())))
    thread.start()
    thread.join()
    assert results == [fit(network())]


@pytest.mark.parametrize("last", [dl.Tanh, Scale])
@pytest.mark.slow
def test_memory_stays_flat(last):
    model = network() >> last()
    adam, used = dl.Adam(model), []
    tracemalloc.start()
    try:
        for _ in range(3):
            for _ in range(20):
                fit(model, optimizer=adam, epochs=1, validation=(X, Y))
            gc.collect()
            used.append(tracemalloc.get_traced_memory()[0])
    finally:
        tracemalloc.stop()
    assert used[2] - used[1] < 10_000
