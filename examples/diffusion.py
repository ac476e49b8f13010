"""Generate MNIST digits with a small U-Net that undoes noise.

At the angle t from 0 to pi / 2, an image is cos(t) x + sin(t) noise. The network predicts the
clean x from that and its label. Sampling adds less and less fresh noise to each prediction.
The default run takes about a minute, and most samples are legible; raise --steps for a longer one.
"""

from typing import Any

import numpy as np
from generative_common import load_digits, parse_options, save_samples

import deeplayer as dl

BATCH_SIZE, FREQUENCY_COUNT, CLASS_COUNT = 32, 8, 10


class Block(dl.Derived):
    """Two convolutions, with the angle and the label added to each channel between them."""

    def __init__(self, inputs: int, outputs: int, stride: int = 1) -> None:
        self.first = dl.Conv2d(inputs, outputs, 3, stride, padding=1)
        self.shift = dl.Dense(2 * FREQUENCY_COUNT + CLASS_COUNT, outputs)
        self.second = (
            dl.GroupNorm(4, outputs) >> dl.SiLU() >> dl.Conv2d(outputs, outputs, 3, padding="same")
        )

    def forward(self, x: Any) -> Any:
        images, embedding = x
        hidden = self.first(images) + self.shift(embedding)[:, :, None, None]
        return hidden + self.second(hidden)


class UNet(dl.Derived):
    def __init__(self) -> None:
        self.down = [Block(1, 16), Block(16, 32, stride=2)]
        self.middle = [Block(32, 64, stride=2), Block(64, 64)]
        self.enlarge = [dl.Conv2d(2 * n, n, 1) >> dl.Upsample(2) for n in (32, 16)]
        self.up = [Block(32, 32), Block(16, 16)]
        self.head = dl.SiLU() >> dl.Conv2d(16, 1, 1, initializer=dl.Constant(0))

    def forward(self, x: Any) -> Any:
        images, angles, labels = x
        phases = angles[:, None] * np.arange(1, FREQUENCY_COUNT + 1, dtype=np.float32)
        one_hot = labels[:, None] == np.arange(CLASS_COUNT)
        embedding, skips = np.concatenate([np.sin(phases), np.cos(phases), one_hot], 1), []
        for block in self.down:
            skips.append(images := block((images, embedding)))
        for block in self.middle:
            images = block((images, embedding))
        for enlarge, block in zip(self.enlarge, self.up, strict=True):
            images = block((enlarge(images) + skips.pop(), embedding))
        return self.head(images)


class DenoisingError(dl.Derived):
    """From clean images and their labels to the network's error on noisy ones."""

    def __init__(self, network: dl.Layer) -> None:
        self.network = network

    def forward(self, x: Any) -> Any:
        (images, labels), random = x, dl.generator()
        angles = np.sqrt(random.random(len(images), np.float32)) * (np.pi / 2)  # mostly high noise
        noise = random.standard_normal(images.shape, np.float32)
        cos, sin = (f(angles)[:, None, None, None] for f in (np.cos, np.sin))
        return self.network((cos * images + sin * noise, angles, labels)) - images


@dl.objective
def mean_square(error: Any, _: None) -> Any:
    return (error**2).mean()


def draw_samples(network: dl.Layer, labels: dl.Array, step_count: int = 10) -> dl.Array:
    clean: dl.Array = np.zeros((len(labels), 1, 28, 28), np.float32)
    for angle in np.linspace(np.pi / 2, 0, step_count, endpoint=False, dtype=np.float32):
        noise = dl.generator().standard_normal(clean.shape, np.float32)
        noisy = np.cos(angle) * clean + np.sin(angle) * noise
        clean = network((noisy, np.full(len(labels), angle), labels)).clip(-1, 1)
    return clean


def main() -> None:
    options = parse_options(__doc__, "diffusion", steps=1200)
    (images, labels), network = load_digits(options), UNet()
    model, ema = DenoisingError(network), dl.EMA(network, decay=0.98)
    # Biases and the norms' gains do not decay.
    groups = {("*.bias", "*.second.0"): {"weight_decay": 0.0}}
    schedule = dl.WarmUp(50, then=dl.CosineSchedule(options.steps))
    dl.fit(
        model,
        (2 * images - 1, labels),
        loss=mean_square,
        optimizer=dl.AdamW(model, 4e-3, schedule=schedule, groups=groups),
        steps=options.steps,
        batch_size=BATCH_SIZE,
        callbacks=[ema],
    )
    save_samples(options.picture, (draw_samples(ema.average, np.arange(48) % CLASS_COUNT) + 1) / 2)


if __name__ == "__main__":
    main()
