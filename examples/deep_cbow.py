"""Train a deep continuous bag of words on `label ||| words` files, then classify a sentence.

With no files it trains on a small set that it makes up. With --load it only classifies.
"""

import argparse
import math
import random
from collections.abc import Sequence
from pathlib import Path

import numpy as np

import deeplayer as dl
from deeplayer.datasets import LabelledText, read_labelled_text

BATCH = 32


def dense(inputs: int, outputs: int) -> dl.Dense:
    return dl.Dense(inputs, outputs, initializer=dl.LeCun(gain=3**-0.5))


class DeepCBOW(dl.Learner[dl.Ragged, dl.Matrix]):
    def __init__(self, words: int, classes: int, size: int = 512, hidden: int = 64) -> None:
        self.body = (
            dl.WordDropout(0.5) >> dl.Embedding(words, size, initializer=dl.Normal(std=0.002))
            >> dl.Dropout(0.5) >> dl.SequencePool("max") >> dl.Dropout(0.3)
            >> dense(size, hidden) >> dl.Tanh() >> dl.Dropout(0.2)
            >> dense(hidden, hidden) >> dl.Tanh() >> dense(hidden, classes)
        )  # fmt: skip


class Classifier:
    """A model with the words and labels that its numbers stand for."""

    def __init__(self, vocabulary: dl.Vocabulary, labels: list[str]) -> None:
        self.vocabulary, self.labels = vocabulary, labels
        self.model = DeepCBOW(len(vocabulary), len(labels))

    def examples(self, text: LabelledText) -> tuple[dl.Ragged, list[int]]:
        numbers = {label: number for number, label in enumerate(self.labels)}
        if unseen := set(text.labels) - numbers.keys():
            raise ValueError(f"the label {min(unseen)!r} does not occur in the training set")
        return self.vocabulary.encode(lowered(text.sentences)), [numbers[y] for y in text.labels]

    def classify(self, sentences: Sequence[Sequence[str]]) -> list[str]:
        logits = dl.predict(self.model, self.vocabulary.encode(lowered(sentences)))
        return [self.labels[number] for number in logits.argmax(axis=1)]

    def save(self, path: Path) -> None:
        dl.save(path, self.model, metadata={"words": self.vocabulary.words, "labels": self.labels})

    @staticmethod
    def load(path: Path) -> "Classifier":
        stored = dl.read_metadata(path)
        if not isinstance(stored, dict) or "words" not in stored:
            raise ValueError(f"{path} holds no vocabulary, so this program did not write it")
        classifier = Classifier(dl.Vocabulary(stored["words"]), stored["labels"])
        dl.load(path, classifier.model)
        return classifier


def lowered(sentences: Sequence[Sequence[str]]) -> list[list[str]]:
    return [[word.lower() for word in sentence] for sentence in sentences]


def train(text: LabelledText, dev: LabelledText | None, epochs: int) -> Classifier:
    """Train, and keep the epoch that does best on `dev`."""
    vocabulary = dl.Vocabulary.from_sentences(lowered(text.sentences))
    classifier = Classifier(vocabulary, sorted(set(text.labels)))
    steps = epochs * math.ceil(len(text.labels) / BATCH)
    best = dl.EarlyStopping(patience=epochs, monitor="validation_accuracy")
    dl.fit(
        classifier.model,
        *classifier.examples(text),
        loss=dl.CrossEntropy,
        optimizer=dl.Adagrad(classifier.model, lr=0.01, schedule=dl.CosineSchedule(steps)),
        epochs=epochs,
        batch_size=BATCH,
        validation=classifier.examples(dev) if dev else None,
        callbacks=[best] if dev else [],
    )
    if dev:
        print(f"Kept epoch {best.best_epoch}")
    return classifier


def report(classifier: Classifier, name: str, text: LabelledText, folder: Path) -> None:
    guesses, path = classifier.classify(text.sentences), folder / f"{name}-predictions.txt"
    pairs = zip(guesses, text.sentences, strict=True)
    path.write_text("".join(f"{y} ||| {' '.join(words)}\n" for y, words in pairs), "utf-8")
    accuracy = np.mean(np.array(guesses) == text.labels)
    print(f"{name.capitalize()} accuracy: {accuracy:.2%} of {len(guesses):,}; wrote {path}")


def made_up(count: int, seed: int) -> LabelledText:
    """Reviews of filler words, and two that give the verdict away."""
    verdicts = {
        "positive": ["fine", "moving", "funny", "great", "clever"],
        "negative": ["dull", "clumsy", "tedious", "bad", "silly"],
    }
    filler = ["a", "the", "film", "story", "cast", "is", "and", "very", "rather", "ending"]
    draw = random.Random(seed)
    labels = draw.choices(list(verdicts), k=count)
    bags = [draw.choices(filler, k=draw.randrange(9)) + draw.sample(verdicts[y], 2) for y in labels]
    return LabelledText([draw.sample(bag, len(bag)) for bag in bags], labels)


def read(path: Path | None) -> LabelledText | None:
    text = read_labelled_text(path) if path else None
    if text and not text.labels:
        raise ValueError(f"{path} has no examples")
    return text


def run(options: argparse.Namespace) -> None:
    text, dev, test = map(read, (options.train, options.dev, options.test))
    sentence = " ".join(options.sentence)
    if not (text or options.load):
        if dev or test:
            raise ValueError("--dev and --test need --train or --load")
        text, dev, test = made_up(600, 0), made_up(100, 1), made_up(100, 2)
        sentence = sentence or "A funny and moving film"
    if text or dev or test:
        options.output.mkdir(parents=True, exist_ok=True)
    if text:
        dl.seed(options.seed)
        classifier = train(text, dev, options.epochs)
        classifier.save(options.output / "model.safetensors")
    else:
        classifier = Classifier.load(options.load)
    for name, held_out in (("dev", dev), ("test", test)):
        if held_out:
            report(classifier, name, held_out, options.output)
    if sentence:
        print(f"{classifier.classify([sentence.split()])[0]} ||| {sentence}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sentence", nargs="*", help="to classify; words are parted by spaces")
    source = parser.add_mutually_exclusive_group()
    source.add_argument("--train", type=Path, metavar="FILE")
    source.add_argument(
        "--load", type=Path, metavar="MODEL", help="a model saved by an earlier run"
    )
    parser.add_argument("--dev", type=Path, metavar="FILE", help="chooses the epoch to keep")
    parser.add_argument("--test", type=Path, metavar="FILE")
    parser.add_argument("--epochs", type=int, default=14)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--output", type=Path, metavar="FOLDER", help="build/deep_cbow by default")
    options = parser.parse_args()
    # The made-up set's model must not replace one that was trained on files.
    default = "build/deep_cbow" if options.train or options.load else "build/deep_cbow/made-up"
    options.output = options.output or Path(default)
    if options.epochs < 1:
        parser.error("--epochs must be at least 1")
    try:
        run(options)
    except (ValueError, OSError) as error:
        parser.error(str(error))


if __name__ == "__main__":
    main()
