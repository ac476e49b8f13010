"""Fused attention and its gradients, against the reference."""

import numpy as np
import pytest

from deeplayer import kernels
from deeplayer.compiler.cuda import tuning
from deeplayer.compiler.cuda.work import BlockWork
from deeplayer.compiler.traced import Traced
from tests.cuda.support import agree, on_device
from tests.kernels.support import normal


def compute_both_passes(gradient, q, k, v, options):
    gradients = kernels.attention_gradients(gradient, q, k, v, **options)
    return kernels.attention(q, k, v, **options), *gradients


def draw_operands(rng, heads, key_heads, queries, keys, size, value_size, dtype="f4"):
    shapes = (
        (heads, queries, value_size),
        (heads, queries, size),
        (key_heads, keys, size),
        (key_heads, keys, value_size),
    )
    return [normal(rng, 2, *shape, dtype=dtype) for shape in shapes]


@pytest.mark.usefixtures("separate_temporaries")
@pytest.mark.parametrize(
    ("tile", "sizes", "dtype", "names"),
    [
        (32, (4, 2, 37, 45, 5, 35), "f4", "causal lengths"),
        (64, (1, 1, 70, 66, 67, 9), "f4", "causal"),
        (32, (2, 1, 33, 9, 16, 1), "f8", "mask bias dropout key"),
    ],
)
def test_tiles(rng, prefer, tile, sizes, dtype, names):
    prefer(f"tile {tile}")
    heads, _, queries, keys, *_ = sizes
    mask = rng.random((2, 1, queries, keys)) < 0.7
    mask[0, 0, 3] = False
    options = {"causal": True, "lengths": np.array([0, keys - 3]), "mask": mask, "dropout": 0.3}
    options |= {"bias": normal(rng, heads, 1, keys, dtype=dtype), "key": np.array(7, np.uint64)}
    options = {name: options[name] for name in names.split()}
    agree(Traced(compute_both_passes), *draw_operands(rng, *sizes, dtype), options, slack=10)


def test_all_heads_take_one_launch_and_no_memory_for_scores(rng, executables):
    kernels.attention(*on_device(draw_operands(rng, 3, 3, 70, 70, 4, 4)[1:]), causal=True)
    assert len(executables[-1].launches) == 1
    assert executables[-1].layout.arena_size <= 2 * 3 * 70 * 4 + 256  # The log-sum-exps.


@pytest.mark.parametrize("causal", [False, True])
def test_cudnn_serves_in_bfloat16(rng, prefer, allow, executables, causal):
    prefer("cudnn")
    operands = draw_operands(rng, 4, 2, 64, 64, 32, 32)
    expected = compute_both_passes(*operands, {"causal": causal})
    allow("bfloat16")
    found = Traced(compute_both_passes)(*on_device(operands), {"causal": causal})
    assert not any(
        isinstance(work, BlockWork)
        for x in executables[-1].layout.schedule
        for chain in x.chains
        for work in chain.works
    )
    for ours, theirs in zip(found, expected, strict=True):
        assert 1e-4 < abs(ours.get() - theirs).max() / abs(theirs).max() < 3e-2


def test_every_candidate_passes_the_tuners_check(rng, prefer, allow, monkeypatch):
    prefer("cudnn")
    allow("bfloat16")
    monkeypatch.setattr(tuning, "measure_seconds", lambda executable: 1)
    plan, _ = Traced(compute_both_passes).plan(
        *on_device(draw_operands(rng, 1, 1, 40, 40, 16, 16)), {"causal": True}
    )
    assert len({str(node) for node in plan._program._keys}) == 2
    for node in plan._program._keys:
        assert {"cudnn 0", "tile 32", "tile 64"} <= tuning.time_candidates(node).keys()
