"""When and where a run saves itself."""

from __future__ import annotations

from dataclasses import KW_ONLY, dataclass
from typing import Any

from deeplayer.backend.selection import Globs
from deeplayer.backend.validation import checked, whole_number
from deeplayer.checkpoints.atomic import PathLike
from deeplayer.checkpoints.saving import convert_to_json


@dataclass(frozen=True)
class Checkpoint:
    """Makes `fit` or `pretrain` save to `path`, and go on from there if the file exists.

    It saves at the end, and whenever one of the intervals is up: with none given, after each epoch.
    A resumed run ends on the bits of an unbroken one. `resume=False` starts afresh and overwrites.
    A plain path as `checkpoint=` means `Checkpoint(path)`. Another run's file is refused, with
    each difference named; `ignore` lists the names, or globs, of differences to accept.

    >>> import deeplayer as dl
    >>> checkpoint = dl.Checkpoint("run.safetensors", every_seconds=600)
    """

    path: PathLike
    _: KW_ONLY
    every_epochs: int | None = None
    every_steps: int | None = None
    every_seconds: float | None = None
    resume: bool = True
    metadata: Any = None
    ignore: Globs = ()

    def __post_init__(self) -> None:
        for name in ("every_epochs", "every_steps"):
            if getattr(self, name) is not None:
                whole_number(getattr(self, name), name, 1)
        if self.every_seconds is not None:
            checked("every_seconds", self.every_seconds, positive=True)
        elif self.every_epochs is None and self.every_steps is None:
            object.__setattr__(self, "every_epochs", 1)
        convert_to_json(self.metadata)
        globs = (self.ignore,) if isinstance(self.ignore, str) else tuple(self.ignore)
        object.__setattr__(self, "ignore", globs)
