"""The options, data and picture that the GAN and the diffusion model share."""

import argparse
import sys
from pathlib import Path

from matplotlib.image import imsave

import deeplayer as dl
from deeplayer.datasets import DatasetError, mnist


def parse_options(description: str, name: str, steps: int) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--data", metavar="FOLDER", help="the four IDX files; else downloaded once")
    parser.add_argument("--steps", type=int, default=steps)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--picture", type=Path, default=Path(f"build/{name}.png"))
    options = parser.parse_args()
    dl.seed(options.seed)
    return options


def load_digits(options: argparse.Namespace) -> tuple[dl.Array, dl.Array]:
    """The training images and their labels."""
    try:
        data = mnist(options.data)
    except DatasetError as error:
        sys.exit(str(error))
    return data.train_images, data.train_labels


def save_samples(path: Path, images: dl.Array) -> None:
    """Save images with values from 0 to 1, twelve to a row."""
    grid = images.reshape(-1, 12, 28, 28).swapaxes(1, 2).reshape(-1, 12 * 28)
    path.parent.mkdir(parents=True, exist_ok=True)
    imsave(path, grid.repeat(3, 0).repeat(3, 1), cmap="gray_r", vmin=0, vmax=1)
    print(f"Saved the samples to {path}")
