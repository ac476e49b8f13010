"""Train a small GPT on the characters of a text, and sample from it. Nothing is downloaded."""

import argparse
import pydoc_data.topics
from pathlib import Path
from typing import Any

import numpy as np

import deeplayer as dl

STEPS, WIDTH, HEADS, BLOCKS, BATCH = 64, 128, 4, 4, 12


def build_block() -> Any:
    attend = dl.LayerNorm(WIDTH) >> dl.SelfAttention(WIDTH, HEADS, causal=True)
    expand = dl.Dense(WIDTH, 4 * WIDTH) >> dl.GELU() >> dl.Dense(4 * WIDTH, WIDTH)
    return dl.Residual(attend) >> dl.Residual(dl.PerToken(dl.LayerNorm(WIDTH) >> expand))


def build_model(symbol_count: int) -> Any:
    embed = dl.Embedding(symbol_count, WIDTH) >> dl.PositionalEmbedding(STEPS, WIDTH)
    head = dl.PerToken(dl.LayerNorm(WIDTH) >> dl.Dense(WIDTH, symbol_count))
    return dl.Chain(embed, *(build_block() for _ in range(BLOCKS)), head)


def cut_windows(ids: dl.Array, stride: int) -> tuple[dl.Array, dl.Array]:
    """Runs of STEPS characters, and the character after each one."""
    windows = np.lib.stride_tricks.sliding_window_view(ids, STEPS + 1)[::stride]
    return windows[:, :-1], windows[:, 1:]


def compute_loss(targets: dl.Array) -> Any:
    return dl.CrossEntropy(targets, axis=-1)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--text", type=Path, help="by default, Python's own language reference")
    parser.add_argument("--steps", type=int, default=2000)
    parser.add_argument("--length", type=int, default=400, help="of the sample")
    options = parser.parse_args()

    text = (
        options.text.read_text("utf-8")
        if options.text
        else "".join(pydoc_data.topics.topics.values())
    )
    if len(text) < 20 * STEPS:
        parser.error(f"the text has {len(text)} characters, and needs {20 * STEPS}")
    symbols, ids = np.unique(list(text), return_inverse=True)
    split = len(ids) - min(len(ids) // 10, 100 * STEPS)

    dl.seed(0)
    model = build_model(len(symbols))
    history = dl.fit(
        model,
        *cut_windows(ids[:split], stride=STEPS // 4),
        loss=compute_loss,
        optimizer=dl.Adam(model, lr=2e-3),
        steps=options.steps,
        batch_size=BATCH,
        validation=cut_windows(ids[split:], stride=STEPS),
    )
    print(f"Validation loss: {history.validation_loss[-1]:.3f} nats a character")

    # The model has STEPS positions, so each round continues the last half of them.
    sample, half = ids[split : split + STEPS // 2].tolist(), STEPS // 2
    while len(sample) < options.length:
        sample[-half:] = dl.generate(
            model, sample[-half:], half, temperature=0.8, top_k=20
        ).tolist()
    print("".join(symbols[sample]))


if __name__ == "__main__":
    main()
