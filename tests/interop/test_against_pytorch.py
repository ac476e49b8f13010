"""Weights that have crossed, either way, give PyTorch's results."""

import re
from pathlib import Path

import numpy as np
import pytest

import deeplayer as dl
from deeplayer.interop.pytorch import load_state_dict, match_names, save_state_dict

pytestmark = pytest.mark.peer


def images(nn):
    theirs = nn.Sequential(
        *(nn.Conv2d(2, 4, 3, groups=2), nn.BatchNorm2d(4), nn.ReLU()),
        *(nn.ConvTranspose2d(4, 3, 2, 2), nn.Flatten(), nn.LayerNorm(72), nn.Linear(72, 5)),
    )
    ours = dl.Chain(
        *(dl.Conv2d(2, 4, 3, groups=2), dl.BatchNorm(4), dl.ReLU()),
        *(dl.ConvTranspose2d(4, 3, 2, 2), dl.Flatten(), dl.LayerNorm(72), dl.Dense(72, 5)),
    )
    return theirs, theirs, ours, None, np.random.default_rng(0).random((3, 2, 5, 4), np.float32)


def words(nn):
    theirs = nn.ModuleDict(
        {
            "table": nn.Embedding(9, 4),
            "lstm": nn.LSTM(4, 3, num_layers=2, bidirectional=True, batch_first=True),
            "mix": nn.MultiheadAttention(6, 2, batch_first=True),
            "gru": nn.GRU(6, 4, batch_first=True),
            "out": nn.Linear(4, 9, bias=False),
        }
    )
    theirs.out.weight = theirs.table.weight

    def forward(x):
        x = theirs.lstm(theirs.table(x))[0]
        return theirs.out(theirs.gru(theirs.mix(x, x, x)[0])[0][:, -1])

    both = [dl.Bidirectional(dl.LSTM(n, 3), dl.LSTM(n, 3, reverse=True)) for n in (4, 6)]
    table, out = dl.Embedding(9, 4), dl.Dense(4, 9, bias=False)
    out.weight = table.weight
    ours = dl.Chain(table, *both, dl.SelfAttention(6, 2), dl.GRU(6, 4), dl.LastStep(), out)
    names = ["table", "lstm", "lstm", "mix", "gru", "out"]
    return theirs, forward, ours, names, np.random.default_rng(0).integers(0, 9, (3, 5))


@pytest.mark.parametrize("build", [images, words])
@pytest.mark.parametrize("way", ["float32", "float16", "bfloat16", "memory", "back"])
def test_weights_cross(tmp_path, build, way):
    import torch
    from safetensors.torch import load_file, save_model

    torch.manual_seed(0)
    theirs, forward, ours, names, x = build(torch.nn)
    path = str(tmp_path / "weights.safetensors")
    for array in [*dl.state(ours).values(), *(t.numpy() for t in theirs.state_dict().values())]:
        array += np.random.default_rng(array.size).uniform(0, 0.5, array.shape).astype(array.dtype)
    if way == "back":
        save_state_dict(path, ours, names)
        theirs.load_state_dict(load_file(path), strict=True)
    elif way == "memory":
        load_state_dict(theirs.bfloat16().state_dict(keep_vars=True), ours, names)
    else:
        save_model(theirs.to(getattr(torch, way)), path)
        load_state_dict(path, ours, names or match_names(ours, path))
    theirs.float().eval()
    np.testing.assert_allclose(ours(x), forward(torch.tensor(x)).detach(), rtol=1e-4, atol=1e-5)


def test_the_manual_runs_with_its_pytorch_blocks(tmp_path, monkeypatch):
    page = (Path(__file__).parents[2] / "docs" / "pytorch.md").read_text(encoding="utf-8")
    monkeypatch.chdir(tmp_path)
    names = {}
    exec("\n".join(re.findall(r"```(?:py|python)\n(.*?)```", page, re.DOTALL)), names)
    np.testing.assert_array_equal(names["module"][0].weight.detach(), names["model"][0].weight)
