"""Any interleaving of training, freezing, editing, saving, loading and interruption gives what the
reference path gives with no files and no interruption."""

import copy
import itertools
import tempfile
from pathlib import Path

import numpy as np
import pytest
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import (
    RuleBasedStateMachine,
    invariant,
    precondition,
    rule,
    run_state_machine_as_test,
)

import deeplayer as dl
from tests.training.parts import Scale, examples, fit, network

X, Y = examples(12)
BATCH_SIZE = 4


class Session:
    """A model and its optimizer. `stages` are the layers, however they are frozen."""

    def __init__(self, seed):
        self.stages = dl.to(network(seed) >> Scale() >> dl.Dense(2, 2), dtype="float64")
        self.freeze(0)

    def freeze(self, stage_count):
        body, head = self.stages[:stage_count], self.stages[stage_count:]
        self.model = body.frozen() >> head if stage_count else self.stages
        self.optimizer = dl.Momentum(self.model, lr=0.05)

    def fit(self, epochs, **options):
        options |= {"optimizer": self.optimizer, "batch_size": BATCH_SIZE}
        return fit(self.model, X, Y, epochs=epochs, **options)


class Interrupt(dl.Callback):
    def __init__(self, step, error):
        self.every_steps, self.error = step, error

    def on_step(self, run):
        raise self.error


class Machine(RuleBasedStateMachine):
    def __init__(self):
        super().__init__()
        self.directory, self.seeds = tempfile.TemporaryDirectory(), itertools.count(1)
        self.actual, self.expected = Session(0), Session(0)
        self.saved = self.run_path = None

    def teardown(self):
        self.directory.cleanup()

    def apply_to_both(self, action, reference_action=None):
        seed = next(self.seeds)
        dl.seed(seed)
        with dl.kernels.reference():
            expected = (reference_action or action)(self.expected)
        dl.seed(seed)
        assert action(self.actual) == pytest.approx(expected, abs=1e-8)

    @rule(epochs=st.integers(1, 2))
    def fit(self, epochs):
        self.apply_to_both(lambda session: session.fit(epochs).loss)

    @rule()
    def learn(self):
        loss = dl.CrossEntropy(Y[:BATCH_SIZE])
        self.apply_to_both(lambda session: session.model.learn(X[:BATCH_SIZE], loss, 0.1))

    @rule(stage_count=st.sampled_from([0, 3]))
    def freeze(self, stage_count):
        self.apply_to_both(lambda session: session.freeze(stage_count))

    @rule(edit=st.sampled_from(["weight", "rate", "lr", "trainable"]), value=st.floats(0, 0.5))
    def edit(self, edit, value):
        for session in (self.actual, self.expected):
            if edit == "weight":
                session.stages[4].weight[0] = value
            elif edit == "rate":
                session.stages[3].rate = value
            elif edit == "lr":
                session.optimizer.lr = value / 5
            else:
                session.stages[4].bias.trainable = not session.stages[4].bias.trainable

    @rule()
    def save(self):
        dl.save(Path(self.directory.name, "model"), self.actual.model)
        self.saved = copy.deepcopy(self.expected.stages)

    @precondition(lambda self: self.saved is not None)
    @rule()
    def load(self):
        dl.load(Path(self.directory.name, "model"), self.actual.model)
        stages = self.expected.stages
        for name, array in dl.state(stages).items():
            array[...] = dl.state(self.saved)[name]
        stages[3].rate, stages[5].factor = self.saved[3].rate, self.saved[5].factor

    @rule(
        step=st.integers(2, 6),
        error=st.sampled_from([KeyboardInterrupt, RuntimeError]),
        is_restarted=st.booleans(),
    )
    def interrupt_and_resume(self, step, error, is_restarted):
        self.run_path = Path(self.directory.name, f"run{next(self.seeds)}")
        checkpoint = dl.Checkpoint(self.run_path, every_steps=1 if error is RuntimeError else None)

        def train(session):
            restarted = copy.deepcopy(session)
            with pytest.raises(error):
                session.fit(2, checkpoint=checkpoint, callbacks=[Interrupt(step, error)])
            self.actual = restarted if is_restarted else session
            return self.actual.fit(2, checkpoint=checkpoint).loss

        self.apply_to_both(train, lambda session: session.fit(2).loss)

    @precondition(lambda self: self.run_path is not None)
    @rule()
    def repeat_a_finished_run(self):
        """Whatever has happened since, this is refused."""
        options = {"optimizer": dl.Momentum(self.actual.model, lr=0.05), "batch_size": BATCH_SIZE}
        with pytest.raises(dl.CheckpointError):
            fit(self.actual.model, X, Y, checkpoint=self.run_path, **options)

    @invariant()
    def compare_models(self):
        with dl.kernels.reference():
            expected = self.expected.model(X)
        np.testing.assert_allclose(self.actual.model(X), expected, atol=1e-8)
        for name, array in dl.state(self.expected.stages).items():
            np.testing.assert_allclose(dl.state(self.actual.stages)[name], array, atol=1e-8)


@pytest.mark.slow
def test_any_interleaving_matches_the_reference():
    options = settings(max_examples=25, stateful_step_count=12)
    run_state_machine_as_test(Machine, settings=options)
