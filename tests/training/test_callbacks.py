"""Callbacks, early stopping, and runs that are broken off and resumed."""

import contextlib
import itertools
import subprocess
import sys
import threading
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import deeplayer as dl
from deeplayer.checkpoints import file
from tests.training.parts import Affine, Scale, bits, examples, fit, network

X, Y = examples()


class Crash(dl.Callback):
    def __init__(self, after):
        self.left = after

    def on_step(self, run):
        self.left -= 1
        if not self.left:
            raise SystemExit


def test_callbacks_come_in_order_and_change_no_bits():
    events = []

    class Log(dl.Callback):
        every_steps = 4

        def on_start(self, run):
            events.append("start")

        def on_step(self, run):
            events.append((run.epoch, run.step, int(run.optimizer.updates)))

        def on_end(self, run):
            events.append("end")

    model = network()
    history = fit(model, callbacks=[Log(), lambda run: events.append(run.loss)])
    assert events == ["start", (0, 4, 4), history.loss[0], (1, 8, 8), history.loss[1], "end"]
    plain = network()
    assert (fit(plain), bits(plain)) == (history, bits(model))


def test_a_callbacks_changes_take_effect():
    def freeze(run):
        run.optimizer.lr = 0
        after.append(run.model[0].weight.value.copy())

    after = []
    fit(network(), callbacks=[freeze])
    assert (after[0] == after[1]).all()


@pytest.mark.parametrize(("epochs", "length"), [(50, 5), (4, 4)])
def test_early_stopping_restores_the_best_epoch(epochs, length):
    model, states = network() >> Scale(), []
    model[-1].lock = threading.Lock()

    def script(run):
        run.history.validation_loss[-1] = [5, 3, 4, 2.95, np.nan, 1][run.epoch - 1]
        states.append((bits(model), model[-1].factor))

    stopping, live = dl.EarlyStopping(3, min_delta=0.1), model[0].weight.value
    history = fit(model, epochs=epochs, validation=(X, Y), callbacks=[script, stopping])
    assert (len(history.loss), stopping.best_epoch) == (length, 2)
    assert (bits(model), model[-1].factor) == states[1] != states[-1]
    assert model[0].weight.value is live


def test_early_stopping_on_accuracy_wants_more_and_needs_validation():
    stopping = dl.EarlyStopping(50, monitor="validation_accuracy", restore_best=False)
    history = fit(network(), epochs=9, validation=(X, Y), callbacks=[stopping])
    assert stopping.best_epoch == 1 + np.argmax(history.validation_accuracy) > 1
    with pytest.raises(ValueError, match="needs validation data"):
        fit(network(), callbacks=[stopping])


def supervised(seed, **options):
    model = network(seed)
    adam = dl.Adam(model, lr=0.1, accumulate=2, schedule=dl.CosineSchedule(20))
    options["callbacks"].append(dl.EarlyStopping(2))
    return fit(model, optimizer=adam, epochs=4, validation=(X, 1 - Y), **options), bits(model)


def with_own_layers(seed, **options):
    model = network(seed) >> Affine(2)
    history = fit(model, dl.Batches(X, Y, size=5), epochs=3, **options)
    return history, bits(model), model[-1].line.slope


def unsupervised(seed, **options):
    dl.seed(seed)
    model = dl.DBN([3, 4, 2])
    options |= {"persistent": True, "centring": True, "progress": False}
    return dl.pretrain(model, X > 0, epochs=2, batch_size=6, **options), bits(model)


@pytest.mark.slow
@pytest.mark.parametrize("job", [supervised, with_own_layers, unsupervised])
@settings(max_examples=5)
@given(st.lists(st.integers(3, 11), min_size=1, max_size=3), st.sampled_from([None, 1, 2]))
def test_a_broken_run_ends_on_the_bits_of_an_unbroken_one(tmp_path_factory, job, lives, every):
    checkpoint = dl.Checkpoint(
        tmp_path_factory.mktemp("run") / "run", every_steps=every, ignore="seed"
    )
    for life in lives:
        with contextlib.suppress(SystemExit):
            # Another seed shows that everything comes from the file.
            job(int(checkpoint.path.exists()), checkpoint=checkpoint, callbacks=[Crash(life)])
    resumed = job(int(checkpoint.path.exists()), checkpoint=checkpoint, callbacks=[])
    assert resumed == job(0, callbacks=[])


def test_a_run_can_be_stopped_extended_and_loaded(tmp_path):
    class Stop(dl.Callback):
        every_steps = 7

        def on_step(self, run):
            run.stop()

    checkpoint = dl.Checkpoint(
        tmp_path / "run", every_epochs=100, metadata={"note": 1}, ignore="seed"
    )
    assert len(fit(network(), callbacks=[Stop()], checkpoint=checkpoint).loss) == 1
    fit(network(1), checkpoint=checkpoint)
    history, loaded = fit(network(2), epochs=3, checkpoint=checkpoint), network(3)
    assert dl.load(checkpoint.path, loaded) == {"note": 1}
    unbroken = network()
    assert (fit(unbroken, epochs=3), bits(unbroken)) == (history, bits(loaded))


@pytest.mark.parametrize(
    ("interval", "updates"),
    [
        ({}, [5, 10, 15]),
        ({"every_epochs": 2}, [10, 15]),
        ({"every_steps": 4}, [4, 8, 12, 15]),
        ({"every_seconds": 1e6}, [15]),
        ({"every_seconds": 1e-9}, list(range(1, 16))),
    ],
)
def test_saves_come_at_their_intervals(tmp_path, monkeypatch, interval, updates):
    def write(path, contents, tensors):
        saved.append(int(tensors["optimizer:updates"]))

    saved = []
    monkeypatch.setattr(file, "write", write)
    fit(network() >> Scale(), epochs=3, checkpoint=dl.Checkpoint(tmp_path / "run", **interval))
    assert [step for step, _ in itertools.groupby(saved)] == updates


def test_another_runs_file_is_neither_resumed_nor_overwritten(tmp_path):
    path = tmp_path / "run"
    fit(network(), checkpoint=path)
    before = path.read_bytes()
    with pytest.raises(dl.CheckpointError, match="batch_size was 5 and is now 4"):
        fit(network(), batch_size=4, checkpoint=path)
    with pytest.raises(dl.CheckpointError, match="does not fit"):
        fit(dl.Dense(3, 2), checkpoint=path)
    assert path.read_bytes() == before
    dl.save(path, network())
    with pytest.raises(dl.CheckpointError, match="no run to resume"):
        fit(network(), checkpoint=path)
    assert fit(network(), checkpoint=dl.Checkpoint(path, resume=False)) == fit(network())


def test_a_file_of_other_data_is_refused(tmp_path):
    history = fit(network(), X, Y, checkpoint=tmp_path / "run")
    for x, y in ((X[::-1], Y), (X * 1.01, Y), (X[:, ::-1], Y), (X, 1 - Y)):
        with pytest.raises(dl.CheckpointError, match="the data differs"):
            fit(network(), x, y, checkpoint=tmp_path / "run")
    with pytest.raises(dl.CheckpointError, match="validation was None and is now 23"):
        fit(network(), X, Y, validation=(X, Y), checkpoint=tmp_path / "run")
    assert fit(network(), X.astype(np.float64), Y.tolist(), checkpoint=tmp_path / "run") == history


def test_other_sentences_are_other_data(tmp_path):
    def train(sentences):
        model = dl.Embedding(3, 2) >> dl.SequencePool("sum")
        return fit(model, dl.Ragged.from_lists(sentences), [0, 1], checkpoint=tmp_path / "run")

    assert train([[1, 2], []]) == train([[1, 2], []])
    with pytest.raises(dl.CheckpointError, match="the data differs"):
        train([[2, 1], []])


def test_a_new_setting_is_never_silently_undone(tmp_path):
    def halve(run):
        run.optimizer.lr /= 2

    def train(epochs, lr=0.1, rate=0.2, checkpoint=tmp_path / "run"):
        model = network()
        model[3].rate = rate
        options = {"epochs": epochs, "callbacks": [halve], "checkpoint": checkpoint}
        return fit(model, optimizer=dl.SGD(model, lr), **options)

    train(1)
    with pytest.raises(dl.CheckpointError, match=r"lr was 0\.1 and is now 0\.01"):
        train(2, lr=0.01)
    with pytest.raises(dl.CheckpointError, match=r"3\.rate was 0\.2 and is now 0\.5"):
        train(2, rate=0.5)
    train(2, lr=0.05)  # as the callback left it
    assert train(3) == train(3, checkpoint=None)


@pytest.mark.parametrize("change", [{"epochs": 2}, {"k": 2}])
def test_a_stack_resumes_only_by_the_same_method(tmp_path, change):
    options = {"epochs": 1, "progress": False, "checkpoint": tmp_path / "run"}
    dl.pretrain(dl.DBN([3, 4, 2]), X > 0, **options)
    with pytest.raises(dl.CheckpointError, match="was 1 and is now 2"):
        dl.pretrain(dl.DBN([3, 4, 2]), X > 0, **options | change)


def test_what_would_fail_at_the_first_save_fails_before_the_first_step(tmp_path):
    model = network() >> Scale()
    before = bits(model)
    with pytest.raises(FileNotFoundError, match="no directory"):
        fit(model, checkpoint=tmp_path / "missing" / "run")
    model[-1].lock = threading.Lock()
    with pytest.raises(dl.CheckpointError, match=r"5\.lock"):
        fit(model, checkpoint=tmp_path / "run")
    assert bits(model) == before


@pytest.mark.parametrize("place", ["start", "end"])
def test_divergence_keeps_the_last_sound_checkpoint(tmp_path, place):
    def poison(run):
        sound.append(bits(run.model))
        if run.epoch == 2:
            run.model[0].weight[0, 0] = np.nan

    sound, loaded = [], network()
    checkpoint = dl.Checkpoint(tmp_path / "run", **{"every_steps": 5} if place == "start" else {})
    with pytest.raises(dl.DivergenceError, match="epoch 3" if place == "start" else "epoch 2"):
        fit(network(), epochs=5, callbacks=[poison], checkpoint=checkpoint)
    dl.load(checkpoint.path, loaded)
    assert bits(loaded) == sound[1 if place == "start" else 0]


@pytest.mark.slow
@pytest.mark.skipif(sys.platform == "win32", reason="needs fork")
def test_a_killed_process_resumes():
    command = [sys.executable, "-m", "benchmarks.kills", "--kills", "5"]
    report = subprocess.check_output(command, cwd=Path(__file__).parents[2], text=True)
    assert "ends on the same bits" in report
    assert "\n0 stray files" in report
