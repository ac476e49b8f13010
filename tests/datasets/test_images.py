import functools
import gzip
import hashlib
import http.server
import sys
import threading
import tracemalloc

import numpy as np
import pytest

from deeplayer import datasets
from deeplayer.datasets import DatasetError, digits, mnist
from deeplayer.datasets.download import FILES, SOURCES, Source


@pytest.fixture
def arrays(rng):
    shapes = [(5, 3, 4), (5,), (2, 3, 4), (2,)]
    return [rng.integers(256 if len(shape) > 1 else 10, size=shape, dtype="u1") for shape in shapes]


@pytest.fixture
def folder(tmp_path, arrays, idx_bytes):
    folder = tmp_path / "published"
    folder.mkdir()
    for name, array in zip(FILES, arrays, strict=True):
        (folder / f"{name}.gz").write_bytes(gzip.compress(idx_bytes(array)))
    return folder


@pytest.fixture
def requests(folder, tmp_path, monkeypatch):
    """Points every download at a local server of `folder`, and lists the paths asked for."""
    asked = []

    class Handler(http.server.SimpleHTTPRequestHandler):
        def log_request(self, *_):
            asked.append(self.path)

    handler = functools.partial(Handler, directory=folder)
    with http.server.HTTPServer(("127.0.0.1", 0), handler) as server:
        sums = [hashlib.md5((folder / f"{name}.gz").read_bytes()).hexdigest() for name in FILES]
        for name in SOURCES:
            monkeypatch.setitem(
                SOURCES, name, Source(f"http://127.0.0.1:{server.server_port}/", sums)
            )
        monkeypatch.setenv("DEEPLAYER_DATA_DIR", str(tmp_path / "cache"))
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield asked
        server.shutdown()


def assert_holds(data, arrays):
    for loaded, raw in zip(data, arrays, strict=True):
        expected = (raw[:, None] / 255).astype("f4") if raw.ndim == 3 else raw.astype("i8")
        np.testing.assert_array_equal(loaded, expected, strict=True)


def test_a_folder_of_archives(folder, arrays):
    assert_holds(mnist(str(folder)), arrays)


@pytest.mark.parametrize("before_idx", ["-", "."])
def test_a_folder_of_unpacked_files(tmp_path, arrays, idx_bytes, before_idx):
    for name, array in zip(FILES, arrays, strict=True):
        (tmp_path / name.replace("-idx", f"{before_idx}idx")).write_bytes(idx_bytes(array))
    assert_holds(mnist(tmp_path), arrays)


def test_a_missing_file_is_named_and_not_downloaded(folder, requests):
    (folder / f"{FILES[3]}.gz").unlink()
    with pytest.raises(DatasetError, match=f"{FILES[3]}.*published"):
        mnist(folder)
    assert requests == []


@pytest.mark.parametrize(
    ("labels", "cause"),
    [
        (np.zeros(4, "u1"), "5 images.*4 labels"),
        (np.zeros((5, 3, 4), "u1"), r"should hold labels.*\(5, 3, 4\)"),
        (np.zeros(5, "f4"), "should hold labels.*float32"),
    ],
)
def test_files_that_do_not_belong_together(folder, idx_bytes, labels, cause):
    (folder / f"{FILES[1]}.gz").write_bytes(idx_bytes(labels))
    with pytest.raises(DatasetError, match=cause):
        mnist(folder)


def test_loading_needs_little_more_than_the_result(folder, idx_bytes):
    (folder / FILES[0]).write_bytes(idx_bytes(np.ones((5, 1000, 1000), "u1")))
    tracemalloc.start()
    try:
        images = mnist(folder).train_images
        assert tracemalloc.get_traced_memory()[1] < 1.35 * images.nbytes
    finally:
        tracemalloc.stop()


def test_each_set_is_downloaded_once_into_its_own_folder(requests, arrays):
    for name in ["mnist", "fashion_mnist"] * 2:
        assert_holds(getattr(datasets, name)(), arrays)
    assert requests == [f"/{name}.gz" for name in FILES] * 2


def test_a_damaged_download_is_fetched_again(requests, arrays, tmp_path):
    mnist()
    (tmp_path / "cache" / "mnist" / f"{FILES[2]}.gz").write_bytes(b"half")
    assert_holds(mnist(), arrays)
    assert requests[4:] == [f"/{FILES[2]}.gz"]


@pytest.mark.parametrize(("page", "cause"), [(b"<html>Sign in</html>", "MD5"), (None, "404")])
def test_a_failed_download_says_why_and_keeps_nothing(requests, folder, tmp_path, page, cause):
    archive = folder / f"{FILES[0]}.gz"
    archive.write_bytes(page) if page else archive.unlink()
    with pytest.raises(DatasetError, match=rf"(?s){FILES[0]}.*{cause}.*mnist\(folder\)"):
        mnist()
    assert list((tmp_path / "cache" / "mnist").iterdir()) == []


@pytest.mark.parametrize(("module", "load"), [("pooch", mnist), ("sklearn.datasets", digits)])
def test_a_missing_dependency_names_the_extra(requests, monkeypatch, module, load):
    monkeypatch.setitem(sys.modules, module, None)
    with pytest.raises(ImportError, match=r"\.\[datasets\]"):
        load()


def test_digits_are_split_without_loss_or_overlap():
    from sklearn.datasets import load_digits

    data, bundle = digits(), load_digits()
    train, test = (
        {(*(16 * image).ravel(), label) for image, label in zip(*part, strict=True)}
        for part in (data[:2], data[2:])
    )
    assert train | test == {
        (*row, label) for row, label in zip(bundle.data, bundle.target, strict=True)
    }
    assert not train & test
    assert np.bincount(data.test_labels).min() >= 34
    assert [each.dtype for each in data] == [np.float32, np.int64] * 2


@pytest.mark.data
def test_real_mnist(data_folder):
    data = mnist(data_folder / "mnist")
    assert [each.shape for each in data[::2]] == [(60000, 1, 28, 28), (10000, 1, 28, 28)]
    assert data.train_labels[:5].tolist() == [5, 0, 4, 1, 9]
    assert data.train_images.mean(dtype=np.float64) == pytest.approx(0.1307, abs=1e-4)


def test_torchvision_s_directories_are_found(folder, arrays, tmp_path):
    (tmp_path / "MNIST").mkdir()
    folder.rename(tmp_path / "MNIST" / "raw")
    for directory in (tmp_path, tmp_path / "MNIST"):
        assert_holds(mnist(directory), arrays)
    with pytest.raises(DatasetError, match="found neither"):
        datasets.fashion_mnist(tmp_path)
