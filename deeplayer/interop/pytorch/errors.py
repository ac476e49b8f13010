"""The error of an exchange of weights."""

from collections.abc import Sequence


class StateDictError(ValueError):
    """A state dict is damaged, or does not fit the model. `problems` has each mismatch."""

    def __init__(self, summary: str, problems: Sequence[str] = ()) -> None:
        super().__init__("\n  ".join([summary, *problems]))
        self.problems = list(problems)
