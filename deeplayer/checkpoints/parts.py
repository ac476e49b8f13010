"""Parts of a file: `prefix=` takes one submodel, and `select=` takes entries by glob."""

from __future__ import annotations

from collections.abc import Collection

from deeplayer.backend.selection import Globs, select_names, suggest_names
from deeplayer.checkpoints.capture import Node
from deeplayer.checkpoints.file import CheckpointError
from deeplayer.checkpoints.nodes import (
    Stored,
    list_prefixes,
    map_children,
    rename_paths,
    walk_nodes,
)

_OUTSIDE = "(outside the prefix)"


class PartialLoadWarning(UserWarning):
    """What a partial `load` left out: `unloaded` names the model's parameters that kept their
    values, and `unused` the file's parameters that were skipped."""

    def __init__(self, path: object, unloaded: list[str], unused: list[str]) -> None:
        super().__init__(path, unloaded, unused)
        self.unloaded, self.unused = unloaded, unused

    def __str__(self) -> str:
        return (
            f"{self.args[0]} was loaded in part. Parameters that keep their values: "
            f"{_abbreviate(self.unloaded)}. Unused in the file: {_abbreviate(self.unused)}"
        )


def _abbreviate(names: list[str], limit: int = 6) -> str:
    rest = f" and {len(names) - limit} more" if len(names) > limit else ""
    return ", ".join(names[:limit]) + rest or "none"


def list_parameter_names(*nodes: Node) -> list[str]:
    names = (node["name"] for node in walk_nodes(*nodes) if node["kind"] == "parameter")
    return list(dict.fromkeys(names))


def take_prefix(stored: Stored, prefix: str) -> Stored:
    """The submodel at `prefix`, as if it had been saved alone."""
    model, root = stored.contents["model"], prefix.removesuffix(".")
    layers = {p: dict(layer) for p, layer in model["layers"].items() if root in list_prefixes(p)}
    if not layers:
        paths = {each for path in model["layers"] for each in list_prefixes(path) if each}
        raise CheckpointError(f"prefix={prefix!r} matches no layer; {suggest_names(paths, root)}")
    # A layer or parameter that is tied to one outside moves to its first path inside.
    moved: dict[str, str] = {}
    for path, layer in layers.items():
        first = layer.get("tied", path)
        if root not in list_prefixes(first) and moved.setdefault(first, path) == path:
            del layer["tied"]
    for name, node in model["state"].items():
        if isinstance(node, dict) and node["kind"] in ("parameter", "layer"):
            first = node.get("path") or node.get("name", name)
            if root in list_prefixes(name) and root not in list_prefixes(first):
                moved.setdefault(first, name)
    replacements = {first: path[len(root) + 1 :] for first, path in moved.items()}
    outside = {p: layer for p, layer in model["layers"].items() if p not in layers}
    contents = stored.contents | {"model": model | {"layers": outside | layers}}
    stored = rename_paths(Stored(contents, stored.tensors), {"": _OUTSIDE, root: ""} | replacements)
    model = stored.contents["model"]
    for field in {"layers", "forks"} & model.keys():
        model[field] = {p: v for p, v in model[field].items() if not p.startswith(_OUTSIDE)}
    if "selected" in model:
        model["selected"] = [path for path in model["selected"] if not path.startswith(_OUTSIDE)]
    names = {name for name in model["state"] if not name.startswith(_OUTSIDE)}
    model["state"] = _take_entries(model["state"], names)
    return stored


def take_selection(stored: Stored, globs: Globs) -> Stored:
    """The entries that `globs` select. `selected` lists the layers that a model must then have."""
    model, optimizer = stored.contents["model"], stored.contents["optimizer"]
    parameters = {  # Those inside a list, dict or object can be selected one by one.
        name: [each for each in list_parameter_names(node) if each.startswith(f"{name}.")]
        for name, node in model["state"].items()
    }
    candidates = [each for name, inner in parameters.items() for each in (name, *inner)]
    layers = model.get("selected", model["layers"])
    try:
        selected = set(select_names(dict.fromkeys([*candidates, *layers]), globs))
    except ValueError as error:
        raise CheckpointError(str(error)) from None
    names: set[str] = set()
    for name, inner in parameters.items():
        names |= {name} if selected.issuperset([name, *inner]) else selected.intersection(inner)
    state = _take_entries(model["state"], names)
    owners = selected.union(*map(list_prefixes, state))
    model = model | {"state": state, "selected": [path for path in layers if path in owners]}
    nodes = walk_nodes(*state.values(), *(optimizer["state"].values() if optimizer else ()))
    used = {node.get("name") for node in nodes}
    tensors = {name: tensor for name, tensor in stored.tensors.items() if name in used}
    return Stored(stored.contents | {"model": model}, tensors)


def _take_entries(state: dict[str, Node], names: Collection[str]) -> dict[str, Node]:
    """The entries of `state` in `names`. A reference to a node that is left out becomes a copy."""
    nodes = [node for node in walk_nodes(*state.values()) if "name" in node]
    definitions = {node["name"]: node for node in reversed(nodes) if node["kind"] != "same"}
    defined: set[str] = set()

    def resolve(node: Node) -> Node:
        if not isinstance(node, dict) or "name" not in node:
            return node
        if node["name"] in defined and node["kind"] != "parameter":
            return {"kind": "same", "name": node["name"]}
        defined.add(node["name"])
        return map_children(definitions[node["name"]], resolve)

    inner = {name: node for name, node in definitions.items() if name not in state}
    return {name: resolve(node) for name, node in (state | inner).items() if name in names}
