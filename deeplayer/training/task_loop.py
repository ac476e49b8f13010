"""The epochs of one task, with its callbacks, its checkpoints and Ctrl-C."""

from __future__ import annotations

import copy
import dataclasses
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

from deeplayer.backend.arrays import Array
from deeplayer.backend.errors import DataError, DivergenceError
from deeplayer.backend.interrupts import InterruptHold
from deeplayer.backend.models import walk
from deeplayer.backend.parameter import Parameter
from deeplayer.backend.random import get_stream, preserve_stream
from deeplayer.backend.update_counters import mark_trained
from deeplayer.backend.validation import whole_number
from deeplayer.checkpoints.file import CheckpointError
from deeplayer.checkpoints.snapshot import Snapshot
from deeplayer.optimizers.divergence import require_finite_update
from deeplayer.optimizers.rule import Rule
from deeplayer.streaming.model import (
    export_progress,
    find_streams,
    import_progress,
    restart_streams,
)
from deeplayer.training.callbacks import Callback, Run
from deeplayer.training.checkpoint_manager import STEPS_BETWEEN_POLLS, CheckpointManager
from deeplayer.training.data.position import Position, Runner
from deeplayer.training.data.sources import Pace, Source
from deeplayer.training.history import History
from deeplayer.training.parallel.process_group import ProcessGroup
from deeplayer.training.progress import Progress
from deeplayer.training.structure import Parts
from deeplayer_protocols import Optimizer, ShapeError


class Task(NamedTuple):
    """What is trained for a number of epochs: `fit` has one task, and `pretrain` one an RBM."""

    runner: Runner
    optimizer: Optimizer
    validate: Callable[[History], None]
    local: Callable[[], dict[str, Array] | None] = lambda: None
    """Finds the state that differs from rank to rank: persistent chains."""
    list_parts: Callable[[], Parts] | None = None
    """A cached `walk` over the optimizer's model, without its frozen layers."""


@dataclasses.dataclass
class _StepGuard:
    """Defers Ctrl-C from the start of a step until the loop has run that step's callbacks."""

    hold: InterruptHold
    is_inside_step: bool = False

    def __enter__(self) -> None:
        self.hold.defer()
        self.is_inside_step = True

    def __exit__(self, error_type: object, *details: object) -> None:
        self.is_inside_step = error_type is not None


@dataclasses.dataclass
class TaskLoop:
    run: Run
    task: Task
    source: Source
    callbacks: list[Callback]
    manager: CheckpointManager | None
    group: ProcessGroup
    progress: Progress
    earlier_histories: list[History]
    hold: InterruptHold

    def __post_init__(self) -> None:
        self.position, self.guard = Position(), _StepGuard(self.hold)
        self.epoch_stream: Array | None = None
        """The random stream as the epoch began, from which its order can be drawn again."""
        self.boundary_stream: Array | None = None
        """The random stream before a batch is read or validation runs, which Ctrl-C may abort."""
        self.has_stepped, self.has_unsaved_progress, self.next_poll_step = False, False, 0
        self.stepping = [c for c in self.callbacks if type(c).on_step is not Callback.on_step]

    def train(self) -> None:
        run, manager = self.run, self.manager
        self.group.copy_first(run.model, run.optimizer, self.task.local)
        if isinstance(run.optimizer, Rule):
            run.optimizer.router.observers = ()  # A run that failed to start may have left some.
        self._notify(self.callbacks, "on_start")
        self.intervals = [whole_number(c.every_steps, "every_steps", 1) for c in self.stepping]
        if manager is not None and manager.checkpoint.every_steps:
            self.intervals.append(manager.checkpoint.every_steps)
        if manager is not None and manager.saved is not None:
            self._resume(manager.resume(run.optimizer))
            self._notify(self.callbacks, "on_resume")
        try:
            self._train_epochs()
        except BaseException as error:
            with self.hold:
                self._abort(error)
            raise
        self._notify(self.callbacks, "on_end")

    def _train_epochs(self) -> None:
        run = self.run
        while run.epoch < run.epochs and not run.stopped:
            if not self.position.steps and not self._count_steps_left():
                break
            with self._explain_divergence(run.epoch):
                self._train_epoch()
        self.hold.deliver()
        if run.step:  # Replayed steps do not check their updates, and the last has no next loss.
            epoch = run.epoch - (not self.position.steps)
            with self._explain_divergence(epoch), self.group.together():
                list_parts = self.task.list_parts
                parts = list_parts() if list_parts else walk(run.optimizer.model, skip_frozen=True)
                require_finite_update(
                    {name: p.value for name, p in parts if isinstance(p, Parameter) and p.trainable}
                )

    def _abort(self, error: BaseException) -> None:
        is_saveable = self.has_unsaved_progress and not self.guard.is_inside_step
        try:
            # Several ranks save in `_deliver_interrupt`, where they have agreed on the step.
            if isinstance(error, KeyboardInterrupt) and is_saveable and self.group.size == 1:
                if self.boundary_stream is not None:
                    get_stream()[...] = self.boundary_stream
                self._save()
        finally:
            for callback in self.callbacks:
                callback.on_error(self.run)

    @contextmanager
    def _explain_divergence(self, epoch: int) -> Iterator[None]:
        try:
            yield
        except DataError:
            raise
        except DivergenceError as error:
            where = f"step {self.position.steps + 1}" if self.run.epoch == epoch else "at its end"
            _, cause = next(
                self.source.find_nonfinite_rows(),
                (None, "lower the learning rate, or pass clip_norm= to the optimizer"),
            )
            error.args = (f"{error} in {self.progress.label}epoch {epoch + 1}, {where}; {cause}",)
            raise

    def _count_steps_left(self) -> int:
        return sys.maxsize if self.run.steps is None else max(self.run.steps - self.run.step, 0)

    def _count_steps_to_event(self) -> int:
        return min([self._count_steps_left(), *(n - self.run.step % n for n in self.intervals)])

    def _is_cut(self) -> bool:
        """Whether `steps` ends the run inside an epoch. That part counts as an epoch in the
        history, but the checkpoint stays inside it, so that a run with more steps can go on."""
        return not self._count_steps_left() and self.position.examples != self.source.count

    def _flush(self) -> None:
        optimizer = self.run.optimizer
        if isinstance(optimizer, Rule) and optimizer.pending:
            with self.guard:
                if optimizer.router.make_zero_adjustment is None:
                    self._find_adjustment_structure(optimizer)
                optimizer.flush()

    def _find_adjustment_structure(self, optimizer: Rule) -> None:
        """A run that resumed after an epoch's last batch has seen no adjustment, and `flush` needs
        the structure of one. So take a step that only accumulates, and undo it."""
        snapshot, local = Snapshot(self.run.model, optimizer), self.task.local() or {}
        saved_local = copy.deepcopy(local)
        optimizer.pending[...] = 0
        try:
            with preserve_stream(), restart_streams(find_streams(self.run.model)):
                self.task.runner.take(self.source.get_sample_batch(), Position())
        finally:
            snapshot.restore()
            local.update(saved_local)

    def _open_epoch(self) -> Any:
        stream, step_count = get_stream(), self.position.steps
        current = stream.copy()
        if step_count:
            stream[...] = self.epoch_stream
        else:
            self.epoch_stream = current
        opened = self.source.open(self.run.epoch, step_count, self.group.broadcast)
        if step_count:
            stream[...] = current
        return opened

    def _train_epoch(self) -> None:
        run, position, manager = self.run, self.position, self.manager
        started, first_step = time.perf_counter(), run.step - position.steps
        pace, opened = (
            Pace(self.task.runner, self._count_steps_to_event, self.guard),
            self._open_epoch(),
        )
        for _ in self.source.steps(opened, position, pace) if self._count_steps_left() else ():
            run.step, run.loss = first_step + position.steps, position.mean_loss
            if not self.has_stepped:
                self.has_stepped = True
                mark_trained(run.model)
                self.source.columns.store()
            self.has_unsaved_progress, self.boundary_stream = True, None
            if position.examples == self.source.count or run.step == run.steps:
                self._flush()
            self.progress.advance(run.epoch, position.examples, run.loss, run.step)
            if self.stepping:
                due = [each for each in self.stepping if run.step % each.every_steps == 0]
                self._notify(due, "on_step")
            if manager is not None and (run.stopped or self._is_cut() or manager.is_due(run.step)):
                self._save()
            if run.stopped:
                return
            self._deliver_interrupt()
            if not self._count_steps_left():
                break
        self._flush()
        if not position.examples:
            raise ShapeError(f"the iterable gave no examples in epoch {run.epoch + 1}")
        self._finish_epoch(time.perf_counter() - started)

    def _finish_epoch(self, seconds: float) -> None:
        run, history, manager = self.run, self.run.history, self.manager
        epoch, is_cut = run.epoch, self._is_cut()
        try:
            history.seconds.append(seconds)
            history.loss.append(self.position.mean_loss)
            history.record(self.position.mean_terms)
            if self.group.size == 1:
                self._deliver_interrupt()
            self.task.validate(history)
            self.hold.defer()
        except KeyboardInterrupt:  # A resumed run validates this epoch again.
            for series in (history.seconds, *history.get_series().values()):
                del series[epoch:]
            raise
        self.position, run.loss = Position(), history.loss[-1]
        self.has_unsaved_progress, self.boundary_stream = not is_cut, None
        self.progress.end_epoch(history)
        self._notify(self.callbacks, "on_epoch")
        is_last = run.stopped or run.epoch == run.epochs or not self._count_steps_left()
        if manager is not None and not is_cut and (is_last or manager.is_due(run.step, run.epoch)):
            self._save()
        self._deliver_interrupt()

    def _deliver_interrupt(self) -> None:
        """Raise a pending Ctrl-C. Ranks with a checkpoint first agree on it, and save."""
        if self.manager is None:
            self.hold.deliver()
        elif self.group.size == 1:
            self.boundary_stream = get_stream().copy()
            self.hold.deliver()
        elif self.run.step >= self.next_poll_step:
            self.next_poll_step = self.run.step + STEPS_BETWEEN_POLLS
            if any(self.group.gather(self.hold.is_pending)):
                if self.has_unsaved_progress:
                    self._save()
                with self.group.together():
                    self.hold.deliver()

    def _notify(self, callbacks: list[Callback], method: str) -> None:
        if not callbacks:
            return
        interrupt = None
        with self.group.together():
            for callback in callbacks:
                try:
                    getattr(callback, method)(self.run)
                except KeyboardInterrupt as error:  # The others' saved state must not lag behind.
                    interrupt = error
            if interrupt is not None:
                raise interrupt
        self.run.stopped = any(self.group.gather(self.run.stopped))

    def _save(self) -> None:
        run, manager = self.run, self.manager
        if manager is None:
            return
        own: dict[str, Any] = {
            "random": get_stream(),
            "opening": self.epoch_stream,
            "local": self.task.local(),
        }
        if any(carried := list(map(export_progress, find_streams(run.model)))):
            own["carried"] = carried
        training = {
            "histories": [
                {field.name: getattr(past, field.name) for field in dataclasses.fields(past)}
                for past in (*self.earlier_histories, run.history)
            ],
            "step": run.step,
            "position": dataclasses.asdict(self.position),
            "stopped": run.stopped,
            "callbacks": [
                (type(c).__name__, c.state) for c in self.callbacks if c.state is not None
            ],
            "ranks": self.group.gather(own | {"batches": manager.identity.summarize_batches()}),
        }
        manager.save(run.optimizer, training)
        self.has_unsaved_progress = False

    def _resume(self, saved: dict[str, Any]) -> None:
        run, own = self.run, saved["ranks"][self.group.rank % len(saved["ranks"])]
        run.history, run.step = History(**saved["histories"][-1]), saved["step"]
        self.position, self.epoch_stream = Position(**saved["position"]), own["opening"]
        # A stopped run continues when it is restarted, but a stopped lower RBM does not.
        run.stopped = saved["stopped"] and run.layer + 1 < saved["settings"]["layers"]
        get_stream()[...] = own["random"]
        waiting = list(self.callbacks)  # Callbacks may come and go between the two runs.
        for name, state in saved["callbacks"]:
            for callback in [c for c in waiting if type(c).__name__ == name][:1]:
                callback.state = state
                waiting.remove(callback)
        local = self.task.local()
        if local is not None and own["local"] is not None:
            local.update(own["local"])
        if "carried" in own and len(saved["ranks"]) != self.group.size:
            raise CheckpointError(
                f"the run stopped inside an epoch, with a StreamingModel's state on each of "
                f"{len(saved['ranks'])} ranks; resume it on as many, not on {self.group.size}"
            )
        for stream, stored in zip(find_streams(run.model), own.get("carried", ()), strict=False):
            if stored is not None:
                import_progress(stream, stored)
        self.progress.resume(run.epoch, self.position.examples, run.step)
