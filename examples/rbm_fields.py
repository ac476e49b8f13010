"""Draw what the hidden units of an RBM look for in MNIST, with and without a sparsity target."""

import numpy as np
from matplotlib.figure import Figure
from rbm_common import make_parser, rows, save, show, start

import deeplayer as dl


def main() -> None:
    options, data = start(make_parser(__doc__, "rbm_fields", epochs=10))
    figure = Figure(figsize=(12, 6.4), layout="constrained")
    for axes, sparsity in zip(figure.subplots(1, 2), (None, 0.05), strict=True):
        rbm = dl.RBM(784, 100)
        dl.pretrain(
            rbm,
            rows(data.train_images),
            epochs=options.epochs,
            weight_decay=2e-4,
            sparsity=sparsity,
        )
        target = "No sparsity target" if sparsity is None else f"Sparsity target {sparsity}"
        title = f"{target}: {rbm(rows(data.test_images)).mean():.0%} of the units are on"
        print(title)
        weight = rbm.weight.value
        fields = weight / np.abs(weight).max(axis=1, keepdims=True)
        show(axes, fields, 10, title, signed=True)
    save(figure, options.picture)


if __name__ == "__main__":
    main()
