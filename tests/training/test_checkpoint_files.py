"""Damaged files and failed writes give clear errors, and lose nothing."""

import errno
import hashlib
import json
import os
import stat
import subprocess
import sys

import numpy as np
import pytest
import safetensors.numpy
from hypothesis import given, settings
from hypothesis import strategies as st

import deeplayer as dl
from deeplayer.checkpoints import file

posix_only = pytest.mark.skipif(os.name != "posix", reason="needs limits, links or permissions")


class Noisy(dl.PreservingFunction):
    def __init__(self):
        self.noise, self.seen = np.random.default_rng(), {"last": (np.ones(2, complex), 1.5)}

    def inspectable_apply(self, x):
        return x, None


def network():
    return dl.Dense(2, 2) >> Noisy()


@pytest.fixture
def path(tmp_path):
    model, path = network(), tmp_path / "model.safetensors"
    optimizer = dl.Adam(model)
    optimizer.step(({"weight": np.ones((2, 2)), "bias": np.ones(2)}, dl.NoAdjustment()))
    dl.save(path, model, optimizer, metadata="note")
    return path


def refused(path, data, match="model.safetensors"):
    path.write_bytes(data)
    model = network()
    before = model[0].weight.value.copy()
    with pytest.raises(dl.CheckpointError, match=match):
        dl.load(path, model, dl.Adam(model))
    assert (model[0].weight.value == before).all()


def test_a_flipped_bit_is_found_in_every_byte(path):
    whole = path.read_bytes()
    for place in range(len(whole)):
        flipped = bytearray(whole)
        flipped[place] ^= 1 << place % 8
        with open(path, "r+b") as opened:
            opened.write(flipped)
        with pytest.raises(dl.CheckpointError):
            file.read(path)
    refused(path, flipped, "fails its checksum")


def test_a_cut_or_lengthened_file_is_refused(path):
    whole = path.read_bytes()
    for size in (0, 5, 8, 100, len(whole) // 2, len(whole) - 1):
        refused(path, whole[:size], "cut short")
    refused(path, whole + b"\0")


def test_other_files_are_refused(path):
    refused(path, path.read_bytes().replace(b'"deeplayer":"2"', b'"deeplayer":"3"'), "upgrade")
    refused(path, safetensors.numpy.save({"weight": np.ones(2)}), "not a deeplayer checkpoint")
    refused(path, b"<html>Not found</html>")
    huge = json.dumps({"w": {"dtype": "F32", "shape": [2**40], "data_offsets": [0, 2**42]}})
    refused(path, len(huge).to_bytes(8, "little") + huge.encode())
    with pytest.raises(FileNotFoundError, match="missing"):
        dl.load(path.with_name("missing"), network())


def places(node):
    for key, part in list(node.items() if isinstance(node, dict) else enumerate(node)):
        yield node, key
        if isinstance(part, dict | list):
            yield from places(part)


@settings(max_examples=300)
@given(st.data())
def test_a_wrong_description_with_a_right_checksum_loads_whole_or_not_at_all(path, data):
    contents, tensors = file.read(path)
    spots = list(places(contents))
    node, key = data.draw(st.sampled_from(spots))
    others = st.sampled_from(spots).map(lambda spot: json.loads(json.dumps(spot[0][spot[1]])))
    node[key] = data.draw(others | st.sampled_from([None, -1, 2**70, "", [], {}, 1e308]))
    fuzzed = path.with_name("fuzzed")
    text = json.dumps(contents)
    digest = hashlib.sha256(text.encode()).hexdigest()
    header = {"deeplayer": "2", "contents": text, "checksum": digest}
    fuzzed.write_bytes(safetensors.numpy.save(tensors, header))
    model = network()
    before = model[0].weight.value.copy()
    try:
        dl.load(fuzzed, model, dl.Adam(model))
    except dl.CheckpointError:
        expected = before
    else:
        expected = tensors["0.weight"]
    assert (model[0].weight.value == expected).all()


def test_a_file_builds_no_class_that_acts_or_is_not_imported(path):
    contents, tensors = file.read(path)
    for name in ("subprocess:Popen", "tempfile:_TemporaryFileCloser", "this:s", "os:system"):
        contents["model"]["state"]["1.seen"] = {
            "kind": "object",
            "class": name,
            "name": "x",
            "state": {},
        }
        file.write(path, contents, tensors)
        refused(path, path.read_bytes(), "not an imported class of data")
    assert "this" not in sys.modules


@posix_only
def test_a_write_that_fails_halfway_keeps_the_old_file(path):
    program = (
        "import resource, sys, deeplayer as dl\n"
        "resource.setrlimit(resource.RLIMIT_FSIZE, (20_000, 20_000))\n"
        "dl.save(sys.argv[1], dl.Dense(100, 100))"
    )
    before = path.read_bytes()
    run = subprocess.run([sys.executable, "-Bc", program, path], capture_output=True, text=True)
    assert f"cannot write {path}, which is left as it was" in run.stderr
    assert path.read_bytes() == before
    assert list(path.parent.iterdir()) == [path]


def test_a_full_disk_that_shows_at_the_sync_keeps_the_old_file(path, monkeypatch):
    def full(descriptor):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    before = path.read_bytes()
    monkeypatch.setattr(os, "fsync", full)
    with pytest.raises(OSError, match=r"model\.safetensors.*No space left") as caught:
        dl.save(path, network())
    assert (caught.value.errno, path.read_bytes()) == (errno.ENOSPC, before)
    assert list(path.parent.iterdir()) == [path]


@posix_only
def test_the_file_is_synced_before_it_is_renamed_and_the_folder_after(path, monkeypatch):
    before, seen = path.read_bytes(), []

    def note(descriptor):
        seen.append((stat.S_ISDIR(os.fstat(descriptor).st_mode), path.read_bytes() != before))

    monkeypatch.setattr(os, "fsync", note)
    dl.save(path, network())
    assert seen == [(False, False), (True, True)]


@posix_only
def test_a_link_and_permissions_stay(path):
    link = path.with_name("latest")
    link.symlink_to(path)
    path.chmod(0o600)
    dl.save(link, network(), metadata="new")
    assert link.is_symlink()
    assert (dl.read_metadata(path), stat.S_IMODE(path.stat().st_mode)) == ("new", 0o600)
    for bad in (path.parent, path.parent / "no folder" / "model"):
        with pytest.raises(OSError, match="cannot write"):
            dl.save(bad, network())


def test_only_a_dead_writers_partial_file_is_removed(path):
    with subprocess.Popen([sys.executable, "-Sc", ""]) as ended:
        pass
    dead, live = (
        path.with_name(f".{path.name}.{pid}.0123abcd.partial") for pid in (ended.pid, os.getpid())
    )
    dead.touch()
    with live.open("xb"):  # On Windows, the open handle is what shows a live writer.
        dl.save(path, network())
    assert (dead.exists(), live.exists()) == (False, True)


@pytest.mark.parametrize("is_file_refused", [False, True])
def test_a_mount_that_refuses_fsync_is_written(path, monkeypatch, is_file_refused):
    def refuse_fsync(descriptor):
        if is_file_refused or stat.S_ISDIR(os.fstat(descriptor).st_mode):
            raise OSError(errno.EINVAL, os.strerror(errno.EINVAL))

    monkeypatch.setattr(os, "fsync", refuse_fsync)
    dl.save(path, network(), metadata="new")
    assert dl.read_metadata(path) == "new"
