"""Time ResNet-18's inference beside PyTorch's, each contender in a process of its own."""

import argparse
import importlib
import json
import statistics
import subprocess
import sys
import time
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

import deeplayer as dl
from benchmarks.measure import seconds, verdict
from benchmarks.report import positive
from deeplayer.interop.pytorch import state_dict

# Each of ours is held against PyTorch's best with live weights, or against its best of all.
LIVE = ["torch", "torch-channels-last"]
FROZEN = ["torch-script", "torch-script-onednn", "torch-compile"]
RIVALS = {"model(x)": LIVE, "dl.compile": LIVE + FROZEN}


def in_pytorch(layer: Any) -> Any:
    from torch import nn

    class Sum(nn.ModuleList):  # type: ignore[misc]
        def forward(self, x: Any) -> Any:
            return self[0](x).add_(self[1](x))

    class Residual(nn.Sequential):  # type: ignore[misc]
        def forward(self, x: Any) -> Any:
            return super().forward(x).add_(x)

    makers: dict[type, Callable[[Any], Any]] = {
        dl.Chain: lambda x: nn.Sequential(*map(in_pytorch, x)),
        dl.Sum: lambda x: Sum(map(in_pytorch, x.branches)),
        dl.Residual: lambda x: Residual(*map(in_pytorch, x.inner)),
        dl.Conv2d: lambda x: nn.Conv2d(
            x.inputs, x.outputs, x.kernel, x.stride, x.padding, bias=False
        ),
        dl.BatchNorm: lambda x: nn.BatchNorm2d(x.channels),
        dl.ReLU: lambda x: nn.ReLU(inplace=True),
        dl.MaxPool2d: lambda x: nn.MaxPool2d(x.kernel, x.stride, x.padding),
        dl.GlobalAvgPool2d: lambda x: nn.Sequential(nn.AdaptiveAvgPool2d(1), nn.Flatten()),
        dl.Dense: lambda x: nn.Linear(x.inputs, x.outputs),
    }
    return makers[type(layer)](layer)


def prepare(contender: str, model: dl.Layer, x: dl.Array) -> Callable[[], Any]:
    if contender in RIVALS:
        infer = dl.compile(model) if contender == "dl.compile" else model
        return lambda: infer(x)
    import torch

    warnings.simplefilter("ignore")  # TorchScript is deprecated, and still among the fastest
    torch.set_grad_enabled(False)
    torch.set_num_threads(dl.get_num_threads())
    module, images = in_pytorch(model).eval(), torch.from_numpy(x)
    module.load_state_dict({name: torch.from_numpy(a) for name, a in state_dict(model).items()})
    if contender not in ("torch", "torch-script-onednn"):
        module = module.to(memory_format=torch.channels_last)
        images = images.contiguous(memory_format=torch.channels_last)
    if contender == "torch-script":
        module = torch.jit.freeze(torch.jit.trace(module, images))
    elif contender == "torch-script-onednn":
        module = torch.jit.optimize_for_inference(torch.jit.trace(module, images))
    elif contender == "torch-compile":
        module = torch.compile(module, options={"freezing": True})
    return lambda: module(images)


def measure(contender: str, batch: int, duration: float) -> dict[str, Any]:
    x = np.random.default_rng(0).standard_normal((batch, 3, 224, 224), np.float32)
    example = importlib.import_module("examples.resnet18")  # to mypy the examples are no package
    run = prepare(contender, example.pretrained(), x)
    logits = [np.asarray(run()) for _ in range(3)][-1]  # TorchScript optimises on its second call
    times: list[float] = []
    end = time.perf_counter() + duration
    while len(times) < 3 or time.perf_counter() < end:
        times.append(seconds(run))
    return {"ms": 1e3 * statistics.median(times), "logits": logits[-1].tolist()}


def compare(contenders: list[str], batch: int, duration: float) -> None:
    print(f"ResNet-18 on {batch} × 3 × 224 × 224, {dl.get_num_threads()} threads, median ms a call")
    results: dict[str, Any] = {}
    for contender in contenders:
        options = ["--worker", contender, "--batch", str(batch), "--seconds", str(duration)]
        command = [sys.executable, "-m", "benchmarks.resnet18", *options]
        output = subprocess.check_output(command, cwd=Path(__file__).parents[1])
        result = results[contender] = json.loads(output)
        gap = np.abs(np.subtract(result["logits"], results[contenders[0]]["logits"])).max()
        if not gap <= 1e-3:
            sys.exit(f"the logits of {contender} and of {contenders[0]} differ by {gap:.2g}")
        print(f"  {contender:22}{result['ms']:9.1f}", flush=True)
    for ours, rivals in RIVALS.items():
        timed = {name: results[name]["ms"] for name in rivals if name in results}
        if ours in results and timed:
            best = min(timed, key=timed.__getitem__)
            ratio = timed[best] / results[ours]["ms"]
            print(f"  {ours} is {ratio:.2f}× as fast as {best}; at least 1× {verdict(ratio >= 1)}")


def main() -> None:
    everyone = [*RIVALS, *LIVE, *FROZEN]
    parser = argparse.ArgumentParser("python -m benchmarks.resnet18", description=__doc__)
    parser.add_argument("--batch", type=positive, nargs="+", default=[1, 32])
    parser.add_argument("--only", nargs="+", choices=everyone, default=everyone)
    parser.add_argument("--seconds", type=float, default=2.0, help="of timing, for each figure")
    parser.add_argument("--worker", choices=everyone, help=argparse.SUPPRESS)
    options = parser.parse_args()
    for batch in options.batch:
        if options.worker:
            print(json.dumps(measure(options.worker, batch, options.seconds)))
        else:
            compare(options.only, batch, options.seconds)


if __name__ == "__main__":
    main()
