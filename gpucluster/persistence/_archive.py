"""The container: an uncompressed zip of one JSON document and `.npy` arrays, each with its CRC."""

import json
import math
import os
import zipfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import IO, Any

import numpy as np
from numpy.lib import format as npy

from .. import __version__
from ..backend import get_backend
from ..files import FilePath, write_atomically
from ._fields import check_format, is_portable

FORMAT = "gpucluster-model"
VERSION = 1
_DOCUMENT_NAME = "model.json"
_FIRST_NAME_OFFSET = 30  # the size of a zip local file header
_PICKLE_MAGIC = b"\x80"


class UnknownNameError(ValueError):
    """A valid file contains a name or a version that this release does not support."""


def write_archive(path: FilePath, document: dict[str, Any], arrays: dict[str, np.ndarray]) -> None:
    header = {"format": FORMAT, "version": VERSION, "written_by": __version__}
    text = json.dumps(header | document, indent=1, allow_nan=False)
    with write_atomically(path) as temporary_path, zipfile.ZipFile(temporary_path, "w") as archive:
        archive.writestr(_make_reproducible_info(_DOCUMENT_NAME), text)
        for name, array in arrays.items():
            with archive.open(_make_reproducible_info(name), "w", force_zip64=True) as member:
                npy.write_array(member, array, (1, 0), allow_pickle=False)


def _make_reproducible_info(name: str) -> zipfile.ZipInfo:
    """Fix the platform-dependent metadata, so that equal models produce identical files."""
    info = zipfile.ZipInfo(name)
    info.create_system = 3
    info.external_attr = 0o644 << 16
    return info


@contextmanager
def read_archive(path: FilePath) -> Iterator[tuple[dict[str, Any], Callable[[str], np.ndarray]]]:
    """Yield the document and an array reader. Errors in the block are reported as file damage."""
    name = os.fspath(path)
    with open(path, "rb") as file:
        header = file.read(_FIRST_NAME_OFFSET + len(_DOCUMENT_NAME))
        with _translate_read_errors(name):
            starts_with_document = header[_FIRST_NAME_OFFSET:] == _DOCUMENT_NAME.encode()
            archive = zipfile.ZipFile(file) if starts_with_document or _has_document(file) else None
            document = archive and _read_document(archive, os.fstat(file.fileno()).st_size)
        if not archive or not isinstance(document, dict) or document.get("format") != FORMAT:
            hint = " It looks like a pickle." if header.startswith(_PICKLE_MAGIC) else ""
            raise ValueError(f"{name} is not a model that gpucluster.save wrote.{hint}")
        version = document.get("version")
        unread = set(archive.namelist())

        def read_array(member: str) -> np.ndarray:
            check_format(member in unread, f"the array {member!r} is missing")
            unread.remove(member)  # read once, so that the file size bounds the memory use
            return _read_array(archive, member)

        with _translate_read_errors(name):
            check_format(type(version) is int and version > 0, "it has no format version")
            if document["version"] > VERSION:
                raise UnknownNameError(f"format version {version}")
            yield document, read_array


@contextmanager
def _translate_read_errors(name: str) -> Iterator[None]:
    try:
        yield
    except MemoryError:
        raise
    except UnknownNameError as error:
        raise ValueError(
            f"{name} comes from a newer gpucluster: release {__version__} does not know the "
            f"{error}. Upgrade to open it."
        ) from None
    except Exception as error:  # zipfile, json and NumPy raise unrelated types for corrupt data
        reason = f"{error} is missing" if isinstance(error, KeyError) else str(error)
        if not reason or "not a zip file" in reason:
            reason = "its end is missing or unreadable"
        raise ValueError(f"{name} is damaged: {reason.rstrip('.')}.") from error


def _has_document(file: IO[bytes]) -> bool:
    try:
        return _DOCUMENT_NAME in zipfile.ZipFile(file).namelist()
    except zipfile.BadZipFile:
        return False


def _read_document(archive: zipfile.ZipFile, size: int) -> Any:
    members = archive.infolist()
    is_uncompressed = all(member.compress_type == zipfile.ZIP_STORED for member in members)
    check_format(is_uncompressed, "a member is compressed")
    declared_bytes = sum(max(member.file_size, member.compress_size) for member in members)
    check_format(declared_bytes <= size, f"it declares {declared_bytes:,} bytes and has {size:,}")
    check_format(_DOCUMENT_NAME in archive.namelist(), f"{_DOCUMENT_NAME} is missing")
    return json.loads(archive.read(_DOCUMENT_NAME))


def _read_array(archive: zipfile.ZipFile, name: str) -> np.ndarray:
    with archive.open(name) as member:
        check_format(npy.read_magic(member) == (1, 0), f"{name} is not in version 1.0 of .npy")
        shape, _, dtype = npy.read_array_header_1_0(member)
        check_format(is_portable(dtype), f"{name} holds {dtype}, not numbers")
        size = math.prod(shape) * dtype.itemsize
        size_matches = size == archive.getinfo(name).file_size - member.tell()
        check_format(size_matches, f"the size of {name} does not match its shape {shape}")
    get_backend("cpu").check_available_memory(size, f"The array {name}")
    with archive.open(name) as member:  # reading the last byte checks the CRC
        array = npy.read_array(member, allow_pickle=False)
    return np.asarray(array, dtype.newbyteorder("="), order="C")
