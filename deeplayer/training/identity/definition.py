"""The settings and code that define a run, and how they differ from a saved run's."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from deeplayer.backend.models import walk
from deeplayer.backend.parameter import Parameter
from deeplayer.backend.random import get_given_seed
from deeplayer.checkpoints.attributes import get_arguments, get_attributes, holds, is_built_in
from deeplayer.checkpoints.weights import list_weights
from deeplayer.training.identity.code import is_same_code
from deeplayer.training.identity.references import Entries, ReferenceWalker, list_names_used_by
from deeplayer_protocols import Frozen, Layer
from deeplayer_protocols.trees import dotted


class RunDefinition:
    """`initial` has the entries at the start of the run, and `latest` those that changed since.

    A built-in setting that a callback changes must be as it was at the start or at the last save.
    Anything else that changes during the run is state, and is not compared.
    """

    def __init__(self, model: Layer, optimizers: Sequence[Any], loss: Any) -> None:
        self._model, self._optimizers, self._loss = model, optimizers, loss
        self._digest_cache: dict[int, tuple[Any, str]] = {}
        self._built_in_names: set[str] = set()
        self.initial = self._collect_entries()
        self.latest: Entries = {}

    def update(self) -> None:
        """Record what has changed since the start."""
        for name, entry in self._collect_entries().items():
            if name in self.latest or not _is_same(self.initial.get(name), entry):
                self.latest[name] = entry

    def list_differences(self, initial: Entries, latest: Entries) -> Iterator[tuple[str, str]]:
        """Each name whose entry differs from a saved run's, with a message."""
        for name, entry in self.initial.items():
            if name in latest and (name not in self._built_in_names or latest[name] == entry):
                continue
            if name == "seed" and entry == "None":
                continue
            if name in initial and not _is_same(initial[name], entry):
                yield name, describe_difference(name, initial[name], entry)

    def adopt(self, initial: Entries, latest: Entries) -> None:
        """Continue a saved run, with the `trainable` flags that its callbacks had set."""
        self.initial, self.latest = self.initial | initial, dict(latest)
        for name, part in walk(self._model):
            if isinstance(part, Parameter) and f"{name}.trainable" in latest:
                part.trainable = latest[f"{name}.trainable"] == "True"

    def _collect_entries(self) -> Entries:
        parts = list(walk(self._model))
        walker = ReferenceWalker({id(part) for _, part in parts}, self._digest_cache)
        walker.entries["seed"] = repr(get_given_seed())
        walker.entries["frozen"] = repr([name for name, part in parts if isinstance(part, Frozen)])
        for name, part in parts:
            if isinstance(part, Parameter):
                walker.entries[f"{name}.trainable"] = repr(part.trainable)
        self._built_in_names.update(walker.entries)
        for name, part in parts:
            if isinstance(part, Layer):
                self._visit_owner(walker, name, part)
        for index, optimizer in enumerate(self._optimizers):
            name = "optimizer" if len(self._optimizers) == 1 else f"optimizer.{index}"
            self._visit_owner(walker, name, optimizer)
            schedule = getattr(optimizer, "schedule", None)
            walker.visit(f"{name}.schedule", schedule, frozenset(), is_setting=schedule is None)
        walker.visit("loss", self._loss, frozenset(), is_setting=True)
        return walker.entries

    def _visit_owner(self, walker: ReferenceWalker, path: str, owner: Any) -> None:
        """Describe a layer or an optimizer: its code, and the attributes that are settings."""
        kind: type = type(owner)
        is_users = not is_built_in(kind)
        used: frozenset[str] = frozenset()
        skipped = set() if isinstance(owner, Layer) else {"model", "state"}
        if is_users:
            used = list_names_used_by(kind)
            skipped.update(name.partition(".")[0] for name, _ in list_weights([("", owner)]))
            walker.visit(dotted(path, "class"), kind, used, is_setting=False)
        bases = [base for base in kind.__mro__ if is_built_in(base)]
        inherited = {name for base in bases for name in get_arguments(base)}
        for attribute, value in (get_attributes(owner) or {}).items():
            name = dotted(path, attribute)
            if attribute in skipped or holds(value, Layer | Parameter):
                continue
            if holds(value, np.ndarray):  # In an unseeded script it may be drawn at random.
                is_setting = get_given_seed() is not None and attribute in get_arguments(kind)
            elif attribute in inherited or not is_users:
                # `load` checks a layer's other settings, and a release may change its own formulas.
                is_argument = attribute in get_arguments(bases[0])
                is_setting = isinstance(value, float | None) or (is_argument and callable(value))
                is_setting |= attribute in inherited and not isinstance(owner, Layer)
                self._built_in_names.add(name)
            else:
                is_setting = attribute in used or callable(value)
            if is_setting:
                walker.visit(name, value, used, is_setting=True)


def describe_difference(name: str, saved: Any, present: Any) -> str:
    if isinstance(saved, str) and isinstance(present, str):
        return f"{name} was {saved} and is now {present}"
    return f"{name} differs" if "." in name else f"the {name} differs"


def _is_same(first: Any, second: Any) -> bool:
    if all(isinstance(entry, dict) and "bytecode" in entry for entry in (first, second)):
        return is_same_code(first, second)
    return bool(first == second)
