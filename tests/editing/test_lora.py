import copy
import pickle
import tracemalloc

import numpy as np
import pytest

import deeplayer as dl
from deeplayer.compiler.ir.primitives.products import product
from deeplayer.compiler.passes import pipeline
from deeplayer.testing import check_layer
from tests.editing.test_map_layers import COMBINATORS, X

RNG = np.random.default_rng(0)
WORDS = dl.Ragged.from_lists([[3, 1, 3], [], [6, 0]])


def normal(*shape):
    return RNG.standard_normal(shape).astype(np.float32)


def perturb(model):
    for value in dl.parameters(model).values():
        value += 0.3 * normal(*value.shape)
    return model


def to_array(y):
    return y.values if isinstance(y, dl.Ragged) else y


CASES = {
    "dense": (dl.Dense(4, 3), normal(2, 5, 4)),
    "conv1d": (dl.Conv1d(3, 4, 3, 2, (2, 0)), normal(2, 3, 7)),
    "conv2d": (dl.Conv2d(3, 4, (2, 3), 2, 1, dilation=2), normal(2, 3, 7, 6)),
    "grouped": (dl.Conv2d(4, 6, 3, groups=2), normal(2, 4, 5, 5)),
    "transposed": (dl.ConvTranspose2d(3, 4, 3, 2, 1, 1), normal(2, 3, 3, 4)),
    "embedding": (dl.Embedding(7, 3), np.array([[1, 6, 1]])),
    "ragged": (dl.Embedding(7, 3), WORDS),
    "wide groups": (dl.Conv2d(4, 12, 3, groups=2), normal(2, 4, 5, 5)),
    "transposed groups": (dl.ConvTranspose2d(12, 4, 3, 2, groups=2), normal(2, 12, 3, 3)),
    "attention": (dl.SelfAttention(4, 2), normal(2, 3, 4)),
    "lstm": (dl.LSTM(4, 3), normal(2, 3, 4)),
}


@pytest.mark.parametrize(("layer", "x"), CASES.values(), ids=CASES)
def test_the_update_has_true_gradients_and_merges(layer, x):
    with dl.kernels.reference():
        before, tuned = to_array(layer(x)), dl.add_lora(layer, 2, "*weight*", alpha=3)
        np.testing.assert_allclose(to_array(tuned(x)), before, atol=1e-6)
        check_layer(perturb(tuned), x, directions=1)
        merged = dl.merge_lora(tuned)
        np.testing.assert_allclose(to_array(merged(x)), to_array(tuned(x)), atol=1e-5)
        np.testing.assert_array_equal(to_array(layer(x)), before)
    assert repr(merged) == repr(layer)
    factors = dl.parameters(tuned)
    for name, value in dl.parameters(layer).items():
        update = (
            1.5 * factors[f"lora_{name}.b"] @ factors[f"lora_{name}.a"]
            if value.ndim > 1
            else 0 * value
        )
        np.testing.assert_allclose(
            dl.parameters(merged)[name], value + update.reshape(value.shape), atol=1e-6
        )


@pytest.mark.slow
@pytest.mark.parametrize(("layer", "x"), CASES.values(), ids=CASES)
def test_a_replayed_step_equals_the_reference(layer, x):
    model = dl.Chain(perturb(dl.add_lora(layer, 2, "*weight*")), dl.Tanh())
    twin = copy.deepcopy(model)

    def step(model):
        y, aux = model.inspectable_apply(x)
        model.move(model.parameter_adjustment(x, aux, y))

    step(model)
    with dl.kernels.reference():
        step(twin)
    for name, value in dl.state(model).items():
        np.testing.assert_allclose(value, dl.state(twin)[name], rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("wrap", COMBINATORS.values(), ids=COMBINATORS)
def test_only_the_factors_train_inside_any_combinator(wrap):
    model = dl.Dense(4, 4) >> wrap(dl.Dense(4, 4) >> dl.BatchNorm(4))
    before, tuned = copy.deepcopy(dl.state(model)), perturb(dl.add_lora(model, 2))
    factors = copy.deepcopy(dl.parameters(tuned))
    with dl.kernels.reference():
        tuned.learn(X, dl.MSE(X), lr=0.1)
        np.testing.assert_allclose(dl.merge_lora(tuned)(X), tuned(X), atol=1e-5)
    np.testing.assert_equal(dl.state(model), before)
    assert len(factors) == 2 * sum(value.ndim == 2 for value in before.values())
    assert all((value != factors[name]).any() for name, value in dl.parameters(tuned).items())
    assert list(dl.state(dl.merge_lora(tuned))) == list(before)


def test_a_tied_parameter_has_one_update():
    embedding, head = dl.Embedding(7, 3), dl.Dense(3, 7)
    head.weight = embedding.weight
    tuned, words = perturb(dl.add_lora(embedding >> dl.Tanh() >> head, 2)), np.array([1, 5, 1])
    assert list(dl.parameters(tuned)) == ["0.lora_weight.a", "0.lora_weight.b"]
    with dl.kernels.reference():
        check_layer(tuned, words)
        merged = dl.merge_lora(tuned)
        np.testing.assert_allclose(merged(words), tuned(words), atol=1e-5)
    assert merged[0].weight is merged[2].weight is not head.weight


def test_a_second_update_goes_on_top_of_the_first():
    first = perturb(dl.add_lora(dl.Dense(4, 4) >> dl.Tanh(), 2))
    second = dl.add_lora(first, 1)
    with dl.kernels.reference():
        np.testing.assert_allclose(second(X), first(X), atol=1e-6)
        assert [value.size for value in dl.parameters(perturb(second)).values()] == [4, 4]
        np.testing.assert_allclose(dl.merge_lora(second)(X), second(X), atol=1e-5)


def test_it_fits_and_is_saved(tmp_path):
    model = dl.Dense(4, 16) >> dl.Tanh() >> dl.Dense(16, 4)
    tuned = dl.add_lora(model, 4)
    optimizer = dl.Adam(tuned, 0.03)
    history = dl.fit(
        tuned, X, X, loss=dl.MSE, optimizer=optimizer, epochs=60, batch_size=5, progress=False
    )
    assert history.loss[-1] < history.loss[0] / 10
    dl.save(tmp_path / "tuned", tuned, optimizer)
    loaded = dl.add_lora(model, 4)
    dl.load(tmp_path / "tuned", loaded)
    for twin in (loaded, pickle.loads(pickle.dumps(tuned))):
        np.testing.assert_array_equal(twin(X), tuned(X))
    assert dl.summary(tuned, X).parameters - dl.summary(tuned, X).frozen == 160


def test_no_array_of_the_weight_s_size_is_made():
    tuned, x = dl.add_lora(dl.Dense(1000, 1000), 2), normal(2, 1000)
    with dl.kernels.reference():
        y, aux = tuned.inspectable_apply(x)
        tracemalloc.start()
        tuned.adjustment(x, aux, y)
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
    assert peak < 1_000_000


@pytest.mark.parametrize(
    ("slip", "message"),
    [
        (lambda model: dl.add_lora(model, 0), "rank must be at least 1"),
        (lambda model: dl.add_lora(model, 1, "*.wieght"), r"matches no name.*'0\.weight'"),
        (lambda model: dl.add_lora(model, 1, "*.bias"), r"only vectors, such as '0\.bias'"),
        (dl.merge_lora, "no low-rank updates"),
    ],
)
def test_mistakes_are_named(slip, message):
    with pytest.raises(ValueError, match=message):
        slip(dl.Dense(4, 4) >> dl.Tanh())


@pytest.mark.slow
@pytest.mark.parametrize(
    "layer", [dl.SelfAttention(24, 2), dl.LSTM(24, 20), dl.GRU(24, 20)], ids=repr
)
def test_a_step_forms_no_gradient_of_a_whole_projection(layer, monkeypatch):
    model, x = perturb(dl.add_lora(layer, 2, "*weight*")), normal(3, 5, 24)
    twin, target, graphs = copy.deepcopy(model), np.zeros((3, 5, layer.output_width)), []
    monkeypatch.setattr(pipeline, "PASSES", [*pipeline.PASSES, lambda g: graphs.append(g) or g])
    model.learn(x, dl.MSE(target), lr=1.0)
    shapes = {value.shape for value in dl.parameters(layer).values()}
    products = [op for graph in graphs for op in graph.ops if op.primitive is product]
    # The inner size tells the update b · a, which is formed, from a sum over tokens.
    assert {op.inputs[0].shape[1] for op in products if op.outputs[0].shape in shapes} == {2}
    with dl.kernels.reference():
        twin.learn(x, dl.MSE(target), lr=1.0)
    for name, value in dl.parameters(model).items():
        np.testing.assert_allclose(value, dl.parameters(twin)[name], rtol=1e-4, atol=1e-4)


def test_the_default_selection_includes_the_projections_of_attention():
    def list_selected(model, *select):
        return [name for name in dl.parameters(dl.add_lora(model, 1, *select)) if name[-1] == "a"]

    attention = dl.SelfAttention(4, 2)
    assert list_selected(attention) == ["lora_in_proj_weight.a", "lora_out_proj_weight.a"]
    selected = list_selected(attention >> dl.Dense(4, 2), ["*.weight", "!*.out_proj_weight"])
    assert selected == ["0.lora_in_proj_weight.a", "1.lora_weight.a"]
