"""`add_lora` and `merge_lora`."""

from __future__ import annotations

from collections.abc import Iterable
from typing import TYPE_CHECKING, Any

from deeplayer.backend.models import walk
from deeplayer.backend.parameter import Parameter
from deeplayer.backend.selection import Globs, match_glob, select_names
from deeplayer.backend.validation import checked, whole_number
from deeplayer.editing.low_rank import LoRA, LowRank
from deeplayer.editing.reparametrize import attach_transforms, list_parameters
from deeplayer.editing.reparametrized import Reparametrized
from deeplayer.editing.traversal import list_held, map_layers, replace_held
from deeplayer_protocols import Frozen, Layer, LayerError, training
from deeplayer_protocols.function import is_fixed
from deeplayer_protocols.layer import require_layer


def add_lora(
    model: Layer, rank: int, select: Globs = "*.weight", *, alpha: float | None = None
) -> Any:
    """A model whose selected weights W are W + (alpha / rank) · B · A, and only A and B train.

    `select` holds globs over the names in `dl.state`; vectors among its matches are skipped, and
    "*.weight" includes the projections of attention. B starts at zero, and `alpha` is `rank` by
    default. The frozen weights are shared with `model`.

    >>> import deeplayer as dl
    >>> tuned = dl.add_lora(dl.Dense(64, 64) >> dl.ReLU() >> dl.Dense(64, 2), 4, select="0")
    >>> {name: value.shape for name, value in dl.parameters(tuned).items()}
    {'0.lora_weight.a': (4, 64), '0.lora_weight.b': (64, 4)}
    """
    require_layer(model)
    rank = whole_number(rank, "rank", 1)
    scale = 1.0 if alpha is None else checked("alpha", alpha, positive=True) / rank
    named = list_parameters(model)
    names = select_names(named, _add_projections(list(named), select))
    weights = dict.fromkeys(named[name] for name in names if len(named[name].shape) > 1)
    if not weights:
        raise LayerError(f"select={select!r} matches only vectors, such as {names[0]!r}, no matrix")
    factors: dict[Parameter, Layer] = {weight: LowRank(weight, rank, scale) for weight in weights}
    factor_ids = set(map(id, factors.values()))
    constants: dict[int, list[Any]] = {}

    def freeze(layer: Layer) -> Layer:
        if isinstance(layer, Frozen):  # All inside is frozen by now, but for new factors.
            has_factors = any(id(part) in factor_ids for _, part in walk(layer))
            return layer.inner if has_factors or isinstance(layer, _Base) else layer
        if not list_held(layer, Layer) and not layer.children():
            return layer if is_fixed(layer) and not list_held(layer, Parameter) else _Base(layer)
        own = [held for _, held in list_held(layer, Parameter) if held.trainable]
        for held in own:
            constants.setdefault(id(held), [_Constant.wrap(held.value, trainable=False)])
        return replace_held(layer, constants) if own else layer

    return attach_transforms(model, factors, LoRA, freeze)


def _add_projections(names: list[str], select: Globs) -> Globs:
    """Extend each "*.weight" to names such as `in_proj_weight`, where the model has them."""
    globs: list[str] = []
    for glob in [select] if isinstance(select, str) or not isinstance(select, Iterable) else select:
        forms = [glob]
        if isinstance(glob, str) and glob.endswith("*.weight"):
            forms.append(glob.removesuffix(".weight") + "_proj_weight")
            forms = [form for form in forms if match_glob(names, form.removeprefix("!"))] or [glob]
        globs += forms
    return globs


def merge_lora(model: Layer) -> Any:
    """The model with each low-rank update added to a copy of its weight, and the rest unfrozen.

    It has the structure, the names and the speed of the model that `add_lora` was given.

    >>> import deeplayer as dl
    >>> dl.merge_lora(dl.add_lora(dl.Dense(64, 64) >> dl.ReLU(), 4))
    Dense(64, 64) >> ReLU()
    """
    require_layer(model)
    if not any(isinstance(part, LowRank) for _, part in walk(model)):
        raise LayerError("the model has no low-rank updates to merge; pass the result of add_lora")
    merged: dict[Parameter, Parameter] = {}  # By the old one, so that ties remain.

    def merge(path: str, layer: Layer) -> Layer:
        if isinstance(layer, _Base):
            return layer.inner
        own = [held for _, held in list_held(layer, _Constant)]
        if own:
            for held in own:
                merged.setdefault(held, Parameter.wrap(held.value))
            return replace_held(layer, {id(held): [merged[held]] for held in own})
        if not isinstance(layer, Reparametrized) or not _has_factors(layer):
            return layer
        with training(False):
            weights = layer.compute_weights()
        old = layer.get_parameters().values()
        for held, weight in zip(old, weights, strict=True):
            merged.setdefault(held, Parameter(weight, dtype=held.dtype, trainable=held.trainable))
        return layer.substitute([merged[held] for held in old])

    return map_layers(model, merge)


def _has_factors(layer: Reparametrized) -> bool:
    return any(isinstance(part, LowRank) for _, part in walk(layer.transforms))


class _Base(Frozen):
    """A layer that `add_lora` froze. A layer that holds it can still read its attributes."""

    if not TYPE_CHECKING:

        def __getattr__(self, name):
            if name.startswith("_") or "inner" not in vars(self):
                raise AttributeError(name)
            return getattr(self.inner, name)


class _Constant(Parameter):
    """A frozen view of a parameter whose holder cannot be frozen, since it holds layers too."""
