"""Several layers on one input."""

from abc import abstractmethod
from collections.abc import Callable, Sequence
from functools import reduce
from typing import Any, Generic, TypeVar

from . import calls
from .composite import Composite
from .errors import LayerError, StructureError, locate
from .layer import Layer, require_layer
from .trees import outline
from .values import add
from .variables import O2, O3, I, O, dI, dO, dO2, dO3
from .widths import Widths, find_common_layout, widths_in_parallel, widths_of
from .wrapping import fuse_pass

T = TypeVar("T")
Kept = tuple[tuple[Any, ...], tuple[Any, ...]]
"""The output and the auxiliary data of each branch."""


class Fork(Composite[I, O, tuple[Any, ...], Kept, dI, dO], Generic[I, O, dI, dO]):
    """Applies each of `branches` to the input, and combines their outputs by a fixed rule.

    Write `combine` and `distribute`. The input's gradient is the sum of the branches'.
    """

    def __init__(self, *branches: Layer[I, Any, Any, Any, dI, Any]) -> None:
        if not branches:
            raise LayerError(f"{type(self).__name__} needs at least one branch")
        for branch in branches:
            require_layer(branch)
        self.branches: tuple[Layer, ...] = branches
        self.widths()

    @abstractmethod
    def combine(self, outputs: tuple[Any, ...], /) -> O:
        """Make one result from the branches' outputs."""

    @abstractmethod
    def distribute(self, outputs: tuple[Any, ...], gradient: dO, /) -> Sequence[Any]:
        """Turn the result's gradient into one for each branch's output."""

    def children(self) -> tuple[Layer, ...]:
        return self.branches

    def widths(self) -> Widths:
        layout = find_common_layout(self.branches, "input")
        return Widths(widths_in_parallel(self.branches, "input"), input_layout=layout)

    @fuse_pass
    def apply(self, x: I, /) -> O:
        branches = self.named_children()
        return self._combine_outputs(
            tuple(calls.apply(branch, path, x) for path, branch in branches)
        )

    @fuse_pass
    def inspectable_apply(self, x: I, /) -> tuple[O, Kept]:
        pairs = [calls.inspectable_apply(b, path, x) for path, b in self.named_children()]
        outputs, auxiliaries = zip(*pairs, strict=True)
        return self._combine_outputs(outputs), (outputs, auxiliaries)

    @fuse_pass
    def adjustment(self, x: I, aux: Kept, gradient: dO, /) -> tuple[tuple[Any, ...], dI]:
        pairs = self._backward(calls.adjustment, x, aux, gradient)
        adjustments, gradients = zip(*pairs, strict=True)
        return adjustments, reduce(add, gradients)

    @fuse_pass
    def parameter_adjustment(self, x: I, aux: Kept, gradient: dO, /) -> tuple[Any, ...]:
        return tuple(self._backward(calls.parameter_adjustment, x, aux, gradient))

    @fuse_pass
    def backprop(self, x: I, aux: Kept, gradient: dO, /) -> dI:
        total: dI = reduce(add, self._backward(calls.backprop, x, aux, gradient))
        return total

    def _combine_outputs(self, outputs: tuple[Any, ...]) -> O:
        try:
            return self.combine(outputs)
        except ValueError as error:
            raise locate(error, self)  # noqa: B904 (locate keeps the cause)

    def _backward(self, call: Callable[..., T], x: I, aux: Kept, gradient: dO) -> list[T]:
        parts = zip(self.named_children(), aux[1], self.distribute(aux[0], gradient), strict=True)
        return [call(branch, path, x, own, part) for (path, branch), own, part in parts]


class Branches(Fork[I, Any, dI, Any], Generic[I, dI], replayable=True):
    """Gives the tuple of its branches' outputs.

    >>> import deeplayer as dl, numpy as np
    >>> heads = dl.Branches(dl.Dense(4, 2), dl.Dense(4, 3))
    >>> [output.shape for output in heads(np.ones((5, 4)))]
    [(5, 2), (5, 3)]
    """

    def combine(self, outputs: tuple[Any, ...], /) -> tuple[Any, ...]:
        return outputs

    def distribute(self, outputs: tuple[Any, ...], gradient: Any, /) -> Sequence[Any]:
        if not isinstance(gradient, tuple | list) or len(gradient) != len(outputs):
            raise StructureError(
                f"the gradient must be a tuple of {len(outputs)}, not {outline(gradient)}"
            )
        return gradient


class Combinator(
    Composite[I, O, tuple[Any, Any, Any], Any, dI, dO], Generic[I, O, dI, dO], replayable=True
):
    """`rule((left(x), right(x)))`: two branches on one input, and your own way to combine them.

    The rule is any layer that takes a pair, so it may have parameters too. The adjustment is the
    triple of `left`'s, `right`'s and `rule`'s.

    >>> import deeplayer as dl, numpy as np
    >>> difference = dl.Lambda(lambda pair: pair[0] - pair[1], lambda pair, g: (g, -g))
    >>> dl.Combinator(dl.Dense(4, 2), dl.Dense(4, 2), difference)(np.ones((5, 4))).shape
    (5, 2)
    """

    def __init__(
        self,
        left: Layer[I, O2, Any, Any, dI, dO2],
        right: Layer[I, O3, Any, Any, dI, dO3],
        rule: Layer[tuple[O2, O3], O, Any, Any, tuple[dO2, dO3], dO],
    ) -> None:
        require_layer(rule)
        self._both: Branches = Branches(left, right)
        self.rule: Layer = rule

    @property
    def left(self) -> Layer:
        return self._both.branches[0]

    @property
    def right(self) -> Layer:
        return self._both.branches[1]

    def children(self) -> tuple[Layer, ...]:
        return self.left, self.right, self.rule

    def widths(self) -> Widths:
        return self._both.widths()._replace(output=widths_of(self.rule).output)

    @fuse_pass
    def apply(self, x: I, /) -> O:
        result: O = calls.apply(self.rule, "2", self._both.apply(x))
        return result

    @fuse_pass
    def inspectable_apply(self, x: I, /) -> tuple[O, Any]:
        pair, kept = self._both.inspectable_apply(x)
        result, aux = calls.inspectable_apply(self.rule, "2", pair)
        return result, (kept, aux)

    @fuse_pass
    def adjustment(self, x: I, aux: Any, gradient: dO, /) -> tuple[tuple[Any, Any, Any], dI]:
        kept, own = aux
        rule, gradients = calls.adjustment(self.rule, "2", kept[0], own, gradient)
        (left, right), total = self._both.adjustment(x, kept, gradients)
        return (left, right, rule), total

    @fuse_pass
    def backprop(self, x: I, aux: Any, gradient: dO, /) -> dI:
        kept, own = aux
        gradients = calls.backprop(self.rule, "2", kept[0], own, gradient)
        total: dI = self._both.backprop(x, kept, gradients)
        return total
