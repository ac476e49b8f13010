import copy
import gc
import weakref

import numpy as np
import pytest

import deeplayer as dl
from deeplayer import kernels
from tests.rbm.enumeration import bars

EVERYTHING = {"k": 2, "persistent": True, "centring": True, "sparsity": 0.2, "weight_decay": 1e-3}


def pretrain(model, x, **options):
    return dl.pretrain(model, x, **{"epochs": 2, "batch_size": 16, "progress": False} | options)


def fresh(sizes=(16, 7)):
    dl.seed(0)
    return dl.RBM(*sizes) if len(sizes) == 2 else dl.DBN(sizes)


def weights(model):
    return np.concatenate([array.ravel() for array in dl.parameters(model).values()])


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"k": 5},
        {"persistent": True, "optimizer": lambda rbm: dl.SGD(rbm, 0.1), "epochs": 60},
        {"centring": True},
        {"optimizer": lambda rbm: dl.Adam(rbm, 0.01)},
        {"optimizer": dl.AdaptiveStep, "batch_size": None, "epochs": 50},
    ],
)
def test_the_exact_likelihood_rises(options):
    rbm, x = fresh(), bars(400)
    history = pretrain(rbm, x, **{"epochs": 15} | options)
    # Independent pixels give −11.1, and the truth −2.8. CD-1 cannot weigh such distant modes.
    assert dl.log_likelihood(rbm, x).mean() > -7.5
    assert history.loss[-1] < history.loss[0] / 2


def test_gaussian_units_find_two_clusters(rng):
    dl.seed(0)
    x = rng.normal(size=(500, 6)) + rng.choice([-2.0, 2.0], (500, 1))
    rbm = dl.RBM(6, 4, visible_units="gaussian")
    pretrain(rbm, x, epochs=30)
    # The truth gives −9.2, and one cluster of unit variance −20.5.
    assert dl.log_likelihood(rbm, x).mean() > -12


def test_a_sparsity_target_is_approached():
    plain, sparse, x = fresh((16, 20)), fresh((16, 20)), bars(400)
    pretrain(plain, x, epochs=20)
    pretrain(sparse, x, epochs=20, sparsity=0.1)
    assert abs(sparse(x).mean() - 0.1) < 0.03 < 0.1 < abs(plain(x).mean() - 0.1)


@pytest.mark.parametrize("options", [{}, EVERYTHING])
def test_it_is_the_plain_loop_over_every_row(options):
    x, rbm = bars(37), dl.to(fresh(), dtype=np.float64)
    other = copy.deepcopy(rbm)
    dl.seed(1)
    history = pretrain(rbm, x, epochs=1, shuffle=False, optimizer=dl.SGD(rbm, 0.1), **options)
    dl.seed(1)
    method, state, total = dl.ContrastiveDivergence(**options), {}, 0.0
    with kernels.reference():
        for batch in (x[:16], x[16:32], x[32:]):
            adjustment, error = method(other, batch, state)
            other.move(dl.scale(adjustment, -0.1))
            total += len(batch) * error
    np.testing.assert_allclose(weights(rbm), weights(other), atol=1e-12)
    assert history.loss == [pytest.approx(total / 37)]


@pytest.mark.parametrize("options", [{}, EVERYTHING])
def test_two_calls_equal_one_longer_call(options):
    x, whole = bars(37), fresh()
    pretrain(whole, x, **options)
    parts = fresh()
    for _ in range(2):
        pretrain(parts, x, epochs=1, **options)
    assert np.array_equal(weights(parts), weights(whole))


def test_an_rbm_that_was_reset_starts_with_a_new_optimizer():
    x, rbm = bars(37), fresh()
    start, results = copy.deepcopy(dl.parameters(rbm)), []
    for _ in range(2):
        for name, array in dl.parameters(rbm).items():
            array[...] = start[name]
        dl.seed(1)
        pretrain(rbm, x, persistent=True)
        results.append(weights(rbm))
    assert np.array_equal(*results)


def test_chains_and_offsets_are_saved_with_the_optimizer(tmp_path):
    x, rbm, resumed = bars(37), fresh(), dl.RBM(16, 7)
    adam, resumed_adam = dl.Adam(rbm), dl.Adam(resumed)
    pretrain(rbm, x, optimizer=adam, **EVERYTHING)
    dl.save(tmp_path / "rbm.safetensors", rbm, adam)
    dl.load(tmp_path / "rbm.safetensors", resumed, resumed_adam)
    for model, optimizer in ((rbm, adam), (resumed, resumed_adam)):
        dl.seed(1)
        pretrain(model, x, optimizer=optimizer, **EVERYTHING)
    assert np.array_equal(weights(resumed), weights(rbm))


@pytest.mark.parametrize("shared", [False, True])
def test_a_stack_is_trained_greedily(shared):
    x, dbn = bars(37), dl.to(fresh((16, 7, 5)), dtype=np.float64)
    lower, upper = copy.deepcopy(dbn)
    dl.seed(1)
    history = pretrain(dbn, x, optimizer=dl.Adam(dbn) if shared else dl.Adam)
    dl.seed(1)
    first = pretrain(lower, x, optimizer=dl.Adam(lower))
    second = pretrain(upper, lower(x), optimizer=dl.Adam(upper))
    np.testing.assert_allclose(weights(dbn), weights(lower >> upper), atol=1e-12)
    np.testing.assert_allclose(history.loss, first.loss + second.loss)
    np.testing.assert_allclose(history.layers[1].loss, second.loss)


def test_only_the_unfrozen_rbms_of_a_pipeline_move():
    class Model(dl.Learner):
        body = (
            dl.Flatten() >> dl.RBM(16, 7).frozen() >> dl.Dropout(0.5) >> dl.DBN([7, 5, 4])
            >> dl.Dense(4, 2)
        )  # fmt: skip

    model = Model()
    before = copy.deepcopy(dl.state(model))
    pretrain(model, bars(37).reshape(37, 1, 4, 4))
    moved = {name for name, array in dl.state(model).items() if (array != before[name]).any()}
    assert moved == {f"3.{name}" for name in dl.parameters(model.body[3])}


def test_a_user_s_optimizer_and_move_are_called():
    class Positive(dl.RBM):
        def move(self, adjustment):
            super().move(adjustment)
            self.weight.value = np.maximum(self.weight.value, 0)

    class Descent(dl.Optimizer):
        def step(self, adjustment):
            self.model.move(dl.scale(adjustment, -0.5))

    for make in (Descent, None):
        rbm = Positive(16, 7)
        history = pretrain(rbm, bars(64), epochs=20, optimizer=make, persistent=True)
        assert rbm.weight.value.min() == 0
        assert history.loss[-1] < history.loss[0]


@pytest.mark.parametrize(
    "convert",
    [
        lambda x: x.astype(bool),
        lambda x: x.astype(np.uint8),
        lambda x: x.astype(">f8"),
        np.asfortranarray,
        np.ndarray.tolist,
    ],
)
def test_arrays_as_users_have_them(convert):
    x, clean = bars(37), fresh()
    pretrain(clean, x)
    rbm = fresh()
    pretrain(rbm, convert(x))
    np.testing.assert_allclose(weights(rbm), weights(clean), atol=1e-5)


def test_validation_and_progress(capsys):
    dbn, x = fresh((16, 7, 5)), bars(37)
    history = pretrain(dbn, x, validation=x[:9], progress=True)
    error = np.mean((dbn[0].reconstruct(x[:9]) - x[:9]) ** 2)
    assert history.layers[0].validation_loss[-1] == pytest.approx(error)
    assert "layer 2/2, epoch 2/2" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("value", "message"),
    [(255, "got 255; scale.*255.*gaussian"), (-0.5, r"\[0, 1\], got -0.5"), (np.nan, "holds nan")],
)
def test_a_bad_last_value_leaves_the_model_as_it_was(value, message):
    rbm, x = fresh(), bars(37)
    before, x[-1, -1] = weights(rbm), value
    with pytest.raises(ValueError, match=message):
        pretrain(rbm, x, shuffle=False)
    assert np.array_equal(weights(rbm), before)


def test_divergence_is_reported(rng):
    rbm = dl.RBM(6, 4, visible_units="gaussian")
    with pytest.raises(dl.DivergenceError, match="epoch"):
        pretrain(rbm, rng.normal(size=(64, 6)), epochs=100, optimizer=dl.SGD(rbm, 50))


@pytest.mark.parametrize(
    ("model", "options", "message"),
    [
        (dl.Dense(16, 2), {}, "needs an RBM"),
        (dl.RBM(16, 2).frozen(), {}, "not frozen"),
        (dl.Residual(dl.RBM(16, 16)), {}, "inside Residual"),
        (dl.RBM(15, 2), {}, r"\(batch, 15\), got \(.*, 16\)"),
        (dl.RBM(16, 2), {"optimizer": dl.SGD(dl.RBM(16, 2))}, "made for a model without"),
        (dl.RBM(16, 2), {"optimizer": 0.1}, "optimizer must be"),
        (dl.RBM(16, 2) >> dl.Lambda(np.exp, None) >> dl.RBM(2, 3), {}, r"RBM\(2, 3\): binary"),
        (dl.RBM(16, 2), {"k": 0}, "k must be at least 1"),
    ],
)
def test_bad_models_and_settings_are_named(model, options, message):
    with pytest.raises(ValueError, match=message):
        pretrain(model, bars(8), **options)


def test_a_pretrained_stack_is_freed_without_the_garbage_collector():
    model = fresh((16, 7, 3))
    gc.disable()
    try:
        pretrain(model, np.eye(16), persistent=True)
        references = [weakref.ref(x) for rbm in model.children() for x in (rbm, rbm.weight)]
        del model
        assert [reference() for reference in references] == [None] * 4
    finally:
        gc.enable()
