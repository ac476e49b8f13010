"""Deciding whether a checkpoint is of the run that is about to start."""

from __future__ import annotations

import functools
import secrets
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from deeplayer.backend.selection import match_glob
from deeplayer.backend.update_counters import is_trained
from deeplayer.checkpoints.file import CheckpointError
from deeplayer.training.data.fingerprint import compute_data_fingerprint, is_same_fingerprint
from deeplayer.training.data.sources import Arrays, Source, Stream
from deeplayer.training.identity.batches import BatchRecorder
from deeplayer.training.identity.definition import RunDefinition, describe_difference
from deeplayer.training.identity.digests import compute_digest, format_scalar
from deeplayer.training.identity.provenance import count_set_parameters, get_provenance
from deeplayer.training.periodic import Checkpoint
from deeplayer_protocols import Layer

RESTART_ADVICE = "choose another path, or overwrite it with Checkpoint(path, resume=False)"
_MAX_LISTED_DIFFERENCES = 6


class RunIdentity:
    """A file's `run` section. `settings` are those of the loop, such as the batch size."""

    def __init__(
        self,
        checkpoint: Checkpoint,
        model: Layer,
        optimizers: Sequence[Any],
        loss: Any,
        sources: dict[str, Source | None],
        settings: dict[str, Any],
    ) -> None:
        self.run_id, self.settings = secrets.token_hex(16), settings
        self._start: dict[str, int] = {
            "is_pretrained": is_trained(model) or bool(getattr(optimizers[0], "updates", 0)),
            "set_parameter_count": count_set_parameters(model),
        }
        """How far the model was from a newly built one when the run started."""
        self._checkpoint, self._model, self._sources = checkpoint, model, sources
        self.definition = RunDefinition(model, optimizers, loss)
        self._recorders: dict[str, BatchRecorder] = {}
        for name, source in sources.items():
            if isinstance(source, Arrays):
                self.definition.initial[name] = {"digest": compute_digest(source.data)}
            elif isinstance(source, Stream) and not self._is_ignored(name):
                refuse = functools.partial(_refuse, checkpoint, [f"the {name} differs"])
                self._recorders[name] = BatchRecorder(source, refuse, is_validation=name != "data")

    def describe(self) -> dict[str, Any]:
        self.definition.update()
        entries = {"initial": self.definition.initial, "latest": self.definition.latest}
        return {"id": self.run_id, **self._start, **entries}

    def summarize_batches(self) -> dict[str, Any]:
        """The digests of this rank's iterables."""
        return {name: recorder.summarize() for name, recorder in self._recorders.items()}

    def check_batches(self, summaries: dict[str, Any]) -> None:
        self._require_none(
            (name, f"the {name} differs")
            for name, recorder in self._recorders.items()
            if summaries.get(name) and not recorder.verify(summaries[name])
        )

    def check_definition(self, run: dict[str, Any] | None, training: dict[str, Any]) -> None:
        """Compare with a file's sections. Version 1 has no `run`."""
        differences = [
            (name, describe_difference(name, repr(value), repr(self.settings[name])))
            for name, value in training["settings"].items()
            if self.settings.get(name, value) != value
        ]
        if run is None:
            differences += self._compare_version_1(training)
        else:
            is_live = get_provenance(self._model, run["id"]).is_from_run
            found = self.definition.list_differences(run["initial"], run["latest"])
            differences += [each for each in found if not (is_live and each[0] == "seed")]
        self._require_none(differences, always=training["settings"])

    def has_own_training(self, run: dict[str, Any] | None) -> bool:
        """Whether the live model has changes that neither the file's run nor the script before it
        made. Version 1 does not record how its run started, so there any training counts."""
        if run is None:
            return bool(self._start["is_pretrained"])
        provenance = get_provenance(self._model, run["id"])
        if provenance.is_from_run or provenance.is_modified:
            return provenance.is_modified
        return any(own > run.get(name, own) for name, own in self._start.items())

    def adopt(self, run: dict[str, Any]) -> None:
        """Continue the file's run."""
        self.run_id = run["id"]
        self._start = {name: run.get(name, own) for name, own in self._start.items()}
        self.definition.adopt(run["initial"], run["latest"])

    def _compare_version_1(self, training: dict[str, Any]) -> Iterator[tuple[str, str]]:
        present = [row for each in self._sources.values() for row in compute_data_fingerprint(each)]
        if not is_same_fingerprint(training.get("data", present), present):
            yield "data", "the data differs"
        initial, latest = (
            {_rename_version_1(n): format_scalar(v) for n, v in each.items() if format_scalar(v)}
            for each in training.get("tuning", ({}, {}))
        )
        yield from self.definition.list_differences(initial, latest)

    def _is_ignored(self, name: str) -> bool:
        return any(match_glob([name], glob) for glob in self._checkpoint.ignore)

    def _require_none(self, differences: Iterable[tuple[str, str]], always: Any = ()) -> None:
        messages = [
            text for name, text in differences if name in always or not self._is_ignored(name)
        ]
        if messages:
            _refuse(self._checkpoint, messages)


def _rename_version_1(name: str) -> str:
    owner, separator, setting = name.partition("'s ")
    if not separator:
        return name
    index = owner.removeprefix("RBM ")
    return f"optimizer.{int(index) - 1}.{setting}" if index.isdecimal() else f"optimizer.{setting}"


def _refuse(checkpoint: Checkpoint, messages: list[str]) -> None:
    listed = messages[:_MAX_LISTED_DIFFERENCES]
    listed += [f"and {len(messages) - len(listed)} more"] if messages != listed else []
    raise CheckpointError(
        f"{checkpoint.path} is of another run: {', '.join(listed)}; {RESTART_ADVICE}. "
        "To start from its weights, `load` it first. If a difference is harmless, name it in "
        "Checkpoint(path, ignore=...)"
    )
