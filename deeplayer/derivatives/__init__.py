"""NumPy on tracers, forward and reverse rules, `Derived` and the transforms."""

# Importing these fills the tables of NumPy's functions and of derivative rules.
from deeplayer.derivatives import scan_rules  # noqa: F401
from deeplayer.derivatives.frontend import (  # noqa: F401
    assignment,
    conversions,
    creation,
    elementwise,
    indexing,
    joining,
    linalg,
    products,
    reductions,
    shapes,
    special,
)
from deeplayer.derivatives.rules import attention, images, linear, sequences  # noqa: F401
