"""A model on the GPU is exchanged as it would be on the CPU, and stays where it is."""

import copy

import numpy as np
import pytest

import deeplayer as dl
from deeplayer.interop import pytorch
from tests.cuda.support import Gain, assert_same_state
from tests.kernels.support import normal

RNG = np.random.default_rng(0)


class ExportedGain(Gain):
    def to_onnx(self, graph, x):
        return np.sin(x) * self.gain


def images():
    model = dl.Conv2d(1, 2, 3) >> dl.BatchNorm(2) >> dl.Flatten() >> dl.Dense(4, 3)
    return model >> ExportedGain(3), normal(RNG, 2, 1, 3, 4, dtype="f4")


def words():
    model = dl.Embedding(11, 4) >> dl.GRU(4, 3) >> dl.SequencePool()
    return model, dl.Ragged.from_lists([[3, 10], [], [7]])


@pytest.mark.parametrize("build", [images, words])
def test_the_onnx_file_is_that_of_the_cpu(build):
    pytest.importorskip("onnx")
    from deeplayer.interop.onnx import check_export, to_onnx

    model, x = build()
    twin = dl.to(copy.deepcopy(model), device="cuda")
    expected, there = to_onnx(model, x), dl.to_device(x, "cuda")
    assert to_onnx(twin, x) == to_onnx(twin, there) == to_onnx(model, there) == expected
    check_export(twin, there)
    assert_same_state(twin, model)


@pytest.mark.parametrize("build", [images, words])
def test_state_dicts_go_both_ways(build, tmp_path):
    model, path = build()[0], tmp_path / "model.safetensors"
    for array in dl.state(model).values():
        array += RNG.random(array.shape)
    expected = pytorch.state_dict(model)
    pytorch.save_state_dict(path, dl.to(copy.deepcopy(model), device="cuda"))
    np.testing.assert_equal(pytorch.read_state_dict(path), expected)
    for source in (path, expected, dl.to_device(expected, "cuda")):
        twin = dl.to(build()[0], device="cuda")
        pytorch.load_state_dict(source, twin, pytorch.match_names(twin, source))
        assert_same_state(twin, model)
        np.testing.assert_equal(pytorch.state_dict(twin), expected)
