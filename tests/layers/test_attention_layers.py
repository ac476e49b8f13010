"""Attention's options, cross-attention, position embeddings and recurrent state."""

import numpy as np
import pytest

import deeplayer as dl
from deeplayer import kernels
from deeplayer.interop.pytorch import load_state_dict

RNG = np.random.default_rng(0)


def draw(*shape):
    return RNG.normal(size=shape)


def draw_ragged(lengths, size):
    return dl.Ragged(draw(sum(lengths), size), lengths)


def draw_like(tree):
    def draw_leaf(x):
        return x.with_values(draw(*x.values.shape)) if isinstance(x, dl.Ragged) else draw(*x.shape)

    return dl.map_leaves(draw_leaf, tree)


def list_arrays(tree):
    return [x.values if isinstance(x, dl.Ragged) else x for x in dl.flatten(tree)[0]]


def dot(a, b):
    return sum((x * y).sum() for x, y in zip(list_arrays(a), list_arrays(b), strict=True))


def build_grouped():
    rotary = dl.RotaryEmbedding(4, 100.0)
    options = {"key_value_heads": 2, "head_size": 4, "bias": False, "dropout": 0.3}
    return dl.SelfAttention(6, 4, causal=True, rotary=rotary, **options)


def build_bidirectional():
    return dl.Bidirectional(dl.LSTM(6, 3), dl.GRU(6, 2, reverse=True), return_state=True)


X = draw_ragged([4, 0, 9], 6)
CASES = {
    "grouped": (build_grouped, X),
    "cross": (lambda: dl.CrossAttention(6, 2, context_size=5), (X, draw_ragged([0, 2, 3], 5))),
    "positions": (lambda: dl.PositionalEmbedding(9, 6), X),
    "rotary": (lambda: dl.RotaryEmbedding(6, interleaved=True, frequencies=[1, 0.1]), X),
    "state": (build_bidirectional, (X, ((draw(3, 3), draw(3, 3)), draw(3, 2)))),
}


@pytest.mark.parametrize("name", CASES)
def test_gradients_match_differences(name):
    build, x = CASES[name]
    layer, direction = dl.to(build(), dtype=np.float64), draw_like(x)

    def run(inputs):
        dl.seed(1)
        with dl.training():
            return layer.inspectable_apply(inputs)

    y, aux = run(x)
    gradient = draw_like(y)
    adjustment, backprop = layer.adjustment(x, aux, gradient)
    with kernels.reference():
        moved = [dl.map_leaves(lambda a, d, h=h: a + d * h, x, direction) for h in (1e-6, -1e-6)]
        slope = np.subtract(*(dot(run(each)[0], gradient) for each in moved)) / 2e-6
        assert dot(backprop, direction) == pytest.approx(slope, rel=1e-5)
        layer.move(dl.scale(adjustment, 1e-8))
        slope = (dot(run(x)[0], gradient) - dot(y, gradient)) / 1e-8
    assert dot(adjustment, adjustment) == pytest.approx(slope, rel=1e-3, abs=1e-5)


@pytest.mark.parametrize("name", CASES)
@pytest.mark.slow
def test_export_and_checkpoint(name, tmp_path):
    onnx = pytest.importorskip("deeplayer.interop.onnx")
    build, x = CASES[name]
    layer, twin = build(), build()
    dl.save(tmp_path / "layer.safetensors", layer)
    dl.load(tmp_path / "layer.safetensors", twin)
    with kernels.reference():
        assert dot(layer(x), layer(x)) == dot(twin(x), layer(x))
        onnx.check_export(layer, dl.map_leaves(lambda a: a.astype(np.float32), x))


def test_the_final_state_is_each_sequences_own():
    layer, (x, ((h, c), state)) = build_bidirectional(), CASES["state"][1]
    with kernels.reference():
        y, ((last_h, last_c), first) = layer((x, ((h, c), state)))
        assert layer(x)[0].tolist() == layer((x, None))[0].tolist()
    np.testing.assert_allclose(last_h, [y[0][-1, :3], h[1], y[2][-1, :3]], rtol=1e-6)
    np.testing.assert_allclose(first, [y[0][0, 3:], state[1], y[2][0, 3:]], rtol=1e-6)
    np.testing.assert_allclose(last_c[1], c[1], rtol=1e-6)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: dl.PositionalEmbedding(8, 6)(X), "9 tokens, but there are only 8 positions"),
        (lambda: dl.SelfAttention(6, 3, key_value_heads=2), "must divide heads=3"),
        (lambda: dl.SelfAttention(8, 2, rotary=dl.RotaryEmbedding(8)), "a head has size 4"),
        (lambda: dl.LSTM(6, 3, return_state=True)((X, draw(3, 3))), r"the pair \(h, c\)"),
        (lambda: dl.GRU(6, 3, return_state=True)((X, draw(2, 3))), r"\(3, 3\)"),
        (lambda: dl.CrossAttention(6, 2)(X), r"the pair \(x, context\)"),
    ],
)
def test_mistakes_are_named(call, message):
    with pytest.raises(ValueError, match=message):
        call()


@pytest.mark.peer
@pytest.mark.parametrize("context_size", [6, 5])
def test_cross_attention_takes_pytorchs_weights(context_size):
    import torch

    theirs = torch.nn.MultiheadAttention(
        6, 2, kdim=context_size, vdim=context_size, batch_first=True
    )
    ours = dl.CrossAttention(6, 2, context_size=context_size)
    load_state_dict(theirs.state_dict(), ours)
    x, context = torch.randn(2, 3, 6), torch.randn(2, 4, context_size)
    expected = theirs(x, context, context)[0].detach()
    np.testing.assert_allclose(ours((x.numpy(), context.numpy())), expected, atol=1e-5)
