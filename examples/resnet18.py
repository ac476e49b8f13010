"""Load a pretrained ResNet-18, classify an image, and fine-tune it: frozen, then with LoRA."""

import argparse
import math
from pathlib import Path
from typing import Any

import numpy as np
from huggingface_hub import hf_hub_download
from PIL import Image, ImageOps

import deeplayer as dl
from deeplayer.datasets import digits
from deeplayer.interop.pytorch import load_state_dict

# Trained on ImageNet by Wightman, Touvron and Jégou ("ResNet strikes back", 2021).
REPOSITORY = "timm/resnet18.a1_in1k"
MEAN, SPREAD, CROP = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225), 0.95  # from its config.json
BATCH_SIZE = 20

Stage = dl.Layer[dl.Images, dl.Images]


def convolution(inputs: int, outputs: int, kernel: int, stride: int = 1) -> Stage:
    filters = dl.Conv2d(inputs, outputs, kernel, stride, padding=kernel // 2, bias=False)
    return filters >> dl.BatchNorm(outputs)


def block(inputs: int, outputs: int) -> Stage:
    """Two convolutions and a shortcut. A block that adds channels halves the image."""
    stride = 1 if inputs == outputs else 2
    main = convolution(inputs, outputs, 3, stride) >> dl.ReLU() >> convolution(outputs, outputs, 3)
    if stride == 1:
        return dl.Residual(main) >> dl.ReLU()
    return dl.Sum(main, convolution(inputs, outputs, 1, stride)) >> dl.ReLU()


def resnet18() -> dl.Chain[dl.Images, dl.Matrix]:
    return (
        convolution(3, 64, 7, stride=2) >> dl.ReLU() >> dl.MaxPool2d(3, stride=2, padding=1)
        >> block(64, 64) >> block(64, 64) >> block(64, 128) >> block(128, 128)
        >> block(128, 256) >> block(256, 256) >> block(256, 512) >> block(512, 512)
        >> dl.GlobalAvgPool2d() >> dl.Dense(512, 1000)
    )  # fmt: skip


def pytorch_names() -> list[str]:
    """What timm and torchvision call the layers that have weights, in the order above."""
    names = ["conv1", "bn1"]
    for stage, index in ((stage, index) for stage in (1, 2, 3, 4) for index in (0, 1)):
        shortcut = ["downsample.0", "downsample.1"] if stage > 1 and index == 0 else []
        parts = ["conv1", "bn1", "conv2", "bn2", *shortcut]
        names += [f"layer{stage}.{index}.{part}" for part in parts]
    return [*names, "fc"]


def pretrained() -> dl.Chain[dl.Images, dl.Matrix]:
    model = resnet18()
    load_state_dict(hf_hub_download(REPOSITORY, "model.safetensors"), model, pytorch_names())
    return model


def prepare(image: Image.Image, size: int = 224) -> dl.Array:
    """The middle of the picture as (3, size, size), scaled as the network's training images."""
    upright = ImageOps.exif_transpose(image).convert("RGB")
    square = ImageOps.fit(upright, (size, size), Image.Resampling.BICUBIC, bleed=(1 - CROP) / 2)
    scaled = (np.asarray(square) / 255 - MEAN) / SPREAD
    return np.asarray(scaled, np.float32).transpose(2, 0, 1)


def read_image(path: Path) -> dl.Array:
    with Image.open(path) as image:
        return prepare(image)


def read_classes(folder: Path) -> tuple[dl.Array, dl.Array]:
    """The images in each subfolder, with that subfolder's number as their label."""
    kinds = Image.registered_extensions()
    paths = sorted(path for path in folder.glob("*/*") if path.suffix.lower() in kinds)
    classes, labels = np.unique([path.parent.name for path in paths], return_inverse=True)
    if len(classes) < 2 or len(paths) < 5:
        raise ValueError(f"{folder} must hold five images or more, in a subfolder for each class")
    return np.stack([read_image(path) for path in paths]), labels


def enlarged_digits(count: int = 500) -> tuple[dl.Array, dl.Array]:
    data = digits()
    pixels = (255 * data.train_images[:count, 0]).astype(np.uint8)
    return np.stack([prepare(Image.fromarray(p), 64) for p in pixels]), data.train_labels[:count]


def fine_tune(
    body: dl.Layer, images: dl.Array, labels: dl.Array, epochs: int, rank: int = 0
) -> dl.Layer:
    """Train a new head on the frozen body, and then with a `rank`, low-rank updates of the body."""
    order = dl.generator().permutation(len(labels))
    test, train = np.split(order, [len(order) // 5])

    def fit_and_score(model: dl.Layer, optimizer: dl.Optimizer, method: str) -> None:
        options: dict[str, Any] = {"optimizer": optimizer, "batch_size": BATCH_SIZE}
        dl.fit(model, images[train], labels[train], loss=dl.CrossEntropy, epochs=epochs, **options)
        score = dl.evaluate(model, images[test], labels[test], loss=dl.CrossEntropy)
        count = dl.ravel_parameters(model).size
        print(f"Test accuracy: {score.accuracy:.2%} of {len(test)} images, with {method}", end="")
        print(f" ({count:,} trained weights)")

    # A frozen body keeps its weights and its batch statistics, and has no backward pass.
    head = dl.Dense(512, int(labels.max()) + 1)
    model: dl.Layer = body.frozen() >> head
    fit_and_score(model, dl.Adam(model, lr=1e-2), "a new head")
    if rank:
        model = dl.add_lora(body, rank) >> head
        schedule = dl.CosineSchedule(epochs * math.ceil(len(train) / BATCH_SIZE))
        optimizer = dl.Adam(model, lr=3e-3, schedule=schedule, groups={head: {"lr": 1e-3}})
        fit_and_score(model, optimizer, "LoRA")
    return model


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("image", type=Path, nargs="?", help="a picture to classify")
    parser.add_argument("--labels", type=Path, help="ImageNet's 1,000 class names, one a line")
    parser.add_argument("--train", type=Path, help="has a subfolder for each class; else digits")
    parser.add_argument("--epochs", type=int, default=4, help="0 only classifies")
    parser.add_argument("--rank", type=int, default=4, help="of LoRA; 0 trains only the head")
    options = parser.parse_args()
    try:
        picture = read_image(options.image) if options.image else None
        names = options.labels.read_text("utf-8").splitlines() if options.labels else [""] * 1000
        if len(names) != 1000:
            raise ValueError(f"{options.labels} has {len(names)} lines, not 1,000")
        examples = read_classes(options.train) if options.train else None
    except (OSError, ValueError) as error:
        parser.error(str(error))

    dl.seed(0)
    model = pretrained()
    if picture is not None:
        [chances] = (model >> dl.Softmax())(picture[None])
        for index in np.argsort(-chances)[:5]:
            print(f"{chances[index]:6.1%}  ImageNet class {index} {names[index]}".rstrip())
    if options.epochs:
        fine_tune(model[:-1], *(examples or enlarged_digits()), options.epochs, options.rank)


if __name__ == "__main__":
    main()
