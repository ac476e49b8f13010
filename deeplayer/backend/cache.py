"""Where compiled code and tuning choices are kept between processes."""

from __future__ import annotations

import os
from pathlib import Path


def get_cache_directory() -> Path:
    """It may not exist yet, or be writable."""
    if chosen := os.environ.get("DEEPLAYER_CACHE_DIR"):
        return Path(chosen).expanduser()
    from platformdirs import user_cache_path

    return user_cache_path("deeplayer")
