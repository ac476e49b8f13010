"""`config.json`, read with checks."""

from __future__ import annotations

import json
import math
from collections.abc import Callable, Collection
from functools import partial
from pathlib import Path
from typing import Any

from deeplayer.interop.huggingface.errors import PretrainedModelError
from deeplayer.layers.activations import GELU, ReLU, SiLU, Tanh
from deeplayer_protocols import Layer

_ACTIVATIONS: dict[str, Callable[[], Layer]] = {
    **dict.fromkeys(["gelu", "gelu_python"], GELU),
    **dict.fromkeys(
        ["gelu_new", "gelu_fast", "gelu_pytorch_tanh"], partial(GELU, approximate=True)
    ),
    **dict.fromkeys(["silu", "swish"], SiLU),
    "relu": ReLU,
    "tanh": Tanh,
}


def read_json(path: Path) -> dict[str, Any]:
    try:
        content = json.loads(path.read_bytes())
    except (ValueError, RecursionError) as error:
        raise PretrainedModelError(f"{path.name} is not JSON: {error}") from None
    if not isinstance(content, dict):
        raise PretrainedModelError(f"{path.name} must hold a JSON object")
    return content


class Config:
    """Each getter takes the default that transformers has, and uses it for null too."""

    def __init__(self, settings: dict[str, Any]) -> None:
        self.settings = settings

    def get(self, name: str, default: Any, is_valid: Callable[[Any], bool], expected: str) -> Any:
        value = default if self.settings.get(name) is None else self.settings[name]
        if not is_valid(value):
            raise PretrainedModelError(
                f"config.json has {name}={value!r}, which is not supported; expected {expected}"
            )
        return value

    def get_size(self, name: str, default: int | None = None) -> int:
        return int(
            self.get(name, default, lambda x: type(x) is int and x > 0, "a positive integer")
        )

    def get_number(self, name: str, default: float | None = None) -> float:
        def is_valid(x: Any) -> bool:
            return type(x) in (int, float) and 0 <= x < math.inf

        return float(self.get(name, default, is_valid, "a finite number from 0 up"))

    def get_flag(self, name: str, default: bool) -> bool:
        return bool(self.get(name, default, lambda x: x in (True, False), "true or false"))

    def get_choice(self, name: str, default: Any, choices: Collection[Any]) -> Any:
        return self.get(name, default, list(choices).__contains__, " or ".join(map(repr, choices)))

    def require_unset(self, *names: str) -> None:
        for name in names:
            self.get(name, None, lambda x: not x, "null")

    def create_activation(self, name: str, default: str) -> Layer:
        return _ACTIVATIONS[self.get_choice(name, default, _ACTIVATIONS)]()
