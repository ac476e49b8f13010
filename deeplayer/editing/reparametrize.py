"""`reparametrize`: compute a weight from its parameter, wherever a model uses it."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

from deeplayer.backend.models import walk
from deeplayer.backend.parameter import Parameter
from deeplayer.backend.selection import suggest_names
from deeplayer.editing.reparametrized import Reparametrized
from deeplayer.editing.traversal import list_held, map_rebuilt_layers
from deeplayer_protocols import Lambda, Layer, LayerError, Learner
from deeplayer_protocols.layer import require_layer


def reparametrize(layer: Layer, name: str, transform: Layer | Callable[[Any], Any]) -> Any:
    """A layer that computes with `transform(value)` in place of the parameter `name`.

    `name` is as in `dl.parameters`, so it may be dotted, and every use of a tied parameter changes.
    `transform` is a NumPy function, whose gradient is derived, or a layer, whose own parameters
    train too. The result shares its parameters with `layer`, which is left as it was.

    >>> import deeplayer as dl, numpy as np
    >>> positive = dl.reparametrize(dl.Dense(3, 2, bias=False), "weight", np.exp)
    >>> bool((positive(np.eye(3)) > 0).all())
    True
    """
    require_layer(layer)
    parameters = list_parameters(layer)
    if name not in parameters:
        raise LayerError(f"no Parameter is named {name!r}; {suggest_names(parameters, str(name))}")
    if isinstance(transform, type) or not callable(transform):
        raise TypeError(f"transform must be a function or a layer, got {transform!r}")
    as_layer = transform if isinstance(transform, Layer) else Lambda(transform)
    return attach_transforms(layer, {parameters[name]: as_layer}, Reparametrized)


def list_parameters(model: Layer) -> dict[str, Parameter]:
    """Each parameter under its name in `dl.state`, and under its name in each other holder."""
    parts = list(walk(model))
    named = {path: part for path, part in parts if isinstance(part, Parameter)}
    for path, layer in parts:
        for name, parameter in list_held(layer, Parameter) if isinstance(layer, Layer) else ():
            named.setdefault(f"{path}.{name}".lstrip("."), parameter)
    return named


def attach_transforms(
    model: Layer,
    transforms: Mapping[Parameter, Layer],
    wrap: Callable[[Layer, dict[str, Layer]], Layer],
    finish: Callable[[Any], Layer] = lambda layer: layer,
) -> Any:
    """Put `wrap(holder, transforms by name)` in place of each holder of the given parameters.

    Every layer first goes through `finish`.
    """
    # A new transform follows those that a layer already has, so it goes around their wrapper.
    wrapped = {id(part.base) for _, part in walk(model) if isinstance(part, Reparametrized)}

    def attach(path: str, original: Layer, rebuilt: Layer) -> Layer:
        holder = original.base if isinstance(original, Reparametrized) else original
        # A Learner only names parameters that its body uses.
        is_user = id(original) not in wrapped and not isinstance(original, Learner)
        held = list_held(holder, Parameter) if is_user else []
        own = {name: transforms[parameter] for name, parameter in held if parameter in transforms}
        return wrap(finish(rebuilt), own) if own else finish(rebuilt)

    return map_rebuilt_layers(model, attach)
