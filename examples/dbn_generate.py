"""Let a deep belief network dream up digits, and let its lowest RBM complete half-hidden ones."""

import numpy as np
from matplotlib.figure import Figure
from rbm_common import binarised, make_parser, save, show, start

import deeplayer as dl

BATCH = 100


def main() -> None:
    parser = make_parser(__doc__, "dbn_generate", epochs=15)
    parser.add_argument("--steps", type=int, default=5000, help="of Gibbs sampling")
    options, data = start(parser)
    x = binarised(data.train_images)
    dbn = dl.DBN([784, 500, 500])
    # Persistent chains and a falling rate make a better generator than CD-1 does.
    schedule = dl.CosineSchedule(options.epochs * len(x) // BATCH)
    dl.pretrain(
        dbn,
        x,
        epochs=options.epochs,
        batch_size=BATCH,
        persistent=True,
        centring=True,
        optimizer=lambda rbm: dl.SGD(rbm, 0.1, schedule=schedule),
    )

    figure = Figure(figsize=(12, 6.4), layout="constrained")
    left, right = figure.subplots(1, 2)
    show(left, dbn.generate(100, options.steps), 10, "Generated from noise")

    rbm, whole = dbn[0], binarised(data.test_images[:10])
    known = np.arange(784) < 392
    completions = [rbm.gibbs(whole & known, options.steps, clamped=known) for _ in range(8)]
    sheet = [whole, np.where(known, whole, 0.5), *map(rbm.reconstruct, completions)]
    show(right, np.concatenate(sheet), 10, "Test digits, their upper halves, and eight completions")
    save(figure, options.picture)


if __name__ == "__main__":
    main()
