"""Channels as the kernel uses them: neither sending nor receiving ever blocks the cell's thread.

One thread serves them all. With threads for each, a few hundred ranks spend the kernel's time on passing the GIL.
"""

from __future__ import annotations

import collections
import contextlib
import queue
import selectors
import socket
import threading
import time
import traceback
from collections.abc import Callable

from .._process.fork_hooks import in_each_fork
from .._protocol.channel import Channel, decoder, encode

_READ_SIZE = 2**16
# In case an interrupt falls between a post and the call that wakes the thread.
_LONGEST_SLEEP = 1.0


class Link:
    """Calls `on_message` for each message, and with None when the channel ends. It must not wait for another.

    Messages are sent from that thread too, so that an interrupt cannot cut one in half.
    """

    def __init__(self, channel: Channel, on_message: Callable[[Link, object], None]) -> None:
        self.socket = channel.socket
        self.socket.setblocking(False)
        self.on_message = on_message
        self.unsent: collections.deque[memoryview] = collections.deque()
        self._decoder = decoder()
        self._unfilled = next(self._decoder)
        with _Switchboard.lock:
            self._switchboard = _Switchboard.current or _Switchboard()
            self._switchboard.connect(self)

    @property
    def is_heard(self) -> bool:
        """Whether a message would be noticed now. It is no fault of the peer's if the kernel is behind."""
        return self._switchboard.is_asleep or time.monotonic() - self._switchboard.woke_at < _LONGEST_SLEEP

    def post(self, message: object) -> None:
        self._switchboard.post(self, message)

    def close(self) -> None:
        # The switchboard then sees the end, and closes the socket once it no longer watches it.
        with contextlib.suppress(OSError):
            self.socket.shutdown(socket.SHUT_RDWR)

    def write(self) -> None:
        """As much as the socket takes."""
        try:
            while self.unsent:
                sent = self.socket.send(self.unsent[0])
                if rest := self.unsent.popleft()[sent:]:
                    self.unsent.appendleft(rest)
                    return
        except BlockingIOError:
            pass
        except OSError:
            self.unsent.clear()  # Reading finds the end, after the peer's last messages.

    def read(self) -> None:
        """Some of what has come. Raises EOFError at the end."""
        is_large = len(self._unfilled) >= _READ_SIZE
        try:
            data = memoryview(b"" if is_large else self.socket.recv(_READ_SIZE))
            got = self.socket.recv_into(self._unfilled) if is_large else len(data)
        except BlockingIOError:
            return
        except OSError as error:
            raise EOFError from error
        if not got:
            raise EOFError
        if is_large:
            self._filled(got)
        while data:
            size = min(len(data), len(self._unfilled))
            self._unfilled[:size], data = data[:size], data[size:]
            self._filled(size)

    def _filled(self, size: int) -> None:
        self._unfilled = self._unfilled[size:]
        while not self._unfilled:
            try:
                self._unfilled = next(self._decoder)
            except StopIteration as whole:
                self._decoder = decoder()
                self._unfilled = next(self._decoder)
                self.on_message(self, whole.value)


class _Switchboard(threading.Thread):
    """It runs for as long as there is a link."""

    lock = threading.RLock()
    current: _Switchboard | None = None

    def __init__(self) -> None:
        super().__init__(name="nbddp-links", daemon=True)
        # A link and its message, or None for a new link. Putting is safe in a finalizer too.
        self._posts: queue.SimpleQueue[tuple[Link, object]] = queue.SimpleQueue()
        self._links: set[Link] = set()
        self.is_asleep = False
        self.woke_at = time.monotonic()
        self._selector = selectors.DefaultSelector()
        self._wake, self._woken = socket.socketpair()
        self._wake.setblocking(False)
        self._selector.register(self._woken, selectors.EVENT_READ)

    def connect(self, link: Link) -> None:
        """Call it with the lock held."""
        self._links.add(link)
        self.post(link, None)
        if self is not _Switchboard.current:
            self.start()
            _Switchboard.current = self

    def post(self, link: Link, message: object) -> None:
        if link in self._links:
            self._posts.put((link, message))
            if self.is_asleep:
                with contextlib.suppress(OSError):
                    self._wake.send(b"!")

    def run(self) -> None:
        while self._is_needed():
            self.is_asleep = True
            ready = self._selector.select(_LONGEST_SLEEP if self._posts.empty() else 0)
            self.woke_at, self.is_asleep = time.monotonic(), False
            for key, events in ready:
                self._serve(key.data, events) if key.data else self._woken.recv(_READ_SIZE)
            for _ in range(self._posts.qsize()):
                self._take_post(*self._posts.get())
        self.release()

    def release(self) -> None:
        for each in (self._selector, self._wake, self._woken):
            each.close()

    def _is_needed(self) -> bool:
        with self.lock:
            if not self._links:
                _Switchboard.current = None
            return bool(self._links)

    def _take_post(self, link: Link, message: object) -> None:
        if message is None:
            self._selector.register(link.socket, selectors.EVENT_READ, link)
        elif link in self._links:
            self._serve(link, selectors.EVENT_WRITE, message)

    def _serve(self, link: Link, events: int, message: object = None) -> None:
        try:
            if message is not None:
                link.unsent.extend(encode(message))
            if events & selectors.EVENT_WRITE:
                link.write()
                self._selector.modify(
                    link.socket, selectors.EVENT_READ | (selectors.EVENT_WRITE if link.unsent else 0), link
                )
            if events & selectors.EVENT_READ:
                link.read()
        except Exception as error:
            if not isinstance(error, EOFError):
                traceback.print_exc()
            self._end(link)

    def _end(self, link: Link) -> None:
        self._links.discard(link)
        self._selector.unregister(link.socket)
        link.unsent.clear()
        link.close()
        link.socket.close()
        try:
            link.on_message(link, None)
        except Exception:
            traceback.print_exc()  # The other links must go on.


def is_serving() -> bool:
    """Whether this is the thread that must not wait for any message."""
    return isinstance(threading.current_thread(), _Switchboard)


def _after_fork() -> None:
    if _Switchboard.current:
        _Switchboard.current._links.clear()
        _Switchboard.current.release()
    _Switchboard.lock, _Switchboard.current = threading.RLock(), None


in_each_fork(_after_fork)
