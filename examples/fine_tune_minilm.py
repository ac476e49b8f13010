"""Fine-tune the pretrained all-MiniLM-L6-v2 on `label ||| words` files, such as SST-5's.

Choose settings by the accuracy on --dev, which also picks the epoch. Pass --test once, at the end.
"""

import argparse
import math
from pathlib import Path

import numpy as np
from huggingface_hub import hf_hub_download
from tokenizers import Tokenizer

import deeplayer as dl
from deeplayer.datasets import read_labelled_text
from deeplayer.interop.huggingface import load

MODEL, WIDTH, BATCH = "sentence-transformers/all-MiniLM-L6-v2", 384, 32


def read_examples(path: Path, classes: list[str]) -> tuple[dl.Ragged, dl.Array]:
    tokenizer = Tokenizer.from_file(hf_hub_download(MODEL, "tokenizer.json"))
    tokenizer.no_padding()
    sentences, labels = read_labelled_text(path)
    ids = [tokenizer.encode(" ".join(words)).ids for words in sentences]
    return dl.Ragged.from_lists(ids), np.array(list(map(classes.index, labels)))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--train", type=Path, required=True)
    parser.add_argument("--dev", type=Path, required=True)
    parser.add_argument("--test", type=Path)
    parser.add_argument("--epochs", type=int, default=2)
    parser.add_argument("--lr", type=float, default=1e-4)
    parser.add_argument("--output", type=Path, default=Path("build/minilm.safetensors"))
    options = parser.parse_args()

    classes = sorted(set(read_labelled_text(options.train).labels))
    x, y = read_examples(options.train, classes)
    dl.seed(0)
    model = load(MODEL) >> dl.SequencePool("mean") >> dl.Dense(WIDTH, len(classes))
    step_count = options.epochs * math.ceil(len(y) / BATCH)
    schedule = dl.WarmUp(step_count // 10 + 1, then=dl.CosineSchedule(step_count * 9 // 10 + 1))
    history = dl.fit(
        model,
        x,
        y,
        loss=dl.CrossEntropy,
        optimizer=dl.Adam(model, lr=options.lr, schedule=schedule, clip_norm=1.0),
        epochs=options.epochs,
        batch_size=BATCH,
        validation=read_examples(options.dev, classes),
        callbacks=[dl.EarlyStopping(options.epochs, monitor="validation_accuracy", mode="max")],
    )
    print(f"Dev accuracy: {max(history.validation_accuracy):.2%}")
    options.output.parent.mkdir(parents=True, exist_ok=True)
    dl.save(options.output, model, metadata={"classes": classes})
    if options.test:
        test = dl.evaluate(model, *read_examples(options.test, classes), loss=dl.CrossEntropy)
        print(f"Test accuracy: {test.accuracy:.2%}")


if __name__ == "__main__":
    main()
