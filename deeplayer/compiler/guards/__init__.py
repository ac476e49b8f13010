"""Guards: a plan is replayed only while the Python values that its trace read are unchanged."""

from deeplayer.compiler.guards.errors import ReplayError
from deeplayer.compiler.guards.recording import strict

__all__ = ["ReplayError", "strict"]
