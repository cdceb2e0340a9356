"""Atomic file writes."""

import os
import secrets
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TypeAlias

FilePath: TypeAlias = str | os.PathLike[str]


def is_same_file(first: FilePath, second: FilePath) -> bool:
    """Paths of files that do not exist yet are compared case-insensitively."""
    if os.path.exists(first) and os.path.exists(second):
        return os.path.samefile(first, second)
    return os.path.realpath(first).casefold() == os.path.realpath(second).casefold()


def check_writable(path: FilePath) -> None:
    """Raise the errors of `write_atomically` early, before any computation."""
    target = _resolve_regular_file(path)
    if not target.parent.is_dir():
        raise FileNotFoundError(f"cannot write {os.fspath(path)}: its directory does not exist.")
    if not all(os.access(entry, os.W_OK) for entry in (target, target.parent) if entry.exists()):
        raise PermissionError(f"cannot write {os.fspath(path)}: permission denied.")


@contextmanager
def write_atomically(path: FilePath) -> Iterator[Path]:
    """Yield a temporary path that replaces `path` if the block raises no exception.

    It is in the same directory, and has the same suffix.
    """
    target = _resolve_regular_file(path)
    temporary_path = target.with_name(f".{secrets.token_hex(6)}{''.join(Path(path).suffixes[-2:])}")
    try:
        temporary_path.touch(exist_ok=False)
    except OSError as error:
        raise type(error)(f"cannot write {os.fspath(path)}: {error.strerror}.") from None
    try:
        if target.exists():
            shutil.copymode(target, temporary_path)
        yield temporary_path
        os.replace(temporary_path, target)
    finally:
        temporary_path.unlink(missing_ok=True)


def _resolve_regular_file(path: FilePath) -> Path:
    target = Path(os.path.realpath(path))
    if target.exists() and not target.is_file():
        raise OSError(f"cannot write {os.fspath(path)}: it is not a regular file.")
    return target
