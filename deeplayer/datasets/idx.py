"""The IDX format: two zero bytes, a type code, a rank, the sizes, then big-endian values."""

import gzip
import io
import math
import os
import struct
import zlib
from typing import Any

import numpy as np
from numpy.typing import NDArray

from deeplayer.datasets.errors import DatasetError

_TYPES = {0x08: "u1", 0x09: "i1", 0x0B: ">i2", 0x0C: ">i4", 0x0D: ">f4", 0x0E: ">f8"}
GZIP_MAGIC = b"\x1f\x8b"
_CHUNK_BYTES = 1 << 20


def read_idx(path: str | os.PathLike[str], *, max_bytes: int = 1 << 30) -> NDArray[Any]:
    """Read an IDX file, gzipped or not, into a writable array in the machine's byte order.

    A header that promises more than `max_bytes` of values is refused before any is read. Below
    that, memory grows with the values that arrive, so a header alone allocates nothing.

    >>> import pathlib, tempfile
    >>> from deeplayer.datasets import read_idx
    >>> with tempfile.TemporaryDirectory() as folder:
    ...     path = pathlib.Path(folder, "labels")
    ...     _ = path.write_bytes(bytes.fromhex("00000801 00000002 0703"))
    ...     read_idx(path)
    array([7, 3], dtype=uint8)
    """
    with open(os.path.expanduser(path), "rb") as file:
        try:
            if file.peek(2).startswith(GZIP_MAGIC):
                with gzip.GzipFile(fileobj=file) as unpacked:
                    return _parse(unpacked, max_bytes)
            return _parse(file, max_bytes)
        except (EOFError, zlib.error, gzip.BadGzipFile) as error:
            raise DatasetError(f"{path}: the gzip data is damaged or cut short: {error}") from None
        except ValueError as error:  # ours, or NumPy's for a shape that no array can have
            raise DatasetError(f"{path}: {error}") from None


def _parse(stream: io.BufferedIOBase, max_bytes: int) -> NDArray[Any]:
    magic = stream.read(4)
    if len(magic) < 4 or magic[:2] != b"\0\0" or magic[2] not in _TYPES:
        raise ValueError(f"not an IDX file: it starts with {magic + stream.read(12)!r}")
    dtype, rank = np.dtype(_TYPES[magic[2]]), magic[3]
    shape = struct.unpack(f">{rank}I", _read_exactly(stream, 4 * rank, "sizes"))
    size = math.prod(shape) * dtype.itemsize
    if size > max_bytes:
        raise ValueError(
            f"the header promises shape {shape}, which is {size:,} bytes, over the limit of "
            f"{max_bytes:,}; if that is right, give read_idx a larger max_bytes"
        )
    values = np.frombuffer(_read_exactly(stream, size, f"values of shape {shape}"), dtype)
    # Reading to the end is also what makes gzip verify its checksum.
    if stream.read(1):
        raise ValueError(f"there is more data than the header's shape {shape} accounts for")
    if not dtype.isnative:
        values = values.byteswap(inplace=True).view(dtype.newbyteorder("="))
    return values.reshape(shape)


def _read_exactly(stream: io.BufferedIOBase, size: int, what: str) -> bytearray:
    data = bytearray()
    while len(data) < size:
        chunk = stream.read(min(_CHUNK_BYTES, size - len(data)))
        if not chunk:
            raise ValueError(f"cut short: the {what} need {size:,} bytes, found {len(data):,}")
        data += chunk
    return data
