import copy
import pickle

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import deeplayer as dl
import deeplayer.graph as mn
from deeplayer.testing import check_layer
from tests.kernels.support import assert_close, normal

TREES = dl.Items([(0, (1, 2)), 3, ((1, 1), (0, (2, 3)))])


class Recursive(mn.GraphLayer):
    def __init__(self):
        self.words = mn.Parameter((5, 3), dl.Normal())
        self.sides = [mn.Parameter((3, 3), dl.Glorot()) for _ in range(2)]
        self.finish = dl.Dense(3, 3) >> dl.Tanh()

    def encode(self, tree):
        if isinstance(tree, int):
            return mn.lookup(self.words, tree)
        left, right = (w @ self.encode(part) for w, part in zip(self.sides, tree, strict=True))
        return mn.dropout(self.finish(left + right), 0.2)

    def forward(self, trees):
        return mn.stack([self.encode(tree) for tree in trees])


class Around(mn.GraphLayer):
    def __init__(self, inner):
        self.inner = inner

    def forward(self, x):
        return mn.apply(self.inner, x)


class Gated(mn.GraphLayer):
    def __init__(self):
        self.gain, self.unused = mn.Parameter([0.5, 0.7, 0.9]), mn.Parameter([1.0])

    def forward(self, x):
        return x * self.gain if x.data.sum() > 0 else mn.tanh(x) + self.gain


@given(st.recursive(st.integers(0, 4), lambda parts: st.tuples(parts, parts), max_leaves=6))
def test_a_recursive_network_equals_plain_numpy(tree):
    layer = Recursive()
    weights = dl.parameters(layer)

    def encode(tree):
        if isinstance(tree, int):
            return weights["words"][tree]
        mixed = sum(weights[f"sides.{side}"] @ encode(part) for side, part in enumerate(tree))
        return np.tanh(weights["finish.0.weight"] @ mixed + weights["finish.0.bias"])

    assert_close(layer([tree])[0], encode(tree))


def test_derived_layers_keep_the_laws(rng):
    dl.seed(0)
    x, gated = abs(normal(rng, 4, 3)), Gated()
    check_layer(Recursive() >> dl.Dense(3, 2), TREES)
    check_layer(gated, x)
    check_layer(gated >> dl.Dense(3, 3) >> gated, -x)
    check_layer(Around(Around(gated) >> dl.Dense(3, 2).frozen()), x)
    check_layer(Around(dl.MatMul()), (x, x.T.copy()))
    words = dl.Ragged.from_lists([[1, 2], [], [2]])
    check_layer(dl.Embedding(3, 2) >> Around(dl.Tanh()) >> Around(dl.SequencePool()), words)


def test_check_layer_finds_a_wrong_operation():
    class Doubled(mn.Op):
        def forward(self, x):
            self.x, self.y = x, mn.Tensor(2 * x.data)
            return self.y

        def backward(self):
            self.x.accumulate_grad(self.y.grad)

    class Wrong(mn.GraphLayer):
        def forward(self, x):
            return Doubled().full_forward(x)

    with pytest.raises(AssertionError, match="Wrong"):
        check_layer(Wrong(), np.ones((2, 2)))


@pytest.mark.parametrize(
    ("make", "shape"),
    [
        (lambda: dl.Conv2d(2, 3, 2) >> dl.MaxPool2d(2) >> dl.Flatten(), (2, 2, 5, 5)),
        (lambda: dl.Repeat(dl.Dense(3, 3) >> dl.Tanh(), 2), (4, 3)),
        (lambda: dl.CrossEntropy([0, 2]), (2, 3)),
        (lambda: dl.Lambda(np.sin, lambda x, gradient: gradient * np.cos(x)), (3,)),
    ],
)
def test_a_layer_on_a_tensor_gives_its_own_gradients(rng, make, shape):
    layer, x = dl.to(make(), dtype=np.float64), mn.astensor(normal(rng, *shape))
    y, aux = layer.inspectable_apply(x.data)
    gradient = normal(rng, *np.shape(y))
    adjustment, slope = layer.adjustment(x.data, aux, gradient)
    mn.backward(recorded := layer(x), gradient)
    assert_close([recorded.data, x.grad], [y, slope])
    twin = copy.deepcopy(layer)
    twin.move(adjustment)
    layer.move(mn.take_adjustment(layer))
    assert_close(dl.parameters(layer), dl.parameters(twin))


def test_fit_trains_on_trees_and_the_result_can_be_stored(tmp_path):
    dl.seed(0)
    model, twin = (Recursive() >> dl.Dense(3, 3) for _ in range(2))
    adam, spare = dl.AdamW(model, lr=0.1), model[0].words.data[4].copy()
    options = {"epochs": 30, "batch_size": 2, "progress": False}
    dl.fit(model, TREES, [2, 0, 1], loss=dl.CrossEntropy, optimizer=adam, **options)
    assert dl.predict(model, TREES, batch_size=2).argmax(1).tolist() == [2, 0, 1]
    assert np.array_equal(model[0].words.data[4], spare)
    dl.save(tmp_path / "model", model, adam)
    dl.load(tmp_path / "model", twin, dl.AdamW(twin))
    assert np.array_equal(twin(TREES), model(TREES))
    assert np.array_equal(pickle.loads(pickle.dumps(model))(TREES), model(TREES))


def test_each_learner_trains_weights_of_its_own():
    class Net(dl.Learner):
        body = Recursive() >> dl.Dense(3, 2)

    first, second = Net(), Net()
    before = second(TREES)
    assert not np.allclose(first(TREES), before)
    first.learn(TREES, dl.CrossEntropy([0, 1, 0]), lr=1.0)
    assert np.array_equal(second(TREES), before)


def test_a_derived_layer_leaves_the_threads_graph_and_gradients_alone():
    layer, graph = Gated(), mn.reset_computation_graph()
    layer.gain.accumulate_grad(7.0)
    layer.learn(np.ones((1, 3)), dl.MSE(np.zeros((1, 3))))
    assert (graph.ops, layer.gain.grad.tolist()) == ([], [7, 7, 7])


def test_a_layer_that_is_no_attribute_is_named():
    outside = dl.Dense(2, 2)

    class Leaky(mn.GraphLayer):
        def forward(self, x):
            return outside(x)

    with pytest.raises(ValueError, match=r"Dense\(2, 2\).*none of its attributes"):
        Leaky().learn(np.ones((1, 2)), dl.MSE(np.zeros((1, 2))))
