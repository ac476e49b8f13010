import math
import tracemalloc

import numpy as np
import pytest

import deeplayer as dl

FAN_IN, FAN_OUT = 40 * 9, 60 * 9


@pytest.mark.parametrize(
    ("initializer", "mean", "std", "uniform"),
    [
        (dl.Uniform(1, 3), 2, 1 / math.sqrt(3), True),
        (dl.Normal(1, 2), 1, 2, False),
        (dl.Glorot(), 0, math.sqrt(2 / (FAN_IN + FAN_OUT)), True),
        (dl.Glorot(2, normal=True), 0, 2 * math.sqrt(2 / (FAN_IN + FAN_OUT)), False),
        (dl.He(), 0, math.sqrt(2 / FAN_IN), True),
        (dl.He(normal=True), 0, math.sqrt(2 / FAN_IN), False),
        (dl.LeCun(2, normal=True), 0, 2 / math.sqrt(FAN_IN), False),
        (None, 0, 1 / math.sqrt(FAN_IN), True),
    ],
)
def test_an_initializer_has_its_distribution(initializer, mean, std, uniform):
    dl.seed(0)
    scores = (dl.Conv2d(40, 60, 3, initializer=initializer).weight.value - mean) / std
    assert scores.mean() == pytest.approx(0, abs=0.03)
    assert scores.std() == pytest.approx(1, abs=0.02)
    assert (np.abs(scores).max() < 1.74) == uniform


def test_weights_follow_the_seed_and_not_the_order_of_first_use():
    def drawn(seed, order):
        dl.seed(seed)
        layers = [dl.Dense(3, 3), dl.Dense(3, 3)]
        return {place: layers[place].weight.value.tolist() for place in order}

    assert drawn(1, [0, 1]) == drawn(1, [1, 0]) != drawn(2, [0, 1])
    assert drawn(1, [0])[0] != drawn(1, [1])[1]


def test_each_learner_draws_its_own_weights():
    class Model(dl.Learner):
        body = dl.Dense(3, 3)

    first, second = (next(iter(dl.parameters(Model()).values())) for _ in range(2))
    assert (first != second).all()


def test_numpy_s_global_generator_is_never_touched():
    before = np.random.get_bit_generator().state
    dl.seed(5)
    assert dl.generator().random() != dl.generator().random()
    dl.Dense(2, 2)(np.ones((1, 2)))
    np.testing.assert_equal(np.random.get_bit_generator().state, before)


@pytest.mark.parametrize("seed", [-1, 2**64])
def test_a_seed_out_of_range_is_refused(seed):
    with pytest.raises(ValueError, match=str(seed)):
        dl.seed(seed)


@pytest.mark.parametrize("initializer", [dl.Normal(1, 2), dl.Glorot(), dl.He(normal=True)])
def test_a_parameter_is_drawn_without_a_second_array(initializer):
    parameter = dl.Parameter((1001, 999), initializer)
    tracemalloc.start()
    value = parameter.value
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 1.25 * value.nbytes
    expected = initializer(value.shape, np.random.default_rng(parameter._seed))
    np.testing.assert_array_equal(value, expected.astype(np.float32))


@pytest.mark.parametrize(
    "use",
    [
        lambda body: dl.summary(body, np.ones((1, 3))),
        lambda body: body(np.ones((1, 3))),
        lambda body: dl.to(body, dtype=np.float64),
    ],
)
def test_a_used_template_still_gives_fresh_draws(use):
    pretrained = dl.Dense(3, 3) >> dl.Dense(3, 3)
    pretrained(np.ones((1, 3)))  # Its first layer stays random, and its second was fitted to that.
    pretrained[1].weight[0, 0] = 5

    class Fresh(dl.Learner):
        body = dl.Dense(3, 3, initializer=lambda shape, generator: generator.random(shape))

    class Tuned(dl.Learner):
        body = pretrained >> dl.Dense(3, 3)

    for kind in (Fresh, Tuned):
        use(kind.body)
    assert (Fresh().body.weight.value != Fresh().body.weight.value).all()
    first, second = (dl.parameters(Tuned()) for _ in range(2))
    differ = [name for name in first if (first[name] != second[name]).any()]
    assert differ == ["2.weight", "2.bias"]
