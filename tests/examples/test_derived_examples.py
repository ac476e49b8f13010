import re

import numpy as np
import pytest

from tests.examples.test_convolutional_examples import stripes  # noqa: F401 (a fixture)
from tests.examples.test_image_examples import run

pytestmark = pytest.mark.slow


def read_figure(name, directory, *arguments):
    """The number on the example's first line, once its picture is known to exist."""
    process = run(f"{name}.py", directory, *arguments)
    assert process.returncode == 0, process.stderr
    assert (directory / "build" / f"{name}.png").read_bytes().startswith(b"\x89PNG")
    return float(re.search(r": ([\d.]+)", process.stdout)[1])


def test_the_network_solves_burgers_equation(tmp_path):
    assert read_figure("burgers", tmp_path, "--epochs", 60) < 0.02


def test_the_neural_ode_extrapolates(tmp_path):
    assert read_figure("neural_ode", tmp_path, "--epochs", 30) < 0.1


def test_the_vae_beats_a_uniform_guess(stripes):  # noqa: F811
    assert read_figure("vae", stripes, "--data", stripes, "--epochs", 40) < 0.8 * 784 * np.log(2)
