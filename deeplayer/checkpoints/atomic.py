"""Writing a file so that its path holds the whole old contents or the whole new ones."""

from __future__ import annotations

import contextlib
import errno
import glob
import os
import secrets
import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

from deeplayer.backend.system import remove_if_abandoned, replace_file, sync_directory, sync_file

type PathLike = str | os.PathLike[str]


def resolve_path(path: PathLike) -> Path:
    """The absolute path, with `~` expanded and symbolic links followed."""
    return Path(os.path.realpath(os.path.expanduser(path)))


@contextlib.contextmanager
def open_atomic(path: PathLike) -> Iterator[BinaryIO]:
    """A new file, which replaces `path` once the block has ended and it is on disk."""
    target = resolve_path(path)
    stem = f".{target.name[:48]}."
    partial = target.with_name(f"{stem}{os.getpid()}.{secrets.token_hex(4)}.partial")
    try:
        if target.exists() and not target.is_file():
            raise FileExistsError(errno.EEXIST, "it is not a regular file")
        for other in target.parent.glob(f"{glob.escape(stem)}*.{'[0-9a-f]' * 8}.partial"):
            if (writer_pid := other.name.split(".")[-3]).isdecimal():
                remove_if_abandoned(other, int(writer_pid))
        with open(partial, "xb") as file:
            with contextlib.suppress(OSError):  # No old file, or a mount with fixed permissions.
                shutil.copymode(target, partial)
            yield file
            sync_file(file)
        replace_file(partial, target)
    except BaseException as error:
        with contextlib.suppress(OSError):
            partial.unlink()
        if isinstance(error, OSError):
            reason = f"cannot write {path}, which is left as it was: {error.strerror or error}"
            raise type(error)(error.errno, reason) from error
        raise
    sync_directory(target.parent)


def require_writable(path: PathLike) -> None:
    """Raise the error that a later write to `path` would raise."""
    directory = resolve_path(path).parent
    if not directory.is_dir():
        raise FileNotFoundError(
            errno.ENOENT, f"cannot write {path}: there is no directory {directory}"
        )
    if not os.access(directory, os.W_OK):
        raise PermissionError(errno.EACCES, f"cannot write {path}: {directory} is read-only")
