"""`Derived` is a whole layer, whatever it holds."""

import copy
import dataclasses
import gc
import pickle
import re
import weakref

import numpy as np
import pytest

import deeplayer as dl
from deeplayer import kernels
from deeplayer.graph import GraphLayer
from deeplayer.testing import check_layer
from tests.derivatives.differences import assert_close
from tests.derivatives.test_through_layers import check_weight_gradients


class Block(dl.Derived[dl.Matrix, dl.Matrix]):
    def __init__(self, size, inner=None):
        self.gain = dl.Parameter((size,), dl.Uniform(0.5, 1.5))
        self.up, self.down = dl.Dense(size, 3), inner or dl.Dense(3, size)

    def forward(self, x):
        n = x * self.gain.value / np.sqrt((x * x).mean(-1, keepdims=True) + 1e-6)
        return x + self.down(np.tanh(self.up(n)))


class PythonDense(dl.Layer):
    """Plain arrays, a tuple for an adjustment, and a side effect."""

    def __init__(self):
        self.weight, self.bias, self.call_count = np.eye(3, 4) / 2, np.ones(4), 0

    def inspectable_apply(self, x):
        self.call_count += 1
        return np.asarray(x) @ self.weight + self.bias, None

    def adjustment(self, x, aux, gradient):
        return {"weight": x.T @ gradient, "bias": gradient.sum(0)}, gradient @ self.weight.T

    def move(self, adjustment):
        self.weight += adjustment["weight"]
        self.bias += adjustment["bias"]


class Scale(dl.Layer, replayable=True):
    """Hand-written in NumPy, with an adjustment that is no dict."""

    def __init__(self):
        self.factor = dl.Parameter((4,), dl.Normal())

    def inspectable_apply(self, x):
        y = np.tanh(x * self.factor.value)
        return y, y

    def adjustment(self, x, y, gradient):
        inner = gradient * (1 - y**2)
        return ((inner * x).sum(0),), inner * self.factor.value

    def move(self, adjustment):
        self.factor.value += adjustment[0]


def make_derived(forward, **attributes):
    layer = type("Custom", (dl.Derived,), {"forward": forward})()
    vars(layer).update(attributes)
    return layer


@pytest.fixture
def x(rng):
    return rng.normal(size=(5, 4)).astype(np.float32)


def fit_once(model, x, **options):
    optimizer = dl.Adam(model, lr=0.01)
    options = {"loss": dl.MSE, "epochs": 3, "batch_size": len(x), "progress": False} | options
    return dl.fit(model, x, 0 * x, optimizer=optimizer, shuffle=False, **options)


def test_it_equals_its_forward_and_keeps_the_laws(x):
    block = Block(4)
    assert_close(block(x), block.forward(x), 1e-5)
    assert block(x.astype(np.float64)).dtype == np.float32
    check_layer(block, x)


def test_fit_is_one_program_and_equals_the_reference(x):
    model = dl.Dense(4, 4) >> Block(4)
    twin = copy.deepcopy(model)
    assert dl.TrainingStep(model, dl.MSE, dl.Adam(model)).replayable
    losses = fit_once(model, x).loss
    with kernels.reference():
        np.testing.assert_allclose(losses, fit_once(twin, x).loss, rtol=1e-4)
    assert losses[-1] < losses[0]


def test_the_adjustment_is_nested_like_the_attributes(x):
    @dataclasses.dataclass
    class Head:
        scale: dl.Parameter

    def forward(self, inputs):
        h = self.layers[1](self.layers[0](inputs["x"])) * self.table["a"].value[inputs["rows"]]
        return {"tied": h @ self.layers[0].weight.value, "sum": (h * self.head.scale).sum()}

    shared, weights = dl.Dense(4, 4), dl.Parameter((3, 4), dl.Normal())
    model = make_derived(
        forward,
        layers=[shared, shared >> dl.Tanh()],
        table={"a": weights, "name": "text"},
        head=Head(dl.Parameter(2.0)),
        unused=dl.Parameter([1.0]),
    )
    inputs = {"x": x, "rows": np.array([0, 2, 2, -1, 1])}
    y, aux = model.inspectable_apply(inputs)
    adjustment, gradient = model.adjustment(inputs, aux, y)
    assert set(adjustment) == {"layers", "table", "head", "unused"}
    assert adjustment["table"]["a"].shape == (3, 4)
    assert (adjustment["unused"].tolist(), gradient["rows"]) == ([0], None)
    before = weights.value.copy()
    model.move(adjustment)
    assert_close(weights.value, before + adjustment["table"]["a"], 1e-6)
    with pytest.raises(dl.StructureError, match=r"dict of \['layers'"):
        model.move({"other": x})
    with kernels.reference():
        check_weight_gradients(dl.to(model, dtype="float64"), inputs)


def test_a_held_embedding_keeps_its_sparse_adjustment():
    model = make_derived(lambda self, x: x + self.words(np.arange(2)), words=dl.Embedding(99, 3))
    x = np.ones((2, 3), np.float32)
    adjustment = model.parameter_adjustment(x, model.aux_data(x), x)
    assert sorted(adjustment["words"]["weight"].rows) == [0, 1]


def test_a_held_python_layer_runs_once_a_call_and_trains(x):
    model = Block(4, PythonDense())
    assert_close(model(x), model.forward(x).astype(np.float32), 1e-5)
    losses = fit_once(model, x).loss
    assert (model.down.call_count, losses[-1] < losses[0]) == (5, True)
    assert not np.array_equal(model.down.bias, np.ones(4))
    check_weight_gradients(dl.to(model, dtype="float64"), x)


def test_a_python_layer_has_first_derivatives_only(rng):
    layer, x = PythonDense(), rng.normal(size=(2, 3))
    assert_close(dl.jvp(layer, x, x)[1], x @ layer.weight)
    slope = dl.grad(lambda x: (layer(x) ** 2).sum())
    assert_close(slope(x), 2 * layer(x) @ layer.weight.T)
    with pytest.raises(dl.TracingError, match=r"PythonDense.*first derivatives only"):
        dl.grad(lambda x: slope(x).sum())(x)


def test_a_replayable_layer_in_numpy_has_higher_derivatives(x):
    check_layer(Scale(), x)
    model = make_derived(lambda self, x: dl.jvp(self.scale, x, x)[1], scale=Scale())
    check_weight_gradients(dl.to(model, dtype="float64"), x)


def test_a_held_layers_own_gradient_is_used(x):
    class Reverse(dl.Function, replayable=True):
        def inspectable_apply(self, pair):
            return pair[0], None

        def backprop(self, pair, aux, gradient):
            return -gradient, None

    model = make_derived(lambda self, x: self.reverse((x, x)) * 2, reverse=Reverse())
    assert_close(model.backprop(x, model.aux_data(x), x), -2 * x)


def test_a_subclass_may_override_move_and_adjustment(x):
    class Clipped(Block):
        def adjustment(self, x, aux, gradient):
            adjustment, backprop = super().adjustment(x, aux, gradient)
            return adjustment | {"up": dl.NoAdjustment()}, backprop

        def move(self, adjustment):
            super().move(adjustment)
            self.gain.value[0] = 7

    outer = make_derived(lambda self, x: 2 * self.block(x), block=Clipped(4))
    before = copy.deepcopy(dl.parameters(outer))
    fit_once(outer, x)
    changed = [name for name, now in dl.parameters(outer).items() if (now != before[name]).any()]
    assert changed == ["block.down.weight", "block.down.bias", "block.gain"]
    assert outer.block.gain.value[0] == 7


def test_changes_take_effect_and_inputs_stay(x):
    def forward(self, x):
        x += self.offset
        return x * self.factor + dl.generator().normal(size=x.shape) * self.noise

    model, before = make_derived(forward, offset=np.zeros(4), factor=1, noise=0), x.copy()
    assert_close(model(x), x)
    model.offset[:], model.factor = 1, 2
    assert_close(model(x), 2 * (before + 1))
    model.noise = 1
    assert not np.array_equal(model(x), model(x))
    assert_close(x, before)


def test_results_are_the_callers(x):
    model = make_derived(lambda self, x: np.exp(x + self.a.value + self.b.value))
    model.a, model.b = dl.Parameter(0 * x), dl.Parameter(0 * x)
    y, aux = model.inspectable_apply(x)
    y[...] = 0
    adjustment, gradient = model.adjustment(x, aux, np.ones_like(x))
    adjustment["a"][...] = gradient[...] = 0
    assert_close(adjustment["b"], np.exp(x), 1e-6)


def test_running_state_lives_in_an_untrained_parameter(x):
    def forward(self, x):
        if dl.is_training():
            self.count.value += 1
        return self.dense(x)

    model = make_derived(forward, count=dl.Parameter(0.0, trainable=False), dense=dl.Dense(4, 4))
    fit_once(model, x)
    model(x)
    assert model.count.value == 3


def test_the_summary_counts_its_parameters(x):
    assert re.search(r"Block.*\(5, 4\)\s+35\b", str(dl.summary(dl.ReLU() >> Block(4), x)))


def test_copies_and_checkpoints(x, tmp_path):
    model, other = Block(4), Block(4)
    expected = model(x)
    dl.save(tmp_path / "block", model)
    other(x)
    dl.load(tmp_path / "block", other)
    for twin in (other, pickle.loads(pickle.dumps(model)), dl.compile(model)):
        assert_close(twin(x), expected, 1e-6)
    twin = copy.deepcopy(model)
    fit_once(twin, x)
    assert_close(model(x), expected, 0)


def branch(self, x):
    return x if x.sum() > 0 else -x


def store(self, x):
    y = np.zeros(4)
    y[0] = x.sum()


def accumulate(self, x):
    total = np.zeros(4)
    total += x[0]


def assign(self, x):
    self.last = x
    return x


@pytest.mark.parametrize(
    ("forward", "line", "remedy"),
    [
        (branch, "if x.sum() > 0", "np.where"),
        (store, "y[0] = x.sum()", "GraphLayer"),
        (accumulate, "total += x[0]", "np.zeros_like"),
        (assign, "self.last = x", "GraphLayer"),
        (lambda self, x: x[x > 0], "x[x > 0]", "np.where"),
        (lambda self, x: np.fft.fft(x), "np.fft.fft(x)", "np.fft.fft has no traced form"),
        (lambda self, x: x.sum(order="C"), "x.sum(order", "call of sum"),
        (lambda self, x: np.array([x, x]), "np.array([x, x])", "np.stack"),
        (lambda self, x: x.view(np.int32), "x.view", "ndarray.view has no traced form"),
        (lambda self, x: x + np.random.random(), "np.random.random()", "dl.generator"),  # noqa: NPY002
    ],
)
def test_errors_give_the_line_and_the_remedy(forward, line, remedy, x):
    with pytest.raises(dl.LayerError, match="Custom") as caught:
        (dl.ReLU() >> make_derived(forward))(x)
    message = str(caught.value)
    assert re.search(rf'File "{re.escape(__file__)}", line \d+\n.*{re.escape(line)}', message)
    assert remedy in message


def test_a_held_layers_error_has_its_path(x):
    with pytest.raises(ValueError, match=r"Dense\(2, 4\) at stage 1.down.1: .*\(5, 3\)"):
        (dl.ReLU() >> Block(4, dl.ReLU() >> dl.Dense(2, 4)))(x)


def test_a_layer_that_is_no_attribute_is_refused(x):
    stray = dl.Dense(4, 4)
    with pytest.raises(dl.LayerError, match="none of its attributes"):
        make_derived(lambda self, x: stray(x)).inspectable_apply(x)


def test_a_parameter_that_would_get_no_gradient_is_refused(x):
    model = dl.Dense(4, 4)
    with pytest.raises(dl.LayerError, match=r"Parameter\(shape=\(4,\).*stop_gradient"):
        dl.objective(lambda y, _: (y * model.bias.value).sum())(None)(x)
    constant = dl.objective(lambda y, _: (model(y) * dl.stop_gradient(model.bias.value)).sum())
    assert constant(None)(x) == pytest.approx((model(x) * model.bias.value).sum(), rel=1e-5)


def test_lambda_and_elementwise_derive_what_is_left_out(x):
    silu = dl.Elementwise(lambda x, a: x / (1 + np.exp(-a * x)), a=1.0)
    extreme = np.array([-200, 0, 3], np.float32)
    assert_close(
        dl.vjp(silu, extreme)[1]([1, 1, 1]), dl.vjp(dl.SiLU(), extreme)[1]([1, 1, 1]), 1e-6
    )
    model = dl.Lambda(lambda x: x - x.mean(1, keepdims=True)) >> silu
    assert dl.is_replayable(model)
    check_layer(model, x)


def test_an_objective_logs_its_terms(x):
    @dl.objective
    def elastic(prediction, target):
        return {"l1": abs(prediction - target).mean(), "l2": ((prediction - target) ** 2).mean()}

    model = dl.Dense(4, 4)
    first = dl.L1(0 * x)(model(x)), dl.MSE(0 * x)(model(x))
    assert dl.TrainingStep(model, elastic, dl.Adam(model)).replayable
    history = fit_once(model, x, loss=elastic)
    assert (history.metrics["l1"][0], history.metrics["l2"][0]) == pytest.approx(first)
    assert history.loss[0] == pytest.approx(sum(first))
    check_layer(elastic(x + 1), x)
    with pytest.raises(dl.TracingError, match="one number"):
        dl.objective(lambda prediction, target: prediction)(x)(x)


def test_gradients_by_name_sum_ties(x):
    shared = dl.Dense(4, 4)
    model = dl.to(shared >> dl.Tanh() >> shared >> dl.Dense(4, 2).frozen(), dtype="float64")
    assert list(dl.compute_gradients(model, x, dl.MSE(x[:, :2]))[1]) == ["0.weight", "0.bias"]
    check_weight_gradients(model, x)
    with pytest.raises(dl.ShapeError, match=r"\(20,\), got \(3,\)"):
        dl.unravel_parameters(model, np.zeros(3))


class Graphed(GraphLayer):
    def __init__(self, inner):
        self.inner = inner

    def forward(self, x):
        return self.inner(x)


@pytest.mark.parametrize(
    "use",
    [
        fit_once,
        lambda model, x: model.adjustment(x, model.aux_data(x), x),
        lambda model, x: dl.grad(lambda x: model(x).sum())(x),
        lambda model, x: dl.vjp(model, x)[1](x),
        lambda model, x: dl.jvp(model.forward, x, x),
        lambda model, x: dl.scan(lambda h, _: (model(h), None), x, length=2),
        lambda model, x: dl.compute_gradients(Graphed(model), x, dl.MSE(x)),
    ],
)
def test_weights_are_freed_without_the_garbage_collector(use, x):
    gc.disable()
    try:
        model = Block(4)
        use(model, x)
        references = list(map(weakref.ref, dl.parameters(model).values()))
        del model
        assert all(reference() is None for reference in references)
    finally:
        gc.enable()


def test_a_cheap_function_of_the_input_is_recomputed_and_a_saved_result_is_copied(rng):
    x = rng.normal(size=(4, 5))
    layer = dl.Lambda(lambda x: np.exp(np.square(x - 1) / 8).reshape(-1))
    y, aux = layer.inspectable_apply(x)
    expected = y.reshape(x.shape) * (x - 1) / 4
    assert sum(saved is not x for saved in aux[1]) == 1  # the exponential, and not x - 1
    y[...] = 0
    np.testing.assert_allclose(layer.backprop(x, aux, np.ones(20)), expected)
