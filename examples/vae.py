"""Train a variational autoencoder (Kingma and Welling, 2014) on MNIST, and draw new digits."""

import argparse
from pathlib import Path

import numpy as np
from matplotlib.figure import Figure

import deeplayer as dl
from deeplayer.datasets import DatasetError, mnist

LATENT_SIZE, GRID_SIZE = 16, 10

type Prediction = tuple[dl.Matrix, dl.Matrix, dl.Matrix]


class VAE(dl.Derived[dl.Matrix, Prediction]):
    """From pixels to a logit for each, with the code's mean and log variance."""

    def __init__(self) -> None:
        self.encoder = dl.Dense(784, 256) >> dl.ReLU() >> dl.Dense(256, 2 * LATENT_SIZE)
        self.decoder = dl.Dense(LATENT_SIZE, 256) >> dl.ReLU() >> dl.Dense(256, 784)

    def forward(self, x: dl.Matrix) -> Prediction:
        mean, log_variance = np.split(self.encoder(x), 2, axis=1)
        noise = dl.generator().standard_normal(mean.shape)
        return self.decoder(mean + np.exp(log_variance / 2) * noise), mean, log_variance


@dl.objective
def negative_elbo(prediction: Prediction, pixels: dl.Matrix) -> dict[str, float]:
    logits, mean, log_variance = prediction
    return {
        "pixels": (np.logaddexp(0, logits) - logits * pixels).sum(1).mean(),
        "kl": (mean**2 + np.exp(log_variance) - 1 - log_variance).sum(1).mean() / 2,
    }


def save_samples(path: Path, model: VAE) -> None:
    codes = dl.generator().standard_normal((GRID_SIZE**2, LATENT_SIZE))
    digits = (model.decoder >> dl.Sigmoid())(codes).reshape(GRID_SIZE, GRID_SIZE, 28, 28)
    figure = Figure(figsize=(6, 6.3), layout="constrained")
    axes = figure.add_subplot(title="Digits decoded from random codes")
    axes.imshow(digits.swapaxes(1, 2).reshape(28 * GRID_SIZE, -1), cmap="gray_r")
    axes.set_axis_off()
    path.parent.mkdir(parents=True, exist_ok=True)
    figure.savefig(path, dpi=100)
    print(f"Saved the samples to {path}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", metavar="FOLDER", help="the four IDX files; else downloaded once")
    parser.add_argument("--epochs", type=int, default=10)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--picture", type=Path, default=Path("build/vae.png"))
    options = parser.parse_args()
    try:
        data = mnist(options.data)
    except DatasetError as error:
        parser.error(str(error))
    x, test_x = (images.reshape(-1, 784) for images in (data.train_images, data.test_images))

    dl.seed(options.seed)
    model = VAE()
    optimizer = dl.Adam(model, lr=2e-3)
    dl.fit(
        model, x, x, loss=negative_elbo, optimizer=optimizer, epochs=options.epochs, batch_size=128
    )
    print(f"Negative ELBO of a test image: {negative_elbo(test_x)(model(test_x)):.1f} nats")
    save_samples(options.picture, model)


if __name__ == "__main__":
    main()
