"""Define-by-run graphs on the GPU."""

import numpy as np
import pytest

import deeplayer as dl
import deeplayer.graph as mn
from tests.cuda.support import assert_same, assert_same_state, on_device
from tests.kernels.support import normal

SENTENCES = [([3, 1, 3], 0), ([8, 0, 1, 1], 2), ([2, 3, 5], 1)] * 2


@pytest.mark.parametrize("kind", [mn.SGDTrainer, mn.AdamTrainer, mn.MomentumTrainer])
def test_a_bag_of_words_trains_alike(kind):
    def train(device):
        mn.set_random_seed(0)
        model = mn.Model()
        table, weight, bias = (model.add_parameters(s, std=0.5) for s in [(9, 4), (3, 4), 3])
        trainer, losses = kind(dl.to(model, device=device)), []
        for words, tag in SENTENCES:
            mn.reset_computation_graph()
            bag = mn.tanh(mn.avg(mn.dropout(mn.lookup(table, words), 0.2, True), axis=0))
            loss = mn.log_loss(mn.dot(weight, bag) + bias, tag)
            mn.backward(loss)
            trainer.update()
            losses.append(float(loss))
        return model, losses

    (ours, our_losses), (theirs, their_losses) = train("cuda"), train("cpu")
    assert our_losses == pytest.approx(their_losses, rel=1e-9)
    assert_same_state(ours, theirs, slack=1e3)


def test_every_operator_and_function_has_the_same_gradient(rng):
    values = normal(rng, 3, 4)

    def gradient(device):
        dl.seed(0)
        layer = dl.to(dl.Dense(3, 2), device=device, dtype=np.float64)
        x = mn.Parameter(dl.to_device(values, device))
        mixed = (2 - x) * x[0] / (1 + mn.sigmoid(x)) + [1.0, 2.0, 3.0, 4.0]
        joined = mn.concatenate([mixed.T, mn.relu(x.reshape(4, 3))]) @ mn.stack([x[:, 0]] * 3)
        scores = layer(mn.softmax(-joined))
        rest = mn.max(mn.lookup(x, [2, 2, 0])) + mn.sum(mn.dot([1.0, 0.5, 2.0], x))
        mn.backward(mn.sum(mn.log_loss(scores, [0, 1] * 4)) + rest, 0.5)
        x.accumulate_grad_sparse({1: x.data[0]})
        return x.get_dense_grad(), mn.take_adjustment(layer)

    ours, theirs = gradient("cuda"), gradient("cpu")
    assert_same(ours, theirs, slack=1e3)
    np.testing.assert_allclose(mn.asnumpy(ours[0]), theirs[0], rtol=1e-9)


def test_a_graph_layer_goes_through_fit(rng):
    class Gated(mn.GraphLayer):
        def __init__(self):
            self.gate, self.dense = mn.Parameter((3,), dl.Normal()), dl.Dense(3, 2)

        def forward(self, x):
            return self.dense(x * mn.sigmoid(self.gate))

    x, y = normal(rng, 8, 3, dtype="f4"), rng.integers(2, size=8)

    def train(device):
        dl.seed(0)
        model = dl.to(Gated(), device=device)
        options = {"epochs": 2, "batch_size": 4, "progress": False}
        dl.fit(model, x, y, loss=dl.CrossEntropy, optimizer=dl.Adam(model, lr=0.1), **options)
        return model

    assert_same_state(train("cuda"), train("cpu"))


def test_tensors_on_two_devices_are_refused():
    with pytest.raises(dl.DeviceError, match="to_device"):
        mn.astensor(on_device(np.ones(2))) + np.ones(2)
