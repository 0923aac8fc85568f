"""The template: a clean interpreter with torch imported, which forks the ranks.

It must stay fit to fork. So it has one thread, runs no tensor code, and never asks CUDA anything:
even `torch.cuda.is_available()` would spoil CUDA for every later child.
"""

from __future__ import annotations

import contextlib
import gc
import importlib
import os
import select
import signal
import socket
import sys
import traceback

from .._wire.channel import Channel
from .._wire.messages import Exited, Fork, Forked


def main(descriptor: str) -> None:
    from . import process

    process.warm_up()
    channel = Channel(socket.socket(fileno=int(descriptor)))
    woken, wake = os.pipe()
    os.set_blocking(wake, False)
    signal.signal(signal.SIGCHLD, lambda *_: None)
    signal.set_wakeup_fd(wake)
    children: set[int] = set()
    retired = False
    with contextlib.suppress(EOFError, OSError):
        while children or not retired:
            # A collection in a child would touch, and so copy, every object of the template's.
            gc.freeze()
            if woken in select.select([channel.fileno(), woken], [], [])[0]:
                os.read(woken, 4096)
                for pid in list(children):
                    ended, status = os.waitpid(pid, os.WNOHANG)
                    if ended:
                        children.remove(pid)
                        channel.send(Exited(pid, os.waitstatus_to_exitcode(status)))
            elif isinstance(request := channel.receive(), Fork):
                answer = _fork(request, (woken, wake))
                children.update(filter(None, [answer.pid]))
                channel.send(answer)
            else:
                retired = True
    os._exit(0)


def _fork(request: Fork, descriptors: tuple[int, ...]) -> Forked:
    from . import process

    for name in request.preload:
        with contextlib.suppress(Exception):
            importlib.import_module(name)
    try:
        pid = os.fork()
    except OSError as error:
        return Forked(None, str(error))
    if pid:
        return Forked(pid)
    try:
        os.setsid()
        signal.set_wakeup_fd(-1)
        signal.signal(signal.SIGCHLD, signal.SIG_DFL)
        for descriptor in descriptors:
            os.close(descriptor)
        process.run(request.birth)
    except BaseException:
        traceback.print_exc()
        sys.stderr.flush()
    os._exit(1)
