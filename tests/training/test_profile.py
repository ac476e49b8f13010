import numpy as np

import deeplayer as dl
from deeplayer.backend.random import STREAM
from tests.training.parts import Scale, bits, examples, network


def profiled(model, optimizer=None):
    optimizer = optimizer or dl.Adam(model)
    return dl.profile(model, *examples(), loss=dl.CrossEntropy, optimizer=optimizer, seconds=0.01)


def test_every_stage_of_a_built_in_model_is_listed_and_none_runs_in_python():
    result = profiled(network())
    names = " + ".join(row.name for row in result.rows)
    for part in (
        "forward 0 Dense(3, 5)",
        "forward 3 Dropout",
        "loss",
        "backward 1 Batch",
        "update",
    ):
        assert part in names
    assert not any(row.in_python for row in result.rows)
    assert all(row.name in str(result) for row in result.rows)


def test_a_user_s_layer_and_its_move_are_marked_as_python():
    result = profiled(dl.Dense(3, 4) >> Scale() >> dl.Dense(4, 2))
    in_python = [row.name for row in result.rows if row.in_python]
    assert in_python == [f"forward 1 {Scale()}", f"backward 1 {Scale()}", "update"]


def test_it_changes_nothing():
    model = network()
    optimizer, before, stream = dl.Adam(model), bits(model), STREAM.copy()
    profiled(model, optimizer)
    assert bits(model) == before
    assert (optimizer.state, int(optimizer.updates)) == ({}, 0)
    np.testing.assert_array_equal(STREAM, stream)
