"""What a model's state dict holds, under the model's own names."""

from __future__ import annotations

from typing import Any, NamedTuple

from deeplayer.backend.devices import is_array
from deeplayer.backend.models import walk
from deeplayer.backend.parameter import Parameter
from deeplayer.interop.pytorch.errors import StateDictError
from deeplayer.layers.attention import CrossAttention, SelfAttention
from deeplayer.layers.recurrent import GRU, LSTM
from deeplayer.layers.recurrent_ends import Bidirectional
from deeplayer_protocols import Layer, named_leaves, ties
from deeplayer_protocols.errors import brief
from deeplayer_protocols.function import is_fixed
from deeplayer_protocols.layer import require_layer
from deeplayer_protocols.trees import dotted
from deeplayer_protocols.watch import sublayers

COUNTER = "num_batches_tracked"
"""PyTorch's batch normalisation counts its batches, and uses the count only if momentum=None."""


class Entry(NamedTuple):
    """One array at one path. `key` is PyTorch's name for it within its layer."""

    path: str
    key: str
    layer: Layer
    holder: Any  # a Parameter, or a plain array

    @property
    def name(self) -> str:
        return dotted(self.path, self.key)

    @property
    def array(self) -> Any:
        return self.holder.value if isinstance(self.holder, Parameter) else self.holder

    def __str__(self) -> str:
        where = f" at stage {self.path}" if self.path else ""
        return f"the {self.key} of {brief(self.layer, 60)}{where}"


def entries(model: Layer) -> list[Entry]:
    """Each array in pipeline order. As in PyTorch, a tied one comes once for each of its paths."""
    require_layer(model)
    layers = list(ties.walk(model))
    listed = {id(layer) for _, layer in layers}
    layers += [(p, x) for p, x in walk(model) if isinstance(x, Layer) and id(x) not in listed]
    # PyTorch keeps both directions in one module.
    modules = {
        dotted(path, name): path
        for path, layer in layers
        if isinstance(layer, Bidirectional) and _has_pytorch_layout(path, layer)
        for name, _ in layer.named_children()
    }
    return [
        Entry(modules.get(path, path), _in_pytorch(layer, key), layer, holder)
        for path, layer in layers
        for key, holder in _own_arrays(path, layer)
    ]


def _has_pytorch_layout(path: str, layer: Bidirectional[Any]) -> bool:
    """Whether both branches are recurrent layers, frozen or wrapped ones included."""
    first, second = (
        [part for path, part in ties.walk(branch) if not path][-1] for branch in layer.branches
    )
    if is_recurrent(first) and getattr(first, "reverse", False):
        raise StateDictError(
            f"the Bidirectional{f' at stage {path}' if path else ''} has its reversed layer "
            "first, but PyTorch puts the forward features first; swap its two layers"
        )
    return is_recurrent(first) and is_recurrent(second)


def is_recurrent(layer: Layer) -> bool:
    return isinstance(layer, LSTM | GRU)


def _in_pytorch(layer: Layer, key: str) -> str:
    if is_recurrent(layer) and key.endswith(("_ih", "_hh")):
        return f"{key}_l0_reverse" if getattr(layer, "reverse", False) else f"{key}_l0"
    is_attention = isinstance(layer, SelfAttention | CrossAttention)
    return key.replace("out_proj_", "out_proj.") if is_attention else key


def _own_arrays(path: str, layer: Layer) -> list[tuple[str, Any]]:
    is_users = not type(layer).__module__.startswith(("deeplayer.", "deeplayer_protocols."))
    found = [
        (key, leaf)
        for name, attribute in vars(layer).items()
        if not isinstance(attribute, Layer)
        for key, leaf in named_leaves(attribute, name)
        if isinstance(leaf, Parameter) or (is_users and name[0] != "_" and _is_numeric(leaf))
    ]
    if is_users and not (found or is_fixed(layer) or sublayers(layer)):
        raise StateDictError(
            f"{brief(layer)}{f' at stage {path}' if path else ''} learns, but its weights "
            "cannot be found: keep them in dl.Parameters, or in arrays with public names"
        )
    return found


def _is_numeric(leaf: Any) -> bool:
    return is_array(leaf) and leaf.dtype.kind in "biuf"
