"""Putting a captured state back: first every check, and only then any change."""

from __future__ import annotations

import functools
from typing import Any

import numpy as np

from deeplayer.backend.arrays import Array
from deeplayer.backend.interrupts import intercept_interrupts
from deeplayer.backend.parameter import Parameter
from deeplayer.checkpoints.attributes import (
    get_arguments,
    get_attributes,
    holds,
    is_built_in,
    set_attributes,
)
from deeplayer.checkpoints.capture import Capture, Node
from deeplayer.checkpoints.decoder import ABSENT, Decoder
from deeplayer.checkpoints.file import CheckpointError
from deeplayer.checkpoints.nodes import list_prefixes
from deeplayer.checkpoints.tensors import transfer
from deeplayer.optimizers.rule import Rule
from deeplayer_protocols import Layer, ties


class Restore(Decoder):
    """Plans the changes that give `model` a stored state. `commit` makes all of them, or none.

    `trusted` says that the state was taken from this very model, so whatever has come to differ
    since is restored.
    """

    def __init__(
        self, model: Any, stored: Node, tensors: dict[str, Array], *, trusted: bool = False
    ) -> None:
        present = Capture(model, lenient=True)
        super().__init__(present, tensors)
        self._changes: dict[int, tuple[Any, dict[str, Any]]] = {}
        self._trusted = trusted
        if "selected" in stored:
            layers = stored["layers"], present.model["layers"]
            self._compare_layers(*({p: each.get(p) for p in stored["selected"]} for each in layers))
        else:
            self._compare_layers(stored["layers"], present.model["layers"])
            self._compare_forks(stored.get("forks", present.model["forks"]), present.model["forks"])
        for name, node in stored["state"].items():
            self._attribute(name, node)
        if "selected" not in stored:
            self._find_missing(stored["state"])
        self.fixed_shapes = False

    def optimizer(self, optimizer: Any, stored: Node) -> None:
        if stored is None:
            self.problems.append("the file holds no optimizer")
            return
        present = self._present.optimizer(optimizer)
        if stored["class"] != present["class"]:
            self.problems.append(
                f"the optimizer: the file has {_class(stored)}, you passed {_class(present)}"
            )
        elif stored["trains"] != present["trains"]:
            self.problems.append(
                f"the optimizer trains the layers {stored['trains']} in the file, "
                f"and {present['trains']} here"
            )
        else:
            changes = self.changes(stored["state"], get_attributes(optimizer) or {}, "optimizer:")
            if isinstance(optimizer, Rule) and not float(changes.get("lr", 0)) >= 0:
                raise ValueError(f"a learning rate of {changes['lr']}")
            self._changes[id(optimizer)] = optimizer, changes

    def check_optimizer_names(self) -> None:
        """An optimizer's state is keyed by path, so it must be for layers at the same paths. A key
        in parentheses is the optimizer's own."""
        for owner, changes in self._changes.values():
            if isinstance(owner, Rule):
                leaves = {path for path, layer in ties.walk(owner.model) if not layer.children()}
                self.problems += [
                    f"the optimizer has state for {name}, and its model is nested differently"
                    for name in changes.get("state", ())
                    if leaves.isdisjoint(list_prefixes(name)) and not name.startswith("(")
                ]

    def changes_weights(self) -> bool:
        """Whether `commit` would change a parameter, or an attribute of a layer."""
        layers = [changes for owner, changes in self._changes.values() if isinstance(owner, Layer)]
        pairs = self.assignments
        return any(layers) or not all(np.array_equal(new, transfer(old)) for new, old in pairs)

    def require_fit(self, source: object) -> None:
        if self.problems:
            listed = "".join(f"\n  {problem}" for problem in dict.fromkeys(self.problems))
            raise CheckpointError(f"{source} does not fit, so nothing was changed:{listed}")

    def commit(self, source: object) -> None:
        self.require_fit(source)
        self.writes += [functools.partial(transfer, *pair) for pair in self.assignments]
        changed = [(owner, changes) for owner, changes in self._changes.values() if changes]
        self.writes += [functools.partial(set_attributes, *change) for change in changed]
        with intercept_interrupts() as hold, hold:
            for write in self.writes:
                write()

    def _find_missing(self, state: dict[str, Node]) -> None:
        for name, (owner, attribute, value) in self._present.slots.items():
            if name in state or self._trusted:
                continue
            kind: type = type(owner)
            built_in = is_built_in(kind)
            if holds(value, np.ndarray if built_in else np.ndarray | float):
                self.differ(name, "nothing", value)
            elif built_in and value is True and attribute in get_arguments(kind):
                self.differ(name, "False", value)  # The file is older than this option.
        for name, value in self._present.live.items():
            if isinstance(value, Parameter) and id(value) not in self.filled:
                self.differ(name, "nothing", value)

    def _compare_layers(self, stored: dict[str, Node], present: dict[str, Node]) -> None:
        for path in stored | present:
            if stored.get(path) != present.get(path):
                self.problems.append(
                    f"layer {path or '(the model)'}: the file has {_class(stored.get(path))}, "
                    f"the model has {_class(present.get(path))}"
                )

    def _compare_forks(self, stored: dict[str, list[str]], present: dict[str, list[str]]) -> None:
        for path in stored | present:
            if stored.get(path) != present.get(path):
                was, now = (
                    " in ".join(name or "a fork of your own" for name in forks.get(path, []))
                    or "no fork"
                    for forks in (stored, present)
                )
                self.problems.append(
                    f"layer {path or '(the model)'}: the file has {was}, the model has {now}"
                )

    def _attribute(self, name: str, node: Node) -> None:
        path, _, attribute = name.rpartition(".")
        # It may be made on first use, and then by a class of the user's if there is one.
        there = self._present.owners.get(path, [None])
        maker = min(there, key=lambda each: is_built_in(type(each)))
        owner, attribute, old = self._present.slots.get(name, (maker, attribute, ABSENT))
        if old is ABSENT and isinstance(self._present.live.get(name), Parameter):
            old = self._present.live[name]  # It was selected from inside a container.
        built_in = isinstance(owner, Layer) and is_built_in(type(owner))
        kind = node["kind"] if isinstance(node, dict) else None
        derived = built_in and attribute in vars(owner)  # A subclass's file has these too.
        if old is ABSENT and (node is None or kind == "layer" or derived):
            return
        self.fixed_shapes = not built_in and not self._trusted
        new = self.decode(node, old, name)
        if owner is None and new is not old and not self.problems:
            self.differ(name, "a value", old)
        if new is old or owner is None:
            return
        is_state = float in (type(new), type(old)) or holds((new, old), np.ndarray)
        owners_class: type = type(owner)
        is_setting = built_in and attribute in get_arguments(owners_class)
        if is_setting and not is_state and not self._trusted:
            if old is ABSENT or not _are_equivalent(
                *_normalize_setting(owner, attribute, new, old)
            ):
                self.differ(name, repr(new)[:100], old)
        elif old is ABSENT and (attribute.startswith("__") or not hasattr(owner, "__dict__")):
            self.differ(name, "a value", old)
        else:
            self._changes.setdefault(id(owner), (owner, {}))[1][attribute] = new


def _normalize_setting(layer: Any, setting: str, *values: Any) -> list[Any]:
    """A pool with no stride moves by its kernel."""
    return [layer.kernel if each is None and setting == "stride" else each for each in values]


def _are_equivalent(first: Any, second: Any) -> bool:
    """Whether two settings mean the same: 3 stands for (3, 3)."""
    pair = [list(each) if isinstance(each, tuple | list) else each for each in (first, second)]
    lists = [each for each in pair if isinstance(each, list)]
    if not lists:
        return bool(first == second)
    first, second = (each if isinstance(each, list) else [each] * len(lists[0]) for each in pair)
    return len(first) == len(second) and all(map(_are_equivalent, first, second))


def _class(node: Node) -> str:
    if node is None:
        return "nothing"
    tied = f" tied to {node['tied']}" if "tied" in node else ""
    return f"{node['class'] or 'a class of your own'}{tied}"
