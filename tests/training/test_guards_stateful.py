"""Whatever is changed between calls, replays agree with the layers run one by one in NumPy."""

import functools
import types

import numpy as np
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, invariant, rule

import deeplayer as dl
from deeplayer import kernels

X = np.linspace(-1, 1, 12).reshape(4, 3)
# Few values, since each one that a formula reads is compiled.
VALUES = st.sampled_from([0.5, 0.75, 1.25])

PROGRAM = """
gain = 1.0

def scale(x):
    return x * gain

class Mix(dl.Layer, replayable=True):
    offset = 0.0

    def __init__(self):
        self.weight, self.mask, self.factors = dl.Parameter(np.ones(3)), np.ones(3), [1.0]

    def compute_slope(self):
        factor = self.factors[-1] * settings.nested["factor"] * read_cell() * float(table[1])
        return kernels.elementwise(np.multiply, self.mask, factor)

    def inspectable_apply(self, x):
        operands = x, self.compute_slope(), self.weight.value, self.offset
        return kernels.elementwise(lambda x, s, w, b: x * s + w + b, *operands), None

    def adjustment(self, x, aux, gradient):
        input_gradient = kernels.elementwise(np.multiply, gradient, self.compute_slope())
        return {"weight": kernels.reduce_sum(gradient, 0)}, input_gradient

    def move(self, adjustment):
        dl.move_parameters(self, adjustment)
"""


class Program:
    """A user's module, with a model and the steps that train it."""

    def __init__(self):
        cell = 1.0
        self.globals = {"__name__": "program", "dl": dl, "np": np, "kernels": kernels}
        self.globals["settings"] = types.SimpleNamespace(nested={"factor": 1.0})
        self.globals |= {"table": np.ones(2), "read_cell": lambda: cell}
        exec(PROGRAM, self.globals)
        dl.seed(0)
        self.mix, self.leaky = self.globals["Mix"](), dl.LeakyReLU(0.25)
        scaled = dl.Elementwise(self.globals["scale"], lambda x, y: self.globals["gain"])
        self.model = dl.to(dl.Dense(3, 3) >> self.mix >> self.leaky >> scaled, dtype="f8")
        self.optimizer = dl.Momentum(self.model, lr=0.01)
        self.loss = functools.partial(dl.Huber, delta=1.0)
        self.step = dl.TrainingStep(self.model, self.loss, self.optimizer)


def replace_velocity(program, value):
    for state in program.optimizer.state.values():
        state["velocity"] = np.full_like(state["velocity"], value)


def set_cell(program, value):
    program.globals["read_cell"].__closure__[0].cell_contents = value


def patch_method(program, value):
    type(program.mix).compute_slope = lambda self: kernels.elementwise(np.add, self.mask, value)


def toggle_override(program, value):
    if vars(program.leaky).pop("backprop", None) is None:
        program.leaky.backprop = lambda x, y, gradient: np.clip(gradient, -value, value)


CHANGES = {
    "global": lambda p, value: p.globals.update(gain=value),
    "cell": set_cell,
    "nested dict": lambda p, value: p.globals["settings"].nested.update(factor=value),
    "global array": lambda p, value: p.globals["table"].fill(value),
    "list attribute": lambda p, value: p.mix.factors.append(value),
    "array attribute": lambda p, value: p.mix.mask.fill(value),
    "new array attribute": lambda p, value: setattr(p.mix, "mask", np.full(3, value)),
    "instance attribute": lambda p, value: setattr(p.mix, "offset", value),
    "class attribute": lambda p, value: setattr(type(p.mix), "offset", value),
    "method": patch_method,
    "override": toggle_override,
    "vars": lambda p, value: vars(p.leaky).update(slope=value),
    "parameter": lambda p, value: p.mix.weight.value.fill(value),
    "trainable": lambda p, value: setattr(p.model[0].bias, "trainable", value < 1),
    "momentum": lambda p, value: setattr(p.optimizer, "momentum", value / 2),
    "state": replace_velocity,
    "keywords": lambda p, value: p.loss.keywords.update(delta=value),
}
FIT_OPTIONS = {"epochs": 1, "batch_size": 2, "shuffle": False, "progress": False}
CALLS = {
    "backprop": lambda p: p.model.backprop(X, p.model.aux_data(X), X),
    "step": lambda p: p.step(X, X),
    "learn": lambda p: p.model.learn(X, p.loss(X)),
    "fit": lambda p: dl.fit(p.model, X, X, loss=p.loss, optimizer=p.optimizer, **FIT_OPTIONS).loss,
}


class Replays(RuleBasedStateMachine):
    def __init__(self):
        super().__init__()
        self.replayed, self.plain = Program(), Program()
        self.called = set()

    def compare(self, call):
        with kernels.reference():
            expected = call(self.plain)
        np.testing.assert_allclose(call(self.replayed), expected, rtol=1e-9, atol=1e-12)

    @rule(name=st.sampled_from(list(CHANGES)), value=VALUES)
    def change(self, name, value):
        CHANGES[name](self.replayed, value), CHANGES[name](self.plain, value)

    @rule(name=st.sampled_from(list(CALLS)))
    def add_call(self, name):
        self.called.add(name)

    @invariant()
    def results_agree(self):
        for name in sorted(self.called):
            self.compare(CALLS[name])
        self.compare(lambda program: program.model(X))


TestReplays = Replays.TestCase
TestReplays.settings = settings(max_examples=settings().max_examples // 8, stateful_step_count=12)
