"""The container: a safetensors file with a version, a JSON description, and checksums of both."""

from __future__ import annotations

import contextlib
import hashlib
import json
import os
from collections.abc import Iterator
from typing import Any

import numpy as np
from safetensors import SafetensorError, safe_open

from deeplayer.backend.arrays import Array
from deeplayer.checkpoints.atomic import PathLike, open_atomic

VERSION = 2
MAX_HEADER_BYTES = 100_000_000  # safetensors reads no more
DTYPES = {
    np.dtype(f"<{kind}{size}"): f"{kind.upper()}{8 * size}"
    for kind in "fiu"
    for size in (1, 2, 4, 8)
    if (kind, size) != ("f", 1)
} | {np.dtype(bool): "BOOL"}


class CheckpointError(ValueError):
    """A state cannot be stored, or a file is damaged or does not fit the model."""


def write(path: PathLike, contents: dict[str, Any], tensors: dict[str, Array]) -> None:
    """Write row-major, little-endian `tensors`, and `contents` beside them."""
    # safetensors' own writers either copy everything twice or choose the file themselves.
    names = sorted(tensors, key=lambda name: -tensors[name].itemsize)  # keeps each one aligned
    text = json.dumps({**contents, "checksums": {n: _compute_checksum(tensors[n]) for n in names}})
    header: dict[str, Any] = {
        "__metadata__": {
            "deeplayer": str(VERSION),
            "contents": text,
            "checksum": _digest_text(text),
        }
    }
    end = 0
    for name in names:
        tensor = tensors[name]
        start, end = end, end + tensor.nbytes
        kind = DTYPES[tensor.dtype]
        header[name] = {"dtype": kind, "shape": tensor.shape, "data_offsets": (start, end)}
    encoded = json.dumps(header, ensure_ascii=False, separators=(",", ":")).encode()
    encoded += b" " * (-len(encoded) % 8)
    if len(encoded) > MAX_HEADER_BYTES:
        raise CheckpointError(
            f"the metadata and plain values take {len(encoded):,} bytes, and a file holds "
            f"{MAX_HEADER_BYTES:,}; keep long lists of numbers in arrays"
        )
    with open_atomic(path) as file:
        file.write(len(encoded).to_bytes(8, "little") + encoded)
        for name in names:
            file.write(tensors[name].reshape(-1).data)


def read(path: PathLike) -> tuple[dict[str, Any], dict[str, Array]]:
    """The contents and the tensors, once all of them have passed their checksums."""
    with _open_file(path) as file:
        contents = _contents(file, path)
        if set(file.keys()) != set(contents["checksums"]):
            raise _make_damage_error(path, "its tensors are not those that it lists")
        tensors = {}
        for name, checksum in contents["checksums"].items():
            known = file.get_slice(name).get_dtype() in DTYPES.values()
            if known:
                tensors[name] = file.get_tensor(name)
            if not known or _compute_checksum(tensors[name]) != checksum:
                raise _make_damage_error(path, f"the tensor {name!r} fails its checksum")
        return contents, tensors


def read_contents(path: PathLike) -> dict[str, Any]:
    """The contents alone, checked."""
    with _open_file(path) as file:
        return _contents(file, path)


@contextlib.contextmanager
def malformed_as_error(path: PathLike) -> Iterator[None]:
    """Report what goes wrong while a file's contents are interpreted as a fault of that file."""
    try:
        yield
    except CheckpointError:
        raise
    except (
        SafetensorError,
        ValueError,
        LookupError,
        TypeError,
        AttributeError,
        OverflowError,
        RecursionError,
    ) as error:
        raise _make_damage_error(path, f"{type(error).__name__}: {str(error)[:200]}") from error


@contextlib.contextmanager
def _open_file(path: PathLike) -> Iterator[Any]:
    expanded = os.path.expanduser(path)
    open(expanded, "rb").close()  # Python's errors name the path and the cause.
    with malformed_as_error(path), safe_open(expanded, "numpy") as file:
        yield file


def _contents(file: Any, path: PathLike) -> dict[str, Any]:
    fields = file.metadata() or {}
    if "deeplayer" not in fields:
        raise CheckpointError(
            f"{path} is a safetensors file, but not a deeplayer checkpoint; "
            "deeplayer.interop reads PyTorch's weights"
        )
    version = int(fields["deeplayer"])
    if version > VERSION:
        raise CheckpointError(
            f"{path} has format version {version}, and this release reads up to {VERSION}: "
            "upgrade deeplayer"
        )
    if version < 1 or _digest_text(fields["contents"]) != fields["checksum"]:
        raise _make_damage_error(path, "its description fails its checksum")
    return dict(json.loads(fields["contents"]))


def _make_damage_error(path: PathLike, reason: str) -> CheckpointError:
    return CheckpointError(f"{path} is damaged, cut short, or not a checkpoint ({reason})")


def _digest_text(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()


def _compute_checksum(tensor: Array) -> str:
    digest = hashlib.sha256(f"{DTYPES[tensor.dtype]}{list(tensor.shape)}".encode())
    digest.update(tensor.reshape(-1).data)
    return digest.hexdigest()
