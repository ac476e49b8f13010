import re
import statistics
import subprocess
import sys
from pathlib import Path

import pytest

EXAMPLES = Path(__file__).parents[2] / "examples"


def run(name, folder, *arguments):
    command = [sys.executable, EXAMPLES / name, *map(str, arguments)]
    return subprocess.run(command, cwd=folder, capture_output=True, text=True)


def accuracy(process):
    assert process.returncode == 0, process.stderr
    return float(re.search(r"Test accuracy: ([\d.]+)%", process.stdout)[1])


def test_the_demo_reads_digits_and_saves_a_picture(tmp_path):
    assert accuracy(run("digits.py", tmp_path)) >= 97
    assert (tmp_path / "build" / "digits.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.slow
def test_lenet_names_the_file_that_its_folder_lacks(tmp_path):
    process = run("lenet.py", tmp_path, "--data", tmp_path)
    assert process.returncode == 2
    assert "train-images-idx3-ubyte" in process.stderr


@pytest.mark.data
def test_lenet_on_mnist(tmp_path, data_folder):
    # One run's accuracy moves by a few tenths of a point with the seed, so the mean is judged.
    options = ["--data", (data_folder / "mnist").resolve(), "--seed"]
    scores = [accuracy(run("lenet.py", tmp_path, *options, seed)) for seed in range(5)]
    print(scores)
    assert statistics.mean(scores) >= 98.5
