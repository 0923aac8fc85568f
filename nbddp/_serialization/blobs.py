"""Large buffers as files, which every process on the machine maps copy-on-write."""

from __future__ import annotations

import contextlib
import ctypes
import functools
import mmap
import os
import pickle
import shutil
import sys
import uuid
import weakref
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import xxhash

from .._process import temp_folders
from .._wording import size as size_in_words
from ..errors import SendError

# From this size on, a buffer has a file of its own.
LARGE = 2**20
_ALIGNMENT = 64
_CHUNK = 2**26
# The same on Linux and macOS. Python's mmap module lacks it.
_MAP_FIXED = 0x10

# Called now and then with the number of bytes handled since the last call.
Progress = Callable[[int], None]


def no_progress(nbytes: int) -> None:
    """For a send that nobody watches."""


@dataclass(frozen=True)
class File:
    """What a receiver needs in order to map a blob."""

    path: str
    size: int
    digest: str


class Blob:
    """Keeps a file in existence."""

    def __init__(self, file: File) -> None:
        self.file = file
        weakref.finalize(self, _unlink, file.path, os.getpid())


_blobs: weakref.WeakValueDictionary[str, Blob] = weakref.WeakValueDictionary()
_mappings: dict[int, File] = {}


def set_aside(large: list[memoryview], least: int) -> Callable[[pickle.PickleBuffer], bool]:
    """A pickler's `buffer_callback`, by which buffers of `least` bytes or more go in `large` and not in the pickle."""

    def stays_inside(buffer: pickle.PickleBuffer) -> bool:
        raw = buffer.raw()
        if raw.nbytes >= least:
            large.append(raw)
        return raw.nbytes < least

    return stays_inside


def spans(parts: Sequence[memoryview]) -> list[tuple[int, int]]:
    """The start and size of each part in a file that holds them all."""
    found, end = [], 0
    for part in parts:
        found.append((end + -end % _ALIGNMENT, part.nbytes))
        end = sum(found[-1])
    return found


def digest_of(parts: Sequence[memoryview], progress: Progress = no_progress) -> str:
    """The hash of the file that these parts would make."""
    hasher = xxhash.xxh3_128()
    for chunk in _chunks(parts):
        hasher.update(chunk)
        progress(len(chunk))
    return hasher.hexdigest()


def store(parts: Sequence[memoryview], digest: str, progress: Progress = no_progress) -> Blob:
    """The blob with this content, written only if the machine does not have it yet."""
    blob = _blobs.get(digest)
    if blob is None or not os.path.exists(blob.file.path):
        size = sum(spans(parts)[-1])
        try:
            path = _link(digest) or write(parts, places_for(size), progress)
        except OSError as error:
            raise SendError(
                f"{no_room(size, error.strerror)}.\n"
                "Free some space, set TMPDIR to a larger disk before the kernel starts, or load the data in the ranks."
            ) from None
        blob = _blobs[digest] = Blob(File(str(path), size, digest))
    return blob


def write(parts: Sequence[memoryview], paths: Iterable[Path], progress: Progress = no_progress) -> Path:
    """Write one file, at the first of `paths` where that works. Raises OSError if there is none."""
    reason: tuple[object, ...] = ()
    for path in paths:
        try:
            with open(path, "xb") as stream:
                for chunk in _chunks(parts):
                    progress(stream.write(chunk))
            return path
        except BaseException as error:
            path.unlink(missing_ok=True)
            if not isinstance(error, OSError):
                raise
            reason = error.args
    raise OSError(*reason)


def holding(file: File) -> Blob:
    """The blob of a file that `store` made, and that something still holds."""
    return _blobs[file.digest]


def places_for(size: int) -> Iterator[Path]:
    """New paths at which there is room for a file of this size, the best first."""
    place = temp_folders.current()
    for folder in place.folders:
        # Half of shared memory is left for loaders, whose workers die without it.
        if size <= shutil.disk_usage(folder).free // (2 if folder == place.memory else 1):
            yield folder / uuid.uuid4().hex


def no_room(size: int, reason: str | None = None) -> str:
    where = " or ".join(str(folder.parent) for folder in temp_folders.current().folders)
    return f"There is no room for {size_in_words(size)} of data in {where} ({reason or 'not enough free space'})"


def load(file: File) -> memoryview:
    """Map a file. Each call gives a private copy, whose pages are shared until they are written."""
    with open(file.path, "rb") as stream:
        if sys.platform == "win32":
            return memoryview(mmap.mmap(stream.fileno(), file.size, access=mmap.ACCESS_COPY))
        # Python's own mmap keeps a descriptor open, and a dataset may have thousands of large arrays.
        protection = mmap.PROT_READ | mmap.PROT_WRITE
        start = _libc().mmap(None, file.size, protection, mmap.MAP_PRIVATE, stream.fileno(), 0)
    if start == ctypes.c_void_p(-1).value:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()), file.path)
    memory = (ctypes.c_ubyte * file.size).from_address(start)
    if file.digest:
        _mappings[start] = file
    weakref.finalize(memory, _unmap, start, file.size).atexit = False
    return memoryview(memory).cast("B")


def remap(target: int, source: int, size: int) -> bool:
    """If both addresses are whole mappings of that size, map the source's file at the target too.

    All views of the target then have the new data, and its pages are still shared with other processes.
    """
    if any(address not in _mappings or _mappings[address].size != size for address in (target, source)):
        return False
    try:
        with open(_mappings[source].path, "rb") as stream:
            protection, flags = mmap.PROT_READ | mmap.PROT_WRITE, mmap.MAP_PRIVATE | _MAP_FIXED
            if _libc().mmap(target, size, protection, flags, stream.fileno(), 0) != target:
                return False
    except OSError:  # The sender has deleted it.
        return False
    _mappings[target] = _mappings[source]
    return True


def mappings() -> dict[int, File]:
    """The files with a digest that this process has mapped, and can pass on to others, by address."""
    return dict(_mappings)


def buffer_at(start: int, size: int, owner: object = None) -> pickle.PickleBuffer:
    """The bytes at an address. The buffer keeps `owner` alive."""
    memory: Any = (ctypes.c_ubyte * size).from_address(start)
    memory.owner = owner
    # Never a PickleBuffer of a memoryview: CPython crashes if it collects the two in one cycle.
    return pickle.PickleBuffer(memory)


def view_at(start: int, size: int) -> memoryview:
    return buffer_at(start, size).raw()


def _chunks(parts: Sequence[memoryview]) -> Iterator[bytes | memoryview]:
    end = 0
    for (start, size), part in zip(spans(parts), parts, strict=True):
        if start > end:
            yield bytes(start - end)
        for at in range(0, size, _CHUNK):
            yield part[at : at + _CHUNK]
        end = start + size


def _link(digest: str) -> Path | None:
    """A name of our own for a file that another process sent, and may delete at any time."""
    for file in mappings().values():
        if file.digest == digest:
            for folder in temp_folders.current().folders:
                with contextlib.suppress(OSError):
                    os.link(file.path, path := folder / uuid.uuid4().hex)
                    return path
    return None


def _unlink(path: str, owner: int) -> None:
    if os.getpid() == owner:
        with contextlib.suppress(OSError):
            os.unlink(path)


def _unmap(start: int, size: int) -> None:
    _mappings.pop(start, None)
    _libc().munmap(start, size)


@functools.cache
def _libc() -> ctypes.CDLL:
    libc = ctypes.CDLL(None, use_errno=True)
    libc.mmap.restype = ctypes.c_void_p
    libc.mmap.argtypes = [ctypes.c_void_p, ctypes.c_size_t, *[ctypes.c_int] * 3, ctypes.c_int64]
    libc.munmap.argtypes = [ctypes.c_void_p, ctypes.c_size_t]
    return libc
