"""The workloads of the GPU's table, with the ratio to the best peer that each should reach."""

from benchmarks.stages import stage
from benchmarks.workloads import WORKLOADS, Workload, build_gpt

_LSTM = [stage("LSTM", 128, 256), stage("Flatten"), stage("Dense", 50 * 256, 10)]

GPU_WORKLOADS = {
    workload.name: workload
    for workload in [
        WORKLOADS["tiny"]._replace(must=2, goal=5),
        WORKLOADS["mlp"]._replace(must=1, goal=2),
        WORKLOADS["wide"]._replace(steps=100, must=1, goal=1.3),
        WORKLOADS["lenet"]._replace(must=2, goal=4),
        WORKLOADS["vgg"]._replace(steps=32, must=1, goal=1.5),
        WORKLOADS["resnet20"]._replace(batch=128, steps=12, must=1, goal=2),
        WORKLOADS["mobile"]._replace(batch=128, steps=12, must=1, goal=2),
        WORKLOADS["gpt"]._replace(steps=32, must=1, goal=2),
        Workload("gpt-10m", build_gpt(256, 384, 6, 6), (256,), "tokens", 64, 4, 0.9, 1.2),
        Workload("lstm", _LSTM, (50, 128), "dense", 64, 24, 1.5, 3),
        *(WORKLOADS[name]._replace(must=2, goal=None) for name in ("own", "pinn", "ode")),
    ]
}
