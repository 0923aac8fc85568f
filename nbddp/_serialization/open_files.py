"""Files and archives that are open for reading. The receiver opens the same file, or else gets a copy of its bytes."""

from __future__ import annotations

import gzip
import io
import os
import stat
import sys
import zipfile
from typing import Any

from .._compat import stdlib_objects
from . import receivers
from .functions import CallOnLoad, Reduction

STREAMS = (io.FileIO, io.BufferedReader, io.TextIOWrapper, gzip.GzipFile)


def reduce_stream(file: Any) -> Reduction:
    for name in ("stdout", "stderr"):
        if file is getattr(sys, name):
            return getattr, (sys, name)
    start = _at_start(file)
    return _moved_to, (start, file.tell())


def reduce_zip(archive: zipfile.ZipFile) -> Reduction:
    # Without the position of its file, so that reading from it does not count as a change.
    return zipfile.ZipFile, (_source_of(archive),), {"pwd": archive.pwd}


def reduce_npz(archive: Any) -> Reduction:
    return type(archive), (_source_of(archive.zip), True, archive.allow_pickle, archive.pickle_kwargs)


def _source_of(archive: zipfile.ZipFile | None) -> CallOnLoad:
    if archive is None or archive.fp is None or archive.mode != "r":
        raise TypeError("cannot pickle an archive that is closed, or open for writing")
    return _at_start(archive.fp)


def _at_start(file: Any) -> CallOnLoad:
    """Loads as that file, newly opened."""
    kind = type(file)
    if kind is io.BytesIO:
        return CallOnLoad(_in_memory, (file.getvalue(), getattr(file, "name", None)))
    if kind not in STREAMS or file.closed or not (file.readable() and file.seekable()) or file is sys.stdin:
        raise TypeError("cannot pickle a file that is closed, open for writing, or a pipe")
    if kind is io.TextIOWrapper:
        buffer = _at_start(file.buffer)
        options = file.encoding, file.errors, stdlib_objects.newline_argument(file)
        return CallOnLoad(_text, (buffer, *options))
    if kind is io.BufferedReader:
        return CallOnLoad(kind, (_at_start(file.raw),))
    if kind is gzip.GzipFile:
        return CallOnLoad(kind, (file.name, "rb", 9, _at_start(file.fileobj)))
    if file.writable() or not stat.S_ISREG(os.fstat(file.fileno()).st_mode):
        raise TypeError("cannot pickle a file that is open for writing, or a device")
    if (path := _path_of(file)) and receivers.current().shares_file(path):
        return CallOnLoad(_on_disk, (path, file.name))
    position = file.tell()
    try:
        file.seek(0)
        return CallOnLoad(_in_memory, (file.readall(), file.name))
    finally:
        file.seek(position)


def _path_of(file: io.FileIO) -> str | None:
    """None if it was deleted. Since it was opened, it may have been renamed, or the working folder changed."""
    names = [f"/proc/self/fd/{file.fileno()}", *([] if isinstance(file.name, int) else [os.fsdecode(file.name)])]
    paths = filter(os.path.exists, map(os.path.realpath, names))
    return next((path for path in paths if os.path.samestat(os.stat(path), os.fstat(file.fileno()))), None)


def _on_disk(path: str, name: Any) -> io.FileIO:
    file = io.FileIO(path)
    file.name = name
    return file


def _in_memory(contents: bytes, name: Any) -> io.BytesIO:
    file = io.BytesIO(contents)
    vars(file).update({} if name is None else {"name": name})
    return file


def _text(buffer: Any, *options: Any) -> io.TextIOWrapper:
    file = io.TextIOWrapper(buffer, *options)
    vars(file)["mode"] = "r"  # As open() does.
    return file


def _moved_to(file: Any, position: int) -> Any:
    file.seek(position)
    return file
