"""Train a small convolutional network on 8x8 handwritten digits. Nothing is downloaded."""

import argparse
from pathlib import Path

import numpy as np
from picture import save_picture

import deeplayer as dl
from deeplayer.datasets import digits


class Reader(dl.Learner):
    body = (
        dl.Conv2d(1, 16, 3, padding=1) >> dl.ReLU()
        >> dl.Conv2d(16, 32, 3, padding=1) >> dl.ReLU() >> dl.MaxPool2d(2) >> dl.Flatten()
        >> dl.Dense(32 * 4 * 4, 64) >> dl.ReLU() >> dl.Dense(64, 10)
    )  # fmt: skip


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--epochs", type=int, default=20)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--picture", type=Path, default=Path("build/digits.png"))
    options = parser.parse_args()

    # Judge any change of settings by the validation images, and leave the test images for the end.
    data = digits()
    order = np.random.default_rng(0).permutation(len(data.train_labels))
    validation, train = order[:200], order[200:]

    dl.seed(options.seed)
    model = Reader()
    history = dl.fit(
        model,
        data.train_images[train],
        data.train_labels[train],
        loss=dl.CrossEntropy,
        optimizer=dl.Adam(model, lr=1e-2),
        epochs=options.epochs,
        batch_size=32,
        validation=(data.train_images[validation], data.train_labels[validation]),
    )

    test = dl.evaluate(model, data.test_images, data.test_labels, loss=dl.CrossEntropy)
    print(f"Test accuracy: {test.accuracy:.2%} of {len(data.test_labels):,} images")
    save_picture(options.picture, history, data, dl.predict(model, data.test_images))


if __name__ == "__main__":
    main()
