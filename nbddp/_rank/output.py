"""Capture a rank's output, and pass it on in batches of bounded size.

Descriptors 1 and 2 point at files, which are read from behind. Unlike a pipe, a file never blocks C
code that writes while it holds the GIL, and it still has the last words of a rank that crashed.
"""

from __future__ import annotations

import codecs
import contextlib
import ctypes
import io
import os
import re
import sys
import threading
from collections.abc import Callable, Iterator
from pathlib import Path

from .._protocol.messages import Display, Output, RankSpec, Text
from .._wording import counted

# For each cell. Rank 0 has this much, and the other ranks share as much again.
HEAD_CHARACTERS = 400_000
TAIL_CHARACTERS = 100_000
MOST_DISPLAYS = 500

_STREAMS = {"stdout": 1, "stderr": 2}
_READ_SIZE = 2**22
_TRUNCATE_AT = 2**26
# A progress bar's earlier states: from a carriage return to the next, on one line.
_OVERWRITTEN = re.compile(r"\r[^\r\n]*(?=\r[^\r\n])")


def redirect(spec: RankSpec) -> None:
    with open(os.devnull, "rb") as nothing:
        os.dup2(nothing.fileno(), 0)
    for name, descriptor in _STREAMS.items():
        with open(spec.file(name), "ab") as file:
            os.dup2(file.fileno(), descriptor)
        raw = io.FileIO(descriptor, "w", closefd=False)
        stream = io.TextIOWrapper(raw, "utf-8", "backslashreplace", newline="\n", write_through=True)
        setattr(sys, name, stream)


@contextlib.contextmanager
def hushed() -> Iterator[None]:
    """Drop what C code prints meanwhile. Some builds of gloo announce every connection."""
    kept = os.dup(1)
    try:
        with open(os.devnull, "wb") as nothing:
            os.dup2(nothing.fileno(), 1)
        yield
    finally:
        os.dup2(kept, 1)
        os.close(kept)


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


class _Reader:
    def __init__(self, path: Path) -> None:
        self._file = open(path, "r+b", buffering=0)  # noqa: SIM115 (open for life)
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")

    def position(self) -> int:
        return self._file.tell()

    def waiting(self) -> int:
        return os.fstat(self._file.fileno()).st_size - self._file.tell()

    def read(self) -> str:
        data = self._file.read(_READ_SIZE)
        if self._file.tell() > _TRUNCATE_AT and not self.waiting():
            self._file.truncate(0)
            self._file.seek(0)
        return self._decoder.decode(data)


class Capture:
    """Sends a rank's text and rich output in the order in which they were made."""

    def __init__(self, spec: RankSpec, send: Callable[[Output], None]) -> None:
        self._send = send
        self._readers = {name: _Reader(spec.file(name)) for name in _STREAMS}
        self._sent = spec.file("sent")
        self._share = 1 if spec.rank == 0 else int(os.environ["WORLD_SIZE"]) - 1
        self._lock = threading.RLock()
        self._owner = os.getpid()
        self._libc = None if sys.platform == "win32" else ctypes.CDLL(None)
        self._renew()

    def drain(self) -> None:
        with self._lock:
            if not any(reader.waiting() for reader in self._readers.values()):
                return
            for name, reader in self._readers.items():
                # Counted first, so that a writer that is faster than we are cannot keep us here.
                for _ in range(-(-reader.waiting() // _READ_SIZE)):
                    if text := self._budgets[name].admit(reader.read()):
                        self._send(Text(name, text))
            with contextlib.suppress(OSError), open(self._sent, "r+" if self._sent.exists() else "w") as file:
                file.write("".join(f"{reader.position():20}" for reader in self._readers.values()))

    def publish(self, output: Output) -> None:
        if os.getpid() != self._owner:
            # A forked worker has the files but not the channel.
            if isinstance(output, Display):
                print(output.data.get("text/plain", ""))
            return
        with self._lock:
            self.drain()
            if not isinstance(output, Display):
                self._renew()
            elif not output.update:
                self._displays += 1
                if self._displays > self._most_displays:
                    return
            self._send(output)

    def finish(self) -> None:
        """Send all that is left of this request's output."""
        for stream in (sys.stdout, sys.stderr):
            with contextlib.suppress(Exception):
                stream.flush()
        if self._libc:
            self._libc.fflush(None)
        with self._lock:
            self.drain()
            for name, budget in self._budgets.items():
                if rest := budget.finish():
                    self._send(Text(name, rest))
            if (cut := self._displays - self._most_displays) > 0:
                self._send(Text("stderr", f"[nbddp: {counted(cut, 'more rich output')} cut]\n"))
            self._renew()

    def _renew(self) -> None:
        head, tail = HEAD_CHARACTERS // self._share, TAIL_CHARACTERS // self._share
        self._budgets = {name: Budget(head, tail) for name in _STREAMS}
        self._displays = 0
        self._most_displays = max(10, MOST_DISPLAYS // self._share)
