"""The lowering that was chosen for each tunable node: in this process, on disk, in a checkpoint.

A key is a digest of the card, the libraries' versions, the precision and the node.
"""

from __future__ import annotations

import contextlib
import os
from collections.abc import Mapping

from deeplayer.backend import threads
from deeplayer.backend.cache import get_cache_directory

_settled: dict[str, str] = {}
_provisional: dict[str, str] = {}  # The fixed rule's choices, which a measurement may replace.


def is_tuning_enabled() -> bool:
    return os.environ.get("DEEPLAYER_AUTOTUNE") != "0"


def find_choice(key: str) -> str | None:
    """The choice that holds for the rest of this process, if there is one."""
    if key not in _settled and is_tuning_enabled():
        with contextlib.suppress(OSError, UnicodeError):
            name, terminator, _ = (
                (get_cache_directory() / "tuning" / key).read_text().partition("\n")
            )
            if terminator:  # Otherwise the file is still being written.
                _settled[key] = name
    return _settled.get(key)


def store_choice(key: str, name: str) -> None:
    """Keep a measured choice, on disk too if the cache can be written."""
    _settled[key] = name
    with contextlib.suppress(OSError):
        directory = get_cache_directory() / "tuning"
        directory.mkdir(parents=True, exist_ok=True)
        (directory / key).write_text(f"{name}\n")


def record_use(key: str, name: str, is_final: bool) -> None:
    """Note the choice that a program was built with."""
    (_settled if is_final or key in _settled else _provisional)[key] = name


def export_choices() -> dict[str, str]:
    """Every choice in use, for a checkpoint. None changes afterwards, so this run goes on with the
    same bits as one that resumes from that checkpoint."""
    _settled.update(_provisional | _settled)
    _provisional.clear()
    return dict(_settled)


def import_choices(choices: Mapping[str, str]) -> None:
    """Use a checkpoint's choices. Plans that were built with others are discarded."""
    in_use = _provisional | _settled
    _settled.update(choices)
    if any(in_use.get(key, name) != name for key, name in choices.items()):
        threads.discard_plans()
