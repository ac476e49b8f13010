"""Files of format version 1 open whole, in this release and in every later one.

`version1.safetensors` is never written again. It holds `make(0)` after one epoch of `train`, with
the outputs before and after a second epoch as metadata.
"""

import json
import re
import shutil
from pathlib import Path

import numpy as np
import pytest
import safetensors.numpy

import deeplayer as dl
import deeplayer.graph as mn
from deeplayer.optimizers import accumulation
from tests.training.parts import Affine, Scale, bits

FIXTURE = Path(__file__).with_name("version1.safetensors")
IMAGES = np.sin(np.arange(160.0)).reshape(10, 1, 4, 4)
WORDS = dl.Ragged.from_lists([[i % 5, (i * i) % 5][: 1 + i % 2] for i in range(10)])
LABELS = np.arange(10) % 2


def make(seed):
    dl.seed(seed)
    tied, scale = dl.Dense(2, 2), Scale()
    scale.notes = {"noise": np.random.default_rng(seed), "turn": np.full(2, 1j * seed), 7: {seed}}
    images = dl.Conv2d(1, 2, 3, padding=1) >> dl.BatchNorm(2) >> dl.MaxPool2d(2) >> dl.Flatten()
    words = dl.Embedding(5, 2) >> dl.GRU(2, 2) >> dl.SequencePool("mean")
    both = dl.Sum(
        dl.Lambda(lambda x: x[0], lambda x, g: (g, None)) >> images >> dl.RBM(8, 2).frozen(),
        dl.Lambda(lambda x: x[1], lambda x, g: (None, g)) >> words,
    )
    return dl.Chain(both, tied, dl.Dropout(0.25), dl.Residual(tied), scale, Affine(2))


def train(model, epochs, checkpoint):
    x = IMAGES, WORDS
    optimizer = dl.Adam(model, lr=0.05, accumulate=2)
    options = {"loss": dl.CrossEntropy, "batch_size": 4, "progress": False}
    options |= {"callbacks": [dl.EarlyStopping()], "checkpoint": checkpoint}
    return dl.fit(model, x, LABELS, optimizer=optimizer, epochs=epochs, **options)


def test_the_model_loads():
    model = make(1)
    outputs = dl.load(FIXTURE, model)
    np.testing.assert_allclose(model((IMAGES, WORDS)), outputs["first"], atol=1e-5)
    stored, notes = safetensors.numpy.load_file(FIXTURE), model[4].notes
    assert bits(model) == {name: stored[name].tobytes() for name in bits(model)}
    assert notes["noise"].random() == np.random.default_rng(0).random()
    assert (notes["turn"].tolist(), notes[7]) == ([0j, 0j], {0})


def test_the_run_resumes(tmp_path, monkeypatch):
    def weigh_equally(unit, total, mass, updates):
        return advance_weights(unit, total, mass * 0 + 1, updates)

    # The expected outputs are from a release that gave a short batch a full batch's weight.
    advance_weights = accumulation._advance_weights
    monkeypatch.setattr(accumulation, "_advance_weights", weigh_equally)
    model, outputs = make(1), dl.read_metadata(FIXTURE)
    history = train(model, 2, shutil.copy(FIXTURE, tmp_path))
    assert history.loss == pytest.approx(outputs["losses"], abs=1e-4)
    np.testing.assert_allclose(model((IMAGES, WORDS)), outputs["second"], atol=1e-3)


VECTORS, SEQUENCES = IMAGES.reshape(40, 4), IMAGES.reshape(10, 4, 4)
LAYERS = [
    (dl.Dense, (4, 3), VECTORS),
    (dl.Conv1d, (4, 3, 2), SEQUENCES),
    (dl.Conv2d, (1, 3, 2), IMAGES),
    (dl.ConvTranspose2d, (1, 3, 2), IMAGES),
    (dl.BatchNorm, (4,), VECTORS),
    (dl.LayerNorm, (4,), VECTORS),
    (dl.LSTM, (4, 3), SEQUENCES),
    (dl.GRU, (4, 3), SEQUENCES),
    (dl.SelfAttention, (4, 2), SEQUENCES),
    (dl.Embedding, (2, 3), LABELS),
    (dl.RBM, (4, 3), VECTORS),
    (dl.DBN, ([4, 3, 2],), VECTORS),
]


@pytest.mark.parametrize(
    ("kind", "arguments", "x"), LAYERS, ids=[row[0].__name__ for row in LAYERS]
)
def test_each_layer_and_a_users_subclass_share_a_file(tmp_path, kind, arguments, x):
    own = type("Own", (kind,), {"__module__": "user"})
    for saved, loaded in ((kind, kind), (own, own), (kind, own), (own, kind)):
        layer, twin = saved(*arguments), loaded(*arguments)
        for array in dl.state(layer).values():
            array += 0.25
        before = twin(x)
        dl.save(tmp_path / "layer", layer)
        dl.load(tmp_path / "layer", twin)
        assert (twin(x) == layer(x)).all()
        assert (twin(x) != before).any()


def test_a_loaded_setting_takes_effect(tmp_path):
    layer = dl.LeakyReLU(0.5)
    assert layer([-1.0]) == -0.5
    dl.save(tmp_path / "layer", dl.LeakyReLU(0.25))
    dl.load(tmp_path / "layer", layer)
    assert layer([-1.0]) == -0.25


def test_a_setting_may_be_spelled_another_way(tmp_path):
    dl.save(tmp_path / "model", dl.Conv2d(1, 1, 3, padding=(1, 2)) >> dl.MaxPool2d(2))
    conv = dl.Conv2d(np.int64(1), 1, (3, 3), padding=((1, 1), (2, 2)))
    dl.load(tmp_path / "model", conv >> dl.MaxPool2d((2, 2), 2))
    with pytest.raises(dl.CheckpointError, match="padding"):
        dl.load(tmp_path / "model", dl.Conv2d(1, 1, 3, padding=1) >> dl.MaxPool2d(2))


def contents(path):
    with safetensors.safe_open(path, "numpy") as file:
        return file.metadata()["contents"]


def test_built_in_values_are_stored_under_their_public_names(tmp_path):
    layer, twin = Scale(), Scale()
    layer.kept = [WORDS, dl.Vocabulary(["?", "a"]), dl.Normal(std=2), dl.NoAdjustment()]
    layer.kept += [mn.astensor([1.0]), dl.SparseRows([2], [[5.0]], 3)]
    dl.save(tmp_path / "layer", layer)
    text = contents(tmp_path / "layer")
    assert set(re.findall(r'"(deeplayer[\w.]*):', text)) == {"deeplayer", "deeplayer.graph"}
    assert not re.search(r'[".]_', text)
    dl.load(tmp_path / "layer", twin)
    assert repr(twin.kept) == repr(layer.kept)
    assert (twin.kept[1]["a"], twin.kept[-1].dense().tolist()) == (1, [[0], [0], [5]])


WINDOW = "inputs outputs groups kernel stride padding dilation weight bias"
RECURRENT = "inputs hidden reverse weight_ih weight_hh bias_ih bias_hh"
NAMES = {
    "Dense": "inputs outputs weight bias",
    "Conv1d": WINDOW,
    "Conv2d": WINDOW,
    "ConvTranspose2d": f"{WINDOW} output_padding",
    "BatchNorm": "channels eps momentum affine weight bias running_mean running_var",
    "LayerNorm": "size eps affine weight bias",
    "LSTM": RECURRENT,
    "GRU": RECURRENT,
    "SelfAttention": "size heads causal in_proj_weight in_proj_bias out_proj_weight out_proj_bias",
    "Embedding": "words size weight",
    "RBM": "visible hidden visible_units weight visible_bias hidden_bias",
    "SGD": "",
    "Momentum": "momentum nesterov velocity",
    "Adagrad": "eps total",
    "RMSProp": "alpha eps square",
    "Adam": "betas eps mean square",
    "AdamW": "betas eps mean square",
}


@pytest.mark.parametrize("name", NAMES)
def test_the_stored_names_are_those_of_version_1(tmp_path, name):
    """Renaming one of these attributes would strand every file that holds it."""
    kind, expected = getattr(dl, name), set(NAMES[name].split())
    if issubclass(kind, dl.Layer):
        dl.save(tmp_path / "file", kind(*next(row[1] for row in LAYERS if row[0] is kind)))
        stored = json.loads(contents(tmp_path / "file"))["model"]["state"]
    else:
        optimizer = kind(model := dl.Dense(1, 1, bias=False))
        optimizer.step({"weight": np.ones((1, 1))})
        dl.save(tmp_path / "file", model, optimizer)
        stored = json.loads(contents(tmp_path / "file"))["optimizer"]["state"]
        stored = [*stored, *stored["state"]["items"][0]["keys"]]
        expected |= {"lr", "weight_decay", "clip_norm", "accumulate", "updates", "pending"}
        expected |= {"state", "born"}
    assert expected <= set(stored)


def test_what_a_user_attaches_to_a_built_in_layer_is_kept(tmp_path):
    layer, twin = dl.Dense(2, 2), dl.Dense(2, 2)
    layer.seen, layer.note, twin.seen = 12, "warm", 0
    dl.save(tmp_path / "layer", layer)
    dl.load(tmp_path / "layer", twin)
    assert (twin.seen, twin.note) == (12, "warm")


def test_a_subclass_stores_nothing_that_its_base_works_out(tmp_path):
    class Counting(dl.Dense):
        pass

    layer = Counting(2, 2)
    layer._count = 3
    dl.save(tmp_path / "layer", layer)
    assert "_count" in contents(tmp_path / "layer")
    assert "_width" not in contents(tmp_path / "layer")


SALARIES = np.arange(50_001.0, 50_065.0)[:, None]


def train_on_salaries(checkpoint, epochs=1, salaries=SALARIES, lr=1e-10, model=None):
    """`version1_salaries.safetensors` holds one epoch of this, and the metadata "note"."""
    model = model or dl.Dense(1, 1)
    options = {"loss": dl.MSE, "epochs": epochs, "batch_size": 64, "progress": False}
    options |= {"optimizer": dl.SGD(model, lr), "validation": (salaries, salaries)}
    return dl.fit(model, salaries, salaries, checkpoint=checkpoint, **options)


def count_salaries(path):
    tensors = safetensors.numpy.load_file(path).values()
    return sum(np.isin(tensor, SALARIES).sum() for tensor in tensors)


def test_resuming_a_version_1_file_checks_its_run_and_removes_its_values(tmp_path):
    path = shutil.copy(FIXTURE.with_name("version1_salaries.safetensors"), tmp_path)
    with pytest.raises(dl.CheckpointError, match=r"the data differs, optimizer\.lr was 1e-10"):
        train_on_salaries(path, salaries=SALARIES * 2, lr=0.5)
    assert count_salaries(path) > 0
    history = train_on_salaries(path)  # The run is finished, so no step is taken.
    assert (count_salaries(path), dl.read_metadata(path)) == (0, "note")
    assert train_on_salaries(path, 2).loss[:1] == history.loss


def test_a_version_1_file_does_not_roll_back_a_trained_model(tmp_path):
    path = shutil.copy(FIXTURE.with_name("version1_salaries.safetensors"), tmp_path)
    train_on_salaries(None, model=(model := dl.Dense(1, 1)))
    with pytest.raises(dl.CheckpointError, match=r"would undo.*`load` it first"):
        train_on_salaries(path, 2, model=model)
    dl.load(path, model)
    assert len(train_on_salaries(path, 2, model=model).loss) == 2
