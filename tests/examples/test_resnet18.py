import re
import sys

import numpy as np
import pytest
from PIL import Image
from sklearn.datasets import load_sample_image

import deeplayer as dl
from deeplayer.interop.onnx import check_export
from deeplayer.interop.pytorch import save_state_dict
from examples import resnet18


def pytorch_resnet18():
    """He et al.'s network, with the names that timm gives its modules."""
    from torch import nn

    class Block(nn.Module):
        def __init__(self, inputs, outputs, stride):
            super().__init__()
            self.conv1 = nn.Conv2d(inputs, outputs, 3, stride, 1, bias=False)
            self.conv2 = nn.Conv2d(outputs, outputs, 3, 1, 1, bias=False)
            self.bn1, self.bn2 = nn.BatchNorm2d(outputs), nn.BatchNorm2d(outputs)
            narrow = nn.Conv2d(inputs, outputs, 1, stride, bias=False), nn.BatchNorm2d(outputs)
            self.downsample = nn.Sequential(*narrow) if stride > 1 else nn.Identity()

        def forward(self, x):
            y = self.bn2(self.conv2(self.bn1(self.conv1(x)).relu()))
            return (y + self.downsample(x)).relu()

    net = nn.Sequential()
    net.conv1, net.bn1 = nn.Conv2d(3, 64, 7, 2, 3, bias=False), nn.BatchNorm2d(64)
    net.relu, net.pool = nn.ReLU(), nn.MaxPool2d(3, 2, 1)
    net.layer1 = nn.Sequential(Block(64, 64, 1), Block(64, 64, 1))
    for index, width in [(2, 128), (3, 256), (4, 512)]:
        blocks = Block(width // 2, width, 2), Block(width, width, 1)
        net.add_module(f"layer{index}", nn.Sequential(*blocks))
    net.mean, net.flatten, net.fc = nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(512, 1000)
    return net.eval()


def run(monkeypatch, *arguments):
    monkeypatch.setattr(sys, "argv", ["resnet18.py", *map(str, arguments)])
    resnet18.main()


@pytest.mark.peer
def test_logits_are_pytorchs_and_onnxruntimes(tmp_path):
    import torch
    from safetensors.torch import load_file

    weights = load_file(resnet18.hf_hub_download(resnet18.REPOSITORY, "model.safetensors"))
    (theirs := pytorch_resnet18()).load_state_dict(weights)
    photos = [Image.fromarray(load_sample_image(name)) for name in ("china.jpg", "flower.jpg")]
    x, model = np.stack([resnet18.prepare(photo) for photo in photos]), resnet18.pretrained()
    with torch.no_grad():
        expected = theirs(torch.from_numpy(x)).numpy()
    gaps = [np.abs(infer(x) - expected).max() for infer in (model, dl.compile(model))]
    print(gaps)
    assert np.max(gaps) <= 1e-3
    check_export(model, x[:1], tolerance=1e-3)

    save_state_dict(tmp_path / "back", model, resnet18.pytorch_names())
    back = load_file(tmp_path / "back")
    assert back.keys() == weights.keys()
    assert all(back[name].equal(weights[name]) for name in back if "num_batches" not in name)


@pytest.mark.peer  # It needs no PyTorch, but it downloads the weights.
def test_it_classifies_a_file_and_trains_a_head(tmp_path, monkeypatch, capsys):
    Image.fromarray(load_sample_image("china.jpg")).save(tmp_path / "palace.png")
    run(monkeypatch, tmp_path / "palace.png")
    output = capsys.readouterr().out
    print(output)
    assert "ImageNet class 698\n" in output  # "palace" is among the five likeliest
    assert float(re.search(r"Test accuracy: ([\d.]+)%", output)[1]) >= 80


@pytest.mark.parametrize("rank", [0, pytest.param(1, marks=pytest.mark.slow)])
def test_fine_tuning_leaves_the_pretrained_weights(rng, rank):
    dl.seed(0)
    body = resnet18.convolution(3, 512, 1) >> dl.GlobalAvgPool2d()
    before = {name: array.copy() for name, array in dl.state(body).items()}
    labels = np.arange(50) % 2
    images = rng.normal(labels[:, None, None, None] - 0.5, 0.1, (50, 3, 2, 2))
    model = resnet18.fine_tune(body, images, labels, epochs=10, rank=rank)
    assert len(dl.parameters(model)) == 2 + 2 * rank
    np.testing.assert_equal(dl.state(body), before)
    assert (model(images).argmax(1) == labels).all()


def test_a_folder_gives_images_of_any_mode_and_their_labels(tmp_path):
    for index, mode in enumerate(["L", "RGBA", "P", "RGB", "1"]):
        (folder := tmp_path / "ab"[index % 2]).mkdir(exist_ok=True)
        Image.new(mode, (5 + index, 9)).save(folder / f"{index}.PNG")
    (folder / "notes.txt").touch()
    images, labels = resnet18.read_classes(tmp_path)
    assert (images.shape, labels.tolist()) == ((5, 3, 224, 224), [0, 0, 0, 1, 1])


@pytest.mark.parametrize("options", [[], ["--labels"], ["--train"]])
def test_a_bad_file_is_named_before_any_download(tmp_path, monkeypatch, capsys, options):
    monkeypatch.delattr(resnet18, "hf_hub_download")
    (tmp_path / "notes.txt").write_text("no picture")
    with pytest.raises(SystemExit):
        run(monkeypatch, *options, tmp_path / "notes.txt")
    assert "notes.txt" in capsys.readouterr().err
