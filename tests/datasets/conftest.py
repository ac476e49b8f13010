import struct

import numpy as np
import pytest


@pytest.fixture(scope="session")
def idx_bytes():
    """Writes an array in the IDX format, independently of the reader."""
    codes = {"uint8": 8, "int8": 9, "int16": 11, "int32": 12, "float32": 13, "float64": 14}

    def encode(array):
        header = struct.pack(
            f">HBB{array.ndim}I", 0, codes[array.dtype.name], array.ndim, *array.shape
        )
        return header + np.asarray(array, array.dtype.newbyteorder(">")).tobytes()

    return encode
