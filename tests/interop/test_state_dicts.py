import copy
import itertools
import json
import os

import numpy as np
import pytest
import safetensors.numpy
from hypothesis import given, settings
from hypothesis import strategies as st

import deeplayer as dl
from deeplayer.interop.pytorch import (
    StateDictError,
    load_state_dict,
    match_names,
    read_state_dict,
    save_state_dict,
    state_dict,
)
from deeplayer.testing import pipelines


@pytest.fixture
def path(tmp_path):
    return tmp_path / "weights.safetensors"


def network():
    return dl.Dense(3, 4) >> dl.BatchNorm(4) >> dl.Residual(dl.Dense(4, 4) >> dl.ReLU())


def contents(model):
    return {name: array.tolist() for name, array in dl.state(model).items()}


def file_of(kind, shape, data):
    header = json.dumps({"weight": {"dtype": kind, "shape": shape, "data_offsets": [0, len(data)]}})
    return len(header).to_bytes(8, "little") + header.encode() + data


@settings(max_examples=25)
@given(case=pipelines())
def test_what_is_saved_loads_to_the_same_bits(path, case):
    blank = copy.deepcopy(case.layer)
    for array in dl.state(blank).values():
        array[...] = np.nan
    save_state_dict(path, case.layer, "net.{}".format)
    load_state_dict(path, blank, {"": "net"})
    assert contents(blank) == contents(case.layer)


@pytest.mark.parametrize(
    "names",
    [
        ["a", "norm", "b.c"],
        {"0": "a", "1": "norm", "2": "wrong", "2.0": "b.c"},
        lambda name: name.replace("2.0.", "b.c.").replace("0.", "a.").replace("1.", "norm."),
    ],
)
def test_each_kind_of_rule_names_both_ways(names):
    source, target = network(), network()
    tensors = state_dict(source, names)
    norm = ["weight", "bias", "running_mean", "running_var", "num_batches_tracked"]
    expected = ["a.weight", "a.bias", *(f"norm.{key}" for key in norm), "b.c.weight", "b.c.bias"]
    assert list(tensors) == expected
    load_state_dict(tensors, target, names)
    assert contents(target) == contents(source)


def test_a_mapping_renames_whole_parts_of_names():
    names = list(state_dict(dl.Many(dl.Dense(1, 1, bias=False) for _ in range(11)), {"1": "x"}))
    assert (names[1], names[10]) == ("x.weight", "10.weight")


@pytest.mark.parametrize(
    ("names", "message"),
    [
        (["a", "b"], r"2 names are given for 3 layers .* \['0', '1', '2.0'\]"),
        (["a", "b", "a"], "'a.weight' names both the weight of Dense.3, 4. at stage 0 and"),
        ({"fc": "0"}, "no name in the model starts with 'fc'"),
        ("abc", "not the text"),
        ({}.get, "not a string"),
    ],
)
def test_bad_names_are_refused(names, message):
    with pytest.raises(StateDictError, match=message):
        state_dict(network(), names)


def test_each_mismatch_is_named_and_nothing_changes():
    model, tensors = network(), state_dict(network())
    del tensors["1.running_var"]
    tensors["0.bias"], tensors["extra"] = np.ones(5), np.ones(2)
    tensors["1.bias"], tensors["2.0.weight"] = np.full(4, 1e300), np.ones((4, 4), np.int8)
    before = contents(model)
    with pytest.raises(StateDictError) as caught:
        load_state_dict(tensors, model, ignore=["typo"])
    assert caught.value.problems == [
        "there is no 'typo' to ignore",
        "'extra', of shape (2,), has no place in the model",
        "'0.bias' has shape (5,), but the bias of Dense(3, 4) at stage 0 has (4,)",
        "'1.bias' holds float64 values unfit for the bias of BatchNorm(4) at stage 1, of float32",
        "'1.running_var' is missing: the running_var of BatchNorm(4) at stage 1, of shape (4,)",
        "'2.0.weight' holds int8 values unfit for the weight of Dense(4, 4) at stage 2.0, "
        "of float32",
    ]
    assert contents(model) == before


def test_an_ignored_head_stays_as_it_was():
    old, new = dl.Dense(3, 4) >> dl.Dense(4, 9), dl.Dense(3, 4) >> dl.Dense(4, 2)
    head = contents(new[1])
    load_state_dict(state_dict(old, ["fc1", "fc"]), new, ["fc1", "fc"], ignore="fc")
    assert (contents(new[0]), contents(new[1])) == (contents(old[0]), head)


def test_loading_reaches_a_model_that_has_run_and_may_swap_its_own_arrays():
    model, x = dl.Dense(2, 2) >> dl.Dense(2, 2).frozen(), np.eye(2)
    model(x)
    swapped = (model[1] >> model[0])(x)
    load_state_dict(dl.state(model), model, ["1", "0"])
    np.testing.assert_array_equal(model(x), swapped)


def test_a_tied_layer_is_saved_under_each_name_and_needs_only_one():
    layer = dl.Dense(1, 1, bias=False)
    model = layer >> dl.ReLU() >> layer
    assert list(state_dict(model)) == ["0.weight", "2.weight"]
    load_state_dict({"2.weight": [[7.0]]}, model)
    assert layer.weight.value.item() == 7
    with pytest.raises(StateDictError, match=r"'2.weight' differs from '0.weight'"):
        load_state_dict({"0.weight": [[1.0]], "2.weight": [[2.0]]}, model)


class Own(dl.Layer):
    def __init__(self, **attributes):
        vars(self).update(attributes)

    inspectable_apply = adjustment = move = None


def test_a_users_arrays_travel_and_weights_that_cannot_are_an_error():
    layer = Own(gain=np.ones(2), order=np.arange(2), _cache=np.ones(3), part=dl.Dense(1, 1, False))
    assert list(state_dict(layer)) == ["gain", "order", "part.weight"]
    load_state_dict({"gain": [2.0, 3.0], "order": [1, 0], "part.weight": [[4.0]]}, layer)
    assert [*layer.gain, *layer.order, layer.part.weight.value.item()] == [2, 3, 1, 0, 4]
    with pytest.raises(StateDictError, match=r"Own\(\) at stage 1 learns, but its weights"):
        state_dict(dl.ReLU() >> Own(factor=2.0))


@pytest.mark.parametrize(
    ("dtype", "kind", "data"),
    [("float16", "F16", "003e00c1"), ("bfloat16", "BF16", "c03f20c0")],
)
def test_half_precision_both_ways(path, dtype, kind, data):
    layer = dl.Dense(2, 1, bias=False)
    path.write_bytes(file_of(kind, [1, 2], bytes.fromhex(data)))
    load_state_dict(path, layer)
    assert (layer.weight.value.tolist(), layer.weight.dtype) == ([[1.5, -2.5]], np.float32)
    save_state_dict(path, layer, dtype=dtype)
    [(_, tensor)] = safetensors.deserialize(path.read_bytes())
    assert (tensor["dtype"], tensor["data"].hex()) == (kind, data)


def test_a_failed_save_leaves_the_old_file(path, monkeypatch):
    def full_disk(descriptor):
        raise OSError(28, "No space left on device")

    path.write_bytes(b"old")
    with pytest.raises(StateDictError, match="float16 overflows in:\n  'weight'"):
        save_state_dict(path, dl.Dense(1, 1, initializer=dl.Constant(1e5)), dtype="float16")
    with pytest.raises(StateDictError, match="not int8"):
        save_state_dict(path, network(), dtype="int8")
    monkeypatch.setattr(os, "fsync", full_disk)
    with pytest.raises(OSError, match="No space"):
        save_state_dict(path, network())
    assert [file.read_bytes() for file in path.parent.iterdir()] == [b"old"]


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (b"", "not a safetensors file"),
        (b"PK\x03\x04" + bytes(100), "pickle, which is never read"),
        (file_of("F32", [2], bytes(8))[:-1], "cut short"),
        (file_of("F32", [2**40], bytes(8)), "damaged"),
        (file_of("F32", [0, 2**62], b""), "impossible shape"),
        (file_of("F8_E4M3", [1], b"\0"), "F8_E4M3"),
    ],
)
def test_bad_files_are_named(path, data, message):
    path.write_bytes(data)
    with pytest.raises(StateDictError, match=message) as caught:
        read_state_dict(path)
    assert path.name in str(caught.value)


def test_other_sources_are_told_apart(path):
    with pytest.raises(FileNotFoundError, match=path.name):
        read_state_dict(path)
    dl.save(path, network())
    with pytest.raises(StateDictError, match=r"dl\.load"):
        read_state_dict(path)
    with pytest.raises(StateDictError, match="'model' holds a dict"):
        read_state_dict({"model": {"weight": [1.0]}})


@settings(max_examples=150)
@given(data=st.data())
def test_a_changed_byte_loads_or_leaves_the_model_alone(path, data):
    model = network()
    before, file = contents(model), bytearray(safetensors.numpy.save(state_dict(network())))
    file[data.draw(st.integers(0, len(file) - 1))] = data.draw(st.sampled_from(b'\0019BFI",]\xff'))
    path.write_bytes(file)
    try:
        load_state_dict(path, model)
    except StateDictError:
        assert contents(model) == before
    else:
        assert contents(model) != before


def dense(*widths):
    return dl.Chain(dl.Dense(a, b) for a, b in itertools.pairwise(widths))


@pytest.mark.parametrize(
    ("model", "names"),
    [
        (network(), ["z", "y", "x"]),
        (dense(2, 2, 2, 2, 3), ["h.2.fc", "h.10.fc", "h.11.fc", "answer"]),
        (dense(3, 2, 2, 2), ["fc1", "fc2", "fc10"]),
        (dl.SelfAttention(2, 1) >> dl.PerToken(dl.Dense(2, 2)), ["mix", "fc"]),
        (dl.Dense(2, 2), [""]),
    ],
)
def test_names_are_found_though_the_file_sorts_them(path, model, names):
    save_state_dict(path, model, names)
    assert match_names(model, path) == names


@pytest.mark.parametrize(
    ("model", "names", "message"),
    [
        (dense(2, 2, 2), ["encode", "decode"], r"which of \['encode', 'decode'\]"),
        (dense(3, 2, 2, 2), ["up3", "up2", "up1"], "'up3' runs before 'up1'"),
        (dense(2, 2, 2), ["dec2", "dec1"], r"names=\['dec1', 'dec2'\]"),
        (dense(3, 2, 2, 2), ["b1.fc1", "b2.fc2", "b2.fc1"], "either may run first"),
        (dense(2, 2, 3, 2, 2), ["up4", "up3", "up2", "up1"], "against their numbers"),
        (dense(2, 2, 2), ["fc1", "fc01"], "against their numbers"),
    ],
)
def test_an_uncertain_order_is_never_guessed(model, names, message):
    with pytest.raises(StateDictError, match=message):
        match_names(model, state_dict(model, names))


def test_shapes_without_a_partner_are_named():
    with pytest.raises(StateDictError) as caught:
        match_names(dense(2, 3), state_dict(dense(2, 4), ["fc"]))
    assert caught.value.problems == [
        "{'bias': (3,), 'weight': (3, 2)} fits the stages ['0'], but the modules []",
        "{'bias': (4,), 'weight': (4, 2)} fits the stages [], but the modules ['fc']",
    ]


def test_a_reversed_layer_takes_only_reversed_weights():
    forward, backward = dl.GRU(2, 3), dl.GRU(2, 3, reverse=True)
    tensors = state_dict(dl.Bidirectional(forward, backward))
    assert state_dict(dl.Bidirectional(forward.frozen(), backward)).keys() == tensors.keys()
    with pytest.raises(StateDictError, match="reversed layer first"):
        load_state_dict(tensors, dl.Bidirectional(backward, forward))
    with pytest.raises(StateDictError, match="weight_ih_l0_reverse' is missing"):
        load_state_dict(state_dict(forward), backward)
    twin = dl.Sum(dl.GRU(2, 3, reverse=True), dl.GRU(2, 3))
    load_state_dict(tensors, twin, ["", ""])
    x = np.ones((1, 4, 2))
    np.testing.assert_allclose(twin(x), forward(x) + backward(x), atol=1e-6)


def test_paths_expand_the_home_directory(tmp_path, monkeypatch):
    for variable in ("HOME", "USERPROFILE"):
        monkeypatch.setenv(variable, str(tmp_path))
    save_state_dict("~/weights", dl.Dense(2, 2))
    assert list(read_state_dict("~/weights")) == ["bias", "weight"]
    assert (tmp_path / "weights").exists()


def test_weights_that_are_not_finite_replace_no_file(path):
    save_state_dict(path, model := dl.Dense(2, 2))
    model.bias[0] = np.inf
    with pytest.raises(dl.DivergenceError, match="bias holds inf"):
        save_state_dict(path, model)
