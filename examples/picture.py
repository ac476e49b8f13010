"""One picture of a finished run: the learning curve, and test images with their predictions."""

from pathlib import Path

import numpy as np
from matplotlib.figure import Figure
from numpy.typing import NDArray

import deeplayer as dl
from deeplayer.datasets import ImageSet


def save_picture(
    path: Path, history: dl.History, data: ImageSet, logits: NDArray[np.float32]
) -> None:
    """Three rows show the first test images, and the last row the first mistakes."""
    guesses = logits.argmax(axis=1)
    mistakes = np.flatnonzero(guesses != data.test_labels)
    figure = Figure(figsize=(12, 4.8), layout="constrained")
    left, right = figure.add_subplot(1, 2, 1), figure.add_subplot(1, 2, 2)
    history.plot(left)
    right.set_title(
        f"Test accuracy {1 - len(mistakes) / len(guesses):.2%}; mistakes in the last row"
    )
    right.set_axis_off()
    for place, index in enumerate([*range(18), *mistakes[:6]]):
        row, column = divmod(place, 6)
        axes = right.inset_axes((column / 6, 0.75 - row / 4, 0.15, 0.18))
        axes.imshow(data.test_images[index, 0], cmap="gray_r")
        axes.set_axis_off()
        guess, truth = guesses[index], data.test_labels[index]
        if guess == truth:
            axes.set_title(f"{guess}", size=10, pad=2)
        else:
            axes.set_title(f"{guess}, not {truth}", size=10, pad=2, color="tab:red")
    path.parent.mkdir(parents=True, exist_ok=True)
    figure.savefig(path, dpi=120)
    print(f"Saved the curve and some predictions to {path}")
