"""A replay gives what plain Python would give at that moment, or it refuses by name."""

import collections
import dataclasses
import functools
import gc
import inspect
import itertools
import math
import os
import random
import sys
import threading
import types
import weakref

import numpy as np
import pytest

import deeplayer as dl
from deeplayer import kernels
from deeplayer.compiler import guards
from deeplayer.compiler.plan import Plan

X = np.array([[1.0, -2.0], [3.0, 4.0]], np.float32)
FACTOR = 2.0
OPTIONS = {"factor": 2.0, "step": 0}
THIS_MODULE = sys.modules[__name__]


@pytest.fixture
def plans(monkeypatch):
    """Gets an entry for each plan that is traced."""
    created, create = [], Plan.__init__

    def create_counted(*arguments, **options):
        created.append(None)
        create(*arguments, **options)

    monkeypatch.setattr(Plan, "__init__", create_counted)
    return created


class Scaled(dl.Function, replayable=True):
    """x times `get_factor(self)`."""

    def __init__(self, get_factor):
        self.get_factor = get_factor

    def inspectable_apply(self, x):
        factor = self.get_factor(self)
        return kernels.elementwise(np.multiply, x, factor), kernels.elementwise(np.positive, factor)

    def backprop(self, x, factor, gradient):
        return kernels.elementwise(np.multiply, gradient, factor)


class StrictScaled(Scaled, replayable=True):
    def inspectable_apply(self, x):
        with guards.strict():
            return super().inspectable_apply(x)


@dataclasses.dataclass(slots=True)
class Slotted:
    factor: float = 2.0


def list_sources(monkeypatch):
    """By name: a function that reads 2, and one that makes it read 5."""
    cell, items, array, half = 2.0, [[2.0]], np.array([2.0]), np.array([2.0], np.float16)
    space, slotted, queue = types.SimpleNamespace(a=2.0), Slotted(), collections.deque([2.0])
    module, members = types.ModuleType("settings"), {2.0}
    module.factor = 2.0
    parameter, user_list = dl.Parameter([2.0]), collections.UserList([2.0])
    polynomial, objects = np.polynomial.Polynomial([2.0]), np.array([[2.0], []], object)
    masked = np.ma.array([5.0, 2.0], mask=[True, False])

    class Settings:
        factor = 2.0

        @property
        def doubled(self):
            return 2 * self.half

        def get(self):
            return 2.0

    class Inherits(Settings): ...

    settings = Inherits()
    settings.half = 1.0

    def set_cell():
        nonlocal cell
        cell = 5.0

    def read_default(factor=2.0):
        return factor

    def read_keyword(*, factor=2.0):
        return factor

    def read_code():
        return 2.0

    def read_import():
        from tests.training.test_guards import FACTOR

        return FACTOR

    @functools.lru_cache
    def get_settings():
        return types.SimpleNamespace(factor=2.0)

    bound = functools.partial(read_keyword, factor=2.0)
    read_code.factor = 2.0

    def set_global():
        monkeypatch.setattr(THIS_MODULE, "FACTOR", 5.0)

    return {
        "global": (lambda: FACTOR, set_global),
        "nested function": (lambda: sum(FACTOR for _ in "a"), set_global),
        "local import": (read_import, set_global),
        "cell": (lambda: cell, set_cell),
        "dict": (lambda: OPTIONS["factor"], lambda: monkeypatch.setitem(OPTIONS, "factor", 5.0)),
        "dict.get": (lambda: OPTIONS.get("new", 2), lambda: monkeypatch.setitem(OPTIONS, "new", 5)),
        "nested list": (lambda: items[0][-1], lambda: items[0].append(5.0)),
        "deque": (lambda: queue[0], lambda: queue.appendleft(5.0)),
        "set": (lambda: max(members), lambda: members.add(5.0)),
        "array": (lambda: float(array[0]), lambda: array.fill(5)),
        "float16": (lambda: float(half[0]), lambda: half.fill(5)),
        "parameter": (lambda: float(parameter.value[0]), lambda: parameter.value.fill(5)),
        "library class": (lambda: user_list[0], lambda: user_list.insert(0, 5.0)),
        "callable library class": (lambda: float(polynomial(1)), lambda: polynomial.coef.fill(5)),
        "library constant": (lambda: math.tau // 3, lambda: monkeypatch.setattr(math, "tau", 15.0)),
        "array of objects": (lambda: objects[0][0], lambda: objects[0].insert(0, 5.0)),
        "mask": (lambda: float(masked.max()), lambda: masked.mask.fill(False)),
        "namespace": (lambda: space.a, lambda: vars(space).update(a=5.0)),
        "getattr": (lambda: getattr(space, "b", 2.0), lambda: setattr(space, "b", 5.0)),
        "computed getattr": (lambda: getattr(space, "A".lower()), lambda: setattr(space, "a", 5)),
        "slot": (lambda: slotted.factor, lambda: setattr(slotted, "factor", 5.0)),
        "module": (lambda: module.factor, lambda: setattr(module, "factor", 5.0)),
        "base class": (lambda: settings.factor, lambda: setattr(Settings, "factor", 5.0)),
        "shadowed": (lambda: settings.factor, lambda: setattr(settings, "factor", 5.0)),
        "property": (lambda: settings.doubled, lambda: setattr(settings, "half", 2.5)),
        "method": (lambda: settings.get(), lambda: setattr(Inherits, "get", lambda _: 5.0)),
        "default": (read_default, lambda: setattr(read_default, "__defaults__", (5.0,))),
        "keyword": (read_keyword, lambda: read_keyword.__kwdefaults__.update(factor=5.0)),
        "code": (read_code, lambda: setattr(read_code, "__code__", (lambda: 5.0).__code__)),
        "function": (lambda: read_code.factor, lambda: setattr(read_code, "factor", 5.0)),
        "cached": (lambda: get_settings().factor, lambda: setattr(get_settings(), "factor", 5.0)),
        "environment": (
            lambda: int(os.getenv("FACTOR", 2)),
            lambda: monkeypatch.setenv("FACTOR", "5"),
        ),
        "partial": (bound, lambda: bound.keywords.update(factor=5.0)),
    }


@pytest.mark.parametrize("source", list_sources(None))
def test_a_change_takes_effect_in_each_kind_of_traced_code(source, monkeypatch):
    read, change = list_sources(monkeypatch)[source]

    class Descent(dl.Rule):
        @staticmethod
        def formula(gradient, lr, factor):
            return gradient * factor

        def coefficients(self, lr, step):
            return lr, read()

    def run_rule(x):
        layer.weight.value = np.zeros((2, 2))
        rule.step({"weight": x})
        return layer.weight.value

    def scale(x):
        return x * read()

    layer = dl.Dense(2, 2, bias=False)
    rule = Descent(layer)
    calls = [
        dl.Flatten() >> Scaled(lambda _: read()),
        dl.Flatten() >> dl.Elementwise(scale, lambda x, y: read()),
        dl.Elementwise(scale, lambda x, y: read()),
        functools.partial(kernels.elementwise, scale),
        kernels.kernel(lambda x: kernels.elementwise(np.multiply, x, read())),
        run_rule,
    ]
    for factor in (2, 5):
        for call in calls * 2:
            np.testing.assert_array_equal(call(X), factor * X, err_msg=repr(call))
        change()


def test_a_formula_sees_the_training_mode():
    layer = dl.Elementwise(lambda x: x * (1 + dl.is_training()), lambda x, y: 1.0)
    for model, mode in itertools.product([layer, dl.Flatten() >> layer], [False, True, False]):
        with dl.training(mode):
            np.testing.assert_array_equal(model(X), X * (1 + mode))


def test_a_change_costs_only_the_plans_that_read_it(plans, monkeypatch):
    class Counted(dl.Learner):
        body = dl.Dense(2, 2) >> dl.Dropout(0.25) >> Scaled(lambda _: OPTIONS["factor"])
        step_count = 0

    model, other = Counted(), dl.Dense(2, 2) >> dl.LeakyReLU()
    optimizer = dl.Momentum(model)
    step = dl.TrainingStep(model, dl.MSE, optimizer)
    step(X, X), model(X), other(X), plans.clear()
    model.step_count += 1
    model.body[0].note = "unread"
    model.body[1].rate, optimizer.momentum, optimizer.lr = float("0.25"), float("0.9"), 0.5
    monkeypatch.setitem(OPTIONS, "step", 1)
    other[1].slope = 0.5
    step(X, X), model(X)
    assert not plans
    optimizer.momentum = 0.5
    step(X, X), model(X)
    assert len(plans) == 1


def test_array_attributes_and_parameters_are_read_live(plans):
    layer = Scaled(lambda self: kernels.elementwise(np.add, -self.masks["a"][0], -self.w.value))
    layer.masks, layer.w = {"a": [np.ones(2)]}, dl.Parameter([1.0, 1.0])
    model = dl.Flatten() >> layer
    model(X), plans.clear()
    layer.masks["a"][0][...], layer.w.value = 2, [3, 3]
    np.testing.assert_array_equal(model(X), -5 * X)
    assert not plans
    layer.masks["a"][0] = np.zeros(2)
    np.testing.assert_array_equal(model(X), -3 * X)


def test_an_array_attribute_may_decide_a_branch():
    layer = StrictScaled(lambda self: 2.0 if self.flags[0] else 5.0)
    layer.flags = np.array([True])
    model = dl.Flatten() >> layer
    np.testing.assert_array_equal(model(X), 2 * X)
    layer.flags[0] = False
    np.testing.assert_array_equal(model(X), 5 * X)


def test_built_in_layers_follow_each_kind_of_change(monkeypatch):
    model = dl.Reshape(2, 1) >> dl.LeakyReLU(0.5)
    model[0].shape = [2, 1]
    model(X)
    model[0].shape.reverse()
    assert model(X).shape == (2, 1, 2)
    vars(model[1]).update(slope=0.25)
    assert model(X)[0, 0, 1] == -0.5
    del model[1].slope
    for slope in (2.0, 3.0):
        monkeypatch.setattr(dl.LeakyReLU, "slope", slope, raising=False)
        assert model(X)[0, 0, 1] == -2 * slope
    with monkeypatch.context() as patch:
        patch.setattr(dl.Elementwise, "inspectable_apply", lambda _, x: (np.sort(-x), None))
        assert model(X).tolist() == [[[-1, 2]], [[-4, -3]]]
    assert model(X)[0, 0, 1] == -6


def test_a_replaced_state_array_is_the_one_that_is_used():
    layer = dl.Dense(1, 1, bias=False, initializer=dl.Constant(0))
    optimizer = dl.Momentum(layer, lr=1, momentum=0.5)
    optimizer.step({"weight": np.ones((1, 1))})
    optimizer.state["weight"]["velocity"] = np.full((1, 1), 10, np.float32)
    optimizer.step({"weight": np.ones((1, 1))})
    assert layer.weight.value == -7


@pytest.mark.parametrize("edited", ["list", "float16", "keywords", "data", "big-endian data"])
def test_in_fit_a_change_takes_effect_at_the_step_after_its_callback(edited):
    def train(is_replayed):
        dl.seed(0)
        model = dl.Dense(2, 2)
        x = np.tile(X, (4, 1)).astype(">f4" if edited == "big-endian data" else np.float16)
        weights = np.ones(2, np.float16) if edited == "float16" else [1.0, 1.0]
        loss, optimizer = (
            functools.partial(dl.CrossEntropy, class_weights=weights),
            dl.SGD(model, 1),
        )

        class Edit(dl.Callback):
            def on_step(self, run):
                if edited == "keywords":
                    loss.keywords["smoothing"] = 0.5
                elif edited.endswith("data"):
                    x[...] /= 2
                else:
                    weights[0] += 1

        y = np.arange(8) % 2
        if is_replayed:
            options = {"batch_size": 2, "shuffle": False, "progress": False, "callbacks": Edit()}
            dl.fit(model, x, y, loss=loss, optimizer=optimizer, epochs=1, **options)
        for start in () if is_replayed else range(0, 8, 2):
            with kernels.reference():
                model.learn(x[start : start + 2], loss(y[start : start + 2]), 1)
            Edit().on_step(None)
        return model.weight.value

    np.testing.assert_allclose(train(True), train(False), rtol=1e-4)


def test_a_generator_draws_what_python_would_on_each_call():
    def draw(self):
        generator = dl.generator()
        return kernels.elementwise(np.add, generator.normal(size=2), generator.permutation(2))

    def train(is_replayed):
        dl.seed(0)
        model = dl.Dense(2, 2) >> dl.Dropout(0.25) >> StrictScaled(draw) >> dl.Dropout(0.25)
        x, options = np.tile(X, (20, 1)), {"epochs": 2, "batch_size": 2, "progress": False}
        with kernels.reference() if not is_replayed else dl.training(False):
            history = dl.fit(model, x, x, loss=dl.MSE, optimizer=dl.SGD(model), **options)
            return [*history.loss, *model(X).ravel(), *model(X).ravel()]

    np.testing.assert_allclose(train(True), train(False), rtol=1e-4)


def test_an_optimizer_follows_the_layers_inside_a_python_composite():
    class Holder(dl.Composite):
        def __init__(self):
            self.parts = [dl.Dense(2, 2)]

        def children(self):
            return tuple(self.parts)

        inspectable_apply = adjustment = None

    model = Holder()
    optimizer = dl.SGD(model, lr=1)
    for _ in range(2):
        model.parts[0].weight = dl.Parameter(np.zeros((2, 2)))
        optimizer.step(({"weight": X},))
        np.testing.assert_array_equal(model.parts[0].weight.value, -X)


def test_state_that_python_layers_keep_costs_no_new_trace(plans):
    class Remembers(dl.Function):
        def inspectable_apply(self, x):
            self.input = self.output = self.shape = self.calls = x
            return x, None

        def backprop(self, x, aux, gradient):
            return gradient

    counter = Scaled(lambda self: self.log.append(None) or 1.0)
    counter.log = []
    model = counter >> dl.Dense(2, 2) >> Remembers() >> dl.Dense(2, 2)
    step = dl.TrainingStep(model, dl.MSE, dl.Adam(model))
    step(X, X), step(X, X), plans.clear(), step(X, X)
    assert (len(plans), len(counter.log)) == (0, 3)


def count_on_self(self):
    self.count += 1
    return float(self.count)


def append_to_list(self):
    self.log.append(None)
    return float(len(self.log))


def assign_global(self):
    global FACTOR
    FACTOR += 1
    return FACTOR


def draw_from_numpy(self):
    return np.random.rand()  # noqa: NPY002


def draw_from_python(self):
    return random.random()


def draw_from_attribute(self):
    return self.generator.random()


def read_iterator(self):
    return float(next(self.counter))


def read_large_array(self):
    return float(LARGE[0])


def read_large_list(self):
    return LONG[0]


def read_opaque_object(self):
    return LOCAL.factor


def draw_unseeded(self):
    return 1 + 0 * np.random.default_rng().random()


def shuffle_in_place(self):
    return dl.generator().shuffle([1, 2]) or 1.0


LARGE, LONG, LOCAL = np.ones(100_000), [1.0] * 20_000, threading.local()
LOCAL.factor = 3.0
UNREPLAYABLE = {
    count_on_self: "assigns to `count`",
    append_to_list: "modifies `log`",
    assign_global: "assigns to `FACTOR`",
    draw_from_numpy: r"draws from `np.random`.*dl\.generator",
    draw_from_python: r"draws from `random`.*dl\.generator",
    draw_from_attribute: "draws from `generator`",
    read_iterator: "`counter`, an iterator",
    read_large_array: "`LARGE`, a writable array.*attribute of the layer",
    read_large_list: "`LONG`, a list of 20,000 items",
    read_opaque_object: "`LOCAL`.*opaque",
    draw_unseeded: "unseeded generator",
    shuffle_in_place: "`shuffle` of a generator",
}


def create_stateful(cls, function, monkeypatch):
    monkeypatch.setattr(THIS_MODULE, "FACTOR", 2.0)
    random.seed(0), np.random.seed(0)  # noqa: NPY002
    layer = cls(function)
    layer.count, layer.log, layer.counter = 0, [], itertools.count()
    layer.generator = np.random.default_rng(0)
    return layer


@pytest.mark.parametrize("function", UNREPLAYABLE, ids=lambda function: function.__name__)
def test_what_cannot_be_replayed_is_refused_by_name_or_runs_from_python(function, monkeypatch):
    layer = create_stateful(StrictScaled, function, monkeypatch)
    with pytest.raises(dl.ReplayError, match=UNREPLAYABLE[function]) as raised:
        (dl.Flatten() >> layer)(X)
    lines, first_line = inspect.getsourcelines(function)
    line = first_line + 1 + (function is assign_global)
    assert f'"{__file__}", line {line}\n    {lines[line - first_line].strip()}' in str(raised.value)
    assert (layer.count, layer.log, FACTOR) == (0, [], 2.0)

    layer = create_stateful(Scaled, function, monkeypatch)
    expected = [layer(X) for _ in range(3)]
    model = dl.Flatten() >> create_stateful(Scaled, function, monkeypatch)
    np.testing.assert_array_equal([model(X) for _ in range(3)], expected)


@pytest.mark.parametrize("library", ["pandas", "polars"])
def test_a_column_of_a_table_is_refused_or_read_by_python(library):
    column = pytest.importorskip(library).Series([2.0])
    with pytest.raises(dl.ReplayError, match=r"`column`.*Series.*NumPy array"):
        (dl.Flatten() >> StrictScaled(lambda _: column[0]))(X)
    model = dl.Flatten() >> Scaled(lambda _: float(column[0]))
    for factor in (2.0, 5.0):
        column[0] = factor
        np.testing.assert_array_equal(model(X), factor * X)


def test_a_derived_layer_follows_changes_and_refuses_an_update_of_itself(monkeypatch):
    class Noisy(dl.Derived):
        def __init__(self):
            self.mask, self.is_accumulating = np.ones(2, np.float32), False

        def forward(self, x):
            if self.is_accumulating:
                self.mask += x[0]
            return dl.generator().normal(x * (self.mask * FACTOR), 1.0)

    layer = Noisy()
    for _ in range(2):
        dl.seed(0)
        expected = [layer.forward(X) for _ in range(2)]
        dl.seed(0)
        np.testing.assert_allclose([layer(X) for _ in range(2)], expected, rtol=1e-5)
        layer.mask[0] = 3
        monkeypatch.setattr(THIS_MODULE, "FACTOR", 5.0)
    layer.is_accumulating = True
    with pytest.raises(dl.ReplayError, match="forward assigns to `mask`"):
        layer(X)
    assert layer.mask.tolist() == [3, 1]


def test_a_backward_pass_refuses_another_chains_aux():
    a, b = (dl.Dense(2, 2) >> dl.Tanh() for _ in range(2))
    with pytest.raises(dl.StructureError, match="not that of Dense"):
        b.adjustment(X, a.aux_data(X), X)
    np.testing.assert_array_equal(
        a[:].backprop(X, a.aux_data(X), X), a.backprop(X, a.aux_data(X), X)
    )


@pytest.mark.parametrize("in_chain", [False, True])
@pytest.mark.parametrize(
    "layer",
    [
        dl.Tanh(),
        dl.Softmax(),
        dl.LSTM(2, 2),
        dl.RBM(2, 2),
        dl.Flatten(),
        dl.Dropout(),
        dl.Repeat(dl.Tanh(), 0),
        dl.Chain(),
    ],
    ids=repr,
)
def test_writing_into_a_result_changes_nothing_else(layer, in_chain):
    original = X[None] if isinstance(layer, dl.LSTM) else X
    model, x = dl.Chain(layer) if in_chain else layer, original.copy()
    y, aux = model.inspectable_apply(x)
    gradient = np.ones_like(y)
    expected = model.backprop(x, aux, gradient).copy()
    for result in (
        y,
        model(x),
        model.backprop(x, aux, gradient),
        model.adjustment(x, aux, gradient)[1],
    ):
        result -= 1
    np.testing.assert_array_equal(x, original)
    np.testing.assert_array_equal(model.backprop(x, aux, gradient), expected)


@pytest.mark.parametrize(
    "last", [dl.Tanh, lambda: dl.Lambda(np.sin), lambda: dl.Lambda(np.negative, lambda x, g: -g)]
)
def test_a_deleted_model_is_freed_without_the_garbage_collector(last):
    def train():
        model = dl.Dense(2, 2) >> Scaled(lambda _: FACTOR) >> dl.Dense(2, 2) >> last()
        optimizer = dl.Adam(model)
        dl.fit(
            model, X, X, loss=dl.MSE, optimizer=optimizer, epochs=2, batch_size=2, progress=False
        )
        dl.TrainingStep(model, dl.MSE, optimizer)(X, X)
        optimizer.step(model.adjustment(X, model.aux_data(X), X)[0])
        model.learn(X, dl.MSE(X)), model(X)
        arrays = model[0].weight.value, optimizer.state["0.weight"]["mean"]
        return [weakref.ref(each) for each in (model, optimizer, *(a.base for a in arrays))]

    gc.disable()
    try:
        assert [reference() is None for reference in train()] == [True] * 4
    finally:
        gc.enable()
