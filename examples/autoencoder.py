"""Squeeze MNIST's digits into 16 numbers each with a convolutional autoencoder, and save a picture
of what it makes of them."""

import argparse
from pathlib import Path

from matplotlib.figure import Figure

import deeplayer as dl
from deeplayer.datasets import DatasetError, mnist

CODE = 16
SHOWN = 12


def build() -> dl.Chain[dl.Images, dl.Images]:
    """From 28 × 28 pixels to the code, and back to a logit for each pixel."""
    encoder = (
        dl.Conv2d(1, 16, 4, stride=2, padding=1) >> dl.ReLU()
        >> dl.Conv2d(16, 32, 4, stride=2, padding=1) >> dl.ReLU()
        >> dl.Flatten() >> dl.Dense(32 * 7 * 7, CODE)
    )  # fmt: skip
    decoder = (
        dl.Dense(CODE, 32 * 7 * 7) >> dl.ReLU() >> dl.Reshape(32, 7, 7)
        >> dl.ConvTranspose2d(32, 16, 4, stride=2, padding=1) >> dl.ReLU()
        >> dl.ConvTranspose2d(16, 1, 4, stride=2, padding=1)
    )  # fmt: skip
    return encoder >> decoder


def save_picture(path: Path, images: dl.Images, reconstructions: dl.Images) -> None:
    figure = Figure(figsize=(SHOWN, 2.8), layout="constrained")
    rows = {"Test images": images, f"Rebuilt from {CODE} numbers each": reconstructions}
    for place, (title, row) in enumerate(rows.items(), 1):
        axes = figure.add_subplot(2, 1, place)
        axes.imshow(row[:SHOWN, 0].swapaxes(0, 1).reshape(28, -1), cmap="gray_r", vmin=0, vmax=1)
        axes.set_title(title)
        axes.set_axis_off()
    path.parent.mkdir(parents=True, exist_ok=True)
    figure.savefig(path, dpi=100)
    print(f"Saved the reconstructions to {path}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", metavar="FOLDER", help="the four IDX files; else downloaded once")
    parser.add_argument("--epochs", type=int, default=3)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--picture", type=Path, default=Path("build/autoencoder.png"))
    options = parser.parse_args()
    try:
        data = mnist(options.data)
    except DatasetError as error:
        parser.error(str(error))

    dl.seed(options.seed)
    model = build()
    dl.fit(
        model,
        data.train_images,
        data.train_images,
        loss=dl.BinaryCrossEntropy,
        optimizer=dl.Adam(model, lr=3e-3),
        epochs=options.epochs,
        batch_size=64,
    )

    reconstructions = dl.predict(model >> dl.Sigmoid(), data.test_images)
    squares = ((reconstructions - data.test_images) ** 2).mean()
    baseline = ((data.train_images.mean(axis=0) - data.test_images) ** 2).mean()
    print(f"Mean squared error on the test images: {squares:.4f}; mean image: {baseline:.4f}")
    save_picture(options.picture, data.test_images, reconstructions)


if __name__ == "__main__":
    main()
