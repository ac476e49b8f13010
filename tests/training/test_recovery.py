"""State that `fit` must rebuild or restore: pending accumulation, and a run that bad data ends."""

import numpy as np
import pytest

import deeplayer as dl


def assert_same_state(first, second):
    for a, b in zip(first.values(), second.values(), strict=True):
        np.testing.assert_array_equal(a, b)


@pytest.mark.parametrize(
    "last_stage", [dl.Identity, lambda: dl.Lambda(lambda x: x, lambda x, g: g)]
)
def test_resuming_after_an_iterable_s_last_batch_applies_the_pending_steps(tmp_path, last_stage):
    x = np.random.default_rng(0).normal(size=(20, 3))

    class Stop(dl.Callback):
        every_steps = 5

        def on_step(self, run):
            run.stop()

    def train(**options):
        dl.seed(0)
        model = dl.Dense(3, 3) >> dl.BatchNorm(3) >> dl.Dropout(0.2) >> last_stage()
        adam, batches = dl.Adam(model, 0.1, accumulate=3), dl.Batches(x, x, size=4)
        dl.fit(model, batches, loss=dl.MSE, optimizer=adam, epochs=2, progress=False, **options)
        return dl.state(model)

    train(checkpoint=tmp_path / "run", callbacks=[Stop()])
    assert_same_state(train(checkpoint=tmp_path / "run"), train())


@pytest.mark.parametrize("row_count", [40, 40_000], ids=["scanned first", "scanned on failure"])
@pytest.mark.parametrize(
    ("part", "value", "message"),
    [
        (0, np.nan, "the training x has nan in row 37, column 5"),
        (0, np.inf, "the training x has inf in row 37, column 5"),  # Only a gradient is NaN.
        (1, np.nan, "the training y has nan in row 37"),
        (2, np.nan, "the validation x has nan in row 37, column 5"),
    ],
)
def test_bad_data_is_named_and_changes_nothing(row_count, part, value, message):
    x, y = np.ones((row_count, 32), np.float32), np.zeros(row_count, np.float32)
    parts = [x, y, x[:40].copy(), y[:40].copy()]
    parts[part][(37, 5)[: parts[part].ndim]] = value
    model = dl.Dense(32, 2) >> dl.Tanh()
    adam, before = dl.Adam(model), {name: a.copy() for name, a in dl.state(model).items()}
    options = {"loss": dl.CrossEntropy, "epochs": 1, "batch_size": 20, "progress": False}
    with pytest.raises(dl.DivergenceError, match=message):
        dl.fit(model, x, y, optimizer=adam, validation=tuple(parts[2:]), **options)
    assert_same_state(dl.state(model), before)
    assert (adam.updates, adam.state) == (0, {})


def test_a_parameter_that_is_replaced_between_calls_is_seen():
    model, x = dl.Dense(1, 1, bias=False), np.ones((2, 1))
    options = {"loss": dl.MSE, "optimizer": dl.SGD(model), "batch_size": 2, "progress": False}
    dl.fit(model, x, x, epochs=1, **options)
    model.weight = dl.Parameter([[1.0]], trainable=False)
    with pytest.raises(dl.LayerError, match="nothing can learn"):
        dl.fit(model, x, x, epochs=1, **options)
