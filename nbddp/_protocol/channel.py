"""An authenticated stream of pickled messages.

    listener ── nonce ──────────────────────> dialler
    listener <── nonce, HMAC of both nonces ── dialler
    listener ── HMAC of both nonces ────────> dialler      only now is anything unpickled

A message is a count of parts, their sizes, a pickle, and the pickle's out-of-band buffers.
"""

from __future__ import annotations

import contextlib
import hmac
import os
import pickle
import secrets
import socket
import struct
import threading
import weakref
from collections.abc import Generator

LOOPBACK = "127.0.0.1"
NONCE = 32
PROOF = 32
_HANDSHAKE_SECONDS = 10.0
_JOIN_BELOW = 2**16
# macOS refuses to move 2 GiB or more in one call.
_MOST_AT_ONCE = 2**30

_sockets: weakref.WeakSet[socket.socket] = weakref.WeakSet()


class WrongKey(ConnectionError):
    """Something listens there, but it is not of this group."""


class Channel:
    """One end of a connection. Any thread may send; one thread receives."""

    def __init__(self, sock: socket.socket) -> None:
        sock.settimeout(None)
        if sock.family in (socket.AF_INET, socket.AF_INET6):
            sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self.socket = sock
        self._sending = threading.Lock()
        _sockets.add(sock)

    def fileno(self) -> int:
        return self.socket.fileno()

    def addresses(self) -> tuple[str, str]:
        """That of this end, and that of the other."""
        return self.socket.getsockname()[0], self.socket.getpeername()[0]

    def end_if_unreachable(self, seconds: float) -> None:
        """Have the channel end once the peer's machine has not answered for so long.

        Its system answers for it, so a peer that is only busy or suspended is never taken to be gone.
        """
        interval = max(1, round(seconds / 30))
        self.socket.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
        options = {"KEEPIDLE": interval, "KEEPINTVL": interval, "KEEPCNT": 30, "USER_TIMEOUT": int(seconds * 1000)}
        for name, value in options.items():
            if option := getattr(socket, f"TCP_{name}", None):
                self.socket.setsockopt(socket.IPPROTO_TCP, option, value)

    def send(self, message: object) -> None:
        parts = encode(message)
        with self._sending:
            for part in parts:
                self.socket.sendall(part)

    def receive(self) -> object:
        """The next message. Raises EOFError when the other end has gone."""
        decoding = decoder()
        try:
            while True:
                _fill(self.socket, next(decoding))
        except StopIteration as whole:
            return whole.value

    def close(self) -> None:
        # Closing alone would leave a thread blocked in recv.
        with contextlib.suppress(OSError):
            self.socket.shutdown(socket.SHUT_RDWR)
        self.socket.close()


def encode(message: object) -> list[memoryview]:
    buffers: list[pickle.PickleBuffer] = []
    parts = [memoryview(pickle.dumps(message, protocol=5, buffer_callback=buffers.append))]
    parts += [buffer.raw() for buffer in buffers]
    sizes = [part.nbytes for part in parts]
    parts.insert(0, memoryview(struct.pack(f"!{len(parts) + 1}Q", len(parts), *sizes)))
    return [memoryview(b"".join(parts))] if sum(sizes) < _JOIN_BELOW else _in_pieces(parts)


def decoder() -> Generator[memoryview, None, object]:
    """Yields the memory that the next bytes must fill, and returns the message."""
    yield memoryview(count := bytearray(8))
    yield memoryview(sizes := bytearray(8 * int.from_bytes(count, "big")))
    body, *buffers = parts = [bytearray(size) for (size,) in struct.iter_unpack("!Q", sizes)]
    yield from _in_pieces([memoryview(part) for part in parts])
    return pickle.loads(body, buffers=buffers)


def _in_pieces(parts: list[memoryview]) -> list[memoryview]:
    return [part[start : start + _MOST_AT_ONCE] for part in parts for start in range(0, len(part), _MOST_AT_ONCE)]


def open_port(address: tuple[str, int]) -> socket.socket:
    family = socket.AF_INET6 if ":" in address[0] else socket.AF_INET
    _sockets.add(server := socket.create_server(address, family=family, backlog=1024))
    return server


def dial(address: tuple[str, int], key: bytes) -> Channel:
    """Connect to a Listener. Raises WrongKey unless both ends have `key`."""
    sock = socket.create_connection(address, timeout=_HANDSHAKE_SECONDS)
    try:
        mine = secrets.token_bytes(NONCE)
        nonces = bytes(_read(sock, NONCE)) + mine
        sock.sendall(mine + proof(key, b"dialler", nonces))
        if hmac.compare_digest(_read(sock, PROOF), proof(key, b"listener", nonces)):
            return Channel(sock)
    except (EOFError, OSError):
        pass
    sock.close()
    raise WrongKey(f"{address[0]}:{address[1]} does not share this group's key")


def proof(key: bytes, role: bytes, nonces: bytes) -> bytes:
    # The role keeps one end's proof from being played back as the other's.
    return hmac.digest(key, role + nonces, "sha256")


def _read(sock: socket.socket, size: int) -> bytearray:
    _fill(sock, memoryview(data := bytearray(size)))
    return data


def _fill(sock: socket.socket, rest: memoryview) -> None:
    while rest:
        try:
            got = sock.recv_into(rest)
        except OSError as error:
            raise EOFError from error
        if not got:
            raise EOFError
        rest = rest[got:]


def _close_in_fork() -> None:
    # A fork's copy of a socket would hide the end of its parent from the peer.
    for sock in list(_sockets):
        sock.close()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_close_in_fork)
