"""Channels on the event loop, where neither sending nor receiving blocks, and the listener that accepts them."""

from __future__ import annotations

import asyncio
import contextlib
import secrets
import socket
from collections.abc import Callable
from typing import Any

from . import channel, event_loop
from .channel import LOOPBACK, Channel

# Small messages are read into this, many at a time. Only the loop's thread uses it.
_SMALL = memoryview(bytearray(2**16))
_MOST_HANDSHAKES = 256


class Encoded:
    """A message for many connections, which is pickled only once."""

    def __init__(self, message: object) -> None:
        self.parts = channel.encode(message)


class Connection(asyncio.BufferedProtocol):
    """`on_message` is called on the event loop for each message, and with None at the end. It can be replaced."""

    def __init__(self, over: Channel, on_message: Callable[[Connection, object], None]) -> None:
        self.on_message = on_message
        # What ended it, unless the peer just closed it.
        self.error: Exception | None = None
        self._socket = over.socket
        self._transport: Any = None
        self._unsent: list[object] = []
        self._decoder = channel.decoder()
        self._unfilled = next(self._decoder)
        self._opening = event_loop.submit(event_loop.get().connect_accepted_socket(lambda: self, self._socket))

    def post(self, message: object) -> None:
        """From any thread. The loop does the writing, so an interrupt cannot cut a message in half."""
        if not event_loop.is_current():
            event_loop.call(self.post, message)
        elif self._transport is None:
            self._unsent.append(message)
        else:
            for part in message.parts if isinstance(message, Encoded) else channel.encode(message):
                if not self._transport.is_closing():
                    self._transport.write(part)

    def close(self) -> None:
        """From any thread. The loop then sees the end, and closes the socket."""
        with contextlib.suppress(OSError):
            self._socket.shutdown(socket.SHUT_RDWR)

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = transport
        while self._unsent:
            self.post(self._unsent.pop(0))

    def connection_lost(self, error: Exception | None) -> None:
        self.error = error
        self.on_message(self, None)

    def eof_received(self) -> None:
        self._transport.abort()  # Closing would first wait until the peer has read all that is unsent.

    def get_buffer(self, sizehint: int) -> memoryview:
        return self._unfilled if len(self._unfilled) >= len(_SMALL) else _SMALL

    def buffer_updated(self, nbytes: int) -> None:
        if len(self._unfilled) >= len(_SMALL):
            self._advance(nbytes)
            return
        data = _SMALL[:nbytes]
        while data:
            size = min(len(data), len(self._unfilled))
            self._unfilled[:size], data = data[:size], data[size:]
            self._advance(size)

    def _advance(self, size: int) -> None:
        self._unfilled = self._unfilled[size:]
        while not self._unfilled:
            try:
                self._unfilled = next(self._decoder)
            except StopIteration as whole:
                self._decoder = channel.decoder()
                self._unfilled = next(self._decoder)
                self.on_message(self, whole.value)


class Listener:
    """Accepts connections at `address`, and hands on those that prove to know `key`, on the event loop."""

    def __init__(
        self, key: bytes, on_channel: Callable[[Channel], object], address: tuple[str, int] = (LOOPBACK, 0)
    ) -> None:
        self._key, self._on_channel = key, on_channel
        self._server = channel.open_port(address)
        self._server.setblocking(False)
        self.address: tuple[str, int] = self._server.getsockname()[:2]
        # Oldest first. Each costs a socket and 64 bytes, and none is waited for.
        self._handshakes: dict[asyncio.Task[None], None] = {}
        event_loop.call(event_loop.get().add_reader, self._server, self._accept)

    def close(self) -> None:
        event_loop.submit(self._close()).result()

    async def _close(self) -> None:
        event_loop.get().remove_reader(self._server)
        self._server.close()
        for task in self._handshakes:
            task.cancel()

    def _accept(self) -> None:
        with contextlib.suppress(OSError):
            sock, _ = self._server.accept()
            task = asyncio.create_task(self._authenticate(sock))
            self._handshakes[task] = None
            task.add_done_callback(self._handshakes.pop)
            if len(self._handshakes) > _MOST_HANDSHAKES:
                next(iter(self._handshakes)).cancel()

    async def _authenticate(self, sock: socket.socket) -> None:
        loop, nonce, answer = event_loop.get(), secrets.token_bytes(channel.NONCE), b""
        with contextlib.suppress(OSError), contextlib.ExitStack() as refusal:
            refusal.enter_context(sock).setblocking(False)
            await loop.sock_sendall(sock, nonce)
            while (lacking := channel.NONCE + channel.PROOF - len(answer)) and (
                more := await loop.sock_recv(sock, lacking)
            ):
                answer += more
            nonces = nonce + answer[: channel.NONCE]
            if secrets.compare_digest(answer[channel.NONCE :], channel.proof(self._key, b"dialler", nonces)):
                await loop.sock_sendall(sock, channel.proof(self._key, b"listener", nonces))
                refusal.pop_all()
                self._on_channel(Channel(sock))
