import numpy as np
import pytest
from hypothesis import given, settings

import deeplayer as dl
from deeplayer.testing import pipelines
from tests.training.parts import Scale, examples, fit, network


@settings(max_examples=15)
@given(pipelines(dtype="f8"))
def test_a_compiled_model_gives_the_model_s_results_for_any_batch(case):
    infer = dl.compile(case.layer)
    for x in (case.example, case.example[:1], 2 * case.example):
        np.testing.assert_allclose(infer(x), case.layer(x), rtol=1e-12, atol=1e-12)


@pytest.mark.parametrize("tail", [dl.ReLU, Scale])
def test_it_is_a_snapshot_and_never_trains(tail):
    model, (x, _) = network() >> tail(), examples()
    infer, before = dl.compile(model), model(x)
    fit(model)
    assert not np.allclose(model(x), before)
    with dl.training():
        np.testing.assert_allclose(infer(x), before, rtol=1e-6)


def test_repacked_weights_serve_every_call(rng):
    model = dl.Conv2d(40, 70, 3, padding=1) >> dl.BatchNorm(70) >> dl.ReLU()
    infer = dl.compile(model)
    for x in rng.normal(size=(3, 2, 40, 9, 9)):
        np.testing.assert_allclose(infer(x), model(x), rtol=1e-5, atol=1e-6)


def test_bad_input_is_refused_on_every_call():
    infer = dl.compile(dl.Embedding(5, 2))
    infer(np.array([4]))
    with pytest.raises(ValueError, match=r"5 is not .* from 0 to 4"):
        infer(np.array([5]))
