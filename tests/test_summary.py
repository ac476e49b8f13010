import gc
import weakref

import numpy as np
import pytest

import deeplayer as dl
from tests.protocols.scalars import Scale


def test_each_stage_has_its_shape_size_and_state():
    class Net(dl.Learner):
        tied = dl.Dense(18, 18)
        body = (
            (dl.Conv2d(1, 2, 3) >> dl.MaxPool2d(2)).frozen()
            >> dl.Flatten()
            >> dl.Repeat(tied >> dl.Tanh(), 3)
            >> tied
        )

    model = Net()
    table = dl.summary(model, np.ones((5, 1, 8, 8)))
    assert [(s.path, s.output, s.parameters, s.frozen, s.tied) for s in table.stages] == [
        ("0", "(5, 2, 3, 3)", 20, True, False),
        ("0.0", "(5, 2, 6, 6)", 20, True, False),
        ("0.1", "(5, 2, 3, 3)", 0, True, False),
        ("1", "(5, 18)", 0, False, False),
        ("2", "(5, 18)", 342, False, False),
        ("2.0", "(5, 18)", 342, False, False),
        ("2.1", "(5, 18)", 0, False, False),
        ("3", "(5, 18)", 0, False, True),
    ]
    assert (table.parameters, table.frozen) == (362, 20)
    assert "Repeat x 3" in repr(table)
    assert dl.is_replayable(model)


def test_a_lone_layer_on_floats_is_counted_by_its_adjustment():
    assert dl.summary(Scale(2.0), 3.0).splitlines()[1].split() == ["Scale(2.0)", "float", "1"]


def test_a_bad_example_is_reported_at_its_stage():
    with pytest.raises(ValueError, match=r"Dense\(4, 2\) at stage 1"):
        dl.summary(dl.Flatten() >> dl.Dense(4, 2), np.ones((1, 5)))


@pytest.mark.parametrize(
    "use", [lambda model: dl.summary(model, np.ones((2, 4))), lambda model: dl.add_lora(model, 1)]
)
def test_a_model_is_freed_without_the_garbage_collector_afterwards(use):
    model = dl.Residual(dl.Dense(4, 4)) >> dl.Dense(4, 2)
    weight = weakref.ref(model[1].weight)
    gc.disable()
    try:
        use(model)
        del model
        assert weight() is None
    finally:
        gc.enable()
