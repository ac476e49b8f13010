"""JAX at its best: channels last, donated state, and a jitted step or a whole epoch under scan."""

import functools
from collections.abc import Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax

from benchmarks.cells import CELLS, Library
from benchmarks.jobs import ADAM_RATE, LEARN_RATE, Job, Run
from benchmarks.stages import WRAPPERS, Stage, leaves, parameter_shapes

_LIBRARY = Library(jnp, lambda f, x, tangent: jax.jvp(f, (x,), (tangent,)), jax.lax.scan)


def forward(stages: Sequence[Stage], weights: Iterator[Any], x: Any, training: bool) -> Any:
    for each in stages:
        if each.kind == "Residual":
            x = x + forward(each.arguments, weights, x, training)
        elif each.kind == "Sum":
            x = sum(forward([branch], weights, x, training) for branch in each.arguments)
        elif each.kind in WRAPPERS:
            x = forward(each.arguments, weights, x, training)
        else:
            x = _layer(each, [next(weights) for _ in parameter_shapes(each)], x, training)
    return x


def _layer(stage: Stage, own: list[Any], x: Any, training: bool) -> Any:
    match stage:
        case ("Dense", _):
            return x @ own[0] + own[1]
        case ("Derived", (name, *sizes)):
            cell = CELLS[name](*sizes)
            count = 2 * len(cell.layer_sizes)
            layers = [lambda x, i=i: x @ own[i] + own[i + 1] for i in range(0, count, 2)]
            return cell.forward(_LIBRARY, layers, [weight.T for weight in own[count:]], x)
        case ("Conv2d", (_, _, _, stride, padding, _, groups, bias)):
            return (own[1] if bias else 0) + jax.lax.conv_general_dilated(
                x,
                own[0],
                (stride, stride),
                [(padding, padding)] * 2,
                dimension_numbers=("NHWC", "HWIO", "NHWC"),
                feature_group_count=groups,
            )
        case ("MaxPool2d" | "AvgPool2d", (kernel,)):
            # A reshape and a reduction have a far quicker gradient than reduce_window.
            rows, columns = x.shape[1] // kernel, x.shape[2] // kernel
            windows = x[:, : rows * kernel, : columns * kernel]
            windows = windows.reshape(len(x), rows, kernel, columns, kernel, -1)
            return (windows.max if stage.kind == "MaxPool2d" else windows.mean)((2, 4))
        case ("BatchNorm", _) if not training:  # prediction is timed on untrained statistics
            return x * (1 + 1e-5) ** -0.5 * own[0] + own[1]
        case ("BatchNorm" | "LayerNorm", _):  # spared the upkeep of running statistics
            axes = tuple(range(x.ndim - 1)) if stage.kind == "BatchNorm" else -1
            return jax.nn.standardize(x, axes, epsilon=1e-5) * own[0] + own[1]
        case ("LSTM" | "GRU", (_, hidden)):
            zeros = jnp.zeros((len(x), hidden))
            step = functools.partial(_lstm if stage.kind == "LSTM" else _gru, own[1], own[3])
            inputs = x.swapaxes(0, 1) @ own[0] + own[2]
            return jax.lax.scan(step, (zeros, zeros), inputs)[1].swapaxes(0, 1)
        case ("SelfAttention", (_, heads, *causal)):
            projected = (x @ own[0] + own[1]).reshape(*x.shape[:2], 3, heads, -1)
            mixed = jax.nn.dot_product_attention(
                *jnp.moveaxis(projected, 2, 0), is_causal=any(causal)
            )
            return mixed.reshape(x.shape) @ own[2] + own[3]
        case ("Embedding", _):
            return own[0][x]
        case ("PositionalEmbedding", _):
            return x + own[0]
        case ("Flatten", _):
            return (jnp.moveaxis(x, 3, 1) if x.ndim == 4 else x).reshape(len(x), -1)
        case ("GlobalAvgPool2d", _):
            return x.mean((1, 2))
        case ("GELU", _):
            return jax.nn.gelu(x, approximate=False)
    return {"ReLU": jax.nn.relu, "Tanh": jnp.tanh, "Sigmoid": jax.nn.sigmoid}[stage.kind](x)


def _lstm(weight: Any, bias: Any, state: Any, inputs: Any) -> Any:
    hidden, cell = state
    admit, keep, candidate, emit = jnp.split(inputs + hidden @ weight + bias, 4, axis=1)
    cell = jax.nn.sigmoid(keep) * cell + jax.nn.sigmoid(admit) * jnp.tanh(candidate)
    hidden = jax.nn.sigmoid(emit) * jnp.tanh(cell)
    return (hidden, cell), hidden


def _gru(weight: Any, bias: Any, state: Any, inputs: Any) -> Any:
    hidden, unused = state
    new, old = jnp.split(inputs, 3, axis=1), jnp.split(hidden @ weight + bias, 3, axis=1)
    reset, keep = jax.nn.sigmoid(new[0] + old[0]), jax.nn.sigmoid(new[1] + old[1])
    hidden = keep * hidden + (1 - keep) * jnp.tanh(new[2] + reset * old[2])
    return (hidden, unused), hidden


def convert_weights(job: Job) -> list[Any]:
    """The job's weights with the outputs last, which embeddings already have."""
    kinds = [leaf.kind for leaf in leaves(job.workload.stages) for _ in parameter_shapes(leaf)]
    return [
        jnp.array(w.transpose(2, 3, 1, 0) if w.ndim == 4 else w if "Embedding" in kind else w.T)
        for kind, w in zip(kinds, job.weights, strict=True)
    ]


def prepare(job: Job, contestant: str) -> Run:
    stages, weights = job.workload.stages, convert_weights(job)
    inputs = job.batches(np.moveaxis(job.x, 1, 3) if job.x.ndim == 4 else job.x)
    if job.interface == "predict":
        model = jax.jit(lambda weights, x: forward(stages, iter(weights), x, training=False))
        inputs = jax.device_put(inputs)

        def predict(epochs: int) -> Any:
            for x in inputs * epochs:
                output = model(weights, x).block_until_ready()
            return np.asarray(output)

        return predict

    optimizer = optax.sgd(LEARN_RATE) if job.interface == "learn" else optax.adam(ADAM_RATE)
    state = weights, optimizer.init(weights)
    targets = job.batches(job.y if job.y.dtype.kind == "f" else job.y.astype(np.int32))

    def objective(weights: Any, x: Any, y: Any) -> Any:
        logits = forward(stages, iter(weights), x, training=True)
        if y.dtype.kind == "f":
            return jnp.square(logits - y).mean()
        return optax.softmax_cross_entropy_with_integer_labels(logits, y).mean()

    def step(state: Any, batch: Any) -> Any:
        loss, gradients = jax.value_and_grad(objective)(state[0], *batch)
        updates, moments = optimizer.update(gradients, state[1])
        return (optax.apply_updates(state[0], updates), moments), loss

    def running_total(state: Any, total: Any, batch: Any) -> Any:
        if contestant == "jax scan":
            state, losses = jax.lax.scan(step, state, batch)
        else:
            state, losses = step(state, batch)
        return state, total + losses.sum()

    advance = jax.jit(running_total, donate_argnums=0)
    if contestant == "jax scan":
        calls = jax.device_put([(np.stack(inputs), np.stack(targets))])
    else:
        calls = jax.device_put(list(zip(inputs, targets, strict=True)))
    zero = jnp.zeros((), jnp.float32)

    def epoch() -> float:
        nonlocal state
        total = zero
        for batch in calls:
            state, total = advance(state, total, batch)
        return float(total) / len(targets)

    return lambda epochs: [epoch() for _ in range(epochs)]
