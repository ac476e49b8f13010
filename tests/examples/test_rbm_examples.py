import re
import struct
import subprocess
import sys
from pathlib import Path

import pytest

from benchmarks import rbm_grid

EXAMPLES = Path(__file__).parents[2] / "examples"


def run(name, folder, data, *arguments):
    command = [sys.executable, EXAMPLES / f"{name}.py", "--data", data.resolve(), *arguments]
    process = subprocess.run(command, cwd=folder, capture_output=True, text=True)
    assert process.returncode == 0, process.stderr
    assert (folder / "build" / f"{name}.png").read_bytes().startswith(b"\x89PNG")
    return process.stdout


@pytest.fixture
def noise(tmp_path, rng):
    """A hundred random images in MNIST's files, so that an example runs in moments."""
    for part in ("train", "t10k"):
        images, labels = rng.bytes(100 * 784), bytes(range(10)) * 10
        header = struct.pack(">4i", 0x803, 100, 28, 28)
        (tmp_path / f"{part}-images-idx3-ubyte").write_bytes(header + images)
        (tmp_path / f"{part}-labels-idx1-ubyte").write_bytes(
            struct.pack(">2i", 0x801, 100) + labels
        )
    return tmp_path


@pytest.mark.parametrize(
    "command",
    [
        "rbm_fields --epochs 1",
        "rbm_adaptive_steps --epochs 4",
        "rbm_likelihood --epochs 1 --temperatures 5 --steps 2",
        "dbn_generate --epochs 1 --steps 2",
        "dbn_mnist --epochs 1 --pretrain-epochs 1",
    ],
)
@pytest.mark.slow
def test_each_example_saves_its_picture(command, tmp_path, noise):
    name, *arguments = command.split()
    run(name, tmp_path, noise, *arguments)


@pytest.mark.parametrize("arguments", [("--picture", "fields.xyz"), ("--epochs", "-1")])
@pytest.mark.slow
def test_a_bad_option_is_named_before_any_training(arguments, tmp_path, noise):
    command = [sys.executable, EXAMPLES / "rbm_fields.py", "--data", noise, *arguments]
    process = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert (process.returncode, process.stdout) == (2, "")
    assert f"error: {arguments[0]} must" in process.stderr


@pytest.mark.data
def test_adaptive_steps_beat_every_fixed_step(tmp_path, data_folder):
    output = run("rbm_adaptive_steps", tmp_path, data_folder / "mnist", "--epochs", "250")
    *fixed, adaptive = map(float, re.findall(r"error .* ([\d.]+)\n", output))
    assert adaptive < 0.8 * min(fixed)


@pytest.mark.peer
def test_the_grid_agrees_with_pytorch(capsys):
    arguments = "--samples 600 --hidden 20 --rounds 1 --seconds 0.01"
    assert rbm_grid.main(arguments.split()) == 0
    assert re.search(r"600 ×  20 +pytorch .* deeplayer .*×", capsys.readouterr().out)
