"""What the estimators share."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from sklearn.utils import check_random_state

import deeplayer as dl
from deeplayer.backend.random import preserve_stream
from deeplayer.rbm.checks import is_probability


@contextmanager
def use_seed(random_state: Any) -> Iterator[None]:
    """Draw from a stream that `random_state` starts, and leave the user's stream where it was."""
    with preserve_stream():
        dl.seed(int(check_random_state(random_state).randint(2**31)))
        yield


def is_within_unit_range(X: Any) -> bool:
    return bool(is_probability(X.min()) and is_probability(X.max()))
