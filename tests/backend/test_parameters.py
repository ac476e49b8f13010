import copy
import pickle

import numpy as np
import pytest

import deeplayer as dl
from deeplayer.backend.arrays import CACHE_LINE, Recycler


def test_a_parameter_copies_its_values_and_keeps_one_live_array():
    values = np.arange(6.0).reshape(2, 3).T
    parameter = dl.Parameter(values)
    live = parameter.value
    parameter.value = values + 1
    parameter[0, 0] = 9
    assert parameter.value is live
    assert (live.dtype, live.tolist()) == (np.float32, [[9, 4], [2, 5], [3, 6]])
    assert values[0, 0] == 0


def test_values_of_another_shape_are_refused_and_never_broadcast():
    parameter = dl.Parameter((2, 3), dl.Constant(1))
    with pytest.raises(dl.ShapeError, match=r"\(2, 3\).*\(3,\)"):
        parameter.value = np.zeros(3)
    assert (parameter.value == 1).all()
    with pytest.raises(dl.ShapeError, match="-1"):
        dl.Parameter((-1,), dl.Constant())


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))])
@pytest.mark.parametrize("used", [False, True])
def test_a_clone_of_a_model_is_equal_independent_and_still_tied(clone, used):
    shared, x = dl.Dense(3, 3), np.ones((2, 3), np.float32)
    model = shared >> dl.Tanh() >> shared
    if used:
        model(x)
    twin = clone(model)
    np.testing.assert_array_equal(twin(x), before := model(x))
    twin.learn(x, dl.MSE(x))
    np.testing.assert_array_equal(model(x), before)
    assert (twin(x) != before).any()
    assert list(dl.parameters(twin)) == ["0.weight", "0.bias"]
    assert all(array.ctypes.data % CACHE_LINE == 0 for array in dl.parameters(twin).values())


def test_running_state_is_not_a_trainable_parameter():
    layer = dl.Dense(1, 1)
    layer.count = dl.Parameter(0, dtype=np.int64, trainable=False)
    dl.to(layer, dtype=np.float64)
    assert list(dl.parameters(layer)) == ["weight", "bias"]
    assert dl.state(layer)["count"].dtype == np.int64


def test_to_converts_a_model_that_has_already_run():
    model, x = dl.Dense(3, 4) >> dl.Tanh(), np.ones((2, 3), np.float32)
    before = model(x)
    assert dl.to(model, dtype="float64") is model
    assert model(x).dtype == np.float64
    np.testing.assert_allclose(model(x), before, atol=1e-6)
    model[0].weight.value[...] = model[0].bias.value[...] = 0
    assert not model(x).any()


@pytest.mark.parametrize("options", [{"dtype": "float16"}, {"dtype": int}, {"device": "tpu"}])
def test_to_refuses_what_it_cannot_do(options):
    with pytest.raises(ValueError, match="got"):
        dl.to(dl.Dense(1, 1), **options)


def test_recycled_memory_comes_back_only_when_no_view_is_left():
    recycler = Recycler()
    view = recycler.take(4096).view(np.float32)[3:]
    address = view.ctypes.data - 12
    other = recycler.take(4096)
    assert other.ctypes.data != address
    del view
    assert recycler.take(4096).ctypes.data == address
