"""Generate MNIST digits with a Wasserstein GAN and a gradient penalty (Gulrajani et al., 2017)."""

from collections.abc import Callable
from typing import Any

import numpy as np
from generative_common import load_digits, parse_options, save_samples

import deeplayer as dl

NOISE_SIZE, BATCH_SIZE = 32, 64


def build_generator() -> dl.Layer:
    return (
        dl.Dense(NOISE_SIZE, 256) >> dl.ReLU() >> dl.Dense(256, 256) >> dl.ReLU()
        >> dl.Dense(256, 784) >> dl.Sigmoid()
    )  # fmt: skip


def build_critic() -> dl.Layer:
    return (
        dl.Dense(784, 256) >> dl.LeakyReLU(0.2) >> dl.Dense(256, 256) >> dl.LeakyReLU(0.2)
        >> dl.Dense(256, 1)
    )  # fmt: skip


class CriticTerms(dl.Derived):
    """From real and fake images to the critic's score gap, and its slope between the two."""

    def __init__(self, critic: dl.Layer) -> None:
        self.critic = critic

    def forward(self, images: Any) -> Any:
        real, fake = images
        between = real + dl.generator().random((len(real), 1), np.float32) * (fake - real)
        slope = dl.grad(lambda x: self.critic(x).sum())(between)
        return self.critic(fake) - self.critic(real), np.linalg.norm(slope, axis=1)


@dl.objective
def critic_loss(prediction: Any, _: None) -> Any:
    gap, slope = prediction
    return gap.mean() + 10 * ((slope - 1) ** 2).mean()


@dl.objective
def generator_loss(score: Any, _: None) -> Any:
    return -score.mean()


def draw_noise(count: int) -> dl.Array:
    return dl.generator().standard_normal((count, NOISE_SIZE), np.float32)


def make_step(generator: dl.Layer, critic: dl.Layer) -> Callable[[dl.Array], float]:
    """A function that updates both networks on one batch, and returns the critic's loss."""
    critic_optimizer = dl.Adam(critic, 1e-3, betas=(0.5, 0.9))
    generator_optimizer = dl.Adam(generator, 5e-4, betas=(0.5, 0.9))
    train_critic = dl.TrainingStep(CriticTerms(critic), critic_loss, critic_optimizer)
    # The optimizer holds only the generator, so the critic passes gradients on and does not move.
    train_generator = dl.TrainingStep(generator >> critic, generator_loss, generator_optimizer)

    def step(real: dl.Array) -> float:
        loss = train_critic((real, generator(draw_noise(len(real)))))
        train_generator(draw_noise(len(real)))
        return loss

    return step


def main() -> None:
    options = parse_options(__doc__, "gan", steps=6000)
    images = load_digits(options)[0].reshape(-1, 784)
    generator = build_generator()
    step, ema = make_step(generator, build_critic()), dl.EMA(generator, decay=0.99)
    for index in range(1, options.steps + 1):
        loss = step(images[dl.generator().integers(len(images), size=BATCH_SIZE)])
        ema.update()
        if index % 1000 == 0:
            print(f"step {index}: the critic's loss is {loss:.3f}")
    save_samples(options.picture, ema(draw_noise(48)))


if __name__ == "__main__":
    main()
