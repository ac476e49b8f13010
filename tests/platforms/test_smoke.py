"""One short use of each part that meets the operating system or the processor."""

import signal
import threading

import numpy as np
import pytest

import deeplayer as dl
from deeplayer import kernels
from tests.kernels.support import agree, assert_close, normal, threads


def train(epochs, **options):
    dl.seed(0)
    rng = np.random.default_rng(0)
    x, y = normal(rng, 64, 2, 6, 6, dtype=np.float32), rng.integers(0, 3, 64)
    model = dl.Conv2d(2, 16, 3) >> dl.BatchNorm(16) >> dl.ReLU() >> dl.MaxPool2d(2) >> dl.Flatten()
    model >>= dl.Dense(64, 3)
    options |= {"loss": dl.CrossEntropy, "optimizer": dl.SGD(model, lr=0.1), "progress": False}
    dl.fit(model, x, y, epochs=epochs, batch_size=32, **options)
    return dl.state(model)


def test_training_equals_the_reference():
    with kernels.reference():
        expected = train(2)
    assert_close(train(2), expected, slack=10)


def test_threads_share_a_product(rng):
    with threads(3):
        agree(kernels.matmul, *(normal(rng, 150, 150, dtype=np.float32) for _ in "ab"))


def test_formulas_find_the_c_library(rng):
    agree(kernels.elementwise, np.hypot, *(normal(rng, 9, dtype=np.float32) for _ in "xy"))


def test_an_interrupted_run_resumes_from_its_checkpoint(tmp_path):
    class Interrupt(dl.Callback):
        def on_epoch(self, run):
            if len(run.history.loss) == 2:
                signal.raise_signal(signal.SIGINT)

    path, handler = tmp_path / "run.safetensors", signal.getsignal(signal.SIGINT)
    signal.signal(signal.SIGINT, signal.default_int_handler)  # A background job ignores it.
    try:
        with pytest.raises(KeyboardInterrupt):
            train(3, checkpoint=path, callbacks=[Interrupt()])
    finally:
        signal.signal(signal.SIGINT, handler)
    assert path.exists()
    np.testing.assert_equal(train(3, checkpoint=path), train(3))


def test_a_file_is_replaced_while_a_reader_has_it_open(tmp_path):
    path, model = tmp_path / "model.safetensors", dl.Dense(1, 1)
    dl.save(path, model, metadata="old")
    with path.open("rb") as reader:
        timer = threading.Timer(0.1, reader.close)
        timer.start()
        dl.save(path, model, metadata="new")
        timer.join()
    assert dl.read_metadata(path) == "new"
