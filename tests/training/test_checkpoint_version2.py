"""Files of format version 2 open whole and resume, in every later release and Python version.

`version2.safetensors` is never written again. It holds `train(path, 9)`, with the outputs after 9
and after 10 epochs as metadata. It has digests of the code in `Swish` and `train`, so only their
comments and formatting may change.
"""

import functools
import shutil
from pathlib import Path

import numpy as np
import pytest

import deeplayer as dl
from deeplayer.checkpoints import file

FIXTURE = Path(__file__).with_name("version2.safetensors")
X, LABELS = (np.arange(24).reshape(8, 3) % 5 - 2) / 4, np.arange(8) % 2


class Swish(dl.PreservingFunction):
    def __init__(self, beta):
        self.beta = beta

    def inspectable_apply(self, x):
        gate = 1 / (1 + np.exp(-self.beta * x[:, :]))
        return x * gate, gate

    def backprop(self, x, gate, gradient):
        return gradient * gate * (1 + self.beta * x * (1 - gate))


def train(checkpoint, epochs, factor=2):
    dl.seed(0)
    scale = dl.Lambda(lambda x: factor * x, lambda x, gradient: factor * gradient)
    model = dl.Dense(3, 3).frozen() >> scale >> dl.Dropout(0.25) >> dl.Dense(3, 2) >> Swish(1.5)
    history = dl.fit(
        model,
        X,
        LABELS,
        loss=functools.partial(dl.CrossEntropy, smoothing=0.125),
        optimizer=dl.Adam(model, lr=0.05, schedule=dl.WarmUp(3, then=lambda t: 1 / (1 + t))),
        epochs=epochs,
        batch_size=4,
        validation=[(X, LABELS)],
        checkpoint=checkpoint,
        progress=False,
    )
    return model(X), history


@pytest.mark.parametrize("epochs", [9, 10])
def test_the_run_resumes(tmp_path, epochs):
    outputs, history = train(shutil.copy(FIXTURE, tmp_path), epochs)
    expected = dl.read_metadata(FIXTURE)
    np.testing.assert_allclose(outputs, expected[f"outputs{epochs}"], atol=1e-4)
    assert history.loss == pytest.approx(expected["losses"][:epochs], abs=1e-4)


def test_another_run_is_refused(tmp_path):
    with pytest.raises(dl.CheckpointError, match=r"run: 1\.forward\.factor differs"):
        train(shutil.copy(FIXTURE, tmp_path), 10, factor=3)


def test_an_unknown_extension_is_ignored_and_kept(tmp_path):
    contents, tensors = file.read(FIXTURE)
    file.write(tmp_path / "run", contents | {"extensions": {"future": [1]}}, tensors)
    train(tmp_path / "run", 10)
    assert file.read_contents(tmp_path / "run")["extensions"]["future"] == [1]
