"""Reconstructions over the epochs of full-batch CD-1, with fixed steps and with adaptive ones,
after the figure in Lopes, Ribeiro and Gonçalves (2012)."""

import copy
import math
from collections.abc import Callable
from functools import partial

import numpy as np
from matplotlib.figure import Figure
from rbm_common import make_parser, rows, save, show, start

import deeplayer as dl

SAMPLES, HIDDEN = 1000, 100
MOMENTS = (0.01, 0.1, 0.25, 0.5, 0.75, 1)  # shares of the run
# The same momentum for all, so that only the step differs.
OPTIMIZERS: dict[str, Callable[[dl.RBM], dl.Optimizer]] = {
    "fixed step 0.1": partial(dl.Momentum, lr=0.1, momentum=0.5),
    "fixed step 0.4": partial(dl.Momentum, lr=0.4, momentum=0.5),
    "fixed step 0.7": partial(dl.Momentum, lr=0.7, momentum=0.5),
    "adaptive steps": partial(dl.AdaptiveStep, lr=0.1, momentum=0.5),
}


def main() -> None:
    options, data = start(make_parser(__doc__, "rbm_adaptive_steps", epochs=1000))
    x = rows(data.train_images[:SAMPLES]) > 0.5
    shown = x[[np.argmax(data.train_labels == digit) for digit in range(10)]]
    stops = [math.ceil(share * options.epochs) for share in MOMENTS]
    first = dl.RBM(784, HIDDEN)

    figure = Figure(figsize=(14, 6.5), layout="constrained")
    panels = figure.subplot_mosaic([list(OPTIMIZERS), ["errors"] * len(OPTIMIZERS)])
    for name, make in OPTIMIZERS.items():
        rbm = copy.deepcopy(first)
        optimizer, sheet = make(rbm), [shown]
        errors: list[float] = []
        for stop in stops:
            epochs = stop - len(errors)
            errors += dl.pretrain(
                rbm, x, epochs=epochs, batch_size=None, optimizer=optimizer, progress=False
            ).loss
            sheet.append(rbm.reconstruct(shown))
        print(f"{name}: error", *(f"{errors[stop - 1]:.4f}" for stop in stops))
        show(panels[name], np.concatenate(sheet), 10, name)
        panels["errors"].loglog(range(1, len(errors) + 1), errors, label=name)
    labels = ["training images", *(f"{stop} epochs" for stop in stops)]
    panels[next(iter(OPTIMIZERS))].set_yticks(15 + 30 * np.arange(len(labels)), labels)
    panels["errors"].set(xlabel="epoch", ylabel="mean squared reconstruction error")
    panels["errors"].legend()
    save(figure, options.picture)


if __name__ == "__main__":
    main()
