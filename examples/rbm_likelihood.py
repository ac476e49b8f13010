"""Train a 784 x 500 RBM as a density model of stochastically binarised MNIST, and measure its
log-likelihood by annealed importance sampling."""

import numpy as np
from matplotlib.figure import Figure
from rbm_common import add_validation, binarised, held_out, make_parser, rows, save, show, start

import deeplayer as dl

BATCH = 100


def main() -> None:
    parser = add_validation(make_parser(__doc__, "rbm_likelihood", epochs=80))
    parser.add_argument("--temperatures", type=int, default=50_000)
    parser.add_argument(
        "--steps", type=int, default=5000, help="of Gibbs sampling, for the picture"
    )
    options, data = start(parser)
    data = held_out(data) if options.validate else data
    judged = binarised(data.test_images)

    rbm = dl.RBM(784, 500)
    # Start as the best model of independent pixels.
    share = np.clip(rows(data.train_images).mean(axis=0), 1e-4, 1 - 1e-4)
    rbm.visible_bias.value = np.log(share / (1 - share))
    steps = options.epochs * len(data.train_images) // BATCH
    optimizer = dl.SGD(rbm, lr=0.2, schedule=dl.CosineSchedule(steps))
    for epoch in range(1, options.epochs + 1):
        # Each epoch draws its own pixels. The chains and the schedule go on from call to call.
        history = dl.pretrain(
            rbm,
            binarised(data.train_images),
            epochs=1,
            batch_size=BATCH,
            optimizer=optimizer,
            persistent=True,
            centring=True,
            progress=False,
        )
        if epoch % 10 == 0:
            print(f"epoch {epoch}  reconstruction error {history.loss[0]:.4f}", flush=True)

    log_z = dl.estimate_log_partition(
        rbm, rows(data.train_images), temperatures=options.temperatures
    )
    likelihood = dl.log_likelihood(rbm, judged, log_z).mean()
    print(f"log Z: {log_z.value:.2f}, from {log_z.effective_chains:.0f} effective chains of 100")
    name = "Validation" if options.validate else "Test"
    result = f"{name} log-likelihood: {likelihood:.2f} +/- {log_z.error:.2f} nats"
    print(result)

    figure = Figure(figsize=(6, 6.4), layout="constrained")
    show(figure.add_subplot(), rbm.reconstruct(rbm.sample(100, options.steps)), 10, result)
    save(figure, options.picture)


if __name__ == "__main__":
    main()
