"""What the RBM examples share: their options, MNIST as rows of pixels, and sheets of pictures."""

import argparse
from pathlib import Path

import numpy as np
from matplotlib.axes import Axes
from matplotlib.backend_bases import FigureCanvasBase
from matplotlib.figure import Figure

import deeplayer as dl
from deeplayer.datasets import ImageSet, mnist

SIDE = 28


def make_parser(about: str | None, name: str, epochs: int) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=about)
    parser.add_argument("--data", metavar="FOLDER", help="the four IDX files; else downloaded once")
    parser.add_argument("--epochs", type=int, default=epochs)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--picture", type=Path, default=Path(f"build/{name}.png"))
    return parser


def add_validation(parser: argparse.ArgumentParser) -> argparse.ArgumentParser:
    about = "judge on the last sixth of the training images, not on the test images"
    parser.add_argument("--validate", action="store_true", help=about)
    return parser


def held_out(data: ImageSet) -> ImageSet:
    """For choosing settings: part of the training set takes the place of the test set."""
    images, labels, kept = data.train_images, data.train_labels, len(data.train_labels) * 5 // 6
    return ImageSet(images[:kept], labels[:kept], images[kept:], labels[kept:])


def start(parser: argparse.ArgumentParser) -> tuple[argparse.Namespace, ImageSet]:
    """Read the options and the data, and seed the random stream."""
    options = parser.parse_args()
    if options.epochs < 1:
        parser.error("--epochs must be at least 1")
    # The picture comes last, when a mistake would cost the whole run.
    if options.picture.suffix[1:].lower() not in FigureCanvasBase.get_supported_filetypes():
        parser.error(f"--picture must end in a picture's suffix, like .png, got {options.picture}")
    try:
        dl.seed(options.seed)
        options.picture.parent.mkdir(parents=True, exist_ok=True)
        return options, mnist(options.data)
    except (ValueError, OSError) as error:
        parser.error(str(error))


def rows(images: dl.Array) -> dl.Array:
    return images.reshape(len(images), -1)


def binarised(images: dl.Array) -> dl.Array:
    """Rows in which each pixel is on with its brightness as the probability."""
    return dl.generator().random(rows(images).shape, np.float32) < rows(images)


def show(axes: Axes, pixels: dl.Array, columns: int, title: str, signed: bool = False) -> None:
    """Draw rows of 784 values, in [0, 1] or if `signed` in [−1, 1], as a sheet of small images."""
    tiles = pixels.astype(float).reshape(-1, columns, SIDE, SIDE)
    tiles = np.pad(tiles, [(0, 0), (0, 0), (1, 1), (1, 1)], constant_values=np.nan)
    sheet = tiles.swapaxes(1, 2).reshape(-1, columns * (SIDE + 2))
    axes.imshow(sheet, cmap="RdBu_r" if signed else "gray", vmin=-1 if signed else 0, vmax=1)
    axes.set(title=title, xticks=[], yticks=[], frame_on=False)


def save(figure: Figure, path: Path) -> None:
    figure.savefig(path, dpi=120)
    print(f"Saved a picture to {path}")
