"""Layers made of layers."""

from abc import abstractmethod
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, ClassVar, Generic, cast

from .errors import StructureError
from .layer import Layer
from .ties import MovesChildren
from .trees import outline
from .variables import A, I, O, X, dI, dO
from .widths import DerivedWidths


class Composite(MovesChildren, DerivedWidths, Layer[I, O, A, X, dI, dO]):
    """A layer whose parameters are those of its children.

    Write `children`, `inspectable_apply` and `adjustment`. The adjustment is a tuple with one entry
    for each child, unless `split` and `join` say otherwise. A layer that stands at several places,
    at any depth, is one set of weights: `move` sums its adjustments and moves it once.
    """

    _is_composite: ClassVar[bool] = True

    @abstractmethod
    def children(self) -> tuple[Layer, ...]:
        """Return the layers that this one is made of, in order."""

    def split(self, adjustment: A, /) -> list[tuple[Layer, Any]]:
        """Pair each child with its part of `adjustment`."""
        children = self.children()
        if not isinstance(adjustment, tuple | list) or len(adjustment) != len(children):
            raise StructureError(
                f"the adjustment must be a tuple of {len(children)}, one entry for each layer, "
                f"not {outline(adjustment)}"
            )
        return list(zip(children, adjustment, strict=True))

    def join(self, adjustments: Sequence[Any], /) -> A:
        """Undo `split`: make this layer's adjustment from one for each child."""
        return cast(A, tuple(adjustments))

    def _check_children(self) -> None:
        """Redo what the constructor derived from the children, after they have been replaced."""
        self.widths()

    if TYPE_CHECKING:

        def move(self, adjustment: A, /) -> None: ...


class Wrapper(Composite[I, O, A, X, dI, dO], Generic[I, O, A, X, dI, dO]):
    """A composite around one layer, `inner`, whose adjustment and parameter names it shares."""

    inner: Layer

    def children(self) -> tuple[Layer, ...]:
        return (self.inner,)

    def named_children(self) -> list[tuple[str, Layer]]:
        return [("", child) for child in self.children()]

    def split(self, adjustment: A, /) -> list[tuple[Layer, Any]]:
        return [(self.children()[0], adjustment)]

    def join(self, adjustments: Sequence[Any], /) -> A:
        adjustment: A = adjustments[0]
        return adjustment
