"""Runs that cannot be right raise an error with the cause, and odd but valid ones succeed."""

import contextlib
import io
import os
import subprocess
import sys
from functools import partial

import joblib
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import deeplayer as dl
from deeplayer import kernels
from deeplayer.training import finiteness
from tests.training.parts import Scale, Spy, bits, examples, fit, network

X, Y = examples()
METHODS = {
    "fit": lambda model, x, y, loss, optimizer: fit(
        model, x, y, loss=loss, optimizer=optimizer, epochs=1
    ),
    "step": lambda model, x, y, loss, optimizer: dl.TrainingStep(model, loss, optimizer)(x, y),
    "learn": lambda model, x, y, loss, optimizer: model.learn(x, loss(y)),
    "evaluate": lambda model, x, y, loss, optimizer: dl.evaluate(model, x, y, loss=loss),
}
HOT = np.eye(2)[Y]


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize(
    ("width", "last", "y", "loss", "message"),
    [
        (1, [], Y[:, None], dl.CrossEntropy, "use BinaryCrossEntropy"),
        (1, [], 0 * Y, dl.CrossEntropy, "use BinaryCrossEntropy"),
        (2, [], 0 * HOT, dl.CrossEntropy, "sums to 0"),
        (2, [], 0 * HOT + 1, dl.CrossEntropy, "sums to 2"),
        (2, [dl.Softmax()], Y, dl.CrossEntropy, "ends in Softmax"),
        (2, [Spy(), dl.Sigmoid(), dl.Flatten()], HOT, dl.BinaryCrossEntropy, "ends in Sigmoid"),
    ],
)
def test_a_loss_that_cannot_be_right(method, width, last, y, loss, message):
    model = dl.Chain([dl.Dense(3, width), *last])
    before = bits(model)
    with pytest.raises(ValueError, match=message):
        METHODS[method](model, X, y, loss, dl.SGD(model))
    assert bits(model) == before


def test_log_probabilities_are_logits():
    model = network()
    expected = dl.evaluate(model, X, Y, loss=dl.CrossEntropy)
    result = dl.evaluate(model >> dl.LogSoftmax(), X, Y, loss=dl.CrossEntropy)
    assert result == pytest.approx(expected)


def set_cell(array, index, value, dtype=np.float32):
    array = array.astype(dtype)
    array[index] = value
    return array


BAD_X = set_cell(X, (7, 2), np.nan)


@pytest.mark.parametrize(
    ("data", "validation", "message"),
    [
        ((BAD_X, Y), None, "training x has nan in row 7, column 2"),
        ((X, set_cell(Y, 3, np.nan)), None, "training y has nan in row 3|label nan"),
        ((set_cell(X, (7, 2), 1e300, float), Y), None, r"1e\+300 in row 7, column 2"),
        ((X, Y), (BAD_X, Y), "validation x has nan in row 7, column 2"),
        ((X, Y), [(X, Y), (BAD_X, Y)], "validation x has nan in row 7, column 2 of batch 1"),
        (([(X, Y), (BAD_X, Y)],), None, "training x has nan in row 7, column 2 of batch 1"),
    ],
)
def test_nan_in_data_is_located(data, validation, message):
    with pytest.raises(ValueError, match=message):
        fit(network(), *data, validation=validation, callbacks=[dl.EarlyStopping(3)])


def test_nan_in_pretraining_data_is_located():
    with pytest.raises(ValueError, match="validation x has nan in row 7, column 2"):
        dl.pretrain(dl.RBM(3, 2, visible_units="gaussian"), X, validation=BAD_X)


def test_nan_that_a_layer_fills_in_is_accepted():
    model = dl.Lambda(np.nan_to_num, lambda x, gradient: gradient) >> network()
    assert np.isfinite(fit(model, BAD_X, Y, validation=(BAD_X, Y)).validation_loss).all()


@pytest.fixture
def unscanned_data(monkeypatch):
    """`fit` would otherwise refuse an infinite input before its first step."""
    monkeypatch.setattr(finiteness, "require_finite_data", lambda *_: None)


def make_overflow(kind):
    """A model, inputs and targets whose loss is finite, and whose update is not."""
    unit = dl.Dense(1, 1, bias=False, initializer=dl.Constant(kind == "infinite input"))
    if kind == "infinite input":
        return unit >> dl.Tanh(), np.float32([[2], [np.inf]]), np.zeros((2, 1))
    root = dl.Lambda(np.sqrt, lambda x, gradient: gradient * np.inf)  # Its slope at 0.
    first = unit if kind == "square root" else Scale(0.0)
    return first >> root, np.ones((2, 1), np.float32), np.ones((2, 1))


@pytest.mark.filterwarnings("ignore:invalid value")
@pytest.mark.parametrize("context", [contextlib.nullcontext, kernels.reference])
@pytest.mark.parametrize("method", ["fit", "step", "learn"])
@pytest.mark.parametrize("kind", ["infinite input", "square root", "plain weight"])
@pytest.mark.usefixtures("unscanned_data")
def test_an_update_that_is_not_finite_raises(kind, method, context):
    model, x, y = make_overflow(kind)
    with context(), pytest.raises(dl.DivergenceError, match="update of 0"):
        METHODS[method](model, x, y, dl.MSE, dl.SGD(model))


@pytest.mark.parametrize("method", ["fit", "step"])
@pytest.mark.usefixtures("unscanned_data")
def test_with_clip_norm_such_a_step_changes_nothing(method):
    model, x, y = make_overflow("infinite input")
    adam = dl.Adam(model, clip_norm=1.0)
    with pytest.raises(dl.DivergenceError, match="norm of the gradients"):
        METHODS[method](model, x, y, dl.MSE, adam)
    assert (model[0].weight.value.item(), adam.updates) == (1, 0)


@pytest.mark.parametrize("rule", [dl.Adam, dl.RMSProp, dl.Adagrad])
def test_a_gradient_whose_square_overflows_raises(rule):
    model = dl.Dense(1, 1, bias=False, initializer=dl.Constant(0))
    with pytest.raises(dl.DivergenceError, match="update of weight"):
        METHODS["fit"](model, np.float32([[1e21]]), [[-1.0]], dl.MSE, rule(model))
    table = dl.Embedding(3, 1)
    with pytest.raises(dl.DivergenceError, match="update of weight"):
        rule(table).step({"weight": dl.SparseRows([1], np.float32([[2e21]]), 3)})


def test_a_model_in_which_nothing_can_learn():
    body, fixed = dl.Dense(3, 2), dl.Dense(3, 2)
    fixed.weight.trainable = fixed.bias.trainable = False
    for model, optimized in [
        (body.frozen(), None),
        (fixed >> dl.Tanh(), None),
        (body.frozen() >> dl.Dense(2, 2), body),
    ]:
        with pytest.raises(dl.LayerError, match="nothing can learn"):
            fit(model, optimizer=dl.SGD(optimized or model))


def test_batch_norm_needs_two_values_for_each_channel():
    model = network()
    before = bits(model)
    with pytest.raises(dl.LayerError, match=r"BatchNorm\(5\) at stage 1.*batch_size of 2"):
        fit(model, batch_size=1)
    with pytest.raises(dl.LayerError, match="batch_size of 2"):
        fit(model, dl.Batches(X, Y, size=1))
    assert bits(model) == before
    signals = dl.BatchNorm(1) >> dl.Flatten() >> dl.Dense(3, 2)
    assert len(fit(signals, X[:, None], Y, batch_size=1).loss) == 2


def test_predictions_keep_the_order_of_the_input():
    def reuse_buffer():
        buffer = np.empty((1, 3), np.float32)
        for buffer[0] in X:
            yield buffer

    identity = dl.Lambda(lambda x: x, lambda x, gradient: gradient)
    for batches in (dl.Batches(X, size=2), reuse_buffer()):
        np.testing.assert_array_equal(dl.predict(identity, batches), X)


def test_validation_does_not_change_the_trained_weights():
    results = []
    for validation in (None, dl.Batches(X, Y, size=4), lambda _: iter(dl.Batches(X, Y, size=4))):
        model = network()
        fit(model, validation=validation)
        results.append(bits(model))
    assert results[0] == results[1] == results[2]


@pytest.mark.parametrize("is_terminal", [False, True])
@pytest.mark.parametrize("error", [BrokenPipeError(), OSError(28, "full"), ValueError("closed")])
def test_training_goes_on_with_a_broken_log(error, is_terminal, monkeypatch, tmp_path):
    class Broken(io.StringIO):
        def write(self, text=""):
            raise error

        flush = write

        def isatty(self):
            return is_terminal

    with monkeypatch.context() as patch:
        patch.setattr(sys, "stderr", Broken())
        history = fit(network(), progress=True, checkpoint=tmp_path / "run")
    assert len(history.loss) == 2
    assert (tmp_path / "run").exists()


@pytest.mark.slow
def test_a_process_whose_log_is_a_closed_pipe_succeeds():
    reader, writer = os.pipe()
    os.close(reader)
    program = "from tests.training.parts import *; fit(network(), progress=True)"
    status = subprocess.run([sys.executable, "-c", program], stderr=writer).returncode
    os.close(writer)
    assert status == 0


@pytest.mark.parametrize("mode", ["r", pytest.param("r+", marks=pytest.mark.slow)])
def test_a_model_and_its_used_optimizer_train_from_memory_maps(mode, tmp_path):
    model = network()
    adam = dl.Adam(model, accumulate=2, schedule=dl.CosineSchedule(20))
    fit(model, optimizer=adam)
    joblib.dump((model, adam), tmp_path / "state")
    stored = (tmp_path / "state").read_bytes()
    loaded, loaded_adam = joblib.load(tmp_path / "state", mmap_mode=mode)
    for each, optimizer in ((model, adam), (loaded, loaded_adam)):
        dl.seed(1)
        optimizer.lr = 0.01
        fit(each, optimizer=optimizer)
    assert bits(loaded) == bits(model)
    assert (tmp_path / "state").read_bytes() == stored


NARROW = st.sampled_from(["u1", "i1", ">i2", "u4", "f2", ">f4"])


@pytest.mark.slow
@settings(max_examples=12)
@given(NARROW, NARROW, NARROW, st.sampled_from([1, 3, 16, 64]))
def test_read_only_arrays_of_narrow_dtypes_train_as_wide_ones(x_type, y_type, weight_type, threads):
    rng = np.random.default_rng(0)
    # The ignored label and the sum of the weights do not fit in one byte.
    loss = partial(dl.CrossEntropy, ignore=257, class_weights=[1.0, 2.0])
    values = rng.integers(0, 100, X.shape), Y, rng.integers(0, 4, len(Y)) * 40
    results, thread_count = [], dl.get_num_threads()
    dl.set_num_threads(threads)
    try:
        for dtypes in (("f4", "i8", "f4"), (x_type, y_type, weight_type)):
            x, y, weights = map(np.ndarray.astype, values, dtypes)
            for array in (x, y, weights):
                array.flags.writeable = False
            dl.seed(0)
            model = dl.Dense(3, 2)
            history = fit(
                model, x, y, loss=loss, sample_weights=weights, validation=(x, y, weights)
            )
            last = model.learn(x, loss(y, sample_weights=weights))
            results.append([*history.loss, *history.validation_accuracy, last, *model.bias.value])
    finally:
        dl.set_num_threads(thread_count)
    np.testing.assert_allclose(*results, rtol=1e-5)
