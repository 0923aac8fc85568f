"""Capture a rank's output, and send it to the kernel in batches of bounded size.

Descriptors 1 and 2 point at files, which are read as they grow. Unlike a pipe, a file never blocks C code that
writes while it holds the GIL, and it still has the last output of a rank that crashed.
Nothing is opened after the start, since the user's code may have used up the descriptors.
"""

from __future__ import annotations

import codecs
import contextlib
import ctypes
import errno
import io
import os
import re
import shutil
import sys
import threading
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from .. import _log
from .._fail_soft import fail_soft
from .._process.fork_hooks import in_each_fork
from .._protocol.output_messages import Display, Output, Text
from .._protocol.process_messages import RankSpec
from .._wording import counted

# For each cell. Rank 0 has this much, and the other ranks share as much again.
HEAD_CHARACTERS = 400_000
TAIL_CHARACTERS = 100_000
MOST_DISPLAYS = 500

_STREAMS = {"stdout": 1, "stderr": 2}
_READ_BYTES, _FREE_BYTES, _MOST_BYTES = 2**22, 2**15, 2**26
# A progress bar's earlier states: from a carriage return to the next, on one line.
_OVERWRITTEN = re.compile(r"\r[^\r\n]*(?=\r[^\r\n])")
# FALLOC_FL_PUNCH_HOLE | FALLOC_FL_KEEP_SIZE
_PUNCH_HOLE = 3
_LIBC: Any = None if sys.platform == "win32" else ctypes.CDLL(None)

# Open for life: "stdout" and "stderr" for appending, "null", and "spare", which only reserves a number.
_descriptors: dict[str, int] = {}


def redirect(spec: RankSpec) -> None:
    _descriptors.update({name: os.open(os.devnull, os.O_RDWR) for name in ("null", "spare")})
    os.dup2(_descriptors["null"], 0)
    for name, descriptor in _STREAMS.items():
        with open(spec.file(name), "ab") as file:
            _descriptors[name] = os.dup(file.fileno())
        os.dup2(_descriptors[name], descriptor)


@contextlib.contextmanager
def silenced_stdout() -> Iterator[None]:
    """Drop what C code prints meanwhile. Some builds of gloo announce every connection."""
    os.dup2(1, _descriptors["spare"], inheritable=False)
    try:
        os.dup2(_descriptors["null"], 1)
        yield
    finally:
        os.dup2(_descriptors["spare"], 1)
        # If descriptor 1 is a pipe of the user's, a copy of it would keep its reader waiting.
        os.dup2(_descriptors["null"], _descriptors["spare"], inheritable=False)


class Budget:
    """Lets the head of a stream through, then keeps only its tail."""

    def __init__(self, head: int, tail: int) -> None:
        self._room, self._tail_size = head, tail
        self._tail = ""
        self._cut = 0

    def admit(self, text: str) -> str:
        """The part of `text` to show now."""
        if "\r" in text:
            text = _OVERWRITTEN.sub("", text)
        if self._room < 0:
            self._keep(text)
            return ""
        # A bar that redraws its line takes no more room on the screen.
        cost = 0 if text.startswith("\r") and "\n" not in text and len(text) < 1000 else len(text)
        if cost <= self._room:
            self._room -= cost
            return text
        end = text.rfind("\n", 0, self._room) + 1 or self._room
        self._room = -1
        self._keep(text[end:])
        return f"{text[:end]}\n[nbddp: too much output; its end will follow when the cell is over]\n"

    def finish(self) -> str:
        """What is left to show at the end."""
        if not self._cut:
            return self._tail
        start = self._tail.find("\n", 0, -1) + 1
        return f"[nbddp: {counted(self._cut + start, 'character')} cut here]\n{self._tail[start:]}"

    def _keep(self, text: str) -> None:
        kept = self._tail + text
        self._tail = kept[-self._tail_size :]
        self._cut += len(kept) - len(self._tail)


class _Writer(io.FileIO):
    """The raw stream under `sys.stdout` or `sys.stderr`. What the file has no room for waits in `overflow`.

    It takes no lock and sends nothing, since a finalizer or a signal's handler can print in the middle of any code.
    """

    def __init__(self, descriptor: int) -> None:
        super().__init__(descriptor, "w", closefd=False)
        self.overflow = bytearray()
        self._pid = os.getpid()
        in_each_fork(self.overflow.clear)

    def write(self, data: Any) -> int:
        size, written = memoryview(data).nbytes, 0
        try:
            # New output must not get ahead of what waits.
            written = 0 if self.overflow else super().write(data) or 0
        except OSError as error:
            if error.errno not in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG, errno.EBADF):
                raise
        if written < size and len(self.overflow) < _MOST_BYTES and os.getpid() == self._pid:
            self.overflow += bytes(data)[written:]
        return size

    def close(self) -> None:
        """Later cells need the stream."""


class _Reader:
    """Reads one of the files, and gives the space of what it has read back to the system."""

    def __init__(self, path: Path, overflow: bytearray) -> None:
        self._file = open(path, "r+b", buffering=0)  # noqa: SIM115 (open for life)
        self._overflow = overflow
        self._decode = codecs.getincrementaldecoder("utf-8")("replace").decode
        self.position = self._freed = 0

    @property
    def has_grown(self) -> bool:
        return bool(self._overflow) or self._size() != self.position

    def read(self) -> Iterator[str]:
        # `echo > /dev/stdout` empties the file. To notice that, its first byte is zeroed once it has been read.
        if self.position and self._bytes_at(0, 1) != b"\0":
            self.position = self._freed = 0
        # Measured first, so that a writer that is faster than we are cannot keep us here.
        waiting, end = len(self._overflow), self._size()
        while self.position < end and (data := self._bytes_at(self.position, min(end - self.position, _READ_BYTES))):
            if not self.position:
                self._file.seek(0)
                self._file.write(b"\0")
            self.position += len(data)
            yield self._decode(data)
        if waiting:
            text = self._decode(self._overflow[:waiting])
            del self._overflow[:waiting]
            yield text

    def free(self, is_urgent: bool) -> None:
        if self.position - self._freed < _FREE_BYTES:
            return
        # A hole leaves all offsets as they are, so other writers lose nothing. Only Linux has the call.
        punch = getattr(_LIBC, "fallocate", None)
        if punch and punch(self._file.fileno(), _PUNCH_HOLE, ctypes.c_int64(0), ctypes.c_int64(self.position)) == 0:
            self._freed = self.position
        # Truncating loses what is written just after the size was read, so it is the last resort.
        elif (is_urgent or self.position > _MOST_BYTES) and self._size() == self.position:
            self.position = self._freed = self._file.truncate(0)

    def _bytes_at(self, start: int, count: int) -> bytes:
        self._file.seek(start)
        return self._file.read(count)

    def _size(self) -> int:
        return os.fstat(self._file.fileno()).st_size


class Capture:
    """Takes over `sys.stdout` and `sys.stderr`, and sends text and rich output in the order in which they were made."""

    def __init__(self, spec: RankSpec, send: Callable[[Output], None], clean: Callable[[str], str]) -> None:
        self._send, self._clean, self._folder = send, clean, spec.folders.disk
        self._readers: dict[str, _Reader] = {}
        for name, descriptor in _STREAMS.items():
            raw = _Writer(descriptor)
            stream = io.TextIOWrapper(raw, "utf-8", "backslashreplace", newline="\n", write_through=True)
            vars(sys).update({name: stream, f"__{name}__": stream})
            self._readers[name] = _Reader(spec.file(name), raw.overflow)
        self._sent_file = open(spec.file("sent"), "wb", buffering=0)  # noqa: SIM115 (open for life)
        self._note_sent()  # Now, so that it needs no more space later.
        self._share = 1 if spec.rank == 0 else int(os.environ["WORLD_SIZE"]) - 1
        self._lock = threading.RLock()
        self._pid = os.getpid()
        self._reset_limits()

    def drain(self, *, thoroughly: bool = True) -> None:
        """Unless `thoroughly`, it makes few system calls. After each, it takes the GIL from the user's loop again."""
        with self._lock, fail_soft("pass on a rank's output"):
            if not (thoroughly or any(reader.has_grown for reader in self._readers.values())):
                return
            is_full = self._warn_if_full()
            for name, reader in self._readers.items():
                for text in reader.read():
                    if admitted := self._budgets[name].admit(self._clean(text)):
                        self._send(Text(name, admitted))
                    self._note_sent()
                    reader.free(is_full)

    def publish(self, output: Output) -> None:
        if os.getpid() != self._pid:
            # A forked worker has the files but not the channel.
            if isinstance(output, Display):
                print(output.data.get("text/plain", ""))
            return
        with self._lock:
            self.drain()
            if not isinstance(output, Display):
                self._reset_limits()
            elif not output.update:
                self._displays_left -= 1
                if self._displays_left < 0:
                    return
            self._send(output)

    def finish(self) -> None:
        """Send all that is left of this request's output."""
        for name, descriptor in _STREAMS.items():
            with contextlib.suppress(Exception):  # The user may have put anything there, or deleted it.
                vars(sys).setdefault(name, getattr(sys, f"__{name}__")).flush()
            try:
                os.fstat(descriptor)
            except OSError:
                # The user has closed it. The next file or socket would get its number, and all output with it.
                os.dup2(_descriptors[name], descriptor)
        if _LIBC:
            _LIBC.fflush(None)
        with self._lock:
            self.drain()
            for name, budget in self._budgets.items():
                if rest := budget.finish():
                    self._send(Text(name, rest))
            if self._displays_left < 0:
                self._send(Text("stderr", f"[nbddp: {counted(-self._displays_left, 'more rich output')} cut]\n"))
            self._reset_limits()

    def _warn_if_full(self) -> bool:
        with contextlib.suppress(OSError):  # The folder has been removed.
            if not shutil.disk_usage(self._folder).free:
                _log.warn_once(
                    "The temp folder is full, so output may be missing, above all that of C code and child processes. "
                    "Free some space, or set TMPDIR before the kernel starts."
                )
                return True
        return False

    def _note_sent(self) -> None:
        with contextlib.suppress(OSError):  # The folder is full.
            self._sent_file.seek(0)
            self._sent_file.write(b"".join(b"%20d" % reader.position for reader in self._readers.values()))

    def _reset_limits(self) -> None:
        head, tail = HEAD_CHARACTERS // self._share, TAIL_CHARACTERS // self._share
        self._budgets = {name: Budget(head, tail) for name in _STREAMS}
        self._displays_left = max(10, MOST_DISPLAYS // self._share)
