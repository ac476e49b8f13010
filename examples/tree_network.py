"""A recursive network learns to evaluate logical formulas, whose trees all differ in shape.

Only its forward pass is written. It still goes into a pipeline and into `fit`.
"""

import argparse
import random

import deeplayer as dl
import deeplayer.graph as mn

type Tree = "int | tuple[int, Tree, Tree]"
SYMBOLS = FALSE, TRUE, AND, OR = range(4)


class TreeNetwork(mn.GraphLayer[dl.Items[Tree], dl.Matrix]):
    """A vector for each tree: a leaf's own, or one composed from an operator's and its parts'."""

    def __init__(self, size: int) -> None:
        self.symbols = mn.Parameter((len(SYMBOLS), size), dl.Normal())
        self.compose = dl.Dense(3 * size, size) >> dl.Tanh()

    def encode(self, tree: Tree) -> mn.Tensor:
        if isinstance(tree, int):
            return mn.lookup(self.symbols, tree)
        vector: mn.Tensor = self.compose(mn.concatenate([self.encode(part) for part in tree]))
        return vector

    def forward(self, trees: dl.Items[Tree], /) -> mn.Tensor:
        return mn.stack([self.encode(tree) for tree in trees])


def formula(draw: random.Random, depth: int) -> Tree:
    if not depth or draw.random() < 0.2:
        return draw.choice([FALSE, TRUE])
    return draw.choice([AND, OR]), formula(draw, depth - 1), formula(draw, depth - 1)


def value(tree: Tree) -> int:
    if isinstance(tree, int):
        return tree
    return (min if tree[0] == AND else max)(value(tree[1]), value(tree[2]))


def formulas(draw: random.Random, count: int, depth: int) -> tuple[dl.Items[Tree], list[int]]:
    trees = dl.Items(formula(draw, depth) for _ in range(count))
    return trees, [value(tree) for tree in trees]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--epochs", type=int, default=5)
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()

    dl.seed(options.seed)
    draw, model = random.Random(options.seed), TreeNetwork(16) >> dl.Dense(16, 2)
    dl.fit(
        model,
        *formulas(draw, 400, depth=3),
        loss=dl.CrossEntropy,
        optimizer=dl.Adam(model, lr=0.02),
        epochs=options.epochs,
        batch_size=16,
    )
    test = dl.evaluate(model, *formulas(draw, 200, depth=5), loss=dl.CrossEntropy)
    print(f"Accuracy on deeper formulas than it has seen: {test.accuracy:.1%}")


if __name__ == "__main__":
    main()
