"""A model given by its `body`."""

import copy
import time
from abc import ABCMeta
from typing import TYPE_CHECKING, Any, ClassVar, Generic

from . import calls
from .composite import Wrapper
from .describe import call
from .layer import Layer, require_layer
from .trees import flatten
from .values import renew
from .variables import I, O, dI, dO
from .widths import Widths, widths_of


def _holds_a_layer(value: object) -> bool:
    return any(isinstance(part, Layer) for part in (value, *flatten(value)[0]))


class _CopiesBody(ABCMeta):
    # In the metaclass, since copying and unpickling call __new__ and must not draw new weights.
    if not TYPE_CHECKING:

        def __call__(cls, *arguments, **keywords):
            learner = cls.__new__(cls)
            # Reading `__annotations__` would evaluate names that may not be imported.
            names = [name for name in dir(cls) if not name.startswith("__")]
            members = {name: getattr(cls, name, None) for name in names}
            shared = {name: value for name, value in members.items() if _holds_a_layer(value)}
            if shared:
                # One copy for all of them, so that a named part stays the one inside the body.
                memo = {}
                vars(learner).update(copy.deepcopy(shared, memo))
                memo.pop(id(memo), None)  # deepcopy's own list of the originals
                owners = [base for base in cls.__mro__ if not shared.keys().isdisjoint(vars(base))]
                created_at = min(getattr(base, "_created_at", cls._created_at) for base in owners)
                renew(list({id(made): made for made in memo.values()}.values()), created_at)
            learner.__init__(*arguments, **keywords)
            if not hasattr(learner, "body"):
                raise TypeError(f"{cls.__name__} needs a `body`, in the class or in __init__")
            require_layer(learner.body)
            return learner


class Learner(
    Wrapper[I, O, Any, Any, dI, dO], Generic[I, O, dI, dO], metaclass=_CopiesBody, replayable=True
):
    """A layer that does what its `body` does. `Learner[Input, Output]` also checks the body's type.

    A `body` in the class is copied for each instance, and weights that were not trained or
    assigned are drawn afresh. A `body` set in `__init__` is used as it is.

    >>> import deeplayer as dl
    >>> class Net(dl.Learner[dl.Matrix, dl.Matrix]):
    ...     body = dl.Dense(4, 8) >> dl.Tanh() >> dl.Dense(8, 2)
    >>> Net()
    Net(Dense(4, 8) >> Tanh() >> Dense(8, 2))
    """

    body: Layer[I, O, Any, Any, dI, dO]
    _created_at: ClassVar[int] = 0

    def __init_subclass__(cls, **keywords: Any) -> None:
        super().__init_subclass__(**keywords)
        cls._created_at = time.perf_counter_ns()

    def children(self) -> tuple[Layer, ...]:
        return (self.body,)

    def widths(self) -> Widths:
        return widths_of(self.body)

    def apply(self, x: I, /) -> O:
        result: O = calls.apply(self.body, "", x)
        return result

    def inspectable_apply(self, x: I, /) -> tuple[O, Any]:
        return calls.inspectable_apply(self.body, "", x)

    def adjustment(self, x: I, aux: Any, gradient: dO, /) -> tuple[Any, dI]:
        return calls.adjustment(self.body, "", x, aux, gradient)

    def parameter_adjustment(self, x: I, aux: Any, gradient: dO, /) -> Any:
        return calls.parameter_adjustment(self.body, "", x, aux, gradient)

    def backprop(self, x: I, aux: Any, gradient: dO, /) -> dI:
        result: dI = calls.backprop(self.body, "", x, aux, gradient)
        return result

    def __repr__(self) -> str:
        return call(type(self).__name__, [repr(self.body)])
