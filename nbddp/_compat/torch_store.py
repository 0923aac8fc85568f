"""torch's rendezvous store, served at an address that we choose."""

from __future__ import annotations

import socket
import sys
from datetime import timedelta
from typing import Any

import torch

# A slow rank is never stopped, but the store counts milliseconds in 32 bits.
_TIMEOUT = timedelta(days=20)
# Before torch 2.8 the libuv server cannot be given a socket, and the builds for Windows lack it.
_LIBUV = sys.platform != "win32" and torch.__version__ >= "2.8.0.dev0"


def serve(listener: socket.socket) -> Any:
    """Serve on this socket for as long as the result is kept. Given an address, torch would listen on all of them.

    A later server of this process for the same port, such as torchrun's, shares this one.
    """
    host, port = listener.getsockname()[:2]
    options: dict[str, Any] = {"multi_tenant": True, "master_listen_fd": listener.detach(), "use_libuv": _LIBUV}
    return torch.distributed.TCPStore(host, port, is_master=True, timeout=_TIMEOUT, wait_for_workers=False, **options)


def connect(host: str, port: int) -> Any:
    return torch.distributed.TCPStore(host, port, timeout=_TIMEOUT, use_libuv=_LIBUV)
