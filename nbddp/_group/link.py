"""A channel as the kernel uses it: neither sending nor receiving ever blocks the cell's thread."""

from __future__ import annotations

import contextlib
import queue
import threading
from collections.abc import Callable

from .._wire.channel import Channel


class Link:
    """Calls `on_message` from its own thread for each message, and with None when the channel ends.

    Sending has a thread too, so that an interrupt cannot cut a message in half.
    """

    def __init__(self, channel: Channel, on_message: Callable[[Link, object], None]) -> None:
        self._channel = channel
        self._outbox: queue.SimpleQueue[object] = queue.SimpleQueue()
        threading.Thread(target=self._write, name="nbddp-write", daemon=True).start()
        threading.Thread(target=self._read, args=(on_message,), name="nbddp-read", daemon=True).start()

    def post(self, message: object) -> None:
        self._outbox.put(message)

    def close(self) -> None:
        self._outbox.put(None)
        self._channel.close()

    def _write(self) -> None:
        with contextlib.suppress(OSError):
            while (message := self._outbox.get()) is not None:
                self._channel.send(message)
                del message

    def _read(self, on_message: Callable[[Link, object], None]) -> None:
        try:
            with contextlib.suppress(EOFError):
                while True:
                    on_message(self, self._channel.receive())
        finally:
            self.close()
            on_message(self, None)
