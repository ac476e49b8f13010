"""After Ctrl-C the file holds the last whole step, and the model its best epoch."""

import itertools
import signal

import numpy as np
import pytest

import deeplayer as dl
from deeplayer.checkpoints import file
from tests.training.parts import Scale, bits, examples, fit, network

X, Y = examples()


@pytest.fixture(autouse=True)
def enable_sigint():
    """A process that a shell starts in the background ignores Ctrl-C."""
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    signal.signal(signal.SIGINT, before)


class Trigger:
    """Sends Ctrl-C at the `index`-th event of one kind."""

    kind, countdown = None, iter(())

    @classmethod
    def arm(cls, kind, index):
        cls.kind, cls.countdown = kind, itertools.count(index, -1)

    @classmethod
    def notify(cls, kind):
        if kind == cls.kind and next(cls.countdown) == 1:
            signal.raise_signal(signal.SIGINT)


class Probe(Scale):
    def inspectable_apply(self, x):
        Trigger.notify("step" if dl.is_training() else "validation")
        return super().inspectable_apply(x)


class Decay(dl.Callback):
    def on_step(self, run):
        Trigger.notify("on_step")
        run.optimizer.lr *= 0.9

    def on_epoch(self, run):
        Trigger.notify("on_epoch")


def read_batches(epoch):
    for batch in dl.Batches(X, Y, size=5):
        Trigger.notify("loader")
        yield batch


@pytest.mark.parametrize(
    ("kind", "index", "saved_step_count"),
    [
        ("step", 9, 9),
        ("step", 10, 10),
        ("on_step", 4, 4),
        ("on_epoch", 1, 5),
        ("validation", 7, 10),
        ("loader", 6, 5),
        ("loader", 9, 8),
    ],
)
def test_ctrl_c_saves_the_last_whole_step(tmp_path, kind, index, saved_step_count):
    def train(checkpoint):
        model = network() >> Probe()
        options = {"validation": dl.Batches(X, Y, size=5), "checkpoint": checkpoint}
        history = fit(model, read_batches, epochs=3, callbacks=[Decay()], **options)
        return history, bits(model)

    checkpoint = dl.Checkpoint(tmp_path / "run", every_epochs=100)
    Trigger.arm(kind, index)
    with pytest.raises(KeyboardInterrupt):
        train(checkpoint)
    assert file.read(checkpoint.path)[1]["optimizer:updates"] == saved_step_count
    assert train(checkpoint) == train(None)


@pytest.mark.parametrize("error", [KeyboardInterrupt, RuntimeError])
def test_early_stopping_restores_the_best_epoch_however_the_run_ends(tmp_path, error):
    def record_and_fail(run):
        run.history.loss[-1] = [2, 1, 3, 4][run.epoch - 1]
        states.append(bits(model))
        if len(states) == 3:
            raise error

    model, states = network(), []
    options = {"epochs": 4, "checkpoint": tmp_path / "run"}
    with pytest.raises(error):
        fit(model, callbacks=[record_and_fail, dl.EarlyStopping(9)], **options)
    assert bits(model) == states[1] != states[2]
    fit(model, callbacks=[record_and_fail, dl.EarlyStopping(9)], **options)
    assert bits(model) == states[1]
    assert len(states) == (4 if error is KeyboardInterrupt else 5)


def test_infinite_weights_do_not_replace_a_checkpoint(tmp_path):
    def diverge(run):
        if run.epoch == 2:
            run.model[-1].factor = -np.inf

    with pytest.raises(dl.DivergenceError, match=r"5\.factor holds -inf"):
        fit(network() >> Scale(), callbacks=[diverge], checkpoint=tmp_path / "run")
    dl.load(tmp_path / "run", model := network() >> Scale())
    assert np.isfinite(model[-1].factor)
