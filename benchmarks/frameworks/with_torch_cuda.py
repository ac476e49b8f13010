"""PyTorch on the GPU at its best: a whole step, eager or compiled, captured in a CUDA graph.

The data is on the GPU, cut into batches beforehand, and the host reads the loss once an epoch.
"""

import gc
from collections.abc import Callable
from typing import Any

import torch

from benchmarks.frameworks import with_torch
from benchmarks.jobs import ADAM_RATE, Job, Run

Step = Callable[..., Any]


def prepare(job: Job, contestant: str, device: str = "cuda") -> Run:
    """On the CPU, for a test, nothing is captured."""
    is_exact, is_compiled = job.precision == "float32", "compile" in contestant
    torch.backends.cuda.matmul.allow_tf32 = torch.backends.cudnn.allow_tf32 = not is_exact
    torch.backends.cudnn.benchmark = True
    torch.compiler.reset()  # or a long-lived process runs into the limit on recompilations
    gc.collect()

    def upload(array: Any) -> Any:
        tensor = torch.tensor(array, device=device)
        # Tensor cores want channels last.
        is_reordered = "channels" in contestant or (is_compiled and not is_exact)
        return (
            tensor.to(memory_format=torch.channels_last)
            if is_reordered and array.ndim == 4
            else tensor
        )

    weights = [upload(array).requires_grad_() for array in job.weights]
    batches = [
        [upload(x), upload(y)] for x, y in zip(job.batches(job.x), job.batches(job.y), strict=True)
    ]
    forward = with_torch.build(job.workload.stages, iter(weights), True)
    adam = torch.optim.Adam(weights, lr=ADAM_RATE, fused=True, capturable=device == "cuda")

    def compute_loss(x: Any, y: Any) -> Any:
        with torch.autocast(device, torch.bfloat16, job.precision == "bfloat16", False):
            return with_torch.cross_entropy(forward(x), y)

    objective = torch.compile(compute_loss) if is_compiled else compute_loss

    def descend(x: Any, y: Any) -> Any:
        adam.zero_grad()
        loss = objective(x, y)
        loss.backward()
        adam.step()
        return loss.detach()

    def list_state() -> list[Any]:
        return [*weights, *(x for kept in adam.state.values() for x in kept.values())]

    step = _captured(descend, batches[0], list_state) if device == "cuda" else descend

    def train(epochs: int) -> list[float]:
        totals = torch.zeros(epochs, device=device)
        for total in totals:
            for batch in batches:
                total += step(*batch)
        return [total / len(batches) for total in totals.tolist()]

    return train


def get_device_megabytes() -> float:
    """The peak since the step was captured, which leaves out the search for cuDNN's algorithms."""
    return float(torch.cuda.max_memory_allocated() / 1e6)


def _captured(step: Step, batch: list[Any], state: Callable[[], list[Any]]) -> Step:
    """Capture needs a few steps of warming up on a side stream. They are then undone."""
    slots, before = [part.clone() for part in batch], [x.detach().cpu() for x in state()]
    side = torch.cuda.Stream()
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        for _ in range(3):
            step(*slots)
    torch.cuda.current_stream().wait_stream(side)
    torch.cuda.synchronize()
    torch._C._cuda_clearCublasWorkspaces()  # Each stream so far has one.
    torch.cuda.reset_peak_memory_stats()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        loss = step(*slots)
    with torch.no_grad():  # What the warming up has added, Adam's state, starts at zero.
        for index, tensor in enumerate(state()):
            tensor.copy_(before[index] if index < len(before) else torch.zeros_like(tensor))

    def replay(*batch: Any) -> Any:
        for slot, part in zip(slots, batch, strict=True):
            slot.copy_(part)
        graph.replay()
        return loss

    replay.step = step  # type: ignore[attr-defined]  # The graph keeps none of its tensors alive.

    return replay
