import numpy as np
import pytest

import deeplayer as dl
import deeplayer.graph as mn
from tests.kernels.support import assert_close, normal

POOLS = {"sum": mn.sum, "mean": mn.avg, "max": mn.max}
SENTENCES, TAGS = [[3, 1, 3], [0], [6, 5, 1, 2]], [2, 0, 1]


def twins(mode):
    """A pipeline, a model with the same weights, and the mean loss's backward pass through it."""
    dl.seed(0)
    pipeline = dl.Embedding(9, 5) >> dl.SequencePool(mode) >> dl.Dense(5, 7) >> dl.Tanh()
    pipeline, model = dl.to(pipeline >> dl.Dense(7, 3), dtype=np.float64), mn.Model()
    for values in dl.parameters(pipeline).values():
        model.add_parameters(values.shape).data = values.copy()
    table, w1, b1, w2, b2 = model.params

    def backward():
        for words, tag in zip(SENTENCES, TAGS, strict=True):
            mn.reset_computation_graph()
            h = mn.tanh(mn.dot(w1, POOLS[mode](mn.lookup(table, words), axis=0)) + b1)
            mn.backward(mn.log_loss(mn.dot(w2, h) + b2, tag) * (1 / 3))

    return pipeline, model, backward


@pytest.mark.parametrize("mode", POOLS)
def test_gradients_equal_the_pipelines(mode):
    pipeline, model, backward = twins(mode)
    x = dl.Ragged.from_lists(SENTENCES)
    scores, aux = pipeline.inspectable_apply(x)
    words, _, first, _, last = pipeline.adjustment(x, aux, dl.CrossEntropy(TAGS).aux_data(scores))[
        0
    ]
    backward()
    expected = [words["weight"], first["weight"], first["bias"], last["weight"], last["bias"]]
    assert_close([p.get_dense_grad() for p in model.params], expected)
    assert sorted(model.params[0].grad) == [0, 1, 2, 3, 5, 6]


@pytest.mark.parametrize(
    ("trainer", "optimizer"),
    [
        (mn.SGDTrainer, dl.SGD),
        (
            lambda model: mn.SGDTrainer(model, 0.1, weight_decay=0.1, clip_norm=0.1),
            lambda model, lr: dl.SGD(model, lr, weight_decay=0.1, clip_norm=0.1),
        ),
        (lambda model: mn.AdagradTrainer(model, lr=0.1), dl.Adagrad),
        (lambda model: mn.AdamTrainer(model, lrate=0.1), dl.Adam),
        (lambda model: mn.MomentumTrainer(model, lrate=1.0, mrate=0.9), dl.Momentum),
        (lambda model: mn.Trainer(model, dl.RMSProp(model, lr=0.1)), dl.RMSProp),
    ],
)
def test_a_trainer_is_its_optimizer(trainer, optimizer):
    pipeline, model, backward = twins("mean")
    step, ours = (
        dl.TrainingStep(pipeline, dl.CrossEntropy, optimizer(pipeline, lr=0.1)),
        trainer(model),
    )
    for _ in range(3):
        step(dl.Ragged.from_lists(SENTENCES), TAGS)
        backward()
        ours.update()
    assert_close([p.data for p in model.params], list(dl.parameters(pipeline).values()), slack=1e3)
    assert [p.grad for p in model.params] == [None] * 5


def test_momentum_is_a_running_average_that_coasts(rng):
    model = mn.Model()
    trainer = mn.MomentumTrainer(model, lrate=0.3, mrate=0.6)
    table, bias = (model.add_parameters(shape, "constant") for shape in ((200, 2), 2))
    weights, means = ([np.zeros((200, 2)), np.zeros(2)] for _ in range(2))
    for step in range(90):
        if step % 7 != 3:
            table.accumulate_grad_sparse([(row, normal(rng, 2)) for row in (step % 5, 2 * step)])
        if step % 3 == 1:
            bias.accumulate_grad(normal(rng, 2))
        for weight, mean, p in zip(weights, means, model.params, strict=True):
            mean[...] = 0.6 * mean + 0.4 * p.get_dense_grad()
            weight -= 0.3 * 0.99**step * mean
        trainer.update()
        trainer.lrate *= 0.99
    assert_close([table.data, bias.data], weights, slack=1e5)
    assert trainer.lr == pytest.approx(0.3 * 0.99**90)


def test_a_gradient_that_does_not_fit_is_refused_and_nothing_moves():
    model = mn.Model()
    first, second = (model.add_parameters(2, "constant") for _ in range(2))
    trainer = mn.AdamTrainer(model)
    first.grad, second.grad = np.ones(2), np.ones(3)
    with pytest.raises(ValueError, match=r"params\.1.*\(2,\).*\(3,\)"):
        trainer.update()
    assert (first.data.tolist(), first.grad.tolist()) == ([0, 0], [1, 1])


def test_parameters_may_be_added_or_held_still_between_updates():
    model = mn.Model()
    trainer, first = mn.SGDTrainer(model, lr=1.0), model.add_parameters(1, "constant")
    for step in range(3):
        model.add_parameters(1, "constant")
        first.trainable = step != 2
        for parameter in model.params:
            parameter.accumulate_grad(-1.0)
        trainer.update()
    assert [parameter.data.item() for parameter in model.params] == [2, 3, 2, 1]


def test_a_users_trainer_sees_a_dict_and_may_assign():
    class Descent(mn.Trainer):
        def update(self):
            for p in self.model.params:
                if isinstance(p.grad, dict):
                    for row, gradient in p.grad.items():
                        p.data[row] -= 0.1 * gradient
                else:
                    p.data = p.data - 0.1 * p.grad
                p.grad = None

    def trained(kind):
        _, model, backward = twins("sum")
        trainer = kind(model)
        for _ in range(2):
            backward()
            trainer.update()
            model.params[1].data = model.params[1].data.clip(-0.2, 0.2)
        return [p.data for p in model.params]

    assert_close(trained(Descent), trained(mn.SGDTrainer))


def test_layers_are_trained_with_the_parameters(rng):
    model, x = mn.Model(), normal(rng, 3)
    trainer, scale = mn.SGDTrainer(model, lr=0.5), model.add_parameters(2, "uniform")
    mn.backward(scale * 0.0)
    trainer.update()
    dense = model.add_layer(dl.Dense(3, 2))
    expected = dense.weight.value - 0.5 * 2 * np.outer(scale.data, x)
    for _ in range(2):
        mn.reset_computation_graph()
        mn.backward(mn.dot(scale, dense(mn.astensor(x))))
    trainer.update()
    assert_close(dense.weight.value, expected)


def test_save_and_load(tmp_path):
    def made(width=2):
        model = mn.Model()
        model.add_parameters((3, width))
        model.add_layer(dl.Dense(2, 2))
        return model

    saved, loaded, path = made(), made(), str(tmp_path / "model.npz")
    mn.backward(mn.lookup(saved.params[0], [1]))
    saved.save(path)
    mn.set_random_seed(5)
    loaded.load(path)
    drawn = mn.Initializer.normal(3)
    np.testing.assert_equal(dl.parameters(loaded), dl.parameters(saved))
    assert len(dl.parameters(loaded)) == 3
    mn.set_random_seed(5)
    assert np.array_equal(mn.Initializer.normal(3), drawn)
    with pytest.raises(ValueError, match=r"\(3, 2\).*\(3, 4\)"):
        made(4).load(path)


def test_initializers():
    mn.set_random_seed(0)
    assert abs(mn.Initializer.xavier_uniform([50, 100], gain=2)).max() == pytest.approx(0.4, 0.01)
    assert mn.Initializer.normal((90, 90)).std() == pytest.approx(0.02, 0.05)
    assert mn.Initializer.uniform(9000, a=1, b=3).mean() == pytest.approx(2, 0.02)
    assert mn.Model().add_parameters(2, dl.Constant(4)).data.tolist() == [4, 4]
    with pytest.raises(ValueError, match="xavier_uniform"):
        mn.Model().add_parameters(2, "xavier")
    with pytest.raises(ValueError, match="lr and lrate"):
        mn.SGDTrainer(mn.Model(), 0.1, lrate=0.2)


@pytest.mark.parametrize("kind", [mn.MomentumTrainer, mn.AdamTrainer])
def test_a_saved_trainer_goes_on_as_it_would_have(tmp_path, kind):
    def step(trainer, word):
        mn.backward(mn.sum(mn.tanh(mn.lookup(trainer.model.params[0], [word]))))
        trainer.update()

    models = mn.Model(), mn.Model()
    tables = [model.add_parameters((3, 2)) for model in models]
    saved, loaded = kind(models[0], lr=0.5), kind(models[1])
    step(saved, 0)
    dl.save(tmp_path / "run", models[0], saved)
    dl.load(tmp_path / "run", models[1], loaded)
    step(saved, 1)
    step(loaded, 1)
    assert loaded.lr == 0.5
    assert (tables[0].data == tables[1].data).all()
