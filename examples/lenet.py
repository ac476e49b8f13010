"""Train LeNet on MNIST, print its test accuracy, and save a picture of the run."""

import argparse
from pathlib import Path

from picture import save_picture

import deeplayer as dl
from deeplayer.datasets import DatasetError, mnist


class LeNet(dl.Learner):
    body = (
        dl.Conv2d(1, 6, 5, padding=2) >> dl.ReLU() >> dl.MaxPool2d(2)
        >> dl.Conv2d(6, 16, 5) >> dl.ReLU() >> dl.MaxPool2d(2) >> dl.Flatten()
        >> dl.Dense(400, 120) >> dl.ReLU() >> dl.Dense(120, 84) >> dl.ReLU() >> dl.Dense(84, 10)
    )  # fmt: skip


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", metavar="FOLDER", help="the four IDX files; else downloaded once")
    parser.add_argument("--epochs", type=int, default=5)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--picture", type=Path, default=Path("build/lenet.png"))
    options = parser.parse_args()
    try:
        data = mnist(options.data)
    except DatasetError as error:
        parser.error(str(error))

    dl.seed(options.seed)
    model = LeNet()
    history = dl.fit(
        model,
        data.train_images,
        data.train_labels,
        loss=dl.CrossEntropy,
        optimizer=dl.Adam(model, lr=1e-3),
        epochs=options.epochs,
        batch_size=64,
    )

    test = dl.evaluate(model, data.test_images, data.test_labels, loss=dl.CrossEntropy)
    print(f"Test accuracy: {test.accuracy:.2%} of {len(data.test_labels):,} images")
    save_picture(options.picture, history, data, dl.predict(model, data.test_images))


if __name__ == "__main__":
    main()
