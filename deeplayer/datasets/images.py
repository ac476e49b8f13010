"""Small sets of labelled images, ready for `fit`."""

import os
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from deeplayer.datasets.download import FILES, download
from deeplayer.datasets.errors import DatasetError, import_extra
from deeplayer.datasets.idx import read_idx

Images = np.ndarray[tuple[int, int, int, int], np.dtype[np.float32]]
Labels = np.ndarray[tuple[int], np.dtype[np.int64]]


class ImageSet(NamedTuple):
    """float32 images (N, 1, H, W) in [0, 1] and int64 labels (N,), to train on and to test on."""

    train_images: Images
    train_labels: Labels
    test_images: Images
    test_labels: Labels


def mnist(folder: str | os.PathLike[str] | None = None) -> ImageSet:
    """MNIST (LeCun, Cortes and Burges): 60,000 and 10,000 handwritten digits of 28×28 pixels.

    `folder` holds the four IDX files, gzipped or not, or is torchvision's root directory. Without
    one they are downloaded once.
    """
    return _read_directory(download("mnist") if folder is None else Path(folder), "MNIST")


def fashion_mnist(folder: str | os.PathLike[str] | None = None) -> ImageSet:
    """Fashion-MNIST (Xiao, Rasul and Vollgraf): ten kinds of clothing, laid out like `mnist`."""
    directory = download("fashion_mnist") if folder is None else Path(folder)
    return _read_directory(directory, "FashionMNIST")


def digits() -> ImageSet:
    """The 8×8 handwritten digits (Alpaydin and Kaynak) that scikit-learn bundles.

    Every fifth image of each digit is held out for testing. No network is needed.

    >>> from deeplayer.datasets import digits
    >>> data = digits()
    >>> data.train_images.shape, data.test_images.shape
    ((1442, 1, 8, 8), (355, 1, 8, 8))
    """
    bundle = import_extra("sklearn.datasets", "digits()").load_digits()
    images, labels = _scale_pixels(bundle.images, 16), bundle.target.astype(np.int64)
    held_out = np.zeros(len(labels), bool)
    for digit in range(10):
        held_out[np.flatnonzero(labels == digit)[4::5]] = True
    return ImageSet(images[~held_out], labels[~held_out], images[held_out], labels[held_out])


def _read_directory(directory: Path, torchvision_name: str) -> ImageSet:
    root = directory.expanduser()
    candidates = root, root / "raw", root / torchvision_name / "raw"
    # All four files come from one directory, so that two data sets are never mixed.
    found = next((path for path in candidates if _list_files(path, FILES[0])), root)
    paths = [_find_file(found, name) for name in FILES]
    return ImageSet(*_read_pair(*paths[:2]), *_read_pair(*paths[2:]))


def _list_files(directory: Path, name: str) -> list[Path]:
    # Some unpackers restore the name stored inside the archive, which has a dot before "idx".
    spellings = (name, name.replace("-idx", ".idx"))
    paths = (directory / (stem + suffix) for stem in spellings for suffix in ("", ".gz"))
    return [path for path in paths if path.is_file()]


def _find_file(directory: Path, name: str) -> Path:
    if paths := _list_files(directory, name):
        return paths[0]
    raise DatasetError(f"found neither {name} nor {name}.gz in {directory}")


def _read_pair(images_path: Path, labels_path: Path) -> tuple[Images, Labels]:
    pixels, labels = _read_bytes(images_path, "images", 3), _read_bytes(labels_path, "labels", 1)
    if len(pixels) != len(labels):
        raise DatasetError(
            f"{images_path} has {len(pixels)} images, but {labels_path} has {len(labels)} labels"
        )
    return _scale_pixels(pixels, 255), labels.astype(np.int64).reshape(len(labels))


def _read_bytes(path: Path, what: str, rank: int) -> NDArray[np.uint8]:
    values = read_idx(path)
    if values.ndim != rank or values.dtype != np.uint8:
        raise DatasetError(
            f"{path} should hold {what}, uint8 of rank {rank}, "
            f"but holds {values.dtype} of shape {values.shape}"
        )
    return values


def _scale_pixels(pixels: NDArray[np.uint8], white: int) -> Images:
    count, height, width = pixels.shape
    images = pixels.reshape(count, 1, height, width).astype(np.float32)
    images /= white
    return images
