"""`python -m benchmarks.sequences`: LSTM, GRU and self-attention beside PyTorch's fused ones."""

import statistics
import time
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch.nn import functional

import deeplayer as dl

# Batch, steps and features, then the layer's other arguments.
RECURRENT = [
    (8, 10, 16, 16),
    (37, 23, 53, 101),
    (1, 100, 64, 256),
    (32, 32, 64, 128),
    (64, 50, 128, 256),
    (32, 20, 512, 512),
]
ATTENTION = [(8, 10, 16, 2), (37, 23, 90, 3), (1, 128, 256, 8), (32, 64, 128, 4), (8, 512, 256, 4)]
CASES = {"LSTM": RECURRENT, "GRU": RECURRENT, "SelfAttention": ATTENTION}


def microseconds(call: Callable[[], Any], seconds: float = 0.06) -> float:
    call()
    times: list[float] = []
    while len(times) < 3 or sum(times) < seconds:
        start = time.perf_counter()
        call()
        times.append(time.perf_counter() - start)
    time.sleep(0.02)  # Until this side's threads have stopped spinning.
    return 1e6 * statistics.median(times)


def in_turns(ours: Callable[[], Any], *theirs: Callable[[], Any]) -> tuple[float, float]:
    """Our time and the quickest peer's. Each keeps its best of three turns, for a disturbed turn
    of the peer's would flatter us."""
    turns = [[microseconds(call) for call in (ours, *theirs)] for _ in range(3)]
    first, *others = np.min(turns, axis=0).tolist()
    return first, min(others)


def peers(layer: Any, x: Any) -> tuple[Any, list[Callable[[], Any]]]:
    """PyTorch's module with the layer's weights, and its ways to run: the first is to train."""
    if isinstance(layer, dl.SelfAttention):
        module = torch.nn.MultiheadAttention(layer.size, layer.heads, batch_first=True)

        def direct() -> Any:
            projections = functional.linear(x, module.in_proj_weight, module.in_proj_bias)
            parts = projections.unflatten(2, (3, layer.heads, -1)).permute(2, 0, 3, 1, 4)
            mixed = functional.scaled_dot_product_attention(*parts)
            return module.out_proj(mixed.transpose(1, 2).flatten(2))

        ways = [direct, lambda: module(x, x, x, need_weights=False)[0]]
    else:
        kind = getattr(torch.nn, type(layer).__name__)
        module = kind(layer.inputs, layer.hidden, batch_first=True)
        ways = [lambda: module(x)[0]]
    for tensor, array in zip(module.parameters(), dl.parameters(layer).values(), strict=True):
        tensor.data.copy_(torch.tensor(array))
    return module, ways


def row(kind: str, sizes: tuple[int, ...]) -> str:
    rng, layer = np.random.default_rng(0), getattr(dl, kind)(*sizes[2:])
    x = rng.standard_normal(sizes[:3], np.float32)
    gradient = rng.standard_normal(layer(x).shape, np.float32)
    tensor, tensor_gradient = torch.tensor(x, requires_grad=True), torch.tensor(gradient)
    module, ways = peers(layer, tensor)
    np.testing.assert_allclose(layer(x), ways[0]().detach(), atol=1e-4)
    wanted = [tensor, *module.parameters()]
    training = in_turns(
        lambda: layer.adjustment(x, layer.aux_data(x), gradient),
        lambda: torch.autograd.grad(ways[0](), wanted, tensor_gradient),
    )
    module.eval()
    with torch.inference_mode():
        inference = in_turns(lambda: layer(x), *ways)
    cells = [f"{ours:,.0f} | {theirs / ours:.2f}×" for ours, theirs in (inference, training)]
    return f"| `{layer}` | {sizes[0]} × {sizes[1]} | {' | '.join(cells)} |"


if __name__ == "__main__":
    print("| Layer | Batch × steps | Inference, µs | Speed-up | Both passes, µs | Speed-up |")
    print("| --- | --- | ---: | ---: | ---: | ---: |")
    for kind, cases in CASES.items():
        for sizes in cases:
            print(row(kind, sizes), flush=True)
