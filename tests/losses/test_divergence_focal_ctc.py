"""`KLDivergence`, `FocalLoss` and `CTCLoss`."""

import itertools
from functools import partial

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import deeplayer as dl
from deeplayer.testing import check_loss

RNG = np.random.default_rng(0)
LOGITS, STEPS = RNG.normal(size=(6, 4)), RNG.normal(size=(6, 5, 4))
LABELS = np.array([[1, 1, 2], [3, -1, -1], [-1, -1, -1], [2, 3, 2], [1, 2, -1], [3, 3, -1]])
CASES = {
    "kl": (dl.KLDivergence, np.vstack([RNG.dirichlet(np.ones(4), 5), [0, 0, 1, 0]]), LOGITS),
    "binary": (partial(dl.FocalLoss, alpha=0.25), LOGITS[::-1] > 0, LOGITS),
    "classes": (partial(dl.FocalLoss, class_weights=[1, 2, 3, 4], ignore=-1), LABELS[:, 0], LOGITS),
    "ctc": (dl.CTCLoss, LABELS, STEPS),
}
cases = pytest.mark.parametrize(("factory", "target", "x"), CASES.values(), ids=CASES)


@pytest.mark.slow
@cases
def test_check_loss_passes(factory, target, x):
    check_loss(factory(target, sample_weights=np.arange(6.0)), x)


@pytest.mark.slow
@cases
def test_weights_repeat_rows_and_accumulated_batches_equal_one(factory, target, x):
    weights, models = np.array([2, 0, 1, 1, 1, 1]), []
    poisoned = np.where(weights.reshape(-1, *[1] * (x.ndim - 1)), x, np.nan)
    for data, batch_size, options in (
        ((poisoned, target), 3, {"sample_weights": weights, "shuffle": False}),
        ((x.repeat(weights, 0), target.repeat(weights, 0)), 6, {}),
    ):
        dl.seed(0)
        models.append(model := dl.Dense(4, 4))
        options |= {"optimizer": dl.SGD(model, 1.0, accumulate=6 // batch_size), "progress": False}
        dl.fit(model, *data, loss=factory, epochs=1, batch_size=batch_size, **options)
    assert np.allclose(*map(dl.ravel_parameters, models), atol=1e-6)


def test_ctc_sums_every_path_of_ragged_sequences():
    logits = dl.Ragged.from_lists([STEPS[0], STEPS[1, :2]])
    targets, expected = [[1, 1, 2], [3]], 0
    for x, labels in zip(logits, targets, strict=True):
        probabilities = dl.Softmax()(x)
        total = sum(
            probabilities[range(len(x)), path].prod()
            for path in itertools.product(range(4), repeat=len(x))
            if [label for label, _ in itertools.groupby(path) if label] == labels
        )
        expected -= np.log(total) / len(labels) / 2
    value, derivative = dl.CTCLoss(dl.Ragged.from_lists(targets)).inspectable_apply(logits)
    assert value == pytest.approx(expected)
    assert derivative.lengths.tolist() == [5, 2]


@pytest.mark.parametrize("gamma", [0.0, 0.5])
def test_focal_loss_is_finite_at_extreme_logits(gamma):
    logits = np.array([[200, -200], [-200, 200]], np.float32)
    for target, expected in (([0, 0], 200), ([[1, 0], [1, 0]], 100)):
        value, derivative = dl.FocalLoss(target, gamma).inspectable_apply(logits)
        assert value == pytest.approx(expected)
        assert np.isfinite(derivative).all()


@pytest.mark.parametrize(
    ("action", "message"),
    [
        (lambda: dl.KLDivergence(LABELS[:, 0])(LOGITS), r"\(6, 4\).*\(6,\)"),
        (lambda: dl.FocalLoss([0] * 6, alpha=0.5)(LOGITS), r"alpha does not apply.*\(6, 4\)"),
        (lambda: dl.FocalLoss([0] * 6)(LOGITS[:, :1]), "one class"),
        (lambda: dl.FocalLoss([0], -1), "gamma.*-1"),
        (lambda: dl.CTCLoss(LABELS)(STEPS[:, :3]), "sequence 0 need 4 steps, but it has 3"),
        (lambda: dl.CTCLoss(LABELS, blank=3)(STEPS), "label 3.*blank, 3"),
        (lambda: dl.CTCLoss(LABELS)(STEPS[..., :3]), "label 3"),
        (lambda: dl.CTCLoss(LABELS)(STEPS.swapaxes(0, 1)), r"\(5, 6, 4\).*\(6, 3\)"),
        (lambda: dl.CTCLoss(LABELS, input_lengths=[6] * 6)(STEPS), r"0 to \[5.*got \[6"),
        (lambda: dl.Softmax().learn(STEPS, dl.CTCLoss(LABELS), lr=1), "takes logits"),
    ],
)
def test_errors_name_both_values(action, message):
    with pytest.raises(ValueError, match=message):
        action()


@pytest.mark.peer
@pytest.mark.parametrize("name", CASES)
@settings(max_examples=6)
@given(st.integers(1, 5), st.integers(1, 12), st.integers(2, 9), st.floats(0, 3))
def test_value_and_derivative_equal_pytorch(name, batch, steps, classes, gamma):
    import torch
    from torch.nn import functional

    torch.manual_seed(batch * steps)
    x = torch.randn(batch, steps, classes, dtype=torch.float64, requires_grad=True)
    target, labels = torch.randn_like(x).softmax(2), torch.randint(1, classes, (batch, steps))
    if name == "kl":
        loss = dl.KLDivergence(target.numpy(), axis=2)
        expected = functional.kl_div(x.log_softmax(2), target, reduction="batchmean") / steps
    elif name == "binary":
        loss = dl.FocalLoss(target.numpy(), gamma, alpha=0.25)
        miss = x.sigmoid() * (1 - target) + (1 - x.sigmoid()) * target
        entropy = functional.binary_cross_entropy_with_logits(x, target, reduction="none")
        expected = ((0.75 - target / 2) * miss**gamma * entropy).mean()
    elif name == "classes":
        loss = dl.FocalLoss(labels.numpy(), gamma, axis=2)
        entropy = functional.cross_entropy(x.transpose(1, 2), labels, reduction="none")
        expected = ((1 - (-entropy).exp()) ** gamma * entropy).mean()
    else:
        lengths = torch.randint(1, steps + 1, (batch,)), torch.randint(steps // 2 + 1, (batch,))
        padded = labels.where(torch.arange(steps) < lengths[1][:, None], -1)
        loss = dl.CTCLoss(padded.numpy(), input_lengths=lengths[0].numpy(), zero_infinity=True)
        log_probabilities = x.log_softmax(2).transpose(0, 1)
        expected = functional.ctc_loss(log_probabilities, labels, *lengths, zero_infinity=True)
    value, derivative = loss.inspectable_apply(x.detach().numpy())
    assert value == pytest.approx(expected.item(), rel=1e-9)
    np.testing.assert_allclose(derivative, torch.autograd.grad(expected, x)[0], atol=1e-9)
