"""Each candidate lowering of products and convolutions, at odd sizes and at each precision."""

import numpy as np
import pytest

import deeplayer as dl
from deeplayer import kernels
from deeplayer.compiler.cuda import cudnn, products
from deeplayer.compiler.cuda.tilings import Tiling, rank_tilings
from deeplayer.compiler.traced import Traced
from tests.cuda.support import agree, on_device
from tests.kernels.support import laid_out, normal

pytestmark = pytest.mark.usefixtures("separate_temporaries")


@pytest.mark.parametrize(
    ("lowering", "dtype"), [("cublas", "f4"), ("cublas", "f8"), ("reduction", "f4")]
)
def test_products_in_each_layout(rng, prefer, lowering, dtype):
    if lowering != "reduction":
        prefer(lowering)
    shapes = [
        *[((5, 7), (7, 3)), ((1, 7), (7, 3)), ((5, 1), (1, 3)), ((5, 7), (7, 1)), ((1, 1), (1, 1))],
        *[((5, 0), (0, 3)), ((0, 7), (7, 3)), ((4, 5, 7), (7, 3)), ((2, 1, 5, 7), (3, 7, 2))],
    ]
    layouts = [("C", "F"), ("F", "C"), ("strided", "permuted"), ("broadcast", "strided")]
    pairs = [
        [laid_out(normal(rng, *s, dtype=dtype), x, rng) for s, x in zip(pair, layout, strict=True)]
        for pair in shapes
        for layout in layouts
    ]
    agree(Traced(lambda pairs: [kernels.matmul(a, b) for a, b in pairs]), pairs)


@pytest.mark.parametrize(
    ("tiling", "shape", "layouts", "dtype"),
    [
        (Tiling(16, 16, 128, 4, 1), (1, 19, 301, 21), "CF", "f4"),
        (Tiling(32, 16, 32, 4, 3), (2, 33, 150, 16), "FC", "f4"),
        (Tiling(256, 8, 8, 4, 1), (1, 300, 7, 5), "CC", "f4"),
        (Tiling(64, 128, 16, 8, 2), (1, 64, 64, 128), "FF", "f4"),
        (Tiling(128, 64, 16, 8, 1), (1, 131, 20, 3), "CF", "f4"),
        (Tiling(64, 64, 16, 4, 1), (1, 65, 33, 70), "FC", "f8"),
    ],
    ids=str,
)
def test_tiles_with_an_epilogue(rng, monkeypatch, prefer, tiling, shape, layouts, dtype):
    prefer("tile")
    monkeypatch.setattr(products, "rank_tilings", lambda *_: [tiling])
    count, rows, depth, columns = shape
    a, b = normal(rng, count, rows, depth, dtype=dtype), normal(rng, depth, columns, dtype=dtype)
    a = a if layouts[0] == "C" else a.mT.copy().mT

    def compute(a, b, bias):
        return kernels.elementwise(lambda y, c: np.maximum(y + c, 0), kernels.matmul(a, b), bias)

    agree(Traced(compute), a, np.asarray(b, order=layouts[1]), b[0].copy(), slack=10)


@pytest.mark.parametrize("itemsize", [4, 8])
@pytest.mark.parametrize("term_count", [1, 9, 100, 10**7])
def test_every_tiling_fits_a_block_and_leaves_no_split_empty(itemsize, term_count):
    for tiling in rank_tilings((3, 500, 70), term_count, itemsize, 2):
        rows, columns, depth, _, splits = tiling
        panels = sum(max(side * (depth + 4), depth * (side + 4)) for side in (rows, columns))
        assert max(panels, tiling.slices * rows * columns) * itemsize <= 48 << 10
        assert depth % (4 * tiling.slices) == 0
        assert (splits - 1) * -(-term_count // (depth * splits)) * depth < term_count


def compute_three_passes(x, weight, *window):
    y = kernels.convolution(x, weight, None, *window)
    backward = kernels.convolution_wrt_x(y, weight, x.shape, *window)
    return y, backward, kernels.convolution_wrt_weight(y, x, weight.shape[2:], *window)


@pytest.mark.parametrize("lowering", ["tile", "direct", "cudnn"])
@pytest.mark.parametrize(
    ("kernel", "window", "channels", "layout"),
    [
        ((3, 2), ((2, 1), (2, 0), (0, 1), (1, 2), 1), (5, 7), "C"),
        ((1, 1), (1, 0, 0, 1, 1), (6, 5), "permuted"),
        ((2, 3), (3, 4, 1, 2, 2), (4, 8), "strided"),
        ((3, 3), (2, 1, 1, 1, 6), (6, 6), "F"),
    ],
)
def test_convolutions(rng, prefer, lowering, kernel, window, channels, layout):
    prefer(lowering)
    x = laid_out(normal(rng, 3, channels[0], 9, 7, dtype="f4"), layout, rng)
    weight = normal(rng, channels[1], channels[0] // window[-1], *kernel, dtype="f4")
    agree(Traced(lambda x, w: compute_three_passes(x, w, *window)), x, weight, slack=10)


def test_convolutions_need_no_cudnn_and_take_float64_and_empty_batches(rng, monkeypatch):
    monkeypatch.setattr(cudnn, "load_frontend", lambda: None)
    passes = Traced(lambda x, w: compute_three_passes(x, w, 1, 0, 0))
    for batch_size in (2, 0):
        agree(passes, normal(rng, batch_size, 2, 9, 7), normal(rng, 5, 2, 9, 7), slack=10)


def test_without_cudnn_stored_patches_are_a_candidate(rng, monkeypatch, prefer, executables):
    prefer("patches")
    monkeypatch.setattr(cudnn, "load_frontend", lambda: None)
    passes = Traced(lambda x, w: compute_three_passes(x, w, 2, 1, (0, 1)))
    agree(
        passes, normal(rng, 2, 5, 9, 7, dtype="f4"), normal(rng, 6, 5, 3, 2, dtype="f4"), slack=10
    )
    assert len(executables[-1].launches) - len(executables[-1].kernels) == 3


def test_a_convolution_stores_no_patches(rng, monkeypatch):
    monkeypatch.setattr("deeplayer.compiler.cuda.executable.SEPARATE_TEMPORARIES", False)
    x, weight = on_device(
        (normal(rng, 4, 8, 12, 12, dtype="f4"), normal(rng, 8, 8, 5, 5, dtype="f4"))
    )
    plan, values = Traced(lambda x, w: kernels.convolution(x, w, None, 1, 2, 2)).plan(x, weight)
    plan.run(values)
    assert plan._program.executable.layout.arena_size < 5 * x.nbytes  # Patches are 25 times x.


@pytest.mark.parametrize("lowering", ["cublas", "cudnn"])
def test_operands_are_rounded_only_while_that_is_allowed(rng, prefer, allow, lowering):
    prefer(lowering)
    x, weight = normal(rng, 8, 64, 8, 8, dtype="f4"), normal(rng, 64, 64, 1, 1, dtype="f4")
    expected, there = (
        kernels.convolution(x.astype("f8"), weight.astype("f8")),
        on_device((x, weight)),
    )
    errors = []
    for precision in ("float32", "tf32", "bfloat16", "float32"):
        allow(precision)
        for _ in range(3):  # Until it is a graph.
            result = kernels.convolution(*there).get()
        assert result.dtype == np.float32
        errors.append(abs(result - expected).max() / abs(expected).max())
    assert errors[0] == errors[3] < 1e-5 < errors[1] < 1e-3 < errors[2] < 2e-2


def test_bfloat16_temporaries_train_a_model_whose_state_stays_float32(rng, prefer, allow):
    prefer(("cudnn", "cublas"))
    x, labels = normal(rng, 16, 8, 6, 6, dtype="f4"), rng.integers(8, size=16)
    losses = {}
    for precision, device in (("float32", "cpu"), ("bfloat16", "cuda")):
        allow(precision)
        dl.seed(0)
        block = dl.Conv2d(8, 8, 3, padding=1) >> dl.BatchNorm(8) >> dl.ReLU()
        model = dl.to(dl.Residual(block) >> dl.Flatten() >> dl.Dense(288, 8), device=device)
        step = dl.TrainingStep(model, dl.CrossEntropy, dl.SGD(model, lr=0.02))
        losses[device] = [step(*dl.to_device((x, labels), device)) for _ in range(4)]
    np.testing.assert_allclose(losses["cuda"], losses["cpu"], rtol=2e-2)
    assert losses["cuda"] != pytest.approx(losses["cpu"], rel=1e-5)
    for array in dl.parameters(model).values():
        assert array.dtype == np.float32
        assert (array.get().view(np.uint32) & 0xFFFF).any()
