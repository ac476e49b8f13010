"""The exported file, users' layers, and what is refused."""

import numpy as np
import onnx
import pytest

import deeplayer as dl
from deeplayer.interop.onnx import (
    ExportError,
    builder,
    check_export,
    export,
    exporter,
    feeds,
    open_session,
    to_onnx,
)

X = np.random.default_rng(0).standard_normal((3, 4)).astype(np.float32)


class Gain(dl.Layer):
    def __init__(self):
        self.gain = dl.Parameter([1.0, -2.0, 3.0, 0.5])

    def inspectable_apply(self, x):
        return x * self.gain.value, None

    def adjustment(self, x, aux, gradient):
        return {"gain": (gradient * x).sum(0)}, gradient * self.gain.value

    def move(self, adjustment):
        dl.move_parameters(self, adjustment)


def exporting(function):
    return type("Exporting", (Gain,), {"to_onnx": function})()


class Doubled(dl.Dense):
    def inspectable_apply(self, x):
        return 2 * super().inspectable_apply(x)[0], None


def dimensions(value):
    return [axis.dim_param or axis.dim_value for axis in value.type.tensor_type.shape.dim]


def test_the_file_runs_at_any_batch_size(tmp_path):
    model = dl.Reshape(1, 2, 2) >> dl.Conv2d(1, 2, 1) >> dl.Flatten() >> dl.Dense(8, 2)
    export(tmp_path / "model.onnx", model, X[:1])
    graph = onnx.load(tmp_path / "model.onnx").graph
    assert [dimensions(*graph.input), dimensions(*graph.output)] == [["batch", 4], ["batch", 2]]
    [result] = open_session(tmp_path / "model.onnx").run(["output"], {"input": X})
    np.testing.assert_allclose(result, model(X), atol=1e-6)


def test_weights_keep_their_names_and_tied_ones_are_stored_once():
    tied = dl.Dense(4, 4)
    graph = to_onnx(tied >> dl.Repeat(tied >> dl.Dense(4, 4, bias=False), 3), X).graph
    assert [x.name for x in graph.initializer] == ["0.weight", "0.bias", "1.1.weight"]


def test_an_export_is_repeatable_and_leaves_the_model_and_the_random_stream_alone():
    model = dl.Dense(4, 4) >> dl.BatchNorm(4) >> dl.Dropout()
    first = to_onnx(model, X)
    dl.seed(1)
    with dl.training():
        assert to_onnx(model, X) == first
    drawn = dl.generator().random()
    dl.seed(1)
    assert drawn == dl.generator().random()
    assert not model[1].running_mean.value.any()


def test_float64_keeps_its_digits():
    model, x = dl.to(dl.Dense(4, 3) >> dl.Softmax(), dtype="float64"), X.astype(np.float64) / 3
    session = open_session(to_onnx(model, x, dtype="float64"))
    np.testing.assert_allclose(session.run(None, feeds(x, "float64"))[0], model(x), rtol=1e-13)


def test_parts_of_inputs_and_outputs_have_dotted_names():
    model = dl.Lambda(lambda x: {"sum": x["a"] + x["b"], "both": (x["a"], x["b"])}, None)
    graph = to_onnx(model, {"a": X, "b": X}).graph
    assert [x.name for x in graph.input] == ["input.a", "input.b"]
    assert {x.name for x in graph.output} == {"output.sum", "output.both.0", "output.both.1"}
    check_export(model, {"a": X, "b": 2 * X})


def test_each_input_may_have_its_own_free_axes():
    check_export(dl.MatMul(), (X, X.T), (X[:1], X.T[:, :2]), free=[{0: "rows"}, {-1: "columns"}])


def test_a_users_layer_exports_by_a_method_or_by_registration():
    class Foreign(Gain):
        pass

    exporter(Foreign)(lambda layer, graph, x: graph.node("Mul", x, layer.gain))
    check_export(Foreign() >> exporting(lambda self, graph, x: x * self.gain), X)


def test_a_users_composite_exports_its_children_and_names_them():
    class Traceable(dl.Fork):
        def to_onnx(self, graph, x):
            return self.combine([graph.export(branch, x) for branch in self.branches])

    class Highest(Traceable):
        def combine(self, outputs):
            return np.maximum(*outputs)

        def distribute(self, outputs, gradient):
            return [gradient * (x == np.maximum(*outputs)) for x in outputs]

    check_export(Highest(dl.Dense(4, 2), dl.Dense(4, 2)), X)
    with pytest.raises(ExportError, match=r"^Gain\(\) at stage 1\.1\.0: it does not say how"):
        to_onnx(dl.ReLU() >> Highest(dl.Tanh(), dl.Residual(Gain() >> dl.Tanh())), X)


def test_an_overridden_forward_pass_is_never_exported_as_its_base():
    class Scaled(dl.Learner):
        body = dl.Dense(4, 2)

        def apply(self, x):
            return super().apply(x / 255)

    class Called(dl.Dense):
        def __call__(self, x):
            return -super().__call__(x)

    class Sharp(dl.RBM):
        def hidden_probabilities(self, visible):
            return super().hidden_probabilities(visible).round()

    class Shifted(type(exporting(lambda self, graph, x: x * self.gain))):
        def inspectable_apply(self, x):
            return super().inspectable_apply(x + 1)

    patched = dl.ReLU()
    patched.apply = lambda x: x
    for layer in (Doubled(4, 2), Scaled(), Called(4, 2), Sharp(4, 2), Shifted(), patched):
        with pytest.raises(ExportError, match=f"^{type(layer).__name__}.* stage 1: it overrides"):
            to_onnx(dl.Tanh() >> layer, X)


def test_a_subclass_exports_if_it_changes_only_learning_or_says_how():
    class Clipped(dl.Dense):
        def move(self, adjustment):
            super().move({name: np.clip(x, -1, 1) for name, x in adjustment.items()})

    class Told(Doubled):
        def to_onnx(self, graph, x):
            return 2 * graph.export_as(dl.Dense, self, x)

    check_export(Clipped(4, 4) >> Told(4, 2), X)


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda self, graph, x: None, "must give tensors"),
        (lambda self, graph, x: graph.node("Nonsense", x), "refuses Nonsense"),
        (lambda self, graph, x: graph.node("Relu", x, slope=2), "refuses Relu"),
        (lambda self, graph, x: graph.node("Add", x, 1), "refuses Add"),
        (lambda self, graph, x: x * np.ones(5), "refuses Mul"),
        (lambda self, graph, x: x * "2", "real numbers"),
        (lambda self, graph, x: graph.reshape(x, [-1, 4]), "compute each size"),
        (lambda self, graph, x: x if x > 0 else -x, "no values"),
        (lambda self, graph, x: x @ np.ones((4, 2)), r"gives .*'batch', 2.* the model .*3, 4"),
    ],
)
def test_a_faulty_exporter_is_refused(function, message):
    with pytest.raises(ExportError, match=message):
        to_onnx(exporting(function), X)


def test_the_check_finds_wrong_values_and_a_fixed_batch():
    with pytest.raises(AssertionError, match="output is not the model's"):
        check_export(exporting(lambda self, graph, x: x * self.gain + 0.01), X)
    first_three = lambda self, graph, x: graph.node("Slice", x * self.gain, [0], [3])  # noqa: E731
    with pytest.raises(AssertionError, match=r"shape \(3, 4\), not \(4, 4\)"):
        check_export(exporting(first_three), X)


@pytest.mark.parametrize(
    ("example", "options", "message"),
    [
        (X[:, :3], {}, "Dense"),
        ("text", {}, "arrays of numbers"),
        (X, {"free": {2: "steps"}}, "no axis 2"),
        (X, {"free": [0]}, "free maps axes"),
        (X, {"dtype": "float16"}, "float32 or float64"),
    ],
)
def test_a_failed_export_leaves_the_old_file(tmp_path, example, options, message):
    (path := tmp_path / "model.onnx").write_bytes(b"old")
    with pytest.raises(ValueError, match=message):
        export(path, dl.Dense(4, 2), example, **options)
    assert [(file.name, file.read_bytes()) for file in tmp_path.iterdir()] == [(path.name, b"old")]


def test_weights_past_the_formats_limit_are_refused(monkeypatch):
    monkeypatch.setattr(builder, "MOST_BYTES", 100)
    with pytest.raises(ExportError, match="stage 1: the weights pass 100 bytes"):
        to_onnx(dl.Dense(4, 4) >> dl.Dense(4, 4), X)
