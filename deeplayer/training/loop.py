"""The loop that `fit` and `pretrain` share."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from contextlib import closing, nullcontext
from typing import Any

from deeplayer.backend.devices import DeviceError
from deeplayer.backend.interrupts import intercept_interrupts
from deeplayer.backend.validation import whole_number
from deeplayer.checkpoints.atomic import PathLike
from deeplayer.checkpoints.capture import Capture
from deeplayer.compiler.padding.history import use_exact_plans
from deeplayer.training.callbacks import Callback, Run, as_callback
from deeplayer.training.checkpoint_manager import CheckpointManager
from deeplayer.training.data.sources import Arrays, Source, Stream
from deeplayer.training.history import History
from deeplayer.training.identity.reachability import may_reach_arrays
from deeplayer.training.identity.run import RunIdentity
from deeplayer.training.parallel.process_group import ProcessGroup
from deeplayer.training.periodic import Checkpoint
from deeplayer.training.progress import Progress
from deeplayer.training.task_loop import Task, TaskLoop
from deeplayer_protocols import Layer, ShapeError

Callbacks = Iterable[Callback | Callable[[Run], object]] | Callback


def train(
    model: Layer,
    tasks: Sequence[Task],
    source: Source,
    *,
    epochs: int,
    progress: bool,
    callbacks: Callbacks,
    checkpoint: Checkpoint | PathLike | None,
    group: ProcessGroup,
    validation_source: Source | None,
    method: dict[str, Any] | None = None,
    loss: Any = None,
    steps: int | None = None,
) -> list[History]:
    """Run the tasks in turn, or from where a checkpoint of the same run left them."""
    on_cpu = [rank for rank, to_gpu in enumerate(group.gather(source.to_gpu)) if not to_gpu]
    manager = None
    with group.together():
        epochs = whole_number(epochs, "epochs", 0)
        listeners = list(
            map(as_callback, callbacks if isinstance(callbacks, Iterable) else [callbacks])
        )
        if 0 < len(on_cpu) < group.size:  # They would round differently, and drift apart.
            raise DeviceError(
                f"the model of ranks {on_cpu} is on the CPU, and that of the others on a GPU; "
                "check each rank's CUDA_VISIBLE_DEVICES"
            )
        if source.count == 0:
            raise ShapeError("there are no examples to train on")
        if isinstance(source, Stream):
            source.require_passes(epochs * len(tasks))
        for each in (source, validation_source) if source.to_gpu else ():
            if isinstance(each, Arrays) and may_reach_arrays(listeners, each.list_host_arrays()):
                each.keep_on_host()
        if checkpoint is not None:
            optimizers = [task.optimizer for task in tasks]
            Capture(model).optimizer(optimizers[0])  # Find what cannot be stored before an epoch.
            settings = {**source.settings, **(method or {}), "layers": len(tasks)}
            settings["validation"] = (
                validation_source.settings["examples"] if validation_source else None
            )
            if len(tasks) > 1:  # The finished RBMs could not have more.
                settings["epochs"] = epochs
            if isinstance(source, Stream):
                settings["ranks"] = group.size
            if not isinstance(checkpoint, Checkpoint):
                checkpoint = Checkpoint(checkpoint)
            sources = {"data": source, "validation data": validation_source}
            identity = RunIdentity(checkpoint, model, optimizers, loss, sources, settings)
            manager = CheckpointManager(checkpoint, group, model, identity)
    # A resumed run sees shapes in another order, and must give the same bits.
    plans = use_exact_plans() if manager else nullcontext()
    with manager.open() if manager else nullcontext(), plans, intercept_interrupts() as hold:
        saved = manager.saved["histories"] if manager and manager.saved else []
        done = [History(**past) for past in saved[:-1]]
        for task in tasks[len(done) :]:
            run = Run(model, task.optimizer, epochs, len(done), group.rank, steps=steps)
            run.rank_count = group.size
            label = f"layer {len(done) + 1}/{len(tasks)}, " if len(tasks) > 1 else ""
            display = Progress(progress and not group.rank, epochs, source.count, label, steps)
            with closing(display):
                TaskLoop(run, task, source, listeners, manager, group, display, done, hold).train()
            done.append(run.history)
    return done
