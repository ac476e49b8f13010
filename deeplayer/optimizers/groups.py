"""`groups=`: settings of a rule that differ for some of its weights."""

from __future__ import annotations

import glob
from collections import defaultdict
from collections.abc import Iterator, Mapping, Set
from typing import TYPE_CHECKING, Any

from deeplayer.backend.devices import is_array
from deeplayer.backend.models import walk
from deeplayer.backend.parameter import Parameter
from deeplayer.backend.selection import select_names
from deeplayer.backend.validation import checked
from deeplayer_protocols import Layer, LayerError, named_leaves, ties
from deeplayer_protocols.describe import get_signature
from deeplayer_protocols.errors import brief
from deeplayer_protocols.function import is_fixed
from deeplayer_protocols.trees import dotted

if TYPE_CHECKING:
    from deeplayer.optimizers.lbfgs import LBFGS
    from deeplayer.optimizers.rule import Rule

type Settings = dict[str, Any]
type Groups = dict[str | tuple[str, ...], Settings]

_GLOBAL_ARGUMENTS = {"self", "model", "groups", "clip_norm", "schedule", "accumulate"}


def parse_groups(
    rule: Rule | LBFGS,
    groups: Mapping[Any, Mapping[str, Any]] | None,
    allowed: Set[str] = frozenset(),
) -> Groups:
    """A validated copy of `groups`, in which each layer is replaced by its path. A group may set
    the `allowed` names, which by default are the constructor's arguments for each weight."""
    if groups is None:
        return {}
    if not isinstance(groups, Mapping) or not all(isinstance(x, Mapping) for x in groups.values()):
        raise LayerError(
            f"groups must be a dict like {{'*.bias': {{'weight_decay': 0}}}}, got {groups!r}"
        )
    names, parsed = [name for name, _ in _list_weights(rule.model)], dict[Any, Settings]()
    for key, settings in groups.items():
        if isinstance(key, tuple):
            pattern: Any = tuple(_convert_key(rule.model, part) for part in key)
        else:
            pattern = _convert_key(rule.model, key)
        select_names(names, pattern, "groups")
        _check_settings(rule, pattern, settings, allowed or _list_arguments(type(rule)))
        parsed[pattern] = parsed.pop(pattern, {}) | dict(settings)
    return parsed


def _convert_key(model: Layer, key: Any) -> str:
    if isinstance(key, str):
        return key
    if not isinstance(key, Layer):
        raise LayerError(f"a key of groups is a glob or a layer, got {key!r}")
    for path, layer in ties.walk(model):
        if layer is key:
            return glob.escape(path) or "*"
    raise LayerError(f"groups has the key {brief(key)}, which is no part of {brief(model)}")


def _list_arguments(rule_class: type) -> set[str]:
    return {
        name
        for kind in rule_class.__mro__[:-1]
        for name, parameter in get_signature(kind.__init__).parameters.items()  # type: ignore[misc]
        if parameter.kind not in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD)
    } - _GLOBAL_ARGUMENTS


def _check_settings(
    rule: Rule | LBFGS, pattern: Any, settings: Mapping[str, Any], allowed: Set[str]
) -> None:
    if unknown := sorted(settings.keys() - allowed):
        raise LayerError(f"groups[{pattern!r}] sets {unknown}; a group can set {sorted(allowed)}")
    for name in settings.keys() & {"lr", "weight_decay"}:
        checked(name, settings[name])
    if type(rule).__module__.startswith("deeplayer."):
        type(rule)(rule.model, **settings)  # Its constructor validates the rest.


def _list_weights(model: Layer) -> Iterator[tuple[str, Any]]:
    """Every name of each `Parameter`, and the names under which other layers may keep weights."""
    yield from ((name, part) for name, part in walk(model) if isinstance(part, Parameter))
    for path, layer in ties.walk(model):
        is_plain = not (layer._replayable or layer._is_composite or is_fixed(layer))
        if is_plain:
            yield path, None
        for attribute, value in vars(layer).items():
            for name, leaf in () if isinstance(value, Layer) else named_leaves(value, attribute):
                if isinstance(leaf, Parameter) or (
                    is_plain and (is_array(leaf) or isinstance(leaf, float))
                ):
                    yield dotted(path, name), leaf


def assign_groups(rule: Rule | LBFGS, weights: Mapping[str, Any]) -> dict[str, tuple[Any, ...]]:
    """For each key of `weights`, the keys of `rule.groups` that select it, under any name."""
    keys = {id(weight): key for key, weight in weights.items() if isinstance(weight, Parameter)}
    owners: dict[str, str | None] = {key: key for key in weights}
    for name, part in _list_weights(rule.model) if rule.groups else ():
        if isinstance(part, Parameter):
            owners[name] = keys.get(id(part))
    selecting = defaultdict(list)
    for pattern in rule.groups:
        for key in {owners[name] for name in select_names(owners, pattern, "groups")}:
            selecting[key].append(pattern)
    return {key: tuple(selecting[key]) for key in weights}


def merge_settings(groups: Groups, patterns: tuple[Any, ...]) -> Settings:
    """The settings of the groups that have these `patterns`, of which the last prevails."""
    return {name: value for key in patterns for name, value in groups[key].items()}


def apply_groups(rule: Rule, patterns: tuple[Any, ...]) -> Rule:
    """A shallow copy of `rule` with the settings of those groups."""
    if not patterns:
        return rule
    settings = merge_settings(rule.groups, patterns)
    if missing := [name for name in settings if not hasattr(rule, name)]:
        raise LayerError(f"groups sets {missing}, but {type(rule).__name__} has no such attribute")
    view = object.__new__(type(rule))
    vars(view).update(vars(rule))
    if "lr" in settings:
        view._lr = view._lr.copy()
    for name, value in settings.items():
        setattr(view, name, value)
    return view
