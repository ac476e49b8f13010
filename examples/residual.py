"""Train a small residual network with batch normalisation on MNIST, and print its accuracy."""

import argparse
import functools
import math
import time
from collections.abc import Iterator
from pathlib import Path

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from picture import save_picture

import deeplayer as dl
from deeplayer.datasets import DatasetError, ImageSet, mnist

BATCH = 128
SHIFT = 2


def halve(inputs: int, outputs: int, kernel: int) -> dl.Chain[dl.Images, dl.Images]:
    convolution = dl.Conv2d(inputs, outputs, kernel, stride=2, padding=kernel // 2, bias=False)
    return convolution >> dl.BatchNorm(outputs) >> dl.ReLU()


def block(width: int) -> dl.Chain[dl.Images, dl.Images]:
    def stage() -> dl.Chain[dl.Images, dl.Images]:
        return dl.Conv2d(width, width, 3, padding=1, bias=False) >> dl.BatchNorm(width)

    return dl.Residual(stage() >> dl.ReLU() >> stage()) >> dl.ReLU()


class ResidualNetwork(dl.Learner):
    body = (
        halve(1, 32, 5) >> block(32) >> halve(32, 64, 3) >> block(64)
        >> dl.GlobalAvgPool2d() >> dl.Dense(64, 10)
    )  # fmt: skip


def shifted_batches(data: ImageSet, epoch: int) -> Iterator[tuple[dl.Images, dl.Array]]:
    """The training images in a new order, each moved by up to `SHIFT` pixels."""
    random, margins = dl.generator(), [(0, 0), (0, 0), (SHIFT, SHIFT), (SHIFT, SHIFT)]
    order = random.permutation(len(data.train_labels))
    for start in range(0, len(order), BATCH):
        rows = order[start : start + BATCH]
        images = data.train_images[rows]
        crops = sliding_window_view(np.pad(images, margins), images.shape[2:], axis=(2, 3))
        top, left = random.integers(2 * SHIFT + 1, size=(2, len(rows)))
        yield crops[np.arange(len(rows)), :, top, left], data.train_labels[rows]


def train(data: ImageSet, epochs: int) -> tuple[ResidualNetwork, dl.History]:
    model = ResidualNetwork()
    steps = epochs * math.ceil(len(data.train_labels) / BATCH)
    schedule = dl.WarmUp(steps // 10 + 1, then=dl.CosineSchedule(steps - steps // 10))
    history = dl.fit(
        model,
        functools.partial(shifted_batches, data),
        loss=functools.partial(dl.CrossEntropy, smoothing=0.1),
        optimizer=dl.AdamW(model, lr=1e-2, weight_decay=0.05, schedule=schedule),
        epochs=epochs,
    )
    return model, history


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", metavar="FOLDER", help="the four IDX files; else downloaded once")
    parser.add_argument("--epochs", type=int, default=6)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--picture", type=Path, default=Path("build/residual.png"))
    parser.add_argument(
        "--validate",
        action="store_true",
        help="for choosing settings: hold out the last sixth of the training set, and score on it",
    )
    options = parser.parse_args()
    try:
        data = mnist(options.data)
    except DatasetError as error:
        parser.error(str(error))
    if options.validate:
        x, y, cut = data.train_images, data.train_labels, len(data.train_labels) * 5 // 6
        data = ImageSet(x[:cut], y[:cut], x[cut:], y[cut:])

    dl.seed(options.seed)
    start = time.perf_counter()
    model, history = train(data, options.epochs)
    print(f"Trained in {time.perf_counter() - start:.0f} s")

    logits = dl.predict(model, data.test_images)
    accuracy = np.mean(logits.argmax(axis=1) == data.test_labels)
    split = "Validation" if options.validate else "Test"
    print(f"{split} accuracy: {accuracy:.2%} of {len(logits):,} images")
    if not options.validate:
        save_picture(options.picture, history, data, logits)


if __name__ == "__main__":
    main()
