import re
import struct

import numpy as np
import pytest
from matplotlib.image import imread

from deeplayer.datasets.images import FILES
from tests.examples.test_image_examples import accuracy, run


@pytest.fixture
def stripes(tmp_path, rng):
    """IDX files of noisy images, whose label says whether their stripes lie or stand."""
    labels = np.arange(128, dtype=np.uint8) % 2
    lying = np.broadcast_to(np.arange(28)[:, None] // 4 % 2 * 200, (28, 28))
    images = np.stack([lying, lying.T])[labels] + rng.integers(40, size=(128, 28, 28))
    for name, array in zip(FILES, [images, labels] * 2, strict=True):
        header = struct.pack(f">HBB{array.ndim}I", 0, 8, array.ndim, *array.shape)
        (tmp_path / name).write_bytes(header + array.astype(np.uint8).tobytes())
    return tmp_path


@pytest.mark.slow
def test_the_residual_network_learns(stripes):
    assert accuracy(run("residual.py", stripes, "--data", stripes, "--epochs", 40)) == 100
    assert (stripes / "build" / "residual.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.slow
@pytest.mark.parametrize("name", ["gan", "diffusion"])
def test_a_generative_model_trains_and_saves_samples(stripes, name):
    process = run(f"{name}.py", stripes, "--data", stripes, "--steps", 3)
    assert process.returncode == 0, process.stderr
    assert imread(stripes / "build" / f"{name}.png").std() > 0


@pytest.mark.slow
def test_the_autoencoder_beats_the_mean_image(stripes):
    process = run("autoencoder.py", stripes, "--data", stripes, "--epochs", 30)
    assert process.returncode == 0, process.stderr
    error, baseline = map(float, re.search(r"([\d.]+); mean image: (.+)", process.stdout).groups())
    assert error < baseline / 4
    assert (stripes / "build" / "autoencoder.png").read_bytes().startswith(b"\x89PNG")
