"""`Guard`: whether everything that a trace read from Python is still as it was."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from deeplayer.compiler.guards.checks import Check, WeakValue
from deeplayer.compiler.guards.table import Table


class Guard:
    def __init__(self, checks: Sequence[Check], roots: object = None) -> None:
        self._checks, self._roots = checks, roots
        self._compile()

    def holds(self) -> bool:
        return self._compare() or self._revalidate()

    def _revalidate(self) -> bool:
        """Compare by value: an equal number, or an attribute that was not read, is no change."""
        owners = [reference() for reference in self._owners]
        if any(owner is None for owner in owners) or not _are_unchanged(self._checks):
            return False
        self._checks = [type(old)(old.holder, old.names, old.origin) for old in self._checks]
        self._compile()
        return True

    def _compile(self) -> None:
        checks, table = self._checks, Table()
        in_python = [check for check in checks if not check.add_to(table)]
        owners = {id(owner): owner for check in checks for owner in check.weaken()}.values()
        self._owners = [WeakValue(owner) for owner in owners]
        compare = table.compile(owners, checks)
        self._compare: Callable[[], bool] = (
            (lambda: compare() and _are_unchanged(in_python)) if in_python else compare
        )


def _are_unchanged(checks: Sequence[Check]) -> bool:
    return not any(check.find_changed_keys() for check in checks)
