"""Print the launches, the memory traffic and the arena of each workload's step, with no GPU.

Run it as `python -m tests.cuda.traffic [PRECISION]`. Steps are planned by the fixed rules, on the
stand-in, and not run. Traffic is the distinct bytes that each launch reads and writes, summed.
"""

import math
import os
import sys
from collections import defaultdict

import deeplayer as dl
from benchmarks.frameworks import ours
from benchmarks.gpu_workloads import GPU_WORKLOADS
from benchmarks.jobs import make_job
from deeplayer.compiler.cuda import cudnn, executable
from deeplayer.compiler.cuda.kernel import Kernel
from deeplayer.compiler.cuda.layout import LoopLaunch
from tests.cuda.standin import arrays, module
from tests.cuda.standin import cudnn as standin_cudnn


class Planned(BaseException):
    """Carries the first training step's layout out of `fit`."""


def count_traffic(layout):
    total = 0
    for timing, launch in zip(layout.schedule, layout.launches, strict=True):
        if isinstance(launch, LoopLaunch):
            total += len(launch.loop.iterations) * count_traffic(launch.body)
            continue
        stored = {x.symbol.buffer for x in getattr(launch, "slots", None) or launch.accesses}
        views = defaultdict(set)
        for access in (access for chain in timing.chains for access in chain.accesses):
            x = access.symbol
            if x.buffer in stored and (isinstance(launch, Kernel) or x != launch.workspace):
                views[x.buffer, access.writes].add(x)
        for (buffer, _), symbols in views.items():
            size = min(sum(map(count_distinct_bytes, symbols)), buffer.size)
            total += size // 2 if buffer in layout.narrow else size
    return total


def count_distinct_bytes(x):
    return math.prod(n for n, step in zip(x.shape, x.steps, strict=True) if step) * x.dtype.itemsize


def stop_at_step(self, *_):
    if len(self._reported) > 1:  # A step advances the optimizer's counter and the epoch's cursor.
        raise Planned(self.layout)


def main(precision="float32"):
    arrays.real_cupy()
    sys.modules["cupy"], os.environ["DEEPLAYER_AUTOTUNE"] = module, "0"
    cudnn.load_frontend, executable.Executable.run = lambda: standin_cudnn, stop_at_step
    dl.allow_tf32(precision == "tf32")
    dl.allow_bfloat16(precision == "bfloat16")
    print(f"{'':10}{'launches':>10}{'traffic, MB':>13}{'arena, MB':>11}")
    for name, workload in GPU_WORKLOADS.items():
        job = make_job(workload._replace(steps=1))
        try:
            ours.fit(dl.to(ours.load(job), device="cuda"), job)(1)
        except Planned as planned:
            [layout] = planned.args
            megabytes = f"{count_traffic(layout) / 1e6:13,.2f}{layout.arena_size / 1e6:11,.1f}"
            print(f"{name:10}{layout.count_launches():10}{megabytes}", flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
