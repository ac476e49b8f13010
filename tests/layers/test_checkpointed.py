import copy

import numpy as np

import deeplayer as dl
from deeplayer.testing import check_layer


def block():
    return dl.Dense(3, 50) >> dl.BatchNorm(50) >> dl.Tanh() >> dl.Dropout(0.5) >> dl.Dense(50, 3)


def test_training_has_the_same_masks_and_running_statistics(rng):
    inner, x = block(), rng.normal(size=(7, 3))
    states = []
    for middle in (copy.deepcopy(inner), dl.Checkpointed(copy.deepcopy(inner))):
        dl.seed(0)
        model = dl.Dense(3, 3) >> middle >> dl.Dropout(0.5)
        for _ in range(3):
            model.learn(x, dl.MSE(x), lr=0.1)
        states.append(list(dl.state(model).values()))
    for plain, checkpointed in zip(*states, strict=True):
        np.testing.assert_allclose(checkpointed, plain, atol=1e-5)


def test_no_intermediate_result_is_kept(rng):
    def kept(layer):
        leaves = dl.flatten(layer.aux_data(rng.normal(size=(100, 3))))[0]
        return sum(leaf.nbytes for leaf in leaves if isinstance(leaf, np.ndarray))

    assert kept(dl.Checkpointed(block())) < 100 < 100 * 50 * 4 < kept(block())


def test_it_obeys_the_laws(rng):
    check_layer(dl.Checkpointed(block()), rng.normal(size=(7, 3)))
