import gzip
import struct
import tracemalloc

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as hnp

from deeplayer.datasets import DatasetError, read_idx

SEVEN_THREE = bytes.fromhex("00000801 00000002 0703")
packings = pytest.mark.parametrize("pack", [bytes, gzip.compress])
arrays = hnp.arrays(
    st.sampled_from(["u1", "i1", "i2", "i4", "f4", "f8"]),
    hnp.array_shapes(min_dims=0, max_dims=4, min_side=0, max_side=5),
)


def read(folder, content, **options):
    path = folder / "sample.idx"
    path.write_bytes(content)
    return read_idx(path, **options)


@packings
@pytest.mark.parametrize("name", ["labels", "labels.gz", "train-images.idx3-ubyte"])
def test_the_content_decides_whatever_the_name(tmp_path, pack, name):
    (tmp_path / name).write_bytes(pack(SEVEN_THREE))
    assert read_idx(str(tmp_path / name)).tolist() == [7, 3]


@packings
@given(array=arrays)
def test_round_trip(tmp_path, idx_bytes, pack, array):
    result = read(tmp_path, pack(idx_bytes(array)))
    np.testing.assert_array_equal(result, array, strict=True)
    assert result.flags.writeable


@packings
@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"<!DOCTYPE html><html>404</html>", "not an IDX file.*DOCTYPE"),
        (b"", "not an IDX file"),
        (bytes.fromhex("00000701 00000000"), "not an IDX file"),
        (SEVEN_THREE[:6], "cut short"),
        (SEVEN_THREE[:-1], "need 2 bytes, found 1"),
        (SEVEN_THREE + b"\0", "more data"),
        (bytes.fromhex("00000803 00100000 00100000 00000004"), "4,398,046,511,104 bytes"),
        (bytes.fromhex("00000804 00000000" + "ffffffff" * 3), ""),
        (bytes.fromhex("000008ff" + "00000001" * 255 + "07"), "dimension"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_file_is_named_with_the_cause(tmp_path, pack, content, cause):
    with pytest.raises(DatasetError, match=rf"sample\.idx.*{cause}"):
        read(tmp_path, pack(content))


def test_a_wrong_gzip_checksum_is_noticed(tmp_path):
    packed = bytearray(gzip.compress(SEVEN_THREE))
    packed[-8] ^= 1
    with pytest.raises(DatasetError, match="damaged"):
        read(tmp_path, packed)


def test_the_limit_can_be_moved(tmp_path):
    assert read(tmp_path, SEVEN_THREE, max_bytes=2).tolist() == [7, 3]
    with pytest.raises(DatasetError, match="max_bytes"):
        read(tmp_path, SEVEN_THREE, max_bytes=1)


@pytest.mark.parametrize(
    ("promised", "megabytes"), [(10**9, 0), (2, 2000), (2**31, 2000)], ids=["lie", "tail", "bomb"]
)
def test_a_hostile_file_allocates_little(tmp_path, promised, megabytes):
    header = gzip.compress(struct.pack(">HBBI", 0, 8, 1, promised))
    (tmp_path / "bomb").write_bytes(header + gzip.compress(bytes(10**6)) * megabytes)
    tracemalloc.start()
    try:
        with pytest.raises(DatasetError, match="bomb"):
            read_idx(tmp_path / "bomb")
        assert tracemalloc.get_traced_memory()[1] < 5e6
    finally:
        tracemalloc.stop()


@packings
@settings(max_examples=200)
@given(array=arrays, start=st.integers(0, 60), cut=st.integers(0, 60), new=st.binary(max_size=6))
def test_a_damaged_file_is_refused_or_read_for_what_it_says(
    tmp_path, idx_bytes, pack, array, start, cut, new
):
    content = pack(idx_bytes(array))
    content = content[:start] + new + content[start + cut :]
    try:
        result = read(tmp_path, content)
    except DatasetError:
        return
    assert idx_bytes(result) == (gzip.decompress(content) if content[0] else content)
