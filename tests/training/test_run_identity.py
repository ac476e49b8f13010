"""A checkpoint resumes its own run, and refuses any other with the difference named."""

import functools
import itertools
import json
import os
import subprocess
import sys
import types

import numpy as np
import pytest
import safetensors.numpy

import deeplayer as dl
from deeplayer.training.identity import code
from deeplayer.training.identity.digests import compute_digest
from tests.training.parts import Scale, bits, examples, fit, network

X, Y = examples(200)
BATCHES = [(X[start : start + 50], Y[start : start + 50]) for start in range(0, 200, 50)]


@pytest.fixture
def path(tmp_path):
    return tmp_path / "run"


class Gain(dl.PreservingFunction):
    def __init__(self, gain=2, mask=(1, 1)):
        self.gain, self.mask, self.call_count = gain, np.array(mask), 0
        self.unused_label = os.urandom(4).hex()

    def inspectable_apply(self, x):
        self.call_count += 1
        return x * self.gain * self.mask, None

    def backprop(self, x, aux, gradient):
        return gradient * self.gain * self.mask


def make_formula(slope):
    return dl.Elementwise(lambda x: slope * x, lambda x, y: slope)


def make_loss(**options):
    arguments = types.SimpleNamespace(**{"smoothing": 0.0, "epochs": 1} | options)
    return lambda y: dl.CrossEntropy(y, smoothing=arguments.smoothing)


def change_label(labels, index=101):
    return np.where(np.arange(len(labels)) == index, 1 - labels, labels)


def fix_bias(model):
    model[0].bias.trainable = False
    return model


def train(path, seed=0, data=(X, Y), edit=lambda model: model, last=Gain, schedule=None, **options):
    model = edit(network(seed) >> last())
    options = {"epochs": 1, "checkpoint": path} | options
    history = fit(model, *data, optimizer=dl.Adam(model, schedule=schedule), **options)
    return history, bits(model)


CHANGES = [
    ("the data differs", {}, {"data": (X, change_label(Y))}),
    ("validation data", {"validation": (X, Y)}, {"validation": (X, change_label(Y))}),
    ("validation data", {"validation": BATCHES}, {"validation": BATCHES[:3]}),
    ("the data differs", {"data": [BATCHES]}, {"data": [BATCHES[::-1]]}),
    ("the data differs", {"data": [BATCHES]}, {"data": [BATCHES + BATCHES[:1]]}),
    ("the data differs", {"data": [lambda _: BATCHES]}, {"data": [iter(BATCHES[1:])]}),
    (
        "the data differs",
        {"data": [dl.Batches(X, Y, size=50)]},
        {"data": [dl.Batches(X, change_label(Y), size=50)]},
    ),
    ("loss was MSE and is now L1", {"loss": dl.MSE, "data": (X, X[:, :2])}, {"loss": dl.L1}),
    (
        "loss was CrossEntropy and is now a partial",
        {},
        {"loss": functools.partial(dl.CrossEntropy, smoothing=0.1)},
    ),
    ("loss.arguments.smoothing", {"loss": make_loss()}, {"loss": make_loss(smoothing=0.1)}),
    (
        "loss.class_weights",
        {"loss": functools.partial(dl.CrossEntropy, class_weights=[1, 2])},
        {"loss": functools.partial(dl.CrossEntropy, class_weights=[1, 3])},
    ),
    ("schedule was None and is now WarmUp", {}, {"schedule": dl.WarmUp(3)}),
    ("schedule.steps", {"schedule": dl.CosineSchedule(9)}, {"schedule": dl.CosineSchedule(8)}),
    ("schedule differs", {"schedule": lambda t: 1 / (1 + t)}, {"schedule": lambda t: 1 / (2 + t)}),
    (r"5\.function\.slope", {"last": lambda: make_formula(2)}, {"last": lambda: make_formula(3)}),
    (
        r"5\.forward differs",
        {"last": lambda: dl.Lambda(lambda x: x, lambda x, g: g)},
        {"last": lambda: dl.Lambda(lambda x: -x, lambda x, g: g)},
    ),
    ("frozen was", {}, {"edit": lambda model: model[:2].frozen() >> model[2:]}),
    (r"0\.bias\.trainable was True", {}, {"edit": fix_bias}),
    (r"5\.gain was 2 and is now 3", {}, {"last": lambda: Gain(3)}),
    (r"5\.mask differs", {}, {"last": lambda: Gain(mask=(1, 0))}),
    ("seed was 0 and is now 1", {}, {"seed": 1}),
]


@pytest.mark.parametrize(("message", "first", "change"), CHANGES)
def test_one_change_is_another_run(path, message, first, change):
    result = train(path, **first)
    before = path.read_bytes()
    with pytest.raises(dl.CheckpointError, match=f"another run.*{message}"):
        train(path, **first | change)
    assert path.read_bytes() == before
    assert train(path, **first) == result


def test_what_does_not_affect_training_may_change(path):
    train(path, loss=make_loss(epochs=1))
    data = np.asfortranarray(X, ">f8"), Y.astype(np.int16).tolist()
    assert train(path, data=data, loss=make_loss(epochs=2), epochs=2) == train(None, epochs=2)


def test_a_named_difference_can_be_ignored(path):
    train(path)
    assert train(dl.Checkpoint(path, ignore="seed"), seed=1, epochs=2) == train(None, epochs=2)


def test_an_iterable_with_its_own_randomness_resumes(path):
    def augment(epoch):
        order = np.random.default_rng().permutation(len(BATCHES))
        return [(BATCHES[i][0] + np.random.default_rng().normal(), BATCHES[i][1]) for i in order]

    first, _ = train(path, data=[augment])
    assert train(path, data=[augment], epochs=2)[0].loss[:1] == first.loss


def test_an_iterator_resumes_only_after_the_same_batches(path):
    class Stop(dl.Callback):
        every_steps = 2

        def on_step(self, run):
            run.stop()

    train(path, data=[iter(BATCHES)], callbacks=[Stop()])
    with pytest.raises(dl.CheckpointError, match="the data differs"):
        train(path, data=[iter(BATCHES[::-1])])
    assert train(path, data=[iter(BATCHES)]) == train(None, data=[BATCHES])


def test_a_flag_that_a_callback_set_is_restored(path):
    callbacks = [lambda run: run.epoch == 1 and fix_bias(run.model)]
    train(path, callbacks=callbacks)
    assert train(path, epochs=2, callbacks=callbacks) == train(None, epochs=2, callbacks=callbacks)


def test_a_file_holds_no_values_of_the_data(path):
    salaries = np.arange(50_001.0, 50_065.0, dtype=np.float32)[:, None]
    for data in ((salaries, salaries / 7), [[(salaries, salaries / 7)]]):
        checkpoint = dl.Checkpoint(path, resume=False)
        fit(
            dl.Dense(1, 1),
            *data,
            loss=dl.MSE,
            validation=(salaries, salaries),
            checkpoint=checkpoint,
        )
        for tensor in safetensors.numpy.load_file(path).values():
            assert not np.isin(tensor, salaries).any()
        assert b"50001.0" not in path.read_bytes()


def test_a_digest_covers_every_value_and_not_the_layout():
    array = np.arange(600_000.0).reshape(-1, 3)
    changed = array.copy()
    changed[123_456, 1] += 1e-9
    assert compute_digest(array) == compute_digest(np.asfortranarray(array, ">f4"))
    values = [array, changed, array.reshape(3, -1), dl.Items([(1, 2), 3]), dl.Items([1, (2, 3)])]
    values += [dl.Ragged.from_lists(rows) for rows in ([[1], [2, 3]], [[1, 2], [3]])]
    assert len(set(map(compute_digest, values))) == len(values)


def test_a_function_without_source_is_compared_by_its_bytecode():
    first, same, other = (
        code.compute_code_digest(eval(text).__code__)
        for text in ("lambda a, b: a - b", "lambda a, b: (a - b)", "lambda a, b: b - a")
    )
    assert code.is_same_code(first, same)
    assert not code.is_same_code(first, other)


SCRIPT = """
import sys, numpy as np, deeplayer as dl
SLOPE, NAMES = float(sys.argv[2]), {"a", "b", "c"}
class Projection(dl.Layer):
    def __init__(self):
        self.w, self.signs = np.random.normal(), np.random.choice([-1, 1], 2)
    def inspectable_apply(self, x):
        return self.w * x[:, :] * self.signs * ("a" in {"a", "b"}), None
    def adjustment(self, x, aux, g):
        return float((g * x * self.signs).sum()), g * self.w * self.signs
    def move(self, adjustment):
        self.w += adjustment
model = dl.Lambda(lambda x: x * SLOPE + len(NAMES), lambda x, g: g * SLOPE) >> Projection()
history = dl.fit(model, np.eye(2), np.eye(2), loss=dl.MSE, optimizer=dl.SGD(model), batch_size=2,
                 epochs=int(sys.argv[1]), checkpoint="run", progress=False)
print(history.loss)
"""


@pytest.mark.slow
def test_an_unseeded_script_resumes_in_another_process(tmp_path):
    def run_script(*arguments, text=SCRIPT):
        (tmp_path / "script.py").write_text(text)
        command = [sys.executable, "script.py", *arguments]
        environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
        return subprocess.run(
            command, cwd=tmp_path, env=environment, capture_output=True, text=True
        )

    first = json.loads(run_script("1", "2").stdout)
    assert json.loads(run_script("2", "2", text=f"# A comment.\n{SCRIPT}").stdout)[:1] == first
    error = run_script("2", "3", text=SCRIPT.replace("self.w += ", "self.w -= ")).stderr
    assert "0.forward.SLOPE differs, 0.backward.SLOPE differs, 1.class.move differs" in error


@pytest.mark.parametrize("make_model", [network, Scale])
def test_a_live_model_is_never_skipped_or_rolled_back(path, make_model):
    def train_live(epochs, checkpoint=path):
        fit(model, X, np.zeros_like(model(X)), loss=dl.MSE, epochs=epochs, checkpoint=checkpoint)

    model = make_model()
    train_live(1)
    for _ in range(2):
        with pytest.raises(dl.CheckpointError, match=r"already finished.*raise it"):
            train_live(1)
    train_live(2)
    for step in (lambda: train_live(1, None), lambda: model.learn(X, dl.MSE(model(X) + 1))):
        step()
        expected = model(X)
        with pytest.raises(dl.CheckpointError, match="would undo"):
            train_live(3)
        np.testing.assert_array_equal(model(X), expected)
        dl.load(path, model)
    train_live(3)


def move_by_hand(model):
    y, aux = model.inspectable_apply(X)
    model.move(model.parameter_adjustment(X, aux, -0.01 * y))


def take_training_step(model):
    dl.TrainingStep(model, dl.CrossEntropy, dl.SGD(model, lr=0.1))(X, Y)


def learn_once(model):
    model.learn(X, dl.CrossEntropy(Y))


@pytest.mark.parametrize(
    ("update", "is_loaded"),
    [(move_by_hand, False), *itertools.product([fit, take_training_step, learn_once], [0, 1])],
)
def test_a_model_that_was_trained_elsewhere_is_not_rolled_back(path, update, is_loaded):
    def build():
        model = network()
        for weight in dl.parameters(model).values() if is_loaded else ():
            weight += 0.5
        return model

    history = fit(build(), epochs=1, checkpoint=path)
    update(model := build())
    with pytest.raises(dl.CheckpointError, match="would undo"):
        fit(model[:], checkpoint=path)
    assert fit(build(), epochs=1, checkpoint=path) == history


def test_a_script_with_two_phases_runs_again(path):
    def run_script():
        fit(model := network(), epochs=1)
        return fit(model, checkpoint=path), bits(model)

    assert run_script() == run_script()


def test_a_live_model_goes_on_after_early_stopping_restored_its_best_epoch(path):
    model, options = network(), {"validation": (X, 1 - Y), "checkpoint": path}
    for epochs in (3, 4):
        history = fit(model, epochs=epochs, callbacks=[dl.EarlyStopping(9)], **options)
    assert history == fit(network(), epochs=4, validation=(X, 1 - Y))


def test_a_second_run_on_one_path_is_refused_while_the_first_lives(path):
    def start_second_run(run):
        for resume, alias in itertools.product((True, False), (path, f"{path.parent}/./run")):
            with pytest.raises(dl.CheckpointError, match="in use by another run"):
                fit(dl.Dense(3, 2), checkpoint=dl.Checkpoint(alias, resume=resume))

    fit(network(), epochs=1, checkpoint=path, callbacks=[start_second_run])
    fit(network(), checkpoint=path)
    assert list(path.parent.iterdir()) == [path]


def test_paths_expand_the_home_directory_and_survive_a_change_of_directory(tmp_path, monkeypatch):
    for variable in ("HOME", "USERPROFILE"):
        monkeypatch.setenv(variable, str(tmp_path))
    history = fit(network(), checkpoint=dl.Checkpoint("~/run", metadata=np.int64(1)))
    assert fit(network(), checkpoint="~/run") == history
    assert dl.load("~/run", network()) == dl.read_metadata("~/run") == 1
    monkeypatch.chdir(tmp_path)
    (tmp_path / "other").mkdir()
    fit(network(), checkpoint="relative", callbacks=[lambda run: os.chdir(tmp_path / "other")])
    assert (tmp_path / "relative").exists()


@pytest.mark.peer
def test_a_shuffling_data_loader_resumes_only_on_the_same_examples(path):
    import torch

    def make_loader(labels):
        dataset = torch.utils.data.TensorDataset(torch.tensor(X), torch.tensor(labels))
        return [torch.utils.data.DataLoader(dataset, batch_size=50, shuffle=True)]

    first, _ = train(path, data=make_loader(Y))
    with pytest.raises(dl.CheckpointError, match="the data differs"):
        train(path, data=make_loader(change_label(Y)))
    assert train(path, data=make_loader(Y), epochs=2)[0].loss[:1] == first.loss
    assert compute_digest(torch.tensor(X, requires_grad=True)) == compute_digest(X)
