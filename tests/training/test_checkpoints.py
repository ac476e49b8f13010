"""What `save` stores, and what `load` refuses."""

import collections
import dataclasses
import enum
import fractions
import pathlib
import random
import threading
import types
import typing

import numpy as np
import pytest
import safetensors.numpy
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays

import deeplayer as dl
from deeplayer.backend.models import state


class Holder(dl.Layer):
    def __init__(self, **attributes):
        vars(self).update(attributes)

    def inspectable_apply(self, x):
        return self.w * x, None

    def adjustment(self, x, aux, gradient):
        return gradient * x, gradient * self.w

    def move(self, adjustment):
        self.w = self.w + adjustment


@dataclasses.dataclass(frozen=True, slots=True)
class Spring:
    stiffness: float
    rest: typing.Any


class Point(typing.NamedTuple):
    x: float
    y: float


class Colour(enum.Enum):
    RED = 1
    BLUE = 2


class Tally:
    def __init__(self, count):
        self.count, self.itself = count, self


@pytest.fixture
def path(tmp_path):
    return tmp_path / "model.safetensors"


def network(hidden=5):
    return dl.Dense(3, hidden) >> dl.Tanh() >> dl.Dense(hidden, 2)


def bits(model):
    return {name: array.tobytes() for name, array in state(model).items()}


def spelled(value):
    if isinstance(value, np.ndarray | np.generic):
        return type(value), value.dtype.newbyteorder("="), value.shape, repr(value.tolist())
    if isinstance(value, dict):
        return [(key, spelled(part)) for key, part in value.items()]
    if isinstance(value, list | tuple):
        return type(value), [spelled(part) for part in value]
    if isinstance(value, Spring):
        return Spring, spelled([value.stiffness, value.rest])
    return type(value), value if isinstance(value, set | frozenset) else repr(value)


leaves = st.one_of(
    st.none(),
    st.booleans(),
    st.integers(),
    st.floats(),
    st.text(),
    st.binary(),
    st.complex_numbers(),
    st.fractions(),
    st.sampled_from([Colour.BLUE, range(1, 9, 2), slice(None, 3), pathlib.Path("a/b")]),
    st.sets(st.integers()),
    st.builds(Point, st.floats(), st.floats()),
    st.floats(width=32).map(np.float32),
    arrays.arrays(
        st.sampled_from(["?", "u1", ">i2", "i8", "f2", ">f4", "f8", "c16", "U3", "M8[s]"]),
        arrays.array_shapes(min_dims=0, min_side=0, max_side=3),
    ).flatmap(lambda array: st.sampled_from([array, array.T])),
)
values = st.recursive(
    leaves,
    lambda inner: st.one_of(
        st.lists(inner, max_size=3),
        st.tuples(inner, inner),
        st.dictionaries(st.integers() | st.text() | st.tuples(st.integers()), inner, max_size=3),
        st.builds(Spring, st.floats(), inner),
    ),
    max_leaves=8,
)


@given(st.lists(values, min_size=4, max_size=4))
def test_any_plain_value_comes_back(path, value):
    dl.save(path, Holder(value=value))
    for twin in (Holder(value=None), Holder(), Holder(value=value)):
        dl.load(path, twin)
        assert spelled(twin.value) == spelled(value)


def test_load_keeps_live_arrays_and_replays_see_it(path, rng):
    model, twin, x = network(), network(), rng.normal(size=(7, 3))
    live, before = dl.parameters(twin), twin(x)
    dl.save(path, model)
    dl.load(path, twin)
    assert all(array is live[name] for name, array in dl.parameters(twin).items())
    assert (twin(x) == model(x)).all()
    assert (twin(x) != before).all()


def test_other_readers_find_the_parameters_by_name(path):
    model = network()
    dl.save(path, model)
    assert {n: a.tobytes() for n, a in safetensors.numpy.load_file(path).items()} == bits(model)


def test_one_state_gives_one_file(path, tmp_path):
    model = network()
    dl.save(path, model)
    dl.save(tmp_path / "again", model)
    assert path.read_bytes() == (tmp_path / "again").read_bytes()


def test_adam_resumes(path):
    unbroken, resumed = Holder(w=0.0), Holder(w=5.0)
    first, second = dl.Adam(unbroken, lr=0.1), dl.Adam(resumed, lr=7.0)
    first.step(1.0)
    dl.save(path, unbroken, first)
    dl.load(path, resumed, second)
    first.step(-1.0)
    second.step(-1.0)
    assert resumed.w == unbroken.w == pytest.approx(-0.094737, abs=1e-6)


@pytest.mark.parametrize("rule", [dl.SGD, dl.Momentum, dl.Adagrad, dl.RMSProp, dl.Adam, dl.AdamW])
def test_a_traced_step_goes_back_to_a_loaded_state(path, rng, rule):
    model, x, y = network(), rng.normal(size=(7, 3)), rng.normal(size=(7, 2))
    optimizer = rule(model, lr=0.05, accumulate=2, schedule=lambda t: 1 / (1 + t))
    step = dl.TrainingStep(model, dl.MSE, optimizer)
    for _ in range(3):
        step(x, y)
    dl.save(path, model, optimizer)
    expected = [step(x, y) for _ in range(4)], bits(model)
    optimizer.lr = 1.0
    dl.load(path, model, optimizer)
    assert ([step(x, y) for _ in range(4)], bits(model)) == expected


def test_a_users_optimizer_is_stored(path, rng):
    class Heavy(dl.Optimizer):
        velocity = None

        def step(self, adjustment):
            self.velocity = dl.add(self.velocity, dl.scale(adjustment, -0.01))
            self.model.move(self.velocity)

    x, y = rng.normal(size=(7, 3)), rng.normal(size=(7, 2))
    steps = [dl.TrainingStep(model, dl.MSE, Heavy(model)) for model in (network(), network())]
    steps[0](x, y)
    dl.save(path, steps[0].model, steps[0].optimizer)
    dl.load(path, steps[1].model, steps[1].optimizer)
    assert [steps[0](x, y) for _ in range(3)] == [steps[1](x, y) for _ in range(3)]


def test_random_streams_go_on(path):
    def make(seed):
        mersenne = np.random.Generator(np.random.MT19937(seed))
        own = [np.random.default_rng(seed), mersenne, np.random.RandomState(seed)]
        return Holder(own=[*own, random.Random(seed)])

    def draw(layer):
        return [each.random() for each in (*layer.own, dl.generator())]

    model = make(1)
    dl.save(path, model, dl.SGD(model))
    expected = draw(model)
    for twin in (make(2), Holder(own=None)):
        dl.load(path, twin, dl.SGD(twin))
        assert draw(twin) == expected
    dl.save(path, {"model": model, "sgd": dl.SGD(model)})
    expected = draw(model)
    dl.load(path, {"model": twin, "sgd": dl.SGD(twin)})
    assert draw(twin) == expected


def test_loading_a_model_alone_keeps_the_seed(path):
    dl.save(path, body := network(), dl.Adam(body))
    dl.seed(1)
    expected = bits(dl.Dense(2, 2))
    dl.seed(1)
    dl.load(path, body)
    assert bits(dl.Dense(2, 2)) == expected


def test_ties_stay_and_must_agree(path):
    def chain(pattern):
        layers = {name: Holder(w=float(ord(name))) for name in pattern}
        return dl.Chain(layers[name] for name in pattern)

    dl.save(path, chain("aba"))
    twin = chain("xyx")
    dl.load(path, twin)
    assert twin[0] is twin[2]
    assert [layer.w for layer in twin] == [97, 98, 97]
    for pattern in ("xyz", "xyy"):
        with pytest.raises(dl.CheckpointError, match=r"layer 2: .* tied to 0"):
            dl.load(path, chain(pattern))


def test_a_shared_parameter_must_be_shared(path):
    def pair(shared):
        model = dl.Dense(2, 2) >> dl.Dense(2, 2)
        model[1].weight = model[int(not shared)].weight
        return model

    for shared in (True, False):
        dl.save(path, pair(shared))
        dl.load(path, pair(shared))
        with pytest.raises(dl.CheckpointError, match=r"1\.weight: the ties differ"):
            dl.load(path, pair(not shared))


def test_sharing_follows_the_file_and_given_arrays_are_not_written(path):
    shared, start = np.ones(3), np.zeros(3)
    dl.save(path, Holder(a=shared, b=shared, c=np.full(3, 2.0)))
    twin = Holder(a=start, b=np.zeros(3), c=start)
    dl.load(path, twin)
    assert twin.a is twin.b
    assert [twin.a[0], twin.c[0], start[0]] == [1, 2, 0]


def test_views_stay_views(path):
    def make(flat):
        return Holder(flat=flat, head=flat[:2])

    dl.save(path, make(np.arange(4.0)))
    twin = make(np.zeros(4))
    dl.load(path, twin)
    twin.flat += 1
    assert twin.head.tolist() == [1, 2]


def test_objects_and_containers_keep_their_kind(path):
    def make(n):
        return Holder(
            tally=Tally(n),
            counts=collections.defaultdict(int, {n: n}),
            recent=collections.deque([n], maxlen=2),
            options=types.SimpleNamespace(n=fractions.Fraction(n, 7)),
            function=np.tanh,
            parts=[dl.Dense(2, 2)],
        )

    model, twin = make(1), make(2)
    tally = twin.tally
    dl.save(path, model)
    dl.load(path, twin)
    assert (tally.count, twin.tally, tally.itself) == (1, tally, tally)
    assert (twin.counts[1], twin.counts[2], twin.recent.maxlen) == (1, 0, 2)
    assert (twin.recent, twin.options, twin.function) == (model.recent, model.options, np.tanh)
    assert bits(twin) == bits(model) != {}


def test_wrappers_do_not_matter(path):
    class Net(dl.Learner):
        body = network()

    model = network()
    dl.save(path, model)
    for twin in (Net(), network().frozen(), dl.Dense(3, 5).frozen() >> dl.Tanh() >> dl.Dense(5, 2)):
        dl.load(path, twin)
        assert bits(twin) == bits(model)


@pytest.mark.parametrize("wrap", [dl.Residual, dl.Layer.frozen, lambda x: dl.Repeat(x, 2)])
def test_a_wrapper_that_an_attribute_holds_stays(path, rng, wrap):
    model, twin = (Holder(part=wrap(dl.Dense(2, 2))) for _ in range(2))
    part, x = twin.part, rng.normal(size=(3, 2))
    dl.save(path, model)
    dl.load(path, twin)
    assert twin.part is part
    assert (part(x) == model.part(x)).all()


def test_what_a_learner_gains_later_comes_back_to_the_learner(path):
    class Net(dl.Learner):
        body = network()

    model, twin = Net(), Net()
    model.mean, model.classes = np.ones(3), ["no", "yes"]
    dl.save(path, model)
    dl.load(path, twin)
    assert (twin.mean.tolist(), twin.classes) == ([1, 1, 1], ["no", "yes"])


def test_what_is_no_model_never_replaces_a_file(path):
    model = network()
    dl.save(path, model)
    for arguments in ((path, None), (path, dl.History()), (model, path)):
        for call in (dl.save, dl.load):
            with pytest.raises(dl.CheckpointError, match="path comes first"):
                call(*arguments)
    dl.load(path, model)


def test_several_models_share_a_file(path):
    models, twins = ({"encoder": network(), "decoder": dl.Dense(2, 3)} for _ in range(2))
    dl.save(path, models)
    dl.load(path, twins)
    assert bits(twins) == bits(models)


def test_every_mismatch_is_named_and_nothing_changes(path):
    model = network() >> Holder(w=np.ones(2))
    dl.save(path, model, dl.Adam(model))
    twin = dl.Dense(3, 5) >> dl.ReLU() >> dl.Dense(5, 4, bias=False) >> Holder(w=np.ones(4), b=1.0)
    before, stream = bits(twin), dl.backend.random.STREAM.copy()
    with pytest.raises(dl.CheckpointError) as caught:
        dl.load(path, twin, dl.SGD(twin))
    for part in ("Tanh", "ReLU", "2.weight", "(2, 5)", "(4, 5)", "2.bias", "3.w", "3.b", "SGD"):
        assert part in str(caught.value)
    assert bits(twin) == before
    assert (stream == dl.backend.random.STREAM).all()


@pytest.mark.parametrize(
    ("saved", "loaded", "message"),
    [
        (lambda: dl.Conv2d(1, 1, 3), lambda: dl.Conv2d(1, 1, 3, stride=2), "stride"),
        (lambda: dl.Dense(2, 2, bias=False), lambda: dl.Dense(2, 2), "bias"),
        (lambda: dl.to(network(), dtype="float64"), network, "float64"),
        (network, lambda: network() >> dl.ReLU(), "layer 3"),
        (lambda: dl.MaxPool2d(2, stride=1), lambda: dl.MaxPool2d(2), "stride"),
        (lambda: dl.Residual(dl.Dense(2, 2)), lambda: dl.Dense(2, 2), "has Residual"),
        (lambda: dl.Tanh() >> dl.ReLU(), lambda: dl.Sum(dl.Tanh(), dl.ReLU()), "has Sum"),
        (lambda: network() >> dl.Dense(2, 2), network, "layer 3"),
        (lambda: Holder(w=[np.ones(2)]), lambda: Holder(w=[np.ones(2)] * 2), "list of 1"),
        (lambda: Holder(f=np.tanh), lambda: Holder(f=None), "code"),
    ],
)
def test_another_architecture_is_refused(path, saved, loaded, message):
    dl.save(path, saved())
    with pytest.raises(dl.CheckpointError, match=message):
        dl.load(path, loaded())


def test_the_optimizer_must_be_there_and_be_the_models(path):
    model = network()
    with pytest.raises(dl.CheckpointError, match="another model"):
        dl.save(path, model, dl.Adam(network()))
    dl.save(path, model)
    with pytest.raises(dl.CheckpointError, match="no optimizer"):
        dl.load(path, model, dl.Adam(model))
    dl.save(path, model, dl.Adam(model[2:]))
    with pytest.raises(dl.CheckpointError, match="trains the layers"):
        dl.load(path, model, dl.Adam(model))


def endless():
    loop = []
    loop.append(loop)
    return loop


@pytest.mark.parametrize(
    "value",
    [threading.Lock(), object(), iter([1]), np.array([None]), np.ma.masked_all(2), endless()],
    ids=lambda value: type(value).__name__,
)
def test_what_cannot_be_stored_is_an_error_at_save(path, value):
    with pytest.raises(dl.CheckpointError, match=r"1\.odd.*cannot be stored"):
        dl.save(path, dl.Tanh() >> Holder(odd={"deep": value}))
    assert list(path.parent.iterdir()) == []


def test_getstate_leaves_things_out(path):
    class Locked(Holder):
        def __getstate__(self):
            return {"w": self.w}

    dl.save(path, Locked(w=3.0, lock=threading.Lock()))
    twin = Locked(w=0.0, lock="mine")
    dl.load(path, twin)
    assert (twin.w, twin.lock) == (3.0, "mine")


def test_metadata_is_json_and_is_read_without_a_model(path):
    metadata = {"words": ["naïve", "猫", "\ud800", ""], "size": 2**70}
    dl.save(path, network(), metadata=metadata)
    assert dl.read_metadata(path) == dl.load(path, network()) == metadata
    scalars = {"best": np.float32(0.5), "rest": [np.int64(3), np.True_, np.str_("a"), np.array(2)]}
    dl.save(path, network(), metadata=scalars)
    assert repr(dl.read_metadata(path)) == repr({"best": 0.5, "rest": [3, True, "a", 2]})
    for bad in ({1: "one"}, [np.ones(2)]):
        with pytest.raises(dl.CheckpointError, match="metadata"):
            dl.save(path, network(), metadata=bad)


def test_weights_that_only_a_function_holds_are_not_dropped(path):
    hidden = dl.Dense(2, 2)
    for function in (lambda x: hidden(x), hidden.apply):
        with pytest.raises(dl.CheckpointError, match="forward is a function that holds weights"):
            dl.save(path, dl.Lambda(function, None))
        dl.save(path, dl.Lambda(function, None) >> hidden)


def test_two_dicts_are_refused_with_the_right_form(path):
    model = network()
    for call in (dl.save, dl.load):
        for second in (model, {"g": dl.Adam(model)}):
            with pytest.raises(
                dl.CheckpointError, match=rf"as one dict.*dl\.{call.__name__}\(path, {{"
            ):
                call(path, {"g": model}, second)


@pytest.mark.parametrize("value", [np.nan, np.inf, -np.inf])
@pytest.mark.parametrize("name", ["0.weight", "1.w", "2.w", "optimizer.state.0.bias.square"])
def test_weights_that_are_not_finite_replace_no_file(path, value, name):
    mask = dl.Parameter([0, -np.inf], trainable=False)
    model = dl.Dense(2, 2) >> Holder(w=np.ones(2), mask=mask) >> Holder(w=1.0, best=np.inf)
    adam = dl.Adam(model)
    adam.step(({"weight": np.ones((2, 2)), "bias": np.ones(2)}, np.ones(2), 1.0))
    for _ in range(2):
        dl.save(path, model, adam)
    before = path.read_bytes()
    if name == "2.w":
        model[2].w = value
    else:
        arrays = {"0.weight": model[0].weight, "1.w": model[1].w}
        arrays.get(name, adam.state["0.bias"]["square"])[0] = value
    with pytest.raises(dl.DivergenceError, match=f"{name} holds"):
        dl.save(path, model, adam)
    assert path.read_bytes() == before
    dl.save(path.with_name("for debugging"), model, adam)


def test_a_long_list_of_floats_is_one_tensor(path):
    values = [index / 7 for index in range(1000)]
    dl.save(path, Holder(values=values))
    dl.load(path, twin := Holder(values=[]))
    assert twin.values == values
    assert path.stat().st_size < 9000
