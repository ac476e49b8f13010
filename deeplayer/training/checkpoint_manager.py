"""Saving a run, and resuming it."""

from __future__ import annotations

import contextlib
import time
from collections.abc import Iterator
from typing import Any

from deeplayer.backend.models import walk
from deeplayer.backend.system import lock_file
from deeplayer.checkpoints import file
from deeplayer.checkpoints.atomic import require_writable, resolve_path
from deeplayer.checkpoints.file import CheckpointError
from deeplayer.checkpoints.loading import plan_restore, read_training_state
from deeplayer.checkpoints.nodes import Stored
from deeplayer.checkpoints.saving import describe, list_optimizers
from deeplayer.checkpoints.weights import require_finite_weights
from deeplayer.compiler.cuda.choices import export_choices, import_choices
from deeplayer.training.identity.provenance import get_provenance, record_exit
from deeplayer.training.identity.run import RESTART_ADVICE, RunIdentity
from deeplayer.training.parallel.process_group import ProcessGroup
from deeplayer.training.periodic import Checkpoint
from deeplayer_protocols import Layer

STEPS_BETWEEN_POLLS = 16
"""Ranks must agree on the time and on Ctrl-C, which costs a message, so they do it this seldom."""


class CheckpointManager:
    """Acts on a `Checkpoint`, inside `open()`. Only rank 0 accesses the file.

    `saved` is the loop's state from the file, until `resume` has used it.
    """

    def __init__(
        self, checkpoint: Checkpoint, group: ProcessGroup, model: Layer, identity: RunIdentity
    ) -> None:
        self.checkpoint, self.identity = checkpoint, identity
        self.saved: Any = None
        self._group, self._model, self._last_save_time = group, model, time.monotonic()
        self._path = resolve_path(checkpoint.path)  # A callback may change the working directory.
        self._metadata = checkpoint.metadata
        self.extensions: dict[str, Any] = {}
        """Optional JSON values by name: read when resuming, and written at each save."""
        self._stored: Any = None
        self._is_repeated_call = self._owns_model = False

    @contextlib.contextmanager
    def open(self) -> Iterator[None]:
        """Lock the path, and read and check the file if there is one."""
        with contextlib.ExitStack() as stack:
            with self._group.together():
                if self._group.rank == 0:
                    self._lock_and_read(stack)
            self._stored = self._group.broadcast(self._stored)
            if self._stored is not None:
                with self._group.together():
                    self._check_file()
            self._owns_model, has_returned = self._stored is None, False
            try:
                yield
                has_returned = True
            finally:
                if self._owns_model:
                    has_returned |= self._is_repeated_call
                    record_exit(self._model, self.identity.run_id, has_returned=has_returned)
        with self._group.together():
            if self._is_repeated_call:
                raise CheckpointError(
                    f"this model has already finished the run in {self.checkpoint.path}, so "
                    "nothing was trained. `epochs` counts from the start of the run: raise it to "
                    f"continue, or for a new run {RESTART_ADVICE}"
                )

    def _lock_and_read(self, stack: contextlib.ExitStack) -> None:
        require_writable(self._path)
        try:
            stack.enter_context(lock_file(self._path.with_name(f".{self._path.name[:240]}.lock")))
        except BlockingIOError:
            raise CheckpointError(
                f"{self.checkpoint.path} is in use by another run; wait until that run ends, or "
                "choose another path"
            ) from None
        if self.checkpoint.resume and self._path.exists():
            self._stored = Stored(*file.read(self._path))

    def _check_file(self) -> None:
        contents, path, group = self._stored.contents, self.checkpoint.path, self._group
        with file.malformed_as_error(path):
            self.saved = read_training_state(self._stored)
            if self.saved is None:
                raise CheckpointError(
                    f"{path} holds a model but no run to resume; {RESTART_ADVICE}"
                )
            if group.rank == 0:  # The other ranks take its model.
                self.identity.check_definition(contents.get("run"), self.saved)
            ranks = self.saved["ranks"]
            summaries = ranks[group.rank].get("batches", {}) if len(ranks) == group.size else {}
        self.identity.check_batches(summaries)

    def resume(self, optimizer: Any) -> Any:
        """Load the file, and return the loop's state."""
        path, run = self.checkpoint.path, self._stored.contents.get("run")
        with self._group.together():
            plan = plan_restore(path, self._stored, self._model, optimizer)
            plan.require_fit(path)
            is_ahead = self._group.rank == 0 and self.identity.has_own_training(run)
            if is_ahead and plan.changes_weights():
                raise CheckpointError(
                    f"this model has been trained or edited outside the run in {path}, and "
                    f"resuming would undo that. To keep its weights, {RESTART_ADVICE}. To return "
                    "to the file's, `load` it first"
                )
        plan.commit(path)
        self._owns_model = True
        self.extensions = self._stored.contents.get("extensions", {})
        with file.malformed_as_error(path):
            import_choices(self.extensions.get("gpu_choices", {}))
        if self._metadata is None:
            self._metadata = self._stored.contents.get("metadata")
        saved, self.saved, self._stored = self.saved, None, None
        if run is None:  # Version 1 holds values of the data, so it is replaced at once.
            self.save(optimizer, {k: v for k, v in saved.items() if k not in ("data", "tuning")})
        else:
            self.identity.adopt(run)
            has_returned = get_provenance(self._model, run["id"]).has_returned
            self._is_repeated_call = self._group.broadcast(has_returned)
        return saved

    def is_due(self, step: int, epoch: int | None = None) -> bool:
        """Whether to save after `step` steps in all, or if `epoch` is given, at its end."""
        self._is_repeated_call = False
        count, every = (step, self.checkpoint.every_steps)
        if epoch is not None:
            count, every = epoch, self.checkpoint.every_epochs
        if every is not None and count % every == 0:
            return True
        is_skipped = epoch is None and self._group.size > 1 and step % STEPS_BETWEEN_POLLS
        if self.checkpoint.every_seconds is None or is_skipped:
            return False
        elapsed = time.monotonic() - self._last_save_time
        return bool(self._group.broadcast(elapsed >= self.checkpoint.every_seconds))

    def save(self, optimizer: Any, training: dict[str, Any]) -> None:
        self._is_repeated_call = False
        if choices := export_choices():
            self.extensions["gpu_choices"] = choices
        with self._group.together():
            if self._group.rank == 0:
                # An update can diverge a step before the loss shows it.
                parts = [*walk(self._model), *list_optimizers(self._model, optimizer)]
                require_finite_weights(parts, self.checkpoint.path)
                training = training | {"settings": self.identity.settings}
                contents, tensors = describe(self._model, optimizer, self._metadata, training)
                contents |= {"run": self.identity.describe(), "extensions": self.extensions}
                file.write(self._path, contents, tensors)
        self._last_save_time = time.monotonic()
