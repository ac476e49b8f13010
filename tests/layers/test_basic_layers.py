"""Dense, Conv2d, the pools, the activations, Flatten and Reshape."""

import numpy as np
import pytest

import deeplayer as dl
from deeplayer.testing import check_layer
from tests.kernels.support import assert_close, normal, threads, torch_gradients

ACTIVATIONS = ["ReLU", "LeakyReLU", "SELU", "Sigmoid", "Tanh", "GELU", "SiLU", "Softplus"]
ROWS, IMAGES = (3, 5), (2, 4, 7, 6)
# A layer's name and arguments, its input's shape, and PyTorch's name if that differs.
LAYERS = [
    ("Dense", (5, 7), ROWS, "Linear"),
    ("Dense", (5, 1, False), ROWS, "Linear"),
    ("Conv2d", (4, 6, (3, 2), (2, 1), (1, 2), (1, 2), 2), IMAGES, "Conv2d"),
    ("MaxPool2d", (3, 2, 1), IMAGES, "MaxPool2d"),
    ("AvgPool2d", ((2, 3), None, (1, 0)), IMAGES, "AvgPool2d"),
    ("Flatten", (), IMAGES, "Flatten"),
    ("LeakyReLU", (-0.3,), ROWS, "LeakyReLU"),
    *((name, (), ROWS, name) for name in ACTIVATIONS),
]
OURS_ALONE = [("GlobalAvgPool2d", (), IMAGES, None), ("Reshape", (-1, 3), IMAGES, None)]
each_layer = pytest.mark.parametrize(
    ("name", "arguments", "shape", "peer_name"), LAYERS + OURS_ALONE
)


@each_layer
def test_obeys_the_laws(rng, name, arguments, shape, peer_name):
    check_layer(getattr(dl, name)(*arguments), normal(rng, *shape, dtype=np.float32))


@each_layer
def test_an_empty_batch_gives_no_rows_and_a_zero_adjustment(name, arguments, shape, peer_name):
    layer, x = getattr(dl, name)(*arguments), np.ones((0, *shape[1:]), np.float32)
    y, aux = layer.inspectable_apply(x)
    adjustment, backprop = layer.adjustment(x, aux, y)
    assert y.shape == (0, *layer(np.ones(shape, np.float32)).shape[1:])
    assert backprop.shape == x.shape
    assert not any(part.any() for part in dl.flatten(adjustment)[0])


@pytest.mark.peer
@pytest.mark.parametrize(("name", "arguments", "shape", "peer_name"), LAYERS)
def test_equals_pytorch(rng, name, arguments, shape, peer_name):
    import torch

    layer, x = dl.to(getattr(dl, name)(*arguments), dtype=np.float64), normal(rng, *shape)
    peer, weights = getattr(torch.nn, peer_name)(*arguments), dl.parameters(layer)
    y, aux = layer.inspectable_apply(x)
    gradient = normal(rng, *y.shape)
    expected = torch_gradients(
        lambda *inputs: torch.func.functional_call(
            peer, dict(zip(weights, inputs, strict=False)), inputs[-1]
        ),
        [*weights.values(), x],
        gradient,
    )
    adjustment, backprop = layer.adjustment(x, aux, gradient)
    assert_close((y, [adjustment[name] for name in weights], backprop), expected)


def memory_mapped(x, folder):
    np.save(folder / "x.npy", x)
    return np.load(folder / "x.npy", mmap_mode="r")


def unaligned(x, _):
    return np.frombuffer(b"\0" + x.tobytes(), x.dtype, offset=1).reshape(x.shape)


FORMS = {
    **{str(kind): lambda x, _, kind=kind: x.astype(kind) for kind in ("f8", "f2", "u1", "i8", "?")},
    "big-endian": lambda x, _: x.astype(">f4"),
    "Fortran": lambda x, _: np.asfortranarray(x),
    "strided": lambda x, _: np.repeat(x, 2, axis=-1)[..., ::2],
    "backwards": lambda x, _: x[::-1].copy()[::-1],
    "read-only": lambda x, _: np.broadcast_to(x, x.shape),
    "list": lambda x, _: x.tolist(),
    "memory-mapped": memory_mapped,
    "unaligned": unaligned,
}


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize(
    "make",
    [
        lambda: dl.Conv2d(4, 3, 2),
        lambda: dl.Flatten() >> dl.Dense(168, 3) >> dl.ReLU(),
    ],
    ids=["alone", "fused"],
)
def test_arrays_as_users_have_them_give_the_clean_result(rng, tmp_path, make, form):
    clean, model = rng.integers(2, size=IMAGES).astype(np.float32), make()
    x = FORMS[form](clean, tmp_path)
    assert model(x).dtype == np.float32
    assert_close(*(model.adjustment(v, model.aux_data(v), model(v))[0] for v in (x, clean)))
    np.testing.assert_array_equal(x, clean)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: dl.Dense(0, 3), "inputs.*0"),
        (lambda: dl.Dense(3, 2.5), "outputs.*2.5"),
        (lambda: dl.Conv2d(3, 4, 3, groups=2), "2 groups"),
        (lambda: dl.Conv2d(3, 4, 3, padding=((1, -1), 0)), "padding.*-1"),
        (lambda: dl.MaxPool2d(2, padding=2), "padding"),
        (lambda: dl.AvgPool2d((3, 2), padding=((0, 0), (0, 2))), "padding"),
        (lambda: dl.Reshape(-1, -1), "-1"),
        (lambda: dl.Dense(3, 4) >> dl.ReLU() >> dl.Dense(5, 2), "(?s)4.*5|5.*4"),
    ],
)
def test_a_bad_layer_is_refused_when_it_is_made(make, message):
    with pytest.raises(ValueError, match=message):
        make()


def test_a_wrong_shape_names_the_layer_its_place_and_both_sizes_and_moves_nothing():
    model = dl.Conv2d(1, 2, 3) >> dl.Flatten() >> dl.Dense(50, 3)
    before = {name: value.copy() for name, value in dl.parameters(model).items()}
    with pytest.raises(ValueError, match=r"Dense\(50, 3\) at stage 2.*50.*72"):
        model.learn(np.ones((4, 1, 8, 8)), dl.CrossEntropy([0, 1, 2, 0]))
    with pytest.raises(ValueError, match="label 3"):
        model.learn(np.ones((4, 1, 7, 7)), dl.CrossEntropy([0, 1, 2, 3]))
    with pytest.raises(ValueError, match="bias"):
        model[2].move({"weight": np.ones((3, 50)), "bias": np.ones(1)})
    np.testing.assert_equal(dl.parameters(model), before)


def test_a_changed_weight_or_setting_takes_effect_at_the_next_call():
    model, x = dl.Dense(1, 1, False, initializer=dl.Constant(1)) >> dl.LeakyReLU(0.5), [[-2.0]]
    x = np.array(x, np.float32)
    first = model(x)
    model[0].weight.value[...] = 3
    second = model(x)
    model[1].slope = 0.25
    assert (first.item(), second.item(), model(x).item()) == (-1, -3, -1.5)


@pytest.mark.parametrize("count", [1, 2, 8])
def test_the_same_seed_and_threads_give_the_same_bits(rng, count):
    x, labels = normal(rng, 64, 1, 28, 28, dtype=np.float32), rng.integers(10, size=64)

    def trained():
        dl.seed(0)
        model = dl.Conv2d(1, 6, 5) >> dl.MaxPool2d(2) >> dl.Flatten() >> dl.Dense(864, 10)
        for _ in range(10):
            model.learn(x, dl.CrossEntropy(labels))
        return dl.parameters(model)

    with threads(count):
        np.testing.assert_equal(trained(), trained())
