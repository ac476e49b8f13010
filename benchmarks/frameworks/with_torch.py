"""PyTorch at its best: functional layers, fused Adam, sparse embeddings, batches cut beforehand."""

import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch.nn import functional

from benchmarks.jobs import ADAM_RATE, LEARN_RATE, RBM_RATE, Job, Run
from benchmarks.stages import Stage, parameter_shapes

Forward = Callable[[Any], Any]


def build(stages: Sequence[Stage], weights: Iterator[Any], training: bool) -> Forward:
    layers = [_layer(each, weights, training) for each in stages]

    def forward(x: Any) -> Any:
        for layer in layers:
            x = layer(x)
        return x

    return forward


def _layer(stage: Stage, weights: Iterator[Any], training: bool) -> Forward:
    own = [next(weights) for _ in parameter_shapes(stage)]
    match stage:
        case ("Dense", _):
            return lambda x: functional.linear(x, *own)
        case ("Conv2d", (_, _, _, *window, bias)):
            return lambda x: functional.conv2d(x, own[0], own[1] if bias else None, *window)
        case ("MaxPool2d", (kernel,)):
            return lambda x: functional.max_pool2d(x, kernel)
        case ("AvgPool2d", (kernel,)):
            return lambda x: functional.avg_pool2d(x, kernel)
        case ("BatchNorm", (size,)):
            mean, variance = own[0].new_zeros(size), own[0].new_ones(size)
            return lambda x: functional.batch_norm(x, mean, variance, own[0], own[1], training)
        case ("LayerNorm", sizes):
            return lambda x: functional.layer_norm(x, sizes, *own)
        case ("Residual", stages):
            inner = build(stages, weights, training)
            return lambda x: x + inner(x)
        case ("PerToken" | "Chain", stages):
            return build(stages, weights, training)
        case ("Sum", stages):
            first, *others = (_layer(branch, weights, training) for branch in stages)
            return lambda x: sum((branch(x) for branch in others), first(x))
        case ("LSTM" | "GRU", (_, hidden)):
            return lambda x: _recurrent(stage.kind, x, hidden, own, training)
        case ("SelfAttention", (_, heads, *causal)):
            return lambda x: _attention(x, heads, any(causal), own)
        case ("Embedding", _):
            return lambda x: _embed(x, own[0])
        case ("PositionalEmbedding", _):
            return lambda x: x + own[0]
    plain: dict[str, Forward] = {
        "ReLU": torch.relu_,
        "Tanh": torch.tanh_,
        "Sigmoid": torch.sigmoid_,
        "GELU": functional.gelu,
        "Flatten": lambda x: x.flatten(1),
        "GlobalAvgPool2d": lambda x: x.mean((2, 3)),
        "SequencePool": lambda x: x,
    }
    return plain[stage.kind]


def _recurrent(kind: str, x: Any, hidden: int, weights: list[Any], training: bool) -> Any:
    """The operators behind `nn.LSTM` and `nn.GRU`: one layer, with biases, batch first."""
    zeros = x.new_zeros(1, len(x), hidden)
    operator, state = (torch.lstm, (zeros, zeros)) if kind == "LSTM" else (torch.gru, zeros)
    return operator(x, state, weights, True, 1, 0.0, training, False, True)[0]


def _embed(x: Any, table: Any) -> Any:
    if isinstance(x, tuple):  # a bag is the lookup and the mean in one
        return functional.embedding_bag(x[0], table, x[1], mode="mean", sparse=True)
    return functional.embedding(x, table)


def cross_entropy(logits: Any, labels: Any) -> Any:
    """The classes are the last axis."""
    if logits.ndim > 2:
        logits, labels = logits.flatten(0, -2), labels.flatten()
    return functional.cross_entropy(logits, labels)


def _attention(x: Any, heads: int, causal: bool, weights: list[Any]) -> Any:
    projected = functional.linear(x, *weights[:2]).unflatten(2, (3, heads, -1))
    queries, keys, values = projected.permute(2, 0, 3, 1, 4)
    mixed = functional.scaled_dot_product_attention(queries, keys, values, is_causal=causal)
    return functional.linear(mixed.transpose(1, 2).flatten(2), *weights[2:])


def prepare(job: Job, contestant: str) -> Run:
    torch.set_flush_denormal(True)
    compiled = contestant == "torch.compile"

    def tensor(array: Any) -> Any:
        value = torch.from_numpy(array)
        if value.ndim == 4 and contestant != "pytorch":
            return value.to(memory_format=torch.channels_last)
        return value

    weights = [tensor(array.copy()) for array in job.weights]
    inputs = [bags(x) if job.is_text else tensor(x) for x in job.batches(job.x)]
    if job.is_rbm:
        return _contrastive_divergence(inputs, *weights)
    if compiled:
        torch.compiler.reset()  # or a long-lived process runs into the limit on recompilations
    forward = build(job.workload.stages, iter(weights), job.interface != "predict")
    if job.interface == "predict":
        model = torch.compile(forward) if compiled else forward

        def predict(epochs: int) -> Any:
            with torch.inference_mode():
                for x in inputs * epochs:
                    output = model(x)
            return output.numpy()

        return predict

    def objective(x: Any, y: Any) -> Any:
        return cross_entropy(forward(x), y)

    loss_of = torch.compile(objective) if compiled else objective
    update = update_for(job, [weight.requires_grad_() for weight in weights])
    targets = job.batches(torch.from_numpy(job.y))

    def step(x: Any, y: Any) -> Any:
        loss = loss_of(x, y)
        loss.backward()
        update()
        for weight in weights:
            weight.grad = None
        return loss.item()

    return lambda epochs: [sum(map(step, inputs, targets)) / len(inputs) for _ in range(epochs)]


def bags(sentences: list[list[int]]) -> tuple[Any, Any]:
    starts = [0, *itertools.accumulate(map(len, sentences[:-1]))]
    return torch.tensor(list(itertools.chain(*sentences))), torch.tensor(starts)


def update_for(job: Job, weights: list[Any]) -> Callable[[], Any]:
    if job.interface == "learn":
        descent = torch.optim.SGD(weights, lr=LEARN_RATE, fused=not job.is_text)
        return lambda: descent.step()
    dense = torch.optim.Adam(weights[1:] if job.is_text else weights, lr=ADAM_RATE, fused=True)
    if not job.is_text:
        return lambda: dense.step()
    sparse, steps = torch.optim.SparseAdam(weights[:1], lr=ADAM_RATE), itertools.count(1)

    def update() -> None:
        # SparseAdam adds epsilon before the bias correction. Scaling it gives Adam's formula.
        sparse.param_groups[0]["eps"] = 1e-8 * math.sqrt(1 - 0.999 ** next(steps))
        sparse.step()
        dense.step()

    return update


def _contrastive_divergence(inputs: list[Any], *weights: Any) -> Run:
    def train(epochs: int) -> list[Any]:
        with torch.inference_mode():
            for visible in inputs * epochs:
                contrast(visible, *weights)
        return [each.numpy() for each in weights]

    return train


def contrast(visible: Any, weight: Any, visible_bias: Any, hidden_bias: Any) -> None:
    """One step of CD-1, in place."""
    rate = RBM_RATE / len(visible)
    hidden = torch.addmm(hidden_bias, visible, weight.T).sigmoid_()
    dream = _sample(torch.addmm(visible_bias, _sample(hidden), weight).sigmoid_())
    dream_hidden = torch.addmm(hidden_bias, dream, weight.T).sigmoid_()
    weight.addmm_(hidden.T, visible, alpha=rate)
    weight.addmm_(dream_hidden.T, dream, alpha=-rate)
    visible_bias.add_(dream.sub_(visible).sum(0), alpha=-rate)
    hidden_bias.add_(hidden.sub_(dream_hidden).sum(0), alpha=rate)


def _sample(probabilities: Any) -> Any:
    return torch.rand_like(probabilities).lt_(probabilities)
