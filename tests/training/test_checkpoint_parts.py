"""Loading part of a file, or a file whose chains are nested differently."""

import warnings

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import deeplayer as dl
from tests.training.parts import Scale, bits, fit


@pytest.fixture
def path(tmp_path):
    return tmp_path / "model.safetensors"


def make_body():
    return dl.Dense(3, 4) >> dl.BatchNorm(4) >> dl.Residual(dl.Dense(4, 4) >> dl.Tanh())


def test_frozen_weights_are_state_and_not_parameters():
    body, head = make_body(), dl.Dense(4, 4)
    assert dl.parameters(body.frozen()) == {}
    assert list(dl.parameters(body.frozen() >> head)) == ["1.weight", "1.bias"]
    assert list(dl.parameters(head.frozen() >> head)) == ["0.weight", "0.bias"]
    assert dl.state(body.frozen()).keys() == dl.state(body).keys()


def nest(stages, cuts):
    for start, length, is_frozen in cuts:
        start %= len(stages)
        group = dl.Chain(stages[start : start + length])
        stages[start : start + length] = [group.frozen() if is_frozen else group]
    return dl.Chain(stages)


CUTS = st.lists(st.tuples(st.integers(0, 6), st.integers(1, 4), st.booleans()), max_size=3)


@given(CUTS, CUTS)
def test_the_nesting_of_chains_does_not_matter(path, saved_cuts, loaded_cuts):
    def make_stages(factor):
        tied, fork = dl.Dense(4, 4), dl.Sum(dl.Dense(4, 4) >> dl.Tanh(), dl.Dense(4, 4))
        return [*make_body(), tied, Scale(factor), fork, dl.Repeat(tied >> dl.Tanh(), 2)]

    model, twin = nest(make_stages(2.0), saved_cuts), nest(make_stages(3.0), loaded_cuts)
    dl.save(path, model)
    dl.load(path, twin)
    with dl.kernels.reference():
        np.testing.assert_array_equal(twin(np.eye(3)), model(np.eye(3)))


@pytest.mark.parametrize(
    "make_other",
    [
        lambda a, b, c: dl.Sum(a, b >> c),
        lambda a, b, c: dl.Sum(a, b) >> c,
        lambda a, b, c: dl.Chain(a >> b, c),
        lambda a, b, c: dl.Residual(a >> b) >> c,
    ],
)
def test_other_branches_are_another_architecture(path, make_other):
    a, b, c = (dl.Dense(2, 2) for _ in range(3))
    dl.save(path, dl.Sum(a >> b, c) >> dl.Tanh())
    with pytest.raises(dl.CheckpointError, match="does not fit"):
        dl.load(path, (make_other(a, b, c).frozen() >> dl.Tanh()).frozen())


def test_an_optimizers_state_follows_its_weights(path):
    model, twin = make_body().frozen() >> dl.Dense(4, 2), make_body() >> dl.Dense(4, 2)
    fit(model, optimizer=(adam := dl.Adam(model, accumulate=2)))
    dl.save(path, model, adam)
    dl.load(path, twin, loaded := dl.Adam(twin))
    np.testing.assert_equal(loaded.state["3.weight"], adam.state["1.weight"])


@pytest.mark.parametrize(
    ("is_frozen", "select"), [(False, "!3"), (False, ["0", "1.*", "2."]), (True, "0"), (True, "!1")]
)
def test_a_body_loads_under_a_new_head(path, is_frozen, select):
    saved, body, head = make_body(), make_body(), dl.Dense(4, 7)
    dl.save(path, saved >> dl.Dense(4, 2), metadata="note")
    before, prefix = bits(head), "1" if is_frozen else "3"
    with pytest.warns(dl.PartialLoadWarning, match=f"{prefix}.weight") as caught:
        assert (
            dl.load(path, (body.frozen() if is_frozen else body) >> head, select=select) == "note"
        )
    assert (bits(body), bits(head)) == (bits(saved), before)
    report = caught[0].message
    assert report.unloaded == report.unused == [f"{prefix}.weight", f"{prefix}.bias"]
    assert caught[0].filename == __file__


def test_a_selection_is_checked_and_changes_nothing_if_it_does_not_fit(path):
    dl.save(path, make_body() >> dl.Dense(4, 2))
    model = make_body() >> dl.Dense(4, 7)
    before = bits(model)
    for options, message in [
        ({"select": "*.weight"}, r"3\.weight: the file has shape \(2, 4\)"),
        ({"select": "*.wieght"}, r"matches no name.*'3\.weight'"),
        ({"prefix": "2.00."}, r"matches no layer.*'2\.0'"),
        ({"prefix": "2."}, "does not fit"),
    ]:
        with pytest.raises(dl.CheckpointError, match=message):
            dl.load(path, model, **options)
    with pytest.raises(dl.CheckpointError, match="layer 3"):
        dl.load(path, model[:3], select="*.bias")
    assert bits(model) == before


def test_a_generator_loads_from_a_file_of_several_models(path):
    def make_models():
        shared, head = dl.Dense(4, 4), dl.Dense(4, 4)
        critic, scale = make_body() >> shared, Scale()
        head.weight = critic[2].inner[0].weight
        scale.notes = critic[0].notes = [float(dl.generator().random())]
        return {"critic": critic, "generator": make_body() >> shared >> shared >> head >> scale}

    models, twin = make_models(), make_models()["generator"]
    dl.save(path, models | {"adam": dl.Adam(models["critic"])})
    with warnings.catch_warnings(action="error"):
        dl.load(path, twin, prefix="generator.")
    assert bits(twin) == bits(models["generator"])
    assert twin[-1].notes == models["generator"][-1].notes
    with pytest.warns(dl.PartialLoadWarning):
        dl.load(path, layer := dl.Dense(3, 4), prefix="critic.0", select="weight")
    np.testing.assert_array_equal(layer.weight, models["critic"][0].weight)


def test_a_file_of_adapters_holds_nothing_else(path):
    def make_model():
        model = dl.Dense(300, 300) >> dl.ReLU() >> dl.Dense(300, 300)
        shapes = {"adapter": (2, 300), "other": (300, 300)}
        model[0].extra = {name: dl.Parameter(shape, dl.Normal()) for name, shape in shapes.items()}
        return model

    model, twin = make_model(), make_model()
    dl.save(path, model, select="*.adapter")
    assert path.stat().st_size < 4 * 600 + 1000
    expected = bits(twin) | {"0.extra.adapter": bits(model)["0.extra.adapter"]}
    with pytest.warns(dl.PartialLoadWarning, match="Unused in the file: none"):
        dl.load(path, twin)
    assert bits(twin) == expected
    with pytest.raises(dl.CheckpointError, match=r"0\.extra\.adapter"):
        dl.load(path, dl.Dense(300, 300) >> dl.ReLU())
