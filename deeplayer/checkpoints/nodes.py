"""Traversing and renaming the nodes of a stored model's description."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

from deeplayer.backend.arrays import Array
from deeplayer.checkpoints.capture import Node
from deeplayer_protocols.trees import dotted


class Stored(NamedTuple):
    """A file's `contents` and tensors."""

    contents: dict[str, Any]
    tensors: dict[str, Array]


def map_children(node: Node, function: Callable[[Node], Node]) -> Node:
    """A copy of `node`, with `function` applied to each node directly inside it."""
    if not isinstance(node, dict):
        return node
    children: dict[str, Any] = {
        field: list(map(function, node[field])) for field in ("keys", "items") if field in node
    }
    if node["kind"] == "object":
        children["state"] = {name: function(child) for name, child in node["state"].items()}
    elif "state" in node:
        children["state"] = function(node["state"])
    return node | children


def walk_nodes(*nodes: Node) -> Iterator[Node]:
    """Each node that has a `kind`, at any depth, parents first."""
    for node in nodes:
        if isinstance(node, dict):
            yield node
            children: list[Node] = []
            map_children(node, children.append)
            yield from walk_nodes(*children)


def list_prefixes(name: str) -> list[str]:
    """A dotted name and each of its prefixes, from the longest down to the empty one."""
    parts = name.split(".")
    return [".".join(parts[:length]) for length in range(len(parts), -1, -1)]


def replace_prefix(name: str, replacements: Mapping[str, str]) -> str:
    """`name` with its longest prefix among the keys of `replacements` replaced."""
    prefix = next((each for each in list_prefixes(name) if each in replacements), None)
    return name if prefix is None else dotted(replacements[prefix], name[len(prefix) :].lstrip("."))


def rename_paths(stored: Stored, replacements: Mapping[str, str]) -> Stored:
    """Apply `replace_prefix` to every layer path and name."""

    def rename(name: str) -> str:
        return replace_prefix(name, replacements)

    def rename_node(node: Node) -> Node:
        if not isinstance(node, dict):
            return node
        names = {field: rename(node[field]) for field in ("name", "path") if field in node}
        return map_children(node, rename_node) | names

    model, optimizer = dict(stored.contents["model"]), stored.contents["optimizer"]
    model["state"] = {rename(name): rename_node(node) for name, node in model["state"].items()}
    model["layers"] = {
        rename(path): layer | ({"tied": rename(layer["tied"])} if "tied" in layer else {})
        for path, layer in model["layers"].items()
    }
    if "forks" in model:
        model["forks"] = {rename(path): classes for path, classes in model["forks"].items()}
    if "selected" in model:
        model["selected"] = list(map(rename, model["selected"]))
    if optimizer is not None:
        optimizer = optimizer | {
            "trains": optimizer["trains"] and list(map(rename, optimizer["trains"])),
            "state": {name: rename_node(node) for name, node in optimizer["state"].items()},
        }
    tensors = {rename(name): tensor for name, tensor in stored.tensors.items()}
    return Stored(stored.contents | {"model": model, "optimizer": optimizer}, tensors)
